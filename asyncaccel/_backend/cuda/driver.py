"""The driver, through `cuda.bindings`. The calls that every task makes are in _native/cuda.pxi.

CuPy's wrappers will not do: they hold the GIL in queries, turn errors into "not ready", and depend
on the thread's current stream.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as api

from ..._errors import DeviceError

#: After these the context is unusable: hardware errors, timeout, assert, the traps, and MPS's end.
#: By number, as the bindings of older toolkits lack the later names.
_FATAL = frozenset({214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})
#: We call the functions as CUDA 12.0 declares them.
_ABI_VERSION = 12000

OUT_OF_MEMORY = api.CUresult.CUDA_ERROR_OUT_OF_MEMORY

__all__ = ["api"]


class DriverError(DeviceError):
    code = 0

    @property
    def is_fatal(self) -> bool:
        return self.code in _FATAL


def failure(code: int, what: str) -> Exception:
    if code == OUT_OF_MEMORY:
        return MemoryError(f"{what} ran out of memory; free some arrays, or call device.trim()")
    error = DriverError(f"{what} failed with {_explain(code)}")
    error.code = code
    return error


def _explain(code: int) -> str:
    try:
        result = api.CUresult(code)
    except ValueError:  # a driver that is newer than the bindings
        return f"CUDA error {code}"
    return f"{result.name} ({(api.cuGetErrorString(result)[1] or b'').decode()})"


def code_of(error: BaseException) -> int:
    """The driver's code in an exception of ours or of CuPy's; 0 for any other."""
    code: int = getattr(error, "code", getattr(error, "status", 0))
    return code


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Call a function of `api`, and give its one output, or a tuple of several."""
    status, *outputs = function(*arguments)
    if status:
        raise failure(int(status), function.__name__)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def address_of(name: str) -> int:
    address, _ = call(api.cuGetProcAddress, name.encode(), _ABI_VERSION, 0)
    if not address:
        raise DeviceError(f"the NVIDIA driver is too old to have {name}; it takes 550 or later")
    return int(address)
