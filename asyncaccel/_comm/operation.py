"""What all operations on a communicator have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from .._errors import DependencyError
from .._task import Procedure, Steps, Task, graph
from .endpoint import Endpoint
from .ticket import OrderTicket


class Communication(Procedure):
    """A procedure that takes its order tickets as it is submitted.

    It keeps nothing about a run, so it can be submitted again. If it is skipped, withdrawn or
    abandoned, or raises while a peer still counts on it, the communicator breaks on this rank.
    """

    __slots__ = ()

    external = True
    is_communication = True
    endpoint: Endpoint

    @abstractmethod
    def take_tickets(self, task: Task[Any]) -> Sequence[OrderTicket]:
        """Take a ticket for each message or collective of one run."""

    @abstractmethod
    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        """The steps of one run, which must see each of its `tickets` to its end."""

    @property
    def outside_order(self) -> Endpoint:
        return self.endpoint

    def submitted(self, task: Task[Any]) -> None:
        self.endpoint.tickets[task] = self.take_tickets(task)

    def steps(self, task: Task[Any]) -> Steps[Any]:
        endpoint = self.endpoint
        tickets = endpoint.tickets[task]
        try:
            result = yield from self.communicate(task, tickets)
        except Exception as error:
            if any(ticket.peer_depends_on_it and not ticket.ended for ticket in tickets):
                endpoint.break_off(task, "failed", error)
            self._release_tickets(task)
            raise
        endpoint.retire(task)
        return result

    def ended_early(self, task: Task[Any]) -> None:
        if any(ticket.peer_depends_on_it for ticket in self.endpoint.tickets.get(task, ())):
            facts = graph.info(task)
            fate = "was skipped" if isinstance(facts.value, DependencyError) else "was withdrawn"
            self.endpoint.break_off(task, fate, facts.failure.error if facts.failure else None)
        self._release_tickets(task)

    def _release_tickets(self, task: Task[Any]) -> None:
        for ticket in self.endpoint.tickets.get(task, ()):
            ticket.owner_ended()
        self.endpoint.retire(task)

    def needs_this_thread(self, task: Task[Any], forever: bool) -> str | None:
        """The order on a communicator has no edges in the graph, so this follows it."""
        earlier = None if graph.info(task).state == graph.State.HELD else self._first_obstacle(task)
        for needed in graph.ancestors(earlier) if earlier else ():
            facts = graph.info(needed)
            is_local = not facts.is_resolved and not isinstance(facts.operation, Communication)
            if is_local and (why := facts.operation.needs_this_thread(needed, forever)):
                return f"whose turn on its Comm comes after {graph.describe(needed)}, {why}"
        return None

    def _first_obstacle(self, task: Task[Any]) -> Task[Any] | None:
        own = [ticket for ticket in self.endpoint.tickets.get(task, ()) if ticket.awaits_turn()]
        for earlier, tickets in self.endpoint.tickets.items() if own else ():
            if earlier is task:
                break
            if any(mine.is_behind(theirs) for mine in own for theirs in tickets):
                return earlier
        return None

    def bytes_moved(self, task: Task[Any]) -> int:
        reads, writes = self.accesses()
        return max(sum(array.nbytes for array in side) for side in (reads, writes))

    def waits_for(self, task: Task[Any]) -> str | None:
        pending = [ticket for ticket in self.endpoint.tickets.get(task, ()) if not ticket.ended]
        return " and ".join(ticket.describe() for ticket in pending) or None
