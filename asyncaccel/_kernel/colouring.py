"""Plans for face loops: groups of faces, coloured so that groups of one colour share no cell.

One thread runs a group in order, and the colours run one after another. The slow steps are
kernels themselves, so they are cached on disk and hold no GIL.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .cpu import CpuCode
from .extents import index_dtype
from .frozen import Snapshot
from .language import Kernel, function, kernel
from .source import Source
from .spec import KernelSpec

Integers: TypeAlias = NDArray[Any]

_BLOCKS_PER_THREAD = 32
_SMALLEST_BLOCK = 128
_MOST_PARTS = 128
_MOST_COLOURS = 62  # One bit each, in an int64 for each cell.
#: Each costs a launch. Elements get more, as some thirty tetrahedra meet at a node.
_FACE_COLOURS = 16

_compiled: dict[tuple[Kernel, tuple[Any, ...]], CpuCode] = {}


def plan_faces(
    cells: Integers, threads: int | None
) -> tuple[Integers | None, Integers, tuple[int, ...]]:
    """Group the rows of the `(n, k)` table `cells`, for CPU threads or a GPU.

    Gives the order of the rows (None for their own), each group's span of that order, and the
    groups at which the colours begin and end.
    """
    count = len(cells)
    order: Integers | None = None
    if count <= 1 or threads == 1:
        spans, sizes = np.array([[0, count]]), np.array([1])
    else:
        cells, cell_count = _compact(cells)
        if threads is None:
            order, spans, sizes = _coloured_faces(cells, cell_count, 1)
        elif blocks := _consecutive_blocks(cells, cell_count, threads):
            spans, sizes = blocks
        elif cells.shape[1] <= 2:
            order, spans, sizes = _tiles(cells, cell_count, threads)
        else:
            order, spans, sizes = _scattered_elements(cells, cell_count, threads)
    return order, spans, (0, *np.cumsum(sizes[sizes > 0]).tolist())


def _compact(cells: Integers) -> tuple[Integers, int]:
    """Renumber cells whose numbers are too sparse to index a table with."""
    cell_count = int(cells.max()) + 1
    if cell_count <= 16 * cells.size:
        return cells, cell_count
    numbers, renumbered = np.unique(cells, return_inverse=True)
    return renumbered.reshape(cells.shape).astype(cells.dtype), len(numbers)


def _consecutive_blocks(
    cells: Integers, cell_count: int, threads: int
) -> tuple[Integers, Integers] | None:
    """Long runs of faces in their own order, which stream through memory as a plain loop does.

    Gives None if so many runs touch each other that the threads would mostly wait.
    """
    size = max(-(-len(cells) // (_BLOCKS_PER_THREAD * threads)), _SMALLEST_BLOCK)
    colours = _colour(cells, cell_count, size, _MOST_COLOURS)
    sizes = np.bincount(colours)
    rounds = np.sum(-(-sizes // threads))
    if len(sizes) > _MOST_COLOURS or rounds > max(1.5 * len(colours) / threads, 4):
        return None
    starts = np.argsort(colours, kind="stable") * size
    return np.stack([starts, np.minimum(starts + size, len(cells))], axis=1), sizes


def _tiles(cells: Integers, cell_count: int, threads: int) -> tuple[Integers, Integers, Integers]:
    """For faces in no useful order: split the cells into parts, and group by the pair of parts.

    The faces within a part come first. The other pairs meet as in a round-robin tournament.
    """
    parts = min(2 * threads, _MOST_PARTS)
    low, high = np.triu_indices(parts)
    last = parts - 1
    rounds = np.where(low == high, 0, 1 + np.where(high == last, 2 * low, low + high) % last)
    schedule = np.argsort(rounds, kind="stable")
    tile_of = np.empty((parts, parts), np.int16)
    tile_of[low[schedule], high[schedule]] = tile_of[high[schedule], low[schedule]] = range(
        len(low)
    )

    tiles = np.empty(len(cells), np.int16)
    _run(_find_tile, len(cells), cells, parts / cell_count, tile_of, tiles)
    order, bounds = _sort(tiles, len(low))
    return order, _spans(bounds), np.bincount(rounds)


def _scattered_elements(
    cells: Integers, cell_count: int, threads: int
) -> tuple[Integers, Integers, Integers]:
    """Likewise for more than two cells, which no pair of parts need hold.

    If neighbouring cells have similar numbers, sorting gives the rows a useful order.
    """
    order, _ = _sort(cells[:, 0], cell_count)
    if blocks := _consecutive_blocks(cells[order], cell_count, threads):
        return order, *blocks
    return _coloured_faces(cells, cell_count, _SMALLEST_BLOCK)


def _coloured_faces(
    cells: Integers, cell_count: int, size: int
) -> tuple[Integers, Integers, Integers]:
    """Each face gets a colour, and a thread gets `size` faces of one colour.

    Cells with very many faces use up the colours. The faces left over form one last phase, with
    a thread for each cluster that hangs together.
    """
    limit = _FACE_COLOURS if cells.shape[1] <= 2 else _MOST_COLOURS
    order, bounds = _sort(_colour(cells, cell_count, 1, limit), limit + 1)
    coloured, sizes = bounds[-2], -(-np.diff(bounds) // size)
    runs = [np.arange(begin, end, size) for begin, end in pairwise(bounds[:-1])]
    starts = np.concatenate([*runs, [coloured]], dtype=order.dtype)
    if sizes[-1]:
        left = order[coloured:]
        clusters = np.empty(len(left), np.int64)
        _run(_find_clusters, 1, cells[left], np.arange(cell_count), clusters)
        left[:] = left[np.argsort(clusters, kind="stable")]
        members = np.unique(clusters, return_counts=True)[1]
        starts, sizes[-1] = np.append(starts, coloured + np.cumsum(members)), len(members)
    return order, _spans(starts), sizes


def _spans(bounds: Integers) -> Integers:
    return np.stack([bounds[:-1], bounds[1:]], axis=1)


def _colour(cells: Integers, cell_count: int, size: int, limit: int) -> Integers:
    """The first free colour for each block of `size` faces, or `limit` where none is."""
    colours = np.empty(-(-len(cells) // size), np.int16)
    taken = np.zeros(cell_count, np.int64)
    _run(
        _colour_block, len(colours), cells.reshape(-1), size * cells.shape[1], limit, taken, colours
    )
    return colours


def _sort(keys: Integers, key_count: int) -> tuple[Integers, Integers]:
    """A stable counting sort: the order, and where each key's run begins and ends."""
    bounds = np.zeros(key_count + 1, np.int64)
    _run(_count_key, len(keys), keys, bounds[1:])
    np.cumsum(bounds, out=bounds)
    order = np.empty(len(keys), index_dtype(len(keys)))
    _run(_place_key, len(keys), keys, bounds.copy(), order)
    return order, bounds


def _run(step: Kernel, count: int, *args: Any) -> None:
    """Run a step's indices in order, on this thread."""
    extent, extent_words = _native.pack(((0, count),))
    signature, words = _native.pack(args)
    if (step, signature) not in _compiled:
        spec = KernelSpec(Source(step.py_func, Snapshot(), boundscheck=False), extent, signature)
        _compiled[step, signature] = CpuCode(spec)
    _compiled[step, signature].run_here(extent_words + words, count)


@kernel
def _colour_block(block: int, cells: Any, size: int, limit: int, taken: Any, colours: Any) -> None:
    first, last = block * size, min((block + 1) * size, cells.size)
    forbidden = 0
    for k in range(first, last):
        forbidden |= taken[cells[k]]
    colour = 0
    while colour < limit and (forbidden >> colour) & 1:
        colour += 1
    colours[block] = colour
    for k in range(first, last):
        taken[cells[k]] |= 1 << colour


@kernel
def _find_tile(face: int, cells: Any, parts_per_cell: float, tile_of: Any, tiles: Any) -> None:
    one, other = cells[face, 0], cells[face, cells.shape[1] - 1]
    tiles[face] = tile_of[int(one * parts_per_cell), int(other * parts_per_cell)]


@kernel
def _count_key(k: int, keys: Any, counts: Any) -> None:
    counts[keys[k]] += 1


@kernel
def _place_key(k: int, keys: Any, cursors: Any, order: Any) -> None:
    order[cursors[keys[k]]] = k
    cursors[keys[k]] += 1


@function
def _root(parents: Any, cell: int) -> int:
    while parents[cell] != cell:
        parents[cell] = parents[parents[cell]]
        cell = parents[cell]
    return cell


@kernel
def _find_clusters(_: int, cells: Any, parents: Any, clusters: Any) -> None:
    for face in range(len(cells)):
        for k in range(1, cells.shape[1]):
            parents[_root(parents, cells[face, 0])] = _root(parents, cells[face, k])
    for face in range(len(cells)):
        clusters[face] = _root(parents, cells[face, 0])
