"""Changes to a function in Numba's IR: reading captured values, and raising."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Iterator, Sequence
from functools import partial
from types import BuiltinFunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from llvmlite import ir
from numba import types

from ..._native import Slot
from ..failures import MAX_DETAILS, Detail, Raised, Text
from .diagnosis import misuse
from .emitter import WORD, Emitter, word
from .kernel_types import Builtin, computed_as, is_number
from .numba_internals import Function, Operation, Value, as_dtype, constant_in, numba_ir, position

if TYPE_CHECKING:
    from .compiler import Compiler

_NAMED = (numba_ir.Global, numba_ir.FreeVar)


def refuse_debugging(function: Function, way_out: str) -> None:
    for _, statement in function.statements():
        value = getattr(statement, "value", None)
        if isinstance(value, _NAMED) and value.value is builtins.breakpoint:
            raise misuse(f"compiled code cannot stop at breakpoint(); {way_out}", statement.loc)


def read_slots(function: Function, compiler: Compiler) -> None:
    """Numba would take a slot for a constant, so put a call that reads it in its place."""
    for block, statement in function.statements():
        if isinstance(statement, numba_ir.Assign):
            name, value = _named_constant(function, statement.value)
            if _has_slot(value):
                read = compiler.operation(partial(Emitter.constant, value=value), ())
                reader = Builtin(name, partial(lambda read, *_: read, read))
                statement.value = function.call(block, statement, reader, ())


def name_builtins(function: Function, ours: dict[Any, Any]) -> None:
    """Numba would refuse the functions of `math` that only we have."""
    for _, statement in function.statements():
        if isinstance(statement, numba_ir.Assign):
            name, value = _named_constant(function, statement.value)
            if isinstance(value, BuiltinFunctionType) and value in ours:
                statement.value = numba_ir.Global(name, ours[value], statement.loc)


def _named_constant(function: Function, expression: Any) -> tuple[str, Any]:
    """The name and the value of a global, a closure value or a module's attribute."""
    if isinstance(expression, _NAMED):
        return expression.name, expression.value
    if getattr(expression, "op", None) == "getattr":
        name, owner = _named_constant(function, function.definition(expression.value))
        if isinstance(owner, ModuleType):
            return f"{name}.{expression.attr}", vars(owner).get(expression.attr)
    return "", None


def _has_slot(value: object) -> bool:
    return any(map(_has_slot, value)) if isinstance(value, tuple) else isinstance(value, Slot)


def raise_by_record(function: Function, is_for_gpu: bool) -> None:
    """Have the numbers among an exception's arguments travel in the failure record.

    So do those of an f-string, which the host then formats. An array becomes `...`. Other
    objects are left to Numba's runtime; a GPU has none, and gives `...` for them too.
    """
    for block, statement in function.statements():
        if isinstance(statement, numba_ir.DynamicRaise):
            arguments = _Arguments(function)
            pattern = tuple(map(arguments.pattern_of, statement.exc_args))
            if arguments.is_complete or is_for_gpu:
                kind = statement.exc_class
                emit = partial(_raise, Raised(kind.__module__, kind.__qualname__, pattern))
                operation = Operation(types.none, emit)
                call = function.call(block, statement, operation, arguments.variables)
                result, line = function.temporary(block, statement, types.none), statement.loc
                block.body[position(block, statement) :] = [
                    numba_ir.Assign(call, result, line),
                    numba_ir.StaticRaise(kind, (), line),  # Not reached, but it ends the block.
                ]
                block.body = [
                    each
                    for each in block.body
                    if not any(
                        getattr(each, "value", None) is part for part in arguments.formatting
                    )
                ]


class _Arguments:
    def __init__(self, function: Function) -> None:
        self._function, self._room = function, MAX_DETAILS
        self.variables: list[Any] = []
        #: The expressions that would have built the f-strings.
        self.formatting: list[Any] = []
        self.is_complete = True

    def pattern_of(self, argument: Any) -> Any:
        if not isinstance(argument, numba_ir.Var):
            return argument
        kind = self._function.types[argument.name]
        is_string = types.unliteral(kind) == types.unicode_type
        if is_string and argument.is_temp and (text := self._text_of(argument)):
            return text
        if isinstance(kind, types.StringLiteral):
            return kind.literal_value
        pattern, words = _pattern_for(kind), sum(_words_of(each) for each in _numbers_in(kind))
        if pattern is None or words > self._room:
            # An array may be gone by the time that the exception is read.
            self.is_complete &= isinstance(kind, types.Array)
            return ...
        self._room -= words
        self.variables.append(argument)
        return pattern

    def _text_of(self, variable: Any) -> Text | None:
        """Numba makes an f-string into a sum of constants and calls of `str`."""
        expression = self._function.definition(variable)
        operation = getattr(expression, "op", None)
        if operation == "binop" and expression.fn is operator.add:
            parts = [expression.lhs, expression.rhs]
        elif operation == "call" and len(expression.args) == 1:
            if constant_in(self._function.definition(expression.func)) is not str:
                return None
            parts = list(expression.args)
        else:
            return None
        self.formatting.append(expression)
        return Text(tuple(map(self.pattern_of, parts)))


def _numbers_in(kind: Any) -> Iterator[Any]:
    if isinstance(kind, types.BaseTuple):
        for item in kind:
            yield from _numbers_in(item)
    elif is_number(kind):
        yield kind


def _words_of(kind: Any) -> int:
    return 2 if kind == types.complex128 else 1


def _pattern_for(kind: Any) -> Any:
    if isinstance(kind, types.BaseAnonymousTuple):
        items = tuple(map(_pattern_for, kind))
        return None if None in items else items
    return Detail(as_dtype(computed_as(types.unliteral(kind))).name) if is_number(kind) else None


def _raise(cause: Raised, emitter: Emitter, *values: Value) -> Value:
    emitter.fail_if(ir.IntType(1)(1), cause, lambda: list(_words_in(emitter, values)))
    return emitter.constant(None)


def _words_in(emitter: Emitter, values: Sequence[Value]) -> Iterator[Any]:
    for value in values:
        if isinstance(value.type, types.BaseTuple):
            yield from _words_in(emitter, emitter.items(value))
            continue
        kind, memory = computed_as(types.unliteral(value.type)), emitter.scratch(WORD, 2)
        emitter.store(memory, types.int64, word(0))
        emitter.store(memory, kind, emitter.cast(value, kind))
        for k in range(_words_of(kind)):
            yield emitter.load(emitter.at(memory, word(k), 8), types.int64)
