"""What the functions that kernels may call do with the arrays that they are given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import random
from .access_values import (
    NEW_ARRAY,
    NUMBER,
    SLICE,
    UNKNOWN,
    ArrayView,
    Items,
    Known,
    Method,
    Several,
    Value,
    element,
    just,
    union,
)
from .language import ATOMICS, local_array

REDUCTIONS = ("all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var")
_RESHAPES = ("ravel", "reshape", "squeeze", "transpose", "view")

#: They only read, if given at most this many arguments: one more may be `out`.
READERS: dict[Any, int] = {
    **dict.fromkeys((abs, all, any, bool, complex, divmod, float, int, len), 2),
    **dict.fromkeys((isinstance, pow, print, range, round), 255),
    **{getattr(np, name): 1 for name in REDUCTIONS},
    **dict.fromkeys((np.dot, np.searchsorted, np.vdot), 2),
}
_ALLOCATORS = (local_array, np.empty, np.zeros, np.ones, np.full, np.empty_like, np.zeros_like)


def effect_of(callee: Any, args: Sequence[Value], names: Sequence[str]) -> tuple[Value, Value]:
    """The result of a call, and the values that it may write through.

    `names` are the keywords of the last arguments.
    """
    if isinstance(callee, Method):
        if callee.name in REDUCTIONS and not args:
            return NUMBER, NUMBER
        if callee.name in ("astype", "copy") and not names and len(args) < 2:
            return NEW_ARRAY, NUMBER
        if callee.name in _RESHAPES:
            return just(ArrayView(callee.of.number)), NUMBER
    elif isinstance(callee, Known) and callable(function := callee.value):
        if any(function is atomic for atomic in ATOMICS):
            return NUMBER, union(args if names else args[:1])
        if (result := _result_of_reader(function, args, names)) is not None:
            return result, NUMBER
    return UNKNOWN, union((just(callee), *args))


def _result_of_reader(function: Any, args: Sequence[Value], names: Sequence[str]) -> Value | None:
    """None unless `function` is known to write nothing."""
    if any(function is allocator for allocator in _ALLOCATORS):
        return NEW_ARRAY
    if function is enumerate and args and set(names) <= {"start"}:
        return just(Several(just(Items((NUMBER, element(args[0]))))))
    if any(function is generator for generator in random.COMPILED):
        return NUMBER
    if names:
        return None
    if function is slice:
        return SLICE
    if function is zip:
        return just(Several(just(Items(tuple(map(element, args))))))
    if function is min or function is max or function is sum:
        return NUMBER | (element(args[0]) if len(args) == 1 else union(args))
    if isinstance(function, np.ufunc):
        return NUMBER if len(args) <= function.nin else None
    if getattr(function, "__module__", None) in ("math", "cmath"):
        return NUMBER
    if isinstance(function, type):
        if issubclass(function, tuple) and len(getattr(function, "_fields", "")) == len(args) > 0:
            return just(Items(tuple(args), function._fields))  # type: ignore[attr-defined]
        if issubclass(function, np.generic):  # gives back an array that has its dtype already
            return NUMBER | {each for each in union(args) if isinstance(each, ArrayView)}
        if issubclass(function, BaseException):
            return NUMBER
    most = next((count for reader, count in READERS.items() if reader is function), -1)
    return NUMBER if len(args) <= most else None
