"""The loops of the CPU's entry points."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from numba import types

from ..access import Access
from ..exact import LIMBS
from ..extents import LIMIT, Listed
from . import limbs
from .emitter import WORD, Emitter, word
from .hints import Hint, attach
from .hoisting import constant_subscripts, hoist
from .index_space import Coordinates, box_axes
from .loop import Body, Loop
from .numba_internals import Value, cgutils
from .proofs import NO_PROOF, Program, Proof
from .totals import WORDS, ExactTotal, Total, word_array

# Neighbouring indices add into different totals. That vectorises with no licence to reorder, for
# any op, so a sum's bits depend neither on the processor nor on where the arrays happen to lie.
# A round fills a few vector registers, enough to hide the latency of an addition.
_ROUND = 32
# What is left over from a row's rounds has lanes of its own, because a vector load stalls on
# numbers that were just stored singly. The last of those is spare, and serves the cold loops.
LANES = 2 * _ROUND
_CACHE_LINE = 64

#: Gives the index at an offset.
_At = Callable[[Any], Coordinates]


class Sink(Protocol):
    """Takes one of the values that the kernel returns."""

    def absorb(self, offset: Any, lane: Any, term: Any) -> None:
        """`offset` counts along the row. Only `_Lanes` are given a `lane`."""


class _Lanes:
    """`LANES` independent copies of a total."""

    def __init__(self, emitter: Emitter, total: Total) -> None:
        self._emitter, self._total = emitter, total
        self._cells = total.cells(emitter, LANES, _CACHE_LINE)
        # Unrolled, this has more uses than LLVM follows to see that no array overlaps the lanes.
        with emitter.loop(word(0), word(LANES), hint=Hint.VECTORISE_FIRST) as lane:
            total.clear(emitter, self._cell(lane))

    def _cell(self, lane: Any) -> Any:
        return self._emitter.at(self._cells, lane, self._total.size)

    def absorb(self, offset: Any, lane: Any, term: Any) -> None:
        self._total.absorb(self._emitter, self._cell(lane), term)

    def gather(self) -> Any:
        """Fold the lanes into one cell, half onto half."""
        emitter = self._emitter
        with emitter.loop(word(1), word(LANES.bit_length()), hint=Hint.COLD) as level:
            half = emitter.builder.lshr(word(LANES), level)
            with emitter.loop(word(0), half, hint=Hint.COLD) as lane:
                self._total.merge(emitter, self._cell(lane), self._cell(emitter.add(lane, half)))
        return self._cells


class _Tallies:
    """An exact total that first sums the terms of each sign and exponent in a word, a *tally*."""

    def __init__(self, emitter: Emitter, total: ExactTotal) -> None:
        self._emitter, self._total = emitter, total
        self._cell = total.new_cell(emitter)
        self._tallies = tallies = emitter.scratch(WORD, limbs.KEYS)
        emitter.clear(tallies, WORD, limbs.KEYS)
        self._arrays = (
            word_array(emitter, self._cell, LIMBS),
            word_array(emitter, tallies, limbs.KEYS),
        )

    def absorb(self, offset: Any, lane: Any, term: Any) -> None:
        tally = self._total.compiler.compile_helper(limbs.tally_term, WORDS, WORDS, types.int64)
        self._emitter.call(tally, *self._arrays, self._total.bits(self._emitter, term))

    def gather(self) -> Any:
        emitter, integer = self._emitter, types.int64
        deposit = self._total.compiler.compile_helper(limbs.deposit, WORDS, integer, integer)
        with emitter.loop(word(0), word(limbs.KEYS), hint=Hint.COLD) as key:
            tally = emitter.load(emitter.at(self._tallies, key, 8), integer)
            with emitter.builder.if_then(
                emitter.builder.not_(emitter.equal(tally, 0)), likely=False
            ):
                emitter.call(deposit, self._arrays[0], key, tally)
        return self._cell


def lanes_for(emitter: Emitter, total: Total) -> _Lanes | _Tallies:
    """The quickest sink for many terms."""
    return _Tallies(emitter, total) if isinstance(total, ExactTotal) else _Lanes(emitter, total)


def prove_rows(body: Body) -> Proof:
    """After the words, its inputs are the first index of a box, and the last."""
    if getattr(body.spec.extent, "kind", None) is Listed:
        return NO_PROOF
    program, intervals = Program(), []
    for axis, words in enumerate(box_axes(body.spec.extent) or [range(2)]):
        first, last = (program.input(body.words + k * body.axes + axis) for k in range(2))
        may_fall = len(words) == 3  # It has a step.
        intervals.append(program.between(first, last) if may_fall else (first, last))
    return body.prove(program, intervals)


class Rows:
    """Runs the kernel along rows, and gives what it returns to sinks."""

    def __init__(self, emitter: Emitter, body: Body, loop: Loop, proof: Proof) -> None:
        self._emitter, self._loop, self._proof = emitter, loop, proof
        # A reduction along an axis may have rows of a few elements. A scan's blocks are long, and
        # cannot be vectorised: unrolled, they keep more loads in flight.
        along = body.spec.along
        self._hint = Hint.HOT if along is None or along.is_scan else Hint.SHORT
        self._sinks: Sequence[Sink] = ()
        #: The proof is tried once for the whole box, where it mostly holds. Running it for each row
        #: would cost more than the checks that it saves on short rows.
        self._may_fail = cgutils.true_bit
        if body.axes > 1 and proof.steps:
            corners: Coordinates = []
            sizes = loop.index_space.sizes or []
            for offsets in (
                [word(0)] * len(sizes),
                [emitter.add(size, word(-1)) for size in sizes],
            ):
                loop.index_space.one(offsets, corners.extend)
            self._may_fail = emitter.builder.not_(proof.holds(emitter, [*loop.words, *corners]))
        self._hoisted: list[Value] | None = None
        if subscripts := constant_subscripts(body.spec.source.body, body.spec.arguments):
            given, written = [*loop.arguments, *loop.captured], Access(body.spec).written
            hoisted, self._may_hoist = hoist(emitter, given, subscripts, written)
            self._hoisted = hoisted[: len(loop.arguments)]

    def run(self, sinks: Sequence[Sink], count: Any, at: _At, is_row: bool) -> None:
        """In a row, the indices for which the proof fails are at its ends, as with `x[i - 1]`."""
        emitter, builder = self._emitter, self._emitter.builder
        self._sinks = sinks
        if not (is_row and self._proof.steps):
            self._run_hot(word(0), count, at, NO_PROOF)
            return
        first, stop = self._proved_part(count, at)
        # One copy of the slow loop serves both ends: it skips from `first` to `stop`.
        position = emitter.variable(word(0))
        again, hot, more, slow, done = map(
            builder.append_basic_block, ("at", "hot", "more", "slow", "end")
        )
        builder.branch(again)
        builder.position_at_end(again)
        is_due = builder.icmp_signed("==", builder.load(position), first)
        builder.cbranch(is_due, hot, more).set_weights([99, 1])
        builder.position_at_end(hot)
        size = builder.sub(stop, first, flags=["nsw"])
        self._run_hot(first, size, at, self._proof)
        builder.store(stop, position)
        builder.branch(more)
        builder.position_at_end(more)
        k = builder.load(position)
        builder.cbranch(builder.icmp_signed("<", k, count), slow, done).set_weights([1, 99])
        builder.position_at_end(slow)
        self._visit(at, k, word(LANES - 1), NO_PROOF, None)
        builder.store(emitter.add(k, word(1)), position)
        attach(Hint.COLD, builder.branch(again))
        builder.position_at_end(done)

    def _proved_part(self, count: Any, at: _At) -> tuple[Any, Any]:
        """From the first index for which the proof holds, as far as it goes on holding."""
        emitter, builder = self._emitter, self._emitter.builder
        first, stop = emitter.variable(word(0)), emitter.variable(count)

        def fails(low: Any, high: Any) -> Any:
            inputs = [*self._loop.words, *at(low), *at(builder.sub(high, word(1)))]
            return builder.not_(self._proof.holds(emitter, inputs))

        def shrink(bound: Any, step: int, is_too_wide: Callable[[Any, Any], Any]) -> None:
            test, again, done = map(builder.append_basic_block, ("test", "shrink", "shrunk"))
            builder.branch(test)
            builder.position_at_end(test)
            low, high = builder.load(first), builder.load(stop)
            goes_on = builder.and_(builder.icmp_signed("<", low, high), is_too_wide(low, high))
            builder.cbranch(goes_on, again, done)
            builder.position_at_end(again)
            builder.store(emitter.add(builder.load(bound), word(step)), bound)
            attach(Hint.COLD, builder.branch(test))
            builder.position_at_end(done)

        with builder.if_then(self._may_fail, likely=False), builder.if_then(fails(word(0), count)):
            shrink(first, 1, lambda low, _: fails(low, emitter.add(low, word(1))))
            shrink(stop, -1, fails)
        return builder.load(first), builder.load(stop)

    def _visit(
        self, at: _At, offset: Any, lane: Any, proof: Proof, given: list[Value] | None
    ) -> None:
        for sink, term in zip(self._sinks, self._loop.run(at(offset), proof, given), strict=True):
            sink.absorb(offset, lane, term)

    def _run_hot(self, start: Any, count: Any, at: _At, proof: Proof) -> None:
        emitter, builder = self._emitter, self._emitter.builder
        if self._hoisted is None:
            self._run_in_rounds(start, count, at, proof)
            return
        with builder.if_else(self._may_hoist, likely=True) as (apart, overlapping):
            with apart:
                self._run_in_rounds(start, count, at, proof)
            with overlapping, emitter.loop(word(0), count, hint=Hint.COLD) as k:
                # The same lanes as in rounds, for the same bits.
                is_left_over = builder.icmp_signed(">=", builder.or_(k, word(_ROUND - 1)), count)
                first = builder.select(is_left_over, word(_ROUND), word(0))
                lane = builder.or_(first, builder.and_(k, word(_ROUND - 1)))
                self._visit(at, emitter.add(start, k), lane, proof, None)

    def _run_in_rounds(self, start: Any, count: Any, at: _At, proof: Proof) -> None:
        emitter, builder = self._emitter, self._emitter.builder

        def visit(k: Any, lane: Any) -> None:
            self._visit(at, emitter.add(start, k), lane, proof, self._hoisted)

        if not any(isinstance(sink, _Lanes) for sink in self._sinks):
            with emitter.loop(word(0), count, hint=self._hint) as k:
                visit(k, None)
            return
        # Rounds of a constant size let LLVM keep the lanes in registers, and test only once
        # whether the kernel's arrays overlap.
        whole = builder.and_(count, word(LIMIT - _ROUND))  # Rounds down, and shows the sign.
        with (
            emitter.loop(word(0), whole, word(_ROUND), hint=Hint.COLD) as first,
            emitter.loop(word(0), word(_ROUND), hint=Hint.VECTORISE_FIRST) as lane,
        ):
            visit(emitter.add(first, lane), lane)
        with emitter.loop(word(0), builder.sub(count, whole), hint=Hint.SHORT) as k:
            visit(emitter.add(whole, k), emitter.add(word(_ROUND), k))


class WholeExtent:
    """A plain launch, or a reduction to one result. The positions are the extent's own."""

    def __init__(self, emitter: Emitter, body: Body, loop: Loop) -> None:
        self._emitter, self._body, self._loop = emitter, body, loop

    def emit_chunk(self, proof: Proof, begin: Any, end: Any, record: Any) -> None:
        emitter, body, loop = self._emitter, self._body, self._loop
        sinks = [lanes_for(emitter, total) for total in body.totals]
        rows = Rows(emitter, body, loop, proof)
        with emitter.builder.if_then(emitter.builder.icmp_signed("<", begin, end)):
            loop.index_space.many(begin, end, partial(rows.run, sinks))
        for total, sink in zip(body.totals, sinks, strict=True):
            total.export(emitter, sink.gather(), total.cell_in(emitter, record))

    def emit_merge(self, chunks: Any, stride: Any, partials: Any) -> None:
        emitter = self._emitter
        for place, total in enumerate(self._body.totals):
            cell = total.new_cell(emitter)
            with emitter.loop(word(0), chunks, hint=Hint.COLD) as chunk:
                record = emitter.at(partials, emitter.builder.mul(chunk, stride))
                total.merge(emitter, cell, total.cell_in(emitter, record))
            self._loop.deliver(place, cell)
