"""How arrays become one message for each neighbour, and back.

A buffer has one record for each row that travels, and a record holds that row of every array. So a
neighbour's message is one slice of the buffer, and one strided copy fills in an array's part of
all the messages.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..._array import Array
from ..._backend import Backend, device
from ..._task import Executor, Operation, Steps, Task, step
from .. import staging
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
        """Not the shared side executor, because it waits for the kernels that the run follows."""
        return self._backend.open_executor(-1)


class Packing:
    """All that depends only on a row mapping and its arrays' shapes, strides, dtypes and device."""

    def __init__(
        self,
        mapping: RowMapping,
        sources: Sequence[Array],
        targets: Sequence[Array],
        takes_device: bool,
    ) -> None:
        self.mapping = mapping
        self.gpu = staging.gpu_of(sources[0])
        self._backend = self.gpu or device("cpu")._backend
        self._on_device = takes_device and self.gpu is not None and not mapping.combines
        self._record = _Record.of(sources, mapping.axes)
        self.bytes = self._record.size * (len(mapping.source) + len(mapping.target))
        self._is_inline = self.gpu is None and self.bytes <= _INLINE_BYTES

        source, target = mapping.source, mapping.target
        self._sent = self._select(sources, source.rows)
        if mapping.combines:
            self._written = self._select(targets, target.distinct)
        elif mapping.is_tangled:
            self._written = self._select(targets, target.distinct, mapping.last_mentions())
        else:
            self._written = self._select(targets, target.rows)
        #: The rows that are each neighbour's message as they stand, if all messages are such.
        self._sent_runs = self._runs(sources, self._sent, source)
        is_plain = not (mapping.combines or mapping.is_tangled)
        self._written_runs = self._runs(targets, self._written, target) if is_plain else None

        self.prerequisites = tuple(t for each in self._sent + self._written for t in each.uploads)
        self.packs_on_gpu = self.gpu is not None and bool(self._sent) and self._sent_runs is None
        self._spare = [self._new_buffers()]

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
            self._buffer(len(target.distinct) if self.mapping.combines else 0, None),
        )

    def _buffer(self, count: int, side: Side | None) -> Buffer:
        if not count:
            return Buffer([], [])
        size = self._record.size
        memory = staging.buffer(self.gpu, (count * size,), staging.BYTE, on_device=self._on_device)
        spans = side.spans.values() if side else ()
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
        buffer = buffers.totals if self.mapping.combines else buffers.inbox
        moves = list(zip(self._written, arrays, buffer.fields, strict=False))
        if self._is_inline:
            for selection, array, field in moves:
                selection.scatter_now(array, field)
        elif moves:
            copies = [selection.scatter(array, field) for selection, array, field in moves]
            yield _in_order(copies, buffers.executor, ())


def _in_order(
    copies: list[Operation], executor: Executor, after: tuple[Task[Any], ...]
) -> Task[Any]:
    for copy in copies:
        after = (step(copy, executor, after),)
    return after[0]
