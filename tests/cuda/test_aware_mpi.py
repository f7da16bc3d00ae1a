"""Device arrays given to MPI itself, which aborts the job if the wrong context is current."""

import asyncio
import ctypes
import signal
from contextlib import contextmanager
from unittest import mock

import cupy
import numpy as np
import pytest
from layouts import CUDA_AWARE, cuda_aware_variables, mpiexec, on_layouts
from support import add, eventually

import asyncaccel as aa
from asyncaccel._comm import library

on_aware_mpi = on_layouts(only=CUDA_AWARE, backends=["cuda"])
needs_two_gpus = pytest.mark.skipif(len(aa.devices()) < 3, reason="needs two GPUs")


def device_posts():
    return ctypes.CDLL(None).cuda_aware_posts()


@contextmanager
def direct(posts):
    """MPI must be given device memory that often. Meanwhile CuPy is on the first GPU."""
    cupy.cuda.runtime.setDevice(0)
    before = device_posts()
    yield
    assert device_posts() - before == posts
    assert cupy.cuda.runtime.getDevice() == 0


async def values(queue, array):
    return (await queue.to_host(array)).tolist()


@on_aware_mpi
@pytest.mark.parametrize("length", [3, 100_000])
async def test_messages_go_from_gpu_to_gpu(comm, queue, length):
    assert queue.device.index == comm.rank % (len(aa.devices()) - 1)
    peer, x, y = 1 - comm.rank, queue.zeros(length), queue.full((length + 1, 2), -1.0)
    with direct(4):
        queue.launch(add, length, x, comm.rank + 1.0)
        comm.sendrecv(x, peer, y[:, 0], peer, queue=queue)
        await comm.sendrecv(x, peer, x, peer, queue=queue)
    assert await values(queue, x) == [peer + 1] * length
    assert await values(queue, y) == [[peer + 1, -1]] * length + [[-1, -1]]


@on_aware_mpi
async def test_host_and_device_buffers_mix(comm, queue):
    peer, host, x = 1 - comm.rank, np.zeros(3), queue.full(3, comm.rank + 1.0)
    await comm.sendrecv(x, peer, host, peer, queue=queue)
    await comm.sendrecv(host * 10, peer, x, peer, queue=queue)
    assert await values(queue, x) == [10 * (comm.rank + 1)] * 3


@on_aware_mpi
async def test_halos_are_exchanged_and_accumulated(comm, queue):
    peer = 1 - comm.rank
    with await aa.Halo.from_ghosts(comm, 4, 4 * peer + np.array([3, 0])) as halo:
        x = queue.to_device(10.0 * comm.rank + np.arange(6))
        with direct(4):
            halo.exchange(x, queue=queue)
            await halo.accumulate(x, queue=queue)
    own, other = 10 * comm.rank, 10 * peer
    assert await values(queue, x) == [2 * own, own + 1, own + 2, 2 * own + 6, other + 3, other]


@on_aware_mpi
@pytest.mark.parametrize("max_count", [library.MAX_COUNT, 15], ids=["counted", "past the limit"])
async def test_collectives_that_only_move_data_take_it_from_the_gpu(comm, queue, max_count):
    x = queue.to_device(10.0 * comm.rank + np.arange(4))
    long = queue.full(100_000, comm.rank + 1.0)  # a short broadcast travels with its description
    with direct(4), mock.patch.object(library, "MAX_COUNT", max_count):
        results = await aa.all_of(
            [
                comm.allgather(x[:2], queue=queue),
                comm.allgatherv(x[: 1 + comm.rank], queue=queue),
                comm.alltoall(x, queue=queue),
                comm.bcast(long, 1, queue=queue),
            ]
        )
    first = 2 * comm.rank
    assert [await values(queue, result.ravel()) for result in results] == [
        [0, 1, 10, 11],
        [0, 10, 11],
        [first, first + 1, first + 10, first + 11],
        [2] * 100_000,
    ]


@on_aware_mpi
async def test_reductions_go_through_the_host(comm, queue):
    with direct(0):
        total = await comm.allreduce(queue.full(1000, comm.rank + 1.0), queue=queue)
    assert await values(queue, total) == [3] * 1000


@on_aware_mpi
async def test_a_replay_passes_device_arrays_on_every_pass(comm, queue):
    peer, x, both = 1 - comm.rank, queue.full(2, 100.0 * comm.rank), queue.zeros(4)
    with await aa.Halo.from_ghosts(comm, 1, [peer]) as halo:
        with queue.record() as graph:
            queue.launch(add, 1, x, 1.0)
            comm.sendrecv(x[:1], peer, x[:1], peer, queue=queue)
            halo.exchange(x, queue=queue)
            comm.allgather(x, out=both, queue=queue)
        with graph, direct(3 * 5):
            await queue.replay(graph, times=3)
    assert await values(queue, both) == [103, 3, 3, 103]


@on_aware_mpi
@pytest.mark.parametrize("mover", ["progress thread", "new thread"])
async def test_another_thread_moves_the_messages(comm, queue, mover):
    peer, x, y = 1 - comm.rank, queue.full(100_000, comm.rank + 1.0), queue.zeros(100_000)
    flag = queue.device.mapped(1)
    flag[0] = 0
    with direct(2):
        task = comm.sendrecv(x, peer, y, peer, queue=queue)
        queue.memcpy(flag, y[-1:])
        if mover == "new thread":
            await asyncio.to_thread(task.wait)
        eventually(lambda: flag[0])
    assert flag[0] == peer + 1


async def pending_sends(comm, queues):
    """Sends that MPI has, and that are too long to end before the peer asks for them."""
    before, peer = device_posts(), 1 - comm.rank
    sends = [
        comm.send(queue.full(100_000, tag + 1.0), peer, tag, queue=queue, detached=True)
        for tag, queue in enumerate(queues)
    ]
    while device_posts() < before + len(sends):
        await asyncio.sleep(0.001)
    return sends


@on_aware_mpi
async def test_host_traffic_beside_a_pending_device_message_has_its_context(comm, queue):
    peer, x = 1 - comm.rank, queue.zeros(100_000)
    with direct(2):
        sends = await pending_sends(comm, [queue])
        objects = comm.send_object("hello", peer, 5), comm.recv_object(peer, 5)
        assert await aa.all_of(objects) == [None, "hello"]
        assert await comm.allreduce(1) == 2
        assert (await comm.allgather(np.ones(1))).sum() == 2
        await aa.all_of([comm.recv(x, peer, 0, queue=queue), *sends])
    assert await values(queue, x[-1:]) == [1]


@needs_two_gpus
@on_aware_mpi
async def test_requests_of_two_gpus_are_each_tested_in_their_own_context(comm, queue):
    async with aa.Queue("cuda:0") as first, aa.Queue("cuda:1") as second:
        for each in first, second:  # MPI accepts the contexts of the GPUs that it has met
            await comm.sendrecv(
                each.zeros(1), 1 - comm.rank, np.zeros(1), 1 - comm.rank, queue=each
            )
        sends = await pending_sends(comm, [first, second])
        await comm.barrier()
        for tag, each in enumerate((second, first)):
            x = each.zeros(100_000)
            comm.recv(x, 1 - comm.rank, tag, queue=each)
            assert await values(each, x[-1:]) == [tag + 1]
        await aa.all_of(sends)


@on_aware_mpi
async def test_a_withdrawn_receive_leaves_its_device_array_alone(comm, queue):
    x = queue.full(3, 7.0)
    with pytest.raises(TimeoutError):
        await comm.recv(x, 1 - comm.rank, queue=queue, timeout=0.01)
    assert await values(queue, x) == [7] * 3


MISTAKE = """
from ctypes import *
from mpi4py import MPI

cuda, world, address = CDLL("libcuda.so.1"), MPI.COMM_WORLD, c_void_p()

def use(gpu):
    context = c_void_p()
    assert gpu is None or not cuda.cuDevicePrimaryCtxRetain(byref(context), gpu)
    assert not cuda.cuCtxSetCurrent(context)

def post():
    return world.Irecv([MPI.buffer.fromaddress(address.value, 8), MPI.BYTE], 0)

cuda.cuInit(0), use(0), cuda.cuMemAlloc_v2(byref(address), c_size_t(8))
request = post()
request.Test(), world.Iprobe(), print("so far, so good", flush=True)
"""


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        ("request.Cancel(), request.Test(), use(None), post()", "is given memory of GPU 0, and no"),
        ("use(None), world.Iprobe()", "MPI_Iprobe may move a pending request's memory of GPU 0"),
        pytest.param(
            "use(1), request.Test()",
            "memory of GPU 0, and the context of GPU 1 is current",
            marks=needs_two_gpus,
        ),
    ],
    ids=["posting", "probing", "testing"],
)
def test_this_mpi_aborts_in_the_wrong_context(mistake, complaint):
    job = mpiexec(0, "-c", MISTAKE + mistake, env=cuda_aware_variables())
    assert (job.stdout, job.returncode) == ("so far, so good\n", -signal.SIGABRT)
    assert complaint in job.stderr
