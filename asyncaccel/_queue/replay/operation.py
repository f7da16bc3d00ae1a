"""The one Task that stands for all passes of a replay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._backend.stretch import Passes
from ..._task import Operation, Task, graph
from ..._task.errors import TaskCancelled
from ..._task.failure import Failure
from ..._task.internal import checkpoint
from .run import ReplayQueue, Run, note_culprit
from .script import Planning, Script


class Replay(Operation):
    """Goes to the lane itself if the graph is one stretch. Otherwise a `Run` submits its steps.

    Unlike other operations it serves only one task.
    """

    on_lane = True
    _planning: Planning | None = None
    _passes: Passes | None = None
    _run: Run | None = None
    _was_interrupted = False

    def __init__(self, script: Script, times: int, queue: ReplayQueue) -> None:
        self.script, self.times, self._queue = script, times, queue

    def prepare(self) -> None:
        """For a graph that is not known to be one stretch. Call it on the submitting thread."""
        script = self.script
        self._run = Run(script, self.times, self._queue)
        if script.plan is None:
            self._planning = script.planning()
            self.prerequisites = self._planning.prerequisites

    @property
    def label(self) -> str:
        return self.script.name

    @property
    def external(self) -> bool:  # type: ignore[override]
        return self.script.external

    @property
    def cancellable(self) -> bool:  # type: ignore[override]
        return self.script.cancellable and not (self._run and self._run.has_started)

    @property
    def follows_all(self) -> bool:  # type: ignore[override]
        return self.script.has_marker

    precedes_all = follows_all

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return self.script.accesses

    def submitted(self, task: Task[Any]) -> None:
        script = self.script
        latest, script.latest = script.latest, task
        if latest is not None and (
            script.fence
            or latest._group is not task._group
            or not self._queue._keeps_replays_apart(script)
        ):
            self._keep_apart(latest, task)
        if self._run is not None:
            self._run.claim_places(task)

    def _keep_apart(self, latest: Task[Any], task: Task[Any]) -> None:
        """Wait for earlier replays that the queue's order leaves out, but not for their success."""
        script = self.script
        is_ordered = latest._group is task._group and self._queue._keeps_replays_apart(script)
        # A replay that was skipped no longer waits for its fence, so the next must do so.
        earlier = (script.fence, None if is_ordered else latest)
        pending = tuple(each for each in earlier if each and each._state != graph.SETTLED)
        script.fence = checkpoint(pending) if pending else None
        if script.fence:
            self.prerequisites += (script.fence,)

    def start(self, task: Task[Any]) -> None:
        script = self.script
        if self._planning is not None:
            try:
                script.plan = self._planning.get()
            except Exception as error:
                graph.fail(task, error)
                self.dropped(task)
                return
        plan = script.plan
        assert plan is not None
        stretch = plan.whole
        if not (self.times and plan.steps):
            self._run = None
            script.backend.marker().start(task)
        elif stretch is not None and self.times <= stretch.most_passes:
            self._run = None
            self._passes = stretch.passes(self.times, task._lane.priority)
            self._passes.start(task)
        else:
            self._run = self._run or Run(script, self.times, self._queue)
            self._run.start(task, plan)

    def result(self) -> None:
        """Like `exception`, this is for the CPU's lane, which asks the task's own operation."""

    def exception(self, word: int) -> BaseException:
        passes: Any = self._passes
        plan, error = self.script.plan, passes.exception(word)
        assert plan is not None
        note_culprit(error, self.script, plan.steps[0], passes, self.times, self.times)
        if self._was_interrupted and not isinstance(error, TaskCancelled):
            # The task has its outcome, so this is for the queue to report.
            self._queue._group.add(Failure(error, f"a replay of {self.label!r}"), error)
        return error  # type: ignore[no-any-return]

    def interrupt(self, task: Task[Any], reason: str, abandon: bool) -> bool | None:
        if self._run is not None:
            return self._run.interrupt(reason, abandon)
        if self._passes is not None and self._passes.withdraw_rest():
            self._was_interrupted = True
            return True
        return None

    def dropped(self, task: Task[Any]) -> None:
        if self._run is not None:
            self._run.dropped(task)

    def needs_this_thread(self, task: Task[Any], forever: bool) -> str | None:
        return None if self._run is None else self._run.needs_this_thread(task, forever)

    def waits_for(self, task: Task[Any]) -> str | None:
        return None if self._run is None else self._run.waits_for()
