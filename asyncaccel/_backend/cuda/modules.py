"""Loading PTX onto a GPU."""

from __future__ import annotations

from typing import Any

import cupy

from ..._kernel.cuda import Ptx
from . import driver
from .gpu import Gpu

#: The driver's compiler is missing, too old, or switched off.
_CANNOT_COMPILE_PTX = (
    driver.api.CUresult.CUDA_ERROR_JIT_COMPILER_NOT_FOUND,
    driver.api.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
    driver.api.CUresult.CUDA_ERROR_JIT_COMPILATION_DISABLED,
)

#: Never unloaded: that waits for the whole device, on whichever thread drops the last reference.
_functions: dict[tuple[int, bytes], Any] = {}


def load_ptx(gpu: Gpu, ptx: Ptx) -> int:
    """The handle of the entry, which stays valid. May wait for the device: call it off the loop."""
    key = (gpu.index, ptx.code)
    if key not in _functions:
        module = cupy.cuda.Module()
        with gpu.current():
            try:
                module.load(ptx.code)
            except cupy.cuda.driver.CUDADriverError as error:
                if error.status not in _CANNOT_COMPILE_PTX:
                    raise
                module.load(link_cubin(ptx.code, gpu.capability))
            _functions.setdefault(key, module.get_function(ptx.entry))
    return int(_functions[key].ptr)


def link_cubin(ptx: bytes, capability: tuple[int, int]) -> bytes:
    """Machine code, for a driver that cannot read the PTX, as when it is older than the toolkit."""
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)


def largest_block(gpu: Gpu, function: int) -> int:
    """The most threads in a block for which the function's registers suffice."""
    with gpu.current():
        limit = driver.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        return int(driver.call(driver.api.cuFuncGetAttribute, limit, function))
