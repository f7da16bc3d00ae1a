"""The arrays among a task's arguments, and what the user has declared about them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None)})
#: Deeper lists are not searched, which also ends the search of a list that contains itself.
_MAX_DEPTH = 8


class Declared:
    """What `read` and `write` give: `array` is passed on, and only the views `parts` are used."""

    __slots__ = ("array", "parts", "writes")

    def __init__(self, array: Any, parts: Sequence[Any], writes: bool) -> None:
        self.array = array
        self.parts = parts
        self.writes = writes

    def __repr__(self) -> str:
        shapes = ", ".join(str(part.shape) for part in self.parts)
        return f"<{'write' if self.writes else 'read'} of {shapes or 'nothing'}>"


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


def split_operands(
    operands: Sequence[Any], written: Iterable[bool] | None = None
) -> tuple[list[Any], list[Any]]:
    """What is read and what may be written. A declaration overrides its entry in `written`."""
    reads: list[Any] = []
    writes: list[Any] = []
    flags = map(_is_writable, operands) if written is None else written
    for operand, is_written in zip(operands, flags, strict=True):
        if type(operand) is Declared:
            (writes if operand.writes else reads).extend(operand.parts)
        else:
            (writes if is_written else reads).append(operand)
    return reads, writes


def _is_writable(array: Any) -> bool:
    return bool(getattr(getattr(array, "flags", None), "writeable", True))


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
