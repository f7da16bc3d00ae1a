"""Runs one test body on every layout of ranks, and on every backend.

    @on_layouts
    async def test_every_rank_gets_the_sum(comm, queue):
        assert await comm.allreduce(1) == comm.size

A layout is "processes x threads", and `PLAIN` is one whose Comm has no checks. Each body gets an
`aa.run` of its own. Layouts with several processes keep one `mpiexec` job for the whole session,
because starting one takes seconds, and send it the bodies one by one; a failure aborts that job,
and the next test starts another. Further arguments, from `parametrize` or fixtures, are pickled.
The bodies must be at module level.

The layouts in `CUDA_AWARE` run over cudasim/mpi/cuda_aware.c, which lets MPI take device memory.
"""

import asyncio
import atexit
import importlib.util
import inspect
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from functools import cache
from multiprocessing.connection import Connection, wait
from pathlib import Path
from unittest import mock

import pytest

import asyncaccel as aa

CHECKED = ("1x1", "1x4", "2x1", "3x1", "2x3")
PLAIN = "2x1-plain"
LAYOUTS = (*CHECKED, PLAIN)
CUDA_AWARE = ("2x1-aware", "2x1-plain-aware")
BODY_SECONDS = 80


def on_layouts(body=None, *, only=LAYOUTS, backends=None, env=None):
    """Make a test of `async def body(comm, queue, ...)`, run with the variables in `env` set."""
    if body is None:
        return lambda body: on_layouts(body, only=only, backends=backends, env=env)

    def test(layout, device, **arguments):
        shape, *variants = layout.split("-")
        processes, threads = map(int, shape.split("x"))
        order = (threads, "plain" in variants, device, env or {}, arguments)
        if processes == 1:
            _run_body(body, *order)
        else:
            job = _job(processes, "aware" in variants)
            job.run((inspect.getfile(body), body.__module__, body.__name__, *order))

    extra = list(inspect.signature(body).parameters)[2:]
    test.__signature__ = inspect.Signature(
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
        for name in ("layout", "device", *extra)
    )
    test.__name__, test.__doc__, test.__module__ = body.__name__, body.__doc__, body.__module__
    test.body = body
    test.pytestmark = list(getattr(body, "pytestmark", ()))
    layouts = [pytest.param(each, marks=() if each[0] == "1" else pytest.mark.mpi) for each in only]
    kinds = [kind for kind in _backends() if backends is None or kind in backends]
    if not kinds:
        reason = "needs a GPU or the simulated driver; run `make test-simulated`"
        kinds = [pytest.param("cuda", marks=pytest.mark.skip(reason=reason))]
    return pytest.mark.parametrize("layout", layouts)(
        pytest.mark.parametrize("device", kinds)(test)
    )


def _backends():
    return sorted({device.kind for device in aa.devices()})


def _run_body(body, threads, is_plain, device, env, arguments):
    async def main(comm):
        async with asyncio.timeout(BODY_SECONDS), aa.Queue(device) as queue:
            await body(await comm.dup(check=False) if is_plain else comm, queue, **arguments)

    with mock.patch.dict(os.environ, {"ASYNCACCEL_DEVICE": device, **env}):
        aa.run(main, ranks_per_process=threads)


def _program(name):
    here = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    return shutil.which(name, path=here)


def _command(processes, arguments):
    launcher = [_program("mpiexec"), "-n", str(processes)] if processes else []
    return [*launcher, sys.executable, *map(str, arguments)]


@cache
def cuda_aware_variables():
    """What makes a process's MPI take device memory, and check the context that it is called in."""
    folder = tempfile.mkdtemp(prefix="cuda_aware")
    atexit.register(shutil.rmtree, folder)
    source, library = Path(__file__).parent / "cudasim/mpi/cuda_aware.c", f"{folder}/cuda_aware.so"
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-pthread", "-ldl"]
    subprocess.run([_program("mpicc"), source, "-o", library, *flags], check=True)
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}".strip()}


def _environment(extra=None):
    return {
        **os.environ,
        # Open MPI refuses root, and more ranks than cores.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        **(extra or {}),
    }


def _stop(process):
    process.terminate()  # which, unlike a kill, the launcher passes on to its ranks
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def mpiexec(processes, *arguments, env=None, timeout=60):
    """Run Python with `arguments` in a job of its own, or with no launcher if `processes` is 0."""
    command = _command(processes, arguments)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=_environment(env), text=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        finally:
            _stop(process)
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


class _Job:
    """Processes under `mpiexec` that sleep on a socket until they are given a body."""

    def __init__(self, processes, is_aware):
        self._folder = Path(tempfile.mkdtemp(prefix="layouts"))
        self._log = self._folder / "log"
        self._shown = 0
        self._connections = []
        self._size, self._is_aware = processes, is_aware
        address = str(self._folder / "socket")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address)
        self._listener.listen(processes)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                _command(processes, ("-u", "-X", "faulthandler", __file__, address)),
                env=_environment(cuda_aware_variables() if is_aware else None),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def run(self, order):
        deadline = time.monotonic() + BODY_SECONDS + 20
        try:
            while len(self._connections) < self._size:
                self._wait_for(self._listener, deadline)
                self._connections.append(Connection(self._listener.accept()[0].detach()))
            for connection in self._connections:
                connection.send(order)
            for connection in self._connections:
                self._wait_for(connection, deadline)
                connection.recv()
        except (EOFError, OSError) as error:
            failure = f"the job ended or hung ({error!r}):\n{self.close(patience=2)}"
        except BaseException:
            print(self.close(patience=0))
            raise
        else:
            print(self._new_output(), end="")
            return
        pytest.fail(failure, pytrace=False)

    def _wait_for(self, source, deadline):
        while not wait([source], 0.1):
            if self._process.poll() is not None:
                raise EOFError
            if time.monotonic() > deadline:
                raise TimeoutError

    def _new_output(self):
        output = self._log.read_text(errors="replace")[self._shown :]
        self._shown += len(output)
        return output

    def close(self, patience=10):
        del _jobs[self._size, self._is_aware]
        for connection in (*self._connections, self._listener):
            connection.close()
        try:
            self._process.wait(patience)
        except subprocess.TimeoutExpired:
            _stop(self._process)
        output = self._new_output()
        shutil.rmtree(self._folder)
        return output


_jobs = {}


def _job(*kind):
    if kind not in _jobs:
        _jobs[kind] = _Job(*kind)
    return _jobs[kind]


@atexit.register
def _close_jobs():
    for job in list(_jobs.values()):
        job.close()


def _load(path, name):
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _serve(address):
    from mpi4py import MPI  # noqa: F401  # every process of a job must start MPI, even if idle

    sys.path.append(str(Path(__file__).parents[1]))  # pytest names the modules from there
    client = socket.socket(socket.AF_UNIX)
    client.connect(address)
    with Connection(client.detach()) as connection:
        while True:
            try:
                path, module, name, *order = connection.recv()
            except EOFError:
                return
            body = getattr(_load(path, module), name).body
            with warnings.catch_warnings(action="error"):
                _run_body(body, *order)
            connection.send(None)


if __name__ == "__main__":
    _serve(sys.argv[1])
