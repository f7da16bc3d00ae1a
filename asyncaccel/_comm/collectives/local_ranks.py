"""The ranks of a communicator that share a process, and their rendezvous for collectives.

Each rank's collectives get their turn in the order of submission. When it has come on all local
ranks, one rendezvous runs the collective for them all. No two rendezvous overlap, so every process
makes the same MPI calls in the same order, whatever order the inputs became ready in.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._array import Array
from ..._errors import CommError
from ..._kernel import MAX, SUM
from ..._native import Communicator, RequestKind, RequestSpec
from ..._task import Procedure, Steps, Task, step
from ..._task.failure import own_copy
from ..agreement import LEFT, NUMBERS, Field, field, signature_of
from ..engines.base import Engine
from ..engines.mpi import MpiEngine
from ..engines.threads import ThreadEngine
from ..leaving import Departures
from ..library import collectives_take_device
from ..ordering import Member
from ..poller import poller
from ..processes import THREADS_CHANNEL_TAG, Processes
from ..rank_map import RankMap
from ..staging import BYTE
from ..ticket import Mismatch, PythonTicket, outcome_of
from .hierarchical import HierarchicalCollectives
from .mpi_collectives import MpiCollectives

if TYPE_CHECKING:
    from ..endpoint import Endpoint
    from .base import Part

#: An announcement's first packet: its length in bytes, and as many of them as fit.
_PACKET = np.zeros(64, np.int64)
_PACKET_FIELDS = [field(SUM, _PACKET.dtype, _PACKET.dtype, _PACKET.size)]


class CollectiveTicket(PythonTicket):
    """One rank's ticket for one collective. It keeps its turn until the rendezvous has ended."""

    __slots__ = ("part",)

    def __init__(self, endpoint: Endpoint, owner: Task[Any]) -> None:
        order = endpoint.member.collectives
        spec = RequestSpec(
            RequestKind.TURN, order=order, endpoint=endpoint, peer_depends_on_it=True
        )
        super().__init__(spec, owner)

    def bring(self, part: Part) -> None:
        """The ticket ends with this rank's result."""
        self.part = part
        self.start(self.endpoint.local_ranks.arrive)


class LocalRanks(HierarchicalCollectives):
    def __init__(
        self, rank_map: RankMap, processes: Processes | None, is_checked: bool = True
    ) -> None:
        super().__init__(rank_map, None if processes is None else MpiCollectives(processes))
        self.processes, self.is_checked = processes, is_checked
        #: False for a communicator of the application's, whose messages are plain.
        self.is_ours = processes is None or processes.is_ours
        self.native = Communicator(0, 0, 1, 0, 0) if processes is None else processes.native
        self.members = {rank: Member(rank, rank_map.size, is_checked) for rank in rank_map.local}
        #: Every rank has a process to itself, so collectives need no rendezvous.
        self.is_one_each = rank_map.most_slots == 1
        #: The engine for `send` and `recv`; then the one for all halos, once there is a halo.
        self.engines: list[Engine] = [
            MpiEngine(processes, is_checked and self.is_ours)
            if processes is not None and self.is_one_each
            else ThreadEngine(rank_map, processes, is_checked)
        ]
        #: Collectives that only move data can give MPI device arrays.
        self.passes_device = (
            isinstance(self.engines[0], MpiEngine)
            and self.engines[0].takes_device
            and collectives_take_device()
        )
        self.needs_side = processes is not None and processes.side is None
        self.departures = Departures(self)
        self._channels_opened = 0
        #: The tickets whose turn has come, by rank.
        self._arrived: dict[int, CollectiveTicket] = {}
        self._in_rendezvous = False
        #: The failure of an earlier rendezvous, after which no other can be held.
        self._failure: BaseException | None = None

    def open_channel(self) -> tuple[Engine, int]:
        """The engine and the tag of a new channel."""
        processes = self.processes
        if len(self.engines) == 1:
            self.engines.append(
                MpiEngine(processes, self.is_checked, processes.channel_tags)
                if processes is not None and self.is_one_each
                else ThreadEngine(self.rank_map, processes, self.is_checked, THREADS_CHANNEL_TAG)
            )
        engine, number = self.engines[1], self._channels_opened
        self._channels_opened += 1
        if isinstance(engine, MpiEngine):
            engine.channels = min(self._channels_opened, engine.max_tag + 1)
        return engine, number % (engine.max_tag + 1)

    def arrive(self, ticket: CollectiveTicket) -> None:
        if self._failure is not None:
            ticket.end(error=own_copy(self._failure))
        elif ticket.endpoint.is_broken:
            ticket.end(error=ticket.endpoint.member.broken_error())
        else:
            self._arrived[ticket.endpoint.rank] = ticket
            self.start_rendezvous_if_complete()

    def start_rendezvous_if_complete(self) -> None:
        is_complete = len(self._arrived) + len(self.departures.absent) == len(self.members)
        if self._arrived and is_complete and not self._in_rendezvous:
            tickets, self._arrived, self._in_rendezvous = self._arrived, {}, True
            step(_Rendezvous(self, [tickets[rank] for rank in sorted(tickets)]))

    def end_rendezvous(self, failure: BaseException | None) -> None:
        self._in_rendezvous, self._failure = False, failure

    def agree(
        self, parts: list[Part], fields: Sequence[Field | None] = (), *buffers: Array
    ) -> Steps[None]:
        """Raise on every rank unless all make the same call. `fields` reduce data into a result."""
        terms = [part.terms() for part in parts]
        terms += ((rank, LEFT, None) for rank in self.departures.absent)
        signature = signature_of(tuple(terms), tuple(fields))
        spec = RequestSpec(
            RequestKind.COLLECTIVE, self.native, signature=signature, is_checked=True
        )
        yield from outcome_of(spec, *buffers)

    def agree_and_widen(self, parts: list[Part]) -> Steps[None]:
        """Likewise, and give single numbers the widest type that any rank has."""
        if not all(part.operation.mixes for part in parts):
            yield from self.agree(parts)
            return
        kinds = np.array([max(NUMBERS.index(part.data.dtype) for part in parts), 0])
        yield from self.agree(parts, [field(MAX, kinds.dtype, kinds.dtype, 1)], kinds, kinds[1:])
        for part in parts:
            part.data = part.data.astype(NUMBERS[kinds[1]], copy=False)

    def announce(self, parts: list[Part], data: Array | None) -> Steps[Array]:
        """Compare the ranks, and give every process the host bytes that only the root has."""
        operation, mpi_collectives = parts[0].operation, self.mpi_collectives
        process = self.rank_map.process_of[operation.root]
        packet = _PACKET.copy()
        head = packet[1:].view(BYTE)
        if data is not None:
            packet[0], head[: data.size] = data.size, data[: head.size]
        # Only the root's packet is not zero, so the comparison's sum broadcasts it.
        if operation.is_compared:
            yield from self.agree(parts, _PACKET_FIELDS, packet, packet)
        elif mpi_collectives is not None:
            yield from mpi_collectives.bcast(packet.view(BYTE), process)
        if (size := int(packet[0])) <= head.size:
            return head[:size]
        data = np.empty(size, BYTE) if data is None else data
        if mpi_collectives is not None:
            yield from mpi_collectives.bcast(data, process)
        return data

    def announce_note(self, parts: list[Part], note: Any) -> Steps[Any]:
        """Likewise for a small value of built-in types and dtypes, which is not `None`."""
        is_sent = note is not None and self.processes is not None
        data = np.frombuffer(pickle.dumps(note), BYTE) if is_sent else None
        data = yield from self.announce(parts, data)
        return pickle.loads(data) if note is None else note


class _Rendezvous(Procedure):
    label = "rendezvous"

    def __init__(self, local_ranks: LocalRanks, tickets: list[CollectiveTicket]) -> None:
        self._local_ranks, self._tickets = local_ranks, tickets

    def steps(self, task: Task[Any]) -> Steps[None]:
        local_ranks, tickets = self._local_ranks, self._tickets
        parts = [ticket.part for ticket in tickets]
        operation = parts[0].operation
        try:
            if local_ranks.processes is not None:
                poller.check_running()
            if operation.is_compared and not operation.agrees_by_itself(parts[0].data):
                yield from local_ranks.agree_and_widen(parts)
            results = yield from operation.rendezvous(local_ranks, parts)
        except Mismatch as error:
            local_ranks.end_rendezvous(None)
            for ticket in tickets:
                ticket.end(error=CommError(*error.args), is_in_step=True)
        except Exception as error:
            local_ranks.end_rendezvous(error)
            for ticket in tickets:
                ticket.end(error=own_copy(error))
        else:
            local_ranks.end_rendezvous(None)
            for ticket, result in zip(tickets, results, strict=True):
                ticket.end(result)
