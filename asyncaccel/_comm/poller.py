"""Polling for what the C runtime cannot: probes and mpi4py's own requests. And the end of MPI."""

from __future__ import annotations

import atexit
import ctypes
from collections.abc import Callable
from contextlib import nullcontext
from time import monotonic
from typing import Any, Protocol

from .. import _native
from .._array import Array
from .._errors import CommError
from .._native import RequestKind, RequestSpec, mpi_lock, start_polling, stop_polling
from .._task import Steps, graph, process, signal
from .._task.graph import progress
from .._task.waiting import rest
from . import staging
from .library import mpi
from .ticket import FINALISED, Ticket, Unmatched, as_comm_error

#: How long the end of MPI, or of the interpreter, waits for sends and collectives.
_GRACE_SECONDS = 1.0


class Prober(Protocol):
    """Has something to look for that is not a request of the runtime's."""

    #: All that it looks for are messages for unmatched receives.
    is_withdrawable: bool

    def probe(self) -> bool:
        """Look, and say whether anything was found."""

    def fail(self, error: Exception) -> None:
        """Hear that probing has stopped for good, and fail whatever is waiting."""


class Poller:
    """Call it with the graph's lock held."""

    def __init__(self) -> None:
        self._is_guarding = self.is_finalising = False
        self._probers: dict[Prober, None] = {}
        #: Set by `leaving`, and called as MPI ends until it gives true. It is told whether Python
        #: is exiting too, and whether `_GRACE_SECONDS` have passed.
        self.wind_up: Callable[[bool, bool], bool] = lambda is_exiting, is_late: True

    def forget_parent(self) -> None:
        self._probers, self._is_guarding = {}, False

    def add_prober(self, prober: Prober) -> None:
        self._probers[prober] = None
        start_polling(self._poll)

    def remove_prober(self, prober: Prober) -> None:
        self._probers.pop(prober, None)

    def _poll(self) -> bool:
        if not self._probers:
            stop_polling(self._poll)
            return False
        if self.is_finalised():
            self._fail_all()
            return True
        moved = False
        for prober in tuple(self._probers):
            try:
                moved |= prober.probe()
            except mpi().Exception as error:
                self.remove_prober(prober)
                prober.fail(as_comm_error(error))
        return moved

    def _fail_all(self) -> None:
        probers, self._probers = self._probers, {}
        for prober in probers:
            prober.fail(Unmatched(FINALISED) if prober.is_withdrawable else CommError(FINALISED))

    def is_finalised(self) -> bool:
        """MPI's own answer stays false for as long as another thread is inside `MPI_Finalize`."""
        return self.is_finalising or mpi().Is_finalized()

    def check_running(self) -> None:
        """Raise instead of a call that would end the process."""
        if self.is_finalised():
            raise CommError(FINALISED)

    def guard_finalisation(self) -> None:
        """`MPI_Finalize` begins by deleting the attributes of `COMM_SELF`, and so tells us."""
        if not self._is_guarding:
            self._is_guarding, MPI = True, mpi()
            MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=self._finalise), True)

    def _finalise(self, *attribute: object) -> None:
        if graph.is_closed():
            return
        self._finish_pending_sends(is_exiting=False)
        with graph.lock:
            _native.leave_mpi(True)
            self.is_finalising = True
            self._leak_buffers()
            self._fail_all()

    def at_exit(self) -> None:
        """MPI wants no request pending at its end, which mpi4py brings about after Python's."""
        if self._is_guarding and not self.is_finalised():
            with graph.lock:
                self._leak_buffers()
            self._finish_pending_sends(is_exiting=True)
            with graph.lock:
                _native.leave_mpi(False)

    def _finish_pending_sends(self, is_exiting: bool) -> None:
        """Give unfinished sends and collectives a moment to end. Call it without the lock."""
        deadline = monotonic() + _GRACE_SECONDS
        while True:
            notifications, is_late = _native.notifications(), monotonic() > deadline
            progress()
            with graph.lock:
                is_over = self.wind_up(is_exiting, is_late) and (
                    is_late or not _native.owes_peers()
                )
            if is_over:
                return
            rest(notifications, _GRACE_SECONDS / (100 if is_late else 1000))

    def _leak_buffers(self) -> None:
        """Keep the probers' buffers for ever: MPI may use a pending request's as it finalises."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(self._probers)))


poller = Poller()
process.after_fork.append(poller.forget_parent)
atexit.register(poller.at_exit)


def watch(
    post: Callable[[], Any],
    then: Callable[[Ticket], object],
    *buffers: Array | None,
    keep: object = None,
    is_matched: bool = False,
    in_background: bool = False,
) -> None:
    """Have the runtime test the request that `post` gives, and hold its buffers until it ends.

    `is_matched` says that the peers are known to take part, so that data is about to flow.
    """
    arrays = [buffer for buffer in buffers if buffer is not None]
    gpu = next(filter(None, map(staging.context_of, arrays)), None)
    poller.check_running()
    spec = RequestSpec(
        RequestKind.FOREIGN,
        nbytes=sum(array.nbytes for array in arrays),
        gpu=gpu,
        is_body=is_matched,
        in_background=in_background,
    )
    ticket = Ticket(spec)
    # No other thread may call MPI before the runtime knows which context the request needs.
    with mpi_lock:
        try:
            with gpu.current() if gpu else nullcontext():
                request = post()
        except mpi().Exception as error:
            raise as_comm_error(error) from error
        ticket.start(then, keep=(request, arrays, keep), handle=request.handle)


def completion(post: Callable[[], Any], *buffers: Array | None, keep: object = None) -> Steps[None]:
    """Like `watch`, inside a procedure and for a collective that all ranks have come to."""
    ended = signal()
    try:
        watch(
            post, lambda request: graph.finish(ended, request), *buffers, keep=keep, is_matched=True
        )
    except BaseException:
        graph.finish(ended)
        raise
    if (error := (yield ended).exception()) is not None:
        raise error
