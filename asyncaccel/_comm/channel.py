"""Private channels, for operations that are made of messages, such as a halo's.

Such an operation is a `Communication`: it takes its tickets as it is submitted, which fixes
their order, and begins them once its inputs are ready. A transfer holds its buffer until MPI has
let go, even if the task was abandoned, so reuse a buffer only after the transfer's `outcome`.
"""

from __future__ import annotations

from typing import Any

from .._task import Task
from .endpoint import Endpoint
from .transport.posting_order import Route
from .transport.transfer import Transfer


class Channel:
    """Messages that match no other traffic, in submission order for each pair of ranks.

    The collective `OpenChannel` gives one. It is only a tag on one private MPI communicator that
    all channels of the Comm share, so there is nothing to close.
    """

    def __init__(self, endpoint: Endpoint, route: Route, tag: int) -> None:
        self.endpoint = endpoint
        self.takes_device = route.transport.takes_device
        self._route, self._tag = route, tag

    def send(self, task: Task[Any], dest: int) -> Transfer:
        """The ticket of `task` for the next message to `dest`, which may be this rank."""
        return Transfer(self._route.sends, task, dest, self._tag)

    def receive(self, task: Task[Any], source: int) -> Transfer:
        """The ticket of `task` for the next message from `source`. Its outcome is a `Status`."""
        transfer = Transfer(self._route.receives, task, source, self._tag)
        # A channel has one tag, so if this receive were left out, the next would get its message.
        transfer.peer_depends_on_it = True
        return transfer
