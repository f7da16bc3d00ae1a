"""Small blocks that are cut from a few large ones.

Each pending reduction needs some memory to itself, and an allocation by the driver may make all
streams wait for each other. So a burst of a thousand must not make a thousand allocations.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cupy

#: A slab has room for as many blocks as one stream can have tasks pending, up to this size.
_BLOCKS, _AMPLE_BYTES = 400, 1 << 22
#: The pool's blocks are multiples of this.
_UNIT_BYTES = 512


class _NoRoom(Exception):
    pass


class Slabs:
    """CuPy's pool cuts and joins the blocks. A new slab is at least as large as all before it."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate = allocate
        self.pool = cupy.cuda.MemoryPool(self._new_slab)
        self._may_grow = False

    def malloc(self, size: int) -> Any:
        """The GPU's context and its default stream must be current."""
        while True:
            with suppress(_NoRoom):
                return self.pool.malloc(size)
            ample = min(_BLOCKS * max(size, _UNIT_BYTES), _AMPLE_BYTES)
            self._may_grow = True
            try:
                # Left to itself, the pool would allocate only what is asked for. This block is
                # dropped at once, for it to cut up.
                with suppress(_NoRoom):  # another thread has just added one
                    self.pool.malloc(max(size, ample, self.pool.total_bytes()))
            except MemoryError:
                with suppress(_NoRoom):
                    return self.pool.malloc(size)
            finally:
                self._may_grow = False

    def _new_slab(self, size: int) -> Any:
        if not self._may_grow:
            raise _NoRoom
        return self._allocate(size)
