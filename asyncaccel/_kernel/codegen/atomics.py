"""The `atomic_` functions. They are relaxed: they order no other access."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types

from .. import language
from . import subscripts
from .diagnosis import misuse
from .emitter import ADDRESS, Emitter, call_symbol, extremum
from .kernel_types import is_number
from .numba_internals import Operation, Value

OPERATIONS = {
    language.atomic_add: "add",
    language.atomic_min: "min",
    language.atomic_max: "max",
    language.atomic_cas: "cas",
}


def ordering(emitter: Emitter) -> str:
    """On a GPU the default scope takes in the host and other GPUs, which is slower."""
    return 'syncscope("device") monotonic' if emitter.is_for_gpu else "monotonic"


def resolve(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Operation:
    parameters = list(inspect.signature(function).parameters)
    names, kinds = [*parameters[: len(args)], *keywords], [*args, *keywords.values()]
    if sorted(names) != sorted(parameters) or len(kinds) != len(names):
        raise misuse(f"the call is {function.__name__}({', '.join(parameters)})")
    places = list(map(names.index, parameters))
    _check(function, *(kinds[place] for place in places))

    def emit(emitter: Emitter, *given: Value) -> Value:
        array, index, *values = (given[place] for place in places)
        coordinates = [part.ir for part in subscripts.checked_parts(emitter, array, index)]
        dtype, address = array.type.dtype, subscripts.element_address(emitter, array, coordinates)
        operands = [emitter.cast(value, dtype) for value in values]
        update = _Update(emitter, OPERATIONS[function], dtype, *operands)
        return Value(dtype, update.apply(emitter.pointer(address, dtype)))

    return Operation(kinds[places[0]].dtype, emit, may_write=True)


def _check(function: Any, array: Any, index: Any, *values: Any) -> None:
    name, takes_floats = function.__name__, function is not language.atomic_cas
    kinds = (types.Integer, types.Float) if takes_floats else (types.Integer,)
    if not (
        isinstance(array, types.Array)
        and array.mutable
        and array.aligned
        and isinstance(array.dtype, kinds)
        and array.dtype.bitwidth >= 32
    ):
        raise misuse(
            f"{name} needs a writable, aligned array of 32- or 64-bit integers"
            f"{' or floats' * takes_floats}, not {array}"
        )
    axes = tuple(index) if isinstance(index, types.BaseTuple) else (index,)
    if len(axes) != array.ndim or not all(isinstance(axis, types.Integer) for axis in axes):
        raise misuse(f"{name} needs one integer index for each axis of {array}")
    for value in values:
        if not takes_floats and not isinstance(value, types.Integer | types.Boolean):
            raise misuse(f"{name} compares and stores integers, not {value}")
        if not is_number(value) or isinstance(value, types.Complex):
            raise misuse(f"{name} needs a real number as its value, not {value}")


class _Update:
    """The ways to combine an operand into an element. Each gives the element's old value."""

    def __init__(self, emitter: Emitter, operation: str, dtype: Any, *operands: Any) -> None:
        self._emitter, self._builder, self._ordering = emitter, emitter.builder, ordering(emitter)
        self._operation, self._dtype = operation, dtype
        self._expected, self._operand = operands[0], operands[-1]  # Only "cas" has two.

    def apply(self, pointer: Any) -> Any:
        if not self._emitter.is_for_gpu:
            return self._atomically(pointer)
        # PTX defines `atom` for global and shared memory, but not for that of a `local_array`.
        builder, old = self._builder, self._emitter.allocate(self._operand.type)
        address = builder.bitcast(pointer, ADDRESS)
        is_local = call_symbol(builder, "llvm.nvvm.isspacep.local", ir.IntType(1), address)
        with builder.if_else(is_local) as (private, common):
            with private:
                builder.store(self._plainly(pointer), old)
            with common:
                builder.store(self._atomically(pointer), old)
        return builder.load(old)

    def _combined(self, old: Any) -> Any:
        builder = self._builder
        if self._operation == "cas":
            return builder.select(
                builder.icmp_unsigned("==", old, self._expected), self._operand, old
            )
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
        if operation == "cas":
            operands = pointer, self._expected, self._operand
            return builder.extract_value(builder.cmpxchg(*operands, self._ordering, "monotonic"), 0)
        if isinstance(self._dtype, types.Integer):
            prefix = "" if self._dtype.signed or operation == "add" else "u"
            return builder.atomic_rmw(prefix + operation, pointer, self._operand, self._ordering)
        if operation == "add":
            return builder.atomic_rmw("fadd", pointer, self._operand, self._ordering)
        return self._by_compare_and_swap(pointer)  # The hardware's min and max would drop a NaN.

    def _by_compare_and_swap(self, pointer: Any) -> Any:
        builder, bits = self._builder, ir.IntType(self._dtype.bitwidth)
        pointer = builder.bitcast(pointer, bits.as_pointer())
        guess, before = builder.load_atomic(pointer, self._ordering, bits.width // 8), builder.block
        look, attempt, done = map(builder.append_basic_block, ("look", "attempt", "done"))
        builder.branch(look)
        builder.position_at_end(look)
        expected = builder.phi(bits)
        old = builder.bitcast(expected, self._operand.type)
        new = builder.bitcast(self._combined(old), bits)
        # Most candidates for a running maximum change nothing, and need not queue up for that.
        builder.cbranch(builder.icmp_unsigned("==", new, expected), done, attempt)
        builder.position_at_end(attempt)
        swap = builder.cmpxchg(pointer, expected, new, self._ordering, "monotonic")
        expected.add_incoming(guess, before)
        expected.add_incoming(builder.extract_value(swap, 0), attempt)
        builder.cbranch(builder.extract_value(swap, 1), done, look)
        builder.position_at_end(done)
        return old
