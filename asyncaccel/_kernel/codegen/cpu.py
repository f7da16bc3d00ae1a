"""The CPU compiler: an object file with the `chunk` and `merge` functions that a worker calls."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils, codegen, compiler, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.environment import Environment
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from ..cache import Artefact
from ..cpu_abi import NO_DETAILS, foreign_symbols, target_machine, unknown_symbols
from ..signature import Packed
from ..spec import KernelSpec
from . import inner_loops, wraparound
from .compiler import Compiler
from .cpu_loops import emit_chunk, emit_merge
from .emitter import ADDRESS, WORD, Emitter, word
from .loop import Body, Loop

# Code that makes Python objects (to print, or for an exception) insists on having one of these.
ENVIRONMENT = Environment({})

_ENTRIES = ("chunk", "merge")
_ENVIRONMENT_PREFIX = "_ZN08NumbaEnv"
_ALLOCATES = re.compile(r"NRT_(MemInfo_(alloc|new)|Allocate)|numba_(list|dict|set)_")
_NO_COUNTING = """
define void @NRT_incref(ptr %owner) alwaysinline { ret void }
define void @NRT_decref(ptr %owner) alwaysinline { ret void }
"""


class _RawLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Collects IR, and neither optimises nor loads it: that is done once, inside the loop."""

    def add_ir_module(self, module: Any) -> None:
        inner_loops.mark_as_short(module)
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _CpuCompiler(Compiler):
    target = "the CPU"
    cgutils = cgutils

    def compile_python(self, function: FunctionType, argument_types: tuple[Any, ...]) -> Any:
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.nrt = flags.forceinline = True
        flags.error_model = "numpy"
        flags.boundscheck = self.spec.checked
        context = cpu_target.target_context
        return compiler.compile_extra(
            cpu_target.typing_context,
            context,
            function,
            argument_types,
            None,
            flags,
            {},
            library=_RawLibrary(context.codegen(), function.__name__),
            pipeline_class=inner_loops.Pipeline,
        )

    def intrinsic(self, definition: Callable[..., Any], **options: bool) -> Any:
        return intrinsic(target="cpu", **options)(definition)

    def atomic_float_add(self, builder: Any, pointer: Any, value: Any) -> Any:
        return builder.atomic_rmw("fadd", pointer, value, "monotonic")

    def atomic_target(self, builder: Any, pointer: Any) -> tuple[Any, Any]:
        return cgutils.false_bit, pointer


def compile_loop(spec: KernelSpec, hidden_params: tuple[Packed, ...]) -> Artefact:
    with global_compiler_lock:
        cpu = _CpuCompiler(spec)
        body = Body(cpu, hidden_params)
        machine = target_machine()
        module = _optimised(_link(body), machine)
        variables = [variable.name for variable in module.global_variables]
        symbols = _declared_symbols(module)
        if missing := unknown_symbols(foreign_symbols(symbols)):
            raise cpu.error(f"it calls {', '.join(missing)}, which cannot be linked into a kernel")
        facts = {
            **body.facts,
            "symbols": symbols,
            "environments": [name for name in variables if name.startswith(_ENVIRONMENT_PREFIX)],
        }
        portable = not any(name.startswith("numba.dynamic.globals") for name in variables)
        return Artefact(machine.emit_object(module), facts, portable)


def start_runtime() -> None:
    """Make the symbols of Numba's runtime known to LLVM."""
    with global_compiler_lock:
        cpu_target.target_context.refresh()


def fill_in_arguments(static: tuple[Any, ...], unwrap: int, values: int) -> tuple[Any, ...]:
    """An exception's arguments, with those that were computed at run time put in their places."""
    computed = iter(ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)(unwrap)(values))
    return tuple(next(computed) if isinstance(item, ir.Value) else item for item in static)


def free(address: int) -> None:
    """Give back memory that a kernel took from Numba's runtime."""
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(llvm.address_of_symbol("NRT_Free"))(address)


def _link(body: Body) -> Any:
    context = cpu_target.target_context
    library = _RawLibrary(context.codegen(), "loop")
    module = context.create_module("loop")
    emitters = (emit_chunk, emit_merge) if body.totals else (emit_chunk,)
    with context.push_code_library(library):
        for name, emit in zip(_ENTRIES, emitters, strict=False):
            function = _entry_body(module, name)
            emitter = _entry_emitter(context, function)
            packed, *rest = function.args
            words = (_read_word(emitter, packed, place) for place in range(body.words))
            emit(emitter, body, Loop(body, emitter, words), *rest)
            emitter.builder.ret(word(0))
            context.add_linking_libs(emitter.libraries)
    library.add_ir_module(module)
    library.finalize()
    return library._final_module


def _entry_body(module: Any, name: str) -> Any:
    """An empty function, and the entry point `name` that does nothing but call it.

    Inlining it folds away the packing of tuples and scalars, which would mislead `wraparound`.
    """
    kind = ir.FunctionType(WORD, [ADDRESS, WORD, WORD, ADDRESS])
    body, entry = ir.Function(module, kind, f"{name}.body"), ir.Function(module, kind, name)
    body.attributes.add("alwaysinline")
    builder = ir.IRBuilder(entry.append_basic_block("entry"))
    builder.ret(builder.call(body, entry.args))
    return body


def _read_word(emitter: Emitter, packed: Any, place: int) -> Any:
    value = emitter.load(emitter.at(packed, word(place), 8), types.int64)
    value.set_metadata("invariant.load", emitter.builder.module.add_metadata([]))
    return value


def _entry_emitter(context: Any, function: Any) -> Emitter:
    builder = ir.IRBuilder(function.append_basic_block("entry"))

    def return_error(status: Any) -> None:
        raised = builder.ptrtoint(status.excinfoptr, WORD)
        builder.ret(builder.select(status.is_user_exc, raised, word(NO_DETAILS)))

    return Emitter(context, builder, return_error)


def _optimised(module: Any, machine: Any) -> Any:
    _hide_internals(module)
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    # Before inlining too, which then takes apart the structs that hold arrays and iterators.
    passes.add_sroa_pass()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    module = llvm.parse_assembly(wraparound.rewrite(str(module)))
    # Arguments are not reference-counted, so code that allocates nothing has nothing to count.
    if not any(_ALLOCATES.match(function.name) for function in module.functions):
        _remove_reference_counting(module)
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = True
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


def _remove_reference_counting(module: Any) -> None:
    for function in module.functions:
        if function.name in ("NRT_incref", "NRT_decref"):
            function.linkage = "linkonce_odr"  # Gives way to the empty definition.
    empty = llvm.parse_assembly(_NO_COUNTING)
    empty.triple, empty.data_layout = module.triple, module.data_layout
    module.link_in(empty)
    _hide_internals(module)


def _hide_internals(module: Any) -> None:
    """Let LLVM drop whatever the entry points do not use."""
    for function in module.functions:
        if not function.is_declaration and function.name not in _ENTRIES:
            function.linkage = "internal"
    for variable in module.global_variables:
        if variable.name.startswith(_ENVIRONMENT_PREFIX):
            variable.linkage = "linkonce_any"


def _declared_symbols(module: Any) -> list[str]:
    """What the module uses but does not define."""
    return [
        symbol.name
        for symbol in (*module.functions, *module.global_variables)
        if symbol.is_declaration and not symbol.name.startswith("llvm.")
    ]
