"""A loan, a map and a batcher are cancelled after each number of turns, until they finish first.

Their work is host tasks on the loop, so that every run takes the same steps.
"""

import asyncio
import itertools
import weakref
from contextlib import suppress

import anyio
import pytest
from loops import on_every_loop, settle
from support import Boom

import asyncaccel as aa


class Token:
    """Stands for an array that a request holds."""


class Work:
    def __init__(self):
        self.running, self.tokens = 0, weakref.WeakSet()

    async def _use(self, token):
        self.running += 1
        try:
            await anyio.sleep(0)
        finally:
            self.running -= 1

    async def __call__(self, queue, item):
        self.tokens.add(token := Token())
        await queue.host_task(self._use, token)
        queue.host_task(self._use, token)
        return item


async def loans(pool, work, abandon=False):
    async def request(item):
        async with pool.queue(reserve=2, abandon_on_cancel=abandon) as queue:
            await work(queue, item)

    async def rival():
        with suppress(anyio.get_cancelled_exc_class()):  # anyio would keep it in a cycle
            await request(0)

    async with anyio.create_task_group() as group:
        group.start_soon(rival)
        await anyio.sleep(0)
        await request(1)


async def abandoned_loans(pool, work):
    await loans(pool, work, abandon=True)


async def each(pool, work):
    assert list((await pool.each(lambda queue: work(queue, 1))).values()) == [1]


async def a_map(pool, work):
    async def source():
        for item in itertools.count():
            await anyio.sleep(0)
            yield item

    items = source()
    try:
        async with pool.map(work, items, reserve=2, in_flight=2) as results:
            assert [await anext(results), await anext(results)] == [0, 1]
    finally:
        await items.aclose()


async def a_batcher(pool, work):
    async def call(item):
        with suppress(aa.ClosedError):
            assert await submit(item) == item

    async with anyio.create_task_group() as group, pool.batcher(work, max_size=1) as submit:
        group.start_soon(call, 0)
        await call(1)
        group.start_soon(call, 2)


SCENARIOS = pytest.mark.parametrize("scenario", [loans, abandoned_loans, each, a_map, a_batcher])


async def cancel_at_every_turn(device, scenario, run_and_cancel):
    async def run():
        try:
            await scenario(pool, work)
        finally:
            if scenario is not abandoned_loans:
                assert (work.running, *pool.statistics()) == (0, 0, 0, 0)

    for turns in itertools.count():
        work = Work()
        async with aa.Pool([device], queues=1, memory=3) as pool:
            was_cancelled = await run_and_cancel(run, turns)
        assert (work.running, *pool.statistics()) == (0, 0, 0, 0) and not aa.pending()
        await settle()
        assert not work.tokens, turns
        if not was_cancelled:
            assert turns > 4
            return


@SCENARIOS
@on_every_loop
async def test_a_cancelled_scope_leaves_nothing(device, scenario, no_collector, caplog):
    async def run_and_cancel(run, turns):
        async def cancel():
            for _ in range(turns):
                await anyio.sleep(0)
            scope.cancel()

        async with anyio.create_task_group() as group:
            with anyio.CancelScope() as scope:
                group.start_soon(cancel)
                await run()
        return scope.cancelled_caught

    await cancel_at_every_turn(device, scenario, run_and_cancel)
    assert not caplog.records


@SCENARIOS
@pytest.mark.parametrize("repeats", [1, 1000])
async def test_asyncios_cancellations_are_never_lost_and_leave_nothing(
    device, scenario, repeats, no_collector, caplog
):
    async def run_and_cancel(run, turns):
        task = asyncio.create_task(run())
        for _ in range(turns):
            await asyncio.sleep(0)
        is_in_time = not task.done()
        for _ in range(repeats):
            if task.cancel():
                await asyncio.sleep(0)
        with suppress(asyncio.CancelledError):
            await task
        assert task.cancelled() == is_in_time
        return is_in_time

    await cancel_at_every_turn(device, scenario, run_and_cancel)
    assert not caplog.records


@on_every_loop
async def test_failures_and_refusals_keep_no_arrays(no_collector):
    async def failing(queue, item):
        work.tokens.add(token := Token())
        raise Boom(len([token]))

    async def refused():
        work.tokens.add(token := Token())
        async with pool.queue(), pool.queue():
            return token

    work = Work()
    async with aa.Pool("cpu", queues=1, max_waiting=0) as pool:
        with suppress(aa.Overloaded):
            await refused()
        async with pool.map(failing, [0]) as results, pool.batcher(failing, max_size=1) as submit:
            with suppress(Boom):
                await anext(results)
            with suppress(Boom):
                await submit(0)
            await settle()
            assert not work.tokens
