"""What operators and conversions mean in a kernel. docs/kernels.md has the table.

A rule emits an operation on numbers and gives its result. For other operands it gives None, which
leaves them to Numba.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any

from llvmlite import ir
from numba import types

from . import algorithms
from .emitter import WORD, Emitter, call_symbol, word
from .kernel_types import (
    HALF,
    computed_as,
    is_integral,
    is_number,
    is_signed,
    is_uint64,
    known_sign,
)
from .numba_internals import Value, cgutils, numbas_signature

DOUBLE, SINGLE = ir.DoubleType(), ir.FloatType()
#: A float to a larger literal power goes to `pow`, as each product adds a rounding error.
_MOST_PRODUCTS = 16
#: LLVM knows these, and so may fold them, or make them one instruction.
_INTRINSICS = frozenset(
    [
        "ceil",
        "copysign",
        "cos",
        "exp",
        "exp2",
        "fabs",
        "floor",
        "fma",
        "log",
        "log10",
        "log2",
        "pow",
        "rint",
        "sin",
        "sqrt",
        "trunc",
    ]
)


def on_numbers(
    *counts: int,
) -> Callable[[Callable[..., Value | None]], Callable[..., Value | None]]:
    """For a rule whose last operands are so many numbers; by default, any number of them."""

    def decorate(rule: Callable[..., Value | None]) -> Callable[..., Value | None]:
        @wraps(rule)
        def checked(emitter: Emitter, *operands: Value, **options: Any) -> Value | None:
            kinds = [getattr(each.type, "type", each.type) for each in operands]  # If not None.
            if not all(map(is_number, kinds)) or (counts and len(kinds) not in counts):
                return None
            numbers = [
                as_type(emitter, v, computed_as(k)) for v, k in zip(operands, kinds, strict=True)
            ]
            return rule(emitter, *numbers, **options)

        return checked

    return decorate


def as_type(emitter: Emitter, value: Value, kind: Any) -> Value:
    return Value(kind, emitter.cast(value, kind))


def libm(emitter: Emitter, name: str, *args: Any) -> Any:
    """Call the C library's function for the type of the first argument."""
    kind = args[0].type
    if name in _INTRINSICS:
        symbol = f"llvm.{name}.{kind.intrinsic_name}"
    else:
        symbol = name + "f" * (kind == SINGLE)
    return call_symbol(emitter.builder, symbol, kind, *args, is_pure=True)


# ---- types and conversions ----


def integer_type(*kinds: Any) -> Any:
    is_unsigned = any(map(is_uint64, kinds)) and all(known_sign(kind) == 1 for kind in kinds)
    return types.uint64 if is_unsigned else types.int64


def promoted(*kinds: Any) -> Any:
    if all(map(is_integral, kinds)):
        return integer_type(*kinds)
    inexact_first = sorted(map(types.unliteral, kinds), key=is_integral)
    return reduce(lambda a, b: numbas_signature(operator.add, a, b).return_type, inexact_first)


def unify(first: Any, second: Any) -> Any:
    if first == second or not (is_number(first) and is_number(second)):
        return None
    if is_integral(first) and is_integral(second):  # Numba would make a float of both signs.
        return types.uint64 if is_uint64(first) or is_uint64(second) else None
    return promoted(computed_as(first), computed_as(second)) if HALF in (first, second) else None


def convert(context: Any, builder: Any, value: Value, target: Any) -> Any:
    source = value.type
    if source == target or not (is_number(source) and is_number(target)):
        return None
    if source == HALF:
        single = builder.fpext(builder.bitcast(value.ir, ir.HalfType()), SINGLE)
        return context.cast(builder, single, types.float32, target)
    if target == HALF:
        single = value.ir
        if source != types.float32:
            single = _to_odd(builder, context.cast(builder, value.ir, source, types.float64))
        return builder.bitcast(builder.fptrunc(single, ir.HalfType()), ir.IntType(16))
    if isinstance(source, types.Float) and isinstance(target, types.Integer):
        name = (
            f"llvm.fpto{'s' if target.signed else 'u'}i.sat.i{target.bitwidth}.f{source.bitwidth}"
        )
        return call_symbol(builder, name, ir.IntType(target.bitwidth), value.ir)
    return None


def _to_odd(builder: Any, double: Any) -> Any:
    """Round to float32, choosing the neighbour whose last bit is set if that is inexact.

    The nearest float32 might lie halfway between two float16s, and then go to the wrong one.
    """
    bits = builder.bitcast(builder.fptrunc(double, SINGLE), ir.IntType(32))
    rounded = builder.fpext(builder.bitcast(bits, SINGLE), DOUBLE)
    sizes = [call_symbol(builder, "llvm.fabs.f64", DOUBLE, each) for each in (rounded, double)]
    towards_zero = builder.sub(bits, builder.zext(builder.fcmp_ordered(">", *sizes), bits.type))
    is_inexact = builder.zext(builder.fcmp_ordered("!=", *sizes), bits.type)
    return builder.bitcast(builder.or_(towards_zero, is_inexact), SINGLE)


@on_numbers(1)
def round_to_half(emitter: Emitter, x: Value) -> Value:
    return as_type(emitter, as_type(emitter, x, HALF), types.float32)


def _in_common(emitter: Emitter, *operands: Value) -> tuple[Any, ...]:
    """The promoted type, and the operands' IR in that."""
    kind = promoted(*(operand.type for operand in operands))
    return kind, *(emitter.cast(operand, kind) for operand in operands)


def _literal(value: Value) -> int | None:
    return value.type.literal_value if isinstance(value.type, types.IntegerLiteral) else None


# ---- operators ----


@on_numbers(2)
def _plain(emitter: Emitter, a: Value, b: Value, function: Any) -> Value:
    """`+`, `-` and `*`. Integers must wrap, and Numba would tell LLVM that they never overflow."""
    (kind, x, y), builder = _in_common(emitter, a, b), emitter.builder
    instruction = getattr(builder, "f" * (not is_integral(kind)) + function.__name__)
    if not isinstance(kind, types.Complex):
        return Value(kind, instruction(x, y))
    (p, q), (r, s) = (cgutils.unpack_tuple(builder, each, 2) for each in (x, y))
    parts = [instruction(p, r), instruction(q, s)]
    if function is operator.mul:
        parts = [builder.fsub(*parts), builder.fadd(instruction(p, s), instruction(q, r))]
    return Value(kind, cgutils.make_anonymous_struct(builder, parts))


@on_numbers(2)
def _divide(emitter: Emitter, a: Value, b: Value) -> Value:
    kind = promoted(a.type, b.type)
    kind = types.float64 if is_integral(kind) else kind
    x, y = as_type(emitter, a, kind), as_type(emitter, b, kind)
    if isinstance(kind, types.Complex):
        return as_type(emitter, emitter.helper(algorithms.complex_quotient, x, y), kind)
    return Value(kind, emitter.builder.fdiv(x.ir, y.ir))


@on_numbers(2)
def _divmod(emitter: Emitter, a: Value, b: Value, part: int | None = None) -> Value | None:
    kind, x, y = _in_common(emitter, a, b)
    builder, divisor = emitter.builder, _literal(b) or 0
    if isinstance(kind, types.Complex):
        return None
    if isinstance(kind, types.Float):
        both = _float_divmod(emitter, x, y)
    elif 0 < divisor < 2**63 and divisor.bit_count() == 1:
        shift = builder.ashr if kind.signed else builder.lshr
        both = shift(x, word(divisor.bit_length() - 1)), builder.and_(x, word(divisor - 1))
    else:
        both = _integer_divmod(emitter, x, y, kind.signed)
    results = [Value(kind, each) for each in both]
    return emitter.make_tuple(results) if part is None else results[part]


def _integer_divmod(emitter: Emitter, x: Any, y: Any, is_signed: bool) -> tuple[Any, Any]:
    builder, is_zero = emitter.builder, emitter.equal(y, 0)
    if not is_signed:
        divisor = builder.select(is_zero, word(1), y)
        return builder.select(is_zero, word(0), builder.udiv(x, divisor)), builder.urem(x, divisor)
    # The processor traps on 0, and on -1 if the quotient overflows. For both, it is `x * y`.
    traps = builder.or_(is_zero, emitter.equal(y, -1))
    divisor = builder.select(traps, word(1), y)
    quotient, rest = builder.sdiv(x, divisor), builder.srem(x, divisor)
    signs_differ = builder.icmp_signed("<", builder.xor(rest, y), word(0))
    is_above = builder.and_(signs_differ, builder.not_(emitter.equal(rest, 0)))
    floored = builder.sub(quotient, builder.zext(is_above, WORD))
    rest = builder.add(rest, builder.select(is_above, y, word(0)))
    return builder.select(traps, builder.mul(x, y), floored), rest


def _float_divmod(emitter: Emitter, x: Any, y: Any) -> tuple[Any, Any]:
    """`fmod` is exact, which `x - floor(x / y) * y` is not."""
    builder, number = emitter.builder, x.type
    rest, ratio = libm(emitter, "fmod", x, y), builder.fdiv(x, y)
    divides = builder.fcmp_ordered("==", rest, number(0))
    signs_differ = builder.xor(*(builder.fcmp_ordered("<", each, number(0)) for each in (rest, y)))
    is_above = builder.and_(signs_differ, builder.not_(divides))
    steps = builder.fdiv(builder.fsub(x, rest), y)
    steps = builder.select(is_above, builder.fsub(steps, number(1)), steps)
    whole = libm(emitter, "floor", steps)  # `steps` is that, but for a rounding error.
    is_short = builder.fcmp_ordered(">", builder.fsub(steps, whole), number(0.5))
    whole = builder.select(is_short, builder.fadd(whole, number(1)), whole)
    quotient = libm(emitter, "copysign", whole, ratio)
    rest = libm(emitter, "copysign", builder.select(is_above, builder.fadd(rest, y), rest), y)
    return builder.select(builder.fcmp_ordered("==", y, number(0)), ratio, quotient), rest


@on_numbers(2)
def _power(emitter: Emitter, a: Value, b: Value) -> Value:
    kind, exponent = promoted(a.type, b.type), _literal(b)
    if is_integral(b.type) and isinstance(a.type, types.Float):
        kind = a.type
    elif is_integral(kind) and known_sign(b.type) == -1:
        kind = types.float64
    base = as_type(emitter, a, kind)
    if exponent is not None and 0 < exponent <= _MOST_PRODUCTS:
        return _product_of(emitter, base, exponent)
    if isinstance(kind, types.Complex):
        given = as_type(emitter, a, types.complex128), as_type(emitter, b, types.complex128)
        return as_type(emitter, emitter.helper(algorithms.complex_power, *given), kind)
    if is_integral(kind):
        if is_signed(b.type):
            is_negative = emitter.builder.icmp_signed("<", emitter.cast(b, types.int64), word(0))
            message = "an integer to a negative power is no integer; make the base a float"
            emitter.raise_if(is_negative, ValueError, message)
        given = as_type(emitter, a, types.uint64), as_type(emitter, b, types.uint64)
        return as_type(emitter, emitter.helper(algorithms.integer_power, *given), kind)
    if not is_integral(b.type):
        return Value(kind, libm(emitter, "pow", base.ir, emitter.cast(b, kind)))
    if exponent is not None and -_MOST_PRODUCTS <= exponent < 0:
        product = _product_of(emitter, base, -exponent).ir
        return Value(kind, emitter.builder.fdiv(product.type(1), product))
    return _whole_power(emitter, base, as_type(emitter, b, integer_type(b.type)))


def _whole_power(emitter: Emitter, base: Value, exponent: Value) -> Value:
    """A float to an integer power that is known only at run time, rounded as for a literal.

    A captured exponent is a literal until it first changes, and results must not change with that.
    """
    builder, result = emitter.builder, emitter.allocate(base.ir.type)
    size = emitter.compiler.apply(emitter, abs, exponent)
    is_small = builder.icmp_unsigned("<", builder.sub(size.ir, word(1)), word(_MOST_PRODUCTS))
    with builder.if_else(is_small) as (small, large):
        with small:
            product = emitter.helper(algorithms.small_power, base, size).ir
            is_negative = builder.icmp_signed("<", exponent.ir, word(0))
            inverse = builder.fdiv(product.type(1), product)
            builder.store(builder.select(is_negative, inverse, product), result)
        with large:
            x, y = (emitter.cast(each, types.float64) for each in (base, exponent))
            power = libm(emitter, "pow", x, y)
            is_odd = builder.trunc(exponent.ir, ir.IntType(1))  # `y` is even past 2**53.
            power = builder.select(is_odd, libm(emitter, "copysign", power, x), power)
            builder.store(emitter.cast(Value(types.float64, power), base.type), result)
    return Value(base.type, builder.load(result))


def _product_of(emitter: Emitter, base: Value, count: int) -> Value:
    multiply = partial(emitter.compiler.apply, emitter, operator.mul)
    result = base
    for bit in f"{count:b}"[1:]:
        result = multiply(result, result)
        result = multiply(result, base) if bit == "1" else result
    return result


@on_numbers(2)
def _bitwise(emitter: Emitter, a: Value, b: Value, instruction: str) -> Value | None:
    if not (is_integral(a.type) and is_integral(b.type)):
        return None
    are_bools = isinstance(a.type, types.Boolean) and isinstance(b.type, types.Boolean)
    kind = types.boolean if are_bools else integer_type(a.type, b.type)
    x, y = emitter.cast(a, kind), emitter.cast(b, kind)
    return Value(kind, getattr(emitter.builder, instruction)(x, y))


@on_numbers(2)
def _shift(emitter: Emitter, a: Value, b: Value, is_left: bool) -> Value | None:
    """LLVM leaves a count above 63 undefined, and processors disagree about it."""
    if not (is_integral(a.type) and is_integral(b.type)):
        return None
    builder = emitter.builder
    kind = types.uint64 if is_uint64(a.type) else integer_type(a.type, b.type)
    x, count = emitter.cast(a, kind), emitter.cast(b, types.int64)
    if known_sign(b.type) != 1:
        emitter.raise_if(
            builder.icmp_signed("<", count, word(0)), ValueError, "negative shift count"
        )
    is_within = builder.icmp_unsigned("<", count, word(64))
    if kind.signed and not is_left:
        return Value(kind, builder.ashr(x, builder.select(is_within, count, word(63))))
    shifted = (builder.shl if is_left else builder.lshr)(x, builder.and_(count, word(63)))
    return Value(kind, builder.select(is_within, shifted, word(0)))


@on_numbers(1)
def _unary(emitter: Emitter, x: Value, function: Any) -> Value | None:
    builder = emitter.builder
    if isinstance(x.type, types.Boolean) and function is operator.invert:
        return Value(types.boolean, builder.not_(emitter.cast(x, types.boolean)))
    if isinstance(x.type, types.Complex) and function is abs:
        parts = (part.ir for part in _parts_of(emitter, x))
        return Value(x.type.underlying_float, libm(emitter, "hypot", *parts))
    if not is_integral(x.type):
        return None if function is operator.invert else emitter.by_numba(function, x)
    kind = integer_type(x.type)
    value = emitter.cast(x, kind)
    if function is abs and kind.signed:
        value = builder.select(builder.icmp_signed("<", value, word(0)), builder.neg(value), value)
    elif function in (operator.neg, operator.invert):
        value = builder.neg(value) if function is operator.neg else builder.not_(value)
    return Value(kind, value)


# ---- comparisons ----


@on_numbers(2)
def _compare(emitter: Emitter, a: Value, b: Value, order: str) -> Value | None:
    if not any(isinstance(each.type, types.Complex) for each in (a, b)):
        return Value(types.boolean, _is_in_order(emitter, a, order, b))
    if order not in ("==", "!="):
        return None
    pairs = zip(_parts_of(emitter, a), _parts_of(emitter, b), strict=True)
    combine = emitter.builder.and_ if order == "==" else emitter.builder.or_
    return Value(types.boolean, combine(*(_is_in_order(emitter, x, order, y) for x, y in pairs)))


def _parts_of(emitter: Emitter, z: Value) -> tuple[Value, Value]:
    if not isinstance(z.type, types.Complex):
        return z, emitter.constant(0.0)
    real, imag = cgutils.unpack_tuple(emitter.builder, z.ir, 2)
    return Value(z.type.underlying_float, real), Value(z.type.underlying_float, imag)


def _is_in_order(emitter: Emitter, a: Value, order: str, b: Value) -> Any:
    """Exact, though no type may hold both values."""
    builder = emitter.builder
    if is_integral(a.type) and is_integral(b.type):
        kind = ir.IntType(64 if is_uint64(a.type) == is_uint64(b.type) else 128)
        x, y = (_extended(emitter, each, kind) for each in (a, b))
        is_unsigned = is_uint64(a.type) and is_uint64(b.type)
        return (builder.icmp_unsigned if is_unsigned else builder.icmp_signed)(order, x, y)
    kind = types.float32 if a.type == b.type == types.float32 else types.float64
    x, y = emitter.cast(a, kind), emitter.cast(b, kind)
    result = (builder.fcmp_unordered if order == "!=" else builder.fcmp_ordered)(order, x, y)
    whole = a if is_integral(a.type) else b
    literal = _literal(whole)
    if (
        getattr(whole.type, "bitwidth", 1) < 64
        or not is_integral(whole.type)
        or (literal is not None and float(literal) == literal)
    ):
        return result
    # Rounding the integer cannot reverse the order, but it can make a tie. The float is then whole,
    # and fits the integer's type unless it is the first power of two that does not.
    own = integer_type(whole.type)
    back = as_type(emitter, Value(kind, x), own)
    exact = _is_in_order(emitter, *((a, order, back) if whole is a else (back, order, b)))
    is_beyond = builder.fcmp_ordered("==", x, DOUBLE(2.0 ** (63 if own.signed else 64)))
    as_if = (word(0), word(1)) if whole is a else (word(1), word(0))
    exact = builder.select(is_beyond, builder.icmp_signed(order, *as_if), exact)
    return builder.select(builder.fcmp_ordered("==", x, y), exact, result)


def _extended(emitter: Emitter, value: Value, kind: Any) -> Any:
    own = integer_type(value.type)
    extend = emitter.builder.sext if own.signed else emitter.builder.zext
    return extend(emitter.cast(value, own), kind)


def _extreme(emitter: Emitter, *operands: Value, order: str) -> Value | None:
    """As in Python, a later value wins only by being better, so a NaN wins only if it is first."""
    if len(operands) == 1:
        if not isinstance(operands[0].type, types.BaseTuple):
            return None
        operands = tuple(emitter.items(operands[0]))
    return _best_of(emitter, *operands, order=order) if operands else None


@on_numbers()
def _best_of(emitter: Emitter, *operands: Value, order: str) -> Value | None:
    kinds = [operand.type for operand in operands]
    if any(isinstance(kind, types.Complex) for kind in kinds):
        return None
    are_bools = all(isinstance(kind, types.Boolean) for kind in kinds)
    kind = types.boolean if are_bools else promoted(*kinds)
    # A uint64 may not fit the result, but should be left out if it loses.
    wide = ir.IntType(128) if kind == types.int64 and any(map(is_uint64, kinds)) else None
    builder, best = emitter.builder, None
    for operand in operands:
        value = _extended(emitter, operand, wide) if wide else emitter.cast(operand, kind)
        if best is not None and wide:
            value = builder.select(builder.icmp_signed(order, value, best), value, best)
        elif best is not None:
            is_better = _is_in_order(emitter, Value(kind, value), order, Value(kind, best))
            value = builder.select(is_better, value, best)
        best = value
    return Value(kind, builder.trunc(best, WORD) if wide else best)


# ---- rounding ----


@on_numbers(1)
def to_integer(emitter: Emitter, x: Value, rounding: str | None = None) -> Value | None:
    if isinstance(x.type, types.Float):
        rounded = libm(emitter, rounding, x.ir) if rounding else x.ir
        return as_type(emitter, Value(x.type, rounded), types.int64)
    return as_type(emitter, x, integer_type(x.type)) if is_integral(x.type) else None


@on_numbers(1, 2)
def _round(emitter: Emitter, x: Value, digits: Value | None = None) -> Value | None:
    if digits is None:
        return to_integer(emitter, x, rounding="rint")
    if isinstance(x.type, types.Complex) or not is_integral(digits.type):
        return None
    kind, digits = promoted(x.type), as_type(emitter, digits, types.int64)
    if is_integral(kind):
        result = emitter.helper(algorithms.round_integer, as_type(emitter, x, kind), digits)
    else:
        result = emitter.helper(algorithms.round_float, as_type(emitter, x, types.float64), digits)
    return as_type(emitter, result, kind)


@on_numbers(1)
def _to_float(emitter: Emitter, x: Value) -> Value | None:
    """Numba would leave a float32 as it is."""
    return None if isinstance(x.type, types.Complex) else as_type(emitter, x, types.float64)


_BINARY: dict[str, Callable[..., Value | None]] = {
    **{name: partial(_plain, function=getattr(operator, name)) for name in ("add", "sub", "mul")},
    "truediv": _divide,
    "floordiv": partial(_divmod, part=0),
    "mod": partial(_divmod, part=1),
    "pow": _power,
    "and": partial(_bitwise, instruction="and_"),
    "or": partial(_bitwise, instruction="or_"),
    "xor": partial(_bitwise, instruction="xor"),
    "lshift": partial(_shift, is_left=True),
    "rshift": partial(_shift, is_left=False),
}
_ORDERS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "ge": ">=", "gt": ">"}

#: For each operator such as `+=`, the plain one.
IN_PLACE = {getattr(operator, f"__i{n}__"): getattr(operator, f"__{n}__") for n in _BINARY}
RULES: dict[Any, Callable[..., Value | None]] = {
    **{getattr(operator, f"__{i}{n}__"): rule for n, rule in _BINARY.items() for i in ("", "i")},
    **{getattr(operator, name): partial(_compare, order=order) for name, order in _ORDERS.items()},
    **{f: partial(_unary, function=f) for f in (operator.neg, operator.pos, operator.invert, abs)},
    divmod: _divmod,
    pow: _power,
    min: partial(_extreme, order="<"),
    max: partial(_extreme, order=">"),
    round: _round,
    int: to_integer,
    float: _to_float,
}
