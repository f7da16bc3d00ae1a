"""Messages between ranks that each have a process: MPI does the matching."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from ..._array import Array
from ..._native import RequestKind, RequestSpec, mpi_lock, patterns_overlap
from ..._task.failure import own_copy
from .. import library, staging
from ..library import mpi, post_bytes
from ..poller import poller, watch
from ..processes import Processes
from ..ticket import ANY, Ticket
from .base import Engine, Letter, Message, Status, Then, Transfer
from .matching import Backlog, Pattern, patterns_for


class MpiEngine(Engine):
    """Unchecked, its ranks, tags and messages are MPI's own, so the peer may be plain mpi4py.

    `channel_tags` makes it the engine of halos, whose tags are those on the side communicator.
    """

    is_withdrawable = True

    def __init__(
        self, processes: Processes, is_checked: bool, channel_tags: range | None = None
    ) -> None:
        self._processes, self._is_checked, self._channel_tags = processes, is_checked, channel_tags
        self.takes_device = library.is_cuda_aware()
        self.max_tag = library.tag_bound() if channel_tags is None else len(channel_tags) - 1
        #: How many of the channels' tags are in use.
        self.channels = 0
        self._always_probes = not is_checked and not processes.survives_truncation
        self._status = mpi().Status()
        #: Plain receives that must see their message first, and those that may not overtake them.
        self._probing: Backlog[Transfer] = Backlog()
        #: The plain receives that Python will post. Each may yet have to probe.
        self._expected: dict[Transfer, None] = {}

    @property
    def _comm(self) -> Any:
        return self._processes.comm if self._channel_tags is None else self._processes.side

    def _wire_tag(self, tag: int) -> int:
        return tag if self._channel_tags is None else self._channel_tags[tag]

    def _spec(self, message: Message, **options: Any) -> RequestSpec:
        contents = message.contents
        return RequestSpec(
            RequestKind.SEND if message.is_send else RequestKind.RECEIVE,
            self._processes.native,
            message.peer,
            message.tag,
            contents.nbytes or 0,
            endpoint=message.endpoint,
            detail=contents,
            on_wire=(message.peer, self._wire_tag(message.tag)),
            source=message.endpoint.rank,
            label=contents.label,
            item_bytes=contents.item_bytes,
            on_side=self._channel_tags is not None,
            is_checked=self._is_checked,
            must_fill=contents.advice is not None,
            **options,
        )

    def _is_too_long(self, message: Message) -> bool:
        return not self._is_checked and (message.contents.nbytes or 0) > library.MAX_COUNT

    def _must_probe(self, message: Message) -> bool:
        is_unknown = not self._is_checked and message.contents.nbytes is None
        return self._always_probes or is_unknown or self._is_too_long(message)

    def spec_for(self, message: Message) -> RequestSpec | None:
        if self._is_too_long(message) or not (message.is_send or self._takes_programs(message)):
            return None
        is_owed = message.peer_depends_on_it
        return self._spec(message, order=message.order, peer_depends_on_it=is_owed)

    def _takes_programs(self, message: Message) -> bool:
        """Whether a worker may post this receive. Not while an earlier one may have to probe.

        MPI knows nothing of a probing `recv_object`, and would give its message to a later `recv`.
        """
        while self._expected and not _may_probe(oldest := next(iter(self._expected))):
            del self._expected[oldest]
        return not (self._expected or self._must_probe(message))

    def expect(self, transfer: Transfer) -> None:
        if not self._is_checked and not self._always_probes and self._channel_tags is None:
            self._takes_programs(transfer.message)  # only to forget those that have ended
            self._expected[transfer] = None
            # A cached plan would post a later receive without asking `_takes_programs`.
            for endpoint in transfer.endpoint.member.endpoints:
                endpoint.plans.clear()

    def send(self, transfer: Transfer) -> None:
        message, array = transfer.message, transfer.array

        def ended(request: Ticket) -> None:
            transfer.end(error=request.exception())

        if self._is_too_long(message):
            self._processes.native.count_messages(1)
            post = partial(post_bytes, self._comm.Isend, array)
            watch(partial(post, message.peer, self._wire_tag(message.tag)), ended, array)
        else:
            Ticket(self._spec(message, gpu=staging.context_of(array))).start(ended, array)

    def receive(self, transfer: Transfer) -> None:
        message, gpu = transfer.message, staging.context_of(transfer.array)
        pattern = message.peer, message.tag
        if self._must_probe(message) or self._has_rival(pattern):
            poller.check_running()
            self._probing.add(transfer, pattern)
            poller.add_prober(self)
            return
        # Only Python can allocate for an object, or copy a header's short message to a device.
        header_only = self._is_checked and (transfer.array is None or gpu is not None)
        transfer.request = Ticket(self._spec(message, gpu=gpu, header_only=header_only))
        transfer.request.start(partial(self._received, transfer, header_only), transfer.array)

    def _received(self, transfer: Transfer, header_only: bool, request: Ticket) -> None:
        source, _, tag, size, _, _ = request.header
        request.error, transfer.request, transfer.is_with_engine = transfer.error, None, False
        self._expected.pop(transfer, None)
        if transfer.ended:
            return
        if (error := request.exception()) is not None:
            transfer.end(error=error)
        elif header_only:
            transfer.take(Letter.announced_by(request, self._processes.native, source))
        else:
            transfer.end(Status(source, tag, size // transfer.message.contents.item_bytes))

    def cancel(self, transfer: Transfer) -> bool:
        if transfer.request is not None:
            return transfer.request.cancel()
        return self._stop_probing(transfer)

    def drop_messages(self, rank: int) -> None:
        with mpi_lock:
            if self._probing.lines or not self._comm.Iprobe():
                return
        tags: Iterable[int] = [ANY] if self._channel_tags is None else range(self.channels)
        for tag in tags:
            while self._drop_one(tag):
                pass

    def _drop_one(self, tag: int) -> bool:
        status, native = self._status, self._processes.native
        if not self._is_checked:
            if letter := self._improbe((ANY, tag)):
                letter.discard()
            return letter is not None
        with mpi_lock:
            if not self._comm.Iprobe(*self._for_mpi((ANY, tag)), status):
                return False
        process, is_on_side = status.source, self._channel_tags is not None
        spec = RequestSpec(
            RequestKind.RECEIVE,
            native,
            process,
            status.tag,
            on_side=is_on_side,
            is_checked=True,
            header_only=True,
        )
        Ticket(spec).start(lambda header: Letter.announced_by(header, native, process).discard())
        return True

    # Probing, for plain messages.

    def _for_mpi(self, pattern: Pattern) -> Pattern:
        (source, tag), MPI = pattern, mpi()
        return (
            MPI.ANY_SOURCE if source == ANY else source,
            MPI.ANY_TAG if tag == ANY else self._wire_tag(tag),
        )

    def _has_rival(self, pattern: Pattern) -> bool:
        """Whether a receive that is probing could match the same message."""
        if ANY in pattern:
            return any(patterns_overlap(pattern, other) for other in self._probing.lines)
        return self._probing.oldest(*patterns_for(*pattern)) is not None

    def _stop_probing(self, transfer: Transfer) -> bool:
        was_probing = self._probing.remove(transfer, _pattern_of(transfer))
        self._expected.pop(transfer, None)
        if not self._probing.lines:
            poller.remove_prober(self)
        return was_probing

    def _improbe(self, pattern: Pattern) -> Letter | None:
        status = self._status
        with mpi_lock:
            if not (message := self._comm.Improbe(*self._for_mpi(pattern), status)):
                return None
            size = status.count if status.count >= 0 else status.Get_elements(mpi().BYTE)
        self._processes.native.count_messages(-1)

        def move_into(array: Array, then: Then) -> None:
            post = partial(post_bytes, message.Irecv, array)
            watch(post, lambda request: then(request.exception()), array, is_matched=True)

        tag = status.tag if pattern[1] == ANY else pattern[1]
        return Letter(status.source, tag, size, None, move_into)

    def probe(self) -> bool:
        waiting, found = self._probing.lines, False
        if len(waiting) == 1 or self._channel_tags is not None:  # no two patterns overlap
            for pattern in tuple(waiting):
                while pattern in waiting and self._take(pattern):
                    found = True
        elif self._peek((ANY, ANY)):
            # Taking messages as they came spares MPI a search for each pattern.
            while self._take_for_oldest((ANY, ANY)):
                found = True
            for pattern in tuple(waiting) if self._peek((ANY, ANY)) else ():
                while self._take_for_oldest(pattern):
                    found = True
        return found

    def _peek(self, pattern: Pattern) -> Pattern | None:
        with mpi_lock:
            is_there = self._comm.Iprobe(*self._for_mpi(pattern), self._status)
        return (self._status.source, self._status.tag) if is_there else None

    def _take(self, pattern: Pattern, envelope: Pattern | None = None) -> bool:
        """Give the oldest receive of `pattern` a message, or one with just this source and tag."""
        letter = self._improbe(envelope or pattern)
        if letter and (transfer := self._probing.oldest(pattern)):
            self._stop_probing(transfer)
            transfer.take(letter)
        return letter is not None

    def _take_for_oldest(self, pattern: Pattern) -> bool:
        """Give one message to the oldest receive that matches it, if there is such a pair."""
        while envelope := self._peek(pattern):
            oldest = self._probing.oldest(*patterns_for(*envelope))
            if oldest is None:
                break
            if _pattern_of(oldest) != pattern:
                pattern = _pattern_of(oldest)  # an older message may be waiting for that receive
            elif self._take(pattern, envelope):
                return True
        return False

    def fail(self, error: Exception) -> None:
        for transfer in self._probing.take_all():
            transfer.end(error=own_copy(error))


def _pattern_of(transfer: Transfer) -> Pattern:
    return transfer.message.peer, transfer.message.tag


def _may_probe(transfer: Transfer) -> bool:
    return not transfer.has_ended or (transfer.is_unmatched and transfer.request is None)
