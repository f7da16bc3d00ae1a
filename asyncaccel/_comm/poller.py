"""The process's pending MPI requests, all tested in one call as a part of `progress`."""

from __future__ import annotations

import atexit
import ctypes
from contextlib import suppress
from time import monotonic
from typing import Any, Protocol

from .. import _native
from .._errors import CommError, TaskCancelled
from .._native import start_polling, stop_polling
from .._task import Steps, Task, graph, process, signal
from .._task.graph import progress
from .._task.waiting import rest
from .library import mpi

#: How long the end of MPI, or of the interpreter, waits for sends and collectives.
_GRACE_SECONDS = 1.0
#: A test moves a collective on by one stage only, so a lone request is tested for this long.
BURST_SECONDS = 3e-6
_FINALISED = "MPI has been finalised; await or close communication before MPI.Finalize()"


class Owner(Protocol):
    """Holds a request's buffers, which mpi4py does not always do, and hears of its end."""

    @property
    def is_withdrawable(self) -> bool:
        """Whether the request may be cancelled, and no peer is known to count on it."""

    def completed(self, status: Any, error: Exception | None) -> None:
        """`status` is valid only during the call. `error` is MPI's own, or a `CommError`."""


class Prober(Protocol):
    """Has something to look for that is not a request."""

    #: All that it looks for are messages for unmatched receives.
    is_withdrawable: bool

    def probe(self) -> bool:
        """Look, and say whether anything was found."""

    def fail(self, error: Exception) -> None:
        """Hear that probing has stopped for good, and fail whatever is waiting."""


class _Unmatched(CommError, TaskCancelled):
    """A receive that MPI's end has withdrawn. No message is lost, so closing does not report it."""


class Poller:
    """Call it with the graph's lock held, which thus serialises all our MPI calls."""

    def __init__(self) -> None:
        self._is_guarding = self.is_finalising = False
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
            self.add(request, owner)

    def add(self, request: Any, owner: Owner) -> None:
        """Like `watch`, for a request that has just been tested."""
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
        if self.is_finalised():
            self._fail_all()
            return True
        MPI, moved = mpi(), False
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
        test, deadline = self._requests[0].Test, monotonic() + BURST_SECONDS
        try:
            while not test(status):
                if monotonic() > deadline:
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
            owner.completed(None, CommError(_FINALISED))
        for prober in probers:
            prober.fail(_Unmatched(_FINALISED) if prober.is_withdrawable else CommError(_FINALISED))

    def is_finalised(self) -> bool:
        """MPI's own answer stays false for as long as another thread is inside `MPI_Finalize`."""
        return self.is_finalising or mpi().Is_finalized()

    def check_running(self) -> None:
        """Raise instead of a call that would end the process."""
        if self.is_finalising or mpi().Is_finalized():
            raise CommError(_FINALISED)

    def guard_finalisation(self) -> None:
        """`MPI_Finalize` begins by deleting the attributes of `COMM_SELF`, and so tells us."""
        if not self._is_guarding:
            self._is_guarding, MPI = True, mpi()
            MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=self._finalise), True)

    def _finalise(self, *attribute: object) -> None:
        if graph.is_closed():
            return
        self._finish_pending_sends()
        with graph.lock:
            cancelled = self._cancel_receives()
            self.is_finalising = True
            self._leak_buffers()
            for owner in cancelled:
                owner.completed(None, _Unmatched(_FINALISED))
            self._fail_all()

    def at_exit(self) -> None:
        """MPI wants no request pending at its end, which mpi4py brings about after Python's."""
        if self._is_guarding and not self.is_finalised():
            with graph.lock:
                self._leak_buffers()
            self._finish_pending_sends()
            with graph.lock:
                self._cancel_receives()

    def _finish_pending_sends(self) -> None:
        """Give unfinished sends and collectives a moment to end. Call it without the lock."""
        deadline = monotonic() + _GRACE_SECONDS
        while monotonic() < deadline:
            notifications = _native.notifications()
            progress()
            with graph.lock:
                if all(owner.is_withdrawable for owner in self._owners):
                    return
            rest(notifications, _GRACE_SECONDS / 100)

    def _cancel_receives(self) -> list[Owner]:
        """Forget the receives that MPI gives back, and give their owners, who have not heard."""
        cancelled, status = [], mpi().Status()
        for index in reversed(range(len(self._owners))):
            request = self._requests[index]
            if self._owners[index].is_withdrawable:
                with suppress(mpi().Exception):
                    request.Cancel()
                    if request.Get_status(status) and status.Is_cancelled():
                        self._requests.pop(index).Wait()
                        cancelled.append(self._owners.pop(index))
        return cancelled

    def _leak_buffers(self) -> None:
        """MPI may use those of pending requests while it finalises."""
        pending = self._requests, self._owners, self._probers
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pending))


poller = Poller()
process.after_fork.append(poller.reset)
atexit.register(poller.at_exit)


def as_comm_error(error: Exception) -> Exception:
    if isinstance(error, CommError):
        return error
    wrapped = CommError(f"MPI failed: {error}")
    wrapped.__cause__ = error
    return wrapped


class _Awaited:
    __slots__ = ("buffers", "ended", "error", "waiter")

    is_withdrawable = False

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
