"""The verbs of the task graph, which _native/graph.pxi implements and explains.

They need `lock`, apart from `info`, `describe`, `progress` and those for waiters.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._native import (
    State,
    add_waiter,
    after_unlock,
    assign,
    busy,
    describe,
    fail,
    fail_with,
    finish,
    follow,
    generation,
    info,
    inherited,
    interrupts,
    is_closed,
    is_needed,
    is_parked,
    issued_predecessors,
    lock,
    measure,
    new_task,
    note_steps,
    observers,
    progress,
    recorded_task,
    release,
    release_arguments,
    remove_waiter,
    replace_with,
    restart_as,
    skip_started,
    source_line,
    submissions,
    submit,
    submit_drain,
    suspend,
    withdraw,
)

if TYPE_CHECKING:
    from .task import Task

__all__ = [
    "State",
    "add_waiter",
    "after_unlock",
    "ancestors",
    "assign",
    "busy",
    "describe",
    "fail",
    "fail_with",
    "finish",
    "follow",
    "generation",
    "info",
    "inherited",
    "interrupts",
    "is_closed",
    "is_needed",
    "is_parked",
    "is_settled",
    "issued_predecessors",
    "lock",
    "measure",
    "new_task",
    "note_steps",
    "observers",
    "progress",
    "recorded_task",
    "release",
    "release_arguments",
    "remove_waiter",
    "replace_with",
    "restart_as",
    "skip_started",
    "source_line",
    "submissions",
    "submit",
    "submit_drain",
    "suspend",
    "withdraw",
]


def is_settled(task: Task[Any]) -> bool:
    return info(task).state == State.SETTLED


def ancestors(task: Task[Any]) -> Iterator[Task[Any]]:
    """The task, if unresolved, and the unsettled tasks that it waits for on the host.

    What is before an issued task is issued too and needs nothing more of us, so it is left out,
    unless it may be waiting for a peer.
    """
    visited, stack = {task}, [] if info(task).is_resolved else [task]
    while stack:
        yield (task := stack.pop())
        if (facts := info(task)).state != State.ISSUED or facts.may_wait_for_peer:
            for earlier in facts.predecessors:
                if earlier not in visited and not is_settled(earlier):
                    visited.add(earlier)
                    stack.append(earlier)
