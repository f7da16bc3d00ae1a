"""Calls that are illegal while a stream captures."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as api
from cupy.cuda import Event, Stream, runtime

GLOBAL, THREAD_LOCAL, RELAXED = map(api.CUstreamCaptureMode, range(3))
UNSUPPORTED, INVALIDATED, IMPLICIT, CAPTURED_EVENT = 900, 901, 906, 907


def capturing(mode, non_blocking=True):
    stream = Stream(non_blocking=non_blocking)
    assert api.cuStreamBeginCapture(stream.ptr, mode) == (0,)
    return stream


def end(stream):
    status, graph = api.cuStreamEndCapture(stream.ptr)
    if not status:
        api.cuGraphDestroy(graph)
    return status


@pytest.mark.parametrize("name", ["Query", "Synchronize", "GetDevice", "GetFlags", "GetPriority"])
def test_a_capturing_stream_cannot_be_asked_in_any_mode(name):
    stream = capturing(RELAXED)
    status = getattr(api, f"cuStream{name}")(stream.ptr)[0]
    assert (status, end(stream)) == (UNSUPPORTED, INVALIDATED)


@pytest.mark.parametrize("call", [api.cuStreamQuery, api.cuStreamSynchronize])
def test_the_default_stream_cannot_be_asked_while_a_blocking_one_captures(call):
    stream = capturing(RELAXED, non_blocking=False)
    assert (call(0)[0], end(stream)) == (IMPLICIT, INVALIDATED)
    stream = capturing(RELAXED)
    call(0)
    assert end(stream) == 0


def test_a_wait_for_the_device_spoils_all_its_captures():
    streams = [capturing(RELAXED), capturing(RELAXED)]
    assert [api.cuCtxSynchronize()[0], *map(end, streams)] == [UNSUPPORTED] + [INVALIDATED] * 2


def test_timing_a_captured_event_spoils_the_capture_for_all_later_calls():
    stream, event = capturing(RELAXED), Event()
    event.record(stream)
    statuses = [
        api.cuEventElapsedTime(event.ptr, event.ptr)[0],
        api.cuEventRecord(event.ptr, stream.ptr)[0],
        api.cuStreamWaitEvent(stream.ptr, event.ptr, 0)[0],
        end(stream),
    ]
    assert statuses == [CAPTURED_EVENT] + [INVALIDATED] * 3


def register(_):
    host = np.empty(64)
    return api.cuMemHostRegister(host, 64, 0)[0] or api.cuMemHostUnregister(host)[0]


def allocate_in_order(stream):
    status, address = api.cuMemAllocAsync(4, stream)
    return status or api.cuMemFreeAsync(address, stream)[0]


def query(stream):
    return api.cuStreamQuery(stream)[0]


@pytest.mark.parametrize("call", [register, allocate_in_order, query])
@pytest.mark.parametrize(
    ("mode", "here", "elsewhere"),
    [(GLOBAL, True, True), (THREAD_LOCAL, True, False), (RELAXED, False, False)],
)
def test_the_mode_says_which_threads_may_make_unsafe_calls(call, mode, here, elsewhere):
    def on_another_thread(stream):
        with ThreadPoolExecutor(1, initializer=runtime.setDevice, initargs=(0,)) as pool:
            return pool.submit(call, stream).result()

    for attempt, is_refused in (call, here), (on_another_thread, elsewhere):
        other, stream = Stream(non_blocking=True), capturing(mode)
        expected = (UNSUPPORTED, INVALIDATED) if is_refused else (0, 0)
        assert (attempt(other.ptr), end(stream)) == expected
