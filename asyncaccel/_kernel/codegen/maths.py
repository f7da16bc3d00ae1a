"""The functions of `math` and `cmath` in a kernel. Numba has those of `cmath` that are not here.

Real functions give a float32 if all their arguments are float32, and otherwise a float64.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from numba import types

from . import algorithms
from .arithmetic import as_type, integer_type, libm, on_numbers, promoted, to_integer
from .emitter import DryEmitter, Emitter
from .kernel_types import computed_as, is_integral, is_number
from .numba_internals import Operation, Value

if TYPE_CHECKING:
    from .compiler import Compiler

#: The C library's functions, by their number of arguments. On a GPU, libdevice has them.
LIBM = {
    1: [
        "acos",
        "acosh",
        "asin",
        "asinh",
        "atan",
        "atanh",
        "cbrt",
        "cos",
        "cosh",
        "erf",
        "erfc",
        "exp",
        "exp2",
        "expm1",
        "fabs",
        "lgamma",
        "log10",
        "log1p",
        "log2",
        "sin",
        "sinh",
        "sqrt",
        "tan",
        "tanh",
    ],
    2: ["atan2", "copysign", "fmax", "fmin", "fmod", "nextafter", "pow", "remainder"],
}
WITH_KEYWORDS = {
    math.isclose: algorithms.isclose,
    cmath.isclose: algorithms.isclose,
    math.prod: algorithms.prod,
}


def _as_floats(emitter: Emitter, operands: Sequence[Value]) -> list[Value] | None:
    if any(isinstance(operand.type, types.Complex) for operand in operands):
        return None
    is_single = operands and all(operand.type == types.float32 for operand in operands)
    return [
        as_type(emitter, each, types.float32 if is_single else types.float64) for each in operands
    ]


@on_numbers()
def _from_libm(emitter: Emitter, *operands: Value, name: str, count: int = 1) -> Value | None:
    if len(operands) != count or not (floats := _as_floats(emitter, operands)):
        return None
    return Value(floats[0].type, libm(emitter, name, *(each.ir for each in floats)))


@on_numbers(1, 2)
def _log(emitter: Emitter, *operands: Value) -> Value | None:
    if not (floats := _as_floats(emitter, operands)):
        return None
    logarithms = (libm(emitter, "log", each.ir) for each in floats)
    return Value(floats[0].type, reduce(emitter.builder.fdiv, logarithms))


@on_numbers()
def _hypot(emitter: Emitter, *operands: Value) -> Value | None:
    if not (floats := _as_floats(emitter, operands or [emitter.constant(0.0)])):
        return None
    first, *rest = (each.ir for each in floats)
    size = reduce(partial(libm, emitter, "hypot"), rest, libm(emitter, "fabs", first))
    return Value(floats[0].type, size)


@on_numbers(2)
def _ldexp(emitter: Emitter, x: Value, exponent: Value) -> Value | None:
    if not is_integral(exponent.type) or not (floats := _as_floats(emitter, [x])):
        return None
    apply, far = partial(emitter.compiler.apply, emitter), 1 << 20  # C takes 32 bits.
    exponent = apply(max, apply(min, exponent, emitter.constant(far)), emitter.constant(-far))
    return Value(
        floats[0].type, libm(emitter, "ldexp", floats[0].ir, emitter.cast(exponent, types.int32))
    )


@on_numbers(1)
def _modf(emitter: Emitter, given: Value) -> Value | None:
    if not (floats := _as_floats(emitter, [given])):
        return None
    (kind, x), builder = floats[0], emitter.builder
    whole = libm(emitter, "trunc", x)
    rest = builder.select(builder.fcmp_ordered("==", x, whole), x.type(0), builder.fsub(x, whole))
    return emitter.make_tuple([Value(kind, libm(emitter, "copysign", rest, x)), Value(kind, whole)])


@on_numbers(1)
def _classify(emitter: Emitter, given: Value, test: str) -> Value | None:
    if not (floats := _as_floats(emitter, [given])):
        return None
    size = libm(emitter, "fabs", floats[0].ir)
    return Value(types.boolean, emitter.builder.fcmp_ordered(test, size, size.type(math.inf)))


@on_numbers(1)
def _of_a_float(emitter: Emitter, given: Value, function: Any) -> Value | None:
    if not (floats := _as_floats(emitter, [given])):
        return None
    result = emitter.helper(function, floats[0])
    return as_type(emitter, result, floats[0].type) if result.type == types.float64 else result


@on_numbers()
def _of_integers(emitter: Emitter, *operands: Value, function: Any, count: int) -> Value | None:
    if len(operands) != count or not all(is_integral(operand.type) for operand in operands):
        return None
    wide = [as_type(emitter, each, integer_type(each.type)) for each in operands]
    kind = integer_type(*(operand.type for operand in operands))
    return as_type(emitter, emitter.helper(function, *wide), kind)


@on_numbers()
def _folded(emitter: Emitter, *operands: Value, function: Any, identity: int) -> Value | None:
    if not all(is_integral(operand.type) for operand in operands):
        return None
    wide = [as_type(emitter, each, integer_type(each.type)) for each in operands]
    wide += [emitter.constant(identity)] * (2 - len(wide))
    kind = integer_type(*(operand.type for operand in operands))
    return as_type(emitter, reduce(partial(emitter.helper, function), wide), kind)


def _perm(emitter: Emitter, *operands: Value) -> Value | None:
    function = algorithms.perm if len(operands) > 1 else algorithms.factorial
    return _of_integers(emitter, *operands, function=function, count=min(len(operands), 2) or 1)


def _of_sequences(emitter: Emitter, *operands: Value, function: Any, count: int) -> Value | None:
    if len(operands) != count:
        return None
    return emitter.helper(function, *(_indexable(emitter, each) for each in operands))


def _indexable(emitter: Emitter, value: Value) -> Value:
    """A loop can index a tuple only if its items are of one type."""
    if not isinstance(value.type, types.BaseAnonymousTuple) or not len(value.type):
        return value
    if not all(map(is_number, value.type)):
        return value
    kind = promoted(*map(computed_as, value.type))
    return emitter.make_tuple([as_type(emitter, item, kind) for item in emitter.items(value)])


def resolve_with_keywords(
    compiler: Compiler, function: Any, args: Sequence[Any], keywords: dict[str, Any]
) -> Operation:
    dry, helper = DryEmitter(compiler), compiler.thaw_helper(WITH_KEYWORDS[function])
    call = compiler.call(helper, [_indexable(dry, dry.anything(a)).type for a in args], keywords)

    def emit(emitter: Emitter, *given: Value) -> Value:
        return call.emit(emitter, *(_indexable(emitter, each) for each in given))

    return Operation(call.return_type, emit)


@on_numbers(1, 2)
def _of_complex(emitter: Emitter, *operands: Value, functions: Sequence[Any]) -> Value | None:
    """`functions` has one for each number of arguments."""
    if len(operands) > len(functions):
        return None
    is_single = all(operand.type == types.complex64 for operand in operands)
    wide = [as_type(emitter, operand, types.complex128) for operand in operands]
    result = emitter.helper(functions[len(operands) - 1], *wide)
    return as_type(emitter, result, types.complex64) if is_single else result


def _each(rule: Callable[..., Any], *names: str, **options: Any) -> dict[Any, Any]:
    """For functions of `math` that `algorithms` has by the same name, if this Python has them."""
    return {
        getattr(math, name): partial(rule, function=getattr(algorithms, name), **options)
        for name in names
        if hasattr(math, name)
    }


RULES: dict[Any, Callable[..., Value | None]] = {
    **{
        getattr(math, name): partial(_from_libm, name=name, count=count)
        for count, names in LIBM.items()
        for name in names
        if hasattr(math, name)
    },
    math.gamma: partial(_from_libm, name="tgamma"),
    algorithms.logb: partial(_from_libm, name="logb"),
    **dict.fromkeys(
        (algorithms.fma, getattr(math, "fma", algorithms.fma)),
        partial(_from_libm, name="fma", count=3),
    ),
    math.log: _log,
    math.hypot: _hypot,
    math.ldexp: _ldexp,
    math.modf: _modf,
    math.floor: partial(to_integer, rounding="floor"),
    math.ceil: partial(to_integer, rounding="ceil"),
    math.trunc: to_integer,
    math.isinf: partial(_classify, test="=="),
    math.isfinite: partial(_classify, test="<"),
    math.isnan: partial(_classify, test="uno"),
    math.perm: _perm,
    **_each(_of_a_float, "degrees", "radians", "frexp", "ulp"),
    **_each(_of_a_float, "signbit", "isnormal", "issubnormal"),
    **_each(_of_integers, "factorial", "isqrt", count=1),
    **_each(_of_integers, "comb", count=2),
    **_each(_folded, "gcd", identity=0),
    **_each(_folded, "lcm", identity=1),
    **_each(_of_sequences, "fsum", count=1),
    **_each(_of_sequences, "dist", "sumprod", count=2),
    cmath.log: partial(_of_complex, functions=(algorithms.complex_log, algorithms.complex_log_to)),
    cmath.sqrt: partial(_of_complex, functions=(algorithms.complex_sqrt,)),
    cmath.log10: partial(_of_complex, functions=(algorithms.complex_log10,)),
}
