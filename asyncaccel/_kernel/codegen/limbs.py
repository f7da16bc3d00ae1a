"""The arithmetic of EXACT_SUM in the kernel language, on the bits of float64 values.

`exact` describes the limbs. A term's key is its top 12 bits: the sign and the exponent.
"""

from __future__ import annotations

from typing import Any

from ..exact import DIGIT_BITS, DIGIT_MASK, DIGITS, MINUS_INFINITIES, NANS, PLUS_INFINITIES
from ..language import function

KEYS = 4096
_NEGATIVE = 2048
_NOT_FINITE = 2047
_FRACTION = 2**52 - 1
_INFINITY = _NOT_FINITE << 52
_NAN = _INFINITY | 1 << 51
_SIGN = -(2**63)


@function
def deposit(limbs: Any, key: int, magnitude: int) -> None:
    """Add a sum of the significands of terms with one key."""
    position = max((key & _NOT_FINITE) - 1, 0)
    first, offset = position >> 5, position & 31
    sign = -1 if key & _NEGATIVE else 1
    above = magnitude >> (DIGIT_BITS - offset)
    limbs[first] += sign * ((magnitude << offset) & DIGIT_MASK)
    limbs[first + 1] += sign * (above & DIGIT_MASK)
    limbs[first + 2] += sign * (above >> DIGIT_BITS)


@function
def add_term(limbs: Any, bits: int) -> None:
    key, fraction = (bits >> 52) & (KEYS - 1), bits & _FRACTION
    if key & _NOT_FINITE != _NOT_FINITE:
        deposit(limbs, key, fraction | (1 << 52 if key & _NOT_FINITE else 0))
    elif fraction:
        limbs[NANS] += 1
    else:
        limbs[MINUS_INFINITIES if key & _NEGATIVE else PLUS_INFINITIES] += 1


@function
def tally_term(limbs: Any, tallies: Any, bits: int) -> None:
    """Like `add_term`, but faster: terms with one key are summed apart until their sum is large."""
    key = (bits >> 52) & (KEYS - 1)
    if (key + 1) & (_NOT_FINITE - 1):  # Neither the least exponent nor the greatest.
        total = tallies[key] + ((bits & _FRACTION) | 1 << 52)
        if total >> 62:
            deposit(limbs, key, total)
            total = 0
        tallies[key] = total
    elif bits << 1:
        add_term(limbs, bits)


@function
def _top(limbs: Any) -> int:
    place = DIGITS - 1
    while place > 0 and limbs[place] == 0:
        place -= 1
    return place


@function
def rounded_bits(limbs: Any, to_odd: bool) -> int:
    """The float64 nearest to carried limbs, which are used up.

    Rounding `to_odd` instead lets a second rounding, to float32, give the nearest float32.
    """
    if limbs[NANS] or (limbs[PLUS_INFINITIES] and limbs[MINUS_INFINITIES]):
        return _NAN
    if limbs[PLUS_INFINITIES] or limbs[MINUS_INFINITIES]:
        return _INFINITY if limbs[PLUS_INFINITIES] else _INFINITY | _SIGN

    negative = limbs[_top(limbs)] < 0
    borrow = 0
    for place in range(DIGITS):
        digit = (-limbs[place] if negative else limbs[place]) + borrow
        limbs[place], borrow = digit & DIGIT_MASK, digit >> DIGIT_BITS

    top = _top(limbs)
    length = top * DIGIT_BITS
    while limbs[top] >> (length - top * DIGIT_BITS):
        length += 1
    last = max(length - 53, 0)
    kept = 0
    for position in range(length - 1, last - 1, -1):
        kept = 2 * kept + ((limbs[position >> 5] >> (position & 31)) & 1)

    if last > 0:
        place, offset = (last - 1) >> 5, (last - 1) & 31
        half = (limbs[place] >> offset) & 1
        rest = limbs[place] & ((1 << offset) - 1)
        for lower in range(place):
            rest |= limbs[lower]
        if to_odd:
            kept |= 1 if half or rest else 0
        elif half and (rest or kept & 1):
            kept += 1
    # The leading bit of `kept` spills into the exponent, which is just what the format wants.
    bits = _INFINITY if last >= _NOT_FINITE - 1 else (last << 52) + kept
    return bits | _SIGN if negative else bits
