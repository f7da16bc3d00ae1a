"""For calls that read a host array at once, while the queue's own work is still to write it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from .._native import is_device_array
from .._task import Group, Operation, Task, graph
from .ordering import Conflicts, footprint


class PendingWrites:
    """The host memory that a queue's unfinished tasks may write. Needs the graph's lock.

    It catches up only when it is asked, so that other submissions pay nothing for it.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._serial, self._prune_at = group, 0, 0
        self._conflicts: Conflicts[ref[Task[Any]]] = Conflicts()
        #: Weak, since a task keeps its result.
        self._writers: list[ref[Task[Any]]] = []

    def writers_of(self, arrays: Sequence[object]) -> tuple[Task[Any], ...]:
        if len(self._writers) > self._prune_at:
            self._prune()
        fresh, self._serial = self._group.unfinished_since(self._serial), graph.submissions()
        for task in fresh:
            facts = graph.info(task)
            if not facts.is_detached and not facts.is_resolved:
                writes = facts.operation.evident_writes()
                if on_host := [each for each in writes if not is_device_array(each)]:
                    self._writers.append(ref(task))
                    self._conflicts.add(self._writers[-1], footprint((), on_host))
        if not self._writers:
            return ()
        found = map(_if_unfinished, self._conflicts.earlier(footprint(arrays, ())))
        return tuple(task for task in found if task is not None)

    def _prune(self) -> None:
        writers, self._writers = self._writers, []
        for writer in writers:
            if _if_unfinished(writer) is None:
                self._conflicts.forget(writer)
            else:
                self._writers.append(writer)
        self._prune_at = 2 * len(self._writers)


def _if_unfinished(writer: ref[Task[Any]]) -> Task[Any] | None:
    task = writer()
    return None if task is None or graph.is_settled(task) else task


class LateSnapshot(Operation):
    """Ends once `source` has been copied into `target`."""

    label = "to_device"

    def __init__(self, source: NDArray[Any], target: NDArray[Any]) -> None:
        self._source, self._target = source, target
        self._error: Exception | None = None

    def take(self) -> None:
        """Runs as the last writer of `source` ends, and not later on a thread. A program that
        awaits that writer may then change `source`, and the snapshot must be from before that."""
        try:
            np.copyto(self._target, self._source, casting="unsafe")
        except Exception as error:
            self._error = error

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return (self._source,), (self._target,)

    def operands(self) -> Sequence[Any]:
        return ()

    def start(self, task: Task[Any]) -> None:
        graph.finish(task) if self._error is None else graph.fail(task, self._error)
