"""Devices. Only the `cuda` subpackage imports CuPy, and only once a GPU is asked for."""

from .arrays import Array, as_array, is_array, is_device_array
from .device import Backend, Device, DeviceLane, MemoryInfo
from .grid import Grid
from .select import device, devices
from .symbols import symbol

__all__ = [
    "Array",
    "Backend",
    "Device",
    "DeviceLane",
    "Grid",
    "MemoryInfo",
    "as_array",
    "device",
    "devices",
    "is_array",
    "is_device_array",
    "symbol",
]
