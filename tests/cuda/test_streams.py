import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest
from support import add, busy, eventually, never_blocking, run_script, shift_in, turns, warm_up

import asyncaccel as aa
from asyncaccel._array import array_ref
from asyncaccel._backend.cuda import driver, launch
from asyncaccel._backend.cuda.modules import load_ptx
from asyncaccel.testing import held

slow_set = cupy.RawKernel(
    """extern "C" __global__ void slow_set(double *x, double value) {
        for (long long start = clock64(); clock64() - start < 30000000;) {}
        *x = value;
    }""",
    "slow_set",
)


class OnlyInterface:
    def __init__(self, array, stream):
        self.array = array
        self.__cuda_array_interface__ = {**array.__cuda_array_interface__, "stream": stream.ptr}


class OnlyDLPack:
    """Like a library that works on a stream of its own."""

    def __init__(self, array, stream):
        self.array, self.stream, self.__dlpack_device__ = array, stream, array.__dlpack_device__

    def __dlpack__(self, **options):
        with self.stream:
            return self.array.__dlpack__(**options)


@pytest.mark.parametrize("default", [True, False])
async def test_work_follows_the_callers_current_stream(gpu, default):
    warm_up(gpu)
    with cupy.cuda.Stream.null if default else cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros(1)
        slow_set((1,), (1,), (x, 1.0))
        gpu.launch(shift_in, 1, x, 2)
    assert (await gpu.to_host(x)).tolist() == [12]


@pytest.mark.parametrize("wrap", [OnlyInterface, OnlyDLPack])
async def test_work_follows_the_stream_that_an_argument_names(gpu, wrap):
    x, stream = gpu.zeros(1), cupy.cuda.Stream(non_blocking=True)
    warm_up(gpu)
    slow_set((1,), (1,), (x, 1.0), stream=stream)
    gpu.launch(shift_in, 1, wrap(x, stream), 2)
    assert (await gpu.to_host(x)).tolist() == [12]


async def test_a_call_has_its_queues_stream_and_the_caller_keeps_its_own(gpu, second_gpu):
    def current():
        return cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr

    before = current()
    for index, queue in enumerate((gpu, second_gpu)):
        x = queue.zeros(1)
        await queue.launch(add, 1, x, 1.0)
        assert await queue.call(current) == (index, queue.native.ptr)
        assert (x.device.id, current()) == (index, before)


async def test_a_call_ends_only_with_its_device_work(gpu):
    x = gpu.device.mapped(1)
    x[:] = 0
    await gpu.call(slow_set, (1,), (1,), (np.uint64(x.ctypes.data), 5.0))
    assert x.tolist() == [5]


def test_work_on_one_gpu_binds_no_other_to_the_thread(second_gpu):
    contexts = []

    def submit():
        second_gpu.fill(x, 1.0).wait()
        contexts.append(cupy.cuda.driver.ctxGetCurrent())

    x = second_gpu.zeros(1)
    thread = threading.Thread(target=submit)
    thread.start()
    thread.join()
    assert contexts == [0]


def test_an_array_of_another_gpu_is_no_kernel_argument(gpu, second_gpu):
    with pytest.raises(TypeError, match="cuda:1"):
        gpu.launch(add, 1, second_gpu.zeros(1), 1.0)


async def test_streams_are_shared_both_ways(gpu, second_gpu):
    assert cupy.cuda.Stream.from_external(gpu).ptr == gpu.native.ptr
    assert not hasattr(aa.Queue("cpu"), "__cuda_stream__")
    for stream in (second_gpu, second_gpu.native, second_gpu.native.ptr):
        async with aa.Queue(stream=stream) as adopter:
            assert (adopter.device, adopter.native.ptr) == (
                second_gpu.device,
                second_gpu.native.ptr,
            )
            assert (await adopter.to_host(adopter.full(1, 3.5))).tolist() == [3.5]
    with pytest.raises(TypeError, match="belongs to cuda:1"):
        aa.Queue("cuda:0", stream=second_gpu)


def test_priorities_reach_the_stream():
    with aa.Queue("cuda", priority=-1) as urgent, aa.Queue("cuda") as normal:
        assert urgent.native.priority < normal.native.priority


def test_ranks_on_a_node_take_the_gpus_in_turn(monkeypatch):
    chosen = []
    for rank in range(4):
        monkeypatch.setenv("MPI_LOCALRANKID", str(rank))
        chosen.append(aa.device("cuda").index)
    assert chosen == [rank % (len(aa.devices()) - 1) for rank in range(4)]


async def test_host_tasks_may_call_cuda_while_another_thread_queries_events(gpu):
    stop, event, x = threading.Event(), cupy.cuda.Stream.null.record(), cupy.ones(1)
    querying = threading.Thread(target=eventually, args=(lambda: event.done and stop.is_set(),))
    querying.start()
    async with aa.Queue(gpu.device) as other:
        tasks = [queue.host_task(x.item) for _ in range(100) for queue in (gpu, other)]
    total = sum(await aa.all_of(tasks))
    stop.set()
    querying.join()
    assert total == 200


async def test_a_first_launch_does_not_wait_for_a_held_queue(gpu):
    source = 'extern "C" __global__ void first(double *x) { *x = 4; }'
    async with aa.Queue(gpu.device) as other:
        with held(other):
            other.zeros(1)
            x = gpu.empty(1)
            gpu.launch(cupy.RawKernel(source, "first"), 1, x)
            assert (await gpu.to_host(x)).tolist() == [4]


async def test_a_global_capture_survives_pending_work(gpu):
    stream, x, y = cupy.cuda.Stream(non_blocking=True), cupy.zeros(1), gpu.zeros(1)
    slow_set((1,), (1,), (x, 0.0))
    with busy(gpu):
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        slow_set((1,), (1,), (x, 6.0), stream=stream)
        with stream, pytest.raises(aa.Error, match="captured"):
            gpu.marker()
        task = gpu.launch(add, 1, y, 1.0)
    await task
    stream.end_capture().launch(stream)
    stream.synchronize()
    assert x.tolist() == [6]


async def test_the_loops_thread_never_blocks_in_the_driver(gpu):
    gc.collect()
    x, big, pageable = gpu.zeros(1), gpu.zeros(100_000), np.zeros(100_000)
    unpooled = cupy.ndarray(1, float, cupy.cuda.MemoryPointer(cupy.cuda.Memory(8), 0))
    new = cupy.RawKernel('extern "C" __global__ void new_kernel() {}', "new_kernel")
    await gpu.marker()
    with never_blocking():
        async with aa.Queue(gpu.device) as other:
            freeing = gpu.launch(add, 1, unpooled, 1.0)
            del unpooled
            gpu.launch(slow_set, 1, x, 0.0, block=1)
            await freeing
            with busy(gpu):
                for _ in range(1200):
                    gpu.launch(add, 1, x, 1.0)
                gpu.call(lambda: [x.fill(0) for _ in range(1100)])
                gpu.memcpy(big, pageable)
                gpu.memcpy(pageable, big)
                gpu.memcpy(pageable[:10], pageable[10:20])
                other.to_host(other.to_device(pageable))
                other.launch(new, 1)
                await turns()
            await gpu.drain()


async def test_a_launch_is_one_kernel_and_one_pooled_event(gpu, cudasim):
    x = gpu.zeros(1)
    await gpu.launch(add, 1, x, 1.0)
    before = cudasim.counts()
    for _ in range(20):
        await gpu.launch(add, 1, x, 1.0)
        await aa.Queue(gpu.device).aclose()
    made = cudasim.counts() - before
    assert made["cuLaunchKernel"] == made["cuEventRecord"] == 20
    assert made["cuEventCreate"] == made["cuMemAlloc"] == made["cuStreamWaitEvent"] == 0
    assert made["live_streams"] <= 1


async def test_a_long_wait_sleeps(gpu, cudasim):
    x = gpu.zeros(1)
    await gpu.compile(slow_set, x, 0.0)
    before = cudasim.counts()["busy_wait_us"]
    await gpu.launch(slow_set, 1, x, 0.0, block=1)
    assert cudasim.counts()["busy_wait_us"] == before


async def test_trimming_gives_cached_memory_back(gpu):
    gpu.empty(10**6)
    assert gpu.device.memory_info().cached >= 8 * 10**6
    before = gpu.device.memory_info()
    gpu.device.trim()
    assert gpu.device.memory_info().cached <= before.cached - 8 * 10**6


async def test_submitting_spares_the_capture_of_a_blocking_stream(gpu):
    stream, x, y = cupy.cuda.Stream(), cupy.zeros(1), gpu.zeros(1)
    slow_set((1,), (1,), (x, 0.0))
    await gpu.launch(add, 1, y, 1.0)
    stream.begin_capture()
    slow_set((1,), (1,), (x, 6.0), stream=stream)
    await gpu.launch(add, 1, y, 1.0)
    stream.end_capture().launch(stream)
    stream.synchronize()
    assert x.tolist() == [6]


def test_a_thread_without_a_context_can_pass_mapped_memory(gpu):
    """The driver gives the device address of host memory only for the current context."""
    x = gpu.device.mapped(1)
    x[0] = 1
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(gpu._backend.mapped_pointer, array_ref(x)).result()
        assert int(thread.submit(driver.call, driver.api.cuCtxGetCurrent).result())
    with ThreadPoolExecutor(1) as thread:
        thread.submit(gpu.launch, add, 1, x, 1.0).result().wait()
    assert x[0] == 2


async def test_a_block_shrinks_to_what_the_kernels_registers_allow(gpu, monkeypatch):
    @aa.kernel
    def hungry(i):
        return i

    def limited(state, ptx):
        return load_ptx(state, re.sub(rb"(\.entry[^)]*\))", rb"\1\n.maxntid 512, 1, 1", ptx))

    monkeypatch.setattr(launch, "load_ptx", limited)
    assert await gpu.launch_reduce(hungry, 5000, block=1024) == sum(range(5000))


async def test_a_stream_never_waits_for_an_event_that_is_not_recorded_yet(gpu):
    x = gpu.zeros(1)
    async with aa.Queue(gpu.device) as other:
        with held(gpu):
            first = gpu.launch(shift_in, 1, x, 1)
            second = other.launch(shift_in, 1, x, 2, after=first)
            await turns()
            assert other.statistics().held == 1
        await second
        assert (await other.to_host(x)).tolist() == [12]


async def test_a_copy_to_pageable_memory_returns_while_the_stream_is_busy(gpu):
    x, host = gpu.full(100_000, 3.0), np.zeros(100_000)
    with busy(gpu):
        copies = [gpu.memcpy(host[:10], x[:10]), gpu.memcpy(host[10:], x[10:])]
        await turns()
        assert not any(copy.done() for copy in copies)
    await aa.all_of(copies)
    assert (host == 3).all()


async def test_unpooled_memory_is_freed_off_the_loop(gpu):
    freed_on = []

    class Memory(cupy.cuda.Memory):
        def __del__(self):
            freed_on.append(threading.current_thread())

    x = cupy.ndarray(1, float, cupy.cuda.MemoryPointer(Memory(8), 0))
    with held(gpu):
        task = gpu.launch(add, 1, x, 1.0)
        del x
    await task
    eventually(lambda: freed_on)
    assert freed_on != [threading.current_thread()]


async def test_an_adopted_stream_takes_no_work_while_it_is_captured(gpu):
    stream = cupy.cuda.Stream(non_blocking=True)
    async with aa.Queue(stream=stream) as queue:
        stream.begin_capture()
        with pytest.raises(aa.Error, match="captured"):
            await queue.marker()
        stream.end_capture()
        await queue.marker()


def test_a_stream_that_the_caller_set_with_use_stays_current(gpu):
    stream = cupy.cuda.Stream(non_blocking=True).use()
    try:
        gpu.to_host(gpu.zeros(4)).wait()
        assert cupy.cuda.get_current_stream() is stream
    finally:
        cupy.cuda.Stream.null.use()


@pytest.mark.parametrize("index", [0, 1])
def test_a_new_thread_keeps_the_context_of_the_first_gpu_only(second_gpu, index):
    """CuPy binds one only once for each thread, and takes ours for that."""
    state = aa.device(f"cuda:{index}")._backend.gpu

    def context_afterwards():
        with state.current():
            pass
        return int(driver.call(driver.api.cuCtxGetCurrent))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(context_afterwards).result() == (0 if index else state.context)


def test_work_on_one_gpu_makes_no_context_on_another(second_gpu):
    source = """
        import gc
        from cuda.bindings import driver

        table = np.ones(8)
        with aa.Queue() as queue:
            x = queue.to_device(table)
            queue.launch(add, aa.Indices([1, 2]), x, 1.0)
            with queue.record() as graph:
                queue.launch(add, 8, x, 1.0)
            queue.replay(graph)
            print(queue.launch_reduce(aa.kernel(lambda i: x[i] * table[i]), 8).wait())
            queue.device.trim()
        gc.collect()
        print(driver.cuDevicePrimaryCtxGetState(0)[-1])
    """
    assert run_script(source, "cuda:1").split() == ["18.0", "0"]
