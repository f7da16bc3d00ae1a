"""The operations that move a halo's rows."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._array import Array
from ..._kernel import EXACT_SUM, Op, exact
from ..._task import Steps, Task, graph
from .. import staging
from ..channel import Channel
from ..engines.base import Message, Transfer
from ..operation import Communication, Lowered
from ..ownership import Guard
from ..program import PlanBuilder
from ..ticket import Ticket
from .packing import Buffers, Packing
from .plan import RowMapping

#: Picking, combining and putting back takes this many times as long as a plain copy.
_COMBINING_COST = 8
_ADVICE = (
    "ranks {} and {} must submit a Halo's operations in the same order, with the same dtypes and "
    "block shapes"
)


class Exchange(Communication):
    """Sends rows of `sources` as `mapping` says, into `targets`; with `op`, it combines them."""

    cancellable = False

    def __init__(
        self,
        channel: Channel,
        packing: Packing,
        sources: Sequence[Array],
        targets: Sequence[Array],
        op: Op | None,
        guard: Guard | None,
        result: Any,
    ) -> None:
        self.endpoint, self._channel, self._packing = channel.endpoint, channel, packing
        self._sources, self._targets, self._result = sources, targets, result
        self._op, self.guard = op, guard
        self.is_message = packing.mapping.is_half
        # The pack kernel then reaches the GPU ahead of the kernel that it is to overlap.
        self.on_device = packing.packs_on_gpu
        self.prerequisites = packing.prerequisites

    @property
    def label(self) -> str:
        return self._packing.mapping.label

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return _touched(self._packing.mapping, self._sources, self._targets)

    def operands(self) -> Sequence[Any]:
        return (*self._sources, *self._targets)

    def bytes_moved(self, task: Task[Any]) -> int:
        return self._packing.bytes

    def _messages(self) -> list[Message]:
        """Sends go first, so that a receive which fails at once leaves no neighbour waiting."""
        packing, rank = self._packing, self.endpoint.rank
        return [
            self._channel.message(is_send, peer, packing.contents(span, _ADVICE.format(rank, peer)))
            for is_send, side in ((True, packing.mapping.source), (False, packing.mapping.target))
            for peer, span in side.spans.items()
        ]

    def lower(self) -> Lowered | None:
        packing, sources, targets = self._packing, self._sources, self._targets
        if packing.gpu is not None or packing.combines_on_host:
            return None
        specs = [spec for each in self._messages() if (spec := each.engine.spec_for(each))]
        mapping, count = packing.mapping, len(sources)
        sends = len(mapping.source.spans)
        if not specs or len(specs) < sends + len(mapping.target.spans):
            return None
        arrays = sources if targets is sources else [*sources, *targets]
        plan, first_target = PlanBuilder(*arrays), len(arrays) - count
        packing.add_steps(plan, sources, targets, specs[:sends], specs[sends:])
        return plan.finish(
            self,
            lambda arrays: _touched(mapping, arrays[:count], arrays[first_target:][:count]),
            bytes_moved=packing.bytes,
            explain=_explain,
        )

    def take_tickets(self, task: Task[Any]) -> Sequence[Transfer]:
        return [Transfer(message, task) for message in self._messages()]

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
            yield from transfer.outcome()
        if packing.combines_on_host:
            yield from self._combine(buffers)
        yield from packing.unpack(self._targets, buffers)
        packing.give_back(buffers)  # not after a failure, when MPI may still be using them
        return self._result

    def _combine(self, buffers: Buffers) -> Steps[None]:
        op, packing = self._op, self._packing
        assert op is not None
        is_quick = isinstance(op.combine, np.ufunc) and op is not EXACT_SUM
        cost = packing.bytes * _COMBINING_COST if is_quick else inf
        for totals, terms in zip(buffers.totals.fields, buffers.inbox.fields, strict=True):
            yield from staging.compute(cost, _merge, op, packing.mapping, totals, terms)

    def waits_for(self, task: Task[Any]) -> str:
        return _explain([ticket for ticket in self.tickets_of(task) if not ticket.ended])


def _touched(
    mapping: RowMapping, sources: Sequence[Array], targets: Sequence[Array]
) -> tuple[Sequence[Any], Sequence[Any]]:
    sent, written = mapping.covers
    return (
        [array[box] for array in sources for box in sent],
        [array[box] for array in targets for box in written],
    )


def _explain(pending: Sequence[Ticket]) -> str:
    needs = [
        f"rank {each.spec.peer} to take its rows"
        if each.is_send
        else f"rows from rank {each.spec.peer}"
        for each in pending
    ]
    return ", ".join(needs) or "a local copy"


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
