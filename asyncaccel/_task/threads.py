"""Python threads for whatever may block: host tasks, compiles, copies from pageable memory."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic

from .. import _native

#: Host tasks may wait for each other, so the pool grows far before it makes one of them wait.
MAX_THREADS = 1024
_RETIRE_SECONDS = 2.0


class HostThreads:
    """Daemon threads that start on demand and exit when idle.

    `ThreadPoolExecutor` will not do: the interpreter waits for all its work before exiting.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._calls: deque[Callable[[], None]] = deque()
        self._threads: set[threading.Thread] = set()
        self._stopping = False
        #: Calls that are waiting or running.
        self.load = 0

    def run(self, call: Callable[[], None]) -> None:
        """Run `call`, which must not raise, on one of the threads."""
        with self._changed:
            if len(self._threads) <= self.load < MAX_THREADS:
                thread = threading.Thread(target=self._serve, name="asyncaccel-host", daemon=True)
                thread.start()
                self._threads.add(thread)
            self._calls.append(call)
            self.load += 1
            self._changed.notify()
            if self.load == 1:
                _native.ring()  # a busy event loop must now leave the GIL to us at times

    def _serve(self) -> None:
        while call := self._take():
            call()
            del call
            with self._changed:
                self.load -= 1

    def _take(self) -> Callable[[], None] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._calls or self._stopping, _RETIRE_SECONDS)
            if self._calls and not self._stopping:
                return self._calls.popleft()
            self._threads.discard(threading.current_thread())
            return None

    def stop(self, seconds: float) -> None:
        """Start no more calls, and wait a while for those that are running."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
            threads = list(self._threads)
        deadline = monotonic() + seconds
        for thread in threads:
            thread.join(max(0.0, deadline - monotonic()))


host_threads = HostThreads()
