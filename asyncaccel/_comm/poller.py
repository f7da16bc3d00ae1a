"""The process's pending MPI requests, all tested in one call as a part of `progress`."""

from __future__ import annotations

import atexit
import ctypes
from typing import Any, Protocol

from .._task import Steps, Task, graph, process, signal
from .._task.errors import CommError
from .._task.progress import start_polling, stop_polling
from .library import mpi


class Owner(Protocol):
    """Holds a request's buffers, which mpi4py does not always do, and hears of its end."""

    def completed(self, status: Any, error: Exception | None) -> None:
        """`status` is valid only during the call. `error` is MPI's own, or a `CommError`."""


class Prober(Protocol):
    """Has something to look for that is not a request."""

    def probe(self) -> bool:
        """Look, and say whether anything was found."""

    def fail(self, error: Exception) -> None:
        """Hear that probing has stopped for good, and fail whatever is waiting."""


def finalised_error() -> CommError:
    return CommError("MPI has been finalised; await or close communication before MPI.Finalize()")


class Poller:
    """Every method needs the graph's lock, which thus serialises all our MPI calls."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._requests: list[Any] = []
        self._owners: list[Owner] = []
        self._probers: dict[Prober, None] = {}
        self._statuses: list[Any] = []

    def watch(self, request: Any, owner: Owner) -> None:
        """Tell `owner` when `request` has ended, which may be before this returns."""
        status = (self._statuses or self._grown_statuses(1))[0]
        try:
            ended = request.Test(status)
        except mpi().Exception as error:
            owner.completed(status, error)
            return
        if ended:
            owner.completed(status, None)
        else:
            self._requests.append(request)
            self._owners.append(owner)
            start_polling(self._poll)

    def add_prober(self, prober: Prober) -> None:
        self._probers[prober] = None
        start_polling(self._poll)

    def remove_prober(self, prober: Prober) -> None:
        self._probers.pop(prober, None)

    def _grown_statuses(self, count: int) -> list[Any]:
        self._statuses += [mpi().Status() for _ in range(count - len(self._statuses))]
        return self._statuses

    def _poll(self) -> bool:
        if not self._requests and not self._probers:
            # Stopping one pass late spares a reply that follows at once from waking the loop.
            stop_polling(self._poll)
            return False
        MPI = mpi()
        if MPI.Is_finalized():
            self._fail_all()
            return True
        moved = False
        if self._probers:
            for prober in tuple(self._probers):
                try:
                    moved |= prober.probe()
                except MPI.Exception as error:
                    self.remove_prober(prober)
                    prober.fail(as_comm_error(error))
        if len(self._requests) == 1:
            return self._test_the_only_one(MPI) or moved
        return (bool(self._requests) and self._test_all(MPI)) or moved

    def _test_the_only_one(self, MPI: Any) -> bool:
        status, failure = (self._statuses or self._grown_statuses(1))[0], None
        try:
            if not self._requests[0].Test(status):
                return False
        except MPI.Exception as error:
            failure = error
        self._requests.pop()
        self._owners.pop().completed(status, failure)
        return True

    def _test_all(self, MPI: Any) -> bool:
        requests, owners = self._requests, self._owners
        statuses = self._grown_statuses(len(requests))
        errors: list[Exception | None] = []
        try:
            ended = MPI.Request.Testsome(requests, statuses)
        except MPI.Exception as error:
            # The indices are lost, but the requests that ended are null, and their statuses packed.
            ended = [index for index, request in enumerate(requests) if not request]
            if ended and error.Get_error_class() == MPI.ERR_IN_STATUS:
                codes = (status.Get_error() for status in statuses[: len(ended)])
                errors = [MPI.Exception(code) if code else None for code in codes]
            else:
                ended = list(range(len(requests)))
                errors = [error] * len(requests)
        if not ended:
            return False
        finished = [owners[index] for index in ended]
        for index in sorted(ended, reverse=True):
            del requests[index], owners[index]
        self._statuses = []  # an owner may post again, and must not overwrite these
        for place, owner in enumerate(finished):
            owner.completed(statuses[place], errors[place] if errors else None)
        self._statuses = statuses
        return True

    def _fail_all(self) -> None:
        owners, probers = self._owners, self._probers
        self.reset()
        for owner in owners:
            owner.completed(None, finalised_error())
        for prober in probers:
            prober.fail(finalised_error())

    def leak_buffers(self) -> None:
        """mpi4py finalises MPI after Python has freed its objects, and MPI may use them then."""
        if self._owners or self._probers:
            pending = self._requests, self._owners, self._probers
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(pending))


poller = Poller()
process.after_fork.append(poller.reset)
atexit.register(poller.leak_buffers)


def as_comm_error(error: Exception) -> Exception:
    if isinstance(error, CommError):
        return error
    wrapped = CommError(f"MPI failed: {error}")
    wrapped.__cause__ = error
    return wrapped


class _Awaited:
    __slots__ = ("buffers", "ended", "error", "waiter")

    def __init__(self, buffers: object) -> None:
        self.buffers = buffers
        self.ended = False
        self.error: Exception | None = None
        self.waiter: Task[Any] | None = None

    def completed(self, status: Any, error: Exception | None) -> None:
        self.ended, self.error = True, error
        if self.waiter is not None:
            graph.finish(self.waiter)


def completion(request: Any, *buffers: object) -> Steps[None]:
    """Wait for `request` inside a procedure. `buffers` are held until it has ended."""
    awaited = _Awaited(buffers)
    poller.watch(request, awaited)
    if not awaited.ended:
        awaited.waiter = signal()
        yield awaited.waiter
    if awaited.error is not None:
        raise as_comm_error(awaited.error)
