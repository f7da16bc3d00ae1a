"""The few driver calls that are made directly.

CuPy's wrappers hold the GIL in queries, turn errors into "not ready", and depend on the thread's
current stream. The callback threads also need the plain addresses.
"""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from ..._task.errors import DeviceError

OUT_OF_MEMORY = 2
NOT_READY = 600
#: After these the context is unusable: ECC, illegal address, timeout, assert, and the traps.
FATAL = frozenset({214, 700, 702, 710, 714, 715, 716, 717, 718, 719})

EVENT_BLOCKING_SYNC = 1
EVENT_DISABLE_TIMING = 2
STREAM_NON_BLOCKING = 1
CAPTURE_MODE_RELAXED = 2

library = ctypes.CDLL("libcuda.so.1")


class DriverError(DeviceError):
    code = 0


def error_name(code: int) -> str:
    name, text = c_char_p(), c_char_p()
    library.cuGetErrorName(code, byref(name))
    library.cuGetErrorString(code, byref(text))
    return f"{(name.value or b'CUDA error').decode()} ({(text.value or b'%d' % code).decode()})"


def failure(code: int, call: str) -> Exception:
    if code == OUT_OF_MEMORY:
        return MemoryError(f"{call} ran out of memory; free some arrays, or call device.trim()")
    error = DriverError(f"{call} failed with {error_name(code)}")
    error.code = code
    return error


def _raise_on_failure(code: int, function: Any, arguments: object) -> None:
    if code:
        raise failure(code, function.__name__)


def bind(name: str, *parameters: Any, checked: bool = True) -> Any:
    function = library[name]
    function.argtypes = parameters
    if checked:
        function.errcheck = _raise_on_failure  # type: ignore[assignment]
    return function


def address(name: str) -> int:
    return ctypes.cast(library[name], c_void_p).value or 0


def create(function: Any, *arguments: Any) -> int:
    """Call a function whose first parameter receives a handle, and give the handle."""
    handle = c_void_p()
    function(byref(handle), *arguments)
    return handle.value or 0


_p = c_void_p
init = bind("cuInit", c_uint)
retain_primary_context = bind("cuDevicePrimaryCtxRetain", _p, c_int)
current_context = bind("cuCtxGetCurrent", _p)
push_context = bind("cuCtxPushCurrent_v2", _p)
pop_context = bind("cuCtxPopCurrent_v2", _p)
exchange_capture_mode = bind("cuThreadExchangeStreamCaptureMode", _p)
stream_context = bind("cuStreamGetCtx", _p, _p)
stream_is_capturing = bind("cuStreamIsCapturing", _p, _p)
query_stream = bind("cuStreamQuery", _p, checked=False)
stream_wait_event = bind("cuStreamWaitEvent", _p, _p, c_uint)
create_event = bind("cuEventCreate", _p, c_uint)
record_event = bind("cuEventRecord", _p, _p)
wait_for_event = bind("cuEventSynchronize", _p)
_elapsed_time = bind("cuEventElapsedTime", _p, _p, _p)
_pointer_attributes = bind("cuPointerGetAttributes", c_uint, _p, _p, _p)
_launch_kernel = bind("cuLaunchKernel", _p, *[c_uint] * 7, _p, _p, _p)
copy = bind("cuMemcpyAsync", _p, _p, c_size_t, _p)
copy_between_devices = bind("cuMemcpyPeerAsync", _p, _p, _p, _p, c_size_t, _p)
memset = {
    1: bind("cuMemsetD8Async", _p, ctypes.c_ubyte, c_size_t, _p),
    2: bind("cuMemsetD16Async", _p, ctypes.c_ushort, c_size_t, _p),
    4: bind("cuMemsetD32Async", _p, c_uint, c_size_t, _p),
}


class _Parameters(ctypes.Structure):
    """cuLaunchKernel's `extra` list, followed by the size that it points to."""

    _fields_ = (
        ("buffer_tag", c_size_t),
        ("buffer", c_char_p),
        ("size_tag", c_size_t),
        ("size_address", c_size_t),
        ("end_tag", c_size_t),
        ("size", c_size_t),
    )


_SIZE_OFFSET = _Parameters.size.offset
_MEMORY_TYPE_AND_DEVICE_POINTER = (c_int * 2)(2, 3)


def launch(
    function: int,
    grid: tuple[int, int, int],
    block: tuple[int, int, int],
    shared_bytes: int,
    words: bytes,
    stream: int,
) -> None:
    """Launch a kernel whose parameter block is `words`."""
    extra = _Parameters(1, words, 2, 0, 0, len(words))
    start = ctypes.addressof(extra)
    extra.size_address = start + _SIZE_OFFSET
    _launch_kernel(function, *grid, *block, shared_bytes, stream, None, start if words else None)


def seconds_between(first_event: int, second_event: int) -> float:
    milliseconds = c_float()
    _elapsed_time(byref(milliseconds), first_event, second_event)
    return milliseconds.value / 1000


def mapped_address(host_address: int) -> int:
    """Where kernels find a byte of host memory; 0 if it is pageable."""
    memory_type, device_pointer = c_uint(), c_void_p()
    answers = (c_void_p * 2)(ctypes.addressof(memory_type), ctypes.addressof(device_pointer))
    _pointer_attributes(2, _MEMORY_TYPE_AND_DEVICE_POINTER, answers, host_address)
    return (device_pointer.value or 0) if memory_type.value else 0


def enter(context: int) -> bool:
    """Make `context` current, and say whether `leave` must undo that."""
    if create(current_context) == context:
        return False
    push_context(context)
    return True


def leave() -> None:
    create(pop_context)
