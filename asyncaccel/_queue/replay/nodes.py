"""The calls of a recording, and the Tasks that they return."""

from __future__ import annotations

from collections.abc import Mapping
from types import CodeType
from typing import Any, NamedTuple

from ..._task import Operation, Task, graph


class Node(NamedTuple):
    operation: Operation
    name: str
    #: The positions of the nodes that it follows, all before its own.
    earlier: tuple[int, ...]
    #: For a function, the places among its arguments that take another node's result.
    results: Mapping[int, int]
    priority: int
    keep: object
    origin: tuple[CodeType, int] | None

    def describe(self) -> str:
        where = f" (recorded at {graph.source_line(*self.origin)})" if self.origin else ""
        return f"task {self.name!r}{where}"


class RecordedTask(Task[Any]):
    """Stands for a node in later calls of its recording. It never runs, and so never ends."""

    __slots__ = ("position",)

    position: int

    def __repr__(self) -> str:
        return f"<Task {self.name!r} on {graph.info(self).group.description}: recorded>"
