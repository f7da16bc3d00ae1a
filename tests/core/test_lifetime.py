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
