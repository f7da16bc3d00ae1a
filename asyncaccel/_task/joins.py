"""Tasks that stand for several others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from .._native import (
    Group,
    Operation,
    check_real,
    dependencies,
    first_failed,
    unresolved,
    with_results,
)
from . import graph
from .task import After, Task

T = TypeVar("T")

_queueless = Group("no queue")
_internal = Group("no queue", internal=True)


class _AllOf(Operation):
    label = "all_of"
    runs_after_failure = True

    def __init__(self, tasks: tuple[Task[Any], ...]) -> None:
        self.tasks = tasks

    def joins(self) -> Sequence[Task[Any]]:
        return self.tasks

    def start(self, task: Task[Any]) -> None:
        if failed := first_failed(self.tasks) or first_failed(graph.info(task).predecessors):
            facts = graph.info(failed)
            assert facts.failure is not None
            graph.fail_with(task, facts.failure, facts.value)
        else:
            graph.finish(task, list(with_results(self.tasks)))

    def lost_last_waiter(self, task: Task[Any]) -> None:
        """As if the await of each item had been cancelled, those of inner `all_of`s too."""
        joins, items, due = {task}, set(self.tasks), list(self.tasks)
        while due:
            item = due.pop()
            if (
                graph.info(item).is_resolved
                or item in joins
                or graph.is_needed(item, apart_from=joins)
            ):
                continue
            operation, predecessors = graph.info(item).operation, graph.info(item).predecessors
            if isinstance(operation, _AllOf):
                joins.add(item)
                items.update(operation.tasks)
                due += operation.tasks
            else:
                operation.lost_last_waiter(item)
                # Withdrawing it may leave an earlier receive of the list with no follower.
                if graph.info(item).is_resolved:
                    due += filter(items.__contains__, predecessors)


def all_of(
    tasks: Iterable[Task[T]],
    *,
    after: After = None,
    name: str | None = None,
    timed: bool = False,
    keep: object = None,
) -> Task[list[T]]:
    """A Task for the list of the results of `tasks`, at far less cost than `asyncio.gather`.

    It waits for them all, and then raises the first failure in the list, if there is one.
    Cancelling its only await withdraws the receives among them that nothing else needs.
    """
    items = tuple(tasks)
    for item in items:
        if type(item) is not Task:
            if isinstance(item, Task):
                check_real(item)
            raise TypeError(
                f"all_of takes asyncaccel Tasks, not {type(item).__name__}; "
                "use asyncio.gather for coroutines and futures"
            )
    graph.progress()  # tasks that have ended need no edge
    task: Task[list[T]] = graph.new_task(_AllOf(items), _queueless, None, name, timed, keep)
    with graph.lock:
        # Latest first: the last task is mostly the last to end, so only its end needs a wake-up.
        graph.submit(task, (), (*reversed(unresolved(items)), *dependencies(after)))
    return task


class _Drain(Operation):
    label = "drain"
    runs_after_failure = True
    cancellable = False

    def __init__(self, group: Group, report: bool, then: Callable[[], None] | None) -> None:
        self.group = group
        self.report = report
        self.then = then

    def joins(self) -> Sequence[Group]:
        return (self.group,)

    def start(self, task: Task[Any]) -> None:
        if self.then is not None:
            self.then()
        failures = list(self.group.unseen.items()) if self.report else []
        for earlier in map(graph.info, graph.info(task).dependencies):
            if earlier.failure is not None:
                failures.append((earlier.failure, earlier.value))
        graph.fail_with(task, *failures[0]) if failures else graph.finish(task)


def drain(
    group: Group,
    after: After = None,
    name: str | None = None,
    timed: bool = False,
    keep: object = None,
    *,
    report: bool = True,
    then: Callable[[], None] | None = None,
) -> Task[None]:
    """A Task for all of the group's tasks so far, which raises its first unseen failure.

    `then` is called, with the graph's lock held, once they have settled.
    """
    task: Task[None] = graph.new_task(
        _Drain(group, report, then), _queueless, None, name, timed, keep
    )
    earlier = dependencies(after)
    with graph.lock:
        if earlier:
            # A later drain follows this one, and must not also wait for its `after=`. So the wait
            # for the group is a task of its own.
            barrier = graph.new_task(_Drain(group, False, None), _internal)
            graph.submit_drain(barrier, group)
            graph.submit(task, (barrier,), earlier)
        else:
            graph.submit_drain(task, group)
    return task
