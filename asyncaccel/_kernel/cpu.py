"""Machine code for the CPU: fetched or compiled, loaded, and its errors turned into exceptions.

Loading needs LLVM but not Numba, unless the code calls into Numba's runtime.
"""

from __future__ import annotations

import ctypes
import pickle
from typing import Any

from .._errors import CompileError
from .._task.failure import add_note
from . import cache
from .cpu_abi import NO_DETAILS, foreign_symbols, host_processor, target_machine, unknown_symbols
from .signature import parse
from .spec import KernelSpec, ReductionLayout

_loaded: dict[str, Library] = {}


class _Raised(ctypes.Structure):
    """What an error word points at: Numba's description of an exception."""

    _fields_ = (
        ("pickled", ctypes.c_void_p),
        ("pickled_bytes", ctypes.c_int32),
        ("run_time_values", ctypes.c_void_p),
        ("unwrap", ctypes.c_void_p),
        ("run_time_count", ctypes.c_int32),
    )


class Library:
    """Object code in executable memory, which stays there as long as this object lives."""

    def __init__(self, artefact: cache.Artefact) -> None:
        import llvmlite.binding as llvm

        self.facts = artefact.facts
        if foreign := foreign_symbols(self.facts["symbols"]):
            from .codegen.cpu import start_runtime

            start_runtime()
            if missing := unknown_symbols(foreign):
                raise CompileError(
                    f"a cached kernel calls {', '.join(missing)}, which this process lacks; "
                    "delete the folder of the cache, so that it is compiled afresh"
                )
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(artefact.code))
        self._engine.finalize_object()
        if self.facts["environments"]:
            from .codegen.cpu import ENVIRONMENT

            for name in self.facts["environments"]:
                slot = ctypes.c_void_p.from_address(self._engine.get_global_value_address(name))
                slot.value = id(ENVIRONMENT)

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))


class CpuCode:
    """The entry points of one kernel, for one kind of extent and one set of argument types.

    The packed words are: for a reduction its destination, then the extent, then the arguments.
    `hidden_params` is the signature of what precedes the arguments. A destination is either `out`
    or, as an int, the address of one `reduction.record`. Building this may compile, which is slow.
    """

    def __init__(self, spec: KernelSpec, hidden_params: tuple[Any, ...]) -> None:
        self._spec = spec
        self.library = _library(spec, hidden_params)
        self.chunk = self.library.address("chunk")
        self.merge = 0
        self.reduction: ReductionLayout | None = None
        if spec.ops is not None:
            self.merge = self.library.address("merge")
            self.reduction = ReductionLayout.of(spec, *self.library.facts["returns"])

    def exception(self, word: int) -> BaseException:
        """The exception for an error word. Reading a word frees it, so read each only once."""
        if word == NO_DETAILS:
            return RuntimeError(f"kernel {self._spec.name!r} failed inside Numba's runtime")
        raised = _Raised.from_address(word)
        kind, args, place = pickle.loads(ctypes.string_at(raised.pickled, raised.pickled_bytes))
        if raised.run_time_count:
            from .codegen.cpu import fill_in_arguments, free

            args = fill_in_arguments(args, raised.unwrap, raised.run_time_values)
            free(word)
        if kind is None:
            return RuntimeError(f"kernel {self._spec.name!r} has a bare `raise`")
        # A class of `__main__` is pickled by value, and would come back as a mere lookalike.
        kind = self._spec.exceptions.get((kind.__module__, kind.__qualname__), kind)
        try:
            error: BaseException = kind(*args)
        except Exception as unbuildable:
            error = unbuildable
        if place is None:
            add_note(error, f"Raised in kernel {self._spec.name!r}")
        else:
            add_note(error, 'Raised in {}, file "{}", line {}'.format(*place))
        return error

    def run_here(self, words: bytes, count: int) -> None:
        """Run indices 0 to `count` of a plain launch on this thread, without the GIL."""
        word, pointer = ctypes.c_int64, ctypes.c_void_p
        chunk = ctypes.CFUNCTYPE(word, pointer, word, word, pointer)(self.chunk)
        aligned = (word * (len(words) // 8)).from_buffer_copy(words)
        if error := chunk(aligned, 0, count, None):
            raise self.exception(error)


def _library(spec: KernelSpec, hidden_params: tuple[Any, ...]) -> Library:
    packed = parse(hidden_params)

    def build() -> cache.Artefact:
        from .codegen.cpu import compile_loop

        return compile_loop(spec, packed)

    key = cache.key_for(spec, packed, host_processor())
    if key in _loaded:
        return _loaded[key]
    artefact = cache.fetch(key, build)
    library = Library(artefact)
    if key is None or not artefact.portable:
        return library
    return _loaded.setdefault(key, library)
