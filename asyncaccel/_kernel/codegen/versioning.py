"""One test before a loop such as `for k in range(starts[i], starts[i + 1])`, instead of many.

Its bounds come from memory, so `proofs` can say nothing of `values[k]`, and a sparse product would
spend a third of its time on such tests. So the loop gets a copy without them, which runs if the
whole range lies within those arrays.
"""

from __future__ import annotations

import operator
from functools import partial, reduce
from typing import Any

from numba import types

from . import ranges, subscripts
from .emitter import Emitter, word
from .numba_internals import Function, Operation, Value, numba_ir, position


def version_loops(function: Function) -> None:
    for entry, header, labels in function.innermost_loops():
        loop = _Loop(function, header, labels)
        if loop.counter is not None and _is_loaded(function, loop.counter):
            loop.add_copy(function.blocks[entry])


def _is_loaded(function: Function, variable: Any, depth: int = 6) -> bool:
    """Whether an array's element goes into it."""
    definition = function.definition(variable)
    if not isinstance(definition, numba_ir.Expr) or not depth:
        return False
    if definition.op.endswith("getitem"):
        return isinstance(function.types[definition.value.name], types.Array)
    return any(_is_loaded(function, each, depth - 1) for each in definition.list_vars())


class _Loop:
    def __init__(self, function: Function, header: int, labels: set[int]) -> None:
        self._function, self._header, self._labels = function, header, labels
        self._statements = [each for label in labels for each in function.blocks[label].body]
        self._assigned = {s.target.name for s in self._statements if isinstance(s, numba_ir.Assign)}
        self._advance = next(function.blocks[header].find_exprs("iternext"), None)
        self.counter = self._advance and self._advance.value
        if self.counter and function.types[self.counter.name] != ranges.Counter(types.int64):
            self.counter = None

    def add_copy(self, entry: Any) -> None:
        function, jump = self._function, entry.terminator
        covered = [access for access in map(self._access_in, self._statements) if access]
        if not covered or not isinstance(jump, numba_ir.Jump):
            return
        arrays = [self._before(entry, array) for _, array, _ in covered]
        is_within = function.temporary(entry, jump, types.boolean)
        test = function.call(
            entry, jump, Operation(types.boolean, _is_within), [self.counter, *arrays]
        )
        unchecked = {
            id(node): Operation(function.signature_of(node).return_type, partial(_access, access))
            for node, _, access in covered
        }
        copy = function.copy_blocks(self._labels, unchecked)[self._header]
        entry.body[-1:] = [
            numba_ir.Assign(test, is_within, jump.loc),
            numba_ir.Branch(is_within, copy, self._header, jump.loc),
        ]

    def _access_in(self, statement: Any) -> tuple[Any, Any, Any] | None:
        """For `array[k]`, if the loop keeps that array: the node, the array and the operator."""
        function = self._function
        access: Any
        node: Any = getattr(statement, "value", None)
        if isinstance(statement, numba_ir.SetItem):
            node, array, access = statement, statement.target, operator.setitem
        elif isinstance(statement, numba_ir.Assign) and getattr(node, "op", None) == "getitem":
            array, access = node.value, operator.getitem
        else:
            return None
        emit = getattr(function.signature_of(node), "emit", None)
        index = function.definition(node.index)
        if (
            getattr(emit, "func", None) is not subscripts.access
            or getattr(index, "op", None) != "pair_first"
        ):
            return None
        is_counted = function.definition(index.value) is self._advance
        return (node, array, access) if is_counted and self._is_invariant(array) else None

    def _is_invariant(self, variable: Any) -> bool:
        if variable.name not in self._assigned:
            return True
        part = self._function.definition(variable)  # Perhaps `matrix.values`, of a named tuple.
        if getattr(part, "op", None) not in ("getattr", "static_getitem") or not variable.is_temp:
            return False
        is_of_tuple = isinstance(self._function.types[part.value.name], types.BaseTuple)
        return is_of_tuple and self._is_invariant(part.value)

    def _before(self, entry: Any, variable: Any) -> Any:
        """A variable that has the same value at the end of `entry`."""
        if variable.name not in self._assigned:
            return variable
        function, jump = self._function, entry.terminator
        part = function.copy_of(function.definition(variable))
        part.value = self._before(entry, part.value)
        result = function.temporary(entry, jump, function.types[variable.name])
        entry.body.insert(position(entry, jump), numba_ir.Assign(part, result, jump.loc))
        return result


def _is_within(emitter: Emitter, counter: Value, *arrays: Value) -> Value:
    builder, bounds = emitter.builder, emitter.context.make_helper(emitter.builder, *counter)
    shortest = reduce(emitter.least, (emitter.parts_of(array)[1][0] for array in arrays))
    ends = (
        builder.icmp_signed(">=", bounds.start, word(0)),
        builder.icmp_signed("<=", bounds.stop, shortest),
    )
    return Value(types.boolean, builder.and_(*ends))


def _access(function: Any, emitter: Emitter, array: Value, index: Value, *stored: Value) -> Value:
    within = Value(types.uint64, emitter.cast(index, types.int64))
    return subscripts.access_within(function, emitter, array, within, [within], *stored)
