"""Requests that the application has posted itself, as Tasks."""

from __future__ import annotations

from typing import Any, Unpack

from .._task import Group, Operation, Task, graph, process
from .._task.errors import CommError
from .endpoint import Options, submit
from .library import mpi, started_mpi
from .poller import as_comm_error, poller

wrapped_requests = Group("no queue")
process.after_fork.append(wrapped_requests.unfinished.clear)


class _Watch:
    """Tests one request with the lower-case call, the only one that keeps a pickled object."""

    def __init__(self, task: Task[Any], request: Any, keep: object) -> None:
        self._task, self._request = task, request
        self._keep = keep  # the task lets go of it if it is abandoned

    def probe(self) -> bool:
        try:
            ended, value = self._request.test()
        except Exception as error:
            poller.remove_prober(self)
            is_from_mpi = isinstance(error, mpi().Exception)
            graph.fail(self._task, as_comm_error(error) if is_from_mpi else error)
            return True
        if ended:
            poller.remove_prober(self)
            graph.finish(self._task, value)
        return bool(ended)

    def finalised(self, error: CommError) -> None:
        graph.fail(self._task, error)


class _Request(Operation):
    label = "request"
    external = True
    is_communication = True
    cancellable = False
    replayable = False

    def __init__(self, request: Any) -> None:
        self._request = request

    def waits_for(self, task: Task[Any]) -> str:
        return "an MPI request"

    def start(self, task: Task[Any]) -> None:
        poller.add_prober(_Watch(task, self._request, task._keep))

    def dropped(self, task: Task[Any]) -> None:
        if task._state == graph.HELD:
            self.start(task)  # MPI has it regardless, so it needs its buffers and its polling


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
    with graph.lock:
        started_mpi()
    return submit(wrapped_requests, _Request(request), (), **options)
