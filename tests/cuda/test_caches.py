"""Cached memory stays in proportion to what is alive, and no block is reused while it is in use."""

import asyncio
import gc
import threading
from contextlib import AsyncExitStack
from itertools import pairwise
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
from marks import needs_concurrent_streams
from support import IS_SIMULATED, busy, eventually, simulator, warm_up

import asyncaccel as aa

MIB = 1 << 20


@pytest.fixture
def growth(gpu):
    """By how many MiB the GPU's pools have grown, whether that is used or cached."""
    gc.collect()
    gpu.device.trim()
    before = sum(gpu.device.memory_info()[2:])
    return lambda: (sum(gpu.device.memory_info()[2:]) - before) / MIB


async def by_empty(queue):
    await queue.memset(queue.empty(MIB, np.uint8), 1)


async def by_call(queue):
    await queue.call(lambda: cupy.zeros(MIB, np.uint8).size)


async def by_result(queue):
    await queue.call(cupy.zeros, MIB, np.uint8)


async def beside_the_native_stream(queue):
    assert queue.native.ptr
    await by_empty(queue)


@pytest.mark.parametrize(
    ("kind", "work"),
    [
        *((kind, work) for kind in (aa.Queue, aa.Scheduler) for work in (by_empty, by_call)),
        (aa.Queue, by_result),
        (aa.Queue, beside_the_native_stream),
    ],
)
async def test_open_queues_that_take_turns_share_one_block(gpu, growth, kind, work):
    async with AsyncExitStack() as stack:
        for k in range(12):
            options = {"priority": -(k % 3)} if kind is aa.Queue else {}
            await work(await stack.enter_async_context(kind(gpu.device, **options)))
        assert 1 <= growth() <= 2


async def test_arrays_that_outlive_their_queues_serve_any_other(gpu, growth):
    queues = [aa.Queue(gpu.device) for _ in range(8)]
    arrays = [queue.empty(MIB, np.uint8) for queue in queues]
    await aa.all_of(queue.aclose() for queue in queues)
    arrays.clear()
    arrays.extend(gpu.empty(MIB, np.uint8) for _ in range(8))
    assert growth() == 8


async def test_the_loans_of_a_pool_share_what_they_free(gpu, growth):
    async def request(priority):
        async with pool.queue(priority=priority) as queue, one_at_a_time:
            await by_empty(queue)
            await by_call(queue)

    one_at_a_time = asyncio.Lock()
    async with aa.Pool(gpu.device, queues=8) as pool:
        await asyncio.gather(*(request(-(k % 4)) for k in range(24)))
    assert 1 <= growth() <= 2


def test_a_freed_array_is_back_in_cupys_pool_at_once(gpu):
    gc.collect()
    gpu.device.trim()
    before = cupy.get_default_memory_pool().used_bytes()
    x = gpu.empty(MIB, np.uint8)
    assert cupy.get_default_memory_pool().used_bytes() == before + x.size
    del x
    assert cupy.get_default_memory_pool().used_bytes() == before


async def test_a_call_on_a_busy_stream_reuses_its_temporaries(gpu, growth):
    def churn():
        for size in np.random.default_rng(0).integers(MIB // 2, MIB, 500):
            cupy.empty(size, np.uint8)
        returned.set()

    returned = threading.Event()
    with busy(gpu):
        gpu.call(churn)
        await asyncio.to_thread(returned.wait)
    await gpu.drain()
    assert growth() <= 8


def addresses(queue):
    """Those of all the cached blocks of a MiB, and more."""
    return {each.data.ptr for each in [queue.empty(MIB, np.uint8) for _ in range(4)]}


@pytest.mark.parametrize("maker", ["the call", "its queue", "a closed queue", "an open queue"])
async def test_what_a_call_drops_is_not_reused_before_its_device_work_has_ended(gpu, growth, maker):
    def drop():
        if maker == "the call":
            state.x = cupy.empty(MIB, np.uint8)
        state.address = state.x.data.ptr
        state.x = None
        returned.set()

    async with aa.Queue(gpu.device) as other:
        returned, state = threading.Event(), SimpleNamespace()
        if maker == "a closed queue":
            async with aa.Queue(gpu.device) as closed:
                state.x = closed.empty(MIB, np.uint8)
        elif maker != "the call":
            state.x = (gpu if maker == "its queue" else other).empty(MIB, np.uint8)
        with busy(gpu):
            task = gpu.call(drop)
            await asyncio.to_thread(returned.wait)
            async with aa.Queue(gpu.device) as new:
                assert state.address not in addresses(other) | addresses(new)
        await task
        everything = [other.empty(MIB, np.uint8) for _ in range(6)]
        assert state.address in {each.data.ptr for each in everything}


async def test_work_on_the_native_stream_keeps_its_blocks_from_other_queues(gpu, growth):
    x = gpu.empty(MIB, np.uint8)
    address = x.data.ptr
    async with aa.Queue(gpu.device) as other:
        with busy(gpu):
            x.data.memset_async(1, MIB, gpu.native)
            del x
            assert address not in addresses(other)
        gpu.native.synchronize()
        everything = [other.empty(MIB, np.uint8) for _ in range(6)]
        assert address in {each.data.ptr for each in everything}


async def test_a_call_that_meets_the_limit_gets_back_what_it_has_freed(gpu, growth):
    def grow():
        pool = cupy.get_default_memory_pool()
        pool.set_limit(pool.total_bytes() + 12 * MIB)
        try:
            return [cupy.empty(k * MIB, np.uint8).size // MIB for k in range(5, 10)]
        finally:
            pool.set_limit(0)

    assert await gpu.call(grow) == [5, 6, 7, 8, 9]


async def test_an_allocator_of_the_programs_own_serves_queues_and_calls(gpu):
    pool = cupy.cuda.MemoryPool()
    cupy.cuda.set_allocator(pool.malloc)
    try:
        arrays = gpu.empty(512, np.uint8), await gpu.call(cupy.empty, 512, np.uint8)
    finally:
        cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    assert pool.used_bytes() == sum(array.size for array in arrays)


@aa.kernel
def element(i, x):
    return x[i]


@aa.kernel
def twice(i, x):
    return x[i], x[i]


@pytest.mark.parametrize(("count", "most_allocations"), [(1, 0), (4, 2)], ids=["alike", "mixed"])
async def test_a_burst_of_reductions_allocates_next_to_nothing(gpu, count, most_allocations):
    x = gpu.full(5000, 2.0)
    kinds = [
        (lambda: gpu.launch_reduce(element, 5000, x), 10000),
        (lambda: gpu.launch_reduce(element, 7, x), 14),
        (lambda: gpu.launch_reduce(element, 3000, x, op=aa.EXACT_SUM), 6000),
        (lambda: gpu.launch_reduce(twice, 2000, x, op=(aa.MIN, aa.SUM)), (2, 4000)),
    ][:count]
    await aa.all_of(submit() for submit, _ in kinds)
    gpu.device.trim()
    await kinds[0][0]()
    with busy(gpu):
        before = IS_SIMULATED and simulator().counts()
        tasks = [submit() for _ in range(300 // count) for submit, _ in kinds]
    assert await aa.all_of(tasks) == [result for _, result in kinds] * (300 // count)
    if IS_SIMULATED:
        made = simulator().counts() - before
        assert made["cuMemAlloc"] + made["cuMemHostAlloc"] <= most_allocations


@pytest.mark.parametrize("is_pinned", [False, True])
def test_slabs_double_and_their_blocks_never_overlap(gpu, cudasim, growth, is_pinned):
    state = gpu.device._backend.gpu
    allocate = state._from_pinned_slab if is_pinned else state._from_device_slab
    before = cudasim.counts()
    blocks = [allocate((size,), np.dtype(np.uint8)) for size in (8, 9000, 70_000) * 300]
    made = cudasim.counts() - before
    assert 2 <= made["cuMemAlloc"] + made["cuMemHostAlloc"] <= 7
    spans = sorted((each.ctypes.data if is_pinned else each.data.ptr, each.size) for each in blocks)
    assert all(start + size <= later for (start, size), (later, _) in pairwise(spans))
    del blocks
    gpu.device.trim()
    left = cudasim.counts() - before
    assert left["live_device_bytes"] == left["live_pinned_bytes"] == 0


def test_a_pinned_array_locks_little_more_than_its_size(gpu, cudasim, growth):
    before = cudasim.counts()
    for _ in range(2):
        assert gpu.device.pinned(2**24 + 1, np.uint8).size == 2**24 + 1
    made = cudasim.counts() - before
    assert (made["cuMemHostAlloc"], made["live_pinned_bytes"]) == (1, 2**24 + 2**21)


def test_pinned_arrays_that_grow_leave_no_block_of_every_size(gpu, cudasim, growth):
    before = cudasim.counts()["live_pinned_bytes"]
    for size in range(MIB, 8 * MIB, MIB // 8):
        gpu.device.pinned(size, np.uint8)
    eventually(lambda: cudasim.counts()["live_pinned_bytes"] - before <= 16 * MIB)


@needs_concurrent_streams
@pytest.mark.parametrize("dropper", ["this thread", "the collector", "a call"])
async def test_what_a_call_has_read_is_not_reused_when_another_drops_it(gpu, growth, dropper):
    def read():
        total = model.weights + 1
        returned.set()
        return total

    async with aa.Queue(gpu.device) as loader, aa.Queue(gpu.device) as other:
        returned, model = threading.Event(), SimpleNamespace(weights=loader.full(MIB, 1, np.uint8))
        address = model.weights.data.ptr
        await loader.drain()
        await gpu.call(read)  # compiles
        returned.clear()
        with busy(gpu):
            task = gpu.call(read)
            await asyncio.to_thread(returned.wait)
            if dropper == "the collector":
                cycle = [model.weights]
                cycle.append(cycle)
                del cycle
            if dropper == "a call":
                await other.call(setattr, model, "weights", None)
            model.weights = None
            gc.collect()
            for queue in (loader, other):
                await aa.all_of([queue.memset(queue.empty(MIB, np.uint8), 7) for _ in range(4)])
        assert (await gpu.to_host(await task) == 2).all()
        assert address in {each.data.ptr for each in [other.empty(MIB, np.uint8) for _ in range(8)]}


@pytest.mark.parametrize("taker", ["a call", "a caller with a stream"])
async def test_cupys_work_on_the_default_stream_keeps_the_values_of_a_dropped_array(
    gpu, growth, taker
):
    def overwrite():
        started.set()
        dropped.wait()
        for each in [cupy.empty(MIB, np.uint8) for _ in range(4)]:
            each.data.memset_async(7, MIB)
        returned.set()

    started, dropped, returned = threading.Event(), threading.Event(), threading.Event()
    x = gpu.full(MIB, 1, np.uint8)
    await gpu.drain()
    with cupy.cuda.Device(gpu.device.index):
        total, own = x + 1, cupy.cuda.Stream(non_blocking=True)
    async with aa.Queue(gpu.device) as other, aa.Queue(gpu.device, stream=0) as default:
        warm_up(other)
        if taker == "a call":
            other.call(overwrite)
            await asyncio.to_thread(started.wait)
        with busy(default):
            cupy.add(x, 1, out=total)
            del x
            dropped.set()
            if taker == "a call":
                await asyncio.to_thread(returned.wait)
            else:
                with own:
                    [other.memset(other.empty(MIB, np.uint8), 7) for _ in range(4)]
            await asyncio.sleep(0.05)  # only gives a wrong order the time to show
    assert (total.get() == 2).all()


@needs_concurrent_streams
async def test_calls_pending_elsewhere_hold_back_no_later_array(gpu, growth):
    returned = threading.Event()
    async with AsyncExitStack() as stack:
        with busy(gpu):
            gpu.call(returned.set)
            await asyncio.to_thread(returned.wait)
            for _ in range(8):
                await by_empty(await stack.enter_async_context(aa.Queue(gpu.device)))
            assert growth() <= 2


async def test_requests_beside_a_backlog_of_calls_reuse_their_blocks(gpu, growth, monkeypatch):
    # A call's CPU time counts towards its stream's backlog. On a slow machine, the later of these
    # calls would be held until the busy kernel ended.
    monkeypatch.setattr("asyncaccel._backend.cuda.calls.thread_time", lambda: 0.0)
    async with aa.Queue(gpu.device) as server:
        with busy(gpu):
            for _ in range(20):
                x, returned = server.empty(MIB, np.uint8), threading.Event()
                gpu.call(returned.set)
                await asyncio.to_thread(returned.wait)
                del x
            assert growth() <= 3


async def test_a_call_may_choose_the_allocator(gpu):
    default, pool = cupy.cuda.get_allocator(), cupy.cuda.MemoryPool()
    await gpu.call(cupy.empty, 512)
    assert cupy.cuda.get_allocator() == default
    try:
        await gpu.call(cupy.cuda.set_allocator, pool.malloc)
        x = gpu.empty(512, np.uint8)
    finally:
        cupy.cuda.set_allocator(default)
    assert pool.used_bytes() == x.size


@pytest.mark.parametrize("is_in_call", [False, True])
async def test_an_array_that_grows_leaves_no_block_of_every_size(gpu, growth, is_in_call):
    def grow(empty):
        for size in range(MIB // 4, 4 * MIB, MIB // 64):
            empty(size, np.uint8)

    larger = gpu.empty(8 * MIB, np.uint8)
    await gpu.call(grow, cupy.empty) if is_in_call else grow(gpu.empty)
    assert growth() <= larger.size / MIB + 8 * 4


@needs_concurrent_streams
async def test_a_stream_that_is_never_idle_reuses_what_other_calls_have_dropped(gpu, growth):
    state = SimpleNamespace()
    async with aa.Queue(gpu.device) as other:
        assert gpu.native.ptr
        with busy(gpu):
            for _ in range(8):
                state.x = gpu.empty(MIB, np.uint8)
                await other.call(delattr, state, "x")
            assert growth() <= 2
