"""Scans, reductions along an axis and random numbers on the CPU, beside NumPy's own."""

from functools import partial

import numpy as np

import asyncaccel as aa

from .harness import check, race


@aa.kernel
def element(index, x):
    return x[index]


@aa.kernel
def draw(i, seed, x):
    x[i] = aa.random.normal(seed, i)


async def compared(settings, work, peer, ours, theirs, out):
    """Both write into `out`, so that neither pays for new pages."""
    expected = theirs().copy()
    out[...] = 0
    await ours()
    check(np.allclose(out, expected), work)
    return (await race(settings, {"ours": ours, peer: theirs})).row(work, peer, within=1)


async def rows(settings):
    n, rng = settings.size(10**7, 10**4), np.random.default_rng(0)
    async with aa.Queue("cpu") as queue:
        for x in (rng.random(n), rng.integers(0, 100, n)):
            out = np.empty_like(x)
            ours = partial(queue.launch_scan, element, n, x, out=out)
            theirs = partial(np.cumsum, x, out=out)
            yield await compared(settings, f"scan, {x.dtype}", "np.cumsum", ours, theirs, out)

        for columns in (4, 100, settings.size(4000, 200), n // 4):
            x = rng.random((n // columns, columns))
            for axis in (0, 1):
                out, work = np.empty(x.shape[1 - axis]), f"{len(x):,} x {columns:,}, axis {axis}"
                ours = partial(queue.launch_reduce, element, x.shape, x, axis=axis, out=out)
                theirs = partial(np.sum, x, axis, out=out)
                yield await compared(settings, f"sum of {work}", "np.sum", ours, theirs, out)

        x, peer = np.empty(n), "Generator.standard_normal"
        contenders = {
            "ours": partial(queue.launch, draw, n, 1, x),
            peer: partial(rng.standard_normal, out=x),
        }
        await contenders["ours"]()
        check(x[-1] == aa.random.normal(1, n - 1) and abs(x.var() - 1) < 0.1, "normal")
        yield (await race(settings, contenders)).row("aa.random.normal", peer, within=1)
