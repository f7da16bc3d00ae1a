"""How each kind of halo finds its plan. No rank ever holds an array of the global size."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._backend.checks import checked_int
from ..._kernel.extents import integer_copy
from .blocks import GridBlock, checked_split
from .building import Say, Talk
from .plan import NO_ROWS, HaloPlan, Rows, Side

#: 2**64 over the golden ratio. Multiplying by it spreads even evenly spaced ids over all ranks.
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)
_MAX_ROWS = 2**62


def from_ghosts(rank: int, n_owned: Any, ghost_ids: Any, owned_ids: Any) -> Talk[HaloPlan]:
    n_owned = _checked_n_owned(n_owned)
    ghost_ids = _ids(ghost_ids, "ghost_ids")
    if owned_ids is not None and len(owned_ids := _ids(owned_ids, "owned_ids")) != n_owned:
        raise ValueError(
            f"n_owned is {n_owned}, but owned_ids has {len(owned_ids)} ids; give one for each row"
        )

    notes, _ = yield Say((n_owned, owned_ids is not None))
    if (total := sum(count for count, _ in notes)) >= _MAX_ROWS:
        raise ValueError(f"the ranks own {total} rows, and their ids must fit in an int64")
    starts = np.cumsum([0, *(count for count, _ in notes)])
    if any(is_numbered for _, is_numbered in notes):
        if owned_ids is None:
            owned_ids = np.arange(starts[rank], starts[rank + 1])
        owners, rows = yield from _look_up(len(notes), owned_ids, ghost_ids)
    else:
        missing = ghost_ids[(ghost_ids < 0) | (ghost_ids >= starts[-1])]
        if missing.size:
            raise ValueError(
                f"nobody owns the ghost id {missing[0]}: the ranks own {starts[-1]} consecutive "
                "ids from 0; for another numbering, pass owned_ids="
            )
        owners = np.searchsorted(starts, ghost_ids, "right") - 1
        rows = ghost_ids - starts[owners]

    by_owner = _places_by_rank(owners)
    _, wanted = yield Say(letters={owner: rows[places] for owner, places in by_owner.items()})
    ghosts = Side({owner: n_owned + places for owner, places in by_owner.items()})
    return HaloPlan(Side(wanted), ghosts, (n_owned + len(ghost_ids),), n_owned=n_owned)


def _look_up(ranks: int, owned_ids: Rows, ghost_ids: Rows) -> Talk[tuple[Rows, Rows]]:
    """Each ghost's owner and its row there, from a directory that is spread over the ranks."""
    entries, questions = (_places_by_rank(_keeper(ids, ranks)) for ids in (owned_ids, ghost_ids))
    _, filed = yield Say(letters={at: (owned_ids[rows], rows) for at, rows in entries.items()})
    ids, owners, rows = _directory(filed)

    _, asked = yield Say(letters={at: ghost_ids[places] for at, places in questions.items()})
    answers = {}
    for asker, wanted in asked.items():
        found = np.searchsorted(ids, wanted)
        is_known = np.searchsorted(ids, wanted, "right") > found
        answers[asker] = (owners[found], rows[found]) if is_known.all() else wanted[~is_known][0]

    _, answered = yield Say(letters=answers)
    found_owners, found_rows = np.empty((2, len(ghost_ids)), np.int64)
    for keeper, answer in answered.items():
        if not isinstance(answer, tuple):
            raise ValueError(f"nobody owns the ghost id {answer}: it is in no rank's owned_ids")
        found_owners[questions[keeper]], found_rows[questions[keeper]] = answer
    return found_owners, found_rows


def _keeper(ids: Rows, ranks: int) -> Rows:
    scrambled = (ids.astype(np.uint64) * _SCRAMBLE) >> np.uint64(32)
    return (scrambled % np.uint64(ranks)).astype(np.int64)


def _directory(filed: dict[int, tuple[Rows, Rows]]) -> tuple[Rows, Rows, Rows]:
    """This rank's share of the ids in order, with their owners and rows."""
    ids, rows = (np.concatenate([NO_ROWS, *(entry[k] for entry in filed.values())]) for k in (0, 1))
    owners = np.repeat(np.array(list(filed), np.int64), [len(each) for each, _ in filed.values()])
    order = np.argsort(ids, kind="stable")
    ids, owners, rows = ids[order], owners[order], rows[order]
    if (is_repeated := ids[1:] == ids[:-1]).any():
        k = is_repeated.argmax()
        raise ValueError(
            f"the id {ids[k]} is owned twice, as row {rows[k]} of rank {owners[k]} and row "
            f"{rows[k + 1]} of rank {owners[k + 1]}; make all copies but one ghosts"
        )
    return ids, owners, rows


def _places_by_rank(ranks: NDArray[Any]) -> dict[int, Rows]:
    """The places at which each rank appears."""
    order = np.argsort(ranks, kind="stable")
    present, firsts = np.unique(ranks[order], return_index=True)
    return dict(zip(present.tolist(), np.split(order, firsts)[1:], strict=True))


def from_lists(rank: int, ranks: int, send: Any, recv: Any) -> Talk[HaloPlan]:
    shared, ghosts = _lists(send, "send", ranks), _lists(recv, "recv", ranks)
    _, coming = yield Say(letters={peer: len(rows) for peer, rows in shared.items()})
    for peer in sorted({*coming, *ghosts}):
        sent, expected = coming.get(peer, 0), len(ghosts.get(peer, ()))
        if sent != expected:
            raise ValueError(
                f"the lists disagree: send[{rank}] on rank {peer} has {sent} rows, but "
                f"recv[{peer}] on rank {rank} has {expected}; the two must be equally long"
            )
    return HaloPlan(Side(shared), Side(ghosts), None)


def _lists(lists: Any, name: str, ranks: int) -> dict[int, Rows]:
    if not isinstance(lists, Mapping):
        raise TypeError(f"{name} must be a dict of rank to indices, not {type(lists).__name__}")
    checked = {}
    for peer, indices in lists.items():
        if not isinstance(peer, int | np.integer) or not 0 <= peer < ranks:
            raise ValueError(f"{name} has the key {peer!r}, and the ranks are 0 to {ranks - 1}")
        rows = checked[int(peer)] = _ids(indices, f"{name}[{peer}]")
        if (rows < 0).any():
            raise ValueError(f"{name}[{peer}] has the index {rows.min()}; count rows from 0")
    return checked


def grid(rank: int, ranks: int, *arguments: Any) -> Talk[tuple[HaloPlan, GridBlock]]:
    split = checked_split(ranks, *arguments)
    # Each rank compares with rank 0's split. Gathering all ranks' cuts would take ranks**2 numbers.
    splits, _ = yield Say(None if rank else split)
    for name, own, first in zip(split._fields, split, splits[0], strict=True):
        if own != first:
            raise ValueError(
                f"{name} is {own} here and {first} on rank 0; all ranks must describe the same grid"
            )
    block = GridBlock(split, rank)
    return block.plan(), block


def _checked_n_owned(n_owned: Any) -> int:
    count = checked_int(n_owned, "n_owned")
    if count < 0:
        raise ValueError(f"n_owned is {count}; a rank that owns nothing passes 0")
    return count


def _ids(values: Any, name: str) -> Rows:
    ids = integer_copy(values, name)
    if ids.ndim != 1:
        raise ValueError(f"{name} must have shape (n,), not {ids.shape}")
    return ids.astype(np.int64)
