"""Reading `s[ALPHA]` before a CPU loop instead of inside it.

Solvers keep their scalars in a small array, so that the host need not wait for them. LLVM must
assume that a store to `x[i]` changes such an element, and so loads it, and computes what follows
from it, at every index. A copy on the stack cannot change. It is used unless the array really
overlaps one that the kernel writes.
"""

from __future__ import annotations

import dis
from collections.abc import Iterator
from functools import reduce
from typing import Any

from numba import types

from ..frozen import FrozenFunction
from ..signature import UNALIGNED, Array, Packed
from .emitter import Emitter, word
from .numba_internals import Value, cgutils

_MAX_ELEMENTS = 64


def constant_subscripts(
    function: FrozenFunction, arguments: tuple[Packed, ...]
) -> dict[int, set[int]]:
    """For each argument that is only ever read as `array[constant]`, those constants."""
    code = function.code
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    # A loop of the kernel's own may be waiting for another thread to change the element.
    loops = [range(step.argval, step.offset) for step in steps if "BACKWARD" in step.opname]
    found = {}
    for place, (name, packed) in enumerate(zip(code.co_varnames[1:], arguments, strict=False)):
        if not isinstance(packed, Array) or packed.ndim != 1 or packed.flags & UNALIGNED:
            continue
        subscripts = [
            None
            if any(step.offset in loop for loop in loops)
            else _subscript(function, name, *steps[at : at + 3])
            for at, step in enumerate(steps)
            if name in _variables_of(step)
        ]
        if subscripts and None not in subscripts and packed.dtype.names is None:
            found[place] = {each for each in subscripts if each is not None}
    return found


def _variables_of(step: dis.Instruction) -> tuple[str, ...]:
    if step.opcode not in (*dis.haslocal, *dis.hasfree):
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _subscript(function: FrozenFunction, name: str, *steps: dis.Instruction) -> int | None:
    """The constant, if these three instructions read `name[constant]`."""
    if len(steps) < 3 or any(step.is_jump_target for step in steps[1:]):
        return None
    load, key, read = steps
    *earlier, _ = _variables_of(load)
    if "LOAD_FAST" not in load.opname or load.opname.endswith("STORE_FAST") or name in earlier:
        return None
    value = {
        "LOAD_CONST": key.argval,
        "LOAD_SMALL_INT": key.argval,
        "LOAD_GLOBAL": function.globals.get(str(key.argval)),
        "LOAD_DEREF": function.closure.get(str(key.argval)),
    }.get(key.opname)
    is_read = read.opname == "BINARY_SUBSCR" or (read.opname, read.argrepr) == ("BINARY_OP", "[]")
    return value if is_read and type(value) is int and 0 <= value < _MAX_ELEMENTS else None


def hoist(
    emitter: Emitter, given: list[Value], subscripts: dict[int, set[int]], written: tuple[bool, ...]
) -> tuple[list[Value], Any]:
    """`given` with copies in place of such arrays, and whether those may be used."""
    builder, values = emitter.builder, list(given)
    arrays = [each for value in given for each in _arrays_in(emitter, value)]
    targets = [each for each, is_written in zip(arrays, written, strict=True) if is_written]
    apart: list[Any] = []
    for place, constants in subscripts.items():
        apart += (emitter.are_apart(given[place], target) for target in targets)
        kind, (data, (length,), (stride,)) = given[place].type, emitter.parts_of(given[place])
        size = emitter.size_of(kind.dtype)
        copy = emitter.scratch(emitter.context.get_data_type(kind.dtype), max(constants) + 1)
        for constant in sorted(constants):
            # The kernel may reach a subscript only for arrays that are long enough.
            with builder.if_then(builder.icmp_signed(">", length, word(constant)), likely=True):
                element = emitter.load(emitter.at(data, stride, constant), kind.dtype)
                emitter.store(emitter.at(copy, word(constant), size), kind.dtype, element)
        values[place] = Value(kind, emitter.array_at(kind, copy, [length], [word(size)]))
    return values, reduce(builder.and_, apart, cgutils.true_bit)


def _arrays_in(emitter: Emitter, value: Value) -> Iterator[Value]:
    if isinstance(value.type, types.Array):
        yield value
    elif isinstance(value.type, types.BaseTuple):
        for item in emitter.items(value):
            yield from _arrays_in(emitter, item)
