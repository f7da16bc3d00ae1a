"""What a Scheduler orders, what it lets pass, and what a failure stops."""

import gc
import threading
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
from marks import needs_concurrent_streams
from support import Boom, add, boom, busy, eventually, release, shift_in, spin_until_set, warm_up

import asyncaccel as aa
from asyncaccel._task import graph
from asyncaccel.testing import held


@aa.kernel
def copy(i, source, target):
    target[i] = source[i]


@aa.kernel
def take_ticket(_, counter, ticket):
    ticket[0] = aa.atomic_add(counter, 0, 1)


@contextmanager
def occupied(scheduler, *args, **options):
    """A host task on `args` that lasts as long as the block."""
    gate = threading.Event()
    try:
        yield scheduler.host_task(lambda *_: gate.wait(), *args, **options)
    finally:
        gate.set()


def failing(*_):
    boom()


def fetch(scheduler, array):
    return scheduler.to_host(array).wait().tolist()


def is_held(task):
    return graph.info(task).state == graph.State.HELD


def test_readers_pass_each_other_and_a_writer_waits_for_them(scheduler):
    x, y = scheduler.full(3, 1.0), scheduler.zeros(3)
    with occupied(scheduler, aa.read(x)):
        scheduler.launch(copy, 3, x, y).wait()
        writer = scheduler.launch(add, 3, x, 1.0)
        reader = scheduler.to_host(x)
        assert fetch(scheduler, y) == [1, 1, 1]
        assert is_held(writer)
        assert is_held(reader)
    assert reader.wait().tolist() == [2, 2, 2]


def test_interleaved_tiles_conflict_only_where_they_share_an_element(scheduler):
    matrix = scheduler.zeros((6, 6))
    with occupied(scheduler, [(matrix[:3, :3:2],)]):
        apart = [matrix[:3, 3:], matrix[:, 1], matrix[3:], matrix.T[1::2, :3]]
        aa.all_of([scheduler.fill(view, 1) for view in apart]).wait()
        assert is_held(scheduler.fill(matrix[2:4, 2:4], 2))


def test_declared_parts_of_one_array_do_not_conflict(scheduler):
    x = scheduler.zeros(6)
    with occupied(scheduler, aa.write(x, slice(4, None))):
        scheduler.launch(add, 4, aa.write(x, range(4)), 1.0).wait()
        assert is_held(scheduler.launch(add, 4, x, 1.0))


def test_after_orders_tasks_that_do_not_conflict(scheduler):
    with occupied(scheduler) as first:
        assert is_held(scheduler.launch(add, 1, scheduler.zeros(1), 1.0, after=first))


def test_a_marker_follows_and_precedes_everything(scheduler):
    x = scheduler.zeros(1)
    with occupied(scheduler):
        scheduler.launch(add, 1, x, 1.0).wait()
        tasks = [scheduler.marker(), scheduler.host_task(int), scheduler.fill(x, 5)]
        assert all(map(is_held, tasks))
    assert fetch(scheduler, x) == [5]


def test_nothing_waits_for_a_detached_task_but_drain(scheduler):
    x = scheduler.zeros(1)
    with occupied(scheduler, x, detached=True):
        scheduler.launch(add, 1, x, 1.0).wait()
        scheduler.marker().wait()
        assert not scheduler.drain().done()


def test_held_stops_all_later_work_and_ties_it_to_no_earlier_work(scheduler):
    with occupied(scheduler):
        with held(scheduler):
            tasks = [scheduler.host_task(int), scheduler.fill(scheduler.empty(1), 1)]
            assert all(map(is_held, tasks))
        aa.all_of(tasks).wait()


def test_without_inference_only_after_and_markers_order(device):
    with aa.Scheduler(device, infer=False) as scheduler:
        x = scheduler.zeros(1)
        with occupied(scheduler, x) as first:
            scheduler.launch(shift_in, 1, x, 1).wait()
            scheduler.launch(shift_in, 1, x, 2, after=first)
            scheduler.marker()
            last = scheduler.to_host(x)
        assert last.wait().tolist() == [12]


def test_without_inference_a_new_array_is_still_filled_first(device):
    with aa.Scheduler(device, infer=False) as scheduler, held(scheduler):
        x = scheduler.full(1 << 16, 3.0)
        (filling,) = [task for task in scheduler._group.unfinished if task.name == "fill"]
        assert filling in graph.info(scheduler.to_host(x[-2:])).predecessors


@needs_concurrent_streams
def test_a_kernel_passes_one_that_is_running(scheduler):
    x = scheduler.zeros(1)
    with busy(scheduler) as spinning:
        for digit in (1, 2, 3):
            scheduler.launch(shift_in, 1, x, digit)
        assert fetch(scheduler, x) == [123]
        assert not spinning.done()


def test_kernels_follow_each_other_without_python(scheduler):
    flag, done = scheduler.device.mapped(2, np.int32), scheduler.device.mapped(2, np.int32)
    flag[:] = done[:] = 0
    for kernel, *args in ((spin_until_set, flag), (copy, flag, done)):
        scheduler.compile(kernel, *args).wait()
    spinning = scheduler.launch(spin_until_set, 1, flag)
    scheduler.launch(copy, 1, flag, done)
    with graph.lock:  # so that no thread can move a task on
        release(flag, spinning)
        eventually(lambda: done[0])


@pytest.mark.parametrize("obstacle", [held, busy])
def test_ready_tasks_start_by_priority(device, obstacle):
    if device.kind == "cuda" and obstacle is busy:
        pytest.skip("a stream keeps the order in which it was given its work")
    priorities = [3, 1, 4, 0, 5, 2]
    with aa.Scheduler(device, width=1) as scheduler:
        counter, tickets = scheduler.zeros(1, int), scheduler.zeros((6, 1), int)
        scheduler.compile(take_ticket, counter, tickets[0]).wait()
        with obstacle(scheduler):
            for ticket, priority in zip(tickets, priorities, strict=True):
                scheduler.launch(take_ticket, 1, aa.read(counter), ticket, priority=priority)
        assert fetch(scheduler, tickets[:, 0]) == priorities


def test_every_call_takes_a_priority(scheduler):
    x, out = scheduler.zeros(2), np.empty(2)

    @aa.kernel
    def item(i, x):
        return x[i]

    with held(scheduler):
        tasks = [
            scheduler.memset(x, 0, priority=-1),
            scheduler.fill(x[:1], 2, priority=-1),
            scheduler.memcpy(x[1:], x[:1], priority=-1),
            scheduler.compile(add, x, 1.0, priority=-1),
            scheduler.launch(add, 2, x, 1.0, priority=-1),
            scheduler.call(scheduler.device.xp.negative, x, x, priority=-1),
            scheduler.marker(priority=-1),
            scheduler.to_host(x, out, priority=-1),
            scheduler.host_task(sum, out, priority=-1),
            scheduler.launch_reduce(item, 2, x, priority=-1),
        ]
        assert {graph.info(task).priority for task in tasks} == {-1}
        assert graph.info(scheduler.marker()).priority == 0
    assert aa.all_of(tasks).wait()[-2:] == [-6, -6]


def test_bad_settings_are_refused(scheduler):
    with pytest.raises(TypeError, match="priority must be an int, not 'high'"):
        scheduler.marker(priority="high")
    with pytest.raises(ValueError, match="width must be from 1"):
        aa.Scheduler(scheduler.device, width=0)


def test_a_failure_stops_only_its_dependants_until_it_is_seen(scheduler):
    x, y, z = (scheduler.zeros(1) for _ in range(3))
    failed = scheduler.host_task(failing, x)
    eventually(failed.done)
    skipped = [scheduler.launch(copy, 1, x, y), scheduler.to_host(y)]
    scheduler.launch(add, 1, z, 1.0)
    assert fetch(scheduler, z) == [1]
    with pytest.raises(aa.DependencyError) as caught:
        skipped[1].wait()
    assert isinstance(caught.value.__cause__, Boom)
    scheduler.launch(add, 1, y, 2.0)
    assert fetch(scheduler, y) == [2]


def test_a_failure_stops_a_marker_and_is_raised_by_closing(device):
    scheduler = aa.Scheduler(device)
    eventually(scheduler.host_task(boom).done)
    marker = scheduler.marker()
    with pytest.raises(Boom):
        scheduler.close()
    assert isinstance(marker.exception(), aa.DependencyError)
    with pytest.raises(aa.ClosedError):
        scheduler.marker()


def test_a_failure_does_not_stop_a_new_array_at_the_same_address(scheduler):
    memory = bytearray(8)
    with occupied(scheduler) as gate:
        first = scheduler.host_task(boom, after=gate)
        skipped = scheduler.host_task(len, np.frombuffer(memory), after=first)
    eventually(lambda: scheduler.idle)
    assert scheduler.host_task(len, np.frombuffer(memory)).wait() == 1
    assert isinstance(skipped.exception(), aa.DependencyError)


def test_work_behind_a_cancelled_task_still_follows_the_work_before_it(scheduler):
    x = scheduler.zeros(1)
    with occupied(scheduler, aa.read(x)):
        assert scheduler.launch(shift_in, 1, x, 1).cancel()
        assert is_held(scheduler.launch(shift_in, 1, x, 2))
    assert fetch(scheduler, x) == [2]


def test_leaving_on_an_exception_withdraws_what_has_not_started(device):
    def leave():
        with aa.Scheduler(device) as scheduler, aa.Queue(device) as other, held(other):
            tasks.append(scheduler.host_task(int, after=other.marker()))
            assert scheduler.cancel() == 1
            boom()

    tasks = []
    with pytest.raises(Boom):
        leave()
    assert tasks[0].cancelled()


@pytest.mark.parametrize("fails", [False, True])
def test_crowds_of_tasks_are_joined_and_keep_their_order(scheduler, fails):
    x, seen = scheduler.zeros(40), scheduler.zeros((40, 40))
    with held(scheduler):
        if fails:
            scheduler.host_task(failing, x[7:8])
        for _ in range(2):
            for k in range(40):
                scheduler.launch(add, 1, x[k : k + 1], 1.0)
            tasks = [scheduler.launch(copy, 40, x, row) for row in seen]
        assert max(len(graph.info(task).predecessors) for task in tasks) < 4
    if fails:
        with pytest.raises(Boom):
            scheduler.drain().wait()
        assert all(isinstance(task.exception(), aa.DependencyError) for task in tasks)
    assert (np.array(fetch(scheduler, seen)) == (0 if fails else 2)).all()


def test_finished_tasks_and_their_arrays_are_forgotten(scheduler):
    x = scheduler.zeros(4)
    with occupied(scheduler):
        tasks = [scheduler.launch(add, 4, x, 1.0, priority=1), scheduler.to_host(x)]
        aa.all_of(tasks).wait()
        references = [weakref.ref(each) for each in (x, *tasks)]
        del x, tasks
        eventually(lambda: gc.collect() >= 0 and not any(each() is not None for each in references))


def test_a_long_backlog_runs_in_order(scheduler):
    warm_up(scheduler)
    x = scheduler.zeros((3, 1))
    with held(scheduler):
        for k in range(1500):
            scheduler.launch(add, 1, x[k % 3], 1.0)
    assert fetch(scheduler, x) == [[500]] * 3


async def test_it_is_awaited_like_a_queue(device):
    async def doubled(array):
        array *= 2

    async with aa.Scheduler(device) as scheduler:
        x = device.mapped(2)
        scheduler.fill(x, 1)
        scheduler.host_task(doubled, aa.write(x))
        await scheduler.launch(add, 2, x, 1.0)
    assert x.tolist() == [3, 3]
