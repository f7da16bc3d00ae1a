"""Snapshots of a function with every global, closure value and callee that it can reach.

Code is compiled from a snapshot and cached under the snapshot's digest, so a cache entry cannot
disagree with its key, whatever the program changes while the compiler runs. Arrays, and scalars
that keep changing, are left out: a `Slot` stands for each, and every launch passes its value.
"""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import hashlib
import linecache
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from .._array import is_array
from .._native import MISSING, Slot, Watch
from . import random
from .language import ATOMICS, Marked, local_array

# What these packages define is fixed by their versions, which are part of every cache key.
_STABLE_PACKAGES = frozenset({"builtins", "cmath", "math", "numba", "numpy", "operator"})
_BUILTINS = (*ATOMICS, local_array, *random.COMPILED)
_PLAIN = (type(None), bool, int, float, complex, str, bytes)

#: Where a value lives: the id of a namespace or a cell, its key there, and positions in tuples.
Place = tuple[Hashable, ...]


@dataclass(eq=False)
class FrozenModule:
    """The attributes of a module that some code may read."""

    name: str
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class FrozenFunction:
    """A function's code, with the values that its free names had."""

    code: CodeType
    defaults: tuple[Any, ...] | None = None
    globals: dict[str, Any] = field(default_factory=dict)
    closure: dict[str, Any] = field(default_factory=dict)

    def thaw(self, translate: Callable[[Any], Any]) -> FunctionType:
        """A Python function that sees `translate(value)` in place of each frozen value.

        That is given what modules and tuples contain, and not those themselves.
        """
        namespace = {name: thawed(value, translate) for name, value in self.globals.items()}
        namespace.setdefault("__name__", __name__)
        # C code that imports a module, as `breakpoint()` does, looks in its caller's globals.
        namespace.setdefault("__builtins__", builtins)
        cells = tuple(
            CellType(thawed(self.closure[name], translate)) if name in self.closure else CellType()
            for name in self.code.co_freevars
        )
        defaults = self.defaults and thawed(self.defaults, translate)
        return FunctionType(self.code, namespace, None, defaults, cells)


def thawed(value: Any, translate: Callable[[Any], Any]) -> Any:
    if isinstance(value, FrozenModule):
        module = ModuleType(value.name)
        vars(module).update({k: thawed(v, translate) for k, v in value.attributes.items()})
        return module
    if isinstance(value, tuple):
        return rebuild_tuple(value, [thawed(item, translate) for item in value])
    return translate(value)


class Snapshot:
    """Freezes functions, and digests all that it has seen.

    `is_passed` says whether an array or a number gets a slot. Otherwise it is compiled in.
    """

    def __init__(self, is_passed: Callable[[Place, Any], bool] = lambda *_: False) -> None:
        self.exceptions: dict[tuple[str, str], type[BaseException]] = {}
        #: They tell whether the functions would still be frozen the same way.
        self.watches: list[Watch] = []
        #: The slots, where their values live, and those values.
        self.slots: list[Slot] = []
        self.places: list[Place] = []
        self.values: list[Any] = []
        self._is_passed = is_passed
        self._digest = hashlib.sha256()
        self._repeatable = True
        self._functions: dict[FunctionType, FrozenFunction] = {}
        self._frozen: dict[Place, Any] = {}

    def digest(self) -> str | None:
        """A name for what was frozen, or None if a value may mean something else next time."""
        return self._digest.hexdigest() if self._repeatable else None

    def note(self, *facts: object) -> None:
        """Make the digest depend on the `repr` of `facts`."""
        self._digest.update(repr(facts).encode())

    def function(self, function: FunctionType) -> FrozenFunction:
        if function in self._functions:
            self.note("again", list(self._functions).index(function))
            return self._functions[function]
        code, namespace = function.__code__, function.__globals__
        self.watches.append(Watch(function, "__code__", code))  # Reloading replaces it in place.
        reads = _reads_of(code, code.co_filename)
        frozen = self._functions[function] = FrozenFunction(reads.code)
        self.note(reads.digest)
        frozen.defaults = self._watched(function, "__defaults__", function.__defaults__, reads.any)
        for name in reads.globals:
            value = self._watched(namespace, name, namespace.get(name, MISSING), reads.of(name))
            if value is not MISSING:  # Otherwise it is built in, or the compiler will say so.
                frozen.globals[name] = value
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            value = self._watched(cell, None, _contents(cell), reads.of(name))
            if value is not MISSING:
                frozen.closure[name] = value
        return frozen

    def _watched(self, holder: object, key: str | None, value: Any, use: _Use) -> Any:
        """Freeze the `value` that `holder` has under `key`."""
        place = (id(holder), key)
        if place in self._frozen and not isinstance(value, ModuleType):
            self.note("as before", list(self._frozen).index(place))
            return self._frozen[place]
        self.note(key)
        frozen = self._frozen[place] = self._value(value, place, use)
        self.watches.append(Watch(holder, key, _expected(value, frozen)))
        return frozen

    def _value(self, value: Any, place: Place, use: _Use) -> Any:
        kind = type(value)
        self.note(kind.__module__, kind.__qualname__)
        if isinstance(value, ModuleType):
            return self._module(value, use)
        if isinstance(value, type):
            self._class(value)
        elif (_is_number(value) or is_array(value)) and self._is_passed(place, value):
            slot = Slot(len(self.values), value)
            self.note("slot", slot.is_negative)
            self.slots.append(slot)
            self.places.append(place)
            self.values.append(value)
            return slot
        elif kind in _PLAIN or value is MISSING or isinstance(value, np.dtype):
            self.note(None if value is MISSING else value)
        elif isinstance(value, (np.generic, np.ndarray)):
            value = value.copy("K")
            self.note(value.dtype, value.shape, value.strides)
            self._digest.update(value.tobytes())
        elif isinstance(value, tuple):
            self.note(len(value), getattr(kind, "_fields", None))
            items = [self._value(item, (*place, k), use) for k, item in enumerate(value)]
            return rebuild_tuple(value, items)
        elif isinstance(value, Marked) or _is_numba_function(value):
            return self.function(value.py_func)
        elif isinstance(value, enum.Enum):
            self.note(value.name)
            self._class(kind)
        elif isinstance(value, BaseException):
            self.note(value.args)
            self._class(kind)
        elif kind.__module__.startswith("numba.core.types"):
            self.note(str(value))
        elif any(value is builtin for builtin in _BUILTINS) or _is_stable(value):
            self.note(getattr(value, "__module__", None), value.__name__)
        else:
            self._repeatable = False
        return value

    def _module(self, module: ModuleType, use: _Use) -> Any:
        self.note(module.__name__)
        if _package(module.__name__) in _STABLE_PACKAGES or module in use.within:
            return module
        frozen = FrozenModule(module.__name__)
        further = use._replace(attributes=use.any, within=(*use.within, module))
        for name in use.attributes:
            value = getattr(module, name, MISSING)
            is_computed = value is not MISSING and name not in vars(module)
            value = self._watched(module if is_computed else vars(module), name, value, further)
            if value is not MISSING:
                frozen.attributes[name] = value
        return frozen

    def _class(self, kind: type) -> None:
        self.note(kind.__module__, kind.__qualname__)
        if issubclass(kind, BaseException):
            self.exceptions[kind.__module__, kind.__qualname__] = kind
        elif issubclass(kind, enum.Enum):
            self.note([(name, member.value) for name, member in kind.__members__.items()])
        elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
            self.note(kind._fields, getattr(kind, "_field_defaults", None))
        elif _package(kind.__module__) not in _STABLE_PACKAGES:
            self._repeatable = False


class _Use(NamedTuple):
    """Which attributes code may read of a value, should that be a module."""

    attributes: Sequence[str]
    #: All that the code names, for modules within that one.
    any: Sequence[str]
    within: tuple[ModuleType, ...] = ()


class _Reads:
    """What a function's code reads from outside, with the functions that it defines."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.globals: dict[str, None] = {}
        self._attributes: dict[str, dict[str | None, None]] = {}
        names: dict[str, None] = {}
        digest = hashlib.sha256()
        for part in _with_nested(code):
            digest.update(repr(_facts_of(part)).encode())
            steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
            for step, following in pairwise(steps):
                attribute = None
                if following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    names[attribute := following.argval] = None
                if step.opname == "LOAD_GLOBAL":
                    self.globals[step.argval] = None
                if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                    self._attributes.setdefault(step.argval, {})[attribute] = None
        self.digest, self.any = digest.hexdigest(), _Use(tuple(names), tuple(names))

    def of(self, name: str) -> _Use:
        attributes = self._attributes.get(name, {})
        if None in attributes:  # It goes into a variable, say.
            return self.any
        return self.any._replace(attributes=tuple(filter(None, attributes)))


@functools.lru_cache(maxsize=1024)
def _reads_of(code: CodeType, filename: str) -> _Reads:
    """Code objects from different files may be equal, hence `filename`."""
    if any("@pytest_ar" in part.co_names for part in _with_nested(code)):
        # pytest has rewritten an `assert` into calls of its own, which no compiler could follow.
        source = "".join(linecache.getlines(filename))
        module = compile(source, filename, "exec", dont_inherit=True)
        name = code.co_qualname, code.co_firstlineno
        same = (c for c in _with_nested(module) if (c.co_qualname, c.co_firstlineno) == name)
        code = next(same, code)
    return _Reads(code)


def _facts_of(code: CodeType) -> tuple[object, ...]:
    constants = [None if isinstance(item, CodeType) else item for item in code.co_consts]
    return (
        *(code.co_code, code.co_exceptiontable, code.co_argcount, constants),
        *(code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        # Exceptions carry their place in the source.
        *(code.co_name, code.co_filename, code.co_firstlineno, code.co_linetable),
    )


def _expected(value: Any, frozen: Any) -> Any:
    """What a `Watch` compares with."""
    if isinstance(frozen, Slot):
        return frozen
    if isinstance(value, np.void):  # A record can change in place, so it never counts as the same.
        return object()
    if isinstance(value, tuple):
        items = list(map(_expected, value, frozen))
        if any(item is not original for item, original in zip(items, value, strict=True)):
            return tuple.__new__(type(value), items)
    return value


def rebuild_tuple(like: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A tuple of `items`, named as `like` is."""
    return tuple.__new__(type(like), items) if hasattr(like, "_fields") else tuple(items)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0].lstrip("_")


def _is_number(value: object) -> bool:
    """Of a kind that a launch can pass. A bool stays a constant, so `if DEBUG:` is left out."""
    if type(value) is int:
        return -(2**63) <= value < 2**63
    return type(value) in (float, complex) or isinstance(value, np.inexact | np.integer)


def _is_numba_function(value: object) -> bool:
    return _package(type(value).__module__) == "numba" and hasattr(value, "py_func")


def _is_stable(value: object) -> bool:
    if not callable(value) or not hasattr(value, "__name__"):
        return False
    if isinstance(value, np.ufunc):
        return getattr(np, value.__name__, None) is value
    return _package(getattr(value, "__module__", None)) in _STABLE_PACKAGES
