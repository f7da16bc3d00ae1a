"""Applying the rule for adjacent messages to a queue's running tasks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._task import Task, graph
from .ordering import InSequence, footprint_of


class AdjacentMessages(InSequence[Task[Any]]):
    """A `Queue`'s tail while it gets only messages. Iterating gives what other work must follow."""

    def __init__(self, before: tuple[Task[Any], ...]) -> None:
        super().__init__(before)
        self._prune_at = 8

    def __iter__(self) -> Iterator[Task[Any]]:
        return iter(self.messages or self.before_messages)

    def place(self, task: Task[Any]) -> tuple[Task[Any], ...]:
        """Add a message, and give the tasks that it must follow."""
        facts = graph.info(task)
        operation = facts.operation
        footprint = footprint_of(operation)
        order = self.earlier(operation, footprint)
        if facts.group.unseen:
            order += tuple(each for each in self.messages if graph.info(each).blocking_failure)
        if not facts.is_detached:
            if len(self.messages) >= self._prune_at:
                self._prune()
            self.add(task, operation, footprint, False)
        return order

    def _prune(self) -> None:
        for message in tuple(self.messages):
            failure = graph.info(message).blocking_failure
            if graph.is_settled(message) and (failure is None or failure.seen):
                self.forget(message)
        self._prune_at = 2 * len(self.messages) + 8
