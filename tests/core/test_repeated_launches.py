"""A launch that is like an earlier one reuses its template, and must behave as the first did."""

import gc
import weakref

import numpy as np
import pytest
from support import Boom, add, boom, busy, shift_in

import asyncaccel as aa
from asyncaccel.testing import held


@aa.kernel
def mark(index, x):
    x[index] += 1


@pytest.mark.parametrize("options", [{}, {"block": 32, "grain": 3}, {"name": "n", "timed": True}])
@pytest.mark.parametrize(
    ("shape", "extents"),
    [
        (700, [0, 1, 257, 700, 3]),
        (700, [range(3, 9), range(600, 1, -7), range(0), range(3, 10)]),
        ((9, 40), [(9, 40), (2, 3), (range(1, 8), 33), (range(1, 8, 2), range(5, 6))]),
    ],
)
@pytest.mark.parametrize("is_held", [False, True])
def test_each_covers_its_own_extent(queue, shape, extents, options, is_held):
    x, expected = queue.zeros(shape), np.zeros(shape)
    for extent in extents:
        queue.launch(mark, extent, x, **options).wait()
        axes = extent if isinstance(extent, tuple) else (extent,)
        expected[np.ix_(*(np.arange(n) if isinstance(n, int) else n for n in axes))] += 3
    with (held if is_held else busy)(queue):
        tasks = [queue.launch(mark, extent, x, **options) for extent in extents * 2]
    np.testing.assert_array_equal(queue.to_host(x).wait(), expected)
    assert {task.name for task in tasks} == {options.get("name", "mark")}
    assert all(task.elapsed >= 0 for task in tasks if options.get("timed"))


@pytest.mark.parametrize(
    ("extent", "options", "error"),
    [
        (-1, {}, ValueError),
        (2**70, {}, ValueError),
        (1.0, {}, TypeError),
        ((1.0,), {}, TypeError),
        (1, {"block": 32.0}, TypeError),
        (1, {"grain": 0}, ValueError),
        (1, {"shared_bytes": 8}, TypeError),
        (1, {"after": [object()]}, TypeError),
    ],
)
def test_mistakes_are_refused_however_like_an_earlier_launch(queue, extent, options, error):
    x = queue.zeros(1)
    for _ in range(2):
        queue.launch(mark, 1, x, block=32).wait()
        queue.launch(mark, (1,), x).wait()
    with pytest.raises(error):
        queue.launch(mark, extent, x, **options)
    assert queue.to_host(x).wait().tolist() == [4]


def test_scalars_and_arrays_are_each_launchs_own(queue):
    x, y = queue.zeros(1), queue.zeros(1)
    with busy(queue):
        for array, digit in [(x, 1), (x, 1), (x, 2), (y, 2), (y, 2), (x, 3)]:
            queue.launch(shift_in, 1, array, digit)
    assert [queue.to_host(each).wait()[0] for each in (x, y)] == [1123, 22]


def test_after_orders_and_skips(queue):
    x = queue.zeros(1)
    with aa.Queue(queue.device) as other:
        with busy(other):
            first = other.launch(shift_in, 1, x, 1, after=queue.marker())
            queue.launch(shift_in, 1, x, 2, after=[first])
        assert queue.to_host(x).wait().tolist() == [12]
        failed = other.host_task(boom)
        with pytest.raises(aa.DependencyError):
            queue.launch(shift_in, 1, x, 3, after=failed).wait()
        assert isinstance(failed.exception(), Boom)
    assert queue.to_host(x).wait().tolist() == [12]


def test_arguments_live_until_the_last_launch_that_shares_them_has_ended(queue):
    x = queue.zeros(1)
    alive = weakref.ref(x)
    with busy(queue):
        tasks = [queue.launch(add, 1, x, 1.0) for _ in range(3)]
        del x
        gc.collect()
        assert alive() is not None
    tasks[-1].wait()
    assert alive() is None


def test_a_kernel_goes_away_with_its_last_task(queue):
    kernel = aa.kernel(mark.py_func)
    x, alive = queue.zeros(1), weakref.ref(kernel)
    for _ in range(3):
        queue.launch(kernel, 1, x).wait()
    del kernel
    gc.collect()
    assert alive() is None


def test_extents_that_never_repeat_are_not_all_remembered(queue):
    kernel, x = aa.kernel(mark.py_func), queue.zeros(1500)
    queue.launch(kernel, range(0), x).wait()
    for start in range(1500):
        queue.launch(kernel, range(start, start + 1), x)
    assert (queue.to_host(x).wait() == 1).all()
    assert len(kernel.templates) <= 1024


def test_a_signal_handlers_exception_is_not_taken_for_a_refusal(queue, monkeypatch):
    def interrupted(*args):
        raise Boom

    monkeypatch.setattr(queue._backend, "lower_launch", interrupted)
    with pytest.raises(Boom):
        queue.launch(aa.kernel(mark.py_func), 1, queue.zeros(1))


def test_one_cannot_join_a_capture_of_its_queues_own_stream(queue):
    if queue.native is None:
        pytest.skip("needs a stream")
    x = queue.zeros(1)
    for _ in range(3):
        queue.launch(add, 1, x, 1.0).wait()
    with queue.native as stream:
        stream.begin_capture()
        try:
            with pytest.raises(aa.Error, match="being captured"):
                queue.launch(add, 1, x, 1.0)
        finally:
            stream.end_capture()
        with busy(queue):
            queue.launch(add, 1, x, 1.0)
    assert queue.to_host(x).wait().tolist() == [4]
