"""The calls of a recording, and the Tasks that they return."""

from __future__ import annotations

from collections.abc import Mapping
from types import CodeType
from typing import Any, NamedTuple, NoReturn

from ..._task import Operation, Task
from ..._task.errors import Error
from ..._task.task import source_line


class Node(NamedTuple):
    operation: Operation
    name: str
    #: The positions of the nodes that it follows, all before its own.
    earlier: tuple[int, ...]
    #: For a function, the places among its arguments that take another node's result.
    results: Mapping[int, int]
    priority: int
    keep: object
    code: CodeType | None
    offset: int

    def describe(self) -> str:
        where = f" (recorded at {source_line(self.code, self.offset)})" if self.code else ""
        return f"task {self.name!r}{where}"


class RecordedTask(Task[Any]):
    """Stands for a node in later calls of its recording. It never runs, and so never ends."""

    __slots__ = ("position",)

    position: int

    def _refuse(self, *args: Any, **keywords: Any) -> NoReturn:
        raise Error(
            f"{self._describe()} was recorded, not run, so it can only be given to later calls of "
            "the same recording; wait for the Task of queue.replay(graph) instead"
        )

    __await__ = wait = done = result = exception = as_future = _span = _check_real = _refuse

    def cancel(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"<Task {self.name!r} on {self._group.description}: recorded>"
