"""Parallel loops on the CPU, beside C and Numba's `prange`; and the price of an exact sum."""

import ctypes
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
import scipy.sparse

import asyncaccel as aa

from .harness import built, check, fastest_build, race
from .overhead import axpy

C = "C with OpenMP"
PRANGE = "Numba prange"
SEQUENTIAL = "sequential C"
TARGETS = {"spmv": 1.2, "spmv unchecked": 1.05}


@aa.kernel
def dot(i, x, y):
    return x[i] * y[i]


@aa.kernel
def stencil(index, u, v):
    i, j = index
    v[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


@aa.kernel
def spmv(i, starts, columns, values, x, y):
    total = 0.0
    for k in range(starts[i], starts[i + 1]):
        total += values[k] * x[columns[k]]
    y[i] = total


unchecked_spmv = aa.kernel(spmv.py_func, boundscheck=False)


@aa.kernel
def divergence(face, cells, flux, sums):
    sums[cells[face, 0]] += flux[face]
    sums[cells[face, 1]] -= flux[face]


parallel = numba.njit(parallel=True, fastmath={"reassoc", "contract"}, cache=True)


@parallel
def prange_axpy(a, x, y):
    for i in numba.prange(len(x)):
        y[i] += a * x[i]


@parallel
def prange_dot(x, y, out):
    total = 0.0
    for i in numba.prange(len(x)):
        total += x[i] * y[i]
    out[0] = total


@parallel
def prange_stencil(u, v):
    for i in numba.prange(1, len(u) - 1):
        for j in range(1, len(u) - 1):
            v[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


def prange_spmv(starts, columns, values, x, y):
    for i in numba.prange(len(y)):
        total = 0.0
        for k in range(np.uint32(starts[i]), np.uint32(starts[i + 1])):
            total += values[k] * x[np.uint32(columns[k])]
        y[i] = total


class Loop(NamedTuple):
    name: str
    submit: Callable
    prange: Callable
    size: int
    #: As the peers take them; the last is the output.
    args: tuple
    expected: np.ndarray


def loops(queue, n):
    x, y = np.random.default_rng(0).random((2, n))
    z, out = np.zeros(n), np.zeros(1)
    yield Loop("axpy", lambda: queue.launch(axpy, n, 2.0, x, z), prange_axpy, n, (2.0, x, z), 2 * x)
    reduce = lambda: queue.launch_reduce(dot, n, x, y, out=out)  # noqa: E731
    yield Loop("dot", reduce, prange_dot, n, (x, y, out), np.sum(x * y))

    side = math.isqrt(n)
    u, v = x[: side**2].reshape(side, side), np.zeros((side, side))
    inner = (range(1, side - 1),) * 2
    mean = np.pad((u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4, 1)
    sweep = lambda: queue.launch(stencil, inner, u, v)  # noqa: E731
    yield Loop("stencil", sweep, prange_stencil, side, (u, v), mean)

    bands = {"offsets": [-side, -1, 0, 1, side], "shape": (n, n), "format": "csr"}
    a = scipy.sparse.diags_array([-1.0, -1.0, 4.0, -1.0, -1.0], **bands)
    csr = (a.indptr, a.indices, a.data, x, z)
    peer = fastest_build(prange_spmv, csr, parallel=True)
    for name, kernel in (("spmv", spmv), ("spmv unchecked", unchecked_spmv)):
        yield Loop(name, partial(queue.launch, kernel, n, *csr), peer, n, csr, a @ x)


def in_c(function, times, size, args):
    c_args = [
        ctypes.c_double(arg) if isinstance(arg, float) else ctypes.c_void_p(arg.ctypes.data)
        for arg in args
    ]
    return partial(function, ctypes.c_int64(times), ctypes.c_int64(size), *c_args)


def repeated(submit, times):
    return lambda: [submit() for _ in range(times)][-1]


def contenders_for(loop, library, times):
    def prange():
        for _ in range(times):
            loop.prange(*loop.args)

    peer = in_c(library[loop.name.split()[0]], times, loop.size, loop.args)
    return {"ours": repeated(loop.submit, times), C: peer, PRANGE: prange}


async def check_results(work, contenders, output, expected):
    for name, run in contenders.items():
        output[...] = 0
        if isinstance(task := run(), aa.Task):
            await task
        check(np.allclose(output, expected), f"{work} by {name}")


async def exact_sum_row(settings, queue):
    n, times = settings.size((10**6, 20), (10**3, 1))
    x, y = np.random.default_rng(0).standard_normal((2, n))
    exact = partial(queue.launch_reduce, dot, n, x, y, op=aa.EXACT_SUM)
    plain = partial(queue.launch_reduce, dot, n, x, y)
    expected = math.fsum(x * y)
    check(await exact() == expected, "dot by EXACT_SUM")
    check(math.isclose(await plain(), expected), "dot by SUM")
    contenders = {"ours": repeated(exact, times), "our SUM": repeated(plain, times)}
    return (await race(settings, contenders, times)).row("EXACT_SUM, 10^6", "our SUM")


def cube_faces(side):
    """The two cells of each interior face of a cube of cells, listed cell by cell."""
    ids = np.arange(side**3, dtype=np.int32).reshape(side, side, side)
    layers = [np.moveaxis(ids, axis, 0) for axis in range(3)]
    cells = np.concatenate([np.column_stack([a[:-1].ravel(), a[1:].ravel()]) for a in layers])
    return cells[np.argsort(cells[:, 0], kind="stable")]


async def face_rows(settings, queue, library, order, cells):
    flux, sums = np.random.default_rng(0).random(len(cells)), np.zeros(cells.max() + 1)
    expected = np.bincount(cells.ravel(), np.outer(flux, [1, -1]).ravel())
    faces, args = aa.Faces(cells), (cells, flux, sums)
    contenders = {
        "ours": lambda: queue.launch(divergence, faces, *args),
        "first": lambda: queue.launch(divergence, aa.Faces(cells), *args),
        SEQUENTIAL: in_c(library.divergence, 1, len(cells), args),
    }
    await check_results(f"{order} faces", contenders, sums, expected)
    timings = await race(settings, contenders)
    return [
        timings.row(f"Faces, {order}: a sweep", SEQUENTIAL),
        timings.row(f"Faces, {order}: the first sweep", SEQUENTIAL, ours="first"),
    ]


async def rows(settings):
    library = built(Path(__file__).with_suffix(".c"), "-fopenmp")
    async with aa.Queue("cpu") as queue:
        for power in settings.size((4, 6, 7), (4,)):
            for loop in loops(queue, 10**power):
                once = contenders_for(loop, library, 1)
                await check_results(loop.name, once, loop.args[-1], loop.expected)
                times = settings.size(max(5, 5 * 10 ** (7 - power)), 2)
                contenders = contenders_for(loop, library, times)
                work, target = f"{loop.name}, 10^{power}", TARGETS.get(loop.name, 1.1)
                if power == 4:
                    with queue.record() as graph:
                        loop.submit()
                    contenders["ours"] = lambda graph=graph, times=times: queue.replay(graph, times)
                    work, target = f"{work}, replayed", 1.5
                timings = await race(settings, contenders, times)
                yield timings.row(work, C, within=target)
                yield timings.row(work, PRANGE, within=1.2 if work == "axpy, 10^7" else None)

        yield await exact_sum_row(settings, queue)
        cells = cube_faces(settings.size(100, 8))
        meshes = {"in order": cells, "shuffled": np.random.default_rng(0).permutation(cells)}
        for order, mesh in meshes.items():
            for row in await face_rows(settings, queue, library, order, mesh):
                yield row
