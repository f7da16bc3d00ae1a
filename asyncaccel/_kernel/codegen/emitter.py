"""A layer over LLVM's IR builder: loops, memory, calls, and failing.

Every compiled function gets the address of one *frame* on the entry point's stack. That holds the
address of the failure record, the table of the subscripts that need no check, and the captured
values. Once all is inlined, LLVM takes it apart, and it costs nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir
from numba import typeof, types

from ..._native import Slot
from ..failures import LINE, MAX_DETAILS, NUMBAS_CAUSE, Cause, Line, Raised
from ..signature import Array, Packed, Tuple
from . import numba_internals as numba
from .hints import Hint, attach
from .kernel_types import numba_type
from .numba_internals import Compiled, Value, cgutils

if TYPE_CHECKING:
    from .compiler import Compiler

WORD = ir.IntType(64)
BYTE = ir.IntType(8)
ADDRESS = BYTE.as_pointer()
_GLOBAL_SPACE = 1
#: The frame's fields. The line is that of the user's call to one of our own functions.
_RECORD, _NODE, _LINE, _PROVED, _FIRST_SLOT = range(5)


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


def call_symbol(builder: Any, name: str, returns: Any, *args: Any, is_pure: bool = False) -> Any:
    """Call an intrinsic of LLVM's, or a function that is linked in later."""
    kind = ir.FunctionType(returns, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    if is_pure:
        function.attributes.add("readnone")
        function.attributes.add("nounwind")
    return builder.call(function, args)


def report_name(words: int) -> str:
    return f"asyncaccel.report.{words}"


class Builder:
    """What needs no more than Numba's context and LLVM's builder."""

    is_for_gpu = False

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    @contextlib.contextmanager
    def loop(
        self, start: Any, stop: Any, step: Any = None, *, hint: Hint = Hint.HOT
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
        attach(hint, builder.branch(test))
        builder.position_at_end(after)

    def add(self, a: Any, b: Any) -> Any:
        """Add indices, which are known not to overflow."""
        return self.builder.add(a, b, flags=["nsw"])

    def divide_up(self, a: Any, b: Any) -> Any:
        return self.builder.udiv(self.add(a, self.add(b, word(-1))), b)

    def least(self, a: Any, b: Any) -> Any:
        return extremum(self.builder, "min", types.int64, a, b)

    def greatest(self, a: Any, b: Any) -> Any:
        return extremum(self.builder, "max", types.int64, a, b)

    def equal(self, a: Any, b: int) -> Any:
        return self.builder.icmp_signed("==", a, a.type(int(b)))

    def cast(self, value: Value, kind: Any) -> Any:
        return self.context.cast(self.builder, value.ir, value.type, kind)

    def items(self, value: Value) -> list[Value]:
        return numba.items_of(self.builder, value)

    def make_tuple(self, items: Sequence[Value], kind: type | None = None) -> Value:
        of = types.BaseTuple.from_types([item.type for item in items], kind)
        return Value(of, self.context.make_tuple(self.builder, of, [item.ir for item in items]))

    def variable(self, value: Any) -> Any:
        memory = self.allocate(value.type)
        self.builder.store(value, memory)
        return memory

    def allocate(self, kind: Any, align: int | None = None) -> Any:
        """Uninitialised stack memory. Numba would clear it in a way that is slow to compile."""
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(kind)
        memory.align = align
        return memory

    def scratch(self, element: Any, count: int = 1, align: int | None = None) -> Any:
        return self.builder.bitcast(self.allocate(ir.ArrayType(element, count), align), ADDRESS)

    def clear(self, address: Any, element: Any, count: int) -> None:
        """A GPU would do a `memset` byte by byte."""
        first = self.builder.bitcast(address, element.as_pointer())
        with self.loop(word(0), word(count)) as k:
            self.builder.store(element(None), self.builder.gep(first, [k], inbounds=True))

    def address(self, number: Any) -> Any:
        """That of an array, from its word. A GPU's loads are quicker if it knows where to look."""
        if not self.is_for_gpu:
            return self.builder.inttoptr(number, ADDRESS)
        in_global = self.builder.inttoptr(number, BYTE.as_pointer(_GLOBAL_SPACE))
        return self.builder.addrspacecast(in_global, ADDRESS)

    def at(self, address: Any, index: Any, stride: int = 1) -> Any:
        """The address `index * stride` bytes further on."""
        offset = self.builder.mul(index, word(stride), flags=["nsw"])
        return self.builder.gep(address, [offset], inbounds=True)

    def pointer(self, address: Any, dtype: Any) -> Any:
        return self.builder.bitcast(address, self.context.get_data_type(dtype).as_pointer())

    def size_of(self, dtype: Any) -> int:
        return int(self.context.get_abi_sizeof(self.context.get_data_type(dtype)))

    def load(self, address: Any, dtype: Any, *, aligned: bool = True) -> Any:
        pointer = self.pointer(address, dtype)
        return self.context.unpack_value(self.builder, dtype, pointer, None if aligned else 1)

    def store(self, address: Any, dtype: Any, value: Any, *, aligned: bool = True) -> None:
        pointer = self.pointer(address, dtype)
        self.context.pack_value(self.builder, dtype, value, pointer, None if aligned else 1)

    def unravel(self, position: Any, sizes: list[Any]) -> list[Any]:
        """The coordinates of a flat position in a box, last axis fastest."""
        coordinates: list[Any] = []
        for size in reversed(sizes[1:]):
            coordinates.insert(0, self.builder.urem(position, size))
            position = self.builder.udiv(position, size)
        return [position, *coordinates][: len(sizes)]

    def array_at(self, kind: Any, address: Any, shape: list[Any], strides: list[Any]) -> Any:
        """An array over memory that it does not own."""
        array = self.context.make_array(kind)(self.context, self.builder)
        self.context.populate_array(
            array,
            data=self.builder.bitcast(address, array.data.type),
            shape=cgutils.pack_array(self.builder, shape, WORD),
            strides=cgutils.pack_array(self.builder, strides, WORD),
            itemsize=word(self.size_of(kind.dtype)),
            meminfo=None,
        )
        return numba.value_of(array)

    def parts_of(self, array: Value) -> tuple[Any, list[Any], list[Any]]:
        """Its address, shape and strides."""
        builder, model = self.builder, self.context.data_model_manager[array.type]
        data, *vectors = (model.get(builder, array.ir, n) for n in ("data", "shape", "strides"))
        shape, strides = (cgutils.unpack_tuple(builder, each) for each in vectors)
        return builder.bitcast(data, ADDRESS), shape, strides

    def bounds_of(self, array: Value) -> tuple[Any, Any]:
        """The address of an array's first byte, and of the one after its last, as words."""
        builder, (address, shape, strides) = self.builder, self.parts_of(array)
        low = builder.ptrtoint(address, WORD)
        high = builder.add(low, word(self.size_of(array.type.dtype)))
        for length, stride in zip(shape, strides, strict=True):
            reach = builder.mul(builder.sub(length, word(1)), stride)
            low = builder.add(low, self.least(reach, word(0)))
            high = builder.add(high, self.greatest(reach, word(0)))
        return low, high

    def are_apart(self, first: Value, second: Value) -> Any:
        """Whether one array ends before the other begins."""
        (a, b), (c, d) = self.bounds_of(first), self.bounds_of(second)
        builder = self.builder
        return builder.or_(builder.icmp_signed("<=", b, c), builder.icmp_signed("<=", d, a))

    def unpack(self, packed: Packed, words: Iterator[Any]) -> Any:
        """Rebuild a value from the next of `words`."""
        builder, kind = self.builder, numba_type(packed)
        if isinstance(packed, Tuple):
            items = [self.unpack(item, words) for item in packed.items]
            return self.context.make_tuple(builder, kind, items)
        if isinstance(packed, Array):
            return self.array_at(kind, *self.array_parts(packed, words))
        if packed.dtype is None:
            return self.context.get_dummy_value()
        # Through memory, so that every scalar type is read as the bytes that were packed.
        raw = self.scratch(WORD, packed.words)
        for place in range(packed.words):
            self.store(self.at(raw, word(place), 8), types.int64, next(words))
        return self.load(raw, kind)

    def array_parts(self, packed: Array, words: Iterator[Any]) -> tuple[Any, list[Any], list[Any]]:
        """The address, shape and strides in the next of `words`."""
        address = self.address(next(words))
        shape = [next(words) for _ in range(packed.ndim)]
        return address, shape, [next(words) for _ in range(packed.ndim)]


class Emitter(Builder):
    """Emits into one function. An entry point gives `on_error`, its response to a failed call.

    The functions of this package are `is_trusted`: their subscripts need no checks, so none may
    count from the end, and the line of a failure is that of the user's call.
    """

    def __init__(
        self,
        compiler: Compiler,
        context: Any,
        builder: Any,
        frame: Any = None,
        *,
        name: str = "",
        is_trusted: bool = False,
        on_error: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(context, builder)
        self.compiler, self.is_for_gpu, self.is_trusted = compiler, compiler.is_for_gpu, is_trusted
        code = compiler.spec.source.body.code
        self.line = Line(name or code.co_name, code.co_filename, code.co_firstlineno)
        #: Gives the source of the present operation's first operand.
        self.subject: Callable[[], str] = str
        self._on_error = on_error
        self._to_free: list[Any] = []
        slots = [context.get_value_type(kind) for kind in compiler.slot_types]
        layout = ir.LiteralStructType([WORD, WORD, WORD, ADDRESS, *slots])
        self._frame = (
            self.allocate(layout) if frame is None else builder.bitcast(frame, layout.as_pointer())
        )
        self._first_block = builder.block
        self._loaded: dict[int, Any] = {}

    # ---- the frame ----

    def _field(self, *path: int) -> Any:
        return cgutils.gep_inbounds(self.builder, self._frame, 0, *path)

    def capture(self, values: Sequence[Any]) -> None:
        for number, value in enumerate(values):
            self.builder.store(value, self._field(_FIRST_SLOT + number))

    def _read(self, field: int) -> Any:
        """A field of the frame. Only an entry point changes it, so other functions load it once."""
        if self._on_error is not None:
            return self.builder.load(self._field(field))
        if field not in self._loaded:
            with self.builder.goto_block(self._first_block):
                self._loaded[field] = self.builder.load(self._field(field))
        return self._loaded[field]

    def report_to(self, record: Any, node: Any) -> None:
        """Give the address of a blank failure record as a word, and the node that it is to name."""
        self.builder.store(record, self._field(_RECORD))
        self.builder.store(node, self._field(_NODE))

    def rely_on(self, table: Any) -> None:
        """For the calls that follow: a byte for each subscript, set if it needs no check."""
        self.builder.store(table, self._field(_PROVED))

    @property
    def proved_table(self) -> Any:
        return self._read(_PROVED)

    def constant(self, value: Any) -> Value:
        """A value of the source, with what this launch has in place of each `Slot`."""
        if isinstance(value, Slot):
            loaded = self.builder.load(self._field(_FIRST_SLOT + value.number))
            return Value(self.compiler.slot_types[value.number], loaded)
        if isinstance(value, tuple):
            named = type(value) if hasattr(value, "_fields") else None
            return self.make_tuple(list(map(self.constant, value)), named)
        if isinstance(value, np.float16):
            value = np.float32(value)
        kind = types.maybe_literal(value) or typeof(value)
        return Value(kind, self.context.get_constant_generic(self.builder, kind, value))

    # ---- calling ----

    def call(self, compiled: Compiled, *args: Any) -> Any:
        if not self.is_trusted:
            self.builder.store(self._line_number(), self._field(_LINE))
        frame = self.builder.bitcast(self._frame, ADDRESS)
        return numba.call_compiled(
            self.context, self.builder, compiled, [*args, frame], self._callee_failed
        )

    def call_with(self, compiled: Compiled, *args: Value) -> Value:
        given = map(self.cast, args, compiled.signature.args)
        return Value(compiled.signature.return_type, self.call(compiled, *given))

    def helper(self, function: Any, *args: Value) -> Value:
        """Call one of this package's own `@function`s."""
        kinds = (types.unliteral(arg.type) for arg in args)
        return self.call_with(self.compiler.compile_helper(function, *kinds), *args)

    def by_numba(self, function: Any, *args: Value) -> Value:
        """Numba's own code for an operation. Its subscripts must have been checked."""
        return numba.call_numbas(numba.without_checks(self.context), self.builder, function, *args)

    def owned(self, value: Value) -> Value:
        """An operation's result counts as a reference."""
        self.context.nrt.incref(self.builder, value.type, value.ir)
        return value

    @contextlib.contextmanager
    def freeing(self, memory: Any) -> Iterator[None]:
        """Give it back to `malloc` when the block ends, or fails."""
        self._to_free.append(memory)
        yield
        self._free([self._to_free.pop()])

    def _free(self, blocks: list[Any]) -> None:
        for memory in blocks:
            call_symbol(self.builder, "free", ir.VoidType(), memory)

    # ---- failing ----

    def fail_if(
        self, condition: Any, cause: Cause, details: Callable[[], list[Any]] = list
    ) -> None:
        with self.builder.if_then(condition, likely=False):
            self.fail(cause, details())

    def raise_if(self, condition: Any, kind: type[BaseException], message: str) -> None:
        self.fail_if(condition, Raised(kind.__module__, kind.__qualname__, (message,)))

    def fail(self, cause: Cause, details: list[Any]) -> None:
        """Ends the present block."""
        self._report(self.compiler.number_of(cause), details)
        self._free(self._to_free)
        numba.unwind(self.context, self.builder)

    def _line_number(self) -> Any:
        if self.is_trusted:
            return self.builder.load(self._field(_LINE))
        return word(self.compiler.number_of(self.line))

    def _report(self, cause: int, details: list[Any]) -> None:
        """The first report stands. `loop` defines the function, once for each number of words."""
        words = [self._line_number(), word(cause), self._read(_NODE), *details[:MAX_DETAILS]]
        self.compiler.report_sizes.add(len(words))
        call_symbol(
            self.builder, report_name(len(words)), ir.VoidType(), self._read(_RECORD), *words
        )

    def _callee_failed(self, status: Any) -> None:
        if not self.is_for_gpu:  # If Python failed, as in `print`, there is no report yet.
            self.note_numbas_failure(None)
        if self._on_error is None:
            self._free(self._to_free)
            numba.pass_on(self.context, self.builder, status)
        else:
            self._on_error()

    # The rest is for Numba's lowering: see `numba_internals.Scope`.

    def enter(self, file: str, line: int, subject: Callable[[], str]) -> None:
        self.line, self.subject = Line(self.line.function, file, line), subject

    def note_raise(self, kind: type[BaseException] | None, args: tuple[Any, ...]) -> None:
        if kind is None:
            kind, args = RuntimeError, ("a bare `raise` has nothing to raise in a kernel",)
        self._report(self.compiler.number_of(Raised(kind.__module__, kind.__qualname__, args)), [])

    def note_numbas_failure(self, description: Any) -> None:
        builder, detail = self.builder, word(0)
        if description is not None and self.is_for_gpu:
            # The host cannot read a GPU's address, so it looks the description up by its hash.
            detail = numba.hash_in(builder, description)
        elif description is not None:
            detail = builder.ptrtoint(description, WORD)
        self._report(NUMBAS_CAUSE, [detail])

    def note_caught(self) -> None:
        self.store(self.at(self.address(self._read(_RECORD)), word(LINE), 8), types.int64, word(0))

    def note_call(self, symbol: str) -> None:
        if not self.is_trusted:
            self.compiler.first_calls.setdefault(symbol, self.line)


class DryEmitter(Emitter):
    """Emits into a function that is thrown away, to find out the type of an operation's result."""

    def __init__(self, compiler: Compiler) -> None:
        context = compiler.context
        kind = ir.FunctionType(ir.VoidType(), ())
        block = ir.Function(context.create_module("dry"), kind, "dry").append_basic_block()
        super().__init__(compiler, context, ir.IRBuilder(block), on_error=lambda: None)

    def anything(self, kind: Any) -> Value:
        return Value(kind, self.context.get_constant_undef(kind))

    def cast(self, value: Value, kind: Any) -> Any:
        return self.anything(kind).ir

    def call(self, compiled: Compiled, *args: Any) -> Any:
        return self.anything(compiled.signature.return_type).ir

    def by_numba(self, function: Any, *args: Value) -> Value:
        return self.anything(numba.numbas_signature(function, *(a.type for a in args)).return_type)

    def owned(self, value: Value) -> Value:
        return value

    def fail_if(
        self, condition: Any, cause: Cause, details: Callable[[], list[Any]] = list
    ) -> None:
        pass
