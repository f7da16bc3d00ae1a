"""All that we use of Numba's private interface, which is why its version has an upper bound.

Numba reads the bytecode, infers types and lowers a function to LLVM IR. We step in at three points,
on copies of its contexts, so that a program's own use of Numba is not affected:

- Typing asks the `FrontEnd` about each call and operator first. That may answer with an
  `Operation`, a signature that brings its own code, which lowering then emits.
- The front end rewrites Numba's IR, before and after typing.
- Each function gets a last parameter, the *frame*, and tells its `Scope` when it raises.
"""

from __future__ import annotations

import copy
import ctypes
import functools
import inspect
import operator
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple, Protocol

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import config, types
from numba.core import (
    analysis,
    callconv,
    cgutils,
    codegen,
    compiler,
    imputils,
    ir_utils,
    lowering,
    serialize,
    typed_passes,
    untyped_passes,
)
from numba.core import ir as numba_ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.cpu import CPUContext
from numba.core.dispatcher import Dispatcher
from numba.core.environment import Environment, lookup_environment
from numba.core.errors import TypingError
from numba.core.registry import cpu_target
from numba.core.typing.templates import Signature
from numba.core.unsafe import eh
from numba.np.numpy_support import as_dtype, from_dtype

from . import hints

__all__ = [
    "TypingError",
    "as_dtype",
    "cgutils",
    "from_dtype",
    "global_compiler_lock",
    "imputils",
    "numba_ir",
]

#: Code that makes Python objects, as `print` does, has a variable for its *environment*.
ENVIRONMENT_PREFIX = "_ZN08NumbaEnv"
#: The prefixes of variables that hold an address in this process, and a pickled exception.
ADDRESS_PREFIX, PICKLE_PREFIX = "numba.dynamic.globals", ".const.pickledata"
ALLOCATORS = (
    *("NRT_MemInfo_alloc", "NRT_MemInfo_new", "NRT_Allocate"),
    *("numba_list_", "numba_dict_", "numba_set_"),
)
REFERENCE_COUNTERS = ("NRT_incref", "NRT_decref")

typing_context = cpu_target.typing_context
_NUMBAS_FOLDER = os.path.dirname(numba.__file__) + os.sep


class Value(NamedTuple):
    """A value in LLVM's IR, with its type in Numba's terms."""

    type: Any
    ir: Any


class Operation(Signature):  # type: ignore[misc]
    """`emit` takes the `Scope` and a `Value` for each operand, keywords last, and gives one."""

    def __init__(self, result: Any, emit: Callable[..., Value], may_write: bool = False) -> None:
        # With the operands' types, Numba might find an overload of its own to inline instead.
        super().__init__(result, (), None)
        self.emit, self.may_write = emit, may_write


class Scope(Protocol):
    """Emits our part of one function."""

    def enter(self, file: str, line: int, subject: Callable[[], str]) -> None:
        """The statement that comes next; `subject` gives the source of its first operand."""

    def note_raise(self, kind: type[BaseException] | None, args: tuple[Any, ...]) -> None: ...
    def note_numbas_failure(self, description: Any) -> None: ...
    def note_caught(self) -> None: ...
    def note_call(self, symbol: str) -> None: ...


class FrontEnd(Protocol):
    def resolve(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """A signature for a call or an operator; None leaves it to Numba."""

    def unify(self, first: Any, second: Any) -> Any:
        """The type of a variable that is given both; None leaves it to Numba."""

    def note_extension(self) -> None:
        """The code uses what another package, or the program, has added to Numba."""

    def callee(self, function: FunctionType) -> object:
        """What stands for a function that the kernel defines."""

    def rewrite(self, function: Function) -> None: ...
    def rewrite_typed(self, function: Function) -> None: ...
    def rewrite_last(self, function: Function) -> None: ...
    def convert(self, context: Any, builder: Any, value: Value, target: Any) -> Any:
        """The IR of a conversion; None leaves it to Numba."""

    def scope(self, context: Any, builder: Any, frame: Any, function: FunctionType) -> Scope: ...


class Compiled(NamedTuple):
    """The signature ends with the frame."""

    signature: Any
    descriptor: Any
    library: Library
    environment: Any


def compile_function(
    front: FrontEnd, function: FunctionType, args: Sequence[Any], checks: bool, fuses: bool
) -> Compiled:
    """Needs the compiler lock. `checks` is for Numba's own subscripts; `fuses` allows FMAs."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt = flags.forceinline = True
    flags.error_model, flags.boundscheck = "numpy", checks
    if fuses:
        flags.fastmath = {"contract"}
    library, args = Library(function.__name__), (*args, types.voidptr)
    pipeline = _Pipeline(typing_context, cpu_target.target_context, library, args, None, flags, {})
    pipeline.state.typingctx = _Typing(front)
    pipeline.state.metadata["front"] = front
    result = pipeline.compile_extra(function)
    return Compiled(result.signature, result.fndesc, library, result.environment)


def is_disabled() -> bool:
    return bool(config.DISABLE_JIT)


# ---- typing ----


class _Typing:
    """Numba's typing context, but for what the front end knows better."""

    def __init__(self, front: FrontEnd) -> None:
        self._front = front
        #: Whether a result may have depended on an operand's being a literal.
        self.saw_literal = False

    def __getattr__(self, name: str) -> Any:
        return getattr(typing_context, name)

    def resolve_function_type(self, function: Any, args: Sequence[Any], keywords: Any) -> Any:
        key = function.typing_key if isinstance(function, types.Function) else function
        if signature := self._front.resolve(key, args, dict(keywords)):
            has_literal = any(isinstance(arg, types.Literal) for arg in args)
            self.saw_literal |= has_literal and signature.return_type != types.int64
            return signature
        is_method = isinstance(function, types.BoundFunction)
        self._look_at([function.template] if is_method else getattr(function, "templates", ()))
        return typing_context.resolve_function_type(function, args, keywords)

    def resolve_setitem(self, target: Any, index: Any, value: Any) -> Any:
        return self.resolve_function_type(
            _function_type(operator.setitem), (target, index, value), {}
        )

    def resolve_getattr(self, owner: Any, name: str) -> Any:
        templates = typing_context._get_attribute_templates(types.unliteral(owner))
        self._look_at([each for each in templates if getattr(each, "_attr", None) == name])
        return typing_context.resolve_getattr(owner, name)

    def _look_at(self, templates: Sequence[Any]) -> None:
        for overload in filter(None, (getattr(each, "_overload_func", None) for each in templates)):
            if not inspect.getfile(inspect.unwrap(overload)).startswith(_NUMBAS_FOLDER):
                self._front.note_extension()

    def unify_pairs(self, first: Any, second: Any) -> Any:
        unified = self._front.unify(first, second)
        return unified or type(typing_context).unify_pairs(self, first, second)

    def unify_types(self, *several: Any) -> Any:
        return type(typing_context).unify_types(self, *several)


def _function_type(function: Any) -> Any:
    return typing_context.resolve_value_type(function)


def is_known(function: object) -> bool:
    """Whether Numba has a type for it."""
    return typing_context._lookup_global(function) is not None


def is_jitable(function: object) -> bool:
    """Whether it is a Python function that was marked with `register_jitable`."""
    if not isinstance(function, FunctionType):
        return False
    templates = getattr(typing_context._lookup_global(function), "templates", ())
    overloads = [getattr(template, "_overload_func", None) for template in templates]
    return any("register_jitable." in getattr(each, "__qualname__", "") for each in overloads)


def numbas_signature(function: Any, *args: Any) -> Any:
    """Raises a `TypingError` if Numba has none."""
    return _function_type(function).get_call_type(typing_context, args, {})


def call_numbas(context: Any, builder: Any, function: Any, *args: Value) -> Value:
    """Emit Numba's own code for a function or an operator."""
    signature = numbas_signature(function, *(arg.type for arg in args))
    pairs = zip(args, signature.args, strict=True)
    given = [context.cast(builder, arg.ir, arg.type, kind) for arg, kind in pairs]
    result = context.get_function(_function_type(function), signature)(builder, given)
    return Value(signature.return_type, context.get_dummy_value() if result is None else result)


# ---- Numba's IR ----


class Function:
    """A function in Numba's IR, to be rewritten."""

    def __init__(self, state: Any) -> None:
        self._state, self._ir = state, state.func_ir
        self.blocks = self._ir.blocks
        #: After typing: the type of each variable, by name, and the signature of each call.
        self.types, self.signatures = state.typemap, state.calltypes
        self.reindex()

    @property
    def catches(self) -> bool:
        """Whether it has a `try`."""
        values = (constant_in(getattr(each, "value", None)) for _, each in self.statements())
        return any(value is eh.mark_try_block for value in values)

    def reindex(self) -> None:
        self._ir._definitions = ir_utils.build_definitions(self.blocks)

    def statements(self) -> Iterator[tuple[Any, Any]]:
        """Each with its block, which may be changed meanwhile."""
        for block in self.blocks.values():
            for statement in list(block.body):
                yield block, statement

    def signature_of(self, node: Any) -> Any:
        """That of a call, an operator or an assignment to an item; otherwise None."""
        return self.signatures.get(node) if isinstance(node, numba_ir.Inst) else None

    def definition(self, variable: Any) -> Any:
        """The expression or constant that it was given; None if there may be several."""
        return ir_utils.guard(ir_utils.get_definition, self._ir, variable)

    def call(self, block: Any, before: Any, callee: object, args: Sequence[Any]) -> Any:
        """An expression that calls a constant, for use in `before`. A typed one is an Operation."""
        variable = self.temporary(block, before, types.none)
        constant = None if isinstance(callee, Operation) else callee
        load = numba_ir.Assign(numba_ir.Global("", constant, before.loc), variable, before.loc)
        block.body.insert(position(block, before), load)
        call = numba_ir.Expr.call(variable, tuple(args), (), before.loc)
        if isinstance(callee, Operation):
            self.signatures[call] = callee
        return call

    def temporary(self, block: Any, statement: Any, kind: Any) -> Any:
        variable = numba_ir.Var(block.scope, ir_utils.mk_unique_var("$ours"), statement.loc)
        if self.types is not None:
            self.types[variable.name] = kind
        return variable

    def live_before(self, block: Any, statement: Any) -> set[str]:
        """The variables whose present values may still be read."""
        graph, uses = analysis.compute_cfg_from_blocks, analysis.compute_use_defs(self.blocks)
        on_entry = analysis.compute_live_map(graph(self.blocks), self.blocks, *uses)
        live = set().union(*(on_entry[label] for label in block.terminator.get_targets()))
        for each in reversed(block.body[position(block, statement) :]):
            if isinstance(each, numba_ir.Assign):
                live.discard(each.target.name)
            live.update(names_read(each))
        return live

    def innermost_loops(self) -> list[tuple[int, int, set[int]]]:
        """For each that has one entry: the labels of that, of its header, and of all its blocks."""
        loops = list(analysis.compute_cfg_from_blocks(self.blocks).loops().values())
        return [
            (min(loop.entries), loop.header, set(loop.body))
            for loop in loops
            if len(loop.entries) == 1 and sum(other.header in loop.body for other in loops) == 1
        ]

    def copy_of(self, node: Any, signatures: dict[int, Any] | None = None) -> Any:
        """A statement or an expression, with its signature unless its id is in `signatures`."""
        if isinstance(node, numba_ir.Expr):
            other = numba_ir.Expr(node.op, node.loc, **node._kws)
        else:
            other = copy.copy(node)
        if isinstance(node, numba_ir.Assign) and isinstance(node.value, numba_ir.Expr):
            other.value = self.copy_of(node.value, signatures)
        if node in self.signatures:
            self.signatures[other] = (signatures or {}).get(id(node), self.signatures[node])
        return other

    def copy_blocks(self, labels: set[int], signatures: dict[int, Any]) -> dict[int, int]:
        """Gives the new labels. The copies share the variables, and jump to each other."""
        new = {label: number for number, label in enumerate(sorted(labels), max(self.blocks) + 1)}
        for label, number in new.items():
            block = self.blocks[number] = self.blocks[label].copy()
            block.body = [self.copy_of(statement, signatures) for statement in block.body]
            for field in ("target", "truebr", "falsebr"):
                if (target := getattr(block.terminator, field, None)) in new:
                    setattr(block.terminator, field, new[target])
        return new

    def refers_to_memory(self, name: str) -> bool:
        kind = self.types[name]
        model = self._state.targetctx.data_model_manager[kind]
        return isinstance(kind, types.Record) or bool(model.contains_nrt_meminfo())


def constant_in(definition: Any) -> Any:
    """The value of a global, a closure value or a literal; None for anything else."""
    is_constant = isinstance(definition, numba_ir.Global | numba_ir.FreeVar | numba_ir.Const)
    return definition.value if is_constant else None


def position(block: Any, statement: Any) -> int:
    """Statements that look alike are equal, so `index` would not do."""
    return next(k for k, each in enumerate(block.body) if each is statement)


def names_read(statement: Any) -> list[str]:
    read = statement.value if isinstance(statement, numba_ir.Assign) else statement
    if isinstance(read, numba_ir.Var):
        return [read.name]
    return [each.name for each in read.list_vars()] if isinstance(read, numba_ir.Inst) else []


def _pass(run: Callable[[Any], None]) -> type:
    def run_pass(self: Any, state: Any) -> bool:
        run(state)
        return True

    members = {"_name": f"asyncaccel{run.__name__}", "run_pass": run_pass}
    members["__init__"] = lambda self: FunctionPass.__init__(self)  # Numba declares it abstract.
    kind: type = register_pass(True, False)(type(run.__name__, (FunctionPass,), members))
    return kind


@_pass
def _add_frame(state: Any) -> None:
    state.func_ir.arg_count += 1
    state.func_ir.arg_names = (*state.func_ir.arg_names, "$frame")


@_pass
def _rewrite(state: Any) -> None:
    state.metadata["front"].rewrite(function := Function(state))
    function.reindex()


@_pass
def _adopt_inner_functions(state: Any) -> None:
    """Numba has made a dispatcher of each that it could not inline."""
    for _, statement in (function := Function(state)).statements():
        if isinstance(inner := constant_in(getattr(statement, "value", None)), Dispatcher):
            callee = state.metadata["front"].callee(inner.py_func)
            statement.value = numba_ir.Global(statement.value.name, callee, statement.loc)
    function.reindex()


@_pass
def _settle_types(state: Any) -> None:
    """After `k = 0`, Numba first takes `k` for that literal, even in a loop that changes it.

    What followed from that stays in the types of the expressions that use `k`. So infer them again,
    with the types of such variables as they turned out.
    """
    if state.typingctx.saw_literal:
        merged = (s for b in state.func_ir.blocks.values() for s in b.find_insts(numba_ir.Assign))
        names = [each.target.name for each in merged if getattr(each.value, "op", "") == "phi"]
        known = {n: state.typemap[n] for n in names if type(state.typemap[n]) is types.Integer}
        if known:
            state.locals = known
            typed_passes.NopythonTypeInference().run_pass(state)
    state.typingctx = typing_context


@_pass
def _rewrite_typed(state: Any) -> None:
    state.metadata["front"].rewrite_typed(function := Function(state))
    function.reindex()


@_pass
def _rewrite_last(state: Any) -> None:
    state.metadata["front"].rewrite_last(function := Function(state))
    function.reindex()


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        for ours, previous in (
            (_add_frame, untyped_passes.TranslateByteCode),
            # Before the passes that take a global for a constant.
            (_rewrite, untyped_passes.InlineClosureLikes),
            (_adopt_inner_functions, untyped_passes.MakeFunctionToJitFunction),
            (_settle_types, typed_passes.NopythonTypeInference),
            (_rewrite_typed, typed_passes.PreLowerStripPhis),
            (_rewrite_last, typed_passes.NopythonRewrites),
        ):
            manager.add_pass_after(ours, previous)
        manager.passes = [
            (_Lowering if kind is typed_passes.NativeLowering else kind, description)
            for kind, description in manager.passes
        ]
        manager.finalize()
        return [manager]


# ---- lowering ----


class _Context(CPUContext):  # type: ignore[misc]
    """Never constructed: `context_for` makes one of a copy."""

    front: FrontEnd

    @property
    def call_conv(self) -> Any:
        return _CallConvention(self)

    def cast(self, builder: Any, value: Any, source: Any, target: Any) -> Any:
        if (ours := self.front.convert(self, builder, Value(source, value), target)) is not None:
            return ours
        return super().cast(builder, value, source, target)

    def pack_value(
        self, builder: Any, kind: Any, value: Any, pointer: Any, align: Any = None
    ) -> None:
        if not isinstance(kind, types.Record):
            super().pack_value(builder, kind, value, pointer, align)
            return
        # Field by field: in a view such as `p[["x", "v"]]`, other fields lie in the gaps.
        for name in kind.fields:
            ends = [
                cgutils.pointer_add(builder, each, kind.offset(name)) for each in (pointer, value)
            ]
            cgutils.raw_memmove(builder, *ends, cgutils.intp_t(kind.dtype[name].itemsize), 1)

    def subtarget(self, **options: Any) -> Any:
        """For Numba's own functions, which it caches for the whole process."""
        plain = super().subtarget(**options)
        plain.__class__ = CPUContext
        del plain.front
        vars(plain).pop("nrt", None)
        return plain


def context_for(front: FrontEnd, like: Any = None) -> Any:
    context = copy.copy(like) if like else cpu_target.target_context.subtarget(enable_nrt=True)
    context.__class__, context.front = _Context, front
    vars(context).pop("nrt", None)  # If it was cached, it belongs to the original.
    return context


def without_checks(context: Any) -> Any:
    context = copy.copy(context)
    context.enable_boundscheck = False
    return context


class _CallConvention(callconv.CPUCallConv):  # type: ignore[misc]
    """The builder of one of our functions has the attribute `lowering`."""

    def return_user_exc(
        self, builder: Any, exc: Any, exc_args: Any = None, loc: Any = None, func_name: Any = None
    ) -> None:
        if hasattr(builder, "lowering"):
            builder.lowering.scope.note_raise(exc, exc_args or ())
            unwind(self.context, builder)
        else:
            super().return_user_exc(builder, exc, exc_args, loc, func_name)

    def set_dynamic_user_exc(self, builder: Any, *args: Any, **options: Any) -> None:
        super().set_dynamic_user_exc(builder, *args, **options)
        if hasattr(builder, "lowering"):
            description = builder.load(self._get_excinfo_argument(builder.function))
            builder.lowering.scope.note_numbas_failure(description)

    def return_status_propagate(self, builder: Any, status: Any) -> None:
        if hasattr(builder, "lowering"):
            builder.lowering.scope.note_numbas_failure(description_in(builder, status))
        super().return_status_propagate(builder, status)

    def check_try_status(self, builder: Any) -> Any:
        status = super().check_try_status(builder)
        if not hasattr(builder, "lowering"):
            return status
        # Numba counts the open `try`s at run time. Where a handler jumps back, as newer Pythons
        # have it, one is closed twice, and all later exceptions would pass for caught.
        return status._replace(in_try=ir.IntType(1)(hasattr(builder, "_in_try_block")))

    def unset_try_status(self, builder: Any) -> None:
        if hasattr(builder, "lowering"):
            builder.lowering.scope.note_caught()
        super().unset_try_status(builder)

    def _return_errcode_raw(self, builder: Any, code: Any) -> None:
        succeeded = code is callconv.RETCODE_OK or code is callconv.RETCODE_NONE
        if succeeded or not hasattr(builder, "lowering") or builder.lowering.generator_info:
            builder.ret(code)
        else:
            builder.lowering.leave_with(code)


def unwind(context: Any, builder: Any) -> None:
    """Go to the `except` block or the caller, once the failure has been reported."""
    if hasattr(builder, "_in_try_block") or builder.lowering.generator_info:
        callconv.CPUCallConv.return_user_exc(context.call_conv, builder, Exception)
    else:
        builder.lowering.leave_with(callconv.RETCODE_USEREXC)


def pass_on(context: Any, builder: Any, status: Any) -> None:
    """Likewise, for the failure of a call."""
    callconv.CPUCallConv.return_status_propagate(context.call_conv, builder, status)


def description_in(builder: Any, status: Any) -> Any:
    """The address of Numba's description of a failure; null if there is none."""
    return builder.select(status.is_user_exc, status.excinfoptr, status.excinfoptr.type(None))


def hash_in(builder: Any, description: Any) -> Any:
    """The first word of the SHA-1 of a constant description's pickle."""
    address = builder.extract_value(builder.load(description), callconv.HASH_BUF_IDX)
    return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)


def call_compiled(
    context: Any, builder: Any, function: Compiled, args: list[Any], on_error: Callable[[Any], None]
) -> Any:
    signature = function.signature
    status, result = context.call_internal_no_propagate(
        builder, function.descriptor, signature, args
    )
    with builder.if_then(status.is_error, likely=False):
        on_error(status)
    context.add_linking_libs([function.library])
    return imputils.fix_returning_optional(context, builder, signature, status, result)


class _Lower(lowering.Lower):  # type: ignore[misc]
    context: Any

    def init(self) -> None:
        super().init()
        self.context = context_for(self.metadata["front"], self.context)
        self._exit: Any = None
        # What may hold memory needs a place on the stack, where `post_lower` finds it.
        self._singly_assigned_vars -= set(filter(self._is_counted, self._singly_assigned_vars))

    def _is_counted(self, name: str) -> bool:
        return bool(self.context.data_model_manager[self.typeof(name)].contains_nrt_meminfo())

    def pre_lower(self) -> None:
        super().pre_lower()
        builder, function = self.builder, self.func_ir.func_id.func
        self.scope = self.metadata["front"].scope(self.context, builder, self.fnargs[-1], function)
        builder.lowering, call = self, builder.call

        def noted_call(callee: Any, *args: Any, **options: Any) -> Any:
            self.scope.note_call(getattr(callee, "name", ""))
            return call(callee, *args, **options)

        builder.call = noted_call

    def leave_with(self, code: Any) -> None:
        """Numba would return at once, and so leak what the function has allocated."""
        if self._exit is None:
            block = self.function.append_basic_block("raised")
            self._exit = ir.IRBuilder(block).phi(code.type)
        self._exit.add_incoming(code, self.builder.block)
        self.builder.branch(self._exit.parent)

    def post_lower(self) -> None:
        if self._exit is not None:
            self.builder.position_at_end(self._exit.parent)
            for name in filter(self._is_counted, self.varmap):
                self.decref(self.typeof(name), self.builder.load(self.varmap[name]))
            # A caller's `except` looks for an exception's description, so there must be one.
            self.call_conv.set_static_user_exc(self.builder, Exception)
            self.builder.ret(self._exit)
        super().post_lower()

    def lower_inst(self, inst: Any) -> None:
        self.scope.enter(inst.loc.filename, inst.loc.line, lambda: self._source_of(self._subject))
        super().lower_inst(inst)

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        operation = self.fndesc.calltypes.get(expr)
        if not isinstance(operation, Operation) or expr.op.endswith("getitem"):
            return super().lower_expr(resty, expr)
        if expr.op == "call":
            given = [*expr.args, expr.vararg, *(value for _, value in expr.kws)]
            return self._emit(resty, operation, given, spread=len(expr.args))
        given = [expr.lhs, expr.rhs] if expr.op.endswith("binop") else [expr.value]
        return self._emit(resty, operation, given)

    def lower_getitem(self, resty: Any, expr: Any, value: Any, index: Any, signature: Any) -> Any:
        if isinstance(signature, Operation):
            return self._emit(resty, signature, [value, index])
        return super().lower_getitem(resty, expr, value, index, signature)

    def lower_setitem(self, target: Any, index: Any, value: Any, signature: Any) -> Any:
        if isinstance(signature, Operation):
            return self._emit(types.none, signature, [target, index, value])
        return super().lower_setitem(target, index, value, signature)

    def _emit(self, resty: Any, operation: Operation, given: list[Any], spread: int = -1) -> Any:
        """The variable at `spread` is that of `*args`. Those that are None are absent."""
        operands: list[Value] = []
        self._subject = next(filter(None, given), None)
        for place, variable in enumerate(given):
            if variable is not None:
                value = Value(self.typeof(variable.name), self.loadvar(variable.name))
                operands += items_of(self.builder, value) if place == spread else [value]
        result = operation.emit(self.scope, *operands)
        return self.context.cast(self.builder, result.ir, result.type, resty)

    def _source_of(self, variable: Any) -> str:
        if not variable.is_temp:
            return str(variable.unversioned_name)
        definitions = self.func_ir._definitions.get(variable.name, ())
        is_merged = any(each != definitions[0] for each in definitions[1:])  # and no mere copy
        value: Any = definitions[0] if definitions and not is_merged else None
        if isinstance(value, numba_ir.Var):
            return self._source_of(value)
        match getattr(value, "op", None):
            case "getattr":
                return f"{self._source_of(value.value)}.{value.attr}"
            case "getitem" | "static_getitem":
                is_shown = isinstance(value.index, int | str)
                return f"{self._source_of(value.value)}[{repr(value.index) if is_shown else '...'}]"
            case "call":  # That is how a captured array is read.
                return str(constant_in(self.func_ir.get_definition(value.func)) or "the array")
        return value.name if isinstance(value, numba_ir.Global | numba_ir.FreeVar) else "the array"


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):  # type: ignore[misc]
    _name = "asyncaccel_lowering"
    lowering_class = _Lower


def value_of(helper: Any) -> Any:
    """The struct whose fields were set through one of Numba's helpers."""
    return helper._getvalue()


def items_of(builder: Any, value: Value) -> list[Value]:
    """Those of a tuple."""
    return list(map(Value, value.type, cgutils.unpack_tuple(builder, value.ir, len(value.type))))


# ---- linking ----


class Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Collects IR, and neither optimises nor loads it: that is done once, inside the loop."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)

    def add_ir_module(self, module: Any) -> None:
        hints.mark_python_loops(module)
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def linked(context: Any, emit: Callable[[Any], None]) -> Any:
    """The module that `emit` fills, parsed, with all the functions that it calls."""
    library, module = Library("loop"), context.create_module("loop")
    with context.push_code_library(library):
        emit(module)
    library.add_ir_module(module)
    library.finalize()
    return library._final_module


# ---- the runtime ----


def start_runtime() -> None:
    """Make the symbols of Numba's runtime known to LLVM."""
    with global_compiler_lock:
        typing_context.refresh()
        cpu_target.target_context.refresh()


def constants_of(environment: str) -> bytes:
    """The objects that code finds in the environment of this name, such as dtypes, as a pickle."""
    found = lookup_environment(environment)
    return bytes(serialize.dumps([] if found is None else found.consts))


def new_environment(constants: bytes) -> Any:
    environment = Environment({})
    environment.consts.extend(pickle.loads(constants))
    return environment


def fill_in_arguments(static: tuple[Any, ...], unwrap: int, values: int) -> tuple[Any, ...]:
    """An exception's arguments, with those that were computed at run time put in their places."""
    computed = iter(ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)(unwrap)(values))
    return tuple(next(computed) if isinstance(item, ir.Value) else item for item in static)


def free(address: int) -> None:
    """Give back memory that a kernel took from Numba's runtime."""
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(llvm.address_of_symbol("NRT_Free"))(address)


@functools.cache
def numba_cuda() -> Any:
    """What launching a `numba.cuda.jit` kernel needs of numba-cuda."""
    from numba.cuda import compile_ptx, extending
    from numba.cuda.compiler import compile_cuda
    from numba.cuda.core.compiler_lock import global_compiler_lock
    from numba.cuda.cudadrv import nvrtc, runtime

    return SimpleNamespace(
        compile_ptx=compile_ptx,
        compile_function=compile_cuda,
        intrinsic=extending._intrinsic(target="cuda"),
        lock=global_compiler_lock,
        toolkit_version=runtime.get_version,
        capabilities=nvrtc.get_supported_ccs,
    )
