"""Telling of asyncio tasks that have failed and that nobody has awaited yet.

asyncio reports one only when it is collected, and until then the peers may wait for it in silence.
A correct program may still await it, so it must not end the run.
"""

from __future__ import annotations

import asyncio
import gc
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from .._task.failure import log

#: A task is reported if it has gone unawaited from one look to the next.
LOOK_SECONDS = 2.0


class UnawaitedFailures:
    """Looks from a thread of its own, because a rank that waits may be blocking its loop."""

    def __init__(self) -> None:
        self._tasks: deque[tuple[int, weakref.ref[Any]]] = deque()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="asyncaccel-tasks", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._thread.join()

    def watch(self, rank: int, loop: asyncio.AbstractEventLoop) -> None:
        """Keep an eye on the tasks that `loop` creates from now on."""
        factory: Any = loop.get_task_factory() or _plain_task

        def watching(make: Callable[..., Any]) -> Callable[..., Any]:
            def create(*args: Any, **options: Any) -> Any:
                task = make(*args, **options)
                self._tasks.append((rank, weakref.ref(task)))
                return task

            return create

        if sys.version_info >= (3, 12) and _code_of(factory) is _code_of(
            asyncio.eager_task_factory
        ):
            # anyio knows an eager factory by its code, and takes the constructor from its closure.
            (constructor,) = factory.__closure__
            factory = asyncio.create_eager_task_factory(watching(constructor.cell_contents))
        else:
            factory = watching(factory)
        loop.set_task_factory(factory)

    def _serve(self) -> None:
        failed: list[tuple[int, weakref.ref[Any]]] = []
        while not self._stopped.wait(LOOK_SECONDS):
            if any(_is_unawaited(task()) for _, task in failed):
                gc.collect()  # one that only a cycle holds can never be awaited, and ends the run
                for rank, task in failed:
                    _report(rank, task())
            failed = []
            for _ in range(len(self._tasks)):
                rank, task = self._tasks.popleft()
                if _is_running(task()):
                    self._tasks.append((rank, task))
                elif _is_unawaited(task()):
                    failed.append((rank, task))


def _plain_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
    return asyncio.Task(coroutine, loop=loop, **options)


def _code_of(function: object) -> object:
    return getattr(function, "__code__", None)


def _is_running(task: Any) -> bool:
    return task is not None and not task.done()


def _is_unawaited(task: Any) -> bool:
    # Private attributes, as `task.exception()` would count as having retrieved it.
    return getattr(task, "_log_traceback", False)


def _report(rank: int, task: Any) -> None:
    if _is_unawaited(task):
        log.warning(
            "asyncio task %r has failed on rank %d, and nothing has awaited it yet; if other ranks "
            "wait for it they will hang, so await it or run it in an asyncio.TaskGroup",
            task.get_name(),
            rank,
            exc_info=task._exception,
        )
