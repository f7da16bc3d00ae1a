"""Failures in replays, and withdrawing them."""

import asyncio
import subprocess
import threading

import numpy as np
import pytest
from support import Boom, add, boom, busy, eventually, script, spin_until_set

import asyncaccel as aa
from asyncaccel.testing import held

FOREVER = 10**15


@aa.kernel
def fail_at(i, x, limit):
    if x[i] >= limit:
        raise ValueError("too large")


@aa.kernel
def unknown_method(i, x):
    x.no_such_method()


def counter(queue):
    x = queue.device.mapped(1)
    x[0] = 0
    return x


def endless(queue, x, with_host_task):
    with queue.record() as graph:
        queue.launch(add, 1, x, 1.0)
        if with_host_task:
            queue.host_task(id, x)
    return queue.replay(graph, FOREVER)


def test_the_first_failure_ends_a_replay_and_skips_what_follows(either):
    x, y = counter(either), counter(either)
    with either.record() as graph:
        either.launch(add, 1, x, 1.0)
        either.host_task(lambda x, y: x[0] == 3 and boom(), x, y, name="check")
        either.launch(add, 1, y, 1.0)
    replay = either.replay(graph, times=10)
    later = either.launch(add, 1, y, 100.0)
    with pytest.raises(Boom) as caught:
        replay.wait()
    assert "'check' (recorded at " + __file__ in caught.value.__notes__[0]
    assert caught.value.__notes__[0].endswith("in pass 3 of 10")
    assert "'replay'" in caught.value.__notes__[1]
    assert later.exception().__cause__ is caught.value
    either.drain().wait()
    assert (x[0], y[0]) == (3, 2)
    either.replay(graph, times=2).wait()
    assert (x[0], y[0]) == (5, 4)


@pytest.mark.parametrize("kind", [aa.Queue, aa.Scheduler])
@pytest.mark.parametrize("with_host_task", [False, True])
def test_a_cpu_kernel_that_raises_is_named_with_its_pass(kind, with_host_task):
    x, y = np.zeros(50_000), np.zeros(1)
    with kind("cpu") as queue:
        with queue.record() as graph:
            if with_host_task:
                queue.host_task(id, x)
            queue.launch(add, x.size, x, 1.0, after=queue.fill(y, 1))
            queue.memcpy(y, x[:1], after=queue.launch(fail_at, x.size, x, 4.0))
        with pytest.raises(ValueError, match=r"(?s)too large.*'fail_at'.*in pass 4 of 9"):
            queue.replay(graph, times=9).wait()
        assert (set(x), y[0]) == ({4}, 1)
        x[:] = 0
        queue.replay(graph, times=3).wait()
        assert y[0] == 3


def test_a_kernel_that_does_not_compile_fails_each_replay_before_anything_runs(queue):
    x = counter(queue)
    with queue.record() as graph:
        queue.launch(add, 1, x, 1.0)
        queue.launch(unknown_method, 1, x)
    for _ in range(2):
        with pytest.raises(aa.CompileError, match=r"task 'unknown_method' \(recorded at"):
            queue.replay(graph).wait()
    assert x[0] == 0


@pytest.mark.parametrize("replayed", [False, True])
def test_work_that_fails_to_start_lets_nothing_overtake_the_work_before_it(queue, replayed):
    x = counter(queue)
    with queue.record() as graph:
        queue.launch(unknown_method, 1, x)
    with busy(queue):
        task = queue.replay(graph) if replayed else queue.launch(unknown_method, 1, x)
        with pytest.raises(aa.CompileError):
            task.wait()
        later = queue.host_task(int)
        assert queue.statistics().held
        assert not later.done()
    assert later.wait() == 0


def test_an_unseen_failure_is_raised_once_by_drain(queue):
    both_running = threading.Barrier(2)
    with queue.record() as graph:
        for _ in range(2):
            queue.host_task(lambda: (both_running.wait(), boom()), detached=True)
    queue.replay(graph, times=5)
    with pytest.raises(Boom, match="also raised Boom"):
        queue.drain().wait()
    queue.drain().wait()
    assert queue.statistics().failed == 1


@pytest.mark.parametrize("with_host_task", [False, True])
def test_a_replay_behind_a_failure_is_skipped(with_host_task):
    x, flag = np.zeros(1), np.zeros(2, np.int32)
    with aa.Queue("cpu") as queue:
        with queue.record() as graph:
            queue.launch(add, 1, x, 1.0)
            if with_host_task:
                queue.host_task(id, x)
        queue.compile(fail_at, x, 0.0)
        queue.replay(graph, times=0).wait()
        queue.launch(spin_until_set, 1, flag)
        queue.launch(fail_at, 1, x, 0.0)
        replay = queue.replay(graph, times=5)
        flag[0] = 1
        with pytest.raises(aa.DependencyError) as caught:
            replay.wait()
        assert isinstance(caught.value.__cause__, ValueError)
    assert x[0] == 0


@pytest.mark.parametrize("with_host_task", [False, True])
def test_only_a_replay_that_has_not_started_can_be_cancelled_alone(queue, with_host_task):
    x = counter(queue)
    with held(queue):
        assert endless(queue, x, with_host_task).cancel()
    queue.drain().wait()
    assert x[0] == 0
    replay = endless(queue, x, with_host_task)
    eventually(lambda: x[0])
    assert not replay.cancel()
    assert queue.cancel() == 1


@pytest.mark.parametrize("with_host_task", [False, True])
def test_cancelling_the_queue_withdraws_the_remaining_passes(either, with_host_task):
    x, copy = counter(either), counter(either)
    replay = endless(either, x, with_host_task)
    eventually(lambda: x[0] > 2)
    assert either.cancel() == 1
    with pytest.raises(aa.TaskCancelled):
        replay.wait()
    either.memcpy(copy, x)
    either.drain().wait()
    assert copy[0] == x[0]


@pytest.mark.parametrize("with_host_task", [False, True])
async def test_a_timeout_leaves_the_block_without_running_all_passes(device, with_host_task):
    with pytest.raises(TimeoutError):  # noqa: PT012
        async with asyncio.timeout(None) as limit, aa.Queue(device) as queue:
            x = counter(queue)
            replay = endless(queue, x, with_host_task)
            await asyncio.to_thread(eventually, lambda: x[0])
            limit.reschedule(0)
            await replay
    assert replay.cancelled()
    assert queue.idle


def test_a_withdrawn_replay_keeps_its_place_and_reports_a_late_failure(queue):
    started, release = threading.Event(), threading.Event()
    with queue.record() as graph:
        queue.host_task(lambda: (started.set(), release.wait(), boom()))
    replay = queue.replay(graph, times=3)
    started.wait()
    assert queue.cancel() == 1
    later = queue.marker()
    assert replay.cancelled()
    assert not later.done()
    release.set()
    later.wait()
    with pytest.raises(Boom):
        queue.drain().wait()


def test_a_withdrawn_cpu_replay_reports_a_kernel_that_fails_in_its_last_pass():
    x, flag = np.zeros(1), np.zeros(2, np.int32)
    with aa.Queue("cpu") as queue:
        with queue.record() as graph:
            queue.launch(spin_until_set, 1, flag)
            queue.launch(fail_at, 1, x, 0.0)
        queue.replay(graph, times=3)
        eventually(lambda: flag[1])
        assert queue.cancel() == 1
        flag[0] = 1
        with pytest.raises(ValueError, match="in pass 1 of 3"):
            queue.drain().wait()


def test_a_replay_whose_steps_have_all_started_is_not_withdrawn(queue):
    started, release = threading.Event(), threading.Event()
    with queue.record() as graph:
        queue.host_task(lambda: (started.set(), release.wait()))
    replay = queue.replay(graph)
    started.wait()
    assert queue.cancel() == 0
    release.set()
    assert replay.wait() is None


def test_an_index_out_of_bounds_stops_a_replay(device):
    @aa.kernel
    def poke(i, x):
        x[int(x[0])] += 0

    with aa.Queue(device) as queue:
        x = queue.zeros(3)
        with queue.record() as graph:
            queue.launch(add, 1, x, 1.0)
            queue.launch(poke, 1, x)
        # A GPU runs the passes that it has been given, and cannot tell which of them failed.
        where = "pass 3" if device.kind == "cpu" else "one of the passes 1 to 9"
        with pytest.raises(IndexError, match=rf"(?s)index 3 is.*'poke'.* in {where} of 9"):
            queue.replay(graph, times=9).wait()
        assert queue.to_host(x).wait()[0] == (3 if device.kind == "cpu" else 9)


def test_an_exception_ends_a_program_in_the_middle_of_a_replay(device):
    source = """
        queue = aa.Queue()
        x = queue.device.mapped(1)
        x[0] = 0
        with queue.record() as graph:
            queue.launch(add, 1, x, 1.0)
        queue.replay(graph, times=10**15)
        eventually(lambda: x[0])
        sys.excepthook = lambda *error: print("leaving")
        boom()
    """
    done = subprocess.run(script(source, device), capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout, done.stderr) == (1, "leaving\n", "")
