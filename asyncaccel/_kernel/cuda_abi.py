"""What generated CUDA code and its launcher agree on.

Every entry takes nothing but 64-bit words. An `@aa.kernel` has a `Header`, then, as on the CPU,
a reduction's destination, the extent and the arguments. A `numba.cuda.jit` kernel has only its
arguments.
"""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import NamedTuple

MAX_BLOCK = 1024
OUT_OF_BOUNDS = 2**30  # A status that none of Numba's own exceptions has.


class Stage(IntEnum):
    """Whether a reduction's block runs the kernel or merges totals, and where it stores its own."""

    SWEEP_TO_PARTIAL = 0
    SWEEP_TO_RESULT = 1
    MERGE_TO_RESULT = 2


class Header(NamedTuple):
    """The words that differ between the launches of one operation."""

    begin: int
    end: int
    status: int  # With bounds checks, the address of a word that a failing thread sets.
    stage: int = 0
    partials: int = 0  # The address of this launch's first partial total.

    def words(self) -> bytes:
        return _HEADER.pack(*self)


_HEADER = struct.Struct(f"{len(Header._fields)}q")
