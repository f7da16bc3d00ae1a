"""Strided regions of memory: whether two share a byte, and finding those that may."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import product
from math import gcd, inf, prod
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from .. import _native
from .._backend import as_array, is_device_array
from .._backend.layout import View

T = TypeVar("T", bound=Hashable)

#: The fields of a `View`, as a plain tuple because that is quicker to make.
Region: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...], int]


def region_of(array: Any) -> Region:
    if isinstance(array, np.ndarray):
        return _native.address(array), array.shape, array.strides, array.itemsize
    if is_device_array(array):
        return array.data.ptr, array.shape, array.strides, array.itemsize
    try:
        return region_of(as_array(array))
    except Exception:  # Its library will not export it, so it can only conflict with itself.
        return id(array), (), (), 1


def owner_of(array: Any) -> Callable[[], Any]:
    """A weak reference that is dead by the time that the array's memory can be used for another."""
    while isinstance(base := getattr(array, "base", None), np.ndarray) or is_device_array(base):
        array = base
    try:
        return weakref.ref(array)
    except TypeError:
        return lambda: None


class Layout:
    """A region in normal form: runs of `width` bytes, repeated along `axes`, from `low` up."""

    __slots__ = ("axes", "high", "low", "width")

    def __init__(self, region: Region) -> None:
        low, shape, strides, width = region
        #: (stride, length), by rising stride.
        self.axes: list[tuple[int, int]] = []
        for stride, length in zip(strides, shape, strict=True):
            if stride < 0:
                low += (length - 1) * stride
        for stride, length in sorted(zip(map(abs, strides), shape, strict=True)):
            if length == 1 or not stride:
                continue
            if not self.axes and stride <= width:
                width += (length - 1) * stride
            elif self.axes and stride == prod(self.axes[-1]):
                self.axes[-1] = self.axes[-1][0], self.axes[-1][1] * length
            else:
                self.axes.append((stride, length))
        self.low, self.width = low, width
        self.high = low + width + sum(stride * (length - 1) for stride, length in self.axes)

    def span_modulo(self, modulus: int) -> int:
        """All its addresses are within this distance above `low`, modulo `modulus`."""
        span = self.width
        for stride, length in self.axes:
            if stride % modulus:
                span += stride * (length - 1)
        return span

    def overlaps(self, other: Layout) -> bool:
        if self.high <= other.low or other.high <= self.low:
            return False
        if not self.axes and not other.axes:
            return True
        distance = self.low - other.low
        if rows := self._rows_beside(other):
            pitch, count, other_count = rows
            # Rows i and j meet if -self.width < distance + (i - j) * pitch < other.width.
            least = max((-self.width - distance) // pitch + 1, 1 - other_count)
            return least < count and distance + least * pitch < other.width
        for stride, _ in self.axes:
            if other.span_modulo(stride) <= distance % stride <= stride - self.span_modulo(stride):
                return False
        return self._view().overlaps(other._view())

    def covers(self, other: Layout) -> bool:
        """Whether it has every byte of `other`. It may say no to complicated pairs that do."""
        if other.low < self.low or self.high < other.high:
            return False
        if len(self.axes) != 1:
            return not self.axes
        pitch = self.axes[0][0]
        return (other.low - self.low) % pitch + other.span_modulo(pitch) <= self.width

    def _rows_beside(self, other: Layout) -> tuple[int, int, int] | None:
        """If both are rows of one pitch: that, and the two numbers of rows."""
        if len(self.axes) > 1 or len(other.axes) > 1:
            return None
        pitch = (self.axes or other.axes)[0][0]
        own, others = ((axes[0] if axes else (pitch, 1)) for axes in (self.axes, other.axes))
        return (pitch, own[1], others[1]) if own[0] == others[0] else None

    def _view(self) -> View:
        strides, shape = zip((1, self.width), *self.axes, strict=True)
        return View(self.low, shape, strides, 1)


class _Grid(Generic[T]):
    """Regions of like size and pitch, in cells about as large as they are.

    One coordinate is the address. The others are the address modulo each pitch, which is what
    tells apart the tiles of a matrix whose byte ranges interleave.
    """

    def __init__(self, bits: int, moduli: Sequence[tuple[int, int]]) -> None:
        self.bits, self.moduli = bits, moduli
        self.cells: dict[tuple[int, ...], dict[T, None]] = {}
        self.low: float = inf
        self.high = 0

    def cell_of(self, layout: Layout) -> tuple[int, ...]:
        low = layout.low
        return low >> self.bits, *[low % modulus >> bits for modulus, bits in self.moduli]

    def near(self, layout: Layout) -> Iterator[dict[T, None]]:
        low, bits = layout.low, self.bits
        sides: list[Any] = [range(low - (1 << bits) + 1 >> bits, (layout.high - 1 >> bits) + 1)]
        for modulus, bits in self.moduli:
            reach, last_cell = (1 << bits) - 1, modulus - 1 >> bits
            span = layout.span_modulo(modulus)
            first, last = (low - reach) % modulus, (low + span - 1) % modulus
            if reach + span >= modulus:
                sides.append(range(last_cell + 1))
            elif first <= last:
                sides.append(range(first >> bits, (last >> bits) + 1))
            elif reach + span >> bits > len(self.cells):
                sides.append(range(last_cell + 1))  # not worth listing: we look at every cell
            else:
                sides.append({*range(first >> bits, last_cell + 1), *range((last >> bits) + 1)})
        if prod(map(len, sides)) >= len(self.cells):
            return iter(self.cells.values())
        return filter(None, map(self.cells.get, product(*sides)))


class RegionIndex(Generic[T]):
    """Finds the items near a region, in a time that does not grow with those that are far off."""

    def __init__(self) -> None:
        self._grids: dict[Hashable, _Grid[T]] = {}

    def add(self, item: T, layout: Layout) -> None:
        key = _grid_key(layout)
        if (grid := self._grids.get(key)) is None:
            grid = self._grids[key] = _Grid(*key)
        grid.low, grid.high = min(grid.low, layout.low), max(grid.high, layout.high)
        grid.cells.setdefault(grid.cell_of(layout), {})[item] = None

    def remove(self, item: T, layout: Layout) -> None:
        key = _grid_key(layout)
        grid = self._grids[key]
        cell = grid.cell_of(layout)
        del grid.cells[cell][item]
        if not grid.cells[cell]:
            del grid.cells[cell]
            if not grid.cells:
                del self._grids[key]

    def near(self, layout: Layout) -> list[T]:
        """All items that overlap `layout`, and some that are merely close."""
        found: list[T] = []
        for grid in self._grids.values():
            if grid.low < layout.high and layout.low < grid.high:
                for cell in grid.near(layout):
                    found += cell
        return found


def _grid_key(layout: Layout) -> tuple[int, tuple[tuple[int, int], ...]]:
    moduli, modulus = [], 0
    for stride, _ in reversed(layout.axes):
        modulus = gcd(modulus, stride)
        if (span := layout.span_modulo(modulus)) < modulus:
            moduli.append((modulus, (span - 1).bit_length()))
    return (layout.high - layout.low - 1).bit_length(), tuple(moduli)
