"""A GPU's loops for a scan, and for a reduction along one axis.

In both, neighbouring threads take neighbouring indices, so that their loads coalesce. The order in
which values are combined is fixed by the extent, so the bits are the same on every run.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from numba import types

from ..cuda_abi import MAX_BLOCK, SCAN_BLOCK, SCAN_GRAIN, Header, Split, Stage
from ..exact import LIMBS
from .cuda_loops import Block
from .emitter import Emitter, word
from .hints import Hint
from .index_space import Coordinates
from .loop import Body, Loop
from .numba_internals import cgutils
from .proofs import NO_PROOF, Proof
from .totals import ExactTotal, Total


class _TwoStages(Block):
    """The first launch runs the kernel. If blocks then hold partial totals, a second uses them."""

    def _is_second(self, proof: Proof | None) -> Any:
        """The entry with a proof is only ever launched first."""
        if proof is not None:
            return cgutils.false_bit
        return self._emitter.equal(self._header.stage, Stage.MERGE_TO_RESULT)


class AxisReduction(_TwoStages):
    """A block takes a tile of results and a segment of the axis; `cuda_abi.Split` has the sizes."""

    def __init__(self, emitter: Emitter, body: Body, loop: Loop, header: Header) -> None:
        super().__init__(emitter, body, loop, header)
        assert body.spec.along is not None
        builder, self._axis, self._split = emitter.builder, body.spec.along.axis, Split(*loop.split)
        self._lanes = builder.shl(word(1), self._split.lane_bits)
        further, near = self._divide(self._thread, self._split.near_bits)
        far, self._lane = self._divide(further, self._split.lane_bits)
        self._column = builder.or_(builder.shl(far, self._split.near_bits), near)

    def _divide(self, number: Any, bits: Any) -> tuple[Any, Any]:
        builder = self._emitter.builder
        quotient = builder.lshr(number, bits)
        return quotient, builder.sub(number, builder.shl(quotient, bits))

    def emit(self, proof: Proof | None) -> None:
        emitter, builder, body = self._emitter, self._emitter.builder, self._body
        kept = list(self._loop.box.sizes)
        length = kept.pop(self._axis)
        results = reduce(builder.mul, kept, word(1))
        width, is_second = (
            builder.lshr(self._threads, self._split.lane_bits),
            self._is_second(proof),
        )
        segment_bits = builder.select(is_second, word(0), self._split.segment_bits)
        units = builder.shl(emitter.divide_up(results, width), segment_bits)
        sizes = [8 if isinstance(total, ExactTotal) else total.size for total in body.totals]
        shared = self._shared(max(sizes) * MAX_BLOCK)

        with emitter.loop(self._block, units, self._blocks, hint=Hint.COLD) as unit:
            tile, segment = self._divide(unit, segment_bits)
            result = emitter.add(builder.mul(tile, width), self._column)
            exists, offsets = (
                builder.icmp_signed("<", result, results),
                emitter.unravel(result, kept),
            )
            cells = [total.new_cell(emitter) for total in body.totals]

            def record_of(segment: Any) -> Any:
                place = emitter.add(builder.mul(segment, results), result)
                return emitter.at(emitter.address(self._header.partials), place, body.record_size)

            with builder.if_then(exists), builder.if_else(is_second) as (merging, sweeping):
                with merging:
                    self._merge(cells, record_of)
                with sweeping:
                    self._sweep(cells, offsets, segment, length, proof or NO_PROOF)
            with builder.if_then(builder.icmp_signed(">", self._lanes, word(1))):
                for total, cell in zip(body.totals, cells, strict=True):
                    self._combine_lanes(total, cell, shared)
            with (
                builder.if_then(builder.and_(exists, emitter.equal(self._lane, 0))),
                builder.if_else(emitter.equal(segment_bits, 0)) as (whole, part),
            ):
                with whole:
                    for place, cell in enumerate(cells):
                        self._loop.deliver_at(place, cell, offsets)
                with part:
                    for total, cell in zip(body.totals, cells, strict=True):
                        total.export(emitter, cell, total.cell_in(emitter, record_of(segment)))

    def _sweep(
        self, cells: list[Any], offsets: Coordinates, segment: Any, length: Any, proof: Proof
    ) -> None:
        """Segments take turns along the axis, as the lanes within one do."""
        emitter, builder = self._emitter, self._emitter.builder
        first = emitter.add(builder.mul(segment, self._lanes), self._lane)
        stride = builder.shl(self._lanes, self._split.segment_bits)
        hint = Hint.HOT if proof.steps else Hint.COLD
        with emitter.loop(first, length, stride, hint=hint) as along:
            index = self._loop.box.at([*offsets[: self._axis], along, *offsets[self._axis :]])
            terms = self._loop.run(index, proof)
            for total, cell, term in zip(self._body.totals, cells, terms, strict=True):
                total.absorb(emitter, cell, term)

    def _merge(self, cells: list[Any], record_of: Callable[[Any], Any]) -> None:
        emitter = self._emitter
        segments = emitter.builder.shl(word(1), self._split.segment_bits)
        with emitter.loop(self._lane, segments, self._lanes, hint=Hint.COLD) as segment:
            for total, cell in zip(self._body.totals, cells, strict=True):
                total.merge(emitter, cell, total.cell_in(emitter, record_of(segment)))

    def _combine_lanes(self, total: Total, cell: Any, shared: Any) -> None:
        """Afterwards the cell of each result's first lane holds what all its lanes had."""
        emitter, integer = self._emitter, types.int64
        if not isinstance(total, ExactTotal):
            self._fold(cell, shared, total.size, total.type, partial(total.merge, emitter))
            return

        def add(limb: Any, other: Any) -> None:
            both = emitter.builder.add(emitter.load(limb, integer), emitter.load(other, integer))
            emitter.store(limb, integer, both)

        # The limbs of all threads would not fit in shared memory together.
        total.carry(emitter, cell)
        with emitter.loop(word(0), word(LIMBS), hint=Hint.COLD) as place:
            self._fold(emitter.at(cell, place, 8), shared, 8, integer, add)

    def _fold(
        self, cell: Any, shared: Any, size: int, kind: Any, merge: Callable[[Any, Any], None]
    ) -> None:
        emitter, builder = self._emitter, self._emitter.builder
        mine = emitter.at(shared, self._thread, size)
        self._synchronise()  # Everybody has read the previous fold.
        emitter.store(mine, kind, emitter.load(cell, kind))
        with emitter.loop(word(0), self._split.lane_bits, hint=Hint.COLD) as level:
            half = builder.lshr(self._lanes, emitter.add(level, word(1)))
            self._synchronise()
            with builder.if_then(builder.icmp_signed("<", self._lane, half)):
                merge(mine, emitter.at(mine, builder.shl(half, self._split.near_bits), size))
        emitter.store(cell, kind, emitter.load(mine, kind))


class Scan(_TwoStages):
    """First each block scans its own share of `out`. Then it adds what came before that share.

    A block goes through its share a tile at a time. A tile enters and leaves shared memory with
    the threads side by side, and is scanned there with each thread on a run of its own.
    """

    _TILE = SCAN_BLOCK * SCAN_GRAIN

    def __init__(self, emitter: Emitter, body: Body, loop: Loop, header: Header) -> None:
        super().__init__(emitter, body, loop, header)
        (self._total,) = body.totals
        self._tile = self._shared((self._TILE + 2 * SCAN_BLOCK) * self._total.size)
        #: The total of all tiles so far. Each thread has a copy.
        self._carry = self._total.new_cell(emitter)

    def _cell(self, cells: Any, place: Any) -> Any:
        return self._emitter.at(cells, place, self._total.size)

    def emit(self, proof: Proof | None) -> None:
        emitter, builder, loop = self._emitter, self._emitter.builder, self._loop
        (size,), partials = loop.box.sizes, emitter.address(self._header.partials)
        tiles = emitter.divide_up(size, builder.mul(self._blocks, word(self._TILE)))
        share = builder.mul(tiles, word(self._TILE))
        first = builder.mul(self._block, share)
        stop = emitter.least(size, emitter.add(first, share))
        with builder.if_else(self._is_second(proof)) as (carrying, scanning):
            with carrying, builder.if_then(builder.not_(emitter.equal(self._block, 0))):
                self._scan_tile(word(0), self._block, partial(self._take_partial, partials))
                with emitter.loop(emitter.add(first, self._thread), stop, word(SCAN_BLOCK)) as at:
                    loop.carry_into(self._carry, at)
            with scanning:
                self._scan_share(first, stop, proof or NO_PROOF)
                has_others = builder.icmp_signed(">", self._blocks, word(1))
                with builder.if_then(builder.and_(has_others, emitter.equal(self._thread, 0))):
                    loop.export_rounded(self._carry, self._record(partials, self._block))

    def _record(self, partials: Any, block: Any) -> Any:
        return self._emitter.at(partials, block, self._body.record_size)

    def _take_partial(self, partials: Any, cell: Any, block: Any) -> None:
        self._total.export(self._emitter, self._record(partials, block), cell)

    def _scan_share(self, first: Any, stop: Any, proof: Proof) -> None:
        emitter, loop, tile = self._emitter, self._loop, word(self._TILE)

        def take_term(cell: Any, offset: Any) -> None:
            self._total.absorb(emitter, cell, *loop.run(loop.box.at([offset]), proof))

        with emitter.loop(first, stop, tile, hint=Hint.COLD) as base:
            count = emitter.least(tile, emitter.builder.sub(stop, base))
            self._scan_tile(base, count, take_term)
            with emitter.loop(self._thread, count, word(SCAN_BLOCK), hint=Hint.COLD) as place:
                loop.deliver_at(0, self._cell(self._tile, place), [emitter.add(base, place)])

    def _scan_tile(self, base: Any, count: Any, take: Callable[[Any, Any], None]) -> None:
        """Leaves the scan of `count` values in the tile, and adds their total to the carry."""
        emitter, builder, total = self._emitter, self._emitter.builder, self._total
        with emitter.loop(
            self._thread, word(self._TILE), word(SCAN_BLOCK), hint=Hint.COLD
        ) as place:
            cell = total.new_cell(emitter)
            with builder.if_then(builder.icmp_signed("<", place, count)):
                take(cell, emitter.add(base, place))
            total.export(emitter, cell, self._cell(self._tile, place))
        self._synchronise()

        run = self._cell(self._tile, builder.mul(self._thread, word(SCAN_GRAIN)))
        own = total.new_cell(emitter)
        with emitter.loop(word(0), word(SCAN_GRAIN)) as place:
            total.merge(emitter, own, self._cell(run, place))
        sums = self._scan_threads(own)

        running, term = total.cells(emitter), total.cells(emitter)
        total.export(emitter, self._carry, running)
        with builder.if_then(builder.not_(emitter.equal(self._thread, 0))):
            total.merge(emitter, running, self._cell(sums, emitter.add(self._thread, word(-1))))
        total.merge(emitter, self._carry, self._cell(sums, word(SCAN_BLOCK - 1)))
        assert self._body.spec.along is not None
        with emitter.loop(word(0), word(SCAN_GRAIN)) as place:
            cell = self._cell(run, place)
            total.export(emitter, cell, term)
            total.export(emitter, running, cell)
            total.merge(emitter, running, term)
            if self._body.spec.along.is_inclusive:
                total.export(emitter, running, cell)
        self._synchronise()

    def _scan_threads(self, own: Any) -> Any:
        """Hillis and Steele's inclusive scan of each thread's `own`. Gives its shared cells.

        Steps write to two buffers in turn, so each needs only one barrier.
        """
        emitter, builder, total = self._emitter, self._emitter.builder, self._total
        steps, earlier = SCAN_BLOCK.bit_length() - 1, total.cells(emitter)

        def publish(step: Any) -> Any:
            offset = builder.mul(builder.and_(step, word(1)), word(SCAN_BLOCK))
            sums = self._cell(self._tile, emitter.add(word(self._TILE), offset))
            total.export(emitter, own, self._cell(sums, self._thread))
            self._synchronise()
            return sums

        with emitter.loop(word(0), word(steps), hint=Hint.COLD) as step:
            sums, other = publish(step), builder.sub(self._thread, builder.shl(word(1), step))
            with builder.if_then(builder.icmp_signed(">=", other, word(0))):
                total.export(emitter, self._cell(sums, other), earlier)
                total.merge(emitter, earlier, own)
                total.export(emitter, earlier, own)
        return publish(word(steps))
