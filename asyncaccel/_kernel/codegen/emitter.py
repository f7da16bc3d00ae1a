"""A thin layer over LLVM's IR builder: loops, calls to compiled functions, and packed values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import typeof
from numba.core import cgutils, types
from numba.np.numpy_support import from_dtype

from .. import signature
from ..signature import Array, Packed, Tuple
from .hints import Hint, attach

WORD = ir.IntType(64)
BYTE = ir.IntType(8)
ADDRESS = BYTE.as_pointer()


def word(value: int) -> Any:
    return WORD(value)


def extremum(builder: Any, which: str, dtype: Any, a: Any, b: Any) -> Any:
    """The "min" or "max" of two numbers; as in NumPy, a NaN wins."""
    order = "<" if which == "min" else ">"
    if isinstance(dtype, types.Float):
        better = builder.or_(builder.fcmp_ordered(order, b, a), builder.fcmp_unordered("uno", b, b))
    elif isinstance(dtype, types.Integer) and dtype.signed:
        better = builder.icmp_signed(order, b, a)
    else:
        better = builder.icmp_unsigned(order, b, a)
    return builder.select(better, b, a)


def numba_type(packed: Packed) -> Any:
    """The type that a packed value has in a kernel."""
    if isinstance(packed, Tuple):
        items = [numba_type(item) for item in packed.items]
        return types.BaseTuple.from_types(items, packed.kind if packed.fields else None)
    if isinstance(packed, Array):
        flags = packed.flags
        contiguous = "F" if flags & signature.F_CONTIGUOUS else "A"
        return types.Array(
            from_dtype(packed.dtype),
            packed.ndim,
            "C" if flags & signature.C_CONTIGUOUS else contiguous,
            readonly=bool(flags & signature.READ_ONLY),
            aligned=not flags & signature.UNALIGNED,
        )
    return types.none if packed.dtype is None else from_dtype(packed.dtype)


def array_at(
    context: Any, builder: Any, array_type: Any, address: Any, shape: list[Any], strides: list[Any]
) -> Any:
    """An array over memory that it does not own."""
    array = context.make_array(array_type)(context, builder)
    context.populate_array(
        array,
        data=builder.bitcast(address, array.data.type),
        shape=cgutils.pack_array(builder, shape, WORD),
        strides=cgutils.pack_array(builder, strides, WORD),
        itemsize=word(context.get_abi_sizeof(context.get_data_type(array_type.dtype))),
        meminfo=None,
    )
    return array._getvalue()


class Emitter:
    """Emits the body of one entry point. `on_error` emits the response to a failed call."""

    def __init__(self, context: Any, builder: Any, on_error: Callable[[Any], None]) -> None:
        self.context = context
        self.builder = builder
        self.libraries: list[Any] = []
        self._on_error = on_error

    def call(self, compiled: Any, *args: Any, defaults: tuple[Any, ...] = ()) -> Any:
        """Call a function that Numba compiled, with `defaults` for its last parameters."""
        constants = [
            self.context.get_constant_generic(self.builder, typeof(value), value)
            for value in defaults
        ]
        status, result = self.context.call_internal_no_propagate(
            self.builder, compiled.fndesc, compiled.signature, [*args, *constants]
        )
        with self.builder.if_then(status.is_error, likely=False):
            self._on_error(status)
        self.libraries.append(compiled.library)
        return result

    @contextlib.contextmanager
    def loop(
        self, start: Any, stop: Any, step: Any = None, *, hint: Hint | None = None
    ) -> Iterator[Any]:
        """Count upwards."""
        builder, before = self.builder, self.builder.block
        test, body, after = (builder.append_basic_block(name) for name in ("for", "do", "done"))
        builder.branch(test)
        builder.position_at_end(test)
        counter = builder.phi(WORD)
        counter.add_incoming(start, before)
        builder.cbranch(builder.icmp_signed("<", counter, stop), body, after)
        builder.position_at_end(body)
        yield counter
        counter.add_incoming(self.add(counter, word(1) if step is None else step), builder.block)
        back = builder.branch(test)
        if hint is not None:
            attach(hint, back)
        builder.position_at_end(after)

    def add(self, a: Any, b: Any) -> Any:
        """Add indices, which are known not to overflow."""
        return self.builder.add(a, b, flags=["nsw"])

    def least(self, a: Any, b: Any) -> Any:
        return extremum(self.builder, "min", types.int64, a, b)

    def equal(self, a: Any, b: int) -> Any:
        return self.builder.icmp_signed("==", a, a.type(int(b)))

    def variable(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, value)

    def scratch(self, element: Any, count: int = 1, align: int | None = None) -> Any:
        """The address of uninitialised stack memory."""
        memory = cgutils.alloca_once(self.builder, ir.ArrayType(element, count))
        memory.align = align
        return self.builder.bitcast(memory, ADDRESS)

    def at(self, address: Any, index: Any, stride: int = 1) -> Any:
        """The address `index * stride` bytes further on."""
        offset = self.builder.mul(index, word(stride), flags=["nsw"])
        return self.builder.gep(address, [offset], inbounds=True)

    def pointer(self, address: Any, dtype: Any) -> Any:
        return self.builder.bitcast(address, self.context.get_data_type(dtype).as_pointer())

    def load(self, address: Any, dtype: Any) -> Any:
        return self.context.unpack_value(self.builder, dtype, self.pointer(address, dtype))

    def store(self, address: Any, dtype: Any, value: Any, *, aligned: bool = True) -> None:
        pointer = self.pointer(address, dtype)
        self.context.pack_value(self.builder, dtype, value, pointer, align=None if aligned else 1)

    def unravel(self, position: Any, sizes: list[Any]) -> list[Any]:
        """The coordinates of a flat position in a box, last axis fastest."""
        coordinates: list[Any] = []
        for size in reversed(sizes[1:]):
            coordinates.insert(0, self.builder.urem(position, size))
            position = self.builder.udiv(position, size)
        return [position, *coordinates][: len(sizes)]

    def unpack(self, packed: Packed, words: Iterator[Any]) -> Any:
        """Rebuild a value from the next of `words`."""
        builder, kind = self.builder, numba_type(packed)
        if isinstance(packed, Tuple):
            items = [self.unpack(item, words) for item in packed.items]
            return self.context.make_tuple(builder, kind, items)
        if isinstance(packed, Array):
            return array_at(self.context, builder, kind, *self.array_parts(packed, words))
        if packed.dtype is None:
            return self.context.get_dummy_value()
        # Through memory, so that every scalar type is read as the bytes that were packed.
        raw = self.scratch(WORD, packed.words)
        for place in range(packed.words):
            self.store(self.at(raw, word(place), 8), types.int64, next(words))
        return self.load(raw, kind)

    def array_parts(self, packed: Array, words: Iterator[Any]) -> tuple[Any, list[Any], list[Any]]:
        """The address, shape and strides in the next of `words`."""
        address = self.builder.inttoptr(next(words), ADDRESS)
        shape = [next(words) for _ in range(packed.ndim)]
        return address, shape, [next(words) for _ in range(packed.ndim)]
