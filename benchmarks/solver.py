"""An iteration of examples/cg.py on a Poisson problem, beside other conjugate gradients."""

import subprocess
import sys
import time
from pathlib import Path

import numba
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg as scipy_cg

import asyncaccel as aa

from .harness import Timings, check, fastest_build, race
from .messages import world
from .ranks import on_ranks

sys.path.append(str(Path(__file__).parent.parent / "examples"))

from cg import ConjugateGradients
from sparse_rows import poisson, split

WORK = "CG iteration, 10^6 rows, 2 ranks"
BLOCKING, SCIPY = "same kernels, blocking mpi4py", "SciPy's cg"
ITERATIONS = 30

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


def blocking_cg(mpi, product, solver, b, needed_by_peer):
    n, peer = len(b), 1 - mpi.rank
    x, ap, z, r, p = np.zeros(n), np.zeros(n), np.zeros(n), b.copy(), np.zeros(len(solver.p))
    sums, p_ap = np.empty(2), np.empty(1)
    mpi.Allreduce(np.array(descend(0.0, solver.diagonal, ap, r, z)), sums)
    advance(0.0, 0.0, z, p, x)
    began = time.perf_counter()
    for _ in range(ITERATIONS):
        mpi.Sendrecv(p[needed_by_peer], peer, recvbuf=p[n:], source=peer)
        mpi.Allreduce(np.array([product(*solver.a, p, ap)]), p_ap)
        alpha, old_rz = sums[0] / p_ap[0], sums[0]
        mpi.Allreduce(np.array(descend(alpha, solver.diagonal, ap, r, z)), sums)
        advance(alpha, sums[0] / old_rz, z, p, x)
    return time.perf_counter() - began, x


async def on_two_ranks(comm, settings):
    mpi, side = world(), settings.size(100, 20)
    matrix = poisson(side)
    shares = split(matrix, 2)
    rows, whole_b = shares[comm.rank], matrix.sum(axis=1)
    own = slice(rows.first, rows.first + rows.n)
    b, needed_by_peer = whole_b[own], shares[1 - comm.rank].ghost_ids - rows.first
    jacobi = sparse.diags_array(1 / matrix.diagonal())
    expected = scipy_cg(matrix, whole_b, rtol=0, maxiter=ITERATIONS, M=jacobi)[0][own]
    queue = aa.Queue("cpu")
    halo = await aa.Halo.from_ghosts(comm, rows.n, rows.ghost_ids)
    solver = ConjugateGradients(comm, queue, halo, rows)
    await queue.marker()
    sample = (*solver.a, np.ones(len(solver.p)), np.empty(rows.n))
    product = fastest_build(multiply, sample, error_model="numpy")

    async def ours():
        solver.start(b)
        await queue.marker()
        began = time.perf_counter()
        for _ in range(ITERATIONS):
            solver.iterate(0.0)
        await queue.marker()
        seconds = time.perf_counter() - began
        check(np.allclose(solver.x[: rows.n], expected), "our CG")
        return seconds

    def blocking():
        seconds, x = blocking_cg(mpi, product, solver, b, needed_by_peer)
        check(np.allclose(x, expected), "blocking CG")
        return seconds

    def with_scipy():
        if comm.rank == 0:
            scipy_cg(matrix, whole_b, rtol=0, maxiter=ITERATIONS, M=jacobi)

    def meet():
        """Sleeps, because a spinning rank would take a core from SciPy."""
        request = mpi.Ibarrier()
        while not request.Test():
            time.sleep(0.001)
        mpi.Barrier()

    contenders = {"ours": ours, BLOCKING: blocking, SCIPY: with_scipy}
    timings = await race(settings, contenders, ITERATIONS, meet)
    yield timings.row(WORK, SCIPY, faster=2)
    yield timings.row(WORK, BLOCKING, within=1)


def petsc_seconds(settings):
    """PETSc brings its own MPI, so it runs as a job of its own."""
    programs = Path(settings.petsc, "bin")
    script = Path(__file__).with_name("petsc_cg.py")
    sizes = map(str, (settings.size(100, 20), ITERATIONS, settings.rounds))
    command = [
        programs / "mpiexec",
        "-bind-to",
        "core",
        "-n",
        "2",
        programs / "python",
        script,
        *sizes,
    ]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


async def rows(settings):
    before = petsc_seconds(settings) if settings.petsc else None
    for row in on_ranks(2, on_two_ranks, settings):
        yield row
    if before:
        timings = Timings(ours=[row.ours] * 2, PETSc=[before, petsc_seconds(settings)])
        yield timings.row(WORK, "PETSc", within=1)
