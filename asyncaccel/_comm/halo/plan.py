"""Which rows of a local array travel to and from which neighbour."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Rows: TypeAlias = NDArray[np.int64]
Box: TypeAlias = tuple[slice, ...]

NO_ROWS: Rows = np.empty(0, np.int64)
#: Finding conflicts compares every view of one task with every view of another.
MAX_VIEWS = 16


class Side:
    """The rows at one end of some messages. A grid's cells count as rows, in C order.

    `rows` lists them as they lie in a buffer that holds all the messages, and `spans` gives each
    neighbour's part of that buffer.
    """

    def __init__(
        self, lists: Mapping[int, Rows], boxes: Mapping[int, list[Box]] | None = None
    ) -> None:
        # In this order, rows that are adjacent in the array are adjacent in the buffer too.
        ranks = sorted((rank for rank in lists if len(lists[rank])), key=lambda r: lists[r][0])
        self.rows: Rows = np.concatenate([NO_ROWS, *(lists[rank] for rank in ranks)])
        self.spans: dict[int, slice] = {}
        stop = 0
        for rank in ranks:
            self.spans[rank] = slice(stop, stop := stop + len(lists[rank]))
        self.boxes = boxes

    def __len__(self) -> int:
        return len(self.rows)

    def only(self, wanted: range) -> Side:
        """The part that concerns the `wanted` ranks."""
        lists = {rank: self.rows[span] for rank, span in self.spans.items() if rank in wanted}
        return Side(lists, self.boxes and {rank: self.boxes[rank] for rank in lists})

    def shifted(self, offset: int) -> Side:
        return Side({rank: self.rows[span] + offset for rank, span in self.spans.items()})

    @cached_property
    def distinct(self) -> Rows:
        return np.unique(self.rows)

    def rounds(self) -> list[Rows]:
        """Positions in the buffer, such that round k has the kth mention of each row.

        Mentions count by rank, and then by their place in that rank's list.
        """
        spans = (self.spans[rank] for rank in sorted(self.spans))
        by_rank = np.concatenate([NO_ROWS, *(np.arange(s.start, s.stop) for s in spans)])
        by_row = by_rank[np.argsort(self.rows[by_rank], kind="stable")]
        rows = self.rows[by_row]
        mention = np.arange(len(rows)) - np.searchsorted(rows, rows)
        by_mention = by_row[np.argsort(mention, kind="stable")]
        return np.split(by_mention, np.cumsum(np.bincount(mention))[:-1])

    def cover(self, others: Rows) -> list[Box]:
        """A few indices whose views hold all the rows, and if possible none of the `others`."""
        if self.boxes is not None:
            return [box for boxes in self.boxes.values() for box in boxes]
        return [(part,) for part in covering_slices(self.distinct, others)]


NO_SIDE = Side({})


class HaloPlan(NamedTuple):
    """One rank's part in a halo."""

    #: Own rows of which neighbours hold copies, and the copies held here.
    shared: Side
    ghosts: Side
    #: What a local array's shape starts with. None if it only has to reach all the rows.
    shape: tuple[int, ...] | None
    #: Where the ghosts start, if they are the last rows.
    n_owned: int | None = None


@dataclass(eq=False)
class RowMapping:
    """One kind of operation of a halo: the rows that it sends, and those that it writes."""

    label: str
    source: Side
    target: Side
    plan: HaloPlan
    combines: bool = False
    #: It only sends or only receives, as `send_upper` and `recv_lower` do.
    is_half: bool = False
    #: The target's rows are not numbered as the source's are, so they are in other arrays.
    is_apart: bool = False

    @property
    def axes(self) -> int:
        """How many leading axes the rows span."""
        return 1 if self.plan.shape is None else len(self.plan.shape)

    @cached_property
    def is_tangled(self) -> bool:
        """Whether a row that it writes is written twice, or also sent."""
        written = self.target.distinct
        is_sent = not self.is_apart and bool(np.isin(written, self.source.rows).any())
        return is_sent or len(written) < len(self.target)

    @cached_property
    def covers(self) -> tuple[list[Box], list[Box]]:
        """Indices whose views hold the rows that it sends, and those that it writes."""
        used = np.union1d(self.plan.shared.rows, self.plan.ghosts.rows)
        return self.source.cover(used), self.target.cover(used)

    @cached_property
    def merges(self) -> list[tuple[Rows, Rows]]:
        """For each round of the target: places among its distinct rows, and in the buffer."""
        side = self.target
        return [(np.searchsorted(side.distinct, side.rows[each]), each) for each in side.rounds()]

    def last_mentions(self) -> Rows:
        """For each of the target's distinct rows, the place in the buffer of its last mention."""
        last = np.empty(len(self.target.distinct), np.int64)
        for rows, places in self.merges:
            last[rows] = places
        return last


def as_run(rows: Rows) -> slice | None:
    """The slice that stands for `rows`, if they count up one by one."""
    if len(rows) and (np.diff(rows) == 1).all():
        return slice(int(rows[0]), int(rows[-1]) + 1)
    return None


def covering_slices(rows: Rows, others: Rows) -> list[slice]:
    """At most `MAX_VIEWS` slices that hold the sorted, distinct `rows`.

    They are exact if so few will do. Otherwise they skip the gaps that hold any of the sorted
    `others` first, and then the widest ones.
    """
    if not len(rows):
        return []
    gaps = np.diff(rows)
    cuts = np.flatnonzero(gaps > 1)
    if (gaps == gaps[:1]).all():
        cuts = cuts[:0]  # one slice with a step
    elif len(cuts) >= MAX_VIEWS:
        holds_others = np.searchsorted(others, rows[cuts + 1]) > np.searchsorted(
            others, rows[cuts], "right"
        )
        cuts = np.sort(cuts[np.lexsort((gaps[cuts], holds_others))[1 - MAX_VIEWS :]])
    return [
        slice(int(part[0]), int(part[-1]) + 1, int(np.gcd.reduce(np.diff(part))) or 1)
        for part in np.split(rows, cuts + 1)
    ]
