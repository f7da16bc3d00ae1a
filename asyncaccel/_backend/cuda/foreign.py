"""Arrays and streams that come from outside: the caller's, and other libraries'."""

from __future__ import annotations

import ctypes
from typing import Any

import cupy
import numpy as np

from ... import _native
from ..._array import Array, array_ref
from ..._native import StreamState
from ..placement import placement
from . import driver
from .gpu import Gpu, gpus

_PER_THREAD_STREAM = 2

_VERSIONED = b"dltensor_versioned"
#: Where a `DLManagedTensorVersioned` has its flags. Writes to a copy would be lost.
_FLAGS_AT, _READ_ONLY_OR_COPIED = 24, 1 | 2
_CAPSULE_AND_NAME = ctypes.py_object, ctypes.c_char_p
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, *_CAPSULE_AND_NAME)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_CAPSULE_AND_NAME)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _ForeignMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """Another library's memory, with what CuPy's arrays cannot say of it."""

    is_read_only: bool
    #: The GPU and the stream that a task must wait for before it uses the memory.
    stream_of_writer: tuple[int, int] | None


class _WithoutStream:
    """Keeps CuPy from waiting on the host for the stream that an array names."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {**interface, "stream": None}


class _Export:
    """Notes the flags of a DLPack export, which CuPy ignores."""

    is_read_only = False

    def __init__(self, owner: Any) -> None:
        self._owner, self.__dlpack_device__ = owner, owner.__dlpack_device__

    def __dlpack__(self, **options: object) -> object:
        capsule = self._owner.__dlpack__(**options)
        if _is_capsule(capsule, _VERSIONED):
            flags = ctypes.c_uint64.from_address(_open_capsule(capsule, _VERSIONED) + _FLAGS_AT)
            self.is_read_only = bool(flags.value & _READ_ONLY_OR_COPIED)
        return capsule


class Borrowed:
    """A stream that is only known by its handle."""

    def __init__(self, pointer: int) -> None:
        self.ptr = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr


def device_array(value: Any) -> Array:
    """A CuPy array over the memory of `value`."""
    if isinstance(value, cupy.ndarray):
        return value
    take = _from_dlpack if hasattr(value, "__dlpack__") else _from_interface
    try:
        array, is_read_only, stream = take(value)
    except BufferError:  # DLPack has no records, and counts strides in whole elements
        if not hasattr(value, "__cuda_array_interface__"):
            raise
        array, is_read_only, stream = _from_interface(value)
    memory = _ForeignMemory(array.data.ptr, array.nbytes, array, array.data.device_id)
    memory.is_read_only, memory.stream_of_writer = is_read_only, stream
    return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0), array.strides)


def _from_dlpack(value: Any) -> tuple[Array, bool, tuple[int, int] | None]:
    gpu = gpus[value.__dlpack_device__()[1]]
    # The producer makes the current stream wait for its own.
    with gpu.current(gpu.import_stream):
        array = cupy.from_dlpack(export := _Export(value))
    return array, export.is_read_only, (gpu.index, gpu.import_stream.ptr)


def _from_interface(value: Any) -> tuple[Array, bool, tuple[int, int] | None]:
    interface = value.__cuda_array_interface__
    pointer, is_read_only = interface["data"]
    if pointer:
        attributes = cupy.cuda.runtime.pointerGetAttributes(pointer)
        if attributes.type == cupy.cuda.runtime.memoryTypeUnregistered:
            raise TypeError(
                f"the __cuda_array_interface__ of this {type(value).__name__} points to "
                f"{pointer:#x}, which is not CUDA's memory; pass host data as a NumPy array"
            )
    # An empty array has no address that would tell its GPU.
    gpu = gpus[attributes.device if pointer else placement().node_rank % len(gpus)]
    with gpu.current():
        array = cupy.asarray(_WithoutStream(value, interface))
    if (stream := interface.get("stream")) is None:
        return array, is_read_only, None
    # CuPy, for one, names the current GPU's stream wherever the array is.
    return array, is_read_only, ((gpu_of_stream(stream) or gpu).index, stream)


def is_unpooled(array: object) -> bool:
    """Whether it may be device memory that is not from CuPy's pool."""
    if isinstance(array, cupy.ndarray):
        return bool(array_ref(array).flags & _native.UNPOOLED)
    return not isinstance(array, np.ndarray)


def _stream_pointer(stream: object) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if isinstance(stream, int) and not isinstance(stream, bool) and 0 <= stream < 2**64:
        return stream
    raise TypeError(
        f"stream= takes an object with __cuda_stream__, or a stream's address, not {stream!r}"
    )


def as_stream(stream: object) -> Any:
    """A CuPy stream that keeps `stream` alive."""
    if _stream_pointer(stream) == _PER_THREAD_STREAM:
        raise ValueError(
            "a queue works from several threads, so it cannot adopt a per-thread stream"
        )
    if isinstance(stream, cupy.cuda.Stream):
        return stream
    return cupy.cuda.Stream.from_external(Borrowed(stream) if isinstance(stream, int) else stream)


def gpu_of_stream(stream: object) -> Gpu | None:
    """None for the default stream, which each GPU has."""
    pointer = _stream_pointer(stream)
    if pointer <= _PER_THREAD_STREAM:
        return None
    context = _context_of(pointer)
    driver.call(driver.api.cuCtxPushCurrent, context)
    try:
        gpu = gpus[int(driver.call(driver.api.cuCtxGetDevice))]
    finally:
        driver.call(driver.api.cuCtxPopCurrent)
    if context != gpu.context:
        raise TypeError(
            f"stream {pointer:#x} belongs to a context of its own on cuda:{gpu.index}, which "
            "cannot share CuPy's kernels and events; create it in that GPU's primary context"
        )
    return gpu


def _context_of(stream: int) -> int:
    return int(driver.call(driver.api.cuStreamGetCtx, stream))


def is_busy(index: int, stream: int) -> bool:
    """Whether a stream of that GPU has unfinished work. Refuses one that cannot take our event."""
    gpu = gpus[index]
    state = gpu.stream_state(stream)
    if state == StreamState.CAPTURING:
        raise _native.capture_error("the current CuPy stream")
    if state == StreamState.BUSY and (owner := gpu_of_stream(stream)) and owner is not gpu:
        raise TypeError(
            f"the current CuPy stream belongs to cuda:{owner.index}, but was made "
            "current on another GPU; enter its own `cupy.cuda.Device` first"
        )
    return state == StreamState.BUSY
