"""Snapshots of a function with every global, closure value and callee that it can reach.

Code is compiled from a snapshot and cached under the snapshot's digest, so a cache entry cannot
disagree with its key, whatever the program changes while the compiler runs.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from .language import BUILTINS, Marked

# What these packages define is fixed by their versions, which are part of every cache key.
_STABLE_PACKAGES = frozenset({"builtins", "cmath", "math", "numba", "numpy", "operator"})
_PLAIN = (type(None), bool, int, float, complex, str, bytes)


@dataclass(eq=False)
class FrozenModule:
    """The attributes of a module that some code may read."""

    name: str
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class FrozenFunction:
    """A function's code, with the values that its free names had."""

    code: CodeType
    defaults: tuple[Any, ...] | None
    globals: dict[str, Any] = field(default_factory=dict)
    closure: dict[str, Any] = field(default_factory=dict)

    def thaw(self, translate: Callable[[Any], Any]) -> FunctionType:
        """A Python function that sees `translate(value)` in place of each frozen value."""
        namespace = {name: translate(value) for name, value in self.globals.items()}
        namespace["__name__"] = __name__
        cells = tuple(
            CellType(translate(self.closure[name])) if name in self.closure else CellType()
            for name in self.code.co_freevars
        )
        return FunctionType(self.code, namespace, None, self.defaults, cells)


class Snapshot:
    """Freezes functions, and digests all that it has seen."""

    def __init__(self) -> None:
        self.exceptions: dict[tuple[str, str], type[BaseException]] = {}
        self._digest = hashlib.sha256()
        self._repeatable = True
        self._functions: dict[FunctionType, FrozenFunction] = {}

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
        code = function.__code__
        frozen = self._functions[function] = FrozenFunction(code, None)
        names: dict[str, None] = {}  # These may also be attributes of a module.
        read: dict[str, None] = {}
        for part in _with_nested(code):
            self._note_code(part)
            names.update(dict.fromkeys(part.co_names))
            steps = dis.get_instructions(part)
            read.update({step.argval: None for step in steps if step.opname == "LOAD_GLOBAL"})
        frozen.defaults = self._value(function.__defaults__, names)
        for name in read:
            if name in function.__globals__:
                self.note("global", name)
                frozen.globals[name] = self._value(function.__globals__[name], names)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.note("cell", name)
            with contextlib.suppress(ValueError):  # Not assigned yet: the compiler will say so.
                frozen.closure[name] = self._value(cell.cell_contents, names)
        return frozen

    def _note_code(self, code: CodeType) -> None:
        constants = [None if isinstance(item, CodeType) else item for item in code.co_consts]
        self.note(code.co_code, code.co_exceptiontable, code.co_argcount, constants)
        self.note(code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
        # Exceptions carry their place in the source.
        self.note(code.co_name, code.co_filename, code.co_firstlineno, code.co_linetable)

    def _value(self, value: Any, names: dict[str, None], within: tuple[Any, ...] = ()) -> Any:
        kind = type(value)
        self.note(kind.__module__, kind.__qualname__)
        if kind in _PLAIN or isinstance(value, np.dtype):
            self.note(value)
        elif isinstance(value, (np.generic, np.ndarray)):
            value = value.copy("K")
            self.note(value.dtype, value.shape, value.strides)
            self._digest.update(value.tobytes())
        elif isinstance(value, tuple):
            self.note(len(value), getattr(kind, "_fields", None))
            return rebuild_tuple(value, [self._value(item, names, within) for item in value])
        elif isinstance(value, ModuleType):
            return self._module(value, names, within)
        elif isinstance(value, Marked) or _is_numba_function(value):
            return self.function(value.py_func)
        elif isinstance(value, enum.Enum):
            self.note(value.name)
            self._class(kind)
        elif isinstance(value, type):
            self._class(value)
        elif kind.__module__.startswith("numba.core.types"):
            self.note(str(value))
        elif any(value is builtin for builtin in BUILTINS) or _is_stable(value):
            self.note(getattr(value, "__module__", None), value.__name__)
        else:
            self._repeatable = False
        return value

    def _module(self, module: ModuleType, names: dict[str, None], within: tuple[Any, ...]) -> Any:
        self.note(module.__name__)
        if _package(module.__name__) in _STABLE_PACKAGES or module in within:
            return module
        frozen = FrozenModule(module.__name__)
        for name in names:
            if hasattr(module, name):
                self.note("attribute", name)
                value = getattr(module, name)
                frozen.attributes[name] = self._value(value, names, (*within, module))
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


def rebuild_tuple(like: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A tuple of `items`, named as `like` is."""
    return tuple.__new__(type(like), items) if hasattr(like, "_fields") else tuple(items)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0].lstrip("_")


def _is_numba_function(value: object) -> bool:
    return _package(type(value).__module__) == "numba" and hasattr(value, "py_func")


def _is_stable(value: object) -> bool:
    if not callable(value) or not hasattr(value, "__name__"):
        return False
    if isinstance(value, np.ufunc):
        return getattr(np, value.__name__, None) is value
    return _package(getattr(value, "__module__", None)) in _STABLE_PACKAGES
