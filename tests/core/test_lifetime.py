import gc
import threading
import weakref

import numpy as np
import pytest
from support import add, boom, busy, eventually

import asyncaccel as aa
from asyncaccel.testing import held


class Thing:
    pass


@pytest.mark.parametrize("gate", [held, busy])
async def test_arguments_live_until_the_task_ends_and_no_longer(queue, gate):
    x, thing, argument = queue.zeros(8), Thing(), Thing()
    alive = [weakref.ref(each) for each in (x, thing, argument)]
    with gate(queue):
        tasks = [queue.launch(add, 8, x, 1.0, keep=thing), queue.host_task(id, argument)]
        del x, thing, argument
        assert all(ref() is not None for ref in alive)
    await tasks[-1]
    assert all(ref() is None for ref in alive)


def test_arguments_are_gone_for_whoever_finds_the_task_done(queue):
    argument, is_resolved, was_looked_at = Thing(), threading.Event(), threading.Event()
    alive = weakref.ref(argument)

    class Slow:
        def __del__(self):  # holds up the thread that is letting go
            is_resolved.set()
            was_looked_at.wait()

    with held(queue):
        task = queue.host_task(id, argument, keep=Slow())
        del argument
    is_resolved.wait()
    try:
        assert task.done()
        assert alive() is None
    finally:
        was_looked_at.set()


async def test_kept_objects_outlive_the_list_that_they_came_in(queue):
    things = [Thing()]
    alive = weakref.ref(things[0])
    with held(queue):
        queue.marker(keep=things)
        things.clear()
        assert alive() is not None


def test_arguments_are_released_although_nobody_waits(queue):
    x = queue.zeros(8)
    alive = weakref.ref(x)
    with busy(queue):
        task = queue.launch(add, 8, x, 1.0)
        del x
    eventually(lambda: alive() is None)
    assert task.done()


async def test_a_queue_does_not_keep_its_last_result(queue):
    alive = weakref.ref(await queue.host_task(Thing))
    eventually(lambda: alive() is None)
    assert queue.idle


async def test_a_skipped_task_releases_its_arguments(queue):
    thing = Thing()
    alive = weakref.ref(thing)
    failed = queue.host_task(boom)
    skipped = queue.host_task(id, thing)
    del thing
    eventually(lambda: queue.idle)
    assert alive() is None
    assert skipped.exception().__cause__ is failed.exception()


async def test_a_dropped_temporary_is_not_reused_under_a_delayed_copy(queue):
    result, used = queue.zeros(64), queue.device.memory_info().used
    with busy(queue):
        queue.memcpy(result, queue.to_device(np.full(64, 1.0)))
        async with aa.Queue(queue.device) as other:
            junk = [other.empty(64), queue.full(64, 9.0)]
    assert ((await queue.to_host(result)) == 1).all()
    del junk
    assert queue.device.memory_info().used <= used


async def test_a_dropped_pinned_source_is_not_reused_under_a_delayed_copy(queue):
    x = queue.empty(64)
    with busy(queue):
        source = queue.device.pinned(64)
        source[:] = 1
        queue.memcpy(x, source)
        del source
        queue.device.pinned(64)[:] = 9
    assert ((await queue.to_host(x)) == 1).all()


def test_the_work_of_a_dropped_queue_still_runs(device):
    ran = threading.Event()
    queue = aa.Queue(device)
    with busy(queue):
        queue.host_task(ran.set)
        del queue
    assert ran.wait(60)


def test_a_detached_task_does_not_keep_the_queues_last_result(queue):
    go = threading.Event()
    queue.host_task(go.wait, detached=True)
    try:
        alive = weakref.ref(queue.host_task(Thing).wait())
        eventually(lambda: alive() is None)
        assert not queue.idle
    finally:
        go.set()


def test_an_array_that_stores_its_own_recording_is_collected(queue):
    class Field(np.ndarray):
        pass

    field = queue.device.mapped(4).view(Field)
    with queue.record() as field.step:
        queue.launch(add, 4, field, 1.0)
    queue.replay(field.step).wait()
    alive = weakref.ref(field)
    del field
    eventually(lambda: (gc.collect(), alive() is None)[1])


def test_an_extent_does_not_keep_the_kernels_that_ran_over_it(queue):
    cells, x = aa.Indices([0, 2]), queue.zeros(3)

    @aa.kernel
    def mark(i, x):
        x[i] = 1

    for _ in range(2):
        queue.launch(mark, cells, x).wait()
    alive = weakref.ref(mark)
    del mark
    eventually(lambda: (gc.collect(), alive() is None)[1])
