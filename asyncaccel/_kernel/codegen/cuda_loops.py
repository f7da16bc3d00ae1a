"""The loop of a CUDA entry, and the reduction within a block.

A reduction's order is fixed by its grid and block alone, so it gives the same bits on every run.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from ..cuda_abi import MAX_BLOCK, Header, Stage
from ..exact import LIMBS
from .emitter import ADDRESS, WORD, Emitter, word
from .hints import Hint
from .loop import Body, Loop
from .totals import ExactTotal, Total

_SHARED_SPACE = 3


class _ThreadBlock:
    """What a thread knows of its block, and does together with it."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self.thread, self.threads, self.number, self.blocks = (
            emitter.builder.zext(self._call(f"read.ptx.sreg.{name}.x", ir.IntType(32)), WORD)
            for name in ("tid", "ntid", "ctaid", "nctaid")
        )

    def _call(self, name: str, returns: Any) -> Any:
        builder = self._emitter.builder
        kind = ir.FunctionType(returns, ())
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.nvvm.{name}"), ()
        )

    def synchronise(self) -> None:
        self._call("barrier0", ir.VoidType())

    def shared(self, size: int) -> Any:
        builder = self._emitter.builder
        kind = ir.ArrayType(WORD, -(-size // 8))
        memory = cgutils.add_global_variable(builder.module, kind, "totals", _SHARED_SPACE)
        memory.initializer, memory.align = kind(ir.Undefined), 16
        return builder.addrspacecast(memory, ADDRESS)

    def combine(self, total: Total, cell: Any, shared: Any) -> None:
        """Combine the cells of all threads into the start of `shared`."""
        if isinstance(total, ExactTotal):
            self._add_limbs(total, cell, shared)
            return
        emitter, builder = self._emitter, self._emitter.builder
        mine = emitter.at(shared, self.thread, total.size)
        total.export(emitter, cell, mine)
        self.synchronise()
        with emitter.loop(word(1), word(MAX_BLOCK.bit_length()), hint=Hint.COLD) as level:
            half = builder.lshr(word(MAX_BLOCK), level)
            with builder.if_then(builder.icmp_signed("<", half, self.threads)):
                partners = emitter.least(half, builder.sub(self.threads, half))
                with builder.if_then(builder.icmp_signed("<", self.thread, partners)):
                    total.merge(emitter, mine, emitter.at(mine, half, total.size))
                self.synchronise()

    def _add_limbs(self, total: ExactTotal, cell: Any, shared: Any) -> None:
        """Integer atomics give the same sum in any order."""
        emitter, builder = self._emitter, self._emitter.builder
        total.carry(emitter, cell)
        with emitter.loop(self.thread, word(LIMBS), self.threads, hint=Hint.COLD) as place:
            emitter.store(emitter.at(shared, place, 8), types.int64, word(0))
        self.synchronise()
        with emitter.loop(word(0), word(LIMBS), hint=Hint.COLD) as place:
            limb = emitter.load(emitter.at(cell, place, 8), types.int64)
            with builder.if_then(builder.not_(emitter.equal(limb, 0))):
                target = emitter.pointer(emitter.at(shared, place, 8), types.int64)
                builder.atomic_rmw("add", target, limb, "monotonic")
        self.synchronise()


def emit_entry(emitter: Emitter, body: Body, loop: Loop, header: Header) -> None:
    builder, block = emitter.builder, _ThreadBlock(emitter)
    first = emitter.add(
        header.begin, emitter.add(builder.mul(block.number, block.threads), block.thread)
    )
    stride = builder.mul(block.blocks, block.threads)
    cells = [total.new_cell(emitter) for total in body.totals]

    def visit(index: Any) -> None:
        for total, cell, term in zip(body.totals, cells, loop.run(index), strict=True):
            total.absorb(emitter, cell, term)

    def sweep() -> None:
        # Outside a reduction most threads have one index, and unrolling only costs registers.
        hint = None if body.totals else Hint.COLD
        with emitter.loop(first, header.end, stride, hint=hint) as position:
            loop.index_space.one(position, visit)

    if not body.totals:
        sweep()
        return

    partials = builder.inttoptr(header.partials, ADDRESS)
    with builder.if_else(emitter.equal(header.stage, Stage.MERGE_TO_RESULT)) as (merging, sweeping):
        with merging, emitter.loop(first, header.end, stride, hint=Hint.COLD) as position:
            record = emitter.at(partials, position, body.record_size)
            for total, cell in zip(body.totals, cells, strict=True):
                total.merge(emitter, cell, total.cell_in(emitter, record))
        with sweeping:
            sweep()

    shared = block.shared(
        max(t.size if isinstance(t, ExactTotal) else t.size * MAX_BLOCK for t in body.totals)
    )
    record = emitter.at(partials, block.number, body.record_size)
    for place, (total, cell) in enumerate(zip(body.totals, cells, strict=True)):
        if place:
            block.synchronise()  # The previous total has left shared memory.
        block.combine(total, cell, shared)
        with (
            builder.if_then(emitter.equal(block.thread, 0)),
            builder.if_else(emitter.equal(header.stage, Stage.SWEEP_TO_PARTIAL)) as (early, final),
        ):
            with early:
                total.export(emitter, shared, total.cell_in(emitter, record))
            with final:
                loop.deliver(place, shared)
