"""Host functions and coroutines: their context, their failures, and the threads that they need."""

import asyncio
import contextvars
import functools
import threading

import anyio
import numpy as np
import pytest
import trio
from support import eventually, run_script

import asyncaccel as aa
from asyncaccel._task import threads
from asyncaccel.testing import held

variable = contextvars.ContextVar("variable", default=None)


class Writer:
    async def __call__(self, step, *, folder):
        return f"{folder}/{step}"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_both_kinds_see_the_submitters_context(queue, backend):
    async def read():
        return variable.get()

    async def main():
        variable.set("set")
        return [await queue.host_task(variable.get), await queue.host_task(read)]

    assert anyio.run(main, backend=backend) == ["set", "set"]


@pytest.mark.parametrize("how", ["guest", "trio in asyncio", "asyncio in trio"])
def test_a_thread_may_run_both_kinds_of_loop(queue, how):
    async def work():
        go = threading.Event()
        blocked = queue.host_task(go.wait)
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.to_thread.run_sync, go.set)
            await blocked
        return await queue.host_task(functools.partial(Writer(), folder="out"), 3)

    async def on_asyncio():
        if how != "guest":
            return trio.run(work)
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        trio.lowlevel.start_guest_run(
            work, run_sync_soon_threadsafe=loop.call_soon_threadsafe, done_callback=done.set_result
        )
        await queue.marker()
        return (await done).unwrap()

    async def only_ours():
        return await queue.host_task(functools.partial(Writer(), folder="out"), 3)

    async def on_trio():
        return asyncio.run(only_ours())

    assert (trio.run(on_trio) if how == "asyncio in trio" else asyncio.run(on_asyncio())) == "out/3"


@pytest.mark.parametrize("function", [Writer(), functools.partial(Writer().__call__, folder="")])
def test_call_refuses_whatever_is_async(queue, function):
    with pytest.raises(TypeError, match="give an `async def` to host_task"):
        queue.call(function, 3)


@pytest.mark.parametrize("is_async", [False, True])
async def test_somebody_elses_cancellation_is_a_failure_like_any_other(queue, is_async):
    future = asyncio.get_running_loop().create_future()
    future.cancel()

    async def waits():
        await future

    queue.host_task(waits if is_async else future.result)
    with pytest.raises(aa.DependencyError, match="future that was cancelled"):
        await queue.drain()


@pytest.mark.parametrize("kind", [aa.Queue, aa.Scheduler])
@pytest.mark.parametrize("how", ["full", "zeros", "to_device"])
async def test_an_array_made_inside_call_is_filled_before_the_function_goes_on(device, kind, how):
    size = 100_000

    def build():
        x = {
            "full": lambda: queue.full(size, 0.5),
            "zeros": lambda: queue.zeros(size),
            "to_device": lambda: queue.to_device(np.full(size, 0.5)),
        }[how]()
        x += 1
        return x

    async with kind(device) as queue:
        assert set((await queue.to_host(queue.call(build))).tolist()) == {1 + (how != "zeros") / 2}


@pytest.fixture
def few_threads(monkeypatch):
    monkeypatch.setattr(threads, "MAX_THREADS", 4)
    monkeypatch.setattr(threads, "_URGENT_THREADS", 1)


def test_tasks_that_fill_the_pool_can_wait_for_compiles_copies_and_tasks(device, few_threads):
    @aa.kernel
    def one(i):
        return 1

    def job(depth):
        go.wait()
        with aa.Queue(device) as own:
            own.to_host(own.zeros(100_000))
            return (own.host_task(job, depth - 1) if depth else own.launch_reduce(one, 10)).wait()

    go = threading.Event()
    with aa.Scheduler("cpu") as scheduler:
        jobs = aa.all_of([scheduler.host_task(job, 2) for _ in range(12)])
        go.set()
        assert jobs.wait() == [10] * 12


def test_one_that_is_still_waiting_for_a_thread_can_be_withdrawn(few_threads):
    go = threading.Event()
    with aa.Scheduler("cpu") as scheduler:
        tasks = [scheduler.host_task(go.wait) for _ in range(6)]
        withdrawn = scheduler.cancel()
        go.set()
    assert withdrawn == sum(task.cancelled() for task in tasks) >= 2


def refuse_threads(monkeypatch):
    def start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", start)


def test_when_the_system_refuses_threads_they_wait_for_the_one_there_is(queue, monkeypatch):
    go = threading.Event()
    with aa.Scheduler(queue.device) as scheduler:
        scheduler.host_task(go.wait)
        refuse_threads(monkeypatch)
        tasks = aa.all_of([scheduler.host_task(go.wait) for _ in range(1100)])
        go.set()
        assert all(tasks.wait())


@pytest.mark.parametrize("call", ["host_task(int)", "call(int)", "launch(add, 1, x, 1.0)"])
@pytest.mark.parametrize("first", [False, True])
def test_with_no_thread_at_all_work_fails_cleanly_and_the_queue_goes_on(device, call, first):
    program = f"""
        queue, start = aa.Queue(), threading.Thread.start
        x = queue.device.mapped(1)
        if not {first}:
            queue.marker().wait()

        def refuse(thread):
            raise RuntimeError("can't start new thread")

        threading.Thread.start = refuse
        try:
            queue.{call}.wait()
        except aa.Error as error:
            print("ulimit" in str(error))
        threading.Thread.start = start
        queue.{call}.wait()
        print(queue.idle)
    """
    assert run_script(program, device) == "True\nTrue\n"


def test_the_threads_of_a_burst_retire_under_a_light_load(monkeypatch):
    def count():
        return sum(each.name == "asyncaccel-host" for each in threading.enumerate())

    monkeypatch.setattr(threads, "_RETIRE_SECONDS", 0.2)
    with aa.Scheduler("cpu") as scheduler:
        barrier = threading.Barrier(30)
        aa.all_of([scheduler.host_task(barrier.wait) for _ in range(30)]).wait()
        assert count() >= 30
        eventually(lambda: scheduler.host_task(count).wait() < 5)


def test_one_that_all_running_ones_wait_for_gets_a_thread(monkeypatch):
    monkeypatch.setattr(threads, "MAX_THREADS", 4)
    with aa.Queue("cpu") as queue, aa.Queue("cpu") as consumers:
        with held(queue):
            data = queue.host_task(int, 42)
            tasks = [consumers.host_task(data.wait, 20, detached=True) for _ in range(8)]
        assert aa.all_of(tasks).wait() == [42] * 8


def test_an_exception_whose_notes_are_no_list_still_ends_its_task(queue):
    def fail():
        error = ValueError("on purpose")
        error.__notes__ = ("fixed",)
        raise error

    with pytest.raises(ValueError, match="on purpose"):
        queue.host_task(fail).wait(20)
