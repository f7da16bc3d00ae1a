"""The CUDA compiler, and the only module that knows numba-cuda.

An entry is a Python function of int64 words whose body is one intrinsic, in which the loop is
emitted. So nothing depends on how numba-cuda would lay out an array or a tuple.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba.core import types

from ..._errors import CompileError
from ..cache import Artefact
from ..cuda_abi import OUT_OF_BOUNDS, Header
from ..language import local_array
from ..signature import Packed
from ..spec import KernelSpec
from .compiler import Compiler, omitted
from .cuda_loops import emit_entry
from .emitter import ADDRESS, WORD, Emitter, numba_type
from .loop import Body, Loop

if find_spec("numba_cuda") is None:  # `numba.cuda` would be Numba's older, built-in target.
    raise CompileError(
        "compiling a Python kernel for CUDA needs numba-cuda; "
        "install asyncaccel with its cuda12 or cuda13 extra"
    )

from numba.cuda import cgutils, compile_ptx, extending, nvvmutils
from numba.cuda.compiler import compile_cuda
from numba.cuda.core.callconv import CUDACallConv
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import nvrtc, runtime
from numba.cuda.target import CUDATargetContext

_CONSTANT_BYTES = 1 << 16
_PARAMETER_BYTES_BEFORE_VOLTA = 4096  # Later GPUs take more than a launch can pack.

# Emits the body of an entry, given the context, the builder and the words.
_EmitEntry = Callable[[Any, Any, list[Any]], Emitter]


class _CudaCompiler(Compiler):
    target = "CUDA"
    cgutils = cgutils

    def __init__(self, spec: KernelSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec)
        if runtime.get_version() < (13, 0):  # Beyond 9.0, it refuses to add floats atomically.
            capability = min(capability, (9, 0))
        # A GPU that is newer than the toolkit runs the PTX of an older one.
        not_newer = [known for known in nvrtc.get_supported_ccs() if known <= capability]
        self._capability = max(not_newer, default=capability)

    def compile_python(self, function: FunctionType, argument_types: tuple[Any, ...]) -> Any:
        return compile_cuda(function, None, argument_types, forceinline=True, cc=self._capability)

    def intrinsic(self, definition: Callable[..., Any], **options: bool) -> Any:
        return extending._intrinsic(target="cuda", **options)(definition)

    def atomic_float_add(self, builder: Any, pointer: Any, value: Any) -> Any:
        if isinstance(value.type, ir.FloatType):
            add = nvvmutils.declare_atomic_add_float32(builder.module)
        else:
            add = nvvmutils.declare_atomic_add_float64(builder.module)
        return builder.call(add, (pointer, value))

    def atomic_target(self, builder: Any, pointer: Any) -> tuple[Any, Any]:
        """PTX defines `atom` for global and shared memory, but not for that of a `local_array`."""
        kind = ir.FunctionType(ir.IntType(1), [ADDRESS])
        test = cgutils.get_or_insert_function(builder.module, kind, "llvm.nvvm.isspacep.local")
        is_local = builder.call(test, [builder.bitcast(pointer, ADDRESS)])
        if local_array in self._callables:
            # Hide where it points, or NVVM warns of an atomic that the test keeps from running.
            copy = ir.FunctionType(pointer.type, [pointer.type])
            pointer = builder.asm(copy, "mov.b64 $0, $1;", "=l,l", [pointer], side_effect=False)
        return is_local, pointer

    def entry(
        self, word_count: int, emit: _EmitEntry, facts: dict[str, Any], launch_bounds: Any = None
    ) -> Artefact:
        """The PTX of a kernel that takes `word_count` words, and whose body `emit` provides."""
        self._check_parameters(word_count)
        failures: list[CompileError] = []  # Kept aside, as numba-cuda rewraps what it catches.

        def definition(typing_context: Any, words: Any) -> Any:
            def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
                try:
                    emitter = emit(context, builder, cgutils.unpack_tuple(builder, args[0]))
                except CompileError as error:
                    failures.append(error)
                    raise
                context.add_linking_libs(emitter.libraries)
                return context.get_dummy_value()

            return types.none(words), lower

        entry = _function_of_words(self.spec.name, word_count, self.intrinsic(definition))
        try:
            ptx, _ = compile_ptx(
                entry, (types.int64,) * word_count, cc=self._capability, launch_bounds=launch_bounds
            )
        except Exception as error:
            raise failures[0] if failures else self.error(str(error)) from error
        self._check_constants(ptx)
        name = re.search(r"\.entry\s+([\w$]+)", ptx)
        assert name is not None
        return Artefact(ptx.encode(), {**facts, "entry": name[1]})

    # Beyond these two limits, the driver would only say that the PTX is invalid.

    def _check_parameters(self, word_count: int) -> None:
        if self._capability < (7, 0) and 8 * word_count > _PARAMETER_BYTES_BEFORE_VOLTA:
            raise self.error(
                f"its arguments and extent take {8 * word_count:,} bytes, and this GPU allows "
                f"{_PARAMETER_BYTES_BEFORE_VOLTA:,}; put scalars into an array"
            )

    def _check_constants(self, ptx: str) -> None:
        size = sum(map(int, re.findall(r"^\.const .*?\[(\d+)\]", ptx, re.MULTILINE)))
        if size > _CONSTANT_BYTES:
            raise self.error(
                f"its global arrays take {size:,} bytes, and a GPU has {_CONSTANT_BYTES:,} for "
                "constants; pass them as arguments"
            )


def _function_of_words(name: str, count: int, body: Any) -> Any:
    """A Python function that hands its `count` parameters to `body` as one tuple."""
    parameters = "".join(f"w{place}, " for place in range(count))
    namespace = {"__name__": "asyncaccel", "body": body}
    exec(f"def entry({parameters}): body(({parameters}))", namespace)
    entry = namespace["entry"]
    entry.__qualname__ = re.sub(r"\W", "_", name)  # What profilers will show.
    return entry


def compile_loop(
    spec: KernelSpec, hidden_params: tuple[Packed, ...], capability: tuple[int, int]
) -> Artefact:
    """Compile an `@aa.kernel` with the loop over its extent."""
    with global_compiler_lock, _like_the_cpu(spec.checked):
        cuda = _CudaCompiler(spec, capability)
        body = Body(cuda, hidden_params)
        header_words = len(Header._fields)

        def emit(context: Any, builder: Any, words: list[Any]) -> Emitter:
            header = Header(*words[:header_words])

            def report(status: Any) -> None:
                # The thread carries on, since the rest of its block may wait for it at a barrier.
                if spec.checked:
                    target = builder.inttoptr(header.status, WORD.as_pointer())
                    builder.store(builder.sext(status.code, WORD), target)

            emitter = Emitter(context, builder, report)
            emit_entry(emitter, body, Loop(body, emitter, iter(words[header_words:])), header)
            return emitter

        return cuda.entry(header_words + body.words, emit, body.facts)


def compile_native(spec: KernelSpec, capability: tuple[int, int], launch_bounds: Any) -> Artefact:
    """Compile a kernel that finds its own index."""
    with global_compiler_lock:
        cuda = _CudaCompiler(spec, capability)
        compiled = cuda.compile(spec.body, tuple(map(numba_type, spec.arguments)))

        def emit(context: Any, builder: Any, words: list[Any]) -> Emitter:
            emitter, rest = Emitter(context, builder, lambda status: None), iter(words)
            arguments = [emitter.unpack(packed, rest) for packed in spec.arguments]
            emitter.call(compiled, *arguments, defaults=omitted(spec.body, len(arguments)))
            return emitter

        return cuda.entry(sum(packed.words for packed in spec.arguments), emit, {}, launch_bounds)


@contextlib.contextmanager
def _like_the_cpu(checked: bool) -> Iterator[None]:
    """Patch two gaps in numba-cuda for one compile. The compiler lock hides that from others.

    It has bounds checks but no way to ask for them, and rejects a `raise` with run-time values.
    """

    def check_bounds(context: Any, builder: Any, index: Any, size: Any, axis: Any = None) -> None:
        with builder.if_then(builder.icmp_unsigned(">=", index, size), likely=False):
            builder.ret(ir.IntType(32)(OUT_OF_BOUNDS))

    def raise_without_values(self: Any, builder: Any, kind: Any, *args: Any, **kwargs: Any) -> None:
        self.return_user_exc(builder, kind)

    patches: list[tuple[Any, str, Any]] = [
        (CUDACallConv, "return_dynamic_user_exc", raise_without_values)
    ]
    if checked:
        patches += [
            (CUDATargetContext, "enable_boundscheck", True),
            (cgutils, "do_boundscheck", check_bounds),
        ]
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in patches:
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, replacement)
        yield
