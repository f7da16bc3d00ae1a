"""The codes by which runtime/numbers.c and cuda/strided.cu know the built-in ops and the dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._kernel import MAX, MIN, PROD, SUM, Op

_OPS = (SUM, PROD, MIN, MAX)
_NAMES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8")
TYPES = {np.dtype(name): code for code, name in enumerate(_NAMES)}
NUMBER = len(TYPES)


def codes_for(op: Op, dtype: np.dtype[Any]) -> tuple[int, int] | None:
    """The op's and the type's, if compiled code has them. A complex sum is one of its parts."""
    if dtype.kind == "c" and op is SUM:
        dtype = np.empty(0, dtype).real.dtype
    if dtype not in TYPES or not any(op is each for each in _OPS):
        return None
    return _OPS.index(op), TYPES[dtype]
