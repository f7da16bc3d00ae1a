"""Messages, collectives and halos under replay."""

import asyncio

import numpy as np
import pytest
from layouts import PLAIN, on_layouts
from programs import Program, assert_same
from support import Boom, add, boom, busy

import asyncaccel as aa
from asyncaccel._task.graph import is_settled
from asyncaccel.testing import held

SOME = ("1x4", "2x1", PLAIN)


@aa.kernel
def value_at(i, x):
    return x[i]


@aa.kernel
def blend(i, u, new):
    new[i] = (u[i - 1] + 2 * u[i] + 3 * u[i + 1]) % 1009


def ring(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


@on_layouts(only=SOME)
@pytest.mark.parametrize("kind", ["Queue", "Scheduler"])
async def test_random_programs_with_messages_give_the_result_of_running_them(comm, queue, kind):
    for seed in range(2):
        program = Program(seed, 25, messages=True)
        async with getattr(aa, kind)(queue.device) as either:
            arrays = program.allocate(either, comm.rank)
            with either.record() as graph:
                program.submit(either, arrays, comm)
            either.replay(graph, times=4)
            program.submit(either, arrays, comm)
            found = await aa.all_of([either.to_host(array) for array in arrays])
        assert_same(found, program.expected(5, comm.rank, comm.size))


@on_layouts
async def test_collectives_keep_their_order_around_a_replay(comm, queue):
    """Only the even ranks replay. The others make the same calls one by one."""
    x, total, gathered, history = queue.zeros(1), queue.zeros(1), queue.zeros(comm.size), []
    ready = queue.marker()

    def submit_pass():
        queue.launch(add, 1, x, 1.0)
        comm.allreduce(x, out=total, queue=queue)
        comm.barrier(queue=queue, detached=True)
        queue.launch_reduce(value_at, 1, total, out=total, comm=comm)
        comm.allgather(total, out=gathered, queue=queue)
        queue.call(lambda: history.append(gathered.sum()))

    await ready
    with queue.record() as graph:
        submit_pass()
    for times in (1, 2, 5):
        async with aa.Queue(queue.device) as gate:
            with held(gate):
                before = comm.allreduce(1000, after=gate.marker())
                if comm.rank % 2 == 0:
                    queue.replay(graph, times)
                else:
                    for _ in range(times):
                        submit_pass()
                after = comm.allreduce(-7)
            assert await aa.all_of([before, after]) == [1000 * comm.size, -7 * comm.size]
        await queue.drain()
    assert [float(each) for each in history] == [k * comm.size**3 for k in range(1, 9)]


@on_layouts(only=("1x1", *SOME))
@pytest.mark.parametrize("times", [1, 2, 6])
async def test_sends_keep_their_order_around_a_replay(comm, queue, times):
    (right, left), x = ring(comm), queue.zeros(1)
    with queue.record() as graph:
        queue.launch(add, 1, x, 1.0)
        comm.send(x, right, queue=queue)
    inbox = np.zeros((times + 2, 1))
    async with aa.Queue(queue.device) as gate:
        with held(gate):
            comm.send(np.array([-1.0]), right, after=gate.marker())
            queue.replay(graph, times)
            last = comm.send(np.array([-2.0]), right)
            receives = [comm.recv(row, left) for row in inbox]
    await aa.all_of([last, *receives])
    assert inbox[:, 0].tolist() == [-1, *range(1, times + 1), -2]


@on_layouts(only=("1x1", *SOME))
async def test_receives_keep_their_order_and_other_tags_pass_a_replay(comm, queue):
    (right, left), x, seen = ring(comm), np.zeros(1), []
    with queue.record() as graph:
        comm.recv(x, left, tag=1, queue=queue)
        queue.host_task(lambda: seen.append(x[0]))
    first, last, other = np.zeros(1), np.zeros(1), np.zeros(1)
    async with aa.Queue(queue.device) as gate:
        with held(gate):
            comm.recv(first, aa.ANY_SOURCE, tag=1, after=gate.marker())
            queue.replay(graph, times=5)
            await comm.sendrecv(np.array([9.0]), right, other, left, tag=2)
            tasks = [comm.recv(last, left, aa.ANY_TAG)]
            await comm.barrier()
            tasks += [comm.send(np.array([float(k)]), right, tag=1) for k in range(7)]
    await aa.all_of([*tasks, queue.drain()])
    assert (first[0], seen, last[0], other[0]) == (0, [1, 2, 3, 4, 5], 6, 9)


@on_layouts
@pytest.mark.parametrize("kind", ["Queue", "Scheduler"])
async def test_a_replayed_stencil_matches_numpy(comm, queue, kind):
    expected = np.arange(24)
    with await aa.Halo.grid(comm, (24,), periodic=True) as halo:
        async with getattr(aa, kind)(queue.device) as either:
            start = np.zeros(halo.local_shape, np.int64)
            start[halo.owned] = expected[halo.global_slices]
            u, v = either.to_device(start), either.to_device(start)

            def two_steps():
                for old, new in ((u, v), (v, u)):
                    ghosts = halo.exchange(old, queue=either, detached=True)
                    either.launch(blend, halo.interior, old, new)
                    either.launch(blend, halo.boundary, old, new, after=ghosts)

            with either.record() as graph:
                two_steps()
            two_steps()
            either.replay(graph, times=4)
            two_steps()
            found = await either.to_host(u[halo.owned])
    for _ in range(12):
        expected = (np.roll(expected, 1) + 2 * expected + 3 * np.roll(expected, -1)) % 1009
    assert found.tolist() == expected[halo.global_slices].tolist()


@on_layouts(only=("1x4",))
async def test_communication_that_cannot_be_replayed_is_refused(comm, queue):
    x = queue.zeros(comm.size)
    with queue.record() as graph:
        for call in (
            lambda: comm.allreduce(x, queue=queue),
            lambda: comm.allreduce(1, queue=queue),
            lambda: comm.allgatherv(x, queue=queue),
            lambda: comm.send_object(1, 0, queue=queue),
            lambda: comm.recv_object(0, queue=queue),
            lambda: comm.bcast_object(1, queue=queue),
            lambda: comm.dup(queue=queue),
            lambda: queue.launch_reduce(value_at, 1, x, comm=comm),
        ):
            with pytest.raises(aa.Error, match="is recording"):
                call()
        recorded = comm.bcast(x, queue=queue)
        with pytest.raises(aa.Error, match="was recorded"):
            comm.barrier(after=recorded)
    assert await comm.allreduce(1) == comm.size
    await queue.replay(graph, times=3)


@on_layouts(only=("1x1",))
@pytest.mark.parametrize("how", ["fails", "is skipped", "is cancelled"])
async def test_a_replay_that_leaves_out_a_collective_breaks_its_comm(comm, queue, how):
    own, passes = await comm.dup(), iter([None, None])
    with queue.record() as graph:
        own.barrier(queue=queue)
        queue.host_task(lambda: next(passes, True) and boom())
    with held(queue):
        if how == "is skipped":
            queue.host_task(boom)
        replay = queue.replay(graph, times=10**6)
        later = own.barrier()
        assert not replay.cancel()
        if how == "is cancelled":
            queue.cancel()
    error = {"fails": Boom, "is skipped": aa.DependencyError, "is cancelled": aa.TaskCancelled}
    with pytest.raises(error[how]):
        await replay
    with pytest.raises(aa.CommError, match="broken"):
        await later
    with pytest.raises(aa.CommError, match="broken"):
        queue.replay(graph)


@on_layouts(only=("1x1",))
async def test_a_failed_replay_waits_for_no_peer_and_leaves_no_receive_behind(comm, queue):
    x = np.zeros(1)
    with queue.record() as graph:
        comm.recv(x, 0, queue=queue, detached=True)
        queue.host_task(boom)
    with pytest.raises(Boom):
        await queue.replay(graph, times=5)
    await comm.sendrecv(np.ones(1), 0, later := np.zeros(1), 0)
    assert (x[0], later[0]) == (0, 1)


@on_layouts(only=("1x1",))
async def test_leaving_on_an_exception_abandons_a_replay_that_waits_for_a_peer(comm, queue):
    own, started = await comm.dup(), asyncio.Event()

    async def announce():
        started.set()

    with pytest.raises(Boom):  # noqa: PT012
        async with aa.Queue(queue.device) as inner:
            with inner.record() as graph:
                own.send(np.zeros(1), 0, queue=inner, detached=True)
                inner.host_task(announce)
            replay = inner.replay(graph)
            await started.wait()
            assert "'send'" in repr(aa.pending())
            boom()
    assert replay.cancelled()
    assert inner.idle


@on_layouts(only=SOME)
async def test_closing_a_comm_waits_for_its_replays(comm, queue):
    own, x = await comm.dup(), np.ones(1)
    with queue.record() as graph:
        own.allreduce(x, out=x, queue=queue)
    queue.replay(graph, times=6)
    await own.aclose()
    assert x[0] == comm.size**6
    with pytest.raises(aa.ClosedError):
        queue.replay(graph)


@on_layouts(only=("1x1",))
async def test_a_replay_whose_comm_was_abandoned_still_keeps_its_place(comm, queue):
    own = await comm.dup()
    with queue.record() as graph:
        own.barrier(queue=queue)
    await queue.replay(graph)
    with busy(queue):
        with aa.Queue("cpu") as gate, held(gate):
            replay = queue.replay(graph, after=gate.marker())
            with pytest.raises(Boom), own:
                boom()
        assert not is_settled(replay)
    with pytest.raises(aa.TaskCancelled):
        await replay
