"""The driver calls of replays."""

import asyncio

import numpy as np
import pytest
from support import IS_SIMULATED, add, busy, eventually, never_blocking, run_script, simulator

import asyncaccel as aa

pytestmark = [
    pytest.mark.skipif(len(aa.devices()) == 1, reason="needs a GPU or the simulated driver"),
    pytest.mark.parametrize("device", ["cuda:0"], indirect=True),
]


def calls_during(action):
    """Only the simulated driver can answer the function that this gives."""
    before = simulator().counts() if IS_SIMULATED else None
    action()
    return lambda name: simulator().counts().get(name, 0) - before.get(name, 0)


@pytest.mark.parametrize("times", [1, 70])
@pytest.mark.parametrize("stretches", [1, 2])
def test_each_stretch_and_pass_is_one_graph_launch(either, stretches, times):
    x, y = either.zeros(8), either.zeros(8)
    with either.record() as graph:
        for stretch in range(stretches):
            if stretch:
                either.host_task(id, (x, y))
            either.launch(add, 8, x, 1.0)
            either.fill(y[::2], 2.5)
            either.memcpy(y[1::2], x[1::2])
    either.replay(graph, times=0).wait()
    made = calls_during(lambda: either.replay(graph, times).wait())
    if IS_SIMULATED:
        assert made("cuGraphLaunch") == stretches * times
        assert made("cuLaunchKernel") == made("cuGraphInstantiateWithFlags") == 0
    assert either.to_host(y).wait().tolist() == [2.5, stretches * times] * 4


async def test_neither_building_a_graph_nor_a_long_replay_blocks_the_loop(queue):
    x = queue.zeros(1)
    with busy(queue), never_blocking():
        with queue.record() as graph:
            queue.launch(add, 1, x, 1.0)
        made = calls_during(lambda: [queue.replay(graph, times) for times in [30] * 40 + [300]])
        if IS_SIMULATED:
            await asyncio.to_thread(eventually, lambda: made("cuGraphLaunch") > 700)
            assert made("cuGraphLaunch") < 1000
    with never_blocking():
        await queue.drain()
    assert await queue.to_host(x) == 1500


def test_more_branches_than_streams_keep_their_dependencies(device):
    with aa.Scheduler(device) as scheduler:
        x, y = scheduler.zeros(150), scheduler.zeros(150)
        with scheduler.record() as graph:
            for k in range(150):
                scheduler.launch(add, 1, x[k : k + 1], float(k))
            for k in range(150):
                scheduler.memcpy(y[k : k + 1], x[149 - k : 150 - k], priority=-(k % 2))
        scheduler.replay(graph, times=2)
        assert scheduler.to_host(y).wait().tolist() == list(range(298, -1, -2))


def test_native_kernels_and_copies_of_every_kind_are_replayed(queue):
    import cupy
    from cupyx import jit

    raw = cupy.RawKernel('extern "C" __global__ void twice(double *x) { *x *= 2; }', "twice")

    @jit.rawkernel()
    def increment(x):
        x[0] += 1

    pinned, pageable, x = queue.device.pinned(1), np.ones(1), queue.zeros(1)
    with aa.Queue(aa.devices()[-1]) as other:
        far = other.zeros(1)
    with queue.record() as graph:
        queue.memcpy(x, pageable)
        queue.launch(raw, aa.Grid(1, 1), x)
        queue.launch(increment, aa.Grid(1, 1), x)
        queue.memcpy(pinned, x)
        queue.memcpy(far, x)
        queue.to_host(far, out=pageable)
    queue.replay(graph, times=3).wait()
    assert pinned[0] == pageable[0] == 15


def test_closing_destroys_the_graph(queue):
    x = queue.zeros(1)
    with queue.record() as graph:
        queue.launch(add, 1, x, 1.0)
    queue.replay(graph).wait()
    live = simulator().counts()["live_graphs"]
    graph.close()
    eventually(lambda: simulator().counts()["live_graphs"] < live)


def test_a_graph_that_could_not_be_built_is_built_for_the_next_replay(queue):
    x = queue.zeros(1)
    with queue.record() as graph:
        queue.launch(add, 1, x, 1.0)
    simulator().fail_next("cuGraphInstantiateWithFlags", 2)
    with pytest.raises(MemoryError):
        queue.replay(graph).wait()
    simulator().fail_next("cuStreamEndCapture", 901)
    queue.replay(graph).wait()
    assert queue.to_host(x).wait() == 1


def test_a_fault_ends_a_replay(device):
    source = """
        import cupy
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the driver may report the fault there
        wild = cupy.RawKernel('extern "C" __global__ void wild(long p) { *(int *)p = 1; }', "wild")
        queue = aa.Queue()
        with queue.record() as graph:
            queue.launch(wild, 1, 8)
            queue.host_task(int)
        try:
            queue.replay(graph, times=10**9).wait()
        except aa.DeviceError:
            queue.close()
            print(len(aa.pending()))
    """
    assert run_script(source, device) == "0\n"
