"""Strided regions of memory, and whether two share a byte."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from math import gcd, prod
from typing import Any, TypeAlias

import numpy as np

from .._native import is_device_array
from .layout import View

#: The fields of a `View`, as a plain tuple because that is quicker to make.
Region: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...], int]
#: The regions that some work touches, and whether it may write each.
Footprint: TypeAlias = dict[Region, bool]


def owner_of(array: Any) -> Callable[[], Any]:
    """A reference that is dead by the time that the array's memory can be used for another.

    It may die earlier, as it follows only the views of NumPy, of CuPy and of `memoryview`.
    """
    if type(array) is memoryview:
        with suppress(ValueError):  # it has been released
            array = array.obj
    while isinstance(base := getattr(array, "base", None), np.ndarray) or is_device_array(base):
        array = base
    try:
        return weakref.ref(array)
    except TypeError:  # a bytearray, say. While it is kept, nothing else gets its memory.
        return lambda: array


class Pattern:
    """A shape and strides in normal form: runs of `width` bytes, repeated along `axes`."""

    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...], width: int) -> None:
        pairs = [(s, length) for s, length in zip(strides, shape, strict=True) if s and length > 1]
        #: From the first element to the lowest byte.
        self.offset = sum(stride * (length - 1) for stride, length in pairs if stride < 0)
        #: (stride, length), by rising stride.
        self.axes: list[tuple[int, int]] = []
        for stride, length in sorted((abs(stride), length) for stride, length in pairs):
            if not self.axes and stride <= width:
                width += (length - 1) * stride
            elif self.axes and stride == prod(self.axes[-1]):
                self.axes[-1] = self.axes[-1][0], self.axes[-1][1] * length
            else:
                self.axes.append((stride, length))
        self.width = width
        self.span = width + sum(stride * (length - 1) for stride, length in self.axes)
        moduli = accumulate((stride for stride, _ in reversed(self.axes)), gcd)
        spans = [(modulus, self.span_modulo(modulus)) for modulus in moduli]
        #: Patterns with the same key share a grid of a `RegionIndex`.
        self.key = (
            (self.span - 1).bit_length(),
            tuple((modulus, (span - 1).bit_length()) for modulus, span in spans if span < modulus),
        )

    def span_modulo(self, modulus: int) -> int:
        """All its addresses are within this distance above the lowest, modulo `modulus`."""
        span = self.width
        for stride, length in self.axes:
            if stride % modulus:
                span += stride * (length - 1)
        return span


_pattern = functools.lru_cache(maxsize=1024)(Pattern)


class Layout:
    """A region that is not empty, between the addresses `low` and `high`."""

    __slots__ = ("high", "low", "pattern")

    def __init__(self, region: Region) -> None:
        self.pattern = pattern = _pattern(*region[1:])
        self.low = region[0] + pattern.offset
        self.high = self.low + pattern.span

    def overlaps(self, other: Layout) -> bool:
        if self.high <= other.low or other.high <= self.low:
            return False
        ours, theirs, distance = self.pattern, other.pattern, self.low - other.low
        if not ours.axes and not theirs.axes:
            return True
        if rows := _rows_of_one_pitch(ours.axes, theirs.axes):
            pitch, count, other_count = rows
            # Rows i and j meet if -ours.width < distance + (i - j) * pitch < theirs.width.
            least = max((-ours.width - distance) // pitch + 1, 1 - other_count)
            return least < count and distance + least * pitch < theirs.width
        for stride, _ in ours.axes:
            if theirs.span_modulo(stride) <= distance % stride <= stride - ours.span_modulo(stride):
                return False
        return self._view().overlaps(other._view())

    def covers(self, other: Layout) -> bool:
        """Whether it has every byte of `other`. It may say no to complicated pairs that do."""
        if other.low < self.low or self.high < other.high:
            return False
        axes, width = self.pattern.axes, self.pattern.width
        if len(axes) != 1:
            return not axes
        pitch = axes[0][0]
        return (other.low - self.low) % pitch + other.pattern.span_modulo(pitch) <= width

    def _view(self) -> View:
        strides, shape = zip((1, self.pattern.width), *self.pattern.axes, strict=True)
        return View(self.low, shape, strides, 1)


def _rows_of_one_pitch(
    first: list[tuple[int, int]], second: list[tuple[int, int]]
) -> tuple[int, int, int] | None:
    """That pitch, and the two numbers of rows. One without axes is a single row of any pitch."""
    if len(first) > 1 or len(second) > 1:
        return None
    pitch, count = first[0] if first else (second[0][0], 1)
    other_pitch, other_count = second[0] if second else (pitch, 1)
    return (pitch, count, other_count) if pitch == other_pitch else None
