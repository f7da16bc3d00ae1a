"""An HTTP service that runs a small kernel pipeline for each request, on every GPU.

POST little-endian float64 samples to /smooth?passes=N. The answer is the signal after N passes of
a three-point average, scaled so that its largest magnitude is 1. It is 503 if too many requests are
waiting, and 504 past the deadline. Ctrl-C or SIGTERM finishes the requests that have arrived.

    python examples/service.py --port 8080
"""

import argparse
import asyncio

import numpy as np
from aiohttp import web

import asyncaccel as aa

MAX_BODY_BYTES = 8 << 20
MAX_PASSES = 1000


@aa.kernel
def average(i, source, target):
    last = source.size - 1
    target[i] = (source[max(i - 1, 0)] + source[i] + source[min(i + 1, last)]) / 3


@aa.kernel
def magnitude(i, x):
    return abs(x[i])


@aa.kernel
def normalise(i, x, peak):
    if peak[0] > 0:
        x[i] /= peak[0]


async def smooth(queue: aa.Queue, samples: np.ndarray, passes: int) -> np.ndarray:
    x, spare, peak = queue.to_device(samples), queue.empty_like(samples), queue.empty(1)
    for _ in range(passes):
        queue.launch(average, x.size, x, spare)
        x, spare = spare, x
    queue.launch_reduce(magnitude, x.size, x, op=aa.MAX, out=peak)
    queue.launch(normalise, x.size, x, peak)
    return await queue.to_host(x)


def application(pool: aa.Pool, timeout: float) -> web.Application:
    async def lifetime(app: web.Application):
        async with pool:
            # Compile every kernel before the port opens, so that no request waits for a compiler.
            await pool.each(lambda queue: smooth(queue, np.ones(4), passes=1))
            yield

    async def handle(request: web.Request) -> web.Response:
        passes = parse_passes(request.query.get("passes", "1"))
        try:
            async with asyncio.timeout(timeout):
                samples = parse_samples(await request.read())  # a slow client holds no queue
                async with pool.queue(reserve=2 * samples.nbytes) as queue:
                    result = await smooth(queue, samples, passes)
        except aa.Overloaded as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None
        except TimeoutError:
            raise web.HTTPGatewayTimeout(text=f"no result within {timeout} s") from None
        return web.Response(body=result.data.cast("B"))

    # aiohttp would otherwise let the handler run on after its client has gone.
    options = {"handler_cancellation": True}
    app = web.Application(client_max_size=MAX_BODY_BYTES, handler_args=options)
    app.cleanup_ctx.append(lifetime)
    app.add_routes([web.post("/smooth", handle)])
    return app


def parse_passes(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and int(text) <= MAX_PASSES):
        raise web.HTTPBadRequest(text=f"passes is {text!r}; give a number from 0 to {MAX_PASSES}")
    return int(text)


def parse_samples(body: bytes) -> np.ndarray:
    if not body or len(body) % 8:
        raise web.HTTPBadRequest(text=f"the body has {len(body)} bytes; send float64 samples")
    return np.frombuffer(body, "<f8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default all GPUs, or the CPU")
    parser.add_argument("--slots", type=int, default=4, help="requests at once on each device")
    parser.add_argument("--timeout", type=float, default=10.0, help="seconds for each request")
    options = parser.parse_args()
    pool = aa.Pool(options.device, queues=options.slots, memory=64 << 20, max_waiting=64)
    app = application(pool, options.timeout)
    web.run_app(app, host="127.0.0.1", port=options.port, shutdown_timeout=options.timeout + 1)


if __name__ == "__main__":
    main()
