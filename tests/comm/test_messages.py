"""Sends and receives, on every layout of ranks."""

import asyncio
import threading
import weakref

import numpy as np
import pytest
from layouts import LAYOUTS, PLAIN, on_layouts

import asyncaccel as aa
from asyncaccel.testing import held

WITH_PEERS = LAYOUTS[1:]


@aa.kernel
def scale(i, x, factor):
    x[i] *= factor


def ring(comm):
    return (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


@on_layouts
async def test_messages_keep_their_place_among_kernels(comm, queue):
    left, right = ring(comm)
    for length in (0, 3, 100_000):
        x, y = queue.full(length, comm.rank + 1.0), queue.zeros(length)
        with held(queue):
            queue.launch(scale, length, x, 2.0)
            comm.send(x, right, queue=queue)
            received = comm.recv(y, left, queue=queue)
            queue.launch(scale, length, y, 10.0)
            queue.fill(x, -1)
        assert (await queue.to_host(y) == 20 * (left + 1)).all()
        assert await received == aa.Status(source=left, tag=0, count=length)


@on_layouts
async def test_host_and_device_buffers_mix(comm, queue):
    left, right = ring(comm)
    on_device, on_host = queue.zeros(3), np.zeros(3)
    await comm.sendrecv(np.full(3, comm.rank + 0.5), right, on_device, left, queue=queue)
    await comm.sendrecv(on_device, left, on_host, right, after=())
    assert on_host.tolist() == [comm.rank + 0.5] * 3


@on_layouts
async def test_strided_and_transposed_arrays_arrive_with_their_values(comm, queue):
    left, right = ring(comm)
    grid = np.arange(24.0).reshape(4, 6)
    x, y = queue.to_device(grid + comm.rank), queue.zeros((6, 8))
    await comm.sendrecv(x.T, right, y[::-1, ::2], left, queue=queue)
    expected = np.zeros((6, 8))
    expected[::-1, ::2] = (grid + left).T
    np.testing.assert_array_equal(await queue.to_host(y), expected)

    fortran = np.zeros((4, 6), order="F")
    await comm.sendrecv(grid, right, fortran, left)
    np.testing.assert_array_equal(fortran, grid)


@on_layouts
async def test_a_declared_array_travels_whole(comm, queue):
    left, right = ring(comm)
    x, y = queue.full(3, comm.rank + 1.0), queue.zeros(3)
    comm.send(aa.read(x, 0), right, queue=queue)
    assert (await comm.recv(aa.write(y), left, queue=queue)).count == 3
    assert (await queue.to_host(y)).tolist() == [left + 1] * 3
    comm.sendrecv(aa.read(y), left, aa.write(y), right, queue=queue)
    comm.allreduce(aa.read(y), aa.MAX, out=aa.write(x), queue=queue)
    comm.bcast(aa.write(y), queue=queue)
    assert [(await queue.to_host(each)).tolist() for each in (x, y)] == [[comm.size] * 3, [1] * 3]


@on_layouts
async def test_short_message_reports_its_count_and_spares_the_rest(comm, queue):
    left, right = ring(comm)
    for columns in (slice(None), slice(None, None, 2)):
        y = queue.full((3, 6), -1.0)[:, columns]
        status = await comm.sendrecv(np.arange(7.0), right, y, left, queue=queue)
        assert status.count == 7
        assert (await queue.to_host(y)).ravel().tolist() == [*range(7), *[-1] * (y.size - 7)]


@on_layouts
async def test_sendrecv_may_replace_its_buffer(comm, queue):
    left, right = ring(comm)
    x = queue.full(50_000, comm.rank)
    comm.sendrecv(x, right, x, left, tag=4, queue=queue)
    assert (await queue.to_host(x) == left).all()


@on_layouts
async def test_none_is_no_neighbour(comm, queue):
    left, right = comm.rank - 1 if comm.rank else None, comm.rank + 1
    right = right if right < comm.size else None
    y = queue.full(2, -1)
    status = await comm.sendrecv(queue.full(2, comm.rank), right, y, left, queue=queue)
    assert (status.source, status.count) == (left, 0 if left is None else 2)
    assert (await queue.to_host(y)).tolist() == [comm.rank - 1] * 2
    assert await comm.send(y, None, queue=queue) is None
    assert (await comm.recv(y, None, queue=queue)).count == 0
    assert await comm.send_object("lost", None) is None
    assert await comm.recv_object(None) is None


@on_layouts
async def test_anything_with_the_buffer_protocol_is_a_message(comm, queue):
    left, right = ring(comm)
    got, numbers = bytearray(3), np.zeros(2)
    await comm.sendrecv(b"abc", right, got, left)
    await comm.sendrecv(memoryview(np.ones(2)), right, memoryview(numbers), left)
    assert (got, numbers.tolist()) == (b"abc", [1, 1])
    assert await comm.send(None, None) is None
    assert (await comm.recv(None, None)).count == 0
    assert bytes(await comm.bcast(bytearray(b"xy" if comm.rank == 0 else b"??"))) == b"xy"


@on_layouts
async def test_messages_on_both_sides_of_the_length_that_a_header_holds(comm, queue):
    left, right = ring(comm)
    for length in (975, 976, 977, 5000):
        x, y = np.arange(length).astype(np.uint8), queue.zeros(5000, np.uint8)
        assert (await comm.sendrecv(x, right, y, left, queue=queue)).count == length
        assert (await queue.to_host(y)).tolist() == [*x, *[0] * (5000 - length)]


@on_layouts
async def test_a_recv_object_that_is_dropped_takes_no_later_message(comm, queue):
    left, right = ring(comm)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(comm.recv_object(left), 0)
    kept, followed = comm.recv_object(left, 1), queue.host_task(str, comm.recv_object(left, 2))
    await asyncio.sleep(0)  # the loop still has the wrapper that wait_for made
    await comm.barrier()
    sends = [comm.send_object(tag, right, tag) for tag in range(3)]
    assert [await comm.recv_object(left), await kept, await followed] == [0, 1, "2"]
    await aa.all_of(sends)


@on_layouts
async def test_wildcards_report_the_source_and_the_tag(comm, queue):
    sends = [comm.send(np.array([comm.rank]), rank, tag=100 + rank) for rank in range(comm.size)]
    x, sources = queue.zeros(1, int), []
    for _ in range(comm.size):
        status = await comm.recv(x, aa.ANY_SOURCE, aa.ANY_TAG, queue=queue)
        assert (status.tag, (await queue.to_host(x))[0]) == (100 + comm.rank, status.source)
        sources.append(status.source)
    await aa.all_of(sends)
    assert sorted(sources) == list(range(comm.size))


@on_layouts
async def test_tags_let_a_later_message_be_received_first(comm, queue):
    left, right = ring(comm)
    sends = [comm.send(np.array([tag]), right, tag) for tag in (1, 32767)]
    x = np.zeros(1, int)
    for tag in (32767, 1):
        await comm.recv(x, left, tag)
        assert x[0] == tag
    await aa.all_of(sends)


@on_layouts
async def test_sends_are_posted_in_submission_order_whichever_is_ready_first(comm, queue):
    left, right = ring(comm)
    buffers = [np.zeros(1, int) for _ in range(3)]
    receives = [comm.recv(x, left, aa.ANY_TAG) for x in buffers]
    with held(queue):
        sends = [comm.send(queue.full(1, 0), right, 5, queue=queue)]
        sends += [comm.send(np.array([1]), right, 5), comm.send(np.array([2]), right, 6)]
        await comm.barrier()
    await aa.all_of(receives + sends)
    assert [x[0] for x in buffers] == [0, 1, 2]


@on_layouts
async def test_receives_are_posted_in_submission_order_whichever_is_ready_first(comm, queue):
    left, right = ring(comm)
    first, second, other = queue.zeros(1, int), np.zeros(1, int), np.zeros(1, int)
    with held(queue):
        receives = [comm.recv(first, aa.ANY_SOURCE, queue=queue), comm.recv(second, left)]
        sends = [comm.send(np.array([n]), right, tag) for n, tag in ((1, 0), (2, 0), (3, 9))]
        await comm.recv(other, left, 9)  # another tag is not held up
    await aa.all_of(receives + sends)
    assert [(await queue.to_host(first))[0], second[0], other[0]] == [1, 2, 3]


@on_layouts
async def test_a_detached_receive_does_not_hold_its_queue(comm, queue):
    left, right = ring(comm)
    x, y = queue.full(2, 1.0), queue.zeros(2)
    arrival = comm.recv(y, left, queue=queue, detached=True)
    await queue.launch(scale, 2, x, 3.0)
    comm.send(x, right, queue=queue)
    assert (await queue.to_host(y, after=arrival)).tolist() == [3, 3]


@on_layouts
async def test_objects_of_any_size_arrive_in_order_among_arrays(comm, queue):
    left, right = ring(comm)
    changing, large = {"rank": comm.rank}, bytes(range(256)) * 40_000
    sends = [comm.send_object(changing, right), comm.send_object(large, right, queue=queue)]
    sends += [comm.send(np.arange(3), right), comm.send_object(None, right)]
    changing.clear()
    x = np.zeros(3, int)
    receives = [comm.recv_object(aa.ANY_SOURCE), comm.recv_object(left, aa.ANY_TAG)]
    receives += [comm.recv(x, left), comm.recv_object(left)]
    assert await aa.all_of(receives) == [{"rank": left}, large, (left, 0, 3), None]
    assert x.tolist() == [0, 1, 2]
    await aa.all_of(sends)


@on_layouts
async def test_a_long_message_fails_only_its_own_receive(comm, queue):
    left, right = ring(comm)
    for length in (4, 200_000):
        buffers = [np.zeros(length) for _ in range(4)]
        buffers[1], beyond = np.split(buffers[1], 2)
        receives = [comm.recv(x, left, tag) for tag, x in enumerate(buffers)]
        await comm.barrier()
        await aa.all_of(comm.send(np.ones(length), right, tag) for tag in range(3))
        with pytest.raises(aa.CommError, match=rf"rank {left}, tag 1.*shape \({length // 2},\)"):
            await receives[1]
        assert [(await receives[tag]).count for tag in (0, 2)] == [length, length]
        assert not beyond.any()
        assert not receives[3].done()
        await comm.barrier()
        await comm.send(np.ones(1), right, 3)
        assert (await receives[3]).count == 1


@on_layouts(only=[PLAIN])
async def test_a_plain_message_of_partial_elements_is_refused(comm, queue):
    left, right = ring(comm)
    with pytest.raises(aa.CommError, match=r"12 bytes.*float64"):
        await comm.sendrecv(np.zeros(3, np.float32), right, np.zeros(3), left)
    assert await comm.allreduce(1) == comm.size


@on_layouts
async def test_a_receive_that_times_out_consumes_nothing(comm, queue):
    left, right = ring(comm)
    x = queue.zeros(1)
    with pytest.raises(TimeoutError, match=f"rank {left}, tag 0"):
        await comm.recv(x, left, timeout=0.01, queue=queue)
    with pytest.raises(TimeoutError):
        await comm.recv_object(left, timeout=0)
    await comm.barrier()
    comm.recv(x, left, timeout=60, queue=queue)
    comm.send(np.ones(1), right, queue=queue)
    assert (await queue.to_host(x))[0] == 1


@on_layouts
async def test_a_cancelled_await_withdraws_its_receive(comm, queue):
    left, right = ring(comm)
    lost, x = queue.zeros(1), queue.zeros(1)
    for receive in (comm.recv(lost, left, queue=queue), comm.recv_object(left)):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receive, 0.01)
        assert receive.cancelled()
    assert comm.recv(np.zeros(1), left).cancel()
    await comm.barrier()
    comm.sendrecv(np.ones(1), right, x, left, queue=queue)
    assert [(await queue.to_host(each))[0] for each in (lost, x)] == [0, 1]


@on_layouts
async def test_a_cancelled_await_leaves_a_receive_that_has_a_dependant(comm, queue):
    left, right = ring(comm)
    x = queue.zeros(1)
    receive = comm.recv(x, left, queue=queue)
    download = queue.to_host(x)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(receive, 0.01)
    await comm.barrier()
    await comm.send(np.ones(1), right)
    assert (await download)[0] == 1


@on_layouts
async def test_racing_cancellations_lose_no_message(comm, queue):
    left, right = ring(comm)
    x, got, sends = np.zeros(1, int), [], []
    while len(got) < 40:
        if len(sends) < 40:
            sends.append(comm.send(np.array([len(sends)]), right))
        receive = comm.recv(x, left)
        await asyncio.sleep(0)
        if not receive.cancel():
            await receive
            got.append(x[0])
    await aa.all_of(sends)
    assert got == list(range(40))


@on_layouts
async def test_a_buffer_lives_until_its_message_has_gone_and_no_longer(comm, queue):
    left, right = ring(comm)
    x, y = np.full(100_000, 7.0), np.zeros(100_000)
    alive = weakref.ref(x)
    send = comm.send(x, right)
    del x
    junk = np.full(100_000, -1.0)
    await comm.barrier()
    await aa.all_of([comm.recv(y, left), send])
    await comm.barrier()
    assert (y == 7).all()
    assert junk[0] == -1
    while alive() is not None:  # another thread may be about to drop it
        await asyncio.sleep(0)


@on_layouts(only=["1x4"])
async def test_threads_do_not_buffer_so_that_deadlocks_show(comm, queue):
    left, right = ring(comm)
    send = comm.send(np.zeros(1), right)
    await comm.barrier()
    assert not send.done()
    await comm.barrier()
    await aa.all_of([send, comm.recv(np.zeros(1), left)])


@on_layouts(only=WITH_PEERS)
async def test_messages_need_no_event_loop(comm, queue):
    left, right = ring(comm)
    x, results = np.zeros(1, int), []

    def talk():
        comm.sendrecv(np.array([comm.rank]), right, x, left).wait()
        results.append(comm.allreduce(int(x[0])).wait())

    thread = threading.Thread(target=talk)
    thread.start()
    thread.join()
    assert results == [sum(range(comm.size))]


@on_layouts
async def test_a_long_backlog_of_messages_keeps_its_order(comm, queue):
    left, right = ring(comm)
    values, got = np.arange(300).reshape(-1, 1), np.zeros((300, 1), int)
    with held(queue):
        gate = queue.marker()
        tasks = [comm.recv(row, left, after=gate if k % 2 else None) for k, row in enumerate(got)]
        tasks += [comm.send(row, right, after=None if k else gate) for k, row in enumerate(values)]
    await aa.all_of(tasks)
    np.testing.assert_array_equal(got, values)


@on_layouts(only=["1x1", "2x1"])
async def test_mistakes_raise_at_the_call(comm, queue):
    x, frozen = np.zeros(2), np.zeros(2)
    frozen.flags.writeable = False
    for kind, text, call in [
        (ValueError, "source=-1.*None for nobody, or aa.ANY_SOURCE", lambda: comm.recv(x, -1)),
        (ValueError, f"dest={comm.size}", lambda: comm.send(x, comm.size)),
        (ValueError, "cannot be ANY_SOURCE", lambda: comm.send(x, aa.ANY_SOURCE)),
        (ValueError, "cannot be ANY_TAG", lambda: comm.send(x, 0, aa.ANY_TAG)),
        (ValueError, "tag=-1", lambda: comm.recv(x, 0, -1)),
        (ValueError, "tags from 0 to", lambda: comm.send(x, 0, 2**31)),
        (ValueError, "read-only", lambda: comm.recv(frozen, 0)),
        (ValueError, "timeout", lambda: comm.recv(x, 0, timeout=-1)),
        (TypeError, "timeout must be a number", lambda: comm.recv(x, 0, timeout="1")),
        (TypeError, "dest must be an int", lambda: comm.send(x, 0.0)),
        (TypeError, "send_object", lambda: comm.send([1, 2], 0)),
        (TypeError, "Python objects", lambda: comm.send(np.array([None]), 0)),
        (TypeError, "pickle", lambda: comm.send_object(threading.Lock(), 0)),
        (TypeError, "queue=", lambda: comm.send(x, 0, queue="cpu")),
        (TypeError, "after=", lambda: comm.send(x, 0, after=[3])),
        (TypeError, "detatched", lambda: comm.send(x, 0, detatched=True)),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert (await comm.sendrecv(np.ones(2), comm.rank, x, comm.rank)).count == 2


@on_layouts(only=["1x1", "2x1"], backends=["cuda"])
async def test_a_device_array_must_say_when_it_is_ready(comm, queue):
    x = queue.zeros(2)
    for call in (lambda: comm.send(x, 0), lambda: comm.recv(x, 0), lambda: comm.allreduce(x)):
        with pytest.raises(ValueError, match=r"after=\(\)"):
            call()
    with aa.Queue("cpu") as host, pytest.raises(TypeError, match="queue on cpu"):
        comm.send(x, 0, queue=host)
    assert (await comm.allreduce(x, after=queue.marker())).device == x.device
