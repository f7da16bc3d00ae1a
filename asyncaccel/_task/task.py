"""The handle on a piece of submitted work."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import os
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, TypeVar, cast

from .. import _native
from .._errors import Error, TaskCancelled
from . import callers, graph
from .handle import Handle
from .loops import attach_running_loop, call_on_loop, note_await, running_loop, until_resolved
from .protocols import current_rank
from .waiting import block_on

T_co = TypeVar("T_co", covariant=True)
Future: TypeAlias = "asyncio.Future[Any] | concurrent.futures.Future[Any]"
After: TypeAlias = "Task[Any] | Future | Iterable[Task[Any] | Future | None] | None"


class Task(_native.TaskState, Handle, Generic[T_co]):
    """Work that has been submitted. It runs whether or not it is awaited.

    Any number of coroutines and threads may wait for it, on any loop. Cancelling an await stops
    the waiting, not the work.
    """

    # The methods that raise the task's exception drop `self` on the way out. Their frames are in
    # its traceback, and that cycle would keep the task's arrays until the collector runs.

    __slots__ = ()

    if TYPE_CHECKING:  # it is compiled, and calls `_await` unless there is nothing to wait for

        def __await__(self) -> Generator[Any, None, T_co]: ...

    def _await(self, spun_in_vain: bool) -> Generator[Any, None, T_co]:
        yield from until_resolved(self, spun_in_vain)
        try:
            return _native.result_of(self)
        finally:
            del self

    def wait(self, timeout: float | None = None) -> T_co:
        """Block until the task has ended and give its result. Needs no event loop.

        Raises `TimeoutError` after `timeout` seconds, and `Error` if the task needs this thread.
        """
        _native.check_real(self)
        block_on(self, timeout)
        try:
            return _native.result_of(self)
        finally:
            del self

    def done(self) -> bool:
        """Whether the task has a result or an exception."""
        return _native.is_done(self)

    def result(self) -> T_co:
        """Give the result or raise the exception; `asyncio.InvalidStateError` while pending."""
        try:
            return _native.result_of(self)
        finally:
            del self

    def exception(self) -> BaseException | None:
        """Give the exception, which is then seen; `asyncio.InvalidStateError` while pending."""
        return _native.exception_of(self)

    def cancel(self) -> bool:
        """Withdraw the task if its backend does not have it yet, and say whether that worked.

        It then raises `TaskCancelled`, and what depends on it is skipped. A collective or an
        exchange is never withdrawn, because its peers count on it.
        """
        with graph.lock:
            facts = graph.info(self)
            is_with_backend = facts.state == graph.State.ISSUED and not facts.may_wait_for_peer
            if is_with_backend or not facts.operation.cancellable:
                return False
            return graph.withdraw([self], f"{graph.describe(self)} was cancelled") > 0

    def cancelled(self) -> bool:
        """Whether the task was withdrawn."""
        facts = graph.info(self)
        return facts.failure is not None and isinstance(facts.value, TaskCancelled)

    @property
    def name(self) -> str:
        """The `name=` it was given, or else that of its kernel, function or kind."""
        return _native.name_of(self)

    @property
    def elapsed(self) -> float:
        """The seconds that it ran for on its device. Needs `timed=True`."""
        started, ended = _times_of(self)
        return ended - started

    def as_future(self) -> asyncio.Future[T_co]:
        """An asyncio future of the running loop, for code that takes nothing else.

        Cancelling it is like cancelling an await. A failure counts as seen once the future has it.
        """
        _native.check_real(self)
        loop = _driving_loop("as_future")
        future: asyncio.Future[T_co] = loop.create_future()

        def deliver() -> None:
            if not future.done():
                facts = graph.info(self)
                error = self.exception() if facts.is_resolved else callers.given_up(self)
                future.set_result(facts.value) if error is None else future.set_exception(error)

        wake = partial(call_on_loop, loop, deliver)
        if callers.add_waiter(self, wake):
            note_await(future, self)
            future.add_done_callback(lambda _: graph.remove_waiter(self, wake, cancelled=True))
        else:
            deliver()
        return future

    def add_done_callback(
        self, fn: Callable[[Self], object], *, context: contextvars.Context | None = None
    ) -> None:
        """Have the running asyncio loop call `fn(task)` once the task has ended, as for a Future.

        So `asyncio.wait` takes Tasks. A failure is seen only if somebody asks for it.
        """
        _native.check_real(self)
        loop = _driving_loop("add_done_callback")
        if not callable(fn):
            raise TypeError(f"add_done_callback takes a function of the task, not {fn!r}")
        context = contextvars.copy_context() if context is None else context
        callback = _DoneCallback(self, fn, loop, context)
        if not graph.add_waiter(self, callback):
            callback()

    def remove_done_callback(self, fn: Callable[[Self], object]) -> int:
        """Take back the callbacks that equal `fn` and are not due yet, and give their number."""
        with graph.lock:
            waiters = graph.info(self).waiters
            found = [each for each in waiters if isinstance(each, _DoneCallback) and each.fn == fn]
            for callback in found:
                graph.remove_waiter(self, callback, cancelled=False)
        return len(found)

    def __repr__(self) -> str:
        facts = graph.info(self)
        if not facts.is_resolved:
            state = "waiting" if facts.state == graph.State.HELD else "started"
        else:
            state = "done" if facts.failure is None else f"raised {type(facts.value).__name__}"
        return f"<Task {self.name!r} on {facts.group.description}: {state}>"


_native.configure(Task, os.path.dirname(os.path.dirname(__file__)) + os.sep, current_rank)


@dataclass(eq=False, slots=True)
class _DoneCallback:
    task: Task[Any]
    fn: Callable[[Any], object]
    loop: asyncio.AbstractEventLoop
    context: contextvars.Context

    def __call__(self) -> None:
        loop = self.loop
        schedule = loop.call_soon if running_loop() is loop else loop.call_soon_threadsafe
        with suppress(RuntimeError):  # the loop is closed
            schedule(self._run, context=self.context)

    def _run(self) -> None:
        self.task.done()  # observers must hear that the program knows
        self.fn(self.task)


def _driving_loop(method: str) -> asyncio.AbstractEventLoop:
    if (driver := attach_running_loop()) is None:
        raise RuntimeError(
            f"{method} needs a running asyncio loop; elsewhere, await the task or call its wait"
        )
    return driver.loop


def _times_of(task: Task[Any]) -> tuple[float, float]:
    _native.check_real(task)
    if not graph.info(task).is_timed:
        raise Error(f"{graph.describe(task)} was not timed; submit it with timed=True")
    task.result()
    return cast(tuple[float, float], graph.info(task).times)


def elapsed(start: Task[Any], end: Task[Any]) -> float:
    """The seconds between the ends of two finished tasks of one device, both with `timed=True`."""
    devices = [getattr(graph.info(task).executor, "device", None) for task in (start, end)]
    if devices[0] is not devices[1]:
        raise TypeError(
            f"tasks {start.name!r} and {end.name!r} ran on {devices[0]} and {devices[1]}, "
            "whose clocks differ; time markers on one device instead"
        )
    return _times_of(end)[1] - _times_of(start)[1]
