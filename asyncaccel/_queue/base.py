"""What every kind of queue has: submission, draining, cancelling and closing."""

from __future__ import annotations

import asyncio
import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from traceback import walk_tb
from types import TracebackType
from typing import Any, NamedTuple, Self
from weakref import ref

from .._array import reach_of
from .._backend import Backend, Device
from .._errors import Error
from .._native import Submitter
from .._task import After, Executor, Group, Operation, Task, drain, graph, process
from .._task.callers import calling_task
from .._task.environment import is_switched_on
from .._task.handle import Handle
from .._task.internal import checkpoint
from .._task.loops import attach_running_loop, in_trio_task, running_loop
from .._task.waiting import WouldDeadlock, block_on
from .deferred import Deferred
from .ordering import Order
from .pending_writes import PendingWrites

_numbers = itertools.count(1)
#: Called whenever a queue is opened.
on_open: list[Callable[[], None]] = []

_TRIO_CHECK_SECONDS = 0.05


class Statistics(NamedTuple):
    """Counts of a queue's tasks, those that fill new arrays included."""

    submitted: int
    #: Not ended yet; of those, `held` have not reached the device.
    pending: int
    held: int
    #: Raised an exception of their own; skipped and withdrawn tasks are not counted.
    failed: int


class BaseQueue(Submitter, Handle, ABC):
    """Its methods have the backend bind a call to an operation, and give that to `_submit`."""

    _pending_writes: PendingWrites | None = None

    def __init__(self, executor: Executor, name: str | None, blocking: bool) -> None:
        noun = type(self).__name__.lower()
        self._name = f"{noun}-{next(_numbers)}" if name is None else name
        super().__init__(Group(f"{noun} {self._name!r}"), executor)
        self._backend: Backend = executor.backend
        executor.rank = self._group.rank
        executor.is_yet_to_write = partial(_is_yet_to_write, ref(self))
        self._blocking = blocking or is_switched_on("ASYNCACCEL_BLOCKING")
        #: The task that last kept a blocking queue from blocking.
        self._obstacle: Task[Any] | None = None
        attach_running_loop()
        for notify in on_open:
            notify()

    @abstractmethod
    def _new_order(self) -> Order[Any]:
        """The rule by which it orders tasks, for whoever needs it apart from running tasks."""

    @property
    def device(self) -> Device:
        """Where its work runs."""
        return self._backend.device

    @property
    def name(self) -> str:
        """Its name in errors and traces."""
        return self._name

    @property
    def idle(self) -> bool:
        """Whether all its work, detached work included, has ended."""
        graph.progress()
        with graph.lock:
            return self._notice_if_idle()

    def _notice_if_idle(self) -> bool:
        if self._group.pending:
            return False
        for observer in graph.observers:
            observer.found_idle(self._group)
        return True

    def statistics(self) -> Statistics:
        """How many tasks were `submitted`, are `pending` or `held`, and have `failed`."""
        graph.progress()
        group = self._group
        with graph.lock:
            self._notice_if_idle()
            return Statistics(group.submitted, group.pending, group.held, group.failed)

    def _deferred(
        self, label: str, after: After, bind: Callable[..., Operation], *args: object
    ) -> tuple[Operation, After]:
        """For a call with Tasks among its arrays: its operation, and all that it must follow."""
        if self._recording is not None:
            raise self._recording.refuse(
                "a Task's result is another array in each pass",
                "allocate the array before the `with` block, and have that task write into it",
            )
        deferred = Deferred(label, bind, *args)
        return deferred, deferred.with_dependencies(after)

    def _is_called_by_own_task(self) -> bool:
        if (caller := calling_task()) is None:
            return False
        return (facts := graph.info(caller)).group is self._group and not facts.is_detached

    def _writers_of(self, arrays: Sequence[object]) -> tuple[Task[Any], ...]:
        """The earlier tasks of this queue that have yet to write some host arrays."""
        if not self._group.pending or self._is_called_by_own_task():
            return ()
        graph.progress()
        with graph.lock:
            self._pending_writes = self._pending_writes or PendingWrites(self._group)
            return self._pending_writes.writers_of(arrays)

    def _check_not_pending(self, value: object, reading: str, cure: str) -> None:
        """For a value that is read in the call, and so ahead of the queue's order."""
        if self._group.pending:
            reads, writes, *_ = reach_of(None, (value,))
            if (reads or writes) and (writers := self._writers_of(reads + writes)):
                raise Error(
                    f"{reading} at the call, and {graph.describe(writers[0])} has yet to end and "
                    f"may write an array in that; await it first, or {cure}"
                )

    def _finish_if_possible(self, task: Task[Any]) -> None:
        """What a blocking queue does after each submission."""
        with graph.lock:
            facts = self._obstacle and graph.info(self._obstacle)
            is_held = facts and (facts.state == graph.State.HELD or facts.may_wait_for_peer)
            if is_held and self._obstacle in graph.info(task).predecessors:
                self._obstacle = task  # spares a long backlog from being searched again and again
                return
            for needed in graph.ancestors(task):
                operation = graph.info(needed).operation
                if operation.external or operation.needs_this_thread(needed, True):
                    self._obstacle = task
                    return
        self._obstacle = None
        block_on(task)
        task.done()  # observers must hear that the program knows

    def drain(
        self,
        *,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
    ) -> Task[None]:
        """A Task for everything submitted so far, detached work included. Holds nothing back.

        Once all of it has ended, it raises the first failure that nobody has seen, if any.
        """
        if self._is_inherited:
            self._check_usable()
        return drain(self._group, after, name, timed, keep)

    def cancel(self) -> int:
        """Withdraw all work that has not started, and give the number of those tasks.

        They raise `TaskCancelled`, and later work runs normally. Work that is on a CUDA stream
        counts as started. Withdrawing a send or a collective breaks its `Comm`.
        """
        return self._withdraw(f"{self._group.description} was cancelled", abandon=False)

    def _withdraw(self, reason: str, *, abandon: bool) -> int:
        graph.progress()
        with graph.lock:
            return graph.withdraw(self._group.unfinished, reason, abandon=abandon)

    def aclose(self) -> Task[None]:
        """Refuse new work, and give a Task that acts like `drain`. May be repeated."""
        return self._begin_closing(report=True)

    def close(self) -> None:
        """Like `aclose`, but blocks."""
        is_moot = graph.is_closed() and not self._group.pending  # in a destructor at exit, say
        if not (self._is_inherited or is_moot or self._close_if_idle()):
            self.aclose().wait()

    def _begin_closing(self, *, report: bool) -> Task[None]:
        if self._is_inherited:
            self._check_usable()
        self._closed = True
        return drain(self._group, name="close", report=report, then=self._close_executors)

    def _close_executors(self) -> None:
        self._obstacle = None
        self._executor.close()

    # No way out of a block may leave its work running: the code after it reuses the buffers.

    def _unwind(self, error: BaseException) -> Task[None]:
        """Close without waiting for peers and without raising: `error` is on its way."""
        self._closed = True
        self._withdraw(
            f"{self._group.description} was left on {type(error).__name__}", abandon=True
        )
        return self._begin_closing(report=False)

    def _block_until(self, closing: Task[None]) -> None:
        """Wait for all of its work but that which needs this thread. Ctrl-C ends the wait."""
        try:
            block_on(closing)
            closing.done()  # observers must hear that the program knows
        except WouldDeadlock:
            if not graph.lock.is_held():
                _block_on_those_that_can_end(self._group.unfinished)
        except KeyboardInterrupt:
            process.given_up = closing
            raise

    def __enter__(self) -> Self:
        self._check_usable()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            if not self._is_inherited and not graph.is_closed():
                self._block_until(self._unwind(error))
            return
        try:
            self.close()
        except WouldDeadlock:
            self._block_until(self._begin_closing(report=False))
            raise
        except BaseException as interruption:
            if self._group.pending:
                self.__exit__(type(interruption), interruption, None)
            raise

    async def __aenter__(self) -> Self:
        attach_running_loop()
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            try:
                if not self._close_if_idle():
                    await self.aclose()
            except BaseException as interruption:
                if self._group.pending:
                    await self.__aexit__(type(interruption), interruption, None)
                raise
        elif self._is_inherited or not _may_await(error):
            self.__exit__(kind, error, traceback)
        elif not (closing := self._unwind(error)).done():
            await self._await_through_cancellations(closing)

    async def _await_through_cancellations(self, closing: Task[None]) -> None:
        import anyio

        # asyncio turns Ctrl-C into one more cancellation, which only the count tells from others.
        interrupts = graph.interrupts()
        cancellations: list[BaseException] = []
        try:
            # In trio and anyio, a cancelled scope would cancel each await at once.
            with anyio.CancelScope(shield=True):
                while not closing.done() and graph.interrupts() == interrupts:
                    try:
                        # trio gives Ctrl-C to its main task, which would not wake this one.
                        with anyio.move_on_after(_TRIO_CHECK_SECONDS if in_trio_task() else None):
                            await closing
                    except asyncio.CancelledError as cancellation:
                        cancellations[:] = [cancellation]
        except (GeneratorExit, RuntimeError) as error:
            # anyio refuses to leave a scope outside its task, as when the coroutine is collected.
            if not any(isinstance(each, GeneratorExit) for each in (error, error.__context__)):
                raise
            self._block_until(closing)
            raise GeneratorExit from None
        finally:
            if not closing.done():
                process.given_up = closing
        if cancellations:
            raise cancellations.pop()

    def __repr__(self) -> str:
        pending = self._group.pending
        state = f"{pending} pending" if pending else "closed" if self._closed else "idle"
        return f"<{type(self).__name__} {self._name!r} on {self.device}: {state}>"


def _may_await(error: BaseException) -> bool:
    """A coroutine that is being closed cannot await. An async generator can, in `aclose`."""
    if not isinstance(error, GeneratorExit):
        return True
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    is_generators = bool(frames) and bool(frames[-1].f_code.co_flags & inspect.CO_ASYNC_GENERATOR)
    return is_generators and (in_trio_task() or running_loop() is not None)


def _block_on_those_that_can_end(tasks: list[Task[Any]]) -> None:
    refused: set[Task[Any]] = set()
    for task in tasks:
        try:
            if refused.isdisjoint(graph.info(task).predecessors):
                with graph.lock:
                    end = checkpoint((task,))
                block_on(end)
            else:
                refused.add(task)
        except WouldDeadlock:
            refused.add(task)


def _is_yet_to_write(weak: ref[BaseQueue], array: object) -> bool:
    """Asked when a GPU is about to copy a host array that a kernel captures."""
    if (queue := weak()) is None:
        return False
    if queue._recording is None:
        return bool(queue._writers_of((array,)))
    queue._check_not_pending(array, "a recording reads a captured host array", "use device.mapped")
    queue._recording.copied.append(array)
    return False
