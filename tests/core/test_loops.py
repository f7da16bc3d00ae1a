import asyncio
import contextvars
import threading
import time
from contextlib import suppress
from functools import partial

import anyio
import numba
import pytest
import trio
from loops import RUNNERS
from support import Boom, add, boom, busy, eventually, turns

import asyncaccel as aa
from asyncaccel._task.graph import info
from asyncaccel._task.graph import lock as graph_lock
from asyncaccel.testing import held


@pytest.fixture(params=RUNNERS)
def run(request):
    return RUNNERS[request.param]


def test_every_kind_of_task_is_awaited_on_every_loop(device, run):
    async def double(values):
        await anyio.sleep(0)
        return 2 * values

    async def main():
        async with aa.Queue(device) as queue:
            x = queue.zeros(2)
            await queue.launch(add, 2, x, 1.0)
            with pytest.raises(Boom):
                await queue.host_task(boom)
            with busy(queue):
                doubled = queue.host_task(double, queue.to_host(x))
                with anyio.move_on_after(0.01) as scope:
                    await doubled
            return scope.cancelled_caught, (await doubled).tolist()

    assert run(main) == (True, [2, 2])


def test_a_cancelled_scope_still_waits_for_running_work(device, run):
    async def main():
        gate = threading.Event()
        with anyio.CancelScope() as scope:
            async with aa.Queue(device) as queue:
                running, waiting = queue.host_task(gate.wait), queue.marker()
                threading.Thread(target=lambda: (_outcome(waiting), gate.set())).start()
                scope.cancel()
                await waiting
        return running.done(), waiting.cancelled()

    assert run(main) == (True, True)


def _outcome(task):
    with pytest.raises(aa.TaskCancelled):
        task.wait()


def test_waiting_leaves_the_processor_alone(queue, run):
    async def main():
        with held(queue):
            task, before = queue.marker(), time.process_time()
            with anyio.move_on_after(0.4):
                await task
            return time.process_time() - before

    assert run(main) < 0.08


def test_a_queue_outlives_its_loop(queue, run, caplog):
    gate = threading.Event()

    async def leave_work_pending():
        task = queue.host_task(gate.wait)
        with anyio.move_on_after(0.001):
            await task
        return [task]

    async def finish():
        gate.set()
        await queue.marker()
        return await task

    (task,) = run(leave_work_pending)
    assert run(finish) is True
    assert not caplog.records


def test_a_coroutine_whose_loop_has_closed_fails_instead_of_hanging(queue, run):
    async def submit():
        return [queue.host_task(anyio.sleep, 0)]

    with held(queue):
        (task,) = run(submit)
    with pytest.raises(aa.ClosedError, match="event loop"):
        task.wait()


def test_a_coroutine_that_its_loop_cancels_on_closing_counts_as_withdrawn(queue, run):
    async def endless(started):
        started.set()
        await anyio.sleep_forever()

    async def submit():
        task = queue.host_task(endless, started := anyio.Event())
        await started.wait()
        return [task]

    (task,) = run(submit)
    with pytest.raises(aa.TaskCancelled, match="event loop"):
        task.wait()


def test_a_future_needs_an_asyncio_loop(queue):
    with pytest.raises(RuntimeError, match="needs a running asyncio loop"):
        queue.marker().as_future()


@pytest.mark.parametrize("begins", ["before", "after"])
@pytest.mark.parametrize("way", ["await", "wait", "future", "replay"])
def test_a_block_left_on_an_exception_ends_its_host_tasks_waits_for_peers(run, way, begins):
    if way == "future" and run is trio.run:
        way = "await"
    started, go, receives = threading.Event(), threading.Event(), []

    def receive(comm):
        receives.append(comm.recv_object(0))
        started.set()
        if begins == "after":
            go.wait()
        return receives[0]

    async def waiter(comm):
        task = await anyio.to_thread.run_sync(receive, comm)
        await (task.as_future() if way == "future" else task)

    async def main(comm):
        with suppress(Boom):
            async with aa.Queue("cpu") as queue:
                if way == "replay":
                    with queue.record() as graph:
                        queue.host_task(waiter, comm)
                    task = queue.replay(graph)
                elif way == "wait":
                    task = queue.host_task(lambda: receive(comm).wait())
                else:
                    task = queue.host_task(waiter, comm)
                await anyio.to_thread.run_sync(started.wait)
                while begins == "before" and not info(receives[0]).waiters:
                    await anyio.sleep(0)
                later = queue.marker()
                other.host_task(lambda: (eventually(later.done), go.set()))
                boom()
        assert task.cancelled()
        # A coroutine is cancelled wherever it is, so it may never have awaited its receive.
        assert receives[0].cancelled() or (begins == "after" and way != "wait")

    with aa.Queue("cpu") as other:
        aa.run(lambda comm: asyncio.to_thread(run, partial(main, comm)))


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("later", ["marker", "drain"])
def test_a_coroutine_that_awaits_later_work_of_its_queue_raises(queue, run, later, replayed):
    async def impatient():
        await getattr(queue, later)()

    async def main():
        if replayed:
            with queue.record() as graph:
                queue.host_task(impatient)
        with pytest.raises(aa.Error, match="would never end"):
            await (queue.replay(graph, 2) if replayed else queue.host_task(impatient))

    run(main)


def test_a_coroutine_may_await_work_that_does_not_follow_it(queue, run):
    async def uses(other):
        return await other.host_task(int, "1")

    async def main():
        async with aa.Queue(queue.device) as other:
            assert await queue.host_task(uses, other) == 1
        assert await queue.host_task(uses, queue, detached=True) == 1

    run(main)


async def test_a_coroutine_may_start_another_that_awaits_later_work(queue):
    async def spawn():
        waiter = asyncio.ensure_future(queue.host_task(int, "1"))
        await turns()
        return [waiter]

    (waiter,) = await queue.host_task(spawn)
    assert await waiter == 1


def test_a_coroutine_needs_a_loop(queue):
    with pytest.raises(aa.Error, match="no event loop"):
        queue.host_task(asyncio.sleep, 0)


async def test_blocking_calls_work_inside_a_running_loop(device):
    with aa.Queue(device) as queue:
        x = queue.zeros(1)
        queue.launch(add, 1, x, 1.0).wait()
        assert queue.to_host(x).wait().tolist() == [1]


def test_one_task_has_waiters_in_several_threads_and_loops(queue):
    results = []

    async def wait():
        results.append(await task)

    with busy(queue):
        task = queue.host_task(int, "5")
        threads = [threading.Thread(target=run, args=(wait,)) for run in RUNNERS.values()]
        threads.append(threading.Thread(target=lambda: results.append(task.wait())))
        for thread in threads:
            thread.start()
    for thread in threads:
        thread.join()
    assert results == [5] * 5


async def test_awaits_that_end_at_once_still_let_the_loop_turn(queue):
    turned = asyncio.create_task(turns(3))
    while not turned.done():
        await queue.marker()
    assert turned.result() is None


async def test_a_host_task_gets_on_beside_a_loop_that_never_sleeps(queue):
    def drop_the_gil_often():
        for _ in range(50):
            time.sleep(0)
        return "done"

    task = queue.host_task(drop_the_gil_often)
    while not task.done():
        sum(range(3000))
        await asyncio.sleep(0)
    assert task.result() == "done"


async def test_futures_work_with_asyncio_wait(queue):
    with held(queue):
        futures = [queue.host_task(int, "1").as_future(), queue.host_task(boom).as_future()]
        assert not (await asyncio.wait(futures, timeout=0))[0]
    await asyncio.wait(futures)
    assert futures[0].result() == 1
    assert isinstance(futures[1].exception(), Boom)


async def test_a_host_task_sees_the_submitters_context(queue):
    request = contextvars.ContextVar("request")
    request.set(42)
    assert await queue.host_task(request.get) == 42


async def test_a_numba_function_that_keeps_the_gil_is_warned_about(queue):
    with held(queue):
        with pytest.warns(RuntimeWarning, match="nogil=True"):
            queue.host_task(numba.njit(lambda: 1)).cancel()
        queue.host_task(numba.njit(lambda: 1, nogil=True)).cancel()


async def test_the_loop_turns_while_a_kernel_runs(queue):
    with busy(queue) as task:
        for _ in range(3):
            await asyncio.sleep(0.001)
        assert not task.done()
    await task


def test_a_destructor_that_blocks_in_the_middle_of_a_call_raises_instead_of_hanging(queue):
    with held(queue):
        task = queue.marker()
        with graph_lock, pytest.raises(aa.Error, match="the caller is a destructor"):
            task.wait()
