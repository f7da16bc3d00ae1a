"""A short cut for small messages and sums on host arrays, submitted without options.

Their request is posted at once and tested for a moment. If it succeeds, the task is born finished
and the graph never hears of it. If not, the usual operation takes the request over. Each method
gives `None`, having changed nothing, for a call that must go the long way, as every mistake must.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._array import Array
from .._kernel import Op
from .._native import finished, plain_bytes, retry
from .._task import Task, graph
from .collectives.base import as_scalar
from .collectives.reductions import AllReduce
from .library import mpi
from .messages import Receive, Send
from .poller import BURST_SECONDS, poller
from .staging import INLINE_BYTES
from .transport.direct import Direct
from .transport.transfer import Status

if TYPE_CHECKING:
    from .collectives.mpi_collectives import MpiCollectives
    from .endpoint import Endpoint

#: How long a call may test its request: about what it costs to track the request instead.
_PATIENCE_SECONDS = 25e-6
#: After so many waits in vain in a row, only every so-manyth call is patient.
_MISSES_ALLOWED, _RETRY_INTERVAL = 3, 16


class Shortcut:
    def __init__(
        self, endpoint: Endpoint, mpi_collectives: MpiCollectives, transport: Direct
    ) -> None:
        self._endpoint, self._mpi_collectives, self._transport = (
            endpoint,
            mpi_collectives,
            transport,
        )
        self._byte, self._status = mpi().BYTE, mpi().Status()
        self._misses = 0
        self._error: Exception | None = None

    @classmethod
    def of(cls, endpoint: Endpoint) -> Shortcut | None:
        mpi_collectives, transport = (
            endpoint.local_ranks.mpi_collectives,
            endpoint.local_ranks.transport,
        )
        return (
            cls(endpoint, mpi_collectives, transport)
            if mpi_collectives and isinstance(transport, Direct)
            else None
        )

    def send(self, array: Array, dest: Any, tag: Any) -> Task[None] | None:
        endpoint = self._endpoint
        with graph.lock:
            if endpoint.route.sends.last or not self._takes_message(array, dest, tag):
                return None
            try:
                request = self._mpi_collectives.comm.Isend((array, self._byte), dest, tag)
            except Exception:
                return None  # the long way fails in the same way, and reports it
            if endpoint.tickets:  # waiting in the receive before it would only hold this up
                self._misses = _MISSES_ALLOWED
            if self._succeeds(request):
                return finished(endpoint.group, "send", None)
            return self._hand_over(Send(endpoint, array, dest, tag), request)

    def receive(self, array: Array, source: Any, tag: Any) -> Task[Status] | None:
        endpoint, transport = self._endpoint, self._transport
        with graph.lock:
            is_behind = endpoint.route.receives.last or transport.probing.lines
            if is_behind or transport.always_probes or not self._takes_message(array, source, tag):
                return None
            try:
                request = self._mpi_collectives.comm.Irecv((array, self._byte), source, tag)
            except Exception:  # a read-only array, for one
                return None
            if self._succeeds(request):
                count, rest = divmod(self._status.Get_count(), array.itemsize)
                if not rest:
                    status = tuple.__new__(Status, (source, tag, count))  # skips a call in Python
                    return finished(endpoint.group, "recv", status)
            return self._hand_over(Receive(endpoint, array, source, tag), request)

    def allreduce(
        self, x: Array, scalar: type | None, out: Array | None, op: Op
    ) -> Task[Any] | None:
        endpoint = self._endpoint
        local_ranks = endpoint.local_ranks
        with graph.lock:
            if not (self._takes(x) and local_ranks.is_free_for(endpoint.collectives_submitted)):
                return None
            try:
                posted = self._mpi_collectives.post_allreduce(x, out, op)
            except Exception:
                return None
            if posted is None:
                return None
            request, source, result = posted
            if self._succeeds(request, BURST_SECONDS):
                endpoint.collectives_submitted += 1
                local_ranks.current += 1  # nothing can be waiting for the next turn
                if out is None and scalar is not None:
                    result = as_scalar(result, scalar)
                return finished(endpoint.group, "allreduce", result)
            operation = AllReduce(endpoint, "allreduce", x, scalar, out, op)
            return self._hand_over(operation, request, source, result)

    def _takes_message(self, array: Array, peer: Any, tag: Any) -> bool:
        return (
            type(peer) is type(tag) is int
            and 0 <= peer < self._endpoint.size
            and 0 <= tag <= self._transport.max_tag
            and self._takes(array)
        )

    def _takes(self, array: Array) -> bool:
        endpoint = self._endpoint
        return (
            0 < plain_bytes(array) <= INLINE_BYTES
            and endpoint.generation == graph.generation()
            and not (endpoint.culprit or endpoint.closing or poller.is_finalising)
            # While the progress thread is parked, the lock may not be keeping signals out.
            and not (graph.observers or graph.is_parked() or graph.is_closed())
        )

    def _succeeds(self, request: Any, least_seconds: float = 0.0) -> bool:
        """Test for a moment. An error is kept for `_hand_over`, as MPI reports it only once."""
        misses = self._misses
        try:
            if self._endpoint.tickets:  # the caller overlaps operations, and has more to submit
                return bool(request.Test(self._status))
            is_patient = misses < _MISSES_ALLOWED or not misses % _RETRY_INTERVAL
            if retry(
                request.Test, self._status, _PATIENCE_SECONDS if is_patient else least_seconds
            ):
                self._misses = 0
                return True
            self._misses = misses + 1
        except mpi().Exception as error:
            self._error = error
        return False

    def _hand_over(
        self, operation: Send | Receive | AllReduce, request: Any, *buffers: Array
    ) -> Task[Any]:
        error, self._error = self._error, None
        task: Task[Any] = graph.new_task(operation, self._endpoint.group)
        graph.submit_started(task)
        owner = operation.adopt(task, request, *buffers)
        if request and error is None:
            poller.add(request, owner)
        else:
            owner.completed(self._status, error)
        return task
