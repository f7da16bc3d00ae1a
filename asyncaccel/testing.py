"""A pytest plugin, and helpers for testing programs that use asyncaccel.

Enable it with `pytest_plugins = ["asyncaccel.testing"]` in the top `conftest.py`. The helpers work
without pytest. So that pytest does not mind their being imported first: PYTEST_DONT_REWRITE.
"""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager
from typing import Any

from ._queue import BaseQueue
from ._task import Signal, Task, graph

__all__ = ["held"]

pytest_plugins = ["asyncaccel._insight.pytest_plugin"]


class _Gate(Signal):
    label = "held"
    external = is_thread_bound = True
    precedes_all = True

    def __init__(self, queue: BaseQueue) -> None:
        self._queue = queue
        self._is_open = False

    def __enter__(self) -> None:
        self._thread = threading.get_ident()
        self._task = self._queue._submit(self, essential=True)

    def __exit__(self, *exception: object) -> None:
        with graph.lock:
            self._is_open = True
            if graph.info(self._task).state == graph.State.STARTED:
                graph.finish(self._task)

    def start(self, task: Task[Any]) -> None:
        if self._is_open:
            graph.finish(task)

    def waits_for(self, task: Task[Any]) -> str | None:
        return None if self._is_open else "waits for the end of its `with held(...)` block"

    def needs_this_thread(self, task: Task[Any], forever: bool) -> str | None:
        if forever and not self._is_open and threading.get_ident() == self._thread:
            return "which ends when this thread leaves its `with held(...)` block"
        return None


def held(queue: BaseQueue) -> AbstractContextManager[None]:
    """Keep the work submitted to `queue` inside a `with` block from starting until it ends."""
    return _Gate(queue)
