"""Which process each rank of a communicator lives in."""

from __future__ import annotations

from collections.abc import Sequence


class RankMap:
    """Processes are numbered by their lowest rank, so ranks that live alone keep their number."""

    def __init__(self, members: Sequence[Sequence[int]], here: int) -> None:
        #: The ranks of each process, ascending. A rank's place among them is its *slot*.
        self.members = members
        self.here = here
        self.local = members[here]
        self.by_process = [rank for ranks in members for rank in ranks]
        self.size = len(self.by_process)
        self.is_in_order = self.by_process == list(range(self.size))
        self.most_slots = max(map(len, members))
        self.process_of = [0] * self.size
        for process, ranks in enumerate(members):
            for rank in ranks:
                self.process_of[rank] = process

    @classmethod
    def regular(cls, processes: int, threads: int, here: int) -> RankMap:
        return cls([range(p * threads, (p + 1) * threads) for p in range(processes)], here)

    def slot_of(self, rank: int) -> int:
        return self.members[self.process_of[rank]].index(rank)

    def totals(self, sizes: Sequence[int]) -> list[int]:
        """For each process, the sum of its ranks' `sizes`."""
        if self.most_slots == 1:
            return list(sizes)
        return [sum(sizes[rank] for rank in ranks) for ranks in self.members]
