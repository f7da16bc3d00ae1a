"""One rank's side of a communicator: what it has pending, and whether it is broken or closed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._array import Array
from .._backend import Device, device
from .._backend.placement import Placement, assigned
from .._errors import ClosedError, CommError
from .._task import (
    Group,
    Operation,
    Task,
    drain,
    graph,
)
from .._task.internal import defer
from .options import Options, submit
from .reservation import ReservedRange
from .ticket import OrderTicket

if TYPE_CHECKING:
    from .collectives.local_ranks import LocalRanks
    from .transport.posting_order import Route


class RankState:
    """What one rank's first Comm shares with all that come from it by `dup` and `split`."""

    def __init__(self, rank: int, placement: Placement) -> None:
        #: Its number in the first Comm, which traces and diagnostics go by.
        self.rank = rank
        self.placement = placement
        self.open: dict[Endpoint, None] = {}
        self.has_broken = False

    def device(self) -> Device:
        """The rank's default device, whichever thread asks."""
        token = assigned.set(self.placement)
        try:
            return device()
        finally:
            assigned.reset(token)


class Endpoint:
    def __init__(self, local_ranks: LocalRanks, rank: int, rank_state: RankState) -> None:
        self.local_ranks = local_ranks
        self.rank = rank
        self.size = local_ranks.rank_map.size
        self.rank_state = rank_state
        rank_state.open[self] = None
        self.group = Group(f"rank {rank} of a Comm of {self.size}")
        self.group.rank = rank_state.rank
        self.route = local_ranks.new_route(self, local_ranks.transport)
        #: The route of all its channels, once one has been opened.
        self.private_route: Route | None = None
        self.collectives_submitted = 0
        #: The tickets of each task that has not ended, on whichever queue.
        self.tickets: dict[Task[Any], Sequence[OrderTicket]] = {}
        #: The task that broke it.
        self.culprit: Task[Any] | None = None
        self._how_it_broke: tuple[str, BaseException | None] = ("", None)
        self.closing: Task[None] | None = None
        self.generation = graph.generation()

    def submit(self, operation: Operation, arrays: Sequence[Array], options: Options) -> Task[Any]:
        """Submit an operation that touches `arrays`, as `options` say."""
        if self.culprit or self.closing or self.generation != graph.generation():
            self.check_usable()
        return submit(self.group, operation, arrays, **options)

    def check_usable(self) -> None:
        if self.generation != graph.generation():
            raise graph.inherited("this Comm")
        if self.closing is not None:
            raise ClosedError(f"the Comm is closed on rank {self.rank}; use another, or a dup()")
        if self.culprit is not None:
            raise self.broken_error()

    def reserve(self) -> ReservedRange:
        return ReservedRange(self)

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
            self.culprit, self._how_it_broke = culprit, (f"{graph.describe(culprit)} {fate}", cause)
            self.rank_state.has_broken = True
            defer(self._fail_pending)

    def _fail_pending(self) -> None:
        for tickets in list(self.tickets.values()):
            for ticket in tickets:
                if not ticket.ended:
                    ticket.withdraw_with_error(self.broken_error())

    def retire(self, task: Task[Any]) -> None:
        self.tickets.pop(task, None)

    def abandon(self, reason: str) -> None:
        """Stop waiting for the peers."""
        with graph.lock:
            graph.withdraw(self.tickets, reason, abandon=True)

    def close(self, *, report: bool = True) -> Task[None]:
        """Refuse new operations, and free what MPI holds once the pending ones have ended."""
        if self.generation != graph.generation():
            self.check_usable()
        with graph.lock:
            if self.closing is None:
                if self.culprit is not None:
                    self.abandon("its broken Comm was closed")
                closing: Task[None] = graph.new_task(_Leave(self), self.group, essential=True)
                graph.submit(closing, (), tuple(self.tickets))
                self.closing = closing
        return drain(self.group, name="close", report=report)


class _Leave(Operation):
    label = "close"
    runs_after_failure = True

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def start(self, task: Task[Any]) -> None:
        del self._endpoint.rank_state.open[self._endpoint]
        self._endpoint.local_ranks.leave()
        graph.finish(task)
