"""The decorators and built-in functions that kernels are written with.

The built-ins' bodies here are what runs when a function is called from plain Python;
compiled code uses their counterparts in `codegen`.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

P = ParamSpec("P")
R = TypeVar("R")

_NOT_PLAIN = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS

_updating = threading.Lock()


class Marked:
    """A Python function that is compiled, on demand, for whichever device needs it."""

    def __init__(self, py_func: Callable[..., Any], decorator: str) -> None:
        if not isinstance(py_func, FunctionType):
            raise TypeError(
                f"@{decorator} needs a plain Python function, not {py_func!r}; "
                "remove any other decorator from it"
            )
        self.py_func = py_func
        self.name = py_func.__name__
        code = py_func.__code__
        if code.co_flags & _NOT_PLAIN:
            raise TypeError(
                f"@{decorator} cannot compile {self.name!r}, which is a coroutine or generator; "
                "write it with a plain `def` and `return`"
            )
        if code.co_flags & _VARIADIC or code.co_kwonlyargcount:
            raise TypeError(
                f"@{decorator} cannot compile {self.name!r}, which has *args, **kwargs or "
                "keyword-only parameters; name each parameter, or pass a tuple"
            )
        for attribute in functools.WRAPPER_ASSIGNMENTS:
            setattr(self, attribute, getattr(py_func, attribute))
        self.__wrapped__ = py_func

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.py_func.__qualname__}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name, like a function; or else as a new one, if its function can be pickled."""
        found: object = sys.modules.get(self.py_func.__module__)
        for name in self.py_func.__qualname__.split("."):
            found = getattr(found, name, None)
        return self.py_func.__qualname__ if found is self else (type(self), self._arguments())

    def _arguments(self) -> tuple[Any, ...]:
        return (self.py_func,)


class Function(Marked, Generic[P, R]):
    """A helper that kernels may call. Called from Python, it runs as ordinary Python."""

    def __init__(self, py_func: Callable[P, R]) -> None:
        super().__init__(py_func, "aa.function")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self.py_func(*args, **kwargs)
        return result


class Kernel(Marked):
    """The body of a parallel loop, for `Queue.launch` and `Queue.launch_reduce`."""

    def __init__(self, py_func: Callable[..., Any], boundscheck: bool = True) -> None:
        super().__init__(py_func, "aa.kernel")
        if not isinstance(boundscheck, bool):
            raise TypeError(f"boundscheck must be True or False, not {boundscheck!r}")
        self.boundscheck = boundscheck
        if not self.py_func.__code__.co_argcount:
            raise TypeError(
                f"kernel {self.name!r} has no parameters; its first must be the index, "
                f"as in `def {self.name}(i, x)`"
            )
        # Filled by `source` and the backends, and kept here so that they go away with the kernel.
        self.captures: dict[Hashable, Any] = {}
        self.sources: dict[Hashable, Any] = {}
        self.templates: dict[Hashable, Any] = {}
        self.first_values: dict[Hashable, str] = {}
        self.needed_as_constants: set[Hashable] = set()

    def _arguments(self) -> tuple[Any, ...]:
        return self.py_func, self.boundscheck

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"kernel {self.name!r} cannot be called directly; use "
            f"`queue.launch({self.name}, extent, ...)`, or `{self.name}.py_func(index, ...)` "
            "to run one index as plain Python"
        )


@overload
def kernel(py_func: Callable[..., Any], *, boundscheck: bool = True) -> Kernel: ...
@overload
def kernel(*, boundscheck: bool = True) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    py_func: Callable[..., Any] | None = None, *, boundscheck: bool = True
) -> Kernel | Callable[[Callable[..., Any]], Kernel]:
    """Mark a function as a kernel for every backend.

    Its first parameter is the index: an int, or a tuple for an N-D extent. The others are
    scalars, arrays and tuples of those. It is compiled at its first launch with each
    combination of argument types. Globals and closure values count as further arguments.

    An index outside its array raises `IndexError`. `@aa.kernel(boundscheck=False)` leaves that
    test out, also in the functions that it calls; such an index then corrupts memory.
    """
    if py_func is None:
        return functools.partial(Kernel, boundscheck=boundscheck)
    return Kernel(py_func, boundscheck)


def function(py_func: Callable[P, R]) -> Function[P, R]:
    """Mark a function so that kernels, and other such functions, may call it."""
    return Function(py_func)


def atomic_add(array: Any, index: int | tuple[int, ...], value: Any) -> Any:
    """Add `value` to `array[index]` in one indivisible step, and give the old value."""
    return _update(array, index, np.add, value)


def atomic_min(array: Any, index: int | tuple[int, ...], value: Any) -> Any:
    """Lower `array[index]` to `value` in one indivisible step, and give the old value."""
    return _update(array, index, np.minimum, value)


def atomic_max(array: Any, index: int | tuple[int, ...], value: Any) -> Any:
    """Raise `array[index]` to `value` in one indivisible step, and give the old value."""
    return _update(array, index, np.maximum, value)


def atomic_cas(array: Any, index: int | tuple[int, ...], expected: Any, value: Any) -> Any:
    """Store `value` if `array[index]` is `expected`, in one indivisible step; give the old value.

    The array holds 32- or 64-bit integers.
    """
    expected, value = (np.asarray(each).astype(array.dtype) for each in (expected, value))
    return _update(array, index, lambda old, new: new if old == expected else old, value)


def _update(
    array: Any, index: int | tuple[int, ...], combine: Callable[..., Any], value: Any
) -> Any:
    with _updating:  # Several queues may be interpreting kernels.
        old = array[index]
        array[index] = combine(old, value)
    return old


def local_array(shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """A small array of zeros, private to one index. `shape` must be a compile-time constant.

    It lives until the function that made it returns, so it may be passed on but not returned.
    """
    return np.zeros(shape, dtype)


ATOMICS = (atomic_add, atomic_min, atomic_max, atomic_cas)
