"""The ranks of a communicator that share a process, and their rendezvous for collectives.

Each rank numbers its collectives as it submits them. When all local ranks have brought their part
of the next number, one rendezvous runs the collective for them all. No two rendezvous overlap, so
every process makes the same MPI calls in the same order, whatever order the inputs became ready in.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from ..._errors import CommError
from ..._task import Procedure, Steps, Task, step
from ..._task.environment import is_switched_on
from ..._task.failure import own_copy
from ..._task.internal import defer
from ..endpoint import Endpoint
from ..library import collectives_take_device, mpi
from ..poller import as_comm_error, poller
from ..rank_map import RankMap
from ..ticket import Mismatch, OrderTicket
from ..transport.direct import Direct
from ..transport.mailboxes import Mailboxes
from ..transport.posting_order import Route
from ..transport.transfer import Transport
from .hierarchical import HierarchicalCollectives
from .mpi_collectives import MpiCollectives

if TYPE_CHECKING:
    from .base import Part


class CollectiveTicket(OrderTicket):
    """One rank's ticket for one collective, numbered in the order of submission."""

    __slots__ = ("number", "part")

    peer_depends_on_it = True

    def __init__(self, endpoint: Endpoint, owner: Task[Any]) -> None:
        OrderTicket.__init__(self, endpoint, owner)
        self.number = endpoint.collectives_submitted
        endpoint.collectives_submitted += 1
        #: What the rank has brought, or for a lone MPI call its buffers. None until it arrives.
        self.part: Any = None

    def owner_ended(self) -> None:
        super().owner_ended()
        if self.part is None:
            defer(partial(self.endpoint.local_ranks.fail_tickets_after, self.endpoint, self.number))

    def awaits_turn(self) -> bool:
        return self.part is not None and self.number > self.endpoint.local_ranks.current

    def is_behind(self, earlier: OrderTicket) -> bool:
        return isinstance(earlier, CollectiveTicket) and earlier.part is None

    def describe(self) -> str:
        return f"on all {self.endpoint.size} ranks, as collective {self.number + 1} of its Comm"


class LocalRanks(HierarchicalCollectives):
    def __init__(self, rank_map: RankMap, mpi_collectives: MpiCollectives | None) -> None:
        super().__init__(rank_map, mpi_collectives)
        self.transport = self.new_transport(mpi_collectives)
        self.is_checked = is_switched_on("ASYNCACCEL_CHECK")
        #: Collectives that only move data can give MPI device arrays.
        self.passes_device = (
            isinstance(self.transport, Direct)
            and self.transport.takes_device
            and collectives_take_device()
        )
        #: What all channels share, made for the first one.
        self.private: tuple[MpiCollectives | None, Transport] | None = None
        self.channels_opened = 0
        self._open_endpoints = len(rank_map.local)
        #: The tickets that wait for their rendezvous, by the collective's number and then by rank.
        self._arrived: dict[int, dict[int, CollectiveTicket]] = {}
        #: The number of the collective whose turn it is.
        self.current = 0
        self._in_rendezvous = False
        #: The failure of an earlier rendezvous, after which no other can be held.
        self._failure: BaseException | None = None

    def new_transport(self, mpi_collectives: MpiCollectives | None) -> Transport:
        if mpi_collectives is not None and self.rank_map.most_slots == 1:
            return Direct(mpi_collectives.comm)
        return Mailboxes(self.rank_map, mpi_collectives and mpi_collectives.comm)

    def new_route(self, endpoint: Endpoint, transport: Transport) -> Route:
        return Route(endpoint, transport, is_private=transport is not self.transport)

    def leave(self) -> None:
        self._open_endpoints -= 1
        self._free_if_unused()

    def _free_if_unused(self) -> None:
        if not self._open_endpoints and not self._in_rendezvous:
            for mpi_collectives in (self.mpi_collectives, self.private and self.private[0]):
                if mpi_collectives:
                    mpi_collectives.free()

    def arrive(self, ticket: CollectiveTicket, part: Part) -> None:
        """Bring a rank's part. The ticket ends with that rank's result."""
        if self._failure is not None:
            raise own_copy(self._failure)
        if ticket.endpoint.culprit is not None:
            raise ticket.endpoint.broken_error()
        ticket.part = part
        self._arrived.setdefault(ticket.number, {})[ticket.endpoint.rank] = ticket
        self._start_rendezvous_if_complete()

    def is_free_for(self, number: int) -> bool:
        """Whether a collective's only MPI call may be made now, with no rendezvous."""
        return (
            number == self.current
            and len(self.rank_map.local) == 1
            and not (self._in_rendezvous or self.is_checked or self._failure)
        )

    def pass_turn(self) -> None:
        self.current += 1
        if self._arrived:
            self._start_rendezvous_if_complete()

    def _start_rendezvous_if_complete(self) -> None:
        local = self.rank_map.local
        if not self._in_rendezvous and len(self._arrived.get(self.current, ())) == len(local):
            self._in_rendezvous = True
            tickets = self._arrived.pop(self.current)
            step(_Rendezvous(self, [tickets[rank] for rank in local]))

    def end_rendezvous(self, failure: BaseException | None) -> None:
        self._in_rendezvous, self._failure = False, failure
        if failure is None:
            self.pass_turn()
        else:
            waiting, self._arrived = self._arrived, {}
            for ticket in (ticket for tickets in waiting.values() for ticket in tickets.values()):
                ticket.end(error=ticket.endpoint.broken_error())
        self._free_if_unused()

    def fail_tickets_after(self, endpoint: Endpoint, missing: int) -> None:
        """Fail a rank's later collectives, which wait for number `missing` that it never joins."""
        for number, tickets in list(self._arrived.items()):
            if number > missing and endpoint.rank in tickets:
                tickets.pop(endpoint.rank).end(error=endpoint.broken_error())

    def waiting_for(self, endpoint: Endpoint) -> list[Task[Any]]:
        """The other local ranks' tasks for the first collective that a rank has not submitted."""
        return [
            ticket.owner
            for ticket in self._arrived.get(endpoint.collectives_submitted, {}).values()
        ]

    def compare(self, parts: list[Part], *, everywhere: bool) -> Steps[None]:
        """Raise if ranks disagree about the collective: the local ones, or all."""
        terms = [(part.rank, *part.terms()) for part in parts]
        if everywhere and self.mpi_collectives is not None:
            terms = yield from self.gather_notes([_spelled(*each) for each in terms])
        first = next((each for each in terms if each[2] is not None), terms[0])
        for other in terms:
            if other[1] != first[1] or (other[2] is not None and other[2] != first[2]):
                sides = [_spelled(*each) for each in (first, other)]
                kind = Mismatch if everywhere or self.mpi_collectives is None else CommError
                raise kind(
                    "the ranks disagree about a collective: "
                    + ", but ".join(
                        f"rank {r} called {call}{data or ''}" for r, call, data in sides
                    )
                    + "; all must submit the same collectives in the same order, so give "
                    "concurrent coroutines a dup() each"
                )


def _spelled(rank: int, call: str, data: Any) -> tuple[int, str, str | None]:
    if isinstance(data, tuple):
        data = " with {} {} and dtype {}".format(*data)
    return rank, call, data


class _Rendezvous(Procedure):
    label = "rendezvous"

    def __init__(self, local_ranks: LocalRanks, tickets: list[CollectiveTicket]) -> None:
        self._local_ranks, self._tickets = local_ranks, tickets

    def steps(self, task: Task[Any]) -> Steps[None]:
        local_ranks, tickets = self._local_ranks, self._tickets
        parts = [ticket.part for ticket in tickets]
        try:
            if local_ranks.mpi_collectives is not None:
                poller.check_running()
            if local_ranks.is_checked or len(parts) > 1:
                yield from local_ranks.compare(parts, everywhere=local_ranks.is_checked)
            results = yield from parts[0].operation.rendezvous(local_ranks, parts)
        except Exception as error:
            is_from_mpi = local_ranks.mpi_collectives is not None and isinstance(
                error, mpi().Exception
            )
            failure = as_comm_error(error) if is_from_mpi else error
            for ticket in tickets:
                ticket.end(error=own_copy(failure))
            local_ranks.end_rendezvous(None if isinstance(error, Mismatch) else failure)
        else:
            for ticket, result in zip(tickets, results, strict=True):
                ticket.end(result)
            local_ranks.end_rendezvous(None)
