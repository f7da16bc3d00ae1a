import asyncio
import threading

import pytest
from support import Boom, add, boom, busy, turns

import asyncaccel as aa
from asyncaccel.testing import held


async def waiter(task):
    return await task


async def test_cancelling_one_waiter_leaves_the_work_and_the_other_waiter(queue, caplog):
    with held(queue):
        task = queue.host_task(int, "7")
        first, second = (asyncio.create_task(waiter(task)) for _ in range(2))
        await turns()
        first.cancel()
        await turns()
    assert await second == 7
    assert first.cancelled()
    assert not (task.cancelled() or caplog.records)


async def test_a_cancelled_task_raises_at_once_and_skips_its_dependants(queue):
    x = queue.zeros(1)
    with held(queue):
        kept, cancelled, skipped = (queue.launch(add, 1, x, value) for value in (1.0, 10.0, 100.0))
        assert cancelled.cancel()
        assert not cancelled.cancel()
        with pytest.raises(aa.TaskCancelled):
            await cancelled
        queue.launch(add, 1, x, 1000.0)
    assert (await queue.to_host(x)).tolist() == [1001]
    assert isinstance(skipped.exception().__cause__, aa.TaskCancelled)
    assert [task.cancelled() for task in (kept, cancelled, skipped)] == [False, True, False]


async def test_a_failure_reaches_past_a_cancelled_task(queue):
    with held(queue):
        queue.host_task(boom)
        queue.marker().cancel()
        last = queue.marker()
    with pytest.raises(aa.DependencyError) as raised:
        await last
    assert isinstance(raised.value.__cause__, Boom)


async def test_a_cancelled_task_no_longer_waits_for_its_after(queue):
    async with aa.Queue(queue.device) as other:
        with held(other):
            assert queue.marker(after=other.marker()).cancel()
            await queue.marker()


async def test_work_that_the_backend_has_is_not_cancelled(queue):
    x = queue.zeros(1)
    with busy(queue) as running:
        issued = queue.launch(add, 1, x, 1.0)
        assert not (running.cancel() or issued.cancel())
    assert (await queue.to_host(x)).tolist() == [1]


async def test_cancelling_a_queue_withdraws_its_backlog_but_not_new_arrays(queue):
    with held(queue):
        x = queue.full(50_000, 1.0)
        tasks = [queue.launch(add, 1, x, 10.0) for _ in range(3)]
        assert queue.cancel() == 3
        queue.launch(add, 1, x, 100.0)
    assert (await queue.to_host(x))[:2].tolist() == [101, 1]
    assert all(task.cancelled() for task in tasks)


async def test_cancelling_a_busy_queue_runs_exactly_what_it_did_not_withdraw(queue):
    x = queue.zeros(1)
    with busy(queue) as running:
        tasks = [queue.launch(add, 1, x, 1.0) for _ in range(600)]
        withdrawn = queue.cancel()
    assert (await queue.to_host(x)).tolist() == [600 - withdrawn]
    assert 0 < withdrawn == sum(task.cancelled() for task in tasks)
    assert running.result() is None


async def test_leaving_a_block_waits_for_its_work(device):
    async with aa.Queue(device) as queue:
        x = queue.zeros(1)
        first = queue.launch(add, 1, x, 1.0)
    with aa.Queue(device) as second_queue:
        second = second_queue.launch(add, 1, x, 1.0)
    assert first.done()
    assert second.done()
    assert x.tolist() == [2]


async def test_leaving_on_an_exception_withdraws_the_backlog_and_waits_for_running_work(device):
    gate, tasks = threading.Event(), []

    async def fail_inside():
        async with aa.Queue(device) as queue:
            tasks.extend([queue.host_task(gate.wait), queue.marker()])
            boom()

    leaving = asyncio.create_task(fail_inside())
    await turns()
    assert tasks[1].cancelled()
    assert not leaving.done()
    gate.set()
    with pytest.raises(Boom):
        await leaving
    assert tasks[0].result()


async def test_a_timeout_while_leaving_withdraws_the_backlog(queue):
    with held(queue):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01), aa.Queue(queue.device) as other:
                task = other.marker(after=queue.marker())
        assert task.cancelled()


async def test_a_closed_queue_refuses_work_and_closes_again(queue):
    queue.close()
    await queue.aclose()
    for use in (queue.marker, lambda: queue.empty(1), lambda: queue.to_device([1])):
        with pytest.raises(aa.ClosedError, match=queue.name):
            use()


async def test_blocking_on_ones_own_loop_raises(queue):
    queue.host_task(asyncio.sleep, 0)
    later = queue.marker()
    with pytest.raises(aa.Error, match="this thread's event loop"):
        later.wait(60)
    await later


def test_blocking_on_ones_own_host_task_raises(queue):
    with pytest.raises(aa.Error, match="which is the caller"):
        queue.host_task(lambda: queue.marker().wait()).wait(60)


def test_blocking_inside_ones_own_held_block_raises(queue):
    with held(queue), pytest.raises(aa.Error, match="with held"):
        queue.marker().wait()
