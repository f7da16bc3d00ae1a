"""One rank's place in a communicator: the order of its operations, and whether that is broken."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from .._errors import CommError
from .._native import PostingOrder
from .._task import Task, graph
from .._task.internal import defer
from .._task.protocols import Reservation
from .ownership import Guard
from .ticket import Ticket

if TYPE_CHECKING:
    from .endpoint import Endpoint


class Member:
    """All Comms that wrap one MPI communicator share it. Any other Comm has its own."""

    def __init__(self, rank: int, size: int, is_checked: bool) -> None:
        self.rank = rank
        self.sends, self.collectives = (PostingOrder(size, by_tag=False) for _ in range(2))
        self.receives, self.channel_sends, self.channel_receives = (
            PostingOrder(size, by_tag=True) for _ in range(3)
        )
        channels = self.channel_sends, self.channel_receives
        self.orders = (self.sends, self.receives, self.collectives, *channels)
        self.guard = Guard("a Comm", "give each its own dup()") if is_checked else None
        self.halo_guards: WeakSet[Guard] = WeakSet()
        #: The open ones.
        self.endpoints: dict[Endpoint, None] = {}
        #: The task that broke it.
        self.culprit: Task[Any] | None = None
        self._how_it_broke: tuple[str, BaseException | None] = ("", None)

    def open(self, endpoint: Endpoint) -> None:
        if self.culprit is not None and all(each.is_closed for each in self.endpoints):
            self._set_culprit(None)  # the application has started afresh on its communicator
        self.endpoints[endpoint] = None
        endpoint.is_broken = self.culprit is not None

    def tickets(self) -> Iterator[Ticket]:
        """Those of all its tasks that have not ended."""
        for endpoint in self.endpoints:
            for tickets in endpoint.tickets.values():
                yield from tickets

    def broken_error(self) -> CommError:
        how, cause = self._how_it_broke
        error = CommError(
            f"the Comm is broken on rank {self.rank}, because {how} and the peers would match the "
            "wrong message; end the job, or go on with a dup() that was made beforehand"
        )
        error.__cause__ = cause
        return error

    def break_off(self, culprit: Task[Any], fate: str, cause: BaseException | None) -> None:
        """Refuse all further operations, and fail the pending ones that no peer has noticed."""
        if self.culprit is None:
            self._how_it_broke = f"{graph.describe(culprit)} {fate}", cause
            self._set_culprit(culprit)
            defer(self._fail_pending)

    def _set_culprit(self, culprit: Task[Any] | None) -> None:
        self.culprit = culprit
        for order in self.orders:
            order.set_broken(culprit is not None)
        for endpoint in self.endpoints:
            endpoint.is_broken = culprit is not None
            endpoint.rank_state.has_broken |= culprit is not None

    def _fail_pending(self) -> None:
        for ticket in list(self.tickets()):
            if ticket.has_begun and not ticket.ended:
                ticket.withdraw_with_error(self.broken_error())


class ReservedRange(Reservation):
    """The passes between a replay's first and its last, which hold its place in each order.

    They are ordered among themselves, and apart from all that is pending.
    """

    def __init__(self, member: Member) -> None:
        self._orders = member.orders
        self._set_aside: list[Any] = []

    def __enter__(self) -> None:
        self._set_aside = [order.last for order in self._orders]
        for order in self._orders:
            order.last = {}

    def __exit__(self, *exception: object) -> None:
        for order, pending in zip(self._orders, self._set_aside, strict=True):
            order.last = pending
        self._set_aside = []
