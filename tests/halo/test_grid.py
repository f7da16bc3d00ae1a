"""Halos of grids, against padding the whole grid with NumPy."""

import itertools

import numpy as np
import pytest
from layouts import on_layouts

import asyncaccel as aa
from asyncaccel._comm.halo.blocks import GridBlock, checked_split

GRIDS = [
    {"global_shape": (19,), "width": 2, "periodic": True},
    {"global_shape": (13,)},
    {"global_shape": (7, 9)},
    {"global_shape": (6, 6), "periodic": True, "corners": True},
    {"global_shape": (13, 8), "width": (2, 1), "periodic": (False, True), "corners": True},
    {"global_shape": (5, 12), "width": (0, 2), "periodic": True, "dims": (1, 0)},
    {"global_shape": (5, 4, 6), "periodic": (True, False, True)},
    {"global_shape": (4, 7, 6), "width": (1, 2, 1), "periodic": True, "corners": True},
]


def local_cells(halo, global_shape, width=1, periodic=False, corners=False, **placing):
    """For each local cell, the number of the grid's cell that it is or mirrors; else -1."""
    ndim = len(global_shape)
    cells = np.arange(np.prod(global_shape)).reshape(global_shape)
    widths = np.broadcast_to(width, ndim)
    for axis, wraps in enumerate(np.broadcast_to(periodic, ndim)):
        pads = [(widths[axis] * (each == axis),) * 2 for each in range(ndim)]
        cells = np.pad(cells, pads, "wrap") if wraps else np.pad(cells, pads, constant_values=-1)
    parts = zip(halo.global_slices, widths, strict=True)
    cells = cells[tuple(slice(part.start, part.stop + 2 * w) for part, w in parts)]
    places = zip(np.indices(cells.shape), halo.owned, strict=True)
    axes_outside = sum((at < part.start) | (at >= part.stop) for at, part in places)
    return cells if corners else np.where(axes_outside > 1, -1, cells)


def without_ghosts(halo, cells):
    stale = np.full_like(cells, -1)
    stale[halo.owned] = cells[halo.owned]
    return stale


@on_layouts
async def test_ghosts_mirror_the_neighbouring_cells(comm, queue):
    for grid in GRIDS:
        halo = await aa.Halo.grid(comm, **grid)
        cells = local_cells(halo, **grid)
        assert cells.shape == halo.local_shape
        vectors = np.stack([cells, cells], axis=-1).astype(np.float32)
        alone, u, v = (queue.to_device(without_ghosts(halo, c)) for c in (cells, cells, vectors))
        halo.exchange(alone, queue=queue)
        halo.exchange(u, v, queue=queue)
        for array, expected in ((alone, cells), (u, cells), (v, vectors)):
            np.testing.assert_array_equal(await queue.to_host(array), expected, str(grid))


@on_layouts
async def test_accumulate_adds_every_ghost_to_the_cell_that_it_mirrors(comm, queue):
    for grid in GRIDS:
        halo = await aa.Halo.grid(comm, **grid)
        cells = local_cells(halo, **grid)
        u = queue.full(halo.local_shape, 1)
        halo.accumulate(u, queue=queue)
        own = np.bincount(cells[cells >= 0], minlength=np.prod(grid["global_shape"]))
        copies = await comm.allreduce(own)
        np.testing.assert_array_equal(await queue.to_host(u[halo.owned]), copies[cells[halo.owned]])


@on_layouts(only=("1x4", "2x1"))
async def test_local_arrays_may_have_any_strides(comm, queue):
    grid = {"global_shape": (6, 9), "periodic": True, "corners": True}
    halo = await aa.Halo.grid(comm, **grid)
    cells, (height, width) = local_cells(halo, **grid), halo.local_shape
    for u in (
        queue.empty((height, width), int, pitched=True),
        queue.empty((width, height), int).T,
        queue.empty((2 * height, 3 * width), int)[::-2, 1::3],
        queue.empty((height, width, 2), int)[:, ::-1, 1],
    ):
        queue.memcpy(u, without_ghosts(halo, cells))
        halo.exchange(u, queue=queue)
        np.testing.assert_array_equal(await queue.to_host(u), cells)


@on_layouts(only=("1x4", "3x1"))
async def test_both_half_exchanges_make_a_whole_one(comm, queue):
    halo = await aa.Halo.grid(comm, (6, 7), corners=True)
    cells = local_cells(halo, (6, 7), corners=True)
    u = queue.to_device(without_ghosts(halo, cells))
    for half in (halo.send_lower, halo.send_upper, halo.recv_lower, halo.recv_upper):
        half(u, queue=queue)
    np.testing.assert_array_equal(await queue.to_host(u), cells)


@aa.kernel
def mark(cell, marks, value):
    aa.atomic_add(marks, cell, value)


@on_layouts(only=("1x1", "1x4"))
async def test_interior_and_boundary_cover_the_owned_cells_once(comm, queue):
    for grid in GRIDS:
        halo = await aa.Halo.grid(comm, **grid)
        marks = queue.zeros(halo.local_shape, np.int32)
        queue.launch(mark, halo.interior, marks, 1)
        queue.launch(mark, halo.boundary, marks, 10)
        expected = np.zeros(halo.local_shape, np.int32)
        expected[halo.owned] = 10
        expected[tuple(slice(2 * s.start, s.stop - s.start) for s in halo.owned)] = 1
        np.testing.assert_array_equal(await queue.to_host(marks), expected)
        assert np.ravel_multi_index(halo.coords, halo.dims) == comm.rank


def grid_with_cuts(rng, ranks):
    """Small, so that most have empty blocks, and ghosts that reach past a block or a whole lap."""
    ndim = int(rng.integers(1, 4))
    shape, dims = rng.integers(1, 8, ndim).tolist(), [1] * ndim
    for factor in (2, 2, 3):
        if ranks % factor == 0:
            dims[rng.integers(ndim)] *= factor
            ranks //= factor
    inner = [np.sort(rng.integers(0, n + 1, k - 1)) for n, k in zip(shape, dims, strict=True)]
    return {
        "global_shape": shape,
        "width": rng.integers(0, 6 - ndim, ndim).tolist(),
        "periodic": (rng.random(ndim) < 0.6).tolist(),
        "corners": bool(rng.integers(2)),
        "cuts": [np.r_[0, each, length] for each, length in zip(inner, shape, strict=True)],
    }


@on_layouts
async def test_ghosts_of_thin_and_empty_blocks_come_from_their_owners(comm, queue):
    rng = np.random.default_rng(comm.size)
    for _ in range(8):
        grid = grid_with_cuts(rng, comm.size)
        halo = await aa.Halo.grid(comm, **grid)
        assert halo.cuts == tuple(map(tuple, grid["cuts"]))
        cells = local_cells(halo, **grid)
        u, copies = queue.to_device(without_ghosts(halo, cells)), queue.full(cells.shape, 1)
        marks = queue.zeros(cells.shape, np.int32)
        with queue.record() as graph:
            halo.exchange(u, queue=queue)
            halo.accumulate(copies, queue=queue)
            queue.launch(mark, halo.interior, marks, 1)
            queue.launch(mark, halo.boundary, marks, 10)
        queue.replay(graph, times=2)
        halo.accumulate(copies, queue=queue)

        own = np.bincount(cells[cells >= 0], minlength=np.prod(grid["global_shape"]))
        ghosts = (await comm.allreduce(own))[cells[halo.owned]] - 1
        expected = np.zeros(cells.shape, np.int32)
        expected[halo.owned] = 20
        expected[tuple(slice(2 * s.start, max(0, s.stop - s.start)) for s in halo.owned)] = 2
        for array, wanted in ((u, cells), (copies[halo.owned], 1 + 3 * ghosts), (marks, expected)):
            np.testing.assert_array_equal(await queue.to_host(array), wanted, str(grid))


def test_both_ends_list_the_same_cells_for_any_cuts():
    rng = np.random.default_rng(0)
    for ranks in [1, 2, 3, 4, 6, 12] * 25:
        grid = grid_with_cuts(rng, ranks)
        split = checked_split(ranks, dims=None, **grid)
        blocks = [GridBlock(split, rank) for rank in range(ranks)]
        plans, cells = [b.plan() for b in blocks], [local_cells(b, **grid) for b in blocks]
        arrays = list(map(without_ghosts, blocks, cells))
        for source, plan in enumerate(plans):
            for target, span in plan.shared.spans.items():
                ghosts, sent = plans[target].ghosts, arrays[source].flat[plan.shared.rows[span]]
                places = ghosts.rows[ghosts.spans.pop(source)]
                assert len(sent) == len(places)
                arrays[target].flat[places] = sent
        for plan, array, expected in zip(plans, arrays, cells, strict=True):
            assert not plan.ghosts.spans
            np.testing.assert_array_equal(array, expected, str(grid))


@on_layouts(only=("1x1", "3x1"))
async def test_a_grid_may_have_no_cells(comm, queue):
    for width in (0, 2):
        halo = await aa.Halo.grid(comm, (0, 3), width, True, cuts=[[0] * (comm.size + 1), [0, 3]])
        u = queue.full(halo.local_shape, 7, np.int32)
        halo.exchange(u, queue=queue)
        queue.launch(mark, halo.boundary, u, 1)
        assert halo.neighbours == ()
        assert (await queue.to_host(u)).tolist() == [[7] * (3 + 2 * width)] * 2 * width


@on_layouts(only=("1x4",), backends=["cpu"])
async def test_a_halos_cuts_give_the_same_blocks_again(comm, queue):
    halo = await aa.Halo.grid(comm, (7, 9))
    assert halo.cuts == ((0, 4, 7), (0, 5, 9))
    twin = await aa.Halo.grid(comm, (7, 9), dims=(2, 0), cuts=halo.cuts)
    assert (twin.dims, twin.global_slices) == (halo.dims, halo.global_slices)


@pytest.mark.parametrize(
    ("ranks", "shape", "width", "dims", "expected"),
    [
        (4, (100, 100), 1, None, (2, 2)),
        (6, (100, 100), 1, None, (3, 2)),
        (4, (10, 400), 1, None, (1, 4)),
        (12, (60, 60, 60), 1, None, (3, 2, 2)),
        (12, (60, 60, 60), 1, (0, 1, 0), (4, 1, 3)),
        (4, (8, 8), (5, 1), None, (1, 4)),
        (7, 7, 1, None, (7,)),
    ],
)
def test_blocks_are_as_square_as_the_width_allows(ranks, shape, width, dims, expected):
    assert checked_split(ranks, shape, width, False, dims, False).dims == expected


def test_blocks_tile_the_grid_and_differ_by_at_most_one_cell():
    for ranks, shape in itertools.product(range(1, 13), [(12,), (13, 17), (12, 5, 7), (2, 3)]):
        split = checked_split(ranks, shape, 0, False, None, False)
        blocks = [GridBlock(split, rank) for rank in range(ranks)]
        owners = np.zeros(shape, int)
        for block in blocks:
            owners[block.global_slices] += 1
        assert (owners == 1).all()
        assert np.ptp([block.local_shape for block in blocks], axis=0).max() <= 1


def test_a_block_of_a_huge_grid_is_planned_from_its_surface_alone():
    split = checked_split(10**6, (10**7, 10**7), 1, True, None, True)
    plan = GridBlock(split, 123_456).plan()
    assert (len(plan.ghosts.spans), len(plan.ghosts)) == (8, 4 * 10**4 + 4)
