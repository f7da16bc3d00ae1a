"""A halo's operations as tasks: order, overlap, cost, conflicts and failure."""

import asyncio
import gc
import weakref
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
from layouts import on_layouts
from marks import needs_concurrent_streams
from support import Boom, add, boom, busy, release, spin_until_set

import asyncaccel as aa
from asyncaccel._comm import staging
from asyncaccel._comm.channel import Channel
from asyncaccel._comm.halo.plan import MAX_VIEWS, covering_slices
from asyncaccel._task import Observer, graph
from asyncaccel.testing import held

N = 6


def ring(comm, rows=(4, 0, 2)):
    """The ghosts are `rows` of the next rank."""
    return aa.Halo.from_ghosts(comm, N, following(comm) * N + np.array(rows))


def following(comm):
    return (comm.rank + 1) % comm.size


async def ghosts_of(queue, x):
    return set((await queue.to_host(x[N:])).flat)


@on_layouts
async def test_exchanges_match_in_submission_order_whenever_they_become_ready(comm, queue):
    halo = await ring(comm)
    async with aa.Queue(queue.device) as other:
        first, second = queue.full(N + 3, comm.rank), other.full(N + 3, 10 + comm.rank)
        with held(other if comm.rank % 2 else queue):
            halo.exchange(first, queue=queue)
            halo.exchange(second, queue=other)
            await comm.barrier()
        assert await ghosts_of(queue, first) == {following(comm)}
        assert await ghosts_of(other, second) == {10 + following(comm)}


@on_layouts
async def test_many_are_in_flight_and_match_no_other_traffic(comm, queue):
    halos = [await ring(comm), await ring(comm)]
    letter = comm.recv(np.zeros(3), aa.ANY_SOURCE, aa.ANY_TAG)
    arrays = [[queue.full(N + 3, 100 * h + 10 * k + comm.rank) for k in range(10)] for h in (0, 1)]
    for h in (0, 1) if comm.rank % 2 else (1, 0):
        for x in arrays[h]:
            halos[h].exchange(x, queue=queue, detached=True)
    await queue.drain()
    for h, k in np.ndindex(2, 10):
        assert await ghosts_of(queue, arrays[h][k]) == {100 * h + 10 * k + following(comm)}
    await comm.send(np.ones(1), comm.rank, 5)
    assert await letter == (comm.rank, 5, 1)


@on_layouts(only=("1x1", "1x4", "2x1"))
async def test_an_exchange_keeps_its_place_between_kernels(comm, queue):
    halo, x = await ring(comm), queue.zeros(N + 3)
    for _ in range(20):
        queue.launch(add, N, x, comm.rank + 1.0)
        halo.exchange(x, queue=queue)
        queue.launch(add, range(N, N + 3), x, 0.5)
    assert await ghosts_of(queue, x) == {20 * (following(comm) + 1) + 0.5}


@needs_concurrent_streams
@pytest.mark.parametrize("block", [1, 10_000])
@on_layouts(only=("1x1", "2x1"), env={"ASYNCACCEL_THREADS": "1"})
async def test_a_detached_exchange_ends_while_the_next_kernel_runs(comm, queue, block):
    halo, x = await ring(comm), queue.zeros((N + 3, block))
    flag = queue.device.mapped(2, np.int32)
    flag[:] = 1
    # Loading a kernel waits for a GPU to be idle.
    await aa.all_of([queue.launch(spin_until_set, 1, flag), halo.exchange(x, queue=queue)])
    flag[:] = 0
    queue.fill(x, comm.rank + 1)
    ghosts = halo.exchange(x, queue=queue, detached=True)
    kernel = queue.launch(spin_until_set, 1, flag)
    try:
        await ghosts
        assert not kernel.done()
    finally:
        release(flag, kernel)
    assert await ghosts_of(queue, x) == {following(comm) + 1}


@aa.kernel
def add_ghost(i, x):
    x[i] += x[N]


@on_layouts(only=("1x1", "2x1"))
async def test_a_scheduler_orders_an_exchange_by_the_rows_that_it_touches(comm, queue):
    halo = await ring(comm)
    async with aa.Scheduler(queue.device) as scheduler:
        x = scheduler.full(N + 3, 1.0)
        for _ in range(10):
            halo.exchange(x, queue=scheduler)
            scheduler.launch(add_ghost, N, x)
        assert (await scheduler.to_host(x)).tolist() == [1024] * N + [512] * 3


@needs_concurrent_streams
@on_layouts(only=("1x1",))
async def test_a_busy_queue_does_not_hold_up_another_halo(comm, queue):
    slow, quick = await ring(comm), await ring(comm)
    async with aa.Queue(queue.device) as other:
        x, y = queue.zeros(N + 3), other.zeros(N + 3)
        await aa.all_of([slow.exchange(x, queue=queue), quick.exchange(y, queue=other)])
        with busy(queue):
            waiting = slow.exchange(x, queue=queue)
            await quick.exchange(y, queue=other)
            assert not waiting.done()


@on_layouts(only=("1x4", "3x1"))
async def test_an_exchange_involves_only_neighbours(comm, queue):
    halo = await aa.Halo.from_ghosts(comm, 1, [1 - comm.rank] if comm.rank < 2 else [])
    assert halo.neighbours == ((1 - comm.rank,) if comm.rank < 2 else ())
    x = np.array([comm.rank, -1])
    if comm.rank < 2:
        await halo.exchange(x)
        assert x[1] == 1 - comm.rank
    await comm.barrier()


@contextmanager
def counting(monkeypatch):
    """Counts the process's messages, buffers and tasks."""
    counts = Counter()

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: counts.update([name]) or function(*a, **k))

    class Tasks(Observer):
        def submitted(self, task, order, after):
            counts.update([task.name])

    count(Channel, "message")
    count(staging, "buffer")
    graph.observers.append(observer := Tasks())
    try:
        yield counts
    finally:
        graph.observers.remove(observer)


@on_layouts(only=("3x1",), backends=("cuda",))
async def test_an_exchange_costs_one_message_a_neighbour_and_one_copy_each_way(comm, queue):
    others = [rank * N for rank in range(comm.size) if rank != comm.rank]
    halo = await aa.Halo.from_ghosts(comm, N, np.add.outer([4, 0, 2], others).ravel())
    arrays = [queue.zeros((N + 6, 4000), dtype) for dtype in ("f8", "i4", "c8")]
    for some in (arrays[:1], arrays):
        await halo.exchange(*some, queue=queue)
        with pytest.MonkeyPatch.context() as monkeypatch, counting(monkeypatch) as counts:
            await halo.exchange(*some, queue=queue)
        assert (counts["message"], counts["copy_rows"], counts["buffer"]) == (4, 2 * len(some), 0)


@on_layouts(only=("3x1",), backends=("cpu",))
async def test_contiguous_rows_are_neither_packed_nor_unpacked(comm, queue):
    others = [rank * N for rank in reversed(range(comm.size)) if rank != comm.rank]
    x = queue.full((N + 4, 10_000), comm.rank)
    for rows, copies in (([3, 1], 1), ([1, 2], 0)):
        halo = await aa.Halo.from_ghosts(comm, N, np.add.outer(others, rows).ravel())
        with held(queue):
            steps = graph.info(exchange := halo.exchange(x, queue=queue)).operation.plan.steps
        await exchange
        assert Counter(step.kind.name for step in steps).items() >= {("BEGIN", 4), ("AWAIT", 4)}
        assert sum(step.kind.name == "COPY_STEP" for step in steps) == copies
        assert x[N::2, -1].tolist() == [first // N for first in others]


@on_layouts(only=("1x4",), backends=("cpu",))
async def test_operations_declare_only_the_rows_that_they_touch(comm, queue):
    def touched(submit, shape):
        cells = np.arange(np.prod(shape)).reshape(shape)
        with held(queue):
            sides = graph.info(submit(cells, queue=queue)).operation.accesses()
            return [{int(cell) for view in views for cell in view.flat} for views in sides]

    halo, sent, ghosts = await ring(comm), {0, 2, 4}, {6, 7, 8}
    is_last, nothing = comm.rank == comm.size - 1, set()
    assert touched(halo.exchange, N + 3) == [sent, ghosts]
    assert touched(halo.accumulate, N + 3) == [ghosts, sent]
    assert touched(halo.send_lower, N + 3) == [sent if comm.rank else nothing, nothing]
    assert touched(halo.recv_upper, N + 3) == [nothing, nothing if is_last else ghosts]
    await queue.drain()
    grid = await aa.Halo.grid(comm, (6, 4), periodic=True)
    assert touched(grid.exchange, (5, 4)) == [
        {5, 6, 9, 10, 13, 14},
        {1, 2, 4, 7, 8, 11, 12, 15, 17, 18},
    ]


def test_a_few_slices_cover_any_rows_and_skip_other_rows_first():
    rng = np.random.default_rng(0)
    for count in (0, 1, 2, 10, 100, 900):
        rows = np.sort(rng.choice(1000, count, replace=False))
        others = np.sort(rng.choice(np.setdiff1d(np.arange(1000), rows), 10))
        slices = covering_slices(rows, np.union1d(rows, others))
        covered = {row for part in slices for row in range(1000)[part]}
        assert len(slices) <= MAX_VIEWS
        assert covered >= set(rows)
        assert covered.isdisjoint(others)
        assert count > MAX_VIEWS or covered == set(rows)
    assert covering_slices(np.arange(3, 300, 3), np.arange(300)) == [slice(3, 298, 3)]


@on_layouts(only=("1x4", "2x1"))
async def test_an_exchange_outlives_cancel_a_cancelled_await_and_close(comm, queue):
    halo, x = await ring(comm), queue.full(N + 3, comm.rank)
    with held(queue):
        exchange = halo.exchange(x, queue=queue)
        assert not exchange.cancel()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await exchange
        halo.close()
        halo.close()
        with pytest.raises(aa.ClosedError, match="the Halo is closed"):
            halo.exchange(x, queue=queue)
    assert await ghosts_of(queue, x) == {following(comm)}


@on_layouts(only=("1x1",))
async def test_arrays_are_held_until_the_end_and_no_longer(comm, queue):
    halo, x = await ring(comm, (1, 2, 3)), queue.zeros(N + 3)
    alive = weakref.ref(x)
    with held(queue):
        exchange = halo.exchange(x, queue=queue)
        del x
        assert alive() is not None
    await exchange
    gc.collect()
    assert alive() is None


@on_layouts(only=("1x4", "2x1"))
async def test_a_skipped_exchange_breaks_the_comm(comm, queue):
    own = await comm.dup()
    halo, x = await ring(own), queue.zeros(N + 3)
    with held(queue):
        queue.host_task(boom)
        exchange = halo.exchange(x, queue=queue)
    with pytest.raises(aa.DependencyError) as skipped:
        await exchange
    assert isinstance(skipped.value.__cause__, Boom)
    for operation in (lambda: halo.exchange(x, queue=queue), own.barrier):
        with pytest.raises(aa.CommError, match=r"'exchange'.* was skipped"):
            await operation()


@on_layouts(only=("1x4", "2x1"))
async def test_leaving_a_queue_on_an_error_does_not_wait_for_a_neighbour(comm, queue):
    halo = await ring(await comm.dup())

    async def fail_while_waiting():
        async with aa.Queue(queue.device) as doomed:
            receive = halo.recv_upper(doomed.zeros(N + 3), queue=doomed)
            while graph.info(receive).state == graph.State.HELD:
                await asyncio.sleep(0)
            assert "rows from rank 1" in str(aa.pending())
            boom()

    if comm.rank == 0:
        with pytest.raises(Boom):
            await fail_while_waiting()
    await comm.barrier()


@on_layouts(only=["1x1"])
async def test_an_exchange_with_nobody_is_no_fence_and_cannot_be_cancelled(comm, queue):
    halo, x = await aa.Halo.from_ghosts(comm, N, []), queue.zeros(N)
    with held(queue):
        exchange = halo.exchange(x, queue=queue)
        assert not exchange.cancel()
    await exchange
    async with aa.Scheduler(queue.device) as scheduler:
        failed = scheduler.host_task(boom)
        halo.exchange(x, queue=scheduler)
        await scheduler.launch(add, N, x, 1.0)
        with pytest.raises(Boom):
            await failed
