"""Halos of listed rows, against NumPy on the global array."""

import math
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from layouts import on_layouts

import asyncaccel as aa
from asyncaccel._comm.halo.selection import Selection

RECORD = np.dtype([("mass", "f8"), ("kind", "i4"), ("cell", "i4")])


class Mesh:
    """Random owners and ghosts, known in full to every rank. With four ranks, one owns nothing."""

    def __init__(self, comm, seed, *, scattered=False, most=12):
        rng = np.random.default_rng(seed)
        counts = rng.integers(1, most, comm.size) * (np.arange(comm.size) % 4 != 3)
        self.total = counts.sum()
        places = rng.permutation(self.total) if scattered else np.arange(self.total)
        self.ids = np.arange(self.total) * (6 * 2**40 if scattered else 1) - 7 * scattered
        self.owned_by = np.split(places, np.cumsum(counts)[:-1])
        # Unsorted, with repeats, and some of them the rank's own.
        self.ghosts_of = [rng.integers(0, self.total, rng.integers(0, most)) for _ in counts]
        self.owner = np.repeat(np.arange(comm.size), counts)[np.argsort(places)]
        self.owned, self.ghosts = self.owned_by[comm.rank], self.ghosts_of[comm.rank]
        self.n = len(self.owned)
        owned_ids = self.ids[self.owned] if scattered else None
        self.halo = aa.Halo.from_ghosts(comm, self.n, self.ids[self.ghosts], owned_ids=owned_ids)

    def field(self, block=(), dtype=float, seed=0):
        shape = (self.total, *block)
        return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)

    def fresh(self, field):
        return field[np.concatenate([self.owned, self.ghosts])]

    def stale(self, field):
        local = self.fresh(field)
        local[self.n :] = 0
        return local


def ring(comm, n=4, width=1):
    """Each rank's ghosts are the next rank's first rows."""
    return aa.Halo.from_ghosts(comm, n, (comm.rank + 1) % comm.size * n + np.arange(width))


@on_layouts
async def test_ghosts_get_their_owners_values_with_any_numbering(comm, queue):
    for seed in range(6):
        mesh = Mesh(comm, seed, scattered=seed % 2)
        halo, field = await mesh.halo, mesh.field()
        on_device, on_host = queue.to_device(mesh.stale(field)), mesh.stale(field)
        halo.exchange(on_device, queue=queue)
        await halo.exchange(on_host)
        np.testing.assert_array_equal(await queue.to_host(on_device), mesh.fresh(field))
        np.testing.assert_array_equal(on_host, mesh.fresh(field))


@on_layouts
async def test_arrays_of_one_exchange_may_differ_in_block_and_dtype(comm, queue):
    mesh = Mesh(comm, 1)
    halo = await mesh.halo
    forms = [((3,), "i1"), ((), "c16"), ((2, 3), "f4"), ((), "?"), ((0,), "f8"), ((5,), "f2")]
    fields = [mesh.field(*form) for form in [*forms, ((), RECORD)]]
    arrays = [queue.to_device(mesh.stale(field)) for field in fields]
    halo.exchange(*arrays, queue=queue)
    for array, field in zip(arrays, fields, strict=True):
        np.testing.assert_array_equal(await queue.to_host(array), mesh.fresh(field))


@on_layouts(only=("1x4", "2x1"))
async def test_strided_views_are_exchanged_and_their_gaps_left_alone(comm, queue):
    mesh = Mesh(comm, 2)
    halo, field = await mesh.halo, mesh.field((2,))
    expected = np.full((4, len(mesh.fresh(field))), -1.0)
    expected[::2, ::-1].T[...] = mesh.stale(field)
    whole = queue.to_device(expected)
    halo.exchange(whole[::2, ::-1].T, queue=queue)
    expected[::2, ::-1].T[...] = mesh.fresh(field)
    np.testing.assert_array_equal(await queue.to_host(whole), expected)


@on_layouts(only=("1x4", "2x1"))
async def test_large_halos_are_exchanged_and_accumulated(comm, queue):
    mesh = Mesh(comm, 3, scattered=True, most=6000)
    halo, field = await mesh.halo, mesh.field((8,))
    x = queue.to_device(mesh.stale(field))
    halo.exchange(x, queue=queue)
    np.testing.assert_array_equal(await queue.to_host(x), mesh.fresh(field))
    halo.accumulate(x, queue=queue)
    copies = 1 + np.bincount(np.concatenate(mesh.ghosts_of), minlength=mesh.total)
    expected = (field * copies[:, None])[mesh.owned]
    np.testing.assert_array_equal(await queue.to_host(x[: mesh.n]), expected)


@on_layouts
async def test_out_takes_the_ghosts_and_the_array_is_left_alone(comm, queue):
    mesh = Mesh(comm, 4)
    halo, field = await mesh.halo, mesh.field((2,))
    x = queue.to_device(mesh.stale(field))
    just_ghosts, local = queue.zeros_like(x[mesh.n :]), queue.zeros_like(x)
    assert await halo.exchange(x[: mesh.n], out=just_ghosts, queue=queue) is just_ghosts
    halo.exchange(x, x[:, 0], out=(local, local[:, 0]), queue=queue)
    np.testing.assert_array_equal(await queue.to_host(just_ghosts), field[mesh.ghosts])
    np.testing.assert_array_equal(await queue.to_host(local[mesh.n :]), field[mesh.ghosts])
    assert not (await queue.to_host(local[: mesh.n])).any()
    np.testing.assert_array_equal(await queue.to_host(x), mesh.stale(field))


def larger_magnitude(a, b):
    return a if abs(a) > abs(b) else b


@on_layouts
async def test_accumulate_starts_with_the_owner_and_goes_on_in_rank_order(comm, queue):
    mesh = Mesh(comm, 5, scattered=True)
    halo, rng = await mesh.halo, np.random.default_rng(0)

    def wild(count):
        """So different in size that any other order would round differently."""
        return rng.standard_normal((count, 2)) * 10.0 ** rng.integers(-8, 8, (count, 2))

    field, parts = wild(mesh.total), [wild(len(ghosts)) for ghosts in mesh.ghosts_of]
    start = np.concatenate([field[mesh.owned], parts[comm.rank]])
    for op in (aa.SUM, aa.PROD, aa.MIN, aa.MAX, aa.Op(larger_magnitude, 0.0)):
        expected = field.copy()
        for ghosts, part in zip(mesh.ghosts_of, parts, strict=True):
            for row, values in zip(ghosts, part, strict=True):
                expected[row] = list(map(op.combine, expected[row], values))
        x, counts = queue.to_device(start), queue.full(len(start), 1, np.int16)
        halo.accumulate(x, counts, op=op, queue=queue)
        result = await queue.to_host(x)
        np.testing.assert_array_equal(result[: mesh.n], expected[mesh.owned])
        np.testing.assert_array_equal(result[mesh.n :], parts[comm.rank])
        copies = np.bincount(np.concatenate(mesh.ghosts_of), minlength=mesh.total) * (op is aa.SUM)
        np.testing.assert_array_equal(await queue.to_host(counts[: mesh.n]), 1 + copies[mesh.owned])


@on_layouts(only=("1x4", "2x1"), backends=["cuda"])
@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u8", "f4", "f8", "c8", "c16"])
async def test_a_device_accumulates_to_the_same_bits_as_the_host(comm, queue, dtype):
    mesh = Mesh(comm, 7, scattered=True, most=40)
    halo, rng = await mesh.halo, np.random.default_rng(comm.rank)
    shape, kind = (mesh.n + len(mesh.ghosts), 2), np.dtype(dtype).kind
    if kind in "iu":
        start = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    else:
        real, imaginary = rng.standard_normal((2, *shape)) * 10.0 ** rng.integers(-3, 3, shape)
        start = (real + 1j * imaginary if kind == "c" else real).astype(dtype)
    for op in (aa.SUM, aa.PROD) if kind == "c" else (aa.SUM, aa.PROD, aa.MIN, aa.MAX):
        on_host, on_device = start.copy(), queue.to_device(start)
        await halo.accumulate(on_host, op=op)
        await halo.accumulate(on_device, op=op, queue=queue)
        assert (await queue.to_host(on_device)).tobytes() == on_host.tobytes(), op


@on_layouts(only=("2x1",), backends=["cuda"])
async def test_a_device_accumulates_without_fetching_the_owned_rows(comm, queue):
    """Rank 0 owns all rows and sends none, so whatever it gathers is for combining on the host."""
    n, gather = 3 * (comm.rank == 0), Selection.gather
    halo = await aa.Halo.from_ghosts(comm, n, [] if n else [2, 0, 2])
    for op, is_fetched in ((aa.SUM, False), (aa.MAX, False), (aa.Op(larger_magnitude, 0.0), True)):
        x = queue.full(3, comm.rank + 1.0)
        with mock.patch.object(Selection, "gather", autospec=True, side_effect=gather) as spy:
            await halo.accumulate(x, op=op, queue=queue)
        if n:
            assert spy.called == is_fetched
            assert (await queue.to_host(x)).tolist() == ([3, 1, 5] if op is aa.SUM else [2, 1, 2])


@on_layouts(only=("1x1", "1x4", "3x1"))
async def test_an_exact_accumulate_rounds_once(comm, queue):
    terms = [1e100, 0.1, -1e100, 2.0**-60]
    n = int(comm.rank == 0)
    halo = await aa.Halo.from_ghosts(comm, n, [0] * len(terms))
    x = queue.to_device(np.array([1.0] * n + terms) * (1 - 2j))
    halo.accumulate(x, op=aa.EXACT_SUM, queue=queue)
    total = float(1 + comm.size * sum(map(Fraction, terms)))
    assert (await queue.to_host(x[:n])).tolist() == [total * (1 - 2j)] * n


@on_layouts
async def test_lists_may_put_ghosts_anywhere(comm, queue):
    def rows(sender, receiver):
        """The sender's even rows go to odd rows of the receiver that are kept for that sender."""
        rng = np.random.default_rng([sender, receiver])
        count = rng.integers(0, 5)
        return 2 * rng.integers(0, 20, count), 2 * (5 * sender + rng.permutation(5)[:count]) + 1

    peers = range(comm.size)
    halo = await aa.Halo.from_lists(
        comm, {p: rows(comm.rank, p)[0] for p in peers}, {p: rows(p, comm.rank)[1] for p in peers}
    )
    expected = 100.0 * comm.rank + np.arange(64)
    x = queue.to_device(expected)
    halo.exchange(x, queue=queue)
    for peer in peers:
        sent, received = rows(peer, comm.rank)
        expected[received] = 100.0 * peer + sent
    np.testing.assert_array_equal(await queue.to_host(x), expected)


@on_layouts(only=("1x4", "3x1"))
async def test_a_row_that_all_ranks_share_is_read_before_it_is_written(comm, queue):
    others = [rank for rank in range(comm.size) if rank != comm.rank]
    lists = {rank: [1] for rank in others}
    halo = await aa.Halo.from_lists(comm, lists, lists)
    summed, copied = (queue.to_device([-1, 10**comm.rank]) for _ in range(2))
    halo.accumulate(summed, queue=queue)
    halo.exchange(copied, queue=queue)
    assert (await queue.to_host(summed)).tolist() == [-1, int("1" * comm.size)]
    assert (await queue.to_host(copied)).tolist() == [-1, 10 ** max(others)]


@on_layouts
async def test_each_half_exchange_leaves_the_other_ghosts_alone(comm, queue):
    mesh = Mesh(comm, 6, scattered=True)
    halo, field = await mesh.halo, mesh.field()
    halves = [
        (halo.send_upper, halo.recv_lower, mesh.owner[mesh.ghosts] < comm.rank),
        (halo.send_lower, halo.recv_upper, mesh.owner[mesh.ghosts] > comm.rank),
    ]
    for send, receive, is_filled in halves:
        x = queue.to_device(mesh.stale(field))
        send(x, queue=queue)
        receive(x, queue=queue)
        np.testing.assert_array_equal(
            await queue.to_host(x[mesh.n :]), field[mesh.ghosts] * is_filled
        )


@on_layouts(only=("1x4", "2x1"))
async def test_adjacent_half_exchanges_start_together(comm, queue):
    n = 50_000  # too long for MPI to buffer
    peers = [rank for rank in (comm.rank - 1, comm.rank + 1) if 0 <= rank < comm.size]
    ids = np.random.default_rng(0).permutation(np.add.outer(np.multiply(peers, n), range(n)).flat)
    halo = await aa.Halo.from_ghosts(comm, n, ids)
    x = queue.to_device(np.append(comm.rank * n + np.arange(n), 0 * ids))
    for half in (halo.send_upper, halo.send_lower, halo.recv_upper, halo.recv_lower):
        half(x, queue=queue)
    np.testing.assert_array_equal(await queue.to_host(x[n:]), ids)


@aa.kernel
def add_ghosts(i, x):
    x[0] += x[1] + x[2]


@on_layouts
async def test_half_exchanges_carry_a_sweep_across_the_ranks_and_back(comm, queue):
    below, above = max(comm.rank - 1, 0), min(comm.rank + 1, comm.size - 1)
    halo = await aa.Halo.from_ghosts(comm, 1, [below, above])
    up, down = (queue.to_device([comm.rank + 1, 0, 0]) for _ in range(2))
    for receive, x, send in (
        (halo.recv_lower, up, halo.send_upper),
        (halo.recv_upper, down, halo.send_lower),
    ):
        receive(x, queue=queue)
        queue.launch(add_ghosts, 1, x)
        send(x, queue=queue)
    assert (await queue.to_host(up))[0] == math.comb(comm.rank + 2, 2)
    assert (await queue.to_host(down))[0] == sum(range(comm.rank + 1, comm.size + 1))


@on_layouts(only=("1x4", "2x1"))
async def test_the_ids_are_read_during_the_call(comm, queue):
    ids = np.array([(comm.rank + 1) % comm.size])
    building = aa.Halo.from_ghosts(comm, 1, ids)
    ids[0] = 99
    x = np.array([comm.rank, -1])
    await (await building).exchange(x)
    assert x[1] == (comm.rank + 1) % comm.size


@on_layouts(only=("1x1", "3x1"))
async def test_a_halo_with_nothing_in_it_works(comm, queue):
    halo = await aa.Halo.from_ghosts(comm, 0, [], owned_ids=[])
    x = queue.zeros((0, 3))
    operations = (halo.exchange, halo.accumulate, halo.recv_lower, halo.send_upper)
    tasks = [operation(x, queue=queue) for operation in operations]
    assert await aa.all_of(tasks) == [None] * 4
    assert [task.name for task in tasks] == [operation.__name__ for operation in operations]
    assert halo.neighbours == ()


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_halo_works_without_awaiting(device, ranks):
    async def main(comm):
        with aa.Queue(device, blocking=True) as queue, ring(comm).wait() as halo:
            x = queue.full(5, comm.rank)
            halo.exchange(x, queue=queue)
            return queue.to_host(x).wait()[4]

    assert aa.run(main, ranks_per_process=ranks) == [*range(1, ranks), 0]
