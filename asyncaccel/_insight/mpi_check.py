"""Saying which MPI would be used. A child process asks, as an MPI that cannot start may abort."""

from __future__ import annotations

import subprocess
import sys

from .._comm import library
from .._errors import CommError

_TIMEOUT_SECONDS = 60
_THREAD_LEVELS = ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")
_MAX_ERROR_LINES = 5


def describe_mpi() -> list[str]:
    if library.is_in_job():  # a child would take this rank's place at the launcher
        return _ask()
    command = [sys.executable, "-m", __name__]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return [f"MPI is not available: it did not start within {_TIMEOUT_SECONDS} s"]
    if child.returncode:
        return [
            f"MPI is not available: starting it ended the process with status {child.returncode}; "
            "on a cluster, try this under mpiexec or srun",
            *child.stderr.strip().splitlines()[-_MAX_ERROR_LINES:],
        ]
    return child.stdout.splitlines()


def _ask() -> list[str]:
    try:
        library.started_mpi()
        library.world()
    except CommError as error:
        return f"MPI is not available: {error}".splitlines()
    mpi = library.mpi()
    vendor, version = mpi.get_vendor()
    levels = {getattr(mpi, f"THREAD_{name}"): name for name in _THREAD_LEVELS}
    staging = "no; device arrays are staged through pinned host memory"
    return [
        f"{vendor} {'.'.join(map(str, version))}, MPI_THREAD_{levels[mpi.Query_thread()]}",
        f"CUDA-aware: {'yes' if library.is_cuda_aware() else staging}",
    ]


if __name__ == "__main__":
    print(*_ask(), sep="\n")
