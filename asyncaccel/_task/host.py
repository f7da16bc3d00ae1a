"""Operations that run users' Python functions."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from .._array import Reach, reach_of, stand_in_for, undeclared
from .._errors import ClosedError, DependencyError, Error, TaskCancelled
from .._native import Context, Operation, Withdrawal
from . import callers, deadlocks, graph
from .current_device import call_on_device, device_current
from .failure import Failure
from .loops import call_on_loop, coroutine_id, host_coroutines, in_trio_task, running_loop
from .progress_thread import progress_thread
from .task import Task
from .threads import host_threads

#: A search for what a function may write has no safe answer to give up with: reading an array
#: too late is as wrong as reading it too early. So it goes much further than the Scheduler's.
_WRITERS_LIMIT = 1_000_000
_LOOP_CLOSED = "the event loop that submitted this task is closed"
_LOOP_CANCELLED = "its event loop cancelled the coroutine"


class HostCall(Operation):
    """Calls a function on a host thread. A Task among the arguments stands for its result."""

    _reach: Reach | None = None
    _holders: Sequence[Any] = ()

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...] = ()) -> None:
        self.function = function
        self.args = args
        self.context = contextvars.copy_context()
        #: A host task that submits another may well wait for it, and holds a thread meanwhile.
        self._is_nested = host_threads.is_current()

    @property
    def label(self) -> str:
        function = getattr(self.function, "func", self.function)
        return str(getattr(function, "__name__", type(function).__name__))

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        reach = self._search()
        return reach.reads, [*reach.writes, *self._holders]

    def holders(self) -> Sequence[Any]:
        self._search()
        return self._holders

    def new_arrays(self) -> Sequence[Any]:
        known = set(map(id, self._search().writes))
        return [each for each in reach_of(self.function, self.args).writes if id(each) not in known]

    def indirect_arrays(self) -> Sequence[Any]:
        return [*self._search().indirect, *self._holders]

    @property
    def has_unknown_accesses(self) -> bool:  # type: ignore[override]
        return not self._search().is_complete

    def _search(self) -> Reach:
        """Once, so that all who order the task agree; and not at all on a plain queue."""
        if self._reach is None:
            is_ours = self.is_copy  # and then `accesses` is overridden
            self._reach = reach_of(None, ()) if is_ours else reach_of(self.function, self.args)
            self._holders = [stand_in_for(each) for each in self._reach.holders]
        return self._reach

    def evident_writes(self) -> Sequence[Any]:
        if self.is_copy:
            return self.accesses()[1]
        return reach_of(self.function, self.args, named_only=True, limit=_WRITERS_LIMIT).writes

    def task_arguments(self) -> Sequence[Task[Any]]:
        return [arg for arg in self.args if isinstance(arg, Task)]

    def operands(self) -> Sequence[Any]:
        return ()  # the function gets its arguments as they are

    def on_this_loop(self) -> HostCall:
        """The same call, for the calling thread's event loop if it has one."""
        try:
            call = host_call(self.function, ())
        except Error:
            return self
        vars(call).update({**vars(self), **vars(call), "args": self.args})
        return call

    def arguments(self) -> list[Any]:
        return [
            graph.info(arg).value if isinstance(arg, Task) else undeclared(arg) for arg in self.args
        ]

    def start(self, task: Task[Any]) -> None:
        is_urgent = self._is_nested or graph.info(task).group.internal or self.is_copy
        run, refuse = partial(_run_on_this_thread, [task]), partial(_refuse, task)
        deadlocks.watch()
        host_threads.run(task, run, refuse, is_urgent=is_urgent)

    def call(self, task: Task[Any]) -> Any:
        """Runs on the host thread, without the lock."""
        with device_current(None if self.is_copy else _gpu_of(task)):
            result = self.context.copy().run(self.function, *self.arguments())
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(
                f"{self.label} returned a coroutine, which a thread cannot await; "
                "give queue.host_task the `async def` itself, followed by its arguments"
            )
        return result

    def returned(self, task: Task[Any], value: Any, error: BaseException | None) -> None:
        graph.finish(task, value) if error is None else graph.fail(task, error)

    def refused(self, task: Task[Any], error: Error) -> None:
        """Hear that there is no thread for it."""
        graph.fail(task, error)

    def withdraw(self, task: Task[Any], reason: str, abandon: bool) -> Withdrawal:
        if not graph.info(task).is_on_device and host_threads.withdraw(task):
            return Withdrawal.WHOLLY
        if abandon:
            callers.abandon(task)
        return Withdrawal.TOO_LATE

    def needs_this_thread(self, task: Task[Any], forever: bool) -> str | None:
        if callers.on_this_thread() is task:
            return "which is the caller; submit from it without waiting, or make it detached"
        return None


def _gpu_of(task: Task[Any]) -> Context | None:
    executor = graph.info(task).executor
    return None if executor is None else executor.backend.context


def _as_failure(task: Task[Any], error: BaseException) -> BaseException:
    """Something else's cancellation must not pass for this task's, which nobody would report."""
    if isinstance(error, TaskCancelled) and task not in callers.abandoned:
        failure = DependencyError("the function waited for a task that was cancelled")
    elif isinstance(error, asyncio.CancelledError):
        failure = DependencyError("the function waited for a future that was cancelled")
    else:
        return error
    failure.__cause__ = error
    return failure


def _run_on_this_thread(box: list[Task[Any]]) -> None:
    # This frame is in the traceback of a failure, so it must not keep the task or the exception.
    # And no local refers to the operation, whose arguments must be gone before waiters wake.
    task = callers.running[threading.get_ident()] = box.pop()
    value = error = None
    try:
        value = _call_of(task).call(task)
    except BaseException as raised:
        error = _as_failure(task, raised)
    del callers.running[threading.get_ident()]
    if not graph.is_closed():
        with graph.lock:
            _call_of(task).returned(task, value, error)
            graph.release((task, value, error))
            del task, value, error
    elif error and not isinstance(error, ClosedError) and not graph.info(task).group.internal:
        Failure(error, graph.describe(task)).log_if_unseen()


def _refuse(task: Task[Any], error: Error) -> None:
    # The thread keeps this until after waiters wake, so it must not be the operation's method.
    _call_of(task).refused(task, error)


def _call_of(task: Task[Any]) -> HostCall:
    operation = graph.info(task).operation
    assert isinstance(operation, HostCall)
    return operation


class _LoopCall(HostCall):
    """Awaits an `async def` on the loop that submitted it."""

    is_thread_bound = True

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        super().__init__(function, args)
        self.thread = threading.get_ident()

    def needs_this_thread(self, task: Task[Any], forever: bool) -> str | None:
        if threading.get_ident() == self.thread:
            return "which runs on this thread's event loop; use `await` or `async with` instead"
        return None

    def withdraw(self, task: Task[Any], reason: str, abandon: bool) -> Withdrawal:
        """As in a TaskGroup, it is cancelled when its block is left, and then waited for."""
        if abandon and task in _cancels and task not in callers.abandoned:
            callers.abandon(task)
            graph.after_unlock(_cancels[task])
        return Withdrawal.TOO_LATE


#: For each `async def` host task that has started, what cancels its coroutine from any thread.
_cancels: dict[Task[Any], Callable[[], object]] = {}


def _end_coroutine(task: Task[Any], value: Any, error: BaseException | None) -> None:
    with graph.lock:
        if _cancels.pop(task, None) is not None:
            _call_of(task).returned(task, value, error)


async def _await_call(task: Task[Any]) -> Any:
    callers.awaiting.set(weakref.ref(task))
    host_coroutines[key := coroutine_id()] = task
    try:
        return await call_on_device(
            _gpu_of(task), _call_of(task).function, *_call_of(task).arguments()
        )
    finally:
        host_coroutines.pop(key, None)


def _cancelled(task: Task[Any]) -> TaskCancelled:
    was_abandoned = task in callers.abandoned
    return TaskCancelled("its queue was left on an exception" if was_abandoned else _LOOP_CANCELLED)


class _AsyncioCall(_LoopCall):
    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        super().__init__(function, args)
        self.loop = asyncio.get_running_loop()

    def needs_this_thread(self, task: Task[Any], forever: bool) -> str | None:
        return None if self.loop.is_closed() else super().needs_this_thread(task, forever)

    def start(self, task: Task[Any]) -> None:
        loop, context = self.loop, self.context.copy()
        running: list[asyncio.Task[Any]] = []

        def ended(coroutine: asyncio.Task[Any]) -> None:
            with graph.lock:
                _on_asyncio.pop(task, None)
                deadlocks.coroutines.pop(task, None)
                running.clear()
                _end_coroutine(task, *_outcome_of(coroutine, task))

        def begin() -> None:
            # Not eager, even on a loop that prefers it: the lock may be held here.
            running.append(asyncio.Task(_await_call(task), loop=loop, context=context))
            running[0].add_done_callback(ended)
            deadlocks.coroutines[task] = running[0]

        def cancel() -> None:
            with suppress(RuntimeError):  # after `begin`, even if that is still on its way
                loop.call_soon_threadsafe(lambda: [each.cancel() for each in running])

        _cancels[task] = cancel
        _on_asyncio[task] = loop
        deadlocks.watch()
        progress_thread.checks[_fail_on_closed_loops] = None
        call_on_loop(loop, begin)


_on_asyncio: dict[Task[Any], asyncio.AbstractEventLoop] = {}


def _fail_on_closed_loops() -> None:
    """A loop that is closed tells none of its coroutines."""
    for task, loop in list(_on_asyncio.items()):
        if loop.is_closed():
            del _on_asyncio[task]
            deadlocks.coroutines.pop(task, None)
            _end_coroutine(task, None, ClosedError(_LOOP_CLOSED))
    if not _on_asyncio:
        del progress_thread.checks[_fail_on_closed_loops]


def _outcome_of(coroutine: asyncio.Task[Any], task: Task[Any]) -> tuple[Any, BaseException | None]:
    try:
        error = coroutine.exception()
    except asyncio.CancelledError as raised:
        return None, _cancelled(task) if coroutine.cancelling() else _as_failure(task, raised)
    return (coroutine.result(), None) if error is None else (None, _as_failure(task, error))


class _TrioCall(_LoopCall):
    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        super().__init__(function, args)
        if not in_trio_task():
            raise Error(
                f"{self.label} is an `async def`, and this thread has no event loop to run it on; "
                "submit it from a coroutine, or pass a plain function"
            )
        import trio

        self.token = trio.lowlevel.current_trio_token()

    def needs_this_thread(self, task: Task[Any], forever: bool) -> str | None:
        import trio

        with suppress(RuntimeError):  # trio has finished, or runs elsewhere
            if trio.lowlevel.current_trio_token() is self.token:
                return super().needs_this_thread(task, forever)
        return None

    def start(self, task: Task[Any]) -> None:
        import trio

        scope, token, context = trio.CancelScope(), self.token, self.context.copy()

        async def run(box: list[Task[Any]]) -> None:
            # A failure's traceback leads here, so as on a host thread nothing may be left behind.
            _end_coroutine(box[0], *await outcome(box.pop()))

        async def outcome(task: Task[Any]) -> tuple[Any, BaseException | None]:
            try:
                with scope, suppress(trio.Cancelled):  # by us, or as trio.run ends
                    return await _await_call(task), None
            except BaseException as raised:
                return None, _as_failure(task, raised)
            return None, _cancelled(task)

        def begin() -> None:
            try:
                trio.lowlevel.spawn_system_task(run, [task], name=task.name, context=context)
            except RuntimeError:  # its main task has ended
                _end_coroutine(task, None, ClosedError(_LOOP_CLOSED))

        def cancel() -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(scope.cancel)

        _cancels[task] = cancel
        try:
            token.run_sync_soon(begin)
        except trio.RunFinishedError:
            _end_coroutine(task, None, ClosedError(_LOOP_CLOSED))


def host_call(function: Callable[..., Any], args: tuple[Any, ...]) -> HostCall:
    if not is_async(function):
        return HostCall(function, args)
    return _AsyncioCall(function, args) if running_loop() else _TrioCall(function, args)


def is_async(function: object) -> bool:
    """Whether it is an `async def`, an object whose `__call__` is one, or a partial of either."""
    while isinstance(function, partial):
        function = function.func
    if type(function) is FunctionType and not vars(function):  # nothing has marked or wrapped it
        return bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
