"""PTX for CUDA devices, fetched from the cache or compiled.

Every entry takes nothing but 64-bit words. An `@aa.kernel` has a `Header`, then, as on the CPU,
a reduction's destination, the extent and the arguments. A `numba.cuda.jit` kernel has only its
arguments.
"""

from __future__ import annotations

import struct
from enum import IntEnum
from types import FunctionType
from typing import Any, NamedTuple

from . import cache
from .recipe import Outcome, Recipe
from .signature import parse

MAX_BLOCK = 1024
OUT_OF_BOUNDS = 2**30  # A status that none of Numba's own exceptions has.


class Stage(IntEnum):
    """Whether a reduction's block runs the kernel or merges totals, and where it stores its own."""

    SWEEP_TO_PARTIAL = 0
    SWEEP_TO_RESULT = 1
    MERGE_TO_RESULT = 2


class Header(NamedTuple):
    """The words that differ between the launches of one operation."""

    begin: int
    end: int
    status: int  # With bounds checks, the address of a word that a failing thread sets.
    stage: int = 0
    partials: int = 0  # The address of this launch's first partial total.

    def words(self) -> bytes:
        return _HEADER.pack(*self)


_HEADER = struct.Struct(f"{len(Header._fields)}q")


class Ptx(NamedTuple):
    code: bytes
    entry: str
    outcome: Outcome | None = None


def kernel_ptx(recipe: Recipe, leading: tuple[Any, ...], capability: tuple[int, int]) -> Ptx:
    """The PTX of an `@aa.kernel`; `leading` is as for `CpuCode`. May compile, which is slow."""
    packed = parse(leading)

    def build() -> cache.Artefact:
        from .codegen.cuda import compile_loop

        return compile_loop(recipe, packed, capability)

    code, facts, _ = cache.fetch(cache.key_for(recipe, packed, capability), build)
    outcome = None if recipe.ops is None else Outcome.of(recipe, *facts["returns"])
    return Ptx(code, facts["entry"], outcome)


def native_ptx(
    py_func: FunctionType,
    signature: tuple[Any, ...],
    capability: tuple[int, int],
    launch_bounds: int | tuple[int, ...] | None = None,
) -> Ptx:
    """The PTX of a `numba.cuda.jit` kernel, which finds its own index. May compile."""
    recipe = Recipe(py_func, signature, indexed=False)

    def build() -> cache.Artefact:
        from .codegen.cuda import compile_native

        return compile_native(recipe, capability, launch_bounds)

    code, facts, _ = cache.fetch(cache.key_for(recipe, capability, launch_bounds), build)
    return Ptx(code, facts["entry"])


def exception_for(status: int, kernel_name: str) -> Exception:
    """The exception for a status word that a checked kernel has set."""
    if status == OUT_OF_BOUNDS:
        return IndexError(f"index is out of bounds in kernel {kernel_name!r}")
    return RuntimeError(
        f"kernel {kernel_name!r} raised an exception; run it on the CPU to see which"
    )
