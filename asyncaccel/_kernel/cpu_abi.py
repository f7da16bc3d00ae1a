"""What the CPU compiler and the loader agree on: the target, the symbols and the facts."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from .failures import FailureTables

#: The error word for a failure that found no memory for its record, as in runtime.h.
NO_MEMORY = -(2**63) + 1

#: The runtime rounds the size of each chunk's partial result up to this, a cache line.
PARTIAL_ALIGNMENT = 64
#: The totals of a tile fit in the nearest cache, beside the rows that stream through it.
_TILE_BYTES = 16384


class Split(NamedTuple):
    """How a scan, or a reduction along an axis, is divided among threads."""

    #: The positions of a phase.
    blocks: int
    #: The pieces that the axis is cut into; and for a reduction, the results in a tile.
    segments: int = 1
    width: int = 1


def tile_capacity(record_size: int) -> int:
    return max(1, _TILE_BYTES // record_size)


class Facts(NamedTuple):
    """What the loader must know of an object file."""

    #: Those that it uses but does not define.
    symbols: list[str]
    #: The variables that need an environment of Numba's, and the pickled constants of each.
    environments: dict[str, bytes]
    #: For a reduction: the dtypes that the kernel returns, and whether as a tuple.
    returns: tuple[list[str], bool] | None
    failures: FailureTables


def foreign_symbols(symbols: list[str]) -> list[str]:
    """Those that only Numba can provide, unlike the C library's and Python's.

    The answer may differ between the process that compiles and one that loads: Numba brings
    libraries with it, such as Intel's vector mathematics.
    """
    process = ctypes.CDLL(None)
    return [
        name
        for name in symbols
        if name.startswith(("numba_", "NRT_")) or not hasattr(process, name)
    ]


def unknown_symbols(symbols: list[str]) -> list[str]:
    """Those that LLVM cannot find. It would end the process if it loaded code that uses one."""
    import llvmlite.binding as llvm

    return [name for name in symbols if not llvm.address_of_symbol(name)]


def target_machine() -> Any:
    """A new LLVM target machine for this processor."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, name, features = host_processor()
    relocation = {"x86": "static", "pow": "pic", "ppc": "pic"}.get(triple[:3], "default")
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=name, features=features, opt=2, reloc=relocation, jit=True
    )


def host_processor() -> tuple[str, str, str]:
    """LLVM's triple, name and features for this processor."""
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on every platform; the name then implies them.
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features
