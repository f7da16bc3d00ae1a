"""What an engine does, and a message on its way through one."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TypeAlias

import numpy as np

from ..._array import Array
from ..._errors import CommError
from ..._native import Communicator, PostingOrder, RequestKind, RequestSpec
from ..._task import Procedure, Steps, Task, step
from .. import staging
from ..ticket import Contents, PythonTicket, Ticket, describe_message, receive_body

if TYPE_CHECKING:
    from ..endpoint import Endpoint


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


class Message(NamedTuple):
    """A send or a receive, apart from its memory."""

    engine: Engine
    endpoint: Endpoint
    order: PostingOrder
    is_send: bool
    peer: int
    tag: int
    contents: Contents

    @property
    def peer_depends_on_it(self) -> bool:
        """True of a send, and of a halo's receive, which is the kind that has `advice`.

        A halo's messages share one tag, so if a receive were skipped the next would get its rows.
        """
        return self.is_send or self.contents.advice is not None


class Engine(ABC):
    """Carries messages in one matching context, for all of this process's ranks."""

    #: It can be given device arrays.
    takes_device: bool
    max_tag: int

    def spec_for(self, message: Message) -> RequestSpec | None:
        """The request that a program can post for a message on the host, if there is one."""
        return None

    def expect(self, transfer: Transfer) -> None:
        """Hear of a receive that has been submitted."""
        return

    @abstractmethod
    def send(self, transfer: Transfer) -> None:
        """Post a send, and call its `end` in due course."""

    @abstractmethod
    def receive(self, transfer: Transfer) -> None:
        """Post a receive, and call its `take` or `end` in due course."""

    @abstractmethod
    def cancel(self, transfer: Transfer) -> bool:
        """Withdraw a posted receive unless a message has matched it; say whether that worked."""

    @abstractmethod
    def drop_messages(self, rank: int) -> None:
        """Consume what has come for a rank that will post no more receives."""


#: Hears that a letter's data has been moved, or why not.
Then: TypeAlias = Callable[[BaseException | None], object]


class Letter:
    """A message that has come, and whose data has yet to be moved. A plain one has no label."""

    __slots__ = ("label", "move_into", "send", "size", "source", "tag")

    def __init__(
        self,
        source: int,
        tag: int,
        size: int,
        label: bytes | None,
        move_into: Callable[[Array, Then], object],
        send: Transfer | None = None,
    ) -> None:
        self.source, self.tag, self.size, self.label = source, tag, size, label
        self.move_into, self.send = move_into, send

    @classmethod
    def announced_by(cls, request: Ticket, comm: Communicator, process: int) -> Letter:
        """For a header that has come from `process`."""
        source, _, tag, size, label, body_tag = request.header

        def move_into(array: Array, then: Then) -> None:
            def ended(body: Ticket) -> None:
                then(body.exception())

            if body_tag:
                receive_body(comm, process, body_tag, array, size, ended, staging.context_of(array))
            else:
                copy_bytes(np.frombuffer(request.inline_body, staging.BYTE), array, then)

        return cls(source, tag, size, label, move_into)

    def discard(self) -> None:
        """Take the message and drop it. A long send ends only when it has been received."""
        if self.send is not None:
            self.send.end()
        else:
            self.move_into(np.empty(self.size, staging.BYTE), bool)


def copy_bytes(source: Array, target: Array, then: Then) -> None:
    step(_CopyBytes(source, target, then))


class _CopyBytes(Procedure):
    label = "copy between ranks"

    def __init__(self, source: Array, target: Array, then: Then) -> None:
        self._source, self._target, self._then = source, target, then

    def steps(self, task: Task[Any]) -> Steps[None]:
        try:
            source = staging.as_bytes(self._source)
            yield from staging.copy(staging.as_bytes(self._target)[: source.size], source)
        except Exception as error:
            self._then(error)
        else:
            self._then(None)


class Transfer(PythonTicket):
    """One message of one run. Its engine gets it once it has begun and its turn has come."""

    __slots__ = ("_is_posted", "array", "is_with_engine", "message", "request")

    def __init__(self, message: Message, owner: Task[Any]) -> None:
        spec = RequestSpec(
            RequestKind.TURN,
            None,
            message.peer,
            message.tag,
            order=message.order,
            endpoint=message.endpoint,
            peer_depends_on_it=message.peer_depends_on_it,
        )
        super().__init__(spec, owner)
        self.message = message
        self.array: Array = None
        #: From its turn until it is matched or withdrawn.
        self.is_with_engine = self._is_posted = False
        #: The runtime's request that `MpiEngine` has posted for this receive, if any.
        self.request: Ticket | None = None
        if not message.is_send:
            message.engine.expect(self)

    @property
    def is_send(self) -> bool:
        return self.message.is_send

    @property
    def is_receive(self) -> bool:
        return not self.message.is_send

    @property
    def is_unposted(self) -> bool:
        """A worker may give it its turn some time before Python gets to post it."""
        return not (self._is_posted or self.has_ended)

    @property
    def is_unmatched(self) -> bool:
        is_waiting = self.is_with_engine and self.is_receive and not self.ended
        return is_waiting and (self.request is None or self.request.is_unmatched)

    def begin(self, array: Array | None) -> None:
        """Send from, or receive into, a C-contiguous array, and hold it until the end.

        It must be on the host unless the engine `takes_device`. A receive without an array gets
        one of bytes, as long as its message.
        """
        self.array = array
        self.start(Transfer._post)

    def _post(self) -> None:
        self.is_with_engine = self._is_posted = True
        engine = self.message.engine
        try:
            if self.endpoint.is_broken:
                raise self.endpoint.member.broken_error()
            engine.send(self) if self.is_send else engine.receive(self)
        except Exception as error:
            self.end(error=error)
        self.end_turn()

    def take(self, letter: Letter) -> None:
        """Receive the message that has matched it."""
        self.is_with_engine, contents = False, self.message.contents
        status = Status(letter.source, letter.tag, letter.size // contents.item_bytes)
        try:
            if objection := contents.objection(letter.size, letter.label):
                letter.discard()
                raise CommError(f"the message for {self.describe()} {objection}")
            if self.array is None and letter.send and _is_private_bytes(letter.send.array):
                self.array = letter.send.array
                self.end(status)
                letter.discard()
                return
            if self.array is None:
                self.array = np.empty(letter.size, staging.BYTE)
            letter.move_into(self.array, lambda error: self.end(status, error))
        except Exception as error:
            self.end(error=error)

    def try_withdraw(self) -> bool:
        if self.ended or not self.has_begun:
            return False
        if self.cancel():  # its turn has not come
            self.array = None
            return True
        if not (self.is_with_engine and self.is_receive and self.message.engine.cancel(self)):
            return False
        self.is_with_engine = False
        return True

    def describe(self) -> str:
        return describe_message(self.is_send, self.message.peer, self.message.tag)


def _is_private_bytes(array: Any) -> bool:
    """Whether it views `bytes`, as a pickle does. That cannot change, so it needs no copy."""
    return type(array.base) is bytes and array.dtype == staging.BYTE and array.ndim == 1
