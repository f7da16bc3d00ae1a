"""A pool's loans, batches, deadlines and maps, beside `to_thread` under a semaphore."""

import asyncio
import contextlib
import io
import os
import statistics
import sys
import tempfile
import threading
import time
import tracemalloc
from functools import partial
from pathlib import Path
from unittest import mock

import numba
import numpy as np
from aiohttp import web
from aiohttp.test_utils import TestServer

import asyncaccel as aa

from .harness import Row, Timings, check, race
from .overhead import axpy, churn, nothing, steps_lasting
from .pipelined import SIZE, one_after_another

sys.path.append(str(Path(__file__).parent.parent / "examples"))

import service
import streaming

PEER = "to_thread and a semaphore"
#: As many as a pool has queues.
SLOTS = 4
DISK_BYTES_PER_SECOND = 1e9


async def small_request(settings):
    count, data = settings.size(500, 2), np.arange(float(SIZE))
    slots = asyncio.Semaphore(SLOTS)

    async def ours():
        async with pool.queue(reserve=2 * data.nbytes) as queue:
            x, y = queue.to_device(data), queue.zeros(data.shape)
            queue.launch(axpy, data.size, 2.0, x, y)
            return await queue.to_host(y)

    async def theirs():
        async with slots:
            return await asyncio.to_thread(np.multiply, 2.0, data)

    requests = {"ours": ours, PEER: theirs}
    contenders = {name: one_after_another(count, each, 2 * data) for name, each in requests.items()}
    async with aa.Pool("cpu", memory=1 << 20, max_waiting=64) as pool:
        timings = await race(settings, contenders, count)
    yield timings.row("A small request through a loan", PEER, faster=1.5)


async def batching(settings):
    callers, calls = 64, settings.size(16, 1)

    async def same(queue, items):
        return items

    async def caller(number):
        for _ in range(calls):
            check(await submit(number) == number, "a batch")

    async def threads():
        for _ in range(callers * calls):
            await asyncio.to_thread(nothing)

    contenders = {
        "ours": lambda: asyncio.gather(*map(caller, range(callers))),
        "one to_thread": threads,
    }
    async with aa.Pool("cpu") as pool, pool.batcher(same, max_size=32) as submit:
        timings = await race(settings, contenders, callers * calls)
    yield timings.row("The batcher, for each item of 64 callers", "one to_thread", within=0.25)


@numba.njit(nogil=True, fastmath={"contract"})
def smooth(samples, passes):
    x, spare, last = samples.copy(), np.empty_like(samples), samples.size - 1
    for _ in range(passes):
        for i in range(x.size):
            spare[i] = (x[max(i - 1, 0)] + x[i] + x[min(i + 1, last)]) / 3
        x, spare = spare, x
    peak = 0.0
    for value in x:
        peak = max(peak, abs(value))
    if peak > 0:
        x /= peak
    return x


def service_on_threads():
    """examples/service.py, with the whole request in one compiled call."""

    async def handle(request):
        passes = service.parse_passes(request.query["passes"])
        async with asyncio.timeout(60):
            samples = service.parse_samples(await request.read())
            async with slots:
                result = await asyncio.to_thread(smooth, samples, passes)
        return web.Response(body=result.data.cast("B"))

    slots, options = asyncio.Semaphore(SLOTS), {"handler_cancellation": True}
    app = web.Application(client_max_size=service.MAX_BODY_BYTES, handler_args=options)
    app.add_routes([web.post("/smooth", handle)])
    return app


async def serving(settings):
    clients, requests, passes = 16, settings.size(20, 1), 10
    samples = np.random.default_rng(0).normal(size=settings.size(50_000, 10))
    head = f"POST /smooth?passes={passes} HTTP/1.1\r\nHost: localhost\r\n"
    message = f"{head}Content-Length: {samples.nbytes}\r\n\r\n".encode() + samples.tobytes()
    expected, tails = smooth(samples, passes), Timings({"ours": [], PEER: []})

    async def client(server, latencies):
        # Bare streams, as the clients share the server's loop and should take little of it.
        reader, writer = await asyncio.open_connection(server.host, server.port, limit=1 << 20)
        for _ in range(requests):
            began = time.perf_counter()
            writer.write(message)
            check(b" 200 " in await reader.readuntil(b"\r\n\r\n"), "a response")
            body = await reader.readexactly(samples.nbytes)
            latencies.append(time.perf_counter() - began)
        writer.close()
        await writer.wait_closed()
        return body

    async def load(name, server):
        latencies, began = [], time.perf_counter()
        bodies = await asyncio.gather(*(client(server, latencies) for _ in range(clients)))
        seconds = time.perf_counter() - began
        check(all(np.allclose(np.frombuffer(body), expected) for body in bodies), "the service")
        tails[name].append(np.percentile(latencies, 99))
        return seconds

    app = service.application(aa.Pool("cpu", memory=64 << 20, max_waiting=64), timeout=60)
    async with TestServer(app) as ours, TestServer(service_on_threads()) as theirs:
        contenders = {"ours": partial(load, "ours", ours), PEER: partial(load, PEER, theirs)}
        timings = await race(settings, contenders, clients * requests)
    for each in tails.values():
        del each[0]  # the round that warms up
    yield timings.row("The service with 16 clients: time for each request", PEER, within=1)
    yield tails.row("The same: p99 of the latency", PEER, within=1)


async def deadlines(settings):
    async def lateness():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout, pool.queue() as queue:
                x = queue.zeros(1)
                for _ in range(1000):
                    last = queue.launch(churn, 1, x, steps)
                timeout.reschedule(loop.time() + 0.02)
                await last
        check(last.cancelled(), "a deadline")
        return loop.time() - timeout.when()

    loop = asyncio.get_running_loop()
    for device in aa.devices()[:2]:
        async with aa.Pool(device) as pool:
            steps = (await pool.each(partial(steps_lasting, seconds=1e-3)))[device]
            late = statistics.median((await race(settings, {"ours": lateness}))["ours"])
        work = f"Past a deadline behind 1,000 kernels of 1 ms, on {device.kind}"
        yield Row(work, "", late, None, late, "amount", 0.01)


@numba.njit(nogil=True)
def clip(x, limit):
    clipped = 0
    for i in range(x.size):
        if abs(x[i]) > limit:
            x[i] = limit if x[i] > 0 else -limit
            clipped += 1
    return clipped


async def mapping(settings):
    size, budget, limit = settings.size(1 << 26, 1 << 12), settings.size(1 << 25, 1 << 14), 2.0
    chunk = budget // streaming.QUEUES // 8
    starts, buffer = range(0, size, chunk), np.empty(chunk, np.float32)

    async def ours():
        with contextlib.redirect_stderr(io.StringIO()):  # the progress bar
            check(await streaming.clip_array(source, target, limit, budget) == expected, "a map")

    def whole_chunk(start):
        x = np.empty(chunk, np.float32)
        source.read(start, x)
        clipped = clip(x, np.float32(limit))
        target.write(start, x)
        return clipped

    async def on_a_thread(start):
        async with slots:
            return await asyncio.to_thread(whole_chunk, start)

    async def threads():
        check(sum(await asyncio.gather(*map(on_a_thread, starts))) == expected, "a map")

    async def kernels():
        seconds = 0.0
        async with aa.Queue("cpu", threads=1) as queue:
            for start in starts:
                source.read(start, buffer)
                task = queue.launch_reduce(
                    streaming.clip, chunk, buffer, np.float32(limit), timed=True
                )
                await task
                seconds += task.elapsed
        return seconds

    def read_slowly(start, chunk):
        """From the page cache, all stages need the same cores. A disk is waited for instead."""
        with disk:
            time.sleep(chunk.nbytes / DISK_BYTES_PER_SECOND)
            streaming.NpyFile.read(source, start, chunk)

    stages = {
        "reading": lambda: [source.read(start, buffer) for start in starts],
        "the kernel": kernels,
        "writing": lambda: [target.write(start, buffer) for start in starts],
    }
    slots, disk = asyncio.Semaphore(SLOTS), threading.Lock()
    on_the_cpu = mock.patch.dict(os.environ, ASYNCACCEL_DEVICE="cpu")
    with tempfile.TemporaryDirectory() as folder, on_the_cpu:
        samples = np.random.default_rng(0).standard_normal(size, np.float32)
        paths = [Path(folder, name) for name in ("in.npy", "out.npy")]
        for path in paths:
            np.save(path, samples)
        expected = np.count_nonzero(abs(samples) > limit)
        source, target = map(streaming.NpyFile, paths)
        timings = await race(settings, {"ours": ours, PEER: threads, **stages})
        with mock.patch.object(source, "read", read_slowly):
            slowed = await race(settings, {"ours": ours, "reading alone": stages["reading"]})
        tracemalloc.start()
        await ours()
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        check(np.array_equal(np.load(target.path), samples.clip(-limit, limit)), "a map")
    slowest = max(stages, key=lambda stage: statistics.median(timings[stage]))
    timings["its slowest stage"] = timings[slowest]
    yield timings.row("pool.map over a cached file of 256 MiB", "its slowest stage", share=0.85)
    yield timings.row("The same", PEER)
    yield Row("The same: peak memory", "", peak, None, peak, "amount", budget / 2**20, "MiB")
    yield slowed.row("The same, with reads held to 1 GB/s", "reading alone", share=0.85)


async def rows(settings):
    for part in (small_request, batching, serving, deadlines, mapping):
        async for row in part(settings):
            yield row
