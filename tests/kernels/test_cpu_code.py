"""The shape of the CPU's machine code, which no result shows if a new Numba or LLVM spoils it."""

import re

import numpy as np
import pytest

import asyncaccel as aa
from asyncaccel._kernel import cache
from asyncaccel._kernel.codegen import cpu

VECTOR_SUM = re.compile(r"fadd <.*x double>")


@pytest.fixture
def optimised(monkeypatch):
    """Gives the IR of a kernel as it goes to the code generator."""
    modules, optimise = [], cpu._optimised

    def keep(*args):
        modules.append(optimise(*args))
        return modules[-1]

    def ir_of(function, *args, **options):
        with aa.Queue("cpu") as queue:
            queue.compile(aa.kernel(function, **options), *args).wait()
        return str(modules[-1])

    monkeypatch.setattr(cpu, "_optimised", keep)
    monkeypatch.setattr(cache, "key_for", lambda *args: None)
    return ir_of


def update_and_dot(index, u, v):
    v[index] -= u[0, 0] * u[index]
    return v[index] * v[index]


def wide_stencil(index, u, v):
    i, j = index
    v[i, j] = u[i - 1, j] + u[i, j - 8] + u[i, 8 + j]


def window(index, u, v):
    i, j = index
    total = 0.0
    for up in range(-1, 2):
        for left in range(3):
            total += u[i + up, j - left]
    v[i, j] = total


def guarded(index, u, v):
    i, j = index
    v[i, j] = u[i, j] + (u[i, j - 1] if j > 0 else 0.0)


@pytest.mark.parametrize("function", [update_and_dot, wide_stencil, window, guarded])
def test_loops_over_neighbours_are_vectorised_without_gathers(optimised, function):
    code = optimised(function, np.empty((2, 2)), np.empty((2, 2)))
    assert VECTOR_SUM.search(code)
    assert "masked.gather" not in code


def test_an_index_from_an_array_is_wrapped_around_by_a_branch(optimised):
    def gather(i, ids, x, y):
        y[i] = x[ids[i]]

    args = np.empty(2, np.int32), np.empty(2), np.empty(2)
    assert "call i64 asm" in optimised(gather, *args, boundscheck=False)


STEP = 2


def scale_by_ratio(i, s, x):
    x[i] *= s[0] / s[STEP] if s[1] > 0 else 1.0


def test_what_follows_from_scalars_in_an_array_is_computed_before_the_loop(optimised):
    code = optimised(scale_by_ratio, np.empty(3), np.empty(3))
    assert re.search(r"fmul <.*x double>", code)
    assert not re.search(r"fdiv <.*x double>", code)


def overwrite_and_read(i, s, pair):
    before = s[STEP]
    pair[0][i] = 0.1 * i
    pair[1][i] = before + s[STEP]
    return pair[1][i]


@pytest.mark.parametrize("step", [1, 3, -2])
@pytest.mark.parametrize("view", [slice(40, None), slice(50, 40, -3), slice(None, None, 7), None])
def test_a_scalar_in_an_array_is_read_anew_if_the_kernel_writes_it(view, step):
    def arguments():
        x = np.arange(300.0)[::step][:100]
        return np.arange(9.0)[::step] if view is None else x[view], (x, np.zeros(100))

    ours, expected = arguments(), arguments()
    with aa.Queue("cpu", threads=1) as queue:
        total = queue.launch_reduce(aa.kernel(overwrite_and_read), 100, *ours).wait()
        terms = np.array([overwrite_and_read(i, *expected) for i in range(100)])
        assert total == queue.launch_reduce(aa.kernel(lambda i, x: x[i]), 100, terms).wait()
    assert ours[1][1].tolist() == terms.tolist()
