"""One message on its way, and the order in which messages are posted."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, Final, NamedTuple

from ..._backend import Array
from ..._task import Task
from ..._task.errors import CommError
from ..._task.internal import defer
from ..endpoint import Claim, Endpoint


class Wildcard(enum.Enum):
    """Not ints, as MPI libraries disagree on the numbers and a -1 is mostly a mistake."""

    ANY_SOURCE = enum.auto()
    ANY_TAG = enum.auto()

    def __repr__(self) -> str:
        return self.name


ANY_SOURCE: Final = Wildcard.ANY_SOURCE
ANY_TAG: Final = Wildcard.ANY_TAG
#: Either wildcard, past the argument checks.
ANY: Final = -1


class Status(NamedTuple):
    """What a receive got. `count` is in elements; with no neighbour, `source` is `None`."""

    source: int | None
    tag: int | None
    count: int  # type: ignore[assignment]


class Transport(ABC):
    """Carries messages in one matching context, for all of this process's ranks."""

    #: It can be given device arrays.
    takes_device: bool
    max_tag: int

    @abstractmethod
    def send(self, transfer: Transfer) -> None:
        """Post a send, and call its `end` in due course."""

    @abstractmethod
    def receive(self, transfer: Transfer) -> None:
        """Post a receive, and call its `arrived` or `end` in due course."""

    @abstractmethod
    def cancel(self, transfer: Transfer) -> bool:
        """Take back a posted receive unless a message has matched it; say whether that worked."""


_CLAIMED, _READY, _POSTED, _WITHDRAWN = range(4)


class Transfer(Claim):
    """One message of one run. It is posted once it has begun and its turn has come."""

    __slots__ = (
        "array",
        "blockers",
        "followers",
        "is_send",
        "obliges",
        "peer",
        "request",
        "state",
        "tag",
        "turns",
    )

    def __init__(self, turns: Turns, owner: Task[Any], peer: int, tag: int) -> None:
        self.endpoint, self.owner = turns.endpoint, owner
        self.waiter = self.value = self.error = None
        self.ended = False
        self.turns, self.peer, self.tag = turns, peer, tag
        self.is_send = self.obliges = turns.is_for_sends
        self.array: Array = None
        #: The transport's own.
        self.request: Any = None
        self.state = _CLAIMED
        self.blockers = 0
        self.followers: tuple[Transfer, ...] = ()
        turns.enter(self)

    def begin(self, array: Array | None) -> None:
        """Send from, or receive into, a C-contiguous array, and hold it until the end.

        It must be on the host unless the transport `takes_device`. A receive without an array gets
        one of bytes, as long as its message.
        """
        self.array, self.state = array, _READY
        if not self.blockers:
            self.turns.advance(self)

    def post(self) -> None:
        self.state = _POSTED
        transport = self.turns.transport
        try:
            if self.endpoint.culprit is not None:
                raise self.endpoint.broken_error()
            transport.send(self) if self.is_send else transport.receive(self)
        except Exception as error:
            self.end(error=error)

    def skip_turn(self, array: Array) -> None:
        """Instead of `begin`, for one that had nothing to follow and has been posted already."""
        self.array, self.state = array, _POSTED
        del self.turns.last[self.turns.key_of(self)]

    def matches(self, source: int, tag: int) -> bool:
        return self.peer in (source, ANY) and self.tag in (tag, ANY)

    def arrived(self, source: int, tag: int, size: int) -> None:
        """End a receive whose array now starts with the `size` bytes of a message."""
        count, rest = divmod(size, self.array.itemsize)
        if not rest:
            self.end(Status(source, tag, count))
            return
        self.end(
            error=CommError(
                f"the message from rank {source} with tag {tag} has {size} bytes, which is not a "
                f"whole number of {self.array.dtype} elements; use one dtype on both sides"
            )
        )

    def truncated(self, size: int | None = None) -> None:
        """End a receive whose message did not fit."""
        length = "is longer" if size is None else f"has {size:,} bytes, more"
        self.end(
            error=CommError(
                f"the message for {self.describe()} {length} than the {self.array.nbytes:,} bytes "
                f"of its buffer (shape {self.array.shape}, {self.array.dtype}) and was truncated; "
                "receive into a larger array, or use send_object"
            )
        )

    def recall(self) -> bool:
        if self.ended:
            return False
        if self.state == _READY:
            self._withdraw()
        elif self.state == _POSTED and not self.is_send and self.turns.transport.cancel(self):
            self.state = _WITHDRAWN
        else:
            return False
        return True

    def forfeit(self) -> None:
        super().forfeit()
        if self.state == _CLAIMED:
            self._withdraw()
        else:
            self.recall()

    def _withdraw(self) -> None:
        self.state = _WITHDRAWN
        if not self.blockers:
            # Not now: the followers may be withdrawn in the same breath.
            defer(partial(self.turns.advance, self))
        self.array = None

    def awaits_turn(self) -> bool:
        return self.state == _READY

    def is_behind(self, earlier: Claim) -> bool:
        if not isinstance(earlier, Transfer) or earlier.turns is not self.turns:
            return False
        keys = zip(self.turns.key_of(self), self.turns.key_of(earlier), strict=True)
        return earlier.state == _CLAIMED and all(_agree(*pair) for pair in keys)

    def describe(self) -> str:
        peer = "any rank" if self.peer == ANY else f"rank {self.peer}"
        tag = "any tag" if self.tag == ANY else f"tag {self.tag}"
        return f"send to {peer}, {tag}" if self.is_send else f"recv from {peer}, {tag}"


class Turns:
    """Posts a rank's sends, or its receives, in submission order where the order could matter."""

    def __init__(
        self, endpoint: Endpoint, transport: Transport, *, is_for_sends: bool, by_tag: bool
    ) -> None:
        self.endpoint = endpoint
        self.transport = transport
        self.is_for_sends = is_for_sends
        #: Messages with different tags are independent. Not so if the peer may use `ANY_TAG`.
        self._by_tag = by_tag
        #: For each peer and tag, the latest transfer that has not had its turn.
        self.last: dict[tuple[int, int], Transfer] = {}

    def key_of(self, transfer: Transfer) -> tuple[int, int]:
        return transfer.peer, transfer.tag if self._by_tag else 0

    def enter(self, transfer: Transfer) -> None:
        last = self.last
        peer, tag = key = self.key_of(transfer)
        if last:
            if ANY in key:
                rivals = [(p, t) for p, t in last if _agree(p, peer) and _agree(t, tag)]
            else:
                rivals = [key, (peer, ANY), (ANY, tag), (ANY, ANY)]
            for rival in rivals:
                if rival in last:
                    last[rival].followers += (transfer,)
                    transfer.blockers += 1
        last[key] = transfer

    def swap_pending(self, last: dict[tuple[int, int], Transfer]) -> Any:
        """Order new transfers behind `last` instead, and give what to swap back afterwards."""
        last, self.last = self.last, last
        return last

    def advance(self, first: Transfer) -> None:
        """Give its turn to a transfer that nothing holds back, and then to those that it held."""
        due = [first]
        for transfer in due:
            key = self.key_of(transfer)
            if self.last.get(key) is transfer:
                del self.last[key]
            if transfer.state == _READY:
                transfer.post()
            followers, transfer.followers = transfer.followers, ()
            for follower in followers:
                follower.blockers -= 1
                if not follower.blockers and follower.state != _CLAIMED:
                    due.append(follower)


def _agree(first: int, second: int) -> bool:
    return first == second or ANY in (first, second)
