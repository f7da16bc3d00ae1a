"""The loops of a CUDA entry, and the reduction within a block.

A reduction's order is fixed by its grid and block alone, so it gives the same bits on every run.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types

from ..cuda_abi import MAX_BLOCK, Header, Stage
from ..exact import LIMBS
from .atomics import ordering
from .emitter import ADDRESS, WORD, Emitter, call_symbol, word
from .hints import Hint
from .index_space import Coordinates
from .loop import Body, Loop
from .numba_internals import cgutils
from .proofs import NO_PROOF, Proof
from .totals import ExactTotal, Total

_SHARED_SPACE = 3
_WARP = 32
_INT = ir.IntType(32)


def emit_entry(body: Body, loops: type[Block], module: Any, name: str, proof: Proof | None) -> None:
    """`cuda_abi` says how the entry with a proof differs from the one without."""
    count = len(Header._fields)
    function = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [WORD] * (count + body.words)), name
    )
    function.calling_convention = "ptx_kernel"
    builder, header = (
        ir.IRBuilder(function.append_basic_block("entry")),
        Header(*function.args[:count]),
    )

    def on_error() -> None:
        if not body.totals:  # Otherwise it carries on, as the rest of its block will wait for it.
            builder.ret_void()

    emitter = Emitter(body.compiler, body.compiler.context, builder, on_error=on_error)
    emitter.report_to(header.record, header.node)
    loop = Loop(body, emitter, iter(function.args[count:]))
    if body.totals:
        loops(emitter, body, loop, header).emit(proof)
    else:
        _emit_plain(emitter, loop, header, proof)
    builder.ret_void()


def _register(emitter: Emitter, name: str, axis: str = "x") -> Any:
    return call_symbol(emitter.builder, f"llvm.nvvm.read.ptx.sreg.{name}.{axis}", _INT)


def _place_in_grid(emitter: Emitter, axis: str) -> tuple[Any, Any]:
    """The thread's number along an axis, and how many there are. Both fit in 31 bits."""
    builder, flags = emitter.builder, ["nuw", "nsw"]
    thread, threads, block, blocks = (
        _register(emitter, name, axis) for name in ("tid", "ntid", "ctaid", "nctaid")
    )
    number = builder.add(builder.mul(block, threads, flags=flags), thread, flags=flags)
    return number, builder.mul(blocks, threads, flags=flags)


def _emit_plain(emitter: Emitter, loop: Loop, header: Header, proof: Proof | None) -> None:
    """The last axis lies along x, the one before along y, and all others along z."""
    builder, space = emitter.builder, loop.index_space
    sizes = space.sizes or [builder.sub(header.end, header.begin)]
    outer = sizes[:-2]
    in_grid = [*([reduce(builder.mul, outer)] if outer else []), *sizes[-2:]]
    offsets, are_inside = [], []
    with ExitStack() as inside:
        for size, axis in zip(in_grid, "zyx"[-len(in_grid) :], strict=True):
            number, stride = _place_in_grid(emitter, axis)
            offset = builder.zext(number, WORD)
            if proof is None:
                stride = builder.zext(stride, WORD)
                offset = inside.enter_context(emitter.loop(offset, size, stride, hint=Hint.COLD))
            else:
                are_inside.append(builder.icmp_unsigned("<", number, builder.trunc(size, _INT)))
            offsets.append(offset)
        if are_inside:
            inside.enter_context(builder.if_then(reduce(builder.and_, are_inside)))
        if outer:
            offsets[:1] = emitter.unravel(offsets[0], outer)
        if space.sizes is None:
            offsets = [emitter.add(header.begin, offsets[0])]
        space.one(offsets, partial(loop.run, proof=proof or NO_PROOF))


class Block(ABC):
    """The threads of a block that work together on what the kernel returns."""

    def __init__(self, emitter: Emitter, body: Body, loop: Loop, header: Header) -> None:
        self._emitter, self._body, self._loop, self._header = emitter, body, loop, header
        self._thread, self._threads, self._block, self._blocks = (
            emitter.builder.zext(_register(emitter, name), WORD)
            for name in ("tid", "ntid", "ctaid", "nctaid")
        )

    @abstractmethod
    def emit(self, proof: Proof | None) -> None: ...

    def _synchronise(self) -> None:
        call_symbol(self._emitter.builder, "llvm.nvvm.barrier0", ir.VoidType())

    def _shared(self, size: int) -> Any:
        builder = self._emitter.builder
        kind = ir.ArrayType(WORD, -(-size // 8))
        memory = cgutils.add_global_variable(builder.module, kind, "totals", _SHARED_SPACE)
        memory.initializer, memory.align, memory.linkage = kind(ir.Undefined), 16, "internal"
        return builder.addrspacecast(memory, ADDRESS)


class Reduction(Block):
    """Each thread sweeps over its share of the indices; then the block combines their totals."""

    def __init__(self, emitter: Emitter, body: Body, loop: Loop, header: Header) -> None:
        super().__init__(emitter, body, loop, header)
        builder = emitter.builder
        number, stride = (builder.zext(each, WORD) for each in _place_in_grid(emitter, "x"))
        self._first, self._stride = emitter.add(header.begin, number), stride
        self._cells = [total.new_cell(emitter) for total in body.totals]

    def emit(self, proof: Proof | None) -> None:
        emitter, builder, body = self._emitter, self._emitter.builder, self._body
        stage, partials = self._header.stage, emitter.address(self._header.partials)
        if proof is not None:
            stage = word(Stage.SWEEP_TO_PARTIAL)
            self._sweep(proof)
        else:
            with builder.if_else(emitter.equal(stage, Stage.MERGE_TO_RESULT)) as (
                merging,
                sweeping,
            ):
                with merging:
                    self._merge(partials)
                with sweeping:
                    self._sweep(NO_PROOF)

        sizes = (t.size if isinstance(t, ExactTotal) else t.size * MAX_BLOCK for t in body.totals)
        shared, record = (
            self._shared(max(sizes)),
            emitter.at(partials, self._block, body.record_size),
        )
        for place, (total, cell) in enumerate(zip(body.totals, self._cells, strict=True)):
            if place:
                self._synchronise()  # The previous total has left shared memory.
            if isinstance(total, ExactTotal):
                self._add_limbs(total, cell, shared)
            else:
                self._combine(total, cell, shared)
            with builder.if_then(emitter.equal(self._thread, 0)):
                is_early = emitter.equal(stage, Stage.SWEEP_TO_PARTIAL)
                with builder.if_else(is_early) as (early, final):
                    with early:
                        total.export(emitter, shared, total.cell_in(emitter, record))
                    with final:
                        if proof is None:
                            self._loop.deliver(place, shared)

    def _sweep(self, proof: Proof) -> None:
        emitter, builder, space = self._emitter, self._emitter.builder, self._loop.index_space

        def visit(index: Coordinates) -> None:
            terms = self._loop.run(index, proof)
            for total, cell, term in zip(self._body.totals, self._cells, terms, strict=True):
                total.absorb(emitter, cell, term)

        hint = Hint.HOT if proof.steps else Hint.COLD
        if space.sizes is None or len(space.sizes) == 1:
            with emitter.loop(self._first, self._header.end, self._stride, hint=hint) as position:
                space.one([position], visit)
            return
        # Division is slow, so the position and its stride are each taken apart only once.
        with builder.if_then(builder.icmp_signed("<", self._first, self._header.end)):
            counters = list(map(emitter.variable, emitter.unravel(self._first, space.sizes)))
            steps = emitter.unravel(self._stride, space.sizes)
            with emitter.loop(self._first, self._header.end, self._stride, hint=Hint.COLD):
                offsets = [builder.load(counter) for counter in counters]
                space.one(offsets, visit)
                carry = word(0)
                for axis in reversed(range(len(offsets))):
                    size = space.sizes[axis]
                    stepped = emitter.add(emitter.add(offsets[axis], steps[axis]), carry)
                    wraps = builder.icmp_signed(">=", stepped, size) if axis else cgutils.false_bit
                    wrapped = builder.select(wraps, builder.sub(stepped, size), stepped)
                    builder.store(wrapped, counters[axis])
                    carry = builder.zext(wraps, WORD)

    def _merge(self, partials: Any) -> None:
        emitter = self._emitter
        with emitter.loop(self._first, self._header.end, self._stride, hint=Hint.COLD) as position:
            record = emitter.at(partials, position, self._body.record_size)
            for total, cell in zip(self._body.totals, self._cells, strict=True):
                total.merge(emitter, cell, total.cell_in(emitter, record))

    def _combine(self, total: Total, cell: Any, shared: Any) -> None:
        """Combine the cells of all threads into the start of `shared`."""
        emitter, builder = self._emitter, self._emitter.builder
        mine = emitter.at(shared, self._thread, total.size)
        total.export(emitter, cell, mine)
        self._synchronise()
        with emitter.loop(word(1), word(MAX_BLOCK.bit_length()), hint=Hint.COLD) as level:
            half = builder.lshr(word(MAX_BLOCK), level)
            with builder.if_then(builder.icmp_signed("<", half, self._threads)):
                partners = emitter.least(half, builder.sub(self._threads, half))
                with builder.if_then(builder.icmp_signed("<", self._thread, partners)):
                    total.merge(emitter, mine, emitter.at(mine, half, total.size))
                self._synchronise()

    def _add_limbs(self, total: ExactTotal, cell: Any, shared: Any) -> None:
        """Integers give the same sum in any order.

        A 64-bit atomic on shared memory is a loop, in which all of a block's threads would contend
        for one word. So each warp adds up its own first.
        """
        emitter, builder = self._emitter, self._emitter.builder
        total.carry(emitter, cell)
        with emitter.loop(self._thread, word(LIMBS), self._threads, hint=Hint.COLD) as place:
            emitter.store(emitter.at(shared, place, 8), types.int64, word(0))
        self._synchronise()
        lane = builder.and_(self._thread, word(_WARP - 1))
        lanes = emitter.least(
            builder.sub(self._threads, builder.sub(self._thread, lane)), word(_WARP)
        )
        members = builder.trunc(builder.sub(builder.shl(word(1), lanes), word(1)), _INT)
        with emitter.loop(word(0), word(LIMBS), hint=Hint.COLD) as place:
            limb = emitter.load(emitter.at(cell, place, 8), types.int64)
            is_used = builder.not_(emitter.equal(limb, 0))  # Most limbs are not.
            vote = call_symbol(builder, "llvm.nvvm.vote.any.sync", is_used.type, members, is_used)
            with builder.if_then(vote):
                for distance in (16, 8, 4, 2, 1):
                    exists = builder.icmp_signed("<", emitter.add(lane, word(distance)), lanes)
                    other = self._from_further_on(limb, distance, members)
                    limb = builder.add(limb, builder.select(exists, other, word(0)))
                with builder.if_then(emitter.equal(lane, 0)):
                    target = emitter.pointer(emitter.at(shared, place, 8), types.int64)
                    builder.atomic_rmw("add", target, limb, ordering(emitter))
        self._synchronise()

    def _from_further_on(self, value: Any, distance: int, members: Any) -> Any:
        """The `value` of another thread of the warp."""
        builder, result = self._emitter.builder, word(0)
        for shift in (word(0), word(32)):
            args = builder.trunc(builder.lshr(value, shift), _INT), _INT(distance), _INT(_WARP - 1)
            half = call_symbol(builder, "llvm.nvvm.shfl.sync.down.i32", _INT, members, *args)
            result = builder.or_(result, builder.shl(builder.zext(half, WORD), shift))
        return result
