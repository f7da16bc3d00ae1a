"""The finite-volume example."""

import runpy
import sys
from pathlib import Path

import numpy as np

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "finite_volume.py")


def test_the_program_finds_the_gradient_of_a_linear_field(device, monkeypatch, capsys):
    monkeypatch.setenv("ASYNCACCEL_DEVICE", device.kind)
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "24"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    report = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert report["device"].startswith(device.kind)
    assert report["faces"] == "1680 interior, 96 boundary"
    assert float(report["largest error"]) < 1e-9


async def test_the_gradient_of_a_curved_field_improves_with_the_mesh(queue):
    example = runpy.run_path(EXAMPLE)
    errors = []
    for side in (8, 32):
        mesh = example["build_mesh"](*example["triangulate"](side, np.random.default_rng(1)))
        values = [(points**2).sum(1) for points in (mesh.centres, mesh.boundary.centres)]
        gradient, _ = await example["green_gauss"](queue, mesh, *values)
        errors.append(np.abs(gradient - 2 * mesh.centres).mean())
    assert errors[1] < errors[0] / 3
