"""Private channels, for operations that are made of messages, such as a halo's."""

from __future__ import annotations

from .endpoint import Endpoint
from .engines.base import Engine, Message
from .ticket import Contents


class Channel:
    """Messages that match no other traffic, in submission order for each pair of ranks.

    The collective `OpenChannel` gives one. It is only a tag on the Comm's side communicator, so
    there is nothing to close.
    """

    def __init__(self, endpoint: Endpoint, engine: Engine, tag: int) -> None:
        self.endpoint, self.engine, self._tag = endpoint, engine, tag

    def message(self, is_send: bool, peer: int, contents: Contents) -> Message:
        """The next one to or from `peer`, which may be this rank."""
        member = self.endpoint.member
        order = member.channel_sends if is_send else member.channel_receives
        return Message(self.engine, self.endpoint, order, is_send, peer, self._tag, contents)
