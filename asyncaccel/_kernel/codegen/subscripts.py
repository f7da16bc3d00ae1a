"""Indexing an array: the test of each index, and the element's address."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from ..failures import OutOfBounds
from . import proofs
from .emitter import WORD, Emitter, word
from .kernel_types import computed_as, is_number, is_signed
from .numba_internals import Operation, Value, numbas_signature

_NOT_AN_INDEX = (types.SliceType, types.EllipsisType, types.NoneType)


def resolve(function: Any, args: Sequence[Any]) -> Operation | None:
    """For `getitem` and `setitem`. An array as an index is left to Numba, which checks it too."""
    if isinstance(args[0], types.NumpyFlatType) and isinstance(args[1], types.Integer):
        emit = partial(_flat, function)
    elif is_basic(*args[:2]):
        emit = partial(access, function)
    else:
        return None
    result = numbas_signature(function, *args).return_type
    return Operation(computed_as(result) if is_number(result) else result, emit)


def is_basic(array: Any, index: Any) -> bool:
    parts = tuple(index) if isinstance(index, types.BaseTuple) else (index,)
    is_plain = all(isinstance(part, (types.Integer, *_NOT_AN_INDEX)) for part in parts)
    # The dtype of a comprehension's array is still open, and Numba finds it from what is stored.
    return isinstance(array, types.Array) and array.is_precise() and is_plain


def access(function: Any, emitter: Emitter, array: Value, index: Value, *stored: Value) -> Value:
    parts = checked_parts(emitter, array, index)
    return access_within(function, emitter, array, index, parts, *stored)


def access_within(
    function: Any, emitter: Emitter, array: Value, index: Value, parts: list[Value], *stored: Value
) -> Value:
    """`parts` are those of `index`, as from `checked_parts`."""
    dtype = array.type.dtype
    if stored and getattr(stored[0].type, "ndim", None) == 0 and is_number(stored[0].type.dtype):
        stored = (load_element(emitter, stored[0].type, emitter.parts_of(stored[0])[0]),)
    is_element = len(parts) == array.type.ndim and all(p.type == types.uint64 for p in parts)
    if not (is_element and is_number(dtype) and all(is_number(each.type) for each in stored)):
        index = emitter.make_tuple(parts) if isinstance(index.type, types.BaseTuple) else parts[0]
        return emitter.by_numba(function, array, index, *stored)
    address = element_address(emitter, array, [part.ir for part in parts])
    if function is operator.getitem:
        return load_element(emitter, array.type, address)
    emitter.store(address, dtype, emitter.cast(stored[0], dtype), aligned=array.type.aligned)
    return emitter.constant(None)


def _flat(function: Any, emitter: Emitter, flat: Value, index: Value, *stored: Value) -> Value:
    iterator = emitter.context.make_helper(emitter.builder, flat.type, flat.ir)
    size = word(1)
    for length in emitter.parts_of(Value(flat.type.array_type, iterator.array))[1]:
        size = emitter.builder.mul(size, length)
    result = emitter.by_numba(function, flat, _checked(emitter, index, 0, [size]), *stored)
    kind = computed_as(result.type)
    return Value(kind, emitter.cast(result, kind))


def load_element(emitter: Emitter, array: Any, address: Any) -> Value:
    loaded = Value(array.dtype, emitter.load(address, array.dtype, aligned=array.aligned))
    kind = computed_as(array.dtype)
    return Value(kind, emitter.cast(loaded, kind))


def checked_parts(emitter: Emitter, array: Value, index: Value) -> list[Value]:
    """The parts of a basic index. Each integer has become a uint64 that is within its axis."""
    parts = emitter.items(index) if isinstance(index.type, types.BaseTuple) else [index]
    shape, axis = emitter.parts_of(array)[1], 0
    named = sum(isinstance(part.type, types.Integer | types.SliceType) for part in parts)
    for place, part in enumerate(parts):
        if isinstance(part.type, types.Integer):
            parts[place] = _checked(emitter, part, axis, shape)
        if isinstance(part.type, types.EllipsisType):
            axis += len(shape) - named
        elif not isinstance(part.type, types.NoneType):
            axis += 1
    return parts


def _checked(emitter: Emitter, given: Value, axis: int, shape: list[Any]) -> Value:
    builder, compiler = emitter.builder, emitter.compiler
    index, size, may_wrap = emitter.cast(given, types.int64), shape[axis], is_signed(given.type)
    is_checked = compiler.spec.source.boundscheck
    if emitter.is_trusted or not (is_checked or may_wrap):
        return Value(types.uint64, index)
    number, compiler.subscript_count = compiler.subscript_count, compiler.subscript_count + 1
    # As unsigned, a negative index is too large: one test sends both kinds off the usual path.
    limit, usual = size if is_checked else word(2**63), builder.block
    is_unusual = proofs.is_unusual(emitter, number, index, size, limit)
    unusual, after = builder.append_basic_block("unusual"), builder.append_basic_block("indexed")
    builder.cbranch(is_unusual, unusual, after).set_weights([1, 2000])
    builder.position_at_end(unusual)
    wrapped = builder.add(index, size) if may_wrap else index
    if is_checked:
        outside = builder.append_basic_block("outside")
        builder.cbranch(builder.icmp_unsigned(">=", wrapped, size), outside, after)
        builder.position_at_end(outside)
        emitter.fail(OutOfBounds(emitter.subject(), axis, len(shape), may_wrap), [index, *shape])
    else:
        if not emitter.is_for_gpu:
            # Empty assembly keeps LLVM from making the branch a select, which delays every load.
            copy = ir.InlineAsm(ir.FunctionType(WORD, [WORD]), "", "=r,0")
            wrapped = builder.call(copy, [wrapped], attrs=("nounwind", "readnone"))
        builder.branch(after)
    builder.position_at_end(after)
    result = builder.phi(WORD)
    result.add_incoming(index, usual)
    result.add_incoming(wrapped, unusual)
    return Value(types.uint64, result)


def element_address(emitter: Emitter, array: Value, coordinates: Sequence[Any]) -> Any:
    builder, (address, shape, strides) = emitter.builder, emitter.parts_of(array)
    offset, layout = word(0), array.type.layout
    if layout == "A":
        for coordinate, stride in zip(coordinates, strides, strict=True):
            offset = emitter.add(offset, builder.mul(coordinate, stride, flags=["nsw"]))
        return emitter.at(address, offset)
    axes = list(zip(coordinates, shape, strict=True))
    for coordinate, size in axes if layout == "C" else reversed(axes):
        offset = emitter.add(builder.mul(offset, size, flags=["nsw"]), coordinate)
    return builder.gep(emitter.pointer(address, array.type.dtype), [offset], inbounds=True)
