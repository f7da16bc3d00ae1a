"""Task Bench: the smallest task size at which a scheduler still reaches half the machine's peak.

The patterns and the METG(50%) metric are those of Slaughter et al., "Task Bench" (SC 2020).
"""

import math
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import dask.threaded
import numba
import numpy as np

import asyncaccel as aa

from .harness import Row, check

CORES = len(os.sched_getaffinity(0))
#: At least four columns, since with two most patterns are the same graph.
WIDTH = max(4, CORES)
DASK = "Dask, threaded"

#: The points of the step before that task (t, p) reads, if they exist.
PATTERNS = {
    "stencil": lambda t, p: (p - 1, p, p + 1),
    "fft": lambda t, p: [p + k * 2 ** ((t - 1) % math.ceil(math.log2(WIDTH))) for k in (-1, 0, 1)],
    "tree": lambda t, p: (p // 2,),
    "all-to-all": lambda t, p: range(WIDTH),
}


def task_graph(pattern, steps):
    """Each task's step, its point, and the points that it reads."""
    width = [min(WIDTH, 2**t) if pattern == "tree" else WIDTH for t in range(steps)]
    return [
        (t, p, [q for q in PATTERNS[pattern](t, p) if t and 0 <= q < width[t - 1]])
        for t in range(steps)
        for p in range(width[t])
    ]


def compute(value, iterations):
    """One chain of dependent steps: Numba would vectorise several less well for Dask."""
    for _ in range(iterations):
        value = value * -0.5 + 1.0
    return value


our_compute, their_compute = aa.function(compute), numba.njit(compute, fastmath={"contract"})


# A cell has its step, a count of wrong inputs so far, and the result that keeps the work alive.
@aa.kernel
def our_task(i, t, iterations, out, inputs):
    wrong = 0.0
    for cell in inputs:
        wrong += cell[1] + (cell[0] != t - 1)
    out[0], out[1] = t, wrong
    out[2] = our_compute(wrong, iterations)


@numba.njit(nogil=True, fastmath={"contract"})
def their_task(t, iterations, *inputs):
    wrong = 0.0
    for cell in inputs:
        wrong += cell[1] + (cell[0] != t - 1)
    return float(t), wrong, their_compute(wrong, iterations)


def on_scheduler(graph, iterations, replayed):
    cells = [[np.zeros(8) for _ in range(WIDTH)] for _ in range(2)]
    start = (np.array([-1.0, 0, 0]),)
    calls = [
        (t, iterations, cells[t % 2][p], tuple(cells[1 - t % 2][q] for q in reads) or start)
        for t, p, reads in graph
    ]

    def submit():
        for args in calls:
            scheduler.launch(our_task, 1, *args)

    with aa.Scheduler("cpu") as scheduler:
        if replayed:
            with scheduler.record() as recording:
                submit()
            scheduler.replay(recording).wait()
        began = time.perf_counter()
        scheduler.replay(recording) if replayed else submit()
        scheduler.drain().wait()
        seconds = time.perf_counter() - began
    last = graph[-1][0]
    check(all(cell[0] == last and not cell[1] for cell in cells[last % 2]), "Task Bench order")
    return seconds


def on_dask(graph, iterations, pool):
    start = np.array([-1.0, 0, 0])
    tasks = {
        ("t", t, p): (their_task, t, iterations, *([("t", t - 1, q) for q in reads] or [start]))
        for t, p, reads in graph
    }
    began = time.perf_counter()
    results = dask.threaded.get(tasks, list(tasks), pool=pool)
    seconds = time.perf_counter() - began
    check(not any(wrong for _, wrong, _ in results), "Task Bench order on Dask")
    return seconds


def metg(points, peak):
    """Interpolates the granularity at half the peak; `points` go from large tasks to small."""
    best = math.inf
    for (size, rate), (smaller, lower) in zip(points, [*points[1:], points[-1]], strict=True):
        if rate >= peak / 2:
            if lower < peak / 2 and smaller < size:
                size -= (size - smaller) * (rate - peak / 2) / (rate - lower)
            best = min(best, size)
    return best


def sweep(settings, pattern, systems):
    """For each system, (granularity, iterations a second) as the tasks shrink."""
    points = {name: [] for name in systems}
    for power in settings.size(range(22, 3, -1), (12, 4)):
        # Long tasks need few steps to hide the start and the end.
        graph = task_graph(pattern, settings.size(min(1000, max(16, 2 ** (21 - power))), 4))
        peak = max((rate for each in points.values() for _, rate in each), default=0)
        running = [name for name in systems if not points[name] or points[name][-1][1] > peak / 4]
        rounds = [
            [systems[name](graph, 2**power) for name in running] for _ in range(settings.size(3, 1))
        ]
        for name, times in zip(running, zip(*rounds, strict=True), strict=True):
            seconds = statistics.median(times)
            points[name].append((seconds * CORES / len(graph), len(graph) * 2**power / seconds))
    return points


async def rows(settings):
    with ThreadPoolExecutor(CORES) as pool:
        systems = {
            "Scheduler": lambda graph, iterations: on_scheduler(graph, iterations, False),
            "replayed": lambda graph, iterations: on_scheduler(graph, iterations, True),
            DASK: lambda graph, iterations: on_dask(graph, iterations, pool),
        }
        for pattern in settings.size(PATTERNS, ["stencil"]):
            for system in systems.values():
                system(task_graph(pattern, 4), 1)  # compiles
            points = sweep(settings, pattern, systems)
            peak = max(rate for each in points.values() for _, rate in each)
            theirs = metg(points[DASK], peak)
            for name, target in (("Scheduler", 20), ("replayed", 50)):
                ours = metg(points[name], peak)
                work = f"METG(50%), {pattern}, {name}"
                yield Row(work, DASK, ours, theirs, theirs / ours, "faster", target)
