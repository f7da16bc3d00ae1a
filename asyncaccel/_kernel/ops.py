"""Reduction operators, shared by kernels and collectives."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .language import Marked


class Op:
    """A reduction: an associative, commutative `combine(a, b)` and its `identity`.

    `combine` takes two scalars and is written in the kernel language; it needs no decorator.
    """

    def __init__(
        self, combine: Callable[[Any, Any], Any], identity: Any, *, name: str | None = None
    ) -> None:
        if not callable(combine):
            raise TypeError(f"an Op combines with a function of two values, not {combine!r}")
        if not isinstance(identity, (int, float, complex, np.number, np.bool_)):
            raise TypeError(
                f"the identity of an Op must be a number or a bool, not {identity!r}; "
                "to reduce several values, give a tuple of ops"
            )
        self.combine = combine.py_func if isinstance(combine, Marked) else combine
        self.identity: Any = identity
        self.name: str = name or str(getattr(combine, "__name__", "op"))

    def __repr__(self) -> str:
        return f"Op({self.name}, {self.identity!r})"

    def __eq__(self, other: object) -> bool:
        """Ops that are built alike share their compiled code."""
        return isinstance(other, Op) and self._definition() == other._definition()

    def __hash__(self) -> int:
        return hash(self._definition())

    def _definition(self) -> tuple[Any, ...]:
        combine: Any = self.combine
        if isinstance(combine, FunctionType) and not (combine.__closure__ or combine.__defaults__):
            # A lambda in a loop is a new function each time, with the same code.
            combine = combine.__code__, id(combine.__globals__)
        return type(self), combine, repr(self.identity)

    def result_dtype(self, dtype: DTypeLike) -> np.dtype[Any]:
        """The dtype that a reduction of `dtype` values gives."""
        result = np.result_type(dtype, self.identity)
        if result.kind in "iu" and result.itemsize < 8:
            limits = np.iinfo(result)
            if not limits.min <= int(self.identity) <= limits.max:  # It would wrap around.
                return np.dtype(np.int64)
        return result

    def identity_for(self, dtype: DTypeLike) -> Any:
        """The result of reducing no values, as a scalar of `dtype`."""
        return np.asarray(self.identity).astype(dtype)[()]

    def combine_arrays(self, a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
        """Combine two host arrays of one shape and dtype, element by element, into a new one."""
        # Compiled code follows IEEE without warnings, so this does too.
        with np.errstate(all="ignore"):
            if isinstance(self.combine, np.ufunc):
                combined = np.asarray(self.combine(a, b))
                result = combined.astype(a.dtype, copy=False)
            else:
                values = list(map(self.combine, a.flat, b.flat))
                combined = np.reshape(values, a.shape)
                result = np.fromiter(values, a.dtype, a.size).reshape(a.shape)
        if combined.dtype.kind == "f" and a.dtype.kind in "iu" and (result != combined).any():
            raise TypeError(
                f"{self!r} gave {combined[result != combined][0]} for values of {a.dtype}, "
                "and a reduction across ranks keeps their dtype; convert them to floats first"
            )
        return result


Ops = Op | tuple[Op, ...]


class Along(NamedTuple):
    """Values are combined along one `axis` of the extent only. A scan keeps every step of that."""

    axis: int
    is_scan: bool = False
    is_inclusive: bool = False


def listed(ops: Ops) -> tuple[Op, ...]:
    """`ops` as a tuple. Raises if that is not what it holds."""
    each = ops if isinstance(ops, tuple) else (ops,)
    if not each or not all(isinstance(op, Op) for op in each):
        raise TypeError(
            "op must be aa.SUM, PROD, MIN, MAX, EXACT_SUM, aa.Op(combine, identity) or a tuple "
            f"of those, not {ops!r}"
        )
    return each


class StandardOp(Op):
    """An operator that the compilers know by name."""

    __hash__ = object.__hash__  # Each is one of a kind, and every reduction hashes it.

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name  # Unpickles as the same object, since these are compared by identity.


class _Arithmetic(StandardOp):
    def result_dtype(self, dtype: DTypeLike) -> np.dtype[Any]:
        dtype = np.dtype(dtype)
        return np.dtype({"b": np.int64, "i": np.int64, "u": np.uint64}.get(dtype.kind, dtype))


class _RealOnly(StandardOp):
    def result_dtype(self, dtype: DTypeLike) -> np.dtype[Any]:
        if np.dtype(dtype).kind == "c":
            raise TypeError(
                f"{self.name} cannot reduce {np.dtype(dtype)} values; "
                "give the real and imaginary parts as two values"
            )
        return np.dtype(dtype)


class _Extremum(_RealOnly):
    def identity_for(self, dtype: DTypeLike) -> Any:
        dtype = self.result_dtype(dtype)
        if dtype.kind == "f":
            return dtype.type(self.identity)
        if dtype.kind == "b":
            return np.bool_(self.identity > 0)
        limits = np.iinfo(dtype)
        return dtype.type(limits.max if self.identity > 0 else limits.min)


class _ExactSum(_RealOnly):
    def result_dtype(self, dtype: DTypeLike) -> np.dtype[Any]:
        super().result_dtype(dtype)
        return np.dtype(np.float64)


SUM: Op = _Arithmetic(np.add, 0, name="SUM")
PROD: Op = _Arithmetic(np.multiply, 1, name="PROD")
MIN: Op = _Extremum(np.minimum, np.inf, name="MIN")
MAX: Op = _Extremum(np.maximum, -np.inf, name="MAX")
# Its `combine` adds limbs (see `exact`), which are plain integers.
EXACT_SUM: Op = _ExactSum(np.add, 0, name="EXACT_SUM")
