"""Assigning to part of an array, as in `y[i] = x[i]` or `y[i] += a * x[i]`: a loop over elements.

Numba would allocate an array for the right side, which is slow on the CPU and impossible on a GPU.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

import numpy as np
from numba import types

from ..failures import Detail, Raised, Text
from . import subscripts
from .arithmetic import IN_PLACE, promoted
from .diagnosis import misuse
from .emitter import ADDRESS, WORD, Emitter, call_symbol, word
from .kernel_types import computed_as, is_integral, is_number
from .numba_internals import (
    Operation,
    Value,
    cgutils,
    numbas_signature,
)

#: The position of an operand, or else a function and the expressions that are its arguments.
Expression = int | tuple[Any, Sequence["Expression"]]


_SIZE = Detail("int64")
_MISMATCH = Raised(
    "builtins",
    "ValueError",
    (Text(("cannot assign ", _SIZE, " elements along an axis of ", _SIZE)),),
)


def resolve_store(function: Any, args: Sequence[Any]) -> Operation | None:
    if function is not operator.setitem or not subscripts.is_basic(*args[:2]):
        return None
    view = numbas_signature(operator.getitem, *args[:2]).return_type
    if not suits(view, args[2:]):
        return None
    for value in args[2] if isinstance(args[2], types.BaseTuple) else args[2:]:
        numbas_signature(function, *args[:2], value)  # It refuses a read-only array, say.
    return Operation(types.none, partial(store, 0))


def resolve_operator(function: Any, args: Sequence[Any]) -> Any:
    if function in IN_PLACE and suits(args[0], args[1:]):
        _check_update(function, *args)
        return Operation(args[0], partial(update, IN_PLACE[function], 0))
    if function is abs and len(args) == 1 and isinstance(args[0], types.Array):
        result = numbas_signature(np.abs, computed_as(args[0])).return_type
        return Operation(result, lambda emitter, array: emitter.by_numba(np.abs, array))
    widened = [computed_as(arg) for arg in args]
    is_operator = getattr(function, "__module__", None) == "_operator" or hasattr(function, "nin")
    return numbas_signature(function, *widened) if is_operator and widened != list(args) else None


def _check_update(function: Any, target: Any, value: Any) -> None:
    """NumPy refuses to turn floats into integers in place, and complex numbers into floats."""
    given = list(value) if isinstance(value, types.BaseTuple) else [getattr(value, "dtype", value)]
    given += [types.float64] * (function is operator.itruediv)

    def rank(kind: Any) -> int:
        return 0 if is_integral(kind) else 1 + isinstance(kind, types.Complex)

    if not target.mutable:
        raise misuse(f"a {target} cannot be changed; pass a writable array")
    if rank(widest := max(given, key=rank)) > rank(target.dtype):
        raise misuse(
            f"this gives {widest}, which does not fit an array of {target.dtype}; "
            "to convert it, write `a[...] = a + b` and not `a += b`"
        )


def suits(target: Any, operands: Sequence[Any]) -> bool:
    def fits(kind: Any) -> bool:
        if isinstance(kind, types.Array):
            return is_number(kind.dtype) and kind.ndim <= target.ndim
        return is_number(kind) or (isinstance(kind, types.BaseTuple) and _is_row(kind))

    is_array = isinstance(target, types.Array) and target.ndim > 0 and is_number(target.dtype)
    return is_array and all(map(fits, operands))


def _is_row(kind: Any) -> bool:
    return len(kind) > 0 and all(map(is_number, kind))


def store(expression: Any, emitter: Emitter, array: Value, index: Value, *given: Value) -> Value:
    view = emitter.compiler.apply(emitter, operator.getitem, array, index)
    emitter.context.nrt.decref(emitter.builder, view.type, view.ir)  # `array` keeps it alive.
    _assign(emitter, view, expression, given)
    return emitter.constant(None)


def update(function: Any, expression: Any, emitter: Emitter, target: Value, *given: Value) -> Value:
    _assign(emitter, target, (function, [len(given), expression]), [*given, target])
    return emitter.owned(target)


def _assign(emitter: Emitter, target: Value, expression: Any, given: Sequence[Value]) -> None:
    builder = emitter.builder
    operands = [each if each is target else _broadcast(emitter, each, target) for each in given]

    def evaluate(tree: Any, at: list[Any]) -> Value:
        if isinstance(tree, int):
            return _element(emitter, operands[tree], at)
        return emitter.compiler.apply(emitter, tree[0], *(evaluate(each, at) for each in tree[1]))

    arrays = [each for each in operands if isinstance(each.type, types.Array)]
    safe = [_can_go_forwards(emitter, target, each) for each in arrays if each is not target]
    is_safe = reduce(builder.and_, safe, cgutils.true_bit)
    is_needed = cgutils.true_bit
    if expression == 0 and arrays:  # `y[i] += z` ends by assigning `y[i]` to itself.
        is_needed = builder.not_(_is_same(emitter, target, arrays[0]))
    with builder.if_then(is_needed), builder.if_else(is_safe, likely=True) as (directly, otherwise):
        with directly:
            _fill(emitter, target, partial(evaluate, expression))
        with otherwise:
            if safe:
                _fill_through_copy(emitter, target, partial(evaluate, expression))


def _fill(emitter: Emitter, target: Value, value_at: Callable[[list[Any]], Value]) -> None:
    kind = target.type
    with ExitStack() as loops:
        at = [loops.enter_context(emitter.loop(word(0), n)) for n in emitter.parts_of(target)[1]]
        value = emitter.cast(value_at(at), kind.dtype)
        address = subscripts.element_address(emitter, target, at)
        emitter.store(address, kind.dtype, value, aligned=kind.aligned)


def _fill_through_copy(emitter: Emitter, target: Value, value_at: Callable[[Any], Value]) -> None:
    """The right side overlaps the left, so all of it must be read first."""
    builder, shape, dtype = emitter.builder, emitter.parts_of(target)[1], target.type.dtype
    size = reduce(builder.mul, shape, word(emitter.size_of(dtype)))
    if emitter.is_for_gpu:
        message = (
            "the two sides of this assignment overlap, and a GPU cannot allocate a copy; "
            "go through an aa.local_array, or write a loop"
        )
        emitter.raise_if(builder.not_(emitter.equal(size, 0)), ValueError, message)
        return
    # Numba's allocator would make every kernel with such an assignment count references.
    memory = call_symbol(builder, "malloc", ADDRESS, emitter.greatest(size, word(1)))
    emitter.raise_if(cgutils.is_null(builder, memory), MemoryError, "no memory to copy a row")
    kind = types.Array(dtype, len(shape), "C")
    copy = Value(kind, emitter.array_at(kind, memory, shape, [word(0)] * len(shape)))
    with emitter.freeing(memory):
        _fill(emitter, copy, value_at)
        _fill(emitter, target, partial(_element, emitter, copy))


def _element(emitter: Emitter, operand: Value, at: list[Any]) -> Value:
    if not isinstance(operand.type, types.Array):
        return operand
    address = subscripts.element_address(emitter, operand, at)
    return subscripts.load_element(emitter, operand.type, address)


def _broadcast(emitter: Emitter, operand: Value, target: Value) -> Value:
    """An array or a tuple as a view with the shape of `target`; or else raise."""
    builder, shape = emitter.builder, emitter.parts_of(target)[1]
    if isinstance(operand.type, types.BaseTuple):
        operand = _as_array(emitter, emitter.items(operand))
    if not isinstance(operand.type, types.Array):
        return operand
    address, own_shape, own_strides = emitter.parts_of(operand)
    strides = [word(0)] * (len(shape) - len(own_shape))
    if operand.type.layout == "C" and own_shape:  # As a constant, it lets LLVM use vectors.
        own_strides[-1] = word(emitter.size_of(operand.type.dtype))
    for size, own, stride in zip(shape[len(strides) :], own_shape, own_strides, strict=True):
        differs = builder.icmp_signed("!=", own, size)
        emitter.fail_if(
            builder.and_(differs, builder.not_(emitter.equal(own, 1))),
            _MISMATCH,
            partial(list, (own, size)),
        )
        strides.append(builder.select(differs, word(0), stride))
    kind = types.Array(operand.type.dtype, len(shape), "A", aligned=operand.type.aligned)
    return Value(kind, emitter.array_at(kind, address, shape, strides))


def _as_array(emitter: Emitter, items: list[Value]) -> Value:
    dtype = promoted(*(computed_as(item.type) for item in items))
    size = emitter.size_of(dtype)
    memory = emitter.scratch(emitter.context.get_data_type(dtype), len(items))
    for k, item in enumerate(items):
        emitter.store(emitter.at(memory, word(k), size), dtype, emitter.cast(item, dtype))
    kind = types.Array(dtype, 1, "C")
    return Value(kind, emitter.array_at(kind, memory, [word(len(items))], [word(size)]))


def _offset(emitter: Emitter, target: Value, source: Value) -> tuple[Any, Any]:
    """How many bytes `target` lies behind `source`, and whether they step alike."""
    builder = emitter.builder
    (to, shape, strides), (start, _, steps) = map(emitter.parts_of, (target, source))
    alike = [
        builder.or_(builder.icmp_signed("==", a, b), builder.icmp_signed("<=", size, word(1)))
        for a, b, size in zip(strides, steps, shape, strict=True)
    ]
    distance = builder.sub(builder.ptrtoint(to, WORD), builder.ptrtoint(start, WORD))
    return distance, reduce(builder.and_, alike)


def _is_same(emitter: Emitter, target: Value, source: Value) -> Any:
    distance, step_alike = _offset(emitter, target, source)
    is_same = emitter.builder.and_(step_alike, emitter.equal(distance, 0))
    return is_same if source.type.dtype == target.type.dtype else cgutils.false_bit


def _can_go_forwards(emitter: Emitter, target: Value, source: Value) -> Any:
    """Whether no element of `source` is overwritten before it has been read."""
    builder, size = emitter.builder, emitter.size_of(target.type.dtype)
    result = emitter.variable(emitter.are_apart(target, source))
    if emitter.size_of(source.type.dtype) == size:
        with builder.if_then(builder.not_(builder.load(result))):
            distance, step_alike = _offset(emitter, target, source)
            is_safe = emitter.equal(distance, 0)
            if target.type.ndim == 1:  # Such as two columns of one matrix, which interleave.
                (stride,) = emitter.parts_of(target)[2]
                lead = builder.select(
                    builder.icmp_signed("<", stride, word(0)), builder.neg(distance), distance
                )
                step = emitter.greatest(emitter.greatest(stride, builder.neg(stride)), word(1))
                gap = builder.urem(lead, step)
                room = emitter.least(gap, builder.sub(step, gap))
                is_safe = builder.or_(
                    builder.icmp_signed("<=", lead, word(0)),
                    builder.icmp_signed(">=", room, word(size)),
                )
            builder.store(builder.and_(step_alike, is_safe), result)
    return builder.load(result)
