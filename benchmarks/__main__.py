"""Runs the benchmarks and prints a table."""

import argparse
import asyncio
import dataclasses
import importlib
import json
import os
import platform
import sys
from pathlib import Path

from tabulate import tabulate

import asyncaccel as aa

from .harness import Settings, middle

GROUPS = [
    "overhead",
    "pipelined",
    "services",
    "loops",
    "primitives",
    "task_bench",
    "messages",
    "links",
    "solver",
    "startup",
    "gpu_launches",
    "gpu",
]
RATIOS = {"faster": "{:g}x faster", "time": "{:.2f}x the time", "share": "{:.0%}"}


def amount(value, unit):
    if value is None:
        return ""
    if unit != "s":
        return f"{value:.0f} {unit}"
    scale, name = (1e6, "µs") if value < 1e-3 else (1e3, "ms") if value < 1 else (1, "s")
    return f"{value * scale:.3g} {name}"


def cells(row):
    def ratio(value):
        return (
            RATIOS[row.kind].format(float(f"{value:.3g}"))
            if row.kind in RATIOS
            else amount(value, row.unit)
        )

    verdict = "" if row.target is None else f"{ratio(row.target)}: {'met' if row.met else 'MISSED'}"
    times = amount(row.ours, row.unit), amount(row.theirs, row.unit)
    spread = f" ({' to '.join(ratio(end).split()[0] for end in row.spread)})" if row.spread else ""
    return row.work, row.peer, *times, ratio(row.ratio) + spread if row.peer else "", verdict


def plot(rows, path):
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.theirs and row.target]
    speedups = [1 / row.ratio if row.kind == "time" else row.ratio for row in rows]
    targets = [1 / row.target if row.kind == "time" else row.target for row in rows]
    figure = Figure(figsize=(9, 1 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row.work} / {row.peer}" for row in rows]
    colours = ["tab:blue" if row.met else "tab:orange" for row in rows]
    axes.barh(labels, [each - 1 for each in speedups], left=1, color=colours)
    axes.plot(targets, labels, "k|", markersize=11)
    axes.set(xscale="log", xlabel="times as fast as the peer (| target, orange: missed)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(labelsize=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    figure.savefig(path, dpi=100)


async def measure(groups, settings):
    rows = []
    for group in groups:
        async for row in importlib.import_module(f"benchmarks.{group}").rows(settings):
            print(*cells(row), sep=" | ", file=sys.stderr)
            rows.append(row)
    return rows


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--rounds", type=int, default=Settings.rounds)
    parser.add_argument("--runs", type=int, default=1, help="repeat all, and keep the median rows")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see it all run")
    parser.add_argument("--petsc", help="the folder of an environment with petsc4py and SciPy")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    parser.add_argument("--plot", type=Path, help="also draw them here")
    options = parser.parse_args()
    settings = Settings(1 if options.quick else options.rounds, options.quick, options.petsc)
    if min(options.runs, options.rounds) < 1:
        parser.error("--runs and --rounds must be at least 1")
    runs = [asyncio.run(measure(options.only, settings)) for _ in range(options.runs)]
    rows = [middle(each) for each in zip(*runs, strict=True)]

    machine = {
        "devices": [device.name for device in aa.devices()],
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
    }
    print(", ".join(f"{key}: {value}" for key, value in machine.items()), end="\n\n")
    headers = ["Work", "Peer", "Ours", "Peer's", "Ratio", "Target"]
    print(tabulate(map(cells, rows), headers, "github", disable_numparse=True))
    if "gpu" in options.only and len(aa.devices()) == 1:
        print("\nCUDA: not measured, as there is no GPU.")
    if options.json:
        records = [{**dataclasses.asdict(row), "met": row.met} for row in rows]
        options.json.write_text(json.dumps({**machine, "rows": records}, indent=1))
    if options.plot:
        plot(rows, options.plot)


if __name__ == "__main__":
    main()
