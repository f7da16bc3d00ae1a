"""The one exception to a queue's order."""

from __future__ import annotations

from typing import Any

from .._task import Task, graph
from .conflicts import Conflicts, footprint_of


class AdjacentMessages:
    """Messages that start together unless their buffers conflict.

    Otherwise "send, then receive" on both sides would deadlock.
    """

    def __init__(self, before: tuple[Task[Any], ...]) -> None:
        #: What other work must follow.
        self.tail = self._before = before
        self._conflicts: Conflicts[Task[Any]] = Conflicts()
        self._prune_at = 8

    def place(self, task: Task[Any], detached: bool, any_failed: bool) -> tuple[Task[Any], ...]:
        """Add a message, and give the tasks that it must follow."""
        messages = () if self.tail is self._before else self.tail
        footprint = footprint_of(task._operation)
        order = (*self._before, *self._conflicts.earlier(footprint))
        if any_failed:
            order += tuple(message for message in messages if message._taint)
        if not detached:
            self._conflicts.add(task, footprint)
            self.tail = (*self._pruned(messages), task)
        return order

    def _pruned(self, messages: tuple[Task[Any], ...]) -> tuple[Task[Any], ...]:
        if len(messages) < self._prune_at:
            return messages
        kept = []
        for message in messages:
            if message._state == graph.SETTLED and (not message._taint or message._taint.seen):
                self._conflicts.forget(message)
            else:
                kept.append(message)
        self._prune_at = 2 * len(kept) + 8
        return tuple(kept)
