"""What all operations on a communicator have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from .._array import Array
from .._errors import DependencyError
from .._native import Plan
from .._task import Procedure, Steps, Task, graph
from .ticket import PythonTicket, Ticket

if TYPE_CHECKING:
    from .endpoint import Endpoint

#: A plan, and the arrays of the call that it was made for.
Lowered: TypeAlias = tuple[Plan, tuple[Array | None, ...]]


class Ordered:
    """For an operation whose tasks take their tickets as they are submitted.

    It keeps nothing about a run, so it can be submitted again. If it is skipped, withdrawn or
    abandoned, or raises while a peer still counts on it, the communicator breaks on this rank.
    """

    __slots__ = ()

    endpoint: Endpoint
    timeout: float | None = None

    @property
    def outside_order(self) -> Any:
        return self.endpoint

    def tickets_of(self, task: Task[Any]) -> Sequence[Ticket]:
        return self.endpoint.tickets.get(task, ())

    def needs_this_thread(self, task: Task[Any], forever: bool) -> str | None:
        """Also asks the earlier calls that hold up its turn, to which the graph has no edges."""
        earlier = None if graph.info(task).state == graph.State.HELD else self._first_obstacle(task)
        for needed in graph.ancestors(earlier) if earlier else ():
            facts = graph.info(needed)
            is_local = not facts.is_resolved and not isinstance(facts.operation, Ordered)
            if is_local and (why := facts.operation.needs_this_thread(needed, forever)):
                return f"whose turn on its Comm comes after {graph.describe(needed)}, {why}"
        return None

    def _first_obstacle(self, task: Task[Any]) -> Task[Any] | None:
        own = [ticket for ticket in self.tickets_of(task) if ticket.awaits_turn]
        for endpoint in {ticket.endpoint for ticket in own}:
            for earlier, tickets in endpoint.tickets.items():
                if earlier is task:
                    break
                if any(mine.is_behind(theirs) for mine in own for theirs in tickets):
                    return earlier
        return None

    def waits_for(self, task: Task[Any]) -> str | None:
        pending = (ticket.describe() for ticket in self.tickets_of(task) if not ticket.ended)
        return " and ".join(dict.fromkeys(pending)) or None


class Communication(Ordered, Procedure):
    """Does its work in Python. Where a program can do the same, `lower` gives that one's plan.

    The two put the same on the wire, since one rank may have host arrays and another not.
    """

    __slots__ = ()

    external = True
    is_communication = True

    def lower(self) -> Lowered | None:
        return None

    @abstractmethod
    def take_tickets(self, task: Task[Any]) -> Sequence[PythonTicket]:
        """Take a ticket for each message or collective of one run."""

    @abstractmethod
    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        """The steps of one run, which must see each of its `tickets` to its end."""

    def submitted(self, task: Task[Any]) -> None:
        self.endpoint.tickets[task] = self.take_tickets(task)

    def steps(self, task: Task[Any]) -> Steps[Any]:
        endpoint = self.endpoint
        tickets = endpoint.tickets[task]
        try:
            result = yield from self.communicate(task, tickets)
        except Exception as error:
            if any(ticket.peer_depends_on_it and not ticket.ended for ticket in tickets):
                endpoint.member.break_off(task, "failed", error)
            self._release_tickets(task)
            raise
        endpoint.retire(task)
        return result

    def ended_early(self, task: Task[Any]) -> None:
        if any(ticket.peer_depends_on_it for ticket in self.tickets_of(task)):
            facts = graph.info(task)
            fate = "was skipped" if isinstance(facts.value, DependencyError) else "was withdrawn"
            cause = facts.failure.error if facts.failure else None
            self.endpoint.member.break_off(task, fate, cause)
        self._release_tickets(task)

    def _release_tickets(self, task: Task[Any]) -> None:
        for ticket in self.tickets_of(task):
            ticket.owner_ended()
        self.endpoint.retire(task)

    def bytes_moved(self, task: Task[Any]) -> int:
        return max(sum(array.nbytes for array in side) for side in self.accesses())


def withdraw_unwanted(task: Task[Any]) -> None:
    graph.withdraw([task], f"{graph.describe(task)} was withdrawn, as its await was cancelled")
