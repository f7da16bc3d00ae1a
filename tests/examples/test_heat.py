import math
import sys
import zlib

import numpy as np
import pytest
from layouts import mpiexec, on_layouts
from support import ROOT

sys.path.append(str(ROOT / "examples"))
import heat


def reference(size, steps):
    y, x = np.indices((size, size))
    u = np.pad(1.0 * ((5 * x - 3 * size) ** 2 + (5 * y - 2 * size) ** 2 < size**2), 1)
    for _ in range(steps):
        around = (u[:-2, 1:-1] + u[2:, 1:-1]) + (u[1:-1, :-2] + u[1:-1, 2:])
        u[1:-1, 1:-1] += heat.RATE * (around - 4 * u[1:-1, 1:-1])
    return u[1:-1, 1:-1].copy()


@on_layouts
async def test_the_field_has_numpys_bits_on_any_number_of_ranks(comm, queue):
    total, field = await heat.simulate(comm, 23, 41)
    expected = reference(23, 41)
    assert total == math.fsum(expected.flat)
    if comm.rank == 0:
        np.testing.assert_array_equal(field, expected)


@pytest.mark.mpi
def test_the_command_saves_a_picture(tmp_path):
    from matplotlib.image import imread

    picture = tmp_path / "field.png"
    arguments = ("--size", 20, "--steps", 6, "--picture", picture)
    done = mpiexec(2, ROOT / "examples" / "heat.py", *arguments, env={"ASYNCACCEL_DEVICE": "cpu"})
    assert done.returncode == 0, done.stderr
    assert f"checksum: {zlib.crc32(reference(20, 6)):08x}" in done.stdout
    brightness = imread(picture)[::-1, :, :3].sum(axis=2)
    assert brightness.shape == (20, 20)
    assert brightness[8, 12] > 10 * brightness[0, 0]
