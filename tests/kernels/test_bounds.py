"""An index outside its array raises and touches nothing, even where a proof removes its test."""

import inspect
import itertools
import random

import numpy as np
import pytest

import asyncaccel as aa

MARGIN = 64


def subscript(rng, names):
    a, b = rng.choice(names), rng.choice(names)
    forms = [
        *("{a}", "{a}", "{a} + {c}", "{a} - {c}", "n - 1 - {a}", "2 * {a} + 1", "{a} + {b}"),
        *("{a} - {b}", "{a} * n", "{a} * {b}", "{a} // 2", "({a} + 1) % n", "max({a} - 1, 0)"),
        *("min({a} + 1, n)", "~{a}", "ids[{a} % 4]", "{c}", "-{c}", "{a} * 2**62", "{a} << 1"),
    ]
    return rng.choice(forms).format(a=a, b=b, c=rng.choice([1, 2, 9]))


def statement(rng):
    """It reads `u` and adds to `v`, perhaps in a loop or under a condition."""
    loop = rng.choice(
        ["", "", "range(3)", "range(-1, 2)", "range(n)", "range(j, i)", "range(2, -1, -1)"]
    )
    names = ["i", "j", "k"] if loop else ["i", "j"]
    row, column, target = (subscript(rng, names) for _ in range(3))
    read = rng.choice([f"u[{row}, {column}]", f"u[{row}][{column}]", f"at(u.T, {column}, {row})"])
    lines = [f"aa.atomic_add(v, {target}, {read})"]
    for header in (
        rng.choice(["", "", "if i > 0:", "if j < n - 1:"]),
        loop and f"for k in {loop}:",
    ):
        lines = [header, *(f"    {line}" for line in lines)] if header else lines
    return lines


@aa.function
def at(array, row, column):
    return array[row, column]


def in_python(function, extent, *args):
    """Whether it raises. Python's ints do not wrap, so they are NumPy's."""
    with np.errstate(all="ignore"):
        try:
            for index in itertools.product(*extent):
                function(tuple(map(np.int64, index)), *args)
        except IndexError:
            return True
    return False


@pytest.mark.parametrize("seed", range(8))
async def test_random_subscripts_and_loops_do_what_python_does(queue, seed):
    rng = random.Random(seed)
    body = [line for _ in range(2) for line in statement(rng)]
    source = "\n    ".join(["def kernel(index, n, ids, u, v):", "i, j = index", *body])
    namespace = {"aa": aa, "at": at}
    exec(source, namespace)
    kernel, ids, outcomes = aa.kernel(namespace["kernel"]), np.array([2, -1, 0, 5]), []
    for _ in range(40):
        shape = rng.choice([(6, 7), (12, 5), (50, 50), (200, 200), (200, 200)])
        size, n = rng.choice([6, 50, 300, 300]), rng.choice([1, 3, 6])
        first = [rng.choice([0, 0, 1, 2, 9, -2]) for _ in range(2)]
        extent = tuple(range(start, start + rng.choice([1, 4, 5])) for start in first)
        u, expected = np.arange(np.prod(shape)).reshape(shape), np.zeros(size + 2 * MARGIN, int)
        raises = in_python(kernel.py_func, extent, np.int64(n), ids, u, expected[MARGIN:-MARGIN])

        whole = queue.zeros(expected.size, int)
        args = (n, queue.to_device(ids), queue.to_device(u), whole[MARGIN:-MARGIN])
        try:
            await queue.launch(kernel, extent, *args)
        except IndexError:
            outcomes.append(True)
        else:
            outcomes.append(False)
        got, context = await queue.to_host(whole), f"{source}\n{extent} {n} {shape} {size}"
        assert outcomes[-1] == raises, context
        assert not got[:MARGIN].any() and not got[-MARGIN:].any(), context
        assert raises or got.tolist() == expected.tolist(), context


@aa.function
def weight(pair, row, column):
    return pair[1][row, column]


@aa.kernel
def weigh(i, pair, column):
    pair[0][i] = weight(pair, i, column)
    return i


async def test_the_error_names_the_line_the_array_the_index_and_the_shape(queue):
    pair = queue.zeros(3), queue.zeros((3, 5))
    with pytest.raises(IndexError) as caught:
        await queue.launch(weigh, 3, pair, -6)
    line = inspect.getsourcelines(weight.py_func)[1] + 2
    assert str(caught.value) == (
        "index -6 is out of bounds for axis 1 of pair[1], which has shape (3, 5), "
        f'in weight, file "{__file__}", line {line}'
    )
    with pytest.raises(IndexError, match=f"index {2**64 - 1} is"):
        await queue.launch(weigh, 3, pair, np.uint64(2**64 - 1))


EXTENTS = {
    "an int": 5,
    "a falling range": range(3, -5, -1),
    "indices": aa.Indices([0, 4]),
    "faces": aa.Faces(np.arange(10).reshape(5, 2)),
    "many blocks": 300_000,
}


@pytest.mark.parametrize("extent", EXTENTS.values(), ids=EXTENTS)
async def test_every_kind_of_launch_is_checked(queue, extent):
    whole = queue.full(9, -1.0)
    pair = whole[3:6], queue.zeros((300_000, 1))
    for launch in (queue.launch, queue.launch_reduce):
        with pytest.raises(IndexError, match=r"of pair\[0\], which has shape \(3,\)"):
            await launch(weigh, extent, pair, 0)
    assert (await queue.to_host(whole))[[0, 1, 2, 6, 7, 8]].tolist() == [-1] * 6


@pytest.mark.parametrize(
    "access",
    [
        lambda i, x: x[1:][i + 1, 0],
        lambda i, x: x[..., i + 2].size,
        lambda i, x: x[None, :, i + 2].size,
        lambda i, x: x.flat[i + 6],
        lambda i, x: aa.local_array(2, float)[i + 2],
        lambda i, x: x.shape[i + 2],
    ],
)
async def test_views_and_other_containers_are_checked_too(queue, access):
    kernel, x = aa.kernel(access), queue.zeros((3, 2))
    assert await queue.launch_reduce(kernel, range(-1, 0), x) == access(-1, np.zeros((3, 2)))
    with pytest.raises(IndexError):
        await queue.launch_reduce(kernel, 2, x)


async def test_a_loop_between_bounds_from_memory_is_checked_against_each_array(queue):
    @aa.kernel
    def add_up(i, bounds, pair, seen):
        total = 0.0
        for k in range(bounds[i], bounds[i + 1]):
            seen[k] = 1
            total += pair[0][k] * pair[1][k]
        return total

    def run(start, stop, lengths):
        x, y, seen = (queue.full(length, 2.0) for length in lengths)
        return queue.launch_reduce(add_up, 1, queue.to_device([start, stop]), (x, y), seen)

    assert [await run(*bounds, (4, 4, 4)) for bounds in [(0, 4), (-4, 4), (9, 2)]] == [16, 32, 0]
    for lengths, name in [
        ((3, 4, 4), r"pair\[0\]"),
        ((4, 3, 4), r"pair\[1\]"),
        ((4, 4, 3), "seen"),
    ]:
        for bounds in [(0, 4), (-4, 0)]:
            with pytest.raises(IndexError, match=name):
                await run(*bounds, lengths)


async def test_an_array_of_indices_is_checked_on_the_cpu():
    async with aa.Queue("cpu") as queue:
        with pytest.raises(IndexError):
            await queue.launch(
                aa.kernel(lambda i, x, ids: x[ids].sum()), 1, np.ones(2), np.arange(3)
            )


async def test_functions_that_numba_marks_are_checked_even_inside_a_generator(queue):
    from numba import njit
    from numba.extending import register_jitable

    @register_jitable
    def put(x, k):
        x[k] = 7

    @njit
    def putting(x, count):
        for k in range(count):
            put(x, k)
            yield k

    @aa.kernel
    def both(i, x):
        put(x, i)
        for _ in putting(x, 6):
            pass

    whole = queue.zeros(6)
    with pytest.raises(IndexError, match="index 4 is"):
        await queue.launch(both, 4, whole[:4])
    assert (await queue.to_host(whole)).tolist() == [7, 7, 7, 7, 0, 0]


async def test_without_checks_a_negative_index_still_counts_from_the_end(queue):
    @aa.kernel(boundscheck=False)
    def reach(i, x, y):
        y[i] = x[i - 1] + 10 * x[i + 3]

    whole, y = queue.to_device(np.arange(6.0)), queue.zeros(3)
    queue.launch(reach, 3, whole[:3], y)
    assert (await queue.to_host(y)).tolist() == [32, 40, 51]
    with pytest.raises(TypeError, match="True or False"):
        aa.kernel(boundscheck="no")(reach.py_func)


@pytest.mark.parametrize("options", [{}, {"grain": 3}, {"block": 50}], ids=str)
@pytest.mark.parametrize("shape", [(70_000, 1), (1, 700), (3, 2, 5, 33), (66, 3, 2)], ids=str)
async def test_each_index_of_a_box_runs_once(queue, shape, options):
    @aa.kernel
    def count(index, x):
        x[index] += 1
        return x[index]

    x = queue.zeros(shape, np.int32)
    queue.launch(count, shape, x, **options)
    queue.launch(count, shape, x, block=1)  # On a GPU, more blocks than a grid has along y.
    assert await queue.launch_reduce(count, shape, x, **options) == 3 * x.size
    assert (await queue.to_host(x) == 3).all()
