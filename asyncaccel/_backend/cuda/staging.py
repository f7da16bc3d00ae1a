"""The bounded share of page-locked memory that pageable transfers pass through."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .gpu import Gpu

#: A transfer up to this size is staged at once, by whoever issues it.
SMALL_BYTES = 1 << 18
_MAX_SMALL_BLOCKS = 64
#: A larger one goes in chunks, two at a time, on a host thread.
CHUNK_BYTES = 1 << 22
_MAX_CHUNKED_TRANSFERS = 4

_chunked_transfers = threading.Semaphore(_MAX_CHUNKED_TRANSFERS)
#: One element for each small block that may be taken. Unlike a semaphore, safe in a destructor.
_permits = [None] * _MAX_SMALL_BLOCKS


class SmallBlock:
    """Staging for one small transfer, for as long as this object lives."""

    def __init__(self, gpu: Gpu, like: NDArray[Any]) -> None:
        self._give_back = _permits.append
        self.array = gpu.pinned(like.shape, like.dtype)

    def __del__(self) -> None:
        self._give_back(None)


def small_block(gpu: Gpu, like: NDArray[Any]) -> SmallBlock | None:
    if like.nbytes > SMALL_BYTES:
        return None
    try:
        _permits.pop()
    except IndexError:
        return None
    return SmallBlock(gpu, like)


@contextmanager
def chunk_pair(gpu: Gpu, size: int) -> Iterator[list[NDArray[Any]]]:
    """Two buffers for a transfer of `size` bytes. Blocks while too many transfers have theirs."""
    with _chunked_transfers:
        yield [gpu.pinned((min(size, CHUNK_BYTES),), np.dtype(np.uint8)) for _ in range(2)]
