"""The operations that move a halo's rows."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._array import Array
from ..._errors import CommError
from ..._kernel import EXACT_SUM, Op, exact
from ..._task import Steps, Task, graph
from .. import staging
from ..channel import Channel
from ..operation import Communication
from ..transport.transfer import Transfer
from .packing import Buffers, Packing
from .plan import RowMapping

#: Picking, combining and putting back takes this many times as long as a plain copy.
_COMBINING_COST = 8


class Exchange(Communication):
    """Sends rows of `sources` as `mapping` says, into `targets`."""

    cancellable = False

    def __init__(
        self,
        channel: Channel,
        packing: Packing,
        sources: Sequence[Array],
        targets: Sequence[Array],
        result: Any = None,
    ) -> None:
        self.endpoint, self._channel, self._packing = channel.endpoint, channel, packing
        self._sources, self._targets, self._result = sources, targets, result
        self.is_message = packing.mapping.is_half
        # The pack kernel then reaches the GPU ahead of the kernel that it is to overlap.
        self.on_device = packing.packs_on_gpu
        self.prerequisites = packing.prerequisites

    @property
    def label(self) -> str:
        return self._packing.mapping.label

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        sent, written = self._packing.mapping.covers
        return (
            [array[box] for array in self._sources for box in sent],
            [array[box] for array in self._targets for box in written],
        )

    def operands(self) -> Sequence[Any]:
        return (*self._sources, *self._targets)

    def bytes_moved(self, task: Task[Any]) -> int:
        return self._packing.bytes

    def take_tickets(self, task: Task[Any]) -> Sequence[Transfer]:
        channel, mapping = self._channel, self._packing.mapping
        # Sends go first, so that a receive which fails at once leaves no neighbour waiting.
        sends = [channel.send(task, rank) for rank in mapping.source.spans]
        return sends + [channel.receive(task, rank) for rank in mapping.target.spans]

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        packing = self._packing
        buffers = packing.take_buffers()
        after = graph.issued_predecessors(task) if self.on_device else ()
        yield from packing.pack(self._sources, buffers, after)
        outgoing = packing.outgoing(self._sources, buffers)
        incoming = packing.incoming(self._targets, buffers)
        for transfer, message in zip(tickets, outgoing + incoming, strict=True):
            transfer.begin(message)
        for transfer in reversed(tickets):
            try:
                status = yield from transfer.outcome()
            except CommError as error:
                if self.endpoint.culprit is task:
                    error.add_note(self._advice(transfer))
                raise
            if status is not None and status.count != transfer.array.size:
                raise CommError(
                    f"{self.label} expected {transfer.array.nbytes:,} bytes and got "
                    f"{status.count * transfer.array.itemsize:,}; {self._advice(transfer)}"
                )
        yield from self._combine(buffers)
        yield from packing.unpack(self._targets, buffers)
        packing.give_back(buffers)  # not after a failure, when MPI may still be using them
        return self._result

    def _combine(self, buffers: Buffers) -> Steps[None]:
        yield from ()

    def _advice(self, transfer: Transfer) -> str:
        return (
            f"ranks {self.endpoint.rank} and {transfer.peer} must submit a Halo's operations in "
            "the same order, with the same dtypes and block shapes"
        )

    def waits_for(self, task: Task[Any]) -> str:
        pending: list[Any] = [c for c in self.endpoint.tickets.get(task, ()) if not c.ended]
        needs = [
            f"rank {each.peer} to take its rows" if each.is_send else f"rows from rank {each.peer}"
            for each in pending
        ]
        return ", ".join(needs) or "a local copy"


class Accumulate(Exchange):
    """Combines on the host, so that every op and dtype gives the same bits on every device."""

    def __init__(self, channel: Channel, packing: Packing, arrays: Sequence[Array], op: Op) -> None:
        super().__init__(channel, packing, arrays, arrays)
        self._op = op

    def _combine(self, buffers: Buffers) -> Steps[None]:
        op, packing = self._op, self._packing
        is_quick = isinstance(op.combine, np.ufunc) and op is not EXACT_SUM
        cost = packing.bytes * _COMBINING_COST if is_quick else inf
        for totals, terms in zip(buffers.totals.fields, buffers.inbox.fields, strict=True):
            yield from staging.compute(cost, _merge, op, packing.mapping, totals, terms)


def _merge(op: Op, mapping: RowMapping, totals: NDArray[Any], terms: NDArray[Any]) -> None:
    if op is EXACT_SUM:
        _merge_exactly(mapping, totals, terms)
        return
    for rows, places in mapping.merges:
        totals[rows] = op.combine_arrays(totals[rows], terms[places])


def _merge_exactly(mapping: RowMapping, totals: NDArray[Any], terms: NDArray[Any]) -> None:
    if totals.dtype.kind == "c":
        _merge_exactly(mapping, totals.real, terms.real)
        _merge_exactly(mapping, totals.imag, terms.imag)
        return
    count = max(1, exact.CHUNK // max(1, totals[0].size))
    for start in range(0, len(totals), count):
        limbs = exact.to_limbs(totals[start : start + count])
        for rows, places in mapping.merges:
            part = slice(*np.searchsorted(rows, (start, start + count)))
            limbs[rows[part] - start] += exact.to_limbs(terms[places[part]])
        totals[start : start + count] = exact.from_limbs(limbs, totals.dtype)
