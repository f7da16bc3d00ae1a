"""One rank's side of a communicator: what it has pending, and whether it is closed."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from .. import _native
from .._array import Array, array_ref
from .._backend import Device, device
from .._backend.placement import Placement, assigned
from .._errors import ClosedError
from .._queue import BaseQueue
from .._task import Executor, Group, Operation, Task, drain, graph, process
from .._task.progress_thread import progress_thread
from .options import Options
from .ordering import ReservedRange
from .program import Linked
from .staging import gpu_of, side_executor
from .ticket import Ticket

if TYPE_CHECKING:
    from .collectives.local_ranks import LocalRanks

#: A task that only waits for its ticket is held by its two neighbours in its group, by its
#: endpoint's `tickets`, and by that ticket. With no more references, the program has dropped it.
_OWN_REFERENCES = 4
_LOOKS_AT_A_TIME = 8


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


class Endpoint(_native.EndpointState):
    def __init__(self, local_ranks: LocalRanks, rank: int, rank_state: RankState) -> None:
        self.local_ranks, self.rank, self.rank_state = local_ranks, rank, rank_state
        self.size = local_ranks.rank_map.size
        super().__init__(Group(f"rank {rank} of a Comm of {self.size}"))
        self.group.rank = rank_state.rank
        self.member = local_ranks.members[rank]
        self.member.open(self)
        rank_state.open[self] = None
        self._closing: Task[None] | None = None
        #: A weak reference to the program's Comm, after `close_when_dropped`. A Halo or a recording
        #: holds what it gives, so that dropping the Comm does not close this under them.
        self.comm: Callable[[], object] = lambda: None

    def close_when_dropped(self, comm: object) -> None:
        """The collector may run at any point, so the closing waits for `close_dropped`."""

        def note(_: object) -> None:
            if not self.is_closed:
                _dropped.append(self)

        self.comm = weakref.ref(comm, note)

    def check_usable(self) -> None:
        if self.generation != graph.generation():
            raise graph.inherited("this Comm")
        if self.is_closed:
            raise ClosedError(f"the Comm is closed on rank {self.rank}; use another, or a dup()")
        if self.is_broken:
            raise self.member.broken_error()

    def executor_for(self, operation: Operation, options: Options) -> Executor | None:
        """Check an operation's device arrays, and give what orders it if no queue does."""
        executor = None
        for array in operation.operands():
            if (gpu := gpu_of(array)) is not None:
                _check_device_array(array, options.get("queue"), options.get("after"))
                executor = side_executor(gpu)
        return executor

    def reserve(self) -> ReservedRange:
        return ReservedRange(self.member)

    def link(
        self, label: str, operations: Sequence[Operation], earlier: Sequence[Iterable[int]]
    ) -> Linked | None:
        return Linked.of(label, operations, earlier)

    def retire(self, task: Task[Any]) -> None:
        self.tickets.pop(task, None)

    def withdraw_when_dropped(self, ticket: Ticket) -> None:
        """Watch a `recv_object`: if its task is dropped, it would take an object and lose it."""
        if graph.info(ticket.owner).group is self.group:
            _droppable.append(ticket)
            _native.call_before_polling(_withdraw_dropped)
            progress_thread.checks[_withdraw_dropped] = None

    def withdraw_if_dropped(self, ticket: Ticket) -> bool:
        if ticket.owner_references != _OWN_REFERENCES or not ticket.is_unmatched:
            return False
        facts = graph.info(ticket.owner)
        if facts.group is not self.group or facts.operation.label != "recv_object":
            return False
        reason = f"{graph.describe(ticket.owner)} was withdrawn, as nothing refers to it"
        return graph.withdraw([ticket.owner], reason) > 0

    def abandon(self, reason: str) -> None:
        """Stop waiting for the peers."""
        with graph.lock:
            graph.withdraw(self.tickets, reason, abandon=True)

    def leave(self) -> None:
        """Refuse new operations, and let the peers know. The lock must be held."""
        self.is_closed = True
        self.plans.clear()
        if self.local_ranks.is_ours:
            self.local_ranks.departures.leave(self.member)

    def close(self, *, report: bool = True) -> Task[None]:
        """Leave, and let go of the communicator once the pending operations have ended."""
        if self.generation != graph.generation():
            self.check_usable()
        with graph.lock:
            if self._closing is None:
                if self.is_broken:
                    self.abandon("its broken Comm was closed")
                closing: Task[None] = graph.new_task(_Close(self), self.group, essential=True)
                graph.submit(closing, (), tuple(self.tickets))
                self._closing = closing
                self.leave()
        return drain(self.group, name="close", report=report)


class _Close(Operation):
    label = "close"
    runs_after_failure = True

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def start(self, task: Task[Any]) -> None:
        endpoint = self._endpoint
        del endpoint.rank_state.open[endpoint], endpoint.member.endpoints[endpoint]
        if endpoint.local_ranks.is_ours:
            endpoint.local_ranks.departures.move_on(is_due=False)
        graph.finish(task)


_dropped: deque[Endpoint] = deque()
process.after_fork.append(_dropped.clear)


def close_dropped() -> None:
    """Call it before making a Comm, so that those which nobody can use never pile up."""
    with graph.lock:
        while _dropped:
            endpoint = _dropped.popleft()
            if not endpoint.is_closed and endpoint.generation == graph.generation():
                endpoint.close(report=False)


_droppable: deque[Ticket] = deque()
process.after_fork.append(_droppable.clear)


def _withdraw_dropped() -> None:
    """Looks at a few each time, the newest first, so that many receives do not slow every poll."""
    for _ in range(min(len(_droppable), _LOOKS_AT_A_TIME)):
        ticket = _droppable.pop()
        is_over = ticket.ended or graph.info(ticket.owner).is_resolved
        if not (is_over or ticket.endpoint.withdraw_if_dropped(ticket)):
            _droppable.appendleft(ticket)
    if not _droppable:
        _native.call_before_polling(None)


def _check_device_array(array: Array, queue: object, after: object) -> None:
    where = f"an array of shape {array.shape} is on {array_ref(array).device.device}"
    if queue is None and after is None:
        raise ValueError(
            f"{where}, and nothing says when it is ready; pass the queue= that works on it, "
            "after= the task that writes it, or after=() if it is ready now"
        )
    if isinstance(queue, BaseQueue) and queue._backend is not gpu_of(array):
        raise TypeError(f"{where} and the queue on {queue.device}; pass a queue of that GPU")
