"""The one Task that stands for all passes of a replay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._backend import MARKER
from ..._errors import CommError, TaskCancelled
from ..._native import Work
from ..._task import Operation, Task, Withdrawal, graph
from ..._task.failure import Failure
from ..._task.internal import checkpoint
from .recorded_graph import Planning, RecordedGraph
from .state import ReplayQueue, ReplayState, note_culprit, note_place


class Replay(Operation):
    """One call of `queue.replay`; unlike other operations, it serves only one task.

    If the recording is a single device graph, or a single program, its task is issued as that.
    Otherwise a `ReplayState` submits a step for each segment of each pass.
    """

    on_device = True
    _planning: Planning | None = None
    _launch: Work | None = None
    _state: ReplayState | None = None
    _program: Operation | None = None
    _was_interrupted = _has_issued_program = False

    def __init__(self, recorded: RecordedGraph, times: int, queue: ReplayQueue) -> None:
        self.recorded, self.times, self._queue = recorded, times, queue

    def prepare(self) -> None:
        """For a recording that may need steps. Call it on the submitting thread."""
        recorded = self.recorded
        if recorded.plan is not None and recorded.plan.linked is not None and self.times:
            self._program = recorded.plan.linked.repeated(self.times)
            return
        self._state = ReplayState(recorded, self.times, self._queue)
        if recorded.plan is None:
            self._planning = recorded.planning()
            self.prerequisites = self._planning.prerequisites

    @property
    def label(self) -> str:
        return self.recorded.name

    @property
    def external(self) -> bool:  # type: ignore[override]
        return self.recorded.external

    @property
    def cancellable(self) -> bool:  # type: ignore[override]
        has_started = self._has_issued_program or (self._state and self._state.has_started)
        return self.recorded.cancellable and not has_started

    @property
    def follows_all(self) -> bool:  # type: ignore[override]
        return self.recorded.has_marker

    precedes_all = follows_all

    @property
    def calls_functions(self) -> bool:
        return self.recorded.calls_functions

    @property
    def is_thread_bound(self) -> bool:  # type: ignore[override]
        return bool(self.recorded.coroutines)

    def operands(self) -> Sequence[Any]:
        return ()  # each recorded call has seen to its own

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return self.recorded.accesses

    def indirect_arrays(self) -> Sequence[Any]:
        return self.recorded.indirect_arrays

    def evident_writes(self) -> Sequence[Any]:
        return self.recorded.evident_writes

    @property
    def has_unknown_accesses(self) -> bool:  # type: ignore[override]
        return self.recorded.has_unknown_accesses

    def submitted(self, task: Task[Any]) -> None:
        recorded = self.recorded
        latest, recorded.latest = recorded.latest, task
        if latest is not None:
            is_ordered = graph.info(latest).group is self._queue._group
            is_ordered = is_ordered and self._queue._keeps_replays_apart(recorded)
            if recorded.fence or not is_ordered:
                self._keep_apart(None if is_ordered else latest)
        if self._state is not None:
            self._state.take_tickets(task)
        elif self._program is not None:
            self._program.submitted(task)

    def _keep_apart(self, latest: Task[Any] | None) -> None:
        """Replays of one graph share its scratch memory, so those on two queues must not overlap.
        Wait for the earlier ones that this queue's order leaves out, but not for their success."""
        recorded = self.recorded
        # A replay that was skipped no longer waits for its fence, so the next must do so.
        earlier = (recorded.fence, latest)
        pending = tuple(each for each in earlier if each and not graph.is_settled(each))
        recorded.fence = checkpoint(pending) if pending else None
        if recorded.fence:
            self.prerequisites += (recorded.fence,)

    def start(self, task: Task[Any]) -> None:
        recorded = self.recorded
        if self._program is not None:
            self._program.start(task)
            self._has_issued_program = True
            return
        if self._planning is not None:
            try:
                recorded.plan = self._planning.get()
            except Exception as error:
                graph.fail(task, error)
                self.ended_early(task)
                return
        plan = recorded.plan
        assert plan is not None
        whole, facts = plan.whole, graph.info(task)
        executor = facts.executor
        assert executor is not None
        if not (self.times and plan.segments):
            self._state = None
            executor.issue(task, MARKER)
        elif whole is not None and self.times <= whole.most_passes:
            self._state = None
            self._launch = whole.launch(self.times, executor.priority + facts.priority)
            executor.issue(task, self._launch, self._ended)
        else:
            self._state = self._state or ReplayState(recorded, self.times, self._queue)
            self._state.start(task, plan)

    def _ended(self, error: BaseException | None) -> None:
        if error is None:
            return
        plan = self.recorded.plan
        assert plan is not None
        note_culprit(error, self.recorded, plan.segments[0], self._launch, self.times, self.times)
        if self._was_interrupted and not isinstance(error, TaskCancelled):
            self._leave_to_queue(error)
        raise error

    def _leave_to_queue(self, error: BaseException) -> None:
        """A pass has failed after the replay was withdrawn, whose task has its outcome already."""
        self._queue._group.add(Failure(error, f"a replay of {self.label!r}"), error)

    def failed(self, task: Task[Any], error: BaseException) -> None:
        assert self._program is not None
        note_place(error, self.recorded, task, 0, self.times)
        if graph.info(task).is_resolved and not isinstance(error, TaskCancelled | CommError):
            self._leave_to_queue(error)
        self._program.failed(task, error)

    def withdraw(self, task: Task[Any], reason: str, abandon: bool) -> Withdrawal:
        plan = self.recorded.plan
        if self._program is not None:  # its peers may be waiting for a step that is left out
            return self._program.withdraw(task, reason, True)
        if self._state is not None:
            is_stopped = self._state.withdraw(reason, abandon)
        else:
            is_stopped = bool(
                plan and plan.whole and self._launch and plan.whole.withdraw_rest(self._launch)
            )
            self._was_interrupted |= is_stopped
        return Withdrawal.PARTLY if is_stopped else Withdrawal.TOO_LATE

    def ended_early(self, task: Task[Any]) -> None:
        if self._state is not None:
            self._state.replay_ended_early(task)
        elif self._program is not None:
            self._program.ended_early(task)

    def needs_this_thread(self, task: Task[Any], forever: bool) -> str | None:
        part = self._state or self._program
        return None if part is None else part.needs_this_thread(task, forever)

    def waits_for(self, task: Task[Any]) -> str | None:
        plan = self.recorded.plan
        if self._program and plan and plan.linked and (place := plan.linked.place_of(task)):
            where = (
                f"in pass {place[1] + 1} of {self.times}, at {self.recorded.nodes[place[0]].name!r}"
            )
            return f"{where}: {self._program.waits_for(task) or 'running'}"
        return None if self._state is None else self._state.waits_for()
