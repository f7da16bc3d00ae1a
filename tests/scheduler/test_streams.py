"""How a Scheduler uses a GPU's streams."""

import threading

import numpy as np
import pytest
from support import IS_SIMULATED, add, busy, simulator, warm_up

import asyncaccel as aa
from asyncaccel._task import graph
from asyncaccel.testing import held


@pytest.fixture(autouse=True)
def needs_cuda(device):
    if device.kind != "cuda":
        pytest.skip("needs CUDA")


@pytest.fixture
def stream_waits(needs_cuda):
    """Gives how many times a stream has been made to wait for an event."""
    cudasim = simulator()
    return lambda: cudasim.counts().get("cuStreamWaitEvent", 0)


@pytest.mark.parametrize("chains", [3, 20])
@pytest.mark.parametrize("infer", [True, False])
def test_each_chain_keeps_to_one_stream_and_waits_for_no_other(device, chains, infer, request):
    stream_waits = request.getfixturevalue("stream_waits") if IS_SIMULATED else None
    with aa.Scheduler(device, infer=infer) as scheduler:
        warm_up(scheduler)
        arrays = [scheduler.zeros(1) for _ in range(chains)]
        scheduler.drain().wait()
        before = stream_waits and stream_waits()
        links = [[None] for _ in arrays]
        with held(scheduler):
            for x, chain in [*zip(arrays, links, strict=True)] * 5:
                after = None if infer else chain[-1]
                chain.append(scheduler.launch(add, 1, x, 1.0, after=after))
    streams = [{graph.info(task).executor.pointer for task in chain[1:]} for chain in links]
    assert all(len(used) == 1 for used in streams)
    assert len(set().union(*streams)) == min(chains, 8)
    if stream_waits:
        assert stream_waits() == before


def test_a_stream_waits_once_for_work_that_many_of_its_tasks_follow(device, stream_waits):
    with aa.Scheduler(device, width=2) as scheduler:
        x = scheduler.zeros((10, 1))
        scheduler.drain().wait()
        with busy(scheduler) as spinning:
            before = stream_waits()
            for row in x:
                scheduler.launch(add, 1, row, 1.0, after=spinning)
            assert stream_waits() == before + 1


def test_an_urgent_task_gets_an_urgent_stream(scheduler):
    def priority():
        return scheduler.device.xp.cuda.get_current_stream().priority

    assert scheduler.call(priority, priority=-1).wait() < scheduler.call(priority).wait()


def test_a_task_waits_for_a_kernel_that_overtook_a_call_on_their_stream(
    device, monkeypatch, stream_waits
):
    from asyncaccel._backend.cuda.calls import StreamCall

    recorded, may_return = threading.Event(), threading.Event()
    call = StreamCall.call
    monkeypatch.setattr(
        StreamCall, "call", lambda *a: (call(*a), recorded.set(), may_return.wait())
    )
    with aa.Scheduler(device, width=1) as scheduler, aa.Queue(device) as other:
        x = scheduler.zeros(1)
        with busy(scheduler):
            calling = scheduler.call(int)
            recorded.wait()
            kernel = scheduler.launch(add, 1, x, 1.0)
            may_return.set()
            before = stream_waits()
            follower = other.marker(after=(calling, kernel))
            while not graph.info(follower).is_on_device:
                follower.done()
            assert stream_waits() == before + 2


def test_an_array_from_a_stream_ordered_allocator_is_valid_on_every_stream(scheduler):
    cuda = scheduler.device.xp.cuda
    warm_up(scheduler)
    with cuda.using_allocator(cuda.malloc_async):
        arrays = [scheduler.zeros(4) for _ in range(10)] + [scheduler.empty(4) for _ in range(10)]
    for x in arrays[10:]:
        scheduler.fill(x, 0)
    for x in arrays:
        scheduler.launch(add, 4, x, 1.0)
    assert (np.array(aa.all_of(map(scheduler.to_host, arrays)).wait()) == 1).all()
