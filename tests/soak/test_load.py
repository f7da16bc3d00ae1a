"""Large numbers of tasks, queues, waiters and ranks. `make soak` runs them at full size.

Each load runs in a process of its own, so that its memory, threads and descriptors can be counted.
"""

import json
import os

import pytest
from support import run_script

FULL_SIZE = bool(os.environ.get("ASYNCACCEL_SOAK"))

MEASURE = """
import gc, json, resource

def resources():
    gc.collect()
    pages = int(open("/proc/self/statm").read().split()[1])
    return {
        "megabytes": pages * os.sysconf("SC_PAGE_SIZE") / 1e6,
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }

def measure(size):
    began = time.process_time()
    asyncio.run(load(size))
    return {"size": size, "seconds": time.process_time() - began, **resources()}

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
measure(2)
print(json.dumps([measure(SIZE // 10), measure(SIZE)]))
"""

LOADS = {
    "tasks": """
async def load(size):
    async with aa.Queue() as queue:
        x = queue.zeros(1)
        for number in range(size):
            task = queue.launch(add, 1, x, 1.0)
            if number % 500 == 0:
                await task
        assert (await queue.to_host(x)).item() == size
""",
    "queues in turn": """
async def load(size):
    for _ in range(size):
        async with aa.Queue() as queue:
            await queue.launch(add, 1, queue.zeros(1), 1.0)
""",
    "queues at once": """
async def load(size):
    queues = [aa.Queue() for _ in range(size)]
    arrays = [queue.zeros(1) for queue in queues]
    await aa.all_of(queue.launch(add, 1, x, 1.0) for queue, x in zip(queues, arrays))
    results = await aa.all_of(queue.to_host(x) for queue, x in zip(queues, arrays))
    assert sum(results) == size
    await aa.all_of(queue.aclose() for queue in queues)
""",
    "waiters": """
from asyncaccel.testing import held

async def load(size):
    async with aa.Queue() as queue:
        with held(queue):
            task = queue.host_task(int, "1")
            waiters = [asyncio.ensure_future(task) for _ in range(2 * size)]
            await turns()
            for waiter in waiters[::-2]:
                waiter.cancel()
            await turns()
        assert sum(await asyncio.gather(*waiters[::2])) == size
""",
    "ranks": """
async def rank(comm):
    async with aa.Queue() as queue:
        x = queue.full(4, float(comm.rank))
        comm.allreduce(x, out=x, queue=queue)
        return (await queue.to_host(x))[0]

async def load(size):
    sums = await asyncio.to_thread(aa.run, rank, ranks_per_process=size)
    assert sums == [sum(range(size))] * size
""",
    "dependency chain": """
from asyncaccel.testing import held

async def load(size):
    async with aa.Queue() as even, aa.Queue() as odd:
        x, last = even.zeros(1), None
        with held(even):
            for number in range(size):
                last = (even, odd)[number % 2].launch(add, 1, x, 1.0, after=last)
        assert (await even.to_host(x, after=last)).item() == size
""",
    "failure chain": """
from asyncaccel.testing import held

async def load(size):
    async with aa.Queue() as even, aa.Queue() as odd:
        with held(even):
            first = last = even.host_task(boom)
            for number in range(size):
                last = (even, odd)[number % 2].marker(after=last)
        (error,) = await asyncio.gather(last, return_exceptions=True)
        assert error.__cause__ is first.exception()
""",
    "overloaded service": """
import collections, random

async def load(size):
    async def pipeline(queue, value, launches):
        x = queue.full(1024, float(value))
        for _ in range(launches):
            queue.launch(add, 1, x, 1.0)
        return (await queue.to_host(x))[0] - launches

    async def batch(queue, values):
        return await queue.to_host(queue.to_device(values))

    async def request(number):
        if number % 3 == 0:
            return await submit(number)
        async with pool.queue(reserve=8192, abandon_on_cancel=number % 3 == 1) as queue:
            return await pipeline(queue, number, rng.randrange(20))

    async def client():
        for number in numbers:
            try:
                async with asyncio.timeout(rng.choice([0, 0.001, 0.01, 60]) * rng.random()):
                    assert await request(number) == number
                outcomes["served"] += 1
            except (TimeoutError, aa.Overloaded) as error:
                outcomes[type(error)] += 1
                await asyncio.sleep(0.005 * rng.random())

    rng, numbers, outcomes = random.Random(0), iter(range(size)), collections.Counter()
    async with aa.Pool(memory=3 * 8192, max_waiting=4) as pool:
        await pool.each(lambda queue: pipeline(queue, 0, 1))
        async with pool.batcher(batch, max_size=4, max_waiting=4) as submit:
            await asyncio.gather(*(client() for _ in range(32)))
    assert pool.statistics() == (0, 0, 0) and not aa.pending()
    assert len(outcomes) == 3 or size < 100
""",
}

#: In every run, and in a soak.
SIZES = {
    "tasks": (10**5, 10**7),
    "queues in turn": (1000, 10**4),
    "queues at once": (100, 1000),
    "waiters": (1000, 10**4),
    "ranks": (20, 64),
    "dependency chain": (2000, 10**5),
    "failure chain": (10**4, 10**5),
    "overloaded service": (3000, 10**5),
}


@pytest.mark.parametrize("name", LOADS)
def test_a_load_gives_right_results_and_leaks_nothing(device, name):
    size = SIZES[name][FULL_SIZE]
    if device.kind == "cuda" and name in ("tasks", "queues in turn") and not FULL_SIZE:
        size //= 50 if name == "tasks" else 4
    output = run_script(f"SIZE = {size}\n{LOADS[name]}\n{MEASURE}", device, timeout=3000)
    tenth, whole = json.loads(output)
    print(name, device, tenth, whole)
    assert whole["descriptors"] == tenth["descriptors"]
    if name in ("tasks", "queues in turn", "overloaded service"):
        assert whole["megabytes"] < tenth["megabytes"] + 10
        assert whole["threads"] <= tenth["threads"] + 4
