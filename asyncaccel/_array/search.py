"""Finding the arrays that a function can reach, other than its plain arguments.

It follows what the garbage collector would, so it calls no property or `__getattr__`. Only where
that would lead to the whole program does it choose: of a function's globals and of an object's
class, it takes the names that the code uses.
"""

from __future__ import annotations

import asyncio
import dis
import gc
import queue
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from enum import Enum, auto
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from .._native import Declared, TaskState, has_buffer, info
from .platforms import PROTOCOLS, SCALARS

#: How many references a search follows unless told otherwise. A function may reach a whole data
#: set, and must not cost its submission more than some milliseconds.
SEARCH_LIMIT = 10_000

PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None)})
_CONTAINERS = frozenset({tuple, list, dict, set, frozenset, deque})
_FIXED = (tuple, frozenset, FunctionType, MethodType, type(len), partial)
_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_SPECIAL_METHODS = (
    "call wrapped getitem setitem delitem missing contains len iter next reversed enter exit "
    "aenter aexit aiter anext await getattr setattr array float neg abs"
)
#: Code uses these without naming them. `_arr` is the array of a pointer from `ndarray.ctypes`.
_IMPLICIT_NAMES = frozenset(
    {"_arr"}
    | {f"__{name}__" for name in _SPECIAL_METHODS.split()}
    | {f"__{prefix}{name}__" for prefix in ("", "r", "i") for name in _OPERATORS.split()}
)
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "attrgetter", "methodcaller", "asdict"})
_EMPTY_CLASSES = (*SCALARS, type, ModuleType, CodeType, FrameType, queue.Queue, asyncio.Queue)
#: Their objects are shared in order to coordinate tasks, which must then be able to run at once.
_COORDINATING = tuple(
    f"{module}."
    for module in (
        *("asyncaccel", "numba", "mpi4py", "logging", "socket", "_io", "_contextvars"),
        *("threading", "_thread", "queue", "_queue", "concurrent", "multiprocessing"),
        *("asyncio", "_asyncio", "uvloop", "trio", "anyio"),
    )
)
#: Exceptions to those. Numba's containers keep their arrays where the collector does not look.
_SHARED_MEMORY = ("multiprocessing.shared_memory.", "multiprocessing.sharedctypes.")
_NATIVE_CONTAINERS = ("numba.typed.", "numba.experimental.")
#: The globals and classes of these have none of the program's arrays.
_LIBRARIES = sys.stdlib_module_names | {
    "asyncaccel",
    "numpy",
    "scipy",
    "cupy",
    "cupyx",
    "torch",
    "jax",
}


class _Kind(Enum):
    EMPTY = auto()
    ARRAY = auto()
    FUNCTION = auto()
    TASK = auto()
    OBJECT = auto()
    UNSEARCHABLE = auto()


class _PastLimit(Exception):
    pass


class Found(NamedTuple):
    #: With the `Declared`s.
    arrays: list[Any]
    #: False if there may be others.
    is_complete: bool
    #: For the id of each object on the way, those that led to it.
    parents: dict[int, list[object]]

    def holders_of(self, arrays: Iterable[object]) -> list[object]:
        """The objects through which they were reached, in which others could take their place."""
        seen: dict[int, object] = {}
        stack = list(arrays)
        while stack:
            for parent in self.parents.get(id(stack.pop()), ()):
                if id(parent) not in seen:
                    seen[id(parent)] = parent
                    stack.append(parent)
        return [each for each in seen.values() if not issubclass(type(each), _FIXED)]


def arrays_reached(roots: Iterable[object], named_only: bool, limit: int) -> Found:
    """With `named_only`, an attribute counts only if some code on the way may name it."""
    return _Search(named_only, limit).run(roots)


class _Search:
    def __init__(self, named_only: bool, limit: int) -> None:
        self._named_only, self._room = named_only, limit
        self._stack: list[Any] = []
        self._parents: dict[int, list[object]] = {}
        self._names = set(_IMPLICIT_NAMES)
        #: Some code chooses attributes at run time, so it may use any.
        self._names_all = False
        #: What counts as soon as some code is found to use its name.
        self._unnamed: defaultdict[str, list[object]] = defaultdict(list)
        self._classes: set[type] = set()

    def run(self, roots: Iterable[object]) -> Found:
        found: list[Any] = []
        seen: dict[int, object] = {}  # keeps them alive, so that no id is used twice
        is_complete = True
        self._stack += roots
        try:
            while self._stack:
                value = self._stack.pop()
                its_class: type = type(value)
                if id(value) in seen or (kind := _kind_of(its_class)) is _Kind.EMPTY:
                    continue
                seen[id(value)] = value
                if kind is _Kind.FUNCTION:
                    self._enter_function(value)
                elif kind is _Kind.TASK:
                    self._enter_task(value)
                elif kind is _Kind.UNSEARCHABLE:
                    is_complete = False
                elif kind is _Kind.ARRAY or has_buffer(value):
                    found.append(value)
                    self._enter_array(value)
                else:
                    self._enter_object(value, found)
        except _PastLimit:
            is_complete = False
        return Found(found, is_complete, self._parents)

    def _spend(self, count: int) -> None:
        if count > self._room:
            raise _PastLimit
        self._room -= count

    def _push(self, values: list[Any], holder: object = None) -> None:
        self._spend(len(values))
        if not PLAIN.issuperset(map(type, values)):
            self._stack += values
            for value in values if holder is not None and not self._named_only else ():
                self._parents.setdefault(id(value), []).append(holder)

    def _push_if_named(self, members: dict[str, Any]) -> None:
        for name, value in members.items():
            if name in self._names or self._names_all:
                self._push([value])
            else:
                self._unnamed[name].append(value)

    def _enter_function(self, function: FunctionType) -> None:
        defaults = function.__defaults__, function.__kwdefaults__
        self._push(
            [*(function.__closure__ or ()), *filter(None, (*defaults, vars(function)))], function
        )
        scope = function.__globals__
        if not _is_library(scope.get("__name__")):
            global_names, names = _names_in(function.__code__)
            for name in global_names:
                its_class: type = type(value := scope.get(name))
                if _kind_of(its_class) is not _Kind.EMPTY:
                    # The holder is the name, which is interned. With the module's dict in its
                    # place, all functions of a module that use any global array would conflict.
                    self._push([value], name)
            self._names |= names
            self._names_all |= not names.isdisjoint(_REFLECTION)
            for name in list(self._unnamed) if self._names_all else self._unnamed.keys() & names:
                self._push(self._unnamed.pop(name))

    def _enter_task(self, task: Any) -> None:
        facts = info(task)
        if facts.is_resolved and facts.failure is None:
            self._push([facts.value])
        elif not facts.is_resolved and facts.operation is not None:
            self._push(list(facts.operation.result_arrays()))

    def _enter_array(self, array: Any) -> None:
        # Not all that it refers to: a view's base is the whole array, and two functions that have
        # different rows of that would conflict.
        if attributes := _attributes(array):
            self._push_if_named(attributes)
        if issubclass(type(array), np.ndarray) and array.dtype.kind == "O":
            self._spend(array.size)
            self._stack += np.asarray(array).flat

    def _enter_object(self, value: Any, found: list[Any]) -> None:
        kind = type(value)
        if kind in _CONTAINERS:
            if len(value) > self._room:  # before any time goes into listing them
                raise _PastLimit
            return self._push(gc.get_referents(value), value)
        if kind is np.flatiter:
            return self._push([value.base])
        if issubclass(kind, weakref.ref):
            return self._push([weakref.ref.__call__(value)])
        attributes = _attributes(value)
        if not attributes.keys().isdisjoint(PROTOCOLS):
            found.append(value)
        if kind not in self._classes:
            self._classes.add(kind)
            for base in kind.__mro__:
                if not _is_library(base.__module__):
                    self._push_if_named(dict(vars(base)))
        referents = gc.get_referents(value)
        if self._named_only and attributes:
            self._spend(len(attributes))
            self._push_if_named(attributes)
            listed = {id(object.__getattribute__(value, "__dict__")), *map(id, attributes.values())}
            referents = [each for each in referents if id(each) not in listed]
        return self._push(referents, value)


def _attributes(value: object) -> dict[str, Any]:
    if not type(value).__dictoffset__:
        return {}
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


@lru_cache(maxsize=1024)
def _kind_of(kind: type) -> _Kind:
    if kind is FunctionType:
        return _Kind.FUNCTION
    if issubclass(kind, TaskState):
        return _Kind.TASK
    if issubclass(kind, Declared | np.void):  # a record is a view of its array
        return _Kind.ARRAY
    if issubclass(kind, _EMPTY_CLASSES) or kind in PLAIN:
        return _Kind.EMPTY
    if any(name in vars(base) for base in kind.__mro__ for name in PROTOCOLS):
        return _Kind.ARRAY
    module = f"{kind.__module__}."
    if module.startswith(_NATIVE_CONTAINERS) or issubclass(kind, weakref.ProxyTypes):
        return _Kind.UNSEARCHABLE
    if module.startswith(_COORDINATING) and not module.startswith(_SHARED_MEMORY):
        return _Kind.EMPTY
    return _Kind.OBJECT


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that it reads, and all its names and strings, with those of inner functions."""
    loads = (each for each in dis.get_instructions(code) if each.opname in _GLOBAL_LOADS)
    global_names = {each.argval for each in loads}
    names = {*code.co_names, *(each for each in code.co_consts if type(each) is str)}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            inner_globals, inner_names = _names_in(inner)
            global_names |= inner_globals
            names |= inner_names
    return frozenset(global_names), frozenset(names)


_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
