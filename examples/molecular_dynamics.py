"""A Lennard-Jones crystal that melts in a periodic box, with a slab of the box on each rank.

    mpiexec -n 2 python examples/molecular_dynamics.py [--size N] [--steps N] [--restart FILE]

In each step, `migrate` hands over the atoms that have left a slab, and sends its neighbours ghosts
of those near its faces. Atoms are then sorted into cells, so that each meets only those nearby.
An atom's first velocity depends on its number alone, so every rank count starts alike. The program
saves a plot of the energies, and a checkpoint from which any number of ranks can go on.
"""

import argparse
import asyncio
import math
import sys
from typing import NamedTuple

import numpy as np

import asyncaccel as aa

# In reduced units: an atom's mass and diameter, and the depth of the potential, are 1.
DENSITY, TEMPERATURE, CUTOFF, DT, SEED = 0.8442, 1.44, 2.5, 0.005, 1
SPACING = (4 / DENSITY) ** (1 / 3)  # of a face-centred cubic lattice, with 4 atoms in each cube
AT_CUTOFF = 4 * (CUTOFF**-12 - CUTOFF**-6)
RECORD_BYTES = 6 * 8  # A checkpoint has each atom's position and velocity, in order of their ids.


class Atoms(NamedTuple):
    ids: aa.Array
    x: aa.Array
    v: aa.Array


class Slab(NamedTuple):
    """A rank's part of the box, which is cut along axis 0."""

    side: float
    rank: int
    ranks: int
    # The cells, which cover the slab and its ghosts, and are no smaller than the cutoff.
    corner: tuple[float, float, float]
    lengths: tuple[float, float, float]
    cells: tuple[int, ...]


def slab_of(comm, size):
    side = size * SPACING
    if side < max(3, comm.size) * CUTOFF:
        sys.exit(f"--size must be at least {math.ceil(max(3, comm.size) * CUTOFF / SPACING)}")
    corner = (side * comm.rank / comm.size - CUTOFF, 0.0, 0.0)
    lengths = (side / comm.size + 2 * CUTOFF, side, side)
    cells = tuple(int(length / CUTOFF) for length in lengths)
    return Slab(side, comm.rank, comm.size, corner, lengths, cells)


@aa.kernel
def place_on_lattice(i, size, atoms):
    cube, site = divmod(atoms.ids[i], 4)
    for axis in range(3):
        is_centred = site not in (0, axis + 1)
        atoms.x[i, axis] = (cube // size**axis % size + is_centred / 2) * SPACING
        atoms.v[i, axis] = math.sqrt(TEMPERATURE) * aa.random.normal(SEED, atoms.ids[i], axis)
    return atoms.v[i, 0], atoms.v[i, 1], atoms.v[i, 2]


@aa.kernel
def remove_drift(index, drift, v):
    v[index] -= drift[index[1]]


@aa.kernel
def kick_and_drift(index, side, atoms, forces):
    atoms.v[index] += DT / 2 * forces[index]
    atoms.x[index] = (atoms.x[index] + DT * atoms.v[index]) % side


@aa.kernel
def kick(index, v, forces):
    v[index] += DT / 2 * forces[index]


@aa.kernel
def find_owner(i, slab, x, owners):
    owners[i] = min(int(x[i, 0] / slab.side * slab.ranks), slab.ranks - 1)


@aa.kernel
def make_ghost(index, slab, x, ghosts, destinations):
    """A copy for the neighbour beyond the lower or the upper face, if the atom is near that."""
    i, face = index
    laps, neighbour = divmod(slab.rank + 2 * face - 1, slab.ranks)
    distance = abs(x[i, 0] - slab.side * (slab.rank + face) / slab.ranks)
    destinations[2 * i + face] = neighbour if distance < CUTOFF else -1
    ghosts[2 * i + face] = x[i]
    ghosts[2 * i + face, 0] -= laps * slab.side


@aa.function
def cell_near(slab, point, neighbour=13):
    """One of the 27 cells around a point, by default the middle one. They wrap around."""
    cell = 0
    for axis in range(3):
        count = slab.cells[axis]
        own = min(int((point[axis] - slab.corner[axis]) / slab.lengths[axis] * count), count - 1)
        cell = cell * count + (own + neighbour // 3**axis % 3 - 1) % count
    return cell


@aa.kernel
def count_in_cell(i, slab, x, counts, places):
    places[i] = aa.atomic_add(counts, cell_near(slab, x[i]), 1)


@aa.kernel
def element(i, counts):
    return counts[i]


@aa.kernel
def put_in_cell(i, slab, x, starts, places, by_cell):
    by_cell[starts[cell_near(slab, x[i])] + places[i]] = x[i]


@aa.kernel
def interact(i, slab, x, starts, by_cell, forces, potentials):
    fx = fy = fz = potential = 0.0
    for neighbour in range(27):
        cell = cell_near(slab, x[i], neighbour)
        for j in range(starts[cell], starts[cell + 1]):
            dx, dy, dz = x[i, 0] - by_cell[j, 0], x[i, 1] - by_cell[j, 1], x[i, 2] - by_cell[j, 2]
            dy -= slab.side * round(dy / slab.side)  # Along axis 0, ghosts are the images.
            dz -= slab.side * round(dz / slab.side)
            r2 = dx * dx + dy * dy + dz * dz
            if 0 < r2 < CUTOFF**2:
                s6 = 1 / r2**3
                push = 24 * s6 * (2 * s6 - 1) / r2
                fx, fy, fz = fx + push * dx, fy + push * dy, fz + push * dz
                potential += (4 * s6 * (s6 - 1) - AT_CUTOFF) / 2
    forces[i, 0], forces[i, 1], forces[i, 2], potentials[i] = fx, fy, fz, potential


@aa.kernel
def energies(i, v, potentials):
    return (v[i, 0] ** 2 + v[i, 1] ** 2 + v[i, 2] ** 2) / 2, potentials[i]


async def send_home(comm, queue, slab, atoms):
    owners = queue.empty(len(atoms.x), np.int32)
    queue.launch(find_owner, len(owners), slab, atoms.x, owners)
    return Atoms(*await comm.migrate(owners, *atoms, queue=queue))


async def with_ghosts(comm, queue, slab, x):
    n = len(x)
    ghosts, destinations = queue.empty((2 * n, 3)), queue.empty(2 * n, np.int32)
    queue.launch(make_ghost, (n, 2), slab, x, ghosts, destinations)
    (ghosts,) = await comm.migrate(destinations, ghosts, queue=queue)
    both = queue.empty((n + len(ghosts), 3))
    queue.memcpy(both[:n], x)
    queue.memcpy(both[n:], ghosts)
    return both


def sort_by_cell(queue, slab, x):
    """Cell k has the positions `by_cell[starts[k] : starts[k + 1]]`."""
    counts, places = queue.zeros(math.prod(slab.cells) + 1, int), queue.empty(len(x), int)
    starts, by_cell = queue.empty_like(counts), queue.empty_like(x)
    queue.launch(count_in_cell, len(x), slab, x, counts, places)
    queue.launch_scan(element, len(counts), counts, out=starts, inclusive=False)
    queue.launch(put_in_cell, len(x), slab, x, starts, places, by_cell)
    return starts, by_cell


async def simulate(comm, queue, slab, atoms, steps):
    """Velocity Verlet. Gives the atoms, and the kinetic and potential energy at each time."""
    history = []
    for step in range(steps + 1):
        atoms = await send_home(comm, queue, slab, atoms)
        starts, by_cell = sort_by_cell(queue, slab, await with_ghosts(comm, queue, slab, atoms.x))
        n = len(atoms.x)
        forces, potentials = queue.empty((n, 3)), queue.empty(n)
        queue.launch(interact, n, slab, atoms.x, starts, by_cell, forces, potentials)
        if step > 0:
            queue.launch(kick, (n, 3), atoms.v, forces)
        history.append(queue.launch_reduce(energies, n, atoms.v, potentials, comm=comm))
        if step < steps:
            queue.launch(kick_and_drift, (n, 3), slab.side, atoms, forces)
    return atoms, np.array(await aa.all_of(history))


def share_of(comm, size):
    """The ids of the atoms that this rank makes, loads and saves."""
    each = math.ceil(4 * size**3 / comm.size)
    return np.arange(comm.rank * each, min((comm.rank + 1) * each, 4 * size**3))


async def crystal(comm, queue, size):
    ids = queue.to_device(share_of(comm, size))
    atoms = Atoms(ids, queue.empty((len(ids), 3)), queue.empty((len(ids), 3)))
    # A plain sum would be rounded differently on another number of ranks.
    total = queue.launch_reduce(place_on_lattice, len(ids), size, atoms, op=aa.EXACT_SUM, comm=comm)
    drift = tuple(momentum / (4 * size**3) for momentum in await total)
    queue.launch(remove_drift, atoms.v.shape, drift, atoms.v)
    return atoms


async def on_file(comm, path, use, *, writes):
    """MPI-IO blocks, so it runs on a thread, with a communicator of its own."""
    from mpi4py import MPI

    def run(raw):
        mode = MPI.MODE_WRONLY | MPI.MODE_CREATE if writes else MPI.MODE_RDONLY
        file = MPI.File.Open(raw, path, mode)
        use(file)
        file.Close()
        raw.Free()

    await asyncio.to_thread(run, await comm.dup_mpi4py())


async def save(comm, queue, size, atoms, path):
    ids, x, v = await aa.all_of(map(queue.to_host, atoms))
    savers = ids // math.ceil(4 * size**3 / comm.size)
    ids, records = await comm.migrate(savers, ids, np.hstack([x, v]))

    def write(file):
        file.Set_size(4 * size**3 * RECORD_BYTES)
        file.Write_at_all(ids.min() * RECORD_BYTES, records[np.argsort(ids)])

    await on_file(comm, path, write, writes=True)


async def load(comm, queue, size, path):
    ids = share_of(comm, size)
    records = np.empty((len(ids), 6))

    def read(file):
        if file.Get_size() != 4 * size**3 * RECORD_BYTES:
            raise ValueError(f"{path} is not a checkpoint of a box with --size {size}")
        file.Read_at_all(ids[0] * RECORD_BYTES, records)

    await on_file(comm, path, read, writes=False)
    return Atoms(*map(queue.to_device, (ids, records[:, :3], records[:, 3:])))


def plot(history, path):
    from matplotlib.figure import Figure

    figure = Figure()
    axes = figure.add_subplot(xlabel="time", ylabel="energy per atom")
    curves = np.column_stack([history, history.sum(axis=1)])
    axes.plot(DT * np.arange(len(history)), curves, label=["kinetic", "potential", "total"])
    axes.legend()
    figure.savefig(path)


async def main(comm, options):
    size, slab = options.size, slab_of(comm, options.size)
    async with aa.Queue() as queue:
        if options.restart:
            atoms = await load(comm, queue, size, options.restart)
        else:
            atoms = await crystal(comm, queue, size)
        atoms, history = await simulate(comm, queue, slab, atoms, options.steps)
        await save(comm, queue, size, atoms, options.checkpoint)
    if comm.rank == 0:
        history /= 4 * size**3
        plot(history, options.picture)
        first, last = history[[0, -1]].sum(axis=1)
        print(f"device: {queue.device}, ranks: {comm.size}, atoms: {4 * size**3}")
        print(f"energy per atom: {first:.8f} at the start, {last:.8f} at the end")
        print(f"checkpoint: {options.checkpoint}, picture: {options.picture}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=8, help="lattice cubes along each side")
    parser.add_argument("--steps", type=int, default=200, help="time steps")
    parser.add_argument("--restart", help="a checkpoint to start from")
    parser.add_argument("--checkpoint", default="atoms.bin", help="where to save the final atoms")
    parser.add_argument("--picture", default="energies.png", help="where to save the plot")
    options = parser.parse_args()
    if options.steps < 0:
        parser.error("--steps must not be negative")
    aa.run(main, options)
