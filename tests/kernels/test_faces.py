"""Faces that share a cell never run at once."""

from itertools import pairwise, product

import numpy as np
import pytest
from scipy.spatial import Delaunay

import asyncaccel as aa
from asyncaccel._kernel.planning import plan_extent


def grid_faces(side):
    cells = np.arange(side * side).reshape(side, side)
    pairs = [(cells[:, :-1], cells[:, 1:]), (cells[:-1], cells[1:])]
    return np.concatenate([np.stack(pair, axis=-1).reshape(-1, 2) for pair in pairs])


def hexahedra(side):
    nodes, corners = np.arange(side**3).reshape((side,) * 3), (slice(-1), slice(1, None))
    return np.stack([nodes[corner].ravel() for corner in product(corners, repeat=3)], axis=1)


def meshes():
    rng = np.random.default_rng(10)
    hub = grid_faces(70)
    hub[::2, 1] = 17
    return {
        "ordered": grid_faces(70),
        "shuffled": rng.permutation(grid_faces(70)),
        "random": rng.integers(0, 500, (6000, 2)),
        "hub": hub,
        "same cell twice": np.repeat(rng.integers(0, 900, (3000, 1)), 2, axis=1),
        "boundary": rng.integers(0, 60, 5000),
        "one": np.array([[3, 4]]),
        "none": np.empty((0, 2), int),
        "hexahedra": hexahedra(16),
        "shuffled hexahedra": rng.permutation(hexahedra(16)),
        "renumbered hexahedra": rng.permutation(16**3)[hexahedra(16)],
        "fan of triangles": np.column_stack([grid_faces(30), np.arange(1740) % 3])[:, [0, 2, 1]],
        "no tetrahedra": np.empty((0, 4), int),
    }


MESHES = meshes()


@aa.kernel
def scatter(face, cells, flux, sums):
    for side in range(cells.shape[1]):
        sums[cells[face, side]] += flux[face]
    return flux[face]


def as_table(cells):
    return cells if cells.ndim == 2 else cells[:, None]


def assert_safe(extent, cells, rows, threads):
    """Look at the plan itself, since a race need not show in any one run."""
    (spans, ids), phases = plan_extent(extent, threads)
    visited = []
    for begin, end in pairwise(phases):
        owners = {}
        for group, (first, last) in enumerate(spans[begin:end]):
            faces = ids[first:last].tolist() if ids.size else range(first, last)
            visited += faces
            for cell in cells[faces].ravel().tolist():
                assert owners.setdefault(cell, group) == group
    assert sorted(visited) == sorted(rows)


@pytest.mark.parametrize("threads", [1, 2, 7, None])
@pytest.mark.parametrize("mesh", MESHES)
def test_a_plan_covers_each_face_once_and_keeps_neighbours_apart(mesh, threads):
    cells = MESHES[mesh]
    assert_safe(aa.Faces(cells), cells, range(len(cells)), threads)
    subset = np.random.default_rng(11).permutation(len(cells))[::2]
    assert_safe(aa.Faces(cells, subset=subset), cells, subset, threads)


def test_cell_numbers_may_be_sparse():
    cells = MESHES["random"] * 10**12
    assert_safe(aa.Faces(cells), cells, range(len(cells)), 2)


def test_an_ordered_mesh_keeps_its_order_and_a_hub_costs_few_launches():
    index_space, phases = plan_extent(aa.Faces(grid_faces(200)), 2)
    assert index_space.ids.size == 0
    assert len(index_space.spans) >= 8 * (len(phases) - 1)
    assert len(plan_extent(aa.Faces(MESHES["hub"]), None).phases) < 20


@pytest.mark.parametrize("threads", [2, None])
def test_tetrahedra_in_no_order_leave_no_thread_with_much_of_the_work(threads):
    cells = Delaunay(np.random.default_rng(13).random((4000, 3))).simplices
    (spans, _), phases = plan_extent(aa.Faces(cells), threads)
    assert np.diff(spans).max() < len(cells) / 40 and len(phases) <= 64


@pytest.mark.parametrize("mesh", MESHES)
async def test_plain_additions_into_cells_are_right_and_repeatable(queue, mesh):
    cells = MESHES[mesh]
    table, flux = as_table(cells), np.random.default_rng(12).random(len(cells))
    expected = np.zeros(5000)
    np.add.at(expected, table, flux[:, None])
    faces, arguments = aa.Faces(cells), (queue.to_device(table), queue.to_device(flux))

    first, second = queue.zeros(5000), queue.zeros(5000)
    queue.launch(scatter, faces, *arguments, first)
    assert await queue.launch_reduce(scatter, faces, *arguments, second) == pytest.approx(
        flux.sum()
    )
    np.testing.assert_allclose(await queue.to_host(first), expected)
    np.testing.assert_array_equal(await queue.to_host(first), await queue.to_host(second))


def test_one_faces_object_serves_every_device():
    cells = np.array([[0, 1], [-1, 2], [1, 2], [2, 0]])
    faces = aa.Faces(cells, subset=[3, 0])
    for device in aa.devices():
        with aa.Queue(device) as queue:
            sums, flux = queue.zeros(3), queue.to_device(np.array([1.0, 2.0, 4.0, 8.0]))
            queue.launch(scatter, faces, queue.to_device(cells), flux, sums)
            assert queue.to_host(sums).wait().tolist() == [9, 1, 8]


@pytest.mark.parametrize(
    ("cells", "subset", "error", "message"),
    [
        ([[[0, 1]]], None, ValueError, r"shape \(n, k\)"),
        ([[]], None, ValueError, r"not \(1, 0\)"),
        ([[0, -1]], None, ValueError, "cell number -1"),
        ([[0.0, 1.0]], None, TypeError, "integers"),
        ([[0, 1]], [1], ValueError, "has 1 rows"),
        ([[0, 1]], [[0]], ValueError, "subset"),
    ],
)
def test_bad_tables_are_refused(cells, subset, error, message):
    with pytest.raises(error, match=message):
        aa.Faces(cells, subset=subset)
