"""What to compile, captured at submission, and what a compiled reduction returns."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import exact
from .ops import EXACT_SUM, SUM, Op
from .signature import Packed, parse, unsupported_dtype
from .source import Source


class KernelSpec:
    """A source, and the types of the words that a launch passes to it.

    Those are the `leading` ones, for a reduction's destination and the extent; the arguments; and
    the `captured` values. A CUDA kernel that finds its own index has None for the first. Building
    a spec is quick, and raises for the mistakes that need no compiler to be seen.
    """

    def __init__(
        self,
        source: Source,
        leading: tuple[Any, ...] | None,
        arguments: tuple[Any, ...],
        captured: tuple[Any, ...] = (),
    ) -> None:
        self.source, self.name = source, source.name
        self.leading = parse(leading or ())
        self.arguments, self.captured = parse(arguments), parse(captured)
        #: Values for slots that are compiled in after all. Their words are then ignored.
        self.constants: dict[int, Any] = {}
        _check_arguments(source, self.arguments, indexed=leading is not None)

    def with_constants(self, constants: dict[int, Any]) -> KernelSpec:
        spec = copy.copy(self)
        spec.constants = constants
        return spec

    @property
    def extent(self) -> Packed:
        return self.leading[-1]

    def ops_for(self, count: int) -> tuple[Op, ...]:
        """One op for each of the `count` values that the kernel returns."""
        ops = self.source.ops
        assert ops is not None
        if isinstance(ops, Op):
            return (ops,) * count
        if len(ops) != count:
            raise ValueError(
                f"kernel {self.name!r} returns {count} value(s), but op= has {len(ops)}; "
                "give one op for all, or one for each"
            )
        return ops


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


def _check_arguments(source: Source, arguments: tuple[Packed, ...], indexed: bool) -> None:
    name, code = source.name, source.body.code
    parameters = code.co_varnames[indexed : code.co_argcount]
    required = len(parameters) - len(source.body.defaults or ())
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
                "with bool, integers, float16, float32, float64, complex64, complex128 and records "
                "of those but float16, in native byte order: convert it first"
            )
