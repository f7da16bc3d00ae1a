"""The extremes and the sum of a value over all ranks, in one collective."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..._kernel import SUM
from ..._task import Steps, Task
from .. import staging
from .base import ArrayCollective, Part
from .folding import Flat, Rule, fold
from .local_ranks import LocalRanks
from .reductions import reduced_dtype


class MinMaxSum(NamedTuple):
    """The extremes and the sum over all ranks, and the lowest rank that has each extreme."""

    min: Any
    max: Any
    sum: Any
    min_rank: Any
    max_rank: Any


class FindMinMaxSum(ArrayCollective):
    takes_numbers = True

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        data = yield from staging.passable(self.x, False)
        records = yield from self.join_rendezvous(tickets[0], data)
        values = []
        for name in MinMaxSum._fields:
            field = yield from staging.passable(records[name], False, detach=True)
            values.append((yield from self.deliver(field, self.gpu, self.scalar)))
        return MinMaxSum(*values)

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        like = parts[0].data
        records: list[Flat] = yield from staging.compute(
            like.nbytes * 5, list, map(_as_records, parts)
        )
        result = np.empty(like.shape, records[0].dtype)
        yield from fold(local_ranks, records, Rule(_merge_records), result.reshape(-1))
        return [result] * len(parts)


def _as_records(part: Part) -> Flat:
    values = part.data.reshape(-1)
    dtypes = (values.dtype, values.dtype, reduced_dtype(SUM, values.dtype, None), "i8", "i8")
    records = np.empty(values.size, list(zip(MinMaxSum._fields, dtypes, strict=True)))
    records["min"] = records["max"] = records["sum"] = values
    records["min_rank"] = records["max_rank"] = part.rank
    return records


def _merge_records(first: Flat, second: Flat) -> Flat:
    merged = first.copy()
    merged["sum"] = SUM.combine_arrays(first["sum"], second["sum"])
    for value, rank, beats in (("min", "min_rank", np.less), ("max", "max_rank", np.greater)):
        ours, theirs = first[value], second[value]
        # As in NumPy, a NaN beats every number.
        ours_is_nan, theirs_is_nan = ours != ours, theirs != theirs
        is_tie = (ours == theirs) | (ours_is_nan & theirs_is_nan)
        wins = np.where(is_tie, second[rank] < first[rank], beats(theirs, ours) | theirs_is_nan)
        np.copyto(merged[value], theirs, where=wins)
        np.copyto(merged[rank], second[rank], where=wins)
    return merged
