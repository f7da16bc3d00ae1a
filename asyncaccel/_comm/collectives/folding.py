"""Combining flat host arrays element by element: within the process, and then across processes."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from math import inf
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..._kernel import SUM, Op, exact
from ..._task import Steps
from ..staging import as_bytes, compute, copy
from .local_ranks import LocalRanks
from .mpi_collectives import MpiCollectives

Flat: TypeAlias = NDArray[Any]

#: Up to this size every process folds all the data, which saves a second phase.
_FOLD_EVERYWHERE_BYTES = 1 << 16
#: Rounding one exact sum takes as long as copying this many bytes.
_ROUNDING_COST = 1 << 14


class Rule(NamedTuple):
    """How to combine two arrays of one shape into a new one."""

    combine: Callable[[Flat, Flat], Flat]
    #: The same, for MPI's own reductions to recognise.
    op: Op | None = None

    @classmethod
    def of(cls, op: Op) -> Rule:
        return cls(op.combine_arrays, op)

    def cost(self, size: int) -> float:
        """For `compute`. A user's function may take any time, so it always goes to a thread."""
        return size if self.op is None or isinstance(self.op.combine, np.ufunc) else inf

    def is_native(self, mpi_collectives: MpiCollectives, dtype: np.dtype[Any]) -> bool:
        return (self.op, dtype) in mpi_collectives.native


def fold(
    local_ranks: LocalRanks,
    arrays: list[Flat],
    rule: Rule,
    result: Flat | None,
    root: int | None = None,
) -> Steps[None]:
    """Combine all ranks' arrays into `result`, which only the process of a `root` needs."""
    own, mpi_collectives = arrays[0], local_ranks.mpi_collectives
    if len(arrays) > 1:
        own = yield from compute(rule.cost(own.nbytes * len(arrays)), reduce, rule.combine, arrays)
    process = None if root is None else local_ranks.rank_map.process_of[root]
    if mpi_collectives is None:
        yield from copy(result, own)
    elif rule.op is None or not rule.is_native(mpi_collectives, own.dtype):
        yield from _fold_by_moving(mpi_collectives, own, rule, result, process)
    elif process is None:
        yield from mpi_collectives.reduce("Iallreduce", own, result, rule.op)
    else:
        yield from mpi_collectives.reduce("Ireduce", own, result, rule.op, process)


def _fold_by_moving(
    mpi_collectives: MpiCollectives, own: Flat, rule: Rule, result: Flat | None, root: int | None
) -> Steps[None]:
    """MPI only moves the data, so that no Python runs inside it and every op means the same."""
    if own.nbytes * mpi_collectives.size <= _FOLD_EVERYWHERE_BYTES:
        rows = np.empty((mpi_collectives.size, own.size), own.dtype)
        yield from mpi_collectives.allgather(
            as_bytes(own), as_bytes(rows), [own.nbytes] * mpi_collectives.size
        )
        if result is not None:
            result[...] = yield from compute(rule.cost(rows.nbytes), _fold_rows, rule, rows)
        return
    # Each process folds one segment of the elements.
    each, extra = divmod(own.size, mpi_collectives.size)
    sizes = [(each + (process < extra)) * own.itemsize for process in range(mpi_collectives.size)]
    rows = np.empty((mpi_collectives.size, sizes[mpi_collectives.here] // own.itemsize), own.dtype)
    received = [sizes[mpi_collectives.here]] * mpi_collectives.size
    yield from mpi_collectives.alltoall(
        as_bytes(own), sizes, as_bytes(rows), received, sizes[0] * mpi_collectives.size
    )
    segment = as_bytes((yield from compute(rule.cost(rows.nbytes), _fold_rows, rule, rows)))
    whole = None if result is None else as_bytes(result)
    if root is None:
        yield from mpi_collectives.allgather(segment, whole, sizes)
    else:
        yield from mpi_collectives.gather(segment, whole, sizes, root)


def _fold_rows(rule: Rule, rows: NDArray[Any]) -> Flat:
    while len(rows) > 1:
        paired = len(rows) // 2 * 2
        combined = rule.combine(rows[0:paired:2], rows[1:paired:2])
        odd = rows[paired:]
        rows = np.concatenate((combined, odd), dtype=rows.dtype) if len(odd) else combined
    row: Flat = rows[0]
    return row


def fold_prefixes(
    local_ranks: LocalRanks, arrays: list[Flat], rule: Rule, results: list[Flat]
) -> Steps[None]:
    """Give each local rank the combination of the arrays of the ranks up to itself."""
    like, mpi_collectives, rank_map = arrays[0], local_ranks.mpi_collectives, local_ranks.rank_map
    places: Any = range(len(arrays))
    if (
        mpi_collectives is not None
        and rule.op
        and rank_map.is_in_order
        and rule.is_native(mpi_collectives, like.dtype)
    ):
        if local_ranks.is_one_each:
            yield from mpi_collectives.reduce("Iscan", like, results[0], rule.op)
            return
        total = yield from compute(like.nbytes * (len(arrays) - 1), reduce, rule.combine, arrays)
        below = np.empty_like(like)
        yield from mpi_collectives.reduce("Iexscan", total, below, rule.op)
        if mpi_collectives.here:
            arrays, places = [below, *arrays], range(1, len(arrays) + 1)
    elif mpi_collectives is not None:
        rows = np.empty((rank_map.size, like.size), like.dtype)
        sizes = [like.nbytes] * rank_map.size
        yield from local_ranks.gather(list(map(as_bytes, arrays)), sizes, as_bytes(rows), None)
        arrays, places = list(rows[: rank_map.local[-1] + 1]), rank_map.local
    targets = dict(zip(places, results, strict=True))
    yield from compute(rule.cost(like.nbytes * len(arrays)), _accumulate, rule, arrays, targets)


def _accumulate(rule: Rule, arrays: list[Flat], targets: dict[int, Flat]) -> None:
    running = arrays[0]
    for place, array in enumerate(arrays):
        running = rule.combine(running, array) if place else running
        if place in targets:
            targets[place][...] = running


def sum_exactly(
    arrays: list[Flat],
    results: list[Flat],
    add: Callable[[list[Flat], Rule, list[Flat]], Steps[None]],
) -> Steps[None]:
    """Run the reduction `add(arrays, rule, results)` on exact limbs, and round each sum once."""
    real = np.empty(0, arrays[0].dtype).real.dtype
    arrays, results = ([array.view(real) for array in each] for each in (arrays, results))
    for start in range(0, arrays[0].size, exact.CHUNK):
        chunk = slice(start, start + exact.CHUNK)
        cost = arrays[0][chunk].size * _ROUNDING_COST
        limbs: list[Flat] = yield from compute(
            cost, list, map(_limbs_of, [a[chunk] for a in arrays])
        )
        sums = [np.empty_like(limbs[0]) for _ in results]
        yield from add(limbs, Rule.of(SUM), sums)
        for result, total in zip(results, sums, strict=True):
            rows = total.reshape(-1, exact.LIMBS)
            result[chunk] = yield from compute(cost, exact.from_limbs, rows, real)


def _limbs_of(array: Flat) -> Flat:
    return exact.to_limbs(array).reshape(-1)
