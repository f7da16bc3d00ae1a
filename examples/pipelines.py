"""Upload, kernel, download pipelines that overlap under `asyncio.gather`.

python examples/pipelines.py [--pipelines N] [--size N]
"""

import argparse
import asyncio
import math

import numpy as np

import asyncaccel as aa


@aa.kernel
def soften(i, strength, x, y):
    y[i] = math.tanh(strength * x[i])


async def pipeline(data, strength):
    # Each pipeline has its own queue, so one's copies can overlap another's kernel.
    async with aa.Queue() as queue:
        x, y = queue.to_device(data), queue.empty_like(data)
        queue.launch(soften, data.size, strength, x, y)
        return await queue.to_host(y)


async def main(pipelines, size):
    batches = np.random.default_rng(0).normal(size=(pipelines, size))
    results = await asyncio.gather(*(pipeline(batch, 0.5) for batch in batches))
    for batch, result in zip(batches, results, strict=True):
        np.testing.assert_allclose(result, np.tanh(0.5 * batch), rtol=1e-12)
    print(f"{len(results)} pipelines of {size} elements on {aa.device()} match NumPy")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pipelines", type=int, default=8)
    parser.add_argument("--size", type=int, default=100_000)
    asyncio.run(main(**vars(parser.parse_args())))
