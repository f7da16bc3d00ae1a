"""Calls that have a Task where an array belongs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from .._kernel.frozen import rebuild_tuple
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
        return (*dependencies(after), *_tasks_in(self._args))

    def start(self, task: Task[Any]) -> None:
        operation = self._bind(*_with_results(self._args))
        executor = graph.info(task).executor
        assert executor is not None
        # The results may be another library's arrays, which name a stream to wait for.
        graph.restart_as(task, operation, *executor.caller_work(operation, None, in_call=False))


def _tasks_in(value: object) -> Iterator[Task[Any]]:
    if isinstance(value, Task):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tasks_in(item)


def _with_results(value: Any) -> Any:
    if isinstance(value, tuple):
        return rebuild_tuple(value, [_with_results(item) for item in value])
    return graph.info(value).value if isinstance(value, Task) else value
