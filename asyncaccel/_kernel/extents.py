"""Extents: the sets of indices that a kernel runs over.

An extent reaches compiled code as the first packed value, whose type says how to iterate over it:

- an axis, `(start, size)` or `(start, size, step)`, gives an int index;
- a tuple of axes gives a tuple index;
- `Listed` and `Grouped` read their indices from arrays.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

LIMIT = 2**62  # Leaves the generated loops room to step past the end without overflow.


class Listed(NamedTuple):
    """Position `k` is the index `ids[k]`, or a tuple of those if `ids` is a tuple of arrays."""

    ids: Any


class Grouped(NamedTuple):
    """Position `k` is a run of indices that one thread visits in order.

    They are `ids[spans[k, 0]:spans[k, 1]]`, or that range itself if `ids` is empty.
    """

    spans: Any
    ids: Any


class Irregular(ABC):
    """An extent that is described by arrays, which each device prepares once."""

    #: No indices, in the types that every `ExtentPlan` has, so compiling need not wait for one.
    blank: Listed | Grouped

    def __init__(self) -> None:
        # Filled by the backends, and kept here so that device copies go away with the extent.
        self.prepared: dict[Hashable, Any] = {}

    @abstractmethod
    def __len__(self) -> int: ...


class Indices(Irregular):
    """An extent of listed indices: `ids` is `(n,)` for int indices, or `(n, k)` for k-tuples.

    The ids are copied. One that is listed twice is run twice, possibly at the same time.
    """

    def __init__(self, ids: ArrayLike) -> None:
        super().__init__()
        self.ids = integer_copy(ids, "the ids of Indices")
        if self.ids.ndim not in (1, 2) or self.ids.shape[1:] == (0,):
            raise ValueError(
                f"the ids of Indices must have shape (n,) or (n, k), not {self.ids.shape}"
            )
        self.blank = as_listed(self.ids[:0])

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<Indices of {len(self)}>"


def as_listed(ids: NDArray[Any]) -> Listed:
    return Listed(ids if ids.ndim == 1 else tuple(axis.copy() for axis in ids.T))


class Faces(Irregular):
    """An extent of mesh faces, in which two faces that share a cell never run at once.

    `cells` is `(n, 2)` for interior faces and `(n,)` for boundary faces, and the index is the
    row. `subset` lists the rows to run, if not all. Both are copied.
    """

    def __init__(self, cells: ArrayLike, *, subset: ArrayLike | None = None) -> None:
        super().__init__()
        table = integer_copy(cells, "the cells of Faces")
        if table.ndim == 0 or table.shape[1:] not in ((), (1,), (2,)):
            raise ValueError(
                "the cells of Faces must have shape (n, 2) for interior faces or (n,) for "
                f"boundary faces, not {table.shape}"
            )
        dtype = index_dtype(len(table))
        self.blank = Grouped(np.empty((0, 2), dtype), np.empty(0, dtype))
        self._subset = None if subset is None else _rows(subset, len(table))
        if self._subset is not None:
            table = table[self._subset]
        if table.size and table.min() < 0:
            raise ValueError(
                f"Faces got the cell number {table.min()}, but cells count from 0; put faces "
                "that have one cell in a Faces of their own, or leave them out with subset="
            )
        self._cells = table if table.ndim == 2 else table[:, np.newaxis]

    def __len__(self) -> int:
        return len(self._cells)

    def __repr__(self) -> str:
        return f"<Faces of {len(self)}>"


Axis: TypeAlias = SupportsIndex | range | slice
Extent: TypeAlias = Axis | tuple[Axis, ...] | Indices | Faces


def regular(extent: object) -> tuple[tuple[Any, ...], int]:
    """Check an extent that is not `Irregular`; give the value to pack and its number of indices."""
    if not isinstance(extent, tuple):
        axis = _axis(extent)
        return axis, axis[1]
    if not extent:
        raise ValueError("an extent needs at least one axis, not (); use 1 to run a kernel once")
    axes = tuple([_axis(item) for item in extent])
    count = 1
    for axis in axes:
        count *= axis[1]
    if count >= LIMIT:
        raise ValueError(f"the extent {extent} has {count} indices; the limit is 2**62")
    return axes, count


def _axis(axis: Any) -> tuple[int, ...]:
    if type(axis) is int and 0 <= axis < LIMIT:
        return 0, axis
    if isinstance(axis, slice):
        axis = _slice_as_range(axis)
    elif not isinstance(axis, range):
        axis = range(_size(axis))
    start, step = axis.start, axis.step
    if abs(start) + abs(axis.stop) + abs(step) >= LIMIT:
        raise ValueError(f"the extent {axis} is too large; indices must stay below 2**62")
    return (start, len(axis)) if step == 1 else (start, len(axis), step)


def _size(axis: Any) -> int:
    try:
        size = operator.index(axis)
    except TypeError:
        hint = (
            "for an array, pass its size or shape, or aa.Indices(ids) to run over its values"
            if hasattr(axis, "__len__")
            else "the extent comes right after the kernel"
        )
        raise TypeError(
            "an extent is an int, a range, a slice, a tuple of those, aa.Indices or aa.Faces, "
            f"not {type(axis).__name__}; {hint}"
        ) from None
    if size < 0:
        raise ValueError(f"an extent cannot be negative, but got {size}; 0 runs nothing")
    return size


def _slice_as_range(axis: slice) -> range:
    if axis.start is None or axis.stop is None or axis.start < 0 or axis.stop < 0:
        raise ValueError(
            f"the extent {axis} needs both bounds, and neither negative, because there is no "
            "length to count from; write slice(1, n - 1), or use a range"
        )
    return range(axis.start, axis.stop, 1 if axis.step is None else axis.step)


def index_dtype(largest: int) -> type[np.signedinteger[Any]]:
    """The narrowest dtype for index arrays, whose traffic competes with the kernel's own."""
    return np.int32 if largest < 2**31 else np.int64


def integer_copy(values: ArrayLike, what: str) -> NDArray[Any]:
    if hasattr(values, "__cuda_array_interface__"):
        raise TypeError(f"{what} must be a host array; fetch it with `await queue.to_host(array)`")
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        hint = "; for a mask, pass np.flatnonzero(mask)" if array.dtype.kind == "b" else ""
        raise TypeError(f"{what} must be integers, not {array.dtype}{hint}")
    largest = max(int(array.max()), -int(array.min())) if array.size else 0
    copy = array.astype(index_dtype(largest), order="C")
    copy.flags.writeable = False
    return copy


def _rows(subset: ArrayLike, count: int) -> NDArray[Any]:
    rows = integer_copy(subset, "the subset of Faces")
    if rows.ndim != 1:
        raise ValueError(f"the subset of Faces must have shape (n,), not {rows.shape}")
    if rows.size and not 0 <= rows.min() <= rows.max() < count:
        raise ValueError(
            f"the subset of Faces names rows {rows.min()} to {rows.max()}, "
            f"but cells has {count} rows"
        )
    return rows
