"""The running totals of a reduction. Each lives in a *cell*, laid out as its record field."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ..exact import DIGIT_BITS, DIGITS, LIMBS
from ..failures import Line
from ..ops import EXACT_SUM, MAX, MIN, PROD, SUM, Op
from ..spec import ReductionLayout
from . import limbs
from .compiler import Compiler
from .emitter import WORD, Emitter, extremum, word
from .hints import Hint
from .kernel_types import HALF, is_number
from .numba_internals import Value, from_dtype

WORDS = types.Array(types.int64, 1, "C")


class Total(ABC):
    """One of the values of a reduction."""

    def __init__(
        self, compiler: Compiler, reduction: ReductionLayout, place: int, term_type: Any
    ) -> None:
        assert reduction.record.fields is not None
        self.compiler = compiler
        self.op: Op = reduction.ops[place]
        self.term_type = term_type
        field = reduction.record.fields[f"f{place}"]
        self.dtype: np.dtype[Any] = field[0]
        self.offset: int = field[1]
        self.size = self.dtype.itemsize
        self.type = from_dtype(self.dtype.base)

    @staticmethod
    def of(compiler: Compiler, reduction: ReductionLayout, place: int, term_type: Any) -> Total:
        kind = ExactTotal if reduction.ops[place] is EXACT_SUM else PlainTotal
        return kind(compiler, reduction, place, term_type)

    def cells(self, emitter: Emitter, count: int = 1, align: int | None = None) -> Any:
        """Uninitialised cells on the stack."""
        element = emitter.context.get_data_type(self.type)
        return emitter.scratch(element, count * self.size // self.dtype.base.itemsize, align)

    def new_cell(self, emitter: Emitter) -> Any:
        cell = self.cells(emitter)
        self.clear(emitter, cell)
        return cell

    def combined(self, emitter: Emitter, first: Any, *others: Any) -> Any:
        """A new cell with `first + (second + (third ...))`, for whatever the op is."""
        cell = self.cells(emitter)
        self.export(emitter, first, cell)
        if others:
            self.merge(emitter, cell, self.combined(emitter, *others))
        return cell

    def cell_in(self, emitter: Emitter, record: Any) -> Any:
        return emitter.at(record, word(self.offset))

    @abstractmethod
    def clear(self, emitter: Emitter, cell: Any) -> None:
        """Set a cell to the identity."""

    @abstractmethod
    def absorb(self, emitter: Emitter, cell: Any, term: Any) -> None:
        """Combine a value that the kernel returned into a cell."""

    @abstractmethod
    def merge(self, emitter: Emitter, cell: Any, other: Any) -> None:
        """Combine another cell into a cell."""

    @abstractmethod
    def export(self, emitter: Emitter, cell: Any, target: Any) -> None:
        """Copy a cell to where it will be merged with others."""

    @abstractmethod
    def result(self, emitter: Emitter, cell: Any, result_type: Any) -> Any:
        """The final value. The cell may be used up."""


class PlainTotal(Total):
    """A total that is one number."""

    def __init__(
        self, compiler: Compiler, reduction: ReductionLayout, place: int, term_type: Any
    ) -> None:
        super().__init__(compiler, reduction, place, term_type)
        if frozen := compiler.spec.source.combines.get(self.op):
            code = frozen.code
            line = Line(code.co_name, code.co_filename, code.co_firstlineno)
            if not code.co_argcount - len(frozen.defaults or ()) <= 2 <= code.co_argcount:
                raise compiler.error("an Op combines with a function of two values", line)
            self._custom = compiler.call(compiler.thaw(frozen), (self.type, self.type))
            if not is_number(returned := self._custom.return_type):
                raise compiler.error(f"an Op must return a number, not {returned}", line)

    def clear(self, emitter: Emitter, cell: Any) -> None:
        identity = self.op.identity_for(self.dtype).item()
        constant = emitter.context.get_constant_generic(emitter.builder, self.type, identity)
        emitter.store(cell, self.type, constant)

    def absorb(self, emitter: Emitter, cell: Any, term: Any) -> None:
        term = emitter.context.cast(emitter.builder, term, self.term_type, self.type)
        self._update(emitter, cell, term)

    def merge(self, emitter: Emitter, cell: Any, other: Any) -> None:
        self._update(emitter, cell, emitter.load(other, self.type))

    def export(self, emitter: Emitter, cell: Any, target: Any) -> None:
        emitter.store(target, self.type, emitter.load(cell, self.type))

    def result(self, emitter: Emitter, cell: Any, result_type: Any) -> Any:
        value = emitter.load(cell, self.type)
        return emitter.context.cast(emitter.builder, value, self.type, result_type)

    def _update(self, emitter: Emitter, cell: Any, value: Any) -> None:
        emitter.store(cell, self.type, self._combine(emitter, emitter.load(cell, self.type), value))

    def _combine(self, emitter: Emitter, a: Any, b: Any) -> Any:
        builder, op, operands = emitter.builder, self.op, (Value(self.type, a), Value(self.type, b))
        if op in (MIN, MAX):
            return self._extremum(emitter, a, b)
        if op is SUM and isinstance(self.type, types.Float):
            # On a GPU a dot product's term may be fused into the sum, as in the kernel's own code.
            return builder.fadd(a, b, flags=["contract"] * emitter.is_for_gpu)
        if op in (SUM, PROD):
            function = operator.add if op is SUM else operator.mul
            return emitter.cast(self.compiler.apply(emitter, function, *operands), self.type)
        return emitter.cast(self._custom.emit(emitter, *operands), self.type)

    def _extremum(self, emitter: Emitter, a: Any, b: Any) -> Any:
        """For floats, not simply a choice between a cell's `a` and the term `b`.

        LLVM would make a masked store of that, which is three times slower on AMD's processors.
        """
        builder, which = emitter.builder, self.op.name.lower()
        if not isinstance(self.type, types.Float):
            return extremum(builder, which, self.type, a, b)
        better = builder.select(builder.fcmp_ordered("<" if which == "min" else ">", b, a), b, a)
        return builder.select(builder.fcmp_unordered("uno", b, b), a.type(np.nan), better)


class ExactTotal(Total):
    """A total that is a row of limbs."""

    def clear(self, emitter: Emitter, cell: Any) -> None:
        emitter.clear(cell, WORD, LIMBS)

    def absorb(self, emitter: Emitter, cell: Any, term: Any) -> None:
        add = self.compiler.compile_helper(limbs.add_term, WORDS, types.int64)
        emitter.call(add, word_array(emitter, cell, LIMBS), self.bits(emitter, term))

    def merge(self, emitter: Emitter, cell: Any, other: Any) -> None:
        with emitter.loop(word(0), word(LIMBS), hint=Hint.COLD) as place:
            mine, theirs = emitter.at(cell, place, 8), emitter.at(other, place, 8)
            both = emitter.builder.add(*(emitter.load(limb, self.type) for limb in (mine, theirs)))
            emitter.store(mine, self.type, both)

    def export(self, emitter: Emitter, cell: Any, target: Any) -> None:
        self.carry(emitter, cell)
        with emitter.loop(word(0), word(LIMBS), hint=Hint.COLD) as place:
            limb = emitter.load(emitter.at(cell, place, 8), self.type)
            emitter.store(emitter.at(target, place, 8), self.type, limb)

    def result(self, emitter: Emitter, cell: Any, result_type: Any) -> Any:
        builder = emitter.builder
        self.carry(emitter, cell)
        rounded = self.compiler.compile_helper(limbs.rounded_bits, WORDS, types.boolean)
        to_odd = ir.IntType(1)(result_type in (HALF, types.float32, types.complex64))
        bits = emitter.call(rounded, word_array(emitter, cell, LIMBS), to_odd)
        value = builder.bitcast(bits, ir.DoubleType())
        return emitter.context.cast(builder, value, types.float64, result_type)

    def bits(self, emitter: Emitter, term: Any) -> Any:
        value = emitter.context.cast(emitter.builder, term, self.term_type, types.float64)
        return emitter.builder.bitcast(value, WORD)

    def carry(self, emitter: Emitter, cell: Any) -> None:
        """Bring each digit within 2**31 of zero, so that a small negative sum has few digits."""
        builder, bits = emitter.builder, word(DIGIT_BITS)
        with emitter.loop(word(0), word(DIGITS - 1), hint=Hint.COLD) as place:
            low = emitter.at(cell, place, 8)
            high, digit = emitter.at(low, word(8)), emitter.load(low, self.type)
            excess = builder.ashr(builder.add(digit, word(2 ** (DIGIT_BITS - 1))), bits)
            emitter.store(low, self.type, builder.sub(digit, builder.shl(excess, bits)))
            emitter.store(high, self.type, builder.add(emitter.load(high, self.type), excess))


def word_array(emitter: Emitter, address: Any, count: int) -> Any:
    return emitter.array_at(WORDS, address, [word(count)], [word(8)])
