"""The observer behind a profile."""

from __future__ import annotations

from collections import defaultdict, deque
from functools import cache
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from .._backend.placement import process_rank
from .._errors import DependencyError, TaskCancelled
from .._native import TaskInfo
from .._task import Observer, Task, graph
from .._task.graph import progress
from .._task.protocols import current_rank
from .events import COMMUNICATION, TaskEvent, TaskStats
from .totals import BusyTime, NameTotals

#: A task after a drain lists the tasks that the drain stands for. Each drain follows the one before
#: it, so in a long loop that list would grow without end.
_MAX_JOINED = 1024


class Summary(NamedTuple):
    """All that is known of a profile, apart from its events."""

    #: On the monotonic clock.
    began: float
    duration: float
    stats: dict[str, TaskStats]
    busy: dict[str, float]


class Recorder(Observer):
    """Notes as little as it can while tasks run, and leaves the rest to whoever reads it."""

    def __init__(self, max_events: int) -> None:
        #: Started inside a rank, it leaves out the other ranks of this process.
        self._rank = current_rank.get()
        self._open: dict[Task[Any], tuple[float, int | None, tuple[int, ...]]] = {}
        self._awaited: dict[Task[Any], tuple[Task[Any], ...]] = {}
        self._records: deque[tuple[Any, ...]] = deque(maxlen=max_events)
        self._totals = NameTotals()
        self._busy: defaultdict[Any, BusyTime] = defaultdict(BusyTime)
        #: For each GPU, the least time between a task's end on its clock and the host's hearing of
        #: it. That is as near as we can know how far the two clocks are apart.
        self._lags: dict[Any, float] = {}
        self._began, self._first_serial = monotonic(), graph.submissions()
        self._stopped: float | None = None
        with graph.lock:
            graph.observers.append(self)

    def stop(self) -> None:
        """Take no new tasks. Those that were submitted so far are still recorded when they end."""
        progress()
        with graph.lock:
            self._stopped = monotonic()
            if not self._open:
                self.detach()

    def detach(self) -> None:
        with graph.lock:
            if self in graph.observers:
                graph.observers.remove(self)

    def submitted(
        self, task: Task[Any], order: tuple[Task[Any], ...], after: tuple[Task[Any], ...]
    ) -> None:
        if self._stopped is not None:
            return
        facts = graph.info(task)
        rank = _rank_of_step(facts) if facts.group.internal else current_rank.get()
        if rank != self._rank and self._rank is not None:
            return
        if facts.operation.is_communication:
            self._awaited[task] = order + after
        graph.measure(task)
        self._open[task] = (monotonic(), rank, self._serials(order + after))

    def _serials(self, tasks: tuple[Task[Any], ...]) -> tuple[int, ...]:
        serials: list[int] = []
        for task in tasks:
            if _is_join(facts := graph.info(task)) and task in self._open:
                serials += self._open[task][2][:_MAX_JOINED]
            else:
                serials.append(facts.serial)
        return tuple(serials)

    def settling(self, task: Task[Any]) -> None:
        submission = self._open.pop(task, None)
        if submission is None:
            return
        if self._stopped is not None:
            self._stopped = monotonic()
            if not self._open:
                graph.after_unlock(self.detach)  # the list of observers is being walked
        facts = graph.info(task)
        times, operation, executor = facts.times, facts.operation, facts.executor
        awaited = self._awaited.pop(task, ()) if self._awaited else ()
        error = None if facts.failure is None else type(facts.value)
        if times is None or error is DependencyError or error is TaskCancelled:
            return  # it never ran

        device = None
        if executor is not None and facts.is_on_device:
            device = executor.device
            busy = self._busy[device]
            busy.spans.append(times)
            if len(busy.spans) > busy.limit + len(self._open):
                busy.compact(self._horizon(device))
            if error is None and not executor.backend.is_host:  # it has a clock of its own
                self._lags[device] = min(facts.noticed_end - times[1], self._lags.get(device, inf))
        elif _is_join(facts):
            return
        elif awaited:
            times = self._without_waiting(times, awaited)
        if (origin := facts.origin) is None:
            return  # a step that no line submitted counts only towards busy time

        name = task.name
        nbytes = 0 if error else operation.bytes_moved(task)
        seconds = times[1] - times[0]
        self._totals.add(name, 1, seconds, seconds, seconds, nbytes)
        place = device or (COMMUNICATION if operation.is_communication else "host")
        queue = facts.group.description
        self._records.append(
            (name, origin, queue, place, times, nbytes, error, facts.serial, submission)
        )

    def _without_waiting(
        self, times: tuple[float, float], awaited: tuple[Task[Any], ...]
    ) -> tuple[float, float]:
        """A halo exchange starts as soon as the GPU has been given the kernel before it. The time
        until that kernel ends is the kernel's, and must not count as communication."""
        started, ended = times
        for earlier in map(graph.info, awaited):
            if earlier.times and earlier.state == graph.State.SETTLED:
                lag = self._lags.get(earlier.executor and earlier.executor.device, 0.0)
                started = max(started, earlier.times[1] + lag)
        return min(started, ended), ended

    def _horizon(self, device: Any) -> float:
        """No task that is still to end on `device` has started before this time on its clock."""
        issued = (
            facts.times[0]
            for facts in map(graph.info, self._open)
            if facts.times and facts.is_on_device and facts.executor
            if facts.executor.device is device
        )
        return min(issued, default=monotonic()) - self._lags.get(device, 0.0)

    def summary(self) -> Summary:
        progress()
        with graph.lock:
            busy = {str(device): each.seconds() for device, each in self._busy.items()}
            duration = (self._stopped or monotonic()) - self._began
            return Summary(self._began, duration, self._totals.stats(), busy)

    def events(self) -> list[TaskEvent]:
        progress()
        with graph.lock:
            records, lags = list(self._records), dict(self._lags)
        origin, own_rank, events = cache(graph.source_line), process_rank(), []
        for name, at, queue, place, times, nbytes, error, number, submission in records:
            submitted, rank, earlier = submission
            shift = lags.get(place, 0.0) - self._began
            events.append(
                TaskEvent(
                    str(name),
                    origin(*at),
                    queue,
                    own_rank if rank is None else rank,
                    str(place),
                    min(submitted - self._began, times[0] + shift),  # never after its start
                    times[0] + shift,
                    times[1] + shift,
                    nbytes,
                    error and error.__name__,
                    number,
                    tuple(
                        number for number in dict.fromkeys(earlier) if number >= self._first_serial
                    ),
                )
            )
        return events


def _rank_of_step(step: TaskInfo) -> int | None:
    """Whichever thread makes progress submits a step, so the current rank says nothing."""
    rank = step.group.rank
    return step.executor.rank if rank is None and step.executor else rank


def _is_join(task: TaskInfo) -> bool:
    """Whether it only stands for other tasks, as `all_of` and `drain` do."""
    return task.executor is None and task.operation.runs_after_failure
