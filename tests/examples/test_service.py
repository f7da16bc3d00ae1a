import asyncio
import runpy

import numpy as np
import pytest
from aiohttp.test_utils import TestClient, TestServer
from support import ROOT

import asyncaccel as aa
from asyncaccel.testing import held

example = runpy.run_path(str(ROOT / "examples" / "service.py"))


def expected(samples, passes):
    for _ in range(passes):
        padded = np.pad(samples, 1, mode="edge")
        samples = (padded[:-2] + padded[1:-1] + padded[2:]) / 3
    return samples / (np.abs(samples).max() or 1)


def client_of(service):
    return TestClient(TestServer(service.application(), host="127.0.0.1"))


async def post(client, body, passes=1):
    async with client.post("/smooth", params={"passes": passes}, data=body) as response:
        return response.status, await response.read()


async def check_answer(client, seed):
    samples, passes = np.random.default_rng(seed).normal(size=1 + 37 * seed), 3 * seed
    status, body = await post(client, samples.tobytes(), passes)
    assert status == 200
    np.testing.assert_allclose(np.frombuffer(body), expected(samples, passes), atol=1e-12)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@pytest.fixture
def gate(device, monkeypatch):
    """A queue that each request's work follows, so that holding it holds them all."""
    with aa.Queue(device, name="gate") as gate:

        class Gated(aa.Queue):
            def __init__(self, *args):
                super().__init__(*args)
                self.marker(after=gate.marker(), name="request")

        monkeypatch.setattr(aa, "Queue", Gated)
        yield gate


def computing():
    return sum(task.name == "request" for task in aa.pending())


async def test_concurrent_requests_get_their_own_answers_while_others_are_abandoned(device, gate):
    service = example["Service"](device, slots=4)
    async with client_of(service) as client:
        with held(gate):
            requests = [asyncio.create_task(check_answer(client, seed)) for seed in range(18)]
            await until(lambda: service.admitted == 18 and computing() == 4)
            for abandoned in requests[::3]:
                abandoned.cancel()
            await until(lambda: service.admitted == 12 and computing() == 4)
        await asyncio.gather(*(each for each in requests if each not in requests[::3]))
        await until(lambda: not service.admitted)
    assert aa.pending() == []


async def test_a_slow_request_times_out_and_frees_its_slot(device, gate):
    service = example["Service"](device, slots=1, timeout=0.05)
    async with client_of(service) as client:
        with held(gate):
            request = asyncio.create_task(post(client, np.ones(3).tobytes(), 500))
            await until(lambda: service.admitted or request.done())
            await until(lambda: not computing())
        assert (await request)[0] == 504
        service.timeout = 60
        await check_answer(client, 2)


async def test_requests_beyond_the_backlog_are_refused(device, gate):
    service = example["Service"](device, slots=1, backlog=1)
    async with client_of(service) as client:
        with held(gate):
            admitted = asyncio.gather(check_answer(client, 1), check_answer(client, 2))
            await until(lambda: service.admitted == 2)
            assert (await post(client, bytes(8)))[0] == 503
        await admitted


async def test_bad_requests_are_refused_and_silence_stays_silence(device):
    async with client_of(example["Service"](device)) as client:
        for body, passes in [(b"", 1), (b"1234567", 1), (bytes(8), "-1"), (bytes(8), 1001)]:
            assert (await post(client, body, passes))[0] == 400
        assert await post(client, bytes(24)) == (200, bytes(24))
