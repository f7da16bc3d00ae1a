"""Moving blocks of bytes between ranks, for all of this process's ranks at once.

Lists of blocks have an entry for each local rank, and `sizes` one for each rank of the
communicator. A rank that has its process to itself has nothing copied.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._array import Array
from ..._task import Steps
from ..rank_map import RankMap
from ..staging import BYTE, as_bytes, concatenate
from .mpi_collectives import MpiCollectives


def cut(data: Array, sizes: Sequence[int]) -> list[Array]:
    return [data[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


class HierarchicalCollectives:
    def __init__(self, rank_map: RankMap, mpi_collectives: MpiCollectives | None) -> None:
        self.rank_map, self.mpi_collectives = rank_map, mpi_collectives

    def gather(
        self, blocks: list[Array], sizes: Sequence[int], whole: Array | None, root: int | None
    ) -> Steps[None]:
        """Put all blocks into `whole` in rank order: on the process of `root`, or on all."""
        rank_map, mpi_collectives = self.rank_map, self.mpi_collectives
        if mpi_collectives is None:
            yield from concatenate(blocks, whole)
            return
        own = yield from concatenate(blocks)
        landing = whole if whole is None or rank_map.is_in_order else np.empty_like(whole)
        if root is None:
            yield from mpi_collectives.allgather(own, landing, rank_map.totals(sizes))
        else:
            yield from mpi_collectives.gather(
                own, landing, rank_map.totals(sizes), rank_map.process_of[root]
            )
        if landing is not whole:
            pieces = cut(landing, [sizes[rank] for rank in rank_map.by_process])
            by_rank = dict(zip(rank_map.by_process, pieces, strict=True))
            yield from concatenate([by_rank[rank] for rank in range(rank_map.size)], whole)

    def scatter(
        self, whole: Array | None, sizes: Sequence[int], own: Array, root: int
    ) -> Steps[None]:
        """Put the local ranks' blocks of the root's `whole` into `own`, end to end."""
        rank_map, mpi_collectives = self.rank_map, self.mpi_collectives
        if mpi_collectives is None:
            yield from concatenate([whole], own)  # type: ignore[list-item]
            return
        if whole is not None and not rank_map.is_in_order:
            pieces = cut(whole, sizes)
            whole = yield from concatenate([pieces[rank] for rank in rank_map.by_process])
        yield from mpi_collectives.scatter(
            whole, own, rank_map.totals(sizes), rank_map.process_of[root]
        )

    def alltoall(
        self,
        blocks: list[Array],
        sent: Sequence[Sequence[int]],
        targets: list[Array],
        received: Sequence[Sequence[int]],
        bound: int,
        *,
        is_even: bool = False,
    ) -> Steps[None]:
        """Each local rank sends `sent[slot][rank]` bytes of its block to each rank.

        No rank sends or receives more than `bound` bytes in all.
        """
        rank_map, mpi_collectives = self.rank_map, self.mpi_collectives
        if mpi_collectives is not None and rank_map.most_slots == 1:
            buffers = blocks[0], sent[0], targets[0], received[0]
            yield from mpi_collectives.alltoall(*buffers, bound, is_even=is_even)
            return
        slots = range(len(rank_map.local))
        outgoing = list(map(cut, blocks, sent))
        if mpi_collectives is None:
            incoming = [[pieces[slot] for pieces in outgoing] for slot in slots]
        else:
            # Between two processes the pieces are ordered by their sender, then their receiver.
            pieces = [outgoing[s][r] for ranks in rank_map.members for s in slots for r in ranks]
            send = yield from concatenate(pieces)
            sizes = [received[slot][rank] for rank in rank_map.by_process for slot in slots]
            landing = np.empty(sum(sizes), BYTE)
            yield from mpi_collectives.alltoall(
                send,
                rank_map.totals([sum(column) for column in zip(*sent, strict=True)]),
                landing,
                rank_map.totals([sum(column) for column in zip(*received, strict=True)]),
                bound * rank_map.most_slots,
            )
            pieces = cut(landing, sizes)
            places = np.argsort(rank_map.by_process) * len(slots)
            incoming = [[pieces[place + slot] for place in places] for slot in slots]
        for pieces, target in zip(incoming, targets, strict=True):
            yield from concatenate(pieces, target)

    def alltoall_evenly(self, arrays: list[Array], results: list[Array]) -> Steps[None]:
        """Each local rank sends an equal share of its array to each rank."""
        size, ranks = arrays[0].nbytes, self.rank_map.size
        sizes = [[size // ranks] * ranks] * len(arrays)
        blocks, targets = (list(map(as_bytes, each)) for each in (arrays, results))
        yield from self.alltoall(blocks, sizes, targets, sizes, size, is_even=True)

    def gather_numbers(self, rows: Sequence[Sequence[int]]) -> Steps[NDArray[np.int64]]:
        """A row of ints from each local rank gives the table of all ranks' rows."""
        own = np.array(rows, np.int64)
        table = np.empty((self.rank_map.size, own.shape[1]), np.int64)
        sizes = [own[0].nbytes] * self.rank_map.size
        yield from self.gather([as_bytes(own)], sizes, as_bytes(table), None)
        return table

    def gather_uneven(self, blocks: list[Array], root: int | None) -> Steps[list[Array] | None]:
        """All ranks' blocks, whatever their sizes, in memory of their own."""
        sizes = (yield from self.gather_numbers([[b.nbytes] for b in blocks]))[:, 0].tolist()
        is_wanted = root is None or root in self.rank_map.local
        whole = np.empty(sum(sizes), BYTE) if is_wanted else None
        yield from self.gather(blocks, sizes, whole, root)
        return cut(whole, sizes) if is_wanted else None

    def gather_notes(self, notes: Sequence[Any]) -> Steps[list[Any]]:
        """A small value of built-in types from each local rank gives those of all ranks."""
        blocks = [np.frombuffer(pickle.dumps(note), BYTE) for note in notes]
        return [pickle.loads(each) for each in (yield from self.gather_uneven(blocks, None)) or ()]
