"""In the shell of `srun -n4 --pty bash`, a command inherits the variables of a job of four."""

import os
import pty
import shlex
import subprocess
import sys

import pytest

from asyncaccel._backend import placement

SHELL = {
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_TASKS_PER_NODE": "4",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_PTY_PORT": "40405",
}
PMI2 = {"PMI_SIZE": "4", "PMI_RANK": "0", "PMI_JOBID": "7.0"}
PROGRAM = """
import sys, asyncaccel as aa
try:
    print(aa.run(lambda comm: comm.allreduce(1)), "mpi4py.MPI" in sys.modules)
except aa.CommError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("variables", "size"),
    [
        ({}, 1),
        (PMI2, 1),
        ({"SLURM_PROCID": "2"}, 4),
        ({"SLURM_TASK_PID": "self"}, 4),
        ({"PMI_SIZE": "3"}, 3),
        ({**PMI2, "PMI_SIZE": "3", "MPI_LOCALRANKID": "0"}, 3),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, 2),
    ],
)
def test_only_a_launcher_inside_the_shell_gives_peers(monkeypatch, variables, size):
    for name, value in {**SHELL, **variables}.items():
        monkeypatch.setenv(name, str(os.getpid()) if value == "self" else value)
    assert (placement.launched_size(), placement.has_peers()) == (size, size > 1)
    assert size > 1 or placement.placement().node_size == 1


def test_a_command_at_the_prompt_runs_alone_and_starts_no_mpi():
    keyboard, terminal = pty.openpty()
    command = shlex.join([sys.executable, "-c", PROGRAM])
    os.write(keyboard, f"SLURM_TASK_PID=$$ {command}\nexit\n".encode())
    environment = {**os.environ, **SHELL, **PMI2, "PMIX_RANK": "0"}
    with open(keyboard), open(terminal) as stdin:
        output = subprocess.check_output(["sh"], stdin=stdin, env=environment, text=True)
    assert output == "[1] False\n"


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("start", "expected"),
    [("", "[1] True"), ("exec", "the launcher started 4 processes, but MPI finds this one alone")],
    ids=["a script's child", "the task itself"],
)
def test_without_a_prompt_mpi_is_asked(start, expected):
    command = f'export SLURM_TASK_PID=$$; {start} "$@"; true'
    output = subprocess.check_output(
        ["sh", "-c", command, "sh", sys.executable, "-c", PROGRAM],
        env={**os.environ, **SHELL},
        text=True,
    )
    assert output.startswith(expected)
