"""What generated CUDA code and its launcher agree on.

Every entry takes nothing but 64-bit words. An `@aa.kernel` has a `Header`, then, as on the CPU,
a reduction's destination, the extent, the arguments and what it captures. A `numba.cuda.jit` kernel
has only its arguments.

An `@aa.kernel` has two entries. One checks every subscript, and loops so that it fits any grid. The
other is for launches in which the proof of `codegen.proofs` holds, and leaves those checks out.
Outside a reduction it has no loop either; in one it only sweeps, and merges nothing.
"""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import NamedTuple

from .failures import FailureTables

MAX_BLOCK = 1024
#: A scan's threads, and the values of each. An odd number spreads them over shared memory's banks.
SCAN_BLOCK, SCAN_GRAIN = 256, 7


class Stage(IntEnum):
    """Whether a reduction's block runs the kernel or merges totals, and where it stores its own."""

    SWEEP_TO_PARTIAL = 0
    SWEEP_TO_RESULT = 1
    MERGE_TO_RESULT = 2


class Header(NamedTuple):
    """The words that differ between the launches of one operation."""

    begin: int
    end: int
    record: int = 0  # The address of the failure record.
    node: int = 0  # What a failing thread writes into the record's field of that name.
    stage: int = 0
    partials: int = 0  # The address of this launch's first partial total.

    def words(self) -> bytes:
        return _HEADER.pack(*self)


_HEADER = struct.Struct(f"{len(Header._fields)}q")


class Split(NamedTuple):
    """How the threads of a reduction along an axis divide their work, in powers of two.

    The lowest `near_bits` of a thread's number choose among results that are neighbours in memory.
    The next `lane_bits` choose among the threads that share a result, and the rest among further
    results. If there are too few results to fill the GPU, blocks share the axis by `segment_bits`.
    """

    near_bits: int
    lane_bits: int
    segment_bits: int


class Entries(NamedTuple):
    """What the launcher must know of the PTX of an `@aa.kernel`."""

    checked: str
    #: None if it would be no faster.
    proved: str | None
    proof: list[tuple[int, int, int]]
    checked_can_fail: bool
    proved_can_fail: bool
    #: For a box, the word of each axis' size, counted from the extent's first.
    size_words: list[int]
    #: For a reduction: the dtypes that the kernel returns, and whether as a tuple.
    returns: tuple[list[str], bool] | None
    failures: FailureTables
    #: Numba's descriptions of exceptions, by the first word of their hash.
    descriptions: dict[int, bytes]
