"""Awaiting a task, and letting an event loop drive `progress`."""

from __future__ import annotations

import asyncio
import sys
import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from time import monotonic, thread_time
from typing import TYPE_CHECKING, Any

from .. import _native
from . import callers, graph
from .threads import host_threads
from .waiting import WouldDeadlock, refuse_to_await

if TYPE_CHECKING:
    from .task import Task

#: Awaits that end without suspending may hold up one turn of the loop for this long.
_TURN_SECONDS = 300e-6
#: Once that is used up, each further coroutine of the turn still gets this long.
_LATECOMER_SECONDS = 50e-6
_BUSY_CHECK_INTERVAL = 0.002
_IDLE_CHECK_INTERVAL = 0.02
_GIL_HANDOVER_SECONDS = 100e-6


def running_loop() -> asyncio.AbstractEventLoop | None:
    """The asyncio loop that runs the calling code, if it is not trio that does."""
    loop = asyncio._get_running_loop()
    if loop is None or not in_trio_task():
        return loop
    # Both are running: one inside the other, or trio as asyncio's guest. Whichever started later
    # has set the hooks for async generators, and runs the caller.
    innermost = getattr(sys.get_asyncgen_hooks().firstiter, "__self__", None)
    return loop if innermost is loop else None


def in_trio_task() -> bool:
    lowlevel = sys.modules.get("trio.lowlevel")
    return lowlevel is not None and bool(lowlevel.in_trio_task())


class _Driver:
    """Calls `progress` on one asyncio loop at each notification, and while there is polling.

    Only its loop keeps it alive, so a loop that is dropped without being closed is collected.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        #: When the current turn's awaits must start to yield; None before the turn's first await.
        self.turn_ends: float | None = None
        self.last_awaiter = 0
        self._next_poll: asyncio.Handle | None = None
        self._polls_next_turn = False
        self._next_check: asyncio.Handle | None = None
        loop.add_reader(_native.wakeup_descriptor(), self._wake)
        loop.call_soon(self._wake)

    def end_turn(self) -> None:
        self.turn_ends = None
        _native.end_turn_at(0.0)
        self.keep_polling()

    def _wake(self) -> None:
        _native.clear_wakeup()
        graph.progress()
        self.keep_polling()
        if host_threads.running and self._next_check is None:
            self._check_busy_later(_BUSY_CHECK_INTERVAL)

    def keep_polling(self) -> None:
        delay = _native.poll_delay()
        if delay == 0 and not self._polls_next_turn:
            if self._next_poll is not None:
                self._next_poll.cancel()
            self._next_poll, self._polls_next_turn = self.loop.call_soon(self._poll), True
        elif delay and self._next_poll is None:
            self._next_poll = self.loop.call_later(delay, self._poll)

    def _poll(self) -> None:
        self._next_poll, self._polls_next_turn = None, False
        graph.progress()
        self.keep_polling()
        if self._polls_next_turn:
            _native.pause_between_polls()

    def _check_busy_later(self, delay: float) -> None:
        self._next_check = self.loop.call_later(delay, self._share_gil, monotonic(), thread_time())

    def _share_gil(self, since: float, used_before: float) -> None:
        # A loop that never sleeps drops the GIL at each turn, too briefly for a waiting thread to
        # take it, yet often enough to keep that thread from ever demanding it.
        self._next_check = None
        if host_threads.running:
            busy = thread_time() - used_before > (monotonic() - since) / 4
            if busy:
                _native.wait_for_notification(_native.notifications(), _GIL_HANDOVER_SECONDS)
            self._check_busy_later(_BUSY_CHECK_INTERVAL if busy else _IDLE_CHECK_INTERVAL)


#: By the id of each one's loop, which cannot be reused while the driver lives.
drivers: weakref.WeakValueDictionary[int, _Driver] = weakref.WeakValueDictionary()
#: What wakes each trio task that is awaiting. The progress thread serves those.
_trio_waits: set[object] = set()
on_trio_wait: Callable[[], object] = bool


def are_driving() -> bool:
    """Whether event loops see to all that their coroutines are waiting for."""
    alive = (reference() for reference in drivers.valuerefs())
    return not _trio_waits and any(driver and driver.loop.is_running() for driver in alive)


def attach_running_loop() -> _Driver | None:
    """Have this thread's asyncio loop, if it has one, drive progress from now on."""
    if (loop := running_loop()) is None:
        return None
    if (driver := drivers.get(id(loop))) is None:
        driver = drivers[id(loop)] = _Driver(loop)
    return driver


def call_on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Call `callback` on the loop's thread, unless the loop is closed."""
    if running_loop() is loop:
        callback()
    else:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(callback)


def _ends_this_turn(task: Task[Any], driver: _Driver, spun_in_vain: bool) -> bool:
    """Spin briefly if the loop can spare the time; true if the await need not suspend."""
    now = monotonic()
    if driver.turn_ends is None:
        driver.turn_ends = now + _TURN_SECONDS
        _native.end_turn_at(driver.turn_ends, may_spin=True)
        driver.loop.call_soon(driver.end_turn)
    if now >= driver.turn_ends:
        # The budget was used up by others if this coroutine did not make the last await too.
        previous, driver.last_awaiter = driver.last_awaiter, id(asyncio.current_task(driver.loop))
        if previous != driver.last_awaiter:
            _native.end_turn_at(now + _LATECOMER_SECONDS)
            return graph.info(task).is_resolved
        if driver.turn_ends and not spun_in_vain and not graph.info(task).is_resolved:
            driver.turn_ends = 0.0
            _native.spin_on(task)  # a bare yield costs less than being woken
        return False
    if not spun_in_vain and _native.spin_on(task):
        return True
    driver.turn_ends = 0.0  # one spin in vain is enough for a turn
    _native.end_turn_at(0.0)
    return False


#: The running `async def` host tasks, by the `coroutine_id` that each runs under.
host_coroutines: dict[int, Task[Any]] = {}
#: While any of those runs, the futures that stand for tasks. `deadlocks.py` follows them.
awaited: weakref.WeakKeyDictionary[asyncio.Future[Any], Task[Any]] = weakref.WeakKeyDictionary()


def note_await(future: asyncio.Future[Any], task: Task[Any]) -> None:
    if host_coroutines:
        awaited[future] = task
        future.add_done_callback(awaited.pop)


def coroutine_id() -> int:
    """Tells the calling asyncio or trio task from all others that are alive."""
    if running_loop():
        return id(asyncio.current_task())
    return id(sys.modules["trio.lowlevel"].current_task())


def until_resolved(task: Task[Any], spun_in_vain: bool) -> Generator[Any, None, None]:
    driver = attach_running_loop()
    if driver is not None and _ends_this_turn(task, driver, spun_in_vain):
        return
    if driver is None and not in_trio_task():
        raise RuntimeError("a Task is awaited on asyncio or trio; elsewhere, call its wait")
    # Only a host task's own coroutine is refused. One that it has started may await the host task
    # without a deadlock, as the host task need not wait for it.
    if host_coroutines and (caller := host_coroutines.get(coroutine_id())):
        refuse_to_await(task, caller)
    if driver is None:
        yield from _until_resolved_on_trio(task).__await__()
        return
    facts = graph.info(task)
    if not facts.is_resolved:
        graph.progress()
    future = None if facts.is_resolved else driver.loop.create_future()
    if future is not None:
        wake = partial(call_on_loop, driver.loop, partial(_release, future))
        if callers.add_waiter(task, wake):
            note_await(future, task)
            try:
                yield from future.__await__()
            except WouldDeadlock:
                graph.remove_waiter(task, wake, cancelled=False)
                raise
            except asyncio.CancelledError:
                graph.remove_waiter(task, wake, cancelled=True)
                raise
            return _give_up_if_pending(task, wake)
    yield  # as in asyncio.sleep(0)


def _give_up_if_pending(task: Task[Any], wake: Callable[[], object]) -> None:
    if not graph.info(task).is_resolved:
        graph.remove_waiter(task, wake, cancelled=True)
        raise callers.given_up(task)


def _release(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def _until_resolved_on_trio(task: Task[Any]) -> None:
    import trio

    if _native.spin_on(task):
        await trio.lowlevel.checkpoint()
        return
    event, token = trio.Event(), trio.lowlevel.current_trio_token()

    def wake() -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(event.set)

    if callers.add_waiter(task, wake):
        _trio_waits.add(wake)
        if len(_trio_waits) == 1:
            on_trio_wait()
        try:
            await event.wait()
        except trio.Cancelled:
            graph.remove_waiter(task, wake, cancelled=True)
            raise
        finally:
            _trio_waits.discard(wake)
        _give_up_if_pending(task, wake)
