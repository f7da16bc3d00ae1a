"""`atomic_add`, `atomic_min` and `atomic_max`. They are relaxed: they order no other access."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llvmlite import ir
from numba.core import cgutils, types

from .diagnosis import misuse
from .emitter import extremum

if TYPE_CHECKING:
    from .compiler import Compiler


def definition(compiler: Compiler, operation: str) -> Any:
    """The definition of the intrinsic for "add", "min" or "max"."""

    def atomic(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
        is_tuple = isinstance(index, types.BaseTuple)
        axes = tuple(index) if is_tuple else (index,)
        _check(f"atomic_{operation}", array, axes, value)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            given = cgutils.unpack_tuple(builder, args[1], len(axes)) if is_tuple else [args[1]]
            coordinates = [
                context.cast(builder, coordinate, kind, types.intp)
                for coordinate, kind in zip(given, axes, strict=True)
            ]
            pointer = compiler.cgutils.get_item_pointer(
                context,
                builder,
                array,
                context.make_array(array)(context, builder, args[0]),
                coordinates,
                wraparound=True,
                boundscheck=compiler.spec.checked,
            )
            operand = context.cast(builder, args[2], value, array.dtype)
            return _Update(compiler, builder, operation, array.dtype, operand).apply(pointer)

        return array.dtype(array, index, value), emit

    return atomic


def _check(name: str, array: Any, axes: tuple[Any, ...], value: Any) -> None:
    if not (
        isinstance(array, types.Array)
        and array.mutable
        and array.aligned
        and isinstance(array.dtype, (types.Integer, types.Float))
        and array.dtype.bitwidth >= 32
    ):
        raise misuse(
            f"{name} needs a writable, aligned array of 32- or 64-bit integers or floats, "
            f"not {array}"
        )
    if len(axes) != array.ndim or not all(isinstance(axis, types.Integer) for axis in axes):
        raise misuse(f"{name} needs one integer index for each axis of {array}")
    if not isinstance(value, (types.Integer, types.Float, types.Boolean)):
        raise misuse(f"{name} needs a real number as its value, not {value}")


class _Update:
    """The ways to combine `operand` into an element. Each gives the element's old value."""

    def __init__(
        self, compiler: Compiler, builder: Any, operation: str, dtype: Any, operand: Any
    ) -> None:
        self._compiler, self._builder = compiler, builder
        self._operation, self._dtype, self._operand = operation, dtype, operand

    def apply(self, pointer: Any) -> Any:
        builder = self._builder
        old = cgutils.alloca_once(builder, self._operand.type)
        is_private, target = self._compiler.atomic_target(builder, pointer)
        with builder.if_else(is_private) as (private, common):
            with private:
                builder.store(self._plainly(pointer), old)
            with common:
                builder.store(self._atomically(target), old)
        return builder.load(old)

    def _combined(self, old: Any) -> Any:
        builder = self._builder
        if self._operation != "add":
            return extremum(builder, self._operation, self._dtype, old, self._operand)
        add = builder.fadd if isinstance(self._dtype, types.Float) else builder.add
        return add(old, self._operand)

    def _plainly(self, pointer: Any) -> Any:
        old = self._builder.load(pointer)
        self._builder.store(self._combined(old), pointer)
        return old

    def _atomically(self, pointer: Any) -> Any:
        builder, operation = self._builder, self._operation
        if isinstance(self._dtype, types.Integer):
            prefix = "" if self._dtype.signed or operation == "add" else "u"
            return builder.atomic_rmw(prefix + operation, pointer, self._operand, "monotonic")
        if operation == "add":
            return self._compiler.atomic_float_add(builder, pointer, self._operand)
        return self._by_compare_and_swap(pointer)  # The hardware's min and max would drop a NaN.

    def _by_compare_and_swap(self, pointer: Any) -> Any:
        builder, bits = self._builder, ir.IntType(self._dtype.bitwidth)
        pointer = builder.bitcast(pointer, bits.as_pointer())
        guess, before = builder.load(pointer), builder.block
        attempt, done = builder.append_basic_block("attempt"), builder.append_basic_block("done")
        builder.branch(attempt)
        builder.position_at_end(attempt)
        expected = builder.phi(bits)
        old = builder.bitcast(expected, self._operand.type)
        new = builder.bitcast(self._combined(old), bits)
        swap = builder.cmpxchg(pointer, expected, new, "monotonic", "monotonic")
        expected.add_incoming(guess, before)
        expected.add_incoming(builder.extract_value(swap, 0), attempt)
        builder.cbranch(builder.extract_value(swap, 1), done, attempt)
        builder.position_at_end(done)
        return old
