"""Ending the waits of blocks that have a loan and ask for another, when none of them can go on."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextvars import ContextVar, Token
from math import inf
from time import monotonic
from typing import TypeAlias

import anyio

from .._errors import Error
from .._queue import Queue
from .ledger import Claim, Ledger

#: A block's own wait may end without a loan, by a timeout around it, so it gets this long.
OWN_WAIT_SECONDS = 1.0
#: Nothing tells whether a block awaits a task that it has started, as with `gather`, or has left it
#: to run on. It is taken to await it once its own queue has had no work for this long.
CHILD_WAIT_SECONDS = 10.0
_CHECK_SECONDS = 0.25
#: The requests in line mostly run the same code, and would each spend the whole patience on the
#: same deadlock. So for a while after one, the next is looked for this often and ended at once.
_RECHECK_SECONDS = 0.005
_ALERT_SECONDS = 1.0

#: Those of this task, and of the tasks that started it. Some may have ended since.
_blocks: ContextVar[tuple[Block, ...]] = ContextVar("blocks", default=())
_probe: ContextVar[None] = ContextVar("probe")


def open_blocks() -> tuple[Block, ...]:
    return tuple(block for block in _blocks.get() if block.queue is not None)


class Waiter:
    """A coroutine that waits for a loan, a map's result or a batch, and the blocks around it."""

    __slots__ = ("around", "own", "since")

    def __init__(self) -> None:
        self.around, self.since = open_blocks(), monotonic()
        #: Those that its own task has entered, and not a task that started it.
        self.own = [block for block in self.around if block.is_this_tasks()]


#: Gives those who are waiting for a loan's block to end: a map's consumers, or a batcher's callers.
Awaiters: TypeAlias = Callable[[], Iterable[Waiter]]


def nobody() -> tuple[()]:
    return ()


class Block:
    """The `with` block of a loan."""

    __slots__ = ("_submitted", "_token", "_worked_at", "awaited_by", "claim", "queue")

    def __init__(self, claim: Claim, queue: Queue, awaited_by: Awaiters) -> None:
        self.claim, self.awaited_by = claim, awaited_by
        self._token: Token[None] | None = _probe.set(None)
        #: None once the block is being left, after which it waits only for its queue's work.
        self.queue: Queue | None = queue
        self._submitted, self._worked_at = 0, -inf
        _blocks.set((self, *open_blocks()))

    def end(self) -> None:
        self.queue, self.awaited_by, self._token = None, nobody, None

    def is_this_tasks(self) -> bool:
        """Each task has a context of its own, and a token resets only the one that made it.

        Asking anyio for the current task would make every loan a third dearer.
        """
        assert self._token is not None
        try:
            _probe.reset(self._token)
        except ValueError:
            return False
        self._token = _probe.set(None)
        return True

    def worked_at(self, now: float) -> float:
        """When its queue was last seen to have work, or infinity if it has some now."""
        assert self.queue is not None
        submitted, pending, *_ = self.queue.statistics()
        if pending or submitted != self._submitted:
            self._submitted, self._worked_at = submitted, now
        return inf if pending else self._worked_at


class Deadlocks:
    """Watches the waiting claims that may keep a loan from ending.

    A deadlock is ended by letting one of them go first if that is enough, and otherwise by refusing
    the last. So the pool's `queues` and `memory` still hold.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        #: Each with its asker and those who await it. The first one's coroutine does the checking.
        self._watched: OrderedDict[Claim, tuple[Waiter, Awaiters]] = OrderedDict()
        self._check_at = self._alert_until = 0.0
        #: How long the latest deadlock had lasted, which counts for the next while on the alert.
        self._credit = 0.0

    async def wait(self, claim: Claim, awaited_by: Awaiters) -> None:
        """Until the claim is answered."""
        self._watched[claim] = Waiter(), awaited_by
        try:
            while claim.is_waiting:
                if claim is not next(iter(self._watched)):
                    await claim.answered.wait()
                elif (now := monotonic()) >= self._check_at:
                    self._check(now)
                else:
                    with anyio.move_on_after(self._check_at - now):
                        await claim.answered.wait()
        finally:
            was_first = claim is next(iter(self._watched))
            del self._watched[claim]
            if was_first and self._watched:
                next(iter(self._watched)).answered.notify()

    def _check(self, now: float) -> None:
        if now > self._alert_until:
            self._credit = 0.0
        holding_up = {
            claim: loans
            for claim, (asker, awaited_by) in self._watched.items()
            if claim.is_waiting and (loans := self._held_up_by([asker, *awaited_by()], now))
        }
        # A claim that will be served holds up no loan for good, so others may be served in turn.
        while holding_up:
            kept = set().union(*holding_up.values())
            blocked = self._ledger.blocked_by(kept)
            if holding_up.keys() <= blocked:
                self._break(list(holding_up), kept, now)
                break
            holding_up = {claim: loans for claim, loans in holding_up.items() if claim in blocked}
        self._check_at = now + (_RECHECK_SECONDS if self._credit else _CHECK_SECONDS)

    def _held_up_by(self, waiters: list[Waiter], now: float) -> set[Claim]:
        """The loans that do not end while these wait."""
        loans: set[Claim] = set()
        while waiters:
            waiter = waiters.pop()
            for block in waiter.around:
                if block.queue is None or block.claim in loans:
                    continue
                if block in waiter.own:
                    due = waiter.since + OWN_WAIT_SECONDS
                else:
                    due = max(waiter.since, block.worked_at(now)) + CHILD_WAIT_SECONDS
                if due <= now + self._credit:
                    loans.add(block.claim)
                    waiters += block.awaited_by()
        return loans

    def _break(self, claims: list[Claim], kept: set[Claim], now: float) -> None:
        ledger = self._ledger
        self._credit = max(self._credit, now - self._watched[claims[-1]][0].since)
        self._alert_until = now + _ALERT_SECONDS
        for claim in claims:
            if ledger.fits_beside(claim, kept):
                return ledger.put_first(claim)
        # Otherwise the loan that is freed would go to a new request, which would deadlock in turn.
        for claim in reversed(claims[:-1]):
            ledger.put_first(claim)
        lacks = f"queues={ledger.queues}"
        if ledger.memory is not None:
            lacks += f", memory={ledger.memory:,}, and this asks for reserve={claims[-1].reserve:,}"
        return ledger.refuse(
            claims[-1],
            Error(
                f"deadlock: this loan can be given only when another ends ({lacks}), and the "
                "blocks that have those are waiting for loans too, or have started tasks that are. "
                "Pass the block's queue on instead of asking for a second, or ask after the block"
            ),
        )
