"""The collectives for Python objects. Each rank unpickles a copy of its own."""

from __future__ import annotations

import pickle
from math import inf
from typing import Any

import numpy as np

from ..._array import Array
from ..._task import Steps, Task
from .. import staging
from ..endpoint import Endpoint
from .base import Collective, Part
from .hierarchical import cut
from .local_ranks import LocalRanks


class _ObjectCollective(Collective):
    """`pickles` is what this rank sends, and a rendezvous gives each rank those that it gets."""

    replayable = False
    gives_list = False

    def __init__(
        self, endpoint: Endpoint, label: str, pickles: list[Array], root: int | None
    ) -> None:
        super().__init__(endpoint, label, root)
        self._pickles = pickles

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        pickles = yield from self.join_rendezvous(tickets[0], self._pickles)
        if pickles is None:
            return None
        objects: list[Any] = yield from staging.compute(inf, list, map(pickle.loads, pickles))
        return objects if self.gives_list else objects[0]


class BroadcastObject(_ObjectCollective):
    def agrees_by_itself(self, data: Any) -> bool:
        return True

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        source = self.root_part(parts)
        data = yield from local_ranks.announce(parts, source.data[0] if source else None)
        return [[data]] * len(parts)


class GatherObjects(_ObjectCollective):
    gives_list = True

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        pickles = yield from local_ranks.gather_uneven([part.data[0] for part in parts], self.root)
        return [pickles if self.root in (None, part.rank) else None for part in parts]


class ScatterObjects(_ObjectCollective):
    def agrees_by_itself(self, data: Any) -> bool:
        return True

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        assert self.root is not None
        source, note, whole = self.root_part(parts), None, None
        if source is not None:
            note = [data.size for data in source.data]
            whole = yield from staging.concatenate(source.data)
        sizes = yield from local_ranks.announce_note(parts, note)
        local_sizes = [sizes[part.rank] for part in parts]
        own = np.empty(sum(local_sizes), staging.BYTE)
        yield from local_ranks.scatter(whole, sizes, own, self.root)
        return [[data] for data in cut(own, local_sizes)]
