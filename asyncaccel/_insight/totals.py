"""Sums over all of a profile's tasks, in memory that does not grow with their number."""

from __future__ import annotations

from math import inf
from typing import Any

from .events import TaskStats

MAX_NAMES = 10_000
OTHER_NAMES = "(other names)"
_MIN_SPANS = 1024


class NameTotals:
    def __init__(self) -> None:
        self._by_name: dict[str, list[Any]] = {}

    def add(
        self, name: str, count: int, total: float, shortest: float, longest: float, nbytes: int
    ) -> None:
        sums = self._by_name.get(name)
        if sums is None:
            key = name if len(self._by_name) < MAX_NAMES else OTHER_NAMES
            sums = self._by_name.setdefault(key, [0, 0.0, inf, 0.0, 0])
        sums[0] += count
        sums[1] += total
        if shortest < sums[2]:
            sums[2] = shortest
        if longest > sums[3]:
            sums[3] = longest
        sums[4] += nbytes

    def stats(self) -> dict[str, TaskStats]:
        """The longest total comes first."""
        ranked = sorted(self._by_name.items(), key=lambda item: -item[1][1])
        return {name: TaskStats(*sums) for name, sums in ranked}


class BusyTime:
    """The length of the union of spans, which arrive in no particular order."""

    def __init__(self) -> None:
        self.spans: list[tuple[float, float]] = []
        #: How many spans there may be before `compact` is due.
        self.limit = _MIN_SPANS
        self._summed = 0.0

    def compact(self, horizon: float = -inf) -> None:
        """Join spans that overlap, and sum those before `horizon`, which no later one may reach."""
        joined: list[tuple[float, float]] = []
        self.spans.sort()
        start, end = self.spans[0] if self.spans else (0.0, 0.0)
        for next_start, next_end in self.spans:
            if next_start > end:
                if end < horizon:
                    self._summed += end - start
                else:
                    joined.append((start, end))
                start = next_start
            if next_end > end:
                end = next_end
        self.spans[:] = [*joined, (start, end)] if self.spans else []
        self.limit = max(_MIN_SPANS, 2 * len(self.spans))

    def seconds(self) -> float:
        self.compact()
        return self._summed + sum(end - start for start, end in self.spans)
