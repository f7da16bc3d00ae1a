"""The longer operations and functions of `math` and `cmath`, written in the kernel language.

Where Python raises for a float's domain or range, these follow IEEE. Integers wrap.
"""

from __future__ import annotations

import cmath
import math
from typing import Any

import numpy as np

from ..exact import DIGIT_BITS, DIGIT_MASK, DIGITS, LIMBS
from ..language import function, local_array
from . import limbs

_EXACT_POWERS_OF_TEN = 22
_MOST_DIGITS = 19
#: As in Python, which multiplies out a complex power with a whole exponent up to this.
_MOST_PRODUCTS = 100
_LARGE = 2.0**500


def fma(a: float, b: float, c: float) -> float:
    """`a * b + c` with one rounding. `maths` has its code, as for the next."""
    raise NotImplementedError


def logb(x: float) -> float:
    raise NotImplementedError


@function
def copy_of(array: Any) -> Any:
    return array.copy()


@function
def small_power(base: float, exponent: int) -> float:
    """The products that a literal exponent of 1 to 31 gives, in the same order."""
    result = base
    for bit in range(3, -1, -1):
        if exponent >> (bit + 1):
            result *= result
            if (exponent >> bit) & 1:
                result *= base
    return result


@function
def integer_power(base: int, exponent: int) -> int:
    result = 1
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


@function
def complex_quotient(a: complex, b: complex) -> complex:
    """Smith's method: the square of the divisor's size might overflow."""
    if abs(b.real) >= abs(b.imag):
        if b.real == 0:
            return complex(a.real / abs(b.real), a.imag / abs(b.real))
        ratio = b.imag / b.real
        size = b.real + b.imag * ratio
        return complex((a.real + a.imag * ratio) / size, (a.imag - a.real * ratio) / size)
    ratio = b.real / b.imag
    size = b.real * ratio + b.imag
    return complex((a.real * ratio + a.imag) / size, (a.imag * ratio - a.real) / size)


@function
def complex_power(a: complex, b: complex) -> complex:
    if b.imag == 0 and abs(b.real) <= _MOST_PRODUCTS and b.real == int(b.real):
        result, count = 1 + 0j, abs(int(b.real))
        while count:
            if count & 1:
                result *= a
            a *= a
            count >>= 1
        return result if b.real >= 0 else 1 / result
    if a == 0 and b.imag == 0 and b.real > 0:
        return 0j
    radius, angle = abs(a), math.atan2(a.imag, a.real)
    size, turn = radius**b.real, angle * b.real
    if b.imag != 0:
        size /= math.exp(angle * b.imag)
        turn += b.imag * math.log(radius)
    return complex(size * math.cos(turn), size * math.sin(turn))


@function
def round_integer(x: int, digits: int) -> int:
    if digits >= 0:
        return x
    if digits < -_MOST_DIGITS:
        return 0
    size, unit = np.uint64(abs(x)), np.uint64(10) ** np.uint64(-digits)
    count, rest = divmod(size, unit)
    if rest > unit - rest or (rest == unit - rest and count & 1):
        count += 1
    return count * unit if x >= 0 else -(count * unit)  # type: ignore[return-value]


@function
def round_float(x: float, digits: int) -> float:
    """Exact up to 22 digits either way, which is as far as powers of ten are."""
    count = min(abs(max(digits, -400)), 400)
    unit, more = 1.0, 10.0 ** max(count - _EXACT_POWERS_OF_TEN * 13, 0)
    for _ in range(min(count, _EXACT_POWERS_OF_TEN * 13)):
        unit *= 10
    scaled = x * unit * more if digits >= 0 else x / unit / more
    if not abs(scaled) < 2.0**53:
        return x
    whole = float(round(scaled))
    # Scaling may have rounded to a tie, or lost a half; what it lost says which way to go.
    lost = fma(x, unit, -scaled) if digits >= 0 else fma(-scaled, unit, x)
    if more == 1 and abs(scaled - whole) == 0.5 and lost * (scaled - whole) > 0:
        whole += 2 * (scaled - whole)
    return math.copysign(whole / unit / more if digits >= 0 else whole * unit * more, x)


# ---- math ----


@function
def degrees(x: float) -> float:
    return x * (180 / math.pi)


@function
def radians(x: float) -> float:
    return x * (math.pi / 180)


@function
def frexp(x: float) -> tuple[float, int]:
    exponent = int(logb(x)) + 1 if x != 0 and math.isfinite(x) else 0
    return math.ldexp(x, -exponent), exponent


@function
def ulp(x: float) -> float:
    size = abs(x)
    above = math.nextafter(size, type(x)(math.inf))
    if math.isinf(above):
        return size if math.isinf(size) else size - math.nextafter(size, type(x)(0))
    return above - size


@function
def signbit(x: float) -> bool:
    return math.copysign(1.0, x) < 0


@function
def isnormal(x: float) -> bool:
    return math.isfinite(x) and x != 0 and not issubnormal(x)


@function
def issubnormal(x: float) -> bool:
    least_normal = ulp(type(x)(0)) / ulp(type(x)(1))
    return 0 < abs(x) < least_normal


@function
def isclose(a: complex, b: complex, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    if rel_tol < 0 or abs_tol < 0:
        raise ValueError("tolerances must be non-negative")
    if a == b:
        return True
    if math.isinf(a.real) or math.isinf(a.imag) or math.isinf(b.real) or math.isinf(b.imag):
        return False
    distance = abs(a - b)
    return distance <= rel_tol * abs(a) or distance <= rel_tol * abs(b) or distance <= abs_tol


@function
def dist(p: Any, q: Any) -> float:
    if len(p) != len(q):
        raise ValueError("both points must have the same number of dimensions")
    total = 0.0
    for k in range(len(p)):
        total = math.hypot(total, float(p[k]) - float(q[k]))
    return total


@function
def prod(values: Any, start: Any = 1) -> Any:
    for k in range(len(values)):
        start *= values[k]
    return start


@function
def sumprod(p: Any, q: Any) -> Any:
    if len(p) != len(q):
        raise ValueError("Inputs are not the same length")
    total = 0
    for k in range(len(p)):
        total += p[k] * q[k]
    return total


@function
def fsum(values: Any) -> float:
    total = local_array(LIMBS, np.int64)
    for k in range(len(values)):
        limbs.add_term(total, np.float64(values[k]).view(np.int64))  # type: ignore[arg-type]
    for place in range(DIGITS - 1):
        total[place + 1] += total[place] >> DIGIT_BITS
        total[place] &= DIGIT_MASK
    return float(np.int64(limbs.rounded_bits(total, False)).view(np.float64))


@function
def gcd(a: Any, b: Any) -> Any:
    x, y = np.uint64(abs(a)), np.uint64(abs(b))
    while y:
        x, y = y, x % y
    return x


@function
def lcm(a: Any, b: Any) -> Any:
    return np.uint64(abs(a)) // gcd(a, b) * np.uint64(abs(b))


@function
def isqrt(n: int) -> Any:
    if n < 0:
        raise ValueError("isqrt() argument must be nonnegative")
    root = min(int(math.sqrt(n)), 2**32 - 1)  # Rounding may have put it off by one.
    if np.uint64(root * root) > n:
        return root - 1
    return root + (root < 2**32 - 1 and np.uint64((root + 1) * (root + 1)) <= n)


@function
def perm(n: int, k: int) -> Any:
    if n < 0 or k < 0:
        raise ValueError("n and k must be non-negative integers")
    result = np.uint64(k <= n)
    for taken in range(min(k, 128)):  # By then it has wrapped to 0.
        result *= np.uint64(n - taken)
    return result


@function
def factorial(n: int) -> Any:
    if n < 0:
        raise ValueError("factorial() not defined for negative values")
    return perm(n, n)


@function
def comb(n: int, k: int) -> Any:
    """Modulo 2**64 only odd numbers can be divided by, so the twos are counted apart."""
    if n < 0 or k < 0:
        raise ValueError("n and k must be non-negative integers")
    if k > n:
        return np.uint64(0)
    above, below, twos = np.uint64(1), np.uint64(1), 0
    for taken in range(min(k, n - k)):
        top, bottom = np.uint64(n - taken), np.uint64(taken + 1)
        while not top & 1:
            top, twos = top >> 1, twos + 1
        while not bottom & 1:
            bottom, twos = bottom >> 1, twos - 1
        above, below = above * top, below * bottom
    return (above * below ** (2**63 - 1)) << twos  # That power is its inverse.


# ---- cmath, where Numba's own would raise or lose the result ----


@function
def complex_sqrt(z: complex) -> complex:
    x, y = z.real, z.imag
    if math.isinf(y):
        return complex(math.inf, y)
    if x == 0 and y == 0:
        return complex(0.0, y)
    large = max(abs(x), abs(y))
    scale = 0.25 if large > _LARGE else _LARGE if large < 1 / _LARGE else 1.0
    greater = math.sqrt((abs(x) * scale + math.hypot(x * scale, y * scale)) / 2) / math.sqrt(scale)
    lesser = abs(y) / (2 * greater)
    if x >= 0:
        return complex(greater, math.copysign(lesser, y))
    return complex(lesser, math.copysign(greater, y))


@function
def complex_log(z: complex) -> complex:
    """Near a size of 1, the logarithm of that would have lost most of its digits."""
    large, small = max(abs(z.real), abs(z.imag)), min(abs(z.real), abs(z.imag))
    scale = 0.25 if large > _LARGE else _LARGE if large < 1 / _LARGE else 1.0
    size = math.hypot(z.real * scale, z.imag * scale)
    real = math.log(size) - math.log(scale)
    if scale == 1 and 0.7 < size < 1.7:
        real = math.log1p((large - 1) * (large + 1) + small * small) / 2
    return complex(real, math.atan2(z.imag, z.real))


@function
def complex_log_to(z: complex, base: complex) -> complex:
    return cmath.log(z) / cmath.log(base)


@function
def complex_log10(z: complex) -> complex:
    natural = cmath.log(z)
    return complex(natural.real / math.log(10), natural.imag / math.log(10))
