"""Messages between ranks that share a process, and between such processes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._task import Procedure, Steps, Task, step
from ..._task.failure import own_copy
from .. import library, staging
from ..library import mpi, post_bytes
from ..poller import poller
from ..rank_map import RankMap
from .direct import receive_probed, size_of, tag_bound, watch
from .matching import Backlog, patterns_for
from .transfer import Transfer, Transport


@dataclass(eq=False, slots=True)
class _Letter:
    """A message that no receive has matched yet. Its data is still with the sender."""

    source: int
    tag: int
    size: int
    #: A local send, or MPI's handle of a probed message.
    origin: Any


class Mailboxes(Transport):
    """Does the matching itself, as a wildcard may match a thread or another process.

    Nothing is buffered: a local send ends when it is received, so a program that relies on MPI's
    buffering of small messages deadlocks here, as it would with larger ones. Between processes the
    two ranks' slots travel in the tag.
    """

    is_withdrawable = True

    def __init__(self, rank_map: RankMap, comm: Any | None) -> None:
        self._rank_map, self._comm = rank_map, comm
        self._letters: dict[int, Backlog[_Letter]] = {rank: Backlog() for rank in rank_map.local}
        self._receives: dict[int, Backlog[Transfer]] = {rank: Backlog() for rank in rank_map.local}
        self.takes_device = comm is None or library.is_cuda_aware()
        if comm is None:
            self.max_tag = 2**31 - 1
        else:
            self.max_tag = (tag_bound() + 1) // rank_map.most_slots**2 - 1

    def send(self, transfer: Transfer) -> None:
        rank_map, source, dest = self._rank_map, transfer.endpoint.rank, transfer.peer
        if self._comm is None or dest in self._letters:
            self._deliver(dest, _Letter(source, transfer.tag, transfer.array.nbytes, transfer))
            return
        poller.check_running()
        slots = rank_map.most_slots
        tag = (transfer.tag * slots + rank_map.slot_of(source)) * slots + rank_map.slot_of(dest)
        watch(
            transfer, post_bytes(self._comm.Isend, transfer.array, rank_map.process_of[dest], tag)
        )

    def receive(self, transfer: Transfer) -> None:
        rank = transfer.endpoint.rank
        letters = self._letters[rank]
        if letter := letters.oldest(transfer.pattern):
            letters.remove(letter, *patterns_for(letter.source, letter.tag))
            _hand_over(letter, transfer)
            return
        self._receives[rank].add(transfer, transfer.pattern)
        if self._comm is not None:
            poller.add_prober(self)

    def cancel(self, transfer: Transfer) -> bool:
        return self._receives[transfer.endpoint.rank].remove(transfer, transfer.pattern)

    def _deliver(self, dest: int, letter: _Letter) -> None:
        receives, patterns = self._receives[dest], patterns_for(letter.source, letter.tag)
        if transfer := receives.oldest(*patterns):
            receives.remove(transfer, transfer.pattern)
            _hand_over(letter, transfer)
        else:
            self._letters[dest].add(letter, *patterns)

    def probe(self) -> bool:
        assert self._comm is not None
        MPI, rank_map = mpi(), self._rank_map
        found, status = False, MPI.Status()
        while any(receives.lines for receives in self._receives.values()):
            message = self._comm.Improbe(MPI.ANY_SOURCE, MPI.ANY_TAG, status)
            if not message:
                return found
            rest, dest_slot = divmod(status.Get_tag(), rank_map.most_slots)
            tag, source_slot = divmod(rest, rank_map.most_slots)
            source = rank_map.members[status.Get_source()][source_slot]
            self._deliver(rank_map.local[dest_slot], _Letter(source, tag, size_of(status), message))
            found = True
        poller.remove_prober(self)
        return found

    def fail(self, error: Exception) -> None:
        for receives in self._receives.values():
            for transfer in receives.take_all():
                transfer.end(error=own_copy(error))


def _hand_over(letter: _Letter, receive: Transfer) -> None:
    source, tag, size, send = letter.source, letter.tag, letter.size, letter.origin
    if not isinstance(send, Transfer):
        receive_probed(receive, send, source, tag, size)
    elif receive.array is None and _is_private_bytes(send.array):
        receive.array = send.array
        receive.arrived(source, tag, size)
        send.end()
    elif receive.array is not None and size > receive.array.nbytes:
        receive.truncated(size)
        send.end()
    else:
        step(_Handover(letter, receive))


def _is_private_bytes(array: Any) -> bool:
    """Whether it is a pickle, which nothing can change."""
    return type(array.base) is bytes and array.dtype == staging.BYTE and array.ndim == 1


class _Handover(Procedure):
    label = "copy between ranks"

    def __init__(self, letter: _Letter, receive: Transfer) -> None:
        self._letter, self._receive = letter, receive

    def steps(self, task: Task[Any]) -> Steps[None]:
        letter, receive = self._letter, self._receive
        size, send = letter.size, letter.origin
        try:
            if receive.array is None:
                receive.array = np.empty(size, staging.BYTE)
            target = staging.as_bytes(receive.array)[:size]
            yield from staging.copy(target, staging.as_bytes(send.array))
        except Exception as error:
            receive.end(error=own_copy(error))
            send.end(error=error)
        else:
            receive.arrived(letter.source, letter.tag, size)
            send.end()
