"""Extents: the sets of indices that a kernel runs over.

An extent reaches compiled code as the first packed value, whose type says how to iterate over it:

- an axis, `(start, size)` or `(start, size, step)`, gives an int index;
- a tuple of axes gives a tuple index;
- `Listed` and `Grouped` read their indices from arrays.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._array import host_values
from .._native import INDEX_LIMIT, pack

LIMIT = INDEX_LIMIT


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
        self.templates: dict[Hashable, Any] = {}

    @cached_property
    def packed_blank(self) -> tuple[tuple[Any, ...], bytes]:
        return pack((self.blank,))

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

    `cells` is `(n, 2)` for interior faces, `(n,)` for boundary faces, and `(n, k)` for finite
    elements of k nodes. The index is the row. `subset` lists the rows to run, if not all. Both
    are copied.
    """

    def __init__(self, cells: ArrayLike, *, subset: ArrayLike | None = None) -> None:
        super().__init__()
        table = integer_copy(cells, "the cells of Faces")
        if table.ndim not in (1, 2) or table.shape[1:] == (0,):
            raise ValueError(
                "the cells of Faces must have shape (n, k) for faces or elements that touch k "
                f"cells each, or (n,) for boundary faces, not {table.shape}"
            )
        dtype = index_dtype(len(table))
        self.blank = Grouped(np.empty((0, 2), dtype), np.empty(0, dtype))
        self._subset = None if subset is None else _rows(subset, len(table))
        if self._subset is not None:
            table = table[self._subset]
        if table.size and table.min() < 0:
            raise ValueError(
                f"Faces got the cell number {table.min()}, but cells count from 0; where a "
                "row has fewer cells, repeat one of them, or leave the row out with subset="
            )
        self._cells = table if table.ndim == 2 else table[:, np.newaxis]

    def __len__(self) -> int:
        return len(self._cells)

    def __repr__(self) -> str:
        return f"<Faces of {len(self)}>"


Axis: TypeAlias = SupportsIndex | range | slice
Extent: TypeAlias = Axis | tuple[Axis, ...] | Indices | Faces


def index_dtype(largest: int) -> type[np.signedinteger[Any]]:
    """The narrowest dtype for index arrays, whose traffic competes with the kernel's own."""
    return np.int32 if largest < 2**31 else np.int64


def integer_copy(values: ArrayLike, what: str) -> NDArray[Any]:
    array = np.asarray(host_values(values, what))
    if array.size and array.dtype.kind not in "iu":
        hint = "; for a mask, pass np.flatnonzero(mask)" if array.dtype.kind == "b" else ""
        raise TypeError(f"{what} must be integers, not {array.dtype}{hint}")
    largest = max(int(array.max()), -int(array.min())) if array.size else 0
    if array.size and int(array.max()) >= 2**63:
        raise ValueError(f"{what} must fit in an int64, and {array.max()} does not")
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
