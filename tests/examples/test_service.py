import asyncio
import runpy
from contextlib import asynccontextmanager

import numpy as np
import pytest
from aiohttp.test_utils import TestClient, TestServer
from loops import settle, until
from support import ROOT

import asyncaccel as aa
from asyncaccel.testing import held

example = runpy.run_path(str(ROOT / "examples" / "service.py"))


def expected(samples, passes):
    for _ in range(passes):
        padded = np.pad(samples, 1, mode="edge")
        samples = (padded[:-2] + padded[1:-1] + padded[2:]) / 3
    return samples / (np.abs(samples).max() or 1)


def client_of(pool, timeout=60):
    return TestClient(TestServer(example["application"](pool, timeout), host="127.0.0.1"))


async def post(client, body, passes=1):
    async with client.post("/smooth", params={"passes": passes}, data=body) as response:
        return response.status, await response.read()


async def check_answer(client, seed):
    samples, passes = np.random.default_rng(seed).normal(size=1 + 37 * seed), 3 * seed
    status, body = await post(client, samples.tobytes(), passes)
    assert status == 200
    np.testing.assert_allclose(np.frombuffer(body), expected(samples, passes), atol=1e-12)


@pytest.fixture
def gate(device):
    with aa.Queue(device, name="gate") as gate:
        yield gate


class GatedPool(aa.Pool):
    """Each request's work follows the gate, so that holding that holds them all."""

    def __init__(self, gate, **options):
        super().__init__(gate.device, **options)
        self.gate = gate

    @asynccontextmanager
    async def queue(self, **options):
        async with super().queue(**options) as queue:
            queue.marker(after=self.gate.marker())
            yield queue

    async def has(self, lent, waiting):
        await until(lambda: self.statistics()[:2] == (lent, waiting))


async def test_concurrent_requests_get_their_own_answers_while_others_are_abandoned(gate):
    async with client_of(pool := GatedPool(gate)) as client:
        with held(gate):
            requests = [asyncio.create_task(check_answer(client, seed)) for seed in range(18)]
            await pool.has(lent=4, waiting=14)
            for abandoned in requests[::3]:
                abandoned.cancel()
            await pool.has(lent=4, waiting=8)
        await asyncio.gather(*(each for each in requests if each not in requests[::3]))
    assert aa.pending() == [] and pool.statistics() == (0, 0, 0)


async def test_a_slow_request_times_out_and_gives_back_its_queue(gate):
    async with client_of(pool := GatedPool(gate), timeout=0.05) as client:
        with held(gate):
            assert (await post(client, np.ones(3).tobytes(), 500))[0] == 504
            assert pool.statistics() == (0, 0, 0)


async def test_requests_beyond_the_backlog_are_refused(gate):
    async with client_of(pool := GatedPool(gate, queues=1, max_waiting=1)) as client:
        with held(gate):
            admitted = asyncio.gather(check_answer(client, 1), check_answer(client, 2))
            await pool.has(lent=1, waiting=1)
            assert (await post(client, bytes(8)))[0] == 503
        await admitted


async def test_a_shutdown_finishes_what_was_accepted(gate):
    async with client_of(pool := GatedPool(gate, queues=1)) as client:
        with held(gate):
            accepted = asyncio.gather(*(check_answer(client, seed) for seed in range(3)))
            await pool.has(lent=1, waiting=2)
            shutdown = asyncio.create_task(client.server.close())
            await until(lambda: not client.server.runner.sites)
            await settle()
            assert not shutdown.done()
        await asyncio.gather(accepted, shutdown)
    with pytest.raises(aa.ClosedError):
        await pool.each(id)


async def test_bad_requests_are_refused_and_silence_stays_silence(device):
    async with client_of(aa.Pool(device)) as client:
        for body, passes in [(b"", 1), (b"1234567", 1), (bytes(8), "-1"), (bytes(8), 1001)]:
            assert (await post(client, body, passes))[0] == 400
        assert await post(client, bytes(24)) == (200, bytes(24))
