"""Finding out which of its arrays a kernel may write.

The kernel's bytecode is run on descriptions of values, along every branch, until nothing new turns
up. That needs neither its source nor the compiler, so the answer is there at the first launch.
Whatever is not understood counts as a write.
"""

from __future__ import annotations

import builtins
import dis
import itertools
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from .._native import Slot
from . import access_values as values
from .access_calls import effect_of
from .access_values import NOTHING, NUMBER, SLICE, UNKNOWN, ArrayView, Items, Known, Value, just
from .frozen import FrozenFunction
from .signature import READ_ONLY, Array, Packed, Tuple
from .spec import KernelSpec

#: Far more than any kernel needs, and a fraction of the time that compiling it takes.
_MAX_STEPS = 100_000
_MAX_CALL_DEPTH = 16
#: A value with more possibilities is growing without end.
_MAX_POSSIBILITIES = 64

_NO_EFFECT = {"COPY_FREE_VARS", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "RESUME"}
_JUMPS = {"JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_FORWARD"}
#: They move no array anywhere; the number is how many values they push.
_HARMLESS = {
    **dict.fromkeys(("COMPARE_OP", "CONTAINS_OP", "IS_OP", "TO_BOOL", "UNARY_NOT"), 1),
    **dict.fromkeys(("UNARY_INVERT", "UNARY_NEGATIVE", "UNARY_POSITIVE"), 1),
    **dict.fromkeys(("DELETE_FAST", "END_FOR", "POP_ITER", "POP_TOP"), 0),
}
#: They put values where we do not follow them.
_OPAQUE = {
    **dict.fromkeys(("BUILD_LIST", "BUILD_SET", "CALL_INTRINSIC_1", "LIST_TO_TUPLE"), 1),
    **dict.fromkeys(("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE", "CALL_FUNCTION_EX"), 1),
    **dict.fromkeys(("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "STORE_DEREF"), 0),
}


class Access:
    """Which arrays one variant of a kernel may write. Worked out when first asked for."""

    def __init__(self, spec: KernelSpec) -> None:
        self._spec = spec

    @cached_property
    def written(self) -> tuple[bool, ...]:
        """One flag for each array among the arguments, in tuples too, and then the captured."""
        arrays: list[Array] = []
        spec = self._spec
        args = [_described(argument, arrays) for argument in spec.arguments]
        analysis = _Analysis([_described(value, arrays) for value in spec.captured])
        try:
            analysis.call(spec.source.body, [_index(spec.extent), *args], ())
            for combine in spec.source.combines.values():
                analysis.call(combine, [NUMBER, NUMBER], ())
        except (_Unsure, LookupError, ValueError):  # a newer Python may use the stack otherwise
            analysis.written.update(range(len(arrays)))
        return tuple(
            number in analysis.written and not array.flags & READ_ONLY
            for number, array in enumerate(arrays)
        )


def _described(packed: Packed, arrays: list[Array]) -> Value:
    if isinstance(packed, Array):
        arrays.append(packed)
        return just(ArrayView(len(arrays) - 1, packed.ndim, packed.dtype))
    if isinstance(packed, Tuple):
        items = tuple(_described(item, arrays) for item in packed.items)
        return just(Items(items, packed.fields or ()))
    return values.NONE if packed.dtype is None else NUMBER


def _index(extent: Packed) -> Value:
    """A regular N-D extent is packed as a tuple of axes, each of which is a tuple."""
    if isinstance(extent, Tuple) and not extent.fields and isinstance(extent.items[0], Tuple):
        return just(Items((NUMBER,) * len(extent.items)))
    return NUMBER


class _Unsure(Exception):
    """The code does something that we cannot follow."""


class _Analysis:
    def __init__(self, slots: list[Value]) -> None:
        self._slots = slots
        self.captured_arrays = frozenset(values.arrays_reached(values.union(slots)))
        self.written: set[int] = set()
        self.steps = itertools.count()
        self._depth = 0
        self._results: dict[tuple[FrozenFunction, tuple[Any, ...]], Value] = {}

    def write(self, value: Value) -> None:
        self.written.update(values.arrays_reached(value))

    def with_slots(self, value: Value) -> Value:
        """Put what is in each slot in its place."""

        def filled(each: Any) -> Value:
            if isinstance(each, Items):
                return just(Items(tuple(map(self.with_slots, each.items)), each.fields))
            is_slot = isinstance(each, Known) and isinstance(each.value, Slot)
            return self._slots[each.value.number] if is_slot else just(each)

        return values.union(map(filled, value))

    def call(self, function: FrozenFunction, args: Sequence[Value], names: Sequence[str]) -> Value:
        code = function.code
        parameters = code.co_varnames[: code.co_argcount]
        defaults = (self.with_slots(values.constant(v)) for v in reversed(function.defaults or ()))
        variables = dict(zip(reversed(parameters), defaults, strict=False))
        positional = len(args) - len(names)
        if positional > len(parameters) or not set(names) <= set(parameters):
            raise _Unsure
        variables.update(zip((*parameters[:positional], *names), args, strict=True))
        key = (function, tuple(variables.items()))
        if key not in self._results:
            if self._depth > _MAX_CALL_DEPTH or code.co_exceptiontable:
                raise _Unsure
            self._results[key] = UNKNOWN  # what a recursive call gives
            self._depth += 1
            self._results[key] = _Frame(self, function).run(variables)
            self._depth -= 1
            return self._results[key]
        if self._results[key] is UNKNOWN:
            self.write(values.union(args))
        return self._results[key]


class _Frame:
    """One call of a function. `stack` and `variables` are those of the path being followed."""

    def __init__(self, analysis: _Analysis, function: FrozenFunction) -> None:
        self.analysis, self.function = analysis, function
        self.code = list(dis.get_instructions(function.code))
        self.positions = {step.offset: position for position, step in enumerate(self.code)}
        self.stack: list[Value] = []
        self.variables: dict[str, Value] = {}
        self.keywords: Sequence[str] = ()
        self.returned = NOTHING
        self.at_targets: dict[int, tuple[list[Value], dict[str, Value]]] = {}
        self.to_visit: set[int] = set()

    def run(self, variables: dict[str, Value]) -> Value:
        self.variables = variables
        self.branch(0)
        while self.to_visit:
            position = min(self.to_visit)
            self.to_visit.remove(position)
            stack, variables = self.at_targets[position]
            self.stack, self.variables = list(stack), dict(variables)
            while self.execute(self.code[position]):
                position += 1
                if self.code[position].is_jump_target:
                    self.branch(self.code[position].offset)
                    break
        return self.returned

    def branch(self, offset: int, *pushed: Value) -> None:
        """Go on at `offset` later, if this path brings anything new there."""
        position = self.positions[offset]
        stack, variables = [*self.stack, *pushed], dict(self.variables)
        if before := self.at_targets.get(position):
            if len(stack) != len(before[0]):
                raise _Unsure
            stack = [new | old for new, old in zip(stack, before[0], strict=True)]
            for name, old in before[1].items():
                variables[name] = variables.get(name, NOTHING) | old
            if any(len(value) > _MAX_POSSIBILITIES for value in (*stack, *variables.values())):
                raise _Unsure
        if (stack, variables) != before:
            self.at_targets[position] = stack, variables
            self.to_visit.add(position)

    def pop(self, count: int) -> list[Value]:
        if count > len(self.stack):
            raise _Unsure
        return [self.stack.pop() for _ in range(count)][::-1]

    def execute(self, step: dis.Instruction) -> bool:
        """Say whether the next instruction may follow."""
        if next(self.analysis.steps) > _MAX_STEPS:
            raise _Unsure
        name = step.opname
        if name in ("RETURN_VALUE", "RETURN_CONST"):
            is_constant = name == "RETURN_CONST"
            self.returned |= values.constant(step.argval) if is_constant else self.stack[-1]
            return False
        if name in _JUMPS:
            self.branch(step.argval)
            return False
        if name.startswith("POP_JUMP"):
            self.pop(1)
            self.branch(step.argval)
        elif name in ("JUMP_IF_FALSE_OR_POP", "JUMP_IF_TRUE_OR_POP"):
            self.branch(step.argval)
            self.pop(1)
        elif name == "FOR_ITER":
            (iterator,) = self.pop(1)
            self.branch(step.argval, *[NOTHING] * (1 + _stack_effect(step, jump=True)))
            self.stack += iterator, values.element(iterator)
        elif "_FAST" in name and name != "DELETE_FAST":
            self.move_variables(step)
        elif name not in _NO_EFFECT and name != "RAISE_VARARGS":
            self.stack += list(self.compute(step))
        return name != "RAISE_VARARGS"

    def move_variables(self, step: dis.Instruction) -> None:
        """One instruction may do two of these, as in STORE_FAST_LOAD_FAST."""
        actions = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        for action, name in zip(actions, names, strict=True):
            if action == "LOAD":
                self.stack.append(self.variables.get(name, NOTHING))
            else:
                self.variables[name] = self.stack.pop()

    def compute(self, step: dis.Instruction) -> Iterator[Value]:
        """Take an instruction's operands off the stack, and give what it pushes."""
        name, count, effect = step.opname, step.arg or 0, _stack_effect(step)
        match name:
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                yield values.constant(step.argval)
            case "LOAD_COMMON_CONSTANT" if step.argrepr in ("None", "True", "False", "-1"):
                yield values.constant(step.argval)
            case "LOAD_ASSERTION_ERROR" | "LOAD_COMMON_CONSTANT":
                yield UNKNOWN
            case "LOAD_GLOBAL":
                yield self.outer(step.argval, {**vars(builtins), **self.function.globals})
                yield from [NOTHING] * (effect - 1)
            case "LOAD_DEREF" | "LOAD_CLOSURE":
                yield self.outer(step.argval, self.function.closure)
            case "MAKE_CELL":  # an inner function can reach it
                self.analysis.write(self.variables.get(step.argval, NOTHING))
            case "PUSH_NULL":
                yield NOTHING
            case "COPY":
                yield self.stack[-count]
            case "SWAP":
                self.stack[-1], self.stack[-count] = self.stack[-count], self.stack[-1]
            case "LOAD_ATTR" | "LOAD_METHOD":
                yield self.analysis.with_slots(values.attribute(self.stack.pop(), step.argval))
                yield from [NOTHING] * effect
            case "BUILD_TUPLE":
                yield just(Items(tuple(self.pop(count))))
            case "BUILD_SLICE":
                self.pop(1 - effect)
                yield SLICE
            case "UNPACK_SEQUENCE":
                yield from reversed(values.unpacked(self.stack.pop(), count))
            case "GET_ITER":
                iterator = just(values.Several(values.element(self.stack.pop())))
                yield from [iterator] * (1 + effect)  # Python 3.15 keeps a position beside it
            case "BINARY_SUBSCR":
                yield values.subscript(*self.pop(2))
            case "BINARY_SLICE":
                yield values.subscript(self.pop(3)[0], SLICE)
            case "BINARY_OP":
                yield self.operate(step.argrepr, *self.pop(2))
            case "STORE_ATTR" | "STORE_SLICE" | "STORE_SUBSCR":
                self.store(*self.pop(-effect)[:2])
            case "KW_NAMES":
                self.keywords = self.function.code.co_consts[count]
            case "CALL" | "CALL_KW":
                yield self.call(count, has_keywords=name == "CALL_KW")
            case _ if name in _HARMLESS:
                self.pop(_HARMLESS[name] - effect)
                yield from [NUMBER] * _HARMLESS[name]
            case _ if name in _OPAQUE:
                if name == "MAKE_FUNCTION":  # an inner function can name what the kernel captures
                    self.analysis.written |= self.analysis.captured_arrays
                self.analysis.write(values.union(self.pop(_OPAQUE[name] - effect)))
                yield from [UNKNOWN] * _OPAQUE[name]
            case _:
                raise _Unsure

    def outer(self, name: str, namespace: dict[str, Any]) -> Value:
        if name not in namespace:
            return UNKNOWN
        return self.analysis.with_slots(values.constant(namespace[name]))

    def operate(self, symbol: str, left: Value, right: Value) -> Value:
        if symbol == "[]":
            return values.subscript(left, right)
        result = values.combined(left | right)
        if symbol.endswith("="):  # in place, if the left side is an array or a list
            self.analysis.write(frozenset(each for each in left if not isinstance(each, Items)))
            if "unknown" in left:
                self.analysis.write(right)
        return result

    def store(self, value: Value, container: Value) -> None:
        self.analysis.write(container)
        if not all(isinstance(each, ArrayView) or each in NUMBER for each in container):
            self.analysis.write(value)  # a list keeps the array itself, not its values

    def call(self, count: int, *, has_keywords: bool) -> Value:
        names, self.keywords = self.keywords, ()
        if has_keywords:
            (keywords,) = self.stack.pop()
            names = [keyword.value for (keyword,) in keywords.items]
        first, second, *args = self.pop(count + 2)
        if first and second:  # the first argument sits in the place of `self`
            self.analysis.write(values.union((first, second, *args)))
            return UNKNOWN
        result = NOTHING
        for callee in first | second:
            if isinstance(callee, Known) and isinstance(callee.value, FrozenFunction):
                result |= self.analysis.call(callee.value, args, names)
            else:
                returned, written = effect_of(callee, args, names)
                self.analysis.write(written)
                result |= returned
        return result


def _stack_effect(step: dis.Instruction, jump: bool = False) -> int:
    has_argument = sys.version_info >= (3, 13) or step.opcode >= dis.HAVE_ARGUMENT
    return dis.stack_effect(step.opcode, step.arg if has_argument else None, jump=jump)
