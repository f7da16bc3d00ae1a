"""The loops of the CPU's entry points."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba.core import cgutils, types

from ..access import Access
from ..exact import LIMBS
from ..extents import LIMIT
from . import limbs
from .emitter import BYTE, WORD, Emitter, word
from .hints import Hint
from .hoisting import constant_subscripts, hoist
from .loop import Body, Loop
from .totals import WORDS, ExactTotal, Total, word_array

# Neighbouring indices add into different totals. That vectorises with no licence to reorder, for
# any op, so a sum's bits depend neither on the processor nor on where the arrays happen to lie.
# A round fills a few vector registers, enough to hide the latency of an addition.
_ROUND = 32
# What is left over from a row's rounds has lanes of its own, because a vector load stalls on
# numbers that were just stored singly. The last of those is spare, and serves the cold loops.
_LANES = 2 * _ROUND
_CACHE_LINE = 64


class _Lanes:
    """`_LANES` independent copies of a total."""

    def __init__(self, emitter: Emitter, total: Total) -> None:
        self._emitter, self._total = emitter, total
        self._cells = total.cells(emitter, _LANES, _CACHE_LINE)
        # Unrolled, this has more uses than LLVM follows to see that no array overlaps the lanes.
        with emitter.loop(word(0), word(_LANES), hint=Hint.VECTORISE_FIRST) as lane:
            total.clear(emitter, self._cell(lane))

    def _cell(self, lane: Any) -> Any:
        return self._emitter.at(self._cells, lane, self._total.size)

    def absorb(self, lane: Any, term: Any) -> None:
        self._total.absorb(self._emitter, self._cell(lane), term)

    def gather(self) -> Any:
        """Fold the lanes into one cell, half onto half."""
        emitter = self._emitter
        with emitter.loop(word(1), word(_LANES.bit_length()), hint=Hint.COLD) as level:
            half = emitter.builder.lshr(word(_LANES), level)
            with emitter.loop(word(0), half, hint=Hint.COLD) as lane:
                self._total.merge(emitter, self._cell(lane), self._cell(emitter.add(lane, half)))
        return self._cells


class _Tallies:
    """An exact total, with one tally for each sign and exponent in front of it."""

    def __init__(self, emitter: Emitter, total: ExactTotal) -> None:
        self._emitter, self._total = emitter, total
        self._cell = total.new_cell(emitter)
        self._tallies = tallies = emitter.scratch(WORD, limbs.KEYS)
        cgutils.memset(emitter.builder, tallies, word(8 * limbs.KEYS), BYTE(0))
        self._arrays = (
            word_array(emitter, self._cell, LIMBS),
            word_array(emitter, tallies, limbs.KEYS),
        )

    def absorb(self, lane: Any, term: Any) -> None:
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


def emit_chunk(
    emitter: Emitter, body: Body, loop: Loop, begin: Any, end: Any, partial: Any
) -> None:
    builder = emitter.builder
    sinks = [
        _Tallies(emitter, total) if isinstance(total, ExactTotal) else _Lanes(emitter, total)
        for total in body.totals
    ]
    has_lanes = any(isinstance(sink, _Lanes) for sink in sinks)

    spec, hoisted, may_hoist = body.spec, None, None
    if subscripts := constant_subscripts(spec.body, spec.arguments):
        written = Access(spec.body, spec.arguments, body.extent).written
        own = list(zip(spec.arguments, loop.arguments, strict=True))
        hoisted, may_hoist = hoist(emitter, own, subscripts, written)

    def visit_with(arguments: list[Any] | None, index: Any, lane: Any) -> None:
        for sink, term in zip(sinks, loop.run(index, arguments), strict=True):
            sink.absorb(lane, term)

    def run(count: Any, index_at: Callable[[Any], Any], cold: bool) -> None:
        if cold or hoisted is None:
            run_with(None, count, index_at, cold)
            return
        with builder.if_else(may_hoist, likely=True) as (apart, overlapping):
            with apart:
                run_with(hoisted, count, index_at, False)
            with overlapping, emitter.loop(word(0), count, hint=Hint.COLD) as k:
                # The same lanes as below, for the same bits.
                is_left_over = builder.icmp_signed(">=", builder.or_(k, word(_ROUND - 1)), count)
                first = builder.select(is_left_over, word(_ROUND), word(0))
                visit_with(None, index_at(k), builder.or_(first, builder.and_(k, word(_ROUND - 1))))

    def run_with(
        arguments: list[Any] | None, count: Any, index_at: Callable[[Any], Any], cold: bool
    ) -> None:
        def visit(k: Any, lane: Any) -> None:
            visit_with(arguments, index_at(k), lane)

        if cold or not has_lanes:
            with emitter.loop(word(0), count, hint=Hint.COLD if cold else None) as k:
                visit(k, word(_LANES - 1))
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

    with builder.if_then(builder.icmp_signed("<", begin, end)):
        loop.index_space.many(begin, end, run)
    for total, sink in zip(body.totals, sinks, strict=True):
        total.export(emitter, sink.gather(), total.cell_in(emitter, partial))


def emit_merge(
    emitter: Emitter, body: Body, loop: Loop, chunks: Any, stride: Any, partials: Any
) -> None:
    for place, total in enumerate(body.totals):
        cell = total.new_cell(emitter)
        with emitter.loop(word(0), chunks, hint=Hint.COLD) as chunk:
            partial = emitter.at(partials, emitter.builder.mul(chunk, stride))
            total.merge(emitter, cell, total.cell_in(emitter, partial))
        loop.deliver(place, cell)
