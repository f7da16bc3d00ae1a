"""Blocking until a task has ended, and refusing the waits that never would."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from .. import _native
from .._errors import Error
from . import callers, graph
from .threads import host_threads

if TYPE_CHECKING:
    from .task import Task

#: Python runs signal handlers only between our sleeps.
_LONGEST_SLEEP = 0.05

#: The threads that are inside `block_on`, and the task that each waits for.
blocked: dict[int, Task[Any]] = {}
#: Those of them that have no timeout, and the error for any that turns out to be in a deadlock.
blocked_for_ever: dict[int, Task[Any]] = {}
refusals: dict[int, Error] = {}
#: The tasks that stand for pending asyncio futures. They are not in the graph yet.
loop_futures: WeakSet[Task[Any]] = WeakSet()
#: `graph.submissions()` when a signal ended the main thread's latest wait, if one did. If it is the
#: same at the exit, the program is ending because of that signal.
interrupted_at: int | None = None


class WouldDeadlock(Error):
    """A wait needs the very thread or coroutine that it would hold up."""


def rest(notifications: int, longest: float) -> None:
    """Wait until there may be progress to make; count `notifications` before the last progress."""
    delay = _native.poll_delay()
    if delay == 0:
        _native.pause_between_polls()
    else:
        _native.wait_for_notification(notifications, min(longest, delay or longest))


def block_on(task: Task[Any], timeout: float | None = None) -> None:
    """Make progress on this thread until the task is resolved."""
    global interrupted_at
    facts = graph.info(task)
    if facts.is_resolved:
        return
    if graph.lock.is_held():
        raise WouldDeadlock(
            f"blocking on {graph.describe(task)} would never end: the caller is a destructor or a "
            "signal handler that has interrupted asyncaccel; close queues with `with` or aclose()"
        )
    began = monotonic()
    if _native.spin_on(task):
        return
    _refuse_to_block(task, forever=timeout is None)
    wake = partial(_native.notify)  # each waiter needs an object of its own
    if not graph.add_waiter(task, wake):
        return
    gives_up, is_main = False, threading.current_thread() is threading.main_thread()
    thread = threading.get_ident()
    refusals.pop(thread, None)
    if is_main:
        interrupted_at = None
    try:
        blocked[thread] = task
        if timeout is None:
            blocked_for_ever[thread] = task
        host_threads.note_blocked(+1)
        while True:
            notifications = _native.notifications()
            graph.progress()
            if graph.info(task).is_resolved:
                return
            if thread in refusals:
                raise refusals.pop(thread)
            if gives_up := callers.must_give_up(task):
                raise callers.given_up(task)
            if host_threads.is_starved and host_threads.is_current():
                with graph.lock:
                    host_threads.hurry(graph.ancestors(task))
            left = _LONGEST_SLEEP if timeout is None else began + timeout - monotonic()
            if left <= 0:
                raise TimeoutError(f"{graph.describe(task)} has not ended after {timeout} s")
            rest(notifications, min(left, _LONGEST_SLEEP))
    except (KeyboardInterrupt, SystemExit):
        if is_main:
            interrupted_at = graph.submissions()
        raise
    finally:
        host_threads.note_blocked(-1)
        blocked.pop(thread, None)
        blocked_for_ever.pop(thread, None)
        graph.remove_waiter(task, wake, cancelled=gives_up)


def _refuse_to_block(task: Task[Any], forever: bool) -> None:
    def reason(needed: Task[Any]) -> str | None:
        facts = graph.info(needed)
        return None if facts.is_resolved else facts.operation.needs_this_thread(needed, forever)

    with graph.lock:
        for needed in _ancestors_while_suspect(task, _bound_to_threads(), reason):
            if why := reason(needed):
                raise WouldDeadlock(
                    f"blocking on {graph.describe(task)} would never end: "
                    f"it needs {graph.describe(needed)}, {why}"
                )


def _bound_to_threads() -> Iterator[Task[Any]]:
    if caller := callers.on_this_thread():
        yield caller
    yield from _native.thread_bound
    yield from loop_futures


def refuse_to_await(task: Task[Any], caller: Task[Any]) -> None:
    """Raise if `task` cannot end before the `async def` host task `caller` has."""
    with graph.lock:
        if caller in _ancestors_while_suspect(task, (caller,), bool):
            raise WouldDeadlock(
                f"awaiting {graph.describe(task)} would never end: it needs "
                f"{graph.describe(caller)}, which is the caller; submit from it without awaiting, "
                "or make it detached"
            )


def needed_among(task: Task[Any], hosts: Collection[Task[Any]]) -> set[Task[Any]]:
    """Those of `hosts` that must end before `task` can. The lock must be held."""
    return {each for each in _ancestors_while_suspect(task, hosts, bool) if each in hosts}


def _ancestors_while_suspect(
    task: Task[Any], candidates: Iterable[Task[Any]], is_suspect: Callable[[Task[Any]], object]
) -> Iterator[Task[Any]]:
    """The task's ancestors, but only for as long as a suspect may be among them.

    A task may be behind a backlog of millions, while mostly few tasks follow a suspect. So both are
    walked in step, and the shorter walk decides.
    """
    descendants = _descendants(candidates, is_suspect)
    may_lead_here = False
    for needed in graph.ancestors(task):
        yield needed
        if not may_lead_here:
            if (later := next(descendants, False)) is False:
                return
            # The order on a communicator has no edges, so a message may hold up anything.
            may_lead_here = later is task or (
                isinstance(later, _native.TaskState)
                and graph.info(later).operation.is_communication
            )


def _descendants(
    candidates: Iterable[Task[Any]], is_suspect: Callable[[Task[Any]], object]
) -> Iterator[Task[Any] | None]:
    """Gives None for each candidate that is no suspect, so that every step is a short one."""
    visited = set()
    for candidate in candidates:
        stack = [candidate] if is_suspect(candidate) else []
        if not stack:
            yield None
        while stack:
            if (task := stack.pop()) not in visited:
                visited.add(task)
                yield task
                stack += graph.info(task).followers
