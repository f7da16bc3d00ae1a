"""Living inside an application that uses MPI itself, and what is asked of the MPI library."""

import asyncio
import os
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from layouts import PLAIN, mpiexec, on_layouts
from support import never_blocking

import asyncaccel as aa
from asyncaccel._comm import library
from asyncaccel._native import poll_delay
from asyncaccel.testing import held

in_a_job = on_layouts(only=["2x1"], backends=["cpu"])


@in_a_job
async def test_a_wrapped_communicator_talks_to_plain_mpi4py(comm, queue):
    from mpi4py import MPI

    raw, x = MPI.COMM_WORLD.Split(0, -comm.rank), np.zeros(3)
    if raw.rank == 0:
        with aa.Comm(raw) as wrapped:
            assert (wrapped.rank, wrapped.size, wrapped.node_rank) == (0, 2, comm.node_rank)
            await wrapped.send(np.arange(3.0), 1, tag=5)
            assert await wrapped.recv_object(1) == [0, 1, 2]
    else:
        raw.Recv(x, 0, 5)
        raw.send(x.tolist(), 0)
    assert raw.allreduce(1) == 2  # closing has not freed it
    raw.Free()
    with pytest.raises(ValueError, match="freed"):
        aa.Comm(raw)
    with pytest.raises(TypeError, match="intracommunicator"):
        aa.Comm("world")


@in_a_job
async def test_the_comm_of_run_never_matches_the_world(comm, queue):
    with aa.Comm() as world:
        greedy = world.recv_object(aa.ANY_SOURCE, aa.ANY_TAG)
        await comm.sendrecv(np.ones(1), 1 - comm.rank, np.zeros(1), 1 - comm.rank)
        assert await world.allreduce(1) == 2
        assert greedy.cancel()


@on_layouts(only=["2x1", "3x1", PLAIN], backends=["cpu"])
async def test_dup_mpi4py_has_the_same_ranks_and_traffic_of_its_own(comm, queue):
    from mpi4py import MPI

    rng = np.random.default_rng(comm.size)
    splits = [rng.integers(2, size=(comm.size, 2))[comm.rank] for _ in range(3)]
    for source in [comm, aa.Comm(), *[await comm.split(*each) for each in splits]]:
        raw = await source.dup_mpi4py(queue=queue, name="for MPI-IO")
        assert isinstance(raw, MPI.Intracomm)
        assert (raw.rank, raw.size) == (source.rank, source.size)
        greedy = source.recv_object(aa.ANY_SOURCE, aa.ANY_TAG)
        members = await source.allgather_object(comm.rank)
        left = raw.sendrecv(comm.rank, (raw.rank + 1) % raw.size)
        assert left == members[raw.rank - 1]
        assert greedy.cancel()
        if source is not comm:
            await source.aclose()
        assert raw.allgather(comm.rank) == members
        raw.Free()


@on_layouts(only=["1x4", "2x3"], backends=["cpu"])
async def test_dup_mpi4py_refuses_ranks_that_are_threads(comm, queue):
    with pytest.raises(aa.CommError, match=r"ranks are threads.*one rank of each process"):
        await comm.dup_mpi4py()
    leaders = await comm.split(0 if comm.rank % 3 == 1 else None)
    if leaders is not None and leaders.size > 1:
        raw = await leaders.dup_mpi4py()
        assert raw.allgather(comm.rank) == [1, 4]
        raw.Free()


@pytest.mark.mpi
def test_dup_mpi4py_starts_mpi_for_a_process_without_a_launcher():
    script = """
import asyncaccel as aa

async def main(comm):
    raw = await comm.dup_mpi4py()
    print(raw.allgather("alone"))
    raw.Free()

aa.run(main)
"""
    job = mpiexec(0, "-c", script)
    assert (job.stdout, job.stderr, job.returncode) == ("['alone']\n", "", 0)


@in_a_job
async def test_any_request_becomes_a_task(comm, queue):
    from mpi4py import MPI

    world, peer, total = MPI.COMM_WORLD, 1 - comm.rank, np.zeros(1)
    one = np.ones(1)
    aa.wrap_request(world.Iallreduce(one, total), keep=(one, total), queue=queue)
    assert await queue.host_task(total.item) == 2

    requests = [world.irecv(source=peer), world.isend({"from": comm.rank}, peer), MPI.Request()]
    assert await aa.all_of(map(aa.wrap_request, requests)) == [{"from": peer}, None, None]

    persistent = world.Recv_init(total, peer)
    for value in (3.0, 4.0):
        persistent.Start()
        world.Send(np.array([value]), peer)
        await aa.wrap_request(persistent)
        assert total[0] == value
    persistent.Free()

    short = aa.wrap_request(world.Irecv(total, peer))
    world.Send(np.zeros(2), peer)
    with pytest.raises(aa.CommError, match=r"(?i)truncat"):
        await short
    with pytest.raises(TypeError, match="all_of"):
        aa.wrap_request(requests)


@on_layouts(only=["2x1"], backends=["cpu"])
async def test_polling_stops_when_nothing_is_pending(comm, queue):
    receive = comm.recv(np.zeros(1), 1 - comm.rank)
    assert poll_delay() is not None
    assert receive.cancel()
    while poll_delay() is not None:
        await asyncio.sleep(0.001)


@on_layouts(only=["2x1"], backends=["cpu"])
async def test_trio_can_await_communication(comm, queue):
    import trio

    async def main():
        with trio.move_on_after(0.01):
            await (receive := comm.recv(np.zeros(1), 1 - comm.rank))
        return receive.cancelled(), await comm.allreduce(1), await comm.bcast_object("hello")

    assert await asyncio.to_thread(trio.run, main) == (True, 2, "hello")


@on_layouts(only=["2x1"], backends=["cuda"], env={"ASYNCACCEL_CUDA_AWARE_MPI": "1"})
async def test_a_cuda_aware_mpi_is_given_the_device_arrays_themselves(comm, queue):
    """Managed memory stands in for that support, as any MPI can reach it."""
    import cupy

    def allocate(shape, dtype):
        with cupy.cuda.Device(queue.device.index):
            return cupy.ndarray(shape, dtype, cupy.cuda.malloc_managed(8 * int(np.prod(shape))))

    def managed(length, value):
        array = allocate(length, float)
        queue.fill(array, value)
        return array

    peer, x, y, both = 1 - comm.rank, managed(100, comm.rank), managed(100, -1), managed(200, -1)
    await queue.drain()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(queue.device._backend, "pinned", None)  # so staging would raise
        await comm.sendrecv(x, peer, y, peer, queue=queue)
        if not library.collectives_take_device():
            patch.undo()
        await comm.allgather(y, out=both, queue=queue)
        await comm.alltoall(x, out=y, queue=queue)
        await comm.bcast(x, 1, queue=queue)
        patch.setattr(queue.device._backend, "scratch", allocate)
        (moved,) = await comm.migrate([peer, -1, comm.rank], y[49:52], queue=queue)
    assert (await queue.to_host(moved)).tolist() == [[1, 0], [0, 1]][comm.rank]
    assert (await queue.to_host(both)).tolist() == [1] * 100 + [0] * 100
    assert (await queue.to_host(y)).tolist() == [0] * 50 + [1] * 50
    assert (await queue.to_host(await comm.allreduce(x, queue=queue)) == 2).all()


@in_a_job
async def test_cuda_support_is_asked_of_the_library_unless_it_is_overridden(comm, queue):
    with pytest.MonkeyPatch.context() as patch:
        assert library.is_cuda_aware() in (False, True)
        for setting in (0, 1):
            patch.setenv("ASYNCACCEL_CUDA_AWARE_MPI", str(setting))
            assert library.is_cuda_aware() == setting
        patch.setenv("ASYNCACCEL_CUDA_AWARE_MPI", "perhaps")
        with pytest.raises(ValueError, match="0 or 1"):
            library.is_cuda_aware()


@pytest.mark.parametrize(
    ("version", "answer", "is_aware"),
    [
        ("Open MPI 5", 1, True),
        ("Open MPI 4", 1, False),  # which may have its support switched off
        ("MPICH 4", 0, False),
        ("Another 1", None, False),
        ("CRAY MPICH 8", 1, False),  # with no GPU library
    ],
)
def test_cuda_support_is_assumed_only_if_the_library_has_it(monkeypatch, version, answer, is_aware):
    MPI = SimpleNamespace(Get_library_version=lambda: version, __file__="MPI.so")
    MPI.get_vendor = lambda: (version[:-2], (int(version[-1]), 0, 0))
    symbols = SimpleNamespace(MPIX_Query_cuda_support=None if answer is None else lambda: answer)
    monkeypatch.setenv("MPICH_GPU_SUPPORT_ENABLED", "1")
    monkeypatch.setattr(library, "mpi", lambda: MPI)
    monkeypatch.setattr(library, "ctypes", SimpleNamespace(CDLL=lambda _: symbols))
    assert library._library_is_cuda_aware.__wrapped__() == is_aware
    assert library.collectives_take_device() == ("Open MPI" not in version)
    monkeypatch.setenv("OMPI_MCA_opal_cuda_support", "true")
    assert library._library_is_cuda_aware.__wrapped__() == (is_aware or "Open MPI" in version)


@in_a_job
async def test_two_wrappers_of_a_communicator_keep_one_order(comm, queue):
    with aa.Comm() as first, aa.Comm() as second:
        with held(queue):
            rows = first.allgatherv(np.ones(comm.rank + 1), queue=queue if comm.rank else None)
            total = second.allreduce(1.0)
            await comm.barrier()
        assert (len(await rows), await total) == (3, 2)


@in_a_job
async def test_a_long_message_fails_only_its_receive_where_errors_are_fatal(comm, queue):
    from mpi4py import MPI

    raw = MPI.COMM_WORLD.Dup()
    raw.Set_errhandler(MPI.ERRORS_ARE_FATAL)
    with aa.Comm(raw) as wrapped, pytest.raises(aa.CommError, match="truncated"):
        await wrapped.sendrecv(np.ones(9), 1 - comm.rank, np.ones(2), 1 - comm.rank)
    raw.Free()


@in_a_job
async def test_freeing_a_wrapped_communicator_frees_what_its_collectives_needed(comm, queue):
    from mpi4py import MPI

    for _ in range(2500):
        raw = MPI.COMM_SELF.Dup()
        with aa.Comm(raw) as wrapped:
            assert await wrapped.allreduce(1) == 1
        raw.Free()


@on_layouts(only=["1x4", "2x1"], backends=["cuda"])
async def test_staging_never_blocks_the_loop_in_cuda(comm, queue):
    x, peer = queue.full((100_000, 2), 1.0), comm.rank ^ 1
    for checking in (nullcontext, never_blocking):  # the first round loads kernels
        with checking():
            comm.sendrecv(x[:, 0], peer, x[:, 1], peer, queue=queue)
            comm.allreduce(x, out=x, queue=queue)
            gathered = await comm.allgather(x, queue=queue)
            await comm.barrier()
    assert (await queue.to_host(gathered) == comm.size**2).all()


@pytest.mark.mpi
def test_a_serialized_mpi_works_and_closing_after_finalize_is_harmless():
    script = """
import mpi4py
mpi4py.rc.thread_level = "serialized"
import numpy as np, pytest, asyncaccel as aa
from mpi4py import MPI

comm = aa.Comm()
part = comm.split(0, -comm.rank).wait()
assert part.allgather(comm.rank).wait().tolist() == [1, 0]
with pytest.raises(aa.CommError, match="below MPI_THREAD_MULTIPLE"):
    comm.dup_mpi4py().wait()
copy = comm.dup().wait()
pending = comm.recv_object(aa.ANY_SOURCE)
MPI.Finalize()
for task in (pending, part.barrier(), copy.send(np.zeros(1), 0)):
    with pytest.raises(aa.CommError, match="finalised"):
        task.wait()
with pytest.raises(aa.CommError, match="not running"):
    aa.Comm()
for each in (part, copy, comm):
    each.close()
"""
    job = mpiexec(2, "-c", script)
    assert (job.stderr, job.returncode) == ("", 0)


@pytest.mark.mpi
@pytest.mark.parametrize("ending", ["", "MPI.Finalize(); comm.close()"], ids=["exit", "finalize"])
def test_the_end_of_mpi_withdraws_receives_and_finishes_what_peers_count_on(ending):
    script = f"""
import numpy as np, asyncaccel as aa
from mpi4py import MPI

comm = aa.Comm()
comm.recv(np.zeros(1), aa.ANY_SOURCE)
comm.recv_object(aa.ANY_SOURCE, tag=1)
comm.barrier().wait()
total = comm.allreduce(np.ones(100_000))
if comm.rank:
    assert (total.wait(30) == 2).all()
{ending}
"""
    job = mpiexec(2, "-c", script)
    assert (job.stdout, job.stderr, job.returncode) == ("", "", 0)


def test_too_little_thread_support_raises_with_the_cure(monkeypatch):
    MPI = SimpleNamespace(
        Is_initialized=lambda: True,
        Is_finalized=lambda: False,
        Query_thread=lambda: 1,
        THREAD_FUNNELED=1,
        THREAD_SERIALIZED=2,
    )
    monkeypatch.setattr(library, "mpi", lambda: MPI)
    with pytest.raises(aa.CommError, match=r"MPI_THREAD_FUNNELED.*mpi4py.rc.thread_level"):
        aa.Comm(object())


def test_a_launcher_of_another_mpi_is_noticed(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    alone = SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1))
    monkeypatch.setattr(library, "mpi", lambda: SimpleNamespace(Is_initialized=lambda: False))
    monkeypatch.setattr(library, "running_mpi", lambda: alone)
    with pytest.raises(aa.CommError, match=r"started 4 processes.*mpiexec of the MPI"):
        aa.run(lambda comm: comm.barrier())


if os.environ.get("ASYNCACCEL_TEST_HUGE") == "1":  # needs 5 GB of memory

    @in_a_job
    async def test_more_than_two_gibibytes_arrive_whole(comm, queue):
        x = np.zeros(2**31 + 12_345, np.uint8)
        marks = [0, 2**30, 2**31 - 1, 2**31, x.size - 1]
        x[marks] = 0 if comm.rank else 7
        if comm.rank:
            assert (await comm.recv(x, 0)).count == x.size
        else:
            await comm.send(x, 1)
        assert (x[marks] == 7).all()
        x[marks] = comm.rank + 1
        assert ((await comm.bcast(x, 1))[marks] == 2).all()
        x[marks] = comm.rank + 3
        sent, out = (x[:0], x) if comm.rank else (x, None)
        await comm.gatherv(sent, 1, out=out)
        assert (x[marks] == 3).all()
