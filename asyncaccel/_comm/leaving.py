"""What becomes of a communicator when ranks close it or return, and of those who wait for them.

A rank that has left drops what still comes for it, and joins each further collective with a
signature that says so, which fails that collective on all ranks. When all have left, those rounds
count the messages under way. The communicator is freed only at none, because MPI would deliver
them on the next one that gets its context.

A rank whose receive has waited for a while sends its peer a synchronous message that the peer takes
only after leaving. So leaving costs nothing for each peer, and the answer comes after all the
peer's own messages.

A process stays until those rounds have ended, since over TCP a message to one that has exited hangs
its sender. If they cannot end, all give up together, once each has had its grace.
"""

from __future__ import annotations

from collections import deque
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np

from .. import _native
from .._errors import CommError
from .._kernel import SUM
from .._native import RequestKind, RequestSpec, mpi_lock
from .._task import Task, graph, process
from .._task.progress_thread import progress_thread
from .agreement import LEFT, field, signature_of
from .library import is_ours_to_call, mpi
from .ordering import Member
from .poller import poller, watch
from .processes import QUESTION_TAGS
from .ticket import ANY, Ticket

if TYPE_CHECKING:
    from .collectives.local_ranks import LocalRanks

#: A receive waits for this long before its rank asks, and receives are looked at this often.
PATIENCE_SECONDS, _LOOK_SECONDS = 1.0, 0.25
#: A process that may send more adds this to its count of messages, so that the sum is not 0.
_BUSY = 1 << 40
_INT64 = np.dtype(np.int64)


class Departures:
    """Those of one communicator's ranks in this process. All methods need the graph's lock."""

    def __init__(self, local_ranks: LocalRanks) -> None:
        self._local_ranks = local_ranks
        #: The ranks that submit nothing more; and those of them whose collectives have all ended.
        self._left: dict[int, Member] = {}
        self.absent: set[int] = set()
        #: For each rank of another process that was asked: when it answered, if it has.
        self._answers: dict[int, float | None] = {}
        self._is_counting = self.is_freed = False
        #: Every peer takes part in its end, at the latest when that peer's MPI ends.
        self.is_shared = local_ranks.is_ours and local_ranks.processes is not None
        watcher.watch(self, local_ranks.is_ours)

    def leave(self, member: Member) -> None:
        if member.rank in self._left:
            return
        self._left[member.rank] = member
        watcher.see_off(self)

        def got_turn(ticket: Ticket) -> None:
            ticket.end_turn()
            self.absent.add(member.rank)
            self._local_ranks.start_rendezvous_if_complete()
            self.move_on(is_due=False)

        Ticket(RequestSpec(RequestKind.TURN, order=member.collectives)).start(got_turn)

    def leave_all(self, closes: bool) -> None:
        for member in self._local_ranks.members.values():
            for endpoint in member.endpoints:
                endpoint.is_closed |= closes
            self.leave(member)

    def move_on(self, *, is_due: bool = True) -> None:
        """For the ranks that have left: drop their messages, answer questions, and count.

        Without `is_due`, as in a call from `close`, it does nothing while they have pending tasks.
        """
        local_ranks, processes = self._local_ranks, self._local_ranks.processes
        is_busy = any(next(member.tickets(), None) for member in self._left.values())
        if self.is_freed or (is_busy and not is_due):
            return
        if processes is not None and (poller.is_finalised() or processes.side is None):
            if not is_busy:
                self._free()
            return
        for rank, member in self._left.items():
            if not any(each.is_receive and each.is_unposted for each in member.tickets()):
                for engine in local_ranks.engines[0 if local_ranks.is_ours else 1 :]:
                    engine.drop_messages(rank)
            if processes is not None and self._is_silent(rank):
                self._answer(processes.side, rank)
            if watcher.is_late and not self._is_comparing(member):
                self.absent.add(rank)
        if len(self.absent) == len(local_ranks.members) and not self._is_counting:
            if processes is not None:
                self._count_messages(is_busy)
            elif not is_busy:
                self._free()

    def _is_comparing(self, member: Member) -> bool:
        """Whether it is in a checked collective, which ends whatever the peers do."""
        posted = (each for each in member.tickets() if not (each.is_unposted or each.ended))
        is_checked = self._local_ranks.is_checked
        return is_checked and any(each.spec.order is member.collectives for each in posted)

    def _is_silent(self, rank: int) -> bool:
        """Whether a rank of this process has posted its last send."""
        member = self._left.get(rank)
        return bool(member and not any(t.is_send and t.is_unposted for t in member.tickets()))

    def _answer(self, side: Any, rank: int) -> None:
        tag = QUESTION_TAGS[self._local_ranks.rank_map.slot_of(rank)]
        with mpi_lock:
            while question := side.Improbe(tag=tag):
                question.Recv((None, mpi().BYTE))
                self._local_ranks.native.count_messages(-1)

    def _count_messages(self, is_busy: bool) -> None:
        native = self._local_ranks.native
        counts = np.array([native.count_messages(0) + is_busy * _BUSY, not watcher.is_late])

        def counted(request: Ticket) -> None:
            self._is_counting = False
            if not request.failure[0] and not counts.all():
                self._free()

        terms = [(rank, LEFT, None) for rank in self._left]
        signature = signature_of(tuple(terms), (field(SUM, _INT64, _INT64, 2),))
        spec = RequestSpec(
            RequestKind.COLLECTIVE, native, signature=signature, is_checked=True, in_background=True
        )
        self._is_counting = True
        Ticket(spec).start(counted, counts, counts)

    def _free(self) -> None:
        self.is_freed = True
        watcher.forget(self)
        is_in_use = any(not e.is_closed for each in self._left.values() for e in each.endpoints)
        if self._local_ranks.processes is not None and not is_in_use:
            self._local_ranks.processes.free()

    def fail_orphans(self) -> None:
        """End the receives that wait for a rank that has left."""
        late = monotonic() - PATIENCE_SECONDS
        for member in self._local_ranks.members.values():
            for ticket in [each for each in member.tickets() if each.is_unmatched]:
                peer, operation = ticket.spec.peer, graph.info(ticket.owner).operation
                if peer == ANY or ticket.begun_at > late or getattr(operation, "timeout", None):
                    continue
                if self._has_left(peer) and (
                    ticket.peer_depends_on_it or _is_awaited(ticket.owner)
                ):
                    ticket.withdraw_with_error(
                        CommError(
                            f"no message can come for {ticket.describe()}: rank {peer} has {LEFT}; "
                            "send it before that, or receive with a timeout"
                        )
                    )

    def _has_left(self, peer: int) -> bool:
        local_ranks, processes = self._local_ranks, self._local_ranks.processes
        if processes is None or peer in local_ranks.members:
            return self._is_silent(peer)
        if peer not in self._answers and not poller.is_finalised():
            self._answers[peer], rank_map = None, local_ranks.rank_map
            to = rank_map.process_of[peer], QUESTION_TAGS[rank_map.slot_of(peer)]
            ask = partial(processes.side.Issend, (None, mpi().BYTE), *to)
            watch(ask, lambda _: self._answers.update({peer: monotonic()}), in_background=True)
            local_ranks.native.count_messages(1)
        # The answer comes on the side communicator, and may overtake the peer's last messages on
        # the main one. So those get some time to arrive.
        answered = self._answers.get(peer)
        return answered is not None and monotonic() > answered + _LOOK_SECONDS


def _is_awaited(task: Task[Any]) -> bool:
    """Whether anything waits for the task, or for one that follows it."""
    found = {task}
    due = [task]
    while due:
        facts = graph.info(due.pop())
        if facts.waiters:
            return True
        due += (later for later in facts.followers if later not in found)
        found.update(facts.followers)
    return False


class _Watcher:
    """Looks after all communicators, as a check of the progress thread."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._open: WeakSet[Departures] = WeakSet()
        #: The peers wait for these, even if the program has dropped them.
        self._shared: set[Departures] = set()
        self._leaving: dict[Departures, None] = {}
        #: Wrapped communicators that the application has freed. MPI tells us at any time.
        self.freed: deque[Departures] = deque()
        self._next_look = 0.0
        #: MPI is ending, and what was pending has had its grace.
        self.is_late = False

    def watch(self, departures: Departures, is_ours: bool) -> None:
        if is_ours:
            self._open.add(departures)
        if departures.is_shared:
            self._shared.add(departures)
        progress_thread.checks[self] = None

    def see_off(self, departures: Departures) -> None:
        self._leaving[departures] = progress_thread.checks[self] = None
        progress_thread.stay_awake(departures)

    def forget(self, departures: Departures) -> None:
        self._open.discard(departures)
        self._shared.discard(departures)
        self._leaving.pop(departures, None)
        progress_thread.may_sleep(departures)

    def __call__(self) -> None:
        if (now := monotonic()) > self._next_look:
            self._next_look = now + _LOOK_SECONDS
            for departures in list(self._open):
                departures.fail_orphans()
        # Below MPI_THREAD_MULTIPLE, MPI is the application's while we have nothing pending.
        if (self._leaving or self.freed) and (
            is_ours_to_call() or _native.poll_delay() is not None
        ):
            self.move_on()

    def move_on(self) -> None:
        while self.freed:
            self.freed.popleft().leave_all(closes=True)
        _native.poll_requests()
        for departures in list(self._leaving):
            departures.move_on()

    def wind_up(self, closes: bool, is_late: bool) -> bool:
        """As MPI ends: leave every communicator, and say whether there is no more to wait for."""
        self.is_late = is_late
        for departures in list(self._open):
            departures.leave_all(closes)
        self.move_on()
        return not (self._shared if is_late else self._leaving)


watcher = _Watcher()
poller.wind_up = watcher.wind_up
process.after_fork.append(watcher.reset)
