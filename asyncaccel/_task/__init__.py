"""Tasks, their dependencies and failures, and waiting for them. Imports only `_native`."""

from .declared import arrays_in
from .host import HostCall, host_call
from .internal import Preparation, Procedure, Signal, Steps, signal, step
from .joins import all_of, drain
from .operation import Group, Lane, Observer, Operation
from .task import After, Task, dependencies, elapsed

__all__ = [
    "After",
    "Group",
    "HostCall",
    "Lane",
    "Observer",
    "Operation",
    "Preparation",
    "Procedure",
    "Signal",
    "Steps",
    "Task",
    "all_of",
    "arrays_in",
    "dependencies",
    "drain",
    "elapsed",
    "host_call",
    "signal",
    "step",
]
