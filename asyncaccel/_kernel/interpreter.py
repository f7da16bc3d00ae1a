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


class _Interpreter:
    def __init__(self, spec: KernelSpec, captured: list[Any]) -> None:
        def translate(value: Any) -> Any:
            if isinstance(value, FrozenFunction):
                return lambda *given, **named: thaw(value)(*given, **named)
            return captured[value.number] if isinstance(value, Slot) else value

        @functools.cache
        def thaw(function: FrozenFunction) -> FunctionType:
            return function.thaw(translate)

        self._spec, self._thaw, self.body = spec, thaw, thaw(spec.source.body)

    def combine(self, op: Op) -> Any:
        is_standard = isinstance(op, StandardOp)
        return op.combine if is_standard else self._thaw(self._spec.source.combines[op])

    def terms(
        self, indices: Iterable[Any], args: tuple[Any, ...]
    ) -> tuple[ReductionLayout, list[NDArray[Any]]]:
        """Run the kernel, and give an array for each value that it returns."""
        spec, returned = self._spec, [self.body(index, *args) for index in indices]
        if not returned:
            layout = _layout_of_nothing(spec)
            return layout, [np.empty(0)] * len(layout.ops)
        is_tuple = isinstance(returned[0], tuple)
        rows = returned if is_tuple else [(value,) for value in returned]
        columns = list(map(_as_array, zip(*rows, strict=True)))
        if any(column.dtype.kind not in "biufc" or column.ndim != 1 for column in columns):
            raise TypeError(
                f"{spec.needs} on every path, but {spec.name!r} returns {returned[0]!r}"
            )
        return ReductionLayout.of(spec, [each.dtype.name for each in columns], is_tuple), columns

    def totals(self, layout: ReductionLayout, columns: Iterable[NDArray[Any]]) -> NDArray[Any]:
        totals = np.zeros(1, layout.record)
        for place, (op, terms) in enumerate(zip(layout.ops, columns, strict=True)):
            totals[f"f{place}"] = _total(op, self.combine(op), terms, layout.record[place])
        return totals


@np.errstate(all="ignore")  # Compiled code gives no such warnings either.
def interpret(
    spec: KernelSpec, indices: Iterable[Any], args: tuple[Any, ...], captured: list[Any]
) -> tuple[ReductionLayout, NDArray[Any]] | None:
    """Run the indices in order. For a reduction, give its layout and the record of its totals."""
    interpreter = _Interpreter(spec, captured)
    if spec.source.ops is None:
        for index in indices:
            interpreter.body(index, *args)
        return None
    layout, columns = interpreter.terms(indices, args)
    return layout, interpreter.totals(layout, columns)


@np.errstate(all="ignore")
def interpret_along(
    spec: KernelSpec,
    outs: list[NDArray[Any]],
    indices: Iterable[Any],
    args: tuple[Any, ...],
    captured: list[Any],
) -> None:
    """Likewise for a scan or a reduction along an axis, whose results go into `outs`."""
    assert spec.along is not None
    if not outs[0].size:
        return
    interpreter = _Interpreter(spec, captured)
    layout, columns = interpreter.terms(indices, args)
    if spec.along.is_scan:
        (op,), (terms,), dtype = layout.ops, columns, layout.record[0]
        combine, identity = interpreter.combine(op), op.identity_for(dtype)
        terms = terms.astype(outs[0].dtype).astype(dtype)
        steps = np.array([*itertools.accumulate(terms, combine, initial=identity)])
        outs[0][...] = steps[1:] if spec.along.is_inclusive else steps[:-1]
        return
    axis, shape = spec.along.axis, outs[0].shape
    sizes = (*shape[:axis], len(columns[0]) // outs[0].size, *shape[axis:])
    rows = [np.moveaxis(column.reshape(sizes), axis, -1) for column in columns]
    for offsets in np.ndindex(shape):
        values = layout.values(interpreter.totals(layout, (row[offsets] for row in rows)))
        for out, value in zip(outs, values if layout.is_tuple else (values,), strict=True):
            out[offsets] = np.asarray(value).astype(out.dtype)


def _as_array(values: tuple[Any, ...]) -> NDArray[Any]:
    """NumPy makes floats of ints on both sides of 2**63, such as those of `aa.random.bits`."""
    is_unsigned = all(type(value) is int for value in values) and 2**63 <= max(values) < 2**64
    return np.array(values, np.uint64 if is_unsigned and min(values) >= 0 else None)


def _layout_of_nothing(spec: KernelSpec) -> ReductionLayout:
    """With no values to go by, only the compiler can tell their types."""
    try:
        layout = CpuCode(spec).reduction
        assert layout is not None
        return layout
    except CompileError:
        if spec.along is not None:
            return ReductionLayout.of(spec, [out.dtype.name for out in spec.outs], True)
        count = len(ops) if isinstance(ops := spec.source.ops, tuple) else 1
        return ReductionLayout.of(spec, ["float64"] * count, isinstance(ops, tuple))


def _total(op: Op, combine: Any, terms: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    if op is EXACT_SUM:
        return sum(exact.to_limbs(term) for term in terms.astype(float))
    return functools.reduce(combine, terms.astype(dtype), op.identity_for(dtype))
