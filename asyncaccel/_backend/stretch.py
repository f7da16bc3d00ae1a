"""Recorded device work that a backend runs as a whole, without Python."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from .._task import Operation


class Member(NamedTuple):
    operation: Any
    #: The positions of the earlier members that it follows.
    earlier: tuple[int, ...]
    priority: int


class Passes(Operation):
    """Runs a stretch a number of times, one pass after another."""

    __slots__ = ()

    label = "stretch"

    def withdraw_rest(self) -> bool:
        """Take back the passes that have not begun, if possible, and say whether there were any."""
        return False

    def culprit(self) -> tuple[int, int] | None:
        """After a failure, if known: the member's position, and how many passes did not begin."""
        return None


class Stretch(ABC):
    """Kernels and copies with their dependencies. Its passes must never overlap."""

    #: How many passes one task may take.
    most_passes: int

    @abstractmethod
    def passes(self, count: int, priority: int) -> Passes: ...


class MemberError(Exception):
    """Says which member kept a stretch from being built, and why."""

    def __init__(self, position: int, error: Exception) -> None:
        super().__init__(position, error)
        self.position, self.error = position, error
