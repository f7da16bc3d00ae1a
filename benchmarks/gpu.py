"""Kernels and transfers on a GPU, beside CuPy and hand-written CUDA C."""

import asyncio
import math
import time
from functools import partial

import numpy as np

import asyncaccel as aa

from .harness import Row, check, race
from .loops import stencil
from .overhead import axpy

SOURCE = """
extern "C" __global__ void empty() {}

extern "C" __global__ void axpy(long long n, double a, const double *__restrict__ x, double *y) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}

extern "C" __global__ void stencil(int n, const double *__restrict__ u, double *__restrict__ v) {
    int j = 1 + blockIdx.x * blockDim.x + threadIdx.x;
    int i = 1 + blockIdx.y * blockDim.y + threadIdx.y;
    long long at = (long long)i * n + j;
    if (i < n - 1 && j < n - 1) v[at] = 0.25 * (u[at - n] + u[at + n] + u[at - 1] + u[at + 1]);
}
"""


@aa.kernel
def element(i, x):
    return x[i]


class Bench:
    def __init__(self, settings, queue):
        self.settings, self.queue, self.cupy = settings, queue, queue.device.xp
        self.stream = self.cupy.cuda.Stream(non_blocking=True)
        self.raw = self.cupy.RawModule(code=SOURCE).get_function

    def ours(self, submit, count):
        """A contender that submits `count` times and awaits the last task."""
        return lambda: [submit() for _ in range(count)][-1]

    def theirs(self, submit, count):
        def run():
            with self.stream:
                for _ in range(count):
                    submit()
            self.stream.synchronize()

        return run

    async def kernels(self):
        queue, n, count = self.queue, self.settings.size(2**26, 2**10), self.settings.size(20, 1)
        side = math.isqrt(n)
        x, y, out = queue.full(n, 1.0), queue.zeros(n), queue.zeros(1)
        u, v, inner = x.reshape(side, side), y.reshape(side, side), (range(1, side - 1),) * 2
        sums = queue.zeros(side)
        c_axpy, c_stencil = self.raw("axpy"), self.raw("stencil")
        for name, peer, ours, theirs, output, expected in [
            (
                "axpy",
                "CUDA C",
                lambda: queue.launch(axpy, n, 2.0, x, y),
                lambda: c_axpy((n // 256,), (256,), (n, 2.0, x, y)),
                y,
                2 * n,
            ),
            (
                "stencil",
                "CUDA C",
                lambda: queue.launch(stencil, inner, u, v),
                lambda: c_stencil((side // 32, side // 8), (32, 8), (np.int32(side), u, v)),
                y,
                (side - 2) ** 2,
            ),
            (
                "sum",
                "cupy.sum",
                lambda: queue.launch_reduce(element, n, x, out=out),
                lambda: x.sum(keepdims=True, out=out),
                out,
                n,
            ),
            (
                "scan",
                "cupy.cumsum",
                lambda: queue.launch_scan(element, n, x, out=y),
                lambda: x.cumsum(out=y),
                y,
                n * (n + 1) // 2,
            ),
            *(
                (
                    f"sum along axis {axis}",
                    "cupy.sum",
                    partial(queue.launch_reduce, element, u.shape, u, axis=axis, out=sums),
                    partial(u.sum, axis, out=sums),
                    sums,
                    n,
                )
                for axis in (0, 1)
            ),
        ]:
            for submit in (ours, lambda theirs=theirs: queue.call(theirs)):
                queue.fill(output, 0)
                submit()
                check((await queue.to_host(output)).sum() == expected, f"{name} on CUDA")
            contenders = {"ours": self.ours(ours, count), peer: self.theirs(theirs, count)}
            timings = await race(self.settings, contenders, count)
            yield timings.row(f"CUDA: {name}", peer, within=1.05)

    async def transfers(self):
        device, n, count = self.queue.device, self.settings.size(2**23, 2**10), 8
        queues = [aa.Queue(device) for _ in range(count)]
        buffers = [(device.pinned(n), q.empty(n), q.zeros(n), device.pinned(n)) for q in queues]
        for source, *_ in buffers:
            source[:] = 1
        await asyncio.gather(*(queue.marker() for queue in queues))

        def pipeline(queue, source, x, y, result, timed=False):
            return [
                queue.memcpy(x, source, timed=timed),
                queue.launch(axpy, n, 2.0, x, y, timed=timed),
                queue.memcpy(result, y, timed=timed),
            ]

        async def ideal():
            """With perfect overlap, the slowest stage sets the pace."""
            stages = pipeline(self.queue, *buffers[0], timed=True)
            await stages[-1]
            seconds = [stage.elapsed for stage in stages]
            return sum(seconds) + (count - 1) * max(seconds)

        def on(each):
            return lambda: aa.all_of(
                pipeline(q, *b)[-1] for q, b in zip(each, buffers, strict=True)
            )

        contenders = {"ours": on(queues), "one stream": on([self.queue] * count), "ideal": ideal}
        timings = await race(self.settings, contenders, count)
        check((buffers[-1][-1] == 4 * (self.settings.rounds + 1)).all(), "pipelines")
        yield timings.row("CUDA: upload, kernel, download", "one stream")
        yield timings.row("CUDA: upload, kernel, download", "ideal", share=0.9)

        pageable, x, longest = np.ones(4 * n), self.queue.empty(4 * n), 0.0

        async def upload():
            nonlocal longest
            began = time.perf_counter()
            task = self.queue.memcpy(x, pageable)
            longest = time.perf_counter() - began
            await task

        peer = self.theirs(lambda: self.cupy.asarray(pageable), 1)
        timings = await race(self.settings, {"ours": upload, "cupy.asarray": peer})
        check((await self.queue.to_host(x)).all(), "pageable upload")
        yield timings.row("CUDA: pageable upload", "cupy.asarray", within=1)
        yield Row(
            "CUDA: the loop's share of that upload", "", longest, None, longest, "amount", None
        )


async def rows_of(settings, kind, *parts):
    if len(aa.devices()) > 1:
        async with aa.Queue("cuda:0") as queue:
            bench = kind(settings, queue)
            for part in parts:
                async for row in part(bench):
                    yield row


def rows(settings):
    return rows_of(settings, Bench, Bench.kernels, Bench.transfers)
