"""Migration against NumPy's masks, on every layout of ranks."""

import numpy as np
import pytest
from layouts import PLAIN, on_layouts
from numpy.testing import assert_array_equal

import asyncaccel as aa
from asyncaccel._comm.collectives.migration import _sort
from asyncaccel.testing import held

RECORD = np.dtype([("id", "i2"), ("position", "f8", (3,))], align=True)
ROWS = [((), "f8"), ((3,), "f4"), ((2, 3), "u1"), ((0,), "i8"), ((), "c16"), ((2,), RECORD)]


def numbers(rng, shape, dtype):
    values = rng.integers(0, 200, shape)
    if dtype is not RECORD:
        return values.astype(dtype)
    records = np.zeros(shape, dtype)
    records["id"], records["position"] = values, values[..., None] / 2
    return records


def strided(queue, values):
    """The same values, backwards in every third row of a larger array."""
    view = queue.empty((3 * len(values), *values.shape[1:]), values.dtype)[::-3]
    queue.memcpy(view, values)
    return view


def arrivals(rank, destinations, arrays):
    """From the destinations and one array of every rank."""
    return np.concatenate([a[d == rank] for d, a in zip(destinations, arrays, strict=True)])


@on_layouts
async def test_rows_arrive_by_source_rank_and_then_by_row(comm, queue):
    rng = np.random.default_rng(comm.size)
    for case, index_type in enumerate(["i8", "i4", "u1", "i1", "u8", "i2"]):
        lengths = rng.choice([0, 1, 7, 33], comm.size) * (case > 0)
        lengths[-1] += 30_001 * (case % 2)  # enough to be sorted and picked off the loop
        lowest = -3 if index_type[0] == "i" else 0
        destinations = [rng.integers(lowest, comm.size, n).astype(index_type) for n in lengths]
        kinds = [ROWS[case], *(ROWS[k] for k in rng.integers(len(ROWS), size=case % 3))]
        arrays = [[numbers(rng, (n, *row), dtype) for n in lengths] for row, dtype in kinds]
        own = [each[comm.rank] for each in (destinations, *arrays)]
        on_device = [strided(queue, a) if rng.integers(2) else queue.to_device(a) for a in own]
        results = await comm.migrate(*on_device, queue=queue)
        assert type(results) is tuple
        for result, sent in zip(results, arrays, strict=True):
            assert isinstance(result, queue.device.xp.ndarray)
            expected = arrivals(comm.rank, destinations, sent)
            assert_array_equal(await queue.to_host(result), expected, strict=True)


@on_layouts(only=["1x1", "1x4", "2x1"])
async def test_each_rank_gets_new_arrays_on_its_own_side(comm, queue):
    right, values = (comm.rank + 1) % comm.size, np.arange(6).reshape(2, 3).T + 10 * comm.rank
    x = values if comm.rank % 2 else queue.to_device(values)
    (result,) = await comm.migrate([right, -(2**40), right], x, queue=queue)
    assert type(result) is type(x)
    left = (comm.rank - 1) % comm.size
    assert result.tolist() == [[10 * left, 10 * left + 3], [10 * left + 2, 10 * left + 5]]

    (kept,) = await comm.migrate([comm.rank] * 3, values)
    assert_array_equal(kept, values)
    assert not np.shares_memory(kept, values)
    assert (await comm.migrate([], values[:0]))[0].shape == (0, 2)


@on_layouts(only=["2x3"], backends=["cpu"])
async def test_ranks_of_a_split_may_be_in_any_order(comm, queue):
    mixed = await comm.split(0, comm.rank % 3)
    (sources,) = await mixed.migrate(np.arange(6)[::-1], np.full(6, mixed.rank))
    assert sources.tolist() == list(range(6))


@pytest.mark.parametrize("ranks", [127, 128, 129, 256, 32_768, 32_769])
def test_narrowed_destinations_keep_their_ranks(ranks):
    order, counts = _sort(np.array([ranks - 1, -256, 0, -(2**32), ranks - 1, 1]), ranks)
    assert (order.tolist(), counts) == ([2, 5, 0, 4], [1, 1] + [0] * (ranks - 3) + [2])


@on_layouts(only=["1x1", "2x1"])
async def test_a_scheduler_orders_it_among_the_tasks_that_use_its_arrays(comm, queue):
    async with aa.Scheduler(queue.device) as scheduler:
        destinations, x = scheduler.full(5, -1, int), scheduler.zeros(5)
        with aa.profile() as profile:
            with held(scheduler):
                scheduler.fill(destinations[:3], comm.size - 1 - comm.rank)
                scheduler.fill(x, comm.rank + 1.0)
                task = comm.migrate(destinations, x, queue=scheduler, name="move", timed=True)
                scheduler.fill(x, 0.0)
                scheduler.fill(destinations, -1)
            (result,) = await task
        assert (await scheduler.to_host(result)).tolist() == [comm.size - comm.rank] * 3
    assert profile.stats["move"].nbytes == x.nbytes


@on_layouts(only=["1x1"])
async def test_races_and_recordings_are_refused(comm, queue):
    destinations, x = queue.zeros(5, int), queue.zeros(5)
    await queue.drain()
    for written in (destinations, x):
        with aa.check_races():
            filling = queue.fill(written, 0)
            with pytest.raises(aa.RaceError, match="migrate"):
                comm.migrate(destinations, x, after=())
            await comm.migrate(destinations, x, after=filling)
    with pytest.raises(aa.Error, match="migrate cannot be replayed"), queue.record():
        comm.migrate(destinations, x, queue=queue)


@on_layouts
async def test_one_ranks_mistake_raises_on_every_rank_and_leaves_the_comm_whole(comm, queue):
    last, x, zeros = comm.size - 1, queue.zeros(3), queue.zeros(3, int)
    too_far = queue.to_device(np.array([0, comm.size, 0]))
    mistakes = [
        (ValueError, rf"destinations\[1\] is {comm.size}, and the ranks are 0 to", (too_far, x)),
        (ValueError, f"is {2**64 - 1}", (np.array([0, 0, 2**64 - 1], np.uint64), x)),
        (ValueError, "is 256", ([0, 0, 256], x)),
        (ValueError, r"shape \(3,\), and an array has shape \(2,\)", (zeros, x, x[:2])),
        (ValueError, r"an array has shape \(\)", (zeros, x[0, ...])),
        (ValueError, r"destinations has shape \(3, 1\)", (zeros[:, None], x)),
        (TypeError, "dtype float64; give each row's rank as an integer", (x, x)),
        (TypeError, "dtype bool", ([True] * 3, x)),
        (TypeError, "destinations must be an array, not int", (0, x)),
        (TypeError, "must be an array, not list", (zeros, [x])),
        (TypeError, "object", (zeros, np.zeros(3, object))),
        (TypeError, "nothing to send", (zeros,)),
    ]
    if queue.device.kind == "cuda":
        mistakes.append((TypeError, "and the host", (zeros, x, np.zeros(3))))
    await queue.drain()
    for kind, message, wrong in mistakes:
        with pytest.raises(kind, match=f"migrate on rank {last}: .*{message}"):
            await comm.migrate(*(wrong if comm.rank == last else (zeros, x)), after=())
    (result,) = await comm.migrate(zeros, x, queue=queue)
    assert len(result) == (0 if comm.rank else 3 * comm.size)


@on_layouts(only=["1x4", "3x1", "2x3", PLAIN], backends=["cpu"])
async def test_ranks_that_disagree_about_the_arrays_all_raise(comm, queue):
    x = np.zeros((2, 3))
    for others in ([x], [x, x, x], [x, x.astype("i8")], [x, x[:, :2]], [x, x.reshape(2, 3, 1)]):
        with pytest.raises(aa.CommError, match=r"disagree.*migrate with rows of float64\[3\], "):
            await comm.migrate([0, 1], *(others if comm.rank == 1 else [x, x]))
    with pytest.raises(aa.CommError, match="disagree"):
        await comm.migrate([0, 1], *[x] * 40, x.astype("i8" if comm.rank else "f8"))
    assert await comm.allreduce(1) == comm.size
