"""Combining what a kernel returns."""

import math
import pickle

import numpy as np
import pytest

import asyncaccel as aa

STANDARD = (aa.SUM, aa.PROD, aa.MIN, aa.MAX)


@aa.kernel
def element(index, x):
    return x[index]


@aa.kernel
def four_times(i, x):
    return x[i], x[i], x[i], x[i]


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint32, np.int64, np.float32, np.float64])
async def test_standard_ops_match_numpy_in_value_and_dtype(queue, dtype):
    rng = np.random.default_rng(4)
    for size in (1, 5, 257, 3000):
        is_float = np.dtype(dtype).kind == "f"
        host = rng.uniform(0.9, 1.1, size) if is_float else rng.integers(-99, 99, size) | 1
        host = host.astype(dtype)
        results = await queue.launch_reduce(four_times, size, queue.to_device(host), op=STANDARD)
        expected = host.sum(), host.prod(), host.min(), host.max()
        assert [value.dtype for value in results] == [value.dtype for value in expected]
        assert results == (pytest.approx(expected, rel=1e-4) if is_float else expected)


async def test_complex_values_are_summed_and_multiplied(queue):
    @aa.kernel
    def twice(i, x):
        return x[i], x[i]

    host = np.exp(1j * np.arange(1500.0))
    results = await queue.launch_reduce(twice, 1500, queue.to_device(host), op=(aa.SUM, aa.PROD))
    np.testing.assert_allclose(results, [host.sum(), host.prod()])


async def test_an_empty_extent_gives_the_identity(queue):
    floats, integers = queue.zeros(1), queue.zeros(1, np.int8)
    assert await queue.launch_reduce(four_times, 0, floats, op=STANDARD) == (0, 1, np.inf, -np.inf)
    assert await queue.launch_reduce(four_times, 0, integers, op=STANDARD) == (0, 1, 127, -128)


@pytest.mark.parametrize("place", [0, 1234, 2999])
async def test_a_nan_is_never_lost(queue, place):
    host = np.ones(3000)
    host[place] = np.nan
    results = await queue.launch_reduce(four_times, 3000, queue.to_device(host), op=STANDARD)
    assert np.isnan(results).all()


async def test_a_float32_sum_does_not_drop_small_terms(queue):
    host = np.ones(4000, np.float32)
    host[:1000] = 2**25
    host[-1000:] = -(2**25)
    assert await queue.launch_reduce(element, host.size, queue.to_device(host)) == 2000


async def test_a_kernel_may_write_and_return_values_of_different_types(queue):
    @aa.kernel
    def update(index, x):
        x[index] += 1
        return x[index], x[index] > 5, index[0]

    x = queue.to_device(np.arange(12.0).reshape(3, 4))
    assert await queue.launch_reduce(update, (3, 4), x) == (78.0, 7, 12)
    np.testing.assert_array_equal((await queue.to_host(x)).ravel(), np.arange(1, 13))


async def test_custom_ops_are_written_like_kernels(queue):
    @aa.function
    def gcd(a, b):
        while b:
            a, b = b, a % b
        return a

    ops = aa.Op(gcd, 0), aa.Op(lambda a, b: a ^ b, 0), aa.Op(max, -math.inf), aa.SUM
    host = 6 * np.random.default_rng(5).integers(1, 10**6, 2500)
    results = await queue.launch_reduce(four_times, host.size, queue.to_device(host), op=ops)
    assert results == (6, np.bitwise_xor.reduce(host), host.max(), host.sum())
    assert results[2].dtype == np.float64


@pytest.mark.parametrize("block", [1, 33, 100, 1024])
async def test_any_block_and_grain_give_the_same_sum(queue, block):
    x = queue.to_device(np.arange(5000.0))
    for grain in (None, 1, 37, 10**9):
        assert await queue.launch_reduce(element, 5000, x, block=block, grain=grain) == 12_497_500


async def test_bits_depend_neither_on_the_run_nor_on_alignment(queue):
    rng = np.random.default_rng(6)
    host = rng.standard_normal(30_000) * 10.0 ** rng.integers(-8, 8, 30_000)
    memory = queue.zeros(host.size + 8)
    sums = set()
    for offset in range(8):
        x = memory[offset : offset + host.size]
        queue.memcpy(x, host)
        sums.add(await queue.launch_reduce(element, host.size, x))
    assert len(sums) == 1


async def test_every_index_counts_once_however_long_the_rows_are(queue):
    @aa.kernel
    def visit(index, visits):
        visits[index] += 1
        return index[1]

    for start, stop in [(0, 3), (0, 35), (0, 36), (1, 69), (-70, 30), (4, 100)]:
        visits = queue.zeros((2, 100))
        total = await queue.launch_reduce(visit, (2, range(start, stop)), visits)
        assert total == 2 * sum(range(start, stop))
        expected = np.bincount(np.arange(start, stop) % 100, minlength=100)
        assert (await queue.to_host(visits) == expected).all()


async def test_one_thread_runs_a_reductions_indices_in_order():
    @aa.kernel
    def follow(i, before, after):
        after[i] = before[i] + 1
        return after[i]

    x = np.zeros(201)
    async with aa.Queue("cpu", threads=1) as queue:
        assert await queue.launch_reduce(follow, 200, x[:-1], x[1:]) == sum(range(201))


async def test_out_feeds_the_next_kernel_without_an_await(queue):
    @aa.kernel
    def normalise(i, x, total):
        x[i] /= total[()]

    x, total = queue.full(4096, 3.0), queue.empty(())
    reduction = queue.launch_reduce(element, x.size, x, out=total)
    queue.launch(normalise, x.size, x, total)
    assert (await queue.to_host(x) == 1 / 4096).all()
    assert await reduction is total


async def test_out_may_be_any_view_of_a_wider_or_narrower_dtype(queue):
    table = queue.full((4, 3), -1.0, np.float32)
    x = queue.to_device(np.array([2, 3, 4]))
    queue.launch_reduce(four_times, 3, x, op=STANDARD, out=table[::2, ::-2])
    expected = [[24, -1, 9], [-1, -1, -1], [4, -1, 2], [-1, -1, -1]]
    assert (await queue.to_host(table)).tolist() == expected


async def test_out_may_be_a_misaligned_field_on_the_cpu():
    packed = np.zeros(2, "i1, f8")
    async with aa.Queue("cpu") as queue:
        queue.launch_reduce(element, 3, np.full(3, 0.5), out=packed["f1"][:1])
    assert packed.tolist() == [(0, 1.5), (0, 0)]


async def test_out_may_be_an_element_that_the_kernel_reads(queue):
    x = queue.full(5000, 1.0)
    queue.launch_reduce(element, x.size, x, out=x[:1])
    assert (await queue.to_host(x))[0] == 5000


async def test_out_of_the_wrong_size_is_never_written(queue):
    @aa.kernel
    def pair(i):
        return i, i

    out = queue.zeros(2)
    with pytest.raises(ValueError, match=r"returns 2 value.*out= has 1"):
        await queue.launch_reduce(pair, 5, out=out[:1])
    with pytest.raises(ValueError, match=r"returns 2 value.*out= has 1"):
        queue.launch_reduce(pair, 5, out=out[:1])
    assert not (await queue.to_host(out)).any()


@pytest.mark.parametrize(
    ("dtype", "op", "out_dtype", "error", "message"),
    [
        (float, "sum", None, TypeError, "op must be"),
        (float, None, None, TypeError, "op must be"),
        (float, [aa.SUM], None, TypeError, "op must be"),
        (float, (aa.SUM, aa.MIN), None, ValueError, "returns 1 value.*op= has 2"),
        (float, (aa.SUM, aa.MIN), float, ValueError, "out= has 1 elements"),
        (float, aa.SUM, np.int64, TypeError, "does not fit out="),
        (float, aa.SUM, np.dtype("f8, f8"), TypeError, "cannot have dtype"),
        (complex, aa.MAX, None, TypeError, "real and imaginary"),
        (float, aa.Op(lambda a, b: None, 0), None, aa.CompileError, "must return a number"),
        (float, aa.Op(lambda a, b: a.upper(), 0), None, aa.CompileError, "upper"),
    ],
)
async def test_mistakes_in_op_and_out_are_explained(queue, dtype, op, out_dtype, error, message):
    out = None if out_dtype is None else queue.zeros(1, out_dtype)
    with pytest.raises(error, match=message):
        await queue.launch_reduce(element, 1, queue.zeros(1, dtype), op=op, out=out)


async def test_a_kernel_must_return_a_value_on_every_path(queue):
    @aa.kernel
    def odd_only(i):
        if i % 2:
            return i
        return None

    with pytest.raises(aa.CompileError, match="on every path"):
        await queue.launch_reduce(odd_only, 4)


def test_ops_combine_host_arrays_for_collectives():
    a, b = np.array([[1, 6]], np.int16), np.array([[3, 4]], np.int16)
    ops = (*STANDARD, aa.Op(lambda a, b: a if a > b else b, 0))
    combined = np.concatenate([op.combine_arrays(a, b) for op in ops])
    assert combined.dtype == np.int16
    assert combined.tolist() == [[4, 10], [3, 24], [1, 4], [3, 6], [3, 6]]
    assert [op.identity_for(np.int16) for op in ops] == [0, 1, 32767, -32768, 0]


def test_ops_that_are_built_alike_are_equal():
    assert len({aa.Op(max, 0), aa.Op(max, 0), aa.Op(max, 0.0), aa.Op(np.add, 0), aa.SUM}) == 4


def test_standard_ops_survive_pickling_as_themselves():
    assert pickle.loads(pickle.dumps(aa.MIN)) is aa.MIN


async def test_an_identity_beyond_the_values_dtype_widens_the_result(queue):
    x = queue.to_device([12, 14, 30], np.int32)
    assert await queue.launch_reduce(element, 3, x, op=aa.Op(min, 2**62)) == 12
    x = queue.to_device([12, 14, 30], np.uint8)
    assert await queue.launch_reduce(element, 3, x, op=aa.Op(max, -1)) == 30
