"""Devices. Only the `cuda` subpackage imports CuPy, and only once a GPU is asked for."""

from .arrays import Array, as_array, is_array, is_device_array
from .device import Backend, Device, DeviceLane, MemoryInfo
from .select import device, devices

__all__ = [
    "Array",
    "Backend",
    "Device",
    "DeviceLane",
    "MemoryInfo",
    "as_array",
    "device",
    "devices",
    "is_array",
    "is_device_array",
]
