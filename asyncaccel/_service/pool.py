"""The pool of queues."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager
from numbers import Real
from types import TracebackType
from typing import Any, NamedTuple, Self, TypeVar, overload

from .._backend import Device, default_devices
from .._backend import device as find_device
from .._queue import Queue
from .batcher import Batcher, Entries
from .checks import check_function, checked_int, checked_limit
from .ledger import Ledger
from .loan import Lender, Loan
from .mapping import Map

T = TypeVar("T")
R = TypeVar("R")


class PoolStatistics(NamedTuple):
    """A pool's present load, over all its devices."""

    #: Queues that are lent, and requests that are waiting for one.
    lent: int
    waiting: int
    #: The bytes that the loans have reserved.
    reserved: int


class Pool:
    """Lends the queues of one or more devices to the coroutines of one event loop.

    Use it in an `async with` block. Leaving that refuses new requests, serves those that are
    waiting, and waits for every loan. On an exception, those that are waiting get `ClosedError`.

    Args:
        devices: Each as for `asyncaccel.device`. By default, `default_devices()`.
        queues: How many queues of each device may be lent at once.
        memory: How many bytes of each device its loans may `reserve` together.
        max_waiting: How many may wait for a queue. Beyond that, `queue` raises `Overloaded`.
    """

    def __init__(
        self,
        devices: Iterable[str | Device] | str | Device | None = None,
        *,
        queues: int = 4,
        memory: int | None = None,
        max_waiting: int | None = None,
    ) -> None:
        if isinstance(devices, str | Device):
            devices = [devices]
        found = default_devices() if devices is None else list(map(find_device, devices))
        if not found or len(set(found)) < len(found):
            raise ValueError(
                f"a pool needs one or more devices, each once, not {list(map(str, found))}; "
                "queues= says how many loans each may have"
            )
        self._ledger = Ledger(
            found,
            checked_int(queues, "queues", 1),
            checked_limit(memory, "memory", 0),
            checked_limit(max_waiting, "max_waiting", 0),
        )
        self._lender = Lender(self._ledger)

    @property
    def devices(self) -> list[Device]:
        """Its devices, those that have faulted included."""
        return [account.device for account in self._ledger.accounts]

    def statistics(self) -> PoolStatistics:
        """How many queues are `lent`, how many are `waiting` for one, and the bytes `reserved`."""
        accounts = self._ledger.accounts
        lent, reserved = sum(a.lent for a in accounts), sum(a.reserved for a in accounts)
        return PoolStatistics(lent, self._ledger.waiting, reserved)

    async def __aenter__(self) -> Self:
        self._lender.open()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._lender.close(error)

    def queue(
        self,
        *,
        reserve: int = 0,
        device: str | Device | None = None,
        priority: int = 0,
        name: str | None = None,
        abandon_on_cancel: bool = False,
    ) -> AbstractAsyncContextManager[Queue, None]:
        """Lend a queue of the device with the fewest loans, for an `async with` block.

        The block ends as a Queue's does. The device gets only a few of its tasks at a time, so a
        cancellation withdraws nearly all. A GPU that has faulted is not lent.

        Args:
            reserve: Bytes to count against the pool's `memory` during the loan.
            device: The one of the pool's devices that it must be.
            priority: Lower is served first, and equals in their order of arrival. It is also the
                queue's priority.
            name: The queue's name.
            abandon_on_cancel: Let a cancellation leave the block at once. The loan then lasts
                until its running work has ended.
        """
        chosen = None if device is None else find_device(device)
        if chosen is not None and chosen not in self.devices:
            raise ValueError(f"{chosen} is not among the devices of {self!r}; choose one of them")
        return Loan(
            self._lender,
            reserve=reserve,
            device=chosen,
            priority=checked_int(priority, "priority"),
            name=name,
            abandon_on_cancel=abandon_on_cancel,
            may_overload=True,
        )

    @overload
    async def each(self, fn: Callable[[Queue], Awaitable[R]]) -> dict[Device, R]: ...

    @overload
    async def each(self, fn: Callable[[Queue], R]) -> dict[Device, R]: ...

    async def each(self, fn: Callable[[Queue], object]) -> dict[Device, Any]:
        """Run `fn(queue)` on every device that works, and give the results once its work has ended.

        It is called on the event loop, and what it returns is awaited if it can be. The first
        failure cancels the others, and is raised.
        """

        async def run(queue: Queue, device: Device) -> tuple[Device, object]:
            result = fn(queue)
            return device, await result if inspect.isawaitable(result) else result

        def loan_for(device: Device) -> Loan:
            return Loan(self._lender, device=device)

        check_function(fn, "fn(queue)")
        self._lender.check_open()
        if not (devices := [account.device for account in self._ledger.working()]):
            raise self._ledger.fault_error()
        async with Map(run, devices, loan_for, len(devices), ordered=False) as pairs:
            results = {device: result async for device, result in pairs}
        return {device: results[device] for device in devices}

    def map(
        self,
        fn: Callable[[Queue, T], Awaitable[R]],
        items: Iterable[T] | AsyncIterable[T],
        *,
        in_flight: int | None = None,
        ordered: bool = True,
        reserve: int | Callable[[T], int] = 0,
    ) -> AbstractAsyncContextManager[AsyncIterator[R], None]:
        """Run `await fn(queue, item)` with a loan for each item; the block iterates the results.

        After a failure no more items are taken. The `async for` raises the first in the order of
        the results, and others are logged. Leaving the block cancels the rest, and waits for it.

        Args:
            fn: An `async def`, or another function that returns something to await.
            items: A plain or async iterable, which may be endless.
            in_flight: How many items may have been taken and not yet given to the consumer. By
                default, as many as the pool has queues.
            ordered: Give the results in the order of the items, and not as they come.
            reserve: As for `queue`, or a function of the item that gives that.
        """

        def loan_for(item: T) -> Loan:
            return Loan(self._lender, reserve=reserve(item) if callable(reserve) else reserve)

        check_function(fn, "await fn(queue, item)")
        self._lender.check_open()
        if not callable(reserve):
            self._lender.checked_reserve(reserve)
        every_queue = self._ledger.queues * len(self._ledger.accounts)
        limit = checked_limit(in_flight, "in_flight", 1) or every_queue
        return Map(fn, items, loan_for, limit, ordered)

    def batcher(
        self,
        fn: Callable[[Queue, list[T]], Awaitable[Entries[R]]],
        *,
        max_size: int,
        max_delay: float = 0.0,
        max_waiting: int | None = None,
    ) -> AbstractAsyncContextManager[Callable[[T], Coroutine[Any, Any, R]], None]:
        """Give the block a function `submit`, which collects concurrent calls into batches.

        `await submit(item)` gives that item's entry of `await fn(queue, items)`, or raises it if it
        is an exception. A cancelled caller returns at once. A normal exit finishes what was
        submitted; on an exception, the batches are cancelled and their callers get `ClosedError`.

        Args:
            fn: Gives a list or an array with an entry for each item. If it raises, all fail.
            max_size: The most items in a batch.
            max_delay: The seconds that an item waits for its batch to fill, while a queue is free.
            max_waiting: How many items may wait for a batch. Then `submit` raises `Overloaded`.
        """
        check_function(fn, "await fn(queue, items)")
        self._lender.check_open()
        if not isinstance(max_delay, float | Real):
            raise TypeError(f"max_delay must be a number of seconds, not {max_delay!r}")
        if not max_delay >= 0:
            raise ValueError(f"max_delay must be at least 0 seconds, not {max_delay}")
        size = checked_int(max_size, "max_size", 1)
        limit = checked_limit(max_waiting, "max_waiting", 1)
        return Batcher(self._lender, fn, size, float(max_delay), limit)

    def __repr__(self) -> str:
        lent, waiting, _ = self.statistics()
        return f"<Pool of {', '.join(map(str, self.devices))}: {lent} lent, {waiting} waiting>"
