"""Fusing `y[i] = a * x[i] + z[i]` on rows into one loop, which needs no temporary arrays."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from functools import partial
from typing import Any

import numpy as np
from numba import types

from ..access_calls import READERS, REDUCTIONS
from . import algorithms, rows
from .emitter import Emitter
from .numba_internals import Function, Operation, Value, names_read, numba_ir, position

_STORES = (numba_ir.SetItem, numba_ir.StaticSetItem, numba_ir.SetAttr)


def fuse(function: Function) -> None:
    for block, statement in function.statements():
        is_assignment = isinstance(statement, numba_ir.Assign)
        operation = function.signature_of(statement.value if is_assignment else statement)
        emit = getattr(operation, "emit", None)
        if not isinstance(emit, partial) or emit.func not in (rows.store, rows.update):
            continue
        if is_assignment:
            leading, value = [statement.value.lhs], statement.value.rhs
        else:
            is_static = isinstance(statement, numba_ir.StaticSetItem)
            index = statement.index_var if is_static else statement.index
            leading, value = [statement.target, index], statement.value
        definition = function.definition(value)
        if definition is not None and not _elementwise(function, definition)[0]:
            continue
        tree = _Tree(function, statement)
        expression = tree.of(value)
        if not tree.parts:
            continue
        emit = partial(emit.func, *emit.args[:-1], expression)
        fused = Operation(operation.return_type, emit, may_write=True)
        call = function.call(block, statement, fused, [*leading, *tree.operands])
        result = (
            statement.target if is_assignment else function.temporary(block, statement, types.none)
        )
        block.body[position(block, statement)] = numba_ir.Assign(call, result, statement.loc)
        for home, part in tree.parts:
            del home.body[position(home, part)]
        function.reindex()


class _Tree:
    """Collects the elementwise expression that only the statement `user` reads."""

    def __init__(self, function: Function, user: Any) -> None:
        self._function = function
        self._all = [(b, s) for _, b in sorted(function.blocks.items()) for s in b.body]
        self._end = next(k for k, (_, each) in enumerate(self._all) if each is user)
        self._reads = Counter(name for _, each in self._all for name in names_read(each))
        self._assignments = defaultdict(list)
        for place, (_, each) in enumerate(self._all):
            if isinstance(each, numba_ir.Assign):
                self._assignments[each.target.name].append(place)
        self.operands: list[Any] = []
        #: The statements that it replaces, with their blocks.
        self.parts: list[tuple[Any, Any]] = []

    def of(self, variable: Any, read_at: int | None = None) -> rows.Expression:
        kinds, places = self._function.types, self._history_of(variable)
        if places and isinstance(kinds[variable.name], types.Array):
            function, args = _elementwise(self._function, self._all[places[0]][1].value)
            if function and rows.suits(kinds[variable.name], [kinds[arg.name] for arg in args]):
                self.parts += (self._all[place] for place in places)
                return function, [self.of(arg, places[0]) for arg in args]
        # The loop reads it later than Python does, and a call in between may change it.
        between = [] if read_at is None else self._all[read_at : self._end]
        is_array = isinstance(kinds[variable.name], types.Array)
        if is_array and any(may_write(self._function, each) for _, each in between):
            variable = self._copy_of(variable, *between[0])
        self.operands.append(variable)
        return len(self.operands) - 1

    def _history_of(self, variable: Any) -> list[int]:
        """The places of the expression that gives a temporary, and of the moves that follow.

        Beside a conditional expression, a value moves through a variable on each branch. Empty if
        there are several expressions, or anything else reads the value.
        """
        names, pending = set(), [variable]
        origins: list[int] = []
        moves: list[int] = []
        while pending:
            if not (each := pending.pop()).is_temp:
                return []
            for place in () if each.name in names else self._assignments[each.name]:
                value = self._all[place][1].value
                is_move = isinstance(value, numba_ir.Var)
                (moves if is_move else origins).append(place)
                pending += [value] * is_move
            names.add(each.name)
        is_private = sum(self._reads[name] for name in names) == len(moves) + 1
        return origins + moves if len(origins) == 1 and is_private else []

    def _copy_of(self, array: Any, block: Any, statement: Any) -> Any:
        function = self._function
        kind = function.types[array.name].copy(layout="C", readonly=False)
        call = function.call(block, statement, Operation(kind, _copy), [array])
        copy = function.temporary(block, statement, kind)
        block.body.insert(position(block, statement), numba_ir.Assign(call, copy, statement.loc))
        return copy


def _copy(emitter: Emitter, array: Value) -> Value:
    return emitter.helper(algorithms.copy_of, array)


def _elementwise(function: Function, expression: Any) -> tuple[Any, list[Any]]:
    """Its operator or ufunc, and their operands; or None."""
    match getattr(expression, "op", None):
        case "binop" if expression.fn not in (operator.matmul, operator.contains):
            return expression.fn, [expression.lhs, expression.rhs]
        case "unary":
            return expression.fn, [expression.value]
        case "call" if not expression.kws:
            callee = getattr(function.types[expression.func.name], "typing_key", None)
            is_ufunc = isinstance(callee, np.ufunc) and callee.nin == len(expression.args)
            if is_ufunc or callee is abs:
                return callee, list(expression.args)
    return None, []


def may_write(function: Function, statement: Any) -> bool:
    """Whether it may change the elements of any array."""
    if not isinstance(statement, numba_ir.Assign):
        return isinstance(statement, _STORES)
    expression = statement.value
    if getattr(expression, "op", None) == "inplace_binop":
        return function.refers_to_memory(expression.lhs.name)
    if getattr(expression, "op", None) != "call" or _elementwise(function, expression)[0]:
        return False
    if isinstance(operation := function.signature_of(expression), Operation):
        return operation.may_write
    key, count = (
        getattr(function.types[expression.func.name], "typing_key", None),
        len(expression.args),
    )
    is_reader = count <= READERS.get(key, -1) or key in (min, max, sum, enumerate, zip)
    callee = function.definition(expression.func)
    is_reduction = getattr(callee, "op", None) == "getattr" and callee.attr in REDUCTIONS
    if not expression.kws and (is_reader or (is_reduction and not count)):
        return False
    return any(function.refers_to_memory(each.name) for each in expression.list_vars())
