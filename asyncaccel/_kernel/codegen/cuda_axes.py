"""A GPU's loops for a scan, and for a reduction along one axis.

In both, neighbouring threads take neighbouring indices, so that their loads coalesce. The order in
which values are combined is fixed by the extent, so the bits are the same on every run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from math import isqrt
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
    """The first stage runs the kernel and totals each block's share. The second scans the share.

    A block goes through its share a tile at a time. A tile enters and leaves shared memory with
    the threads side by side, and in between each thread has a run of it, and each group of threads
    their runs. A result adds up what came before it at each of these levels, from the innermost
    outwards, and each level adds from left to right. With the usual tree of partial sums,
    neighbouring results would be rounded in different ways, and a sum of weights could fall.
    """

    _TILE = SCAN_BLOCK * SCAN_GRAIN
    #: So many groups of so many threads. A spare cell after each spreads them over the banks.
    _GROUP = isqrt(SCAN_BLOCK)

    def __init__(self, emitter: Emitter, body: Body, loop: Loop, header: Header) -> None:
        super().__init__(emitter, body, loop, header)
        (self._total,) = body.totals
        self._tile = self._shared((self._TILE + SCAN_BLOCK + self._GROUP + 1) * self._total.size)
        self._before_block = self._cell(self._tile, word(self._TILE))
        self._groups = self._cell(self._before_block, word(1))
        (size,), builder = loop.box.sizes, emitter.builder
        tiles = emitter.divide_up(size, builder.mul(self._blocks, word(self._TILE)))
        share = builder.mul(tiles, word(self._TILE))
        self._first = builder.mul(self._block, share)
        self._stop = emitter.least(size, emitter.add(self._first, share))

    def _cell(self, cells: Any, place: Any) -> Any:
        return self._emitter.at(cells, place, self._total.size)

    def _in_group(self, group: Any, member: Any) -> Any:
        """The spare cell, after the last member's, gets the group's total."""
        first = self._emitter.builder.mul(group, word(self._GROUP + 1))
        return self._cell(self._groups, self._emitter.add(first, member))

    def _partial(self, block: Any) -> Any:
        partials = self._emitter.address(self._header.partials)
        return self._emitter.at(partials, block, self._body.record_size)

    def emit(self, proof: Proof | None) -> None:
        builder, is_second = self._emitter.builder, self._is_second(proof)
        is_alone = self._emitter.equal(self._blocks, 1)
        with builder.if_then(builder.not_(is_second)):
            self._total_share(proof or NO_PROOF, is_alone)
        with builder.if_then(builder.or_(is_second, is_alone)):
            self._scan_share()

    def _total_share(self, proof: Proof, is_alone: Any) -> None:
        emitter, builder, loop = self._emitter, self._emitter.builder, self._loop

        def term_at(offset: Any) -> Any:
            (term,) = loop.run(loop.box.at([offset]), proof)
            loop.stash(term, offset)
            return loop.stashed(offset)

        so_far = self._total.new_cell(emitter)
        with emitter.loop(self._first, self._stop, word(self._TILE), hint=Hint.COLD) as base:
            self._total.merge(emitter, so_far, self._add_up_tile(base, term_at)[0])
        with builder.if_then(builder.and_(builder.not_(is_alone), emitter.equal(self._thread, 0))):
            self._total.export(emitter, so_far, self._partial(self._block))

    def _scan_share(self) -> None:
        emitter, total, along = self._emitter, self._total, self._body.spec.along
        assert along is not None
        with emitter.builder.if_then(emitter.equal(self._thread, 0)):
            carry = total.new_cell(emitter)
            with emitter.loop(word(0), self._block) as earlier:
                total.merge(emitter, carry, self._partial(earlier))
            total.export(emitter, carry, self._before_block)
        so_far = total.new_cell(emitter)
        with emitter.loop(self._first, self._stop, word(self._TILE), hint=Hint.COLD) as base:
            tile_total, *before_run = self._add_up_tile(base, self._loop.stashed)
            levels = [total.combined(emitter, self._before_block), so_far, *before_run]
            running = total.new_cell(emitter)
            with self._own_run() as cell:
                before = total.combined(emitter, running)
                total.merge(emitter, running, cell)
                within = running if along.is_inclusive else before
                total.export(emitter, total.combined(emitter, *levels, within), cell)
            total.merge(emitter, so_far, tile_total)
            self._synchronise()
            count = emitter.least(word(self._TILE), emitter.builder.sub(self._stop, base))
            with emitter.loop(self._thread, count, word(SCAN_BLOCK), hint=Hint.COLD) as place:
                self._loop.deliver_at(0, self._cell(self._tile, place), [emitter.add(base, place)])

    @contextmanager
    def _own_run(self) -> Iterator[Any]:
        run = self._cell(self._tile, self._emitter.builder.mul(self._thread, word(SCAN_GRAIN)))
        with self._emitter.loop(word(0), word(SCAN_GRAIN), hint=Hint.COLD) as place:
            yield self._cell(run, place)

    def _add_up_tile(self, base: Any, term_at: Callable[[Any], Any]) -> tuple[Any, Any, Any]:
        """Fills the tile. Gives its total, and what comes before this thread's group and run."""
        emitter, builder, total = self._emitter, self._emitter.builder, self._total
        size = word(self._GROUP)
        with emitter.loop(
            self._thread, word(self._TILE), word(SCAN_BLOCK), hint=Hint.COLD
        ) as place:
            cell, offset = total.new_cell(emitter), emitter.add(base, place)
            with builder.if_then(builder.icmp_signed("<", offset, self._stop)):
                total.export(emitter, term_at(offset), cell)
            total.export(emitter, cell, self._cell(self._tile, place))
        self._synchronise()

        group, member = emitter.unravel(self._thread, [size, size])
        of_run = total.new_cell(emitter)
        with self._own_run() as cell:
            total.merge(emitter, of_run, cell)
        total.export(emitter, of_run, self._in_group(group, member))
        self._synchronise()

        with builder.if_then(builder.icmp_signed("<", self._thread, size)):
            of_group = total.new_cell(emitter)
            with emitter.loop(word(0), size, hint=Hint.COLD) as each:
                cell, before = self._in_group(self._thread, each), total.combined(emitter, of_group)
                total.merge(emitter, of_group, cell)
                total.export(emitter, before, cell)
            total.export(emitter, of_group, self._in_group(self._thread, size))
        self._synchronise()

        of_tile, before_group = total.new_cell(emitter), total.new_cell(emitter)
        with emitter.loop(word(0), size, hint=Hint.COLD) as each:
            with builder.if_then(builder.icmp_signed("==", each, group)):
                total.export(emitter, of_tile, before_group)
            total.merge(emitter, of_tile, self._in_group(each, size))
        return of_tile, before_group, total.combined(emitter, self._in_group(group, member))
