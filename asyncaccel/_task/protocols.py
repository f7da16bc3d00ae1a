"""What higher layers implement, apart from operations and executors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from .._native import Failure, Group
    from .task import Task

#: The rank that the calling code runs as, inside `run`.
current_rank: ContextVar[int | None] = ContextVar("rank", default=None)


class OutsideOrder(Protocol):
    """An order of submission that spans queues: a communicator's."""

    def check_usable(self) -> None: ...

    def reserve(self) -> Reservation: ...


class Reservation(ABC):
    """Lets work that is submitted inside its `with` block take a place that was left earlier.

    It must run after what was submitted before `leave_room`, and before what came next.
    """

    @abstractmethod
    def leave_room(self, repeats: int) -> None:
        """Leave room for `repeats` times what has been submitted since this was made."""

    @abstractmethod
    def __enter__(self) -> None: ...

    @abstractmethod
    def __exit__(self, *exception: object) -> None: ...


class GroupListener:
    """Hears of one group's tasks, with the graph's lock held, while they have their operations."""

    def settled(self, task: Task[Any]) -> None:
        pass

    def ended_early(self, task: Task[Any]) -> None:
        """The task will never run. It lets go of its operation now, and settles in its turn."""

    def failure_seen(self, failure: Failure) -> None:
        pass


class Observer:
    """Watches every task, internal steps too, while it is in `graph.observers`.

    Only `proposing` and `recording` can refuse a task. An exception from `submitted` or `settling`
    is logged, and the graph goes on.
    """

    def proposing(
        self, task: Task[Any], queue: Any, detached: bool, after: tuple[Task[Any], ...]
    ) -> None:
        """Called with the lock held, before a user's task has a place. `queue` may be None."""

    def recording(
        self, task: Task[Any], queue: Any, detached: bool, after: tuple[Task[Any], ...]
    ) -> None:
        """Like `proposing`, for a task that is only recorded. Its group is its recording's."""

    def submitted(
        self, task: Task[Any], order: tuple[Task[Any], ...], after: tuple[Task[Any], ...]
    ) -> None:
        """Called with the lock held, before the task can start."""

    def settling(self, task: Task[Any]) -> None:
        """Called with the lock held. A task that has run still has its operation."""

    def found_done(self, task: Task[Any]) -> None:
        """Called, without the lock, whenever the program learns that the task has ended."""

    def found_idle(self, group: Group) -> None:
        """Called whenever the program learns that all of a queue's tasks have ended."""
