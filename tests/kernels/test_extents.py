"""Each index of an extent runs exactly once."""

import itertools

import numpy as np
import pytest

import asyncaccel as aa
from asyncaccel.testing import held


@aa.kernel
def count(index, visits):
    aa.atomic_add(visits, index, 1)


async def visits_of(queue, extent, shape, **options):
    visits = queue.zeros(shape, np.int32)
    queue.launch(count, extent, visits, **options)
    return await queue.to_host(visits)


def expected_visits(indices, shape):
    visits = np.zeros(shape, np.int32)
    for index in indices:
        visits[index] += 1
    return visits


@pytest.mark.parametrize(
    ("extent", "indices"),
    [
        (1, range(1)),
        (1000, range(1000)),
        (np.int16(7), range(7)),
        (range(3, 900), range(3, 900)),
        (range(-20, 20), range(-20, 20)),
        (range(990, 2, -7), range(990, 2, -7)),
        (range(5, 5), ()),
        (slice(2, 6), range(2, 6)),
        (slice(2, 60, 5), range(2, 60, 5)),
        (aa.Indices([5, 999, 5, -1]), [5, 999, 5, -1]),
        (aa.Indices([]), ()),
    ],
    ids=str,
)
async def test_one_axis(queue, extent, indices):
    np.testing.assert_array_equal(
        await visits_of(queue, extent, 1000), expected_visits(indices, 1000)
    )


@pytest.mark.parametrize("steps", [(1,), (1, 1), (2, -1), (1, 1, 1)], ids=str)
async def test_random_boxes_with_any_grain_and_block(queue, steps):
    rng = np.random.default_rng(3)
    shape = (24,) * len(steps)
    for _ in range(15):
        bounds = np.sort(rng.integers(0, 25, (len(steps), 2))).tolist()
        box = tuple(range(*pair)[::step] for pair, step in zip(bounds, steps, strict=True))
        options = {"grain": rng.choice([None, 1, 7, 10**6]), "block": rng.choice([None, 1, 96])}
        np.testing.assert_array_equal(
            await visits_of(queue, box, shape, **options),
            expected_visits(itertools.product(*box), shape),
        )


async def test_listed_tuples_give_tuple_indices(queue):
    ids = np.array([[0, 1], [2, 0], [0, 1]])
    extent = aa.Indices(ids)
    ids[:] = 0
    assert len(extent) == 3
    assert (await visits_of(queue, extent, (3, 2))).tolist() == [[0, 2], [0, 0], [1, 0]]


async def test_one_thread_runs_indices_in_order_with_the_last_axis_fastest():
    @aa.kernel
    def stamp(index, clock, order):
        order[index] = clock[0]
        clock[0] += 1

    order = np.zeros((5, 7, 300), np.int64)
    async with aa.Queue("cpu", threads=1) as queue:
        await queue.launch(stamp, order.shape, np.zeros(1, np.int64), order)
    np.testing.assert_array_equal(order.ravel(), np.arange(order.size))


@aa.kernel
def itself(i):
    return i


async def test_indices_do_not_stop_at_32_bits(queue):
    across = range(2**31 - 500, 2**31 + 500)
    assert await queue.launch_reduce(itself, across) == sum(across)
    assert await queue.launch_reduce(itself, aa.Indices([2**40, -1])) == 2**40 - 1


async def test_the_cpu_runs_more_than_2_to_the_31_indices():
    size = 2**31 + 5
    async with aa.Queue("cpu") as queue:
        assert await queue.launch_reduce(itself, size) == size * (size - 1) // 2


@pytest.mark.parametrize("extent", [0, (4, 0)], ids=str)
async def test_an_empty_extent_runs_nothing_but_keeps_its_place(queue, extent):
    visits = queue.zeros((4,) * np.size(extent), np.int32)
    await queue.compile(count, visits, extent=extent)
    with held(queue):
        nothing = queue.launch(count, extent, visits)
        assert not nothing.done()
    await nothing
    assert not (await queue.to_host(visits)).any()


@pytest.mark.parametrize(
    ("extent", "error", "message"),
    [
        (-1, ValueError, "negative"),
        ((3, -1), ValueError, "negative"),
        ((), ValueError, "at least one axis"),
        (slice(None, 4), ValueError, "both bounds"),
        (slice(1, -1), ValueError, "both bounds"),
        (2**62, ValueError, "too large"),
        ((2**31, 2**31), ValueError, "limit"),
        (2.0, TypeError, "not float"),
        (np.arange(3), TypeError, "aa.Indices"),
    ],
    ids=str,
)
def test_a_bad_extent_raises_at_the_call(queue, extent, error, message):
    with pytest.raises(error, match=message):
        queue.launch(count, extent, queue.zeros(4, np.int32))


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [([1.0], TypeError, "integers"), ([True], TypeError, "flatnonzero"), (3, ValueError, "shape")],
)
def test_indices_must_be_a_list_of_integers(ids, error, message):
    with pytest.raises(error, match=message):
        aa.Indices(ids)
