"""Arrays and streams that come from outside: the caller's, and other libraries'."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

import cupy
import numpy as np

from ... import _native
from ..._kernel.signature import C_CONTIGUOUS, F_CONTIGUOUS
from ..._task.stand_in import stand_in
from ..select import cuda_backends
from . import driver

_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_PooledMemory = cupy.cuda.memory.PooledMemory


class Noticed(threading.local):
    """What this thread's next task has to take care of, found while its arguments were read."""

    def __init__(self) -> None:
        #: (GPU, stream) on which an argument may still be written.
        self.streams: list[tuple[int, int]] = []
        #: Arrays whose memory is not CuPy's pool's: freeing it may wait for the whole device.
        self.unpooled: list[Any] = []


noticed = Noticed()


class FreedOffLoop:
    def __init__(self, objects: object) -> None:
        self._objects, self._discard = objects, stand_in.discarded.append

    def __del__(self) -> None:
        self._discard(self._objects)


class Borrowed:
    """A stream that is only known by its handle."""

    def __init__(self, pointer: int) -> None:
        self.ptr = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr


class _WithoutStream:
    """Keeps CuPy from waiting on the host for the stream that an array names."""

    def __init__(self, owner: Any, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {**interface, "stream": None}


def device_array(value: Any) -> Any:
    """A CuPy array over the memory of `value`."""
    if isinstance(value, cupy.ndarray):
        array = value
    elif hasattr(value, "__dlpack__"):
        backend: Any = cuda_backends()[value.__dlpack_device__()[1]]
        # The producer makes the current stream wait for its own.
        with backend.gpu.current(backend.import_stream):
            array = cupy.from_dlpack(value)
        noticed.streams.append((backend.index, backend.import_stream.ptr))
    else:
        interface = value.__cuda_array_interface__
        pointer, _ = interface["data"]
        owner = cupy.cuda.runtime.pointerGetAttributes(pointer).device if pointer else 0
        backend = cuda_backends()[owner]
        with backend.gpu.current():
            array = cupy.asarray(_WithoutStream(value, interface))
        if interface.get("stream") is not None:
            noticed.streams.append((owner, interface["stream"]))
    if type(array.data.mem) is not _PooledMemory:
        noticed.unpooled.append(array)
    return array


def describe(index: int, array: Any) -> tuple[Any, ...]:
    """An array as `_native.pack` takes it, for a kernel on GPU `index`.

    `LookupError` if it has yet to go through `as_array`.
    """
    if isinstance(array, cupy.ndarray):
        memory = array.data
        if memory.device_id != index:
            raise TypeError(
                f"an array of shape {array.shape} is on cuda:{memory.device_id} and the queue on "
                f"cuda:{index}; move it with queue.memcpy"
            )
        if type(memory.mem) is not _PooledMemory:
            noticed.unpooled.append(array)
        flags = array._c_contiguous * C_CONTIGUOUS + array._f_contiguous * F_CONTIGUOUS
        return array.dtype, flags, memory.ptr, array.shape, array.strides
    if not isinstance(array, np.ndarray):
        raise LookupError(type(array))
    backend: Any = cuda_backends()[index]
    with backend.gpu.current():
        pointer = driver.mapped_address(_native.address(array))
    if not pointer:
        raise TypeError(
            f"a NumPy array of shape {array.shape} is in host memory, which cuda:{index} cannot "
            "reach; pass queue.to_device(array), or allocate it with device.mapped"
        )
    flags = _native.pack((array,))[0][2]
    return array.dtype, flags, pointer, array.shape, array.strides


def stream_pointer(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if isinstance(stream, int) and not isinstance(stream, bool):
        return stream
    raise TypeError(
        f"stream= takes an object with __cuda_stream__, or a stream's address, not {stream!r}"
    )


def as_stream(stream: Any) -> Any:
    """A CuPy stream that keeps `stream` alive."""
    if stream_pointer(stream) == _PER_THREAD_STREAM:
        raise ValueError(
            "a queue works from several threads, so it cannot adopt a per-thread stream"
        )
    if isinstance(stream, cupy.cuda.Stream):
        return stream
    return cupy.cuda.Stream.from_external(Borrowed(stream) if isinstance(stream, int) else stream)


def device_of_stream(stream: Any) -> int | None:
    """The GPU that a stream belongs to; None for the default stream, which each GPU has."""
    pointer = stream_pointer(stream)
    if pointer <= _PER_THREAD_STREAM:
        return None
    context = ctypes.c_void_p()
    driver.stream_context(pointer, ctypes.byref(context))
    entered = driver.enter(context.value or 0)
    try:
        return int(cupy.cuda.runtime.getDevice())
    finally:
        if entered:
            driver.leave()


def is_busy(context: int, stream: int) -> bool:
    """Whether a stream has unfinished work. Refuses one that is being captured."""
    entered = driver.enter(context)
    try:
        if stream > _LEGACY_STREAM:
            driver.refuse_capture(stream, "the current CuPy stream")
        elif driver.probe_capture(stream, (0,)) == driver.CAPTURE_IMPLICIT:
            return False  # using the default stream would ruin the capture of a blocking one
        # In the default mode, a query would ruin another thread's capture.
        mode = driver.exchange_capture_mode(driver.CAPTURE_MODE_RELAXED)
        status = driver.query_stream(stream)
        driver.exchange_capture_mode(mode)
        return status == driver.NOT_READY
    finally:
        if entered:
            driver.leave()
