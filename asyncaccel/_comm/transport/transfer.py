"""One message on its way, and what carries it."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from functools import partial
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from ..._array import Array
from ..._errors import CommError
from ..._task import Task
from ..._task.internal import defer
from ..ticket import OrderTicket
from .matching import ANY, overlap

if TYPE_CHECKING:
    from .posting_order import PostingOrder


class Wildcard(enum.Enum):
    """Not ints, as MPI libraries disagree on the numbers and a -1 is mostly a mistake."""

    ANY_SOURCE = enum.auto()
    ANY_TAG = enum.auto()

    def __repr__(self) -> str:
        return self.name


ANY_SOURCE: Final = Wildcard.ANY_SOURCE
ANY_TAG: Final = Wildcard.ANY_TAG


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
        """Withdraw a posted receive unless a message has matched it; say whether that worked."""


NOT_BEGUN, READY, POSTED, WITHDRAWN = range(4)


class Transfer(OrderTicket):
    """One message of one run. It is posted once it has begun and its turn has come."""

    __slots__ = (
        "array",
        "blockers",
        "followers",
        "is_send",
        "order",
        "pattern",
        "peer",
        "peer_depends_on_it",
        "request",
        "state",
        "tag",
    )

    def __init__(self, order: PostingOrder, owner: Task[Any], peer: int, tag: int) -> None:
        # Not through `OrderTicket.__init__`, a call that small messages would notice.
        self.endpoint, self.owner = order.endpoint, owner
        self.waiter = self.value = self.error = None
        self.ended = False
        self.order, self.peer, self.tag = order, peer, tag
        #: What it is ordered by, and for a receive what it matches.
        self.pattern = peer, tag if order.by_tag else 0
        self.is_send = self.peer_depends_on_it = order.is_for_sends
        self.array: Array = None
        #: The transport's own.
        self.request: Any = None
        self.state = NOT_BEGUN
        self.blockers = 0
        self.followers: list[Transfer] = []
        order.enter(self)

    def begin(self, array: Array | None) -> None:
        """Send from, or receive into, a C-contiguous array, and hold it until the end.

        It must be on the host unless the transport `takes_device`. A receive without an array gets
        one of bytes, as long as its message.
        """
        self.array, self.state = array, READY
        if not self.blockers:
            self.order.advance(self)

    def post(self) -> None:
        self.state = POSTED
        transport = self.order.transport
        try:
            if self.endpoint.culprit is not None:
                raise self.endpoint.broken_error()
            transport.send(self) if self.is_send else transport.receive(self)
        except Exception as error:
            self.end(error=error)

    def skip_turn(self, array: Array) -> None:
        """Instead of `begin`, for one that had nothing to follow and has been posted already."""
        self.array, self.state = array, POSTED
        del self.order.last[self.pattern]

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

    def try_withdraw(self) -> bool:
        if self.ended:
            return False
        if self.state == READY:
            self._withdraw_unposted()
        elif self.state == POSTED and not self.is_send and self.order.transport.cancel(self):
            self.state = WITHDRAWN
        else:
            return False
        return True

    def owner_ended(self) -> None:
        super().owner_ended()
        if self.state == NOT_BEGUN:
            self._withdraw_unposted()
        else:
            self.try_withdraw()

    def _withdraw_unposted(self) -> None:
        self.state = WITHDRAWN
        if not self.blockers:
            # Deferred: if its followers are being withdrawn too, advancing now would post them.
            defer(partial(self.order.advance, self))
        self.array = None

    def awaits_turn(self) -> bool:
        return self.state == READY

    def is_behind(self, earlier: OrderTicket) -> bool:
        if not isinstance(earlier, Transfer) or earlier.order is not self.order:
            return False
        return earlier.state == NOT_BEGUN and overlap(self.pattern, earlier.pattern)

    def describe(self) -> str:
        peer = "any rank" if self.peer == ANY else f"rank {self.peer}"
        tag = "any tag" if self.tag == ANY else f"tag {self.tag}"
        return f"send to {peer}, {tag}" if self.is_send else f"recv from {peer}, {tag}"
