"""Which receive takes which message, and what finding that out costs."""

import random
import sys
import tracemalloc

import numpy as np
import pytest
from layouts import PLAIN, on_layouts

import asyncaccel as aa
from asyncaccel.testing import held


def matches_by_the_standard(receives, messages):
    """For each receive in turn, the number of the first message left that fits it."""
    left = dict(enumerate(messages))
    for wanted in receives:
        number = next((n for n, tag in left.items() if wanted in (tag, aa.ANY_TAG)), None)
        left.pop(number, None)
        yield number


@on_layouts(only=["1x4", "2x1", "2x3", PLAIN])
@pytest.mark.parametrize("first", ["sends", "receives", "held receives"])
async def test_wildcards_among_tags_match_in_the_order_of_mpi(comm, queue, first):
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    choose = random.Random(7).choice
    tags = [choose(range(12)) for _ in range(80)]
    wanted = [choose([*range(12), *[aa.ANY_TAG] * 4]) for _ in range(80)]
    expected = list(matches_by_the_standard(wanted, tags))
    wanted = [tag for tag, number in zip(wanted, expected, strict=True) if number is not None]
    expected = [number for number in expected if number is not None]
    rest = sorted({*range(80)} - {*expected})

    def send():
        return [comm.send_object(number, right, tag) for number, tag in enumerate(tags)]

    sends = send() if first == "sends" else []
    await comm.barrier()
    with held(queue):
        gates = [None, queue.marker() if first == "held receives" else None]
        receives = [
            comm.recv_object(choose([left, aa.ANY_SOURCE]), tag, after=choose(gates))
            for tag in (*wanted, *[aa.ANY_TAG] * len(rest))
        ]
        await comm.barrier()
        sends = sends or send()
    assert await aa.all_of(receives) == expected + rest
    await aa.all_of(sends)


def lines_run_by(action):
    """A measure of work that does not depend on the machine."""
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        action()
    finally:
        sys.settrace(previous)
    return lines


@on_layouts(only=["1x1"])
@pytest.mark.parametrize("source", [0, aa.ANY_SOURCE])
@pytest.mark.parametrize("first", ["sends", "receives"])
async def test_tags_in_reverse_order_cost_no_more_in_a_long_backlog(comm, queue, source, first):
    async def cost_of_each(count):
        values, got, tasks = np.arange(count)[:, None], np.zeros((count, 1), int), []
        sends = (comm.send(values[tag], 0, tag) for tag in range(count))
        receives = (comm.recv(got[tag], source, tag) for tag in reversed(range(count)))
        order = (sends, receives) if first == "sends" else (receives, sends)
        lines = lines_run_by(lambda: [tasks.extend(each) for each in order])
        await aa.all_of(tasks)
        np.testing.assert_array_equal(got, values)
        return lines / count

    assert await cost_of_each(400) < 1.2 * await cost_of_each(40)


@on_layouts(only=["1x1"])
async def test_wildcards_that_are_not_ready_cost_no_more_in_a_long_backlog(comm, queue):
    async def cost_of_each(count):
        patterns = [
            each for tag in range(count) for each in ((aa.ANY_SOURCE, tag), (0, aa.ANY_TAG))
        ]
        x, tasks = np.zeros(1), []
        with held(queue):
            gate = queue.marker()
            receives = (comm.recv(x, *pattern, after=gate) for pattern in patterns)
            lines = lines_run_by(lambda: tasks.extend(receives))
            assert all(task.cancel() for task in tasks)
        return lines / count

    assert await cost_of_each(400) < 1.2 * await cost_of_each(40)


@on_layouts(only=["1x1"])
async def test_a_message_on_a_queue_does_not_copy_the_backlog_before_it(comm, queue):
    rows, spikes = np.zeros((2000, 1)), []
    tracemalloc.start()
    try:
        for tag, row in enumerate(rows):
            tracemalloc.reset_peak()
            comm.recv(row, 0, tag, queue=queue)
            kept, peak = tracemalloc.get_traced_memory()
            spikes.append(peak - kept)
    finally:
        tracemalloc.stop()
    assert queue.cancel() == len(rows)
    assert np.median(spikes[-100:]) < np.median(spikes[:100]) + len(rows)
