"""Solve A x = A·1 by conjugate gradients with a Jacobi preconditioner, on GPUs or CPUs.

    mpiexec -n 2 python examples/cg.py [MATRIX]

An iteration only submits work. The halo exchange hides behind the interior rows, and the scalars
stay on the device, where the host looks at them now and then.
"""

import argparse
import math
import sys
from functools import partial

import numpy as np
from sparse_rows import Unsolvable, extent, poisson, read, split, upload

import asyncaccel as aa

TOLERANCE = 1e-8
CHECK_EVERY = 10

# The scalars, as places in one small array. p·Ap has an interior and a boundary part.
PAP_INTERIOR, PAP_BOUNDARY, RZ, RR, BB, OLD_RZ, ALPHA, ITERATIONS, BROKE_DOWN = SCALARS = range(9)


@aa.function
def row_times(a, i, v):
    total = 0.0
    for k in range(a.starts[i], a.starts[i + 1]):
        total += a.values[k] * v[a.columns[k]]
    return total


@aa.kernel
def multiply(i, a, p, ap):
    ap[i] = row_times(a, i, p)
    return p[i] * ap[i]


@aa.kernel
def choose_step(_, s, tolerance):
    """After convergence the step is zero, so iterations that were submitted ahead do no harm."""
    p_ap = s[PAP_INTERIOR] + s[PAP_BOUNDARY]
    s[ALPHA], s[OLD_RZ] = 0.0, s[RZ]
    if s[RR] <= tolerance**2 * s[BB]:
        return
    if p_ap > 0:
        s[ALPHA] = s[RZ] / p_ap
        s[ITERATIONS] += 1
    else:
        s[BROKE_DOWN] = 1


@aa.kernel
def descend_jacobi(i, s, diagonal, ap, r, z):
    r[i] = ri = r[i] - s[ALPHA] * ap[i]
    z[i] = zi = ri / diagonal[i]
    return ri * zi, ri * ri


@aa.kernel
def advance(i, s, z, p, x):
    beta = s[RZ] / s[OLD_RZ] if s[ALPHA] > 0 else 0.0
    x[i] += s[ALPHA] * p[i]
    p[i] = z[i] + beta * p[i]


@aa.kernel
def square(i, v):
    return v[i] * v[i]


@aa.kernel
def misfit(i, a, x, b):
    return (b[i] - row_times(a, i, x)) ** 2, b[i] ** 2


class ConjugateGradients:
    """One rank's part of the solver. All ranks call its methods together."""

    def __init__(self, comm, queue, halo, rows):
        self.comm, self.queue, self.halo, self.rows = comm, queue, halo, rows
        self.a = upload(queue, rows.matrix)
        self.diagonal = queue.to_device(rows.matrix.diagonal())
        self.interior, self.boundary = extent(~rows.needs_ghosts), extent(rows.needs_ghosts)
        self.scalars = queue.empty(len(SCALARS))
        self.r, self.ap = queue.empty(rows.n), queue.empty(rows.n)
        self.x, self.p, self.z = (queue.empty(rows.n + len(rows.ghost_ids)) for _ in range(3))

    def start(self, b):
        """Submit the first residual and the first direction, for x = 0."""
        q, s, n = self.queue, self.scalars, self.rows.n
        for array in (s, self.x, self.p, self.ap):
            q.fill(array, 0)
        q.memcpy(self.r, b)
        q.launch_reduce(square, n, b, out=s[BB : BB + 1], comm=self.comm)
        self.descend()
        q.launch(advance, n, s, self.z, self.p, self.x)

    def iterate(self, tolerance=TOLERANCE):
        """Submit one iteration."""
        q, s, n, p = self.queue, self.scalars, self.rows.n, self.p
        p_ap = s[PAP_INTERIOR : PAP_BOUNDARY + 1]

        ghosts = self.halo.exchange(p, queue=q, detached=True)
        q.launch_reduce(multiply, self.interior, self.a, p[:n], self.ap, out=p_ap[:1])
        q.launch_reduce(multiply, self.boundary, self.a, p, self.ap, out=p_ap[1:], after=ghosts)
        self.comm.allreduce(p_ap, out=p_ap, queue=q)
        q.launch(choose_step, 1, s, tolerance)
        self.descend()
        q.launch(advance, n, s, self.z, p, self.x)

    def descend(self):
        """Submit r -= alpha Ap and z = M⁻¹r, with r·z and r·r. Override it for another M."""
        s, vectors = self.scalars, (self.diagonal, self.ap, self.r, self.z)
        self.queue.launch_reduce(
            descend_jacobi, self.rows.n, s, *vectors, out=s[RZ : RR + 1], comm=self.comm
        )

    async def solve(self, b, tolerance=TOLERANCE, report=None):
        """Iterate until `x` solves the system. Give the iterations, and x's relative residual."""
        self.start(self.queue.to_device(b))
        for _ in range(0, 10 * self.rows.total + 1000, CHECK_EVERY):
            for _ in range(CHECK_EVERY):
                self.iterate(tolerance)
            s = await self.queue.to_host(self.scalars)
            if s[BROKE_DOWN] or s[BB] == 0:
                raise Unsolvable("the matrix is not positive definite: some p has p·Ap ≤ 0")
            if report:
                report(f"{s[ITERATIONS]:8.0f}   |r| / |b| = {math.sqrt(s[RR] / s[BB]):.1e}")
            if s[RR] <= tolerance**2 * s[BB]:
                return int(s[ITERATIONS]), await self.residual(b)
        raise Unsolvable("the matrix is not positive definite, or nearly singular: no convergence")

    async def residual(self, b):
        q = self.queue
        self.halo.exchange(self.x, queue=q)
        rr, bb = await q.launch_reduce(
            misfit, self.rows.n, self.a, self.x, q.to_device(b), comm=self.comm
        )
        return math.sqrt(rr / bb)

    async def check_definite(self):
        """A·1 can miss the directions in which p·Ap ≤ 0. A random right-hand side cannot."""
        noise = np.random.default_rng(self.rows.first).standard_normal(self.rows.n)
        _, residual = await self.solve(noise * np.sqrt(self.rows.matrix.diagonal()))
        if not residual < 1e-3:
            raise Unsolvable("the matrix is not positive definite: it is singular, up to rounding")


def load(options, ranks):
    """Each rank's rows, or else the same complaint for each."""
    try:
        return split(read(options.matrix) if options.matrix else poisson(options.size), ranks)
    except Unsolvable as complaint:
        return [complaint] * ranks


async def solve_and_report(comm, queue, options, method):
    say = partial(print, flush=True) if comm.rank == 0 else lambda line: None

    shares = await queue.host_task(load, options, comm.size) if comm.rank == 0 else None
    rows = await comm.scatter_object(shares)
    if isinstance(rows, Unsolvable):
        raise rows

    with await aa.Halo.from_ghosts(comm, rows.n, rows.ghost_ids) as halo:
        solver = method(comm, queue, halo, rows)
        if options.matrix:
            await solver.check_definite()
        say(f"rows: {rows.total:,}, ranks: {comm.size}")
        iterations, residual = await solver.solve(rows.matrix.sum(axis=1), report=say)

    x = await queue.to_host(solver.x[: rows.n])
    error = await comm.allreduce(abs(x - 1).max(initial=0), aa.MAX)
    say(f"device: {queue.device} ({queue.device.name})")
    say(f"iterations: {iterations}")
    say(f"relative residual: {residual:.3e}")
    say(f"max abs(x - 1): {error:.1e}")


async def main(comm, options, method=ConjugateGradients):
    """Gives the rank's exit status."""
    async with aa.Queue() as queue:
        try:
            await solve_and_report(comm, queue, options, method)
        except Unsolvable as complaint:  # All ranks come to the same verdict, and one tells it.
            if comm.rank == 0:
                print(f"error: {complaint}", file=sys.stderr, flush=True)
            return 1
    return 0


def parse_arguments(description, argv=None):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument(
        "matrix", nargs="?", help="a Matrix Market file: plain, gzipped, or SuiteSparse's .tar.gz"
    )
    parser.add_argument(
        "--size", type=int, default=24, help="without a file, solve Poisson on SIZE³ points"
    )
    options = parser.parse_args(argv)
    if options.size < 1:
        parser.error(f"--size must be at least 1, not {options.size}")
    return options


if __name__ == "__main__":
    sys.exit(max(aa.run(main, parse_arguments(__doc__))))
