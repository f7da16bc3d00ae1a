"""The compiled forms of the kernel language's built-in functions, for either target."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.errors import TypingError

from .. import language
from .emitter import BYTE, extremum, word

if TYPE_CHECKING:
    from .compiler import Compiler

MISUSE = "asyncaccel: "  # Marks our own reasons among those that Numba collects.

_ATOMICS = {language.atomic_add: "add", language.atomic_min: "min", language.atomic_max: "max"}
_PYTHON_TYPES = {bool: types.bool_, int: types.int64, float: types.float64, complex: types.c16}


def counterpart(compiler: Compiler, builtin: Any) -> Any:
    """The intrinsic that stands for one of `language.BUILTINS`."""
    if builtin is language.local_array:
        return compiler.intrinsic(_local_array, prefer_literal=True)
    return compiler.intrinsic(_atomic(compiler, _ATOMICS[builtin]))


def _atomic(compiler: Compiler, operation: str) -> Any:
    def atomic(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
        axes = tuple(index) if isinstance(index, types.BaseTuple) else (index,)
        _check_atomic(f"atomic_{operation}", array, axes, value)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            is_tuple = isinstance(index, types.BaseTuple)
            given = cgutils.unpack_tuple(builder, args[1], len(axes)) if is_tuple else [args[1]]
            pointer = compiler.cgutils.get_item_pointer(
                context,
                builder,
                array,
                context.make_array(array)(context, builder, args[0]),
                [
                    context.cast(builder, *pair, types.intp)
                    for pair in zip(given, axes, strict=True)
                ],
                wraparound=True,
                boundscheck=compiler.recipe.checked,
            )
            operand = context.cast(builder, args[2], value, array.dtype)
            if isinstance(array.dtype, types.Integer):
                prefix = "" if array.dtype.signed or operation == "add" else "u"
                return builder.atomic_rmw(prefix + operation, pointer, operand, "monotonic")
            if operation == "add":
                return compiler.atomic_float_add(builder, pointer, operand)
            return _atomic_float_extremum(builder, operation, array.dtype, pointer, operand)

        return array.dtype(array, index, value), emit

    return atomic


def _check_atomic(name: str, array: Any, axes: tuple[Any, ...], value: Any) -> None:
    if not (
        isinstance(array, types.Array)
        and array.mutable
        and isinstance(array.dtype, (types.Integer, types.Float))
        and array.dtype.bitwidth >= 32
    ):
        raise TypingError(
            f"{MISUSE}{name} needs a writable array of 32- or 64-bit integers or floats, "
            f"not {array}"
        )
    if len(axes) != array.ndim or not all(isinstance(axis, types.Integer) for axis in axes):
        raise TypingError(f"{MISUSE}{name} needs one integer index for each axis of {array}")
    if not isinstance(value, (types.Integer, types.Float, types.Boolean)):
        raise TypingError(f"{MISUSE}{name} needs a real number as its value, not {value}")


def _atomic_float_extremum(
    builder: Any, operation: str, dtype: Any, pointer: Any, value: Any
) -> Any:
    """A compare-and-swap loop: the hardware's own minimum and maximum would drop a NaN."""
    bits = ir.IntType(dtype.bitwidth)
    pointer = builder.bitcast(pointer, bits.as_pointer())
    guess, before = builder.load(pointer), builder.block
    attempt, done = builder.append_basic_block("attempt"), builder.append_basic_block("done")
    builder.branch(attempt)
    builder.position_at_end(attempt)
    expected = builder.phi(bits)
    old = builder.bitcast(expected, value.type)
    new = builder.bitcast(extremum(builder, operation, dtype, old, value), bits)
    swap = builder.cmpxchg(pointer, expected, new, "monotonic", "monotonic")
    expected.add_incoming(guess, before)
    expected.add_incoming(builder.extract_value(swap, 0), attempt)
    builder.cbranch(builder.extract_value(swap, 1), done, attempt)
    builder.position_at_end(done)
    return old


def _local_array(typing_context: Any, shape: Any, dtype: Any) -> Any:
    axes = tuple(shape) if isinstance(shape, types.BaseTuple) else (shape,)
    if not all(isinstance(axis, types.IntegerLiteral) and axis.literal_value > 0 for axis in axes):
        raise TypingError(
            f"{MISUSE}the shape of a local_array must be positive and known when compiling: "
            "use numbers, globals or closure values, not arguments"
        )
    sizes = [axis.literal_value for axis in axes]
    element = _element_type(dtype)
    array_type = types.Array(element, len(sizes), "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = context.get_data_type(element)
        itemsize = context.get_abi_sizeof(stored)
        data = cgutils.alloca_once(builder, ir.ArrayType(stored, math.prod(sizes)))
        cgutils.memset(builder, data, word(math.prod(sizes) * itemsize), BYTE(0))
        array = context.make_array(array_type)(context, builder)
        context.populate_array(
            array,
            data=builder.bitcast(data, array.data.type),
            shape=[word(size) for size in sizes],
            strides=[word(itemsize * math.prod(sizes[k + 1 :])) for k in range(len(sizes))],
            itemsize=word(itemsize),
            meminfo=None,
        )
        return array._getvalue()

    return array_type(shape, dtype), emit


def _element_type(dtype: Any) -> Any:
    if isinstance(dtype, types.DTypeSpec):
        return dtype.dtype
    if isinstance(dtype, types.Function) and dtype.typing_key in _PYTHON_TYPES:
        return _PYTHON_TYPES[dtype.typing_key]
    raise TypingError(
        f"{MISUSE}the dtype of a local_array is written like np.float64, float or x.dtype"
    )
