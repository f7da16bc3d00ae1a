"""The front end of both targets: from frozen functions to LLVM IR that suits either."""

from __future__ import annotations

import inspect
import operator
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
from numba import types

from ..._errors import CompileError
from ..._native import Slot
from .. import language, random
from ..failures import Cause, FailureTables, Line
from ..frozen import FrozenFunction, Snapshot, rebuild_tuple
from ..signature import Packed
from ..spec import KernelSpec
from . import (
    arithmetic,
    atomics,
    diagnosis,
    fusion,
    local_arrays,
    maths,
    ranges,
    rewrites,
    rows,
    subscripts,
    versioning,
)
from . import numba_internals as numba
from .emitter import DryEmitter, Emitter
from .kernel_types import HALF, Builtin, BuiltinType, Callee, CapturedInt, numba_type
from .numba_internals import Compiled, Function, Operation, TypingError, Value

#: Emits an operation and gives its result, or gives None if it is not for such operands.
Rule = Callable[..., Value | None]
_RULES: dict[Any, Rule] = {**arithmetic.RULES, **maths.RULES, range: ranges.new_range}
_INTERPRET = "to run kernels as plain Python, set ASYNCACCEL_INTERPRET=1 and use a CPU queue"


class Compiler:
    """One compilation of a `KernelSpec`. Hold Numba's compiler lock until it is closed."""

    def __init__(self, spec: KernelSpec, *, is_for_gpu: bool) -> None:
        self.spec, self.is_for_gpu = spec, is_for_gpu
        if numba.is_disabled():
            raise self.error(f"NUMBA_DISABLE_JIT switches the compiler off; {_INTERPRET}")
        numba.start_runtime()
        self.context = numba.context_for(self)
        self.slot_types = list(map(self._type_of, spec.source.slots, spec.captured))
        self.failures = FailureTables()
        self.subscript_count = 0
        #: For each symbol that the user's functions call, the first line that does.
        self.first_calls: dict[str, Line] = {}
        #: It calls code that the cache's key does not cover.
        self.uses_extensions = False
        self.uses_half = False
        #: The numbers of words that failures put into their record.
        self.report_sizes: set[int] = set()
        #: Those of the user's own functions.
        self.symbols: set[str] = set()
        self._compiled: dict[tuple[FunctionType, tuple[Any, ...]], Compiled | CompileError] = {}
        self._thawed: dict[FrozenFunction, FunctionType] = {}
        self._operations: dict[tuple[Any, ...], Operation | None] = {}
        self._builtins: dict[Any, Builtin | Callee] = {
            language.local_array: Builtin("local_array", local_arrays.resolve),
            **{f: Builtin(f.__name__, partial(atomics.resolve, f)) for f in atomics.OPERATIONS},
            **{f: Builtin(f.__name__, partial(self._resolve_random, f)) for f in random.COMPILED},
        }
        for function in (*maths.RULES, *maths.WITH_KEYWORDS):
            if not numba.is_known(function):
                resolve = partial(self._resolve_ours, function)
                self._builtins[function] = Builtin(function.__name__, resolve)
        self._helpers = Snapshot()
        self._active: list[FunctionType] = []
        self._writers: set[FunctionType] = set()
        self._callee_failure: CompileError | None = None

    def _type_of(self, slot: Slot, packed: Packed) -> Any:
        try:
            return CapturedInt(slot.is_negative) if slot.kind is int else numba_type(packed)
        except Exception as error:
            name = self.spec.source.places[slot.number][1] or "a closure value"
            reason = f"it captures {name}, a {packed}, which it cannot compute with; convert that"
            raise self.error(reason) from error

    def close(self) -> None:
        """Numba's caches may still refer to it, and must not keep the kernel's code alive."""
        vars(self).clear()

    def compile(self, function: FunctionType, args: Sequence[Any]) -> Compiled:
        key = (function, tuple(args))
        if key not in self._compiled:
            self._active.append(function)
            is_users = not _is_ours(function)
            checks, fuses = is_users and self.spec.source.boundscheck, is_users and self.is_for_gpu
            try:
                self._compiled[key] = numba.compile_function(self, function, args, checks, fuses)
            except Exception as error:
                self._compiled[key] = self._explain(error, function)
            finally:
                self._active.pop()
        if isinstance(compiled := self._compiled[key], CompileError):
            raise compiled
        return compiled

    def compile_helper(self, function: Any, *args: Any) -> Compiled:
        """Compile one of this package's own `@function`s."""
        return self.compile(self.thaw_helper(function), args)

    def thaw_helper(self, function: Any) -> FunctionType:
        return self.thaw(self._helpers.function(function.py_func))

    def thaw(self, function: FrozenFunction) -> FunctionType:
        if function not in self._thawed:
            self._thawed[function] = thawed = function.thaw(self._translate)
            for name, value in thawed.__globals__.items():
                thawed.__globals__[name] = self._with_plain_items(value)
            for cell in thawed.__closure__ or ():
                with suppress(ValueError):  # It is empty.
                    cell.cell_contents = self._with_plain_items(cell.cell_contents)
        return self._thawed[function]

    def call(self, function: FunctionType, args: Sequence[Any], keywords: Any = ()) -> Operation:
        """Compile `function` for a call, which may leave out parameters that have defaults."""
        parameters = inspect.signature(function)

        def operands(emitter: Emitter, given: Sequence[Value]) -> list[Value]:
            named = dict(zip(keywords, given[len(args) :], strict=True))
            bound = parameters.bind(*given[: len(args)], **named).arguments
            return [
                bound[name] if name in bound else emitter.constant(parameter.default)
                for name, parameter in parameters.parameters.items()
            ]

        kinds, dry = [*args, *dict(keywords).values()], DryEmitter(self)
        try:
            passed = operands(dry, list(map(dry.anything, kinds)))
        except TypeError as error:
            raise diagnosis.misuse(f"{function.__name__}() {error}") from None
        compiled = self.compile(function, [types.unliteral(each.type) for each in passed])

        def emit(emitter: Emitter, *given: Value) -> Value:
            return emitter.call_with(compiled, *operands(emitter, given))

        return Operation(compiled.signature.return_type, emit, function in self._writers)

    def apply(self, emitter: Emitter, function: Any, *operands: Value) -> Value:
        """Emit what `function(*operands)` means in a kernel."""
        operation = self.resolve(function, [operand.type for operand in operands], {})
        if isinstance(operation, Operation):
            return operation.emit(emitter, *operands)
        return emitter.by_numba(function, *operands)

    def number_of(self, entry: Line | Cause) -> int:
        """Its number in the failure tables."""
        table: list[Any] = self.failures.lines if isinstance(entry, Line) else self.failures.causes
        if not table or repr(table[-1]) != repr(entry):  # By `repr`, as 1 equals 1.0.
            table.append(entry)
        return len(table)

    def error(self, reason: str, line: Line | None = None) -> CompileError:
        """An error that points at `line`; by default, at the top of the kernel."""
        return diagnosis.compile_error(
            self.spec, "CUDA" if self.is_for_gpu else "the CPU", reason, line
        )

    def _explain(self, error: Exception, function: FunctionType) -> CompileError:
        code = function.__code__
        number = diagnosis.failing_line(error, code) or code.co_firstlineno
        explained = self.error(
            diagnosis.reason(error), Line(code.co_name, code.co_filename, number)
        )
        if self._callee_failure is not None:
            # Numba buries a callee's failure in a list of rejected candidates.
            explained.args = (
                f"{self._callee_failure}\nCalled from {code.co_name}, line {number}.",
            )
        explained.__cause__ = error
        return explained

    def _translate(self, value: Any) -> Any:
        """What compiled code sees in place of a frozen value."""
        if isinstance(value, Slot) and value.number in self.spec.constants:
            value = self.spec.constants[value.number]
        if isinstance(value, FrozenFunction) and value not in self._builtins:
            thaw, checks = partial(self.thaw, value), self.spec.source.boundscheck
            self._builtins[value] = Callee(value.code.co_name, thaw, checks)
        if isinstance(value, FrozenFunction | FunctionType):
            return self._builtins.get(value, value)
        return np.float32(value) if isinstance(value, np.float16) else value

    def _with_plain_items(self, value: Any, is_item: bool = False) -> Any:
        """Numba would try to make function pointers of a tuple's callees."""
        if isinstance(value, tuple):
            return rebuild_tuple(value, [self._with_plain_items(item, True) for item in value])
        if not (is_item and isinstance(value, Callee)):
            return value
        return Builtin(repr(value), lambda *call: self._resolve_call(value.thaw(), *call))

    def _resolve_call(
        self, function: FunctionType, args: Sequence[Any], keywords: dict[str, Any]
    ) -> Operation:
        if function in self._active:
            raise diagnosis.misuse("kernels cannot use recursion; write a loop")
        try:
            operation = self.call(function, args, keywords)
        except CompileError as error:
            self._callee_failure = error
            raise TypingError(str(error)) from error
        self._callee_failure = None
        return operation

    def _resolve_random(self, function: Any, args: Sequence[Any], keywords: Any) -> Operation:
        kinds = [*args, *keywords.values()]
        if not all(isinstance(kind, types.Integer) for kind in kinds):
            raise diagnosis.misuse(
                f"aa.random.{function.__name__}(seed, index, draw=0) takes integers, not "
                f"{', '.join(map(str, kinds))}; make a tuple index into one, as in `i * n + j`"
            )
        helper = self.thaw_helper(random.COMPILED[function])
        return self.call(helper, [types.int64] * len(args), dict.fromkeys(keywords, types.int64))

    def _resolve_ours(self, function: Any, args: Sequence[Any], keywords: Any) -> Operation:
        if not isinstance(operation := self.resolve(function, args, keywords), Operation):
            raise diagnosis.misuse(f"{function.__name__} cannot take ({', '.join(map(str, args))})")
        return operation

    def operation(self, rule: Rule, args: Sequence[Any]) -> Operation | None:
        """What `rule` does with such operands. Emitting it once shows the type of its result."""
        key = (rule, *args)
        if key not in self._operations:
            dry = DryEmitter(self)
            try:
                result = rule(dry, *map(dry.anything, args))
            except CompileError as error:  # Of a helper, whose lines mean nothing to the user.
                raise diagnosis.misuse(
                    f"this call cannot take {', '.join(map(str, args))}"
                ) from error
            self._operations[key] = result and Operation(result.type, rule)  # type: ignore[arg-type]
        return self._operations[key]

    # The rest is for Numba: see `numba_internals.FrontEnd`.

    def resolve(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(function, BuiltinType):
            return function.builtin.resolve(args, keywords)
        if isinstance(function, types.Dispatcher):  # That of a `Callee`.
            return self._resolve_call(function.dispatcher.thaw(), args, keywords)
        if numba.is_jitable(function):
            return self._resolve_call(function, args, keywords)
        if function is operator.getitem or function is operator.setitem:
            return rows.resolve_store(function, args) or subscripts.resolve(function, args)
        if function in maths.WITH_KEYWORDS:
            return maths.resolve_with_keywords(self, function, args, keywords)
        if keywords:
            return None
        if isinstance(function, types.NumberClass) and function.instance_type == types.float16:
            return self.operation(arithmetic.round_to_half, args)
        rule = _RULES.get(function)
        return (rule and self.operation(rule, args)) or rows.resolve_operator(function, args)

    unify = staticmethod(arithmetic.unify)

    def convert(self, context: Any, builder: Any, value: Value, target: Any) -> Any:
        self.uses_half |= HALF in (value.type, target)
        return arithmetic.convert(context, builder, value, target)

    def note_extension(self) -> None:
        self.uses_extensions = True

    def callee(self, function: FunctionType) -> Callee:
        inner = Callee(function.__name__, lambda: function, self.spec.source.boundscheck)
        self._builtins[inner] = inner  # Its type refers to it only weakly.
        return inner

    def rewrite(self, function: Function) -> None:
        rewrites.refuse_debugging(function, _INTERPRET)
        if self.is_for_gpu and function.catches:
            raise diagnosis.misuse("only the CPU can catch an exception; test with `if` instead")
        rewrites.read_slots(function, self)
        rewrites.name_builtins(function, self._builtins)
        ranges.use_counters(function)

    def rewrite_typed(self, function: Function) -> None:
        if any(fusion.may_write(function, statement) for _, statement in function.statements()):
            self._writers.add(self._active[-1])
        fusion.fuse(function)
        rewrites.raise_by_record(function, self.is_for_gpu)
        local_arrays.check_lifetimes(function)

    def rewrite_last(self, function: Function) -> None:
        if not function.catches:  # Numba could no longer tell where its `try` blocks are.
            versioning.version_loops(function)

    def scope(self, context: Any, builder: Any, frame: Any, function: FunctionType) -> Emitter:
        name, is_ours = function.__name__, _is_ours(function)
        if not is_ours:
            self.symbols.add(builder.function.name)
        return Emitter(self, context, builder, frame, name=name, is_trusted=is_ours)


def _is_ours(function: FunctionType) -> bool:
    return function.__code__.co_filename.startswith(os.path.dirname(language.__file__) + os.sep)
