"""What to compile, captured at submission, and what a compiled reduction returns."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import exact
from .ops import EXACT_SUM, PROD, SUM, Along, Op, StandardOp
from .signature import Array, Packed, Tuple, parse, unsupported_dtype
from .source import Source

#: Each kind of number holds those before it.
_KINDS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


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
        along: Along | None = None,
    ) -> None:
        self.source, self.name, self.along = source, source.name, along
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

    @property
    def outs(self) -> list[Array]:
        """With `along`, the destination is a pair: the backend's `Split`, and these."""
        destination = self.leading[0]
        assert isinstance(destination, Tuple) and isinstance(destination.items[1], Tuple)
        return [out for out in destination.items[1].items if isinstance(out, Array)]

    @property
    def needs(self) -> str:
        """The start of an error about what the kernel returns."""
        if self.along is not None and self.along.is_scan:
            return "launch_scan needs a kernel that returns a number"
        return "launch_reduce needs a kernel that returns a number or a tuple of numbers"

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
        if spec.along is not None and spec.along.is_scan:
            dtypes: tuple[np.dtype[Any], ...] = (_scanned_as(spec, returned[0], is_tuple),)
        else:
            dtypes = tuple(op.result_dtype(name) for op, name in zip(ops, returned, strict=True))
            if spec.along is not None:
                _check_outs(spec, dtypes)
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
            if dtype is not out:
                _check_fit(kernel, dtype, out)

    def check_out_size(self, size: int) -> None:
        if size != len(self.ops):
            raise ValueError(
                f"the kernel returns {len(self.ops)} value(s), but out= has {size} elements; "
                "pass a view with one element for each value"
            )


def _check_fit(kernel: str, dtype: np.dtype[Any], out: np.dtype[Any]) -> None:
    if not np.can_cast(dtype, out, "same_kind"):
        raise TypeError(
            f"kernel {kernel!r} reduces to {dtype}, which does not fit "
            f"out= of dtype {out}; allocate out as {dtype}"
        )


def _check_outs(spec: KernelSpec, dtypes: tuple[np.dtype[Any], ...]) -> None:
    if len(spec.outs) != len(dtypes):
        raise ValueError(
            f"kernel {spec.name!r} returns {len(dtypes)} value(s), but out= has {len(spec.outs)} "
            "array(s); with axis=, pass a tuple with one array for each value"
        )
    for dtype, out in zip(dtypes, spec.outs, strict=True):
        _check_fit(spec.name, dtype, out.dtype)


def _scanned_as(spec: KernelSpec, returned: str, is_tuple: bool) -> np.dtype[Any]:
    """The dtype that a scan computes in: that of `out`, if no fraction is lost that way."""
    (op,), out = spec.ops_for(1), spec.outs[0].dtype
    if is_tuple:
        raise TypeError(
            f"kernel {spec.name!r} returns a tuple, and launch_scan takes one value; "
            "scan each with a call of its own"
        )
    result = op.result_dtype(returned)
    needed = result if op in (SUM, PROD) else np.dtype(returned)
    if _KINDS[needed.kind] > _KINDS[out.kind]:
        raise TypeError(
            f"kernel {spec.name!r} scans to {needed}, which does not fit "
            f"out= of dtype {out}; allocate out as {needed}"
        )
    op.result_dtype(out)  # It raises for a MIN of complex numbers, say.
    if not isinstance(op, StandardOp) and not _holds(out, op.identity):
        raise ValueError(
            f"a scan computes in the dtype of out=, and {out} cannot hold the identity of {op!r}; "
            "give the Op one that fits, or allocate a wider out"
        )
    return np.promote_types(out, np.float32) if out.kind == "f" else out


def _holds(dtype: np.dtype[Any], value: Any) -> bool:
    if dtype.kind in "fc":
        return dtype.kind == "c" or not np.iscomplexobj(value)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return not np.iscomplexobj(value) and bool(low <= value <= high and value == int(value))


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
