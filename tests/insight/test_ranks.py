"""Profiles and pending tasks across ranks."""

import json
import time

import numpy as np
import pytest

import asyncaccel as aa
from asyncaccel._insight import clocks
from asyncaccel._task.protocols import current_rank


@pytest.mark.ranks(3)
async def test_each_rank_profiles_itself_and_gather_merges_them(comm, queue, tmp_path):
    x = queue.zeros(100)
    await comm.barrier()
    with aa.profile() as profile:
        if comm.rank > 0:
            comm.recv(x, comm.rank - 1, queue=queue)
        queue.fill(x, comm.rank)
        if comm.rank < 2:
            comm.send(x, comm.rank + 1, queue=queue)
        await queue.drain()
    assert {event.rank for event in profile.events} == {comm.rank}
    merged = await profile.gather(comm, root=1)
    if comm.rank != 1:
        assert merged is None
        return

    counts = {name: (each.count, each.nbytes) for name, each in merged.stats.items()}
    assert counts == {"fill": (3, 2400), "send": (2, 1600), "recv": (2, 1600)}
    fills = sorted((e for e in merged.events if e.name == "fill"), key=lambda e: e.started)
    assert [event.rank for event in fills] == [0, 1, 2]
    assert [name[-9:] for name in merged.busy] == ["of rank 0", "of rank 1", "of rank 2"]
    merged.save(tmp_path / "trace.json")
    entries = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = [(e["pid"], e["args"]["name"]) for e in entries if e["name"] == "thread_name"]
    assert [rank for rank, name in tracks if name == "communication"] == [0, 1, 2]


def test_a_profile_around_run_has_every_rank():
    async def main(comm):
        await comm.barrier()

    with aa.profile() as profile:
        aa.run(main, ranks_per_process=2)
    assert sorted((event.rank, event.name) for event in profile.events) == [
        (0, "barrier"),
        (1, "barrier"),
    ]


@pytest.mark.ranks(2)
async def test_an_exchange_starts_when_the_work_before_it_has_ended(comm, queue):
    with await aa.Halo.grid(comm, (8, 8), dims=(1, 2)) as halo:
        u = queue.zeros(halo.local_shape)
        await halo.exchange(u, queue=queue)
        with aa.profile() as profile:
            queue.fill(u, 1.0)
            await halo.exchange(u, queue=queue, name="ghosts")
    fill, exchange = profile.events
    assert (exchange.name, exchange.place) == ("ghosts", "communication")
    assert exchange.nbytes > 0
    assert exchange.started >= fill.started


@pytest.mark.ranks(2)
async def test_a_replay_shows_its_messages_and_the_kernels_between_them(comm, queue):
    x, y = queue.zeros(4), queue.zeros(4)
    await queue.drain()
    with queue.record() as graph:
        queue.fill(x, 1.0)
        queue.memcpy(y, x)
        comm.sendrecv(y, 1 - comm.rank, x, 1 - comm.rank, queue=queue)
    with aa.profile() as profile:
        replay = queue.replay(graph, times=3)
        await replay
    counts = {name: each.count for name, each in profile.stats.items()}
    assert counts == {replay.name: 1, "sendrecv": 3, "replayed fill, memcpy": 3}
    assert {event.rank for event in profile.events} == {comm.rank}


@pytest.mark.ranks(3)
async def test_the_clock_of_another_node_is_brought_to_the_roots(comm, monkeypatch):
    def skewed():
        return time.monotonic() + (1000 if current_rank.get() == 2 else 0)

    if comm.rank == 0:
        monkeypatch.setattr(clocks, "monotonic", skewed)
    await comm.barrier()
    offset = await clocks.clock_offset(comm, 0)
    assert offset == (pytest.approx(-1000, abs=5) if comm.rank == 2 else 0)


@pytest.mark.ranks(2)
async def test_a_pending_receive_names_its_rank_peer_and_tag(comm, queue):
    if comm.rank == 0:
        receive = comm.recv(np.empty(1), 1, tag=7, queue=queue)
        report = str(aa.pending())
        await comm.barrier()
        await receive
        assert f"rank 0, queue {queue.name!r}:\n  recv: " in report
        assert "from rank 1, tag 7" in report
    else:
        await comm.barrier()
        await comm.send(np.ones(1), 0, tag=7)
