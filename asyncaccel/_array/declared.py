"""The arrays among a task's arguments, and what the user has declared about them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from .._native import Declared, split_operands

_PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None)})
#: Deeper lists are not searched, which also ends the search of a list that contains itself.
_MAX_DEPTH = 8


def operands_in(values: Sequence[Any], depth: int = _MAX_DEPTH) -> list[Any]:
    """The arrays and `Declared`s among `values`, in tuples and lists too, in order."""
    found: list[Any] = []
    if _PLAIN.issuperset(map(type, values)):  # quick for a long list of numbers
        return found
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            continue
        if isinstance(value, tuple | list):
            found += operands_in(value, depth - 1) if depth else ()
        elif (
            hasattr(kind, "__dlpack__")
            or kind is Declared
            or (not isinstance(value, type) and hasattr(value, "__cuda_array_interface__"))
        ):
            found.append(value)
    return found


def arrays_in(values: Sequence[Any]) -> Iterator[Any]:
    """The arrays among `values`, in tuples and lists too."""
    return map(undeclared, operands_in(values))


def accesses_of(values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """What a function that is given `values` reads, and what it may write."""
    operands = operands_in(values)
    writable = [getattr(getattr(each, "flags", None), "writeable", True) for each in operands]
    return split_operands(operands, writable)


def undeclared(value: Any, depth: int = _MAX_DEPTH + 1) -> Any:
    """`value` with each `Declared` replaced by its array; the same object if it has none."""
    if type(value) is Declared:
        return value.array
    if not isinstance(value, tuple | list) or not depth or _PLAIN.issuperset(map(type, value)):
        return value
    old = list(value)  # another thread may be appending
    new = [undeclared(item, depth - 1) for item in old]
    if all(item is was for item, was in zip(new, old, strict=True)):
        return value
    return new if isinstance(value, list) else tuple.__new__(type(value), new)
