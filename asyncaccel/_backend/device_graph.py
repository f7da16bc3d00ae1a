"""Recorded device work that a backend runs as a whole, without Python."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from .._native import Work


class GraphNode(NamedTuple):
    work: Work
    #: The positions of the earlier nodes that it follows.
    earlier: tuple[int, ...]
    priority: int


class DeviceGraph(ABC):
    """Kernels and copies with their dependencies. Its passes must never overlap."""

    #: How many passes one task may take.
    most_passes: int

    @abstractmethod
    def launch(self, passes: int, priority: int) -> Work: ...

    def withdraw_rest(self, launch: Work) -> bool:
        """Take back the passes that have not begun, if possible, and say whether there were any."""
        return False

    def culprit(self, launch: Work) -> tuple[int, int | None] | None:
        """After a failure, as far as known: the node's position, and the passes after its own."""
        return None


class NodeError(Exception):
    """Says which node kept a graph from being built, and why."""

    def __init__(self, position: int, error: Exception) -> None:
        super().__init__(position, error)
        self.position, self.error = position, error
