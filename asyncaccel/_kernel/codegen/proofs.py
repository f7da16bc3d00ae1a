"""Proving that subscripts are in range for a whole box of indices, so that their tests can go.

`u[i - 1, j]` is safe if `i - 1` is within the axis at the lowest `i` and at the highest. So the
kernel is inlined into a function of its words and its index, and each subscript there is traced
back to those. The result is a short program of interval arithmetic, which is run before the loop:
by the launcher on a GPU, and for each row on the CPU. A subscript that cannot be traced, such as
one that was read from an array, keeps its test.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

from ..._native import MAX_PROOF_STEPS, ProofStep
from .emitter import ADDRESS, BYTE, WORD, Emitter, call_symbol, word
from .numba_internals import cgutils

PROBE = "probe"
_TEST, _SUBSCRIPT, _COUNTER = "asyncaccel.test", "asyncaccel.subscript", "asyncaccel.counter"
_FOLDED: dict[int, Callable[[int, int], int]] = {
    ProofStep.ADD: int.__add__,
    ProofStep.SUBTRACT: int.__sub__,
    ProofStep.MULTIPLY: int.__mul__,
    ProofStep.SHIFT_RIGHT: int.__rshift__,
    ProofStep.LEAST: min,
    ProofStep.GREATEST: max,
}

Step = tuple[int, int, int]
#: The steps that give the least and the greatest value.
Interval = tuple[int, int]


def is_unusual(emitter: Emitter, number: int, index: Any, size: Any, limit: Any) -> Any:
    """Whether subscript `number` is not proved, and as unsigned is not below `limit`."""
    args = emitter.proved_table, word(number), index, size, limit
    return call_symbol(emitter.builder, _TEST, ir.IntType(1), *args)


def note_counter(builder: Any, value: Any, start: Any, stop: Any) -> Any:
    """Gives `value`, which is in `range(start, stop)`."""
    return call_symbol(builder, _COUNTER, WORD, value, start, stop)


def define_functions(module: Any, *, for_tracing: bool) -> None:
    """The notes of subscripts and counters stay calls for tracing, and otherwise do nothing."""

    def define(name: str, returns: Any, *parameters: Any) -> tuple[Any, Any]:
        function = ir.Function(module, ir.FunctionType(returns, parameters), name)
        function.attributes.add("alwaysinline")
        return ir.IRBuilder(function.append_basic_block()), function.args

    builder, (table, number, index, size, limit) = define(
        _TEST, ir.IntType(1), ADDRESS, *[WORD] * 4
    )
    needs_test = builder.icmp_unsigned("==", builder.load(builder.gep(table, [number])), BYTE(0))
    if for_tracing:
        call_symbol(builder, _SUBSCRIPT, ir.VoidType(), number, index, size)
    builder.ret(builder.and_(needs_test, builder.icmp_unsigned(">=", index, limit)))
    if not for_tracing:
        builder, (value, _, _) = define(_COUNTER, WORD, *[WORD] * 3)
        builder.ret(value)


class Proof(NamedTuple):
    """Where all its steps succeed, the `subscripts` are in range and not negative."""

    steps: list[Step]
    subscripts: frozenset[int]

    def table(self, emitter: Emitter) -> Any:
        """For `Emitter.rely_on`."""
        flags = [number in self.subscripts for number in range(emitter.compiler.subscript_count)]
        content = ir.Constant(ir.ArrayType(BYTE, len(flags)), bytearray(flags))
        table = cgutils.global_constant(emitter.builder.module, "proved", content)
        return emitter.builder.bitcast(table, ADDRESS)

    def holds(self, emitter: Emitter, inputs: Sequence[Any]) -> Any:
        """Emit its steps. `holds` in cuda_loop.pxi runs them."""
        builder, results, failures = emitter.builder, [], [cgutils.false_bit]
        checked = {
            ProofStep.ADD: builder.sadd_with_overflow,
            ProofStep.SUBTRACT: builder.ssub_with_overflow,
            ProofStep.MULTIPLY: builder.smul_with_overflow,
        }
        plain = {
            ProofStep.SHIFT_RIGHT: builder.ashr,
            ProofStep.LEAST: emitter.least,
            ProofStep.GREATEST: emitter.greatest,
        }
        for kind, a, b in ((ProofStep(kind), a, b) for kind, a, b in self.steps):
            if kind in (ProofStep.CONSTANT, ProofStep.INPUT):
                results.append(word(a) if kind == ProofStep.CONSTANT else inputs[a])
            elif kind in plain:
                results.append(plain[kind](results[a], results[b]))
            elif kind in checked:
                both = checked[kind](results[a], results[b])
                results.append(builder.extract_value(both, 0))
                failures.append(builder.extract_value(both, 1))
            else:
                results.append(builder.icmp_signed(">=", results[a], results[b]))
                failures.append(results[-1])
        return builder.not_(reduce(builder.or_, failures))


NO_PROOF = Proof([], frozenset())


class Program:
    """Steps that are being collected. Each is known by its position, and is there only once."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._positions: dict[Step, int] = {}

    def _step(self, *step: int) -> int:
        kind, a, b = step
        if step not in self._positions:
            self._positions[kind, a, b] = len(self._steps)
            self._steps.append((int(kind), a, b))
        return self._positions[kind, a, b]

    def constant(self, value: int) -> int:
        return self._step(ProofStep.CONSTANT, value, 0)

    def input(self, number: int) -> int:
        return self._step(ProofStep.INPUT, number, 0)

    def value_of(self, position: int) -> int | None:
        kind, value, _ = self._steps[position]
        return value if kind == ProofStep.CONSTANT else None

    def apply(self, kind: ProofStep, a: int, b: int) -> int:
        x, y = self.value_of(a), self.value_of(b)
        if x is not None and y is not None and abs(value := _FOLDED[kind](x, y)) < 2**63:
            return self.constant(value)
        is_extremum = kind in (ProofStep.LEAST, ProofStep.GREATEST)
        return a if is_extremum and a == b else self._step(kind, a, b)

    def between(self, *ends: int) -> Interval:
        """From the least of some values to the greatest."""
        kinds = ProofStep.LEAST, ProofStep.GREATEST
        low, high = (reduce(lambda a, b: self.apply(k, a, b), dict.fromkeys(ends)) for k in kinds)
        return low, high

    def require_less(self, a: int, b: int) -> list[int] | None:
        """The steps that check it; None if it can never hold."""
        x, y = self.value_of(a), self.value_of(b)
        if x is not None and y is not None:
            return [] if x < y else None
        return [self._step(ProofStep.REQUIRE_LESS, a, b)]

    def needed_for(self, goals: list[int]) -> list[Step]:
        """Those steps and what they use, numbered afresh."""
        needed = set(goals)
        for position in reversed(range(len(self._steps))):
            if position in needed and self._steps[position][0] > ProofStep.INPUT:
                needed.update(self._steps[position][1:])
        new = {old: k for k, old in enumerate(sorted(needed))}
        steps = (self._steps[position] for position in new)
        return [(k, new[a], new[b]) if k > ProofStep.INPUT else (k, a, b) for k, a, b in steps]


def prove(module: Any, program: Program, parameters: Sequence[Interval | None]) -> Proof:
    """The kernel is inlined into the function `PROBE`, whose `parameters` lie in such intervals."""
    tracer = _Tracer(module, program, parameters)
    occurrences = defaultdict(list)
    for number, index, size in tracer.subscripts:
        if not _is_constant(number):  # LLVM has merged two notes.
            return NO_PROOF
        occurrences[number.get_constant_value()].append((index, size))
    goals: list[int] = []
    proved = set()
    for number, pairs in occurrences.items():
        checks = [check for index, size in pairs for check in tracer.checks(index, size)]
        if None not in checks:
            proved.add(number)
            goals += (goal for check in checks for goal in check or ())
    steps = program.needed_for(goals)
    # With no steps, every index and size was a constant, and LLVM drops those tests itself.
    return Proof(steps, frozenset(proved)) if 0 < len(steps) <= MAX_PROOF_STEPS else NO_PROOF


def _is_constant(value: Any) -> bool:
    return bool(value.value_kind == llvm.ValueKind.constant_int)


class _Tracer:
    def __init__(
        self, module: Any, program: Program, parameters: Sequence[Interval | None]
    ) -> None:
        self._program = program
        self._known: dict[Any, Interval | None] = dict(
            zip(module.get_function(PROBE).arguments, parameters, strict=True)
        )
        self.subscripts = []
        #: llvmlite gives no opcode for an operand, but it equals its instruction, which has one.
        self._instructions = {}
        # A generator is not inlined. Its subscripts count too, and cannot be traced to the probe.
        for block in (block for function in module.functions for block in function.blocks):
            for instruction in block.instructions:
                self._instructions[instruction] = instruction
                if instruction.opcode == "call":
                    *operands, callee = instruction.operands
                    if callee.name == _SUBSCRIPT:
                        self.subscripts.append(operands)

    def checks(self, index: Any, size: Any) -> list[list[int] | None]:
        program, values, sizes = self._program, self._interval(index), self._interval(size)
        if values is None or sizes is None:
            return [None]
        below = program.require_less(program.constant(-1), values[0])
        return [below, program.require_less(values[1], sizes[0])]

    def _interval(self, value: Any, depth: int = 0) -> Interval | None:
        if _is_constant(value):
            constant = self._program.constant(value.get_constant_value(signed_int=True))
            return constant, constant
        if value not in self._known:
            instruction = self._instructions.get(value)
            is_word = instruction is not None and str(instruction.type) == "i64" and depth < 64
            self._known[value] = self._trace(instruction, depth + 1) if is_word else None
        return self._known[value]

    def _trace(self, instruction: Any, depth: int) -> Interval | None:
        program, operation, operands = self._program, instruction.opcode, list(instruction.operands)
        if operation == "call":
            operation = operands.pop().name
        elif operation == "or" and " or disjoint " in str(instruction):
            operation = "add"
        if operation == _COUNTER:
            del operands[0]
        elif operation not in ("add", "sub", "mul", "shl", "ashr", "xor", *_EXTREMA):
            return None
        first, second = (self._interval(operand, depth) for operand in operands)
        if first is None or second is None:
            return None
        constant = program.value_of(second[0]) if second[0] == second[1] else None
        if operation == _COUNTER:
            return first[0], program.apply(ProofStep.SUBTRACT, second[1], program.constant(1))
        if operation == "xor" and constant == -1:
            operation, first, second = "sub", second, first
        elif operation == "shl" and constant is not None and 0 <= constant < 63:
            operation, second = "mul", (program.constant(1 << constant),) * 2
        elif operation in ("xor", "shl") or (operation == "ashr" and constant not in range(64)):
            return None
        if operation == "mul":
            products = (program.apply(ProofStep.MULTIPLY, a, b) for a in first for b in second)
            return program.between(*products)
        kind = _MONOTONIC[operation]
        low, high = second[::-1] if operation == "sub" else second
        return program.apply(kind, first[0], low), program.apply(kind, first[1], high)


_EXTREMA = {"llvm.smin.i64": ProofStep.LEAST, "llvm.smax.i64": ProofStep.GREATEST}
_MONOTONIC = {
    "add": ProofStep.ADD,
    "sub": ProofStep.SUBTRACT,
    "ashr": ProofStep.SHIFT_RIGHT,
    **_EXTREMA,
}
