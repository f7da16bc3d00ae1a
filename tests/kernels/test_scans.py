"""Running totals of what a kernel returns."""

import numpy as np
import pytest
from support import Boom, add

import asyncaccel as aa

SIZES = (0, 1, 2, 17, 255, 1792, 1793, 9001)


@aa.kernel
def element(i, x):
    return x[i]


async def scanned(queue, host, dtype=None, **options):
    out = queue.empty(len(host), dtype or host.dtype)
    assert (
        await queue.launch_scan(element, len(host), queue.to_device(host), out=out, **options)
        is out
    )
    return await queue.to_host(out)


@pytest.mark.parametrize(
    ("dtype", "op", "ufunc", "identity"),
    [
        (np.int64, aa.SUM, np.add, 0),
        (np.uint8, aa.SUM, np.add, 0),
        (np.float64, aa.SUM, np.add, 0),
        (np.complex64, aa.SUM, np.add, 0),
        (np.int32, aa.PROD, np.multiply, 1),
        (np.float16, aa.MAX, np.maximum, -np.inf),
        (np.int16, aa.MIN, np.minimum, 32767),
        (np.bool_, aa.MAX, np.maximum, False),
    ],
)
async def test_a_scan_matches_numpy(queue, dtype, op, ufunc, identity):
    rng, inclusive = np.random.default_rng(0), np.dtype(dtype).itemsize in (1, 8)
    for size in SIZES:
        # Whole numbers, whose sums are exact; odd, so that a product never becomes 0.
        host = (rng.integers(-999, 999, size) | 1) * (
            rng.random(size) < 0.01 if dtype is np.bool_ else 1
        )
        host = host.astype(dtype)
        steps = ufunc.accumulate(np.append(dtype(identity), host), dtype=dtype)
        found = await scanned(queue, host, op=op, inclusive=inclusive)
        np.testing.assert_array_equal(found, steps[1:] if inclusive else steps[:-1], strict=True)


async def test_a_scan_too_long_for_one_tile_in_each_block_of_a_gpu(queue):
    host = np.random.default_rng(4).integers(-999, 999, 1024 * 1792 + 1)
    np.testing.assert_array_equal(await scanned(queue, host), np.cumsum(host))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
async def test_rounding_never_makes_a_sum_of_weights_fall(queue, dtype):
    rng = np.random.default_rng(5)
    weights = (rng.random(30_001) * (rng.random(30_001) < 0.3)).astype(dtype)
    inclusive = await scanned(queue, weights)
    assert (np.diff(inclusive) >= 0).all()
    np.testing.assert_array_equal(
        (await scanned(queue, weights, inclusive=False))[1:], inclusive[:-1]
    )


async def test_a_sum_of_short_floats_is_rounded_only_when_it_is_stored(queue):
    host = np.array([-60000, *[1] * 5000, 60000, 60000], np.float16)
    np.testing.assert_array_equal(
        await scanned(queue, host), np.cumsum(host, dtype=float).astype("e")
    )


async def test_a_scan_computes_in_the_dtype_of_out(queue):
    flags = np.random.default_rng(1).random(3001) < 0.5
    np.testing.assert_array_equal(await scanned(queue, flags, np.uint32), np.cumsum(flags))
    assert (await scanned(queue, np.array([300, 50]), np.uint8, op=aa.MAX)).tolist() == [44, 50]


async def test_the_order_of_the_terms_is_kept(queue):
    host = np.arange(1, 9002) * (np.random.default_rng(2).random(9001) < 0.002)
    latest = aa.Op(lambda a, b: a if b == 0 else b, 0)
    np.testing.assert_array_equal(
        await scanned(queue, -host, op=latest), -np.maximum.accumulate(host)
    )
    np.testing.assert_array_equal(
        await scanned(queue, host, op=latest), np.maximum.accumulate(host)
    )


async def test_the_bits_are_the_same_on_every_run_and_for_any_number_of_threads(queue):
    host = np.random.default_rng(3).standard_normal(20_001)
    first = await scanned(queue, host)
    np.testing.assert_allclose(first, np.cumsum(host), atol=1e-10)
    options = {"threads": 5} if queue.device.kind == "cpu" else {}
    async with aa.Queue(queue.device, **options) as other:
        assert first.tobytes() == (await scanned(other, host)).tobytes()


async def test_a_scan_may_be_in_place_and_strided_and_runs_each_index_once(queue):
    @aa.kernel
    def counted(i, x, visits):
        aa.atomic_add(visits, i, 1)
        return x[i]

    x, visits = queue.full((5001, 2), 2), queue.zeros(5001, np.int32)
    queue.launch_scan(counted, 5001, x[::-1, 1], visits, out=x[::-1, 1], inclusive=False)
    expected = np.column_stack([np.full(5001, 2), 2 * np.arange(5001)[::-1]])
    np.testing.assert_array_equal(await queue.to_host(x), expected)
    assert (await queue.to_host(visits) == 1).all()


async def test_a_scheduler_orders_a_scan_and_a_replay_repeats_it(device):
    async with aa.Scheduler(device) as scheduler:
        x, out = scheduler.zeros(3000), scheduler.zeros(3000)
        await scheduler.compile(element, x, extent=3000, out=out, inclusive=True)
        with aa.check_races(), scheduler.record() as graph:
            scheduler.launch(add, 3000, x, 1.0)
            scheduler.launch_scan(element, 3000, x, out=out)
            scheduler.launch(add, 3000, out, 0.5)
        scheduler.replay(graph, 3)
        np.testing.assert_array_equal(await scheduler.to_host(out), 3 * np.arange(1, 3001) + 0.5)


async def test_tasks_may_stand_for_the_arrays_and_the_profile_shows_the_scan(queue):
    xp = queue.device.xp
    with aa.profile() as profile:
        x, out = queue.call(xp.ones, 5), queue.call(xp.empty, 5)
        result = await queue.to_host(queue.launch_scan(element, 5, x, out=out, name="offsets"))
    assert result.tolist() == [1, 2, 3, 4, 5]
    assert [event.name for event in profile.events].count("offsets") == 1


async def test_a_failure_in_the_kernel_fails_the_scan(queue):
    @aa.kernel
    def fails(i, x):
        if i == 4000:
            raise Boom("on purpose")
        return x[i]

    with pytest.raises(Boom):
        await queue.launch_scan(fails, 5000, queue.zeros(5000), out=queue.empty(5000))
    with pytest.raises(IndexError, match="4999"):
        await queue.launch_scan(element, 5000, queue.zeros(4999), out=queue.empty(5000))


async def test_mistakes_in_the_call_are_refused_at_once(queue):
    x = queue.zeros(4)
    await queue.launch_scan(element, 4, x, out=x)
    for n, options, error, message in [
        (3, {"out": x}, ValueError, r"shape \(4,\), but a scan .* gives \(3,\)"),
        (4, {"out": x.reshape(2, 2)}, ValueError, r"shape \(2, 2\)"),
        (4, {"out": queue.device.xp.broadcast_to(x[:1], 4)}, ValueError, "read-only|broadcast"),
        (4, {"out": None}, TypeError, "needs out="),
        (4, {"out": (x, x)}, TypeError, "one array"),
        (4, {"out": x, "op": aa.EXACT_SUM}, ValueError, "EXACT_SUM"),
        (4, {"out": x, "op": (aa.SUM,)}, TypeError, "one operator"),
        ((2, 2), {"out": x}, TypeError, "must be an int"),
        (-1, {"out": x}, ValueError, "negative"),
    ]:
        with pytest.raises(error, match=message):
            queue.launch_scan(element, n, x, **options)


@pytest.mark.parametrize(
    ("body", "dtype", "op", "error", "message"),
    [
        (lambda i: 0.5, int, aa.SUM, TypeError, "float64, which does not fit"),
        (lambda i: True, bool, aa.SUM, TypeError, "int64, which does not fit"),
        (lambda i: 1, np.int32, aa.Op(min, 2**40), ValueError, "cannot hold the identity"),
        (lambda i: (1, 2), int, aa.SUM, TypeError, "takes one value"),
        (lambda i: None, int, aa.SUM, aa.CompileError, "launch_scan needs a kernel that returns"),
    ],
)
async def test_values_that_out_cannot_hold_are_refused(queue, body, dtype, op, error, message):
    with pytest.raises(error, match=message):
        await queue.launch_scan(aa.kernel(body), 2, out=queue.empty(2, dtype), op=op)
