"""What higher layers implement, apart from operations and executors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from .._native import Failure, Group, Operation
    from .task import Task

#: The rank that the calling code runs as, inside `run`.
current_rank: ContextVar[int | None] = ContextVar("rank", default=None)


class Linked(Protocol):
    """A recording with communication, as one job of the CPU's."""

    def repeated(self, passes: int) -> Operation: ...

    def place_of(self, task: Task[Any]) -> tuple[int, int] | None:
        """The recorded call that a task of it is at, and how many passes came before."""


class OutsideOrder(Protocol):
    """An order of submission that spans queues: a communicator's."""

    def comm(self) -> object:
        """The program's object for it, which must live as long as operations may be submitted."""

    def check_usable(self) -> None: ...

    def reserve(self) -> Reservation: ...

    def link(
        self, label: str, operations: Sequence[Operation], earlier: Sequence[Iterable[int]]
    ) -> Linked | None:
        """Join device work and programs, each with the positions of those that it follows."""


class Reservation(ABC):
    """Work that is submitted inside its `with` block is ordered only among itself.

    It must run after what was submitted before it, and before what is pending behind that.
    """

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
