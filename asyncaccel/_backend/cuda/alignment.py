"""Refusing the arrays that would fault a GPU, which cannot load from a misaligned address."""

from __future__ import annotations

from functools import lru_cache
from math import gcd
from typing import Any

import numpy as np


def check_aligned(array: Any, pointer: int, needed: int | None = None) -> None:
    """Every element of `array`, which starts at `pointer`, must be at a multiple of `needed`."""
    dtype = array.dtype
    needed = needed or (_of_record(dtype) if dtype.names else dtype.alignment)
    if gcd(pointer, *array.strides) % needed == 0 or array.size == 0:
        return
    steps = [step for step, length in zip(array.strides, array.shape, strict=True) if length > 1]
    if gcd(pointer, *steps) % needed:
        raise ValueError(
            f"a GPU kernel needs each element of {dtype} at a multiple of {needed} bytes, but "
            f"this array starts at {pointer:#x} and has strides {array.strides}; pass a copy "
            "made with empty_like and memcpy"
            + (", of a dtype built with align=True" if dtype.itemsize % needed else "")
        )


@lru_cache(maxsize=256)
def _of_record(dtype: np.dtype[Any]) -> int:
    """A record's alignment, from its offsets. NumPy's own depends on `align=True`.

    A dtype equals its twin with that option, so the two share code that must suit both.
    """
    fields = [dtype.fields[name][:2] for name in dtype.names or ()]  # type: ignore[index]
    needs = [
        _of_record(field.base) if field.base.names else field.base.alignment for field, _ in fields
    ]
    is_packed = dtype.itemsize % max(needs) or any(
        offset % need for (_, offset), need in zip(fields, needs, strict=True)
    )
    if is_packed:  # its scalars are read bytewise, but not the arrays and records in it
        needs = [need for (field, _), need in zip(fields, needs, strict=True) if field.kind == "V"]
    return max(needs, default=1)
