"""Random programs, whose inputs become ready in a different order on each rank."""

import asyncio
import random

import numpy as np
import pytest
from layouts import LAYOUTS, on_layouts

import asyncaccel as aa


@on_layouts(only=LAYOUTS[1:])
@pytest.mark.parametrize("seed", [1, 2])
async def test_any_order_of_readiness_gives_the_results_of_submission_order(comm, queue, seed):
    shared, own = random.Random(seed), random.Random(100 * seed + comm.rank)
    rank, size = comm.rank, comm.size
    gates = [asyncio.Event() for _ in range(6)]
    opened = [queue.host_task(gate.wait, detached=True) for gate in gates]
    checks = []
    for number in range(40):
        length, peer, tag = (
            shared.choice([1, 5, 3_000]),
            shared.randrange(size),
            shared.randrange(2),
        )
        values = np.full(length, number + rank)
        x = queue.to_device(values) if own.random() < 0.5 else values
        after = [queue.marker(), own.choice([None, *opened])]
        kind = shared.randrange(5)
        if kind == 0:
            checks.append((comm.allreduce(x, after=after), size * number + sum(range(size))))
        elif kind == 1:
            checks.append((comm.bcast(x, peer, after=after), number + peer))
        elif kind == 2:
            checks.append((comm.scan(x, aa.MIN, after=after), number))
        elif kind == 3:
            gathered = np.repeat(number + np.arange(size), length)
            checks.append((comm.allgatherv(x, after=after), gathered))
        else:
            inbox, source = queue.zeros(length, int), (rank - peer) % size
            comm.send(x, (rank + peer) % size, tag, after=after)
            ready = [queue.marker(), own.choice([None, *opened])]
            arrival = comm.recv(inbox, source, own.choice([tag, aa.ANY_TAG]), after=ready)
            checks.append(
                (queue.host_task(lambda x: x, inbox, after=arrival, detached=True), number + source)
            )
    own.shuffle(gates)
    for gate in gates:
        gate.set()
        await asyncio.sleep(0)
    for task, expected in checks:
        assert (await queue.to_host(await task) == expected).all()
