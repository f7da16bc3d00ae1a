"""Finding, among many regions, those that may overlap a given one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import product
from math import inf
from typing import Any, Generic, TypeVar

from .regions import Layout, Pattern

T = TypeVar("T", bound=Hashable)


class _Grid(Generic[T]):
    """Regions of like size and pitch, in cells about as large as they are.

    One coordinate is the address. The others are the address modulo each pitch, which is what
    tells apart the tiles of a matrix whose byte ranges interleave.
    """

    def __init__(self, bits: int, moduli: Sequence[tuple[int, int]]) -> None:
        self.bits, self.moduli = bits, moduli
        self.cells: dict[tuple[int, ...], dict[T, Layout]] = {}
        #: How many regions start in each range of addresses, whatever their other coordinates.
        self.bands: Counter[int] = Counter()
        #: Bounds on all regions that it has held: their addresses, spans, and spans by modulus.
        self.low: float = inf
        self.high = self.span = 0
        self.spans = [0] * len(moduli)
        self._last_pattern: Pattern | None = None

    def add(self, item: T, layout: Layout) -> None:
        if (pattern := layout.pattern) is not self._last_pattern:
            self._last_pattern, self.span = pattern, max(self.span, pattern.span)
            for k, (modulus, _) in enumerate(self.moduli):
                self.spans[k] = max(self.spans[k], pattern.span_modulo(modulus))
        self.low, self.high = min(self.low, layout.low), max(self.high, layout.high)
        self.cells.setdefault(self.cell_of(layout), {})[item] = layout
        self.bands[layout.low >> self.bits] += 1

    def remove(self, item: T, layout: Layout) -> None:
        cell = self.cell_of(layout)
        del self.cells[cell][item]
        if not self.cells[cell]:
            del self.cells[cell]
        self.bands[cell[0]] -= 1
        if not self.bands[cell[0]]:
            del self.bands[cell[0]]

    def cell_of(self, layout: Layout) -> tuple[int, ...]:
        low = layout.low
        return low >> self.bits, *[low % modulus >> bits for modulus, bits in self.moduli]

    def near(self, layout: Layout) -> list[T]:
        low, high, bits = layout.low, layout.high, self.bits
        bands = range(low - self.span + 1 >> bits, (high - 1 >> bits) + 1)
        if len(bands) < len(self.bands):
            sides: list[Any] = [self.bands.keys() & bands]
        else:
            sides = [[band for band in self.bands if band in bands]]
        if not (count := len(sides[0])):
            return []
        # Modulo each pitch, a region that overlaps starts in a window, which may wrap around.
        windows = []
        for (modulus, bits), reach in zip(self.moduli, self.spans, strict=True):
            first = (low - reach + 1) % modulus
            size = min(reach - 1 + layout.pattern.span_modulo(modulus), modulus)
            side: Any = range(first >> bits, (min(first + size, modulus) - 1 >> bits) + 1)
            if first + size > modulus:
                wrapped = range((first + size - modulus - 1 >> bits) + 1)
                is_short = len(side) + len(wrapped) < len(self.cells)
                side = {*side, *wrapped} if is_short else range((modulus - 1 >> bits) + 1)
            sides.append(side)
            windows.append((first, modulus, size))
            count *= len(side)
        cells: Iterable[dict[T, Layout]] = self.cells.values()
        if count < len(self.cells):
            cells = filter(None, map(self.cells.get, product(*sides)))
        found = [
            (item, other.low)
            for cell in cells
            for item, other in cell.items()
            if other.low < high and low < other.high
        ]
        for first, modulus, size in windows:
            found = [pair for pair in found if (pair[1] - first) % modulus < size]
        return [item for item, _ in found] if found else []


class RegionIndex(Generic[T]):
    """Finds the items near a region, in a time that does not grow with those that are far off."""

    def __init__(self) -> None:
        self._grids: dict[Hashable, _Grid[T]] = {}

    def add(self, item: T, layout: Layout) -> None:
        key = layout.pattern.key
        if (grid := self._grids.get(key)) is None:
            grid = self._grids[key] = _Grid(*key)
        grid.add(item, layout)

    def remove(self, item: T, layout: Layout) -> None:
        grid = self._grids[layout.pattern.key]
        grid.remove(item, layout)
        if not grid.cells:
            del self._grids[layout.pattern.key]

    def near(self, layout: Layout) -> list[T]:
        """All items that overlap `layout`, and some that are merely close."""
        found: list[T] = []
        for grid in self._grids.values():
            if grid.low < layout.high and layout.low < grid.high:
                found += grid.near(layout)
        return found
