"""The collectives that make new communicators and channels."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import Any

from ..._backend.checks import checked_int
from ..._errors import CommError
from ..._native import mpi_lock
from ..._task import Steps
from .. import library
from ..channel import Channel
from ..endpoint import Endpoint
from ..ownership import this_coroutine
from ..rank_map import RankMap
from ..ticket import Mismatch
from .base import Collective, Part
from .local_ranks import LocalRanks


class _Derive(Collective):
    replayable = False
    is_always_compared = True

    def __init__(self, endpoint: Endpoint, label: str, wrap: Callable[[Endpoint], Any]) -> None:
        super().__init__(endpoint, label)
        self._wrap, self._creator = wrap, this_coroutine()

    def join(self, local_ranks: LocalRanks, rank: int) -> Any:
        """This rank's side of a new communicator, as a Comm."""
        if (guard := local_ranks.members[rank].guard) is not None:
            guard.lend_from(self._creator)
        return self._wrap(Endpoint(local_ranks, rank, self.endpoint.rank_state))


class Duplicate(_Derive):
    def __init__(self, endpoint: Endpoint, wrap: Callable[[Endpoint], Any], check: bool) -> None:
        super().__init__(endpoint, "dup", wrap)
        self._check = check

    def call_text(self) -> str:
        return "dup" if self._check else "dup(check=False)"

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        processes = local_ranks.processes and (yield from local_ranks.processes.duplicate())
        twin = LocalRanks(local_ranks.rank_map, processes, self._check)
        return [part.operation.join(twin, part.rank) for part in parts]


class DuplicateForApplication(Collective):
    """Gives an mpi4py communicator."""

    replayable = False
    is_always_compared = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, "dup_mpi4py")
        self.refusal = _why_no_communicator(endpoint.local_ranks.rank_map)

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        # Each process chooses its own thread level, and none may be left waiting for another.
        refusals = yield from local_ranks.gather_notes([p.operation.refusal for p in parts])
        for rank, refusal in enumerate(refusals):
            if refusal is not None:
                raise Mismatch(f"rank {rank} cannot have an mpi4py communicator: {refusal}")
        if local_ranks.processes is not None:
            return [(yield from local_ranks.processes.duplicate_for_application())]
        with mpi_lock:
            return [library.mpi().COMM_SELF.Dup()]


def _why_no_communicator(rank_map: RankMap) -> str | None:
    """Why `dup_mpi4py` must refuse, if it must. Starts MPI in a process that has had no peers."""
    if rank_map.most_slots > 1:
        return (
            "this Comm's ranks are threads, and MPI's are processes; use ranks_per_process=1, or "
            "split off a Comm that has one rank of each process"
        )
    if library.is_ranks_child():
        return "multiprocessing started this process from a rank, so it is not part of the MPI job"
    try:
        MPI = library.running_mpi()
    except CommError as error:
        return str(error)
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        return (
            "MPI runs below MPI_THREAD_MULTIPLE, and asyncaccel's threads may call it while you "
            "do; set mpi4py.rc.thread_level = 'multiple' before importing mpi4py.MPI"
        )
    return None


class Split(_Derive):
    def __init__(
        self, endpoint: Endpoint, wrap: Callable[[Endpoint], Any], color: int | None, key: int
    ) -> None:
        super().__init__(endpoint, "split", wrap)
        number = 0 if color is None else _checked_number(color, "color")
        self.wish = (color is not None, number, _checked_number(key, "key"))

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        wishes = (yield from local_ranks.gather_numbers([p.operation.wish for p in parts])).tolist()
        by_color: dict[int, list[int]] = {}
        for rank in sorted(range(len(wishes)), key=lambda rank: wishes[rank][1:]):
            if wishes[rank][0]:
                by_color.setdefault(wishes[rank][1], []).append(rank)
        groups = [_SplitGroup(local_ranks.rank_map, ranks) for ranks in by_color.values()]

        here, by_group = local_ranks.rank_map.here, {}
        for batch in _batches([group for group in groups if len(group.members) > 1]):
            assert local_ranks.processes is not None
            color = next((c for c, group in enumerate(batch) if here in group.members), None)
            key = 0 if color is None else batch[color].place_of(here)
            processes = yield from local_ranks.processes.split(color, key)
            if color is not None:
                by_group[batch[color]] = processes

        comms = {}
        operations = {part.rank: part.operation for part in parts}
        for group in groups:
            if here in group.members:
                rank_map = RankMap(list(group.members.values()), group.place_of(here))
                new = LocalRanks(rank_map, by_group.get(group), local_ranks.is_checked)
                for rank in rank_map.local:
                    old_rank = group.old_ranks[rank]
                    comms[old_rank] = operations[old_rank].join(new, rank)
        return [comms.get(part.rank) for part in parts]


def _checked_number(value: Any, role: str) -> int:
    """Colours and keys travel as int64s."""
    number = checked_int(value, role)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{role}={number} does not fit in 64 bits; use a smaller number")
    return number


class _SplitGroup:
    """The ranks of one colour."""

    def __init__(self, rank_map: RankMap, old_ranks: list[int]) -> None:
        self.old_ranks = old_ranks
        #: The new ranks in each of the parent's processes, by the lowest.
        self.members: dict[int, list[int]] = {}
        for rank, old_rank in enumerate(old_ranks):
            self.members.setdefault(rank_map.process_of[old_rank], []).append(rank)

    def place_of(self, process: int) -> int:
        return list(self.members).index(process)


def _batches(groups: list[_SplitGroup]) -> list[list[_SplitGroup]]:
    """MPI's split puts a process into one group only, so those that share one need a split each."""
    batches: dict[int, list[_SplitGroup]] = {}
    taken: set[tuple[int, int]] = set()
    for group in groups:
        number = next(n for n in count() if all((n, p) not in taken for p in group.members))
        taken.update((number, process) for process in group.members)
        batches.setdefault(number, []).append(group)
    return list(batches.values())


class OpenChannel(Collective):
    replayable = False
    is_always_compared = True

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        yield from ()
        engine, tag = local_ranks.open_channel()
        return [Channel(part.operation.endpoint, engine, tag) for part in parts]
