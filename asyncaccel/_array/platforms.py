"""Taking arrays from any library, without a copy."""

from __future__ import annotations

from collections import UserList, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._native import array_ref, has_buffer, set_array_hooks
from . import dlpack
from .meaning import check_gaps, plain

#: An array of NumPy's, or of a device's own library.
Array: TypeAlias = Any

PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array_interface__")
#: These have the protocols of arrays too, or may get them.
SCALARS: tuple[type, ...] = (np.generic, bytes, str, int, float, complex)
_DLPACK_HOST_DEVICES = (1, 3)  # plain and page-locked

_platforms: list[Callable[[object], Array | None]] = []


def register_platform(adopt: Callable[[object], Array | None]) -> None:
    """Have `adopt` asked about every array that has no reader yet.

    It gives None unless the array is on its kind of device, and otherwise an array of its own
    library over the same memory, for whose type it has called `_native.register_reader`.
    """
    _platforms.append(adopt)


def has_protocol(value: object, name: str) -> bool:
    """An object may answer for a missing attribute with any exception, or with anything."""
    try:
        found = getattr(value, name)
    except Exception:
        return False
    return callable(found) if name.startswith("__dlpack") else type(found) is dict and bool(found)


def is_array(value: object) -> bool:
    if isinstance(value, (*SCALARS, type)):
        return False
    return has_buffer(value) or any(has_protocol(value, name) for name in PROTOCOLS)


def as_array(value: object, role: str = "the argument") -> Array:
    """An array of NumPy's, or of its device's library, over the memory of `value`."""
    return array_ref(value, role).owner


def host_values(values: object, role: str) -> Any:
    """What to give `numpy.array`, for a call that takes lists and scalars as well as arrays."""
    if isinstance(values, deque | UserList):
        values = list(values)
    if isinstance(values, list | tuple):
        # NumPy drops the masks of a list's items too.
        if all(issubclass(kind, SCALARS) for kind in set(map(type, values))):
            return values
        items = [host_values(item, f"an item of {role}") for item in values]
        return items if isinstance(values, list) else tuple(items)
    if not is_array(values):
        if isinstance(values, SCALARS) or not hasattr(type(values), "__array__"):
            return values
        values = np.asanyarray(values)
    if isinstance(values, np.ndarray):
        return plain(values, role)  # of any dtype, since the caller may convert it
    if (array := array_ref(values, role)).device is not None:
        raise TypeError(
            f"{role} must be host data, and this array is on a GPU; fetch it with to_host, or "
            "copy it with queue.memcpy(queue.empty_like(array), array)"
        )
    return array.owner


def is_on_host(value: Any) -> bool:
    """Whether another library's array says that it is, or names no device."""
    if has_protocol(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES
    return not has_protocol(value, "__cuda_array_interface__")


def _adopt(value: Any, role: str) -> Array:
    kind = type(value)
    if isinstance(value, np.ndarray):
        return plain(value, role)
    if isinstance(value, np.generic):
        scalar = np.array(value)
        scalar.flags.writeable = False
        return scalar
    if not is_array(value) and not isinstance(value, bytes):
        raise TypeError(
            f"{role} must be an array, not {kind.__name__}: NumPy's, CuPy's, or any with DLPack, "
            "the buffer protocol, __array_interface__ or __cuda_array_interface__"
        )
    if _only_wraps_an_array(kind):
        raise TypeError(
            f"{role} is a {kind.__name__}, which adds a meaning of its own to an array, such as a "
            "unit; if the bare numbers will do, pass the array that it wraps"
        )
    # PyTorch negates lazily, and exports the memory without a word about that.
    if hasattr(kind, "is_neg") and value.is_neg():
        raise TypeError(f"{role} holds the negatives of its values; pass tensor.resolve_neg()")
    try:
        for adopt in _platforms:
            if (array := adopt(value)) is not None:
                return array
        if is_on_host(value):
            return _adopt_host_array(value)
    except BufferError as error:
        raise TypeError(f"{role}, a {kind.__name__}, cannot be used in place: {error}") from error
    raise TypeError(
        f"{role}, a {kind.__name__}, is on a kind of device that asyncaccel has no backend for; "
        "copy it to the host first"
    )


def _only_wraps_an_array(kind: type) -> bool:
    """It has arithmetic of its own, and the protocols only because `__getattr__` forwards them."""
    is_proxy = hasattr(kind, "__getattr__") and hasattr(kind, "__array_ufunc__")
    return is_proxy and not any(hasattr(kind, name) for name in PROTOCOLS)


def _adopt_host_array(value: Any) -> NDArray[Any]:
    if has_protocol(value, "__dlpack__"):
        try:
            return dlpack.host_array(dlpack.export(value))
        except BufferError:  # DLPack has no records, and counts strides in whole elements
            if not has_protocol(value, "__array_interface__"):
                raise
    elif has_buffer(value):
        with suppress(ValueError, TypeError):
            return np.asarray(memoryview(value))
        if not has_protocol(value, "__array_interface__"):
            raise BufferError("its buffer is closed, or has a format that NumPy does not know")
    if value.__array_interface__.get("mask") is not None:
        raise BufferError("its mask would be lost; pass the values and the mask as two arrays")
    return np.asarray(value)


set_array_hooks(_adopt, is_array, check_gaps, host_values)
