"""`python -m asyncaccel`."""

import os
import subprocess
import sys
import tomllib
from pkgutil import resolve_name

import numpy as np
from support import ROOT

import asyncaccel as aa
from asyncaccel import __main__ as command


def output_without(packages, tmp_path, source):
    for package in packages:
        (tmp_path / f"{package}.py").write_text(source)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    return subprocess.check_output(
        [sys.executable, "-m", "asyncaccel", "--no-check"],
        env=os.environ | {"PYTHONPATH": path},
        text=True,
    )


def test_it_lists_versions_and_mpi_and_checks_every_device(capsys):
    script = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert resolve_name(script["asyncaccel"])([]) == 0
    output = capsys.readouterr().out
    assert f"numpy {np.__version__}" in output
    assert all(f"{device}: {device.name}" in output for device in aa.devices())
    assert output.count("self-check passed") == len(aa.devices())
    assert "MPI_THREAD_MULTIPLE\n  CUDA-aware: " in output


def test_it_says_why_cuda_and_mpi_are_unavailable(tmp_path):
    output = output_without(["cupy", "mpi4py"], tmp_path, "raise ImportError('not here')")
    assert "CUDA is not available: " in output
    assert "no NVIDIA driver" in output or "the extra `cuda13`" in output
    assert "MPI is not available: " in output
    assert "install asyncaccel[mpi]" in output


def test_it_survives_an_mpi_that_ends_the_process(tmp_path):
    output = output_without(["mpi4py"], tmp_path, "raise SystemExit('no fabric')")
    assert "starting it ended the process with status 1" in output
    assert "no fabric" in output


def test_a_device_that_gives_wrong_values_fails_the_command(capsys, monkeypatch):
    @aa.kernel
    def wrong(i, x):
        return x[i]

    monkeypatch.setattr(command, "_double", wrong)
    monkeypatch.setattr(command, "devices", lambda: [aa.device("cpu")])
    monkeypatch.setattr(command, "describe_mpi", list)
    assert command.main([]) == 1
    assert "self-check of cpu FAILED" in capsys.readouterr().out
