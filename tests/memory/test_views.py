"""Copies and fills on random views, compared with NumPy on the same bytes."""

from math import prod

import numpy as np
import pytest

import asyncaccel as aa

DTYPES = [
    *map(
        np.dtype,
        ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"],
    ),
    np.dtype([("a", "f8"), ("b", "i4"), ("c", "u4")]),
    np.dtype([("a", "u1"), ("b", "u1"), ("c", "u1")]),
    np.dtype([("tensor", "f4", (3, 25))]),
]
POOL_ITEMS = 4096
CASES = 40


class Memory:
    """A block of random bytes in some place, with a NumPy model of what it should hold."""

    def __init__(self, queue, place, dtype, random):
        self.queue, self.dtype = queue, dtype
        most = 2 if dtype.kind == "b" else 256
        self.model = random.integers(most, size=POOL_ITEMS * dtype.itemsize, dtype=np.uint8)
        if place == "pageable":
            self.real = self.model.copy()
        elif place == "pinned":
            self.real = queue.device.pinned(self.model.size, np.uint8)
            self.real[:] = self.model
        else:
            other = aa.devices()[-1] if place == "other device" else queue.device
            with aa.Queue(other) as owner:
                self.real = owner.to_device(self.model)

    def views(self, shape, random):
        """The same random view, of the real memory and of the model."""
        order = random.permutation(len(shape))
        steps = random.choice([1, 1, 1, -1, 2, -2], len(shape))
        padding = random.choice([0, 0, 1], len(shape))
        whole = [shape[a] * abs(steps[a]) + padding[a] for a in order]
        start = random.integers(8) * self.dtype.itemsize
        model = np.ndarray(whole, self.dtype, self.model, start).transpose(np.argsort(order))
        model = model[(*(slice(None, None, step) for step in steps), ...)]
        model = model[(*(slice(length) for length in shape), ...)]
        offset = model.ctypes.data - self.model.ctypes.data if model.size else 0
        if isinstance(self.real, np.ndarray):
            return np.ndarray(shape, self.dtype, self.real, offset, model.strides), model
        return type(self.real)(shape, self.dtype, self.real.data + offset, model.strides), model

    async def check(self):
        np.testing.assert_array_equal(await self.queue.to_host(self.real), self.model)


def random_shape(random):
    shape = tuple(random.choice([0, 1, 2, 3, 5], random.integers(5), p=[0.05, 0.15, 0.3, 0.3, 0.2]))
    return tuple(map(int, shape)) if prod(2 * n + 1 for n in shape) < 4000 else (7,)


def cases(seed):
    random = np.random.default_rng(seed)
    for number in range(CASES):
        yield random, DTYPES[number % len(DTYPES)], random_shape(random)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "places",
    [("device", each) for each in ("device", "pageable", "pinned", "other device")]
    + [("pageable", "pinned"), ("other device", "pageable")],
    ids="-".join,
)
async def test_a_copy_between_any_views_changes_what_numpy_would(queue, places, reverse):
    if queue.device.kind == "cpu":
        places = [place.replace("other ", "") for place in places]
    for random, dtype, shape in cases([len("".join(places)), reverse]):
        source, target = (
            Memory(queue, place, dtype, random) for place in places[:: 1 - 2 * reverse]
        )
        (src, src_model), (dst, dst_model) = (
            source.views(shape, random),
            target.views(shape, random),
        )
        queue.memcpy(dst, src)
        dst_model[...] = src_model
        await target.check()


@pytest.mark.parametrize("place", ["device", "pageable"])
async def test_an_overlapping_copy_reads_before_it_writes(queue, place):
    for random, dtype, shape in cases(1):
        memory = Memory(queue, place, dtype, random)
        (src, src_model), (dst, dst_model) = (
            memory.views(shape, random),
            memory.views(shape, random),
        )
        queue.memcpy(dst, src)
        dst_model[...] = src_model.copy()
        await memory.check()


@pytest.mark.parametrize("place", ["device", "pinned"])
async def test_fill_and_memset_spare_the_gaps_of_any_view(queue, place):
    for random, dtype, shape in cases(2):
        memory = Memory(queue, place, dtype, random)
        value = memory.model[: dtype.itemsize].view(dtype)[0].copy()
        view, model = memory.views(shape, random)
        queue.fill(view, value)
        model[...] = value
        view, model = memory.views(shape, random)
        queue.memset(view, 1)
        model[...] = np.ones(dtype.itemsize, np.uint8).view(dtype)[0]
        await memory.check()


async def test_to_host_gives_the_values_of_any_view(queue):
    for random, dtype, shape in cases(3):
        view, model = Memory(queue, "device", dtype, random).views(shape, random)
        result = await queue.to_host(view)
        assert (result.shape, result.dtype, result.tobytes()) == (shape, dtype, model.tobytes())
