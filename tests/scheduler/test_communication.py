"""Messages, collectives and halos with a Scheduler as their `queue=`."""

import asyncio
import threading

import numpy as np
import pytest
from support import add

import asyncaccel as aa
from asyncaccel._task import graph


@aa.kernel
def smooth(i, u, new):
    new[i] = u[i - 1] + u[i + 1]


@aa.kernel
def item(i, x):
    return x[i]


def on_two_ranks(device, body):
    async def main(comm):
        async with aa.Scheduler(device) as scheduler:
            return await body(comm, scheduler)

    return aa.run(main, ranks_per_process=2)


def test_an_exchange_overlaps_the_interior_kernel_with_no_after(device):
    interior_is_done = threading.Event()

    async def body(comm, scheduler):
        with await aa.Halo.grid(comm, (8,), periodic=True) as halo:
            u = scheduler.to_device(np.pad(np.arange(4.0) + 4 * comm.rank, 1))
            new = scheduler.zeros(6)
            if comm.rank == 1:  # so rank 0's exchange cannot end before its interior has
                await asyncio.to_thread(interior_is_done.wait)
            exchange = halo.exchange(u, queue=scheduler)
            interior = scheduler.launch(smooth, range(2, 4), aa.read(u, halo.owned), new)
            boundary = scheduler.launch(smooth, range(1, 5, 3), u, new)
            if comm.rank == 0:
                await interior
                were_done = exchange.done(), boundary.done()
                interior_is_done.set()
                assert were_done == (False, False)
            return (await scheduler.to_host(new[1:5])).tolist()

    assert on_two_ranks(device, body) == [[8, 2, 4, 6], [8, 10, 12, 6]]


def test_an_exchange_holds_back_writes_only_to_what_it_sends_or_receives(device):
    may_exchange = threading.Event()

    async def body(comm, scheduler):
        other = 1 - comm.rank
        with await aa.Halo.from_ghosts(comm, 6, [6 * other]) as halo:
            x = scheduler.full(7, comm.rank + 1.0)
            if comm.rank == 1:
                await asyncio.to_thread(may_exchange.wait)
            halo.exchange(x, queue=scheduler)
            sent = scheduler.launch(add, 1, x[:1], 10.0)
            await scheduler.launch(add, 5, x[1:6], 20.0)
            was_done = comm.rank == 0 and sent.done()
            may_exchange.set()
            assert not was_done
            return (await scheduler.to_host(x)).tolist()

    assert on_two_ranks(device, body) == [[11, *[21] * 5, 2], [12, *[22] * 5, 1]]


def test_a_pending_receive_holds_back_only_the_users_of_its_buffer(device):
    async def body(comm, scheduler):
        other = 1 - comm.rank
        incoming, outgoing = scheduler.zeros(2), scheduler.full(2, float(comm.rank))
        comm.recv(incoming, other, queue=scheduler)
        scheduler.launch(add, 2, incoming, 10.0)
        scheduler.launch(add, 2, outgoing, 1.0)  # on a Queue, both ranks would be stuck here
        comm.send(outgoing, other, queue=scheduler)
        scheduler.fill(outgoing, -1)
        return (await scheduler.to_host(incoming)).tolist()

    assert on_two_ranks(device, body) == [[12, 12], [11, 11]]


def test_collectives_match_in_submission_order_whichever_is_ready_first(device):
    async def body(comm, scheduler):
        gate = threading.Event()
        first, second = (scheduler.full(1, value * (comm.rank + 1)) for value in (1.0, 10.0))
        scheduler.host_task(lambda _: gate.wait(), (first, second)[comm.rank])
        comm.allreduce(first, out=first, queue=scheduler)
        total = scheduler.launch_reduce(item, 1, second, comm=comm)
        await scheduler.launch(add, 1, scheduler.zeros(1), 1.0)
        gate.set()
        return (await scheduler.to_host(first)).item(), await total

    assert on_two_ranks(device, body) == [(3, 30)] * 2


def test_communication_takes_a_priority_on_a_scheduler_only(device):
    async def body(comm, scheduler):
        gate = threading.Event()
        opened = scheduler.host_task(gate.wait)
        total = comm.allreduce(1, queue=scheduler, priority=-1, after=opened)
        priority = graph.info(total).priority
        gate.set()
        with pytest.raises(TypeError, match="needs a Scheduler"):
            comm.barrier(priority=-1)
        return priority, await total

    assert on_two_ranks(device, body) == [(-1, 2)] * 2
