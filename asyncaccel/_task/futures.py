"""Futures in `after=`.

Each is given a task that stands for it. That task is submitted only once the future is done, and
until then nothing but its follower keeps it alive. So a future that never ends leaves nothing in
the graph when the follower is withdrawn, and its late failure is not reported as ours.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from .. import _native
from .._errors import ClosedError
from .._native import Group, Operation
from . import graph, process, waiting
from .loops import running_loop
from .progress_thread import progress_thread
from .task import Future, Task

group = Group("no queue", internal=True)
#: The tasks that stand for each pending future, in order. It has one callback for them all, since
#: a `concurrent.futures.Future` cannot be rid of one.
_pending: WeakKeyDictionary[Future, WeakKeyDictionary[Task[Any], None]] = WeakKeyDictionary()
_loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()
process.after_fork.append(_pending.clear)


class _FutureWait(Operation):
    label = "future"
    external = True

    def __init__(self, future: Future) -> None:
        self._future, self._thread = future, threading.get_ident()

    def start(self, task: Task[Any]) -> None:
        error: BaseException | None
        if not self._future.done():
            error = ClosedError("the future's event loop was closed before the future was done")
        elif self._future.cancelled():
            error = concurrent.futures.CancelledError("the future was cancelled")
        else:
            error = self._future.exception()
        graph.finish(task) if error is None else graph.fail(task, error)

    def needs_this_thread(self, task: Task[Any], forever: bool) -> str | None:
        is_here = isinstance(self._future, asyncio.Future) and threading.get_ident() == self._thread
        if is_here and not _has_lost_its_loop(self._future):
            return "which belongs to this thread's event loop; use `await` or `async with` instead"
        return None


def _task_for(future: object) -> Task[None]:
    if not isinstance(future, asyncio.Future | concurrent.futures.Future):
        raise TypeError(
            f"after= takes asyncaccel Tasks and futures, not {type(future).__name__}; to wait for "
            "something else, await it in an `async def` given to queue.host_task"
        )
    if isinstance(future, asyncio.Future) and future.get_loop() is not running_loop():
        raise ValueError(
            "after= got an asyncio future of a loop that is not running this call; submit from "
            "that loop, or pass the future that asyncio.run_coroutine_threadsafe gives"
        )
    task: Task[None] = graph.new_task(_FutureWait(future), group)
    with graph.lock:
        is_new = future not in _pending
        _pending.setdefault(future, WeakKeyDictionary())[task] = None
        if isinstance(future, asyncio.Future):
            waiting.loop_futures.add(task)
            _loops.add(future.get_loop())
            progress_thread.checks[_end_those_without_a_loop] = None
    if future.done():
        _end(future)
    elif is_new:
        future.add_done_callback(_end)
    return task


def _end(future: Future) -> None:
    if not graph.is_closed():
        with graph.lock:
            for task in list(_pending.pop(future, ())):
                waiting.loop_futures.discard(task)
                graph.submit(task, (), ())


def _has_lost_its_loop(future: Future) -> bool:
    return isinstance(future, asyncio.Future) and future.get_loop().is_closed()


def _end_those_without_a_loop() -> None:
    """A loop that is closed calls no callbacks."""
    for loop in [loop for loop in _loops if loop.is_closed()]:
        _loops.remove(loop)
        for future in list(filter(_has_lost_its_loop, _pending)):
            _end(future)
    if not waiting.loop_futures:
        del progress_thread.checks[_end_those_without_a_loop]


_native.convert_dependencies_with(_task_for)
