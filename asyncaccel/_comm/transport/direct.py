"""Messages between ranks that each have a process: MPI does the matching."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from ..._errors import TaskCancelled
from ..._task.failure import own_copy
from .. import library
from ..library import mpi, post_bytes
from ..poller import as_comm_error, poller
from ..staging import BYTE
from .matching import ANY, Backlog, Pattern, overlap, patterns_for
from .transfer import Transfer, Transport


def size_of(status: Any) -> int:
    """The bytes of a message."""
    size: int = status.Get_count()
    return size if size >= 0 else status.Get_elements(mpi().BYTE)


def tag_bound() -> int:
    return int(mpi().COMM_WORLD.Get_attr(mpi().TAG_UB))


class Posted:
    """A transfer that MPI has. `envelope` is the source and tag of a probed message."""

    __slots__ = ("envelope", "is_cancelling", "request", "transfer")

    def __init__(
        self, transfer: Transfer, request: Any, envelope: tuple[int, int] | None = None
    ) -> None:
        self.transfer, self.request, self.envelope = transfer, request, envelope
        self.is_cancelling = False
        transfer.request = self

    @property
    def is_withdrawable(self) -> bool:
        return not self.transfer.is_send and self.envelope is None and not self.is_cancelling

    def completed(self, status: Any, error: Exception | None) -> None:
        transfer = self.transfer
        transfer.request = None
        if transfer.ended:
            return
        if error is not None:
            if getattr(error, "error_class", None) == mpi().ERR_TRUNCATE:
                transfer.truncated()
            else:
                transfer.end(error=as_comm_error(error))
        elif transfer.is_send:
            transfer.end()
        elif self.is_cancelling and status.Is_cancelled():
            withdrawn = TaskCancelled(f"{transfer.describe()} was withdrawn")
            transfer.end(error=transfer.error or withdrawn)
        else:
            source, tag = self.envelope or (status.Get_source(), status.Get_tag())
            transfer.arrived(source, tag, size_of(status))

    def cancel(self) -> bool:
        MPI = mpi()
        if self.envelope is not None or poller.is_finalised():
            return False
        status = MPI.Status()
        # Unlike Test, Get_status leaves the request to the poller, and so an error in it too.
        with suppress(MPI.Exception):
            if not self.is_cancelling:
                self.is_cancelling = True
                self.request.Cancel()
            return bool(self.request.Get_status(status) and status.Is_cancelled())
        return False


def watch(transfer: Transfer, request: Any, envelope: tuple[int, int] | None = None) -> None:
    poller.watch(request, Posted(transfer, request, envelope))


def receive_probed(transfer: Transfer, message: Any, source: int, tag: int, size: int) -> None:
    """Receive a message that a matched probe has taken."""
    try:
        if transfer.array is None:
            transfer.array = np.empty(size, BYTE)
        if size > transfer.array.nbytes:
            transfer.truncated(size)
            transfer.array = np.empty(size, BYTE)  # or the sender might wait for ever
        watch(transfer, post_bytes(message.Irecv, transfer.array), (source, tag))
    except Exception as error:
        if not transfer.ended:
            transfer.end(error=error)


class Direct(Transport):
    """Ranks and tags are MPI's own, so the other side may be plain mpi4py."""

    is_withdrawable = True

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._mpi = mpi()
        self.takes_device = library.is_cuda_aware()
        self.max_tag = tag_bound()
        # Open MPI (5.0) writes all of a message that is too long, past the end of the buffer.
        self.always_probes = self._mpi.get_vendor()[0] == "Open MPI"
        self._status = self._mpi.Status()
        #: Receives that must see their message first, and those that may not overtake them.
        self.probing: Backlog[Transfer] = Backlog()

    def send(self, transfer: Transfer) -> None:
        poller.check_running()
        watch(transfer, post_bytes(self._comm.Isend, transfer.array, transfer.peer, transfer.tag))

    def receive(self, transfer: Transfer) -> None:
        poller.check_running()
        pattern, waiting = transfer.pattern, self.probing.lines
        must_probe = self.always_probes or transfer.array is None
        if not must_probe and not (waiting and self._has_rival(pattern)):
            watch(transfer, post_bytes(self._comm.Irecv, transfer.array, *self._for_mpi(pattern)))
        elif not waiting and (message := self._improbe(pattern)):
            self._receive_probed(transfer, message)
        else:
            self.probing.add(transfer, pattern)
            poller.add_prober(self)

    def cancel(self, transfer: Transfer) -> bool:
        if transfer.request is not None:
            return bool(transfer.request.cancel())
        return self._stop_probing(transfer)

    def _for_mpi(self, pattern: Pattern) -> Pattern:
        (source, tag), MPI = pattern, self._mpi
        return MPI.ANY_SOURCE if source == ANY else source, MPI.ANY_TAG if tag == ANY else tag

    def _has_rival(self, pattern: Pattern) -> bool:
        """Whether a receive that is probing could match the same message."""
        if ANY in pattern:
            return any(overlap(pattern, other) for other in self.probing.lines)
        return self.probing.oldest(*patterns_for(*pattern)) is not None

    def _stop_probing(self, transfer: Transfer) -> bool:
        was_probing = self.probing.remove(transfer, transfer.pattern)
        if not self.probing.lines:
            poller.remove_prober(self)
        return was_probing

    def _improbe(self, pattern: Pattern) -> Any:
        return self._comm.Improbe(*self._for_mpi(pattern), self._status)

    def _receive_probed(self, transfer: Transfer, message: Any) -> None:
        status = self._status
        receive_probed(transfer, message, status.Get_source(), status.Get_tag(), size_of(status))

    def probe(self) -> bool:
        waiting, found = self.probing.lines, False
        if len(waiting) == 1:
            (pattern,) = waiting
            while len(waiting) == 1 and pattern in waiting and self._take(pattern):
                found = True
        elif self._comm.Iprobe():
            # Taking messages as they came spares MPI a search for each pattern.
            while self._take_for_oldest((ANY, ANY)):
                found = True
            for pattern in tuple(waiting) if self._comm.Iprobe() else ():
                while self._take_for_oldest(pattern):
                    found = True
        return found

    def _take(self, pattern: Pattern, envelope: Pattern | None = None) -> bool:
        """Give the oldest receive of `pattern` a message, or one with just this source and tag."""
        message = self._improbe(envelope or pattern)
        if message and (transfer := self.probing.oldest(pattern)):
            self._stop_probing(transfer)
            self._receive_probed(transfer, message)
        return bool(message)

    def _take_for_oldest(self, pattern: Pattern) -> bool:
        """Give one message to the oldest receive that matches it, if there is such a pair."""
        status = self._status
        while self._comm.Iprobe(*self._for_mpi(pattern), status):
            envelope = status.Get_source(), status.Get_tag()
            oldest = self.probing.oldest(*patterns_for(*envelope))
            if oldest is None:
                break
            if oldest.pattern != pattern:
                pattern = oldest.pattern  # an older message may be waiting for that receive
            elif self._take(pattern, envelope):
                return True
        return False

    def fail(self, error: Exception) -> None:
        for transfer in self.probing.take_all():
            transfer.end(error=own_copy(error))
