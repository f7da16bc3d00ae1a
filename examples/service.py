"""An HTTP service that runs a small kernel pipeline for each request.

POST little-endian float64 samples to /smooth?passes=N. The answer is the signal after N passes of
a three-point average, scaled so that its largest magnitude is 1.

    python examples/service.py --port 8080
"""

import argparse
import asyncio

import numpy as np
from aiohttp import web

import asyncaccel as aa

MAX_BODY_BYTES = 8 << 20
MAX_PASSES = 1000
#: Work that a GPU has cannot be withdrawn, so an abandoned request wastes up to this many passes.
PASSES_IN_FLIGHT = 32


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


async def smooth(device, samples, passes):
    # When the request is cancelled, leaving the block withdraws the work that has not started and
    # waits for the rest. So the arrays are really free by the time that the slot is.
    async with aa.Queue(device) as queue:
        x, spare, peak = queue.to_device(samples), queue.empty_like(samples), queue.empty(1)
        for done in range(1, passes + 1):
            launched = queue.launch(average, x.size, x, spare)
            x, spare = spare, x
            if done % PASSES_IN_FLIGHT == 0:
                await launched
        queue.launch_reduce(magnitude, x.size, x, op=aa.MAX, out=peak)
        queue.launch(normalise, x.size, x, peak)
        return await queue.to_host(x)


class Service:
    """At most `slots` requests hold a body and arrays; `backlog` more may wait for a slot."""

    def __init__(self, device=None, *, slots=4, backlog=64, timeout=10.0):
        self.device = aa.device(device)
        self.timeout = timeout
        self.slots = asyncio.Semaphore(slots)
        self.capacity = slots + backlog
        self.admitted = 0

    def application(self):
        # aiohttp would otherwise let the handler run on after its client has gone.
        app = web.Application(
            client_max_size=MAX_BODY_BYTES, handler_args={"handler_cancellation": True}
        )
        app.on_startup.append(self.warm_up)
        app.add_routes([web.post("/smooth", self.handle)])
        return app

    async def warm_up(self, app):
        """Compile every kernel before the port opens, so that no request waits for a compiler."""
        await smooth(self.device, np.ones(4), passes=1)

    async def handle(self, request):
        passes = parse_passes(request.query.get("passes", "1"))
        if self.admitted >= self.capacity:
            raise web.HTTPServiceUnavailable(text="too many requests are waiting; try again later")
        self.admitted += 1
        try:
            async with asyncio.timeout(self.timeout), self.slots:
                samples = parse_samples(await request.read())
                result = await smooth(self.device, samples, passes)
                # Sent here, and not by returning it: a slow reader must keep its slot.
                response = web.Response(body=result.tobytes())
                await response.prepare(request)
                await response.write_eof()
                return response
        except TimeoutError:
            if request.writer.output_size:  # it is too late for another status
                request.transport.abort()
            raise web.HTTPGatewayTimeout(text=f"no result within {self.timeout} s") from None
        finally:
            self.admitted -= 1


def parse_passes(text):
    if not (text.isdecimal() and len(text) < 10 and int(text) <= MAX_PASSES):
        raise web.HTTPBadRequest(text=f"passes is {text!r}; give a number from 0 to {MAX_PASSES}")
    return int(text)


def parse_samples(body):
    if not body or len(body) % 8:
        raise web.HTTPBadRequest(text=f"the body has {len(body)} bytes; send float64 samples")
    return np.frombuffer(body, "<f8")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default a GPU if there is one")
    parser.add_argument("--slots", type=int, default=4, help="requests that compute at once")
    parser.add_argument("--timeout", type=float, default=10.0, help="seconds for each request")
    options = parser.parse_args()
    service = Service(options.device, slots=options.slots, timeout=options.timeout)
    web.run_app(service.application(), host="127.0.0.1", port=options.port)


if __name__ == "__main__":
    main()
