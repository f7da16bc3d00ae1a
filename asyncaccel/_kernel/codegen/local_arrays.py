"""`local_array`: an array on the stack, and the check that it is not used after its time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numba import types

from .diagnosis import misuse
from .emitter import Emitter, word
from .kernel_types import HALF
from .numba_internals import Function, Operation, Value, as_dtype, names_read, numba_ir

#: Half of what a GPU's thread can have in all.
MAX_BYTES = 256 << 10
_PYTHON_TYPES = {bool: types.bool_, int: types.int64, float: types.float64, complex: types.c16}


def resolve(args: Sequence[Any], keywords: dict[str, Any]) -> Operation:
    given = dict(zip(("shape", "dtype"), args, strict=False)) | keywords
    if set(given) != {"shape", "dtype"} or len(args) + len(keywords) != 2:
        raise misuse("the call is local_array(shape, dtype)")
    shape, element = given["shape"], _element_type(given["dtype"])
    axes = tuple(shape) if isinstance(shape, types.BaseTuple) else (shape,)
    if not all(isinstance(axis, types.IntegerLiteral) and axis.literal_value > 0 for axis in axes):
        raise misuse(
            "the shape of a local_array must be positive and known when compiling: "
            "use numbers, globals or closure values, not arguments"
        )
    sizes = [axis.literal_value for axis in axes]
    if (size := math.prod(sizes) * as_dtype(element).itemsize) > MAX_BYTES:
        raise misuse(
            f"a local_array may take {MAX_BYTES:,} bytes, and this takes {size:,}; "
            "pass an array with a row for each index"
        )
    kind = types.Array(element, len(sizes), "C")
    return Operation(kind, partial(_allocate, kind, sizes))


def _allocate(kind: Any, sizes: list[int], emitter: Emitter, *_: Value) -> Value:
    stored, itemsize = emitter.context.get_data_type(kind.dtype), emitter.size_of(kind.dtype)
    data = emitter.scratch(stored, math.prod(sizes), 8)
    # One piece of the stack serves every index that the thread runs, so clear it each time.
    emitter.clear(data, stored, math.prod(sizes))
    strides = [word(itemsize * math.prod(sizes[axis + 1 :])) for axis in range(len(sizes))]
    return Value(kind, emitter.array_at(kind, data, list(map(word, sizes)), strides))


def _element_type(dtype: Any) -> Any:
    if isinstance(dtype, types.DTypeSpec):
        return HALF if dtype.dtype == types.float16 else dtype.dtype
    if isinstance(dtype, types.Function) and dtype.typing_key in _PYTHON_TYPES:
        return _PYTHON_TYPES[dtype.typing_key]
    raise misuse("the dtype of a local_array is written like np.float64, float or x.dtype")


def check_lifetimes(function: Function) -> None:
    """Each call in the source has one piece of memory, which is gone when the function returns."""
    for block, statement in function.statements():
        operation = function.signature_of(getattr(statement, "value", None))
        if getattr(getattr(operation, "emit", None), "func", None) is not _allocate:
            continue
        aliases = _aliases_of(function, statement.target.name)
        if aliases & function.live_before(block, statement):
            raise misuse(
                "this local_array is made again while the one from the loop's last pass is still "
                "in use; make two before the loop, and swap them or copy one into the other",
                statement.loc,
            )
        for _, each in function.statements():
            if isinstance(each, numba_ir.Return) and each.value.name in aliases:
                raise misuse(
                    "a local_array ends with the function that made it, and cannot be returned; "
                    "make it in the caller and pass it in, or return a tuple of its elements",
                    each.loc,
                )


def _aliases_of(function: Function, name: str) -> set[str]:
    """The variables that may lead to the same memory."""
    aliases, count = {name}, 0
    while count < len(aliases):
        count = len(aliases)
        for _, statement in function.statements():
            read = names_read(statement)
            if aliases.isdisjoint(read):
                continue
            if isinstance(statement, numba_ir.Assign) and not _copies(function, statement.value):
                aliases.update(filter(function.refers_to_memory, [statement.target.name]))
            # As in `rows.append(array)`. Which list that is, is not worth finding out.
            if any(_is_container(function.types[each]) for each in read):
                aliases.update(n for n, kind in function.types.items() if _is_container(kind))
    return aliases


def _copies(function: Function, expression: Any) -> bool:
    match getattr(expression, "op", None):
        case "binop" | "unary":
            return not isinstance(function.types[expression.list_vars()[0].name], types.BaseTuple)
        case "getattr":
            return expression.attr in ("copy", "astype", "flatten")
        case "call":
            callee = getattr(function.types[expression.func.name], "typing_key", None)
            is_ufunc = isinstance(callee, np.ufunc) and len(expression.args) == callee.nin
            return is_ufunc or any(callee is f for f in (np.copy, np.array, np.sort, np.zeros_like))
    return False


def _is_container(kind: Any) -> bool:
    kind = kind.this if isinstance(kind, types.BoundFunction) else kind
    item = getattr(kind, "value_type", getattr(kind, "dtype", None))
    is_mutable = isinstance(kind, types.List | types.ListType | types.DictType)
    return is_mutable and isinstance(item, types.Array | types.BaseTuple)
