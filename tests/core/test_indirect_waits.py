"""Host tasks that wait for themselves by way of other coroutines or host tasks get an error."""

import asyncio
import threading

import pytest

import asyncaccel as aa
from asyncaccel._task import deadlocks


@pytest.fixture(autouse=True)
def frequent_checks(monkeypatch):
    monkeypatch.setattr(deadlocks, "_CHECK_SECONDS", 0.0)
    monkeypatch.setattr(deadlocks._watch, "_due", 0.0)


async def some_checks(monkeypatch):
    """Returns once a deadlock that exists by now would have been found."""
    looks, look = [], deadlocks._waits_of_host_tasks
    monkeypatch.setattr(deadlocks, "_waits_of_host_tasks", lambda: looks.append(0) or look())
    while len(looks) < 4:
        await asyncio.sleep(0.001)


async def awaiting(task):
    return await task


async def by_gather(queue):
    await asyncio.gather(queue.marker(), asyncio.sleep(0), queue.marker())


async def by_child(queue):
    await asyncio.create_task(awaiting(asyncio.create_task(awaiting(queue.marker()))))


async def by_future(queue):
    await queue.marker().as_future()


async def by_task_group(queue):
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(awaiting(queue.marker()))
            group.create_task(by_gather(queue))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def by_another_coroutine(queue):
    async with aa.Queue(queue.device) as other:
        await other.host_task(lambda: queue.marker().wait())


def by_another_thread(queue):
    with aa.Queue(queue.device) as other:
        other.host_task(lambda: queue.marker().wait()).wait()


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize(
    "wait", [by_gather, by_child, by_future, by_task_group, by_another_coroutine, by_another_thread]
)
async def test_an_indirect_wait_for_later_work_of_the_own_queue_raises(queue, wait, replayed):
    if replayed:
        with queue.record() as graph:
            queue.host_task(wait, queue)
    task = queue.replay(graph) if replayed else queue.host_task(wait, queue)
    with pytest.raises(aa.Error, match="would never end"):
        await task
    assert await queue.host_task(int, 7) == 7


async def test_a_detached_task_may_gather_later_work(queue):
    assert await queue.host_task(by_gather, queue, detached=True) is None


async def test_a_child_may_wait_while_the_host_task_waits_for_something_else(queue, monkeypatch):
    async def parent():
        child = asyncio.create_task(awaiting(queue.host_task(int, 7)))
        await some_checks(monkeypatch)
        return [child]

    (child,) = await queue.host_task(parent)
    assert await child == 7


async def test_a_gather_that_a_sibling_will_end_is_left_alone(queue, monkeypatch):
    async def sibling():
        await some_checks(monkeypatch)
        raise KeyError

    async def parent():
        child = asyncio.create_task(awaiting(queue.host_task(int, 7)))
        with pytest.raises(KeyError):
            await asyncio.gather(child, sibling())
        return [child]

    (child,) = await queue.host_task(parent)
    assert await child == 7


async def test_a_chain_of_waiting_host_tasks_is_left_alone(queue, monkeypatch):
    go = threading.Event()
    async with aa.Queue(queue.device) as second, aa.Queue(queue.device) as third:
        first = queue.host_task(go.wait)
        middle = second.host_task(lambda: first.wait())
        last = third.host_task(awaiting, asyncio.gather(middle))
        await some_checks(monkeypatch)
        go.set()
        assert await last == [True]
