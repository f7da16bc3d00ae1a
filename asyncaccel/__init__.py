"""An asyncio task scheduler for CUDA, CPUs and MPI.

Kernels, copies, host functions and messages are all Tasks: a plain call submits one and returns
at once, and it can be awaited or given to others as `after=`.
"""

from . import random
from ._array import Array
from ._backend import Device, Grid, MemoryInfo, default_devices, device, devices, symbol
from ._comm import ANY_SOURCE, ANY_TAG, Comm, MinMaxSum, Status, run, wrap_request
from ._comm.halo import Halo
from ._errors import (
    ClosedError,
    CommError,
    CompileError,
    DependencyError,
    DeviceError,
    Error,
    Overloaded,
    RaceError,
    TaskCancelled,
)
from ._insight import settings as _settings
from ._insight.events import TaskEvent, TaskStats
from ._insight.pending import pending
from ._insight.profile import Profile, profile
from ._insight.races import check_races
from ._kernel import (
    EXACT_SUM,
    MAX,
    MIN,
    PROD,
    SUM,
    Faces,
    Indices,
    Kernel,
    Op,
    atomic_add,
    atomic_cas,
    atomic_max,
    atomic_min,
    function,
    kernel,
    local_array,
)
from ._queue import Graph, Queue, Scheduler, Statistics, read, write
from ._service import Pool, PoolStatistics
from ._task import Task, all_of, elapsed

__version__ = "0.2.0"

__all__ = [
    "ANY_SOURCE",
    "ANY_TAG",
    "EXACT_SUM",
    "MAX",
    "MIN",
    "PROD",
    "SUM",
    "Array",
    "ClosedError",
    "Comm",
    "CommError",
    "CompileError",
    "DependencyError",
    "Device",
    "DeviceError",
    "Error",
    "Faces",
    "Graph",
    "Grid",
    "Halo",
    "Indices",
    "Kernel",
    "MemoryInfo",
    "MinMaxSum",
    "Op",
    "Overloaded",
    "Pool",
    "PoolStatistics",
    "Profile",
    "Queue",
    "RaceError",
    "Scheduler",
    "Statistics",
    "Status",
    "Task",
    "TaskCancelled",
    "TaskEvent",
    "TaskStats",
    "all_of",
    "atomic_add",
    "atomic_cas",
    "atomic_max",
    "atomic_min",
    "check_races",
    "default_devices",
    "device",
    "devices",
    "elapsed",
    "function",
    "kernel",
    "local_array",
    "pending",
    "profile",
    "random",
    "read",
    "run",
    "symbol",
    "wrap_request",
    "write",
]

_settings.apply()
