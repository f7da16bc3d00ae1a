"""PTX for CUDA devices, fetched from the cache or compiled."""

from __future__ import annotations

from types import FunctionType
from typing import Any, NamedTuple

from . import cache
from .cuda_abi import OUT_OF_BOUNDS
from .signature import parse
from .spec import KernelSpec, ReductionLayout


class Ptx(NamedTuple):
    code: bytes
    entry: str
    reduction: ReductionLayout | None = None


def kernel_ptx(
    spec: KernelSpec, hidden_params: tuple[Any, ...], capability: tuple[int, int]
) -> Ptx:
    """The PTX of an `@aa.kernel`; `hidden_params` is as for `CpuCode`. May compile."""
    packed = parse(hidden_params)

    def build() -> cache.Artefact:
        from .codegen.cuda import compile_loop

        return compile_loop(spec, packed, capability)

    code, facts, _ = cache.fetch(cache.key_for(spec, packed, capability), build)
    reduction = None if spec.ops is None else ReductionLayout.of(spec, *facts["returns"])
    return Ptx(code, facts["entry"], reduction)


def native_ptx(
    py_func: FunctionType,
    signature: tuple[Any, ...],
    capability: tuple[int, int],
    launch_bounds: int | tuple[int, ...] | None = None,
) -> Ptx:
    """The PTX of a `numba.cuda.jit` kernel, which finds its own index. May compile."""
    spec = KernelSpec(py_func, signature, indexed=False)

    def build() -> cache.Artefact:
        from .codegen.cuda import compile_native

        return compile_native(spec, capability, launch_bounds)

    code, facts, _ = cache.fetch(cache.key_for(spec, capability, launch_bounds), build)
    return Ptx(code, facts["entry"])


def exception_for(status: int, kernel_name: str) -> Exception:
    """The exception for a status word that a checked kernel has set."""
    if status == OUT_OF_BOUNDS:
        return IndexError(f"index is out of bounds in kernel {kernel_name!r}")
    return RuntimeError(
        f"kernel {kernel_name!r} raised an exception; run it on the CPU to see which"
    )
