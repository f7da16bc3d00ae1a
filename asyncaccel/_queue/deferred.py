"""Calls that have a Task where an array belongs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._native import tasks_in, with_results
from .._task import After, Operation, Task, dependencies, graph


class Deferred(Operation):
    """Binds a call once the Tasks among its arguments have their results, and then runs as that."""

    has_unknown_accesses = True

    def __init__(self, label: str, bind: Callable[..., Operation], *args: object) -> None:
        self._label, self._bind, self._args = label, bind, args

    @property
    def label(self) -> str:
        return self._label

    def with_dependencies(self, after: After) -> tuple[Task[Any], ...]:
        return (*dependencies(after), *tasks_in(self._args))

    def start(self, task: Task[Any]) -> None:
        operation = self._bind(*with_results(self._args))
        executor = graph.info(task).executor
        assert executor is not None
        # The results may be another library's arrays, which name a stream to wait for.
        graph.restart_as(task, operation, *executor.caller_work(operation, None, in_call=False))
