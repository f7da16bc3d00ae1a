"""Interleaved timing, and the rows that come of it."""

import ctypes
import inspect
import statistics
import subprocess
import tempfile
import time
import timeit
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numba

#: Lets the previous contender's threads stop spinning.
SETTLE_SECONDS = 0.03


@dataclass
class Settings:
    rounds: int = 15
    #: Shrinks every size, to check that the benchmarks run. The figures then mean nothing.
    quick: bool = False
    #: The folder of an environment with petsc4py and SciPy, if there is one.
    petsc: str | None = None

    def size(self, full, quick):
        return quick if self.quick else full


@dataclass
class Row:
    work: str
    peer: str
    ours: float
    theirs: float | None
    ratio: float
    #: "faster" (theirs / ours, at least the target), "time" (ours / theirs, at most the target),
    #: "share" (a fraction, at least the target) or "amount" (ours, at most the target).
    kind: str
    target: float | None
    unit: str = "s"
    #: The lowest and the highest ratio, if there were several runs.
    spread: tuple[float, float] | None = None

    @property
    def met(self):
        if self.target is None:
            return None
        at_least = self.kind in ("faster", "share")
        # A ratio from NumPy compares to NumPy's bool, which JSON cannot hold.
        return bool(self.ratio >= self.target if at_least else self.ratio <= self.target)


def middle(rows):
    """Of one row's runs, that with the median ratio."""
    rows = sorted(rows, key=lambda row: row.ratio)
    spread = (rows[0].ratio, rows[-1].ratio) if len(rows) > 1 else None
    return replace(rows[len(rows) // 2], spread=spread)


class Timings(dict):
    """For each contender, its seconds in each round."""

    def row(self, work, peer, *, ours="ours", faster=None, within=None, share=None):
        """Compares by the median of the rounds' own ratios, which cancels slow drift."""
        pairs = list(zip(self[ours], self[peer], strict=True))
        slowdown = statistics.median(mine / other for mine, other in pairs)
        kind = "faster" if faster else "share" if share else "time"
        ratio = slowdown if kind == "time" else 1 / slowdown
        medians = (statistics.median(self[name]) for name in (ours, peer))
        return Row(work, peer, *medians, ratio, kind, faster or share or within)


async def race(settings, contenders, per=1, between=None):
    """Times each function in turn, round after round, after one round to warm up.

    A function that returns a float has timed itself. Times are divided by `per`.
    """
    timings = Timings({name: [] for name in contenders})
    order = list(contenders)
    for number in range(settings.rounds + 1):
        for name in order:
            time.sleep(settings.size(SETTLE_SECONDS, 0))
            if between:
                between()
            began = time.perf_counter()
            outcome = contenders[name]()
            if inspect.isawaitable(outcome):
                outcome = await outcome
            seconds = outcome if type(outcome) is float else time.perf_counter() - began
            if number:
                timings[name].append(seconds / per)
        order.append(order.pop(0))
    return timings


def check(condition, what):
    if not condition:
        raise AssertionError(f"wrong result in the benchmark: {what}")


def built(source, *flags):
    """A peer in C, compiled for this processor and loaded."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "peer.so")
        command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", *flags, source, "-o", library]
        subprocess.run(command, check=True)
        return ctypes.CDLL(library)


def fastest_build(function, args, **options):
    """A sparse product for Numba, with or without leave to reorder a row's terms.

    Reordering vectorises them with gathers, which gains on some processors and loses on others.
    """
    builds = [
        numba.njit(function, fastmath=flags, **options)
        for flags in ({"contract"}, {"contract", "reassoc"})
    ]
    best = dict.fromkeys(builds, float("inf"))
    for build in builds * 6:
        best[build] = min(best[build], timeit.timeit(partial(build, *args), number=1))
    return min(best, key=best.get)
