"""Random numbers that depend only on their seed, index and draw."""

import math

import numpy as np
import pytest

import asyncaccel as aa
from asyncaccel.random import normal

#: Random123's known answers for Philox4x32-10: the counter, the key and the output, in words.
KNOWN_ANSWERS = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344",
        "a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]


def pairs(words):
    return np.array([int(word, 16) for word in words.split()], "<u4").view("<u8").tolist()


@aa.kernel
def draw_all(i, inputs, integers, floats):
    seed, index, draw = inputs[i, 0], inputs[i, 1], inputs[i, 2]
    integers[i] = aa.random.bits(seed, index, draw)
    floats[i, 0] = aa.random.uniform(seed, index, draw=draw)
    floats[i, 1] = normal(seed, index, draw)


async def drawn(queue, inputs):
    integers, floats = queue.empty(len(inputs), np.uint64), queue.empty((len(inputs), 2))
    queue.launch(draw_all, len(inputs), queue.to_device(inputs), integers, floats)
    integers, floats = await aa.all_of([queue.to_host(integers), queue.to_host(floats)])
    return list(zip(integers.tolist(), *floats.T.tolist(), strict=True))


def in_python(*arguments):
    return tuple(f(*arguments) for f in (aa.random.bits, aa.random.uniform, aa.random.normal))


@pytest.mark.parametrize(("counter", "key", "output"), KNOWN_ANSWERS, ids=["zeros", "ones", "pi"])
async def test_the_known_answers_of_random123(queue, counter, key, output):
    arguments, (first, second) = pairs(key) + pairs(counter), pairs(output)
    u, v = (first >> 11) / 2**53, (second >> 11) / 2**53
    gaussian = math.sqrt(-2 * math.log(1 - u)) * math.cos(2 * math.pi * v)
    expected = first, u, pytest.approx(gaussian, rel=1e-15, abs=0)
    assert in_python(*arguments) == expected
    assert await drawn(queue, np.array([arguments], np.uint64)) == [expected]


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.int32, np.uint8])
async def test_a_kernel_gives_the_very_bits_of_plain_python(queue, dtype):
    limits = np.iinfo(dtype)
    inputs = np.random.default_rng(0).integers(limits.min, limits.max, (301, 3), dtype)
    assert await drawn(queue, inputs) == [in_python(*row) for row in inputs]


def test_the_logarithm_and_the_cosine_are_right_to_the_last_bits():
    from asyncaccel._kernel.random import _cos, _log

    rng = np.random.default_rng(1)
    for x in [1.0, 1 - 2**-53, 2**-53, *rng.random(500), *2 ** (-53 * rng.random(500))]:
        assert _log(x) == pytest.approx(np.log(x), rel=1e-15, abs=0)
    for x in 2 * math.pi * np.append(rng.random(1000), np.arange(9) / 8):
        assert _cos(x) == pytest.approx(np.cos(x), rel=1e-15, abs=0)


async def test_the_moments_are_those_of_the_distributions(queue):
    @aa.kernel
    def moments(i):
        u, z = aa.random.uniform(7, i), aa.random.normal(7, i, 1)
        return u, u * u, z, z * z, z**4, u * z

    means = np.array(await queue.launch_reduce(moments, 20_001)) / 20_001
    errors = np.array([0.29, 0.3, 1, 1.42, 9.8, 0.58]) / math.sqrt(20_001)
    assert (abs(means - [1 / 2, 1 / 3, 0, 1, 3, 0]) < 4 * errors).all()


async def test_only_integers_of_64_bits_are_taken(queue):
    with pytest.raises(aa.CompileError, match=r"takes integers, not .*float64"):
        await queue.launch(aa.kernel(lambda i: aa.random.uniform(0.5, i)), 1)
    with pytest.raises(aa.CompileError, match=r"i \* n \+ j"):
        await queue.launch(aa.kernel(lambda index: aa.random.normal(1, index)), (1, 1))
    with pytest.raises(TypeError, match="'float'"):
        aa.random.bits(0.5, 0)
    with pytest.raises(ValueError, match="64 bits"):
        aa.random.normal(2**64, 0)
