"""Machine code for the CPU: fetched or compiled, loaded, and its errors turned into exceptions.

Loading needs LLVM but not Numba, unless the code calls into Numba's runtime.
"""

from __future__ import annotations

import ctypes
from weakref import WeakValueDictionary

from .._errors import CompileError
from .._native import RECORD_WORDS
from .._task.progress_thread import progress_thread
from . import cache
from .cpu_abi import Facts, foreign_symbols, host_processor, target_machine, unknown_symbols
from .failures import CAUSE, FIRST_DETAIL, NUMBAS_CAUSE, Described, Record, unpickled
from .spec import KernelSpec, ReductionLayout

_loaded: WeakValueDictionary[str, Library] = WeakValueDictionary()


class _Raised(ctypes.Structure):
    """Numba's description of an exception."""

    _fields_ = (
        ("pickled", ctypes.c_void_p),
        ("pickled_bytes", ctypes.c_int32),
        ("run_time_values", ctypes.c_void_p),
        ("unwrap", ctypes.c_void_p),
        ("run_time_count", ctypes.c_int32),
    )


class Library:
    """Object code in executable memory, which stays there as long as this object lives."""

    _discard = progress_thread.deferred_frees.append

    def __init__(self, artefact: cache.Artefact) -> None:
        import llvmlite.binding as llvm

        self.facts: Facts = artefact.facts
        if foreign := foreign_symbols(self.facts.symbols):
            from .codegen.numba_internals import start_runtime

            start_runtime()
            if missing := unknown_symbols(foreign):
                raise CompileError(
                    f"a cached kernel calls {', '.join(missing)}, which this process lacks; "
                    "delete the folder of the cache, so that it is compiled afresh"
                )
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(artefact.code))
        self._engine.finalize_object()
        self._environments = []
        for name, constants in self.facts.environments.items():
            from .codegen.numba_internals import new_environment

            self._environments.append(new_environment(constants))
            slot = ctypes.c_void_p.from_address(self._engine.get_global_value_address(name))
            slot.value = id(self._environments[-1])

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))

    def __del__(self) -> None:
        # Unloading takes LLVM's lock, for which an event loop might wait as long as a compile.
        self._discard(vars(self).pop("_engine", None))


class CpuCode:
    """The entry points of one kernel, for one kind of extent and one set of argument types.

    A reduction's destination is either `out` or, as an int, the address of one `reduction.record`.
    Building this may compile, which is slow.
    """

    def __init__(self, spec: KernelSpec) -> None:
        self._classes = spec.source.exceptions
        self.library = _library(spec)
        self.chunk = self.library.address("chunk")
        self.merge = 0
        self.reduction: ReductionLayout | None = None
        if returns := self.library.facts.returns:
            self.merge = self.library.address("merge")
            self.reduction = ReductionLayout.of(spec, *returns)

    def exception(self, record: Record) -> BaseException:
        """Frees what the failure record refers to, so give each only once."""
        return self.library.facts.failures.exception(record, self._classes, _described)

    def release(self, record: Record) -> None:
        """Likewise, for a failure that nobody will hear of. It may be any kernel's."""
        if record[CAUSE] == NUMBAS_CAUSE and record[FIRST_DETAIL]:
            _described(record[FIRST_DETAIL])

    def run_here(self, words: bytes, count: int) -> None:
        """Run indices 0 to `count` of one of our own kernels on this thread, without the GIL."""
        word, pointer = ctypes.c_int64, ctypes.c_void_p
        chunk = ctypes.CFUNCTYPE(word, pointer, word, word, pointer)(self.chunk)
        aligned = (word * (len(words) // 8)).from_buffer_copy(words)
        if record := chunk(aligned, 0, count, None):
            raise self.exception((word * RECORD_WORDS).from_address(record)[:])


def _described(address: int) -> Described:
    raised = _Raised.from_address(address)
    kind, args = unpickled(ctypes.string_at(raised.pickled, raised.pickled_bytes))
    if raised.run_time_count:
        from .codegen.numba_internals import fill_in_arguments, free

        args = fill_in_arguments(args, raised.unwrap, raised.run_time_values)
        free(address)
    return kind, args


def _library(spec: KernelSpec) -> Library:
    def build() -> cache.Artefact:
        from .codegen.cpu import compile_loop

        return compile_loop(spec)

    key = cache.key_for(spec, host_processor())
    if key is not None and (library := _loaded.get(key)):
        return library
    artefact = cache.fetch(key, build)
    library = Library(artefact)
    if key is None or not artefact.portable:
        return library
    return _loaded.setdefault(key, library)
