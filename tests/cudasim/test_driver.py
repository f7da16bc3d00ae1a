"""The simulator's own tests: each is a rule from CUDA's documentation."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p

import cudasim
import cupy as cp
import cupyx
import numpy as np
import pytest
from cupy.cuda import runtime

SOURCE = r"""
extern "C" __global__ void slow_set(int *x, int value, long long ns) {
    for (long long start = clock64(); clock64() - start < ns;) {}
    *x = value;
}
"""
MS = 1_000_000
PTX = b".version 9.0\n.target sm_90\n.address_size 64\n.visible .entry k() { ret; }\n"
driver = ctypes.CDLL("libcuda.so.1")
needs_concurrent_streams = pytest.mark.skipif(
    os.environ.get("CUDASIM_SERIAL", "0") != "0", reason="all streams share one hardware queue"
)


@pytest.fixture
def slow_set():
    kernel = cp.RawKernel(SOURCE, "slow_set")
    kernel.compile()
    yield lambda x, value, ms, stream: kernel(
        (1,), (1,), (x, np.int32(value), np.int64(ms * MS)), stream=stream
    )
    runtime.deviceSynchronize()


@pytest.fixture
def x():
    array = cp.zeros(1, np.int32)
    runtime.deviceSynchronize()
    return array


def waited(action):
    before = cudasim.blocked_seconds()
    action()
    return cudasim.blocked_seconds() - before


def python(code, **variables):
    options = {"capture_output": True, "text": True, "timeout": 60, "process_group": 0}
    return subprocess.run([sys.executable, "-c", code], env=os.environ | variables, **options)


def on_a_new_thread(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


def new_stream():
    return cp.cuda.Stream(non_blocking=True)


def load(ptx=PTX):
    module = cp.cuda.Module()
    module.load(ptx)
    return module


def launch(function, stream):
    return driver.cuLaunchKernel(
        c_void_p(function), 1, 1, 1, 1, 1, 1, 0, c_void_p(stream.ptr), None, None
    )


@needs_concurrent_streams
def test_non_blocking_streams_race_unless_joined_by_an_event(slow_set, x):
    a, b = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)
    slow_set(x, 7, 200, a)
    assert x.get(stream=b)[0] == 0
    b.wait_event(a.record())
    assert x.get(stream=b)[0] == 7


def test_the_default_stream_waits_for_blocking_streams(slow_set, x):
    slow_set(x, 7, 100, stream := cp.cuda.Stream())
    assert not stream.done
    assert x.get()[0] == 7


def test_a_wait_uses_the_recording_of_its_time(slow_set, x):
    a, b, event = (
        cp.cuda.Stream(non_blocking=True),
        cp.cuda.Stream(non_blocking=True),
        cp.cuda.Event(),
    )
    assert event.done
    b.wait_event(event)
    slow_set(x, 7, 200, a)
    event.record(a)
    assert waited(b.synchronize) < 0.1
    assert not event.done


def test_pageable_downloads_block_and_pinned_ones_do_not(slow_set, x):
    stream, pinned, pageable = (
        cp.cuda.Stream(non_blocking=True),
        cupyx.zeros_pinned(1, np.int32),
        np.zeros(1, np.int32),
    )
    slow_set(x, 7, 200, stream)
    assert waited(lambda: x.get(stream=stream, out=pinned, blocking=False)) == 0
    assert pinned[0] == 0
    assert waited(lambda: x.get(stream=stream, out=pageable, blocking=False)) > 0.1
    assert pinned[0] == pageable[0] == 7


def test_a_full_launch_queue_blocks(slow_set, x):
    stream = cp.cuda.Stream(non_blocking=True)
    slow_set(x, 7, 400, stream)
    assert waited(lambda: [slow_set(x, 1, 0, stream) for _ in range(1000)]) == 0
    assert waited(lambda: [slow_set(x, 1, 0, stream) for _ in range(100)]) > 0.1


def test_a_host_function_may_not_call_cuda():
    results, stream = [], cp.cuda.Stream()
    stream.launch_host_func(lambda _: results.append(runtime.streamQuery(stream.ptr)), None)
    stream.synchronize()
    assert results == [800]


def test_a_graph_replays_forked_work():
    a, b, y = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True), cp.ones(4)
    y += 1
    y *= 1
    runtime.deviceSynchronize()
    a.begin_capture()
    with a:
        y += 1
    b.wait_event(a.record())
    with b:
        y *= 2
    a.wait_event(b.record())
    graph = a.end_capture()
    graph.launch(a)
    graph.launch(a)
    assert y.get(stream=a).tolist() == [14] * 4


def test_an_unjoined_capture_fails(x):
    a, b = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)
    a.begin_capture()
    b.wait_event(a.record())
    runtime.memsetAsync(x.data.ptr, 0, 4, b.ptr)
    with pytest.raises(runtime.CUDARuntimeError, match="Unjoined"):
        a.end_capture()


def test_a_query_on_another_thread_spoils_a_global_capture():
    stream, event = cp.cuda.Stream(non_blocking=True), cp.cuda.Event()
    stream.begin_capture(runtime.streamCaptureModeGlobal)
    thread = threading.Thread(target=lambda: event.done)
    thread.start()
    thread.join()
    with pytest.raises(runtime.CUDARuntimeError, match="Invalidated"):
        stream.end_capture()


def test_an_event_belongs_to_its_device():
    event = cp.cuda.Event()
    with cp.cuda.Device(1), pytest.raises(runtime.CUDARuntimeError, match="InvalidResourceHandle"):
        event.record(cp.cuda.Stream())


def test_running_out_of_memory_is_recoverable():
    with pytest.raises(cp.cuda.memory.OutOfMemoryError):
        cp.empty(1 << 40, np.uint8)
    assert cp.asarray([1]).get()[0] == 1


def test_the_driver_api_sees_the_same_events(slow_set, x):
    stream = cp.cuda.Stream(non_blocking=True)
    slow_set(x, 7, 100, stream)
    event = stream.record()
    assert driver.cuEventQuery(c_void_p(event.ptr)) == 600
    time.sleep(0.3)
    assert driver.cuEventQuery(c_void_p(event.ptr)) == 0


# CuPy's destructor fails on a stream that could not be created.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_injected_fault_strikes_once():
    cudasim.fail_next("cuStreamCreateWithPriority", 2)
    with pytest.raises(runtime.CUDARuntimeError, match="MemoryAllocation"):
        cp.cuda.Stream()
    assert cp.cuda.Stream().done


def test_the_host_cannot_read_device_memory():
    assert (
        python("import cupy, ctypes; ctypes.string_at(cupy.empty(4).data.ptr, 4)").returncode == -11
    )


def test_an_illegal_access_is_sticky():
    done = python(
        "import cupy as cp, numpy as np\n"
        f"cp.RawKernel({SOURCE!r}, 'slow_set')"
        "((1,), (1,), (np.uint64(0), np.int32(1), np.int64(0)))\n"
        "for call in cp.cuda.runtime.deviceSynchronize, cp.cuda.Stream:\n"
        "    try: call()\n"
        "    except Exception as error: print(error.status)"
    )
    assert done.stdout.split() == ["700", "700"]


def test_any_call_can_be_failed_by_its_documented_name():
    cudasim.fail_next("cuMemAlloc", 2)
    with pytest.raises(runtime.CUDARuntimeError, match="MemoryAllocation"):
        runtime.malloc(1)
    cudasim.fail_next("cuThreadExchangeStreamCaptureMode", 999)
    assert driver.cuThreadExchangeStreamCaptureMode(byref(c_int(0))) == 999
    cudasim.fail_next("cuStreamCreateWithPriority", 2)
    cudasim.fail_next("cuStreamCreateWithPriority", 0)
    assert cp.cuda.Stream().done
    with pytest.raises(ValueError, match="cudaMalloc"):
        cudasim.fail_next("cudaMalloc", 2)


def test_the_driver_api_needs_cuinit():
    done = python(
        "from ctypes import *; d, n = CDLL('libcuda.so.1'), byref(c_int())\n"
        "print(d.cuDeviceGetCount(n), d.cuInit(0), d.cuDeviceGetCount(n))"
    )
    assert done.stdout.split() == ["3", "0", "0"]


def test_a_thread_must_bind_a_context():
    event, context = cp.cuda.Event(), c_void_p()

    def wait_twice():
        unbound = driver.cuEventSynchronize(c_void_p(event.ptr))
        assert (
            driver.cuDevicePrimaryCtxRetain(byref(context), 0)
            == driver.cuCtxSetCurrent(context)
            == 0
        )
        return unbound, driver.cuEventSynchronize(c_void_p(event.ptr))

    assert on_a_new_thread(wait_twice) == (201, 0)
    assert on_a_new_thread(lambda: cp.arange(3).get().tolist()) == [0, 1, 2]


def test_popping_the_last_context_leaves_the_runtime_on_device_0():
    def push_and_pop():
        context = c_void_p()
        assert (
            driver.cuDevicePrimaryCtxRetain(byref(context), 1)
            == driver.cuCtxPushCurrent_v2(context)
            == 0
        )
        inside = runtime.getDevice()
        assert driver.cuCtxPopCurrent_v2(None) == 0
        return inside, runtime.getDevice()

    assert on_a_new_thread(push_and_pop) == (1, 0)


def test_a_launch_needs_its_device_to_be_current():
    kernel, stream = load().get_function("k"), new_stream()
    with cp.cuda.Device(1):
        assert launch(kernel.ptr, stream) == 400
    assert launch(kernel.ptr, stream) == 0


@pytest.mark.parametrize(
    ("enable", "status"), [("pass", "700"), ("cp.cuda.runtime.deviceEnablePeerAccess(0)", "1")]
)
def test_a_kernel_needs_peer_access_to_reach_another_device(enable, status):
    done = python(
        "import cupy as cp, numpy as np; x = cp.empty(1, 'i4'); cp.cuda.Device(1).use()\n"
        f"{enable}\n"
        f"cp.RawKernel({SOURCE!r}, 'slow_set')"
        "((1,), (1,), (np.uint64(x.data.ptr), np.int32(1), np.int64(0)))\n"
        "try: cp.cuda.runtime.deviceSynchronize(); print(x.get()[0])\n"
        "except Exception as error: print(error.status)"
    )
    assert done.stdout.split() == [status]


def test_a_free_waits_for_the_device_that_owns_the_memory(slow_set):
    address = runtime.malloc(4)
    slow_set(np.uint64(address), 7, 200, new_stream())
    with cp.cuda.Device(1):
        assert waited(lambda: runtime.free(address)) > 0.1


def test_memory_is_freed_by_the_call_that_matches_its_kind():
    pinned = runtime.hostAlloc(4, 0)
    with pytest.raises(runtime.CUDARuntimeError, match="InvalidValue"):
        runtime.free(pinned)
    runtime.freeHost(pinned)


def test_a_stream_ordered_pool_reuses_memory_and_keeps_statistics(slow_set, x):
    pool, stream = cp.cuda.MemoryAsyncPool(), new_stream()
    slow_set(x, 7, 100, stream)
    with stream:
        for _ in range(3):
            block = pool.malloc(3 << 30)
            assert pool.used_bytes() == 3 << 30
            del block
    assert pool.used_bytes() == 0


@needs_concurrent_streams
def test_a_stream_ordered_allocation_is_not_there_before_its_turn():
    done = python(
        "import cupy as cp, time; from cupy.cuda.runtime import *\n"
        "a, b = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)\n"
        "a.launch_host_func(time.sleep, 0.5); "
        "memsetAsync(mallocAsync(4, a.ptr), 0, 4, b.ptr); deviceSynchronize()"
    )
    assert "before the stream that allocates" in done.stderr


def test_overlapping_copies_are_refused_but_interleaved_ones_are_not():
    y = cp.arange(8, dtype=np.uint8)
    with pytest.raises(runtime.CUDARuntimeError, match="InvalidValue"):
        runtime.memcpy(y.data.ptr + 1, y.data.ptr, 4, runtime.memcpyDefault)
    runtime.memcpy2D(y.data.ptr + 1, 2, y.data.ptr, 2, 1, 4, runtime.memcpyDefault)
    assert y.get().tolist() == [0, 0, 2, 2, 4, 4, 6, 6]


def test_a_copy_checks_its_direction_and_pitch(x):
    host = np.zeros(4, np.int32)
    with pytest.raises(runtime.CUDARuntimeError, match="InvalidValue"):
        runtime.memcpy(x.data.ptr, host.ctypes.data, 4, runtime.memcpyDeviceToHost)
    with pytest.raises(runtime.CUDARuntimeError, match="InvalidValue"):
        runtime.memcpy2D(
            x.data.ptr, 1, host.ctypes.data + 8, 2**64 - 4, 1, 2, runtime.memcpyDefault
        )


@needs_concurrent_streams
def test_a_synchronous_pageable_upload_may_return_before_it_arrives():
    done = python(
        "import cupy as cp, numpy as np; "
        "x, other = cp.empty(1, 'i4'), cp.cuda.Stream(non_blocking=True)\n"
        "print(any(x.set(np.array([n], 'i4')) or x.get(stream=other)[0] != n for n in range(40)))",
        CUDASIM_DELAY_US="5000",
    )
    assert done.stdout.split() == ["True"]


def test_a_three_dimensional_copy():
    host, y = np.arange(24, dtype=np.uint8).reshape(2, 3, 4), cp.empty((2, 2, 2), np.uint8)
    source = [1, 1, 0, 0, 1, host.ctypes.data, 0, 0, 0, 4, 3]  # the fields of CUDA_MEMCPY3D
    target = [0, 0, 0, 0, 2, 0, y.data.ptr, 0, 0, 2, 2]
    assert driver.cuMemcpy3DAsync_v2((c_size_t * 25)(*source, *target, 2, 2, 2), None) == 0
    assert y.get().tolist() == host[:, 1:, 1:3].tolist()


def test_pointer_attributes(x):
    def memory_type(address):
        kind = c_int()
        return driver.cuPointerGetAttribute(byref(kind), 2, c_void_p(address)), kind.value

    pinned, pageable, mapped = cupyx.empty_pinned(1), np.empty(1), c_void_p()
    assert [memory_type(a) for a in (x.data.ptr, pinned.ctypes.data, pageable.ctypes.data)] == [
        (0, 2),
        (0, 1),
        (1, 0),
    ]
    assert driver.cuMemHostGetDevicePointer_v2(byref(mapped), c_void_p(pinned.ctypes.data), 0) == 0
    assert mapped.value == pinned.ctypes.data


def test_calls_keep_their_old_names_and_follow_the_version_asked_for():
    assert driver.cuEventDestroy(c_void_p(runtime.eventCreate())) == 0
    found = c_void_p()
    for version, name in (12000, "cuCtxGetDevice"), (13000, "cuCtxGetDevice_v2"):
        assert driver.cuGetProcAddress(b"cuCtxGetDevice", byref(found), version, c_size_t(0)) == 0
        assert found.value == ctypes.cast(driver[name], c_void_p).value


def test_only_a_blocking_sync_event_sleeps(slow_set, x):
    for block in True, False:
        before, stream = cudasim.counts()["busy_wait_us"], new_stream()
        slow_set(x, 7, 100, stream)
        stream.record(cp.cuda.Event(block=block)).synchronize()
        assert (cudasim.counts()["busy_wait_us"] == before) == block


def test_a_spinning_kernel_leaves_the_host_idle(slow_set, x):
    before, stream = time.process_time(), new_stream()
    slow_set(x, 7, 500, stream)
    stream.synchronize()
    assert time.process_time() - before < 0.1


def test_launches_of_one_graph_never_overlap(slow_set, x):
    a, b = new_stream(), new_stream()
    a.begin_capture()
    slow_set(x, 7, 100, a)
    graph, start = a.end_capture(), time.monotonic()
    graph.launch(a)
    graph.launch(b)
    b.synchronize()
    assert time.monotonic() - start > 0.19
    live = cudasim.counts()["live_graphs"]
    del graph
    assert cudasim.counts()["live_graphs"] < live


def test_the_default_stream_is_unusable_while_a_blocking_stream_captures():
    stream = cp.cuda.Stream()
    stream.begin_capture()
    assert driver.cuStreamIsCapturing(None, byref(c_int())) == 906
    stream.end_capture()


def test_a_function_dies_with_its_module():
    module = load()
    function = module.get_function("k").ptr
    assert function == module.get_function("k").ptr
    del module
    assert launch(function, new_stream()) == 400


def test_a_graph_does_not_keep_its_modules():
    done = python(
        "import cupy as cp; m, s = cp.cuda.Module(), cp.cuda.Stream(non_blocking=True); "
        f"m.load({PTX!r})\n"
        "s.begin_capture(); m.get_function('k')((1,), (1,), (), stream=s); "
        "graph = s.end_capture()\n"
        "del m; graph.launch(s); s.synchronize()"
    )
    assert "outlived the module" in done.stderr


@pytest.mark.parametrize(
    ("old", "new", "status"), [(b"9.0", b"9.1", 222), (b"sm_90", b"sm_100", 218)]
)
def test_ptx_that_is_too_new_is_refused(old, new, status):
    with pytest.raises(cp.cuda.driver.CUDADriverError) as caught:
        load(PTX.replace(old, new))
    assert caught.value.status == status


def test_translation_survives_its_environment_and_ctrl_c():
    done = python(
        "import cupy as cp, os, signal, threading, time; "
        "signal.signal(2, lambda *_: None); cp.empty(1)\n"
        "os.environ.clear(); threading.Timer(0.03, os.killpg, (0, 2)).start()\n"
        f"cp.cuda.Module().load({PTX!r} + b'// %d' % time.time_ns())",
        PYTHONSAFEPATH="1",
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("visible", "printed"), [("1", "1"), ("1,0", "2"), ("0,7,1", "1"), ("", "100"), ("-1", "100")]
)
def test_cuda_visible_devices(visible, printed):
    done = python(
        "from cupy.cuda import runtime\n"
        "try: runtime.malloc(1); print(runtime.getDeviceCount())\n"
        "except Exception as error: print(error.status)",
        CUDA_VISIBLE_DEVICES=visible,
    )
    assert done.stdout.split() == [printed]


def test_counting_devices_is_enough_to_spoil_a_fork():
    done = python(
        "import os; from cupy.cuda import runtime; runtime.getDeviceCount()\n"
        "os.wait() if os.fork() else runtime.getDeviceCount()"
    )
    assert "cudaErrorInitializationError" in done.stderr


def test_what_is_not_simulated_says_so(capfd):
    with pytest.raises(NotImplementedError, match=r"cupy\.random"):
        cp.random.default_rng(0)
    with pytest.raises(runtime.CUDARuntimeError, match="NotSupported"):
        runtime.ipcGetMemHandle(0)
    assert "cudaIpcGetMemHandle is not simulated" in capfd.readouterr().err


def test_allocations_count_as_synchronising_but_do_not_wait(slow_set, x):
    slow_set(x, 7, 100, new_stream())
    before, start = cudasim.counts()["device_syncs"], cudasim.blocked_seconds()
    device, pinned = runtime.malloc(4), runtime.hostAlloc(4, 0)
    assert (cudasim.counts()["device_syncs"], cudasim.blocked_seconds()) == (before + 2, start)
    runtime.free(device)
    runtime.freeHost(pinned)
    assert cudasim.counts()["device_syncs"] == before + 4
