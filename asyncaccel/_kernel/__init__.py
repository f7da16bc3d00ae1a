"""The kernel language, its extents and reduction operators, and one compiler for each target.

Only the `codegen` subpackage imports Numba. It is loaded when the disk cache misses, or when cached
code needs Numba's runtime.
"""

from .extents import Extent, Faces, Indices
from .language import (
    Function,
    Kernel,
    atomic_add,
    atomic_cas,
    atomic_max,
    atomic_min,
    function,
    kernel,
    local_array,
)
from .ops import EXACT_SUM, MAX, MIN, PROD, SUM, Op

__all__ = [
    "EXACT_SUM",
    "MAX",
    "MIN",
    "PROD",
    "SUM",
    "Extent",
    "Faces",
    "Function",
    "Indices",
    "Kernel",
    "Op",
    "atomic_add",
    "atomic_cas",
    "atomic_max",
    "atomic_min",
    "function",
    "kernel",
    "local_array",
]
