"""Mistakes that would give another rank's or another call's numbers raise instead."""

import asyncio
import sys

import numpy as np
import pytest
import trio
from layouts import CHECKED, PLAIN, on_layouts

import asyncaccel as aa

with_peers = on_layouts(only=CHECKED[1:])
on_few = on_layouts(only=["1x1", "2x1"], backends=["cpu"])


@aa.kernel
def element(i, x):
    return x[i]


@with_peers
async def test_ranks_that_disagree_all_hear_of_both_sides_and_stay_in_step(comm, queue):
    x, last, long = queue.zeros(3), comm.size - 1, np.zeros(100_000)
    on = {"queue": queue}
    await queue.launch_reduce(element, 3, x, comm=comm)
    for usual, odd, text in [
        (lambda: comm.allreduce(x, **on), comm.barrier, r"allreduce.*barrier"),
        (
            lambda: comm.allreduce(x, **on),
            lambda: comm.allreduce(np.zeros(3, int)),
            "float64.*int64",
        ),
        (lambda: comm.allreduce(long), lambda: comm.allreduce(long.view(int)), "float64.*int64"),
        (lambda: comm.allreduce(long), lambda: comm.allreduce(1.0), r"\(100000,\).*a number"),
        (lambda: comm.allreduce(1), lambda: comm.allreduce(1, aa.MAX), r"op=SUM.*op=MAX"),
        (lambda: comm.allreduce(1.0), lambda: comm.allreduce(np.float32(1)), "float64.*float32"),
        (lambda: comm.allgather(x, **on), lambda: comm.allgather(np.zeros(4)), r"\(3,\).*\(4,\)"),
        (lambda: comm.scan(1), lambda: comm.scan(1, aa.MAX), r"op=SUM.*op=MAX"),
        (lambda: comm.bcast(1, 0), lambda: comm.bcast(1, 1), r"root=0.*root=1"),
        (lambda: comm.bcast(x, **on), lambda: comm.bcast(np.zeros(2)), r"\(3,\).*\(2,\)"),
        (lambda: comm.gatherv(long), lambda: comm.gatherv(np.zeros(1, "f4")), "float64.*float32"),
        (
            lambda: comm.bcast_object(1),
            lambda: comm.gather_object(1),
            "bcast_obj.*gather_obj",
        ),
        (comm.dup, lambda: comm.dup(check=False), "dup, but .*check=False"),
        (comm.barrier, lambda: aa.Halo.from_lists(comm, {}, {}), "barrier.*Halo"),
        (
            lambda: queue.launch_reduce(element, 3, x, comm=comm),
            lambda: queue.launch_reduce(element, 3, x, op=aa.MIN, comm=comm),
            "op=SUM.*op=MIN",
        ),
    ]:
        with pytest.raises(aa.CommError, match=text) as raised:
            await (odd if comm.rank == last else usual)()
        assert type(raised.value) is aa.CommError
        assert "rank 0 called" in str(raised.value)
        assert f"rank {last} called" in str(raised.value)
    assert len(await comm.allgatherv(np.zeros(comm.rank))) == sum(range(comm.size))
    assert len(await comm.scatter(None if comm.rank else np.zeros(comm.size))) == 1
    assert await comm.bcast(0 if comm.rank else 2.5) == 2.5


@with_peers
async def test_ints_and_floats_mix_as_in_python(comm, queue):
    def same(found, expected):
        assert (type(found), found) == (type(expected), expected)

    values = [2, *[1.5] * (comm.size - 1)]
    own = values[comm.rank]
    same(await comm.allreduce(own), sum(values))
    same(await comm.allreduce(own, queue=queue), sum(values))
    same(await comm.allreduce(own, aa.MAX), 2.0)
    same(await comm.allreduce(own, aa.EXACT_SUM), sum(values))
    same(await comm.allreduce(True if comm.rank else 5, aa.MIN), 1)
    same(await comm.scan(own), float(sum(values[: comm.rank + 1])))
    same((await comm.min_max_sum(own)).min, 1.5)
    assert (await comm.allgather(own)).tolist() == values
    assert await comm.allreduce(np.float64(0.5) if comm.rank else 0) == (comm.size - 1) / 2


@on_layouts(only=[PLAIN])
async def test_a_comm_without_checks_is_plain_and_its_dup_has_them_again(comm, queue):
    peer, got = 1 - comm.rank, np.zeros(1, np.int64)
    await comm.sendrecv(np.ones(1), peer, got, peer)
    assert got.view(float)[0] == 1
    task = comm.bcast(queue.zeros(100 + comm.rank), queue=queue)
    if comm.rank:
        with pytest.raises(aa.CommError, match=r"\(100,\).*\(101,\)"):
            await task
    with pytest.raises(aa.CommError, match="holds float64"):
        await (await comm.dup()).sendrecv(np.ones(1), peer, got, peer)


@on_layouts(only=CHECKED)
@pytest.mark.parametrize("length", [1, 50_000])
async def test_a_message_of_another_dtype_fails_only_its_receive(comm, queue, length):
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    x, y = np.ones(length, np.int64), queue.zeros(length)
    for text, send, receive in [
        ("int64, not float64", comm.send, lambda: comm.recv(y, left, queue=queue)),
        ("an object, not float64", comm.send_object, lambda: comm.recv(y, left, queue=queue)),
        ("int64, not an object", comm.send, lambda: comm.recv_object(left)),
    ]:
        sent = send(x, right)
        with pytest.raises(aa.CommError, match=text):
            await receive()
        await sent
    assert not (await queue.to_host(y)).any()
    assert (await comm.sendrecv(np.ones(0, bool), right, y, left, queue=queue)).count == 0


@on_layouts(only=["1x4", "2x1"])
async def test_a_halo_of_another_dtype_fails_and_writes_nothing(comm, queue):
    halo = await aa.Halo.from_ghosts(await comm.dup(), 1, [comm.rank ^ 1])
    x = queue.to_device(np.array([1, 0], (np.int64, np.float64)[comm.rank % 2]))
    with pytest.raises(aa.CommError, match=r"(int64.*float64|float64.*int64).*same dtypes"):
        await halo.exchange(x, queue=queue)
    assert (await queue.to_host(x))[1] == 0
    await comm.barrier()


async def total(comm, value, turns=0):
    for _ in range(turns):
        await asyncio.sleep(0)
    return await comm.allreduce(value)


@on_few
@pytest.mark.parametrize("turns", [(0, 0), (0, 200), (200, 0)])
async def test_the_second_coroutine_on_a_comm_is_refused_whatever_the_timing(comm, queue, turns):
    both = (total(comm, 1, each) for each in turns)
    outcomes = await asyncio.gather(*both, return_exceptions=True)
    (error,) = (each for each in outcomes if each != comm.size)
    assert isinstance(error, aa.CommError)
    assert str(error).count(__file__) == 2
    assert "dup()" in str(error)
    assert await comm.allreduce(1) == comm.size


@on_few
async def test_coroutines_that_call_through_tasks_of_their_own_are_refused_too(comm, queue):
    has_called = asyncio.Event()

    async def first():
        await asyncio.create_task(total(comm, 1))
        has_called.set()

    async def second():
        await has_called.wait()
        with pytest.raises(aa.CommError, match="two coroutines"):
            await asyncio.create_task(total(comm, 100))

    await asyncio.gather(first(), second())
    assert await comm.allreduce(1) == comm.size


@on_few
async def test_such_coroutines_are_refused_even_if_nothing_waits_for_both(comm, queue):
    has_called, has_tried = asyncio.Event(), asyncio.Event()

    async def first():
        await asyncio.create_task(total(comm, 1))
        has_called.set()

    async def second():
        await has_called.wait()
        try:
            await asyncio.create_task(total(comm, 100))
        finally:
            has_tried.set()

    rivals = [asyncio.create_task(each()) for each in (first, second)]
    await has_tried.wait()
    with pytest.raises(aa.CommError, match="two coroutines"):
        await asyncio.gather(*rivals)


@on_few
async def test_a_coroutine_that_runs_beside_its_creator_is_refused(comm, queue):
    await comm.barrier()
    child = asyncio.create_task(total(comm, 1, 5))
    await comm.barrier()
    with pytest.raises(aa.CommError, match="two coroutines"):
        await child

    has_called, may_end = asyncio.Event(), asyncio.Event()

    async def hold():
        await comm.barrier()
        has_called.set()
        await may_end.wait()

    child = asyncio.create_task(hold())
    await has_called.wait()
    x = queue.zeros(1)
    for call in (comm.barrier, comm.dup, lambda: queue.launch_reduce(element, 1, x, comm=comm)):
        with pytest.raises(aa.CommError, match="two coroutines"):
            call()
    may_end.set()
    await child
    await comm.barrier()


@on_few
async def test_a_comm_passes_to_later_coroutines_and_back(comm, queue):
    async def in_a_group():
        async with asyncio.TaskGroup() as group:
            group.create_task(total(comm, 1))

    async def never_first(inner):
        await inner()
        return await comm.allreduce(1)

    async def as_completed():
        for outcome in asyncio.as_completed([total(comm, 1)]):
            await outcome

    async def awaited_late():
        child = asyncio.create_task(total(comm, 1))
        await asyncio.sleep(0)
        await child
        return await comm.allreduce(1)

    assert await asyncio.create_task(awaited_late()) == comm.size
    for inner in (
        as_completed,
        lambda: asyncio.gather(total(comm, 1)),
        lambda: asyncio.wait_for(total(comm, 1), 60),
        lambda: asyncio.create_task(total(comm, 1)),
        lambda: asyncio.shield(total(comm, 1)),
        lambda: asyncio.wait([asyncio.create_task(total(comm, 1))]),
        in_a_group,
    ):
        await inner()
        await inner()
        assert await asyncio.create_task(never_first(inner)) == comm.size
        await comm.barrier()

    may_serve = asyncio.Event()

    async def server():
        await may_serve.wait()
        return await asyncio.create_task(total(comm, 1))

    serving = asyncio.create_task(server())
    await comm.barrier()
    may_serve.set()
    assert await serving == comm.size


@on_few
async def test_coroutines_that_the_program_orders_adopt_the_comm(comm, queue):
    lock, halo = asyncio.Lock(), await aa.Halo.from_ghosts(comm, 1, [0])

    async def handle(value):
        async with lock:
            comm.adopt()
            await halo.exchange(np.zeros(2))
            return await comm.allreduce(value)

    assert await asyncio.gather(*map(handle, range(5))) == [comm.size * k for k in range(5)]


@on_few
async def test_threads_host_tasks_and_closing_are_exempt(comm, queue):
    own = await comm.dup()

    async def close():
        await may_close.wait()
        await own.aclose()

    may_close = asyncio.Event()
    closing = asyncio.create_task(close())
    await own.barrier()
    await asyncio.to_thread(lambda: own.barrier().wait())
    await queue.host_task(total, own, 1)
    await own.barrier()
    may_close.set()
    await closing


@on_few
async def test_two_coroutines_on_one_halo_or_one_graph_are_refused(comm, queue):
    halo, x = await aa.Halo.from_ghosts(comm, 1, [0]), np.zeros(2)
    with queue.record() as graph:
        comm.barrier(queue=queue)

    async def call(submit):
        await submit()

    for submit in (lambda: halo.exchange(x), lambda: queue.replay(graph)):
        first, second = await asyncio.gather(call(submit), call(submit), return_exceptions=True)
        assert (first, type(second)) == (None, aa.CommError)


def test_on_trio_a_comm_passes_through_nurseries_and_is_not_shared(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)

    async def main():
        comm = aa.Comm()

        async def call():
            await comm.barrier()

        for _ in range(2):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(call)
            await call()
        with pytest.RaisesGroup(aa.CommError):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(call)
                nursery.start_soon(call)

    trio.run(main)
