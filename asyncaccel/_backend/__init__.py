"""Devices. Only the `cuda` subpackage imports CuPy, and only once a GPU is asked for."""

from .device import MARKER, PLACEHOLDER, Backend, Device, ExecutorPool, MemoryInfo
from .grid import Grid
from .select import default_devices, device, devices
from .symbols import symbol

__all__ = [
    "MARKER",
    "PLACEHOLDER",
    "Backend",
    "Device",
    "ExecutorPool",
    "Grid",
    "MemoryInfo",
    "default_devices",
    "device",
    "devices",
    "symbol",
]
