"""Taking arrays from any library, without a copy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .._native import array_ref, set_adopter

#: An array of NumPy's, or of a device's own library.
Array: TypeAlias = Any

_DLPACK_HOST_DEVICES = (1, 3)  # plain and page-locked

_platforms: list[Callable[[object], Array | None]] = []


def register_platform(adopt: Callable[[object], Array | None]) -> None:
    """Have `adopt` asked about every array that has no reader yet.

    It gives None unless the array is on its kind of device, and otherwise an array of its own
    library over the same memory, for whose type it has called `_native.register_reader`.
    """
    _platforms.append(adopt)


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def as_array(value: object, role: str = "the argument") -> Array:
    """An array of NumPy's, or of its device's library, over the memory of `value`."""
    return array_ref(value, role).owner


def is_on_host(value: Any) -> bool:
    """Whether another library's array says that it is."""
    locate = getattr(value, "__dlpack_device__", None)
    return locate is not None and locate()[0] in _DLPACK_HOST_DEVICES


def _adopt(value: Any, role: str) -> Array:
    if not is_array(value):
        raise TypeError(
            f"{role} must be an array, not {type(value).__name__}: NumPy's, CuPy's, or any with "
            "DLPack or __cuda_array_interface__"
        )
    for adopt in _platforms:
        if (array := adopt(value)) is not None:
            return array
    if not is_on_host(value):
        raise TypeError(
            f"{role}, a {type(value).__name__}, is on a kind of device that asyncaccel has no "
            "backend for; copy it to the host first"
        )
    return np.from_dlpack(value)


set_adopter(_adopt)
