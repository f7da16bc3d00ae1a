import asyncio
import itertools
from collections import defaultdict

import anyio
import pytest
from loops import on_every_loop, settle, spawning
from support import Boom, add, boom

import asyncaccel as aa


class Gated:
    """A function for a map, whose items end when the test says, and how."""

    def __init__(self, failing=()):
        self.gates, self.failing = defaultdict(anyio.Event), failing
        self.taken, self.started, self.running = [], [], set()

    def items(self):
        for item in itertools.count():
            self.taken.append(item)
            yield item

    async def __call__(self, queue, item):
        self.started.append(item)
        self.running.add(item)
        try:
            await self.gates[item].wait()
        finally:
            self.running.remove(item)
        if item in self.failing:
            raise Boom(item)
        return item

    async def end(self, *items):
        for item in items:
            self.gates[item].set()
            await settle()


async def same(queue, item):
    return item


@pytest.mark.parametrize("count", [0, 20])
@on_every_loop
async def test_maps_give_every_result_and_feed_each_other(device, count):
    async def plus_one(queue, value):
        x = queue.full(1, float(value))
        queue.launch(add, 1, x, 1.0)
        return (await queue.to_host(x)).item()

    devices = [each for each in aa.devices() if each.kind == device.kind]
    async with (
        aa.Pool(devices, queues=1, max_waiting=0) as pool,
        pool.map(plus_one, range(count), in_flight=5) as first,
        pool.map(plus_one, first) as second,
    ):
        assert [result async for result in second] == list(range(2, count + 2))


@pytest.mark.parametrize(("in_flight", "limit"), [(None, 3), (2, 2), (5, 5)])
@on_every_loop
async def test_a_slow_consumer_holds_back_an_endless_source(in_flight, limit):
    fn = Gated()
    async with aa.Pool("cpu", queues=3) as pool:
        async with pool.map(fn, fn.items(), in_flight=in_flight) as results:
            await settle()
            assert sorted(fn.started) == list(range(min(limit, 3)))
            await fn.end(*range(limit))
            assert len(fn.taken) == limit and pool.statistics().lent == 0
            assert await anext(results) == 0
            await settle()
            assert len(fn.taken) == limit + 1 and fn.running == {limit}
        assert not fn.running and pool.statistics() == (0, 0, 0)
        with pytest.raises(aa.ClosedError):
            await anext(results)


@pytest.mark.parametrize(("ordered", "order"), [(True, [0, 1, 2]), (False, [2, 0, 1])])
@on_every_loop
async def test_results_come_in_the_items_order_or_their_own(ordered, order):
    fn = Gated()
    async with aa.Pool("cpu") as pool, pool.map(fn, range(3), ordered=ordered) as results:
        await fn.end(2, 0, 1)
        assert [result async for result in results] == order


@on_every_loop
async def test_each_item_reserves_its_own_size_and_one_that_cannot_fit_fails_in_its_turn():
    fn = Gated()
    async with (
        aa.Pool("cpu", memory=10) as pool,
        pool.map(fn, [4, 5, 6, 11], reserve=lambda item: item) as results,
    ):
        await settle()
        assert pool.statistics() == (2, 1, 9)
        await fn.end(4, 5, 6)
        assert [await anext(results) for _ in range(3)] == [4, 5, 6]
        with pytest.raises(ValueError, match="reserve=11 can never fit"):
            await anext(results)


@pytest.mark.parametrize(("ordered", "first", "logged"), [(True, 1, 2), (False, 2, 1)])
@on_every_loop
async def test_the_first_failure_is_raised_as_itself_and_others_are_logged(
    ordered, first, logged, caplog
):
    async def consume():
        async with aa.Pool("cpu") as pool, pool.map(fn, fn.items(), ordered=ordered) as results:
            await fn.end(0, 2, 1)
            async for result in results:
                given.append(result)
                await settle()

    fn, given = Gated(failing={1, 2}), []
    with pytest.raises(Boom, match=str(first)):
        await consume()
    assert (given, fn.taken, fn.running) == ([0], [0, 1, 2, 3], set())
    assert [record.exc_info[1].args for record in caplog.records] == [(logged,)]


@on_every_loop
async def test_a_failure_of_the_source_comes_after_the_results_before_it():
    async def source():
        yield 0
        raise Boom

    async with aa.Pool("cpu") as pool, pool.map(same, source()) as results:
        assert await anext(results) == 0
        with pytest.raises(Boom):
            await anext(results)
        assert [result async for result in results] == []


@on_every_loop
async def test_a_failure_of_work_that_was_not_awaited_fails_its_item(device):
    async def careless(queue, item):
        queue.host_task(boom)

    async with aa.Pool([device]) as pool, pool.map(careless, [0]) as results:
        with pytest.raises(Boom):
            await anext(results)


@on_every_loop
async def test_a_silent_source_holds_back_no_result_and_no_exit():
    async def source():
        yield 0
        await anyio.sleep_forever()

    async with aa.Pool("cpu") as pool, pool.map(same, source()) as results:
        assert await anext(results) == 0


@on_every_loop
async def test_a_cancelled_wait_for_a_result_loses_none():
    fn = Gated()
    async with aa.Pool("cpu") as pool, pool.map(fn, range(2)) as results, spawning() as spawn:
        await (await spawn(anext, results)).cancel()
        await fn.end(0, 1)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await anext(results)
        assert [result async for result in results] == [0, 1]


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(StopAsyncIteration, RuntimeError), (asyncio.CancelledError, aa.DependencyError)],
)
async def test_an_items_exception_never_passes_for_the_end_or_a_cancellation(raised, seen):
    async def fn(queue, item):
        raise raised

    async with aa.Pool("cpu") as pool, pool.map(fn, [0]) as results:
        with pytest.raises(seen) as caught:
            await anext(results)
    assert isinstance(caught.value.__cause__, raised)
