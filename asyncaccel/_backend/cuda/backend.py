"""One GPU as a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import cupy
import numpy as np
from numpy.typing import NDArray

from ... import _native
from ..._array import Array, ArrayRef
from ..._kernel import Kernel, Op
from ..._native import Captures, LaunchConfig, Template
from ..._task import Executor, Operation
from ..cpu.lowering import HostThreadCopy
from ..device import Backend, MemoryInfo
from ..device_graph import DeviceGraph, GraphNode
from . import copies, driver, foreign, launch, native_kernels
from .alignment import check_aligned
from .allocator import Block
from .calls import StreamCall
from .executor import CudaExecutor
from .gpu import Gpu, gpus
from .graphs import CudaGraph
from .pool import DEFAULT_WIDTH, StreamPool
from .strided import accumulate_template, fill_template


def open_backends(count: int) -> list[CudaBackend]:
    """One for each GPU. Call it once."""
    _native.load_driver(driver.address_of, driver.failure, cupy.cuda.get_current_stream)
    gpus.extend(map(Gpu, range(count)))
    backends: list[CudaBackend] = []
    backends.extend(CudaBackend(gpu, backends) for gpu in gpus)
    reader = _native.CupyReader(backends, (cupy.cuda.memory.PooledMemory, Block))
    _native.register_reader(cupy.ndarray, reader)
    return backends


class CudaBackend(Backend):
    kind = "cuda"
    xp = cupy
    is_host = False
    index: int

    def __init__(self, gpu: Gpu, siblings: list[CudaBackend]) -> None:
        super().__init__()
        self.gpu, self.context, self.index = gpu, gpu, gpu.index
        #: The backends of all GPUs, by their numbers.
        self.siblings = siblings
        #: For streams that are not ours, the executors that put events on them.
        self.watchers: dict[int, CudaExecutor] = {}

    @property
    def name(self) -> str:
        return str(self.gpu.properties["name"].decode())

    @property
    def warp_size(self) -> int:
        return int(self.gpu.properties["warpSize"])

    @property
    def fault(self) -> str | None:
        return self.gpu.fault

    def open_executor(
        self, priority: int = 0, *, threads: int | None = None, stream: object = None
    ) -> CudaExecutor:
        self.gpu.check_usable()
        if stream is None:
            return CudaExecutor(self, self.stream_priority(priority))
        if (owner := foreign.gpu_of_stream(stream)) and owner is not self.gpu:
            raise TypeError(f"the stream belongs to cuda:{owner.index}, not to cuda:{self.index}")
        return CudaExecutor(self, self.stream_priority(priority), foreign.as_stream(stream))

    def stream_priority(self, priority: int) -> int:
        """CUDA has no priority below its default, and only a few above."""
        return max(-8, min(0, priority))

    def open_pool(self, width: int | None, threads: int | None) -> StreamPool:
        return StreamPool(self, width or DEFAULT_WIDTH)

    def memory_info(self) -> MemoryInfo:
        return self.gpu.memory_info()

    def trim(self) -> None:
        self.gpu.trim()

    def pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return self.gpu.pinned(shape, dtype)

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return self.gpu.scratch(shape, dtype)

    def empty(self, executor: Executor, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        allocator = cast(CudaExecutor, executor).allocator
        # A task waits for the stream that is current where it is submitted.
        is_default = not cupy.cuda.get_current_stream(self.index).ptr
        malloc = partial(allocator.malloc, follows_default=is_default)
        with self.gpu.current(allocator.stream):
            return self.gpu.allocate(malloc, shape, dtype)

    def view(
        self, array: Array, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
    ) -> Array:
        return cupy.ndarray(shape, dtype, array.data, strides)

    def upload(self, executor: Executor, snapshot: NDArray[Any]) -> tuple[Array, Operation | None]:
        array = self.empty(executor, snapshot.shape, snapshot.dtype)
        return array, self.copy(array, snapshot, fresh=True)

    def mapped_pointer(self, array: ArrayRef) -> int:
        return self.gpu.mapped_pointer(array)

    def for_kernel(self, array: ArrayRef, native_kernel: object) -> ArrayRef:
        if array.device is None:
            if not (pointer := self.mapped_pointer(array)) and array.size:
                raise TypeError(
                    f"a NumPy array of shape {array.shape} is in host memory, which {self.device} "
                    "cannot reach; pass queue.to_device(array), or allocate it with device.mapped"
                )
            array = array.at(pointer)
        elif array.device is not self and array.pointer:
            raise TypeError(
                f"an array of shape {array.shape} is on {array.device.device} and the queue on "
                f"{self.device}; move it with queue.memcpy"
            )
        # CuPy's C++ type for complex numbers loads both parts at once.
        is_cpp = native_kernel is not None and not native_kernels.is_numbas(native_kernel)
        whole = array.dtype.itemsize if is_cpp and array.dtype.kind == "c" else None
        check_aligned(array.owner, array.pointer, whole)
        return array

    def with_host_copies(
        self, captures: Captures, values: list[Any], is_yet_to_write: Callable[[Array], bool] | None
    ) -> list[Any]:
        return launch.with_host_copies(self, captures, values, is_yet_to_write)

    def lower_launch(self, config: LaunchConfig) -> Template:
        is_ours = isinstance(config.kernel, Kernel) or config.ops is not None
        return (launch.lower_launch if is_ours else native_kernels.lower_launch)(self, config)

    def lower_copy(
        self,
        dst: ArrayRef,
        src: ArrayRef,
        rows: int | None,
        may_overlap: bool,
        fresh: bool,
        result: object,
    ) -> Template | Operation:
        return copies.lower_copy(self, dst, src, rows, may_overlap, fresh, result)

    def lower_accumulate(self, dst: ArrayRef, src: ArrayRef, rows: int, op: Op) -> Template:
        return accumulate_template(self.gpu, dst, src, rows, op)

    def lower_fill(self, dst: ArrayRef, item: NDArray[Any], period: int) -> Template | Operation:
        if dst.device is None:
            return HostThreadCopy(dst.owner, item, None, "fill")
        if dst.device is not self:
            raise TypeError(
                f"the array is on {dst.device.device} and the queue on {self.device}; "
                "fill it on a queue of its own GPU"
            )
        return fill_template(self.gpu, dst, period)

    def device_graph(self, nodes: Sequence[GraphNode], executor: Executor) -> DeviceGraph:
        ranked = [node._replace(priority=self.stream_priority(node.priority)) for node in nodes]
        return CudaGraph(self.gpu, ranked)

    def call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Operation:
        return StreamCall(function, args)
