"""The thread that makes progress when no event loop and no blocked thread does."""

from __future__ import annotations

import _thread
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic

from .. import _native
from . import graph, loops, waiting
from .threads import host_threads, no_thread

#: Even beside a running loop it looks in this often, to release the arguments of tasks that nobody
#: awaits and to cover for a loop that is stuck in a long callback.
_TICK_SECONDS = 0.01
#: It parks after this many ticks without tasks. Waking it costs more than a task does.
_TICKS_BEFORE_PARKING = 10


class ProgressThread:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        #: Called at each tick with the graph's lock held, for what sends no notification.
        self.checks: dict[Callable[[], None], None] = {}
        #: Objects whose destructor may block, to be dropped on a host thread at the next tick.
        self.deferred_frees: deque[object] = deque()
        #: Whatever needs its checks to go on, even without tasks.
        self._wakeful: set[object] = set()
        self._has_started = False
        self._has_ended = threading.Event()
        self._woken = threading.Event()
        self._stopping = False
        _native.call_when_busy(self._wake)
        loops.on_trio_wait = self._woken.set

    def _wake(self) -> None:
        _native.defer_signals()
        if not self._has_started:
            try:
                # `Thread.start` waits for the new thread, where a destructor may need our lock.
                _thread.start_new_thread(self._run, ())
            except RuntimeError as error:
                raise no_thread(error) from error
            self._has_started = True
        _native.call_when_busy(None)
        self._woken.set()

    def free_soon(self) -> None:
        """See to `deferred_frees`, even if there is no task."""
        with graph.lock:
            if self.deferred_frees and graph.is_parked() and not graph.is_closed():
                self._wake()

    def stay_awake(self, reason: object) -> None:
        """Until `may_sleep`. The lock must be held."""
        self._wakeful.add(reason)
        if graph.is_parked() and not graph.is_closed():
            self._wake()

    def may_sleep(self, reason: object) -> None:
        self._wakeful.discard(reason)

    def _run(self) -> None:
        try:
            self._serve()
        finally:
            self._has_ended.set()

    def _serve(self) -> None:
        quiet_ticks, next_tick = 0, 0.0
        while not self._stopping:
            notifications = _native.notifications()
            graph.progress()
            if (now := monotonic()) >= next_tick:
                next_tick = now + _TICK_SECONDS / 2
                _native.defer_signals()  # the program may have set another handler
            with graph.lock:
                self._woken.clear()
                self._run_checks()
                is_busy = graph.busy or self._wakeful or _native.poll_delay() is not None
                quiet_ticks = 0 if is_busy else quiet_ticks + 1
                parking = quiet_ticks > _TICKS_BEFORE_PARKING and not self._stopping
                if parking:
                    quiet_ticks = 0
                    _native.restore_signals()
                    _native.call_when_busy(self._wake)
            if parking:
                self._woken.wait()
            elif waiting.blocked or loops.are_driving():
                self._woken.wait(_TICK_SECONDS)
            else:
                waiting.rest(notifications, _TICK_SECONDS)

    def _run_checks(self) -> None:
        for check in tuple(self.checks):
            check()
        if frees := self.deferred_frees:
            objects = [frees.popleft() for _ in range(len(frees))]
            host_threads.run(
                object(), objects.clear, lambda _: frees.extend(objects), is_urgent=False
            )
        host_threads.dispatch()  # the system may have threads again

    def stop(self) -> None:
        with graph.lock:
            self._stopping = True
            self._woken.set()
        _native.notify()
        if self._has_started:
            self._has_ended.wait()


progress_thread = ProgressThread()
