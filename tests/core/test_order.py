import asyncio
import threading

import numpy as np
import pytest
from support import add, busy, eventually, shift_in, turns

import asyncaccel as aa
from asyncaccel.testing import held


async def test_kernels_copies_calls_and_host_tasks_run_in_submission_order(queue):
    x, host = queue.zeros(1), np.zeros(1)
    queue.launch(shift_in, 1, x, 1)
    queue.call(lambda: x.__imul__(10).__iadd__(2))
    queue.memcpy(host, x)
    queue.host_task(lambda: host.__imul__(10).__iadd__(3))
    queue.memcpy(x, host)
    queue.launch(shift_in, 1, x, 4)
    assert (await queue.to_host(x)).tolist() == [1234]


async def test_after_orders_work_across_queues_and_devices(queue):
    for device in aa.devices():
        async with aa.Queue(device) as other:
            x, y, host = queue.zeros(3), other.zeros(3), np.zeros(3)
            with held(queue):
                queue.fill(x, 7)
                downloaded = queue.memcpy(host, x)
                other.memcpy(y, host, after=[None, downloaded])
                result = other.to_host(y)
                await turns()
                assert not result.done()
            assert (await result).tolist() == [7, 7, 7]


async def test_a_chain_across_queues_is_issued_without_waiting_for_the_host(queue):
    x = queue.zeros(1)
    async with aa.Queue(queue.device) as other:
        with busy(queue):
            last = None
            for digit in range(1, 7):
                last = (queue, other)[digit % 2 == 0].launch(shift_in, 1, x, digit, after=last)
            assert queue.statistics().held == other.statistics().held == 0
            assert not last.done()
        assert (await other.to_host(x)).tolist() == [123456]


async def test_a_marker_makes_its_queue_wait(queue):
    x = queue.zeros(1)
    async with aa.Queue(queue.device) as other:
        with held(queue):
            queue.launch(shift_in, 1, x, 1)
            other.marker(after=queue.marker())
            other.launch(shift_in, 1, x, 2)
        assert (await other.to_host(x)).tolist() == [12]


async def test_a_long_backlog_behind_a_running_kernel_keeps_its_order(queue):
    x = queue.zeros(1)
    with busy(queue):
        for _ in range(2500):
            queue.launch(add, 1, x, 1.0)
        queue.launch(shift_in, 1, x, 7)
    assert (await queue.to_host(x)).tolist() == [25007]


def test_work_runs_without_being_awaited(queue):
    ran = threading.Event()
    with busy(queue):
        queue.host_task(ran.set)
    assert ran.wait(60)


async def test_later_work_passes_a_detached_task_and_drain_does_not(queue):
    gate = threading.Event()
    detached = queue.host_task(gate.wait, detached=True)
    drained = queue.drain()
    await queue.marker()
    assert not (detached.done() or drained.done() or queue.idle)
    gate.set()
    await drained
    assert detached.done()
    assert queue.idle


async def test_a_detached_task_still_follows_earlier_work(queue):
    with busy(queue) as kernel:
        saw_it_done = queue.host_task(kernel.done, detached=True)
    assert await saw_it_done


@pytest.mark.parametrize("method", ["host_task", "call"])
async def test_a_task_as_an_argument_stands_for_its_result(queue, method):
    async with aa.Queue(queue.device) as other:
        with held(other):
            values = other.to_host(other.full(3, 2.0))
            total = getattr(queue, method)(lambda a, b: a.sum() + b, values, 1)
        assert await total == 7


async def test_an_async_host_task_runs_on_the_submitting_loop_and_holds_later_work(queue):
    gate = asyncio.Event()

    async def wait_for_gate(value):
        await gate.wait()
        return asyncio.get_running_loop(), value

    task, later = queue.host_task(wait_for_gate, 5), queue.marker()
    await turns()
    assert not later.done()
    gate.set()
    await later
    assert task.result() == (asyncio.get_running_loop(), 5)


async def test_host_tasks_of_different_queues_run_at_once(device):
    meeting = threading.Barrier(40)
    queues = [aa.Queue(device) for _ in range(meeting.parties)]
    arrivals = await aa.all_of(queue.host_task(meeting.wait) for queue in queues)
    assert sorted(arrivals) == list(range(meeting.parties))


async def test_scalars_are_read_at_the_call_and_arrays_when_the_task_runs(queue):
    x, source, value = queue.zeros(2), np.zeros(2), np.array(3.0)
    with held(queue):
        queue.memcpy(x, source)
        queue.fill(x[:1], value)
        source[:], value[...] = 5, 4
    assert (await queue.to_host(x)).tolist() == [3, 5]


def test_a_blocking_queue_finishes_each_task_inside_its_call(device, monkeypatch):
    queues = [aa.Queue(device, blocking=True)]
    monkeypatch.setenv("ASYNCACCEL_BLOCKING", "1")
    for queue in [*queues, aa.Queue(device)]:
        x = queue.zeros(10)
        assert queue.launch(add, 10, x, 1.0).done()
        assert queue.host_task(sum, [1, 2]).result() == 3


async def test_a_blocking_queue_does_not_block_on_its_own_loop(device):
    async with aa.Queue(device, blocking=True) as queue:
        queue.host_task(asyncio.sleep, 0)
        markers = [queue.marker() for _ in range(3)]
        assert not any(marker.done() for marker in markers)
        await markers[-1]
        assert queue.host_task(int).done()


def test_threads_share_a_queue(queue):
    x = queue.zeros(1)

    def submit():
        for _ in range(100):
            task = queue.launch(add, 1, x, 1.0)
        task.wait()

    threads = [threading.Thread(target=submit) for _ in range(4)]
    for thread in threads:
        thread.start()
    eventually(lambda: not any(thread.is_alive() for thread in threads))
    assert queue.to_host(x).wait().tolist() == [400]


def test_after_takes_only_tasks_and_futures(queue):
    with pytest.raises(TypeError, match="after= takes asyncaccel Tasks and futures, not int"):
        queue.marker(after=[3])
