"""Starting ranks, and ending them: with results, with a failure, or with work left behind."""

import asyncio
import gc
import logging
import re
import socket
import sys
import threading

import anyio
import numpy as np
import pytest
import uvloop
from layouts import mpiexec, on_layouts

import asyncaccel as aa
from asyncaccel._comm import ending, library, unawaited


def fail():
    raise ZeroDivisionError("left behind")


def test_results_come_in_rank_order():
    async def main(comm, base):
        return base + comm.rank, comm.size, comm.node_rank

    assert aa.run(main, 10, ranks_per_process=3) == [(10, 3, 0), (11, 3, 1), (12, 3, 2)]


async def test_it_works_beside_a_running_loop():
    assert aa.run(lambda comm: comm.allreduce(2)) == [2]


def test_each_rank_gets_a_loop_from_the_factory():
    loops = []

    def factory():
        loops.append(loop := asyncio.new_event_loop())
        return loop

    async def main(comm):
        await comm.barrier()
        return asyncio.get_running_loop()

    assert set(aa.run(main, ranks_per_process=2, loop_factory=factory)) == set(loops)
    assert [loop.is_closed() for loop in loops] == [True, True]


def test_mistakes_raise_with_the_right_call():
    async def main(comm):
        raise AssertionError

    with pytest.raises(TypeError, match=r"aa.run\(main\)"):
        aa.run(main(None))
    with pytest.raises(ValueError, match="not 0"):
        aa.run(main, ranks_per_process=0)


@on_layouts
async def test_each_rank_gets_the_gpu_for_its_place_on_the_node(comm, queue):
    hosts = await comm.allgather_object(socket.gethostname())
    assert comm.node_rank == hosts[: comm.rank].count(hosts[comm.rank])
    gpus = aa.devices()[1:]
    is_cuda = queue.device.kind == "cuda"
    expected = gpus[comm.node_rank % len(gpus)] if is_cuda else aa.device("cpu")
    assert comm.device is queue.device is expected
    assert await queue.host_task(aa.device) is expected


def test_a_failure_cancels_the_other_ranks_and_is_raised():
    started, cancelled = threading.Barrier(3), []

    async def main(comm):
        started.wait()
        if comm.rank == 1:
            raise KeyError("mine")
        try:
            await comm.barrier()
        except asyncio.CancelledError:
            cancelled.append(comm.rank)
            raise

    with pytest.raises(KeyError, match="on rank 1 of 3"):
        aa.run(main, ranks_per_process=3)
    assert sorted(cancelled) == [0, 2]
    assert not aa.pending()


def test_a_failure_also_ends_a_rank_that_is_blocked():
    started = threading.Barrier(2)

    async def main(comm):
        started.wait()
        comm.barrier().wait() if comm.rank else fail()

    with pytest.raises(ZeroDivisionError):
        aa.run(main, ranks_per_process=2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failure_that_nobody_saw_is_raised(device, ranks):
    async def main(comm):
        if comm.rank == 0:
            aa.Queue(device).host_task(fail)

    with pytest.raises(ZeroDivisionError, match="left behind"):
        aa.run(main, ranks_per_process=ranks)


def test_an_unseen_failure_ends_the_peers_that_wait_for_its_message(device):
    async def main(comm):
        if comm.rank:
            await comm.recv_object(0)
        else:
            queue = aa.Queue(device)
            queue.host_task(fail)
            comm.send_object("skipped", 1, queue=queue)

    with pytest.raises(ZeroDivisionError, match="left behind"):
        aa.run(main, ranks_per_process=2)


def test_a_failure_that_its_rank_has_yet_to_see_is_left_to_it():
    async def main(comm):
        if comm.rank == 0:
            return None
        early = comm.recv_object(0, timeout=0)
        with pytest.raises(TimeoutError):
            await comm.recv_object(0, timeout=0.15)
        return type(early.exception())

    assert aa.run(main, ranks_per_process=2) == [None, TimeoutError]


def test_an_asyncio_task_that_fails_unawaited_ends_the_run():
    async def background():
        fail()

    async def main(comm):
        if comm.rank == 0:
            asyncio.get_running_loop().create_task(background())
        await comm.recv_object(aa.ANY_SOURCE)

    with pytest.raises(ZeroDivisionError):
        aa.run(main, ranks_per_process=2)


@pytest.fixture
def logged(monkeypatch):
    """An event that is set when asyncaccel logs something."""
    monkeypatch.setattr(unawaited, "LOOK_SECONDS", 0.05)
    event, handler = threading.Event(), logging.Handler()
    handler.emit = lambda record: event.set()
    logging.getLogger("asyncaccel").addHandler(handler)
    yield event
    logging.getLogger("asyncaccel").removeHandler(handler)


@pytest.mark.parametrize("loop_factory", [None, uvloop.new_event_loop])
def test_a_failed_asyncio_task_that_is_kept_is_logged_and_may_still_be_awaited(
    device, logged, caplog, loop_factory
):
    async def background():
        fail()

    async def main(comm):
        if comm.rank == 1:
            seen, kept = (asyncio.create_task(background(), name=name) for name in ("seen", "kept"))
            with pytest.raises(ZeroDivisionError):
                await seen
            assert aa.Queue(device).host_task(logged.wait, 60).wait()  # which blocks the loop
            with pytest.raises(ZeroDivisionError):
                await kept
        return await comm.allreduce(1)

    assert aa.run(main, ranks_per_process=2, loop_factory=loop_factory) == [2, 2]
    (record,) = caplog.records
    assert "'kept' has failed on rank 1" in record.getMessage()
    assert "in fail" in caplog.text


def test_a_failed_asyncio_task_that_only_a_cycle_holds_ends_the_run(logged):
    async def background():
        itself = asyncio.current_task()  # noqa: F841
        fail()

    async def main(comm):
        if comm.rank == 0:
            asyncio.get_running_loop().create_task(background())
        await comm.recv_object(aa.ANY_SOURCE, timeout=60)

    gc.disable()
    try:
        with pytest.raises(ZeroDivisionError):
            aa.run(main, ranks_per_process=2)
    finally:
        gc.enable()
    assert not logged.is_set()


def test_the_task_factory_of_a_loop_is_kept():
    class Special(asyncio.Task):
        pass

    def factory():
        loop = asyncio.new_event_loop()
        loop.set_task_factory(lambda loop, work, **options: Special(work, loop=loop, **options))
        return loop

    async def main(comm):
        await (task := asyncio.create_task(asyncio.sleep(0)))
        return type(task)

    assert aa.run(main, ranks_per_process=2, loop_factory=factory) == [Special, Special]


def test_pending_work_is_finished_and_leftover_receives_are_withdrawn(device):
    async def note(seen):
        seen.append("ran")

    async def main(comm):
        queue, got, seen = aa.Queue(device), np.zeros(1), []
        comm.sendrecv(np.array([comm.rank + 1.0]), 1 - comm.rank, got, 1 - comm.rank, queue=queue)
        queue.host_task(note, seen)
        return got, seen, comm.recv(np.zeros(1), 0, tag=9)

    for rank, (got, seen, leftover) in enumerate(aa.run(main, ranks_per_process=2)):
        assert (got[0], seen, leftover.cancelled()) == (2 - rank, ["ran"], True)


def test_a_send_that_nobody_receives_is_dropped():
    async def main(comm):
        return comm.send(np.zeros(1), 1 - comm.rank, tag=4)

    assert [send.result() for send in aa.run(main, ranks_per_process=2)] == [None, None]


def test_work_that_can_never_start_is_reported(monkeypatch):
    monkeypatch.setattr(ending, "_BROKEN_SECONDS", 0.05)

    async def main(comm):
        comm.send(np.zeros(1), 0, tag=4, after=comm.recv(np.zeros(1), aa.ANY_SOURCE))

    with pytest.raises(aa.CommError, match=r"nothing matches .*send to rank 0, tag 4"):
        aa.run(main, ranks_per_process=2)


def test_a_broken_comm_does_not_keep_the_rest_from_finishing():
    async def main(comm):
        own, got = await comm.dup(), np.zeros(100_000)
        comm.sendrecv(np.ones(100_000), 1 - comm.rank, got, 1 - comm.rank)
        if comm.rank == 0:
            own.send(got, 1, after=comm.recv(np.zeros(1), 1, tag=8)).cancel()
        return got

    assert all(got.all() for got in aa.run(main, ranks_per_process=2))


def test_the_exception_handler_of_a_loop_hears_what_is_not_a_failed_task():
    heard = []

    def factory():
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda loop, context: heard.append(context["exception"]))
        return loop

    async def main(comm):
        asyncio.get_running_loop().call_soon(fail)
        await asyncio.sleep(0)

    aa.run(main, loop_factory=factory)
    assert [type(error) for error in heard] == [ZeroDivisionError]


def test_a_clean_exit_lets_the_other_ranks_finish():
    finished = []

    async def main(comm):
        if comm.rank == 0:
            comm.barrier()
            sys.exit()
        await comm.barrier()
        finished.append(comm.rank)

    with pytest.raises(SystemExit):
        aa.run(main, ranks_per_process=2)
    assert finished == [1]


def test_without_a_launcher_mpi4py_is_not_needed():
    script = """
import sys
sys.modules["mpi4py"] = None
import asyncaccel as aa
print(aa.run(lambda comm: comm.allreduce(1), ranks_per_process=2), aa.Comm().allreduce(5).wait())
"""
    job = mpiexec(0, "-c", script)
    assert (job.stdout, job.stderr, job.returncode) == ("[2, 2] 5\n", "", 0)


@pytest.mark.parametrize(
    ("variables", "is_in_job"),
    [
        ({}, False),
        ({"PMI_SIZE": "1", "PMI_RANK": "0"}, True),  # only MPI can tell whose variables they are
        ({"OMPI_COMM_WORLD_SIZE": "4"}, True),
        ({"SLURM_NTASKS": "8"}, False),  # a batch script, and no srun
        ({"SLURM_STEP_NUM_TASKS": "8"}, True),
        ({"PMIX_RANK": "0"}, True),
    ],
)
def test_launchers_are_recognised(monkeypatch, variables, is_in_job):
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    monkeypatch.setattr("os.environ", variables)
    assert library.is_in_job() == is_in_job


FAILING_JOB = """
import asyncio, sys, asyncaccel as aa

def fail():
    raise KeyError("the cause")

async def main(comm):
    if comm.rank == comm.size - 1:
        {action}
    else:
        await comm.barrier()

aa.run(main, ranks_per_process={threads})
"""


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("action", "threads", "status", "text"),
    [
        ("fail()", 3, 1, "(?s)in fail\n.*KeyError: 'the cause'\non rank 5 of 6"),
        ("aa.Queue('cpu').host_task(fail)", 1, 1, "KeyError: 'the cause'"),
        ("sys.exit('no such file')", 1, 1, "no such file\n"),
        ("print('bye', file=sys.stderr); comm.abort(7)", 1, 7, "bye"),
    ],
    ids=["exception", "unseen failure", "exit", "abort"],
)
def test_one_rank_ends_the_whole_job(action, threads, status, text):
    job = mpiexec(2, "-c", FAILING_JOB.format(action=action, threads=threads), timeout=30)
    assert job.returncode == status
    assert re.search(text, job.stderr)
    assert ("Traceback" in job.stderr) == ("fail" in action)


@pytest.mark.mpi
def test_a_job_that_waits_for_a_failed_asyncio_task_says_so():
    script = """
import asyncio, logging, asyncaccel as aa
from asyncaccel._comm import unawaited

async def answer(comm):
    await comm.send_object({}["the cause"], 1)

async def main(comm):
    logging.getLogger("asyncaccel").addHandler(logging.StreamHandler())
    logging.getLogger("asyncaccel").addHandler(give_up := logging.Handler())
    give_up.emit = lambda record: comm.abort(7)
    kept = asyncio.create_task(answer(comm)) if comm.rank == 0 else await comm.recv_object(0)
    await comm.barrier()

unawaited.LOOK_SECONDS = 0.05
aa.run(main)
"""
    job = mpiexec(2, "-c", script, timeout=30)
    assert job.returncode == 7
    assert "failed on rank 0" in job.stderr
    assert "KeyError: 'the cause'" in job.stderr


@pytest.mark.mpi
def test_a_killed_rank_ends_the_whole_job():
    action = "import os, signal; os.kill(os.getpid(), signal.SIGKILL)"
    job = mpiexec(2, "-c", FAILING_JOB.format(action=action, threads=2), timeout=30)
    assert job.returncode != 0
    assert re.search("(?i)(signal|exit code):? 9", job.stdout + job.stderr)


@pytest.mark.mpi
def test_a_job_finishes_what_is_pending_and_exits_quietly():
    script = """
import numpy as np, asyncaccel as aa

async def main(comm):
    got = np.zeros(1_000_000)
    comm.recv(got, (comm.rank - 1) % comm.size)
    comm.send(np.ones(1_000_000), (comm.rank + 1) % comm.size)
    comm.recv(np.zeros(1), aa.ANY_SOURCE, tag=3)
    return got

for threads in (1, 2):
    assert all(got.all() for got in aa.run(main, ranks_per_process=threads))
"""
    job = mpiexec(2, "-c", script)
    assert (job.stderr, job.returncode) == ("", 0)


def test_an_interrupt_cancels_every_rank():
    script = """
import asyncio, os, signal, asyncaccel as aa

async def main(comm):
    await comm.barrier()
    try:
        if comm.rank == 0:
            os.kill(os.getpid(), signal.SIGINT)
        await comm.recv_object(aa.ANY_SOURCE)
    except asyncio.CancelledError:
        cancelled.append(comm.rank)
        raise

signal.signal(signal.SIGINT, signal.default_int_handler)
for ranks in (1, 3):
    cancelled = []
    try:
        aa.run(main, ranks_per_process=ranks)
    except KeyboardInterrupt:
        print(0 in cancelled, len(aa.pending()))
"""
    job = mpiexec(0, "-c", script)
    assert (job.stdout, job.stderr) == ("True 0\nTrue 0\n", "")


@pytest.mark.mpi
def test_threads_need_no_thread_support_of_a_lone_process():
    script = """
import mpi4py
mpi4py.rc.thread_level = "funneled"
from mpi4py import MPI
import asyncaccel as aa
print(aa.run(lambda comm: comm.allreduce(1), ranks_per_process=2))
"""
    job = mpiexec(0, "-c", script)
    assert (job.stdout, job.returncode) == ("[2, 2]\n", 0)


@pytest.mark.mpi
def test_the_variables_of_another_launcher_do_not_hide_the_job():
    script = "import asyncaccel as aa; assert aa.run(lambda comm: comm.allreduce(1)) == [2]"
    stale = {"PMI_SIZE": "1", "OMPI_COMM_WORLD_SIZE": "1"}  # each launcher replaces its own
    assert mpiexec(2, "-c", script, env=stale).returncode == 0


@pytest.mark.mpi
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_worker_in_a_ranks_process_pool_runs_alone(tmp_path, method):
    (program := tmp_path / "program.py").write_text(f"""
import multiprocessing, asyncaccel as aa
from concurrent.futures import ProcessPoolExecutor

def work():
    return aa.run(lambda comm: comm.allreduce(1), ranks_per_process=3), aa.Comm().size

async def main(comm):
    with ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:
        assert pool.submit(work).result() == ([3] * 3, 1)
    assert await comm.allreduce(1) == 2

if __name__ == "__main__":
    aa.run(main)
""")
    job = mpiexec(2, program)
    assert job.returncode == 0, job.stderr


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
def test_anyios_task_groups_work_on_a_loop_with_eager_tasks():
    def eager_loop():
        loop = asyncio.new_event_loop()
        loop.set_task_factory(asyncio.eager_task_factory)
        return loop

    async def child(log):
        with anyio.move_on_after(60):
            await anyio.sleep(0)
        log.append("child")

    async def main(comm):
        log = []
        async with anyio.create_task_group() as group:
            group.start_soon(child, log)
        return log

    assert aa.run(main, ranks_per_process=2, loop_factory=eager_loop) == [["child"]] * 2


def test_main_may_catch_the_late_failure_of_a_shielded_task():
    async def main(comm):
        gate = asyncio.Event()

        async def failing():
            await gate.wait()
            raise KeyError("late")

        job = asyncio.create_task(failing())
        asyncio.shield(job).cancel()
        await asyncio.sleep(0)
        gate.set()
        with pytest.raises(KeyError):
            await job
        return "handled"

    assert aa.run(main) == ["handled"]
