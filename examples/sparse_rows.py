"""Matrices for the solvers: reading or building one, and splitting its rows over the ranks."""

import zlib
from itertools import pairwise
from tarfile import TarError
from typing import NamedTuple

import matrix_market
import numpy as np
from scipy import sparse

import asyncaccel as aa


class Unsolvable(Exception):
    """Says in one line why a matrix is no use to conjugate gradients."""


class Csr(NamedTuple):
    """A sparse matrix as kernels take it: row `i` is the entries `starts[i]:starts[i + 1]`."""

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray


class Rows(NamedTuple):
    """One rank's rows. Their columns are its own unknowns, followed by the `ghost_ids`."""

    matrix: sparse.csr_array
    ghost_ids: np.ndarray
    first: int
    total: int

    @property
    def n(self):
        return self.matrix.shape[0]

    @property
    def needs_ghosts(self):
        """For each row, whether it has an entry in another rank's column."""
        return np.diff(self.matrix[:, self.n :].indptr) > 0


def upload(queue, matrix):
    # Unsigned indices spare the kernels a test for negative ones.
    index = np.uint32 if max(matrix.nnz, *matrix.shape) < 2**32 else np.uint64
    return Csr(
        queue.to_device(matrix.indptr, index),
        queue.to_device(matrix.indices, index),
        queue.to_device(matrix.data),
    )


def extent(mask):
    """The rows where `mask` is true. A kernel runs faster over a range than over a list."""
    rows = np.flatnonzero(mask)
    is_range = len(rows) and rows[-1] - rows[0] == len(rows) - 1
    return range(rows[0], rows[-1] + 1) if is_range else aa.Indices(rows)


def poisson(size):
    """The seven-point Laplacian on a cube of `size` points a side."""
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))
    return sparse.kronsum(sparse.kronsum(line, line), line, format="csr")


def read(path):
    """The matrix in a Matrix Market file, if it passes the tests that need no solve."""
    try:
        listed = matrix_market.read(path)
    except (OSError, ValueError, EOFError, OverflowError, TarError, zlib.error) as error:
        raise Unsolvable(f"cannot read {path}: {' '.join(str(error).split())}") from None

    if listed.nnz < listed.shape[0]:  # before anything takes memory for each row
        raise Unsolvable(
            f"the matrix is not positive definite: {listed.nnz} entries cannot fill a diagonal "
            f"of {listed.shape[0]}"
        )
    matrix = listed.tocsr()
    matrix.eliminate_zeros()
    if not np.isfinite(matrix.data).all():
        raise Unsolvable("the matrix is not positive definite: it has a NaN or an infinity")
    diagonal = matrix.diagonal()
    if diagonal[i := diagonal.argmin()] <= 0:
        raise Unsolvable(f"the matrix is not positive definite: {entry(matrix, i, i)}")
    skew, size = (matrix - matrix.T).tocoo(), np.sqrt(diagonal)
    beyond_rounding = abs(skew.data) > 1e-12 * size[skew.row] * size[skew.col]
    if beyond_rounding.any():
        i, j = skew.row[beyond_rounding][0], skew.col[beyond_rounding][0]
        raise Unsolvable(
            f"the matrix is not symmetric: {entry(matrix, i, j)}, but {entry(matrix, j, i)}"
        )

    # A power of two changes neither x nor any rounding, and keeps squared norms from overflowing.
    matrix.data = np.ldexp(matrix.data, -np.frexp(diagonal.max())[1])
    return (matrix + matrix.T) / 2


def entry(matrix, i, j):
    return f"entry ({i + 1}, {j + 1}) is {matrix[i, j]}"


def split(matrix, ranks):
    """The `Rows` of each rank: consecutive, and with about as many entries as the others'."""
    cuts = np.searchsorted(matrix.indptr, np.linspace(0, matrix.nnz, ranks + 1))
    return [take_rows(matrix, first, stop) for first, stop in pairwise(cuts.tolist())]


def take_rows(matrix, first, stop):
    block = matrix[first:stop]
    is_ghost = (block.indices < first) | (block.indices >= stop)
    ghost_ids, ghosts = np.unique(block.indices[is_ghost], return_inverse=True)
    columns = block.indices - first
    columns[is_ghost] = stop - first + ghosts
    shape = (stop - first, stop - first + len(ghost_ids))
    local = sparse.csr_array((block.data, columns, block.indptr), shape)
    return Rows(local, ghost_ids, first, matrix.shape[0])
