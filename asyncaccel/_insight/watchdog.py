"""Noticing that nothing has finished for a long time."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Any

from .._task import Observer, Task, graph
from .._task.progress_thread import progress_thread
from .pending import unfinished


class Watchdog(Observer):
    """Calls `alarm` with a report, once for each stall. The graph's lock is then held.

    It has no thread of its own: the progress thread ticks whenever there are tasks.
    """

    def __init__(self, seconds: float, alarm: Callable[[str], None]) -> None:
        self._seconds, self._alarm = seconds, alarm
        self._due = monotonic() + seconds

    def start(self) -> None:
        with graph.lock:
            if self not in graph.observers:
                graph.observers.append(self)
            progress_thread.checks[self._check] = None

    def stop(self) -> None:
        with graph.lock:
            graph.observers.remove(self)
            del progress_thread.checks[self._check]

    def submitted(
        self, task: Task[Any], order: tuple[Task[Any], ...], after: tuple[Task[Any], ...]
    ) -> None:
        # The first task after an idle hour must not be reported as stuck for that hour.
        if len(graph.busy) == graph.info(task).group.pending == 1:
            self._due = monotonic() + self._seconds

    def settling(self, task: Task[Any]) -> None:
        self._due = monotonic() + self._seconds

    def _check(self) -> None:
        if monotonic() > self._due and (stuck := unfinished()):
            self._due = inf
            self._alarm(f"nothing has finished for {self._seconds:g} s; {stuck}")
