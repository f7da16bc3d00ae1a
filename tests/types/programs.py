"""What a type checker must know and refuse. `make lint` checks this file; nothing runs it.

Each `ignore` marks a mistake: in strict mode, mypy fails on one that has nothing to silence.
"""

import asyncio
import concurrent.futures
from collections.abc import AsyncIterator
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import asyncaccel as aa


@aa.kernel
def scale(i: int, x: aa.Array, factor: float) -> None:
    x[i] *= factor


@aa.function
def helper(i: int) -> int:
    return i


def undecorated(i: int, x: aa.Array) -> None:
    pass


def length(text: str) -> int:
    return len(text)


async def fetch(number: int) -> bytes:
    return bytes(number)


def kernels_and_extents(queue: aa.Queue | aa.Scheduler, kernel: aa.Kernel, x: aa.Array) -> None:
    assert_type(scale, aa.Kernel)
    assert_type(queue.launch(kernel, np.int64(4), x, 2.0), aa.Task[None])
    queue.launch(scale, (range(1, 3), slice(2, 8), 4), x, 2.0)
    queue.launch(scale, np.zeros(3).shape, x, 2.0)
    queue.launch(scale, aa.Indices([1, 2]), x, 2.0)

    queue.launch(undecorated, 4, x)  # type: ignore[arg-type]
    queue.launch(helper, 4)  # type: ignore[arg-type]
    queue.launch(4, scale)  # type: ignore[arg-type]
    queue.launch_reduce(undecorated, 4, x)  # type: ignore[arg-type]
    queue.compile(undecorated, x)  # type: ignore[arg-type]
    queue.launch(scale, 8 / 2, x, 2.0)  # type: ignore[arg-type]
    queue.launch(scale, [2, 2], x, 2.0)  # type: ignore[arg-type]
    queue.launch(scale, (2, 2.0), x, 2.0)  # type: ignore[arg-type]
    queue.launch_reduce(scale, "4", x)  # type: ignore[arg-type]


def options(queue: aa.Queue, comm: aa.Comm, future: concurrent.futures.Future[int]) -> None:
    queue.marker(after=[queue.marker(), future, asyncio.Future[int](), None])

    queue.launch(scale, 4, afer=future)  # type: ignore[call-arg]
    queue.launch(scale, 4, after=queue)  # type: ignore[arg-type]
    queue.launch(scale, 4, block="64")  # type: ignore[arg-type]
    queue.launch_reduce(scale, 4, op=sum)  # type: ignore[arg-type]
    queue.launch_reduce(scale, 4, comm=queue)  # type: ignore[arg-type]
    comm.barrier(queu=queue)  # type: ignore[call-arg]
    comm.barrier(queue=comm)  # type: ignore[arg-type]
    aa.Queue(0)  # type: ignore[arg-type]


async def results(queue: aa.Queue, x: aa.Array) -> None:
    assert_type(await queue.host_task(length, "a"), int)
    assert_type(await queue.host_task(fetch, 1), bytes)
    assert_type(await queue.call(length, "a"), int)
    assert_type(await queue.to_host(x), NDArray[Any])
    assert_type(await aa.all_of([queue.call(length, "a")]), list[int])
    queue.call(length, "a").add_done_callback(lambda task: assert_type(task.result(), int))

    queue.host_task(length("a"))  # type: ignore[call-overload]
    (await queue.call(length, "a")).upper()  # type: ignore[attr-defined]


async def services(pool: aa.Pool, texts: AsyncIterator[str]) -> None:
    async def one(queue: aa.Queue, text: str) -> int:
        return len(text)

    async def many(queue: aa.Queue, texts: list[str]) -> list[int]:
        return [len(text) for text in texts]

    async def some(queue: aa.Queue, texts: list[str]) -> list[int | ValueError]:
        return [len(text) or ValueError() for text in texts]

    async def load(queue: aa.Queue) -> bytes:
        return b""

    def plain(queue: aa.Queue, text: str) -> int:
        return len(text)

    async with pool.queue(reserve=8) as queue:
        assert_type(queue, aa.Queue)
    assert_type(await pool.each(lambda queue: queue.name), dict[aa.Device, str])
    assert_type(await pool.each(load), dict[aa.Device, bytes])
    async with pool.map(one, texts, reserve=len) as lengths:
        assert_type(await anext(lengths), int)
    async with pool.batcher(many, max_size=8) as submit:
        assert_type(await submit("a"), int)
        await submit(3)  # type: ignore[arg-type]
    async with pool.batcher(some, max_size=8) as submit_or_fail:
        assert_type(await submit_or_fail("a"), int)

    pool.queue(reserve=1e9)  # type: ignore[arg-type]
    pool.queue().launch(scale, 4)  # type: ignore[attr-defined]
    pool.map(one, [1, 2])  # type: ignore[arg-type]
    pool.map(plain, texts)  # type: ignore[arg-type]
    pool.batcher(one, max_size=8)  # type: ignore[arg-type]
    pool.batcher(many)  # type: ignore[call-arg]
