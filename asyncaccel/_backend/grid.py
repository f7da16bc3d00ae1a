"""Launch shapes for kernels that find their own index."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

from .._kernel.cuda_abi import MAX_BLOCK

Dim3: TypeAlias = tuple[int, int, int]

_DEFAULT_BLOCK = 256
_MAX_THREADS_BY_AXIS = (1024, 1024, 64)
MAX_BLOCKS = 2**31 - 1
_MAX_BLOCKS_BY_AXIS = (MAX_BLOCKS, 65535, 65535)


@dataclass(frozen=True, init=False)
class Grid:
    """A CUDA launch's `blocks`, and `threads` in each: ints, or tuples `(x, y)` or `(x, y, z)`.

    With no blocks, the launch keeps its place in the queue and runs nothing.
    """

    blocks: Dim3
    threads: Dim3

    def __init__(self, blocks: int | tuple[int, ...], threads: int | tuple[int, ...]) -> None:
        object.__setattr__(self, "blocks", _dim3(blocks, "blocks", 0, _MAX_BLOCKS_BY_AXIS))
        object.__setattr__(self, "threads", _dim3(threads, "threads", 1, _MAX_THREADS_BY_AXIS))
        if prod(self.threads) > MAX_BLOCK:
            raise ValueError(f"a block has at most {MAX_BLOCK} threads, and {threads} is more")


def _dim3(sizes: Any, what: str, least: int, most: Dim3) -> Dim3:
    given = [operator.index(size) for size in (sizes if isinstance(sizes, tuple) else (sizes,))]
    if not 1 <= len(given) <= 3:
        raise ValueError(f"{what} needs one to three dimensions, and {sizes} has {len(given)}")
    x, y, z = *given, *(1,) * (3 - len(given))
    if min(x, y, z) < least or x > most[0] or y > most[1] or z > most[2]:
        raise ValueError(f"{what} must be from {least} to {most[: len(given)]}, not {sizes}")
    return x, y, z


def grid_for(extent: Any, block: Any, grain: int | None) -> Grid:
    if grain is not None:
        raise TypeError("grain is for an @aa.kernel; this kernel's threads find their own indices")
    if isinstance(extent, Grid):
        if block is not None:
            raise TypeError(f"{extent} already gives the threads of a block; leave out block=")
        return extent
    try:
        count = operator.index(extent)
        threads = _DEFAULT_BLOCK if block is None else operator.index(block)
    except TypeError:
        raise TypeError(
            "a kernel that finds its own index takes an int extent and block, or "
            f"aa.Grid(blocks, threads), not extent {extent!r} with block={block!r}"
        ) from None
    if count < 0 or threads < 1:
        raise ValueError(
            f"need an extent of 0 or more and a block of 1 or more: {count}, {threads}"
        )
    return Grid(-(-count // threads), threads)
