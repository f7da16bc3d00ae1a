"""The Cholesky example, and the race checker on the other examples."""

import inspect
import runpy
import sys
import textwrap
from functools import partial

import numpy as np
import pytest
from support import ROOT

import asyncaccel as aa

sys.path.append(str(ROOT / "examples"))
import cg
import cholesky


@pytest.mark.parametrize(("order", "tile"), [(40, 8), (23, 5)])
def test_the_tiled_factor_is_numpys_and_has_the_bits_of_running_in_order(
    queue, scheduler, order, tile
):
    host = cholesky.positive_definite(order)
    with aa.check_races():
        in_order, scheduled = (cholesky.timed_factor(q, host, tile)[1] for q in (queue, scheduler))
    np.testing.assert_allclose(scheduled, np.linalg.cholesky(host), atol=1e-13)
    np.testing.assert_array_equal(scheduled, in_order)


EXAMPLES = {
    "cg.py": ["--size", "5"],
    "cg_incomplete_cholesky.py": ["--size", "5"],
    "cholesky.py": ["--tiles", "3", "--tile", "4"],
    "finite_volume.py": ["6"],
    "heat.py": ["--size", "12", "--steps", "6"],
    "pipelines.py": [],
    "streaming.py": [],
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_has_no_race(device, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ASYNCACCEL_DEVICE", str(device))
    monkeypatch.setattr(sys, "argv", [name, *EXAMPLES[name]])
    monkeypatch.setattr(aa, "run", partial(aa.run, ranks_per_process=2))
    status = 0
    with aa.check_races():
        try:
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        except SystemExit as stop:
            status = stop.code
    assert not status
    assert capsys.readouterr().out


def solve(method, ranks):
    options = cg.parse_arguments("test", ["--size", "4"])
    with aa.check_races():
        return aa.run(cg.main, options, method, ranks_per_process=ranks)


@pytest.mark.parametrize("ranks", [2, 3])
def test_deleting_after_ghosts_from_the_solver_is_caught_every_time(device, ranks, monkeypatch):
    monkeypatch.setenv("ASYNCACCEL_DEVICE", str(device))
    source = textwrap.dedent(inspect.getsource(cg.ConjugateGradients.iterate))
    assert source.count(", after=ghosts") == 1
    namespace = dict(vars(cg))
    exec(source.replace(", after=ghosts", ""), namespace)
    careless = type("Careless", (cg.ConjugateGradients,), {"iterate": namespace["iterate"]})

    for _ in range(3):
        with pytest.raises(aa.RaceError, match=r"'multiply' races with task '.*exchange'"):
            solve(careless, ranks)
    assert solve(cg.ConjugateGradients, ranks) == [0] * ranks
