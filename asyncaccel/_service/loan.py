"""Lending a queue for the length of a `with` block."""

from __future__ import annotations

import threading
from types import TracebackType

import anyio

from .._backend import Device
from .._errors import ClosedError, Error
from .._queue import Queue
from .._task import Task
from .checks import checked_int
from .deadlocks import Awaiters, Block, Deadlocks, nobody, open_blocks
from .ledger import Claim, Ledger

#: Work that is on a CUDA stream cannot be withdrawn, so a request that times out waits for up to so
#: many tasks. With fewer, the device would run dry before the loop got round to giving it more.
TASKS_IN_FLIGHT = 4


class Lender:
    """What a pool shares with its loans: the ledger, and whether it is open."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.deadlocks = ledger, Deadlocks(ledger)
        self._thread: int | None = None
        self._is_closed = False
        #: Its host tasks wait for abandoned loans. A task group would serve too, but then the pool
        #: could be left only by the task that entered it, and fixtures and frameworks use two.
        self._waiter: Queue | None = None

    def open(self) -> None:
        if self._thread is not None:
            raise Error("a Pool can be entered only once; make a new one")
        self._thread = threading.get_ident()

    def check_open(self) -> None:
        if self._is_closed:
            raise ClosedError("the pool is closed; use it inside its `async with` block")
        if self._thread is None:
            raise Error("the pool is not open; use it as `async with aa.Pool() as pool:`")
        if self._thread != threading.get_ident():
            raise Error("the pool belongs to another thread's event loop; give each loop its own")

    def has_lent_to_caller(self) -> bool:
        return any(block.claim.account in self.ledger.accounts for block in open_blocks())

    def checked_reserve(self, reserve: int) -> int:
        reserve, memory = checked_int(reserve, "reserve", 0), self.ledger.memory
        if memory is not None and reserve > memory:
            raise ValueError(
                f"reserve={reserve:,} can never fit the pool's memory={memory:,} for each device; "
                "split the work, or give the pool more"
            )
        return reserve

    def unwind_later(self, queue: Queue, claim: Claim, error: BaseException) -> Task[None]:
        """Withdraw the queue's work now, and end its loan once the running work has ended."""

        async def abandoned_loan() -> None:
            try:
                await queue.__aexit__(type(error), error, None)
            finally:
                self.ledger.release(claim)

        queue.cancel()
        queue.aclose()
        if self._waiter is None:
            self._waiter = Queue("cpu", name="pool")
        return self._waiter.host_task(abandoned_loan, detached=True)

    async def close(self, error: BaseException | None) -> None:
        """Refuse new claims, and wait for the loans; without an error, for the waiters too."""
        self._is_closed = True
        try:
            while error is None and not self.ledger.is_idle:
                await self.ledger.released.wait()
        except GeneratorExit:
            raise
        except BaseException as interruption:
            await self.close(interruption)
            raise
        if error is not None:
            self.ledger.refuse_waiting(f"the pool was left on {type(error).__name__}")
        if not self.ledger.is_idle or self._waiter is not None:
            await self._wait_through_cancellations()

    async def _wait_through_cancellations(self) -> None:
        cancellations: list[BaseException] = []
        with anyio.CancelScope(shield=True):
            while not self.ledger.is_idle:
                try:
                    await self.ledger.released.wait()
                except anyio.get_cancelled_exc_class() as cancellation:
                    # anyio's shield does not stop asyncio's own `task.cancel()`.
                    cancellations[:] = [cancellation]
            if self._waiter is not None:
                await self._waiter.__aexit__(None, None, None)
        if cancellations:
            raise cancellations.pop()


class Loan:
    """The context manager that `Pool.queue` gives.

    A map or a batcher has a bound of its own, so its loans are never refused as an overload.
    A batch's is not refused in a deadlock either, since the batcher `overdraws` instead.
    """

    def __init__(
        self,
        lender: Lender,
        *,
        reserve: int = 0,
        device: Device | None = None,
        priority: int = 0,
        name: str | None = None,
        abandon_on_cancel: bool = False,
        may_overload: bool = False,
        is_batch: bool = False,
        overdraws: bool = False,
    ) -> None:
        self._lender, self._reserve = lender, lender.checked_reserve(reserve)
        self._device, self._priority, self._name = device, priority, name
        self._abandon_on_cancel, self._may_overload = abandon_on_cancel, may_overload
        self._is_batch, self._overdraws = is_batch, overdraws
        self.awaited_by: Awaiters = nobody
        self._claim: Claim | None = None

    async def __aenter__(self) -> Queue:
        self._lender.check_open()
        if self._claim is not None:
            raise Error("a loan can be entered only once; call pool.queue() for each block")
        claim = self._claim = Claim(self._device, self._reserve, self._priority)
        try:
            if self._overdraws:
                self._lender.ledger.overdraw(claim)
            else:
                self._lender.ledger.add(claim, may_overload=self._may_overload)
            may_hold_up = claim.is_waiting and (self.awaited_by is not nobody or open_blocks())
            if may_hold_up and not self._is_batch:
                await self._lender.deadlocks.wait(claim, self.awaited_by)
            while claim.is_waiting:
                await claim.answered.wait()
            if claim.refusal is not None:
                raise claim.refusal
            assert claim.account is not None
            # A new queue for each loan, so that no failure or stale reference reaches the next.
            self._queue = Queue(
                claim.account.device,
                name=self._name,
                priority=self._priority,
                max_in_flight=TASKS_IN_FLIGHT,
            )
            self._block = Block(claim, self._queue, self.awaited_by)
            return self._queue
        except BaseException:
            claim.refusal = None  # a cycle through its traceback would keep the caller's arrays
            self._lender.ledger.release(claim)  # a cancellation may come after the grant
            raise

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._claim is not None
        self._block.end()
        if not self._abandon_on_cancel or isinstance(error, GeneratorExit):
            try:
                await self._queue.__aexit__(kind, error, traceback)
            finally:
                self._lender.ledger.release(self._claim)
        elif error is None:
            try:
                await self._queue.aclose()
            except BaseException as interruption:
                await self.__aexit__(type(interruption), interruption, None)
                raise
            self._lender.ledger.release(self._claim)
        else:
            unwound = self._lender.unwind_later(self._queue, self._claim, error)
            if not isinstance(error, anyio.get_cancelled_exc_class()):
                await unwound
