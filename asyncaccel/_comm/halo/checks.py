"""The mistakes that show when a halo's operation is submitted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._array import Array, as_array
from ..._kernel import EXACT_SUM, Op, exact
from ..staging import gpu_of
from .plan import RowMapping, Side


def as_arrays(values: Sequence[Any], label: str) -> list[Array]:
    if not values:
        raise TypeError(f"{label} needs at least one array")
    return [as_array(value, f"each argument of {label}") for value in values]


def as_outs(outs: Sequence[Any], count: int) -> list[Array]:
    if len(outs) != count:
        raise ValueError(f"out= has {len(outs)} arrays for {count} to exchange; give one for each")
    return [as_array(each, "out=") for each in outs]


def check_op(op: Op, arrays: list[Array]) -> None:
    for array in arrays:
        if array.dtype.kind not in "biufc":
            raise TypeError(f"cannot accumulate dtype {array.dtype}; pass each numeric field")
        if op is EXACT_SUM:
            exact.to_limbs(np.empty(0, array.dtype).real)
        else:
            op.result_dtype(array.dtype)


def check_fit(mapping: RowMapping, sources: list[Array], targets: list[Array]) -> None:
    places = {str(gpu.device) if (gpu := gpu_of(a)) else "the host" for a in sources + targets}
    if len(places) > 1:
        raise TypeError(
            f"the arrays of one {mapping.label} are on {' and '.join(sorted(places))}; "
            "submit one for each place"
        )
    for source, target in zip(sources, targets, strict=True):
        if targets is sources:
            _check_shape(mapping, source, "the array", mapping.source, mapping.target)
            continue
        if source.shape[:1] != (mapping.plan.n_owned,):  # it need not have room for ghosts
            _check_shape(mapping, source, "the array", mapping.source)
        if not mapping.is_apart:
            _check_shape(mapping, target, "out=", mapping.target)
        elif target.shape[:1] != (len(mapping.target),):
            raise ValueError(
                f"out= has arrays of shapes {targets[0].shape} and {target.shape}; "
                "either all hold just the ghosts, or none"
            )
        if source.shape[mapping.axes :] != target.shape[mapping.axes :]:
            raise ValueError(
                f"out= has shape {target.shape} for an array of shape {source.shape}; "
                "their rows must have one shape"
            )
        if source.dtype != target.dtype:
            raise TypeError(
                f"out= has dtype {target.dtype} for an array of {source.dtype}; "
                "an exchange does not convert, so give both one dtype"
            )


def _check_shape(mapping: RowMapping, array: Array, role: str, *sides: Side) -> None:
    plan = mapping.plan
    if plan.shape is None:
        last = max(int(side.rows.max(initial=-1)) for side in sides)
        if array.ndim and len(array) > last:
            return
        need = f"its lists name row {last}" if last >= 0 else "it needs an axis of rows"
    elif array.shape[: mapping.axes] == plan.shape:
        return
    elif plan.n_owned is None:
        need = f"its shape must start with halo.local_shape, {plan.shape}"
    else:
        need = f"it needs {plan.n_owned} owned rows followed by {len(plan.ghosts)} ghosts"
    raise ValueError(
        f"{role} of shape {array.shape} does not fit this Halo's {mapping.label}: {need}"
    )
