"""What to compile, captured at submission, and what a compiled reduction returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._task.environment import is_switched_on
from . import exact
from .frozen import FrozenFunction, Snapshot
from .ops import EXACT_SUM, SUM, Op, StandardOp
from .signature import Packed, parse, unsupported_dtype

Ops = Op | tuple[Op, ...]


class KernelSpec:
    """A function, frozen together with its reduction's ops, and the types of its arguments.

    Building one is quick and raises for the mistakes that need no compiler to be seen.
    `indexed` is false for a CUDA kernel that finds its own index.
    """

    def __init__(
        self,
        function: FunctionType,
        signature: tuple[Any, ...],
        ops: Ops | None = None,
        *,
        indexed: bool = True,
    ) -> None:
        self.name = function.__name__
        self.arguments = parse(signature)
        _check_arguments(function, self.arguments, indexed)
        self.ops = ops
        self.checked = is_switched_on("ASYNCACCEL_CHECK")

        snapshot = Snapshot()
        snapshot.note(self.arguments, self.checked, indexed, isinstance(ops, tuple))
        self.body = snapshot.function(function)
        self.combines: dict[Op, FrozenFunction] = {}
        for op in () if ops is None else listed(ops):
            if isinstance(op, StandardOp):
                snapshot.note(op)
            else:
                snapshot.note(op.identity)
                self.combines[op] = snapshot.function(_as_function(op.combine))
        self.digest = snapshot.digest()
        self.exceptions = snapshot.exceptions

    def ops_for(self, count: int) -> tuple[Op, ...]:
        """One op for each of the `count` values that the kernel returns."""
        assert self.ops is not None
        if isinstance(self.ops, Op):
            return (self.ops,) * count
        if len(self.ops) != count:
            raise ValueError(
                f"kernel {self.name!r} returns {count} value(s), but op= has {len(self.ops)}; "
                "give one op for all, or one for each"
            )
        return self.ops


@dataclass(frozen=True)
class ReductionLayout:
    """The values of a reduction, and the record in which their running totals are kept."""

    ops: tuple[Op, ...]
    dtypes: tuple[np.dtype[Any], ...]
    is_tuple: bool
    record: np.dtype[Any]
    #: The totals are the values, with nothing to round or narrow.
    is_final: bool

    @classmethod
    def of(cls, spec: KernelSpec, returned: list[str], is_tuple: bool) -> ReductionLayout:
        """The layout for a kernel that returns values of the `returned` dtypes."""
        ops = spec.ops_for(len(returned))
        dtypes = tuple(op.result_dtype(name) for op, name in zip(ops, returned, strict=True))
        # The empty field aligns the record, so that records can follow one another.
        fields = [("", _total_dtype(op, dtype)) for op, dtype in zip(ops, dtypes, strict=True)]
        record = np.dtype([*fields, ("", np.int64, (0,))], align=True)
        is_final = all(record[place] == dtype for place, dtype in enumerate(dtypes))
        return cls(ops, dtypes, is_tuple, record, is_final)

    def values(self, totals: NDArray[Any]) -> Any:
        """The result of the reduction, from an array of one record."""
        if self.is_final:
            values = tuple(totals[0])[:-1]
        else:
            values = tuple(
                exact.from_limbs(part, dtype)[()] if op is EXACT_SUM else part[()]
                for op, dtype, part in zip(self.ops, self.dtypes, self.parts(totals), strict=True)
            )
        return values if self.is_tuple else values[0]

    def parts(self, totals: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        """Copies that can be combined with other ranks': 0-d arrays, or limbs for EXACT_SUM."""
        record = totals[0]
        if self.is_final:
            return tuple(map(np.array, tuple(record)[:-1]))
        with np.errstate(over="ignore"):
            return tuple(
                np.array(record[place], np.int64 if op is EXACT_SUM else dtype)
                for place, (op, dtype) in enumerate(zip(self.ops, self.dtypes, strict=True))
            )

    def check_out_dtype(self, kernel: str, out: np.dtype[Any]) -> None:
        for dtype in self.dtypes:
            if dtype is not out and not np.can_cast(dtype, out, "same_kind"):
                raise TypeError(
                    f"kernel {kernel!r} reduces to {dtype}, which does not fit "
                    f"out= of dtype {out}; allocate out as {dtype}"
                )

    def check_out_size(self, size: int) -> None:
        if size != len(self.ops):
            raise ValueError(
                f"the kernel returns {len(self.ops)} value(s), but out= has {size} elements; "
                "pass a view with one element for each value"
            )


def _total_dtype(op: Op, result: np.dtype[Any]) -> np.dtype[Any]:
    if op is EXACT_SUM:
        return np.dtype((np.int64, (exact.LIMBS,)))
    if op is SUM and result.kind in "fc":
        # A single-precision total would stop growing after some millions of terms.
        return np.promote_types(result, np.float64)
    return result


def listed(ops: Ops) -> tuple[Op, ...]:
    """`ops` as a tuple. Raises if that is not what it holds."""
    each = ops if isinstance(ops, tuple) else (ops,)
    if not each or not all(isinstance(op, Op) for op in each):
        raise TypeError(
            "op must be aa.SUM, PROD, MIN, MAX, EXACT_SUM, aa.Op(combine, identity) or a tuple "
            f"of those, not {ops!r}"
        )
    return each


def _as_function(combine: Callable[[Any, Any], Any]) -> FunctionType:
    def call(a: Any, b: Any) -> Any:
        return combine(a, b)

    function = combine if isinstance(combine, FunctionType) else call
    assert isinstance(function, FunctionType)
    return function


def _check_arguments(function: FunctionType, arguments: tuple[Packed, ...], indexed: bool) -> None:
    name = function.__name__
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters)[indexed:]
    required = len(parameters) - len(function.__defaults__ or ())
    if not required <= len(arguments) <= len(parameters):
        raise TypeError(
            f"kernel {name!r} takes {len(parameters)} argument(s) ({', '.join(parameters)})"
            f"{' after its index' if indexed else ''}, but got {len(arguments)}; "
            "the call is launch(kernel, extent, *args)"
        )
    for parameter, packed in zip(parameters, arguments, strict=False):
        if (dtype := unsupported_dtype(packed)) is not None:
            raise TypeError(
                f"argument {parameter!r} of kernel {name!r} has dtype {dtype}; kernels compute "
                "with bool, integers, float32, float64, complex64, complex128 and records of "
                "those, in native byte order: convert it first"
            )
