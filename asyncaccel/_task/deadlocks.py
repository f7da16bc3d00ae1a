"""Finding host tasks that wait for themselves by way of other coroutines or host tasks.

A host task that waits for later work of its own queue is refused as it begins to wait. Under
`await asyncio.gather(queue.to_host(x), ...)` it is another coroutine that waits, and that alone is
no mistake: the host task might return without it. So such cycles are looked for from time to time,
among the waits that have lasted.

asyncio has no public way to ask what a task is waiting for. A wait that cannot be followed here
counts as one that will end, so a change in asyncio can hide a deadlock, but not invent one.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

from . import callers, graph, loops, waiting
from .progress_thread import progress_thread
from .task import Task

_CHECK_SECONDS = 0.25

#: The asyncio task of each `async def` host task that is running.
coroutines: dict[Task[Any], asyncio.Task[Any]] = {}


class _Wait(NamedTuple):
    task: Task[Any]
    #: The future that a coroutine sleeps on, or the id of a thread.
    waiter: asyncio.Future[Any] | int


class _Watch:
    def __init__(self) -> None:
        self._due = 0.0
        #: The waits at the last check, and at the last search. By number, to keep no task alive.
        self._seen: set[tuple[int, ...]] = set()
        self._searched: set[tuple[int, ...]] = set()

    def __call__(self) -> None:
        if not graph.busy:
            del progress_thread.checks[self]
        if (now := monotonic()) < self._due:
            return
        waits = _waits_of_host_tasks()
        keys = {
            host: tuple(graph.info(each).serial for each in (host, *(wait.task for wait in own)))
            for host, own in waits.items()
        }
        lasting = {host: waits[host] for host, key in keys.items() if key in self._seen}
        self._seen = set(keys.values())
        if (searching := {keys[host] for host in lasting}) != self._searched:
            self._searched = searching
            if cycle := _cycle_among(lasting):
                self._searched = set()  # the function may catch the error, and wait again
                _refuse(lasting[cycle[0]], cycle)
        # The graph's lock is held, so a search of a long backlog must be rare.
        self._due = now + max(_CHECK_SECONDS, 100 * (monotonic() - now))


_watch = _Watch()


def watch() -> None:
    """Until no task is left. The lock must be held."""
    progress_thread.checks[_watch] = None


def _waits_of_host_tasks() -> dict[Task[Any], list[_Wait]]:
    """For each that can go on only when one of these waits has ended."""
    waits = {
        host: [_Wait(task, thread)]
        for thread, task in waiting.blocked_for_ever.copy().items()
        if (host := callers.running.get(thread)) is not None
    }
    if coroutines and loops.awaited:
        groups = _exiting_groups() if any(map(callers.is_awaiting, coroutines.copy())) else {}
        for host, coroutine in coroutines.copy().items():
            if found := _waits_behind(coroutine, groups):
                waits[host] = found
    return waits


def _exiting_groups() -> dict[object, list[asyncio.Task[Any]]]:
    """For the future on which a TaskGroup's block waits at its end, the group's tasks."""
    groups: dict[object, list[asyncio.Task[Any]]] = {}
    for loop in {coroutine.get_loop() for coroutine in coroutines.copy().values()}:
        for child in asyncio.all_tasks(loop):
            for callback, _ in tuple(getattr(child, "_callbacks", None) or ()):
                group = getattr(callback, "__self__", None)
                if isinstance(group, asyncio.TaskGroup):
                    groups.setdefault(getattr(group, "_on_completed_fut", None), []).append(child)
    groups.pop(None, None)
    return groups


def _waits_behind(
    coroutine: asyncio.Task[Any], groups: dict[object, list[asyncio.Task[Any]]]
) -> list[_Wait]:
    """None of them if it also waits for anything else, whose failure might wake it."""
    waits = []
    stack: list[asyncio.Future[Any]] = [coroutine]
    visited = set(stack)
    while stack:
        future = stack.pop()
        if future.done():
            return []
        if (task := loops.awaited.get(future)) is not None:
            waits.append(_Wait(task, future))
            continue
        if (inner := getattr(future, "_fut_waiter", None)) is not None:
            children = [inner]
        else:
            gathered = getattr(future, "_children", ())
            children = [each for each in groups.get(future, gathered) if not each.done()]
        if not children:
            return []
        stack += (each for each in children if each not in visited)
        visited.update(children)
    return waits


def _cycle_among(waits: dict[Task[Any], list[_Wait]]) -> list[Task[Any]]:
    """Host tasks, each of which waits for work that needs the next; the last needs the first."""
    needs = {
        host: [waiting.needed_among(wait.task, waits.keys()) for wait in own]
        for host, own in waits.items()
    }
    stuck = set(waits)
    while free := {host for host in stuck if any(map(stuck.isdisjoint, needs[host]))}:
        stuck -= free
    if not stuck:
        return []
    path: list[Task[Any]] = []
    host = max(stuck, key=lambda each: graph.info(each).serial)
    while host not in path:
        path.append(host)
        host = max(needs[host][0] & stuck, key=lambda each: graph.info(each).serial)
    return path[path.index(host) :]


def _refuse(waits: list[_Wait], cycle: list[Task[Any]]) -> None:
    task, waiter = waits[0]
    chain = ", which waits for work that needs ".join(map(graph.describe, [*cycle[1:], cycle[0]]))
    error = waiting.WouldDeadlock(
        f"waiting for {graph.describe(task)} would never end: it needs {chain}, which cannot go "
        "on before this wait has ended; submit without waiting, or make that task detached"
    )
    if isinstance(waiter, int):
        waiting.refusals[waiter] = error
    else:
        with suppress(RuntimeError):  # the loop is closed
            waiter.get_loop().call_soon_threadsafe(_fail, waiter, error)


def _fail(future: asyncio.Future[Any], error: Exception) -> None:
    if not future.done():
        future.set_exception(error)
