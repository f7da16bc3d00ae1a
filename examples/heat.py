"""The 2-D heat equation on a plate with a hot disc and cold edges, split over the ranks.

    mpiexec -n 4 python examples/heat.py [--size N] [--steps N] [--picture heat.png]

Each step updates the interior of a block while its ghosts travel, and then its boundary. The steps
are recorded once and replayed. The field has the same bits for any number of ranks, which the
printed checksum shows.
"""

import argparse
import zlib

import numpy as np

import asyncaccel as aa

# Diffusivity · dt / dx², stable up to 1/4. Products with a power of two are exact, so it does not
# matter whether a compiler fuses them with the sums.
RATE = 1 / 8


@aa.kernel
def diffuse(cell, u, new):
    i, j = cell
    around = (u[i - 1, j] + u[i + 1, j]) + (u[i, j - 1] + u[i, j + 1])
    new[i, j] = u[i, j] + RATE * (around - 4 * u[i, j])


@aa.kernel
def heat(cell, u):
    return u[cell]


def step(queue, halo, u, new):
    """Submit one time step from `u` to `new`."""
    ghosts = halo.exchange(u, queue=queue, detached=True)
    queue.launch(diffuse, halo.interior, aa.read(u, halo.owned), new)
    queue.launch(diffuse, halo.boundary, u, new, after=ghosts)


def initial_field(halo, size):
    """This rank's block. Ghosts beyond the plate's edges are never written, and so stay cold."""
    y, x = np.ogrid[halo.global_slices]
    field = np.zeros(halo.local_shape)
    field[halo.owned] = (5 * x - 3 * size) ** 2 + (5 * y - 2 * size) ** 2 < size**2
    return field


async def simulate(comm, size, steps):
    """Give the total heat, and on rank 0 the whole field."""
    with await aa.Halo.grid(comm, (size, size)) as halo:
        async with aa.Queue() as queue:
            u = queue.to_device(initial_field(halo, size))
            new = queue.zeros_like(u)
            # A graph keeps the arrays that it was recorded with, so it goes there and back.
            with queue.record() as two_steps:
                step(queue, halo, u, new)
                step(queue, halo, new, u)
            queue.replay(two_steps, times=steps // 2)
            if steps % 2:
                step(queue, halo, u, new)
                u = new
            total = await queue.launch_reduce(heat, halo.owned, u, op=aa.EXACT_SUM, comm=comm)
            block = await queue.to_host(u[halo.owned])

    blocks = await comm.gather_object((halo.global_slices, block))
    if comm.rank != 0:
        return total, None
    field = np.empty((size, size))
    for place, block in blocks:
        field[place] = block
    return total, field


async def main(comm, options):
    total, field = await simulate(comm, options.size, options.steps)
    if comm.rank == 0:
        from matplotlib.image import imsave

        imsave(options.picture, field, vmin=0, vmax=1, cmap="inferno", origin="lower")
        print(f"device: {aa.device()}, ranks: {comm.size}")
        print(f"total heat: {float(total)!r}")
        print(f"checksum: {zlib.crc32(field):08x}")
        print(f"picture: {options.picture}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=128, help="cells along each side")
    parser.add_argument("--steps", type=int, default=400, help="time steps")
    parser.add_argument("--picture", default="heat.png", help="where to save the final field")
    aa.run(main, parser.parse_args())
