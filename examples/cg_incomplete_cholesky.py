"""The solver of cg.py, preconditioned by a diagonal incomplete Cholesky factorisation.

    mpiexec -n 2 python examples/cg_incomplete_cholesky.py [MATRIX]

With A = L + diag(A) + Lᵀ, the preconditioner is M = (D + L) D⁻¹ (D + Lᵀ), where the pivots D give
M the diagonal of A. Applying it takes a forward and a backward triangular sweep.

The order of the rows is chosen to make those sweeps parallel. All ranks' interior rows come first,
and need no messages. The boundary rows follow rank by rank, handed on by half exchanges. Either
kind goes colour by colour, and rows of one colour are not coupled, so each colour is one launch.
"""

import sys

import cg
import numpy as np
from cg import ALPHA, RR, RZ, row_times
from sparse_rows import upload

import asyncaccel as aa


@aa.kernel
def pick_colour(i, a, colours, taken_for):
    """The lowest colour that no earlier neighbour has."""
    for k in range(a.starts[i], a.starts[i + 1]):
        if a.columns[k] < i:
            taken_for[colours[a.columns[k]]] = i
    while taken_for[colours[i]] == i:
        colours[i] += 1


@aa.kernel
def factorise(i, lower, diagonal, pivots):
    pivot = diagonal[i]
    for k in range(lower.starts[i], lower.starts[i + 1]):
        pivot -= lower.values[k] ** 2 / pivots[lower.columns[k]]
    # Dropping the fill can ruin a pivot. With any positive one, M stays positive definite.
    pivots[i] = pivot if pivot > 0.1 * diagonal[i] else diagonal[i]


@aa.kernel
def forward(i, lower, pivots, r, z):
    z[i] = (r[i] - row_times(lower, i, z)) / pivots[i]


@aa.kernel
def backward(i, upper, pivots, z):
    z[i] -= row_times(upper, i, z) / pivots[i]


@aa.kernel
def descend(i, s, ap, r):
    r[i] -= s[ALPHA] * ap[i]


@aa.kernel
def products(i, r, z):
    return r[i] * z[i], r[i] * r[i]


def colour(rows):
    with aa.Queue("cpu", threads=1) as in_order:
        colours, taken_for = in_order.zeros(rows.n, int), in_order.full(rows.n, -1)
        in_order.launch(pick_colour, rows.n, upload(in_order, rows.matrix), colours, taken_for)
    return colours


class IncompleteCholesky(cg.ConjugateGradients):
    def __init__(self, comm, queue, halo, rows):
        super().__init__(comm, queue, halo, rows)
        # A row's stage is its place in the order. Lower ranks' rows precede all boundary rows.
        stage = colour(rows) + rows.n * rows.needs_ghosts
        stages = {each: aa.Indices(np.flatnonzero(stage == each)) for each in np.unique(stage)}
        self.interior_stages = [extent for each, extent in stages.items() if each < rows.n]
        self.boundary_stages = [extent for each, extent in stages.items() if each >= rows.n]

        entries = rows.matrix.tocoo()
        stage_of_column = np.append(stage, np.where(rows.ghost_ids < rows.first, -1, np.inf))
        lead = stage_of_column[entries.col] - stage[entries.row]
        self.lower, self.upper = (upload(queue, part(rows, keep)) for keep in (lead < 0, lead > 0))

        self.pivots = queue.empty_like(self.z)
        self.sweep_forward(factorise, self.lower, self.diagonal, into=self.pivots)

    def sweep_forward(self, kernel, *args, into):
        q = self.queue
        from_below = self.halo.recv_lower(into, queue=q, detached=True)
        for stage in self.interior_stages:
            q.launch(kernel, stage, *args, into[: self.rows.n])
        q.marker(after=from_below)
        for stage in self.boundary_stages:
            q.launch(kernel, stage, *args, into)
        self.halo.send_upper(into, queue=q)

    def sweep_backward(self, kernel, *args, into):
        q = self.queue
        self.halo.recv_upper(into, queue=q)
        for stage in reversed(self.boundary_stages):
            q.launch(kernel, stage, *args, into)
        self.halo.send_lower(into, queue=q)
        for stage in reversed(self.interior_stages):
            q.launch(kernel, stage, *args, into)

    def descend(self):
        q, s, n = self.queue, self.scalars, self.rows.n
        q.launch(descend, n, s, self.ap, self.r)
        self.sweep_forward(forward, self.lower, self.pivots, self.r, into=self.z)
        self.sweep_backward(backward, self.upper, self.pivots, into=self.z)
        q.launch_reduce(products, n, self.r, self.z, out=s[RZ : RR + 1], comm=self.comm)


def part(rows, keep):
    """The matrix with only some of its entries."""
    matrix = rows.matrix.copy()
    matrix.data *= keep
    matrix.eliminate_zeros()
    return matrix


if __name__ == "__main__":
    sys.exit(max(aa.run(cg.main, cg.parse_arguments(__doc__), IncompleteCholesky)))
