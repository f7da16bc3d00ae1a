"""The operations that send and receive single messages."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from math import inf
from time import monotonic
from typing import Any, cast

import numpy as np

from .._array import Array
from .._task import Operation, Steps, Task, Withdrawal, graph
from .._task.progress_thread import progress_thread
from . import staging
from .endpoint import Endpoint
from .operation import Communication
from .transport.direct import Posted
from .transport.transfer import NOT_BEGUN, Status, Transfer

NOTHING_RECEIVED = Status(None, None, 0)


class NoNeighbour(Operation):
    """A message to or from nobody. It still has its place on its queue."""

    is_message = True

    def __init__(self, label: str, result: Status | None) -> None:
        self._label, self._result = label, result

    @property
    def label(self) -> str:
        return self._label

    def start(self, task: Task[Any]) -> None:
        graph.finish(task, self._result)


class _Message(Communication):
    __slots__ = ("array", "endpoint", "peer", "tag", "timeout")

    is_message = True

    def __init__(
        self, endpoint: Endpoint, array: Array, peer: int, tag: int, timeout: float | None = None
    ) -> None:
        self.endpoint, self.array, self.peer, self.tag = endpoint, array, peer, tag
        self.timeout = timeout

    def start(self, task: Task[Any]) -> None:
        array, (transfer,) = self.array, self._transfers(task)
        is_plain = array is not None and self.timeout is None
        if is_plain and staging.is_passable(array, transfer.order.transport.takes_device):
            transfer.waiter = task  # with no staging to do, the task ends with the transfer
            transfer.begin(array)
        else:
            super().start(task)

    def adopt(self, task: Task[Any], request: Any) -> Posted:
        """Instead of `start`, take over a request that was posted in its turn."""
        (transfer,) = self._transfers(task)
        transfer.waiter = task
        transfer.skip_turn(self.array)
        return Posted(transfer, request)

    def withdraw(self, task: Task[Any], reason: str, abandon: bool) -> Withdrawal:
        if any(transfer.try_withdraw() for transfer in self._transfers(task)):
            return Withdrawal.WHOLLY
        return super().withdraw(task, reason, abandon)

    def _transfers(self, task: Task[Any]) -> Sequence[Transfer]:
        return self.endpoint.tickets.get(task, ())  # type: ignore[return-value]


class Send(_Message):
    __slots__ = ()

    label = "send"

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return (self.array,), ()

    def take_tickets(self, task: Task[Any]) -> Sequence[Transfer]:
        return (Transfer(self.endpoint.route.sends, task, self.peer, self.tag),)

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        (transfer,) = tickets
        takes_device = transfer.order.transport.takes_device
        transfer.begin((yield from staging.passable(self.array, takes_device)))
        yield from transfer.outcome()


class SendObject(Send):
    __slots__ = ()

    label = "send_object"
    replayable = False


class Receive(_Message):
    __slots__ = ()

    label = "recv"

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return (), (self.array,)

    def take_tickets(self, task: Task[Any]) -> Sequence[Transfer]:
        return (Transfer(self.endpoint.route.receives, task, self.peer, self.tag),)

    def bytes_moved(self, task: Task[Any]) -> int:
        return 0 if self.array is None else int(graph.info(task).value.count * self.array.itemsize)

    def lost_last_waiter(self, task: Task[Any]) -> None:
        _withdraw_unwanted(task)

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        (transfer,) = tickets
        _begin_receiving(transfer, self.array, self.timeout)
        return (yield from _finish_receiving(transfer, self.array))


class ReceiveObject(Receive):
    __slots__ = ()

    label = "recv_object"
    replayable = False

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return (), ()

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        yield from super().communicate(task, tickets)
        return (yield from unpickled(tickets[0].array))


class SendReceive(Communication):
    label = "sendrecv"
    is_message = True

    def __init__(self, endpoint: Endpoint, send: Send | None, receive: Receive | None) -> None:
        self.endpoint, self._send, self._receive = endpoint, send, receive

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        send, receive = self._send, self._receive
        return (send.array,) if send else (), (receive.array,) if receive else ()

    def take_tickets(self, task: Task[Any]) -> Sequence[Transfer]:
        return [half.take_tickets(task)[0] for half in (self._send, self._receive) if half]

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        if self._send is None or self._receive is None:
            half = self._send or self._receive
            status = (yield from half.communicate(task, tickets)) if half else None
            return status or NOTHING_RECEIVED
        outgoing, incoming = tickets
        source, target = self._send.array, self._receive.array
        takes_device = outgoing.order.transport.takes_device
        overlap = staging.may_overlap(source, target)
        source = yield from staging.passable(source, takes_device, detach=overlap)
        _begin_receiving(incoming, target, None)
        outgoing.begin(source)
        yield from outgoing.outcome()
        return (yield from _finish_receiving(incoming, target))

    def withdraw(self, task: Task[Any], reason: str, abandon: bool) -> Withdrawal:
        tickets = self.endpoint.tickets.get(task, ())
        if self._send is None and any(ticket.try_withdraw() for ticket in tickets):
            return Withdrawal.WHOLLY
        return super().withdraw(task, reason, abandon)

    def lost_last_waiter(self, task: Task[Any]) -> None:
        """Withdraw the receive. The peer counts on the send, which goes on as a task of its own."""
        if self._receive is None:
            return
        if self._send is not None:
            outgoing, incoming = cast(Sequence[Transfer], self.endpoint.tickets[task])
            if incoming.state != NOT_BEGUN and not incoming.try_withdraw():
                return
            self.endpoint.tickets[task] = (incoming,)
            rest = _RemainingSend(self._send, outgoing)
            facts = graph.info(task)
            graph.replace_with(task, graph.new_task(rest, facts.group, facts.executor))
        _withdraw_unwanted(task)


class _RemainingSend(Communication):
    """The send of a `sendrecv` whose receive was withdrawn, however far it has got."""

    label = "send"

    def __init__(self, send: Send, transfer: Transfer) -> None:
        self.endpoint, self._send, self._transfer = send.endpoint, send, transfer

    def take_tickets(self, task: Task[Any]) -> Sequence[Transfer]:
        self._transfer.pass_to(task)
        return (self._transfer,)

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        if self._transfer.state == NOT_BEGUN:
            yield from self._send.communicate(task, tickets)
        else:
            yield from self._transfer.outcome()


def _withdraw_unwanted(task: Task[Any]) -> None:
    graph.withdraw([task], f"{graph.describe(task)} was withdrawn, as its await was cancelled")


def _begin_receiving(transfer: Transfer, array: Array | None, timeout: float | None) -> None:
    takes_device = transfer.order.transport.takes_device
    if array is not None and not staging.is_passable(array, takes_device):
        gpu = staging.gpu_of(array)
        array = staging.buffer(gpu, array.shape, array.dtype, on_device=takes_device)
    transfer.begin(array)
    if timeout is not None:
        progress_thread.checks[_Deadline(transfer, timeout)] = None


def _finish_receiving(transfer: Transfer, array: Array | None) -> Steps[Status]:
    status: Status = yield from transfer.outcome()
    if array is not None and transfer.array is not array:
        yield from staging.copy_prefix(array, transfer.array, status.count)
    return status


class _Deadline:
    """A check for the progress thread. A closure would refer to itself, and so keep the buffer."""

    def __init__(self, transfer: Transfer, timeout: float) -> None:
        self._transfer, self._timeout, self._due = transfer, timeout, monotonic() + timeout

    def __call__(self) -> None:
        transfer = self._transfer
        if transfer.ended or graph.info(transfer.owner).is_resolved:
            del progress_thread.checks[self]
        elif monotonic() >= self._due:
            message = f"no message for {transfer.describe()} came within {self._timeout} s"
            transfer.withdraw_with_error(TimeoutError(message))


def pickled(obj: object) -> Array:
    return np.frombuffer(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), staging.BYTE)


def unpickled(data: Array) -> Steps[Any]:
    """Always on a host thread, as loading may import modules or run any other code."""
    return (yield from staging.compute(inf, pickle.loads, data))
