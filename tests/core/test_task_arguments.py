"""A Task where an array belongs is a dependency, and is replaced by its result."""

import threading
from collections import namedtuple

import numpy as np
import pytest
from support import Boom, add, boom, shift_in

import asyncaccel as aa
from asyncaccel._task import graph
from asyncaccel.testing import held

Pair = namedtuple("Pair", "left right")


@aa.kernel
def element(i, x):
    return x[i]


@aa.kernel
def add_pair(i, pair, out):
    out[i] = pair.left[i] + pair.right[i]


@pytest.fixture(params=[aa.Queue, aa.Scheduler])
def any_queue(request, device):
    with request.param(device) as queue:
        yield queue


def made(queue, *values):
    return queue.call(queue.device.xp.array, [float(value) for value in values])


async def test_a_librarys_output_flows_through_every_kind_of_call(any_queue):
    queue, copy = any_queue, any_queue.empty(3)
    with held(queue):
        x, total, host = made(queue, 1, 2, 3), made(queue, 0), queue.host_task(np.empty, 3)
        queue.launch(shift_in, 3, x, 4)
        queue.memcpy(copy, x)
        summed = queue.launch_reduce(element, 3, x)
        queue.launch_reduce(element, 3, x, op=aa.MAX, out=total)
        before = queue.to_host(x, host)
        queue.fill(x, 7)
        filled = queue.to_host(x)
        queue.memset(x, 0)
        results = [before, filled, *map(queue.to_host, (x, copy, total))]
    assert await summed == 72
    expected = [[14, 24, 34], [7, 7, 7], [0, 0, 0], [14, 24, 34], [34]]
    assert [each.tolist() for each in await aa.all_of(results)] == expected
    assert before.result() is host.result()


async def test_one_may_be_in_a_tuple_or_give_a_scalar(any_queue):
    queue, out = any_queue, any_queue.zeros(2)
    queue.launch(add_pair, 2, Pair(made(queue, 1, 2), made(queue, 10, 20)), out)
    queue.launch(add, 2, out, queue.launch_reduce(element, 2, out))
    assert (await queue.to_host(out)).tolist() == [44, 55]


async def test_a_result_that_is_a_view_of_another_array_keeps_the_order_of_submission(any_queue):
    queue, x = any_queue, any_queue.zeros(2)
    with held(queue):
        view = queue.call(lambda: x[:1])
        for digit, array in enumerate((x, view, x, view), 1):
            queue.launch(shift_in, 1, array, digit)
    assert (await queue.to_host(x)).tolist() == [1234, 0]


async def test_one_of_another_queue_is_waited_for_and_its_failure_skips(queue):
    go = threading.Event()
    async with aa.Queue(queue.device) as other:
        other.host_task(go.wait)
        download = queue.to_host(made(other, 5))
        assert not download.done()
        go.set()
        assert (await download).tolist() == [5]
        with pytest.raises(aa.DependencyError) as caught:
            await queue.launch(add, 1, other.call(boom), 1.0)
        assert isinstance(caught.value.__cause__, Boom)


async def test_a_result_that_does_not_fit_fails_the_task(queue):
    with pytest.raises(TypeError, match="not str"):
        await queue.launch(add, 1, queue.call(str), 1.0)
    with pytest.raises(ValueError, match=r"cannot copy shape \(2,\) into \(3,\)"):
        await queue.memcpy(queue.empty(3), made(queue, 1, 2))


async def test_the_fill_value_is_read_at_the_call_and_the_task_has_its_usual_name(queue):
    value = np.array(1.0)
    with held(queue):
        x = made(queue, 0)
        tasks = [queue.fill(x, value), queue.launch(add, 1, x, 1.0)]
        value[...] = 9
    assert (await queue.to_host(x)).tolist() == [2]
    assert [task.name for task in tasks] == ["fill", "add"]


def test_a_recording_and_to_device_refuse_one_with_the_way_out(queue):
    x = made(queue, 1)
    with pytest.raises(TypeError, match=r"use queue\.memcpy"):
        queue.to_device(x)
    with pytest.raises(aa.Error, match="allocate the array before"), queue.record():
        queue.launch(add, 1, x, 1.0)


@pytest.mark.ranks(2)
async def test_a_reduction_across_ranks_takes_one(comm, queue):
    assert await queue.launch_reduce(element, 2, made(queue, 1, comm.rank), comm=comm) == 3


@pytest.mark.ranks(2)
async def test_but_not_for_its_out(comm, queue):
    with pytest.raises(TypeError, match="out= cannot be a Task"):
        queue.launch_reduce(element, 1, queue.zeros(1), out=made(queue, 0), comm=comm)


async def test_a_new_array_beside_one_is_filled_first_even_without_inference(device):
    async with aa.Scheduler(device, infer=False) as scheduler:
        source = made(scheduler, 7)
        await source
        with graph.lock:  # so that the fill is still there to be followed
            y = scheduler.full(1 << 20, 1.5)
            copy = scheduler.memcpy(y[-1:], source)
            assert "fill" in [graph.info(t).operation.label for t in graph.info(copy).ordered_after]
        await scheduler.marker()
        assert (await scheduler.to_host(y[-2:])).tolist() == [1.5, 7]
