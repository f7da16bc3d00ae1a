"""Splitting an N-D grid into one block for each rank."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..._kernel import Indices
from .plan import NO_ROWS, Box, HaloPlan, Rows, Side


class Split(NamedTuple):
    """How a grid is split, which all ranks must agree on."""

    global_shape: tuple[int, ...]
    width: tuple[int, ...]
    periodic: tuple[bool, ...]
    dims: tuple[int, ...]
    corners: bool


def checked_split(
    ranks: int, global_shape: Any, width: Any, periodic: Any, dims: Any, corners: bool
) -> Split:
    ndim = len(global_shape) if np.iterable(global_shape) else 1  # type: ignore[arg-type]
    if not ndim:
        raise ValueError("global_shape is (), and a grid needs at least one axis")
    shape = _counts(global_shape, ndim, "global_shape")
    widths = _counts(width, ndim, "width")
    fixed = _counts(0 if dims is None else dims, ndim, "dims")

    def thin_axes(dims: tuple[int, ...]) -> list[int]:
        return [axis for axis in range(ndim) if shape[axis] // dims[axis] < widths[axis]]

    def surface(dims: tuple[int, ...]) -> Fraction:
        """In proportion to a block's surface, as its volume is fixed."""
        return sum(map(Fraction, dims, (max(1, length) for length in shape)), Fraction())

    candidates = list(_factorisations(ranks, fixed))
    if not candidates:
        raise ValueError(
            f"dims={fixed} cannot make {ranks} blocks, one for each rank; "
            "give counts with that product, or 0 for those to be chosen"
        )
    best = min(candidates, key=lambda dims: (bool(thin_axes(dims)), surface(dims)))
    if thin := thin_axes(best):
        axis = thin[0]
        raise ValueError(
            f"a grid of shape {shape} in {best} blocks has one that is {shape[axis] // best[axis]} "
            f"cells thick along axis {axis}, thinner than width={widths[axis]}; "
            "use fewer ranks, a larger grid or other dims="
        )
    wraps = tuple(map(bool, _for_each_axis(periodic, ndim, "periodic")))
    return Split(shape, widths, wraps, best, bool(corners))


def _for_each_axis(value: Any, ndim: int, name: str) -> tuple[Any, ...]:
    values = tuple(value) if np.iterable(value) else (value,) * ndim
    if len(values) != ndim:
        raise ValueError(
            f"{name}={value!r} does not fit a grid of {ndim} axes; give one value for each axis"
        )
    return values


def _counts(value: Any, ndim: int, name: str) -> tuple[int, ...]:
    try:
        counts = tuple(map(operator.index, _for_each_axis(value, ndim, name)))
    except TypeError:
        raise TypeError(f"{name} must be an int or a tuple of ints, not {value!r}") from None
    if min(counts) < 0:
        raise ValueError(f"{name}={value!r} must not be negative")
    return counts


def _factorisations(count: int, fixed: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Those that split the early axes most come first: their faces are contiguous."""
    if len(fixed) == 1:
        if fixed[0] in (0, count):
            yield (count,)
        return
    for first in fixed[:1] if fixed[0] else range(count, 0, -1):
        if count % first == 0:
            for rest in _factorisations(count // first, fixed[1:]):
                yield (first, *rest)


class GridBlock:
    """One rank's part of a grid."""

    def __init__(self, split: Split, rank: int) -> None:
        self.split = split
        self.coords = tuple(map(int, np.unravel_index(rank, split.dims)))
        self.global_slices = tuple(map(_share, split.global_shape, split.dims, self.coords))
        self.owned = tuple(
            slice(width, width + part.stop - part.start)
            for part, width in zip(self.global_slices, split.width, strict=True)
        )
        self.local_shape = tuple(part.stop + part.start for part in self.owned)
        # An owned slice starts at the width, and what lies that far inside it reads no ghost.
        starts = [min(2 * part.start, part.stop) for part in self.owned]
        self.inner = tuple(
            slice(start, max(start, part.stop - part.start))
            for start, part in zip(starts, self.owned, strict=True)
        )

    @cached_property
    def boundary(self) -> Indices:
        """The owned cells outside `inner`, in C order."""
        boxes = [
            (*self.inner[:axis], rim, *self.owned[axis + 1 :])
            for axis, (owned, inner) in enumerate(zip(self.owned, self.inner, strict=True))
            for rim in (slice(owned.start, inner.start), slice(inner.stop, owned.stop))
        ]
        cells = np.sort(self._cells(boxes))
        if len(self.owned) == 1:
            return Indices(cells)
        return Indices(np.stack(np.unravel_index(cells, self.local_shape), axis=1))

    def plan(self) -> HaloPlan:
        shared: dict[int, list[Box]] = {}
        ghosts: dict[int, list[Box]] = {}
        # What is sent in one direction arrives from the opposite one. Both ends list the
        # directions of travel in the same order, so two ranks may touch on several sides.
        for direction in self._directions():
            if (rank := self._neighbour(direction)) is not None:
                shared.setdefault(rank, []).append(tuple(map(_edge, self.owned, direction)))
            opposite = tuple(-offset for offset in direction)
            if (rank := self._neighbour(opposite)) is not None:
                ghosts.setdefault(rank, []).append(tuple(map(_beyond, self.owned, opposite)))
        return HaloPlan(self._side(shared), self._side(ghosts), self.local_shape)

    def _directions(self) -> Iterator[tuple[int, ...]]:
        offsets = [(1, 0, -1) if width else (0,) for width in self.split.width]
        for direction in itertools.product(*offsets):
            axes = sum(map(abs, direction))
            if axes == 1 or (axes and self.split.corners):
                yield direction

    def _neighbour(self, direction: tuple[int, ...]) -> int | None:
        split = self.split
        coords = list(map(operator.add, self.coords, direction))
        for at, count, wraps in zip(coords, split.dims, split.periodic, strict=True):
            if not (wraps or 0 <= at < count):
                return None
        return int(np.ravel_multi_index(coords, split.dims, mode="wrap"))

    def _side(self, boxes: dict[int, list[Box]]) -> Side:
        return Side({rank: self._cells(each) for rank, each in boxes.items()}, boxes)

    def _cells(self, boxes: list[Box]) -> Rows:
        """The positions of the boxes' cells in a flattened local array."""
        steps = [prod(self.local_shape[axis + 1 :]) for axis in range(len(self.local_shape))]
        cells = [np.ravel(sum(map(operator.mul, np.ogrid[box], steps))) for box in boxes]
        return np.concatenate([NO_ROWS, *cells])


def _share(length: int, count: int, place: int) -> slice:
    each, extra = divmod(length, count)
    start = place * each + min(place, extra)
    return slice(start, start + each + (place < extra))


def _edge(owned: slice, offset: int) -> slice:
    width = owned.start
    return (owned, slice(owned.stop - width, owned.stop), slice(width, 2 * width))[offset]


def _beyond(owned: slice, offset: int) -> slice:
    width = owned.start
    return (owned, slice(owned.stop, owned.stop + width), slice(0, width))[offset]
