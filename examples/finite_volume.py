"""Green-Gauss gradients on an unstructured mesh of triangles.

    python examples/finite_volume.py [SQUARES_PER_SIDE]

A cell's gradient is the sum, over its faces, of the field's value times the face's normal, divided
by the cell's volume. Each face adds into the cells on both of its sides. `aa.Faces` keeps faces
that share a cell from running at once, so a plain `+=` is right on every device.

On a skewed mesh the value at a face needs the gradient itself, so the sweeps are repeated until
it stops changing. The result is then exact for a linear field, which this program checks.
"""

import argparse
import asyncio
import sys
from typing import NamedTuple

import numpy as np

import asyncaccel as aa

SLOPE = np.array([3.0, -2.0])
TOLERANCE = 1e-10
MAX_SWEEPS = 200


class FaceSet(NamedTuple):
    cells: np.ndarray  # (n, 2) for interior faces, (n,) for boundary faces
    centres: np.ndarray
    normals: np.ndarray  # as long as the face, and pointing out of its first cell


class Mesh(NamedTuple):
    centres: np.ndarray
    volumes: np.ndarray
    interior: FaceSet
    boundary: FaceSet


@aa.function
def value_at(point, left, right, mesh, field, gradient):
    """The value midway between two cells' centres, carried to `point` by their mean gradient."""
    value = (field[left] + field[right]) / 2
    for axis in range(2):
        midway = (mesh.centres[left, axis] + mesh.centres[right, axis]) / 2
        value += (gradient[left, axis] + gradient[right, axis]) / 2 * (point[axis] - midway)
    return value


@aa.kernel
def add_interior_face(face, mesh, field, gradient, sums):
    left, right = mesh.interior.cells[face]
    value = value_at(mesh.interior.centres[face], left, right, mesh, field, gradient)
    for axis in range(2):
        sums[left, axis] += value * mesh.interior.normals[face, axis]
        sums[right, axis] -= value * mesh.interior.normals[face, axis]


@aa.kernel
def add_boundary_face(face, mesh, values, sums):
    for axis in range(2):
        sums[mesh.boundary.cells[face], axis] += values[face] * mesh.boundary.normals[face, axis]


@aa.kernel
def update_gradient(index, mesh, sums, gradient):
    previous = gradient[index]
    gradient[index] = sums[index] / mesh.volumes[index[0]]
    sums[index] = 0
    return abs(gradient[index] - previous)


async def green_gauss(queue, host_mesh, field, boundary_values):
    """The gradient in each cell, and the number of sweeps that it took."""
    interior, boundary = aa.Faces(host_mesh.interior.cells), aa.Faces(host_mesh.boundary.cells)
    mesh, field, boundary_values = (
        to_device(queue, part) for part in (host_mesh, field, boundary_values)
    )
    gradient, sums = queue.zeros(mesh.centres.shape), queue.zeros(mesh.centres.shape)
    for sweep in range(1, MAX_SWEEPS + 1):
        queue.launch(add_interior_face, interior, mesh, field, gradient, sums)
        queue.launch(add_boundary_face, boundary, mesh, boundary_values, sums)
        change = queue.launch_reduce(update_gradient, sums.shape, mesh, sums, gradient, op=aa.MAX)
        if await change < TOLERANCE:
            return await queue.to_host(gradient), sweep
    raise ArithmeticError(f"no convergence in {MAX_SWEEPS} sweeps: the mesh is too skewed")


def to_device(queue, value):
    if isinstance(value, tuple):
        return type(value)(*(to_device(queue, item) for item in value))
    return queue.to_device(value)


def triangulate(side, rng):
    """Points on a shaken grid, and anticlockwise triangles that split each square at random."""
    points = np.indices((side + 1, side + 1), float).transpose(1, 2, 0)
    points[1:-1, 1:-1] += rng.uniform(-0.15, 0.15, (side - 1, side - 1, 2))
    ids = np.arange((side + 1) ** 2).reshape(side + 1, side + 1)
    squares = np.stack([ids[:-1, :-1], ids[1:, :-1], ids[1:, 1:], ids[:-1, 1:]], -1).reshape(-1, 4)
    squares = np.where(rng.random((len(squares), 1)) < 0.5, squares, np.roll(squares, 1, axis=1))
    return points.reshape(-1, 2) / side, squares[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)


def build_mesh(points, triangles):
    corners = points[triangles]
    u, v = corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]
    volumes = 0.5 * (u[:, 0] * v[:, 1] - u[:, 1] * v[:, 0])

    # Edge k belongs to cell k // 3. Sorting brings the two sides of an interior face together.
    edges = np.stack([triangles, np.roll(triangles, -1, axis=1)], -1).reshape(-1, 2)
    keys = edges.min(1) * len(points) + edges.max(1)
    order = np.argsort(keys, kind="stable")
    shared = np.flatnonzero(np.diff(keys[order]) == 0)
    pairs = np.stack([order[shared], order[shared + 1]], axis=1)
    lone = np.setdiff1d(order, pairs)

    def face_set(own_edges, cells):
        start, end = points[edges[own_edges, 0]], points[edges[own_edges, 1]]
        return FaceSet(cells, (start + end) / 2, (end - start)[:, ::-1] * [1, -1])

    return Mesh(
        corners.mean(1), volumes, face_set(pairs[:, 0], pairs // 3), face_set(lone, lone // 3)
    )


async def main(side):
    mesh = build_mesh(*triangulate(side, np.random.default_rng(0)))
    field, boundary_values = 1 + mesh.centres @ SLOPE, 1 + mesh.boundary.centres @ SLOPE
    async with aa.Queue() as queue:
        gradient, sweeps = await green_gauss(queue, mesh, field, boundary_values)
    error = np.abs(gradient - SLOPE).max()
    print(f"device: {queue.device}")
    print(f"cells: {len(mesh.volumes)}")
    print(f"faces: {len(mesh.interior.cells)} interior, {len(mesh.boundary.cells)} boundary")
    print(f"sweeps: {sweeps}")
    print(f"largest error: {error:.1e}")
    if not error < 10 * TOLERANCE:
        sys.exit("the gradient of a linear field should have been exact")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Green-Gauss gradients on an unstructured mesh.")
    parser.add_argument("side", type=int, nargs="?", default=100, help="squares along each side")
    side = parser.parse_args().side
    if side < 1:
        parser.error(f"the mesh needs at least one square along each side, not {side}")
    asyncio.run(main(side))
