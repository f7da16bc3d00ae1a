"""What a kernel may contain, and what it may be given."""

import cmath
import math
from typing import NamedTuple

import numpy as np
import pytest

import asyncaccel as aa
from asyncaccel.testing import held


@aa.kernel
def axpy(i, a, x, y):
    y[i] += a * x[i]


@aa.kernel
def copy(index, source, target):
    target[index] = source[index]


@aa.kernel
def store(i, values, out):
    out[i] = values[i]


@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.float64, np.complex128])
async def test_axpy_matches_numpy(queue, dtype):
    x = np.arange(1003).astype(dtype)
    y = queue.to_device(x[::-1])
    queue.launch(axpy, x.size, dtype(3), queue.to_device(x), y)
    np.testing.assert_array_equal(await queue.to_host(y), x[::-1] + 3 * x)


async def test_every_kind_of_scalar_arrives_unchanged(queue):
    @aa.kernel
    def gather(_, flag, whole, real, pair, small, single, short_pair, huge, nothing, out):
        out[0], out[1], out[2], out[3] = flag, whole, real, pair
        out[4], out[5], out[6], out[7] = small, single, short_pair, huge
        out[8] = nothing is None

    scalars = [True, -(2**40), 0.1, 1 - 2j, np.int8(-7), np.float32(0.1), np.complex64(3 + 4j)]
    scalars.append(np.uint64(2**63))
    out = queue.zeros(9, complex)
    queue.launch(gather, 1, *scalars, None, out)
    assert (await queue.to_host(out)).tolist() == [*map(complex, scalars), 1]


async def test_random_views_are_read_and_written_in_place(queue):
    rng = np.random.default_rng(1)
    host = rng.random((8, 8, 8))

    def random_view():
        steps = rng.choice([-2, -1, 1, 2], 3)
        slices = tuple(slice(0, 4 * s, s) if s > 0 else slice(7, 7 + 3 * s - 1, s) for s in steps)
        axes = tuple(map(int, rng.permutation(3)))
        return lambda array: array[slices].transpose(axes)

    source = queue.to_device(host)
    for _ in range(20):
        read, write = random_view(), random_view()
        target, expected = queue.zeros(host.shape), np.zeros(host.shape)
        write(expected)[...] = read(host)
        queue.launch(copy, (4, 4, 4), read(source), write(target))
        np.testing.assert_array_equal(await queue.to_host(target), expected)


async def test_fortran_order_is_respected(queue):
    host = np.arange(12.0).reshape(3, 4)
    target = queue.zeros((4, 3))
    queue.launch(copy, (4, 3), queue.to_device(host).T, target)
    np.testing.assert_array_equal(await queue.to_host(target), host.T)


class Csr(NamedTuple):
    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray


async def test_tuples_nest_and_keep_their_names(queue):
    @aa.kernel
    def spmv(row, matrix, vectors):
        scale, (x, y) = vectors
        total = 0.0
        for k in range(matrix.starts[row], matrix.starts[row + 1]):
            total += matrix.values[k] * x[matrix.columns[k]]
        y[row] = scale[()] * total

    parts = np.int32([0, 2, 2, 3]), np.int32([0, 2, 1]), np.array([1.0, 2.0, 3.0])
    x, y = queue.to_device(np.array([1.0, 10.0, 100.0])), queue.zeros(3)
    queue.launch(spmv, 3, Csr(*map(queue.to_device, parts)), (queue.full((), 2.0), (x, y)))
    assert (await queue.to_host(y)).tolist() == [402, 0, 60]


async def test_structured_arrays_are_indexed_by_field(queue):
    @aa.kernel
    def drift(i, particles):
        particles[i]["x"] += particles[i]["v"]

    host = np.array([(1.0, 2), (3.0, -4)], np.dtype([("x", "f8"), ("v", "i4")], align=True))
    particles = queue.to_device(host)
    queue.launch(drift, 2, particles)
    assert (await queue.to_host(particles))["x"].tolist() == [3, -1]


@aa.function
def norm(a, b, scale=1.0):
    return scale * math.sqrt(a * a + b * b)


@aa.function
def norms(a, b):
    return norm(a, b), norm(a, scale=2.0, b=b)


async def test_functions_nest_and_take_keywords_and_defaults(queue):
    @aa.kernel
    def measure(_, out, a, b=4):
        out[0], out[1] = norms(a, b)
        out[2] = cmath.exp(1j * math.pi).real + math.cos(a)

    out = queue.zeros(3)
    queue.launch(measure, 1, out, 3.0)
    np.testing.assert_allclose(await queue.to_host(out), [*norms(3, 4), math.cos(3) - 1])


async def test_division_by_zero_follows_ieee(queue):
    @aa.function
    def ratio(a, b):
        return a / b

    @aa.kernel
    def divide(i, a, zero, out):
        out[i, 0], out[i, 1], out[i, 2] = a[i] / float(zero), ratio(a[i], zero), 1 // zero

    out = queue.zeros((3, 3))
    queue.launch(divide, 3, queue.to_device(np.array([1.0, -1.0, 0.0])), 0, out)
    expected = [[value, value, 0] for value in (np.inf, -np.inf, np.nan)]
    np.testing.assert_array_equal(await queue.to_host(out), expected)


async def test_a_negative_index_counts_from_the_end(queue):
    @aa.kernel
    def roll(i, x, y):
        y[i] = x[i - 1] + 100 * x[i - 9]

    host = np.arange(70.0)
    y = queue.zeros(70)
    queue.launch(roll, 70, queue.to_device(host), y)
    np.testing.assert_array_equal(await queue.to_host(y), np.roll(host, 1) + 100 * np.roll(host, 9))


@pytest.mark.parametrize("dtype", [np.int32, np.uint64, np.float32, np.float64])
async def test_atomics_lose_no_update(queue, dtype):
    @aa.kernel
    def tally(i, values, table, tickets):
        tickets[i] = aa.atomic_add(table, (0, 0), 1)
        aa.atomic_min(table, (1, i % 2), values[i])
        aa.atomic_max(table[2], i % 2, values[i])

    host = np.random.default_rng(2).integers(5, 10**6, 20_000).astype(dtype)
    table = queue.to_device(np.array([[0, 0], [10**7] * 2, [0, 0]], dtype))
    tickets = queue.zeros(host.size, dtype)
    queue.launch(tally, host.size, queue.to_device(host), table, tickets)
    pairs = host.reshape(-1, 2)
    np.testing.assert_array_equal(
        await queue.to_host(table), [[host.size, 0], pairs.min(0), pairs.max(0)]
    )
    np.testing.assert_array_equal(np.sort(await queue.to_host(tickets)), np.arange(host.size))


async def test_atomic_extrema_give_the_old_value_and_keep_a_nan(queue):
    @aa.kernel
    def update(_, x):
        x[2] = aa.atomic_min(x, 0, -1.0)
        aa.atomic_max(x, 1, math.nan)
        aa.atomic_max(x, 1, 9.0)

    on_device, in_python = queue.full(3, 5.0), np.full(3, 5.0)
    queue.launch(update, 1, on_device)
    update.py_func(0, in_python)
    np.testing.assert_array_equal(await queue.to_host(on_device), [-1, np.nan, 5])
    np.testing.assert_array_equal(in_python, [-1, np.nan, 5])


SHAPE = (2, 3)


async def test_local_arrays_are_private_and_start_as_zeros(queue):
    @aa.function
    def total(vector):
        result = 0.0
        for value in vector:
            result += value
        return result

    @aa.kernel
    def accumulate(i, out):
        table = aa.local_array(SHAPE, out.dtype)
        counts = aa.local_array(4, np.int32)
        weights = aa.local_array((1, 2), float)
        table[1, i % 3] += i
        counts[i % 4] += 1
        weights[0, 1] += 0.5
        out[i] = total(table[1]) + total(table[0]) + total(counts) + weights[0, 1] + table.size

    out = queue.zeros(600)
    queue.launch(accumulate, 600, out)
    np.testing.assert_array_equal(await queue.to_host(out), np.arange(600) + 7.5)


async def test_atomics_work_on_local_arrays_too(queue):
    @aa.kernel
    def count(i, shared):
        private = aa.local_array(2, np.float64)
        aa.atomic_add(private, 0, 2.0)
        aa.atomic_max(private, 1, 3.0)
        aa.atomic_add(private if i % 2 else shared, 1, 1.0)
        return aa.atomic_min(private, 0, 0.0) + private[0] + private[1]

    shared = queue.zeros(2)
    assert await queue.launch_reduce(count, 10, shared) == 10 * (2 + 3) + 5
    assert (await queue.to_host(shared)).tolist() == [0, 5]


@pytest.mark.parametrize("distance", [1, 7, 30])
async def test_a_neighbour_below_zero_wraps_around_at_any_distance(queue, distance):
    @aa.kernel
    def shift(index, u, v):
        i, j = index
        v[i, j] = u[i - 1, j - distance]

    host, v = np.arange(120.0).reshape(3, 40), queue.zeros((3, 40))
    queue.launch(shift, (3, range(-5, 35)), queue.to_device(host), v)
    np.testing.assert_array_equal(await queue.to_host(v), np.roll(host, (1, distance), (0, 1)))


async def test_indices_that_are_read_from_memory_may_be_negative_too(queue):
    @aa.kernel
    def gather(i, ids, x, y):
        y[i] = x[ids[i]]

    ids, y = np.random.default_rng(13).integers(-50, 50, 200), queue.zeros(200)
    queue.launch(gather, 200, queue.to_device(ids), queue.to_device(np.arange(50.0)), y)
    np.testing.assert_array_equal(await queue.to_host(y), ids % 50)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32])
async def test_a_loop_between_bounds_from_memory_runs_as_in_python(queue, dtype):
    @aa.kernel
    def add_up(i, bounds, x, sums):
        for k in range(bounds[i, 0], bounds[i, 1]):
            if k == 7:
                continue
            if k > 9:
                break
            sums[i] += x[k]

    limits = np.iinfo(dtype)
    pairs = [(0, 0), (0, 3), (5, 2), (6, 9), (8, limits.max), (limits.max, limits.min)]
    if limits.min:
        pairs += [(-4, -1), (-3, 4), (-1, 100), (2, -2)]
    bounds, x = np.array(pairs, dtype), 2.0 ** np.arange(12)
    expected, sums = np.zeros(len(pairs)), queue.zeros(len(pairs))
    for i in range(len(pairs)):
        add_up.py_func(i, bounds, x, expected)
    queue.launch(add_up, len(pairs), queue.to_device(bounds), queue.to_device(x), sums)
    np.testing.assert_array_equal(await queue.to_host(sums), expected)


async def test_scalars_are_read_at_the_call_and_arrays_when_it_runs(queue):
    x, y = queue.zeros(2), queue.zeros(2)
    with held(queue):
        queue.fill(x, 1.0)
        for a in (1.0, 10.0):
            queue.launch(axpy, 2, a, x, y)
    assert (await queue.to_host(y)).tolist() == [11, 11]


async def test_a_kernel_typed_into_an_interpreter_needs_no_source_file(queue):
    namespace = {"aa": aa}
    exec("@aa.kernel\ndef square(i): return i * i", namespace)
    assert await queue.launch_reduce(namespace["square"], 4) == 14


async def test_functions_of_other_modules_and_numba_functions_can_be_called(queue):
    numba = pytest.importorskip("numba")
    library = type(math)("library")
    library.norm, library.SCALE, library.twice = norm, 10, numba.njit(lambda value: 2 * value)

    @aa.kernel
    def measure(_):
        return library.twice(library.norm(3, 4)) * library.SCALE

    assert await queue.launch_reduce(measure, 1) == 100


async def test_dlpack_arrays_are_taken_without_a_copy(queue):
    class Foreign:
        def __init__(self, array):
            self._array = array

        def __dlpack__(self, **options):
            return self._array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self._array.__dlpack_device__()

    out = queue.zeros(2)
    queue.launch(store, 2, (1.0, 2.0), Foreign(out))
    assert (await queue.to_host(out)).tolist() == [1, 2]


async def test_functions_may_be_passed_on_and_kept_in_a_tuple(queue):
    steps = (aa.function(lambda value: value + 1), aa.function(lambda value: 10 * value))
    twice = aa.function(lambda step, value: step(step(value)))
    kernel = aa.kernel(lambda i: twice(steps[0], i) + steps[1](i) + twice(lambda v: -v, 100))
    assert await queue.launch_reduce(kernel, range(2, 3)) == 4 + 20 + 100


async def test_the_cpu_takes_comprehensions_and_gives_functions_to_numbas_own():
    @aa.kernel
    def assorted(_, x):
        ids = sorted([0, 1, 2], key=lambda k: -norm(k, 1))
        return np.array([x[k] for k in range(3)]).sum(), ids[0], max(map(halved, x))

    halved = aa.function(lambda value: value / 2)
    async with aa.Queue("cpu") as queue:
        assert await queue.launch_reduce(assorted, 1, np.arange(3.0)) == (3, 2, 1)


async def test_the_cpu_can_also_print_and_allocate(capsys):
    @aa.kernel
    def report(i):
        print("sum", np.arange(i + 4).sum(), np.arange(2))

    async with aa.Queue("cpu") as queue:
        await queue.launch(report, 1)
    assert capsys.readouterr().out == "sum 6 [0 1]\n"


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
async def test_compare_and_swap_builds_a_hash_set(queue, dtype):
    @aa.kernel
    def insert(i, keys, table):
        """Says whether this index was the one to put the key in."""
        slot = np.int64(keys[i] % 7)
        while True:
            old = aa.atomic_cas(table, (0, slot), expected=0, value=keys[i])
            if old == 0 or old == keys[i]:
                return old == 0
            slot += 1

    for size in (0, 1, 2999):
        keys = np.iinfo(dtype).max - np.random.default_rng(size).integers(0, 90, size, dtype)
        table, in_python = queue.zeros((1, 100), dtype), np.zeros((1, 100), dtype)
        count = await queue.launch_reduce(insert, size, queue.to_device(keys), table)
        assert count == sum(insert.py_func(i, keys, in_python) for i in range(size))
        for found in (await queue.to_host(table), in_python):
            np.testing.assert_array_equal(np.sort(found[found != 0]), np.unique(keys))


async def test_compare_and_swap_works_on_local_arrays_and_only_on_integers(queue):
    @aa.kernel
    def swaps(i):
        own = aa.local_array(1, np.int32)
        return aa.atomic_cas(own, 0, 1, 5), aa.atomic_cas(own, 0, 0, -7), own[0]

    assert await queue.launch_reduce(swaps, 1) == (0, 0, -7)
    swap = aa.kernel(lambda i, x, new: aa.atomic_cas(x, i, 0, new))
    with pytest.raises(aa.CompileError, match="64-bit integers, not"):
        await queue.launch(swap, 1, queue.zeros(1), 1)
    with pytest.raises(aa.CompileError, match="stores integers, not float64"):
        await queue.launch(swap, 1, queue.zeros(1, int), 0.5)
    with pytest.raises(IndexError):
        await queue.launch(swap, 2, queue.zeros(1, int), 1)
