"""What every backend provides, and the face that it shows to users."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._array import Array, ArrayRef
from .._kernel import Kernel, Op
from .._kernel.extents import Irregular
from .._kernel.source import survey
from .._native import Binder, Captures, LaunchConfig, Template, Work, checked_dtype
from .._task import Executor, Operation, Task
from .._task.current_device import call_on_device
from .._task.handle import Handle
from .checks import Shape, checked_shape
from .device_graph import DeviceGraph, GraphNode

T = TypeVar("T")

MARKER = Work(Template("marker", is_fence=True))
#: Keeps the place of a halo operation on a rank without neighbours. It is no fence, unlike a
#: marker, and like that operation it cannot be cancelled.
PLACEHOLDER = Work(Template("marker", is_cancellable=False))

#: What CUDA aligns allocations, and the rows of pitched ones, to.
PITCH_BYTES = 512


class MemoryInfo(NamedTuple):
    """A device's memory, in bytes."""

    free: int
    total: int
    #: Held by arrays, and cached for new ones, in the device's pool. Both are 0 on the CPU.
    used: int
    cached: int


class ExecutorPool:
    """Chooses where each task of a Scheduler runs. This one has a single executor for them all.

    Except for `allocation`, use it with the graph's lock held.
    """

    has_several = False

    def __init__(self, allocation_executor: Executor) -> None:
        #: New arrays are valid in its order.
        self.allocation_executor = allocation_executor

    def executor_for(
        self, task: Task[Any], earlier: Sequence[Task[Any]], priority: int
    ) -> Executor:
        """Where to run a new task that follows `earlier`."""
        return self.allocation_executor

    def retire(self, task: Task[Any]) -> None:
        """Hear that a task has settled."""

    def allocation(self, array: Array) -> Operation | None:
        """What the other executors must wait for, if anything, before they use a new array."""
        return None

    def close(self) -> None:
        """Call it only when all tasks have settled. May be repeated."""
        self.allocation_executor.close()


class Backend(Binder, ABC):
    """Allocates on one device, and lowers the calls that `Binder` has no template for yet.

    Shapes and dtypes have been checked. What is left to raise here is what depends on the device.
    """

    kind: ClassVar[str]
    #: Its arrays are NumPy's, in the host's memory.
    is_host: ClassVar[bool]
    xp: ModuleType
    index: int | None
    #: What a thread must make current to use the device's memory, if anything.
    context: Any = None

    def __init__(self) -> None:
        super().__init__(Kernel, Irregular, self.is_host)
        self.device = Device(self)

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def warp_size(self) -> int: ...

    @property
    def fault(self) -> str | None:
        return None

    @abstractmethod
    def open_executor(
        self, priority: int = 0, *, threads: int | None = None, stream: object = None
    ) -> Executor: ...

    @abstractmethod
    def open_pool(self, width: int | None, threads: int | None) -> ExecutorPool:
        """Executors that run up to `width` tasks at once."""

    @abstractmethod
    def memory_info(self) -> MemoryInfo: ...

    @abstractmethod
    def trim(self) -> None: ...

    @abstractmethod
    def pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """A pooled host array that the device can reach directly."""

    @abstractmethod
    def scratch(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """A pooled device array for our own operations, valid at once on every executor."""

    @abstractmethod
    def empty(self, executor: Executor, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """A device array for users, valid in the order of `executor`."""

    def empty_aligned(
        self, executor: Executor, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Array:
        """Likewise, starting at a multiple of `PITCH_BYTES`."""
        return self.empty(executor, shape, dtype)

    def full(
        self, executor: Executor, shape: tuple[int, ...], item: NDArray[Any]
    ) -> tuple[Array, Operation | None]:
        """A new array, and the operation that fills it unless that is done already."""
        array = self.empty(executor, shape, item.dtype)
        return array, self.fill(array, item)

    @abstractmethod
    def upload(self, executor: Executor, snapshot: NDArray[Any]) -> tuple[Array, Operation | None]:
        """Likewise, for the values of a C-contiguous host array that nobody else has."""

    @abstractmethod
    def view(
        self, array: Array, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
    ) -> Array:
        """Another array over the memory that starts where the contiguous `array` does."""

    def mapped_pointer(self, array: ArrayRef) -> int:
        """Where the device finds a host array; 0 if it cannot get at it."""
        return array.pointer

    def for_kernel(self, array: ArrayRef, native_kernel: object) -> ArrayRef:
        """An array that is elsewhere or may be misaligned, as a kernel gets it; or raise."""
        return array

    survey = staticmethod(survey)

    def with_host_copies(
        self, captures: Captures, values: list[Any], is_yet_to_write: Callable[[Array], bool] | None
    ) -> list[Any]:
        """A kernel's captured values, with a `HostCopy` for each array that it cannot reach."""
        return values

    @abstractmethod
    def lower_launch(self, config: LaunchConfig) -> Template | Operation:
        """Mistakes that show now are raised now. A compile's failure is each task's own."""

    @abstractmethod
    def lower_copy(
        self,
        dst: ArrayRef,
        src: ArrayRef,
        rows: int | None,
        may_overlap: bool,
        fresh: bool,
        result: object,
    ) -> Template | Operation:
        """The pointers are the device's, and 0 where it has none. `rows` counts the listed ones.

        A template for two C-contiguous arrays that do not overlap must serve any count. `fresh`
        and `result` are only for an operation in Python, which is never cached.
        """

    @abstractmethod
    def lower_accumulate(self, dst: ArrayRef, src: ArrayRef, rows: int, op: Op) -> Template:
        """Like a copy of listed rows that combines them into `dst`. See `numbers.codes_for`."""

    @abstractmethod
    def lower_fill(self, dst: ArrayRef, item: NDArray[Any], period: int) -> Template | Operation:
        """As `lower_copy`. The template gets each call's item, of period `period` bytes or 0."""

    @abstractmethod
    def device_graph(self, nodes: Sequence[GraphNode], executor: Executor) -> DeviceGraph:
        """Join prepared work. May block. `executor` is only for its settings."""

    @abstractmethod
    def call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Operation: ...


class Device(Handle):
    """A processor with its memory: the CPU, or one GPU. Get one from `asyncaccel.device`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @property
    def kind(self) -> str:
        """`"cpu"` or `"cuda"`."""
        return self._backend.kind

    @property
    def index(self) -> int | None:
        """CUDA's number for the GPU; `None` for the CPU."""
        return self._backend.index

    @property
    def name(self) -> str:
        """The model."""
        return self._backend.name

    @property
    def xp(self) -> ModuleType:
        """The library of its arrays: `numpy` or `cupy`."""
        return self._backend.xp

    @property
    def warp_size(self) -> int:
        """How many threads run in step: 32 on a GPU, 1 on the CPU."""
        return self._backend.warp_size

    @property
    def fault(self) -> str | None:
        """Why this process can never use the GPU again; `None` until a task has run into that."""
        return self._backend.fault

    def memory_info(self) -> MemoryInfo:
        """How many bytes are `free` out of `total`, and `used` or `cached` in the pool."""
        return self._backend.memory_info()

    def trim(self) -> None:
        """Give cached memory back to the system. On a GPU this waits for running work."""
        self._backend.trim()

    def pinned(self, shape: Shape, dtype: DTypeLike = float) -> NDArray[Any]:
        """An uninitialised host array in page-locked memory, which is copied without staging.

        A copy reads or writes it when the task runs, so leave it alone until the task has ended.
        """
        return self._backend.pinned(checked_shape(shape), checked_dtype(dtype))

    def mapped(self, shape: Shape, dtype: DTypeLike = float) -> NDArray[Any]:
        """A page-locked host array that kernels can also take as an argument."""
        return self.pinned(shape, dtype)

    async def run(self, fn: Callable[..., Awaitable[T]], *args: Any) -> T:
        """`await fn(*args)` with this GPU as the current device of CuPy and other libraries.

        Unlike `with cupy.cuda.Device(k)`, it leaves other coroutines theirs while `fn` awaits.
        The asyncio or trio tasks that `fn` starts are among those.
        """
        return await call_on_device(self._backend.context, fn, *args)

    def __reduce__(self) -> tuple[Callable[[str], Device], tuple[str]]:
        """Another process gets its own device of that name."""
        return sys.modules["asyncaccel"].device, (str(self),)

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return f"<Device {self}: {self.name}>"
