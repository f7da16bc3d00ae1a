"""A communicator's methods for single messages, and the checks of their arguments."""

from __future__ import annotations

from numbers import Real
from typing import Any, Unpack, cast

import numpy as np

from .._array import Array, Declared, as_array, is_array
from .._backend.checks import checked_int, writable
from .._task import Operation, Task
from .endpoint import Endpoint
from .engines.base import ANY_SOURCE, ANY_TAG, Status, Wildcard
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
from .options import Options, check_ready
from .ticket import ANY


class PointToPoint:
    _endpoint: Endpoint

    def send(
        self, array: Array, dest: int | None, tag: int = 0, **options: Unpack[Options]
    ) -> Task[None]:
        """Send the elements of `array`, in C order, to rank `dest`; to nobody if that is `None`.

        The array is read when the task runs. The task may not end before `dest` receives.
        """
        endpoint = self._endpoint
        send = endpoint.plans.bind(_send, endpoint, (array,), (dest, tag), options)
        return endpoint.submit(send, options)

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
        endpoint = self._endpoint
        receive = endpoint.plans.bind(_receive, endpoint, (array,), (source, tag, timeout), options)
        return endpoint.submit(receive, options)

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
        endpoint, arrays = self._endpoint, (sendbuf, recvbuf)
        both = endpoint.plans.bind(
            _send_and_receive, endpoint, arrays, (dest, source, tag), options
        )
        return endpoint.submit(both, options)

    def send_object(
        self, obj: object, dest: int | None, tag: int = 0, **options: Unpack[Options]
    ) -> Task[None]:
        """Send any object, of any size. It is pickled now, so it may be changed at once."""
        endpoint = self._endpoint
        if dest is None:
            return endpoint.submit(NoNeighbour("send_object", None), options)
        dest, tag = checked_rank(endpoint, dest, "dest"), _tag(endpoint, tag)
        check_ready(obj, options)
        return endpoint.submit(SendObject(endpoint, pickled(obj), dest, tag), options)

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
            return endpoint.submit(NoNeighbour("recv_object", None), options)
        receive = ReceiveObject(
            endpoint, None, *_pattern(endpoint, source, tag), _checked_timeout(timeout)
        )
        return endpoint.submit(receive, options)


def _send(endpoint: Endpoint, array: Any, dest: Any, tag: Any) -> Operation:
    if dest is None:
        return _to_nobody("send", array, None)
    return Send(
        endpoint, _message(array), checked_rank(endpoint, dest, "dest"), _tag(endpoint, tag)
    )


def _receive(endpoint: Endpoint, array: Any, source: Any, tag: Any, timeout: Any) -> Operation:
    if source is None:
        return _to_nobody("recv", array, NOTHING_RECEIVED)
    pattern = _pattern(endpoint, source, tag)
    return Receive(endpoint, writable(_message(array)), *pattern, _checked_timeout(timeout))


def _to_nobody(label: str, array: Any, result: Status | None) -> Operation:
    if array is not None:
        _message(array)  # a rank at the edge should meet the mistakes that the others do
    return NoNeighbour(label, result)


def _send_and_receive(
    endpoint: Endpoint, sendbuf: Any, recvbuf: Any, dest: Any, source: Any, tag: Any
) -> Operation:
    send, receive = None, None
    if dest is not None:
        dest = checked_rank(endpoint, dest, "dest")
        send = Send(endpoint, _message(sendbuf), dest, _tag(endpoint, tag))
    if source is not None:
        receive = Receive(endpoint, writable(_message(recvbuf)), *_pattern(endpoint, source, tag))
    return SendReceive(endpoint, send, receive)


def _pattern(endpoint: Endpoint, source: Any, tag: Any) -> tuple[int, int]:
    return (
        ANY if source is ANY_SOURCE else checked_rank(endpoint, source, "source"),
        ANY if tag is ANY_TAG else _tag(endpoint, tag),
    )


def _tag(endpoint: Endpoint, tag: Any) -> int:
    number = tag if type(tag) is int else _integer(tag, "tag")
    limit = endpoint.local_ranks.engines[0].max_tag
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
    if is_array(array) or isinstance(array, Declared | bytes | np.generic):
        return as_array(array, "the buffer")
    raise TypeError(
        f"a message buffer must be an array or have the buffer protocol, not "
        f"{type(array).__name__}; use send_object and recv_object for other values"
    )


def _checked_timeout(timeout: Any) -> float | None:
    if timeout is not None and not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds, or None, not {timeout!r}")
    if timeout is not None and not float(timeout) >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, or None, not {timeout}")
    return cast(float | None, timeout)
