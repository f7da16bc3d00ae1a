"""Running a function on each item of a stream, with a bounded number under way."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Generic, Self, TypeVar

import anyio
import anyio.lowlevel

from .._errors import ClosedError, Error
from .._queue import Queue
from .concurrency import Background, Change, Outcome, as_failure, failures, is_cancelled, log
from .deadlocks import Waiter
from .loan import Loan

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

T = TypeVar("T")
R = TypeVar("R")


class Map(Generic[T, R]):
    """The context manager that `Pool.map` gives, and the iterator of its results."""

    def __init__(
        self,
        fn: Callable[[Queue, T], Awaitable[R]],
        items: Iterable[T] | AsyncIterable[T],
        loan_for: Callable[[T], Loan],
        in_flight: int,
        ordered: bool,
    ) -> None:
        self._fn, self._loan_for = fn, loan_for
        self._in_flight, self._ordered = in_flight, ordered
        self._items = aiter(items) if isinstance(items, AsyncIterable) else _Pulled(iter(items))
        #: In the order of the results. Unless that is the items', one joins only when it is set.
        self._outcomes: deque[Outcome[R]] = deque()
        self._unstarted: deque[tuple[T, Outcome[R]]] = deque()
        #: How many items have been taken, and not yet given to the consumer.
        self._taken = 0
        self._given, self._news = Change(), Change()
        #: Those who wait for a result. They may have the loans that the items need.
        self._consumers: list[Waiter] = []
        self._background: Background | None = None
        self._is_exhausted = self._has_raised = self._is_stopped = False

    async def __aenter__(self) -> Self:
        if self._background is not None:
            raise Error("a map can be entered only once; call pool.map for each block")
        self._taking = anyio.CancelScope()
        self._background = Background(self._take_items, self._mark_stopped)
        await self._background.start()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._background is not None
        self._taking.cancel()
        try:
            await self._background.stop()
        finally:
            self._unstarted.clear()
            while self._outcomes:
                if (outcome := self._outcomes.popleft()).error is not None:
                    log.error("a pool's item failed, and nothing took it", exc_info=outcome.error)
                    outcome.forget_error()

    def __aiter__(self) -> Self:
        if self._background is None:
            raise Error("a map runs inside its block: `async with pool.map(...) as results:`")
        return self

    async def __anext__(self) -> R:
        while True:
            await anyio.lowlevel.checkpoint_if_cancelled()
            if self._has_raised or (self._is_exhausted and not self._taken):
                raise StopAsyncIteration
            if self._outcomes and self._outcomes[0].is_set:
                break
            if self._is_stopped:
                raise ClosedError("the map was stopped; take its results inside its block")
            self._consumers.append(consumer := Waiter())
            try:
                await self._news.wait()
            finally:
                self._consumers.remove(consumer)
        self._taken -= 1
        self._has_raised = self._outcomes[0].error is not None
        self._given.notify()
        self._news.notify()  # for other consumers, if that was the last
        return self._outcomes.popleft().take()

    def _mark_stopped(self) -> None:
        self._is_stopped = True
        self._news.notify()

    async def _take_items(self, group: TaskGroup) -> None:
        with self._taking:
            while not self._taking.cancel_called:
                if self._taken >= self._in_flight:
                    await self._given.wait()
                    continue
                try:
                    self._unstarted.append((await anext(self._items), self._new_outcome()))
                except StopAsyncIteration:
                    self._is_exhausted = True
                    self._news.notify()
                    return
                except failures() as error:
                    if not is_cancelled(error):
                        self._fail(self._new_outcome(), error)
                    return
                group.start_soon(self._run_next)

    def _new_outcome(self) -> Outcome[R]:
        outcome: Outcome[R] = Outcome()
        self._taken += 1
        if self._ordered:
            self._outcomes.append(outcome)
        return outcome

    async def _run_next(self) -> None:
        # Trio starts tasks in any order. This way the items still ask for their loans in theirs.
        item, outcome = self._unstarted.popleft()
        try:
            loan = self._loan_for(item)
            loan.awaited_by = partial(self._consumers_of, outcome)
            async with loan as queue:
                await anyio.lowlevel.checkpoint_if_cancelled()  # the block may have been left
                try:
                    result = await queue.device.run(self._fn, queue, item)
                except BaseException:
                    self._taking.cancel()  # now, as the loan may take long to end
                    raise
        except failures() as error:
            if not is_cancelled(error):
                self._fail(outcome, error)
        else:
            outcome.set(result)
            self._publish(outcome)

    def _consumers_of(self, outcome: Outcome[R]) -> list[Waiter]:
        return self._consumers if not self._ordered or self._outcomes[0] is outcome else []

    def _fail(self, outcome: Outcome[R], error: BaseException) -> None:
        self._taking.cancel()
        if isinstance(error, StopAsyncIteration):  # it would pass for the end of the results
            stop, error = error, RuntimeError("the function of a map raised StopAsyncIteration")
            error.__cause__ = stop
        outcome.fail(as_failure(error))
        self._publish(outcome)

    def _publish(self, outcome: Outcome[R]) -> None:
        if not self._ordered:
            self._outcomes.append(outcome)
        self._news.notify()


class _Pulled(AsyncIterator[T]):
    """A plain iterator as an async one. An async generator would have to be closed."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items = items

    async def __anext__(self) -> T:
        try:
            return next(self._items)
        except StopIteration:
            raise StopAsyncIteration from None
