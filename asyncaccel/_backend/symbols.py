"""Variables of CUDA modules as arrays."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from .._array import Array
from .._native import checked_dtype
from . import select
from .checks import Shape, checked_shape
from .device import Device


def symbol(
    module: Any, name: str, shape: Shape, dtype: DTypeLike, *, device: str | Device = "cuda"
) -> Array:
    """A `__device__` or `__constant__` variable of a `cupy.RawModule`, as an array on `device`.

    Each GPU has its own copy of the variable. This call compiles and loads the module if nothing
    has yet, so make it while setting up.
    """
    backend: Any = select.device(device)._backend
    if backend.kind != "cuda":
        raise TypeError(f"a module's variables live on a GPU, not on {backend.device}")
    from .cuda import native_kernels

    return native_kernels.symbol(backend, module, name, checked_shape(shape), checked_dtype(dtype))
