"""Prints the seconds of one iteration of PETSc's Jacobi-preconditioned CG. solver.py runs it."""

import statistics
import sys
import time

from petsc4py import PETSc
from scipy import sparse

side, iterations, rounds = map(int, sys.argv[1:])
line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
whole = sparse.kronsum(sparse.kronsum(line, line), line, format="csr")
ones = PETSc.Vec().createMPI(whole.shape[0])
rows = whole[slice(*ones.getOwnershipRange())]
matrix = PETSc.Mat().createAIJ(whole.shape, csr=(rows.indptr, rows.indices, rows.data))
x, b = matrix.createVecs()
ones.set(1)
matrix.mult(ones, b)

solver = PETSc.KSP().create()
solver.setOperators(matrix)
solver.setType("cg")
solver.getPC().setType("jacobi")
solver.setTolerances(rtol=0, atol=0, max_it=iterations)
times = []
for _ in range(rounds + 1):
    PETSc.COMM_WORLD.barrier()
    began = time.perf_counter()
    solver.solve(b, x)
    times.append((time.perf_counter() - began) / solver.getIterationNumber())
if PETSc.COMM_WORLD.rank == 0:
    print(statistics.median(times[1:]))
