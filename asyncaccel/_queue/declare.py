"""`read` and `write`: saying how a task uses an array."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from .._array import Array, Declared, as_array, host_values, operands_in
from .._array.layout import row_runs
from .._kernel import Indices
from .._kernel.frozen import rebuild_tuple


def read(array: Any, part: Any = None) -> Any:
    """Mark an argument of a kernel or function as one that is only read, and only at `part`.

    The task still gets all of `array`. A `Scheduler` and `check_races` take the declaration on
    trust, in place of what they would infer. `part` is an index of ints, slices and ranges; or
    whole rows, as a host array of their numbers or as the `Indices` that lie in them. For a tuple
    or list, each of its arrays is marked.
    """
    return _declare(array, part, writes=False)


def write(array: Any, part: Any = None) -> Any:
    """Like `read`, for an argument that may be both read and written, but only at `part`."""
    return _declare(array, part, writes=True)


def _declare(value: Any, part: Any, *, writes: bool) -> Any:
    if isinstance(value, Declared):
        raise TypeError(f"{value!r} is declared already; use one of aa.read and aa.write")
    if isinstance(value, tuple | list) and operands_in(value):
        items = [_declare(v, part, writes=writes) if operands_in((v,)) else v for v in value]
        return items if isinstance(value, list) else rebuild_tuple(value, items)
    array = as_array(value, f"the argument of aa.{'write' if writes else 'read'}")
    try:
        return Declared(value, _views(array, part), writes)
    except IndexError as error:
        raise ValueError(f"part={part!r} does not fit shape {array.shape}: {error}") from None


def _views(array: Array, part: Any) -> list[Array]:
    if part is None:
        return [array]
    if isinstance(part, Indices):
        part = part.ids if part.ids.ndim == 1 else part.ids[:, 0]
    if isinstance(part, np.ndarray | list):
        return row_runs(array, _rows(part, array))
    index = tuple(map(_basic_index, part if isinstance(part, tuple) else (part,)))
    return [array[index if Ellipsis in index else (*index, ...)]]  # a view, even of one element


def _rows(part: Any, array: Array) -> Any:
    rows = np.asarray(host_values(part, "part="))
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError(
            f"part= takes row numbers as one axis of integers, not shape {rows.shape} of "
            f"{rows.dtype}; for a mask, pass numpy.flatnonzero(mask)"
        )
    count = len(array) if array.ndim else 0
    if rows.size and not -count <= int(rows.min()) <= int(rows.max()) < count:
        raise IndexError(f"its rows go from {rows.min()} to {rows.max()}")
    return rows.astype(np.int64) % max(count, 1)


def _basic_index(item: Any) -> Any:
    if isinstance(item, slice) or item is Ellipsis:
        return item
    if isinstance(item, range):
        if not item:
            return slice(0)
        first, last = sorted((item[0], item[-1]))
        if first < 0:
            raise IndexError(f"{item} has negative numbers; use a slice")
        return slice(first, last + 1, abs(item.step))
    try:
        return operator.index(item)
    except TypeError:
        raise TypeError(
            f"part= takes ints, slices and ranges, a tuple of those, or a host array of row "
            f"numbers, not {type(item).__name__}"
        ) from None
