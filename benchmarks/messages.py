"""Messages and collectives on host arrays, beside blocking mpi4py."""

import asyncio

import numba
import numpy as np

import asyncaccel as aa

from .harness import check, race
from .overhead import churn, steps_lasting
from .ranks import on_ranks

BLOCKING = "blocking mpi4py"
ALLTOALLV = "stable argsort with Alltoallv"
blocking_churn = numba.njit(churn.py_func)


def world():
    from mpi4py import MPI  # Importing it starts MPI, which only the ranks should.

    return MPI.COMM_WORLD


async def ping_pong(comm, settings, count, queue=None):
    mpi, peer, data = world(), 1 - comm.rank, np.full(1, 1.0 - comm.rank)

    async def ours():
        first, second = (comm.send, comm.recv) if comm.rank == 0 else (comm.recv, comm.send)
        for _ in range(count):
            await (first(data, peer, queue=queue) if queue else first(data, peer))
            await (second(data, peer, queue=queue) if queue else second(data, peer))
        check(data[-1] == 1, "ping-pong")

    def theirs():
        first, second = (mpi.Send, mpi.Recv) if comm.rank == 0 else (mpi.Recv, mpi.Send)
        for _ in range(count):
            first(data, peer)
            second(data, peer)

    return await race(settings, {"ours": ours, BLOCKING: theirs}, count, mpi.Barrier)


async def allreduce(comm, settings, count, queue=None):
    mpi, data, total = world(), np.ones(1), np.zeros(1)

    async def ours():
        total[-1] = 0
        for _ in range(count):
            if queue:
                await comm.allreduce(data, out=total, queue=queue)
            else:
                await comm.allreduce(data, out=total)
        check(total[-1] == comm.size, "allreduce")

    def theirs():
        for _ in range(count):
            mpi.Allreduce(data, total)

    return await race(settings, {"ours": ours, BLOCKING: theirs}, count, mpi.Barrier)


async def two_solvers(comm, settings, loads):
    """Each step is a kernel and an allreduce. Blocking code waits for the slower rank at each."""
    mpi, count = world(), settings.size(15, 1)
    queues = [aa.Queue("cpu", threads=1) for _ in loads]
    comms = [await comm.dup() for _ in loads]
    unit = mpi.bcast(await steps_lasting(queues[0], 0.002))

    async def solver(queue, own, load):
        x, total = np.ones(1), np.zeros(1)
        for _ in range(count):
            queue.launch(churn, 1, x, load * unit)
            await own.allreduce(x, out=total, queue=queue)
        check(np.isclose(total[0], comm.size), "overlapped solvers")

    def theirs():
        x, total = np.ones(1), np.zeros(1)
        for load in loads * count:
            blocking_churn(0, x, load * unit)
            mpi.Allreduce(x, total)

    contenders = {
        "ours": lambda: asyncio.gather(*map(solver, queues, comms, loads)),
        "blocking code": theirs,
    }
    return await race(settings, contenders, count, mpi.Barrier)


async def migration(comm, settings):
    """Each rank's numbers go to ranks drawn at random."""
    mpi, rng = world(), np.random.default_rng(comm.rank)
    values = rng.random(settings.size(10**7, 100) // comm.size)
    destinations = rng.integers(comm.size, size=len(values))
    arrived = {}

    async def ours():
        (arrived["ours"],) = await comm.migrate(destinations, values)

    def theirs():
        keys = destinations.astype(np.uint8)  # which NumPy sorts by radix
        order = np.argsort(keys, kind="stable")
        sent = np.diff(np.searchsorted(keys, np.arange(comm.size + 1, dtype="u1"), sorter=order))
        received = np.empty_like(sent)
        mpi.Alltoall(sent, received)
        arrived[ALLTOALLV] = np.empty(received.sum())
        mpi.Alltoallv((values.take(order), sent), (arrived[ALLTOALLV], received))

    timings = await race(settings, {"ours": ours, ALLTOALLV: theirs}, between=mpi.Barrier)
    check(np.array_equal(*arrived.values()), "migrate")
    return timings


async def on_two_ranks(comm, settings):
    for label, queue, target in (("", None, 2.5), (" with queue=", aa.Queue("cpu"), 4)):
        for name, benchmark in (("ping-pong", ping_pong), ("allreduce", allreduce)):
            timings = await benchmark(comm, settings, settings.size(3000, 2), queue)
            yield timings.row(f"8-byte {name}{label}", BLOCKING, within=target)
    timings = await two_solvers(comm, settings, [(3, 1), (1, 3)][comm.rank])
    yield timings.row("Two unevenly loaded solvers", "blocking code", faster=1.42)
    timings = await two_solvers(comm, settings, (2, 2))
    yield timings.row("Two evenly loaded solvers", "blocking code", faster=0.97)
    timings = await migration(comm, settings)
    yield timings.row("migrate, 10^7 float64 on 2 ranks", ALLTOALLV, within=1.3)


async def on_four_ranks(comm, settings):
    timings = await allreduce(comm, settings, settings.size(200, 2))
    yield timings.row("8-byte allreduce, 4 ranks", BLOCKING, within=5)


async def rows(settings):
    for row in on_ranks(2, on_two_ranks, settings) + on_ranks(4, on_four_ranks, settings):
        yield row
