"""Running a benchmark under `mpiexec`, and getting its rows back."""

import dataclasses
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import asyncaccel as aa

from .harness import Row, Settings


def on_ranks(ranks, benchmark, settings, wrapper=()):
    """The rows that the async generator `benchmark(comm, settings)` yields on rank 0."""
    request = json.dumps([benchmark.__module__, benchmark.__name__, dataclasses.asdict(settings)])
    mpiexec = Path(sys.executable).with_name("mpiexec")
    binding = ["-bind-to", "core"] if ranks <= len(os.sched_getaffinity(0)) else []
    command = [
        *wrapper,
        mpiexec,
        "-hosts",
        "127.0.0.1",
        *binding,
        "-n",
        str(ranks),
        sys.executable,
        "-m",
        __name__,
        request,
    ]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return [Row(**row) for row in json.loads(output)]


async def serve(comm, module, name, settings):
    benchmark = getattr(importlib.import_module(module), name)
    rows = [dataclasses.asdict(row) async for row in benchmark(comm, Settings(**settings))]
    if comm.rank == 0:
        print(json.dumps(rows))


if __name__ == "__main__":
    aa.run(serve, *json.loads(sys.argv[1]))
