"""The CPU target: an object file with the `chunk` and `merge` functions that a worker calls."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from llvmlite import ir
from numba import types

from ..._native import RECORD_WORDS
from ..cache import Artefact
from ..cpu_abi import (
    NO_MEMORY,
    Facts,
    foreign_symbols,
    host_processor,
    target_machine,
    unknown_symbols,
)
from ..spec import KernelSpec
from . import linking
from .compiler import Compiler
from .cpu_axes import AxisReduction, Scan
from .cpu_loops import WholeExtent, prove_rows
from .emitter import ADDRESS, WORD, Emitter, call_symbol, word
from .loop import Body, Loop
from .numba_internals import (
    ADDRESS_PREFIX,
    ENVIRONMENT_PREFIX,
    cgutils,
    constants_of,
    global_compiler_lock,
)


def compile_loop(spec: KernelSpec) -> Artefact:
    with global_compiler_lock, closing(Compiler(spec, is_for_gpu=False)) as compiler:
        body, machine = Body(compiler), target_machine()
        module = _optimised(body, machine)
        variables = [variable.name for variable in module.global_variables]
        symbols = [s for s in linking.declared_symbols(module) if not s.startswith("llvm.")]
        if missing := unknown_symbols(foreign_symbols(symbols)):
            raise compiler.error(
                f"it calls {', '.join(missing)}, which cannot be linked into a kernel"
            )
        triple, _, features = host_processor()
        # LLVM would call functions that the process may lack, and that would end it.
        if compiler.uses_half and not (triple.startswith("aarch64") or "+f16c" in features):
            raise compiler.error("this processor cannot convert float16; use float32 arrays")
        environments = {n: constants_of(n) for n in variables if n.startswith(ENVIRONMENT_PREFIX)}
        facts = Facts(symbols, environments, body.returns, compiler.failures)
        has_addresses = any(name.startswith(ADDRESS_PREFIX) for name in variables)
        portable = not (has_addresses or compiler.uses_extensions)
        return Artefact(machine.emit_object(module), facts, portable)


def _optimised(body: Body, machine: Any) -> Any:
    proof, along = prove_rows(body), body.spec.along
    loops = WholeExtent if along is None else Scan if along.is_scan else AxisReduction

    def emit(module: Any) -> None:
        emitter, loop, rest = _begin_entry(body, module, "chunk")
        loops(emitter, body, loop).emit_chunk(proof, *rest)
        emitter.builder.ret(word(0))
        if body.totals:
            emitter, loop, rest = _begin_entry(body, module, "merge")
            loops(emitter, body, loop).emit_merge(*rest)
            emitter.builder.ret(word(0))

    module = body.linked(emit)
    linking.simplify(module, ("chunk", "merge"))
    linking.optimise(module, machine, vectorises=True)
    return module


def _begin_entry(body: Body, module: Any, name: str) -> tuple[Emitter, Loop, list[Any]]:
    """Also gives the parameters that follow the words."""
    function = ir.Function(module, ir.FunctionType(WORD, [ADDRESS, WORD, WORD, ADDRESS]), name)
    builder = ir.IRBuilder(function.append_basic_block("entry"))
    failed = function.append_basic_block("failed")
    emitter = Emitter(
        body.compiler, body.compiler.context, builder, on_error=lambda: builder.branch(failed)
    )
    size, record = word(8 * RECORD_WORDS), emitter.scratch(WORD, RECORD_WORDS)
    emitter.report_to(builder.ptrtoint(record, WORD), word(0))
    emitter.note_caught()
    with builder.goto_block(failed):
        kept = call_symbol(builder, "malloc", ADDRESS, size)
        with builder.if_then(cgutils.is_null(builder, kept), likely=False):
            builder.ret(word(NO_MEMORY))
        cgutils.raw_memcpy(builder, kept, record, size, 1)
        builder.ret(builder.ptrtoint(kept, WORD))
    packed, *rest = function.args
    words = (_read_word(emitter, packed, place) for place in range(body.words))
    return emitter, Loop(body, emitter, words), rest


def _read_word(emitter: Emitter, packed: Any, place: int) -> Any:
    value = emitter.load(emitter.at(packed, word(place), 8), types.int64)
    value.set_metadata("invariant.load", emitter.builder.module.add_metadata([]))
    return value
