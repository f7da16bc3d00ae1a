import cupy
import numpy as np
import pytest
from support import add, run_script

import asyncaccel as aa
from asyncaccel._backend.cuda import pinned

INVALID_VALUE, OUT_OF_MEMORY, OPERATING_SYSTEM = 1, 2, 304


def test_a_faulting_kernel_fails_all_pending_work_of_its_device():
    program = """
        import contextlib, cupy
        from asyncaccel.testing import held
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the driver may report the fault there
        crash = cupy.RawKernel('extern "C" __global__ void crash(int *p) { *p = 1; }', "crash")

        async def main():
            queues = [aa.Queue() for _ in range(4)]
            x = queues[0].zeros(1)
            await queues[0].compile(crash, None)
            with held(queues[3]):
                with busy(queues[0]):
                    tasks = [queues[0].launch(crash, 1, None)]
                    for k in range(1000):
                        queue = queues[k % 4]
                        tasks.append(queue.launch(add, 1, x, 1.0, after=tasks[0]))
                    tasks.append(queues[1].host_task(int))
                outcomes = await asyncio.gather(*tasks, return_exceptions=True)
            print(*{type(outcome).__name__ for outcome in outcomes})
            try:
                await queues[2].marker()
            except aa.DeviceError as error:
                print("ILLEGAL_ADDRESS" in str(error))
            for use in (aa.device().memory_info, lambda: aa.device().pinned(10**6)):
                with contextlib.suppress(aa.DeviceError):
                    print(use())
            for queue in queues:
                await queue.aclose()
            print(await aa.Queue("cpu").host_task(int, "7"), flush=True)

        asyncio.run(main())
    """
    assert run_script(program, "cuda").split() == ["DeviceError", "True", "7"]


async def test_a_refused_launch_fails_its_task_alone(gpu, cudasim):
    x = gpu.zeros(1)
    await gpu.launch(add, 1, x, 1.0)
    cudasim.fail_next("cuLaunchKernel", INVALID_VALUE)
    refused, skipped = gpu.launch(add, 1, x, 10.0), gpu.launch(add, 1, x, 100.0)
    with pytest.raises(aa.DeviceError, match="cuLaunchKernel failed with CUDA_ERROR_INVALID_VALUE"):
        await refused
    assert isinstance(skipped.exception(), aa.DependencyError)
    assert (await gpu.to_host(x)).tolist() == [1]


@pytest.mark.parametrize("size", [1, 100_000])
async def test_a_refused_copy_fails_its_task_alone(gpu, cudasim, size):
    x = gpu.zeros(size)
    await gpu.marker()
    cudasim.fail_next("cuMemcpyAsync", INVALID_VALUE)
    with pytest.raises(aa.DeviceError, match="cuMemcpyAsync"):
        await gpu.memcpy(x, np.ones(size))
    assert not (await gpu.to_host(x)).any()


async def test_exhausting_the_device_leaves_the_queue_usable(gpu):
    free = gpu.device.memory_info().free + gpu.device.memory_info().cached
    kept = gpu.empty(free * 2 // 3, np.uint8)
    with pytest.raises(MemoryError, match=f"cannot allocate {kept.size:,} bytes"):
        gpu.empty_like(kept)
    del kept
    gpu.device.trim()
    assert (await gpu.to_host(gpu.full(1, 2))).tolist() == [2]


def test_running_into_the_limit_of_cupys_pool_names_it(gpu):
    pool = cupy.get_default_memory_pool()
    with cupy.cuda.Device(gpu.device.index):
        pool.set_limit(2**20)
        try:
            with pytest.raises(MemoryError, match="limit of 1,048,576"):
                gpu.empty(2**29, np.uint8)
        finally:
            pool.set_limit(0)


def test_a_driver_without_memory_to_start_in_leaves_the_cpu(cudasim):
    program = f"""
        import cudasim
        cudasim.fail_next("cuInit", {OUT_OF_MEMORY})
        print(aa.device())
    """
    assert run_script(program, "").split() == ["cpu"]


def test_running_out_of_memory_without_a_pool_is_a_memory_error(gpu):
    def unpooled(size):
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)

    total = gpu.device.memory_info().total
    taken = gpu.empty(2**20, np.uint8)
    with cupy.cuda.using_allocator(unpooled), pytest.raises(MemoryError, match="cannot allocate"):
        gpu.empty(total - taken.size // 2, np.uint8)


@pytest.mark.parametrize("size", [2**55, 2**63 + 1, 2**70])
def test_exhausting_pinned_memory_is_a_memory_error(gpu, size):
    with pytest.raises(MemoryError, match="page-lock"):
        gpu.device.pinned(size, np.uint8)


@pytest.mark.parametrize("answer", [OUT_OF_MEMORY, INVALID_VALUE, OPERATING_SYSTEM])
def test_any_refusal_to_page_lock_is_a_memory_error(gpu, monkeypatch, cudasim, answer):
    def refuse_again(trim=pinned.trim):
        trim()
        cudasim.fail_next("cuMemHostAlloc", answer)

    gpu.device.trim()
    monkeypatch.setattr(pinned, "trim", refuse_again)
    cudasim.fail_next("cuMemHostAlloc", answer)
    try:
        with pytest.raises(MemoryError, match="page-lock 1,048,576"):
            gpu.device.pinned(2**20, np.uint8)
    finally:
        cudasim.fail_next("cuMemHostAlloc", 0)


def test_cached_pinned_memory_makes_way_for_a_new_array(gpu, cudasim):
    gpu.device.trim()
    gpu.device.pinned(1)
    before = cudasim.counts()
    cudasim.fail_next("cuMemHostAlloc", OUT_OF_MEMORY)
    assert gpu.device.pinned(2**20, np.uint8).size == 2**20
    assert (cudasim.counts() - before)["cuMemFreeHost"]
