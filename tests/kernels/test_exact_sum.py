"""EXACT_SUM is correctly rounded, wherever and however the terms are added."""

import math
import sys
from fractions import Fraction

import numpy as np
import pytest

import asyncaccel as aa
from asyncaccel._kernel.exact import from_limbs, to_limbs

HUGE, TINY, INF, NAN = sys.float_info.max, 5e-324, math.inf, math.nan

CASES = [
    ([], 0.0),
    ([1e100, 1.0, -1e100], 1.0),
    ([1.0, -1.0, -0.0], 0.0),
    ([1.0, 2**-53], 1.0),
    ([1.0, 2**-53, TINY], 1 + 2**-52),
    ([1 + 2**-52, 2**-53], 1 + 2**-51),
    ([-1.0, 2**-54, TINY], -1 + 2**-53),
    ([TINY] * 3, 3 * TINY),
    ([2.0**-1022, -TINY], 2.0**-1022 - TINY),
    ([HUGE, HUGE, -HUGE], HUGE),
    ([HUGE, 2.0**969], HUGE),
    ([HUGE, 2.0**970], INF),
    ([-HUGE] * 3000, -INF),
    ([2 - 2**-52] * 20_000, math.fsum([2 - 2**-52] * 20_000)),
    ([INF, 1.0, INF], INF),
    ([HUGE, HUGE, -INF], -INF),
    ([INF, -INF], NAN),
    ([1.0, NAN, INF], NAN),
]


@aa.kernel
def element(i, x):
    return x[i]


async def exact_sums(queue, terms, **options):
    """The sum as rounded on the host, on the device, and from NumPy's limbs."""
    host = np.array(terms, float)
    x, out = queue.to_device(host), queue.empty(1)
    value = await queue.launch_reduce(element, host.size, x, op=aa.EXACT_SUM, **options)
    queue.launch_reduce(element, host.size, x, op=aa.EXACT_SUM, out=out, **options)
    return [value, (await queue.to_host(out))[0], from_limbs(to_limbs(host).sum(0), float)[()]]


async def test_ties_subnormals_overflow_and_special_values(queue):
    for terms, expected in CASES:
        sums = await exact_sums(queue, terms)
        assert [float(value).hex() for value in sums] == [expected.hex()] * 3, terms[:3]


async def test_random_terms_give_what_fsum_gives(queue):
    rng = np.random.default_rng(7)
    for _ in range(40):
        size = rng.integers(1, 2000)
        low, high = np.sort(rng.integers(-1080, 1000, 2))
        terms = np.ldexp(rng.uniform(-1, 1, size), rng.integers(low, high + 1, size))
        # Cancel the largest terms, so that the answer lies in the small ones.
        terms = rng.permutation([*terms, *-terms[np.argsort(-abs(terms))[: rng.integers(size)]]])
        options = {"grain": rng.choice([None, 100]), "block": rng.choice([None, 32])}
        assert await exact_sums(queue, terms, **options) == [math.fsum(terms)] * 3


async def test_a_float32_out_is_rounded_only_once(queue):
    terms = np.array([1, 2**-24, 2**-80], np.float32)  # By way of float64 this would be a tie.
    out = queue.empty(1, np.float32)
    queue.launch_reduce(element, 3, queue.to_device(terms), op=aa.EXACT_SUM, out=out)
    assert (await queue.to_host(out))[0] == np.float32(1 + 2**-23)
    assert from_limbs(to_limbs(terms).sum(0), np.float32) == np.float32(1 + 2**-23)


async def test_exact_and_plain_ops_share_one_pass(queue):
    @aa.kernel
    def terms(i, x):
        return x[i] > 0, x[i], -x[i]

    host = np.tile([1e30, 0.1, -1e30], 1000)
    ops = aa.MAX, aa.EXACT_SUM, aa.EXACT_SUM
    results = await queue.launch_reduce(terms, host.size, queue.to_device(host), op=ops)
    assert results == (True, math.fsum(host), -math.fsum(host))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int64, np.uint8])
def test_limbs_keep_every_value_and_shape(dtype):
    size = 6 * 50 * np.dtype(dtype).itemsize
    values = np.frombuffer(np.random.default_rng(8).bytes(size), dtype).reshape(6, 50)
    values = np.where(np.isnan(values), 0, values)
    np.testing.assert_array_equal(from_limbs(to_limbs(values), dtype), values, strict=True)


def test_limbs_of_many_ranks_add_as_integers():
    ranks = np.random.default_rng(9).standard_normal((50, 4)) * 10.0 ** np.arange(-25, 25)[:, None]
    expected = [float(sum(map(Fraction, column))) for column in ranks.T]
    assert from_limbs(sum(map(to_limbs, ranks)), float).tolist() == expected
