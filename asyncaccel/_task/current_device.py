"""Making a queue's GPU the current device of the functions that are run for that queue.

CUDA keeps the current device for each thread, and starts at GPU 0. Left at that, `cupy.zeros(n)` in
a host task of `cuda:1` would allocate on GPU 0, and make a context there.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from .._native import Context, CurrentContext

T = TypeVar("T")


def device_current(gpu: Context | None) -> AbstractContextManager[None]:
    """For a block without an await."""
    return nullcontext() if gpu is None else CurrentContext(gpu)


def call_on_device(
    gpu: Context | None, function: Callable[..., Awaitable[T]], *args: object
) -> Awaitable[T]:
    """`function(*args)`, with the device current for it, but not for others while it awaits."""
    if gpu is None:
        return function(*args)
    return _Resumed(_awaited(function, args).__await__(), CurrentContext(gpu))


async def _awaited(function: Callable[..., Awaitable[T]], args: tuple[object, ...]) -> T:
    return await function(*args)


class _Resumed(Generator[Any, Any, T]):
    """Enters `current` each time that a coroutine is resumed, and leaves it when that suspends."""

    def __init__(
        self, coroutine: Generator[Any, Any, T], current: AbstractContextManager[None]
    ) -> None:
        self._coroutine, self._current = coroutine, current

    def __await__(self) -> Generator[Any, Any, T]:
        return self

    # These frames are in the traceback of an exception that they pass in, as trio does by `send`.
    # Keeping it would make a cycle, which would hold the coroutine's arrays.

    def send(self, value: Any) -> Any:
        try:
            with self._current:
                return self._coroutine.send(value)
        finally:
            del value

    def throw(self, *exception: Any) -> Any:
        try:
            with self._current:
                return self._coroutine.throw(*exception)
        finally:
            del exception

    def close(self) -> None:
        with self._current:
            self._coroutine.close()
