"""Who has a share of which device, and whose turn is next."""

from __future__ import annotations

import itertools
from bisect import bisect_left, insort
from collections.abc import Collection
from dataclasses import dataclass
from heapq import merge
from math import inf
from operator import attrgetter

from .._backend import Device
from .._errors import ClosedError, DeviceError, Error, Overloaded
from .concurrency import Change

_arrivals = itertools.count()
_place_in_line = attrgetter("place")


@dataclass(eq=False, slots=True)
class Account:
    """What is lent of one device."""

    device: Device
    lent: int = 0
    reserved: int = 0

    def can_serve(self, wanted: Device | None) -> bool:
        return (wanted is None or wanted is self.device) and self.device.fault is None


class Claim:
    """One request for a queue. It waits until it has either an `account` or a `refusal`."""

    __slots__ = ("account", "answered", "device", "is_waiting", "place", "refusal", "reserve")

    def __init__(self, device: Device | None, reserve: int, priority: int) -> None:
        self.device, self.reserve = device, reserve
        self.place: tuple[float, int] = priority, next(_arrivals)
        self.is_waiting, self.answered = False, Change()
        self.account: Account | None = None
        self.refusal: Error | None = None


class Ledger:
    """Never awaits, so no cancellation can leave a change half made."""

    def __init__(
        self, devices: list[Device], queues: int, memory: int | None, max_waiting: int | None
    ) -> None:
        self.accounts = [Account(device) for device in devices]
        self.queues, self.memory, self._max_waiting = queues, memory, max_waiting
        #: The waiting claims in order, by the device that they insist on. With a line for each, a
        #: crowd that waits for one device need not be searched whenever another has room.
        self._lines: dict[Device | None, list[Claim]] = {key: [] for key in (None, *devices)}
        self.waiting = 0
        self.released = Change()

    @property
    def is_idle(self) -> bool:
        return not self.waiting and not any(account.lent for account in self.accounts)

    def working(self, device: Device | None = None) -> list[Account]:
        """Of all the devices or of one, those that have not faulted."""
        return [account for account in self.accounts if account.can_serve(device)]

    def fault_error(self, device: Device | None = None) -> DeviceError:
        faulted = [account.device for account in self.accounts] if device is None else [device]
        causes = "; ".join(f"{each} has faulted: {each.fault}" for each in faulted)
        return DeviceError(f"the pool has no device to lend: {causes}. Restart the process")

    def add(self, claim: Claim, *, may_overload: bool) -> None:
        """Answer the claim now, or put it in line."""
        if not self.waiting and (account := self._best(self.accounts, claim)):
            self._grant(claim, account)
            return
        self._join_line(claim)
        limit = self._max_waiting
        if claim.is_waiting and may_overload and limit is not None and self.waiting > limit:
            self._leave_line(claim)
            claim.refusal = Overloaded(
                f"the pool has no queue to lend, and {self.waiting} are waiting already "
                f"(max_waiting={limit}); try again later"
            )

    def overdraw(self, claim: Claim) -> None:
        """Grant the claim now, whatever is lent."""
        if working := self.working():
            self._grant(claim, min(working, key=attrgetter("lent")))
        else:
            claim.refusal = self.fault_error()

    def release(self, claim: Claim) -> None:
        """Give up the claim's loan, or its place in line."""
        if (account := claim.account) is not None:
            claim.account = None
            account.lent -= 1
            account.reserved -= claim.reserve
        elif claim.is_waiting:
            self._leave_line(claim)
        if self.waiting:
            self._answer()
        self.released.notify()

    def blocked_by(self, loans: Collection[Claim]) -> set[Claim]:
        """The waiting claims that are never served while `loans` last, even if all others end."""
        accounts, blocked = self._with_only(loans), set()
        for claim in merge(*self._lines.values(), key=_place_in_line):
            if not self._best(accounts, claim):
                blocked.add(claim)
                accounts = [each for each in accounts if not each.can_serve(claim.device)]
        return blocked

    def fits_beside(self, claim: Claim, loans: Collection[Claim]) -> bool:
        return self._best(self._with_only(loans), claim) is not None

    def _with_only(self, loans: Collection[Claim]) -> list[Account]:
        reserves = [[c.reserve for c in loans if c.account is each] for each in self.accounts]
        return [
            Account(account.device, len(each), sum(each))
            for account, each in zip(self.accounts, reserves, strict=True)
        ]

    def put_first(self, claim: Claim) -> None:
        self._leave_line(claim)
        claim.place = -inf, -next(_arrivals)
        self._join_line(claim)

    def refuse(self, claim: Claim, error: Error) -> None:
        claim.refusal = error if self.working(claim.device) else self.fault_error(claim.device)
        self._leave_line(claim)

    def refuse_waiting(self, reason: str) -> None:
        for line in self._lines.values():
            while line:
                line[-1].refusal = ClosedError(reason)
                self._leave_line(line[-1])

    def _answer(self) -> None:
        """Go through the claims in order. One that must wait keeps its devices from later ones."""
        lines = [line for line in self._lines.values() if line]
        spoken_for: list[Account] = []
        while lines:
            line = min(lines, key=lambda line: line[0].place)
            claim = line[0]
            working = self.working(claim.device)
            if not working:
                claim.refusal = self.fault_error(claim.device)
                self._leave_line(claim)
            elif account := self._best([each for each in working if each not in spoken_for], claim):
                self._grant(claim, account)
                self._leave_line(claim)
            else:
                spoken_for += working
            if claim.is_waiting or not line:
                lines = [other for other in lines if other is not line]

    def _best(self, accounts: list[Account], claim: Claim) -> Account | None:
        best = None
        for account in accounts:
            if (
                account.lent < (self.queues if best is None else best.lent)
                and (self.memory is None or account.reserved + claim.reserve <= self.memory)
                and account.can_serve(claim.device)
            ):
                best = account
        return best

    def _grant(self, claim: Claim, account: Account) -> None:
        claim.account = account
        account.lent += 1
        account.reserved += claim.reserve

    def _join_line(self, claim: Claim) -> None:
        insort(self._lines[claim.device], claim, key=_place_in_line)
        claim.is_waiting = True
        self.waiting += 1
        self._answer()

    def _leave_line(self, claim: Claim) -> None:
        line = self._lines[claim.device]
        del line[bisect_left(line, claim.place, key=_place_in_line)]
        claim.is_waiting = False
        self.waiting -= 1
        claim.answered.notify()
