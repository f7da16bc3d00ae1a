"""The driver calls that each kind of task makes, as the manual lists them."""

from collections import Counter

import numpy as np
import pytest
from support import add

import asyncaccel as aa

#: They read or set the calling thread's state, or wait, and put nothing on a stream.
CHECKS = {"cuCtxGetCurrent", "cuStreamIsCapturing", "cuThreadExchangeStreamCaptureMode"}
CHECKS |= {"cuStreamQuery", "cuPointerGetAttributes"}
WAITS = {"cuEventQuery", "cuEventSynchronize"}


@aa.kernel
def element(i, x):
    return x[i]


KINDS = {
    "launch": (lambda q, x, y, host: q.launch(add, 16, x, 1.0), {"cuLaunchKernel": 1}, 6),
    "reduction": (lambda q, x, y, host: q.launch_reduce(element, 16, x), {"cuLaunchKernel": 1}, 6),
    "long reduction": (
        lambda q, x, y, host: q.launch_reduce(element, x.size, x),
        {"cuLaunchKernel": 2},
        6,
    ),
    "zeros": (lambda q, x, y, host: q.fill(x, 0), {"cuMemsetD8Async": 1}, 6),
    "fill": (lambda q, x, y, host: q.fill(x, 1.5), {"cuLaunchKernel": 1}, 6),
    "copy": (lambda q, x, y, host: q.memcpy(y, x), {"cuMemcpyAsync": 1}, 6),
    "pinned copy": (lambda q, x, y, host: q.memcpy(host, x), {"cuMemcpyAsync": 1}, 9),
    "marker": (lambda q, x, y, host: q.marker(), {}, 6),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_task_makes_its_own_calls_one_event_record_and_no_allocation(gpu, cudasim, kind):
    submit, own, checks = KINDS[kind]
    arrays = gpu.zeros(2000), gpu.zeros(2000), gpu.device.pinned(2000, np.float64)
    for _ in range(3):
        submit(gpu, *arrays).wait()
    before = Counter(cudasim.counts())
    submit(gpu, *arrays).wait()
    made = Counter(cudasim.counts()) - before
    calls = {name: count for name, count in made.items() if name.startswith("cu")}
    assert sum(calls.pop(name, 0) for name in CHECKS) == checks
    assert {name: calls[name] for name in calls.keys() - WAITS} == {**own, "cuEventRecord": 1}


def test_a_launch_on_a_later_gpu_switches_context_in_place_of_asking_for_it(second_gpu, cudasim):
    x = second_gpu.zeros(16)
    for _ in range(3):
        second_gpu.launch(add, 16, x, 1.0).wait()
    before = Counter(cudasim.counts())
    second_gpu.launch(add, 16, x, 1.0).wait()
    made = Counter(cudasim.counts()) - before
    assert {name: made[name] for name in made.keys() - WAITS if name.startswith("cu")} == {
        "cuCtxPushCurrent": 2,
        "cuCtxPopCurrent": 2,
        "cuStreamIsCapturing": 1,
        "cuThreadExchangeStreamCaptureMode": 2,
        "cuStreamQuery": 1,
        "cuLaunchKernel": 1,
        "cuEventRecord": 1,
    }
