"""PTX for CUDA devices, fetched from the cache or compiled."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from . import cache
from .cuda_abi import Entries
from .failures import Record, unpickled
from .frozen import Snapshot
from .source import Source
from .spec import KernelSpec, ReductionLayout


class CudaCode:
    """The PTX of an `@aa.kernel`. Building this may compile, which is slow.

    `libdevice` gives the bitcode of NVIDIA's mathematical functions, if the kernel needs any.
    """

    def __init__(
        self, spec: KernelSpec, capability: tuple[int, int], libdevice: Callable[[], bytes]
    ) -> None:
        def build() -> cache.Artefact:
            from .codegen.cuda import compile_loop

            return compile_loop(spec, capability, libdevice)

        self._classes = spec.source.exceptions
        self.entries: Entries
        self.ptx, self.entries, _ = cache.fetch(cache.key_for(spec, capability), build)
        self.reduction = self.entries.returns and ReductionLayout.of(spec, *self.entries.returns)

    def exception(self, record: Record) -> BaseException:
        known = self.entries.descriptions
        return self.entries.failures.exception(record, self._classes, lambda k: unpickled(known[k]))


def native_ptx(
    py_func: FunctionType,
    signature: tuple[Any, ...],
    capability: tuple[int, int],
    launch_bounds: int | tuple[int, ...] | None = None,
) -> tuple[bytes, str]:
    """The PTX of a `numba.cuda.jit` kernel, which finds its own index, and its entry's name."""
    spec = KernelSpec(Source(py_func, Snapshot()), None, signature)

    def build() -> cache.Artefact:
        from .codegen.numba_cuda import compile_native

        return compile_native(spec, capability, launch_bounds)

    ptx, entry, _ = cache.fetch(cache.key_for(spec, capability, launch_bounds), build)
    return ptx, entry
