"""A kernel as it is at one launch: its code, with all that it captures."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from types import FunctionType
from typing import Any

from .._array import is_array
from .._native import Captures
from .frozen import FrozenFunction, Place, Snapshot
from .language import Kernel
from .ops import Op, Ops, StandardOp, listed

#: An `Op` of a closure, or a function that was edited, may never come again. Past so many versions
#: of one kernel all are forgotten, so that their code does not pile up.
_MAX_SOURCES = 32


class Source:
    """A frozen function, and the frozen `combine` of each of its reduction's own ops."""

    def __init__(
        self,
        function: FunctionType,
        snapshot: Snapshot,
        ops: Ops | None = None,
        boundscheck: bool = True,
    ) -> None:
        self.name, self.ops, self.boundscheck = function.__name__, ops, boundscheck
        snapshot.note(self.name, boundscheck, isinstance(ops, tuple))
        self.body = snapshot.function(function)
        self.combines: dict[Op, FrozenFunction] = {}
        for op in () if ops is None else listed(ops):
            if isinstance(op, StandardOp):
                snapshot.note(op)
            else:
                snapshot.note(op.identity)
                self.combines[op] = snapshot.function(_as_function(op.combine))
        self.digest, self.exceptions = snapshot.digest(), snapshot.exceptions
        #: Its slots, where their values live, and which of them hold numbers.
        self.slots, self.places = snapshot.slots, snapshot.places
        self.number_slots = [k for k, value in enumerate(snapshot.values) if not is_array(value)]
        #: Its compiled code, which the backends fill in.
        self.variants: dict[Hashable, Any] = {}


def survey(kernel: Kernel, ops: Ops | None) -> tuple[Captures, list[Any]]:
    """Freeze a kernel that is new or whose captured values have changed. Gives its slots' too."""
    if ops is not None:
        listed(ops)
    if max(len(kernel.sources), len(kernel.captures)) >= _MAX_SOURCES:
        for table in (kernel.sources, kernel.captures, kernel.templates, kernel.first_values):
            table.clear()
    snapshot = Snapshot(partial(_is_passed, kernel))
    source = Source(kernel.py_func, snapshot, ops, kernel.boundscheck)
    # A captured value that changes back gives the old digest, and so finds its old code. The digest
    # has only the names of exception classes, so the classes themselves are in the key.
    key: Any = (source.digest or source, ops, *source.exceptions.values())
    source = kernel.sources.setdefault(key, source)
    captures = kernel.captures[ops] = Captures(source, snapshot.watches, len(snapshot.values))
    return captures, snapshot.values


def _is_passed(kernel: Kernel, place: Place, value: object) -> bool:
    """A number is compiled in until it changes. A global `dt` thus costs only one more compile."""
    if is_array(value):
        return True
    if kernel.first_values.setdefault(place, repr(value)) != repr(value):
        kernel.first_values[place] = "changed"
        return place not in kernel.needed_as_constants
    return False


def _as_function(combine: Callable[[Any, Any], Any]) -> FunctionType:
    def call(a: Any, b: Any) -> Any:
        return combine(a, b)

    function = combine if isinstance(combine, FunctionType) else call
    assert isinstance(function, FunctionType)
    return function
