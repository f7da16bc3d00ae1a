"""Finding conflicting tasks that nothing orders.

The verdict depends only on what the program does, never on timing. Queues forget finished tasks,
so the checker keeps its own copy of each one's order, and lets go of a task only when the program
has learnt that it ended.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from .._array.regions import Footprint
from .._errors import RaceError
from .._queue import BaseQueue, base
from .._queue.ordering import Conflicts, Order, footprint_of
from .._task import Group, Observer, Task, graph, process
from .._task.blocks import with_block
from .._task.callers import calling_task
from .._task.environment import is_switched_on
from .race_history import Node, Use, not_followed, uses_of
from .race_report import explain


class _Books:
    """What the checker knows of one queue or communicator."""

    def __init__(self) -> None:
        self.order: Order[Node] | None = None
        #: What the next `drain` follows.
        self.undrained: dict[Node, None] = {}


class RaceChecker(Observer):
    def __init__(self) -> None:
        self._nodes: WeakKeyDictionary[Task[Any], Node] = WeakKeyDictionary()
        self._books: WeakKeyDictionary[Group, _Books] = WeakKeyDictionary()
        self._conflicts: Conflicts[Node] = Conflicts()
        self._recordings: WeakKeyDictionary[Group, RaceChecker] = WeakKeyDictionary()

    def proposing(
        self, task: Task[Any], queue: BaseQueue | None, detached: bool, after: tuple[Task[Any], ...]
    ) -> None:
        if queue is None:
            self._propose_alone(task, after)
            return
        books, operation = self._books_of(graph.info(task).group), graph.info(task).operation
        order = books.order = books.order or queue._new_order()
        touched = footprint_of(operation)
        earlier = [*order.earlier(operation, touched), *self._nodes_of(after)]
        node = self._admit(task, earlier, uses_of(operation), touched)
        node.is_detached = detached
        if not detached:
            order.add(node, operation, touched, graph.info(task).is_essential)
            node.forgetters.append(order.forget)

    def recording(
        self, task: Task[Any], queue: BaseQueue, detached: bool, after: tuple[Task[Any], ...]
    ) -> None:
        # Recorded tasks can race with each other; with the rest, only their replays can.
        if graph.info(task).group not in self._recordings:
            self._recordings[graph.info(task).group] = RaceChecker()
        self._recordings[graph.info(task).group].proposing(task, queue, detached, after)

    def _propose_alone(self, task: Task[Any], after: tuple[Task[Any], ...]) -> None:
        earlier = self._nodes_of(after)
        drained: list[_Books] = []
        for joined in graph.info(task).operation.joins():
            if isinstance(joined, Group):
                drained.append(self._books_of(joined))
                earlier += drained[-1].undrained
            else:
                earlier += self._nodes_of((joined,))
        operation = graph.info(task).operation
        node = self._admit(task, earlier, uses_of(operation), footprint_of(operation))
        for books in drained:
            books.undrained.clear()
            _list_in(books.undrained, node)

    def settling(self, task: Task[Any]) -> None:
        if node := self._nodes.get(task):
            node.has_ended = True
            if task.cancelled():
                self._conflicts.forget(node)

    def found_done(self, task: Task[Any]) -> None:
        with graph.lock:
            self._retire(self._nodes_of((task,)))

    def found_idle(self, group: Group) -> None:
        with graph.lock:
            self._retire(self._books_of(group).undrained)

    def _books_of(self, group: Group) -> _Books:
        return self._books.get(group) or self._books.setdefault(group, _Books())

    def _nodes_of(self, tasks: Iterable[Task[Any]]) -> list[Node]:
        return [node for task in tasks if (node := self._nodes.get(task))]

    def _admit(
        self, task: Task[Any], earlier: list[Node], uses: list[Use], touched: Footprint
    ) -> Node:
        """Raise, having changed nothing, or else take the task on."""
        callers = self._nodes_of(filter(None, (calling_task(),)))
        earlier = [node for node in dict.fromkeys(earlier + callers) if not node.is_retired]
        is_nested = False
        for rival in not_followed(self._conflicts.earlier(touched), earlier):
            # A host task that submits this one may well wait for it. What follows that host task
            # then follows this one too, though no order says so.
            if any(not caller.has_ended and rival.follows(caller) for caller in callers):
                is_nested = True
            else:
                self._check_unordered(rival, task, uses)
        node = self._nodes[task] = Node(task, earlier, uses)
        if touched and not is_nested:
            self._conflicts.add(node, touched)
        if not graph.info(task).operation.runs_after_failure:
            _list_in(self._books_of(graph.info(task).group).undrained, node)
        return node

    def _check_unordered(self, rival: Node, task: Task[Any], uses: list[Use]) -> None:
        if (other := rival.task()) is not None and other.cancelled():
            return
        for theirs in rival.uses:
            for ours in uses:
                # If the memory's owner is gone, a new array merely has the old one's address.
                if theirs.owner() is not None and theirs.conflicts_with(ours):
                    raise RaceError(explain(rival, theirs, task, ours))

    def _retire(self, found: Iterable[Node]) -> None:
        """Forget tasks that are known to be over, and the tasks before them."""
        stack = list(found)
        for node in stack:
            self._conflicts.forget(node)
        # A skipped task has its outcome while the work before it may still be running.
        visited = set(stack)
        while stack:
            node = stack.pop()
            fresh = [each for each in node.earlier if not each.is_retired and each not in visited]
            visited.update(fresh)
            stack += fresh
            if node.has_ended:
                self._conflicts.forget(node)
                node.retire()


def _list_in(nodes: dict[Node, None], node: Node) -> None:
    nodes[node] = None
    node.forgetters.append(lambda retired: nodes.pop(retired, None))


_checker: RaceChecker | None = None
#: The open `check_races` blocks, and the environment variable while it is set.
_reasons: set[object] = set()


def _set_reason(reason: object, holds: bool) -> None:
    global _checker
    with graph.lock:
        _reasons.add(reason) if holds else _reasons.discard(reason)
        if _reasons and _checker is None:
            _checker = RaceChecker()
            graph.observers.append(_checker)
        elif _checker is not None and not _reasons:
            graph.observers.remove(_checker)
            _checker = None


@with_block
def check_races() -> Generator[None, None, None]:
    """Raise `RaceError` at the submission of a task that races with an earlier one.

    Two tasks race if they touch the same element, one may write it, and neither follows the other
    by queue order or `after=`. A task that the program has awaited or found done, itself or through
    a dependant, precedes all that is submitted later. The refused task leaves no trace.

    It covers the tasks that any thread submits during the block. `ASYNCACCEL_CHECK=1` turns it on
    for a whole program.
    """
    block = object()
    _set_reason(block, True)
    try:
        yield
    finally:
        _set_reason(block, False)


def _follow_environment() -> None:
    is_set = is_switched_on("ASYNCACCEL_CHECK")
    if is_set != ("environment" in _reasons):
        _set_reason("environment", is_set)


def _start_afresh() -> None:
    if _checker is not None:
        RaceChecker.__init__(_checker)


_follow_environment()
base.on_open.append(_follow_environment)
process.after_fork.append(_start_afresh)
