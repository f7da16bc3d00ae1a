"""Checks of the arguments that many calls have in common."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import islice
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from .._array import Array, array_ref
from .._native import check_writable

Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

_MAX_PRIORITY = 2**31 - 1
MAX_THREADS = 1024
_MAX_AXES = 64


def checked_int(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, not {value!r}") from None


def check_thread_count(count: int | None, name: str) -> None:
    if count is not None and not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"{name} must be from 1 to {MAX_THREADS}, or None, not {count}")


def clamped_priority(priority: int) -> int:
    """The nearest priority that the native core can hold."""
    return max(-_MAX_PRIORITY, min(_MAX_PRIORITY, priority))


def checked_shape(shape: Shape) -> tuple[int, ...]:
    try:
        given: Any = shape if type(shape) is not int and np.iterable(shape) else (shape,)
        lengths = tuple(map(operator.index, islice(given, _MAX_AXES + 1)))
    except TypeError:
        raise TypeError(f"a shape is an int or a tuple of ints, not {shape!r}") from None
    if len(lengths) > _MAX_AXES:
        raise ValueError(
            f"a shape has at most {_MAX_AXES} axes, and this {type(shape).__name__} has more; "
            "give the length of each axis, or use to_device for values"
        )
    if lengths and min(lengths) < 0:
        raise ValueError(f"shape {lengths} has a negative length")
    return lengths


def writable(array: Array) -> Array:
    check_writable(array_ref(array))
    return array
