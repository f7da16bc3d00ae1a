"""Arrays of any library: describing them, and what memory they share."""

from .._native import ArrayRef, Declared, array_ref, region_of
from .declared import Reach, arrays_in, operands_in, reach_of, stand_in_for, undeclared
from .layout import View
from .platforms import Array, as_array, host_values, is_array, register_platform

__all__ = [
    "Array",
    "ArrayRef",
    "Declared",
    "Reach",
    "View",
    "array_ref",
    "arrays_in",
    "as_array",
    "host_values",
    "is_array",
    "operands_in",
    "reach_of",
    "region_of",
    "register_platform",
    "stand_in_for",
    "undeclared",
]
