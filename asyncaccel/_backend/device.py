"""What every backend provides, and the face that it shows to users."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._kernel import Kernel, Op
from .._task import Lane, Operation, Task
from .arrays import Array
from .checks import Shape, checked_dtype, checked_shape, clamped_priority
from .express import KnowsExpress, MaybeExpress
from .spread import Spread
from .stretch import Member, Stretch

#: What CUDA aligns allocations, and the rows of pitched ones, to.
PITCH_BYTES = 512


class MemoryInfo(NamedTuple):
    """A device's memory, in bytes."""

    free: int
    total: int
    #: Held by arrays, and cached for new ones, in the device's pool. Both are 0 on the CPU.
    used: int
    cached: int


class DeviceLane(Lane):
    """A queue's share of a device. It goes back to a pool when closed or collected."""

    __slots__ = ("backend", "device", "priority", "rank")

    #: What is pending on its CUDA stream, if it has one.
    stream: Any = None

    def __init__(self, backend: Backend, priority: int) -> None:
        self.backend = backend
        self.device = backend.device
        #: That of its queue. Lanes without one may serve any rank.
        self.rank: int | None = None
        self.priority = clamped_priority(priority)

    @property
    def native(self) -> Any:
        """The CuPy stream, if there is one."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Call it only when the lane's tasks have settled. May be repeated."""

    def __del__(self) -> None:
        try:  # noqa: SIM105  # `suppress` may be gone at exit
            self.close()
        except AttributeError:
            pass  # an exception, perhaps a signal handler's, ended `__init__` early


class Backend(ABC):
    """Allocates on one device, and makes the operations that run on its lanes.

    Arrays have been through `as_array`, and shapes and dtypes have been checked. What is left to
    raise here is what depends on the device.
    """

    kind: ClassVar[str]
    xp: ModuleType
    name: str
    index: int | None
    warp_size: int

    def __init__(self) -> None:
        self.device = Device(self)

    @abstractmethod
    def open_lane(
        self, priority: int = 0, *, threads: int | None = None, stream: Any = None
    ) -> DeviceLane: ...

    @abstractmethod
    def open_spread(self, width: int | None, threads: int | None) -> Spread:
        """Lanes that run up to `width` tasks at once."""

    def caller_work(
        self, lane: DeviceLane | None, keep: object
    ) -> tuple[Sequence[Task[Any]], object]:
        """What a task submitted now by this thread must wait for, and what it must keep alive."""
        return (), keep

    @abstractmethod
    def memory_info(self) -> MemoryInfo: ...

    @abstractmethod
    def trim(self) -> None: ...

    @abstractmethod
    def pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """A pooled host array that the device can reach directly."""

    @abstractmethod
    def scratch(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """A pooled device array for our own operations, valid at once on every lane."""

    @abstractmethod
    def empty(self, lane: DeviceLane, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """A device array for users, valid in the order of `lane`."""

    def empty_aligned(
        self, lane: DeviceLane, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Array:
        """Likewise, starting at a multiple of `PITCH_BYTES`."""
        return self.empty(lane, shape, dtype)

    def full(
        self, lane: DeviceLane, shape: tuple[int, ...], item: NDArray[Any]
    ) -> tuple[Array, Operation | None]:
        """A new array, and the operation that fills it unless that is done already."""
        array = self.empty(lane, shape, item.dtype)
        return array, self.fill(array, item)

    @abstractmethod
    def upload(self, lane: DeviceLane, snapshot: NDArray[Any]) -> tuple[Array, Operation | None]:
        """Likewise, for the values of a C-contiguous host array that nobody else has."""

    @abstractmethod
    def copy(
        self, dst: Array, src: Array, *, fresh: bool = False, result: Array | None = None
    ) -> Operation:
        """Copy as NumPy would, in any direction, and give `result`.

        `fresh` says that no other task can touch the host array.
        """

    @abstractmethod
    def copy_rows(
        self,
        dst: Array,
        src: Array,
        *,
        dst_rows: Array | None = None,
        src_rows: Array | None = None,
    ) -> Operation:
        """`dst[dst_rows] = src[src_rows]` in one kernel; no rows means all of them, in order.

        The rows are contiguous int64 arrays. All four are on the device or `pinned`, and the two
        sides do not share elements. Nothing is checked.
        """

    @abstractmethod
    def fill(self, array: Array, item: NDArray[Any]) -> Operation:
        """Write the bytes of the 0-d `item` to every element."""

    @abstractmethod
    def make_ready(self, operation: Operation) -> bool:
        """Say whether it can be part of a stretch, and if so do what its first start would.

        Its prerequisites have ended, and their failure is raised here.
        """

    @abstractmethod
    def stretch(self, members: Sequence[Member], lane: DeviceLane) -> Stretch:
        """Join operations that are ready. May block. `lane` is only for its settings."""

    @abstractmethod
    def marker(self) -> Operation: ...

    @abstractmethod
    def placeholder(self) -> Operation:
        """For an exchange with nobody. Unlike a marker, it is no fence and cannot be cancelled."""

    @abstractmethod
    def call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Operation: ...

    @abstractmethod
    def launch(
        self,
        kernel: Any,
        extent: Any,
        args: tuple[Any, ...],
        block: Any,
        grain: int | None,
        shared_bytes: int,
        lane: DeviceLane,
    ) -> Operation:
        """Run `kernel` over `extent`. The arguments are the user's, unchecked.

        Mistakes that show now are raised now. The compile starts now, as a `Preparation`, and its
        failure is the task's own. `lane` is only for its settings, such as the thread count.
        """

    def express(self, kernel: Any, extent: Any, *rest: Any) -> MaybeExpress:
        """For `_native.launch`, when it meets a new kind of launch. Takes what `launch` does."""
        launch = cast(KnowsExpress, self.launch(kernel, extent, *rest))
        return launch.express(counts_itself=type(extent) is int)

    @abstractmethod
    def reduce(
        self,
        kernel: Kernel,
        extent: Any,
        args: tuple[Any, ...],
        op: Op | tuple[Op, ...],
        out: Any,
        block: Any,
        grain: int | None,
        lane: DeviceLane,
        partial: bool = False,
    ) -> Operation:
        """As `launch`, and combine what the kernel returns; the result is that, or `out`.

        With `partial` (and no `out`) the result is a tuple with a host array for each value, to be
        combined across ranks: 0-d, or the limbs of an exact sum. The operation's `reduction`
        then says whether the kernel returned a tuple.
        """

    @abstractmethod
    def compile(
        self, kernel: Any, args: tuple[Any, ...], lane: DeviceLane, extent: Any, op: Any, out: Any
    ) -> Operation:
        """Compile `kernel` for arguments like these, and run nothing."""


class Device:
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

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return f"<Device {self}: {self.name}>"
