"""The pool of page-locked memory, which all GPUs share.

CuPy's rounds each size up to a power of two, so an array of 17 GB would lock 34 GB of the host's.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from ..._native import Context
from ..._task.progress_thread import progress_thread
from .freeing import FreedOffLoop

_PORTABLE_AND_MAPPED = 1 | 2
#: Out of memory, but also what drivers say of a size that the system will not lock: an invalid
#: value, or a failed call to the operating system.
_REFUSALS = (2, 1, 304)
_HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_SMALLEST_BYTES = 512
#: Blocks up to this size come in powers of two, and larger ones in eight steps between those.
_SMALL_BYTES = 1 << 19

#: The free blocks, by their size.
_cached: dict[int, list[Any]] = {}


class _Lease:
    """A block, for as long as an array has it."""

    def __init__(self, memory: Any) -> None:
        self.ptr, self.size = memory.ptr, memory.size
        self._memory, self._give_back = memory, _cached.setdefault(memory.size, []).append

    def __del__(self) -> None:
        self._give_back(vars(self).pop("_memory"))


def empty(gpu: Context, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The GPU's context must be current."""
    size = max(1, prod(shape) * dtype.itemsize)
    memory = _block(gpu, size) if size < _HOST_BYTES else None
    if memory is None:
        raise MemoryError(
            f"cannot page-lock {size:,} more bytes on a host with {_HOST_BYTES:,}; "
            "drop some pinned or mapped arrays"
        )
    return over(_Lease(memory), shape, dtype)


def over(memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array that holds `memory`, which has a `ptr` and a `size`."""
    return np.ndarray(shape, dtype, cupy.cuda.PinnedMemoryPointer(memory, 0))


def trim() -> None:
    """Waits for the device, whose context must be current."""
    for blocks in list(_cached.values()):
        blocks.clear()


def _block(gpu: Context, size: int) -> Any:
    size = _rounded(size)
    if memory := _take(size, 2 * size):
        return memory
    # The new block can stand in for a smaller one. Without this, arrays that grow a little each
    # time would leave a block of every size behind.
    if size > 2 * _SMALL_BYTES:
        FreedOffLoop(gpu, _take(_rounded(size // 2 + 1), size))
        progress_thread.free_soon()
    for _ in range(2):
        try:
            return cupy.cuda.PinnedMemory(size, _PORTABLE_AND_MAPPED)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status not in _REFUSALS:
                raise
        trim()
    return None


def _take(least: int, below: int) -> Any:
    for size in _sizes(least, below):
        with suppress(KeyError, IndexError):
            return _cached[size].pop()
    return None


def _sizes(size: int, below: int) -> Iterator[int]:
    while size < below:
        yield size
        size = _rounded(size + 1)


def _rounded(size: int) -> int:
    power = max(1 << (size - 1).bit_length(), _SMALLEST_BYTES)
    step = power if power <= _SMALL_BYTES else power // 16
    return -(-size // step) * step
