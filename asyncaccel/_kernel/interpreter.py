"""Running a kernel as plain Python, for `print`, `breakpoint()` and coverage."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import CompileError
from .._native import Slot
from . import exact
from .cpu import CpuCode
from .extents import Faces, Indices
from .frozen import FrozenFunction
from .ops import EXACT_SUM, Op, StandardOp
from .spec import KernelSpec, ReductionLayout


def indices_of(extent: Any) -> Iterable[Any]:
    """Those of an extent that has been checked. It can be gone through again, for a replay."""
    if isinstance(extent, Indices):
        ids = extent.ids.tolist()
        return ids if extent.ids.ndim == 1 else list(map(tuple, ids))
    if isinstance(extent, Faces):
        return range(len(extent)) if extent._subset is None else extent._subset.tolist()
    if isinstance(extent, tuple):
        return _Box([indices_of(axis) for axis in extent])
    if isinstance(extent, slice):
        return range(extent.start, extent.stop, extent.step or 1)
    return extent if isinstance(extent, range) else range(extent)


class _Box:
    def __init__(self, axes: list[Iterable[int]]) -> None:
        self._axes = axes

    def __iter__(self) -> Any:
        return itertools.product(*self._axes)


def interpret(
    spec: KernelSpec, indices: Iterable[Any], args: tuple[Any, ...], captured: list[Any]
) -> tuple[ReductionLayout, NDArray[Any]] | None:
    """Run the indices in order. For a reduction, give its layout and the record of its totals."""

    def translate(value: Any) -> Any:
        if isinstance(value, FrozenFunction):
            return lambda *given, **named: thaw(value)(*given, **named)
        return captured[value.number] if isinstance(value, Slot) else value

    @functools.cache
    def thaw(function: FrozenFunction) -> FunctionType:
        return function.thaw(translate)

    body = thaw(spec.source.body)
    with np.errstate(all="ignore"):  # Compiled code gives no such warnings either.
        if spec.source.ops is None:
            for index in indices:
                body(index, *args)
            return None
        returned = [body(index, *args) for index in indices]
        is_tuple = bool(returned) and isinstance(returned[0], tuple)
        rows = returned if is_tuple else [(value,) for value in returned]
        columns = [np.array(column) for column in zip(*rows, strict=True)]
        if any(column.dtype.kind not in "biufc" or column.ndim != 1 for column in columns):
            raise TypeError(
                "launch_reduce needs a kernel that returns a number or a tuple of numbers on "
                f"every path, but {spec.source.name!r} returns {returned[0]!r}"
            )
        dtypes = [column.dtype.name for column in columns]
        layout = ReductionLayout.of(spec, dtypes, is_tuple) if rows else _layout_of_nothing(spec)
        totals = np.zeros(1, layout.record)
        for place, op in enumerate(layout.ops):
            combine = op.combine if isinstance(op, StandardOp) else thaw(spec.source.combines[op])
            terms = columns[place] if rows else np.empty(0)
            totals[f"f{place}"] = _total(op, combine, terms, layout.record[place])
    return layout, totals


def _layout_of_nothing(spec: KernelSpec) -> ReductionLayout:
    """With no values to go by, only the compiler can tell their types."""
    try:
        layout = CpuCode(spec).reduction
        assert layout is not None
        return layout
    except CompileError:
        count = len(ops) if isinstance(ops := spec.source.ops, tuple) else 1
        return ReductionLayout.of(spec, ["float64"] * count, isinstance(ops, tuple))


def _total(op: Op, combine: Any, terms: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    if op is EXACT_SUM:
        return sum(exact.to_limbs(term) for term in terms.astype(float))
    return functools.reduce(combine, terms.astype(dtype), op.identity_for(dtype))
