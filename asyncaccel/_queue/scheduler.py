"""The out-of-order queue."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from .._array import Array
from .._backend import MARKER, Device
from .._backend import device as find_device
from .._backend.checks import Shape, check_thread_count
from .._task import Executor, Operation, Task
from .memory import MemoryMethods
from .ordering import ByConflict, Order, Schedule
from .replay import ReplayMethods
from .replay.recorded_graph import RecordedGraph
from .work import WorkMethods


class Scheduler(MemoryMethods, WorkMethods, ReplayMethods):
    """Runs tasks on one device in any order that gives the results of their submission order.

    It is used like a `Queue`. A task follows the earlier tasks that it conflicts with: those whose
    arrays share an element with its own, if one of the two may write there. A function's arrays are
    all that it can reach, through closures, attributes and globals too. The other tasks run
    concurrently, and a failure stops only the tasks that follow the failed one. Each call that
    submits work also takes `priority=`; of the tasks that are ready, a lower one runs first.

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
        self._pool = find_device(device)._backend.open_pool(width, threads)
        super().__init__(self._pool.allocation_executor, name, blocking)
        self._infer = bool(infer)
        self._group.listener = self._schedule = Schedule(self._pool, MARKER, self._infer)

    def _new_order(self) -> Order[Any]:
        return ByConflict(self._infer)

    def _keeps_replays_apart(self, recorded: RecordedGraph) -> bool:
        return self._infer and recorded.conflicts_with_itself

    def _executor_for(
        self, task: Task[Any], order: tuple[Task[Any], ...], priority: int
    ) -> Executor:
        return self._pool.executor_for(task, order, priority)

    def _step_settled(self, task: Task[Any]) -> None:
        self._pool.retire(task)

    def _close_executors(self) -> None:
        self._obstacle = None
        self._schedule.close()

    def empty(self, shape: Shape, dtype: DTypeLike = float, *, pitched: bool = False) -> Array:
        """As `Queue.empty`. The array is valid for all later work on this scheduler."""
        return self._initialised(super().empty(shape, dtype, pitched=pitched), None)

    def _initialised(self, array: Array, filling: Operation | None) -> Array:
        super()._initialised(array, self._pool.allocation(array))
        return super()._initialised(array, filling)
