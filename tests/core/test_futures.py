"""Futures in `after=`, and Tasks where asyncio takes futures."""

import asyncio
import concurrent.futures
import contextvars
import threading

import numpy as np
import pytest
from support import Boom, add, boom, eventually, turns

import asyncaccel as aa
from asyncaccel._task import graph
from asyncaccel.testing import held


@pytest.fixture(params=["asyncio", "concurrent"])
def new_future(request):
    return asyncio.Future if request.param == "asyncio" else concurrent.futures.Future


@pytest.mark.parametrize("kind", [aa.Queue, aa.Scheduler])
async def test_work_starts_once_its_futures_are_done(device, kind, new_future):
    first, second, done = new_future(), new_future(), new_future()
    done.set_result(None)
    with aa.profile(), aa.check_races():
        async with kind(device) as queue:
            x = queue.zeros(1)
            await queue.launch(add, 1, x, 1.0, after=done)
            tasks = [queue.launch(add, 1, x, 1.0, after=[first, None, second]) for _ in range(2)]
            tasks += [queue.host_task(int, after=second), aa.all_of([], after=second)]
            first.set_result(None)
            await turns()
            assert not any(task.done() for task in tasks)
            assert "waits for a future" in repr(aa.pending())
            second.set_result(None)
    assert x.tolist() == [3] and await tasks[-1] == []


def test_another_thread_starts_the_work_with_no_loop_and_no_waiter(queue):
    gate, ran = threading.Event(), threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        queue.host_task(ran.set, after=pool.submit(gate.wait))
        assert not ran.is_set()
        gate.set()
    eventually(ran.is_set)


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("cause", [Boom, concurrent.futures.CancelledError])
async def test_a_failed_or_cancelled_future_skips_the_task(queue, new_future, cause, is_early):
    def end():
        future.set_exception(Boom()) if cause is Boom else future.cancel()

    x, future = queue.zeros(1), new_future()
    if is_early:
        end()
    queue.launch(add, 1, x, 1.0, after=future)
    if not is_early:
        end()
    with pytest.raises(aa.DependencyError) as caught:
        await queue.drain()
    assert type(caught.value.__cause__) is cause
    assert (await queue.to_host(x)).tolist() == [0]


async def test_a_withdrawn_task_leaves_its_future_alone_and_nothing_behind(device, new_future):
    future, busy = new_future(), set(graph.busy)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0), aa.Queue(device) as queue:
            queue.marker(after=future)
    assert set(graph.busy) <= busy and not future.done()
    future.set_exception(Boom())  # the plugin would fail the test if we took it for ours
    await turns()
    assert isinstance(future.exception(), Boom)


async def test_blocking_for_a_future_of_this_loop_is_refused(device):
    future = asyncio.Future()
    async with aa.Queue(device, blocking=True) as queue:
        task = queue.marker(after=future)
        with pytest.raises(aa.Error, match="this thread's event loop"):
            task.wait()
        future.set_result(None)


def test_a_future_of_another_loop_is_refused_and_a_closed_loop_skips(queue):
    async def submit():
        return (future := asyncio.Future()), queue.marker(after=future)

    future, task = asyncio.run(submit())
    with pytest.raises(ValueError, match="a loop that is not running this call"):
        queue.marker(after=future)
    with pytest.raises(aa.DependencyError) as caught:
        task.wait()
    assert isinstance(caught.value.__cause__, aa.ClosedError)


async def test_a_recording_refuses_a_future_and_a_replay_takes_it(queue, new_future):
    x, future = queue.zeros(1), new_future()
    with queue.record() as step:
        queue.launch(add, 1, x, 1.0)
        for call in (queue.marker, lambda after: queue.host_task(int, after=after)):
            with pytest.raises(aa.Error, match=r"give it to queue\.replay"):
                call(after=future)
    replay = queue.replay(step, 2, after=future)
    assert not replay.done()
    future.set_result(None)
    assert (await queue.to_host(x)).tolist() == [2]


@pytest.mark.ranks(2)
async def test_communication_follows_a_future(comm, new_future):
    future, x = new_future(), np.zeros(1)
    total = comm.allreduce(x, after=future)
    x[0] = comm.rank + 1
    future.set_result(None)
    assert (await total).tolist() == [3]


async def test_asyncio_wait_takes_tasks(queue):
    async with aa.Queue(queue.device) as other:
        with held(other):
            slow = other.marker()
            assert await asyncio.wait([slow], timeout=0.001) == (set(), {slow})
            quick = queue.launch(add, 1, queue.zeros(1), 1.0)
            done, _ = await asyncio.wait([slow, quick], return_when=asyncio.FIRST_COMPLETED)
            assert done == {quick}
            failed = queue.host_task(boom)
            done, _ = await asyncio.wait([slow, quick, failed], return_when=asyncio.FIRST_EXCEPTION)
            assert done == {quick, failed} and not graph.info(slow).waiters
        assert await asyncio.wait([slow, quick]) == ({slow, quick}, set())


async def test_callbacks_run_later_on_the_loop_in_order_and_can_be_removed(queue):
    def note(task):
        calls.append((task, variable.get(), threading.get_ident()))

    calls, removed, variable = [], [], contextvars.ContextVar("variable")
    with held(queue):
        task = queue.host_task(int)
        for number in range(2):
            variable.set(number)
            task.add_done_callback(note)
            task.add_done_callback(removed.append)
        assert [task.remove_done_callback(removed.append) for _ in range(2)] == [2, 0]
    await asyncio.wait([task])
    context = contextvars.copy_context()
    context.run(variable.set, 2)
    task.add_done_callback(note, context=context)
    assert len(calls) == 2
    await turns()
    assert calls == [(task, number, threading.get_ident()) for number in range(3)] and not removed


def test_a_callback_needs_a_loop(queue):
    with pytest.raises(RuntimeError, match="add_done_callback needs a running asyncio loop"):
        queue.marker().add_done_callback(print)
