"""Several lanes of one device, for work that need not run in order."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._task import Operation, Task

if TYPE_CHECKING:
    from .arrays import Array
    from .device import DeviceLane


class Spread(ABC):
    """Chooses a lane for each task. Except for `allocation`, use it with the graph's lock held."""

    #: The lane in whose order arrays are allocated.
    home: DeviceLane

    @abstractmethod
    def lane_for(self, task: Task[Any], earlier: Sequence[Task[Any]], priority: int) -> DeviceLane:
        """Where to run a new task that follows `earlier`."""

    def retire(self, task: Task[Any]) -> None:  # noqa: B027
        """Hear that a task has settled."""

    def allocation(self, array: Array) -> Operation | None:
        """What other lanes must wait for, if anything, before they use a new array from `home`."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Call it only when all tasks have settled. May be repeated."""
