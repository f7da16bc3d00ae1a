"""Which host task the calling code is part of, and what such tasks wait for."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

from .._errors import TaskCancelled
from . import graph

if TYPE_CHECKING:
    from .task import Task

#: The host task that each of our threads is running, by the thread's id.
running: dict[int, Task[Any]] = {}
#: The `async def` host task that the current code is part of. Weak, as contexts get copied.
awaiting: ContextVar[Callable[[], Task[Any] | None]] = ContextVar("task")
#: The host tasks whose queue was left on an exception. They may not wait for a peer any more.
abandoned: WeakSet[Task[Any]] = WeakSet()
#: For each host task, what wakes its awaits, and their tasks.
_awaits: WeakKeyDictionary[Task[Any], WeakKeyDictionary[Callable[[], object], Task[Any]]]
_awaits = WeakKeyDictionary()


def on_this_thread() -> Task[Any] | None:
    return running.get(threading.get_ident())


def _caller() -> Task[Any] | None:
    reference = awaiting.get(None)
    return on_this_thread() or (reference() if reference else None)


def calling_task() -> Task[Any] | None:
    """The host task whose function is calling, or the replay that it is part of, if any."""
    task = _caller()
    return task and (graph.info(task).group.acts_for or task)


def add_waiter(task: Task[Any], wake: Callable[[], object]) -> bool:
    """Like `graph.add_waiter`, but `wake` is called early if the caller must give up."""
    if (caller := _caller()) is not None:
        with graph.lock:
            _awaits.setdefault(caller, WeakKeyDictionary())[wake] = task
            if must_give_up(task):
                graph.after_unlock(wake)
    return graph.add_waiter(task, wake)


def is_awaiting(caller: Task[Any]) -> bool:
    """Whether it, or a coroutine that it has started, awaits a task. The lock must be held."""
    return bool(_awaits.get(caller))


def abandon(caller: Task[Any]) -> None:
    """End a running host task's waits for peers, now and from now on. The lock must be held."""
    abandoned.add(caller)
    for wake, task in list(_awaits.get(caller, {}).items()):
        if _needs_peer(task):
            graph.after_unlock(wake)


def must_give_up(task: Task[Any]) -> bool:
    """Whether waiting for `task` would keep the caller's queue waiting for a peer."""
    caller = _caller()
    if caller is None or caller not in abandoned or graph.info(caller).is_resolved:
        return False
    return _needs_peer(task)


def given_up(task: Task[Any]) -> TaskCancelled:
    return TaskCancelled(
        f"the wait for {graph.describe(task)} was given up: it needs a peer, and the queue of the "
        "host task that waited was left on an exception"
    )


def _needs_peer(task: Task[Any]) -> bool:
    with graph.lock:
        needed = map(graph.info, graph.ancestors(task))
        return any(each.operation.external and not each.is_resolved for each in needed)
