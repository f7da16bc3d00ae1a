"""Combining what a kernel returns along one axis of its extent."""

import math

import numpy as np
import pytest
from support import add

import asyncaccel as aa

SHAPES = {
    1: [(0,), (1,), (5003,)],
    2: [(0, 3), (3, 0), (1, 1), (7, 5), (3, 4099), (4099, 3), (130, 67), (2, 2500)],
    3: [(2, 0, 3), (5, 3, 7), (3, 700, 2), (40, 2, 33)],
}


@aa.kernel
def element(index, x):
    return x[index]


@aa.kernel
def twice(index, x):
    return x[index], np.int32(x[index])


def without(shape, axis):
    return tuple(np.delete(shape, axis).tolist())


async def reduced(queue, host, axis, dtype=float, **options):
    out, x = queue.empty(without(host.shape, axis), dtype), queue.to_device(host)
    assert await queue.launch_reduce(element, host.shape, x, axis=axis, out=out, **options) is out
    return await queue.to_host(out)


@pytest.mark.parametrize(("ndim", "axis"), [(1, 0), (2, 0), (2, -1), (3, 0), (3, 1), (3, 2)])
async def test_a_reduction_along_any_axis_matches_numpy(queue, ndim, axis):
    rng = np.random.default_rng(0)
    for shape in SHAPES[ndim]:
        host, kept = rng.integers(-999, 999, shape).astype(float), without(shape, axis)
        outs, ops = (queue.empty(kept), queue.empty(kept, np.int32)), (aa.SUM, aa.MAX)
        x = queue.to_device(host)
        assert await queue.launch_reduce(twice, shape, x, op=ops, axis=axis, out=outs) is outs
        np.testing.assert_array_equal(await queue.to_host(outs[0]), host.sum(axis))
        np.testing.assert_array_equal(
            await queue.to_host(outs[1]), host.max(axis, initial=-(2**31))
        )


@pytest.mark.parametrize("axis", [0, 1])
async def test_any_block_and_grain_give_the_same_sums(queue, axis):
    host = np.random.default_rng(1).integers(-999, 999, (301, 270)).astype(float)
    for options in ({"block": 1, "grain": 10**9}, {"block": 100, "grain": 3}, {"block": 1024}):
        np.testing.assert_array_equal(await reduced(queue, host, axis, **options), host.sum(axis))


@pytest.mark.parametrize("axis", [0, 1])
async def test_exact_sums_are_exact(queue, axis):
    rng = np.random.default_rng(2)
    for shape in [(3, 0), (35, 5), (2, 9001)]:
        host = rng.standard_normal(shape) * 10.0 ** rng.integers(-200, 200, shape)
        found = await reduced(queue, host if axis else host.T.copy(), axis, op=aa.EXACT_SUM)
        assert found.tolist() == list(map(math.fsum, host))


async def test_the_bits_are_the_same_on_every_run_and_for_any_number_of_threads(queue):
    host = np.random.default_rng(3).standard_normal((3001, 5))
    first = await reduced(queue, host, 0)
    options = {"threads": 5} if queue.device.kind == "cpu" else {}
    async with aa.Queue(queue.device, **options) as other:
        assert first.tobytes() == (await reduced(other, host, 0)).tobytes()


async def test_pooling_over_ranges_into_a_strided_half_precision_view(queue):
    @aa.kernel
    def window(index, x):
        i, j, k = index
        return x[i + k // 2, j + k % 2]

    host = np.random.default_rng(4).integers(-99, 99, (9, 12)).astype(np.float16)
    host[3, 4] = np.nan
    out, extent = queue.zeros((6, 8), np.float16), (range(1, 9, 2), range(10, -1, -2), 4)
    queue.launch_reduce(window, extent, queue.to_device(host), op=aa.MAX, axis=2, out=out.T[::2])
    expected = np.zeros((6, 8), np.float16)
    expected.T[::2] = host[1:].reshape(4, 2, 6, 2).max((1, 3))[:, ::-1]
    np.testing.assert_array_equal(await queue.to_host(out), expected)


@pytest.mark.parametrize("axis", [0, 1])
async def test_a_guarded_stencil_with_an_op_of_its_own_and_a_scalar_in_an_array(queue, axis):
    @aa.kernel
    def slope(index, x, scale):
        i, j = index
        return scale[0] * (x[i, j] - x[i, j - 1]) if j else 0j

    host = np.random.default_rng(5).random((90, 70))
    out, norm = queue.empty(host.shape[1 - axis], complex), aa.Op(lambda a, b: a + b + a * b, 0)
    arguments = queue.to_device(host), queue.full(1, 0.1j)
    queue.launch_reduce(slope, host.shape, *arguments, op=norm, axis=axis, out=out)
    expected = np.prod(1 + 0.1j * np.diff(host, prepend=host[:, :1]), axis) - 1
    np.testing.assert_allclose(await queue.to_host(out), expected, atol=1e-12)


async def test_a_scheduler_orders_all_outs_and_a_replay_repeats_them(device):
    async with aa.Scheduler(device) as scheduler:
        x, shape = scheduler.zeros(9000), (3000, 3)
        sums, tops = outs = scheduler.zeros(3), scheduler.zeros(3, np.int32)
        options = {"op": (aa.SUM, aa.MAX), "axis": 0, "out": outs}
        await scheduler.compile(twice, x.reshape(shape), extent=shape, **options)
        with scheduler.record() as graph:
            scheduler.launch(add, 9000, x, 1.0)
            scheduler.launch_reduce(twice, shape, x.reshape(shape), **options)
            scheduler.launch(add, 3, tops, 10)
        scheduler.replay(graph, 2)
        results = await aa.all_of([scheduler.to_host(sums), scheduler.to_host(tops)])
        assert [each.tolist() for each in results] == [[6000] * 3, [12] * 3]


async def test_the_race_checker_sees_every_out(device):
    async with aa.Queue(device) as first, aa.Queue(device) as second:
        x, outs = first.zeros((2, 2)), (first.zeros(2), first.zeros(2, np.int32))
        await first.drain()
        with aa.check_races():
            first.launch_reduce(twice, (2, 2), x, op=(aa.SUM, aa.MAX), axis=0, out=outs)
            with pytest.raises(aa.RaceError):
                await second.fill(outs[1], 1)


async def test_a_task_may_stand_for_one_of_the_outs(queue):
    x, outs = (
        queue.full((2, 3), 2.0),
        (queue.call(queue.device.xp.empty, 3), queue.empty(3, np.int32)),
    )
    results = await queue.launch_reduce(twice, (2, 3), x, op=(aa.SUM, aa.MAX), axis=0, out=outs)
    assert [(await queue.to_host(each)).tolist() for each in results] == [[4] * 3, [2] * 3]


async def test_mistakes_are_refused(queue):
    x, out = queue.zeros((4, 4)), queue.zeros(4)
    await queue.launch_reduce(element, (4, 4), x, axis=0, out=out)
    for extent, options, error, message in [
        ((4, 3), {"axis": 0, "out": out}, ValueError, r"shape \(4,\), but .* gives \(3,\)"),
        ((4, 4), {"axis": 2, "out": out}, ValueError, "out of range"),
        ((4, 4), {"axis": (0, 1), "out": out}, TypeError, "axis must be an int"),
        ((4, 4), {"axis": 0}, TypeError, "needs out="),
        ((4, 4), {"axis": 0, "out": out, "comm": object()}, TypeError, "cannot go with comm="),
        (4, {"axis": 0, "out": out}, TypeError, "tuple extent"),
        ((4, 4), {"axis": 0, "out": (out, out)}, ValueError, "1 value.* 2 array"),
        ((4, 4), {"axis": 0, "out": ()}, ValueError, "1 value.* 0 array"),
        ((4, 4), {"axis": 0, "out": queue.zeros(4, int)}, TypeError, "does not fit"),
        ((5, 4), {"axis": 0, "out": out}, IndexError, "4"),
    ]:
        with pytest.raises(error, match=message):
            await queue.launch_reduce(element, extent, x, **options)
