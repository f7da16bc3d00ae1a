"""Long messages over shared memory and TCP, and a stencil's overlap on a slow link."""

import subprocess
import sys

import numba
import numpy as np

import asyncaccel as aa

from .harness import check, race
from .messages import BLOCKING, world
from .ranks import on_ranks

#: MPICH's switches for treating its ranks as if each had a host of its own.
OVER_TCP = ["env", "MPIR_CVAR_NOLOCAL=1", "MPIR_CVAR_CH4_NETMOD=ofi", "FI_PROVIDER=tcp"]
OVER_TCP += ["FI_TCP_IFACE=lo"]
#: In a network namespace of its own, so the machine's loopback device is left alone.
ON_SLOW_LINK = [
    *("unshare", "--user", "--map-root-user", "--net", "sh", "-c"),
    "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up mtu 1500 && "
    'tc qdisc add dev lo root tbf rate 500mbit burst 16kb latency 200ms && exec "$@"',
    "sh",
]
BY_HAND = "overlapped by hand"


async def long_messages(comm, settings):
    from mpi4py import MPI

    mpi, n, rank, peer = world(), settings.size(4 << 20, 64), comm.rank, 1 - comm.rank
    x, y, both, half = np.ones(n), np.zeros(n), np.zeros(2 * n), np.zeros(n // 2)
    odd, uneven, halves = both[:-1], x[rank:], [n // 2] * 2
    at_root = (lambda array: array) if rank == 0 else (lambda array: None)
    halo = await aa.Halo.from_ghosts(comm, 1, [peer])
    rows = both.reshape(2, n)
    cases = {
        "message": (
            lambda: comm.sendrecv(x, peer, y, peer),
            lambda: mpi.Sendrecv(x, peer, recvbuf=y, source=peer),
        ),
        "halo": (
            lambda: halo.exchange(rows),
            lambda: mpi.Sendrecv(rows[0], peer, recvbuf=rows[1], source=peer),
        ),
        "bcast": (lambda: comm.bcast(x), lambda: mpi.Bcast(x)),
        "allreduce": (lambda: comm.allreduce(x, out=y), lambda: mpi.Allreduce(x, y)),
        "allreduce with MAX": (
            lambda: comm.allreduce(x, aa.MAX, out=y),
            lambda: mpi.Allreduce(x, y, MPI.MAX),
        ),
        "reduce": (lambda: comm.reduce(x, out=y), lambda: mpi.Reduce(x, y)),
        "scan": (lambda: comm.scan(x, out=y), lambda: mpi.Scan(x, y)),
        "gather": (lambda: comm.gather(x, out=both), lambda: mpi.Gather(x, both)),
        "gatherv": (
            lambda: comm.gatherv(uneven, out=odd),
            lambda: mpi.Gatherv(uneven, [odd, [n, n - 1]]),
        ),
        "allgather": (lambda: comm.allgather(x, out=both), lambda: mpi.Allgather(x, both)),
        "allgatherv": (
            lambda: comm.allgatherv(uneven, out=odd),
            lambda: mpi.Allgatherv(uneven, [odd, [n, n - 1]]),
        ),
        "scatter": (lambda: comm.scatter(at_root(x), out=half), lambda: mpi.Scatter(x, half)),
        "scatterv": (
            lambda: comm.scatterv(at_root(x), at_root(halves), out=half),
            lambda: mpi.Scatterv([x, halves], half),
        ),
        "alltoall": (lambda: comm.alltoall(x, out=y), lambda: mpi.Alltoall(x, y)),
        "alltoallv": (
            lambda: comm.alltoallv(x, halves, out=y),
            lambda: mpi.Alltoallv([x, halves], [y, halves]),
        ),
    }
    for name, (submit, blocking) in cases.items():

        async def ours(submit=submit):
            await submit()
            mpi.Barrier()  # a rooted collective ends sooner on some ranks

        def theirs(blocking=blocking):
            blocking()
            mpi.Barrier()

        timings = await race(settings, {"ours": ours, BLOCKING: theirs}, 1, mpi.Barrier)
        yield timings.row(f"32 MiB {name}", BLOCKING, within=1.3)
    check((y == 1).all() and (odd == 1).all() and (half == 1).all(), "long messages")


@aa.kernel
def diffuse(cell, u, new):
    i, j = cell
    new[i, j] = 0.5 * u[i, j] + 0.125 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


@numba.njit(fastmath={"contract"})
def diffuse_rows(u, new):
    for i in range(len(u) - 2):
        above, row, below, result = u[i], u[i + 1], u[i + 2], new[i + 1]
        for j in range(len(row) - 2):
            around = above[j + 1] + below[j + 1] + row[j] + row[j + 2]
            result[j + 1] = 0.5 * row[j + 1] + 0.125 * around


async def heat_steps(comm, settings):
    from mpi4py import MPI

    mpi, peer, steps, slices = world(), 1 - comm.rank, settings.size(10, 1), 16
    rows, width = 128, settings.size(16384, 64)
    halo = await aa.Halo.grid(comm, (2 * rows, width), dims=(2, 1))
    queue, u, new = aa.Queue("cpu"), np.ones(halo.local_shape), np.zeros(halo.local_shape)
    edge, ghost = (-2, -1) if comm.rank == 0 else (1, 0)

    async def ours():
        new[:] = 0
        began = MPI.Wtime()
        for _ in range(steps):
            ghosts = halo.exchange(u, queue=queue, detached=True)
            queue.launch(diffuse, halo.interior, aa.read(u, halo.owned), new)
            queue.launch(diffuse, halo.boundary, u, new, after=ghosts)
        await queue.marker()
        seconds = MPI.Wtime() - began
        check((new[halo.owned] == 1).all(), "heat")
        return seconds

    def by_hand():
        inner, inner_new = (u[:-1], new[:-1]) if comm.rank == 0 else (u[1:], new[1:])
        last = slice(-3, None) if comm.rank == 0 else slice(3)
        for _ in range(steps):
            requests = [mpi.Irecv(u[ghost], peer), mpi.Isend(u[edge], peer)]
            for first in range(0, rows, rows // slices):
                part = slice(first, first + rows // slices + 2)
                diffuse_rows(inner[part], inner_new[part])
                MPI.Request.Testall(requests)
            MPI.Request.Waitall(requests)
            diffuse_rows(u[last], new[last])

    timings = await race(settings, {"ours": ours, BY_HAND: by_hand}, steps, mpi.Barrier)
    yield timings.row("A heat step at 500 Mbit/s", BY_HAND, within=1.1)


async def rows(settings):
    for link, wrapper in (("shared memory", []), ("TCP", OVER_TCP)):
        for row in on_ranks(2, long_messages, settings, wrapper):
            row.work += f", {link}"
            yield row
    trial = subprocess.run(["env", *ON_SLOW_LINK, "true"], capture_output=True, text=True)
    if trial.returncode:
        print(f"No slow link, as this machine cannot make one: {trial.stderr}", file=sys.stderr)
        return
    for row in on_ranks(2, heat_steps, settings, ON_SLOW_LINK + OVER_TCP):
        yield row
