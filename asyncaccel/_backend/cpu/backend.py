"""The CPU as a device."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ... import _native
from ..._array import Array, ArrayRef
from ..._kernel import Op
from ..._native import CpuExecutor, CpuGraphLaunch, LaunchConfig, Template, Work
from ..._task import Executor, HostCall, Operation
from ..._task.environment import is_switched_on
from ..._task.threads import host_threads
from ..checks import clamped_priority
from ..device import PITCH_BYTES, Backend, ExecutorPool, MemoryInfo
from ..device_graph import DeviceGraph, GraphNode
from ..placement import default_threads, placement
from . import lowering

#: Filling less than this at once is quicker than submitting a task.
_FILL_AT_ONCE_BYTES = 1 << 17


class _CpuGraph(DeviceGraph):
    """One job of the runtime runs all its passes."""

    most_passes = 2**63 - 1

    def __init__(self, nodes: Sequence[GraphNode], threads: int, width: int) -> None:
        if width == 1:  # one at a time, even where the graph allows more
            nodes = [node._replace(earlier=(k - 1,) if k else ()) for k, node in enumerate(nodes)]
        self._graph = _native.CpuGraph(nodes, threads, max(threads, width))

    def launch(self, passes: int, priority: int) -> Work:
        return CpuGraphLaunch(self._graph, passes, clamped_priority(priority))

    def withdraw_rest(self, launch: Work) -> bool:
        return cast(CpuGraphLaunch, launch).withdraw_rest()

    def culprit(self, launch: Work) -> tuple[int, int] | None:
        return cast(CpuGraphLaunch, launch).culprit()


class CpuBackend(Backend):
    kind = "cpu"
    xp = np
    is_host = True
    index = None
    warp_size = 1

    @cached_property
    def name(self) -> str:
        model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        return model[1] if model else platform.machine()

    def open_executor(
        self, priority: int = 0, *, threads: int | None = None, stream: object = None
    ) -> Executor:
        if stream is not None:
            raise TypeError("a CPU queue cannot adopt a stream; ask for a CUDA device")
        where = placement()
        share = default_threads(where)
        _native.set_own_cores(share * where.ranks_per_process)
        return self._executor(clamped_priority(priority), threads or share)

    def open_pool(self, width: int | None, threads: int | None) -> ExecutorPool:
        # Never a width of 1 unasked: a short task must be able to pass a long one.
        share = default_threads(placement())
        return ExecutorPool(self._executor(0, threads or share, width or max(2, share)))

    def _executor(self, priority: int, threads: int, width: int = 1) -> CpuExecutor:
        executor = CpuExecutor(self, priority, threads, width)
        executor.interprets = is_switched_on("ASYNCACCEL_INTERPRET")
        return executor

    def memory_info(self) -> MemoryInfo:
        page = os.sysconf("SC_PAGE_SIZE")
        return MemoryInfo(
            os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page, 0, 0
        )

    def trim(self) -> None:
        """Arrays come from NumPy's allocator, so nothing is cached here."""

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    pinned = scratch

    def empty(self, executor: Executor, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def empty_aligned(
        self, executor: Executor, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Array:
        memory = np.empty(prod(shape) * dtype.itemsize + PITCH_BYTES, np.uint8)
        # Through a memoryview, so that `memory` is not its `base`: with a record dtype it would be
        # taken for a view of only some fields of that.
        start = -memory.ctypes.data % PITCH_BYTES
        return np.frombuffer(memory.data, dtype, prod(shape), start).reshape(shape)

    def full(
        self, executor: Executor, shape: tuple[int, ...], item: NDArray[Any]
    ) -> tuple[Array, Operation | None]:
        if not any(item.tobytes()):
            return np.zeros(shape, item.dtype), None
        array = np.empty(shape, item.dtype)
        if array.nbytes > _FILL_AT_ONCE_BYTES and not host_threads.is_current():
            return array, self.fill(array, item)
        array[...] = item
        return array, None

    def upload(self, executor: Executor, snapshot: NDArray[Any]) -> tuple[Array, Operation | None]:
        return snapshot, None

    def view(
        self, array: Array, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
    ) -> Array:
        return np.ndarray(shape, dtype, array, 0, strides)

    def lower_launch(self, config: LaunchConfig) -> Template | Operation:
        return lowering.lower_launch(config)

    def lower_copy(
        self,
        dst: ArrayRef,
        src: ArrayRef,
        rows: int | None,
        may_overlap: bool,
        fresh: bool,
        result: object,
    ) -> Template | Operation:
        return lowering.lower_copy(dst, src, rows, may_overlap, result)

    def lower_accumulate(self, dst: ArrayRef, src: ArrayRef, rows: int, op: Op) -> Template:
        return lowering.lower_accumulate(dst, src, rows, op)

    def lower_fill(self, dst: ArrayRef, item: NDArray[Any], period: int) -> Template:
        return lowering.lower_fill(dst)

    def device_graph(self, nodes: Sequence[GraphNode], executor: Executor) -> DeviceGraph:
        return _CpuGraph(nodes, executor.threads, cast(CpuExecutor, executor).width)

    def call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Operation:
        return HostCall(function, args)
