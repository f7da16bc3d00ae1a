"""A communicator's methods for single messages, and the checks of their arguments."""

from __future__ import annotations

from typing import Any, Unpack

import numpy as np

from .._array import Array, Declared, as_array, is_array
from .._backend.checks import checked_int, writable
from .._task import Task
from .endpoint import Endpoint
from .messages import (
    NOTHING_RECEIVED,
    NoNeighbour,
    Receive,
    ReceiveObject,
    Send,
    SendObject,
    SendReceive,
    pickled,
)
from .options import Options
from .shortcut import Shortcut
from .transport.matching import ANY
from .transport.transfer import ANY_SOURCE, ANY_TAG, Status, Wildcard


class PointToPoint:
    _endpoint: Endpoint
    _shortcut: Shortcut | None

    def send(
        self, array: Array, dest: int | None, tag: int = 0, **options: Unpack[Options]
    ) -> Task[None]:
        """Send the elements of `array`, in C order, to rank `dest`; to nobody if that is `None`.

        The array is read when the task runs. The task may not end before `dest` receives.
        """
        if self._shortcut and not options and (task := self._shortcut.send(array, dest, tag)):
            return task
        array, endpoint = _message(array), self._endpoint
        if dest is None:
            return endpoint.submit(NoNeighbour("send", None), (array,), options)
        send = Send(endpoint, array, checked_rank(endpoint, dest, "dest"), self._tag(tag))
        return endpoint.submit(send, (array,), options)

    def recv(
        self,
        array: Array,
        source: int | Wildcard | None,
        tag: int | Wildcard = 0,
        *,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Task[Status]:
        """Receive into `array`, in C order. A shorter message leaves the rest of it alone.

        If no message has matched `timeout` seconds after the task started, it raises `TimeoutError`
        and has consumed nothing. Cancelling its only await withdraws it in the same way.
        """
        shortcut = self._shortcut if timeout is None and not options else None
        if shortcut and (task := shortcut.receive(array, source, tag)):
            return task
        array, endpoint = writable(_message(array)), self._endpoint
        if source is None:
            return endpoint.submit(NoNeighbour("recv", NOTHING_RECEIVED), (array,), options)
        receive = Receive(endpoint, array, *self._pattern(source, tag), _checked_timeout(timeout))
        return endpoint.submit(receive, (array,), options)

    def sendrecv(
        self,
        sendbuf: Array,
        dest: int | None,
        recvbuf: Array,
        source: int | Wildcard | None,
        tag: int = 0,
        **options: Unpack[Options],
    ) -> Task[Status]:
        """A send and a receive as one task. The two buffers may be the same array.

        Cancelling its only await withdraws the receive, unless a message has matched. The send
        goes on, and reads `sendbuf` until it ends.
        """
        endpoint, send, receive = self._endpoint, None, None
        if dest is not None:
            dest = checked_rank(endpoint, dest, "dest")
            send = Send(endpoint, _message(sendbuf), dest, self._tag(tag))
        if source is not None:
            receive = Receive(endpoint, writable(_message(recvbuf)), *self._pattern(source, tag))
        arrays = [half.array for half in (send, receive) if half is not None]
        return endpoint.submit(SendReceive(endpoint, send, receive), arrays, options)

    def send_object(
        self, obj: object, dest: int | None, tag: int = 0, **options: Unpack[Options]
    ) -> Task[None]:
        """Send any object, of any size. It is pickled now, so it may be changed at once."""
        endpoint = self._endpoint
        if dest is None:
            return endpoint.submit(NoNeighbour("send_object", None), (), options)
        dest, tag = checked_rank(endpoint, dest, "dest"), self._tag(tag)
        return endpoint.submit(SendObject(endpoint, pickled(obj), dest, tag), (), options)

    def recv_object(
        self,
        source: int | Wildcard | None,
        tag: int | Wildcard = 0,
        *,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Task[Any]:
        """Receive what `send_object` sent; `None` if `source` is. `timeout` is as for `recv`."""
        endpoint = self._endpoint
        if source is None:
            return endpoint.submit(NoNeighbour("recv_object", None), (), options)
        receive = ReceiveObject(
            endpoint, None, *self._pattern(source, tag), _checked_timeout(timeout)
        )
        return endpoint.submit(receive, (), options)

    def _pattern(self, source: Any, tag: Any) -> tuple[int, int]:
        return (
            ANY if source is ANY_SOURCE else checked_rank(self._endpoint, source, "source"),
            ANY if tag is ANY_TAG else self._tag(tag),
        )

    def _tag(self, tag: Any) -> int:
        number = tag if type(tag) is int else _integer(tag, "tag")
        limit = self._endpoint.route.transport.max_tag
        if not 0 <= number <= limit:
            raise ValueError(
                f"tag={number} is out of range: this Comm has tags from 0 to {limit}, "
                "and a receive also takes aa.ANY_TAG"
            )
        return number


def checked_rank(endpoint: Endpoint, rank: Any, role: str) -> int:
    number = rank if type(rank) is int else _integer(rank, role)
    if not 0 <= number < endpoint.size:
        others = {
            "dest": "; None means nobody",
            "source": "; use None for nobody, or aa.ANY_SOURCE",
        }
        raise ValueError(
            f"{role}={number} is not a rank of this Comm, which has ranks 0 to "
            f"{endpoint.size - 1}{others.get(role, '')}"
        )
    return number


def _integer(value: Any, role: str) -> int:
    if isinstance(value, Wildcard):
        raise ValueError(
            f"{role} cannot be {value!r}; the wildcards are for a receive's source and tag"
        )
    return checked_int(value, role)


def _message(array: Any) -> Array:
    if type(array) is np.ndarray and not array.dtype.hasobject:
        return array
    if not (is_array(array) or type(array) is Declared):
        raise TypeError(
            f"a message buffer must be an array, not {type(array).__name__}; "
            "use send_object and recv_object for other values"
        )
    return as_array(array, "the buffer")


def _checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, or None, not {timeout}")
    return timeout
