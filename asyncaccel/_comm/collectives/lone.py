"""An allreduce that skips the rendezvous, because that would come down to one MPI call."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._array import Array
from ..._kernel import Op
from ..poller import as_comm_error, poller
from .base import as_scalar
from .local_ranks import CollectiveTicket


def allreduce_alone(
    ticket: CollectiveTicket, x: Array, out: Array | None, op: Op, scalar: type | None = None
) -> bool:
    """Have the ticket end with the result. False, with nothing done, if it takes a rendezvous."""
    endpoint = ticket.endpoint
    local_ranks = endpoint.local_ranks
    if (
        local_ranks.mpi_collectives is None
        or not (isinstance(x, np.ndarray) and local_ranks.is_free_for(ticket.number))
        or endpoint.culprit
        or poller.is_finalised()
    ):
        return False
    try:
        posted = local_ranks.mpi_collectives.post_allreduce(x, out, op)
    except Exception as error:
        ticket.part = ()
        ticket.end(error=as_comm_error(error))
        local_ranks.pass_turn()
        return True
    if posted is not None:
        request, source, result = posted
        poller.watch(request, LoneCall(ticket, source, result, scalar))
    return posted is not None


class LoneCall:
    """Owns a request that has just been posted in the ticket's turn, and passes the turn on."""

    __slots__ = ("result", "scalar", "ticket")

    is_withdrawable = False

    def __init__(
        self, ticket: CollectiveTicket, source: Array, result: Array, scalar: type | None
    ) -> None:
        self.ticket, self.result, self.scalar = ticket, result, scalar
        ticket.part = source, result
        ticket.endpoint.local_ranks.pass_turn()

    def completed(self, status: Any, error: Exception | None) -> None:
        result, scalar = self.result, self.scalar
        value = result if scalar is None else as_scalar(result, scalar)
        self.ticket.end(value, error and as_comm_error(error))
