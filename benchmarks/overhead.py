"""What a task costs on the CPU backend, beside the standard library."""

import asyncio
import gc
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import asyncaccel as aa

from .harness import Row, race


@aa.kernel
def empty(i):
    pass


@aa.kernel
def axpy(i, a, x, y):
    y[i] += a * x[i]


@aa.kernel
def churn(i, x, steps):
    value = x[i]
    for _ in range(steps):
        value = value * 0.999999 + 1e-6
    x[i] = value


@aa.kernel
def wait_for(i, flag):
    while aa.atomic_add(flag, 0, 0) == 0:
        pass


def nothing(*args):
    pass


async def awaiting(settings, queue):
    def one_by_one(submit, count, idle):
        async def run():
            total = 0.0
            for _ in range(count if idle else 1):
                if idle:
                    await asyncio.sleep(idle)
                began = time.perf_counter()
                for _ in range(1 if idle else count):
                    await submit()
                total += time.perf_counter() - began
            return total

        return run

    for work, count, idle, target in [
        ("Await an empty kernel", settings.size(2000, 5), 0, 20),
        ("The same after 1 ms idle", settings.size(100, 2), 0.001, 2),
    ]:
        contenders = {
            "ours": one_by_one(lambda: queue.launch(empty, 1), count, idle),
            "asyncio.to_thread": one_by_one(lambda: asyncio.to_thread(nothing), count, idle),
        }
        timings = await race(settings, contenders, count)
        yield timings.row(work, "asyncio.to_thread", faster=target)


async def gathering(settings, queue):
    count, loop = settings.size(1000, 5), asyncio.get_running_loop()

    def launches():
        return [queue.launch(empty, 1) for _ in range(count)]

    with ThreadPoolExecutor(1) as pool:
        contenders = {
            "ours": lambda: asyncio.gather(*launches()),
            "all_of": lambda: aa.all_of(launches()),
            "run_in_executor": lambda: asyncio.gather(
                *[loop.run_in_executor(pool, nothing) for _ in range(count)]
            ),
        }
        timings = await race(settings, contenders, count)
    yield timings.row("asyncio.gather of 1,000 launches", "run_in_executor", faster=4)
    yield timings.row("all_of 1,000 launches", "run_in_executor", ours="all_of", faster=15)


async def steps_lasting(queue, seconds):
    """How many steps make `churn` take so long."""
    probes = [queue.launch(churn, 1, queue.zeros(1), 10**6, timed=True) for _ in range(3)]
    await probes[-1]
    return int(10**6 * seconds / min(task.elapsed for task in probes))


async def under_a_busy_loop(settings, queue):
    x, count = np.ones(1), settings.size(2000, 5)
    steps = await steps_lasting(queue, 100e-6)

    async def run(busy):
        start = queue.marker(timed=True)
        for _ in range(count):
            queue.launch(churn, 1, x, steps)
        end = queue.marker(timed=True)
        while busy and not end.done():
            slice_ends = time.perf_counter() + 0.001
            while time.perf_counter() < slice_ends:
                pass
            await asyncio.sleep(0)
        await end
        return aa.elapsed(start, end)

    async def profiled():
        with aa.profile():
            return await run(False)

    contenders = {"ours": lambda: run(True), "an idle loop": lambda: run(False), "on": profiled}
    timings = await race(settings, contenders, count)
    yield timings.row("100 µs kernels under a busy loop", "an idle loop", share=0.95)
    timings["no profile"] = timings["an idle loop"]
    yield timings.row("100 µs kernels in a profile", "no profile", ours="on", within=1.05)


async def opening(settings, queue):
    count = settings.size(300, 3)

    def queues():
        for _ in range(count):
            aa.Queue("cpu").close()

    def threads():
        for _ in range(count):
            thread = threading.Thread(target=nothing)
            thread.start()
            thread.join()

    timings = await race(settings, {"ours": queues, "a thread": threads}, count)
    yield timings.row("Open and close a Queue", "a thread", within=1)


async def bytes_per_task(queue, count, submit):
    """While the tasks are pending, and after they have ended."""
    flag = np.ones(1, np.int32)
    await aa.all_of([queue.launch(wait_for, 1, flag), submit(0)])
    flag[0] = 0
    queue.launch(wait_for, 1, flag)
    gc.collect()
    tracemalloc.start()
    for number in range(count):
        last = submit(number)
    pending = tracemalloc.get_traced_memory()[0] / count
    flag[0] = 1
    await last
    left = tracemalloc.get_traced_memory()[0] / count
    tracemalloc.stop()
    return pending, left


async def memory(settings, queue):
    count, arrays = settings.size(10**6, 1000), [np.ones(1) for _ in range(3)]
    own, left = await bytes_per_task(
        queue, count, lambda k: queue.launch(axpy, 1, k / 2, arrays[k % 3], arrays[k % 3 - 1])
    )
    for work, size, target in [
        ("Memory a task with its own arguments, 10^6 pending", own, 500),
        ("The same after they end", left, 1),
    ]:
        yield Row(work, "", size, None, size, "amount", target, "bytes")


async def rows(settings):
    async with aa.Queue("cpu") as queue:
        for part in (awaiting, gathering, under_a_busy_loop, opening, memory):
            async for row in part(settings, queue):
                yield row
