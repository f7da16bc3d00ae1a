"""A compiled kernel, ready to be put inside either target's loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from ..failures import LINE
from ..signature import Array, Tuple
from ..spec import ReductionLayout
from . import atomics, proofs, subscripts
from .compiler import Compiler
from .emitter import WORD, Emitter, report_name, word
from .index_space import Box, IndexSpace, index_type
from .kernel_types import computed_as, is_number, numba_type
from .linking import simplify
from .numba_internals import Value, as_dtype, cgutils, linked
from .proofs import NO_PROOF, Interval, Program, Proof
from .totals import Total


class Body:
    """The kernel's own code, and the totals of what it returns if this is a reduction."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler, self.spec = compiler, (spec := compiler.spec)
        self.destination = None if spec.source.ops is None else spec.leading[0]
        self.extent_word = 0 if self.destination is None else self.destination.words
        self.words = sum(each.words for each in (*spec.leading, *spec.arguments, *spec.captured))
        self.index_type = index_type(spec.extent)
        self.axes = len(self.index_type) if isinstance(self.index_type, types.BaseTuple) else 1
        kinds = [self.index_type, *map(numba_type, spec.arguments)]
        self.call = compiler.call(compiler.thaw(spec.source.body), kinds)
        self.is_tuple = isinstance(self.call.return_type, types.BaseTuple)
        self.totals: list[Total] = []
        self.returns: tuple[list[str], bool] | None = None
        self.record_size = 0
        if spec.source.ops is not None:
            self._prepare_totals()

    def _prepare_totals(self) -> None:
        returned = self.call.return_type
        terms = tuple(returned) if self.is_tuple else (returned,)
        if not terms or not all(map(is_number, terms)):
            raise self.compiler.error(
                f"{self.spec.needs} on every path, but this one returns {returned}"
            )
        self.returns = (
            [as_dtype(computed_as(types.unliteral(t))).name for t in terms],
            self.is_tuple,
        )
        reduction = ReductionLayout.of(self.spec, *self.returns)
        if isinstance(self.destination, Array):
            reduction.check_out_dtype(self.spec.name, self.destination.dtype)
        self.record_size = reduction.record.itemsize
        self.totals = [Total.of(self.compiler, reduction, *pair) for pair in enumerate(terms)]

    def prove(self, program: Program, coordinates: Sequence[Interval | None]) -> Proof:
        """For indices within these intervals. The program's first inputs are the words."""
        if not self.compiler.subscript_count:
            return NO_PROOF

        def emit(module: Any) -> None:
            proofs.define_functions(module, for_tracing=True)
            kind = ir.FunctionType(ir.VoidType(), [WORD] * (self.words + self.axes))
            function = ir.Function(module, kind, proofs.PROBE)
            builder = ir.IRBuilder(function.append_basic_block())
            emitter = Emitter(
                self.compiler, self.compiler.context, builder, on_error=builder.ret_void
            )
            loop = Loop(self, emitter, iter(function.args))
            loop.run(function.args[self.words :], NO_PROOF)
            builder.ret_void()

        module = linked(self.compiler.context, emit)
        simplify(module, [proofs.PROBE], "simplify_cfg jump_threading instruction_combine")
        words = [(program.input(k),) * 2 for k in range(self.words)]
        return proofs.prove(module, program, [*words, *coordinates])

    def linked(self, emit: Callable[[Any], None]) -> Any:
        """A parsed module of the entry points that `emit` makes, and of all that they call."""

        def emit_all(module: Any) -> None:
            proofs.define_functions(module, for_tracing=False)
            emit(module)
            for size in sorted(self.compiler.report_sizes):
                self._define_report(module, size)

        return linked(self.compiler.context, emit_all)

    def _define_report(self, module: Any, size: int) -> None:
        """It takes the address of a failure record and its first words, and fills a blank one."""
        kind = ir.FunctionType(ir.VoidType(), [WORD] * (1 + size))
        function = cgutils.get_or_insert_function(module, kind, report_name(size))
        # Inlined, it would have every subscript keep its words in registers.
        for attribute in ("noinline", "cold", "nounwind"):
            function.attributes.add(attribute)
        builder, (address, *words) = ir.IRBuilder(function.append_basic_block()), function.args
        emitter = Emitter(self.compiler, self.compiler.context, builder)
        record, order = emitter.address(address), atomics.ordering(emitter)
        line = emitter.pointer(emitter.at(record, word(LINE), 8), types.int64)
        # Read before the atomic: a GPU's record is in host memory, where atomics are slow, and a
        # million threads may fail at once.
        with builder.if_then(emitter.equal(builder.load_atomic(line, order, 8), 0)):
            claim = builder.cmpxchg(line, word(0), words[LINE], order, "monotonic")
            with builder.if_then(builder.extract_value(claim, 1)):
                for place in range(LINE + 1, size):
                    emitter.store(emitter.at(record, word(place), 8), types.int64, words[place])
        builder.ret_void()


class Loop:
    """A body within one entry point, with that entry point's words unpacked."""

    def __init__(self, body: Body, emitter: Emitter, words: Iterator[Any]) -> None:
        self._body, self._emitter, spec = body, emitter, body.spec
        self.words = [next(words) for _ in range(body.words)]
        rest = iter(self.words[body.extent_word :])
        self.index_space = IndexSpace.read(emitter, spec.extent, rest)
        self.arguments, self.captured = (
            [Value(numba_type(packed), emitter.unpack(packed, rest)) for packed in group]
            for group in (spec.arguments, spec.captured)
        )
        emitter.capture([value.ir for value in self.captured])
        emitter.rely_on(NO_PROOF.table(emitter))
        if isinstance(destination := body.destination, Tuple):
            pair = Value(numba_type(destination), emitter.unpack(destination, iter(self.words)))
            split, self._outs = map(emitter.items, emitter.items(pair))
            #: The words of the backend's `Split`.
            self.split = [each.ir for each in split]

    @property
    def box(self) -> Box:
        assert isinstance(self.index_space, Box)
        return self.index_space

    def run(
        self, coordinates: Sequence[Any], proof: Proof, arguments: list[Value] | None = None
    ) -> list[Any]:
        """Call the kernel, by default with its own arguments, and give one term for each total."""
        body, emitter = self._body, self._emitter
        axes = [Value(types.int64, coordinate) for coordinate in coordinates]
        index = axes[0] if body.index_type == types.int64 else emitter.make_tuple(axes)
        emitter.rely_on(proof.table(emitter))
        returned = body.call.emit(emitter, index, *(arguments or self.arguments))
        if not body.totals:
            emitter.context.nrt.decref(emitter.builder, *returned)
            return []
        return [term.ir for term in (emitter.items(returned) if body.is_tuple else [returned])]

    def deliver(self, place: int, cell: Any) -> None:
        """Store the finished total number `place` in `out`, or else in the result record."""
        emitter, builder = self._emitter, self._emitter.builder
        out, total = self._body.destination, self._body.totals[place]
        if not isinstance(out, Array):
            total.export(emitter, cell, total.cell_in(emitter, emitter.address(self.words[0])))
            return
        address, shape, strides = emitter.array_parts(out, iter(self.words))
        for coordinate, stride in zip(emitter.unravel(word(place), shape), strides, strict=True):
            address = emitter.at(address, builder.mul(coordinate, stride))
        array = numba_type(out)
        result = total.result(emitter, cell, array.dtype)
        emitter.store(address, array.dtype, result, aligned=array.aligned)

    # The rest is for work along an axis, whose results go into arrays.

    def deliver_at(self, place: int, cell: Any, offsets: list[Any]) -> None:
        emitter, out = self._emitter, self._outs[place]
        result = self._body.totals[place].result(emitter, cell, out.type.dtype)
        address = subscripts.element_address(emitter, out, offsets)
        emitter.store(address, out.type.dtype, result, aligned=out.type.aligned)

    def stash(self, term: Any, offset: Any) -> None:
        """A scan keeps each term in `out` between its passes, so the kernel runs only once."""
        emitter, (total,), (out,) = self._emitter, self._body.totals, self._outs
        value = emitter.cast(Value(total.term_type, term), out.type.dtype)
        address = subscripts.element_address(emitter, out, [offset])
        emitter.store(address, out.type.dtype, value, aligned=out.type.aligned)

    def stashed(self, offset: Any) -> Any:
        """A new cell with what is there."""
        emitter, (total,), (out,) = self._emitter, self._body.totals, self._outs
        address, cell = subscripts.element_address(emitter, out, [offset]), total.cells(emitter)
        value = Value(
            out.type.dtype, emitter.load(address, out.type.dtype, aligned=out.type.aligned)
        )
        emitter.store(cell, total.type, emitter.cast(value, total.type))
        return cell
