"""The out-of-order queue."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypedDict, TypeVar, Unpack, overload

from numpy.typing import DTypeLike, NDArray

from .._backend import Array, Device, DeviceLane
from .._backend import device as find_device
from .._backend.checks import Shape, check_thread_count
from .._kernel import Extent, Kernel, Op
from .._task import After, Operation, Task
from .memory import MemoryMethods
from .orders import ByConflict, Order
from .replay import Graph, ReplayMethods
from .replay.script import Script
from .schedule import Schedule
from .work import Ranks, WorkMethods

T = TypeVar("T")


class _Options(TypedDict, total=False):
    after: After
    name: str | None
    timed: bool
    keep: object


class _HostOptions(_Options, total=False):
    detached: bool


class _LaunchOptions(_Options, total=False):
    block: int | tuple[int, ...] | None
    grain: int | None
    shared_bytes: int


class _ReduceOptions(_Options, total=False):
    op: Op | tuple[Op, ...]
    out: Array | None
    comm: Ranks | None
    block: int | None
    grain: int | None


class _CompileOptions(_Options, total=False):
    extent: Extent | None
    op: Op | tuple[Op, ...] | None
    out: Array | None


class _CurrentCall(threading.local):
    """Carries `priority=` to `_place`, past the methods that a Queue shares and need none."""

    priority = 0


class Scheduler(MemoryMethods, WorkMethods, ReplayMethods):
    """Runs tasks on one device in any order that gives the results of their submission order.

    It is used like a `Queue`. A task follows the earlier tasks that it conflicts with: those whose
    array arguments share an element with its own, if one of the two may write there. The others
    run concurrently, and a failure stops only the tasks that follow the failed one. Each call
    that submits work also takes `priority=`; of the tasks that are ready, a lower one runs first.

    Args:
        device: As for `asyncaccel.device`.
        infer: If false, conflicts are ignored, and only `after=` and markers order tasks.
        name: For errors and traces.
        width: How many kernels and copies may run at once. By default 8 streams on a GPU (for
            each stream priority), and on the CPU one for each core, but at least 2.
        blocking: Finish each task inside its call where possible, for debugging.
        threads: How many threads one CPU kernel is split over; 1 makes kernels sequential.
    """

    def __init__(
        self,
        device: str | Device | None = None,
        *,
        infer: bool = True,
        name: str | None = None,
        width: int | None = None,
        blocking: bool = False,
        threads: int | None = None,
    ) -> None:
        check_thread_count(width, "width")
        check_thread_count(threads, "threads")
        self._spread = find_device(device)._backend.open_spread(width, threads)
        super().__init__(self._spread.home, name, blocking)
        self._infer = bool(infer)
        self._group = self._schedule = Schedule(self._group.description, self._spread, self._infer)
        self._current_call = _CurrentCall()

    def _place(
        self, task: Task[Any], detached: bool, after: tuple[Task[Any], ...]
    ) -> tuple[Task[Any], ...]:
        return self._schedule.place(task, detached, after, self._current_call.priority)

    def _new_order(self) -> Order[Any]:
        return ByConflict(self._infer)

    def _keeps_replays_apart(self, script: Script) -> bool:
        return self._infer and script.conflicts_with_itself

    def _lane_for(self, task: Task[Any], order: tuple[Task[Any], ...], priority: int) -> DeviceLane:
        return self._spread.lane_for(task, order, priority)

    def _step_settled(self, task: Task[Any]) -> None:
        self._spread.retire(task)

    def _priority_of_call(self) -> int:
        return self._current_call.priority

    def _free_lanes(self) -> None:
        self._obstacle = None
        self._schedule.close()

    def empty(self, shape: Shape, dtype: DTypeLike = float, *, pitched: bool = False) -> Array:
        """As `Queue.empty`. The array is valid for all later work on this scheduler."""
        return self._initialised(super().empty(shape, dtype, pitched=pitched), None)

    def _initialised(self, array: Array, filling: Operation | None) -> Array:
        super()._initialised(array, self._spread.allocation(array))
        return super()._initialised(array, filling)

    def _at(self, priority: int, method: Callable[..., T], /, *args: Any, **options: Any) -> T:
        try:
            self._current_call.priority = operator.index(priority)
        except TypeError:
            raise TypeError(
                f"priority must be an int, not {priority!r}; lower runs first"
            ) from None
        try:
            return method(self, *args, **options)
        finally:
            self._current_call.priority = 0

    def launch(
        self,
        kernel: Any,
        extent: Extent | Any,
        *args: Any,
        priority: int = 0,
        **options: Unpack[_LaunchOptions],
    ) -> Task[None]:
        """As `Queue.launch`. Which arrays the kernel writes is inferred from its code."""
        if priority == 0:
            return WorkMethods.launch(self, kernel, extent, *args, **options)
        return self._at(priority, WorkMethods.launch, kernel, extent, *args, **options)

    def launch_reduce(
        self,
        kernel: Kernel,
        extent: Extent,
        *args: Any,
        priority: int = 0,
        **options: Unpack[_ReduceOptions],
    ) -> Task[Any]:
        """As `Queue.launch_reduce`."""
        return self._at(priority, WorkMethods.launch_reduce, kernel, extent, *args, **options)

    def compile(
        self, kernel: Any, *args: Any, priority: int = 0, **options: Unpack[_CompileOptions]
    ) -> Task[None]:
        """As `Queue.compile`."""
        return self._at(priority, WorkMethods.compile, kernel, *args, **options)

    def call(
        self, fn: Callable[..., T], *args: Any, priority: int = 0, **options: Unpack[_Options]
    ) -> Task[T]:
        """As `Queue.call`. It may write any array among `args` that is not marked with `read`."""
        return self._at(priority, WorkMethods.call, fn, *args, **options)

    @overload
    def host_task(
        self,
        fn: Callable[..., Coroutine[Any, Any, T]],
        *args: Any,
        priority: int = 0,
        **options: Unpack[_HostOptions],
    ) -> Task[T]: ...

    @overload
    def host_task(
        self, fn: Callable[..., T], *args: Any, priority: int = 0, **options: Unpack[_HostOptions]
    ) -> Task[T]: ...

    def host_task(
        self, fn: Callable[..., Any], *args: Any, priority: int = 0, **options: Unpack[_HostOptions]
    ) -> Task[Any]:
        """As `Queue.host_task`. It may write any array among `args` not marked with `read`."""
        return self._at(priority, WorkMethods.host_task, fn, *args, **options)

    def marker(self, *, priority: int = 0, **options: Unpack[_Options]) -> Task[None]:
        """A Task that follows all earlier work, unless detached, and precedes all later work."""
        return self._at(priority, WorkMethods.marker, **options)

    def replay(
        self, graph: Graph, times: int = 1, *, priority: int = 0, **options: Unpack[_Options]
    ) -> Task[None]:
        """As `Queue.replay`. It conflicts with whatever one of the graph's tasks does."""
        return self._at(priority, ReplayMethods.replay, graph, times, **options)

    def to_host(
        self,
        array: Array,
        out: NDArray[Any] | None = None,
        *,
        priority: int = 0,
        **options: Unpack[_Options],
    ) -> Task[NDArray[Any]]:
        """As `Queue.to_host`."""
        return self._at(priority, MemoryMethods.to_host, array, out, **options)

    def memcpy(
        self, dst: Array, src: Array, *, priority: int = 0, **options: Unpack[_Options]
    ) -> Task[None]:
        """As `Queue.memcpy`."""
        return self._at(priority, MemoryMethods.memcpy, dst, src, **options)

    def fill(
        self, array: Array, value: Any, *, priority: int = 0, **options: Unpack[_Options]
    ) -> Task[None]:
        """As `Queue.fill`."""
        return self._at(priority, MemoryMethods.fill, array, value, **options)

    def memset(
        self, array: Array, byte: int, *, priority: int = 0, **options: Unpack[_Options]
    ) -> Task[None]:
        """As `Queue.memset`."""
        return self._at(priority, MemoryMethods.memset, array, byte, **options)
