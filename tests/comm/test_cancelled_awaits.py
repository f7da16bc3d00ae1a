"""An abandoned receive takes no message, whichever task it is a part of."""

import asyncio
from contextlib import suppress

import numpy as np
import pytest
from layouts import PLAIN, on_layouts

import asyncaccel as aa
from asyncaccel.testing import held

in_a_ring = on_layouts(only=["1x1", "1x4", "2x1", "2x3", PLAIN])
#: Too long for MPI to buffer, or for a copy to be made inline.
LONG = 100_000


def ring(comm):
    return (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


async def stop_waiting_for(task):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await task


@in_a_ring
@pytest.mark.parametrize("kind", ["queue", "scheduler"])
async def test_a_sendrecv_that_has_not_started_loses_its_receive_and_still_sends(comm, queue, kind):
    left, right = ring(comm)
    async with aa.Queue() if kind == "queue" else aa.Scheduler() as work:
        x, lost, got = work.zeros(LONG), work.zeros(LONG), np.zeros(LONG)
        with aa.check_races(), held(queue):
            work.fill(x, comm.rank + 1, after=queue.marker())
            both = comm.sendrecv(x, right, lost, left, queue=work)
            await stop_waiting_for(both)
            assert both.cancelled()
            overwritten = work.fill(x, -1)
        await comm.recv(got, left)
        await overwritten
        assert (got == left + 1).all()
        assert not (await work.to_host(lost)).any()
    assert await comm.allreduce(1) == comm.size


@on_layouts(only=["1x4", "2x1", "2x3", PLAIN])
@pytest.mark.parametrize("stage", ["packing", "posted", "sent"])
async def test_a_sendrecv_that_has_started_loses_its_receive_and_still_sends(comm, queue, stage):
    got = np.zeros(LONG)
    if comm.rank == 0:
        x, lost = queue.full((LONG, 2), 5.0)[:, 0], queue.zeros(LONG)
        await queue.drain()
        both = comm.sendrecv(x, 1, lost, 1, queue=queue)
        if stage != "packing":
            await comm.sendrecv(np.zeros(1), 1, np.zeros(1), 1, tag=1)
        await stop_waiting_for(both)
        assert both.cancelled()
        queue.fill(x, -1)
        await comm.send_object("go on", 1, tag=2)
        await comm.recv(got, 1)
        assert (got == 7).all()
        assert not (await queue.to_host(lost)).any()
    elif comm.rank == 1:
        if stage == "sent":
            await comm.recv(got, 0)
        if stage != "packing":
            await comm.sendrecv(np.zeros(1), 0, np.zeros(1), 0, tag=1)
        await comm.recv_object(0, tag=2)
        if stage != "sent":
            await comm.recv(got, 0)
        await comm.send(np.full(LONG, 7.0), 0)
        assert (got == 5).all()
    assert await comm.allreduce(1) == comm.size


@on_layouts(only=["1x4", "2x1", PLAIN])
async def test_a_sendrecv_keeps_a_message_that_has_matched(comm, queue):
    x, y = np.ones(LONG), np.zeros(LONG)
    if comm.rank == 0:
        both = comm.sendrecv(x, 1, y, 1)
        await comm.recv_object(1, tag=1)
        with suppress(TimeoutError):  # none if the send has ended, as Intel MPI buffers even this
            async with asyncio.timeout(0):
                await both
        assert not both.cancelled()
        await comm.send_object("go on", 1, tag=1)
        assert (await both).count == y.sum() == LONG
    elif comm.rank == 1:
        await comm.send(x, 0)
        await comm.send_object("sent", 0, tag=1)
        await comm.recv_object(0, tag=1)
        await comm.recv(y, 0)


@in_a_ring
async def test_a_sendrecv_to_nobody_is_withdrawn_like_a_receive(comm, queue):
    left, right = ring(comm)
    lost, x = np.zeros(1), np.zeros(1)
    await stop_waiting_for(alone := comm.sendrecv(None, None, lost, left))
    assert alone.cancelled()
    assert comm.sendrecv(None, None, lost, left).cancel()
    await comm.barrier()
    await comm.sendrecv(np.ones(1), right, x, left)
    assert (lost[0], x[0]) == (0, 1)


@on_layouts(only=["1x4", "2x1"])
async def test_a_timeout_leaves_a_queue_without_waiting_for_the_remaining_send(comm, queue):
    own = await comm.dup()

    async def talk():
        async with aa.Queue() as inner, asyncio.timeout(0):
            await own.sendrecv(np.ones(LONG), 1, np.zeros(1), 1, queue=inner)

    if comm.rank == 0:
        with pytest.raises(TimeoutError):
            await talk()
        with pytest.raises(aa.CommError, match="broken"):
            own.barrier()
    await comm.barrier()
    if comm.rank == 1:
        await own.recv(np.zeros(LONG), 0)
    await comm.barrier()


@in_a_ring
async def test_all_of_withdraws_its_receives_in_any_order_and_at_any_depth(comm, queue):
    left, right = ring(comm)
    lost, x = queue.zeros(1), np.zeros(1)
    first, second = (comm.recv(lost, left, queue=queue) for _ in range(2))
    third = comm.recv_object(left)
    everything = aa.all_of([second, aa.all_of([third, first]), third, first])
    await stop_waiting_for(everything)
    assert all(task.cancelled() for task in (first, second, third, everything))
    await comm.barrier()
    await comm.sendrecv(np.ones(1), right, x, left)
    assert ((await queue.to_host(lost))[0], x[0]) == (0, 1)


@in_a_ring
async def test_all_of_leaves_what_is_needed_and_what_is_no_receive(comm, queue):
    left, right = ring(comm)
    x = queue.zeros(1)
    awaited, unwanted = comm.recv_object(left, 1), comm.recv_object(left, 2)
    future = awaited.as_future()
    followed = comm.recv(x, left, 3, queue=queue)
    download = queue.to_host(x)
    send = comm.send_object("kept", right, 4)
    everything = aa.all_of([awaited, unwanted, followed, download, send])
    await stop_waiting_for(everything)
    await comm.barrier()
    await aa.all_of([comm.send_object("came", right, 1), comm.send(np.ones(1), right, 3)])
    assert (await future, (await download)[0], await comm.recv_object(left, 4)) == (
        "came",
        1,
        "kept",
    )
    with pytest.raises(aa.TaskCancelled, match="recv_object"):
        await everything
