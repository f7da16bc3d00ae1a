import asyncio
import math
from contextlib import asynccontextmanager

import anyio
import numpy as np
import pytest
import trio
import trio.testing
from loops import on_every_loop, settle, spawning
from support import Boom, add

import asyncaccel as aa


class Echo:
    """A function for a batcher that gives the items themselves, once its gate is open."""

    def __init__(self, is_open=True):
        self.batches, self.gate = [], anyio.Event()
        if is_open:
            self.gate.set()

    async def __call__(self, queue, items):
        self.batches.append(items)
        await self.gate.wait()
        if "boom" in items:
            raise Boom
        return None if "nothing" in items else items[1:] if "short" in items else items


@asynccontextmanager
async def lent_elsewhere(pool):
    """A loan that the block's coroutines have no part in."""
    left = anyio.Event()

    async def hold(task_status):
        async with pool.queue():
            task_status.started()
            await left.wait()

    async with anyio.create_task_group() as group:
        await group.start(hold)
        yield
        left.set()


async def results_of(callers):
    return [await caller.result() for caller in callers]


@on_every_loop
async def test_each_caller_gets_its_own_row(device):
    async def plus_one(queue, items):
        x = queue.to_device(items, float)
        queue.launch(add, x.size, x, 1.0)
        return await queue.to_host(x)

    async with (
        aa.Pool([device], queues=2, max_waiting=0) as pool,
        pool.batcher(plus_one, max_size=4) as submit,
        spawning() as spawn,
    ):
        callers = [await spawn(submit, k) for k in range(15)]
    np.testing.assert_array_equal(await results_of(callers), np.arange(1, 16))


@on_every_loop
async def test_a_batch_is_cut_only_when_a_loan_is_free():
    fn = Echo()
    async with aa.Pool("cpu", queues=1) as pool, pool.batcher(fn, max_size=3) as submit:
        async with spawning() as spawn, lent_elsewhere(pool):
            callers = [await spawn(submit, k) for k in range(6)]
            await callers[1].cancel()
            assert fn.batches == []
        assert fn.batches == [[0, 2, 3], [4, 5]]


def test_a_batch_waits_until_it_is_full_or_its_oldest_item_is_due():
    async def fn(queue, items):
        cuts.append((trio.current_time(), items))
        return items

    async def main():
        async with (
            aa.Pool("cpu") as pool,
            spawning() as spawn,
            pool.batcher(fn, max_size=3, max_delay=10) as submit,
        ):
            for now in (0, 4, 20, 21, 22, 40, 43, 60):
                await trio.sleep_until(now)
                callers[now] = await spawn(submit, now)
                if now == 43:
                    await callers[40].cancel()

    cuts, callers = [], {}
    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert cuts == [(10, [0, 4]), (22, [20, 21, 22]), (53, [43]), (60, [60])]


@on_every_loop
async def test_a_failure_reaches_only_its_item_or_its_batch():
    items = [1, KeyError(), "boom", 2, "short", 3, "nothing", 4, 5, 6]
    async with (
        aa.Pool("cpu") as pool,
        spawning() as spawn,
        pool.batcher(Echo(), max_size=2, max_delay=math.inf) as submit,
    ):

        async def call(item):
            return (await submit(item),)

        results = await results_of([await spawn(call, item) for item in items])
    kinds = [tuple, KeyError, Boom, Boom, ValueError, ValueError, TypeError, TypeError]
    assert list(map(type, results[:8])) == kinds and results[8:] == [(5,), (6,)]
    assert "gave 1 entries for 2 items" in str(results[4])


async def test_a_cancelled_future_fails_its_batch_and_cancels_no_caller():
    async def fn(queue, items):
        if items == ["raise"]:
            raise asyncio.CancelledError
        return [asyncio.CancelledError() if item == "entry" else item for item in items]

    async with aa.Pool("cpu") as pool, pool.batcher(fn, max_size=1) as submit:
        for item in ("raise", "entry"):
            with pytest.raises(aa.DependencyError):
                await submit(item)
        assert await submit(1) == 1


@on_every_loop
async def test_a_caller_leaves_a_running_batch_at_once_and_no_failure_is_lost(caplog):
    fn = Echo(is_open=False)
    async with (
        aa.Pool("cpu") as pool,
        spawning() as spawn,
        pool.batcher(fn, max_size=2, max_delay=math.inf) as submit,
    ):
        callers = [await spawn(submit, item) for item in (0, 1, "boom", 3)]
        for caller in callers[1:]:
            await caller.cancel()
        assert pool.statistics().lent == 2
        fn.gate.set()
    assert await callers[0].result() == 0
    assert [record.exc_info[0] for record in caplog.records] == [Boom]


@on_every_loop
async def test_a_batch_whose_callers_have_left_gives_up_its_place_in_line():
    fn = Echo()
    async with aa.Pool("cpu", queues=1) as pool, lent_elsewhere(pool), spawning() as spawn:
        async with pool.batcher(fn, max_size=2) as submit:
            caller = await spawn(submit, 0)
            assert pool.statistics().waiting == 1
            await caller.cancel()
        assert pool.statistics().waiting == 0 and not fn.batches


@on_every_loop
async def test_past_max_waiting_an_item_is_refused():
    fn = Echo(is_open=False)
    async with (
        aa.Pool("cpu", queues=1) as pool,
        spawning() as spawn,
        pool.batcher(fn, max_size=1, max_waiting=2) as submit,
    ):
        callers = [await spawn(submit, k) for k in range(3)]
        with pytest.raises(aa.Overloaded, match="max_waiting=2"):
            await submit(3)
        await callers.pop().cancel()
        callers.append(await spawn(submit, 4))
        fn.gate.set()
    assert await results_of(callers) == [0, 1, 4]


async def test_a_normal_exit_finishes_what_was_submitted_without_the_delay():
    async with aa.Pool("cpu", queues=1) as pool:
        async with pool.batcher(Echo(), max_size=2, max_delay=math.inf) as submit:
            callers = asyncio.gather(*map(submit, range(5)))
        assert pool.statistics() == (0, 0, 0)
        with pytest.raises(aa.ClosedError):
            await submit(5)
    assert await callers == list(range(5))


@on_every_loop
async def test_an_exception_in_the_block_stops_the_batches_and_tells_their_callers():
    async def serve():
        async with pool.batcher(Echo(is_open=False), max_size=1) as submit:
            callers.extend([await spawn(submit, k) for k in range(3)])
            raise Boom

    callers = []
    async with aa.Pool("cpu", queues=1) as pool, spawning() as spawn:
        with pytest.raises(Boom):
            await serve()
        assert pool.statistics() == (0, 0, 0)
        await settle()
        assert [type(caller.outcome) for caller in callers] == [aa.ClosedError] * 3


@on_every_loop
async def test_callers_that_have_every_loan_still_get_their_batch():
    async def through_the_batcher(queue, item):
        return await submit(item)

    async with (
        aa.Pool("cpu", queues=2) as pool,
        pool.batcher(Echo(), max_size=2) as submit,
        pool.map(through_the_batcher, range(9)) as results,
    ):
        assert [each async for each in results] == list(range(9))


@on_every_loop
async def test_a_batch_that_waits_for_a_loan_runs_once_its_holder_joins():
    echo = Echo()
    async with (
        aa.Pool("cpu", queues=1) as pool,
        pool.batcher(echo, max_size=2) as submit,
        spawning() as spawn,
    ):
        has_loan, joins = anyio.Event(), anyio.Event()

        async def holder():
            async with pool.queue():
                has_loan.set()
                await joins.wait()
                return await submit("holder")

        callers = [await spawn(holder)]
        await has_loan.wait()
        callers.append(await spawn(submit, "other"))
        assert not echo.batches
        joins.set()
        assert await results_of(callers) == ["holder", "other"]
