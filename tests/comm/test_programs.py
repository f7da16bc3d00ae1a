"""Communication on host arrays, which the C runtime runs among the kernels."""

import time

import numpy as np
import pytest
from layouts import on_layouts
from support import Boom, add, boom

import asyncaccel as aa
from asyncaccel._task import graph

in_a_job = on_layouts(only=["2x1"], backends=["cpu"])


async def arrived(comm, message, tag=0):
    """Both ranks send `message`. The word that follows it shows that it has come."""
    peer = 1 - comm.rank
    sent = comm.send(message, peer, tag)
    await comm.sendrecv(np.zeros(1), peer, np.zeros(1), peer, tag=99)
    await sent
    return peer


@in_a_job
async def test_a_receive_that_ends_at_once_is_an_ordinary_task(comm, queue):
    x = np.zeros(4)
    peer = await arrived(comm, np.ones(2), tag=3)
    task = comm.recv(x, peer, 3)
    assert await task == task.wait() == (peer, 3, 2)
    assert (task.name, task.result().count, task.cancel()) == ("recv", 2, False)
    assert await queue.host_task(x.tolist, after=task) == [1, 1, 0, 0]
    assert "0 pending" in repr(comm)


@in_a_job
async def test_a_message_that_has_come_and_does_not_fit_fails_the_task(comm, queue):
    for message, words in ((np.ones(2), "truncated"), (np.ones(3, np.uint8), "uint8, not float64")):
        task = comm.recv(np.zeros(1), await arrived(comm, message))
        with pytest.raises(aa.CommError, match=words) as caught:
            await task
        assert __file__ in caught.value.__notes__[0]
    assert await comm.allreduce(1) == 2


@in_a_job
async def test_a_receive_that_is_posted_can_be_withdrawn(comm, queue):
    x = np.zeros(1)
    task = comm.recv(x, 1 - comm.rank)
    assert "1 pending" in repr(comm)
    assert task.cancel()
    await comm.barrier()
    await comm.recv(x, await arrived(comm, np.ones(1)))
    assert x[0] == 1


@in_a_job
async def test_nothing_overtakes_an_operation_that_is_not_ready(comm, queue):
    peer, gate = 1 - comm.rank, comm.recv(np.zeros(1), 1 - comm.rank, tag=9)
    private = await comm.dup()
    got, sums = np.zeros((2, 1)), np.zeros((2, 1))
    tasks = []
    for place, options in enumerate(({"after": gate}, {})):
        value = np.full(1, place + 1.0)
        tasks += [
            private.send(value, peer, **(options if comm.rank else {})),
            private.recv(got[place], peer, **({} if comm.rank else options)),
            private.allreduce(value, out=sums[place], **(options if comm.rank else {})),
        ]
    await comm.send(np.zeros(1), peer, tag=9)
    await aa.all_of([gate, *tasks])
    assert (got.tolist(), sums.tolist()) == ([[1], [2]], [[2], [4]])
    await private.aclose()


@in_a_job
async def test_a_sum_may_overlap_its_input(comm, queue):
    for _ in range(20):
        x = np.arange(4.0)
        assert await comm.allreduce(x, out=x) is x
        await comm.allreduce(x[1:], out=x[:-1])
        assert x.tolist() == [4, 8, 12, 6]
        assert type(await comm.allreduce(1.5)) is float


@in_a_job
async def test_a_closed_comm_refuses_at_the_call(comm, queue):
    private, x = await comm.dup(), np.zeros(1)
    await private.aclose()
    for call, args in ((private.send, (0,)), (private.recv, (0,)), (private.allreduce, ())):
        with pytest.raises(aa.ClosedError):
            call(x, *args)


@in_a_job
async def test_mistakes_still_raise_at_the_call(comm, queue):
    x, frozen = np.zeros(1), np.frombuffer(bytes(8))
    await comm.barrier()
    for call in (comm.send, comm.recv):
        for args in ((x, -1), (x, 2), (x, 0, -1), (x, 0, 2**40)):
            with pytest.raises(ValueError, match=r"not a rank|out of range"):
                call(*args)
        for args in ((x, 0.0), (np.zeros(1, object), 0), ([0.0], 0)):
            with pytest.raises(TypeError):
                call(*args)
    with pytest.raises(ValueError, match="read-only"):
        comm.recv(frozen, 0)
    with pytest.raises(ValueError, match="read-only"):
        comm.allreduce(x, out=frozen)


@aa.kernel
def element(i, x):
    return x[i]


@aa.kernel
def copy(i, source, target):
    target[i] = source[i]


@aa.kernel
def refuse(i, x, limit):
    if x[0] >= limit:
        raise ValueError("too large")


@in_a_job
@pytest.mark.parametrize("times", [0, 1, 50])
async def test_a_chain_of_kernels_and_communication_needs_no_python(comm, queue, times):
    from mpi4py import MPI

    peer, halo = (
        1 - comm.rank,
        await aa.Halo.from_ghosts(comm, 4, 4 * (1 - comm.rank) + np.r_[3, 1]),
    )
    x, y, total, seen = np.zeros(6), np.zeros(1), np.zeros(1), np.zeros(1)

    def step():
        queue.launch(add, 4, x, 1.0)
        halo.exchange(x, queue=queue)
        halo.accumulate(x, op=aa.MAX, queue=queue)
        comm.sendrecv(x[5:], peer, y, peer, queue=queue)
        comm.allreduce(y, out=y, queue=queue)
        comm.barrier(queue=queue)
        queue.launch_reduce(element, 1, y, out=total, comm=comm)
        queue.launch(copy, 1, total, seen)

    with queue.record() as recorded:
        step()
    await queue.replay(recorded)
    other = await comm.dup()
    gate = other.recv(np.zeros(1), peer, queue=queue)
    queue.marker()
    queue.replay(recorded, times) if times else step()
    MPI.COMM_WORLD.Barrier()
    other.send(np.zeros(1), peer)
    with graph.lock:  # no task can end or start
        while seen[0] != 4 * (1 + (times or 1)):
            time.sleep(0.001)
    await gate


@aa.kernel
def spin_until_arrived(i, inbox, missed):
    """Many short indices, the last of which can tell whether the message came meanwhile."""
    for _ in range(100_000):
        if aa.atomic_max(inbox, len(inbox) - 1, 0):
            return
    missed[0] = i


@on_layouts(only=["2x1"], backends=["cpu"], env={"ASYNCACCEL_THREADS": "1"})
async def test_mpi_moves_during_a_long_kernel_with_no_help_from_python(comm, queue):
    from mpi4py import MPI

    inbox, missed, count = np.zeros(500_000, np.int64), np.zeros(1, np.int64), 100_000
    await queue.launch(spin_until_arrived, 0, inbox, missed)
    await queue.launch(copy, 0, inbox, done := np.zeros(1, np.int64))
    if comm.rank == 0:
        comm.recv(inbox, 1, queue=queue, detached=True)
        queue.launch(spin_until_arrived, count, inbox, missed)
        queue.launch(copy, 1, np.ones(1, np.int64), done)
        with graph.lock:
            MPI.COMM_WORLD.Barrier()
            while not done[0]:
                time.sleep(0.001)
        assert missed[0] < count - 1
    else:
        MPI.COMM_WORLD.Barrier()
        await comm.send(np.ones_like(inbox), 0)


@on_layouts(only=["1x1", "2x1"])
async def test_a_kernel_behind_a_receive_can_be_withdrawn_and_goes_with_it(comm, queue):
    x = queue.zeros(1)
    await queue.launch(add, 1, x, 0.0)
    receive = comm.recv(x, comm.rank, queue=queue)
    assert queue.launch(add, 1, x, 1.0).cancel()
    assert receive.cancel()
    await queue.drain()

    receive = comm.recv(x, comm.rank, timeout=0.01, queue=queue)
    behind = queue.launch(add, 1, x, 1.0)
    with pytest.raises(aa.DependencyError):
        await behind
    assert isinstance(receive.exception(), TimeoutError)

    comm.recv(x, comm.rank, queue=queue)
    queue.launch(add, 1, x, 1.0)
    assert queue.cancel() == 2
    assert (await queue.to_host(x))[0] == 0


@in_a_job
async def test_leaving_a_queue_on_an_error_waits_for_no_kernel_behind_a_receive(comm, queue):
    x, tasks = np.zeros(1), []
    await queue.launch(add, 1, x, 0.0)

    async def give_up():
        async with aa.Queue("cpu") as doomed:
            tasks.extend([comm.recv(x, 1 - comm.rank, queue=doomed), doomed.launch(add, 1, x, 1.0)])
            boom()

    with pytest.raises(Boom):
        await give_up()
    assert ([task.cancelled() for task in tasks], x[0]) == ([True, True], 0)


@in_a_job
async def test_a_blocking_queue_does_not_block_behind_a_receive(comm, queue):
    x, peer = np.zeros(1), 1 - comm.rank
    async with aa.Queue("cpu", blocking=True) as blocking:
        blocking.launch(add, 1, x, 0.0)
        comm.recv(x, peer, queue=blocking)
        blocking.launch(add, 1, x, 1.0)
        blocking.launch(add, 1, x, 1.0)
        await comm.send(np.ones(1), peer)
    assert x[0] == 3


@in_a_job
async def test_a_failed_kernel_skips_the_send_behind_it_and_breaks_the_comm(comm, queue):
    own, x = await comm.dup(), np.ones(1)
    await queue.launch(refuse, 1, x, 2)
    comm.recv(x, comm.rank, queue=queue)
    queue.launch(refuse, 1, x, 2)
    skipped, behind = own.send(x, 0, queue=queue), own.send(np.ones(1), 0)
    await comm.send(np.full(1, 5.0), comm.rank)
    with pytest.raises(aa.DependencyError):
        await skipped
    with pytest.raises(aa.CommError, match="was skipped") as raised:
        await behind
    assert isinstance(raised.value.__cause__, ValueError)


@in_a_job
@pytest.mark.parametrize("is_planned", [False, True])
async def test_a_replay_says_which_call_failed_in_which_pass(comm, queue, is_planned):
    own, x = await comm.dup(), np.ones(1)
    with queue.record() as recorded:
        own.allreduce(x, out=x, queue=queue)
        queue.launch(refuse, 1, x, 16)
    if is_planned:
        await queue.replay(recorded, 0)
    with pytest.raises(ValueError, match=r"'refuse'.* in pass 4 of 9"):
        await queue.replay(recorded, 9)
    with pytest.raises(aa.CommError, match="broken"):
        own.barrier()


@in_a_job
async def test_a_replay_waits_only_where_its_calls_would(comm, queue):
    """The receive's dependant is detached, so the send that the peer needs must not wait for it."""
    peer, first, second = 1 - comm.rank, np.zeros(1), np.zeros(1)
    with queue.record() as recorded:
        arrival = comm.recv(first, peer, 1, queue=queue, detached=True)
        comm.recv(second, peer, 2, queue=queue, detached=True, after=arrival)
        comm.send(np.ones(1), peer, 1, queue=queue)
        comm.send(np.full(1, 2.0), peer, 2, queue=queue)
    for _ in range(2):
        await queue.replay(recorded, 5)
    assert (first[0], second[0]) == (1, 2)


@in_a_job
async def test_cancelling_a_queue_stops_a_replay_that_waits_for_its_peer(comm, queue):
    x = np.zeros(1)
    with queue.record() as recorded:
        comm.recv(x, 1 - comm.rank, queue=queue)
    await queue.replay(recorded, 0)
    replay = queue.replay(recorded, 10**12)
    assert "in pass 1 of" in str(aa.pending())
    queue.cancel()
    await queue.drain()
    await comm.barrier()
    await comm.sendrecv(np.ones(1), 1 - comm.rank, later := np.zeros(1), 1 - comm.rank)
    assert (replay.cancelled(), x[0], later[0]) == (True, 0, 1)


@in_a_job
async def test_a_withdrawn_kernel_does_not_wait_for_a_message_of_no_queue(comm, queue):
    x = np.zeros(1)
    await queue.launch(add, 1, x, 0.0)
    receive = comm.recv(x, 1 - comm.rank)
    behind = queue.launch(add, 1, x, 1.0, after=receive)
    assert behind.cancel()
    await queue.drain()

    async def give_up():
        async with aa.Queue("cpu") as doomed:
            doomed.launch(add, 1, x, 1.0, after=receive)
            doomed.launch(add, 1, x, 1.0)
            boom()

    with pytest.raises(Boom):
        await give_up()
    await comm.barrier()
    await comm.send(np.full(1, 7.0), 1 - comm.rank)
    await receive
    assert x[0] == 7


@in_a_job
async def test_long_messages_that_fit_on_neither_side_hold_up_neither_send(comm, queue):
    peer, x = 1 - comm.rank, np.ones(100_000)
    with pytest.raises(aa.CommError, match="800,000 bytes"):
        await comm.sendrecv(x, peer, np.zeros(99_999), peer)
    own = await comm.dup()
    with queue.record() as swap:
        own.send(x, peer, queue=queue)
        own.recv(np.zeros(100_000, np.int64), peer, queue=queue)
    with pytest.raises(aa.CommError, match="holds float64, not int64"):
        await queue.replay(swap, 3)


@in_a_job
async def test_a_sum_of_singles_has_the_same_bits_while_its_kernel_compiles(comm, queue):
    x, term = np.array([(-1) ** comm.rank * 1e8, 1], np.float32), aa.kernel(lambda i, x: x[i])
    sums = [await queue.launch_reduce(term, 2, x, comm=comm) for _ in range(3)]
    assert sums == [sums[0]] * 3
