"""Comparing the clocks of ranks."""

from __future__ import annotations

from math import inf
from time import monotonic

from .._comm import Comm

_ROUNDS = 8


async def clock_offset(comm: Comm, root: int) -> float:
    """What to add to this rank's monotonic clock to get the root's. All ranks must call it."""
    if comm.rank == root:
        for peer in range(comm.size):
            for _ in range(0 if peer == root else _ROUNDS):
                await comm.recv_object(peer)
                await comm.send_object(monotonic(), peer)
        return 0.0
    # The root reads its clock between our question and its answer, which bounds the offset.
    least, most = -inf, inf
    for _ in range(_ROUNDS):
        asked = monotonic()
        await comm.send_object(None, root)
        theirs = await comm.recv_object(root)
        least, most = max(least, theirs - monotonic()), min(most, theirs - asked)
    # Ranks of one node share a clock, and the midpoint would shift it by the messages' jitter. So
    # an offset of 0 is taken whenever it is possible.
    return 0.0 if least <= 0 <= most else (least + most) / 2
