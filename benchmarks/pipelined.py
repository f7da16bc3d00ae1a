"""What each kind of task costs in a long run, and small whole programs, on the CPU backend."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import dask.threaded
import numpy as np
import scipy.fft

import asyncaccel as aa

from .harness import check, race
from .overhead import axpy, nothing

SIZE = 16
FUTURES = "concurrent.futures"


@aa.kernel
def product(i, a, x, y):
    return a * x[i] * y[i]


@aa.kernel
def window(index, image, weights, out):
    out[index] = image[index] * weights[index]


@aa.kernel
def magnitude(index, spectrum, out):
    out[index] = spectrum[index].real ** 2 + spectrum[index].imag ** 2


def kinds_of_task(queue, scheduler, total):
    """For each row: how to submit one task, what it leaves in the `y`s, and its target."""
    listed, inner = aa.Indices(np.arange(SIZE)), slice(0, SIZE)
    return {
        "A launch": (lambda a, x, y: queue.launch(axpy, SIZE, a, x, y), "sum", 8),
        "Over a slice": (lambda a, x, y: queue.launch(axpy, inner, a, x, y), "sum", 5),
        "Over Indices": (lambda a, x, y: queue.launch(axpy, listed, a, x, y), "sum", 5),
        "A reduction": (lambda a, x, y: queue.launch_reduce(product, SIZE, a, x, x), "value", 5),
        "A reduction into out=": (
            lambda a, x, y: queue.launch_reduce(product, SIZE, a, x, x, out=total),
            "value",
            5,
        ),
        "A fill": (lambda a, x, y: queue.fill(y, a), "last", 5),
        "A copy": (lambda a, x, y: queue.memcpy(y, x), "ones", 5),
        "A launch on a Scheduler": (
            lambda a, x, y: scheduler.launch(axpy, SIZE, a, x, y),
            "sum",
            3,
        ),
    }


async def tasks(settings):
    """No task has the scalar or the arrays of the one before."""
    count, total = settings.size(5000, 8), np.zeros(1)
    pairs = [(np.ones(SIZE), np.zeros(SIZE)) for _ in range(4)]
    calls = [(float(k), x, y) for k, (x, y) in enumerate(islice(cycle(pairs), count))]
    expected = {"sum": sum(range(count)), "last": sum(range(count - 4, count)), "ones": 4}

    def ours(submit, leaves):
        async def run():
            for _, y in pairs:
                y[:] = 0
            for a, x, y in calls:
                last = submit(a, x, y)
            result = await last
            await scheduler.drain()
            if leaves == "value":
                check(np.sum(result) == SIZE * (count - 1), "pipelined reductions")
            else:
                check(sum(y[-1] for _, y in pairs) == expected[leaves], "pipelined tasks")

        return run

    def futures():
        submit = lambda a, x, y: pool.submit(nothing, a, x, y)  # noqa: E731  # as ours has one
        for a, x, y in calls:
            last = submit(a, x, y)
        last.result()

    def with_dask():
        chain = {
            ("t", k): (nothing, ("t", k - 1) if k else None, x, y)
            for k, (_, x, y) in enumerate(calls)
        }
        dask.threaded.get(chain, ("t", count - 1), pool=pool)

    with aa.Queue("cpu") as queue, aa.Scheduler("cpu") as scheduler, ThreadPoolExecutor(1) as pool:
        kinds = kinds_of_task(queue, scheduler, total)
        contenders = {name: ours(submit, leaves) for name, (submit, leaves, _) in kinds.items()}
        peers = {FUTURES: futures, "Dask, threaded": with_dask}
        timings = await race(settings, contenders | peers, count)
    for name, (*_, target) in kinds.items():
        yield timings.row(name, FUTURES, ours=name, faster=target)
    yield timings.row("A launch", "Dask, threaded", ours="A launch", faster=30)


def one_after_another(count, request, expected):
    async def run():
        for _ in range(count):
            result = await request()
        check(np.allclose(result, expected), "a small program")

    return run


async def readme_pipeline(settings):
    count, data = settings.size(500, 2), np.arange(float(SIZE))

    async def ours():
        async with aa.Queue("cpu") as queue:
            x, y = queue.to_device(data), queue.zeros(data.shape)
            queue.launch(axpy, data.size, 2.0, x, y)
            return await queue.to_host(y)

    requests = {"ours": ours, "one to_thread": lambda: asyncio.to_thread(np.multiply, 2.0, data)}
    contenders = {name: one_after_another(count, each, 2 * data) for name, each in requests.items()}
    timings = await race(settings, contenders, count)
    yield timings.row("The README's pipeline", "one to_thread", faster=2)


async def spectrum_pipeline(settings):
    count, shape = settings.size(200, 2), (64, 64)
    image = np.random.default_rng(0).random(shape)
    weights = np.outer(np.hanning(shape[0]), np.hanning(shape[1]))

    def with_numpy():
        spectrum = scipy.fft.fft2(image * weights)
        return spectrum.real**2 + spectrum.imag**2

    async def ours():
        x = queue.to_device(image)
        queue.launch(window, shape, x, weights, x)
        queue.launch(magnitude, shape, queue.call(scipy.fft.fft2, x), x)
        return await queue.to_host(x)

    peer = "NumPy in one to_thread"
    requests = {"ours": ours, peer: lambda: asyncio.to_thread(with_numpy)}
    async with aa.Queue("cpu") as queue:
        contenders = {
            name: one_after_another(count, each, with_numpy()) for name, each in requests.items()
        }
        timings = await race(settings, contenders, count)
    yield timings.row("Upload, kernel, FFT, kernel, download", peer, within=1)


async def rows(settings):
    for part in (tasks, readme_pipeline, spectrum_pipeline):
        async for row in part(settings):
            yield row
