"""How arrays become one message for each neighbour, and back.

A buffer has one record for each row that travels, and a record holds that row of every array. So a
neighbour's message is one slice of the buffer, and one strided copy fills in an array's part of
all the messages.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..._array import Array, array_ref
from ..._backend import Backend, device
from ..._backend.numbers import codes_for
from ..._kernel import Op
from ..._native import RequestSpec
from ..._task import Executor, Operation, Steps, Task, step
from .. import staging
from ..program import PlanBuilder
from ..ticket import Contents, dtype_text, label_for
from .plan import RowMapping, Side, as_run
from .selection import Selection

#: NumPy picks listed rows several times slower than it copies a block.
_INLINE_BYTES = staging.INLINE_BYTES // 4
_MAX_SPARE_BUFFERS = 8


class _Record(NamedTuple):
    size: int
    #: Each array's offset, block shape and dtype.
    fields: list[tuple[int, tuple[int, ...], np.dtype[Any]]]

    @classmethod
    def of(cls, arrays: Sequence[Array], axes: int) -> _Record:
        fields, size = [], 0
        for array in arrays:
            size += -size % array.dtype.alignment
            fields.append((size, array.shape[axes:], array.dtype))
            size += prod(array.shape[axes:]) * array.itemsize
        return cls(size + -size % max(array.dtype.alignment for array in arrays), fields)

    def views(self, memory: Array, count: int) -> list[Array]:
        """Each array's part of the `count` records in `memory`."""
        backend, views = staging.gpu_of(memory) or device("cpu")._backend, []
        for offset, block, dtype in self.fields:
            inner = (prod(block[axis + 1 :]) * dtype.itemsize for axis in range(len(block)))
            shape, strides, start = (count, *block), (self.size, *inner), memory[offset:]
            views.append(backend.view(start, shape, dtype, strides))
        return views


class Buffer(NamedTuple):
    #: The records, as each array's rows and as each neighbour's message.
    fields: list[Array]
    messages: list[Array]


class Buffers:
    """What one run needs to itself."""

    def __init__(self, backend: Backend, outbox: Buffer, inbox: Buffer, totals: Buffer) -> None:
        self._backend = backend
        self.outbox, self.inbox = outbox, inbox
        #: The rows that are being combined into.
        self.totals = totals

    @cached_property
    def executor(self) -> Executor:
        """Its own: packing waits for the queue's kernels, and would hold up a shared executor."""
        return self._backend.open_executor(-1)


class Packing:
    """All that depends only on a row mapping and its arrays' shapes, strides, dtypes and device."""

    def __init__(
        self,
        mapping: RowMapping,
        sources: Sequence[Array],
        targets: Sequence[Array],
        takes_device: bool,
        op: Op | None,
    ) -> None:
        self.mapping = mapping
        self.gpu = staging.gpu_of(sources[0])
        self._backend = self.gpu or device("cpu")._backend
        #: What the device combines arriving rows with. Any other op is applied by NumPy.
        self._op = op if op is not None and all(_combines(op, each) for each in targets) else None
        self.combines_on_host = op is not None and self._op is None
        self._on_device = takes_device and self.gpu is not None and not self.combines_on_host
        self._record = _Record.of(sources, mapping.axes)
        self.bytes = self._record.size * (len(mapping.source) + len(mapping.target))
        self._is_inline = self.gpu is None and self.bytes <= _INLINE_BYTES

        source, target = mapping.source, mapping.target
        self._sent = self._select(sources, source.rows)
        #: A row gets its terms one after another, so each round is a copy of its own.
        self._rounds: list[list[Selection]] = []
        if self._op is not None:
            self._written = []
            self._rounds = [
                self._select(targets, target.rows[each], each) for each in target.rounds()
            ]
        elif self.combines_on_host:
            self._written = self._select(targets, target.distinct)
        elif mapping.is_tangled:
            self._written = self._select(targets, target.distinct, mapping.last_mentions())
        else:
            self._written = self._select(targets, target.rows)
        #: Of a lone array whose rows for each neighbour are adjacent: the slices, sent unpacked.
        self._sent_runs = self._runs(sources, self._sent, source)
        is_plain = not (mapping.combines or mapping.is_tangled)
        self._written_runs = self._runs(targets, self._written, target) if is_plain else None

        selections = chain(self._sent, self._written, *self._rounds)
        self.prerequisites = tuple(task for each in selections for task in each.uploads)
        self.packs_on_gpu = self.gpu is not None and bool(self._sent) and self._sent_runs is None
        self._spare: list[Buffers] = []
        arrays = ", ".join(f"{dtype_text(t)}*{prod(block)}" for _, block, t in self._record.fields)
        self._label = label_for(f"{'terms' if mapping.combines else 'rows'} of {arrays}")

    def contents(self, span: slice, advice: str) -> Contents:
        """Those of the message that has a neighbour's `span` of the rows."""
        return Contents(self._label, (span.stop - span.start) * self._record.size, advice=advice)

    def _select(self, arrays: Sequence[Array], *lists: Any) -> list[Selection]:
        if not len(lists[0]):
            return []
        return [Selection(self._backend, array, self.mapping.axes, *lists) for array in arrays]

    def _runs(
        self, arrays: Sequence[Array], selections: list[Selection], side: Side
    ) -> list[slice] | None:
        if len(selections) != 1 or (self.gpu is not None and not self._on_device):
            return None
        flat = selections[0].flat(arrays[0])
        runs = [as_run(selections[0].rows[span]) for span in side.spans.values()]
        passable = [run for run in runs if run is not None and flat[run].flags.c_contiguous]
        return passable if len(passable) == len(runs) else None

    def take_buffers(self) -> Buffers:
        return self._spare.pop() if self._spare else self._new_buffers()

    def give_back(self, buffers: Buffers) -> None:
        if len(self._spare) < _MAX_SPARE_BUFFERS:
            self._spare.append(buffers)

    def _new_buffers(self) -> Buffers:
        source, target = self.mapping.source, self.mapping.target
        return Buffers(
            self._backend,
            self._buffer(0 if self._sent_runs else len(source), source),
            self._buffer(0 if self._written_runs else len(target), target),
            self._buffer(len(target.distinct) if self.combines_on_host else 0, None),
        )

    def _buffer(self, count: int, side: Side | None) -> Buffer:
        if not count:
            return Buffer([], [])
        size = self._record.size
        memory = staging.buffer(self.gpu, (count * size,), staging.BYTE, on_device=self._on_device)
        return self._buffer_in(memory, count, side)

    def _buffer_in(self, memory: Array, count: int, side: Side | None) -> Buffer:
        size, spans = self._record.size, side.spans.values() if side else ()
        messages = [memory[span.start * size : span.stop * size] for span in spans]
        return Buffer(self._record.views(memory, count), messages)

    def outgoing(self, sources: Sequence[Array], buffers: Buffers) -> list[Array]:
        """The message for each neighbour, once it has been packed."""
        if self._sent_runs is None:
            return buffers.outbox.messages
        flat = self._sent[0].flat(sources[0])
        return [flat[run] for run in self._sent_runs]

    def incoming(self, targets: Sequence[Array], buffers: Buffers) -> list[Array]:
        """Where each neighbour's message lands."""
        if self._written_runs is None:
            return buffers.inbox.messages
        flat = self._written[0].flat(targets[0])
        return [flat[run] for run in self._written_runs]

    def pack(
        self, arrays: Sequence[Array], buffers: Buffers, after: tuple[Task[Any], ...]
    ) -> Steps[None]:
        """Fill the outbox, and fetch the rows that will be combined into."""
        # A buffer that is not needed has no fields.
        moves = [
            *zip(self._sent, arrays, buffers.outbox.fields, strict=False),
            *zip(self._written, arrays, buffers.totals.fields, strict=False),
        ]
        if self._is_inline:
            for selection, array, field in moves:
                selection.gather_now(array, field)
        elif moves:
            copies = [selection.gather(array, field) for selection, array, field in moves]
            yield _in_order(copies, buffers.executor, after)

    def unpack(self, arrays: Sequence[Array], buffers: Buffers) -> Steps[None]:
        if self._op is not None:
            if terms := self._combinations(arrays, buffers.inbox.fields):
                yield _in_order([work for _, work in terms], buffers.executor, ())
            return
        buffer = buffers.totals if self.combines_on_host else buffers.inbox
        moves = list(zip(self._written, arrays, buffer.fields, strict=False))
        if self._is_inline:
            for selection, array, field in moves:
                selection.scatter_now(array, field)
        elif moves:
            copies = [selection.scatter(array, field) for selection, array, field in moves]
            yield _in_order(copies, buffers.executor, ())

    def _combinations(
        self, arrays: Sequence[Array], fields: list[Array]
    ) -> list[tuple[int, Operation]]:
        """Each with the place of its array."""
        return [
            (place, selection.scatter(arrays[place], fields[place], self._op))
            for selections in self._rounds
            for place, selection in enumerate(selections)
        ]

    def add_steps(
        self,
        plan: PlanBuilder,
        sources: Sequence[Array],
        targets: Sequence[Array],
        sends: Sequence[RequestSpec],
        receives: Sequence[RequestSpec],
    ) -> None:
        """All of one run on the host. The plan's arrays are the sources, then any other targets."""
        source, target = self.mapping.source, self.mapping.target
        first_target = 0 if targets is sources else len(sources)
        out_base, outbox = self._planned_buffer(plan, None if self._sent_runs else source)
        in_base, inbox = self._planned_buffer(plan, None if self._written_runs else target)
        buffers = Buffers(self._backend, outbox, inbox, Buffer([], []))
        for place, (selection, field) in enumerate(zip(self._sent, outbox.fields, strict=False)):
            plan.copy(selection.gather(sources[place], field), out_base, place)
        requests = [
            plan.begin(spec, plan.address(base, view))
            for specs, views, base in (
                (receives, self.incoming(targets, buffers), in_base or first_target),
                (sends, self.outgoing(sources, buffers), out_base),
            )
            for spec, view in zip(specs, views, strict=True)
        ]
        plan.wait_for(*requests)
        for place, (selection, field) in enumerate(zip(self._written, inbox.fields, strict=False)):
            plan.copy(selection.scatter(targets[place], field), first_target + place, in_base)
        for place, work in self._combinations(targets, inbox.fields):
            plan.copy(work, first_target + place, in_base)

    def _planned_buffer(self, plan: PlanBuilder, side: Side | None) -> tuple[int, Buffer]:
        """Its base; or 0, that of the first array, if there is no need for one."""
        if not side:
            return 0, Buffer([], [])
        base, memory = plan.buffer(len(side) * self._record.size)
        return base, self._buffer_in(memory, len(side), side)


def _combines(op: Op, array: Array) -> bool:
    return codes_for(op, array.dtype) is not None and is_aligned(array)


def is_aligned(array: Array) -> bool:
    unit = np.empty(0, array.dtype).real.itemsize if array.dtype.kind in "biufc" else 1
    return not any(each % unit for each in (array_ref(array).pointer, *array.strides))


def _in_order(
    copies: list[Operation], executor: Executor, after: tuple[Task[Any], ...]
) -> Task[Any]:
    for copy in copies:
        after = (step(copy, executor, after),)
    return after[0]
