"""What the simulated driver assumes of CUDA, asked of whichever driver is loaded.

These are pytest's tests, but only the GPU check collects them. All must pass on the simulator. On
a GPU, one marked `worst_case` may differ: the simulator refuses, blocks or misbehaves there because
CUDA is allowed to. The package or its tests rely on each of the others.

Every kernel that spins has a deadline, and whatever kills a context has a process of its own.
"""

import ctypes
import os
import struct
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import cupy as cp
import cupyx
import numpy as np
import pytest
from cuda.bindings import driver as api
from cupy.cuda import Event, Stream, nvrtc, runtime

SOURCE = r"""
extern "C" {
__global__ void gate(volatile int *is_open, long long ticks) {
    for (long long start = clock64(); !*is_open && clock64() - start < ticks;) {}
}
__global__ void set(int *x, short value) { *x = value; }
__global__ void append(int *x, int digit) { *x = 10 * *x + digit; }
__global__ void count(int *total) { *total += 1; }
__global__ void queue_up(int *next, int *places) { places[blockIdx.x] = atomicAdd(next, 1); }
__global__ void tally(int *total) { for (int i = 0; i < 100; i++) atomicAdd(total, 1); }
__global__ void poll(int *flags, long long ticks) {
    long long start = clock64();
    while (!((volatile int *)flags)[1] && clock64() - start < ticks) atomicAdd(flags, flags[2]);
}
__global__ void residue(double *x) {
    asm("{ .reg .f64 p; mul.f64 p, %1, %1; sub.f64 %0, p, %2; }"
        : "=d"(x[2]) : "d"(x[0]), "d"(x[1]));
    x[3] = __dmul_rn(x[4], x[4]) - x[1];
}
__global__ void hungry(volatile double *x) {
    double held[48];
    #pragma unroll
    for (int i = 0; i < 48; i++) held[i] = x[i];
    #pragma unroll
    for (int i = 0; i < 48; i++) x[i] = held[47 - i];
}
}
"""
DEEP = r"""
extern "C" __global__ void deep(int *x) {
    volatile int stack[500];
    stack[*x % 500] = 1;
    *x = stack[0];
}
"""
SET = 'extern "C" __global__ void set(int *x, short value) { *x = value; }'
PTX = ".version 8.0\n.target sm_75\n.address_size 64\n"
EMPTY = ".visible .entry k() { ret; }"

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_CONTEXT = 1, 2, 3, 201
NO_BINARY, INVALID_PTX, PTX_TOO_NEW, JIT_DISABLED, INVALID_HANDLE = 209, 218, 222, 223, 400
NOT_READY, ILLEGAL_ADDRESS, OUT_OF_RESOURCES, NOT_PERMITTED = 600, 700, 701, 800
UNSUPPORTED, INVALIDATED, UNJOINED, IMPLICIT, CAPTURED_EVENT = 900, 901, 904, 906, 907
GLOBAL, THREAD_LOCAL, RELAXED = map(api.CUstreamCaptureMode, range(3))

driver = ctypes.CDLL("libcuda.so.1")
worst_case = pytest.mark.xfail(
    not hasattr(driver, "cudasim_counts"), reason="CUDA may be kinder", raises=AssertionError
)
needs_two_gpus = pytest.mark.skipif(runtime.getDeviceCount() < 2, reason="needs two GPUs")
module = cp.RawModule(code=SOURCE)
KILOHERTZ = cp.cuda.Device().attributes["ClockRate"]


def new_stream():
    return Stream(non_blocking=True)


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def launch(name, *arguments, stream=None, blocks=1, threads=1):
    words = [np.uint64(address(each)) if np.ndim(each) else each for each in arguments]
    module.get_function(name)((blocks,), (threads,), tuple(words), stream=stream)


def ticks(seconds):
    """At the highest clock rate, so a slower GPU spins for longer."""
    return np.int64(seconds * 1000 * KILOHERTZ)


def succeed(outcome):
    status, *outputs = outcome
    if status:
        raise RuntimeError(f"a call that the probe needs gave {status!r}")
    return outputs[0] if outputs else None


def copy(to, source, stream):
    succeed(api.cuMemcpyAsync(address(to), address(source), to.nbytes, stream.ptr))


@pytest.fixture(autouse=True)
def idle_device():
    """With kernels loaded, which a driver may put off until their first launch."""
    flag = cupyx.zeros_pinned(1, np.int32)
    launch("gate", flag, ticks(0))
    launch("set", flag, np.int16(0))
    launch("append", flag, np.int32(0))
    runtime.deviceSynchronize()
    yield
    runtime.deviceSynchronize()


@pytest.fixture
def x():
    array = cp.zeros(1, np.int32)
    runtime.deviceSynchronize()
    return array


@contextmanager
def busy(stream, seconds=3.0):
    """Keeps `stream` busy during the block, or that long. Gives the event of the kernel's end."""
    flag, ended = cupyx.zeros_pinned(1, np.int32), Event()
    launch("gate", flag, ticks(seconds), stream=stream)
    ended.record(stream)
    api.cuEventQuery(ended.ptr)  # some drivers hold launches back until they are asked
    try:
        yield ended
    finally:
        flag[0] = 1
        stream.synchronize()


def waits(action):
    """For an action that should wait for a busy stream, which it is given."""
    with busy(stream := new_stream(), 0.15) as ended:
        action(stream)
        return ended.done


def returns_at_once(action):
    with busy(stream := new_stream()) as ended:
        action(stream)
        return not ended.done


def on_a_new_thread(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


def python(code, **variables):
    """Runs `code` in a new process, with the driver as `cuda`. Gives its status and its numbers."""
    prelude = "from ctypes import *\nimport os\ncuda = CDLL('libcuda.so.1')\n"
    prelude += textwrap.dedent("""
        def use(gpu):
            context = c_void_p()
            assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(byref(context), gpu))
            assert not cuda.cuCtxSetCurrent(context)

        def allocate():
            pointer = c_void_p()
            return cuda.cuMemAlloc_v2(byref(pointer), c_size_t(4)), pointer

        def store_at(pointer):
            module, function = c_void_p(), c_void_p()
            assert not cuda.cuModuleLoadData(byref(module), os.environb[b"STORE"])
            assert not cuda.cuModuleGetFunction(byref(function), module, b"k")
            words = (c_void_p * 1)(addressof(pointer))
            assert not cuda.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, None, words, None)
            return cuda.cuCtxSynchronize()
    """)
    store = """.visible .entry k(.param .u64 p) {
        .reg .b64 %a; .reg .b32 %v;
        ld.param.u64 %a, [p]; mov.u32 %v, 1; st.global.u32 [%a], %v; ret;
    }"""
    done = subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(code)],
        env=os.environ | {"STORE": PTX + store} | variables,
        capture_output=True,
        text=True,
        timeout=30,
    )
    if done.returncode > 0:
        raise RuntimeError(done.stderr)
    return [done.returncode] if done.returncode else list(map(int, done.stdout.split()))


def load(image):
    """The status of loading the kernel `k`."""
    status, handle = api.cuModuleLoadData((image.encode() if type(image) is str else image) + b"\0")
    return int(status or api.cuModuleGetFunction(handle, b"k")[0])


def cubin(source, capability=None):
    program = nvrtc.createProgram(source, "source.cu", (), ())
    nvrtc.compileProgram(program, [f"-arch=sm_{capability or cp.cuda.Device().compute_capability}"])
    return nvrtc.getCUBIN(program)


def launch_set(function, x, size=10, stream=None):
    """With its parameters in one buffer, as the package launches kernels."""
    buffer = ctypes.create_string_buffer(struct.pack("Ph", address(x), 7), 16)
    size = ctypes.c_size_t(size)
    extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 0)
    function, stream = ctypes.c_void_p(int(function)), ctypes.c_void_p(stream and stream.ptr)
    return driver.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, None, extra)


@contextmanager
def capturing(mode=RELAXED, stream=None):
    """Afterwards `status` is that of the capture's end."""
    capture = SimpleNamespace(stream=stream or new_stream())
    succeed(api.cuStreamBeginCapture(capture.stream.ptr, mode))
    try:
        yield capture
    finally:
        status, capture.graph = api.cuStreamEndCapture(capture.stream.ptr)
        capture.status = int(status)


def instantiate(capture):
    return succeed(api.cuGraphInstantiate(capture.graph, 0))


# Contexts


def test_driver_calls_need_cuinit():
    code = "n = byref(c_int()); print(cuda.cuDeviceGetCount(n), cuda.cuInit(0))"
    assert python(code) == [NOT_INITIALIZED, 0]


def test_a_new_thread_has_no_context_until_the_runtime_binds_one():
    def allocate_twice():
        before = api.cuMemAlloc(4)[0]
        runtime.free(0)
        return before, api.cuMemFree(api.cuMemAlloc(4)[1])[0]

    assert on_a_new_thread(allocate_twice) == (INVALID_CONTEXT, 0)


@worst_case
def test_waiting_for_an_event_needs_a_context():
    event = Event()
    assert on_a_new_thread(lambda: api.cuEventSynchronize(event.ptr)[0]) == INVALID_CONTEXT


@worst_case
def test_destroying_an_event_through_the_runtime_binds_a_context():
    event = runtime.eventCreate()
    assert on_a_new_thread(lambda: runtime.eventDestroy(event) or int(api.cuCtxGetCurrent()[1]))


@needs_two_gpus
def test_the_runtime_follows_a_pushed_context_and_returns_to_the_first_gpu():
    def push_and_pop():
        succeed(api.cuCtxPushCurrent(succeed(api.cuDevicePrimaryCtxRetain(1))))
        inside = runtime.getDevice()
        succeed(api.cuCtxPopCurrent())
        return inside, runtime.getDevice()

    assert on_a_new_thread(push_and_pop) == (1, 0)


@needs_two_gpus
@worst_case
def test_a_launch_needs_its_gpu_to_be_current(x):
    function, stream = module.get_function("set").kernel.ptr, new_stream()
    with cp.cuda.Device(1):
        assert launch_set(function, x, stream=stream) == INVALID_HANDLE


@worst_case
def test_a_child_forked_after_cuinit_cannot_use_cuda():
    code = """
        cuda.cuInit(0)
        if not os.fork():
            print(cuda.cuDevicePrimaryCtxRetain(byref(c_void_p()), 0), flush=True), os._exit(0)
        os.wait()
    """
    assert python(code) == [NOT_INITIALIZED]


# Streams and events


def test_streams_run_concurrently_and_each_in_order(x):
    other = new_stream()

    def append_digits(_):
        for digit in 1, 2, 3:
            launch("append", x, np.int32(digit), stream=other)
        other.synchronize()

    assert returns_at_once(append_digits)
    assert x.get()[0] == 123


def test_the_default_stream_waits_for_blocking_streams_only():
    def use_default_stream(_):
        Stream.null.record().synchronize()

    assert returns_at_once(use_default_stream)
    with busy(Stream(), 0.15) as ended:
        use_default_stream(None)
        assert ended.done


@pytest.mark.parametrize("kind", ["kernels", "kernels and events", "graphs"])
def test_a_stream_holds_a_thousand_operations_without_blocking(x, kind):
    with capturing() as capture:
        launch("set", x, np.int16(1), stream=capture.stream)
    graph, events = instantiate(capture), [Event(disable_timing=True) for _ in range(500)]

    def fill(stream):
        for k in range(1000):
            if kind == "graphs":
                succeed(api.cuGraphLaunch(graph, stream.ptr))
            elif kind == "kernels" or k % 2:
                launch("set", x, np.int16(1), stream=stream)
            else:
                events[k // 2].record(stream)

    assert returns_at_once(fill)


@worst_case
def test_a_launch_blocks_when_1024_are_pending(x):
    assert waits(lambda stream: [launch("set", x, np.int16(1), stream=stream) for _ in range(1030)])


def test_there_is_a_priority_above_the_default():
    _, least, greatest = api.cuCtxGetStreamPriorityRange()
    assert greatest < least == 0


def test_an_event_is_complete_until_it_is_recorded():
    event = Event()
    assert api.cuEventQuery(event.ptr)[0] == 0
    with busy(stream := new_stream()):
        event.record(stream)
        assert api.cuEventQuery(event.ptr)[0] == NOT_READY


def test_a_wait_uses_the_recording_of_its_time():
    early, late, event = new_stream(), new_stream(), Event()
    early.wait_event(event)
    with busy(stream := new_stream()) as ended:
        event.record(stream)
        late.wait_event(event)
        event.record(early)
        early.synchronize()
        assert not (ended.done or late.done)


def test_a_stream_may_be_destroyed_with_work_pending(x):
    def submit_and_destroy(stream):
        doomed = succeed(api.cuStreamCreate(1))
        succeed(api.cuStreamWaitEvent(doomed, (event := stream.record()).ptr, 0))
        succeed(api.cuMemsetD32Async(address(x), 7, 1, doomed))
        succeed(api.cuStreamDestroy(doomed))
        del event

    assert returns_at_once(submit_and_destroy)
    runtime.deviceSynchronize()
    assert x.get()[0] == 7


@needs_two_gpus
def test_an_event_is_recorded_on_its_own_gpu_and_awaited_on_any():
    event = Event()
    event.record()
    with cp.cuda.Device(1):
        stream = new_stream()
        assert api.cuEventRecord(event.ptr, stream.ptr)[0] == INVALID_HANDLE
        assert api.cuStreamWaitEvent(stream.ptr, event.ptr, 0)[0] == 0


def test_a_wait_for_a_blocking_sync_event_sleeps():
    with busy(stream := new_stream(), 0.2):
        event, before = stream.record(Event(block=True)), time.thread_time()
        event.synchronize()
        assert time.thread_time() - before < 0.05


# Memory


@worst_case
def test_the_host_crashes_on_a_device_pointer():
    assert python("use(0); string_at(allocate()[1].value, 4)", PYTHONFAULTHANDLER="") == [-11]


@pytest.mark.parametrize("call", ["cuMemAlloc", "cuMemAllocHost"])
def test_an_allocation_does_not_wait_for_the_gpu(call):
    assert returns_at_once(lambda _: succeed(getattr(api, call)(4 << 20)))


@worst_case
@pytest.mark.parametrize("kind", ["device", "pinned"])
def test_a_free_waits_for_the_gpu(kind):
    calls = (api.cuMemAlloc, api.cuMemFree), (api.cuMemAllocHost, api.cuMemFreeHost)
    allocate, free = calls[kind == "pinned"]
    pointer = succeed(allocate(4 << 20))
    assert waits(lambda _: succeed(free(pointer)))


@worst_case
def test_memory_is_freed_only_by_the_call_for_its_kind():
    assert api.cuMemFree(succeed(api.cuMemAllocHost(4)))[0] == INVALID_VALUE


def test_stream_ordered_allocation_does_not_wait(x):
    def use_a_block(stream):
        block = succeed(api.cuMemAllocAsync(4, stream.ptr))
        succeed(api.cuMemsetD32Async(block, 7, 1, stream.ptr))
        succeed(api.cuMemcpyAsync(address(x), block, 4, stream.ptr))
        succeed(api.cuMemFreeAsync(block, stream.ptr))

    use_a_block(first := new_stream())
    first.synchronize()
    assert returns_at_once(use_a_block)
    assert x.get()[0] == 7


@pytest.mark.parametrize("call", ["cuMemAlloc", "cuMemAllocHost"])
def test_running_out_of_memory_says_so_and_does_no_harm(call):
    assert [getattr(api, call)(size)[0] for size in (2**55, 4)] == [OUT_OF_MEMORY, 0]


def test_pointers_tell_their_kind(x):
    attribute = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    arrays = np.empty(1), cupyx.empty_pinned(1), x
    kinds = [succeed(api.cuPointerGetAttributes(1, [attribute], address(a)))[0] for a in arrays]
    assert kinds == [0, 1, 2]


def test_pinned_memory_has_one_address_and_a_running_kernel_sees_the_hosts_store():
    flag, stream = cupyx.zeros_pinned(1, np.int32), new_stream()
    assert int(succeed(api.cuMemHostGetDevicePointer(address(flag), 0))) == address(flag)
    with busy(new_stream()) as deadline:
        launch("gate", flag, ticks(6), stream=stream)
        launch("append", flag, np.int32(2), stream=stream)
        time.sleep(0.02)
        flag[0] = 1
        stream.record().synchronize()
        assert (flag[0], deadline.done) == (12, False)


@worst_case
def test_an_atomic_on_pinned_memory_can_undo_a_store_of_the_host():
    flags, stream, value = cupyx.zeros_pinned(3, np.int32), new_stream(), 0
    launch("poll", flags, ticks(2), stream=stream)
    while flags[0] == value and not stream.done:
        flags[0] = value = value % 1000 + 1
        os.sched_yield()
    flags[1] = 1
    stream.synchronize()
    assert flags[0] != value, "no store was lost"


def test_atomics_on_pinned_memory_are_atomic_among_kernels():
    total, streams = cupyx.zeros_pinned(1, np.int32), [new_stream() for _ in range(3)]
    for stream in streams:
        launch("tally", total, stream=stream, blocks=2, threads=8)
    runtime.deviceSynchronize()
    assert total[0] == 3 * 16 * 100


# Copies


def test_copies_of_pinned_and_device_memory_do_not_block_and_read_when_they_run(x):
    source, target, y = cupyx.zeros_pinned(1, np.int32), cupyx.zeros_pinned(1, np.int32), x.copy()

    def there_and_back(stream):
        copy(x, source, stream), copy(y, x, stream), copy(target, y, stream)
        source[0] = 7

    runtime.deviceSynchronize()
    assert returns_at_once(there_and_back)
    assert target[0] == 7


def test_a_pageable_upload_of_64_kib_does_not_block_and_reads_at_once():
    source, target = np.ones(64 << 10, np.uint8), cp.empty(64 << 10, np.uint8)
    assert returns_at_once(lambda stream: (copy(target, source, stream), source.fill(0)))
    assert target.get().all()


@worst_case
@pytest.mark.parametrize("kind", ["pageable download", "long pageable upload", "host to host"])
def test_a_copy_blocks_its_caller(x, kind):
    target, source = {
        "pageable download": (np.empty(1, np.int32), x),
        "long pageable upload": (cp.empty(1 << 20), np.ones(1 << 20)),
        "host to host": (cupyx.empty_pinned(1), cupyx.zeros_pinned(1)),
    }[kind]
    assert waits(lambda stream: copy(target, source, stream))


# Modules and kernels


def test_an_illegal_access_is_sticky():
    code = "use(0); print(store_at(c_void_p(8)), cuda.cuCtxSynchronize(), allocate()[0])"
    assert python(code) == [ILLEGAL_ADDRESS] * 3


@needs_two_gpus
@worst_case
def test_a_fault_spreads_to_the_other_gpus():
    code = """
        use(1), use(0), store_at(c_void_p(8))
        context = c_void_p()
        status = cuda.cuDevicePrimaryCtxRetain(byref(context), 1) or cuda.cuCtxSetCurrent(context)
        print(status or allocate()[0])
    """
    assert python(code) == [ILLEGAL_ADDRESS]


@needs_two_gpus
@worst_case
def test_a_kernel_needs_peer_access_to_reach_another_gpu():
    assert python("use(1); far = allocate()[1]; use(0); print(store_at(far))") == [ILLEGAL_ADDRESS]


@worst_case
def test_loading_a_module_waits_for_the_gpu():
    image = cubin('extern "C" __global__ void k() {}')
    load(image)  # so that only the wait takes time
    assert waits(lambda _: load(image))


def test_ptx_that_is_too_new_is_refused_as_such():
    assert load(PTX + EMPTY) == 0
    assert load(PTX.replace("8.0", "99.0") + EMPTY) == PTX_TOO_NEW


def test_ptx_is_refused_when_the_compiler_is_switched_off():
    code = "use(0); print(cuda.cuModuleLoadData(byref(c_void_p()), os.environb[b'STORE']))"
    assert python(code, CUDA_DISABLE_PTX_JIT="1", CUDA_CACHE_DISABLE="1") == [JIT_DISABLED]


def test_a_cubin_loads_on_its_own_architecture_only():
    other = "90" if cp.cuda.Device().compute_capability.startswith("7") else "75"
    source = 'extern "C" __global__ void k() {}'
    assert [load(cubin(source, capability)) for capability in (None, other)] == [0, NO_BINARY]


LIMITS = pytest.mark.parametrize(
    ("ptx", "most"),
    [
        (PTX + ".visible .const .b8 table[%d];\n" + EMPTY, 65536),
        (PTX + ".visible .entry k(.param .b8 p[%d]) { ret; }", 4352),
        (PTX.replace("8.0", "8.1") + ".visible .entry k(.param .b8 p[%d]) { ret; }", 32764),
    ],
    ids=["constants", "parameters before PTX 8.1", "parameters"],
)


@LIMITS
def test_a_module_at_its_limit_loads(ptx, most):
    assert load(ptx % most) == 0


@worst_case
@LIMITS
def test_a_module_past_its_limit_is_refused(ptx, most):
    assert load(ptx % (most + 1)) == INVALID_PTX


def test_a_parameter_buffer_ends_with_the_last_parameter(x):
    assert launch_set(module.get_function("set").kernel.ptr, x) == 0
    assert x.get()[0] == 7


@worst_case
@pytest.mark.parametrize(
    ("size", "status"), [(16, OUT_OF_RESOURCES), (8, INVALID_VALUE)], ids=["padded", "short"]
)
def test_a_parameter_buffer_of_another_size_is_refused(x, size, status):
    assert launch_set(module.get_function("set").kernel.ptr, x, size) == status


def test_registers_limit_the_block():
    hungry, y = module.get_function("hungry"), cp.zeros(48)
    most = hungry.max_threads_per_block
    assert most == 128 * (512 // (-(-hungry.num_regs // 8) * 8)) < 1024
    launch("hungry", y, threads=most)
    with pytest.raises(cp.cuda.driver.CUDADriverError, match="OUT_OF_RESOURCES"):
        launch("hungry", y, threads=most + 1)


def test_launch_bounds_limit_the_block(x):
    kernel = cp.RawKernel(SET.replace("void", "void __launch_bounds__(64)"), "set")
    assert kernel.max_threads_per_block == 64
    with pytest.raises(cp.cuda.driver.CUDADriverError, match="INVALID_VALUE"):
        kernel((1,), (65,), (x, np.int16(1)))


def test_a_thread_starts_with_a_stack_of_1024_bytes():
    code = "use(0); size = c_size_t(); print(cuda.cuCtxGetLimit(byref(size), 0), size.value)"
    assert python(code) == [0, 1024]


@pytest.fixture
def deep(x):
    """Launches a kernel that has been loaded, and that needs 2000 bytes of stack."""
    kernel = cp.RawKernel(DEEP, "deep")
    kernel((1,), (1,), (x,))
    runtime.deviceSynchronize()
    return lambda _: kernel((1,), (1,), (x,))


@worst_case
def test_a_launch_that_needs_a_larger_stack_waits_for_the_gpu(deep):
    runtime.deviceSetLimit(runtime.cudaLimitStackSize, 1024)
    assert waits(deep)


def test_a_stack_stays_as_large_as_it_has_grown_or_been_set(deep):
    assert returns_at_once(deep)
    runtime.deviceSetLimit(runtime.cudaLimitStackSize, 2048)
    assert returns_at_once(deep)


def test_a_librarys_kernel_tells_its_parameters_and_can_be_launched(x):
    image = cubin(SET) + b"\0"
    library = succeed(on_a_new_thread(lambda: api.cuLibraryLoadData(image, [], [], 0, [], [], 0)))
    kernel = succeed(api.cuLibraryGetKernel(library, b"set"))
    assert api.cuKernelGetParamInfo(kernel, 1) == (0, 8, 2)
    assert api.cuKernelGetParamInfo(kernel, 2)[0] == INVALID_VALUE
    for function in kernel, succeed(api.cuKernelGetFunction(kernel)):
        x.fill(0)
        assert (launch_set(function, x), x.get()[0]) == (0, 7)
    shared = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    succeed(api.cuKernelSetAttribute(shared, 60_000, kernel, 0))
    assert succeed(api.cuFuncGetAttribute(shared, function)) == 60_000


@worst_case
def test_blocks_run_in_no_fixed_order(x):
    launch("queue_up", x, places := cp.empty(500, np.int32), blocks=500)
    assert (np.diff(places.get()) < 0).any(), "they ran in order"


@worst_case
def test_a_sum_without_an_atomic_loses_terms(x):
    launch("count", x, threads=256)
    assert x.get()[0] < 256


def residues():
    launch("residue", y := cp.array([1 + 2**-30, 1 + 2**-29, 7, 7, 1 + 2**-30]))
    return y.get()[2:4].tolist()


@worst_case
def test_the_assembler_fuses_a_product_into_a_sum():
    assert residues()[0] == 2**-60


def test_a_product_that_names_its_rounding_is_not_fused():
    assert residues()[1] == 0


# Host functions


@worst_case
def test_a_host_function_may_not_call_cuda():
    results, stream, event = [], new_stream(), Event()
    stream.launch_host_func(lambda _: results.append(api.cuEventQuery(event.ptr)[0]), None)
    stream.synchronize()
    assert results == [NOT_PERMITTED]


@worst_case
def test_host_functions_run_one_at_a_time():
    marks = []
    for stream in (streams := [new_stream(), new_stream()]):
        stream.launch_host_func(lambda _: (marks.append(0), time.sleep(0.05), marks.append(1)), 0)
    for stream in streams:
        stream.synchronize()
    assert marks == [0, 1, 0, 1]


# Graphs


def test_a_capture_follows_forks_and_joins(x):
    branch = new_stream()
    with capturing() as capture:
        launch("append", x, np.int32(1), stream=capture.stream)
        branch.wait_event(capture.stream.record())
        launch("append", x, np.int32(2), stream=branch)
        capture.stream.wait_event(branch.record())
        launch("append", x, np.int32(3), stream=capture.stream)
    succeed(api.cuGraphLaunch(instantiate(capture), branch.ptr))
    assert x.get(stream=branch)[0] == 123


def test_an_unjoined_capture_fails(x):
    branch = new_stream()
    with capturing() as capture:
        branch.wait_event(capture.stream.record())
        launch("set", x, np.int16(1), stream=branch)
    assert capture.status == UNJOINED


def test_building_and_launching_a_graph_do_not_wait_for_the_gpu(x):
    def build_and_launch(stream):
        with capturing() as capture:
            launch("set", x, np.int16(7), stream=capture.stream)
        succeed(api.cuGraphLaunch(instantiate(capture), stream.ptr))

    assert returns_at_once(build_and_launch)
    assert x.get()[0] == 7


def test_launches_of_one_graph_keep_their_order_on_any_streams(x):
    with capturing() as capture:
        launch("set", x, np.int16(7), stream=capture.stream)
    graph, other = instantiate(capture), new_stream()

    def launch_twice(stream):
        succeed(api.cuGraphLaunch(graph, stream.ptr)), succeed(api.cuGraphLaunch(graph, other.ptr))
        other.synchronize()

    assert waits(launch_twice)


def test_a_capturing_stream_tells_its_state_and_its_context():
    with capturing() as capture:
        state = succeed(api.cuStreamIsCapturing(capture.stream.ptr))
        status = api.cuStreamGetCtx(capture.stream.ptr)[0]
    assert (state, status, capture.status) == (1, 0, 0)


@worst_case
@pytest.mark.parametrize("call", ["Query", "Synchronize", "GetDevice", "GetFlags", "GetPriority"])
def test_asking_a_capturing_stream_anything_else_spoils_the_capture(call):
    if call == "GetDevice" and runtime.driverGetVersion() < 12080:
        pytest.skip("needs a driver for CUDA 12.8")
    with capturing() as capture:
        status = getattr(api, f"cuStream{call}")(capture.stream.ptr)[0]
    assert (int(status), capture.status) == (UNSUPPORTED, INVALIDATED)


@worst_case
def test_asking_the_default_stream_spoils_the_capture_of_a_blocking_one():
    with capturing(stream=Stream()) as capture:
        status = api.cuStreamQuery(0)[0]
    assert (int(status), capture.status) == (IMPLICIT, INVALIDATED)


def test_asking_the_default_stream_spares_the_capture_of_a_non_blocking_one():
    with capturing() as capture:
        status = api.cuStreamQuery(0)[0]
    assert (int(status), capture.status) == (0, 0)


@worst_case
def test_a_wait_for_the_gpu_spoils_all_its_captures():
    with capturing() as first, capturing() as second:
        status = api.cuCtxSynchronize()[0]
    assert (int(status), first.status, second.status) == (UNSUPPORTED, INVALIDATED, INVALIDATED)


@worst_case
@pytest.mark.parametrize("call", ["query", "time"])
def test_asking_a_captured_event_spoils_the_capture(call):
    event = Event()
    with capturing() as capture:
        event.record(capture.stream)
        ask = api.cuEventQuery if call == "query" else lambda e: api.cuEventElapsedTime(e, e)
        status = ask(event.ptr)[0]
    assert (int(status), capture.status) == (CAPTURED_EVENT, INVALIDATED)


@worst_case
def test_a_spoilt_capture_takes_no_more_work():
    event = Event()
    with capturing() as capture:
        api.cuStreamQuery(capture.stream.ptr)
        status = api.cuEventRecord(event.ptr, capture.stream.ptr)[0]
    assert status == INVALIDATED


def register(_):
    host = np.empty(1 << 20)
    return api.cuMemHostRegister(address(host), 4096, 0)[0] or api.cuMemHostUnregister(host)[0]


UNSAFE = {
    "allocation": lambda _: api.cuMemAlloc(4)[0],
    "registration": register,
    "stream-ordered allocation": lambda stream: api.cuMemAllocAsync(4, stream.ptr)[0],
    "query": lambda stream: api.cuStreamQuery(stream.ptr)[0],
}


def unsafe_call(name, mode, caller):
    """The status of a call that concerns another stream, and then that of the capture."""
    other, context = new_stream(), succeed(api.cuCtxGetCurrent())

    def elsewhere():
        succeed(api.cuCtxSetCurrent(context))
        if caller == "a relaxed thread":
            succeed(api.cuThreadExchangeStreamCaptureMode(RELAXED))
        return UNSAFE[name](other)

    with capturing(mode) as capture:
        status = UNSAFE[name](other) if caller == "this thread" else on_a_new_thread(elsewhere)
    return int(status), capture.status


@worst_case
@pytest.mark.parametrize("name", UNSAFE)
def test_an_unsafe_call_spoils_a_capture_whose_mode_forbids_it(name):
    cases = (GLOBAL, "this thread"), (GLOBAL, "another thread"), (THREAD_LOCAL, "this thread")
    assert [unsafe_call(name, *case) for case in cases] == [(UNSUPPORTED, INVALIDATED)] * 3


@pytest.mark.parametrize("name", UNSAFE)
def test_an_unsafe_call_spares_a_capture_whose_mode_allows_it(name):
    cases = (RELAXED, "this thread"), (THREAD_LOCAL, "another thread"), (GLOBAL, "a relaxed thread")
    assert [unsafe_call(name, *case) for case in cases] == [(0, 0)] * 3
