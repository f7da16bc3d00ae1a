"""Refusing the arrays whose meaning would be lost, since devices and peers see only bytes."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native import is_device_array

#: A class that has one of these decides for itself what its elements are, or how they add up.
_REDEFINITIONS = ("__getitem__", "__setitem__", "__array_ufunc__", "__array_function__")
_PLAIN_CLASSES = (np.ndarray, np.memmap, np.matrix, np.recarray)


@lru_cache(maxsize=256)
def redefines_elements(kind: type) -> bool:
    own = (each for each in kind.__mro__ if each not in _PLAIN_CLASSES)
    return any(name in vars(each) for each in own for name in _REDEFINITIONS)


def plain(array: NDArray[Any], role: str) -> NDArray[Any]:
    """An instance of a subclass of NumPy's array, as one that is indexed in the usual way."""
    kind: type = type(array)
    if not redefines_elements(kind):
        return np.asarray(array) if isinstance(array, np.matrix) else array
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            f"{role} is a masked array, and its mask would be lost; pass array.filled(value), or "
            "array.data and array.mask as two arrays"
        )
    raise TypeError(
        f"{role} is a {kind.__name__}, whose values mean more than its memory holds, such as a "
        "unit or a scale; if the bare numbers will do, pass numpy.asarray(array)"
    )


def check_gaps(array: Any) -> None:
    """Refuse to write whole records if other fields may lie between theirs, as in `p[["x", "v"]]`.

    Such a view has a dtype with gaps. So has a padded struct, whose gaps are nobody's.
    """
    dtype = array.dtype
    if _bytes_in_fields(dtype) >= dtype.itemsize:
        return
    whole = array
    while isinstance(whole.base, np.ndarray) or is_device_array(whole.base):
        whole = whole.base
    if not (_is_part(dtype, whole.dtype) if whole.dtype.names else dtype == _as_in_c(dtype)):
        raise TypeError(
            f"the destination has gaps between its fields {dtype.names}, as a view of some fields "
            "does, and whole records would overwrite what lies there; pass each field by itself, "
            f"as in array[{dtype.names[0]!r}], or all of the array"
        )


@lru_cache(maxsize=256)
def _bytes_in_fields(dtype: np.dtype[Any]) -> int:
    """Counts those of the outermost level, which is where NumPy selects fields."""
    return sum(dtype[name].itemsize for name in dtype.names) if dtype.names else dtype.itemsize


def _is_part(dtype: np.dtype[Any], whole: np.dtype[Any]) -> bool:
    return dtype == whole or any(_is_part(dtype, whole[name].base) for name in whole.names or ())


def _as_in_c(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype([(name, dtype[name]) for name in dtype.names or ()], align=True)
