"""Poisson's equation on the unit square by multigrid V-cycles, split over the ranks.

    mpiexec -n 4 python examples/multigrid.py [--levels N] [--cycles N]

Each level has half the points of the one above along each side, down to a single point. A coarse
point stays with the rank that owns the fine point in its place, so blocks get thin and then empty,
which `cuts=` allows. One cycle is recorded and replayed. Every rank count does the same arithmetic,
so the residuals are the same too.
"""

import argparse
import math
from typing import NamedTuple

import numpy as np

import asyncaccel as aa


class Level(NamedTuple):
    halo: aa.Halo
    origin: np.ndarray  # a local index plus this is the global one
    u: aa.Array  # Ghosts beyond the square's edges are never written, and so stay 0.
    f: aa.Array  # the right-hand side, times the spacing squared
    r: aa.Array  # the residual, likewise


@aa.function
def around(u, i, j):
    return (u[i - 1, j] + u[i + 1, j]) + (u[i, j - 1] + u[i, j + 1])


@aa.kernel
def relax(point, colour, u, f):
    """Gauss-Seidel on the red or the black points of a chessboard, which do not read each other."""
    i, j = point
    if (i + j) % 2 == colour:
        u[i, j] = (f[i, j] + around(u, i, j)) / 4


@aa.kernel
def residual(point, u, f, r):
    i, j = point
    r[i, j] = f[i, j] + around(u, i, j) - 4 * u[i, j]


@aa.kernel
def restrict(point, shift, r, coarse_f):
    i, j = 2 * point[0] + shift[0], 2 * point[1] + shift[1]
    corners = (r[i - 1, j - 1] + r[i - 1, j + 1]) + (r[i + 1, j - 1] + r[i + 1, j + 1])
    coarse_f[point] = r[i, j] + around(r, i, j) / 2 + corners / 4


@aa.kernel
def correct(point, shift, coarse_u, u):
    """Interpolate between the nearest coarse points, of which two or all four may be the same."""
    i, j = point[0] - shift[0], point[1] - shift[1]
    below, above = coarse_u[i // 2], coarse_u[(i + 1) // 2]
    u[point] += (below[j // 2] + below[(j + 1) // 2] + above[j // 2] + above[(j + 1) // 2]) / 4


@aa.kernel
def square(point, r):
    return r[point] ** 2


def smooth(queue, level):
    for colour in range(2):
        local_colour = (colour + level.origin.sum()) % 2
        queue.launch(relax, level.halo.owned, local_colour, level.u, level.f)
        level.halo.exchange(level.u, queue=queue)


def v_cycle(queue, fine, *coarser):
    """Submit one cycle. The ghosts of `fine.u` are up to date before it, and after it."""
    smooth(queue, fine)  # which solves the coarsest level's one point exactly
    if not coarser:
        return
    coarse = coarser[0]
    # Coarse point k lies on fine point 2k + 1. In local indices, that is 2k + shift.
    shift = tuple(2 * coarse.origin + 1 - fine.origin)
    queue.launch(residual, fine.halo.owned, fine.u, fine.f, fine.r)
    fine.halo.exchange(fine.r, queue=queue)
    queue.launch(restrict, coarse.halo.owned, shift, fine.r, coarse.f)
    queue.fill(coarse.u, 0)
    v_cycle(queue, *coarser)
    queue.launch(correct, fine.halo.owned, shift, coarse.u, fine.u)
    fine.halo.exchange(fine.u, queue=queue)
    smooth(queue, fine)


async def build_levels(comm, queue, count):
    """From the finest, with 2**count - 1 points along each side, to the coarsest."""
    levels, cuts = [], None
    for k in range(count, 0, -1):
        halo = await aa.Halo.grid(comm, (2**k - 1, 2**k - 1), corners=True, cuts=cuts)
        origin = np.array([part.start - 1 for part in halo.global_slices])
        levels.append(Level(halo, origin, *(queue.zeros(halo.local_shape) for _ in range(3))))
        cuts = [[cut // 2 for cut in axis] for axis in halo.cuts]
    return levels


async def solve(comm, queue, levels, cycles):
    """Give the residual's norm at the start and after each cycle, and the largest error."""
    halo, _, u, f, r = levels[0]
    spacing = 0.5 ** len(levels)
    y, x = ((index + 1) * spacing for index in np.ogrid[halo.global_slices])
    exact = x * (1 - x) * y * (1 - y)  # for which the five-point stencil makes no error
    queue.memcpy(f[halo.owned], 2 * (x * (1 - x) + y * (1 - y)) * spacing**2)

    async def norm():
        queue.launch(residual, halo.owned, u, f, r)
        squares = await queue.launch_reduce(square, halo.owned, r, op=aa.EXACT_SUM, comm=comm)
        return math.sqrt(squares)

    with queue.record() as cycle:
        v_cycle(queue, *levels)
    norms = [await norm()]
    for _ in range(cycles):
        queue.replay(cycle)
        norms.append(await norm())
    errors = np.abs(await queue.to_host(u[halo.owned]) - exact)
    return norms, await comm.allreduce(errors.max(initial=0), aa.MAX)


async def main(comm, options):
    async with aa.Queue() as queue:
        levels = await build_levels(comm, queue, options.levels)
        norms, error = await solve(comm, queue, levels, options.cycles)
    if comm.rank == 0:
        print(f"device: {queue.device}, ranks: {comm.size}")
        busy = [math.prod(len(set(axis)) - 1 for axis in level.halo.cuts) for level in levels]
        print(f"ranks with points, on each level: {busy}")
        for k in range(1, len(norms)):
            print(f"cycle {k}: residual {norms[k]:.6e}")
        print(f"rate: {(norms[-1] / norms[0]) ** (1 / options.cycles):.6f}")
        print(f"largest error: {error:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--levels", type=int, default=8, help="a side has 2**levels - 1 points")
    parser.add_argument("--cycles", type=int, default=10, help="V-cycles")
    options = parser.parse_args()
    if min(options.levels, options.cycles) < 1:
        parser.error("--levels and --cycles must be at least 1")
    aa.run(main, options)
