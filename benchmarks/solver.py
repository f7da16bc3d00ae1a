"""An iteration of examples/cg.py on a Poisson problem, beside other conjugate gradients."""

import ctypes
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numba
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg as scipy_cg

import asyncaccel as aa

from .harness import Timings, built, check, fastest_build, race
from .messages import world
from .ranks import on_ranks

sys.path.append(str(Path(__file__).parent.parent / "examples"))

from cg import ConjugateGradients
from sparse_rows import poisson, split

C, BLOCKING, PETSC = "C", "same kernels, blocking mpi4py", "PETSc"
#: For each length of the cube's side: how many times C's time it may take, plain and replayed.
TARGETS = {12: (4, 2), 24: (2, 1.5), 48: (1.3, 1.25), 90: (1.15, 1.15)}
ITERATIONS = 30
MPI_FUNCTIONS = ("Isend", "Irecv", "Iallreduce", "Wait")

# The example's three loops, as plain Numba functions.
loop = numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy")


def multiply(starts, columns, values, p, ap):
    p_ap = 0.0
    for i in range(len(ap)):
        total = 0.0
        for k in range(starts[i], starts[i + 1]):
            total += values[k] * p[columns[k]]
        ap[i] = total
        p_ap += p[i] * total
    return p_ap


@loop
def descend(alpha, diagonal, ap, r, z):
    rz = rr = 0.0
    for i in range(len(r)):
        r[i] -= alpha * ap[i]
        z[i] = r[i] / diagonal[i]
        rz += r[i] * z[i]
        rr += r[i] * r[i]
    return rz, rr


@loop
def advance(alpha, beta, z, p, x):
    for i in range(len(x)):
        x[i] += alpha * p[i]
        p[i] = z[i] + beta * p[i]


def start(mpi, solver, b):
    """The vectors x, r, z, p and Ap before the first iteration, and r·z with r·r."""
    x, ap, z, r, p = *np.zeros((3, len(b))), b.copy(), np.zeros(len(solver.p))
    mpi.Allreduce(np.array(descend(0.0, solver.diagonal, ap, r, z)), sums := np.empty(2))
    advance(0.0, 0.0, z, p, x)
    mpi.Barrier()
    return x, r, z, p, ap, sums


def blocking_cg(mpi, product, solver, b, edge):
    n, peer, p_ap = len(b), 1 - mpi.rank, np.empty(1)
    x, r, z, p, ap, sums = start(mpi, solver, b)
    began = time.perf_counter()
    for _ in range(ITERATIONS):
        mpi.Sendrecv(p[edge], peer, recvbuf=p[n:], source=peer)
        mpi.Allreduce(np.array([product(*solver.a, p, ap)]), p_ap)
        alpha, old_rz = sums[0] / p_ap[0], sums[0]
        mpi.Allreduce(np.array(descend(alpha, solver.diagonal, ap, r, z)), sums)
        advance(alpha, sums[0] / old_rz, z, p, x)
    return time.perf_counter() - began, x


def cg_in_c(mpi, library, solver, b, edge):
    from mpi4py import MPI

    entries = (getattr(ctypes.CDLL(MPI.__file__), f"MPI_{name}") for name in MPI_FUNCTIONS)
    table = [ctypes.cast(entry, ctypes.c_void_p).value for entry in entries]
    table += [each.handle for each in (mpi, MPI.DOUBLE, MPI.SUM)]
    *vectors, sums = start(mpi, solver, b)
    system = [array.ctypes.data for array in (*solver.a, solver.diagonal, *vectors)]
    system += [len(b), edge.start, edge.stop - edge.start, 1 - mpi.rank]
    structs = [(ctypes.c_size_t * len(words))(*words) for words in (table, system)]
    began = time.perf_counter()
    library.iterate(*structs, ITERATIONS, ctypes.c_double(sums[0]))
    return time.perf_counter() - began, vectors[0]


async def race_at(comm, settings, library, side):
    mpi, matrix = world(), poisson(side)
    shares = split(matrix, 2)
    rows, whole_b = shares[comm.rank], matrix.sum(axis=1)
    own = slice(rows.first, rows.first + rows.n)
    b, needed = whole_b[own], (shares[1 - comm.rank].ghost_ids - rows.first).tolist()
    edge = slice(needed[0], needed[-1] + 1)
    jacobi = sparse.diags_array(1 / matrix.diagonal())
    expected = scipy_cg(matrix, whole_b, rtol=0, maxiter=ITERATIONS, M=jacobi)[0][own]
    queue = aa.Queue("cpu")
    halo = await aa.Halo.from_ghosts(comm, rows.n, rows.ghost_ids)
    solver = ConjugateGradients(comm, queue, halo, rows)
    await queue.marker()
    sample = (*solver.a, np.ones(len(solver.p)), np.empty(rows.n))
    product = fastest_build(multiply, sample, error_model="numpy")
    with queue.record() as iteration:
        solver.iterate(0.0)

    async def ours(is_replayed):
        solver.start(b)
        await queue.marker()
        mpi.Barrier()
        began = time.perf_counter()
        if is_replayed:
            queue.replay(iteration, ITERATIONS)
        else:
            for _ in range(ITERATIONS):
                solver.iterate(0.0)
        await queue.marker()
        seconds = time.perf_counter() - began
        check(np.allclose(solver.x[: rows.n], expected), "our CG")
        return seconds

    async def peer(function, code):
        seconds, x = function(mpi, code, solver, b, edge)
        check(np.allclose(x, expected), function.__name__)
        return seconds

    async def warm(solve, *args):
        """A short solve would mostly show how cold the pause before it has left the core."""
        repeats = settings.size(max(1, (48 // side) ** 2), 1)
        return statistics.median([await solve(*args) for _ in range(repeats)])

    contenders = {
        "ours": partial(warm, ours, False),
        "replayed": partial(warm, ours, True),
        BLOCKING: partial(warm, peer, blocking_cg, product),
        C: partial(warm, peer, cg_in_c, library),
    }
    return await race(settings, contenders, ITERATIONS, mpi.Barrier)


def work_at(side, is_replayed):
    return f"CG iteration, {side}³ rows{', replayed' if is_replayed else ''}"


def sides(settings):
    return list(TARGETS)[: settings.size(None, 1)]


async def on_two_ranks(comm, settings):
    library = built(Path(__file__).with_suffix(".c"), "-fopenmp-simd")
    for side in sides(settings):
        timings = await race_at(comm, settings, library, side)
        for name, target in zip(("ours", "replayed"), TARGETS[side], strict=True):
            yield timings.row(work_at(side, name != "ours"), C, ours=name, within=target)
            yield timings.row(work_at(side, name != "ours"), BLOCKING, ours=name)


def petsc_seconds(settings, side):
    """PETSc brings its own MPI, so it runs as a job of its own."""
    programs, script = Path(settings.petsc, "bin"), Path(__file__).with_name("petsc_cg.py")
    launcher = [programs / "mpiexec", "-bind-to", "core", "-n", "2"]
    command = [
        *launcher,
        programs / "python",
        script,
        *map(str, (side, ITERATIONS, settings.rounds)),
    ]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


async def rows(settings):
    before = {side: petsc_seconds(settings, side) for side in sides(settings) if settings.petsc}
    ours = {}
    for row in on_ranks(2, on_two_ranks, settings):
        ours[row.work] = row.ours
        yield row
    for side, earlier in before.items():
        theirs = [earlier, petsc_seconds(settings, side)]
        for work in (work_at(side, False), work_at(side, True)):
            yield Timings({"ours": [ours[work]] * 2, PETSC: theirs}).row(work, PETSC)
