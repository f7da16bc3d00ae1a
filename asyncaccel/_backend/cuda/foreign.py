"""Arrays and streams that come from outside: the caller's, and other libraries'."""

from __future__ import annotations

from math import prod
from typing import Any

import cupy
import numpy as np

from ... import _native
from ..._array import Array, array_ref, dlpack
from ..._array.platforms import has_protocol
from ..._native import StreamState
from ..placement import placement
from . import driver
from .gpu import Gpu, gpus

_PER_THREAD_STREAM = 2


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
    take = _from_dlpack if has_protocol(value, "__dlpack__") else _from_interface
    try:
        export, index, stream = take(value)
    except BufferError:  # DLPack has no records, and counts strides in whole elements
        if take is _from_interface or not has_protocol(value, "__cuda_array_interface__"):
            raise
        export, index, stream = _from_interface(value)
    size = prod(export.shape) * export.dtype.itemsize
    memory = _ForeignMemory(export.pointer, size, export.owner, index)
    memory.is_read_only, memory.stream_of_writer = export.is_read_only, stream
    start = cupy.cuda.MemoryPointer(memory, 0)
    return cupy.ndarray(export.shape, export.dtype, start, export.strides)


def _from_dlpack(value: Any) -> tuple[dlpack.Export, int, tuple[int, int] | None]:
    gpu = gpus[value.__dlpack_device__()[1]]
    # The producer makes our stream wait for its own.
    with gpu.current(gpu.import_stream):
        export = dlpack.export(value, stream=gpu.import_stream.ptr)
    return export, gpu.index, (gpu.index, gpu.import_stream.ptr)


def _from_interface(value: Any) -> tuple[dlpack.Export, int, tuple[int, int] | None]:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise BufferError("its mask would be lost; pass the values and the mask as two arrays")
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
    export = dlpack.Export(array, pointer, array.shape, array.strides, array.dtype, is_read_only)
    if (stream := interface.get("stream")) is None:
        return export, gpu.index, None
    # CuPy, for one, names the current GPU's stream wherever the array is.
    return export, gpu.index, ((gpu_of_stream(stream) or gpu).index, stream)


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
