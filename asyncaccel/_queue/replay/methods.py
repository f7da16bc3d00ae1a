"""A queue's methods for recording and replaying."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from ..._backend.checks import checked_int
from ..._errors import Error
from ..._task import After, Executor, Task, dependencies
from ..._task import graph as task_graph
from ..._task.blocks import with_block
from ..base import BaseQueue
from .operation import Replay
from .recorded_graph import RecordedGraph
from .recording import Graph, Recording

_MAX_TIMES = 2**63 - 1


class ReplayMethods(BaseQueue):
    """The private methods are right for a queue that runs everything in order, on one executor."""

    def _keeps_replays_apart(self, recorded: RecordedGraph) -> bool:
        return True

    def _executor_for(
        self, task: Task[Any], order: tuple[Task[Any], ...], priority: int
    ) -> Executor:
        return self._executor

    def _step_settled(self, task: Task[Any]) -> None:
        pass

    @with_block
    def record(self, *, name: str = "replay") -> Generator[Graph, None, None]:
        """Record the work that is submitted to this queue inside the block, instead of running it.

        Scalars are read now, arrays in each replay. A recorded call's Task cannot be waited for,
        but later calls of the block take it as `after=` or as an argument. Results need `out=`,
        and arrays must be allocated beforehand.
        """
        target = Graph(name, self.device)
        recording = Recording(self, self._group.description, self._executor, self._new_order())
        with task_graph.lock:
            self._check_usable()
            if self._recording is not None:
                raise Error(f"{self._group.description} is recording already; end that block first")
            self._recording = recording
        complete = False
        try:
            yield target
            recording.check_copies()
            complete = True
        finally:
            with task_graph.lock:
                self._recording = None
                recording.end(target, complete=complete)

    def replay(
        self,
        graph: Graph,
        times: int = 1,
        *,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
        priority: int = 0,
    ) -> Task[None]:
        """Run a recorded graph `times` times, as one Task. Its passes never overlap.

        The first failure ends it. Its communication takes its place in each Comm's order now, for
        all passes. `times=0` only prepares the graph, as the first replay otherwise does.
        """
        recorded = graph._recorded if type(graph) is Graph else None
        if (
            recorded is None
            or recorded.backend is not self._backend
            or recorded.generation != task_graph.generation()
        ):
            recorded = self._recorded_of(graph)
        if type(times) is not int or not 0 <= times <= _MAX_TIMES:
            times = _checked_times(times)
        for order in recorded.orders:
            order.check_usable()
        for guard in recorded.guards:
            guard.claim()
        replay = Replay(recorded, times, self)
        if recorded.awaited:
            after = (*dependencies(after, recorded=True), *recorded.awaited)
        if (recorded.plan is None or recorded.plan.whole is None) and self._recording is None:
            self._check_usable()
            replay.prepare()
        return self._submit(replay, after, name, timed, keep, priority)

    def _recorded_of(self, graph: Graph) -> RecordedGraph:
        if not isinstance(graph, Graph):
            raise TypeError(
                f"replay takes the graph of `with queue.record() as graph`, not {graph!r}"
            )
        recorded = graph._finished()
        if recorded.generation != task_graph.generation():
            raise task_graph.inherited(f"graph {graph.name!r}")
        if recorded.backend is not self._backend:
            raise TypeError(
                f"graph {graph.name!r} was recorded on {graph.device} and the queue is on "
                f"{self.device}; replay it on a queue of its own device"
            )
        return recorded


def _checked_times(times: Any) -> int:
    count = checked_int(times, "times")
    if not 0 <= count <= _MAX_TIMES:
        raise ValueError(f"times must be from 0 to {_MAX_TIMES}, not {count}")
    return count
