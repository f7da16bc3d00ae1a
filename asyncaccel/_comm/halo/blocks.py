"""Splitting an N-D grid into one block for each rank."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._kernel import Indices
from .plan import NO_ROWS, Box, HaloPlan, Rows, Side

#: For each axis, where the blocks start, and where the last one stops.
Cuts: TypeAlias = tuple[tuple[int, ...], ...]


class Split(NamedTuple):
    """How a grid is split, which all ranks must agree on."""

    global_shape: tuple[int, ...]
    width: tuple[int, ...]
    periodic: tuple[bool, ...]
    dims: tuple[int, ...]
    corners: bool
    cuts: Cuts


def checked_split(
    ranks: int,
    global_shape: Any,
    width: Any,
    periodic: Any,
    dims: Any,
    corners: bool,
    cuts: Any = None,
) -> Split:
    ndim = len(global_shape) if np.iterable(global_shape) else 1  # type: ignore[arg-type]
    if not ndim:
        raise ValueError("global_shape is (), and a grid needs at least one axis")
    shape = _counts(global_shape, ndim, "global_shape")
    widths = _counts(width, ndim, "width")
    fixed = _counts(0 if dims is None else dims, ndim, "dims")
    if cuts is None:
        cuts = tuple(map(_even_cuts, shape, _best_dims(ranks, shape, widths, fixed)))
    else:
        cuts = _checked_cuts(cuts, ranks, shape, fixed)
    wraps = tuple(map(bool, _for_each_axis(periodic, ndim, "periodic")))
    return Split(shape, widths, wraps, tuple(len(each) - 1 for each in cuts), bool(corners), cuts)


def _best_dims(
    ranks: int, shape: tuple[int, ...], widths: tuple[int, ...], fixed: tuple[int, ...]
) -> tuple[int, ...]:
    def thin_axes(dims: tuple[int, ...]) -> list[int]:
        return [axis for axis, count in enumerate(dims) if shape[axis] // count < widths[axis]]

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
            "use fewer ranks, a larger grid or other dims=, or place the blocks with cuts="
        )
    return best


def _even_cuts(length: int, count: int) -> tuple[int, ...]:
    each, extra = divmod(length, count)
    return tuple(place * each + min(place, extra) for place in range(count + 1))


def _checked_cuts(value: Any, ranks: int, shape: tuple[int, ...], fixed: tuple[int, ...]) -> Cuts:
    try:
        cuts = tuple(tuple(map(operator.index, each)) for each in value)
    except TypeError:
        raise TypeError(
            f"cuts must hold a sequence of ints for each axis, as halo.cuts does, not {value!r}"
        ) from None
    for axis, each in enumerate(_for_each_axis(cuts, len(shape), "cuts")):
        if len(each) < 2 or (each[0], each[-1]) != (0, shape[axis]) or list(each) != sorted(each):
            raise ValueError(
                f"cuts[{axis}] is {each}, and must ascend from 0 to the axis's length, "
                f"{shape[axis]}; repeat a number for an empty block"
            )
    dims = tuple(len(each) - 1 for each in cuts)
    if prod(dims) != ranks:
        raise ValueError(
            f"cuts={cuts} makes {dims} blocks, which is not one for each of the {ranks} ranks; "
            "repeat a number for an empty block"
        )
    if any(wanted not in (0, count) for wanted, count in zip(fixed, dims, strict=True)):
        raise ValueError(f"cuts={cuts} makes {dims} blocks, and not dims={fixed}; leave dims= out")
    return cuts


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


class _Contact(NamedTuple):
    """What two blocks have of each other along one axis, as slices of the first's local array."""

    #: How many blocks further on the second lies, and its coordinate once that is wrapped around.
    offset: int
    coord: int
    shared: slice
    ghosts: slice


class GridBlock:
    """One rank's part of a grid."""

    def __init__(self, split: Split, rank: int) -> None:
        self.split = split
        self.coords = tuple(map(int, np.unravel_index(rank, split.dims)))
        self.global_slices = tuple(
            slice(*cuts[at : at + 2]) for cuts, at in zip(split.cuts, self.coords, strict=True)
        )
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
        for contacts in itertools.product(*map(self._contacts, range(len(self.coords)))):
            offsets, coords, *boxes = zip(*contacts, strict=True)
            axes = sum(map(bool, offsets))
            if axes == 1 or (axes and self.split.corners):
                rank = int(np.ravel_multi_index(coords, self.split.dims))
                for side, box in zip((shared, ghosts), boxes, strict=True):
                    if all(part.start < part.stop for part in box):
                        side.setdefault(rank, []).append(box)
        # Two ranks may touch several times, as on both sides of a ring of two. One's offsets are
        # the other's negated, so the sender's boxes in reverse are in the receiver's order.
        shared = {rank: boxes[::-1] for rank, boxes in shared.items()}
        return HaloPlan(self._side(shared), self._side(ghosts), self.local_shape)

    def _contacts(self, axis: int) -> list[_Contact]:
        """With itself and each block within `width`, by ascending offset.

        Ghosts may reach past a thin block, and around a short periodic axis more than once.
        """
        split, here, own = self.split, self.coords[axis], self.global_slices[axis]
        cuts, count, width = split.cuts[axis], split.dims[axis], split.width[axis]
        wraps = split.periodic[axis] and cuts[-1] > 0
        origin = own.start - width

        def near(first: slice, second: slice) -> slice:
            """The cells of `first` that are within `width` of `second`."""
            start = max(first.start, second.start - width)
            return slice(start - origin, min(first.stop, second.stop + width) - origin)

        contacts = [_Contact(0, here, self.owned[axis], self.owned[axis])]
        for step in (-1, 1):
            for offset in itertools.count(step, step):
                laps, at = divmod(here + offset, count)
                other = slice(cuts[at] + laps * cuts[-1], cuts[at + 1] + laps * cuts[-1])
                gap = max(other.start - own.stop, own.start - other.stop)
                if gap >= width or (laps and not wraps):
                    break
                contacts.append(_Contact(offset, at, near(own, other), near(other, own)))
        return sorted(contacts, key=lambda contact: contact.offset)

    def _side(self, boxes: dict[int, list[Box]]) -> Side:
        return Side({rank: self._cells(each) for rank, each in boxes.items()}, boxes)

    def _cells(self, boxes: list[Box]) -> Rows:
        """The positions of the boxes' cells in a flattened local array."""
        steps = [prod(self.local_shape[axis + 1 :]) for axis in range(len(self.local_shape))]
        cells = [np.ravel(sum(map(operator.mul, np.ogrid[box], steps))) for box in boxes]
        return np.concatenate([NO_ROWS, *cells])
