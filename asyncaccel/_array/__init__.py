"""Arrays of any library: describing them, and what memory they share."""

from .._native import ArrayRef, Declared, array_ref, region_of
from .declared import accesses_of, arrays_in, operands_in, undeclared
from .layout import View
from .platforms import Array, as_array, is_array, register_platform

__all__ = [
    "Array",
    "ArrayRef",
    "Declared",
    "View",
    "accesses_of",
    "array_ref",
    "arrays_in",
    "as_array",
    "is_array",
    "operands_in",
    "region_of",
    "register_platform",
    "undeclared",
]
