"""Messages between ranks that share a process, and between such processes."""

from __future__ import annotations

from ..._array import Array
from ..._native import RequestKind, RequestSpec, mpi_lock
from ..._task.failure import own_copy
from .. import library, staging
from ..processes import Processes
from ..rank_map import RankMap
from ..ticket import ANY, Ticket
from .base import Engine, Letter, Then, Transfer, copy_bytes
from .matching import Backlog, patterns_for


class ThreadEngine(Engine):
    """Does the matching itself, as a wildcard may match a thread or another process.

    Nothing is buffered: a local send ends when it is received, so a program that relies on MPI's
    buffering of small messages deadlocks here, as it would with larger ones. Between processes
    every message has a header, which names the ranks and the tag, and goes under `side_tag` if
    there is one.
    """

    max_tag = 2**31 - 1

    def __init__(
        self,
        rank_map: RankMap,
        processes: Processes | None,
        is_checked: bool,
        side_tag: int | None = None,
    ) -> None:
        self._rank_map, self._processes, self._is_checked = rank_map, processes, is_checked
        self._is_on_side, self._wire_tag = side_tag is not None, side_tag or 0
        self._letters: dict[int, Backlog[Letter]] = {rank: Backlog() for rank in rank_map.local}
        self._receives: dict[int, Backlog[Transfer]] = {rank: Backlog() for rank in rank_map.local}
        self.takes_device = processes is None or library.is_cuda_aware()
        #: The receive for the next header from another process, while any rank wants a message.
        self._listening: Ticket | None = None

    def send(self, transfer: Transfer) -> None:
        message, array = transfer.message, transfer.array
        source, dest, label = message.endpoint.rank, message.peer, message.contents.label

        def copy_into(target: Array, then: Then) -> None:
            def copied(error: BaseException | None) -> None:
                then(error and own_copy(error))
                transfer.end(error=error)

            copy_bytes(array, target, copied)

        if self._processes is None or dest in self._letters:
            self._deliver(
                dest, Letter(source, message.tag, array.nbytes, label, copy_into, transfer)
            )
            return
        spec = RequestSpec(
            RequestKind.SEND,
            self._processes.native,
            dest,
            message.tag,
            array.nbytes,
            on_wire=(self._rank_map.process_of[dest], self._wire_tag),
            source=source,
            label=label,
            gpu=staging.context_of(array),
            on_side=self._is_on_side,
            is_checked=True,
        )
        Ticket(spec).start(lambda request: transfer.end(error=request.exception()), array)

    def receive(self, transfer: Transfer) -> None:
        message = transfer.message
        rank, pattern = message.endpoint.rank, (message.peer, message.tag)
        letters = self._letters[rank]
        if letter := letters.oldest(pattern):
            letters.remove(letter, *patterns_for(letter.source, letter.tag))
            transfer.take(letter)
        else:
            self._receives[rank].add(transfer, pattern)
            self._listen_if_wanted()

    def cancel(self, transfer: Transfer) -> bool:
        message = transfer.message
        was_waiting = self._receives[message.endpoint.rank].remove(
            transfer, (message.peer, message.tag)
        )
        self._listen_if_wanted()
        return was_waiting

    def drop_messages(self, rank: int) -> None:
        for letter in self._letters[rank].take_all():
            letter.discard()
        if self._processes is not None and self._listening is None:
            comm = self._processes.side if self._is_on_side else self._processes.comm
            with mpi_lock:
                has_come = comm.Iprobe(tag=self._wire_tag)
            if has_come:
                self._listen(self._processes, dropping_for=rank)

    def _deliver(self, dest: int, letter: Letter) -> None:
        receives, patterns = self._receives[dest], patterns_for(letter.source, letter.tag)
        if not self._is_checked:
            letter.label = None
        while transfer := receives.oldest(*patterns):
            if not transfer.endpoint.withdraw_if_dropped(transfer):
                self.cancel(transfer)
                transfer.take(letter)
                return
        self._letters[dest].add(letter, *patterns)

    def _listen_if_wanted(self) -> None:
        if self._processes is None:
            return
        is_wanted = any(receives.lines for receives in self._receives.values())
        if is_wanted and self._listening is None:
            self._listen(self._processes)
        elif not is_wanted and self._listening is not None:
            self._listening.cancel()

    def _listen(self, processes: Processes, dropping_for: int | None = None) -> None:
        def heard(request: Ticket) -> None:
            if not request.failure[0]:
                source, dest = request.header[:2]
                process = self._rank_map.process_of[source]
                self._deliver(dest, Letter.announced_by(request, processes.native, process))
            elif not request.was_cancelled:
                for receives in self._receives.values():
                    for transfer in receives.take_all():
                        transfer.end(error=request.exception())
            self._listening = None
            self._listen_if_wanted()
            if dropping_for is not None and not request.failure[0]:
                self.drop_messages(dropping_for)

        spec = RequestSpec(
            RequestKind.RECEIVE,
            processes.native,
            ANY,
            self._wire_tag,
            on_side=self._is_on_side,
            is_checked=True,
            header_only=True,
        )
        self._listening = Ticket(spec)
        self._listening.start(heard)
