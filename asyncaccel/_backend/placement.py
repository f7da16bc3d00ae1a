"""Where the launcher has put this rank, which decides its GPU and its share of the cores."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from math import ceil
from pathlib import Path
from typing import NamedTuple

from .._native import getenv
from .checks import MAX_THREADS

#: What MPICH, Open MPI, MVAPICH, Cray PALS and Slurm call the local rank and the local size.
_LAUNCHER_VARIABLES = (
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)
_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID", "SLURM_PROCID")
#: The job's size as told by Hydra and Slurm's PMI-2, Open MPI, MVAPICH and `srun`.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_SLURM_SIZE_VARIABLE = "SLURM_STEP_NUM_TASKS"
#: Launchers that tell only the rank: PMIx, Cray's PALS and ALPS, PMI, Flux and IBM's jsrun.
_RANK_ONLY_VARIABLES = (
    *("PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "PMI_RANK", "PMI_ID"),
    *("FLUX_TASK_RANK", "JSM_NAMESPACE_RANK"),
)
#: Set by a launcher that runs inside Slurm's step, and never by Slurm.
_OTHER_LAUNCHERS_VARIABLES = (
    "MPI_LOCALRANKID",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "FLUX_TASK_RANK",
)


class Placement(NamedTuple):
    node_rank: int
    node_size: int
    ranks_per_process: int = 1
    #: How many ranks the job has on all nodes, if MPI has told.
    job_size: int | None = None


_ALONE = Placement(0, 1)
#: Set by `aa.run` for each rank, from what MPI says. It overrides the launcher's variables.
assigned: ContextVar[Placement | None] = ContextVar("placement", default=None)


def placement() -> Placement:
    if known := assigned.get():
        return known
    for rank, size in _LAUNCHER_VARIABLES:
        if (node_rank := getenv(rank)) is not None and not _is_in_slurm_shell():
            return Placement(int(node_rank), _count_on_this_node(os.environ.get(size, "1")))
    if (node_rank := getenv("FLUX_TASK_LOCAL_ID")) is not None:  # Flux tells no local size
        tasks, nodes = (int(os.environ.get(f"FLUX_JOB_{each}", 1)) for each in ("SIZE", "NNODES"))
        return Placement(int(node_rank), max(ceil(tasks / nodes), int(node_rank) + 1))
    return _ALONE


def _count_on_this_node(counts: str) -> int:
    """Slurm lists those of all nodes: "4(x2),3" is four on each of two, and three on the third."""
    node = int(os.environ.get("SLURM_NODEID", 0))
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    by_node = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))] or [1]
    return by_node[min(node, len(by_node) - 1)]


def launched_size() -> int | None:
    """How many processes the launcher's variables tell of, or None.

    They may be inherited from another job, so a size of 1 does not prove that there are no peers.
    """
    if _is_in_slurm_shell():
        return None if _is_typed_at_prompt() else 1
    for names in (_SIZE_VARIABLES, (_SLURM_SIZE_VARIABLE,)):
        if sizes := [int(size) for name in names if (size := os.environ.get(name, "")).isdigit()]:
            return max(sizes)
    return None


def is_told_a_rank() -> bool:
    if _is_in_slurm_shell() and _is_typed_at_prompt():
        return False
    return any(name in os.environ for name in _RANK_ONLY_VARIABLES)


def _is_in_slurm_shell() -> bool:
    """Whether the variables are those that a command inherits in `srun -n4 --pty bash`.

    They tell of four tasks, but only the first has the terminal, and the other shells have exited.
    """
    if getenv("SLURM_PTY_PORT") is None or getenv("SLURM_PROCID") != "0":
        return False
    is_the_task = getenv("SLURM_TASK_PID") == str(os.getpid())  # as in `srun -n4 --pty python`
    # Slurm's own PMI-2 sets PMI_SIZE too, but unlike an mpiexec it also sets PMI_JOBID.
    is_launched = any(name in os.environ for name in _OTHER_LAUNCHERS_VARIABLES) or (
        "PMI_SIZE" in os.environ and "PMI_JOBID" not in os.environ
    )
    return not is_the_task and not is_launched


def _is_typed_at_prompt() -> bool:
    """Whether Slurm's task is a bare shell on a terminal. MPI would wait for the tasks that exited.

    Otherwise only MPI can tell: an `srun` inside the shell passes `SLURM_PTY_PORT` on to its tasks,
    and one of those may be a script that starts a real rank.
    """
    task = Path("/proc", os.environ.get("SLURM_TASK_PID", "unknown"))
    try:
        arguments = (task / "cmdline").read_bytes().split(b"\0")[1:-1]
        has_terminal = (task / "fd/0").readlink().is_relative_to("/dev/pts")
    except OSError:  # a container hides it
        return False
    return has_terminal and all(each.startswith(b"-") for each in arguments)


def has_peers() -> bool:
    """Whether the caller is one of several ranks. Answering starts no MPI."""
    size = placement().job_size or launched_size()
    return is_told_a_rank() if size is None else size > 1


def process_rank() -> int:
    """The rank that the launcher gave this process."""
    return next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0)


def default_threads(where: Placement) -> int:
    """This rank's share of the cores that the process may use."""
    if setting := getenv("ASYNCACCEL_THREADS"):
        if not setting.isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
            raise ValueError(
                f"ASYNCACCEL_THREADS is {setting!r}; set it to a count from 1 to {MAX_THREADS}"
            )
        return int(setting)
    own = shared = os.sched_getaffinity(0)
    if where.node_size > where.ranks_per_process:
        # The launcher's mask has the cores of all ranks, even if it bound each to a part of them.
        with suppress(OSError):
            shared = own | os.sched_getaffinity(os.getppid())
    cores = min(len(shared), cpu_quota())
    return max(1, min(len(own) // where.ranks_per_process, cores // where.node_size))


@cache
def cpu_quota(root: Path = Path("/")) -> int:
    """How many cores' worth of time the control groups allow, as a container's `--cpus` does.

    More threads than that would use it up early, and all be stopped for the rest of each period.
    """
    quotas = [sys.maxsize]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
                mount, group = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
                for level in (group, *group.parents):
                    with suppress(OSError, ValueError):  # no such level here, or "max"
                        words = " ".join((mount / level / name).read_text() for name in names)
                        quota, period = map(int, words.split())
                        quotas += [ceil(quota / period)] if quota > 0 else []
    return min(quotas)
