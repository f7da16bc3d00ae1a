"""What a task costs on a Scheduler, by the number of tasks and of tiles in use.

    python benchmarks/scheduler_scaling.py [TASKS ...]

Each task reads one tile of a matrix and writes the next. The figures are the CPU time of the whole
process, from submission to the end, so they include the first sight of each tile.
"""

import math
import sys
import time

import numpy as np

import asyncaccel as aa

TILES = (10, 100, 1_000, 10_000)
SIDE = 4


@aa.kernel
def count_on(_, source, target):
    target[0, 0] = source[0, 0] + 1


def microseconds_per_task(tasks, tile_count):
    across = math.isqrt(tile_count - 1) + 1
    matrix = np.zeros((across * SIDE, across * SIDE))
    edges = [slice(k * SIDE, (k + 1) * SIDE) for k in range(across)]
    tiles = [matrix[rows, columns] for rows in edges for columns in edges][:tile_count]
    with aa.Scheduler("cpu") as scheduler:
        scheduler.compile(count_on, tiles[0], tiles[1]).wait()
        began = time.process_time()
        for k in range(tasks):
            scheduler.launch(count_on, 1, tiles[k % tile_count], tiles[(k + 1) % tile_count])
    spent = time.process_time() - began
    if matrix.max() != tasks:
        raise SystemExit(f"the tasks counted to {matrix.max()}, not to {tasks}")
    return spent / tasks * 1e6


if __name__ == "__main__":
    print(f"{'µs a task':>15}", *(f"{count:>7,} tiles" for count in TILES))
    for tasks in map(int, sys.argv[1:] or (10**3, 10**4, 10**5, 10**6)):
        rounds = range(max(1, min(5, 200_000 // tasks)))
        best = [min(microseconds_per_task(tasks, count) for _ in rounds) for count in TILES]
        print(f"{tasks:>9,} tasks", *(f"{each:13.1f}" for each in best), flush=True)
