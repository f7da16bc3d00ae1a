"""Functions that are run for a queue have its GPU as their current device."""

import asyncio
import gc
import weakref
from contextlib import suppress

import cupy
import pytest
import trio
from support import run_script

import asyncaccel as aa


def where(*_):
    return cupy.empty(3).device.id


async def where_around_an_await(*_):
    before = where()
    await asyncio.sleep(0)
    return before, where()


@pytest.mark.parametrize("kind", [aa.Queue, aa.Scheduler])
async def test_host_tasks_allocate_on_the_gpu_of_their_queue(second_gpu, kind):
    for index in (1, 0, 1):
        async with kind(f"cuda:{index}") as queue:
            assert await queue.host_task(where) == index
            assert await queue.host_task(where, detached=True) == index
            assert await queue.host_task(where_around_an_await) == (index, index)
            assert await queue.call(where) == index
    async with kind("cpu") as queue:
        assert await queue.host_task(where) == where() == 0


@pytest.mark.parametrize("kind", [aa.Queue, aa.Scheduler])
async def test_replayed_functions_allocate_on_the_gpu_of_their_queue(second_gpu, kind):
    seen = []

    async def note():
        seen.append(where())

    async with kind(second_gpu.device) as queue:
        with queue.record() as graph:
            queue.host_task(lambda: seen.append(where()))
            queue.host_task(note)
            queue.call(lambda: seen.append(where()))
        await queue.replay(graph, times=2)
    assert seen == [1] * 6


async def test_a_function_that_chooses_another_gpu_leaves_its_thread_as_it_was(gpu, second_gpu):
    async with aa.Queue("cpu") as cpu:
        for submit in (gpu.host_task, gpu.call):
            await submit(cupy.cuda.Device(1).use)
            assert set(await aa.all_of(cpu.host_task(where, detached=True) for _ in range(9))) == {
                0
            }


async def test_each_coroutine_keeps_its_own_device_across_an_await(gpu, second_gpu):
    suspended, go_on = asyncio.Event(), asyncio.Event()

    async def on_the_other():
        with cupy.cuda.Device(1):
            suspended.set()
            await go_on.wait()
            inside = where()
        return inside, where()

    waiting = second_gpu.host_task(go_on.wait)
    task = gpu.host_task(on_the_other)
    await suspended.wait()
    assert where() == 0
    go_on.set()
    assert await aa.all_of([waiting, task]) == [True, (1, 0)]


async def test_concurrent_coroutines_run_on_a_device_each(gpu, second_gpu):
    devices = [second_gpu.device, aa.device("cpu"), gpu.device, second_gpu.device]
    found = await asyncio.gather(*(device.run(where_around_an_await) for device in devices))
    assert found == [(1, 1), (0, 0), (0, 0), (1, 1)]


async def test_a_pools_functions_allocate_on_the_gpu_of_their_loan(gpu, second_gpu):
    async def batch(queue, items):
        return [await where_around_an_await()] * len(items)

    async with aa.Pool([gpu.device, second_gpu.device]) as pool:
        assert await pool.each(where) == {gpu.device: 0, second_gpu.device: 1}
    async with aa.Pool(second_gpu.device) as pool:
        async with pool.map(where_around_an_await, range(3)) as results:
            assert [(each, where()) async for each in results] == [((1, 1), 0)] * 3
        async with pool.batcher(batch, max_size=2) as submit:
            assert await submit(0) == (1, 1)


@pytest.mark.parametrize("library", [asyncio, trio])
def test_a_cancelled_coroutine_unwinds_on_its_gpu_and_drops_its_arrays(second_gpu, library):
    seen = []

    async def main():
        started = library.Event()

        async def sleep():
            x = cupy.empty(3)
            try:
                started.set()
                await library.sleep(1000)
            finally:
                seen.extend((where(), weakref.ref(x)))

        with suppress(KeyError):
            async with aa.Queue(second_gpu.device) as queue:
                queue.host_task(sleep)
                await started.wait()
                raise KeyError

    gc.disable()
    try:
        asyncio.run(main()) if library is asyncio else trio.run(main)
        assert (seen[0], seen[1](), where()) == (1, None, 0)
    finally:
        gc.enable()


def test_functions_for_one_gpu_make_no_context_on_another(second_gpu):
    source = """
        import cupy
        from cuda.bindings import driver

        freed = threading.Event()

        class Memory(cupy.cuda.Memory):
            def __del__(self):
                freed.set()

        def unpooled():
            return cupy.ndarray(1, float, cupy.cuda.MemoryPointer(Memory(8), 0))

        async def total(*_):
            await asyncio.sleep(0)
            return float(cupy.ones(3).sum())

        async def main():
            async with aa.Queue() as queue, aa.Pool() as pool:
                queue.fill(await queue.host_task(unpooled), 0)
                print(await queue.host_task(total), *(await pool.each(total)).values())
                while not freed.is_set():
                    await queue.marker()

        asyncio.run(main())
        eventually(lambda: not aa._task.threads.host_threads.load)
        print(driver.cuDevicePrimaryCtxGetState(0)[-1])
    """
    assert run_script(source, "cuda:1").split() == ["3.0", "3.0", "0"]
