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
from .link import Link
from .team import Team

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
        """Users' functions run off the loop however little they have to do."""
        return size if self.op is None or isinstance(self.op.combine, np.ufunc) else inf

    def is_native(self, link: Link, dtype: np.dtype[Any]) -> bool:
        return (self.op, dtype) in link.native


def fold(
    team: Team, arrays: list[Flat], rule: Rule, result: Flat | None, root: int | None = None
) -> Steps[None]:
    """Combine all ranks' arrays into `result`, which only the process of a `root` needs."""
    own, link = arrays[0], team.link
    if len(arrays) > 1:
        own = yield from compute(rule.cost(own.nbytes * len(arrays)), reduce, rule.combine, arrays)
    process = None if root is None else team.roster.process_of[root]
    if link is None:
        yield from copy(result, own)
    elif rule.op is None or not rule.is_native(link, own.dtype):
        yield from _fold_by_moving(link, own, rule, result, process)
    elif process is None:
        yield from link.reduce("Iallreduce", own, result, rule.op)
    else:
        yield from link.reduce("Ireduce", own, result, rule.op, process)


def _fold_by_moving(
    link: Link, own: Flat, rule: Rule, result: Flat | None, root: int | None
) -> Steps[None]:
    """MPI only moves the data, so that no Python runs inside it and every op means the same."""
    if own.nbytes * link.size <= _FOLD_EVERYWHERE_BYTES:
        rows = np.empty((link.size, own.size), own.dtype)
        yield from link.allgather(as_bytes(own), as_bytes(rows), [own.nbytes] * link.size)
        if result is not None:
            result[...] = yield from compute(rule.cost(rows.nbytes), _fold_rows, rule, rows)
        return
    # Each process folds one stretch of the elements.
    each, extra = divmod(own.size, link.size)
    sizes = [(each + (process < extra)) * own.itemsize for process in range(link.size)]
    rows = np.empty((link.size, sizes[link.here] // own.itemsize), own.dtype)
    received = [sizes[link.here]] * link.size
    yield from link.alltoall(as_bytes(own), sizes, as_bytes(rows), received, sizes[0] * link.size)
    stretch = as_bytes((yield from compute(rule.cost(rows.nbytes), _fold_rows, rule, rows)))
    whole = None if result is None else as_bytes(result)
    if root is None:
        yield from link.allgather(stretch, whole, sizes)
    else:
        yield from link.gather(stretch, whole, sizes, root)


def _fold_rows(rule: Rule, rows: NDArray[Any]) -> Flat:
    while len(rows) > 1:
        paired = len(rows) // 2 * 2
        combined = rule.combine(rows[0:paired:2], rows[1:paired:2])
        rows = np.concatenate((combined, rows[paired:]), dtype=rows.dtype)
    row: Flat = rows[0]
    return row


def fold_prefixes(team: Team, arrays: list[Flat], rule: Rule, results: list[Flat]) -> Steps[None]:
    """Give each local rank the combination of the arrays of the ranks up to itself."""
    like, link, roster = arrays[0], team.link, team.roster
    places: Any = range(len(arrays))
    if link is not None and rule.op and roster.is_in_order and rule.is_native(link, like.dtype):
        total = yield from compute(like.nbytes * (len(arrays) - 1), reduce, rule.combine, arrays)
        below = np.empty_like(like)
        yield from link.reduce("Iexscan", total, below, rule.op)
        if link.here:
            arrays, places = [below, *arrays], range(1, len(arrays) + 1)
    elif link is not None:
        rows = np.empty((roster.size, like.size), like.dtype)
        sizes = [like.nbytes] * roster.size
        yield from team.gather(list(map(as_bytes, arrays)), sizes, as_bytes(rows), None)
        arrays, places = list(rows[: roster.local[-1] + 1]), roster.local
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
