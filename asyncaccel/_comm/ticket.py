"""The position of a message or collective in the order of a communicator."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._errors import CommError
from .._task import Steps, Task, graph, signal

if TYPE_CHECKING:
    from .endpoint import Endpoint


class Mismatch(CommError):
    """Ranks disagree about a collective. They all know, and so are still in step."""


class OrderTicket:
    """Taken when a task is submitted, and held until its message or collective has ended.

    MPI matches by the order of calls, but inputs become ready in any order. Tickets keep the calls
    in submission order. All methods need the graph's lock.
    """

    __slots__ = ("ended", "endpoint", "error", "owner", "value", "waiter")

    #: True for a send, a collective or a channel's receive: if one were left out, the next would
    #: be matched in its stead. So its failure breaks the communicator.
    peer_depends_on_it: bool

    def __init__(self, endpoint: Endpoint, owner: Task[Any]) -> None:
        self.endpoint = endpoint
        self.owner = owner
        #: Ends with the ticket: a signal that the owner waits for, or the owner itself.
        self.waiter: Task[Any] | None = None
        self.ended = False
        self.value: Any = None
        self.error: BaseException | None = None

    def end(self, value: Any = None, error: BaseException | None = None) -> None:
        self.ended = True
        if error is not None and self.peer_depends_on_it and not isinstance(error, Mismatch):
            self.endpoint.break_off(self.owner, "failed", error)
        waiter, self.waiter = self.waiter, None
        if waiter is self.owner:
            self.endpoint.retire(waiter)
            graph.finish(waiter, value) if error is None else graph.fail(waiter, error)
        else:
            self.value, self.error = value, error
            if waiter is not None:
                graph.finish(waiter)

    def outcome(self) -> Steps[Any]:
        """Wait for the end inside the owner's procedure, and give the value or raise the error."""
        if not self.ended:
            self.waiter = signal()
            yield self.waiter
        if self.error is not None:
            raise self.error
        return self.value

    def try_withdraw(self) -> bool:
        """Withdraw it if no peer can have noticed it, and say whether that worked."""
        return False

    def withdraw_with_error(self, error: BaseException) -> None:
        """End with `error` if it can be withdrawn. MPI may take until later to tell."""
        self.error = error
        if self.try_withdraw():
            self.end(error=error)

    def owner_ended(self) -> None:
        """The owner failed, was skipped or was withdrawn: leave no later ticket waiting for it."""
        self._dismiss_waiter()

    def pass_to(self, owner: Task[Any]) -> None:
        """Change the owner, as when a cancelled `sendrecv` leaves its send to a new task."""
        self._dismiss_waiter()
        self.owner = owner

    def _dismiss_waiter(self) -> None:
        waiter, self.waiter = self.waiter, None
        if waiter is not None and waiter is not self.owner:
            graph.finish(waiter)

    def awaits_turn(self) -> bool:
        """Whether it is ready, and earlier tickets hold it back."""
        return False

    def is_behind(self, earlier: OrderTicket) -> bool:
        """Whether it must follow `earlier`, and that is not ready."""
        return False

    def describe(self) -> str:
        return "the other ranks"
