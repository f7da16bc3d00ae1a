"""The arrays among a task's arguments, and what the user has declared about them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._native import Declared, split_operands
from .platforms import is_array
from .search import PLAIN, SEARCH_LIMIT, arrays_reached

#: Deeper lists are not searched here, which also ends the search of a list that contains itself.
_MAX_DEPTH = 8


class Reach(NamedTuple):
    """What a function can get at."""

    reads: list[Any]
    writes: list[Any]
    #: Those of both that are not among its arguments, or in their tuples and lists.
    indirect: list[Any]
    #: False if there may be any others.
    is_complete: bool
    #: The objects in which it could replace an array that it may write, as `self.u = new` does.
    holders: list[object]


def operands_in(values: Sequence[Any]) -> list[Any]:
    """The arrays and `Declared`s among `values`, in tuples and lists too, in order."""
    operands: list[Any] = []
    _sort(values, operands, [], [], _MAX_DEPTH)
    return operands


def _sort(
    values: Sequence[Any], operands: list[Any], others: list[Any], holders: list[object], depth: int
) -> None:
    """`others` gets what may lead to more arrays, and `holders` the lists with writable ones."""
    if PLAIN.issuperset(map(type, values)):  # quick for a long list of numbers
        return
    for value in values:
        kind = type(value)
        if kind in PLAIN:
            continue
        if issubclass(kind, tuple | list) and depth:
            start = len(operands)
            _sort(value, operands, others, holders, depth - 1)
            if issubclass(kind, list) and any(map(_may_be_replaced, operands[start:])):
                holders.append(value)
        elif kind is np.ndarray or kind is Declared or is_array(value):
            operands.append(value)
            if value.dtype.kind == "O" if kind is np.ndarray else kind.__dictoffset__:
                others.append(value)
        else:
            others.append(value)


def arrays_in(values: Sequence[Any]) -> Iterator[Any]:
    """The arrays among `values`, in tuples and lists too."""
    return map(undeclared, operands_in(values))


def reach_of(
    function: object, args: Sequence[Any], *, named_only: bool = False, limit: int = SEARCH_LIMIT
) -> Reach:
    """What `function(*args)` reads, and what it may write. See `arrays_reached`."""
    operands: list[Any] = []
    others = [function]
    holders: list[object] = []
    _sort(args, operands, others, holders, _MAX_DEPTH)
    reads, writes = _split(operands)
    found = arrays_reached(others, named_only, limit)
    if not found.arrays:
        return Reach(reads, writes, [], found.is_complete, holders)
    # A function that is given `aa.read(u)` only reads `u`, even if its closure has that too.
    given = {id(undeclared(each)) for each in operands}
    more_reads, more_writes = _split([each for each in found.arrays if id(each) not in given])
    holders += found.holders_of(more_writes)
    indirect = more_reads + more_writes
    return Reach(reads + more_reads, writes + more_writes, indirect, found.is_complete, holders)


def _may_be_replaced(operand: object) -> bool:
    return type(operand) is not Declared and not _is_read_only(operand)


def stand_in_for(holder: object) -> Any:
    """An array that is never read, at an object's address, so that tasks can conflict on that."""
    return np.frombuffer(memoryview(ctypes.c_char.from_address(id(holder))), np.uint8)


def _split(operands: list[Any]) -> tuple[list[Any], list[Any]]:
    return split_operands(operands, [not _is_read_only(each) for each in operands])


def _is_read_only(array: object) -> bool:
    if isinstance(array, np.ndarray):
        return not array.flags.writeable
    return type(array) is memoryview and array.readonly


def undeclared(value: Any, depth: int = _MAX_DEPTH + 1) -> Any:
    """`value` with each `Declared` replaced by its array; the same object if it has none."""
    if type(value) is Declared:
        return value.array
    if not isinstance(value, tuple | list) or not depth or PLAIN.issuperset(map(type, value)):
        return value
    old = list(value)  # another thread may be appending
    new = [undeclared(item, depth - 1) for item in old]
    if all(item is was for item, was in zip(new, old, strict=True)):
        return value
    return new if isinstance(value, list) else tuple.__new__(type(value), new)
