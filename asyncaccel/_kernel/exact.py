"""Exact sums of floating-point numbers, held as integers.

Every finite float64 is a whole multiple of 2**-1074. A sum is kept as that multiple, in `DIGITS`
signed digits of 32 bits, followed by counts of +inf, -inf and NaN terms. Each of these *limbs* is
an int64, so 2**31 sums can be added limb by limb, in any order, before a carry is needed.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

DIGIT_BITS = 32
DIGIT_MASK = 2**DIGIT_BITS - 1
DIGITS = 68  # 2098 bits span float64; the rest is room for 2**62 terms.
PLUS_INFINITIES, MINUS_INFINITIES, NANS = DIGITS, DIGITS + 1, DIGITS + 2
LIMBS = DIGITS + 3
UNIT_SHIFT = 1074  # The position of the bit that is worth 1.
#: Limbs are 71 times the size of their numbers, so only this many are expanded at a time.
CHUNK = 1 << 14


def to_limbs(array: ArrayLike) -> NDArray[np.int64]:
    """The limbs of each element of a real array, along a new last axis."""
    values = np.asarray(array)
    if values.dtype.kind not in "biuf" or values.dtype.itemsize > 8:
        raise TypeError(f"EXACT_SUM adds real numbers of up to 64 bits, not {values.dtype}")
    flat = values.reshape(-1)
    limbs = np.zeros((flat.size, LIMBS), np.int64)
    if values.dtype.kind == "f":
        limbs[:, PLUS_INFINITIES] = flat == np.inf
        limbs[:, MINUS_INFINITIES] = flat == -np.inf
        limbs[:, NANS] = np.isnan(flat)
        finite = np.where(np.isfinite(flat), np.abs(flat), 0).astype(np.float64)
        shift = np.maximum(np.frexp(finite)[1] - 53 + UNIT_SHIFT, 0)
        magnitude = np.ldexp(finite, UNIT_SHIFT - shift).astype(np.uint64)
    else:
        shift = np.full(flat.size, UNIT_SHIFT)
        wrapped = flat.astype(np.uint64)
        magnitude = np.where(flat < 0, -wrapped, wrapped)

    first, offset = np.divmod(shift, DIGIT_BITS)
    offset = offset.astype(np.uint64)
    above = magnitude >> (DIGIT_BITS - offset)
    sign = np.where(flat < 0, -1, 1)
    for place, digit in enumerate((magnitude << offset, above, above >> DIGIT_BITS)):
        limbs[np.arange(flat.size), first + place] = sign * (digit & DIGIT_MASK).astype(np.int64)
    return limbs.reshape(*values.shape, LIMBS)


def from_limbs(limbs: NDArray[np.int64], dtype: DTypeLike) -> NDArray[Any]:
    """The sums that `limbs` holds along its last axis, each rounded once to `dtype`."""
    kind: np.dtype[Any] = np.dtype(dtype)
    rows = limbs.reshape(-1, LIMBS).tolist()
    if kind.kind == "f":
        precision = np.finfo(kind)
        sums = np.array([_round(row, precision.nmant, precision.minexp) for row in rows])
    else:
        sums = np.array([(_multiple(row) >> UNIT_SHIFT) % 2**64 for row in rows], np.uint64)
    with np.errstate(over="ignore"):
        return sums.astype(dtype).reshape(limbs.shape[:-1])


def _multiple(limbs: list[int]) -> int:
    return sum(digit << (DIGIT_BITS * place) for place, digit in enumerate(limbs[:DIGITS]) if digit)


def _round(limbs: list[int], fraction_bits: int, least_exponent: int) -> float:
    if limbs[NANS] or (limbs[PLUS_INFINITIES] and limbs[MINUS_INFINITIES]):
        return math.nan
    if limbs[PLUS_INFINITIES] or limbs[MINUS_INFINITIES]:
        return math.inf if limbs[PLUS_INFINITIES] else -math.inf
    multiple = _multiple(limbs)
    # The position of the last bit that the format keeps, which stops falling among subnormals.
    last = max(multiple.bit_length() - 1, least_exponent + UNIT_SHIFT) - fraction_bits
    kept, lost = divmod(multiple, 1 << last)
    if 2 * lost + kept % 2 > 1 << last:
        kept += 1
    try:
        return math.ldexp(kept, last - UNIT_SHIFT)
    except OverflowError:
        return math.inf if multiple > 0 else -math.inf
