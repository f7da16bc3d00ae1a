"""Calls that have a Task where an array belongs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._array import array_ref, arrays_in
from .._native import tasks_in, with_results
from .._task import After, Operation, Task, dependencies, graph


class Deferred(Operation):
    """Binds a call once the Tasks among its arguments have their results, and then runs as that."""

    # Even a Scheduler that infers nothing must not let it overtake the filling of a new array.
    has_unknown_accesses = follows_all = True

    def __init__(self, label: str, bind: Callable[..., Operation], *args: object) -> None:
        self._label, self._bind, self._args = label, bind, _as_they_are_now(args)
        # Another library's array says to wait for the stream that is current when it is asked. That
        # must be the caller's, so it is asked now, and not on whichever thread starts the task.
        self._operands = [array_ref(array).owner for array in arrays_in(args)]

    def operands(self) -> Sequence[Any]:
        return self._operands

    evident_writes = operands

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


def _as_they_are_now(value: Any) -> Any:
    """Scalars are read in the call, and a record is the one kind that can change afterwards."""
    if isinstance(value, np.void):
        return value.copy()
    return tuple(map(_as_they_are_now, value)) if type(value) is tuple else value
