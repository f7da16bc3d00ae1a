"""Python threads for whatever may block: host tasks, compiles, copies from pageable memory."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from .. import _native
from .._errors import Error
from .graph import after_unlock, lock

#: Host tasks may wait for each other, so the pool grows far before it makes one of them wait.
MAX_THREADS = 1024
#: All of those may be waiting for a compile, or for a host task of their own making. Such urgent
#: calls go first, and have so many more threads; beyond that, one whenever all others are blocked.
_URGENT_THREADS = 64
_RETIRE_SECONDS = 2.0


class _Call(NamedTuple):
    run: Callable[[], None]
    refuse: Callable[[Error], None]


class _Thread:
    __slots__ = ("call", "has_call")

    def __init__(self, call: _Call) -> None:
        self.call: _Call | None = call
        self.has_call = threading.Lock()


class HostThreads:
    """Daemon threads that start on demand and exit when idle. The graph's lock guards it.

    `ThreadPoolExecutor` will not do: its threads never exit, it has no way past its limit, and the
    interpreter waits for all its work even after Ctrl-C.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        #: A stack: taking turns would keep all threads of a burst alive under the lightest load.
        self._idle: dict[_Thread, None] = {}
        self._urgent: OrderedDict[Hashable, _Call] = OrderedDict()
        self._backlog: OrderedDict[Hashable, _Call] = OrderedDict()
        self._ids: set[int] = set()
        #: How many threads have a call, and how many of those are blocked in a wait for a task.
        self.running = self._blocked = 0

    @property
    def load(self) -> int:
        """How many calls are waiting or running."""
        return self.running + len(self._urgent) + len(self._backlog)

    def is_current(self) -> bool:
        """Whether the calling thread is one of these."""
        return threading.get_ident() in self._ids

    def run(
        self,
        key: Hashable,
        call: Callable[[], None],
        refuse: Callable[[Error], None],
        *,
        is_urgent: bool,
    ) -> None:
        """Run `call`, which must not raise. If it can never get a thread, call `refuse` instead."""
        (self._urgent if is_urgent else self._backlog)[key] = _Call(call, refuse)
        self.dispatch()

    def withdraw(self, key: Hashable) -> bool:
        """Take back a call that has no thread yet, and say whether it had none."""
        return (self._urgent.pop(key, None) or self._backlog.pop(key, None)) is not None

    def note_blocked(self, change: int) -> None:
        if self.is_current():
            with lock:
                self._blocked += change
                self.dispatch()

    @property
    def is_starved(self) -> bool:
        """Whether calls are waiting for a thread while every thread waits for a task."""
        return bool(self._backlog) and self._blocked == self.running

    def hurry(self, keys: Iterable[Hashable]) -> None:
        """Make these calls urgent if they have no thread yet."""
        for key in keys:
            if call := self._backlog.pop(key, None):
                self._urgent[key] = call
        self.dispatch()

    def dispatch(self) -> None:
        """Give threads to the calls that are waiting, as far as there are any."""
        while calls := self._due():
            if not self._idle:
                after_unlock(self._start_threads)
                return
            thread = self._idle.popitem()[0]
            thread.call = self._take(calls)[1]
            thread.has_call.release()

    def _due(self) -> OrderedDict[Hashable, _Call] | None:
        """The calls whose first is to get a thread now, if one is."""
        limit = MAX_THREADS + (_URGENT_THREADS if self._urgent else 0)
        return (self._urgent or self._backlog) if self.running < limit or self._is_stuck() else None

    def _is_stuck(self) -> bool:
        return self._blocked == self.running if self._urgent else not self.running

    def _take(self, calls: OrderedDict[Hashable, _Call]) -> tuple[Hashable, _Call]:
        self.running += 1
        if self.running == 1:
            # A loop that never sleeps would keep the GIL from this call; see `_Driver._share_gil`.
            _native.notify()
        return calls.popitem(last=False)

    def _start_threads(self) -> None:
        # Not under the lock: `start` waits for the new thread, on which the cycle collector may
        # first run a destructor that needs the lock.
        while True:
            with lock:
                if not (calls := self._due()):
                    return
                key, call = self._take(calls)
            thread = threading.Thread(None, self._serve, "asyncaccel-host", (_Thread(call),))
            thread.daemon = True
            try:
                thread.start()
            except (RuntimeError, MemoryError) as error:
                with lock:
                    self.running -= 1
                    calls[key] = call
                    calls.move_to_end(key, last=False)
                    if not self._is_stuck():  # a running call will end, and its thread takes this
                        return
                    calls.pop(key).refuse(no_thread(error))

    def _serve(self, thread: _Thread) -> None:
        self._ids.add(threading.get_ident())
        thread.has_call.acquire()
        while thread.call is not None:
            thread.call.run()
            thread.call = None
            with lock:
                self.running -= 1
                self._idle[thread] = None
                self.dispatch()
            if not thread.has_call.acquire(timeout=_RETIRE_SECONDS):
                with lock:
                    self._idle.pop(thread, None)
                    thread.has_call.acquire(blocking=False)  # a call may have come just now
                    if thread.call is None:
                        self._ids.discard(threading.get_ident())


def no_thread(cause: BaseException) -> Error:
    error = Error("the system refuses another thread; raise `ulimit -u` or `ulimit -v`")
    error.__cause__ = cause
    return error


host_threads = HostThreads()
