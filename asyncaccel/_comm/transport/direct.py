"""Messages between ranks that each have a process: MPI does the matching."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from ..._task.errors import TaskCancelled
from ..._task.failure import own_copy
from .. import library
from ..library import mpi, post_bytes
from ..poller import as_comm_error, finalised_error, poller
from ..staging import BYTE
from .transfer import ANY, Transfer, Transport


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
    def is_receive(self) -> bool:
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

    is_receive = True

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._mpi = mpi()
        self.takes_device = library.is_cuda_aware()
        self.max_tag = tag_bound()
        # Open MPI (5.0) writes all of a message that is too long, past the end of the buffer.
        self.always_probes = self._mpi.get_vendor()[0] == "Open MPI"
        self._status = self._mpi.Status()
        #: Receives that must see their message first, and those that may not overtake them.
        self.probing: list[Transfer] = []

    def send(self, transfer: Transfer) -> None:
        if poller.is_finalised():
            raise finalised_error()
        watch(transfer, post_bytes(self._comm.Isend, transfer.array, transfer.peer, transfer.tag))

    def receive(self, transfer: Transfer) -> None:
        if poller.is_finalised():
            raise finalised_error()
        must_probe = self.always_probes or transfer.array is None
        if not must_probe and not (self.probing and self._has_rival(transfer)):
            source, tag = self._pattern(transfer)
            watch(transfer, post_bytes(self._comm.Irecv, transfer.array, source, tag))
        elif not self.probing and (message := self._improbe(transfer)):
            self._receive_probed(transfer, message)
        else:
            self.probing.append(transfer)
            poller.add_prober(self)

    def cancel(self, transfer: Transfer) -> bool:
        if transfer.request is not None:
            return bool(transfer.request.cancel())
        if transfer not in self.probing:
            return False
        self._stop_probing(transfer)
        return True

    def _pattern(self, transfer: Transfer) -> tuple[int, int]:
        peer, tag, MPI = transfer.peer, transfer.tag, self._mpi
        return MPI.ANY_SOURCE if peer == ANY else peer, MPI.ANY_TAG if tag == ANY else tag

    def _has_rival(self, transfer: Transfer) -> bool:
        return any(
            (transfer.peer == ANY or other.peer in (transfer.peer, ANY))
            and (transfer.tag == ANY or other.tag in (transfer.tag, ANY))
            for other in self.probing
        )

    def _stop_probing(self, transfer: Transfer) -> None:
        self.probing.remove(transfer)
        if not self.probing:
            poller.remove_prober(self)

    def _improbe(self, transfer: Transfer) -> Any:
        return self._comm.Improbe(*self._pattern(transfer), self._status)

    def _receive_probed(self, transfer: Transfer, message: Any) -> None:
        status = self._status
        receive_probed(transfer, message, status.Get_source(), status.Get_tag(), size_of(status))

    def probe(self) -> bool:
        if len(self.probing) == 1:
            transfer = self.probing[0]
            if message := self._improbe(transfer):
                self._stop_probing(transfer)
                self._receive_probed(transfer, message)
            return bool(message)
        found = False
        if self._comm.Iprobe():
            for pattern in dict.fromkeys(map(self._pattern, self.probing)):
                while self._take_one(pattern):
                    found = True
        return found

    def _take_one(self, pattern: tuple[int, int]) -> bool:
        """Give one message to the earliest receive that matches it, if there is such a pair."""
        status = self._status
        while self._comm.Iprobe(*pattern, status):
            source, tag = status.Get_source(), status.Get_tag()
            first = next((each for each in self.probing if each.matches(source, tag)), None)
            if first is None:
                break
            if self._pattern(first) != pattern:
                pattern = self._pattern(first)  # an older message may be waiting for that receive
            elif message := self._comm.Improbe(source, tag, status):
                self._stop_probing(first)
                self._receive_probed(first, message)
                return True
        return False

    def fail(self, error: Exception) -> None:
        probing, self.probing = self.probing, []
        for transfer in probing:
            transfer.end(error=own_copy(error))
