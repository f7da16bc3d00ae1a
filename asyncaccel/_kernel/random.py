"""Counter-based random numbers: Philox4x32-10, of Salmon, Moraes, Dror and Shaw (SC 2011).

A number is a function of a seed, an index and a draw. There is no state to share between threads,
so it does not matter which thread, device or rank computes it.

The `@function`s here are both compiled and run as Python. They mask every word, so Python's
endless ints and a kernel's wrapping ones agree. They also have their own logarithm and cosine: a
maths library's last bits vary with the platform, and a call would keep a loop from vectorising.
"""

from __future__ import annotations

import math
import operator
from typing import Any, SupportsIndex

import numpy as np

from .language import function

_WORD = 0xFFFFFFFF
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85

#: Taylor's coefficients, highest first: of atanh(s) / s, of sin(x) / x and of cos(x), in squares.
_ATANH = tuple(1 / k for k in range(21, 0, -2))
_SINE = tuple((-1) ** (k // 2) / math.factorial(k) for k in range(17, 0, -2))
_COSINE = tuple((-1) ** (k // 2) / math.factorial(k) for k in range(16, -1, -2))
_LOG_2, _ROOT_2 = 0.6931471805599453, math.sqrt(2)
#: Half of pi in parts, so short that a small multiple of each is exact.
_HALF_PI = tuple(map(float.fromhex, ("0x1.921fb54p0", "0x1.10b4611p-30", "0x1.4c4c6628b80dcp-59")))


def bits(seed: SupportsIndex, index: SupportsIndex, draw: SupportsIndex = 0) -> Any:
    """64 random bits: a uint64 in a kernel, and an int in Python.

    Use `index` for the particle or the cell, and `draw` for its several numbers or the time step.
    Each argument is an integer of 64 bits, signed or not. For an integer below n, write
    `int(uniform(...) * n)`: beside a signed variable, a kernel takes a uint64 as signed.
    """
    return int(_bits(*_checked(seed, index, draw)))


def uniform(seed: SupportsIndex, index: SupportsIndex, draw: SupportsIndex = 0) -> float:
    """A float from 0 up to, but without, 1: the highest 53 of `bits` for the same arguments."""
    return _uniform(*_checked(seed, index, draw))


def normal(seed: SupportsIndex, index: SupportsIndex, draw: SupportsIndex = 0) -> float:
    """A float with mean 0 and variance 1. It is not independent of `uniform` for the same draw."""
    return _normal(*_checked(seed, index, draw))


def _checked(*numbers: SupportsIndex) -> tuple[int, int, int]:
    seed, index, draw = checked = tuple(map(operator.index, numbers))
    if not -(2**63) <= min(checked) <= max(checked) < 2**64:
        raise ValueError(
            f"seed={seed}, index={index} and draw={draw} must each fit in 64 bits; "
            "reduce a longer one with % 2**64"
        )
    return seed, index, draw


@function
def _philox(seed: int, index: int, draw: int) -> tuple[int, int, int, int]:
    low_key, high_key = seed & _WORD, (seed >> 32) & _WORD
    a, b, c, d = index & _WORD, (index >> 32) & _WORD, draw & _WORD, (draw >> 32) & _WORD
    for _ in range(10):
        first, second = _MULTIPLIERS[0] * a, _MULTIPLIERS[1] * c
        a, b = ((second >> 32) ^ b ^ low_key) & _WORD, second & _WORD
        c, d = ((first >> 32) ^ d ^ high_key) & _WORD, first & _WORD
        low_key, high_key = low_key + _KEY_STEPS[0], high_key + _KEY_STEPS[1]
    return a, b, c, d


@function
def _fraction(low: int, high: int) -> float:
    return (high << 21 | low >> 11) * 2.0**-53


@function
def _bits(seed: int, index: int, draw: int = 0) -> np.uint64:
    low, high, _, _ = _philox(seed, index, draw)
    return np.uint64(high << 32 | low)


@function
def _uniform(seed: int, index: int, draw: int = 0) -> float:
    low, high, _, _ = _philox(seed, index, draw)
    return _fraction(low, high)


@function
def _normal(seed: int, index: int, draw: int = 0) -> float:
    a, b, c, d = _philox(seed, index, draw)
    return math.sqrt(-2 * _log(1 - _fraction(a, b))) * _cos(2 * math.pi * _fraction(c, d))


@function
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Of an even degree. Horner's rule for alternate powers gives two chains that overlap."""
    even, odd, square = coefficients[0], coefficients[1], x * x
    for k in range(2, len(coefficients) - 1, 2):
        even, odd = even * square + coefficients[k], odd * square + coefficients[k + 1]
    return coefficients[len(coefficients) - 1] + x * (even * x + odd)


@function
def _log(x: float) -> float:
    """For 2**-53 <= x <= 1. It doubles x until that is within a factor of sqrt(2) of 1."""
    doublings = 0.0
    for level in range(6):
        step = 32 >> level
        if x < _ROOT_2 / (1 << step):
            x, doublings = x * (1 << step), doublings + step
    s = (x - 1) / (x + 1)
    return 2 * s * _polynomial(_ATANH, s * s) - doublings * _LOG_2


@function
def _cos(x: float) -> float:
    """For 0 <= x <= 2 pi. It takes away the nearest multiple of a quarter turn."""
    quarters = (x * (2 / math.pi) + 2.0**52) - 2.0**52  # Rounds, as there is no room for fractions.
    x = x - quarters * _HALF_PI[0] - quarters * _HALF_PI[1] - quarters * _HALF_PI[2]
    sine, cosine = x * _polynomial(_SINE, x * x), _polynomial(_COSINE, x * x)
    value = sine if abs(quarters - 2) == 1 else cosine
    return -value if abs(quarters - 1.5) < 1 else value


#: What a kernel runs for each public function.
COMPILED = {bits: _bits, uniform: _uniform, normal: _normal}
