"""Small tools over anyio, for coroutines that work on behalf of others."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from math import inf
from types import TracebackType
from typing import TYPE_CHECKING, Generic, TypeVar

import anyio

from .._errors import DependencyError

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

T = TypeVar("T")

log = logging.getLogger("asyncaccel")


class Change:
    """Wakes those who wait for some state, to look at it again.

    Unlike a Condition it has no lock, so `notify` is a plain call.
    """

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        if (event := self._event) is not None:
            self._event = None
            event.set()

    def wait(self) -> Awaitable[None]:
        if self._event is None:
            self._event = anyio.Event()
        return self._event.wait()


class Outcome(Generic[T]):
    """A result or an exception, on its way to another coroutine."""

    __slots__ = ("_traceback", "_value", "error", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self.error: BaseException | None = None

    def set(self, value: T) -> None:
        self._value = value
        self.is_set = True

    def fail(self, error: BaseException) -> None:
        self.error, self.is_set = error, True
        # Several may raise one exception, and each would add its frames to the others'.
        self._traceback: TracebackType | None = error.__traceback__

    def take(self) -> T:
        """Give the result or raise, once."""
        if self.error is None:
            return self._value
        try:
            raise self.error.with_traceback(self._traceback)
        finally:
            self.forget_error()

    def forget_error(self) -> None:
        """Its frames refer to this, and that cycle would keep their arrays until a collection."""
        self.error = self._traceback = None


def as_failure(error: BaseException) -> BaseException:
    """What to pass on to another coroutine, which nothing has cancelled."""
    if not isinstance(error, anyio.get_cancelled_exc_class()):
        return error
    failure = DependencyError("the function waited for a future that was cancelled")
    failure.__cause__ = error
    return failure


def failures() -> tuple[type[BaseException], ...]:
    """What a background task catches of a user's function, unless it `is_cancelled` itself.

    Then it just returns. On asyncio, anyio leaves the exception of a cancelled task in a cycle,
    whose frames would keep a request's arrays until the collector runs.
    """
    return Exception, anyio.get_cancelled_exc_class()


def is_cancelled(error: BaseException) -> bool:
    """Whether it is the caller's own cancellation, and not that of a future which it awaited."""
    return not isinstance(error, Exception) and anyio.current_effective_deadline() == -inf


class Background:
    """Runs `main(group)` beside a `with` block, and calls `on_end` when it and its group are done.

    A task group around the block itself would wrap the block's exception in an ExceptionGroup. And
    to stop it would cancel the block's own task too, which on asyncio can swallow a deadline that
    comes in the same turn. So the outer group here only waits, and the inner scope is cancelled.
    """

    def __init__(self, main: Callable[[TaskGroup], Awaitable[None]], on_end: Callable[[], None]):
        self._main, self._on_end = main, on_end
        self._scope, self._outer = anyio.CancelScope(), anyio.create_task_group()

    async def start(self) -> None:
        await self._outer.__aenter__()
        self._outer.start_soon(self._run)

    async def _run(self) -> None:
        try:
            with self._scope:
                async with anyio.create_task_group() as group:
                    await self._main(group)
        finally:
            self._on_end()

    async def finish(self) -> None:
        """Wait for its end. A cancellation stops it, and is raised only after that end."""
        try:
            await self._outer.__aexit__(None, None, None)
        finally:
            self._on_end()
            del self._main, self._on_end  # they are methods of whatever has this object

    async def stop(self) -> None:
        self._scope.cancel()
        self._outer.cancel_scope.shield = True  # the block's exception must not be replaced
        await self.finish()
