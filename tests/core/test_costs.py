"""What tasks and waits leave behind, and what they cost behind a backlog, in objects and steps."""

import asyncio
import gc
import weakref
from contextlib import suppress

import anyio
import numpy as np
import pytest
from support import Boom, add, busy, eventually

import asyncaccel as aa
from asyncaccel._task import graph
from asyncaccel.testing import held


@pytest.fixture
def no_collector():
    """It counts objects and not bytes, so it does not hurry for a few large arrays."""
    gc.disable()
    yield
    gc.enable()


def fails(x):
    raise Boom


async def fails_later(x):
    raise Boom


@aa.kernel
def refuses(i, x):
    raise ValueError


REQUESTS = {
    "host task": lambda queue, x: queue.host_task(fails, x),
    "coroutine": lambda queue, x: queue.host_task(fails_later, x),
    "call": lambda queue, x: queue.call(fails, x),
    "skipped": lambda queue, x: (queue.host_task(fails, x), queue.fill(x, 1))[1],
    "all_of": lambda queue, x: aa.all_of([queue.host_task(fails, x)]),
    "drain": lambda queue, x: queue.host_task(fails, x) and queue.drain(),
    "argument": lambda queue, x: queue.memcpy(x, queue.call(lambda: x[1:])),
}


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("kind", [aa.Queue, aa.Scheduler])
@pytest.mark.parametrize("how", REQUESTS)
def test_a_failed_requests_arrays_go_with_its_exception(device, kind, how, backend, no_collector):
    alive = []

    async def request():
        async with kind(device) as queue:
            x = queue.empty(4)
            alive.append(weakref.ref(x))
            await REQUESTS[how](queue, x)

    async def main():
        with suppress(Boom, aa.DependencyError, ValueError):
            await request()
            pytest.fail("it did not raise")

    anyio.run(main, backend=backend)
    eventually(lambda: alive[0]() is None)


@pytest.mark.parametrize("how", ["kernel", "wait", "result"])
def test_so_do_those_of_a_queue_that_stays_open(how, no_collector):
    def request(x):
        task = queue.launch(refuses, 1, x) if how == "kernel" else queue.host_task(fails, x)
        eventually(task.done)
        take = [task.result if how == "result" else task.wait]
        del task
        take.pop()()

    with aa.Queue("cpu") as queue:
        alive = weakref.ref(x := queue.empty(4))
        with suppress(Boom, ValueError):
            request(x)
        del x
        eventually(lambda: alive() is None)


@pytest.mark.parametrize("how", ["await", "wait", "future", "recv"])
def test_a_wait_that_times_out_leaves_nothing(queue, how, no_collector):
    async def request(comm):
        alive = weakref.ref(x := np.empty(4))
        with held(queue), suppress(TimeoutError):
            task = comm.recv(x, 0, timeout=0) if how == "recv" else queue.host_task(np.asarray, x)
            if how == "wait":
                task.wait(0)
            async with asyncio.timeout(None if how == "recv" else 0):
                await (task.as_future() if how == "future" else task)
        del task, x
        await queue.drain()
        while alive() is not None:
            await asyncio.sleep(0)
        return True

    assert aa.run(request) == [True]


@pytest.mark.parametrize("kind", [aa.Queue, aa.Scheduler])
@pytest.mark.parametrize("how", ["cancel", "queue.cancel", "skipped"])
def test_a_task_that_will_never_run_lets_go_of_its_arrays_at_once(device, kind, how):
    with kind(device) as queue, aa.Queue("cpu") as other, held(queue):
        x, kept = queue.empty(4), np.empty(1)
        alive = [weakref.ref(x), weakref.ref(kept)]
        failing = other.host_task(fails, None) if how == "skipped" else None
        task = queue.launch(add, 4, x, 1.0, keep=kept, after=failing)
        del x, kept
        task.cancel() if how == "cancel" else how == "skipped" or queue.cancel()
        eventually(task.done)
        with pytest.raises((aa.TaskCancelled, aa.DependencyError)):
            task.wait()
        eventually(lambda: not any(each() is not None for each in alive))


def test_so_does_one_that_a_busy_worker_had():
    with aa.Queue("cpu") as queue, busy(queue):
        alive = weakref.ref(x := queue.empty(4))
        queue.fill(x, 1)
        del x
        assert queue.cancel() == 1
        assert alive() is None


def test_an_array_at_the_address_of_a_skipped_tasks_is_not_stopped_by_its_failure():
    memory = bytearray(32)
    with aa.Scheduler("cpu") as scheduler, aa.Queue("cpu") as other:
        failing = other.host_task(fails, None)
        eventually(failing.done)
        scheduler.fill(np.frombuffer(memory), 1, after=failing)
        scheduler.fill(x := np.frombuffer(memory), 2).wait()
        assert x.tolist() == [2] * 4
        assert isinstance(failing.exception(), Boom)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_event_loop_that_is_dropped_unclosed_is_collected(queue):
    async def request():
        await queue.host_task(int)

    loop = asyncio.new_event_loop()
    loop.run_until_complete(request())
    alive = weakref.ref(loop)
    del loop
    eventually(lambda: (gc.collect(), alive())[1] is None)


@pytest.mark.parametrize("has_after", [False, True])
def test_concurrent_drains_take_a_few_edges_each(queue, has_after):
    x, drains = queue.zeros(1), []
    queue.drain().wait()
    with held(queue):
        for _ in range(200):
            fill = queue.fill(x, 1)
            drains.append(queue.drain(after=fill if has_after else None))
        assert len(graph.info(graph.info(fill).predecessors[0]).followers) <= 3
        assert max(len(graph.info(drain).predecessors) for drain in drains) <= 2
        assert not any(drain.done() for drain in drains)
    drains[-1].wait()
    assert fill.done()


async def test_a_drain_does_not_wait_for_the_after_of_an_earlier_one(queue):
    async with aa.Queue("cpu") as other:
        with held(other):
            with held(queue):
                first, second = queue.drain(after=other.marker()), queue.drain()
            await second
            assert not first.done()


async def test_a_wait_does_not_walk_the_backlog(queue, monkeypatch):
    async def follows():
        started.set()
        await last

    steps, ancestors, started = [], graph.ancestors, asyncio.Event()
    monkeypatch.setattr(graph, "ancestors", lambda t: (steps.append(1) or a for a in ancestors(t)))
    async with aa.Queue("cpu") as other:
        with held(queue):
            last = [queue.marker() for _ in range(1000)][-1]
            with pytest.raises(TimeoutError):
                last.wait(0)
            other.host_task(follows)
            await started.wait()
            assert 0 < len(steps) < 10
            assert queue.statistics().held == 1000
