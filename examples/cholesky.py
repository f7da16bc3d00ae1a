"""A tiled Cholesky factorisation with no dependencies written: the Scheduler infers them.

    python examples/cholesky.py [--tiles N] [--tile N] [--repeats N]

`factor` is the textbook triple loop over the tiles of one matrix. On a Queue its tasks run one
after another. On a Scheduler each waits only for the tiles it needs, and gives the same bits.
"""

import argparse
import math
import time

import numpy as np

import asyncaccel as aa


@aa.function
def row_product(a, i, b, j, length):
    total = 0.0
    for k in range(length):
        total += a[i, k] * b[j, k]
    return total


@aa.kernel
def factor_tile(_, a):
    for j in range(len(a)):
        a[j, j] = math.sqrt(a[j, j] - row_product(a, j, a, j, j))
        for i in range(j + 1, len(a)):
            a[i, j] = (a[i, j] - row_product(a, i, a, j, j)) / a[j, j]


@aa.kernel
def solve_row(i, diagonal, a):
    """a = a · diagonal⁻ᵀ"""
    for j in range(len(diagonal)):
        a[i, j] = (a[i, j] - row_product(a, i, diagonal, j, j)) / diagonal[j, j]


@aa.kernel
def subtract_product(cell, left, right, a):
    """a -= left · rightᵀ"""
    i, j = cell
    a[i, j] -= row_product(left, i, right, j, left.shape[1])


def factor(queue, matrix, size):
    """Submit the tasks that replace the lower triangle of `matrix` by its Cholesky factor."""
    edges = [slice(start, start + size) for start in range(0, len(matrix), size)]
    a = [[matrix[rows, columns] for columns in edges] for rows in edges]
    for k in range(len(a)):
        queue.launch(factor_tile, 1, a[k][k])
        for i in range(k + 1, len(a)):
            queue.launch(solve_row, len(a[i][k]), a[k][k], a[i][k])
            for j in range(k + 1, i + 1):
                queue.launch(subtract_product, a[i][j].shape, a[i][k], a[j][k], a[i][j])


def positive_definite(order):
    noise = np.random.default_rng(0).standard_normal((order, order))
    return noise + noise.T + 4 * math.sqrt(order) * np.eye(order) + 4 * np.eye(order)


def timed_factor(queue, host, size):
    matrix = queue.to_device(host)
    queue.drain().wait()
    began = time.perf_counter()
    factor(queue, matrix, size)
    queue.drain().wait()
    return time.perf_counter() - began, np.tril(queue.to_host(matrix).wait())


def main(options):
    host = positive_definite(options.tiles * options.tile)
    # A tile is one thread's work, so any speed-up comes from running tasks side by side.
    with aa.Queue(threads=1) as queue, aa.Scheduler(threads=1) as scheduler:
        rounds = [
            [timed_factor(each, host, options.tile) for each in (queue, scheduler)]
            for _ in range(1 + options.repeats)  # the first compiles
        ]
    in_order, scheduled = (
        min(seconds for seconds, _ in runs) for runs in zip(*rounds, strict=True)
    )
    (_, reference), (_, lower) = rounds[-1]
    error = abs(lower - np.linalg.cholesky(host)).max()

    print(f"device: {queue.device} ({queue.device.name})")
    print(f"matrix: order {len(host)}, in tiles of {options.tile}")
    print(f"in order:  {in_order * 1e3:8.1f} ms")
    print(f"scheduled: {scheduled * 1e3:8.1f} ms ({in_order / scheduled:.2f} times as fast)")
    print(f"same bits as in order: {np.array_equal(lower, reference)}")
    print(f"max difference from NumPy: {error:.1e}")
    if not error < 1e-10:
        raise SystemExit("the factor is wrong")


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiles", type=count, default=10, help="tiles along each side")
    parser.add_argument("--tile", type=count, default=80, help="rows of a tile")
    parser.add_argument("--repeats", type=count, default=3, help="report the best of this many")
    main(parser.parse_args())
