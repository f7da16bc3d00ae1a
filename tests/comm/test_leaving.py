"""Ranks that close a communicator or return, while others still use it."""

import asyncio
import threading

import numpy as np
import pytest
from layouts import CHECKED, PLAIN, mpiexec, on_layouts

import asyncaccel as aa
from asyncaccel._comm import leaving
from asyncaccel._comm.engines.base import Transfer

with_peers = on_layouts(only=CHECKED[1:], backends=["cpu"])
LONG = 100_000


@pytest.fixture(autouse=True)
def _restore_patience(monkeypatch):
    """The bodies shorten it themselves, as those of a job run in other processes."""
    monkeypatch.setattr(leaving, "PATIENCE_SECONDS", leaving.PATIENCE_SECONDS)


@with_peers
@pytest.mark.parametrize("how", ["closes", "returns"])
async def test_the_peers_of_a_rank_that_has_left_hear_of_it(comm, queue, how):
    leaving.PATIENCE_SECONDS, last = 0.01, comm.size - 1
    own = await comm.dup()
    halo = await aa.Halo.from_ghosts(own, 1, [last] if comm.rank == 0 else [])
    if comm.rank == last:
        own.send(np.ones(LONG), 0, 1)
        own.send_object("last words", 0, 2)
        if how == "closes":
            await own.aclose()
        return
    for collective in (own.barrier, lambda: own.allreduce(np.ones(LONG)), own.dup):
        with pytest.raises(aa.CommError, match=f"rank {last} has closed its Comm or returned"):
            await collective()
    for length in (1, LONG):
        await own.send(np.ones(length), last)
    if comm.rank == 0:
        unawaited, x = own.recv(np.zeros(1), last, 7), queue.zeros(LONG)
        patient = own.recv(np.zeros(1), last, 8, timeout=600)
        own.recv(x, last, queue=queue)
        with pytest.raises(aa.DependencyError, match="CommError"):
            await queue.to_host(x)
        with pytest.raises(aa.CommError, match=f"no message can come .*rank {last} has closed"):
            await own.recv_object(last)
        assert (await own.recv(x, last, 1)).count == LONG
        assert await own.recv_object(last, 2) == "last words"
        assert unawaited.cancel()
        assert patient.cancel()
        with pytest.raises(aa.CommError, match="no message can come"):
            await halo.exchange(np.zeros(2))


@on_layouts(only=["1x4", "2x1", "2x3"], backends=["cpu"])
async def test_a_rank_that_has_returned_still_answers_through_its_host_tasks(comm, queue):
    leaving.PATIENCE_SECONDS, last = 0.01, comm.size - 1

    async def reply():
        await comm.recv_object(0)
        await comm.send_object("late", 0)

    if comm.rank == last:
        aa.Queue().host_task(reply)
    elif comm.rank == 0:
        answer = comm.recv_object(last)
        with pytest.raises(TimeoutError):
            await comm.recv_object(last, 5, timeout=0.6)
        await comm.send_object("now", last)
        assert await answer == "late"


@on_layouts(only=["2x1", "2x3", PLAIN], backends=["cpu"])
@pytest.mark.parametrize("check", [True, False])
async def test_a_closed_comms_messages_never_come_on_a_later_one(comm, queue, check):
    last, got = comm.size - 1, np.zeros(LONG)
    for number in range(1, 6):
        own = await comm.dup(check=check)
        halo = await aa.Halo.from_ghosts(own, 1, [0] if comm.rank == last else [])
        if comm.rank == 0:
            await own.send(np.full(1, float(number)), last)
        elif comm.rank == last:
            assert (await own.recv(got, 0)).count == 1
            assert got[0] == number
            await own.aclose()
        await comm.barrier()
        if comm.rank == 0:
            late = [own.send(np.zeros(length), last) for length in (1, 200, LONG)]
            await aa.all_of([*late, own.send_object("late", last), halo.exchange(np.zeros(1))])
        await own.aclose()
        while not own._endpoint.local_ranks.departures.is_freed:
            await asyncio.sleep(0.001)


@pytest.mark.mpi
def test_a_message_that_one_run_leaves_never_comes_in_the_next():
    script = """
import numpy as np, asyncaccel as aa

async def main(comm, value):
    box = np.zeros(1)
    if comm.rank == 0:
        await comm.send(np.array([value]), 1)
    elif value:
        await comm.recv(box, 0)
        assert box[0] == value

for value in (0.0, 2.0):
    aa.run(main, value)
"""
    job = mpiexec(2, "-c", script)
    assert (job.stderr, job.returncode) == ("", 0)


@pytest.mark.mpi
def test_a_job_ends_quietly_whichever_ranks_have_closed_or_asked():
    script = """
import time, numpy as np, asyncaccel as aa
from asyncaccel._comm import leaving, poller

leaving.PATIENCE_SECONDS, poller._GRACE_SECONDS = 0, 0.05
world = aa.Comm()
first, second = world.dup().wait(), world.dup().wait()
if world.rank == 0:
    first.close()
    second.recv(np.zeros(1), 1).wait()
else:
    time.sleep(0.6)
    second.send(np.zeros(1), 0).wait()
    time.sleep(0.3)
"""
    job = mpiexec(2, "-c", script)
    assert (job.stdout, job.stderr, job.returncode) == ("", "", 0)


@on_layouts(only=["2x1"], backends=["cpu"])
async def test_running_out_of_communicators_says_so_and_breaks_nothing(comm, queue):
    from mpi4py import MPI

    if MPI.get_vendor()[0] == "Open MPI":  # it has room for millions
        return
    copies = []

    async def hoard():
        while True:
            copies.append(await comm.dup())

    with pytest.raises(aa.CommError, match="too many are open"):
        await hoard()
    await aa.all_of(each.aclose() for each in copies)
    assert await comm.allreduce(1) == 2


@on_layouts(only=["2x1"], backends=["cpu"])
async def test_closing_keeps_the_message_of_a_receive_whose_turn_has_just_come(comm, queue):
    own, post = await comm.dup(), Transfer._post

    def post_late(transfer):
        transfer.endpoint.local_ranks.departures.move_on()
        post(transfer)

    if comm.rank == 0:
        await aa.all_of([own.send(np.ones(1), 1), own.send_object("kept", 1)])
    await comm.barrier()
    if comm.rank == 1:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Transfer, "_post", post_late)
            gate = threading.Event()
            own.recv(np.zeros(1), 0, after=queue.host_task(gate.wait))
            second, _ = own.recv_object(0), own.aclose()
            gate.set()
            assert await second == "kept"
    await own.aclose()


@pytest.mark.mpi
@pytest.mark.parametrize("ending", ["", "MPI.Finalize()"])
def test_a_job_ends_when_its_ranks_exit_far_apart_with_work_left(ending):
    script = f"""
import gc, numpy as np, asyncaccel as aa
from mpi4py import MPI
from asyncaccel._comm import leaving, poller

poller._GRACE_SECONDS = 0.05
world = aa.Comm()
dropped, checked, unready, plain = (world.dup(check=k < 3).wait() for k in range(4))
if world.rank == 0:
    checked.barrier(), plain.allreduce(np.ones(1))
    unready.barrier(after=unready.recv(np.zeros(1), 0))
    wind_up = poller.poller.wind_up

    def tell_when_late(closes, is_late):
        if is_late and not leaving.watcher.is_late:
            MPI.COMM_WORLD.Isend(b"", 1).Free()
        return wind_up(closes, is_late)

    poller.poller.wind_up = tell_when_late
else:
    MPI.COMM_WORLD.Recv(bytearray(), 0)
    del dropped
    gc.collect()
{ending}
"""
    job = mpiexec(2, "-c", script)
    assert job.returncode == 0, job.stderr


@on_layouts(only=["1x4", "2x1"], backends=("cpu",))
async def test_a_dropped_comm_is_closed_once_nothing_can_use_it(comm, queue):
    halo = await aa.Halo.from_ghosts(await comm.dup(), 1, [(comm.rank + 1) % comm.size])
    recorded, total = await comm.dup(), np.zeros(1)
    with queue.record() as graph:
        recorded.allreduce(np.ones(1), out=total, queue=queue)
    del recorded
    for _ in range(30):
        await (await comm.dup()).barrier()
    assert len(comm._endpoint.rank_state.open) < 10

    x = np.array([comm.rank, -1])
    await aa.all_of([halo.exchange(x), queue.replay(graph)])
    assert (x[1], total[0]) == ((comm.rank + 1) % comm.size, comm.size)
