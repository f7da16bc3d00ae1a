"""Finding devices, and choosing one."""

from __future__ import annotations

import re
import sys
import threading
from typing import Any

from .._array import Array, register_platform
from .._array.platforms import has_protocol, is_on_host
from .._errors import DeviceError
from .._native import getenv
from .._task import process
from .cpu.backend import CpuBackend
from .device import Backend, Device
from .placement import has_peers, placement

_DLPACK_CUDA_DEVICES = (2, 13)  # plain and managed

_lock = threading.Lock()
_cpu = CpuBackend()
#: The GPUs, or why there are none; None until somebody asks.
_cuda: list[Backend] | str | None = None


def cuda_backends() -> list[Backend]:
    """One backend for each GPU; `DeviceError`, with the reason, if there is none."""
    global _cuda
    with _lock:
        if _cuda is None:
            from .cuda.discovery import find_backends

            try:
                _cuda = find_backends()
            except DeviceError as error:
                _cuda = str(error)
    if isinstance(_cuda, str):
        raise DeviceError(f"CUDA is not available: {_cuda}")
    return _cuda


def devices() -> list[Device]:
    """The CPU, followed by the GPUs that work."""
    try:
        return [backend.device for backend in (_cpu, *cuda_backends())]
    except DeviceError:
        return [_cpu.device]


def device(spec: str | Device | None = None) -> Device:
    """The device `"cpu"`, `"cuda:N"`, or `"cuda"`: the GPU for this rank's place on its node.

    Without `spec` it is `$ASYNCACCEL_DEVICE`, or else `"cuda"` if that works, or else the CPU.
    """
    if isinstance(spec, Device):
        return spec
    source = ""
    if spec is None:
        spec, source = getenv("ASYNCACCEL_DEVICE"), " (from ASYNCACCEL_DEVICE)"
        if not spec:
            spec = "cpu" if isinstance(_cuda, str) or len(devices()) == 1 else "cuda"
    if not isinstance(spec, str):
        raise TypeError(f"a device is 'cpu', 'cuda', 'cuda:N' or a Device, not {spec!r}")
    if spec == "cpu":
        return _cpu.device
    match = re.fullmatch(r"cuda(?::(\d+))?", spec)
    if not match:
        raise ValueError(f"unknown device {spec!r}{source}; use 'cpu', 'cuda' or 'cuda:N'")
    gpus = cuda_backends()
    index = int(match[1]) if match[1] else placement().node_rank % len(gpus)
    if index >= len(gpus):
        raise ValueError(
            f"there is no device {spec!r}{source}: the last GPU is 'cuda:{len(gpus) - 1}'; "
            "CUDA_VISIBLE_DEVICES may be hiding others"
        )
    return gpus[index].device


def default_devices() -> list[Device]:
    """The devices that the caller may take for itself, as a `Pool` does.

    That is `device()` alone if it is the CPU, if `$ASYNCACCEL_DEVICE` names it by number, or if the
    caller is one of several ranks. Otherwise it is every GPU.
    """
    default = device()
    if default.index is None or ":" in (getenv("ASYNCACCEL_DEVICE") or "") or has_peers():
        return [default]
    return [backend.device for backend in cuda_backends()]


def device_of_stream(stream: object) -> Device:
    gpus = cuda_backends()
    from .cuda import foreign

    gpu = foreign.gpu_of_stream(stream)
    return device("cuda") if gpu is None else gpus[gpu.index].device


def _adopt_cuda_array(value: Any) -> Array | None:
    # Asking a CuPy array where it is would open a context on the first GPU.
    if not isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ())):
        if is_on_host(value):
            return None
        is_located = has_protocol(value, "__dlpack_device__")
        kind = value.__dlpack_device__()[0] if is_located else None
        if kind not in _DLPACK_CUDA_DEVICES and not has_protocol(value, "__cuda_array_interface__"):
            return None
    cuda_backends()  # says why, if CUDA cannot work
    from .cuda.foreign import device_array

    return device_array(value)


def _forget_cuda() -> None:
    global _cuda, _lock
    _lock = threading.Lock()
    if isinstance(_cuda, list):
        _cuda = "the parent of this forked process used it; use multiprocessing's 'spawn' method"


process.after_fork.append(_forget_cuda)
register_platform(_adopt_cuda_array)
