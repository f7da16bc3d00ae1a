"""Taking an array through DLPack, in the same way on every device."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._native import DLPackTensor

_KINDS = {0: "int", 1: "uint", 2: "float", 5: "complex"}
_BOOL = 6, 8
#: By DLPack's code and bits, the types that only the package ml_dtypes adds to NumPy.
_ML_DTYPES = {
    (4, 16): "bfloat16",
    (7, 8): "float8_e3m4",
    (8, 8): "float8_e4m3",
    (9, 8): "float8_e4m3b11fnuz",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
    (14, 8): "float8_e8m0fnu",
}


class Export(NamedTuple):
    """Another library's memory, which lives as long as `owner`."""

    owner: object
    pointer: int
    shape: tuple[int, ...]
    #: In bytes; None for C order.
    strides: tuple[int, ...] | None
    dtype: np.dtype[Any]
    is_read_only: bool


def export(value: Any, **options: int) -> Export:
    """Raises `BufferError` with the reason, if DLPack cannot carry the array."""
    try:
        try:
            capsule = value.__dlpack__(max_version=(1, 1), **options)
        except TypeError:  # as the standard has it for a producer from before DLPack 1.0
            capsule = value.__dlpack__(**options)
    except RuntimeError as error:  # what PyTorch and JAX raise for some of theirs
        raise BufferError(error) from error
    tensor = DLPackTensor(capsule)
    dtype = _dtype(tensor.code, tensor.bits, tensor.lanes)
    strides = tensor.strides and tuple(dtype.itemsize * each for each in tensor.strides)
    is_read_only = _is_immutable(value) if tensor.is_read_only is None else tensor.is_read_only
    return Export(tensor, tensor.pointer, tensor.shape, strides, dtype, is_read_only)


def _is_immutable(value: Any) -> bool:
    """Ask its other protocols. JAX's arrays must not be written, and PyTorch's may be."""
    with suppress(Exception):
        return bool(value.__cuda_array_interface__["data"][1])
    with suppress(Exception):
        return not np.asarray(value, copy=False).flags.writeable
    return False


@cache
def _dtype(code: int, bits: int, lanes: int) -> np.dtype[Any]:
    if lanes == 1 and (name := _ML_DTYPES.get((code, bits))):
        try:
            import ml_dtypes
        except ImportError:  # copies and messages need only tell it from other types
            return np.dtype([(name, f"V{bits // 8}")])
        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    # NumPy's float128 is no IEEE type, and DLPack's is.
    if lanes == 1 and bits <= (128 if code == 5 else 64):
        with suppress(TypeError, KeyError):
            return np.dtype(bool if (code, bits) == _BOOL else f"{_KINDS[code]}{bits}")
    raise BufferError(
        f"NumPy has no dtype for DLPack's code {code} with {lanes} x {bits} bits; view it as uint8"
    )


class _Interface:
    def __init__(self, memory: Export) -> None:
        self.memory = memory
        self.__array_interface__ = {
            # NumPy refuses a null pointer, which an empty array may have.
            "data": (memory.pointer or 64, memory.is_read_only),
            "shape": memory.shape,
            "strides": memory.strides,
            "typestr": f"V{memory.dtype.itemsize}",
            "version": 3,
        }


def host_array(memory: Export) -> np.ndarray[Any, Any]:
    return np.asarray(_Interface(memory)).view(memory.dtype)
