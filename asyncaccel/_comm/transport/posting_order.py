"""The order in which a rank's messages are posted."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product, takewhile
from typing import TYPE_CHECKING

from .matching import ANY, Pattern, overlap, patterns_for
from .transfer import NOT_BEGUN, READY, Transfer, Transport

if TYPE_CHECKING:
    from ..endpoint import Endpoint


class Route:
    """One rank's sends and receives on one transport."""

    def __init__(self, endpoint: Endpoint, transport: Transport, *, is_private: bool) -> None:
        self.transport = transport
        self.sends = PostingOrder(endpoint, transport, is_for_sends=True, by_tag=is_private)
        self.receives = PostingOrder(endpoint, transport, is_for_sends=False, by_tag=True)


class PostingOrder:
    """Posts a rank's sends, or its receives, in submission order where the order could matter."""

    def __init__(
        self, endpoint: Endpoint, transport: Transport, *, is_for_sends: bool, by_tag: bool
    ) -> None:
        self.endpoint = endpoint
        self.transport = transport
        self.is_for_sends = is_for_sends
        #: Messages with different tags are independent. Not so if the peer may use `ANY_TAG`.
        self.by_tag = by_tag
        #: For each pattern, the latest transfer that has not had its turn; the oldest comes first.
        self.last: dict[Pattern, Transfer] = {}

    def enter(self, transfer: Transfer) -> None:
        last, pattern = self.last, transfer.pattern
        if last:
            for rival in self._rivals(pattern):
                if rival in last:
                    last[rival].followers.append(transfer)
                    transfer.blockers += 1
            last.pop(pattern, None)
        last[pattern] = transfer

    def _rivals(self, pattern: Pattern) -> Iterable[Pattern]:
        """The patterns whose latest transfer, if there is one, a new one must follow."""
        peer, tag = pattern
        if ANY not in pattern:
            return patterns_for(peer, tag)
        if tag != ANY and len(self.last) > self.endpoint.size:
            return product((ANY, *range(self.endpoint.size)), (tag, ANY))
        # The latest transfer of the same pattern follows all older rivals already.
        newer = takewhile(lambda other: other != pattern, reversed(self.last))
        return [pattern, *(other for other in newer if overlap(other, pattern))]

    def swap_pending(self, last: dict[Pattern, Transfer]) -> dict[Pattern, Transfer]:
        """Order new transfers behind `last` instead, and give what to swap back afterwards."""
        last, self.last = self.last, last
        return last

    def advance(self, first: Transfer) -> None:
        """Give its turn to a transfer that nothing holds back, and then to those that it held."""
        due = [first]
        for transfer in due:
            if self.last.get(transfer.pattern) is transfer:
                del self.last[transfer.pattern]
            if transfer.state == READY:
                transfer.post()
            for follower in transfer.followers:
                follower.blockers -= 1
                if not follower.blockers and follower.state != NOT_BEGUN:
                    due.append(follower)
            transfer.followers.clear()
