"""The geometry of views and the tracking of conflicts, against sets of bytes."""

import random

import numpy as np
import pytest

from asyncaccel._array import region_of
from asyncaccel._array.region_index import RegionIndex
from asyncaccel._array.regions import Layout
from asyncaccel._queue import ordering
from asyncaccel._queue.ordering import Conflicts, footprint

MEMORY = np.zeros(720, np.int16)
SHAPES = [(720,), (24, 30), (30, 24), (8, 9, 10), (4, 6, 30), (3, 4, 5, 12)]


def random_view(choose):
    view = MEMORY.view(choose.choice((np.int16, np.int16, np.int8)))
    view = view[choose.choice((0, 0, view.size - 720)) :][:720].reshape(choose.choice(SHAPES))
    index = []
    for length in view.shape:
        low = choose.randrange(length)
        high = min(length, low + choose.choice((1, 2, 3, length)))
        index.append(slice(low, high, choose.choice((1, 1, 1, 2, 3))))
    view = np.flip(view[tuple(index)], [a for a in range(view.ndim) if choose.random() < 0.2])
    view = view.transpose(choose.sample(range(view.ndim), view.ndim))
    return np.broadcast_to(view, (2, *view.shape)) if choose.random() < 0.1 else view


def bytes_of(view):
    addresses = np.array(region_of(view)[0])
    for length, stride in zip((*view.shape, view.itemsize), (*view.strides, 1), strict=True):
        addresses = addresses[..., None] + stride * np.arange(length)
    return frozenset(addresses.ravel().tolist())


@pytest.mark.parametrize("seed", range(3))
def test_views_overlap_exactly_when_they_share_a_byte(seed):
    choose = random.Random(seed)
    views = [random_view(choose) for _ in range(150)]
    layouts, sets = [Layout(region_of(view)) for view in views], list(map(bytes_of, views))
    index = RegionIndex()
    for number, layout in enumerate(layouts):
        index.add(number, layout)
    for layout, own in zip(layouts, sets, strict=True):
        near = set(index.near(layout))
        for number, (other, theirs) in enumerate(zip(layouts, sets, strict=True)):
            assert layout.overlaps(other) == bool(own & theirs)
            assert number in near or not own & theirs
            assert own >= theirs or not layout.covers(other)


@pytest.mark.parametrize(
    ("shape", "tile"),
    [((300, 300), (3, 3)), ((4, 10_000), (4, 1)), ((20_000,), (2,)), ((44, 44, 44), (2, 2, 2))],
)
def test_a_tile_is_compared_with_few_others_among_ten_thousand(shape, tile):
    matrix, index, layouts = np.empty(shape), RegionIndex(), []
    for corner in np.ndindex(*np.floor_divide(shape, tile)):
        view = matrix[tuple(slice(k * n, (k + 1) * n) for k, n in zip(corner, tile, strict=True))]
        layouts.append(Layout(region_of(view)))
        index.add(len(layouts) - 1, layouts[-1])
    for number in range(0, len(layouts), 97):
        near = index.near(layouts[number])
        assert [other for other in near if layouts[other].overlaps(layouts[number])] == [number]
        assert len(near) <= 3 ** len(shape)


class Item:
    def __init__(self, earlier, reads=frozenset(), writes=frozenset()):
        self.ancestors = set(earlier).union(*(item.ancestors for item in earlier))
        self.reads, self.writes = reads, writes

    def conflicts_with(self, other):
        return bool(self.writes & (other.reads | other.writes) or self.reads & other.writes)


@pytest.mark.parametrize("seed", range(8))
def test_work_follows_all_that_it_conflicts_with_and_nothing_else(seed, monkeypatch):
    monkeypatch.setattr(ordering, "CROWD", 2)
    monkeypatch.setattr(ordering, "SPARE_RECORDS", 8)
    choose, live = random.Random(seed), []

    def join(earlier):
        live.append(Item(earlier))
        return live[-1]

    tracker = Conflicts(join)
    pool = [(view, bytes_of(view)) for view in (MEMORY, *(random_view(choose) for _ in range(40)))]
    for _ in range(300):
        reads, writes = (choose.sample(pool, choose.randint(0, most)) for most in (3, 1))
        touched = footprint(*([view for view, _ in side] for side in (reads, writes)))
        earlier = tracker.earlier(touched)
        item = Item(earlier, *(frozenset().union(*(b for _, b in s)) for s in (reads, writes)))
        needed = Item([other for other in live if item.conflicts_with(other)]).ancestors
        pending = {other for other in live if other.reads or other.writes}
        assert item.ancestors & pending == needed & pending
        tracker.add(item, touched)
        live.append(item)
        if choose.random() < 0.1 * (seed % 4):
            last = choose.choice(live)
            for ended in [other for other in live if other is last or other in last.ancestors]:
                tracker.forget(ended)
                live.remove(ended)


def test_crowds_of_readers_and_writers_take_linearly_many_dependencies():
    matrix, edges = np.empty((60, 60)), []

    def follow(earlier):
        edges.append(len(earlier))
        return object()

    tracker = Conflicts(follow)
    tiles = [matrix[i : i + 3, j : j + 3] for i in range(0, 60, 3) for j in range(0, 60, 3)]
    work = [footprint([], [tile]) for tile in tiles] + [footprint([matrix], [])] * len(tiles)
    for touched in work * 3:
        tracker.add(follow(tracker.earlier(touched)), touched)
    assert sum(edges) < 3 * len(work) * 3
