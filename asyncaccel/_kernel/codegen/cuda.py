"""The CUDA target: PTX from LLVM's own code generator, with NVIDIA's mathematical functions."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable
from contextlib import closing
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from ..._errors import CompileError
from ..cache import Artefact
from ..cuda_abi import Entries, Header
from ..spec import KernelSpec
from . import linking
from .compiler import Compiler
from .cuda_axes import AxisReduction, Scan
from .cuda_loops import Reduction, emit_entry
from .index_space import box_axes, box_intervals
from .loop import Body
from .maths import LIBM
from .numba_internals import (
    ADDRESS_PREFIX,
    ENVIRONMENT_PREFIX,
    PICKLE_PREFIX,
    REFERENCE_COUNTERS,
    global_compiler_lock,
)
from .proofs import Program

_TRIPLE = "nvptx64-nvidia-cuda"
#: The first that allows more than 4 KiB of parameters. A driver for CUDA 12.1 reads it.
_PTX_VERSION = "+ptx81"
#: Later GPUs run the PTX of the last, and have nothing more that we use.
_ARCHITECTURES = ((5, 0), (6, 0), (7, 0), (7, 5), (8, 0), (9, 0))
_PARAMETER_BYTES_BEFORE_VOLTA = 4096  # Later GPUs take more than a launch can pack.

#: These are calls to libdevice, whether they are named as in C or are intrinsics of LLVM's.
_IN_LIBDEVICE = {*LIBM[1], *LIBM[2], "exp10", "hypot", "ldexp", "log", "logb", "tgamma"}
_INSTRUCTIONS = ("ceil", "copysign", "fabs", "floor", "fma", "rint", "sqrt", "trunc")
_MATHEMATICAL = re.compile(r"llvm\.(?P<intrinsic>\w+)\.f(?P<bits>32|64)(\.i32)?|(?P<c>\w+)")
#: What the code generator can do besides. For anything else it would end the process.
_NATIVE = re.compile(
    r"llvm\.(nvvm|lifetime|assume|experimental\.noalias|mem(cpy|move|set)|abs|[su](min|max|cmp)"
    r"|[su](add|sub|mul)\.(with|sat)|fpto[su]i\.sat|fsh[lr]|ct(lz|tz|pop)|bswap|bitreverse|is\.fpclass"
    rf"|(min|max)num|fmuladd|nearbyint|round|roundeven|vector\.reduce|{'|'.join(_INSTRUCTIONS)})\b"
)


def compile_loop(
    spec: KernelSpec, capability: tuple[int, int], libdevice: Callable[[], bytes]
) -> Artefact:
    with global_compiler_lock, closing(Compiler(spec, is_for_gpu=True)) as compiler:
        body, program = Body(compiler), Program()
        failures = compiler.failures
        _check_parameters(body, capability)
        intervals = box_intervals(program, spec.extent, body.extent_word)
        proof = body.prove(program, intervals or [None] * body.axes)
        name = re.sub(r"\W|^(?=\d)", "_", spec.name, flags=re.ASCII)  # What profilers will show.
        checked = f"{name}_checked"
        proved = f"{name}_proved" if proof.steps or not body.totals else None
        along = spec.along
        loops = Reduction if along is None else Scan if along.is_scan else AxisReduction

        def emit(module: Any) -> None:
            emit_entry(body, loops, module, checked, None)
            if proved:
                emit_entry(body, loops, module, proved, proof)

        module, entries = body.linked(emit), [checked, *filter(None, [proved])]
        descriptions, unoptimised = _descriptions(module), module.clone()
        linking.simplify(module, entries, "sccp simplify_cfg")
        if needs := _needs_of_the_cpu(module):
            raise _refusal(compiler, unoptimised, needs)
        machine = _target_machine(capability)
        module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
        _link_libdevice(module, entries, libdevice)
        linking.optimise(module, machine, vectorises=False)
        ptx, portable = machine.emit_assembly(module), not compiler.uses_extensions

    def can_fail(entry: str) -> bool:
        """If so, it reads the address of the failure record."""
        return f"[{entry}_param_{Header._fields.index('record')}]" in ptx

    facts = Entries(
        *(checked, proved, proof.steps, can_fail(checked), can_fail(proved or checked)),
        *([axis[1] for axis in box_axes(spec.extent)], body.returns),
        *(failures, descriptions),
    )
    return Artefact(ptx.encode(), facts, portable)


@functools.cache
def _target_machine(capability: tuple[int, int]) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    known = max((each for each in _ARCHITECTURES if each <= capability), default=capability)
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(
        cpu="sm_{}{}".format(*known), features=_PTX_VERSION, opt=3, codemodel="small"
    )


def _check_parameters(body: Body, capability: tuple[int, int]) -> None:
    """The driver would only say that the PTX is invalid."""
    size = 8 * (len(Header._fields) + body.words)
    if capability < (7, 0) and size > _PARAMETER_BYTES_BEFORE_VOLTA:
        raise body.compiler.error(
            f"its arguments and extent take {size:,} bytes, and this GPU allows "
            f"{_PARAMETER_BYTES_BEFORE_VOLTA:,}; put scalars into an array"
        )


def _descriptions(module: Any) -> dict[int, bytes]:
    """Those of the exceptions that Numba's own functions may raise."""
    found = {}
    for variable in module.global_variables:
        if variable.name.startswith(PICKLE_PREFIX) and "sha1" not in variable.name:
            text = str(variable).encode().partition(b' c"')[2].partition(b'"')[0]
            pickled = re.sub(rb"\\(\\|..)", _unescaped, text)
            digest = hashlib.sha1(pickled, usedforsecurity=False).digest()
            found[int.from_bytes(digest[:8], "little", signed=True)] = pickled
    return found


def _unescaped(escape: re.Match[bytes]) -> bytes:
    """llvmlite gives a constant only as text, with two hexadecimal digits for most bytes."""
    return escape[1] if len(escape[1]) == 1 else bytes.fromhex(escape[1].decode())


def _in_libdevice(symbol: str) -> str | None:
    """Its name there, if that is where it must come from."""
    if not (match := _MATHEMATICAL.fullmatch(symbol)) or _NATIVE.match(symbol):
        return None
    name = match["c"] or match["intrinsic"] + "f" * (match["bits"] == "32")
    is_known = {name, name.removesuffix("f")} & {*_IN_LIBDEVICE, *_INSTRUCTIONS}
    return f"__nv_{name}" if is_known else None


def _needs_of_the_cpu(module: Any) -> set[str]:
    symbols = linking.declared_symbols(module)
    needs = {name for name in symbols if not (_NATIVE.match(name) or _in_libdevice(name))}
    host_only = (ADDRESS_PREFIX, ENVIRONMENT_PREFIX)
    needs |= {each.name for each in module.global_variables if each.name.startswith(host_only)}
    # LLVM's remainder is not exact on a GPU. Only Numba's code for NumPy's functions has one.
    return needs | {each.name for each in module.functions if " = frem " in str(each)}


def _refusal(compiler: Compiler, module: Any, needs: set[str]) -> CompileError:
    """Points at the first line with a call that leads to one of `needs`."""
    users = {each.name: set(re.findall(r'@"?([\w.$]+)', str(each))) for each in module.functions}
    ours = compiler.symbols
    while more := {name for name, used in users.items() if used & needs} - needs - ours:
        needs |= more
    needs -= set(REFERENCE_COUNTERS)  # Every function that has an array calls those.
    line = next((line for name, line in compiler.first_calls.items() if name in needs), None)
    return compiler.error(
        "this needs the host's memory or Python, so only the CPU can run it. On a GPU nothing can "
        "allocate or print: use an aa.local_array and loops, or assign to a row of an array",
        line,
    )


def _link_libdevice(module: Any, entries: list[str], libdevice: Callable[[], bytes]) -> None:
    """Several symbols may stand for one function, so each becomes a function that calls it."""
    forwarders = ir.Module()
    for function in list(module.functions):
        if function.is_declaration and (target := _in_libdevice(function.name)):
            types = [_SCALARS[str(kind)] for kind in function.global_value_type.elements]
            kind = ir.FunctionType(types[0], types[1:])
            function.name = f"asyncaccel.{function.name}"
            forwarder = ir.Function(forwarders, kind, function.name)
            builder = ir.IRBuilder(forwarder.append_basic_block())
            callee = forwarders.globals.get(target) or ir.Function(forwarders, kind, target)
            builder.ret(builder.call(callee, forwarder.args))
    if forwarders.functions:
        library = llvm.parse_bitcode(libdevice())
        for function in library.functions:
            if not function.is_declaration:
                function.linkage = "linkonce_odr"  # Only those that are called get linked.
        linking.link_in(module, llvm.parse_assembly(str(forwarders)), entries)
        linking.link_in(module, library, entries)


_SCALARS = {"double": ir.DoubleType(), "float": ir.FloatType(), "i32": ir.IntType(32)}
