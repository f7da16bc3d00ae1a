import functools
import itertools
import re
import sys

import numpy as np
import pytest
from layouts import mpiexec, on_layouts
from numpy.testing import assert_allclose, assert_array_equal
from support import ROOT

import asyncaccel as aa

sys.path.append(str(ROOT / "examples"))
import molecular_dynamics as md

SIZE, COUNT, STEPS = 5, 500, 12
SIDE = SIZE * md.SPACING


def forces_and_potential(x):
    """From all pairs, with no cells and no ghosts."""
    d = (x[:, None] - x + SIDE / 2) % SIDE - SIDE / 2
    r = np.linalg.norm(d, axis=2)
    r[(r == 0) | (r >= 2.5)] = np.inf
    forces = np.einsum("ij,ijk->ik", 48 / r**14 - 24 / r**8, d)
    return forces, 2 * (r**-12 - r**-6 - (2.5**-12 - 2.5**-6))[r < np.inf].sum()


@functools.cache
def reference():
    """At each time: the atoms' positions and velocities side by side, and the two energies."""
    sites = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2
    cubes = np.array(list(itertools.product(range(SIZE), repeat=3)))[:, None, ::-1]
    x = (cubes + sites).reshape(COUNT, 3) * md.SPACING
    v = 1.2 * np.array([[aa.random.normal(md.SEED, i, k) for k in range(3)] for i in range(COUNT)])
    v -= v.mean(axis=0)
    forces, potential = forces_and_potential(x)
    states, energies = [], []
    for _ in range(STEPS + 1):
        states.append(np.hstack([x, v]))
        energies.append([(v**2).sum() / 2, potential])
        v = v + md.DT / 2 * forces
        x = (x + md.DT * v) % SIDE
        forces, potential = forces_and_potential(x)
        v = v + md.DT / 2 * forces
    return states, np.array(energies)


async def all_atoms(comm, queue, atoms):
    ids, x, v = [await comm.allgatherv(await queue.to_host(each)) for each in atoms]
    assert sorted(ids) == list(range(COUNT))
    return np.hstack([x, v])[np.argsort(ids)]


@on_layouts(only=("1x1", "2x1", "3x1"))
async def test_the_atoms_move_as_all_pairs_say_on_any_number_of_ranks(comm, queue, tmp_path):
    states, energies = reference()
    atoms = await md.crystal(comm, queue, SIZE)
    async with await comm.split(comm.rank) as alone:
        start = await all_atoms(alone, queue, await md.crystal(alone, queue, SIZE))
    assert_array_equal(await all_atoms(comm, queue, atoms), start)

    atoms, history = await md.simulate(comm, queue, md.slab_of(comm, SIZE), atoms, STEPS)
    end = await all_atoms(comm, queue, atoms)
    assert_allclose(end, states[-1], atol=1e-9)
    assert_allclose(history, energies, rtol=1e-10)
    assert ((await queue.to_host(atoms.x))[:, 0] // (SIDE / comm.size) == comm.rank).all()

    if comm.size > 1:
        path = tmp_path / "atoms.bin"
        await md.save(comm, queue, SIZE, atoms, str(path))
        loaded = await md.load(comm, queue, SIZE, str(path))
        assert_array_equal(await all_atoms(comm, queue, loaded), end)
        assert_array_equal(np.fromfile(path), end.ravel())


@pytest.mark.mpi
def test_the_command_conserves_energy_across_a_restart_on_other_ranks(tmp_path):
    from matplotlib.image import imread

    checkpoint, picture = tmp_path / "atoms.bin", tmp_path / "energies.png"

    def run(processes, *arguments):
        files = ("--checkpoint", checkpoint, "--picture", picture)
        program = (ROOT / "examples" / "molecular_dynamics.py", "--size", SIZE, *files)
        done = mpiexec(processes, *program, *arguments, env={"ASYNCACCEL_DEVICE": "cpu"})
        assert done.returncode == 0, done.stderr
        return [float(energy) for energy in re.findall(r"(\S+) at the", done.stdout)]

    checkpoint.write_bytes(bytes(100_000))
    start, saved = run(2, "--steps", STEPS)
    assert_allclose(np.fromfile(checkpoint), reference()[0][-1].ravel(), atol=1e-9)
    loaded, end = run(0, "--steps", 150, "--restart", checkpoint)
    assert loaded == pytest.approx(saved, abs=2e-8)
    assert end == pytest.approx(start, rel=1e-3)
    assert len(np.unique(imread(picture))) > 2
