"""MPI's rules for which receive takes which message, at a cost that no backlog raises."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from itertools import count
from typing import Generic, TypeAlias, TypeVar

from ..ticket import ANY

T = TypeVar("T", bound=Hashable)

#: A source and a tag, either of which may be `ANY`.
Pattern: TypeAlias = tuple[int, int]


def patterns_for(source: int, tag: int) -> tuple[Pattern, ...]:
    """The patterns that match a message."""
    return (source, tag), (source, ANY), (ANY, tag), (ANY, ANY)


class Backlog(Generic[T]):
    """Unmatched receives, or messages, in a line for each pattern that they are filed under."""

    def __init__(self) -> None:
        # A plain dict is slow to find its first key once many have been taken from the front.
        self.lines: dict[Pattern, OrderedDict[T, int]] = {}
        self._arrivals = count()

    def add(self, item: T, *patterns: Pattern) -> None:
        arrival, lines = next(self._arrivals), self.lines
        for pattern in patterns:
            if pattern not in lines:
                lines[pattern] = OrderedDict()
            lines[pattern][item] = arrival

    def oldest(self, *patterns: Pattern) -> T | None:
        """The item that has waited longest under any of `patterns`."""
        found, earliest = None, -1
        for pattern in patterns:
            if line := self.lines.get(pattern):
                item = next(iter(line))
                if found is None or line[item] < earliest:
                    found, earliest = item, line[item]
        return found

    def remove(self, item: T, *patterns: Pattern) -> bool:
        """Take out what was added with these `patterns`, and say whether it was there."""
        lines = self.lines
        for pattern in patterns:
            line = lines.get(pattern)
            if line is None or line.pop(item, None) is None:
                return False
            if not line:
                del lines[pattern]
        return True

    def take_all(self) -> list[T]:
        lines, self.lines = self.lines, {}
        return list({item: None for line in lines.values() for item in line})
