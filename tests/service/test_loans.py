import ast
import asyncio
import threading
from contextlib import AsyncExitStack, suppress

import anyio
import numpy as np
import pytest
from loops import on_every_loop, settle, spawning, until
from support import ROOT, Boom, add, boom, busy, run_script, simulator

import asyncaccel as aa

IDLE = (0, 0, 0)


class Borrowers:
    """Coroutines that keep their loans until they are cancelled."""

    def __init__(self, pool, spawn):
        self.pool, self.spawn, self.served = pool, spawn, {}

    async def __call__(self, label, **options):
        async def borrow():
            async with self.pool.queue(**options) as queue:
                self.served[label] = queue.device
                await anyio.sleep_forever()

        return await self.spawn(borrow)


async def leave(*borrowers):
    for borrower in borrowers:
        await borrower.cancel()
        await settle()


@on_every_loop
async def test_requests_share_the_queues_and_what_each_made(device):
    async def request(value):
        async with pool.queue(reserve=8, name="request") as queue:
            lent.append(pool.statistics().lent)
            x = queue.to_device([value])
            queue.call(x.__imul__, weights[queue.device])
            queue.launch(add, 1, x, 1.0)
            return queue.name, (await queue.to_host(x)).item()

    lent = []
    async with aa.Pool([device], queues=2) as pool, spawning() as spawn:
        weights = await pool.each(lambda queue: queue.to_device([10.0]))
        requests = [await spawn(request, float(value)) for value in range(5)]
        assert [await each.result() for each in requests] == [
            ("request", 10 * value + 1) for value in range(5)
        ]
    assert max(lent) <= 2 and pool.statistics() == IDLE and pool.devices == [device]


@on_every_loop
async def test_waiters_go_by_priority_and_then_by_arrival():
    async with aa.Pool("cpu", queues=1) as pool, spawning() as spawn:
        borrow = Borrowers(pool, spawn)
        priorities = {"holder": 9, "a": 0, "b": 1, "c": -1, "d": 0, "gone": -2, "e": -1}
        tasks = {label: await borrow(label, priority=p) for label, p in priorities.items()}
        await leave(tasks["gone"])
        assert pool.statistics() == (1, 5, 0)
        for _ in range(6):
            await leave(tasks[list(borrow.served)[-1]])
        assert list(borrow.served) == ["holder", "c", "e", "a", "d", "b"]


@on_every_loop
async def test_reservations_stay_within_the_memory_and_a_large_one_is_not_starved():
    async with aa.Pool("cpu", memory=100) as pool, spawning() as spawn:
        borrow = Borrowers(pool, spawn)
        first, large = await borrow("first", reserve=60), await borrow("large", reserve=100)
        small, free = await borrow("small", reserve=40), await borrow("free")
        assert list(borrow.served) == ["first"] and pool.statistics() == (1, 3, 60)
        await leave(first)
        assert list(borrow.served) == ["first", "large"] and pool.statistics() == (1, 2, 100)
        await leave(large)
        assert pool.statistics() == (2, 0, 40)
        blocker, behind = await borrow("blocker", reserve=61), await borrow("behind", reserve=60)
        await leave(blocker)
        assert pool.statistics() == (3, 0, 100) and "blocker" not in borrow.served
        await leave(small, free, behind)
        with pytest.raises(ValueError, match=r"reserve=101 can never fit .* memory=100"):
            pool.queue(reserve=101)


@on_every_loop
async def test_loans_go_to_the_device_with_the_fewest(two_devices):
    one, other = two_devices
    async with aa.Pool(two_devices, queues=3, memory=10) as pool, spawning() as spawn:
        borrow = Borrowers(pool, spawn)
        tasks = [await borrow(k, device=str(one)) for k in range(2)]
        tasks += [await borrow(2, reserve=10), await borrow(3, reserve=1), await borrow(4)]
        assert list(borrow.served.values()) == [one, one, other, one, other]
        await leave(*tasks)


@on_every_loop
async def test_a_waiter_is_overtaken_only_on_a_device_that_it_cannot_use(two_devices):
    one, other = two_devices
    async with aa.Pool(two_devices, memory=10) as pool, spawning() as spawn:
        borrow = Borrowers(pool, spawn)
        holder, pinned = (
            await borrow(0, device=one, reserve=5),
            await borrow("pinned", device=one, reserve=6),
        )
        free = [await borrow(k, reserve=1) for k in (1, 2)]
        assert borrow.served == {0: one, 1: other, 2: other}
        large, late = await borrow("large", reserve=10), await borrow("late", device=other)
        assert pool.statistics().waiting == 3
        await leave(*free)
        assert borrow.served["large"] is borrow.served["late"] is other
        await leave(holder)
        assert borrow.served["pinned"] is one
        await leave(pinned, large, late)


@pytest.mark.parametrize("limit", [0, 2])
@on_every_loop
async def test_past_max_waiting_a_request_is_refused(limit):
    async with aa.Pool("cpu", queues=1, max_waiting=limit) as pool, spawning() as spawn:
        borrow = Borrowers(pool, spawn)
        tasks = [await borrow(k) for k in range(1 + limit)]
        refused = await (await borrow("refused", priority=-1)).result()
        assert isinstance(refused, aa.Overloaded) and f"max_waiting={limit}" in str(refused)
        assert pool.statistics() == (1, limit, 0)
        await leave(tasks.pop(0))
        await leave(*tasks, await borrow("accepted"))
        assert list(borrow.served) == [*range(1 + limit), "accepted"]


@pytest.mark.parametrize("abandon", [False, True])
@on_every_loop
async def test_a_block_ends_as_a_queues_does_and_its_failure_stays_there(device, abandon):
    async with aa.Pool([device], queues=1) as pool:
        with pytest.raises(Boom):
            async with pool.queue(abandon_on_cancel=abandon) as failed:
                failed.host_task(boom)
        with suppress(KeyError):
            async with pool.queue(abandon_on_cancel=abandon) as queue:
                endless = queue.host_task(anyio.sleep_forever)
                raise KeyError
        assert endless.cancelled() and pool.statistics() == IDLE
        async with pool.queue(abandon_on_cancel=abandon) as queue:
            x = queue.zeros(1)
            last = queue.launch(add, 1, x, 2.0)
            with pytest.raises(aa.ClosedError):
                failed.marker()
        assert last.done() and x.tolist() == [2]


@pytest.mark.parametrize("abandon", [False, True])
@pytest.mark.parametrize("awaits", [False, True])
@on_every_loop
async def test_a_cancelled_loan_withdraws_nearly_all_and_lasts_while_work_runs(
    device, abandon, awaits
):
    async def request():
        async with pool.queue(reserve=7, abandon_on_cancel=abandon) as queue:
            lent.append(queue)
            blocker.enter_context(busy(queue))
            tasks.extend(queue.launch(add, 1, x, 1.0) for _ in range(1000))
            if awaits:
                await tasks[-1]

    tasks, lent = [], []
    async with aa.Pool([device]) as pool, spawning() as spawn, AsyncExitStack() as blocker:
        x = (await pool.each(lambda queue: queue.zeros(1)))[device]
        caller = await spawn(request)
        caller.scope.cancel()
        await until(tasks[-1].cancelled)
        await settle()
        assert caller.ended.is_set() == abandon
        assert pool.statistics() == (1, 0, 7)
        with pytest.raises(aa.ClosedError):
            lent[0].marker()
    assert pool.statistics() == IDLE and not aa.pending()
    assert x.item() == sum(not task.cancelled() for task in tasks) < 4


@on_every_loop
async def test_abandoning_cancels_async_host_tasks(device):
    async with aa.Pool([device]) as pool:
        with anyio.CancelScope() as scope:
            async with pool.queue(abandon_on_cancel=True) as queue:
                endless = queue.host_task(anyio.sleep_forever)
                await settle()
                scope.cancel()
                await endless
    assert endless.cancelled()


@pytest.mark.parametrize("fails", [False, True])
@on_every_loop
async def test_leaving_the_pool_waits_for_loans_and_serves_waiters_unless_it_failed(fails):
    async def live():
        async with pool:
            await stop.wait()
            if fails:
                raise Boom

    pool, stop = aa.Pool("cpu", queues=1), anyio.Event()
    async with spawning() as spawn:
        owner, borrow = await spawn(live), Borrowers(pool, spawn)
        holder, waiter = await borrow("holder"), await borrow("waiter")
        stop.set()
        await settle()
        assert isinstance((await borrow("late")).outcome, aa.ClosedError)
        assert not owner.ended.is_set()
        await leave(holder)
        assert owner.ended.is_set() == fails == isinstance(waiter.outcome, aa.ClosedError)
        assert ("waiter" in borrow.served) != fails
        await leave(waiter)
        assert isinstance(await owner.result(), Boom) == fails


async def test_no_cancellation_leaves_the_pool_before_its_loans_have_ended():
    pool = await aa.Pool("cpu").__aenter__()
    async with pool.queue():
        leaving = asyncio.create_task(pool.__aexit__(None, None, None))
        for _ in range(3):
            await settle()
            leaving.cancel()
        await settle()
        assert not leaving.done()
    await asyncio.wait([leaving])
    assert leaving.cancelled()


@on_every_loop
async def test_each_takes_plain_and_async_functions_and_waits_for_their_work(device):
    async def name(queue):
        tasks.append(queue.host_task(anyio.sleep, 0))
        return str(queue.device)

    tasks, devices = [], [each for each in aa.devices() if each.kind == device.kind]
    async with aa.Pool(devices, max_waiting=0) as pool:
        assert await pool.each(name) == {each: str(each) for each in devices}
        assert len(tasks) == len(devices) and all(task.done() for task in tasks)
        assert await pool.each(lambda q: q.host_task(int, "3")) == dict.fromkeys(devices, 3)
        arrays = await pool.each(lambda queue: queue.to_device(np.arange(3)))
        assert [x.tolist() for x in arrays.values()] == [[0, 1, 2]] * len(devices)
        with pytest.raises(Boom):
            await pool.each(lambda q: boom() if q.device is devices[-1] else anyio.sleep_forever())
        assert pool.statistics() == IDLE


def test_a_faulted_gpu_is_lent_no_more_and_the_other_carries_on():
    simulator()
    if len(aa.devices()) < 3:
        pytest.skip("needs two GPUs")
    program = """
        import cudasim

        async def request(pool, fault=None, **options):
            try:
                async with pool.queue(**options) as queue:
                    if fault:
                        await fault.wait()
                        cudasim.fail_next("cuEventRecord", 700)
                        await queue.marker()
                    x = queue.zeros(1)
                    await queue.launch(add, 1, x, 1.0)
                    return str(queue.device)
            except aa.DeviceError as error:
                return "refused" if "no device to lend" in str(error) else "failed"

        async def same(queue, item):
            return item

        async def main():
            async with aa.Pool(["cuda:0", "cuda:1"], queues=1) as pool:
                for last in (False, True):
                    fault = asyncio.Event()
                    async with asyncio.TaskGroup() as group:
                        tasks = [group.create_task(request(pool, fault))]
                        await turns()
                        if not last:
                            async with pool.queue():
                                tasks.append(group.create_task(request(pool, device="cuda:0")))
                                tasks += [group.create_task(request(pool)) for _ in range(2)]
                                await turns()
                                fault.set()
                                await tasks[0]
                            print(*await pool.each(lambda queue: None))
                        else:
                            tasks.append(group.create_task(request(pool)))
                            fault.set()
                    print(*(task.result() for task in tasks), *pool.statistics())
                async with pool.batcher(same, max_size=2) as submit, pool.map(same, [1]) as results:
                    calls = submit(1), anext(results), pool.each(id)
                    errors = await asyncio.gather(*calls, return_exceptions=True)
                print(*(type(error).__name__ for error in errors), pool.devices[0].fault is None)

        asyncio.run(main())
    """
    assert run_script(program, "cuda").splitlines() == [
        "cuda:1",
        "failed refused cuda:1 cuda:1 0 0 0",
        "failed refused 0 0 0",
        "DeviceError DeviceError DeviceError False",
    ]


def test_by_default_a_pool_has_all_devices_unless_one_is_named_or_it_has_peers(device, monkeypatch):
    async def rank(comm):
        return aa.Pool().devices == [comm.device]

    alike = [each for each in aa.devices() if each.kind == device.kind]
    monkeypatch.setenv("ASYNCACCEL_DEVICE", str(alike[-1]))
    assert aa.Pool().devices == alike[-1:]
    monkeypatch.setenv("ASYNCACCEL_DEVICE", device.kind)
    assert aa.Pool().devices == alike
    assert aa.run(rank, ranks_per_process=2) == [True, True]
    assert aa.run(rank) == [len(alike) == 1]
    monkeypatch.setenv("PMI_SIZE", "2")  # with one rank on each node
    assert aa.Pool().devices == alike[:1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: aa.Pool([]), ValueError, "one or more devices"),
        (lambda _: aa.Pool(["cpu", "cpu"]), ValueError, "each once"),
        (lambda _: aa.Pool(queues=0), ValueError, "queues must be at least 1"),
        (lambda _: aa.Pool(memory=1e9), TypeError, "memory must be an int"),
        (lambda _: aa.Pool(max_waiting=-1), ValueError, "max_waiting"),
        (lambda pool: pool.queue(reserve=-1), ValueError, "reserve must be at least 0"),
        (lambda pool: pool.queue(priority=0.5), TypeError, "priority"),
        (lambda pool: pool.map(id, [], in_flight=0), ValueError, "in_flight"),
        (lambda pool: pool.map(id, [], reserve=11), ValueError, "can never fit"),
        (lambda pool: pool.map([], id), TypeError, "expected a function"),
        (lambda pool: pool.map(id, 3), TypeError, "not iterable"),
        (lambda pool: aiter(pool.map(id, [])), aa.Error, "async with"),
        (lambda pool: pool.batcher(id, max_size=0), ValueError, "max_size"),
        (lambda pool: pool.batcher(id, max_size=1, max_delay=np.nan), ValueError, "max_delay"),
        (lambda pool: pool.batcher(id, max_size=1, max_delay="1"), TypeError, "max_delay"),
        (lambda pool: pool.batcher(id, max_size=1, max_waiting=0), ValueError, "max_waiting"),
    ],
)
async def test_a_wrong_argument_is_refused_at_the_call(call, error, message):
    async with aa.Pool("cpu", memory=10) as pool:
        with pytest.raises(error, match=message):
            call(pool)


async def test_a_device_of_another_pool_is_refused(two_devices):
    with pytest.raises(ValueError, match="is not among the devices"):
        aa.Pool(two_devices[:1]).queue(device=two_devices[1])


async def test_a_pool_is_used_in_its_block_and_on_its_own_thread():
    pool = aa.Pool("cpu")
    with pytest.raises(aa.Error, match="async with"):
        await pool.queue().__aenter__()
    async with pool:
        with pytest.raises(aa.Error, match="another thread"):
            await asyncio.to_thread(asyncio.run, pool.queue().__aenter__())
    with pytest.raises(aa.ClosedError):
        await pool.each(id)
    with pytest.raises(aa.Error, match="only once"):
        await pool.__aenter__()


async def test_loans_in_turn_share_their_threads(device):
    async with aa.Pool([device], queues=1) as pool:
        before = threading.active_count()
        for _ in range(50):
            async with pool.queue() as queue:
                await queue.host_task(int)
        assert threading.active_count() <= before + 4


def test_the_pool_needs_only_public_names():
    for path in (ROOT / "asyncaccel/_service").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level > 1:
                assert {each.name for each in node.names} <= set(aa.__all__), path
            elif isinstance(node, ast.Import):
                assert not {each.name for each in node.names} & {"asyncio", "trio"}, path
            elif isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]:
                assert ast.unparse(node.value) == "self", (path, node.lineno)
