"""Requests that the application has posted itself, as Tasks."""

from __future__ import annotations

from typing import Any, Unpack

from .._native import mpi_lock, submit_as
from .._task import Group, Operation, Task, graph
from .library import mpi, started_mpi
from .options import Options
from .poller import poller
from .ticket import as_comm_error

wrapped_requests = Group("no queue")


class _Request(Operation):
    """Polled from its submission to its end, whatever becomes of its task, because MPI has it.

    It is tested alone and with the lower-case call, the only one that keeps a pickled object.
    """

    label = "request"
    external = True
    is_communication = True
    cancellable = False
    replayable = False
    is_withdrawable = False

    def __init__(self, request: Any, buffers: object) -> None:
        self._request, self._buffers = request, buffers
        self._task: Task[Any] | None = None
        self._outcome: tuple[Any, Exception | None] | None = None

    def waits_for(self, task: Task[Any]) -> str | None:
        return None if self._outcome else "an MPI request"

    def submitted(self, task: Task[Any]) -> None:
        poller.add_prober(self)

    def start(self, task: Task[Any]) -> None:
        self._task = task
        if self._outcome is not None:
            self._end(*self._outcome)

    def ended_early(self, task: Task[Any]) -> None:
        self._task = None

    def probe(self) -> bool:
        try:
            with mpi_lock:
                ended, value = self._request.test()
        except Exception as error:
            self.fail(as_comm_error(error) if isinstance(error, mpi().Exception) else error)
            return True
        if ended:
            self._end(value, None)
        return bool(ended)

    def fail(self, error: Exception) -> None:
        self._end(None, error)

    def _end(self, value: Any, error: Exception | None) -> None:
        poller.remove_prober(self)
        self._outcome = value, error
        task, self._task = self._task, None
        if task is not None:
            graph.finish(task, value) if error is None else graph.fail(task, error)


def wrap_request(request: Any, **options: Unpack[Options]) -> Task[Any]:
    """A Task for an mpi4py request, which asyncaccel polls from now on: leave it alone.

    It gives the object of a lower-case `irecv`, and otherwise `None`. Pass the request's buffers as
    `keep=`, because mpi4py does not hold those of reductions.
    """
    if not callable(getattr(request, "test", None)):
        raise TypeError(
            f"wrap_request takes one mpi4py request, not {type(request).__name__}; "
            "for several, use aa.all_of(map(aa.wrap_request, requests))"
        )
    with graph.lock, mpi_lock:
        started_mpi()
        poller.guard_finalisation()
    return submit_as(wrapped_requests, _Request(request, options.get("keep")), None, options)
