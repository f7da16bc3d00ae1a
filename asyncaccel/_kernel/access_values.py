"""What a value in a kernel may be, as far as that matters for finding the arrays it writes.

A `Value` is a set of possibilities. A view keeps the number of the argument that it was taken
from, and its dimensions are counted, because `v += 1` writes if `v = x[i]` is a row of `x` and
does not if it is an element.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from .frozen import FrozenModule

Value: TypeAlias = frozenset[Any]


@dataclass(frozen=True)
class ArrayView:
    #: Which of the kernel's arrays it is part of; None for an array that the kernel made.
    number: int | None
    #: An upper bound, or None if there is none.
    ndim: int | None = None
    dtype: np.dtype[Any] | None = None


@dataclass(frozen=True)
class Items:
    """A tuple."""

    items: tuple[Value, ...]
    fields: tuple[str, ...] = ()


@dataclass(frozen=True)
class Several:
    """A tuple or an iterator of unknown length."""

    item: Value


@dataclass(frozen=True)
class Method:
    of: ArrayView
    name: str


class Known:
    """A constant or a global, compared by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and other.value is self.value


NOTHING: Value = frozenset()
#: As an index, a number removes an axis, and a slice does not, and None adds one.
NUMBER: Value = frozenset({"number"})
SLICE: Value = frozenset({"slice"})
NONE: Value = frozenset({"none"})
#: Whatever arguments it may refer to have been counted as written.
UNKNOWN: Value = NUMBER | SLICE | NONE | {"unknown"}
NEW_ARRAY: Value = frozenset({ArrayView(None)})

_FACTS = frozenset({"dtype", "flags", "itemsize", "nbytes", "ndim", "size"})
_VIEWS = frozenset({"T", "flat", "imag", "real"})


def just(possibility: object) -> Value:
    return frozenset({possibility})


def union(values: Iterable[Value]) -> Value:
    return NOTHING.union(*values)


def constant(value: Any) -> Value:
    if isinstance(value, tuple):
        return just(Items(tuple(map(constant, value)), getattr(value, "_fields", ())))
    if value is Ellipsis or isinstance(value, slice):
        return SLICE
    return NONE if value is None else just(Known(value))


def arrays_reached(value: Value) -> Iterator[int]:
    """The numbers of the arguments that could be changed through `value`."""
    visited: set[Any] = set()
    while value:
        visited |= value
        inner: list[Value] = []
        for each in value:
            match each:
                case ArrayView(int(number)) | Method(ArrayView(int(number))):
                    yield number
                case Items(items):
                    inner += items
                case Several(item):
                    inner.append(item)
        value = union(inner) - visited


def subscript(value: Value, index: Value) -> Value:
    return union(_subscript(each, key) for each in value for key in index)


def element(value: Value) -> Value:
    """What iterating over `value` gives."""
    return subscript(value, NUMBER)


def unpacked(value: Value, count: int) -> list[Value]:
    return [subscript(value, constant(position)) for position in range(count)]


def _subscript(container: Any, key: Any) -> Value:
    literal = key.value if isinstance(key, Known) else None
    match container:
        case Items(items) if type(literal) is int and -len(items) <= literal < len(items):
            return items[literal]
        case Items(items):
            return _subscript(Several(union(items)), key)
        case Several(item):
            return just(container) if key in SLICE else item
        case ArrayView() if isinstance(literal, str):
            return _field(container, literal)
        case ArrayView(ndim=int(ndim)) if ndim or not _has_fields(container):
            return _view(container, max(ndim - _axes_removed(key), int(_may_slice(key))))
        case ArrayView() | Method():
            return just(container) | NUMBER
    return UNKNOWN if container == "unknown" else NUMBER


def _axes_removed(key: Any) -> int:
    """A lower bound. An array as an index gives a copy, so whatever we say of that is safe."""
    if isinstance(key, Items):
        return sum(min(map(_axes_removed, item), default=0) for item in key.items)
    return -1 if key in NONE else int(not _may_slice(key))


def _may_slice(key: Any) -> bool:
    if isinstance(key, Items):
        return any(map(_may_slice, union(key.items)))
    return key in SLICE or isinstance(key, Several)


def _has_fields(array: ArrayView) -> bool:
    return array.dtype is None or array.dtype.names is not None


def _view(array: ArrayView, ndim: int) -> Value:
    if ndim == 0 and not _has_fields(array):  # a record still refers to its array
        return NUMBER
    has_grown = ndim > (array.ndim or 0)  # in a loop, it could go on growing
    return just(replace(array, ndim=None if has_grown else ndim))


def _field(array: ArrayView, name: str) -> Value:
    if array.ndim is None or array.dtype is None or name not in (array.dtype.names or ()):
        return just(ArrayView(array.number))
    field, ndim = array.dtype[name], array.ndim + array.dtype[name].ndim
    return _view(ArrayView(array.number, ndim, field.base), ndim)


def attribute(value: Value, name: str) -> Value:
    return union(_attribute(each, name) for each in value)


def _attribute(owner: Any, name: str) -> Value:
    match owner:
        case ArrayView(dtype=np.dtype(names=tuple(names))) if name in names:
            return _field(owner, name)
        case ArrayView() if name in ("shape", "strides"):
            return just(Several(NUMBER))
        case ArrayView() if name in _FACTS:
            return NUMBER
        case ArrayView() if name in _VIEWS:
            return just(owner)
        case ArrayView():
            return just(Method(owner, name))
        case Method(array):  # it was a field
            return just(Method(array, ""))
        case Items(items, fields) if name in fields:
            return items[fields.index(name)]
        case Known(value=FrozenModule(attributes=attributes)) if name in attributes:
            return constant(attributes[name])
        case Known(value=ModuleType() as module) if name in vars(module):
            return constant(vars(module)[name])
    if owner in NUMBER and name in ("real", "imag"):
        return NUMBER
    return just(owner) | UNKNOWN


def combined(operands: Value) -> Value:
    """The result of an operator. Only adding or repeating tuples gives anything but a copy."""
    tuples = frozenset(each for each in operands if isinstance(each, Items | Several))
    result = just(Several(element(tuples))) if tuples else NUMBER
    return result | UNKNOWN if "unknown" in operands else result
