"""Collecting the items of concurrent callers into batches."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine
from math import inf
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import anyio
import anyio.lowlevel

from .._errors import ClosedError, Error, Overloaded
from .._queue import Queue
from .concurrency import Background, Change, Outcome, as_failure, failures, is_cancelled, log
from .deadlocks import Waiter
from .loan import Lender, Loan

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

T = TypeVar("T")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Entries(Protocol[R_co]):
    """A batch's results: a sequence, or an array with a row for each item."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> R_co | BaseException: ...


class _Call(Outcome[R], Generic[T, R]):
    """One `submit`, whose caller waits for it to be set."""

    __slots__ = ("answered", "due", "is_wanted", "item")

    def __init__(self, item: T, due: float) -> None:
        super().__init__()
        self.item, self.due, self.is_wanted, self.answered = item, due, True, anyio.Event()


class Batcher(Generic[T, R]):
    """The context manager that `Pool.batcher` gives.

    One batch at a time waits for a loan, and is cut only when it has that. So batches grow by
    themselves while the devices are busy.

    Callers that have loans of their own, as the items of a map do, may have all that there are.
    While any such waits, one batch runs even if no queue is free.
    """

    def __init__(
        self,
        lender: Lender,
        fn: Callable[[Queue, list[T]], Awaitable[Entries[R]]],
        max_size: int,
        max_delay: float,
        max_waiting: int | None,
    ) -> None:
        self._lender, self._fn = lender, fn
        self._max_size, self._max_delay, self._max_waiting = max_size, max_delay, max_waiting
        #: The calls that no batch has yet, oldest first.
        self._waiting: OrderedDict[_Call[T, R], None] = OrderedDict()
        #: Around the batch that is waiting for its loan, if one is.
        self._uncut: anyio.CancelScope | None = None
        self._overdraws = False
        self._running = 0
        #: The unanswered calls whose callers have a loan.
        self._borrowers: dict[_Call[T, R], Waiter] = {}
        self._news = Change()
        self._background: Background | None = None
        self._is_closed = False

    async def __aenter__(self) -> Callable[[T], Coroutine[Any, Any, R]]:
        if self._background is not None:
            raise Error("a batcher can be entered only once; call pool.batcher for each block")
        self._background = Background(self._start_batches, self._refuse_waiting)
        await self._background.start()
        return self._submit

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._background is not None
        if error is not None:
            self._refuse_waiting()
            await self._background.stop()
            return
        try:
            await anyio.lowlevel.checkpoint()  # for the calls whose tasks have only been created
        except BaseException as interruption:
            await self.__aexit__(type(interruption), interruption, None)
            raise
        self._is_closed = True
        self._news.notify()
        await self._background.finish()

    async def _submit(self, item: T) -> R:
        waiting = self._waiting
        if self._is_closed:
            raise ClosedError("the batcher is closed; submit inside its `async with` block")
        self._lender.check_open()
        if self._max_waiting is not None and len(waiting) >= self._max_waiting:
            raise Overloaded(
                f"{len(waiting)} items are waiting for a batch already "
                f"(max_waiting={self._max_waiting}); try again later"
            )
        due = anyio.current_time() + self._max_delay if self._max_delay else -inf
        call: _Call[T, R] = _Call(item, due)
        waiting[call] = None
        if is_borrower := self._lender.has_lent_to_caller():
            self._borrowers[call] = Waiter()
        if is_borrower or len(waiting) in (1, self._max_size):
            self._news.notify()
        try:
            await call.answered.wait()
        except BaseException:
            call.is_wanted = False
            waiting.pop(call, None)
            if not waiting and self._uncut is not None:
                self._uncut.cancel()
            raise
        finally:
            self._borrowers.pop(call, None)
        return call.take()

    def _due(self) -> float:
        """When a batch may be cut, unless more items come."""
        if not self._waiting:
            return inf
        is_ready = self._is_closed or len(self._waiting) >= self._max_size
        return -inf if is_ready else next(iter(self._waiting)).due

    async def _start_batches(self, group: TaskGroup) -> None:
        while self._waiting or not self._is_closed:
            must_run = not self._running and any(call in self._waiting for call in self._borrowers)
            if must_run and self._uncut is not None and not self._overdraws:
                self._uncut.cancel()  # to ask again
            due = inf if self._uncut is not None else self._due()
            if due == inf:
                await self._news.wait()
            elif due <= anyio.current_time():
                self._uncut, self._overdraws = anyio.CancelScope(), must_run
                group.start_soon(self._run_batch, self._uncut)
            else:
                with anyio.CancelScope(deadline=due):
                    await self._news.wait()

    async def _run_batch(self, scope: anyio.CancelScope) -> None:
        calls: list[_Call[T, R]] = []
        loan = Loan(self._lender, is_batch=True, overdraws=self._overdraws)
        loan.awaited_by = self._borrowers.values
        try:
            with scope:
                async with loan as queue:
                    # Callers may have left during the wait, and the others may not be due.
                    if scope.cancel_called or self._due() > anyio.current_time():
                        return
                    calls = self._cut()
                    self._running += 1
                    try:
                        entries = await queue.device.run(
                            self._fn, queue, [call.item for call in calls]
                        )
                    finally:
                        self._running -= 1
                        if self._borrowers:
                            self._news.notify()
                _answer(calls, entries)
        except failures() as error:
            if not is_cancelled(error):
                calls = calls or self._cut()  # the pool may have refused the loan
                _fail(calls, as_failure(error))
        finally:
            if self._uncut is scope:
                self._allow_next_batch()
            _dismiss(calls)
            calls.clear()  # a failure's traceback has this frame, and they have the failure

    def _cut(self) -> list[_Call[T, R]]:
        self._allow_next_batch()
        size = min(self._max_size, len(self._waiting))
        return [self._waiting.popitem(last=False)[0] for _ in range(size)]

    def _allow_next_batch(self) -> None:
        self._uncut = None
        self._news.notify()

    def _refuse_waiting(self) -> None:
        self._is_closed = True
        _dismiss(list(self._waiting))
        self._waiting.clear()


def _answer(calls: list[_Call[T, R]], entries: Entries[R]) -> None:
    if not hasattr(entries, "__len__"):
        raise TypeError(
            f"the function of a batcher gave {type(entries).__name__}; "
            "return a list or an array with an entry for each item"
        )
    if len(entries) != len(calls):
        raise ValueError(
            f"the function of a batcher gave {len(entries)} entries for {len(calls)} items; "
            "return one for each, in order, with an exception in the place of one that failed"
        )
    for call, entry in [(call, entries[k]) for k, call in enumerate(calls)]:
        if not call.is_wanted:
            continue
        if isinstance(entry, BaseException):
            call.fail(as_failure(entry))
        else:
            call.set(entry)


def _fail(calls: list[_Call[T, R]], error: BaseException) -> None:
    wanted = [call for call in calls if call.is_wanted]
    for call in wanted:
        call.fail(error)
    if calls and not wanted:
        log.error("a batch failed after all its callers had left", exc_info=error)


def _dismiss(calls: list[_Call[T, R]]) -> None:
    """Wake the callers, with an error for those that have no outcome."""
    for call in calls:
        if not call.is_set:
            call.fail(ClosedError("the batcher's block was left before this item had its result"))
        call.answered.set()
