"""The CPU as a device."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Callable
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._task import HostCall, Operation, progress
from ..arrays import Array
from ..device import PITCH_BYTES, Backend, DeviceLane, MemoryInfo
from ..placement import default_threads, placement
from . import copies, program
from . import launch as kernels
from .lane import CpuLane
from .spread import CpuSpread

#: Filling less than this at once is quicker than submitting a task.
_FILL_AT_ONCE_BYTES = 1 << 17

_MARKER, _PLACEHOLDER = copies.Marker(), copies.Placeholder()


class CpuBackend(Backend):
    kind = "cpu"
    xp = np
    index = None
    warp_size = 1

    launch = staticmethod(kernels.launch)
    reduce = staticmethod(kernels.reduce)
    compile = staticmethod(kernels.compile)
    make_ready = staticmethod(program.make_ready)
    stretch = staticmethod(program.stretch)

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        return model[1] if model else platform.machine()

    def open_lane(
        self, priority: int = 0, *, threads: int | None = None, stream: Any = None
    ) -> DeviceLane:
        if stream is not None:
            raise TypeError("a CPU queue cannot adopt a stream; ask for a CUDA device")
        share = default_threads()
        progress.cores = share * placement().ranks_per_process
        return CpuLane(self, priority, threads or share)

    def open_spread(self, width: int | None, threads: int | None) -> CpuSpread:
        # Never a width of 1 unasked: a short task must be able to pass a long one.
        return CpuSpread(self, width or max(2, default_threads()), threads or default_threads())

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

    def empty(self, lane: DeviceLane, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def empty_aligned(
        self, lane: DeviceLane, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Array:
        memory = np.empty(prod(shape) * dtype.itemsize + PITCH_BYTES, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % PITCH_BYTES)

    def full(
        self, lane: DeviceLane, shape: tuple[int, ...], item: NDArray[Any]
    ) -> tuple[Array, Operation | None]:
        if not any(item.tobytes()):
            return np.zeros(shape, item.dtype), None
        array = np.empty(shape, item.dtype)
        if array.nbytes > _FILL_AT_ONCE_BYTES:
            return array, self.fill(array, item)
        array[...] = item
        return array, None

    def upload(self, lane: DeviceLane, snapshot: NDArray[Any]) -> tuple[Array, Operation | None]:
        return snapshot, None

    def copy(
        self, dst: Array, src: Array, *, fresh: bool = False, result: Array | None = None
    ) -> Operation:
        return copies.copy(_on_host(dst), _on_host(src), result)

    def copy_rows(
        self,
        dst: Array,
        src: Array,
        *,
        dst_rows: Array | None = None,
        src_rows: Array | None = None,
    ) -> Operation:
        return copies.Copy("copy_rows", dst, src, None, dst_rows, src_rows)

    def fill(self, array: Array, item: NDArray[Any]) -> Operation:
        return copies.Copy("fill", _on_host(array), item)

    def marker(self) -> Operation:
        return _MARKER

    def placeholder(self) -> Operation:
        return _PLACEHOLDER

    def call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Operation:
        return HostCall(function, args)


def _on_host(array: Array) -> NDArray[Any]:
    if not isinstance(array, np.ndarray):
        raise TypeError(
            f"the array is on cuda:{array.device.id} and the queue on the CPU; "
            "use a queue of that GPU, which can copy in any direction"
        )
    return array
