"""Tasks that users never see: the steps of larger operations, and work that is done once."""

from __future__ import annotations

import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar, cast

from .._errors import Error
from .._native import Executor, Group, Operation
from . import graph, process
from .failure import own_copy
from .task import Task
from .threads import host_threads
from .waiting import block_on

T = TypeVar("T")
Steps: TypeAlias = Generator[Task[Any], Any, T]

_internal = Group("no queue", internal=True)


def step(
    operation: Operation,
    executor: Executor | None = None,
    after: tuple[Task[Any], ...] = (),
    priority: int = 0,
) -> Task[Any]:
    """Run `operation` outside any queue's order."""
    task = graph.new_task(operation, _internal, executor, priority=priority)
    with graph.lock:
        graph.submit(task, (), after)
    return task


class Signal(Operation):
    """Does nothing until somebody ends its task with `graph.finish` or `graph.fail`."""

    label = "signal"

    def start(self, task: Task[Any]) -> None:
        pass


def signal() -> Task[Any]:
    """A new internal task for the caller to end."""
    return step(_SIGNAL)


_SIGNAL = Signal()


class _Deferred(Operation):
    label = "deferred call"

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def start(self, task: Task[Any]) -> None:
        self._function()
        graph.finish(task)


def defer(function: Callable[[], object]) -> None:
    """Call `function` once the graph's current change is complete. The lock must be held."""
    graph.submit(graph.new_task(_Deferred(function), _internal), (), ())


class _Checkpoint(Operation):
    label = "checkpoint"
    runs_after_failure = True

    def __init__(self, then: Callable[[], object] | None) -> None:
        self._then = then

    def start(self, task: Task[Any]) -> None:
        graph.finish(task)
        if self._then is not None:
            self._then()


def checkpoint(order: tuple[Task[Any], ...], then: Callable[[], object] | None = None) -> Task[Any]:
    """A task that succeeds once `order` has settled, and calls `then`. The lock must be held."""
    task = graph.new_task(_Checkpoint(then), _internal)
    graph.submit(task, order, ())
    return task


class Procedure(Operation):
    """An operation in several steps, written as a generator.

    The generator yields tasks, and gets back each one's result or exception. What it returns is
    the result. It runs with the graph's lock held, on whichever thread makes progress. If the task
    is withdrawn, the generator is dropped where it stands.

    With `on_device`, the first step must be `after=tuple(graph.issued_predecessors(task))`.
    """

    __slots__ = ()

    @abstractmethod
    def steps(self, task: Task[Any]) -> Steps[Any]: ...

    def start(self, task: Task[Any]) -> None:
        _resume(task, self.steps(task), None)


def _resume(task: Task[Any], steps: Steps[Any], ended: Task[Any] | None) -> None:
    facts = None if ended is None else graph.info(ended)
    try:
        if facts is None or (failure := facts.failure) is None:
            awaited = steps.send(facts and facts.value)
        elif facts.value is not failure.error:
            steps.close()
            graph.skip_started(task, failure)
            return
        else:
            failure.see()
            awaited = steps.throw(failure.error)
    except StopIteration as returned:
        graph.finish(task, returned.value)
    else:
        graph.suspend(task, awaited, partial(_resume, task, steps, awaited))


#: The `BackgroundInit`s under way, and the thread that each has got.
_preparing: dict[Task[Any], int | None] = {}
process.after_fork.append(_preparing.clear)


def _finish_preparations() -> None:
    """A forked child would wait for ever for them, and for the compiler's locks."""
    preparing = _preparing.copy()
    if not graph.is_closed() and threading.get_ident() not in preparing.values():
        for task in preparing:
            block_on(task)


os.register_at_fork(before=_finish_preparations)


class BackgroundInit(Generic[T]):
    """Slow work that is done once and off the loop, such as a compile.

    An operation that needs it takes over `prerequisites`, and calls `get` when it starts. A failure
    thus becomes each such operation's own.
    """

    def __init__(self, prepare: Callable[[], T]) -> None:
        #: None until it has succeeded.
        self.value: T | None = None
        #: None unless it has failed.
        self.error: Exception | None = None
        with graph.lock:
            self.prerequisites: tuple[Task[Any], ...] = (signal(),)
            _preparing[self.prerequisites[0]] = None
            host_threads.run(self, partial(self._run, prepare), self._refuse, is_urgent=True)

    def _run(self, prepare: Callable[[], T]) -> None:
        _preparing[self.prerequisites[0]] = threading.get_ident()
        returned = threading.Event()
        process.delicate_calls.add(returned)
        try:
            if not graph.is_closed():
                self.value = prepare()
        except Exception as error:
            self.error = error
        process.delicate_calls.discard(returned)
        returned.set()
        if not graph.is_closed():
            self._end()

    def _refuse(self, error: Error) -> None:
        self.error = error
        self._end()

    def _end(self) -> None:
        with graph.lock:
            del _preparing[self.prerequisites[0]]
            graph.finish(self.prerequisites[0])
            self.prerequisites = ()

    def get(self) -> T:
        if self.error is None:
            return cast(T, self.value)
        raise own_copy(self.error)
