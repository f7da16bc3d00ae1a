"""Tasks, their dependencies and failures, and waiting for them.

Other layers read a task through `graph.info`, and change it only by the verbs of `graph`.
"""

from .._native import Executor, Group, Operation, Withdrawal, dependencies
from . import futures as futures
from . import process as process
from .host import HostCall, host_call
from .internal import BackgroundInit, Procedure, Signal, Steps, signal, step
from .joins import all_of, drain
from .protocols import Observer
from .task import After, Task, elapsed

__all__ = [
    "After",
    "BackgroundInit",
    "Executor",
    "Group",
    "HostCall",
    "Observer",
    "Operation",
    "Procedure",
    "Signal",
    "Steps",
    "Task",
    "Withdrawal",
    "all_of",
    "dependencies",
    "drain",
    "elapsed",
    "host_call",
    "signal",
    "step",
]
