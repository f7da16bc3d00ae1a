"""Strided memory as plain numbers, the same on every backend."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._native import array_ref

#: Bounds NumPy's search for a common byte. Slices of one array take a few steps.
_MAX_WORK = 100_000
_MAX_RUNS = 64


class View(NamedTuple):
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, array: Any) -> View:
        return cls(*array_ref(array).region)

    def bounds(self) -> tuple[int, int]:
        """The first byte that it touches, and the one past the last."""
        if 0 in self.shape:
            return self.pointer, self.pointer
        low = high = self.pointer
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        return low, high + self.itemsize

    def may_overlap(self, other: View) -> bool:
        (low, high), (other_low, other_high) = self.bounds(), other.bounds()
        return max(low, other_low) < min(high, other_high)

    def overlaps(self, other: View) -> bool:
        """Whether they have a byte in common; True if that is too hard to tell."""
        if not self.may_overlap(other):
            return False
        ours, theirs = np.asarray(_Addresses(self)), np.asarray(_Addresses(other))
        try:
            return bool(np.shares_memory(ours, theirs, max_work=_MAX_WORK))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True


class _Addresses:
    """Lets NumPy reason about memory that it must never read."""

    def __init__(self, view: View) -> None:
        self.__array_interface__ = {
            "data": (view.pointer, True),
            "shape": view.shape,
            "strides": view.strides,
            "typestr": f"V{view.itemsize}",
            "version": 3,
        }


def row_runs(array: Any, rows: NDArray[np.integer[Any]]) -> list[Any]:
    """Views that cover the given rows of `array`, which are not negative.

    They are exact unless that would take very many; then the shortest gaps are included.
    """
    rows = np.unique(rows)
    gaps = np.diff(rows)
    if len(gaps) > 1 and gaps.min() == gaps.max():
        return [array[int(rows[0]) : int(rows[-1]) + 1 : int(gaps[0])]]
    breaks = np.flatnonzero(gaps > 1)
    breaks = np.sort(breaks[np.argsort(-gaps[breaks].astype(np.int64))[: _MAX_RUNS - 1]])
    firsts, lasts = np.r_[rows[:1], rows[breaks + 1]], np.r_[rows[breaks], rows[-1:]]
    return [array[int(first) : int(last) + 1] for first, last in zip(firsts, lasts, strict=True)]


class Axis(NamedTuple):
    length: int
    dst_stride: int
    src_stride: int


def copy_axes(dst: View, src: View, rows: int | None = None) -> list[Axis]:
    """The fewest axes that describe a copy, the destination's fastest last; never none.

    With `rows`, the first axis is indexed: it stays first, and gets that length.
    """
    if rows is None:
        axes = () if 0 in dst.shape else _merged(dst.shape, dst.strides, src.strides)
        return list(axes) or [Axis(1, dst.itemsize, dst.itemsize)]
    rest = _merged(dst.shape[1:], dst.strides[1:], src.strides[1:])
    return [Axis(rows, dst.strides[0], src.strides[0]), *rest]


@lru_cache(maxsize=256)
def _merged(*shape_and_strides: tuple[int, ...]) -> tuple[Axis, ...]:
    axes = (axis for axis in map(Axis, *shape_and_strides) if axis.length != 1)
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: -abs(axis.dst_stride)):
        spans = (axis.length * axis.dst_stride, axis.length * axis.src_stride)
        if merged and merged[-1][1:] == spans:
            axis = axis._replace(length=axis.length * merged.pop().length)
        merged.append(axis)
    return tuple(merged)


def packed(view: View) -> View:
    """A C-contiguous view of the same shape, at address 0."""
    strides = (prod(view.shape[axis + 1 :]) * view.itemsize for axis in range(len(view.shape)))
    return View(0, view.shape, tuple(strides), view.itemsize)


def is_one_block(axes: list[Axis], itemsize: int) -> bool:
    return len(axes) == 1 and axes[0].dst_stride == axes[0].src_stride == itemsize


def pieces(shape: tuple[int, ...], most_items: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cut `shape`, in C order, into parts of at most `most_items`."""
    if prod(shape) <= most_items:
        yield ()
    elif rows := most_items // prod(shape[1:]):
        for start in range(0, shape[0], rows):
            yield (slice(start, min(start + rows, shape[0])),)
    else:
        for row in range(shape[0]):
            for rest in pieces(shape[1:], most_items):
                yield (slice(row, row + 1), *rest)
