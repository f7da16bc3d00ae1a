"""Small operations without options, which end inside the call or are handed to the graph."""

import numpy as np
import pytest
from layouts import on_layouts

import asyncaccel as aa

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
    for message, words in ((np.ones(2), "truncated"), (np.ones(3, np.uint8), "whole number")):
        task = comm.recv(np.zeros(1), await arrived(comm, message))
        with pytest.raises(aa.CommError, match=words) as caught:
            await task
        assert __file__ in caught.value.__notes__[0]
    assert await comm.allreduce(1) == 2


@in_a_job
async def test_a_receive_that_was_handed_over_can_be_withdrawn(comm, queue):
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
