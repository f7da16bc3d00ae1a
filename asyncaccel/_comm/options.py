"""The keyword arguments that all communication takes."""

from __future__ import annotations

from typing import TypedDict

from .._queue import BaseQueue
from .._task import After


class Options(TypedDict, total=False):
    """The keyword arguments of every operation."""

    #: Start after this queue's earlier work, and be drained and withdrawn with it.
    queue: BaseQueue | None
    #: Let the queue's later work run without waiting for this.
    detached: bool
    #: As for a `Scheduler`'s own calls, if `queue` is one.
    priority: int
    after: After
    name: str | None
    timed: bool
    keep: object


def check_ready(value: object, options: Options) -> None:
    """Objects and lists are read at the call, so `queue=` cannot order that."""
    if isinstance(queue := options.get("queue"), BaseQueue):
        queue._check_not_pending(value, "an object or a list is read", "pass the array by itself")
