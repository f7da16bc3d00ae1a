"""What a failure, a withdrawal or a disagreement does to a communicator."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from layouts import LAYOUTS, on_layouts

import asyncaccel as aa
from asyncaccel.testing import held

WITH_PEERS = LAYOUTS[1:]


@aa.kernel
def element(i, x):
    return x[i]


@aa.kernel
def not_compilable(i, x):
    return x.no_such_thing


def fail():
    raise ZeroDivisionError("the input")


async def assert_broken(comm, cause):
    for call in (comm.barrier, lambda: comm.recv_object(0), comm.dup):
        with pytest.raises(aa.CommError, match=f"broken on rank {comm.rank}") as raised:
            await call()
        assert isinstance(raised.value.__cause__, cause)


@on_layouts
async def test_a_skipped_send_or_collective_breaks_only_its_own_comm(comm, queue):
    x = queue.zeros(2)
    for submit in (
        lambda own: own.send(x, 0, queue=queue),
        lambda own: own.allreduce(x, queue=queue),
        lambda own: own.send_object(1, 0, queue=queue),
        lambda own: (
            queue.launch_reduce(element, 2, x, comm=own)
            if own.size > 1
            else own.barrier(queue=queue)
        ),
    ):
        async with await comm.dup() as own:
            queue.host_task(fail)
            with pytest.raises(aa.DependencyError):
                await submit(own)
            await assert_broken(own, ZeroDivisionError)
    assert await comm.allreduce(1) == comm.size


@on_layouts
async def test_a_skipped_receive_breaks_nothing(comm, queue):
    x = np.zeros(1)
    with held(queue):
        queue.host_task(fail)
        skipped, later = comm.recv(np.zeros(1), comm.rank, queue=queue), comm.recv(x, comm.rank)
    with pytest.raises(aa.DependencyError):
        await skipped
    await aa.all_of([comm.send(np.ones(1), comm.rank), later])
    assert x[0] == 1


@on_layouts
async def test_what_waits_behind_a_withdrawn_operation_fails_and_is_never_posted(comm, queue):
    own, x = await comm.dup(), np.zeros(1)
    with held(queue):
        withdrawn = [own.barrier(queue=queue), own.send(x, 0, queue=queue)]
        behind = [own.allreduce(1), own.allgather(1), own.send(x, 0), own.recv(x, 0, tag=3)]
        assert not withdrawn[0].cancel()
        await comm.barrier()
        assert queue.cancel() == 2
    assert all(task.cancelled() for task in withdrawn)
    for task in behind:
        with pytest.raises(aa.CommError, match="was withdrawn"):
            await task
    await assert_broken(own, aa.TaskCancelled)


@on_layouts
async def test_cancelling_a_send_breaks_its_comm(comm, queue):
    own = await comm.dup()
    with held(queue):
        assert own.send(np.zeros(1), 0, queue=queue).cancel()
    await assert_broken(own, aa.TaskCancelled)


@on_layouts(only=WITH_PEERS)
async def test_no_message_leaves_behind_a_kernel_that_raises(comm, queue):
    x = queue.zeros(2)
    await queue.compile(element, x)
    async with await comm.dup() as own:
        failed = queue.launch_reduce(element, 3, x)
        send = own.send(x, (comm.rank + 1) % comm.size, queue=queue)
        with pytest.raises(aa.DependencyError) as raised:
            await send
        assert raised.value.__cause__ is failed.exception()
        await assert_broken(own, IndexError)


@on_layouts(only=WITH_PEERS)
async def test_a_kernel_that_fails_before_its_collective_breaks_the_comm(comm, queue):
    own = await comm.dup()
    with pytest.raises(aa.CompileError):
        await queue.launch_reduce(not_compilable, 1, queue.zeros(1), comm=own)
    await assert_broken(own, aa.CompileError)


@on_layouts(only=["1x1", "1x4"])
async def test_a_reduction_refuses_a_closed_or_foreign_comm_of_any_size(comm, queue):
    own, x = await comm.dup(), queue.zeros(1)
    await own.aclose()
    with pytest.raises(aa.ClosedError):
        queue.launch_reduce(element, 1, x, comm=own)
    with pytest.raises(TypeError, match=r"aa\.Comm\(\.\.\.\)"):
        queue.launch_reduce(element, 1, x, comm=SimpleNamespace(size=comm.size))


@on_layouts(only=WITH_PEERS)
async def test_leaving_a_queue_on_an_exception_waits_for_no_peer(comm, queue):
    own, tasks, x = await comm.dup(), [], queue.zeros(1)
    await queue.drain()

    async def give_up():
        async with aa.Queue(queue.device) as doomed:
            tasks.append(own.recv(x, aa.ANY_SOURCE, queue=doomed, detached=True))
            tasks.append(own.allreduce(1.0, queue=doomed))
            raise KeyError

    if comm.rank == 0:
        with pytest.raises(KeyError):
            await give_up()
        assert all(task.cancelled() for task in tasks)
        await assert_broken(own, aa.TaskCancelled)
    await comm.barrier()
    if comm.rank:
        assert await own.allreduce(1.0) == comm.size  # rank 0 had posted its part


@on_layouts(only=["1x4"], backends=["cpu"])
async def test_leaving_a_queue_waits_for_the_kernel_of_an_abandoned_reduction(comm, queue):
    own, flags = await comm.dup(), np.zeros(2, int)
    await queue.launch_reduce(wait_for_flag, 0, flags, comm=comm)

    async def give_up():
        async with aa.Queue("cpu") as doomed:
            doomed.launch_reduce(wait_for_flag, 1, flags, comm=own)
            while not flags[0]:
                await asyncio.sleep(0.001)
            asyncio.get_running_loop().call_soon(flags.__setitem__, 1, 1)
            raise KeyError

    with pytest.raises(KeyError):
        await give_up()
    assert flags[0] == 2


@aa.kernel
def wait_for_flag(i, flags):
    aa.atomic_add(flags, 0, 1)
    while aa.atomic_max(flags, 1, 0) == 0:
        pass
    return aa.atomic_add(flags, 0, 1)


class Unloadable:
    def __reduce__(self):
        return fail, ()


@on_layouts
async def test_an_object_that_cannot_be_loaded_breaks_nothing(comm, queue):
    send = comm.send_object(Unloadable(), comm.rank)
    for task in (comm.recv_object(comm.rank), comm.bcast_object(Unloadable())):
        with pytest.raises(ZeroDivisionError):
            await task
    await send
    assert await comm.allreduce(1) == comm.size


@on_layouts(only=["1x4", "2x1"])
async def test_an_op_that_raises_fails_the_collective(comm, queue):
    own = await comm.dup()
    with pytest.raises(ZeroDivisionError, match="the input"):
        await own.allreduce(1, aa.Op(lambda a, b: fail(), 0))
    await assert_broken(own, ZeroDivisionError)


@on_layouts(only=["1x4", "2x1"])
async def test_users_code_never_runs_on_the_loop(comm, queue):
    threads = set()

    def add(a, b):
        threads.add(threading.current_thread().name)
        return a + b

    assert await comm.allreduce(1, aa.Op(add, 0)) == comm.size
    assert set().union(*await comm.allgather_object(threads)) == {"asyncaccel-host"}


@on_layouts
async def test_closing_finishes_pending_work_and_refuses_more(comm, queue):
    own = await comm.dup()
    with held(queue):
        total = own.allreduce(1, queue=queue)
        closing = own.aclose()
        with pytest.raises(aa.ClosedError):
            own.barrier()
        assert not closing.done()
    await closing
    assert total.result() == comm.size
    own.close()


@on_layouts
async def test_closing_raises_a_failure_that_nobody_has_seen(comm, queue):
    own = await comm.dup()
    own.recv(np.zeros(1), 0, timeout=0)
    with pytest.raises(TimeoutError):
        await own.aclose()
    await own.aclose()


@on_layouts(only=["2x1"], backends=["cpu"])
async def test_closed_communicators_do_not_run_out(comm, queue):
    from mpi4py import MPI

    with aa.Comm(MPI.COMM_SELF) as alone:
        for _ in range(3000):
            with await alone.dup() as own:
                await aa.Halo.from_lists(own, {}, {})
        assert await alone.allreduce(1) == 1


@on_layouts(only=["1x1", "2x1"])
async def test_a_pending_task_says_what_it_waits_for(comm, queue):
    receive = comm.recv(np.zeros(1), comm.size - 1, tag=7)
    assert f"from rank {comm.size - 1}, tag 7" in str(aa.pending())
    assert receive.cancel()


@on_layouts(only=["1x1", "2x1"])
async def test_blocking_on_a_turn_that_needs_this_thread_raises(comm, queue):
    own, x = await comm.dup(), np.zeros(1)
    with held(queue):
        tasks = [own.barrier(queue=queue), own.send(x, own.rank, queue=queue)]
        behind = [own.allreduce(1), own.send(x, own.rank, tag=1)]
        tasks += [own.recv(np.zeros(1), own.rank, tag) for tag in (0, 1)]
        for block in (behind[0].wait, behind[1].wait, own.close):
            with pytest.raises(aa.Error, match="would never end"):
                block()
    await aa.all_of(tasks + behind)


@on_layouts(only=["1x4", "2x1"])
async def test_a_reduction_across_ranks_refuses_an_out_that_would_truncate_it(comm, queue):
    x, out = queue.full(2, 0.5), queue.zeros(1, np.int64)
    with pytest.raises(TypeError, match="reduces to float64, which does not fit out= of dtype int"):
        await queue.launch_reduce(element, 2, x, out=out, comm=await comm.dup())
