import asyncio

import anyio
import pytest
from loops import on_every_loop, settle, spawning, until
from support import busy

import asyncaccel as aa
from asyncaccel._service import deadlocks


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    for name in ("OWN_WAIT_SECONDS", "CHILD_WAIT_SECONDS", "_CHECK_SECONDS"):
        monkeypatch.setattr(deadlocks, name, 0.005)


async def checks(pool):
    """Waits until the pool has looked for a deadlock several times, which outlasts its patience."""
    watcher = pool._lender.deadlocks
    for _ in range(4):
        await until(lambda last=watcher._check_at: watcher._check_at != last)


async def borrow(pool, **options):
    async with pool.queue(**options):
        return "served"


async def same(queue, item):
    return item


async def by_a_child(pool):
    async with spawning() as spawn:
        outcome = await (await spawn(borrow, pool)).result()
    if isinstance(outcome, Exception):
        raise outcome


async def by_a_map(pool):
    async with pool.map(same, [1]) as results:
        await anext(results)


def is_deadlock(outcome):
    return type(outcome) is aa.Error and str(outcome).startswith("deadlock")


@pytest.mark.parametrize("ask", [borrow, by_a_child, by_a_map, lambda pool: pool.each(id)])
@on_every_loop
async def test_when_every_block_waits_for_a_second_loan_the_last_is_refused(ask, monkeypatch):
    async def request(go):
        async with pool.queue():
            await go.wait()
            await ask(pool)
            assert pool.statistics().lent <= 3

    if ask is not by_a_child:
        monkeypatch.setattr(deadlocks, "CHILD_WAIT_SECONDS", 1e9)
    async with aa.Pool("cpu", queues=3) as pool, spawning() as spawn:
        gates = [anyio.Event() for _ in range(3)]
        requests = [await spawn(request, gate) for gate in gates]
        for gate in gates[:2]:
            gate.set()
        await checks(pool)
        assert pool.statistics() == (3, 2, 0)  # the third block may still end
        monkeypatch.setattr(deadlocks, "_ALERT_SECONDS", 0)
        gates[2].set()
        *others, last = [await each.result() for each in requests]
    assert others == [None, None] and is_deadlock(last) and "queues=3" in str(last)


async def test_the_loan_of_the_refused_block_goes_to_the_others_in_the_deadlock():
    async def request():
        async with pool.queue():
            await settle()
            return await borrow(pool)

    async with aa.Pool("cpu", queues=3) as pool:
        outcomes = await asyncio.gather(*(request() for _ in range(4)), return_exceptions=True)
    assert list(map(is_deadlock, outcomes)) == [False, False, True, False]


@on_every_loop
async def test_a_deadlock_over_memory_is_found_beside_a_loan_that_goes_on():
    async def request():
        async with pool.queue(reserve=6):
            return await borrow(pool, reserve=5)

    async with aa.Pool("cpu", memory=10) as pool, spawning() as spawn:
        await spawn(hold, pool, stop := anyio.Event())
        error = await (await spawn(request)).result()
        stop.set()
    assert is_deadlock(error) and "memory=10, and this asks for reserve=5" in str(error)


async def hold(pool, stop):
    async with pool.queue():
        await stop.wait()


@on_every_loop
async def test_a_second_loan_that_fits_overtakes_one_that_waits_for_its_block():
    async def request():
        async with pool.queue(reserve=6):
            await go.wait()
            async with pool.queue(reserve=4):
                return pool.statistics()

    async with aa.Pool("cpu", memory=10) as pool, spawning() as spawn:
        go = anyio.Event()
        first, large = await spawn(request), await spawn(lambda: borrow(pool, reserve=10))
        go.set()
        assert [await first.result(), await large.result()] == [(2, 1, 10), "served"]


@on_every_loop
async def test_a_child_waits_its_turn_while_its_parents_queue_has_work():
    async with aa.Pool("cpu", queues=1) as pool, spawning() as spawn:
        async with pool.queue() as queue:
            with busy(queue):
                child = await spawn(borrow, pool)
                await checks(pool)
        assert await child.result() == "served"


@on_every_loop
async def test_a_consumer_that_has_the_loan_which_its_map_needs_is_told():
    async with aa.Pool("cpu", queues=1) as pool, pool.map(same, range(3)) as results, pool.queue():
        with pytest.raises(aa.Error, match="deadlock"):
            [each async for each in results]


@on_every_loop
async def test_a_batch_that_asks_for_a_loan_which_its_callers_have_is_told():
    async def batch(queue, items):
        return [await borrow(pool)]

    pool = aa.Pool("cpu", queues=1)
    async with pool, pool.batcher(batch, max_size=1) as submit, pool.queue():
        with pytest.raises(aa.Error, match="deadlock"):
            await submit(1)


async def test_a_timeout_comes_first_and_the_patience_is_spent_only_once(monkeypatch):
    async def request():
        async with pool.queue():
            await settle()
            return await borrow(pool)

    monkeypatch.setattr(deadlocks, "OWN_WAIT_SECONDS", 0.5)
    async with aa.Pool("cpu", queues=1) as pool:
        with pytest.raises(TimeoutError):
            async with pool.queue(), asyncio.timeout(0.02):
                await borrow(pool)
        async with asyncio.timeout(40):  # half a second for each would be 50
            outcomes = await asyncio.gather(
                *(request() for _ in range(100)), return_exceptions=True
            )
    assert all(map(is_deadlock, outcomes)) and pool.statistics() == (0, 0, 0)
