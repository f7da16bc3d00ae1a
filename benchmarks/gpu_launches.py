"""What a launch on a GPU costs, beside CuPy and numba-cuda."""

import ctypes

from .gpu import Bench, rows_of
from .harness import race
from .overhead import axpy, empty
from .pipelined import product


class Launches(Bench):
    async def awaiting(self):
        count, kernel, stream = self.settings.size(1000, 3), self.raw("empty"), self.stream

        async def ours():
            for _ in range(count):
                await self.queue.launch(empty, 1)

        def synchronize():
            for _ in range(count):
                kernel((1,), (1,), (), stream=stream)
                stream.synchronize()

        async def async_done():
            for _ in range(count):
                kernel((1,), (1,), (), stream=stream)
                await numba_stream.async_done()

        from numba import cuda

        numba_stream = cuda.external_stream(stream.ptr)
        numba_stream.handle = ctypes.c_void_p(stream.ptr)  # what async_done expects in 0.30.4
        contenders = {"ours": ours, "CuPy, synchronize": synchronize, "async_done": async_done}
        timings = await race(self.settings, contenders, count)
        yield timings.row("CUDA: launch and await", "CuPy, synchronize", within=1.3)
        yield timings.row("CUDA: launch and await", "async_done", faster=3)

    async def launching(self):
        count, queue, kernel = self.settings.size(300, 3), self.queue, self.raw("axpy")
        x, y = queue.full(1, 1.0), queue.zeros(1)
        event = self.cupy.cuda.Event(disable_timing=True)
        await queue.marker()

        def launch_and_record():
            kernel((1,), (1,), (1, 2.0, x, y))
            event.record()

        others = {
            "reduction": lambda: queue.launch_reduce(product, 1, 2.0, x, x),
            "fill": lambda: queue.fill(y, 0),
            "copy": lambda: queue.memcpy(y, x),
        }
        contenders = {
            "ours": self.ours(lambda: queue.launch(axpy, 1, 2.0, x, y), count),
            "RawKernel": self.ours(lambda: queue.launch(kernel, 1, 1, 2.0, x, y, block=1), count),
            **{name: self.ours(submit, count) for name, submit in others.items()},
            "CuPy launch and record": self.theirs(launch_and_record, count),
        }
        timings = await race(self.settings, contenders, count)
        yield timings.row("CUDA: pipelined launch", "CuPy launch and record", within=1)
        work = "CUDA: pipelined launch of a RawKernel"
        yield timings.row(work, "CuPy launch and record", ours="RawKernel", within=1)
        for name in others:
            yield timings.row(f"CUDA: pipelined {name}", "CuPy launch and record", ours=name)

        with queue.record() as graph:
            for _ in range(100):
                queue.launch(axpy, 1, 2.0, x, y)
        self.stream.begin_capture()
        for _ in range(100):
            kernel((1,), (1,), (1, 2.0, x, y), stream=self.stream)
        captured, count = self.stream.end_capture(), self.settings.size(20, 1)
        contenders = {
            "ours": self.ours(lambda: queue.replay(graph), count),
            "a CuPy graph": self.theirs(captured.launch, count),
        }
        timings = await race(self.settings, contenders, count)
        yield timings.row("CUDA: replay of 100 kernels", "a CuPy graph", within=1.1)


def rows(settings):
    # A peer of `awaiting` rests on numba-cuda's internals, so it goes last in case they change.
    return rows_of(settings, Launches, Launches.launching, Launches.awaiting)
