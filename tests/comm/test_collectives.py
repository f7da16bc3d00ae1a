"""Collectives against NumPy, on every layout of ranks."""

import asyncio
import gc
import math
import weakref
from contextlib import asynccontextmanager
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
from layouts import LAYOUTS, PLAIN, on_layouts
from numpy.testing import assert_array_equal

import asyncaccel as aa
from asyncaccel import _native
from asyncaccel._comm import library
from asyncaccel.testing import held

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
RECORD = np.dtype([("id", "i2"), ("position", "f8", (3,))], align=True)
UFUNCS = {aa.SUM: np.add, aa.PROD: np.multiply, aa.MIN: np.minimum, aa.MAX: np.maximum}
XOR = aa.Op(lambda a, b: a ^ b, 0)


@aa.kernel
def element(i, x):
    return x[i]


@aa.kernel
def three_ways(i, x):
    return x[i], x[i], 1


def sample(rank, shape, dtype="f8"):
    """Small whole numbers, so that sums and products are exact in any order."""
    values = np.random.default_rng(rank).integers(-3, 4, shape)
    if np.dtype(dtype).names:
        records = np.zeros(shape, dtype)
        records["id"], records["position"] = values, values[..., None] / 2
        return records
    return (values * (1 + 1j) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def samples(comm, shape, dtype="f8"):
    return [sample(rank, shape, dtype) for rank in range(comm.size)]


async def check(queue, task, expected):
    """The result must be on the queue's device, and equal in values, shape and dtype."""
    result = await task
    if expected is None:
        assert result is None
    else:
        assert isinstance(result, queue.device.xp.ndarray)
        assert_array_equal(await queue.to_host(result), expected, strict=True)


async def check_reductions(comm, queue, shape, dtype, op):
    everyone, root = samples(comm, shape, dtype), comm.size // 2
    counted = op.result_dtype(dtype) if dtype == "?" else dtype
    prefixes = UFUNCS[op].accumulate(np.array(everyone), dtype=counted)
    x = queue.to_device(everyone[comm.rank])
    await check(queue, comm.allreduce(x, op, queue=queue), prefixes[-1])
    await check(queue, comm.scan(x, op, queue=queue), prefixes[comm.rank])
    at_root = prefixes[-1] if comm.rank == root else None
    await check(queue, comm.reduce(x, op, root=root, queue=queue), at_root)


async def check_moves(comm, queue, row, dtype):
    rank, size, root = comm.rank, comm.size, comm.size - 1
    is_root = rank == root
    everyone = samples(comm, (2 * size, *row), dtype)
    x, whole = queue.to_device(everyone[rank]), np.concatenate(everyone, dtype=dtype)
    await check(queue, comm.allgather(x, queue=queue), whole)
    await check(queue, comm.gather(x, root, queue=queue), whole if is_root else None)
    share = slice(2 * rank, 2 * rank + 2)
    await check(
        queue, comm.scatter(x if is_root else None, root, queue=queue), everyone[root][share]
    )
    shares = np.concatenate([each[share] for each in everyone], dtype=dtype)
    await check(queue, comm.alltoall(x, queue=queue), shares)
    await check(queue, comm.bcast(x, root, queue=queue), everyone[root])
    assert_array_equal(await queue.to_host(x), everyone[root])

    counts = np.random.default_rng(size).integers(0, 4, (size, size))
    counts[size // 2] = 0
    everyone = [sample(r, (counts[r].sum(), *row), dtype) for r in range(size)]
    pieces = [np.split(each, counts[r].cumsum()[:-1]) for r, each in enumerate(everyone)]
    x, whole = queue.to_device(everyone[rank]), np.concatenate(everyone, dtype=dtype)
    await check(queue, comm.allgatherv(x, queue=queue), whole)
    await check(queue, comm.gatherv(x, root, queue=queue), whole if is_root else None)
    arguments = (x, counts[0]) if rank == 0 else (None, None)
    await check(queue, comm.scatterv(*arguments, queue=queue), pieces[0][rank])
    shares = np.concatenate([each[rank] for each in pieces], dtype=dtype)
    await check(queue, comm.alltoallv(x, counts[rank], queue=queue), shares)


@on_layouts
async def test_reductions_agree_with_numpy(comm, queue):
    # Dtypes matter on the host alone, where the combining is done.
    for dtype in [*DTYPES, "g", "G"] if queue.device.kind == "cpu" else ["?", "f2", "f8"]:
        for op in (aa.SUM, aa.PROD) if np.dtype(dtype).kind == "c" else UFUNCS:
            await check_reductions(comm, queue, (2, 3), dtype, op)


@on_layouts
async def test_reductions_of_empty_and_large_arrays(comm, queue):
    for shape in ((0, 3), (120,), (121,), (40_001,)):
        for op in (aa.SUM, aa.MAX):
            await check_reductions(comm, queue, shape, "f8", op)


@on_layouts
async def test_moves_agree_with_numpy(comm, queue):
    for row, dtype in [
        ((), "?"),
        ((3, 3), "c8"),
        ((), RECORD),
        ((2,), "m8[s]" if queue.device.kind == "cpu" else "f2"),
        ((0,), "f8"),
        ((9_000,), "f8"),
    ]:
        await check_moves(comm, queue, row, dtype)


@on_layouts(only=["1x4", "2x1"], backends=["cpu"])
async def test_a_dtype_that_numpy_cannot_spell_arrives_as_itself(comm, queue):
    from numpy._core._rational_tests import rational

    x = np.arange(comm.size).astype(rational)
    own = x if comm.rank == 0 else None
    for task in (comm.bcast(own), comm.scatter(own), comm.bcast(x.copy())):
        assert (await task).dtype == x.dtype


@on_layouts
async def test_scalars_give_scalars_of_their_kind(comm, queue):
    rank, size = comm.rank, comm.size
    for value in (1, 1.5, 1j, np.float32(1), np.uint8(1), np.longdouble(1)):
        total = await comm.allreduce(value, queue=queue)
        assert (type(total), total) == (type(value), value * size)
        copy = await comm.bcast(value if rank == 0 else None)
        assert (type(copy), copy) == (type(value), value)
    assert await comm.allreduce(True) == size
    assert await comm.allreduce(rank == 0, aa.MAX) is True
    assert await comm.scan(rank + 1, aa.PROD) == math.factorial(rank + 1)
    assert await comm.reduce(rank, aa.MAX) == (None if rank else size - 1)
    assert await comm.bcast(0.5 if rank == size - 1 else 0, size - 1) == 0.5
    assert_array_equal(await comm.allgather(rank), np.arange(size), strict=True)
    assert_array_equal(await comm.allgatherv([rank] * 2), np.arange(size).repeat(2))
    assert (await comm.allreduce(np.array(2.0))).shape == ()


@on_layouts
async def test_scalars_are_read_at_the_call_and_arrays_when_the_task_runs(comm, queue):
    values, array = [1, 2], np.zeros(2, int)
    with held(queue):
        early, late = comm.allreduce(values, queue=queue), comm.allreduce(array, queue=queue)
        values[0] = array[0] = 5
    assert [(await each)[0] for each in (early, late)] == [comm.size, 5 * comm.size]


@on_layouts
async def test_out_may_be_the_input_or_a_strided_view(comm, queue):
    for length in (3, 20_000):
        everyone = samples(comm, (length, 2))
        for op in (aa.SUM, aa.MIN):
            x = queue.to_device(everyone[comm.rank])
            assert await comm.allreduce(x, op, out=x, queue=queue) is x
            assert_array_equal(await queue.to_host(x), reduce(UFUNCS[op], everyone))
        x = queue.to_device(everyone[comm.rank])
        comm.scan(x[:, 0], out=x[::-1, 1], queue=queue)
        assert_array_equal(await queue.to_host(x[::-1, 1]), sum(everyone[: comm.rank + 1])[:, 0])

    x = queue.full(comm.size, comm.rank)
    comm.allgather(x[comm.rank : comm.rank + 1], out=x, queue=queue)
    comm.alltoall(x, out=x, queue=queue)
    comm.scatter(x[::-1], out=x[:1], queue=queue)
    assert (await queue.to_host(x)).tolist() == [0] + [comm.rank] * (comm.size - 1)

    flags, total = np.array([False, True]), queue.zeros(1)
    assert (await comm.allreduce(flags, out=flags)).tolist() == [False, True]
    await check(queue, comm.allreduce(1.0, out=total, queue=queue), np.array([float(comm.size)]))


@on_layouts
async def test_each_rank_owns_its_result(comm, queue):
    x = np.ones(100)
    calls = (
        comm.allreduce,
        comm.allgather,
        comm.scan,
        lambda x: comm.bcast(None if comm.rank else +x),
    )
    for call in calls:
        result = await call(x)
        assert not np.shares_memory(result, x)
        result[...] = comm.rank
        await comm.barrier()
        assert (result == comm.rank).all()


@on_layouts
async def test_a_nan_wins_a_minimum_on_every_rank(comm, queue):
    x = np.ones(comm.size)
    x[comm.rank] = np.nan
    assert np.isnan(await comm.allreduce(x, aa.MIN)).all()
    assert await comm.allreduce(np.uint64(2**63 + 1 if comm.rank == 0 else 1), aa.MAX) == 2**63 + 1


@on_layouts
async def test_custom_ops_combine_element_by_element(comm, queue):
    everyone = samples(comm, (2, 2), "i4")
    x = queue.to_device(everyone[comm.rank])
    prefixes = np.bitwise_xor.accumulate(everyone, dtype="i4")
    await check(queue, comm.allreduce(x, XOR, queue=queue), prefixes[-1])
    await check(queue, comm.scan(x, XOR, queue=queue), prefixes[comm.rank])
    assert await comm.reduce(1 << comm.rank, XOR) == (None if comm.rank else 2**comm.size - 1)


@on_layouts
async def test_exact_sums_are_correctly_rounded(comm, queue):
    generator = np.random.default_rng(5)
    everyone = generator.normal(size=(comm.size, 30)) * 10.0 ** generator.integers(-9, 9, 30)
    everyone[0] += 1e20
    everyone[-1] -= 1e20
    x = queue.to_device(everyone[comm.rank])
    for call, count in ((comm.allreduce, comm.size), (comm.scan, comm.rank + 1)):
        sums = np.array([math.fsum(column) for column in everyone[:count].T])
        await check(queue, call(x, aa.EXACT_SUM, queue=queue), sums)
    tenth = np.float32(0.1)
    expected = np.float32(float(Fraction(float(tenth)) * comm.size))
    assert await comm.reduce(tenth, aa.EXACT_SUM) == (None if comm.rank else expected)
    assert await comm.allreduce(0.5 - 2j, aa.EXACT_SUM) == (0.5 - 2j) * comm.size


@on_layouts
async def test_min_max_sum_gives_ties_to_the_lowest_rank(comm, queue):
    for length in (20, 5_000):
        everyone = np.array(samples(comm, length))
        everyone[comm.size // 2 :, 0] = np.nan
        found = await comm.min_max_sum(queue.to_device(everyone[comm.rank]), queue=queue)
        for part, method in zip(found, ("min", "max", "sum", "argmin", "argmax"), strict=True):
            assert_array_equal(await queue.to_host(part), getattr(everyone, method)(0), strict=True)
    found = await comm.min_max_sum(min(comm.rank, 1))
    top = min(comm.size - 1, 1)
    assert (found.min, found.max, found.sum) == (0, top, comm.size - 1)
    assert (found.min_rank, found.max_rank) == (0, top)


@on_layouts
async def test_objects_are_copied_to_and_from_the_root(comm, queue):
    rank, root = comm.rank, comm.size - 1
    items = [{"rank": r, "padding": "x" * (300_000 * (r % 2))} for r in range(comm.size)]
    for item in (items[0], items, None):
        copy = await comm.bcast_object(item if rank == root else "ignored", root, queue=queue)
        assert copy == item
        assert copy is None or copy is not item
    assert await comm.gather_object(items[rank], root) == (items if rank == root else None)
    assert await comm.allgather_object(items[rank]) == items
    assert await comm.scatter_object(items if rank == root else None, root) == items[rank]


@on_layouts
async def test_a_kernel_is_reduced_across_ranks(comm, queue):
    values = np.random.default_rng(3).normal(size=100) * 10.0 ** np.arange(-50, 50)
    own = np.array_split(values, max(1, comm.size - 1))
    own = own[comm.rank] if comm.rank < len(own) else values[:0]
    x, out = queue.to_device(own), queue.zeros(6, np.float32)[::2]
    total = await queue.launch_reduce(element, len(own), x, comm=comm)
    assert total == pytest.approx(values.sum())

    ops, expected = (aa.EXACT_SUM, aa.MIN, aa.SUM), (math.fsum(values), values.min(), 100)
    assert await queue.launch_reduce(three_ways, len(own), x, op=ops, comm=comm) == expected
    queue.fill(x, 2.0)
    assert await queue.launch_reduce(three_ways, len(own), x, op=ops, out=out, comm=comm) is out
    assert (await queue.to_host(out)).tolist() == [200, 2, 100]


@on_layouts(only=LAYOUTS[1:])
async def test_a_barrier_waits_for_the_last_rank(comm, queue):
    other = await comm.dup()
    with held(queue):
        barrier = comm.barrier(queue=queue if comm.rank == comm.size - 1 else None)
        await other.barrier()
        assert not barrier.done()
        await other.barrier()
    await barrier


@on_layouts(only=LAYOUTS[1:])
async def test_collectives_match_in_submission_order_whichever_is_ready_first(comm, queue):
    other = await comm.dup()
    with held(queue):
        gate = queue.marker()
        slow = [gate if comm.rank % 3 == place else None for place in range(3)]
        tasks = [
            comm.allreduce(1, after=slow[0]),
            comm.allgatherv(np.ones(comm.rank), after=slow[1]),
            comm.allreduce(100, after=slow[2]),
            comm.allreduce(10_000),
        ]
        await other.barrier()
    ones, rows, hundreds, last = await aa.all_of(tasks)
    assert (ones, hundreds, last) == (comm.size, 100 * comm.size, 10_000 * comm.size)
    assert len(rows) == sum(range(comm.size))


@on_layouts
async def test_concurrent_coroutines_work_with_a_dup_each(comm, queue):
    async def count(own, step):
        total = 0
        for _ in range(10):
            for _ in range((comm.rank + step) % 3):
                await asyncio.sleep(0)
            total += await own.allreduce(step)
        return total

    copies = await aa.all_of(comm.dup() for _ in range(3))
    totals = await asyncio.gather(*map(count, copies, (1, 2, 3)))
    assert totals == [10 * comm.size * step for step in (1, 2, 3)]


@on_layouts(only=["2x1"])
async def test_a_temporary_survives_until_a_late_peer_arrives(comm, queue):
    if comm.rank:
        await comm.recv_object(0)
    task = comm.allreduce(np.full(100_000, 1.0))
    if not comm.rank:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(task, 0.001)
        assert not task.cancel()
        gc.collect(0)
        await comm.send_object([np.full(100_000, 9.0) for _ in range(3)], 1)
    assert (await task == 2).all()


@on_layouts(only=["2x1"])
async def test_a_collective_moves_while_nobody_awaits_it(comm, queue, tmp_path):
    task = comm.allreduce(np.ones(1_000_000))
    if comm.rank:
        await task
        (tmp_path / "ended").touch()
    while not (tmp_path / "ended").exists():
        await asyncio.sleep(0.005)
    assert (await task == 2).all()


@on_layouts
async def test_a_split_may_cut_across_processes(comm, queue):
    patterns = [
        lambda rank: (rank % 2, -rank),
        lambda rank: (7, rank % 3),
        lambda rank: (rank // 2, 0),
        lambda rank: (None if rank % 3 == 1 else -1, 0),
    ]
    for pattern in patterns if queue.device.kind == "cpu" else patterns[:1]:
        color, key = pattern(comm.rank)
        part = await comm.split(color, key)
        if color is None:
            assert part is None
            continue
        members = [rank for rank in range(comm.size) if pattern(rank)[0] == color]
        members.sort(key=lambda rank: pattern(rank)[1])
        async with part:
            assert (part.rank, part.size) == (members.index(comm.rank), len(members))
            assert (part.node_rank, part.device) == (comm.node_rank, comm.device)
            await check_moves(part, queue, (2,), "i4")
            await check_reductions(part, queue, (3,), "i8", aa.SUM)
            got = np.zeros(1, int)
            dest = (part.rank + 1) % part.size
            status = await part.sendrecv(np.array([comm.rank]), dest, got, aa.ANY_SOURCE)
            assert got[0] == members[status.source] == members[part.rank - 1]
            quarter = await part.split(part.rank % 2)
            assert await quarter.allgather_object(comm.rank) == members[part.rank % 2 :: 2]


@on_layouts
async def test_messages_of_a_dup_match_no_others(comm, queue):
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    copy = await comm.dup()
    greedy = comm.recv(np.zeros(1), aa.ANY_SOURCE, aa.ANY_TAG)
    assert (await copy.sendrecv(np.ones(1), right, np.zeros(1), left)).count == 1
    await comm.barrier()
    assert greedy.cancel()


@asynccontextmanager
async def lowered_count_limit(comm):
    with pytest.MonkeyPatch.context() as patch:
        if comm.rank == comm._endpoint.local_ranks.rank_map.local[0]:
            patch.setattr(library, "MAX_COUNT", 1023)
        _native.set_max_count(1023)
        await comm.barrier()
        yield
        await comm.barrier()
        _native.set_max_count(2**31 - 1)


@on_layouts(only=["3x1", "2x3", PLAIN], backends=["cpu"])
async def test_data_past_the_count_limit_of_mpi_arrives_whole(comm, queue):
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    async with lowered_count_limit(comm):
        got = np.zeros(2_000)
        assert (await comm.sendrecv(sample(comm.rank, 1_301), right, got, left)).count == 1_301
        assert_array_equal(got[:1_301], sample(left, 1_301))
        text = "long" * 2_500
        assert (await aa.all_of([comm.recv_object(left), comm.send_object(text, right)]))[0] == text
        assert await comm.bcast_object(text) == text
        await check_moves(comm, queue, (170,), "f8")
        for op in (aa.SUM, aa.MAX):
            await check_reductions(comm, queue, (4_001,), "f8", op)


@on_layouts(only=["1x1", "2x1"], backends=["cpu"])
async def test_mistakes_raise_at_the_call(comm, queue):
    x, rank, size = np.zeros(2 * comm.size), comm.rank, comm.size
    for kind, text, call in [
        (ValueError, "root=-1", lambda: comm.bcast(x, -1)),
        (ValueError, r"shape \(1,\).*shape", lambda: comm.allreduce(x, out=np.zeros(1))),
        (ValueError, "shape", lambda: comm.allgather(x, out=np.zeros(1))),
        (ValueError, "no rows", lambda: comm.alltoall(1.0)),
        (ValueError, "adding up", lambda: comm.alltoallv(x, [1] * size)),
        (ValueError, "adding up", lambda: comm.scatterv(x, [], rank)),
        (ValueError, "one for each", lambda: comm.scatter_object([], rank)),
        (ValueError, "int64", lambda: comm.allreduce(2**70)),
        (TypeError, "counts must be ints", lambda: comm.alltoallv(x, [2.0] * size)),
        (TypeError, "dtype float32", lambda: comm.allreduce(x, out=x.astype("f4"))),
        (TypeError, "aa.SUM", lambda: comm.allreduce(x, sum)),
        (TypeError, "MIN cannot reduce complex", lambda: comm.allreduce(1j, aa.MIN)),
        (TypeError, "64 bits", lambda: comm.allreduce(np.longdouble(1), aa.EXACT_SUM)),
        (TypeError, "structured", lambda: comm.allreduce(np.zeros(1, RECORD))),
        (TypeError, "bcast_object", lambda: comm.bcast("text", rank)),
        (TypeError, "color must be an int", lambda: comm.split("red")),
    ]:
        with pytest.raises(kind, match=text):
            call()
    if size > 1:
        with pytest.raises(ValueError, match="use alltoallv"):
            comm.alltoall(x[1:])
    assert await comm.allreduce(1) == size


@on_layouts(only=["1x1", "1x4"])
async def test_a_kernel_reduction_refuses_the_same_out_on_any_number_of_ranks(comm, queue):
    x = queue.zeros(4)
    for kind, text, out in [
        (TypeError, "cannot have dtype", queue.zeros(3, "f4,f4")),
        (ValueError, "out= has 2 elements", queue.zeros(2)),
    ]:
        with pytest.raises(kind, match=text):
            queue.launch_reduce(three_ways, 4, x, op=(aa.SUM,) * 3, out=out, comm=comm)


@pytest.mark.parametrize("combine", [np.hypot, lambda a, b: (a * a + b * b) ** 0.5])
def test_an_op_whose_result_does_not_fit_the_ints_is_refused(combine):
    async def main(comm):
        op = aa.Op(combine, 0)
        assert await comm.allreduce(np.array([3 + comm.rank]), op) == 5
        with pytest.raises(TypeError, match="convert them to floats"):
            await comm.allreduce(np.array([1]), op)

    aa.run(main, ranks_per_process=2)


@on_layouts
async def test_an_op_that_is_made_for_one_call_is_not_kept(comm, queue):
    async def reduce_once(x, **options):
        op = aa.Op(lambda a, b: a + b, 0)
        total = await comm.allreduce(x, op, **options)
        assert np.all((await queue.to_host(total) if options else total) == comm.size)
        return weakref.ref(op.combine)

    functions = [await reduce_once(x) for x in (1, np.ones(3))]
    functions.append(await reduce_once(queue.full(3, 1.0), queue=queue))
    await queue.drain()
    await comm.barrier()
    gc.collect()
    assert [function() for function in functions] == [None] * 3


@on_layouts()
async def test_long_uneven_shares_arrive_in_their_places(comm, queue):
    def share(source, dest):
        return np.arange(40_000 + 7 * source + dest) * 100.0 + 10 * source + dest

    ranks, on = range(comm.size), {"queue": queue}
    sent = [share(comm.rank, dest) for dest in ranks]
    got = await comm.alltoallv(queue.to_device(np.concatenate(sent)), list(map(len, sent)), **on)
    expected = np.concatenate([share(source, comm.rank) for source in ranks])
    assert np.array_equal(await queue.to_host(got), expected)
    got = await comm.allgatherv(queue.to_device(sent[0]), **on)
    expected = np.concatenate([share(source, 0) for source in ranks])
    assert np.array_equal(await queue.to_host(got), expected)
