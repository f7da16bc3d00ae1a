"""Assignments to rows, which are loops; and local arrays."""

import numpy as np
import pytest

import asyncaccel as aa


def copy(i, x, y):
    y[i] = x[i]


def axpy(i, x, y):
    y[i] += 2 * x[i]


def mixed(i, x, y):
    y[i, 1:] = -x[i, :-1] * y[i, 1:] + abs(x[i, :1] - 3) / np.sqrt(x[i, 1:] + 1)
    y[i, :1] = 7


def columns(i, x, y):
    if i == 0:
        y[:, 0] = y[:, 1] + x[:, 2]
        y[:, 2] *= y[:, 3]
        y[:2] -= x[0]


def shift_down(i, x, y):
    y[i, :-1] = y[i, 1:]


def from_tuple(i, x, y):
    y[i] = (i, 0.5, x[i, 0], True)


def through_local(i, x, y):
    row = aa.local_array(4, float)
    row[:] = y[i, ::-1]
    row **= 2
    y[i] = row


def shift_up(i, x, y):
    y[i, 1:] = y[i, :-1]


def reverse(i, x, y):
    y[i] += y[i, ::-1]


async def run(queue, function, order="C"):
    x, expected = np.arange(12.0).reshape(3, 4), np.arange(50.0, 62).reshape(3, 4)
    y = queue.to_device(expected) if order == "C" else queue.to_device(expected.T).T
    await queue.launch(aa.kernel(function), 3, queue.to_device(x), y)
    for i in range(3):
        function(i, x, expected)
    np.testing.assert_allclose(await queue.to_host(y), expected, rtol=1e-15)


@pytest.mark.parametrize(
    "function", [copy, axpy, mixed, columns, shift_down, from_tuple, through_local]
)
async def test_an_assignment_to_a_row_is_numpys(queue, function):
    await run(queue, function, "F" if function in (columns, shift_down) else "C")


@pytest.mark.parametrize("function", [shift_up, reverse])
async def test_sides_that_overlap_are_copied_first_or_refused(queue, function):
    if queue.device.kind == "cpu":
        await run(queue, function)
    else:
        with pytest.raises(ValueError, match="overlap"):
            await run(queue, function)


@aa.function
def first(row):
    return row[0]


async def test_an_expression_means_the_same_with_calls_and_conditions_in_it(queue):
    @aa.kernel
    def differences(i, a, b, y):
        y[i, 0] = (a[i] - b[i]) * (1.0 if i == 0 else 2.0)
        y[i, 1] = (a[i] - b[i]) / first(a[i]) + 2 * a[i] / a[i].sum()
        y[i, 1] += (1, 0.5)
        y[i, 0, 1] = a[i, 1, ...]

    a, b, y = (
        queue.full((2, 2), 10, np.uint8),
        queue.full((2, 2), 20, np.uint8),
        queue.zeros((2, 2, 2)),
    )
    queue.launch(differences, 2, a, b, y)
    assert (await queue.to_host(y)).tolist() == [[[-10, 10], [1, 0.5]], [[-20, 10], [1, 0.5]]]


async def test_an_update_in_place_does_not_turn_floats_into_integers(queue):
    def halve(i, x):
        x[i] /= 2

    with pytest.raises(aa.CompileError, match="float64, which does not fit an array of int64"):
        await queue.launch(aa.kernel(halve), 1, queue.zeros((1, 2), int))


async def test_rows_must_be_of_one_length(queue):
    y = queue.zeros((2, 3))
    with pytest.raises(ValueError, match="cannot assign 4 elements along an axis of 3"):
        await queue.launch(aa.kernel(axpy), 2, queue.full((2, 4), 1.0), y)
    assert not (await queue.to_host(y)).any()


async def test_the_right_side_is_read_before_a_call_that_changes_it():
    @aa.function
    def wipe(x):
        x[:] = 0
        return 0

    @aa.kernel
    def late(_, x, y):
        y[wipe(x)] = x - 3 * x

    y = np.zeros((1, 2))
    async with aa.Queue("cpu") as queue:
        await queue.launch(late, 1, np.ones(2, np.uint8), y)
    assert y.tolist() == [[-2, -2]]


def kept_from_the_last_pass(i):
    old = aa.local_array(1, float)
    for _ in range(5):
        new = aa.local_array(1, float)
        new[0] = old[0] + 1
        old = new[:]
    return old[0]


def kept_in_a_list(i):
    rows = []
    for _ in range(2):
        rows.append(aa.local_array(1, float))
    return rows[0][0]


@aa.function
def made_here():
    return aa.local_array(1, float), 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (kept_from_the_last_pass, "last pass"),
        (kept_in_a_list, "last pass"),
        (lambda i: made_here()[1], "cannot be returned"),
        (lambda i: aa.local_array(10**6, float)[i], "takes 8,000,000"),
    ],
)
async def test_a_local_array_that_would_not_be_as_in_python_is_refused(queue, function, message):
    with pytest.raises(aa.CompileError, match=message):
        await queue.launch_reduce(aa.kernel(function), 1)


async def test_local_arrays_may_be_large_swapped_and_made_in_a_loop(queue):
    @aa.kernel
    def fibonacci(i):
        old, new = aa.local_array(4096, float), aa.local_array(4096, float)
        old[i] = old[i + 1] = 1.0
        for _ in range(5):
            pair = aa.local_array(2, float)
            pair += old[i : i + 2]
            new[i], new[i + 1] = pair[1], pair[0] + pair[1]
            old, new = new, old
        return old[i + 1]

    assert await queue.launch_reduce(fibonacci, 2) == 2 * 13
