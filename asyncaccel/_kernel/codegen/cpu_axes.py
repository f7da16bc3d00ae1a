"""The CPU's loops for a scan, and for a reduction along one axis.

The positions that the runtime deals out are here blocks of work, not indices. `cpu_abi.Split` says
how many there are, and as that follows from the extent alone, so do the bits of the results.
"""

from __future__ import annotations

from functools import reduce
from typing import Any

from ..cpu_abi import PARTIAL_ALIGNMENT, Split, tile_capacity
from .cpu_loops import LANES, Rows, lanes_for
from .emitter import Emitter, word
from .hints import Hint
from .index_space import Coordinates
from .limbs import KEYS
from .loop import Body, Loop
from .proofs import Proof
from .totals import ExactTotal, Total


class _Cells:
    """A sink with a cell for each offset in a row; or, with a `stride` of 0, one for them all."""

    def __init__(self, emitter: Emitter, total: Total, cells: Any, stride: int) -> None:
        self._emitter, self._total, self._cells, self._stride = emitter, total, cells, stride

    def absorb(self, offset: Any, lane: Any, term: Any) -> None:
        cell = self._emitter.at(self._cells, offset, self._stride)
        self._total.absorb(self._emitter, cell, term)


class AxisReduction:
    """A unit of work is a tile of neighbouring results, and a segment of the axis.

    The kernel always runs along the extent's last axis, as arrays lie in memory. If that is the one
    to combine, each row gives one of the tile's results. Otherwise each row adds to all of them.
    """

    def __init__(self, emitter: Emitter, body: Body, loop: Loop) -> None:
        assert body.spec.along is not None
        self._emitter, self._body, self._loop = emitter, body, loop
        self._axis, self._split = body.spec.along.axis, Split(*loop.split)
        self._kept = list(loop.box.sizes)
        self._length = self._kept.pop(self._axis)
        *outer, self._columns = self._kept or [word(1)]
        self._tiles = [*outer, emitter.divide_up(self._columns, self._split.width)]
        self._tile_count = reduce(emitter.builder.mul, self._tiles)

    def _locate(self, tile: Any) -> tuple[Coordinates, Any]:
        """The offsets of a tile's first result, and how many results it has."""
        emitter, builder, width = self._emitter, self._emitter.builder, self._split.width
        *outer, column = emitter.unravel(tile, self._tiles)
        first = builder.mul(column, width)
        return [*outer, first], emitter.least(width, builder.sub(self._columns, first))

    def _shifted(self, first: Coordinates, column: Any) -> Coordinates:
        return [*first[:-1], self._emitter.add(first[-1], column)][: len(self._kept)]

    def _index(self, first: Coordinates, column: Any, along: Any) -> Coordinates:
        offsets = self._shifted(first, column)
        offsets.insert(self._axis, along)
        return self._loop.box.at(offsets)

    def _cells_in(self, partial: Any) -> list[Any]:
        """A unit's partial result holds a row of cells for each total."""
        return [self._emitter.at(partial, self._split.width, t.offset) for t in self._body.totals]

    def _deliver(self, cells: list[Any], first: Coordinates, count: Any) -> None:
        emitter = self._emitter
        for place, (total, row) in enumerate(zip(self._body.totals, cells, strict=True)):
            with emitter.loop(word(0), count, hint=Hint.SHORT) as column:
                cell = emitter.at(row, column, total.size)
                self._loop.deliver_at(place, cell, self._shifted(first, column))

    def emit_chunk(self, proof: Proof, begin: Any, end: Any, partial: Any) -> None:
        emitter, builder, split = self._emitter, self._emitter.builder, self._split
        totals, rows = self._body.totals, Rows(emitter, self._body, self._loop, proof)
        cells = [total.cells(emitter, tile_capacity(self._body.record_size)) for total in totals]
        units = builder.mul(self._tile_count, split.segments)
        share = emitter.divide_up(units, split.blocks)
        segment_length = emitter.divide_up(self._length, split.segments)
        stop = emitter.least(units, builder.mul(end, share))
        with emitter.loop(builder.mul(begin, share), stop, hint=Hint.COLD) as unit:
            tile, segment = emitter.unravel(unit, [self._tile_count, split.segments])
            first, count = self._locate(tile)
            low = emitter.least(self._length, builder.mul(segment, segment_length))
            high = emitter.least(self._length, emitter.add(low, segment_length))
            is_last = self._axis == len(self._kept)
            (self._rows if is_last else self._columns_of)(rows, cells, first, count, low, high)
            with builder.if_else(emitter.equal(split.segments, 1)) as (whole, part):
                with whole:
                    self._deliver(cells, first, count)
                with part:
                    for total, *both in zip(totals, cells, self._cells_in(partial), strict=True):
                        with emitter.loop(word(0), count, hint=Hint.COLD) as column:
                            total.export(
                                emitter, *(emitter.at(r, column, total.size) for r in both)
                            )

    def _columns_of(
        self, rows: Rows, cells: list[Any], first: Coordinates, count: Any, low: Any, high: Any
    ) -> None:
        emitter, pairs = self._emitter, list(zip(self._body.totals, cells, strict=True))
        for total, row in pairs:
            with emitter.loop(word(0), count, hint=Hint.SHORT) as column:
                total.clear(emitter, emitter.at(row, column, total.size))
        sinks = [_Cells(emitter, total, row, total.size) for total, row in pairs]
        with emitter.loop(low, high, hint=Hint.COLD) as along:
            rows.run(sinks, count, lambda column: self._index(first, column, along), True)

    def _rows(
        self, rows: Rows, cells: list[Any], first: Coordinates, count: Any, low: Any, high: Any
    ) -> None:
        emitter, builder, totals = self._emitter, self._emitter.builder, self._body.totals
        length = builder.sub(high, low)

        def each_row(is_long: bool) -> None:
            with emitter.loop(word(0), count, hint=Hint.COLD) as column:

                def at(offset: Any) -> Coordinates:
                    return self._index(first, column, emitter.add(low, offset))

                if is_long:
                    lanes = [lanes_for(emitter, total) for total in totals]
                    rows.run(lanes, length, at, True)
                    results = [each.gather() for each in lanes]
                else:
                    results = [total.new_cell(emitter) for total in totals]
                    pairs = zip(totals, results, strict=True)
                    rows.run([_Cells(emitter, *pair, 0) for pair in pairs], length, at, True)
                for total, result, row in zip(totals, results, cells, strict=True):
                    total.export(emitter, result, emitter.at(row, column, total.size))

        # Clearing and gathering lanes costs about as much as adding that many terms one by one.
        worth = KEYS if any(isinstance(total, ExactTotal) for total in totals) else LANES
        with builder.if_else(builder.icmp_signed(">", length, word(worth))) as (long, short):
            with long:
                each_row(True)
            with short:
                each_row(False)

    def emit_merge(self, chunks: Any, stride: Any, partials: Any) -> None:
        """Only for a split with segments, in which each block is one unit."""
        emitter, builder, segments = self._emitter, self._emitter.builder, self._split.segments

        def cells_of(tile: Any, segment: Any) -> list[Any]:
            unit = emitter.add(builder.mul(tile, segments), segment)
            return self._cells_in(emitter.at(partials, builder.mul(unit, stride)))

        with emitter.loop(word(0), self._tile_count, hint=Hint.COLD) as tile:
            (first, count), cells = self._locate(tile), cells_of(tile, word(0))
            with emitter.loop(word(1), segments, hint=Hint.COLD) as segment:
                later = cells_of(tile, segment)
                for total, *both in zip(self._body.totals, cells, later, strict=True):
                    with emitter.loop(word(0), count, hint=Hint.SHORT) as column:
                        total.merge(emitter, *(emitter.at(r, column, total.size) for r in both))
            self._deliver(cells, first, count)


class Scan:
    """A segment's first phase runs the kernel and totals each block. Its second gives the results.

    A result is the total of earlier blocks plus the running total within its own, and the second
    phase rounds both just as the first did. Otherwise a sum of weights could fall at a boundary.
    """

    def __init__(self, emitter: Emitter, body: Body, loop: Loop) -> None:
        self._emitter, self._body, self._loop = emitter, body, loop
        (self._total,) = body.totals
        self._split, self._running = Split(*loop.split), self._total.new_cell(emitter)
        self._first: Any = None
        #: If `out` can hold running totals unrounded, the first phase leaves those and not terms.
        #: That hides their chain of additions behind its loads, and the second phase vectorises.
        self._keeps_totals = self._total.dtype == body.spec.outs[0].dtype

    def emit_chunk(self, proof: Proof, position: Any, _: Any, partial: Any) -> None:
        emitter, builder, loop = self._emitter, self._emitter.builder, self._loop
        (blocks, segments, _), (size,) = self._split, loop.box.sizes
        segment, phase, within = emitter.unravel(position, [segments, word(2), blocks])
        block = emitter.add(builder.mul(segment, blocks), within)
        share = emitter.divide_up(size, builder.mul(segments, blocks))
        self._first = first = emitter.least(size, builder.mul(block, share))
        stop = emitter.least(size, emitter.add(first, share))
        with builder.if_else(emitter.equal(phase, 0)) as (totalling, scanning):
            with totalling:
                rows, count = Rows(emitter, self._body, loop, proof), builder.sub(stop, first)
                rows.run([self], count, lambda k: loop.box.at([emitter.add(first, k)]), True)
                self._total.export(emitter, self._running, partial)
            with scanning:
                # Each position has a partial result, and they follow one another.
                self._scan(
                    emitter.at(partial, builder.neg(position), PARTIAL_ALIGNMENT), block, stop
                )

    def absorb(self, offset: Any, lane: Any, term: Any) -> None:
        offset = self._emitter.add(self._first, offset)
        self._loop.stash(term, offset)
        within = self._advance(offset)
        if self._keeps_totals:
            self._loop.deliver_at(0, within, [offset])

    def _advance(self, offset: Any) -> Any:
        """Takes in a stashed term, and gives its result within the block."""
        assert self._body.spec.along is not None
        before = self._total.combined(self._emitter, self._running)
        self._total.merge(self._emitter, self._running, self._loop.stashed(offset))
        return self._running if self._body.spec.along.is_inclusive else before

    def _scan(self, partials: Any, block: Any, stop: Any) -> None:
        emitter, total = self._emitter, self._total
        carry = total.new_cell(emitter)
        with emitter.loop(word(0), block, hint=Hint.COLD) as earlier:
            segment, _ = emitter.unravel(earlier, [self._split.segments, self._split.blocks])
            position = emitter.add(earlier, emitter.builder.mul(segment, self._split.blocks))
            total.merge(emitter, carry, emitter.at(partials, position, PARTIAL_ALIGNMENT))
        with emitter.loop(self._first, stop) as offset:
            within = self._loop.stashed(offset) if self._keeps_totals else self._advance(offset)
            self._loop.deliver_at(0, total.combined(emitter, carry, within), [offset])

    def emit_merge(self, chunks: Any, stride: Any, partials: Any) -> None:
        """Nothing is left to do, but only a routine that merges gets partial results."""
