import math
import sys

import numpy as np
import pytest
from layouts import mpiexec, on_layouts
from support import ROOT

sys.path.append(str(ROOT / "examples"))
import multigrid


def around(u):
    u = np.pad(u, 1)
    return (u[:-2, 1:-1] + u[2:, 1:-1]) + (u[1:-1, :-2] + u[1:-1, 2:])


def v_cycle(u, f):
    """On the whole grid, with a matrix that interpolates along one axis."""

    def smooth(u):
        for colour in range(2):
            u = np.where(np.indices(u.shape).sum(axis=0) % 2 == colour, (f + around(u)) / 4, u)
        return u

    u = smooth(u)
    if len(u) == 1:
        return u
    distances = np.arange(len(u))[:, None] - np.arange(1, len(u), 2)
    up = np.maximum(0, 1 - abs(distances) / 2)
    coarse_f = up.T @ (f + around(u) - 4 * u) @ up
    return smooth(u + up @ v_cycle(np.zeros_like(coarse_f), coarse_f) @ up.T)


def reference_norms(levels, cycles):
    x = np.arange(1, 2**levels) / 2**levels
    f = 2 * np.add.outer(x * (1 - x), x * (1 - x)) / 4**levels
    fields = [np.zeros_like(f)]
    for _ in range(cycles):
        fields.append(v_cycle(fields[-1], f))
    return [np.linalg.norm(f + around(u) - 4 * u) for u in fields]


@on_layouts(only=("1x1", "2x1", "3x1", "1x4"))
async def test_the_residuals_are_those_of_the_whole_grid_on_any_number_of_ranks(comm, queue):
    levels = await multigrid.build_levels(comm, queue, 4)
    norms, error = await multigrid.solve(comm, queue, levels, 5)
    np.testing.assert_allclose(norms, reference_norms(4, 5), rtol=1e-8)
    assert (norms[-1] / norms[0]) ** (1 / 5) < 0.15
    assert error < 1e-5
    points = math.prod(part.stop - part.start for part in levels[-1].halo.owned)
    assert sorted(await comm.allgather(points)) == [0] * (comm.size - 1) + [1]


@pytest.mark.mpi
def test_the_command_prints_the_rate():
    arguments = ("--levels", 6, "--cycles", 4)
    program = ROOT / "examples" / "multigrid.py"
    done = mpiexec(3, program, *arguments, env={"ASYNCACCEL_DEVICE": "cpu"})
    assert done.returncode == 0, done.stderr
    first, *_, last = reference_norms(6, 4)
    assert "on each level: [3, 3, 3, 3, 3, 1]" in done.stdout
    assert f"rate: {(last / first) ** (1 / 4):.6f}" in done.stdout
