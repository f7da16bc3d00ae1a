"""Submits the steps of a replay, a few passes ahead of their running.

Steps take their places in a communicator's order as they are submitted, and most are submitted
long after `replay` has returned. So the communication of the first and of the last pass is
submitted at the call, and waits at a gate. What was submitted earlier comes before the first, what
is submitted later comes after the last, and the passes between them need only their own order,
since each begins when the one before has ended.
"""

from __future__ import annotations

import copy
import textwrap
from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Protocol

from ..._backend.checks import clamped_priority
from ..._errors import CommError, TaskCancelled
from ..._native import Work
from ..._task import Executor, Group, Operation, Signal, Task, Withdrawal, graph
from ..._task.failure import Failure, add_note
from ..._task.internal import checkpoint, defer
from ..._task.protocols import GroupListener, Reservation
from .plan import ReplayPlan, Segment
from .recorded_graph import RecordedGraph

#: While one round runs, the next is waiting on the device.
_ROUNDS_AHEAD = 2
#: A pass with more last steps than this is followed through one checkpoint, to save edges.
_MOST_EDGES_BETWEEN_PASSES = 4


class ReplayQueue(Protocol):
    """What a replay needs of the queue that it runs on."""

    @property
    def _group(self) -> Group: ...

    @property
    def _executor(self) -> Executor: ...

    def _keeps_replays_apart(self, recorded: RecordedGraph) -> bool:
        """Whether its own order keeps two replays of `recorded` apart."""

    def _executor_for(
        self, task: Task[Any], order: tuple[Task[Any], ...], priority: int
    ) -> Executor:
        """Where to run a step that follows `order`."""

    def _step_settled(self, task: Task[Any]) -> None: ...


class _Gate(Signal):
    label = "gate"

    def withdraw(self, task: Task[Any], reason: str, abandon: bool) -> Withdrawal:
        return Withdrawal.WHOLLY


class _Gated(NamedTuple):
    """The communication of one pass, by position, which cannot start before `gate` has ended."""

    gate: Task[Any]
    tasks: dict[int, Task[Any]]


class ReplayState(GroupListener):
    """The steps of one replay. But for `__init__`, its methods need the graph's lock."""

    def __init__(self, recorded: RecordedGraph, times: int, queue: ReplayQueue) -> None:
        self._group = Group(queue._group.description, internal=True)
        self._group.rank = queue._group.rank
        self._recorded, self._times, self._queue = recorded, times, queue
        self._coroutines = {k: call.on_this_loop() for k, call in recorded.coroutines.items()}
        self._gated: dict[int, _Gated] = {}
        self._reservations: list[Reservation] = []
        self._plan: Any = None
        self._passes_submitted = 0
        #: If the plan is linked: how many passes come before those that run as one program.
        self._linked_from = 0
        #: The ends of the rounds under way. A round is a pass, or several of a lone graph.
        self._rounds: deque[Task[Any]] = deque()
        self._previous: tuple[Task[Any], ...] = ()
        #: For each step's task, the step and the number of passes up to the end of its round.
        self._origins: dict[Task[Any], tuple[Segment, int]] = {}
        self._first_failure: Failure | None = None
        self._stopping = False
        self.has_started = False

    def take_tickets(self, replay: Task[Any]) -> None:
        if not self._recorded.communications or not self._times:
            return
        self._reservations = [order.reserve() for order in self._recorded.orders]
        self._submit_gated(0, replay)
        if self._times > 1:
            self._submit_gated(self._times - 1, replay)

    def _submit_gated(self, number: int, replay: Task[Any]) -> None:
        self._group.listener = self
        gate = graph.new_task(_Gate(), self._group)
        graph.submit(gate, (), ())
        gated = self._gated[number] = _Gated(gate, {})
        for position in self._recorded.communications:
            task = self._new_task(
                self._recorded.nodes[position].operation, position, graph.info(replay).executor
            )
            gated.tasks[position] = task
            graph.submit(task, (), (gate,))

    def _new_task(
        self,
        operation: Operation,
        position: int,
        executor: Executor | None = None,
        name: str | None = None,
    ) -> Task[Any]:
        node = self._recorded.nodes[position]
        name = node.name if name is None else name
        return graph.new_task(operation, self._group, executor, name, origin=node.origin)

    def start(self, replay: Task[Any], plan: ReplayPlan) -> None:
        self._group.acts_for, self._plan, self.has_started = replay, plan, True
        self._group.listener = self
        self._previous = graph.issued_predecessors(replay)
        self._advance()

    def _advance(self) -> None:
        replay = self._group.acts_for
        if replay is None:
            return
        if (facts := graph.info(replay)).is_resolved:
            self._stop(facts.value)
        if self._stopping:
            self._wind_down(replay)
        else:
            self._keep_ahead(replay)
        graph.note_steps(replay, tuple(self._rounds))

    def _keep_ahead(self, replay: Task[Any]) -> None:
        rounds = self._rounds
        while rounds and graph.is_settled(rounds[0]):
            rounds.popleft()
        try:
            while len(rounds) < _ROUNDS_AHEAD and self._passes_submitted < self._times:
                self._submit_round(graph.info(replay).priority)
        except Exception as error:
            self._fail(Failure(error, graph.describe(replay)))
        except BaseException as interruption:  # Ctrl-C, with half a pass submitted
            reason = f"{graph.describe(replay)} was interrupted by {type(interruption).__name__}"
            self._fail(Failure(TaskCancelled(reason), graph.describe(replay), seen=True))
            raise
        else:
            if not rounds:
                self._conclude(replay)

    def _submit_round(self, priority: int) -> None:
        plan, number = self._plan, self._passes_submitted
        count = min(plan.whole.most_passes, self._times - number) if plan.whole else 1
        gated, segments = self._gated.pop(number, None), plan.segments
        if plan.linked and not gated:  # all passes but the last
            count = self._times - 1 - number
            segments = [Segment(None, plan.linked.repeated(count), (0,), (), {}, 0)]
            self._linked_from = number
        self._passes_submitted += count
        tasks: list[Task[Any]] = []
        with ExitStack() as room:
            for reservation in () if gated else self._reservations:
                room.enter_context(reservation)
            for step in segments:
                order = tuple([tasks[earlier] for earlier in step.earlier]) or self._previous
                task = gated and gated.tasks.get(step.positions[0])
                is_new = not task
                task = task or self._task_for(step, count, priority, tasks)
                level = clamped_priority(priority + step.priority)
                graph.assign(task, self._queue._executor_for(task, order, level), level)
                self._origins[task] = step, self._passes_submitted
                graph.submit(task, order, ()) if is_new else graph.follow(task, order)
                tasks.append(task)
        if gated:
            graph.finish(gated.gate)
        last = tuple([tasks[k] for k in (plan.last_segments if segments is plan.segments else [0])])
        end = checkpoint(last, self._advance)
        self._rounds.append(end)
        self._previous = last if len(last) <= _MOST_EDGES_BETWEEN_PASSES else (end,)

    def _task_for(
        self, step: Segment, count: int, priority: int, tasks: list[Task[Any]]
    ) -> Task[Any]:
        if step.device_graph is not None:
            launch = step.device_graph.launch(count, self._queue._executor.priority + priority)
            name = None
            if graph.observers:
                names = dict.fromkeys(str(self._recorded.nodes[k].name) for k in step.positions)
                name = f"replayed {textwrap.shorten(', '.join(names), 60, placeholder='…')}"
            return self._new_task(launch, step.positions[0], name=name)
        position = step.positions[0]
        operation: Any = self._coroutines.get(position, step.operation)
        if step.results:
            operation = copy.copy(operation)
            operation.args = tuple(
                tasks[step.results[place]] if place in step.results else arg
                for place, arg in enumerate(operation.args)
            )
        return self._new_task(operation, position)

    def settled(self, task: Task[Any]) -> None:
        facts = graph.info(task)
        origin, failure = self._origins.pop(task, None), facts.failure
        if origin is not None:
            self._queue._step_settled(task)
        if failure is None:
            return
        if origin is not None and facts.value is failure.error and not task.cancelled():
            error, recorded, times = failure.error, self._recorded, self._times
            if origin[0] in self._plan.segments:
                note_culprit(error, recorded, origin[0], facts.operation, origin[1], times)
            else:
                note_place(error, recorded, task, self._linked_from, times)
        self._fail(failure)

    def _fail(self, failure: Failure) -> None:
        if not self._stopping:
            self._first_failure = failure
            self._stop(failure.error)

    def replay_ended_early(self, replay: Task[Any]) -> None:
        if not self.has_started:
            self._group.acts_for = replay
        self._stop(graph.info(replay).value)
        defer(self._advance)

    def _stop(self, cause: BaseException) -> None:
        """Start nothing more, and wait for no peer, which may be waiting for a skipped step."""
        if not self._stopping:
            self._stopping = True
            defer(partial(self._withdraw, "its replay was stopped", True, cause))

    def withdraw(self, reason: str, abandon: bool) -> bool:
        """Withdraw what has not started, and say whether there was any."""
        stopped = self._withdraw(reason, abandon, None) or self._passes_submitted < self._times
        self._stopping |= stopped
        return stopped and self._first_failure is None

    def _withdraw(self, reason: str, abandon: bool, cause: BaseException | None) -> bool:
        tasks, was_stopping = self._group.unfinished, self._stopping
        self._stopping = True  # so that `settled` does not take these for failures
        withdrawn = graph.withdraw(tasks, reason, abandon=abandon) > 0
        self._stopping = was_stopping or withdrawn
        for task in tasks:
            error = graph.info(task).value
            if task.cancelled() and error is not cause and error.__cause__ is None:
                error.__cause__ = cause  # a Comm that this breaks gives it as the reason
        defer(self._advance)
        return withdrawn

    def _wind_down(self, replay: Task[Any]) -> None:
        # If no step was submitted, the work before the replay is still among the previous.
        pending = (*self._group.unfinished, *(t for t in self._previous if not graph.is_settled(t)))
        if not pending:
            self._conclude(replay)
        elif all(map(graph.is_settled, self._rounds)):
            self._rounds = deque([checkpoint(pending, self._advance)])

    def _conclude(self, replay: Task[Any]) -> None:
        first, self._group.acts_for = self._first_failure, None
        if first is not None and not graph.info(replay).is_resolved:
            for other in [failure for failure in self._group.unseen if failure is not first]:
                add_note(first.error, f"{other.culprit} also raised {other.error!r}")
                other.see()
            first.see()
            graph.fail(replay, first.error)
        else:
            # A step may fail after its replay was withdrawn. That is the queue's to report.
            for failure, error in list(self._group.unseen.items()):
                if isinstance(error, CommError):
                    failure.see()
                else:
                    self._queue._group.add(failure, error)
            if self.has_started:
                graph.finish(replay)
        # A broken Comm keeps the step that broke it, and through that step's group this object. So
        # drop the recording, or its arrays would live as long as the Comm.
        graph.release((self._recorded, self._plan, self._coroutines, self._previous))
        self._group.listener = None
        del self._recorded, self._plan, self._previous, self._queue
        self._coroutines, self._gated, self._first_failure = {}, {}, None

    def needs_this_thread(self, replay: Task[Any], forever: bool) -> str | None:
        """For the passes to come; the steps that are under way are among the replay's ancestors."""
        if self._stopping or self._passes_submitted == self._times:
            return None
        reasons = (call.needs_this_thread(replay, forever) for call in self._coroutines.values())
        return next(filter(None, reasons), None)

    def waits_for(self) -> str | None:
        for task, (_, number) in self._origins.items():
            if graph.info(task).state != graph.State.HELD:
                reason = graph.info(task).operation.waits_for(task) or "running"
                return f"in pass {number} of {self._times}, at {task.name!r}: {reason}"
        return None


def note_place(
    error: BaseException, recorded: RecordedGraph, task: Task[Any], before: int, times: int
) -> None:
    """Say which recorded call of a linked program raised. `before` passes were not part of it."""
    if recorded.plan and recorded.plan.linked and (place := recorded.plan.linked.place_of(task)):
        node = recorded.nodes[place[0]]
        add_note(error, f"raised by {node.describe()} in pass {before + place[1] + 1} of {times}")


def note_culprit(
    error: BaseException,
    recorded: RecordedGraph,
    step: Segment,
    operation: Operation | None,
    number: int,
    times: int,
) -> None:
    """Say which recorded call raised. `number` counts the passes up to the end of `operation`."""
    position, which = step.positions[0], f"pass {number}"
    if step.device_graph is not None:
        if not isinstance(operation, Work) or not (culprit := step.device_graph.culprit(operation)):
            return
        position, later = step.positions[culprit[0]], culprit[1]
        if later is not None:
            which = f"pass {number - later}"
        elif operation.count > 1:
            which = f"one of the passes {number - operation.count + 1} to {number}"
    node = recorded.nodes[position]
    add_note(error, f"raised by {node.describe()} in {which} of {times}")
