"""Steps that both targets take with a parsed module of LLVM IR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from ..cpu_abi import target_machine
from .emitter import ADDRESS
from .numba_internals import ALLOCATORS, ENVIRONMENT_PREFIX, REFERENCE_COUNTERS


def simplify(module: Any, entries: Sequence[str], further_passes: str = "") -> None:
    """Inline the kernel's functions into the entry points, and drop what those do not use."""
    _hide_all_but(module, entries)
    # SROA goes before inlining too, which then takes apart the structs of arrays and iterators.
    _run(module, "global_dead_code_eliminate sroa always_inliner sroa")
    # Arguments are not reference-counted, so code that allocates nothing has nothing to count.
    if not any(function.name.startswith(ALLOCATORS) for function in module.functions):
        empty = ir.Module()
        for name in REFERENCE_COUNTERS:
            function = ir.Function(empty, ir.FunctionType(ir.VoidType(), [ADDRESS]), name)
            function.attributes.add("alwaysinline")
            ir.IRBuilder(function.append_basic_block()).ret_void()
        for function in module.functions:
            if function.name in REFERENCE_COUNTERS and not function.is_declaration:
                function.linkage = "linkonce_odr"  # Gives way to the empty definition.
        link_in(module, llvm.parse_assembly(str(empty)), entries)
    _run(module, f"always_inliner {further_passes} global_dead_code_eliminate")


def link_in(module: Any, other: Any, entries: Sequence[str]) -> None:
    other.triple, other.data_layout = module.triple, module.data_layout
    module.link_in(other)
    _hide_all_but(module, entries)


def _hide_all_but(module: Any, entries: Sequence[str]) -> None:
    for function in module.functions:
        if not function.is_declaration and function.name not in entries:
            function.linkage = "internal"
    for variable in module.global_variables:
        if variable.name.startswith(ENVIRONMENT_PREFIX):
            variable.linkage = "linkonce_any"


def _run(module: Any, names: str) -> None:
    passes = llvm.create_new_module_pass_manager()
    for name in names.split():
        getattr(passes, f"add_{name}_pass")()
    options = llvm.create_pipeline_tuning_options()
    passes.run(module, llvm.create_pass_builder(target_machine(), options))


def optimise(module: Any, machine: Any, *, vectorises: bool) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = vectorises
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)


def declared_symbols(module: Any) -> list[str]:
    """What the module uses but does not define."""
    symbols = (*module.functions, *module.global_variables)
    return [symbol.name for symbol in symbols if symbol.is_declaration]
