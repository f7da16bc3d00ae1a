"""`range`, and tighter code for the loops over it, such as the one over a row of a sparse matrix.

Numba's iterator keeps a count beside its value, and hides the value's bounds. `for k in
range(start, stop)` gets a counter of ours instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numba import types
from numba.extending import lower_builtin, models, register_model

from . import proofs
from .arithmetic import integer_type
from .emitter import Emitter
from .kernel_types import Builtin, is_integral
from .numba_internals import Function, Operation, Value, imputils, numba_ir, position, value_of


def new_range(emitter: Emitter, *bounds: Value) -> Value | None:
    """Its values are of the type that its bounds compute in, where Numba might take a narrower."""
    if not 1 <= len(bounds) <= 3 or not all(is_integral(bound.type) for bound in bounds):
        return None
    kind = integer_type(*(bound.type for bound in bounds))
    return emitter.by_numba(range, *(Value(kind, emitter.cast(bound, kind)) for bound in bounds))


def use_counters(function: Function) -> None:
    """Turn `for k in range(a, b)` into `for k in counter(range(a, b))`."""
    for block, statement in function.statements():
        iteration: Any = getattr(statement, "value", None)
        if getattr(iteration, "op", None) == "getiter" and _has_no_step(function, iteration.value):
            call = function.call(block, statement, _COUNTER, [iteration.value])
            iteration.value = function.temporary(block, statement, None)
            assignment = numba_ir.Assign(call, iteration.value, statement.loc)
            block.body.insert(position(block, statement), assignment)


def _has_no_step(function: Function, iterable: Any) -> bool:
    call = function.definition(iterable)
    if getattr(call, "op", None) != "call" or len(call.args) > 2 or call.vararg:
        return False
    callee = function.definition(call.func)
    return isinstance(callee, numba_ir.Global) and callee.value is range


class Counter(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        super().__init__(f"counter({dtype})", dtype)


@register_model(Counter)
class _CounterModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, counter: Counter) -> None:
        number = counter.yield_type
        cell = types.EphemeralPointer(number)
        members = [("start", number), ("stop", number), ("value", cell)]
        super().__init__(manager, counter, members)


def _resolve_counter(args: Sequence[Any], keywords: dict[str, Any]) -> Operation:
    kind = Counter(args[0].dtype)

    def emit(emitter: Emitter, numbers: Value) -> Value:
        context, builder = emitter.context, emitter.builder
        bounds = context.make_helper(builder, numbers.type, numbers.ir)
        counter = context.make_helper(builder, kind)
        counter.start, counter.stop = bounds.start, bounds.stop
        counter.value = emitter.variable(bounds.start)
        return Value(kind, value_of(counter))

    return Operation(kind, emit)


_COUNTER = Builtin("counter", _resolve_counter)


@lower_builtin("iternext", Counter)  # type: ignore[untyped-decorator]
@imputils.iternext_impl(imputils.RefType.UNTRACKED)  # type: ignore[untyped-decorator]
def _advance(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    counter = context.make_helper(builder, signature.args[0], args[0])
    value, kind = builder.load(counter.value), signature.args[0].yield_type
    compare = builder.icmp_signed if kind.signed else builder.icmp_unsigned
    has_more = compare("<", value, counter.stop)
    result.set_valid(has_more)
    with builder.if_then(has_more):
        following = builder.add(value, value.type(1), flags=["nsw" if kind.signed else "nuw"])
        builder.store(following, counter.value)
        if kind == types.int64:
            value = proofs.note_counter(builder, value, counter.start, counter.stop)
        result.yield_(value)
