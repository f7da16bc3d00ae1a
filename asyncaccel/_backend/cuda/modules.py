"""Loading PTX onto a GPU."""

from __future__ import annotations

import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from sys import is_finalizing
from weakref import WeakValueDictionary

from ..._errors import CompileError, DeviceError
from ..._kernel import cache
from ..._task import graph
from ..._task.progress_thread import progress_thread
from . import driver
from .gpu import Gpu

#: The driver's compiler is missing, too old or switched off; or it refuses, and does not say why.
_CANNOT_COMPILE_PTX = (
    driver.api.CUresult.CUDA_ERROR_INVALID_PTX,
    driver.api.CUresult.CUDA_ERROR_JIT_COMPILER_NOT_FOUND,
    driver.api.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
    driver.api.CUresult.CUDA_ERROR_JIT_COMPILATION_DISABLED,
)

_loaded: WeakValueDictionary[tuple[int, bytes], Module] = WeakValueDictionary()
_growing_stack = threading.Lock()


class Module:
    """Code on a GPU, which stays there as long as this object lives."""

    _discard = progress_thread.deferred_frees.append

    def __init__(self, gpu: Gpu, handle: int) -> None:
        self._gpu, self._unloader = gpu, _Unloader(gpu, handle)

    def function(self, name: str) -> int:
        """May wait for the device: call it off the loop."""
        with self._gpu.current():
            get = driver.api.cuModuleGetFunction
            return with_its_stack(int(driver.call(get, self._unloader.handle, name.encode())))

    def __del__(self) -> None:
        self._discard(vars(self).pop("_unloader"))


class _Unloader:
    """Dropping it may wait for the whole device, so that is left to a host thread."""

    def __init__(self, gpu: Gpu, handle: int) -> None:
        self._gpu, self.handle, self._generation = gpu, handle, graph.generation()

    def __del__(self) -> None:
        # Neither an exiting interpreter nor a forked child may call the driver.
        if not is_finalizing() and not graph.is_closed() and self._generation == graph.generation():
            with suppress(DeviceError), self._gpu.current():
                driver.api.cuModuleUnload(self.handle)


def load_ptx(gpu: Gpu, ptx: bytes) -> Module:
    """May wait for the device: call it off the loop."""
    if module := _loaded.get((gpu.index, ptx)):
        return module
    with gpu.current():
        try:
            handle = driver.call(driver.api.cuModuleLoadData, ptx + b"\0")
        except driver.DriverError as error:
            if driver.code_of(error) not in _CANNOT_COMPILE_PTX:
                raise
            handle = driver.call(driver.api.cuModuleLoadData, link_cubin(ptx, gpu.capability))
    return _loaded.setdefault((gpu.index, ptx), Module(gpu, int(handle)))


def with_its_stack(function: int) -> int:
    """Makes room for the function's local memory on the current GPU, and gives it back.

    Otherwise the first launch with a larger stack than any before, as of a kernel with a large
    local array, would do so, and wait for the whole device on the thread that submits it.
    """
    api = driver.api
    attribute = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
    needed = driver.call(api.cuFuncGetAttribute, attribute, function)
    with _growing_stack:
        if needed > driver.call(api.cuCtxGetLimit, api.CUlimit.CU_LIMIT_STACK_SIZE):
            try:
                driver.call(api.cuCtxSetLimit, api.CUlimit.CU_LIMIT_STACK_SIZE, needed)
            except (DeviceError, MemoryError) as error:
                error.add_note(
                    f"The kernel has {needed:,} bytes of local memory in each thread, which the "
                    "GPU sets aside for all that it can run at once; use smaller local arrays"
                )
                raise
    return function


def libdevice() -> bytes:
    """The bitcode of NVIDIA's mathematical functions."""
    from cuda import pathfinder

    try:
        return Path(pathfinder.find_bitcode_lib("device")).read_bytes()
    except pathfinder.BitcodeLibNotFoundError as error:
        raise CompileError(
            "mathematical functions on CUDA need NVIDIA's libdevice, which is missing; "
            "install asyncaccel with its cuda12 or cuda13 extra"
        ) from error


def link_cubin(ptx: bytes, capability: tuple[int, int]) -> bytes:
    """Machine code, for a driver that cannot read the PTX, as when it is older than the toolkit."""
    from cuda.bindings import nvjitlink

    key = cache.key_of("cubin", ptx, capability, nvjitlink.version())
    return cache.fetch(key, partial(_link, ptx, capability)).code


def _link(ptx: bytes, capability: tuple[int, int]) -> cache.Artefact:
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        reason = log.decode(errors="replace").strip("\0\n")
        raise CompileError(f"NVIDIA's assembler refuses the kernel:\n{reason}") from error
    finally:
        nvjitlink.destroy(linker)
    return cache.Artefact(bytes(cubin), None)


def largest_block(gpu: Gpu, function: int) -> int:
    """The most threads in a block for which the function's registers suffice."""
    with gpu.current():
        limit = driver.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        return int(driver.call(driver.api.cuFuncGetAttribute, limit, function))
