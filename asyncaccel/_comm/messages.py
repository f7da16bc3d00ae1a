"""The operations that send and receive single messages."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from math import inf
from typing import Any, cast

import numpy as np

from .._array import Array
from .._task import Operation, Procedure, Steps, Task, Withdrawal, graph, step
from . import staging
from .endpoint import Endpoint
from .engines.base import Message, Status, Transfer
from .operation import Communication, Lowered, withdraw_unwanted
from .program import PlanBuilder, watch_deadline
from .ticket import PICKLE, Contents

NOTHING_RECEIVED = Status(None, None, 0)


class NoNeighbour(Operation):
    """A message to or from nobody. It still has its place on its queue."""

    is_message = True

    def __init__(self, label: str, result: Status | None) -> None:
        self._label, self._result = label, result

    @property
    def label(self) -> str:
        return self._label

    def lower(self) -> None:
        return None

    def start(self, task: Task[Any]) -> None:
        graph.finish(task, self._result)


class _OneWay(Communication):
    __slots__ = ("array", "endpoint", "message", "timeout")

    is_message = True
    is_send: bool

    def __init__(
        self, endpoint: Endpoint, array: Array, peer: int, tag: int, timeout: float | None = None
    ) -> None:
        self.endpoint, self.array, self.timeout = endpoint, array, timeout
        engine, member = endpoint.local_ranks.engines[0], endpoint.member
        order = member.sends if self.is_send else member.receives
        self.message = Message(engine, endpoint, order, self.is_send, peer, tag, self.contents())

    def contents(self) -> Contents:
        return Contents.of(self.array)

    def spec(self) -> Any:
        """The request of a program, if the array can be given to one."""
        is_passable = staging.is_passable(self.array, takes_device=False)
        return self.message.engine.spec_for(self.message) if is_passable else None

    def take_tickets(self, task: Task[Any]) -> Sequence[Transfer]:
        return (Transfer(self.message, task),)

    def withdraw(self, task: Task[Any], reason: str, abandon: bool) -> Withdrawal:
        if any(transfer.try_withdraw() for transfer in self.tickets_of(task)):
            return Withdrawal.WHOLLY
        return super().withdraw(task, reason, abandon)


class Send(_OneWay):
    __slots__ = ()

    label = "send"
    is_send = True

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return (self.array,), ()

    def lower(self) -> Lowered | None:
        if (spec := self.spec()) is None:
            return None
        plan = PlanBuilder(self.array)
        plan.wait_for(plan.begin(spec, (0, 0)))
        return plan.finish(self, lambda arrays: (arrays, ()), bytes_moved=self.array.nbytes)

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        (transfer,) = tickets
        transfer.begin((yield from staging.passable(self.array, self.message.engine.takes_device)))
        yield from transfer.outcome()


class SendObject(Send):
    __slots__ = ()

    label = "send_object"
    replayable = False

    def contents(self) -> Contents:
        return Contents(PICKLE, self.array.nbytes)


class Receive(_OneWay):
    __slots__ = ()

    label = "recv"
    is_send = False

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return (), (self.array,)

    def lower(self) -> Lowered | None:
        if (spec := self.spec()) is None:
            return None
        plan = PlanBuilder(self.array)
        plan.wait_for(plan.begin(spec, (0, 0)))
        return plan.finish(self, lambda arrays: ((), arrays), status_of=0, timeout=self.timeout)

    def bytes_moved(self, task: Task[Any]) -> int:
        return 0 if self.array is None else int(graph.info(task).value.count * self.array.itemsize)

    def lost_last_waiter(self, task: Task[Any]) -> None:
        withdraw_unwanted(task)

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        (transfer,) = tickets
        _begin_receiving(transfer, self.array, self.timeout)
        return (yield from _finish_receiving(transfer, self.array))


class ReceiveObject(Receive):
    __slots__ = ()

    label = "recv_object"
    replayable = False

    def contents(self) -> Contents:
        return Contents(PICKLE, None)

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return (), ()

    def start(self, task: Task[Any]) -> None:
        """Another task waits, so that `withdraw_if_dropped` can count this one's references."""
        transfer = cast(Transfer, self.tickets_of(task)[0])
        _begin_receiving(transfer, None, self.timeout)
        step(_Unpickle(transfer))
        self.endpoint.withdraw_when_dropped(transfer)


class _Unpickle(Procedure):
    label = "unpickle"

    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer

    def steps(self, task: Task[Any]) -> Steps[None]:
        transfer, value, failure = self._transfer, None, None
        try:
            if not graph.info(transfer.owner).is_resolved:
                yield from transfer.outcome()
            if not graph.info(transfer.owner).is_resolved:
                # Always on a host thread, as loading may import modules or run any other code.
                value = yield from staging.compute(inf, pickle.loads, transfer.array)
        except Exception as error:
            failure = error
        transfer.endpoint.retire(transfer.owner)
        graph.fail(transfer.owner, failure) if failure else graph.finish(transfer.owner, value)


class SendReceive(Communication):
    label = "sendrecv"
    is_message = True

    def __init__(self, endpoint: Endpoint, send: Send | None, receive: Receive | None) -> None:
        self.endpoint, self._send, self._receive = endpoint, send, receive

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        send, receive = self._send, self._receive
        return (send.array,) if send else (), (receive.array,) if receive else ()

    def lower(self) -> Lowered | None:
        send, receive = self._send, self._receive
        outgoing, incoming = send and send.spec(), receive and receive.spec()
        if (send and not outgoing) or (receive and not incoming) or not (send or receive):
            return None
        plan = PlanBuilder(send and send.array, receive and receive.array)
        overlap = send and receive and staging.may_overlap(send.array, receive.array)
        source = plan.set_aside(0) if overlap else (0, 0)
        requests = [plan.begin(incoming, (1, 0))] if incoming else []
        requests += [plan.begin(outgoing, source)] if outgoing else []
        plan.wait_for(*reversed(requests))
        sent, written = slice(0, 1 if send else 0), slice(1, 2 if receive else 1)
        return plan.finish(
            self,
            lambda arrays: (arrays[sent], arrays[written]),
            bytes_moved=max(half.array.nbytes for half in (send, receive) if half),
            status_of=0 if receive else -1,
            constant=None if receive else NOTHING_RECEIVED,
        )

    def take_tickets(self, task: Task[Any]) -> Sequence[Transfer]:
        return [half.take_tickets(task)[0] for half in (self._send, self._receive) if half]

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        if self._send is None or self._receive is None:
            half = self._send or self._receive
            status = (yield from half.communicate(task, tickets)) if half else None
            return status or NOTHING_RECEIVED
        outgoing, incoming = tickets
        source, target = self._send.array, self._receive.array
        takes_device = outgoing.message.engine.takes_device
        overlap = staging.may_overlap(source, target)
        source = yield from staging.passable(source, takes_device, detach=overlap)
        _begin_receiving(incoming, target, None)
        outgoing.begin(source)
        yield from outgoing.outcome()
        return (yield from _finish_receiving(incoming, target))

    def withdraw(self, task: Task[Any], reason: str, abandon: bool) -> Withdrawal:
        if self._send is None and any(ticket.try_withdraw() for ticket in self.tickets_of(task)):
            return Withdrawal.WHOLLY
        return super().withdraw(task, reason, abandon)

    def lost_last_waiter(self, task: Task[Any]) -> None:
        """Withdraw the receive. The peer counts on the send, which goes on as a task of its own."""
        if self._receive is None:
            return
        if self._send is not None:
            outgoing, incoming = cast(Sequence[Transfer], self.tickets_of(task))
            if incoming.has_begun and not incoming.try_withdraw():
                return
            self.endpoint.tickets[task] = (incoming,)
            rest = _RemainingSend(self._send, outgoing)
            facts = graph.info(task)
            graph.replace_with(task, graph.new_task(rest, facts.group, facts.executor))
        withdraw_unwanted(task)


class _RemainingSend(Communication):
    """The send of a `sendrecv` whose receive was withdrawn, however far it has got."""

    label = "send"

    def __init__(self, send: Send, transfer: Transfer) -> None:
        self.endpoint, self._send, self._transfer = send.endpoint, send, transfer

    def take_tickets(self, task: Task[Any]) -> Sequence[Transfer]:
        self._transfer.pass_to(task)
        return (self._transfer,)

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        if self._transfer.has_begun:
            yield from self._transfer.outcome()
        else:
            yield from self._send.communicate(task, tickets)


def _begin_receiving(transfer: Transfer, array: Array | None, timeout: float | None) -> None:
    takes_device = transfer.message.engine.takes_device
    if array is not None and not staging.is_passable(array, takes_device):
        gpu = staging.gpu_of(array)
        array = staging.buffer(gpu, array.shape, array.dtype, on_device=takes_device)
    transfer.begin(array)
    if timeout is not None:
        watch_deadline(transfer, timeout)


def _finish_receiving(transfer: Transfer, array: Array) -> Steps[Status]:
    status: Status = yield from transfer.outcome()
    if transfer.array is not array:
        yield from staging.copy_prefix(array, transfer.array, status.count)
    return status


def pickled(obj: object) -> Array:
    return np.frombuffer(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), staging.BYTE)
