"""The collectives that combine the ranks' values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ..._array import Array
from ..._kernel import EXACT_SUM, Op
from ..._task import Steps
from .. import library, staging
from ..agreement import Field, as_number, field, fit
from ..endpoint import Endpoint
from ..operation import Lowered
from ..program import PlanBuilder
from .base import ArrayCollective, Part, as_scalar
from .folding import Flat, Rule, fold, fold_prefixes, sum_exactly
from .local_ranks import LocalRanks


def reduced_dtype(op: Op, dtype: np.dtype[Any], out: Array | None) -> np.dtype[Any]:
    """Reductions keep their dtype, so that `out` may be `x`. Bools are counted if `out` allows."""
    if dtype.kind == "b" and (out is None or out.dtype.kind != "b"):
        return op.result_dtype(dtype)
    return dtype


class Reduce(ArrayCollective):
    """To `root`, or to all if that is `None`."""

    takes_numbers = True

    def __init__(
        self,
        endpoint: Endpoint,
        label: str,
        x: Array,
        scalar: type | None,
        out: Array | None,
        op: Op,
        root: int | None = None,
    ) -> None:
        super().__init__(endpoint, label, x, scalar, out, root)
        self.op = op

    @property
    def has_result(self) -> bool:
        return self.root in (None, self.endpoint.rank)

    def call_text(self) -> str:
        root = "" if self.root is None else f", root={self.root}"
        return f"{self._label}(op={self.op.name}{root})"

    def count_results(self, parts: list[Part]) -> int:
        return int(self.root is None or self.root_part(parts) is not None)

    def combine(
        self, local_ranks: LocalRanks, arrays: list[Flat], rule: Rule, results: list[Flat]
    ) -> Steps[None]:
        yield from fold(local_ranks, arrays, rule, results[0] if results else None, self.root)

    def share_out(self, parts: list[Part], results: list[Array]) -> list[Any]:
        return [results[0] if self.root in (None, part.rank) else None for part in parts]

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        like = parts[0].data
        dtype = reduced_dtype(self.op, like.dtype, None)
        arrays = [part.data.reshape(-1) for part in parts]
        if dtype != like.dtype:
            converted = (array.astype(dtype) for array in tuple(arrays))
            arrays = yield from staging.compute(like.size * dtype.itemsize, list, converted)
        results = [
            self.result_buffer(parts, like.shape, dtype) for _ in range(self.count_results(parts))
        ]
        flat = [result.reshape(-1) for result in results]
        if self.op is EXACT_SUM:
            yield from sum_exactly(arrays, flat, lambda *args: self.combine(local_ranks, *args))
        else:
            yield from self.combine(local_ranks, arrays, Rule.of(self.op), flat)
        return self.share_out(parts, results)

    def deliver(self, result: Array, gpu: Any, scalar: type | None) -> Steps[Any]:
        if self.out is not None and self.out.dtype != result.dtype:  # bools, into bools
            result = yield from staging.compute(result.nbytes, result.astype, self.out.dtype)
        return (yield from super().deliver(result, gpu, scalar))


class AllReduce(Reduce):
    def _fields(self, target: np.dtype[Any] | None = None) -> list[Field | None] | None:
        """How to reduce its values in the packets that compare the ranks, if they can be.

        All ranks must choose alike, so only the op, dtype and size count, not where `x` lies.
        """
        local_ranks, x = self.endpoint.local_ranks, self.x
        if not (local_ranks.is_one_each and local_ranks.is_checked):
            return None
        assert x is not None
        target = reduced_dtype(self.op, x.dtype, None) if target is None else target
        fields = [field(self.op, x.dtype, None if self.mixes else target, x.size)]
        return fields if fit(fields) else None

    def agrees_by_itself(self, data: Any) -> bool:
        return self._fields() is not None

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        if (fields := self._fields()) is None:
            return (yield from super().rendezvous(local_ranks, parts))
        data = parts[0].data
        if self.mixes:
            yield from local_ranks.agree(parts, fields, data, raw := np.empty(2, np.int64))
            return [np.array(as_number(self.op, raw))]
        result = staging.buffer(self.gpu, data.shape, reduced_dtype(self.op, data.dtype, None))
        yield from local_ranks.agree(parts, fields, data, result)
        return [result]

    def lower(self) -> Lowered | None:
        x, out, op, local_ranks = self.x, self.out, self.op, self.endpoint.local_ranks
        assert x is not None
        arrays = [x] if out is None else [x, out]
        if not local_ranks.is_one_each or not all(staging.is_passable(a, False) for a in arrays):
            return None
        plan, dtype = PlanBuilder(x, out), reduced_dtype(op, x.dtype, out)
        fields, decode, source = self._fields(dtype), None, (0, 0)
        if fields and self.mixes:
            if out is not None or self.scalar is None:
                return None
            result = plan.new_result((2,), np.dtype(np.int64))
            decode = partial(as_number if self.scalar is object else _as_numpy_number, op)
        else:
            result = plan.new_result(x.shape, dtype) if out is None else 1
            decode = None if self.scalar is None else partial(as_scalar, scalar=self.scalar)
        if fields:
            spec = self.spec(self.form(x), fields)
        elif reduction := mpi_reduction(local_ranks, op, x.dtype, x.size):
            if out is not None and staging.may_overlap(x, out):
                # MPI_IN_PLACE would save the copy, but only if `out` were `x` on every rank.
                source = plan.set_aside(0)
            spec = self.spec(self.form(x), (), reduction, x.nbytes)
        else:
            return None
        plan.wait_for(plan.begin(spec, source, (result, 0)))
        return plan.finish(
            self,
            (lambda arrays: (arrays[:1], arrays[1:2])) if out is not None else _reads_the_first,
            decode=decode,
            bytes_moved=x.nbytes,
            explain=self.explanation(),
        )


def _reads_the_first(arrays: Sequence[Array]) -> tuple[Sequence[Any], Sequence[Any]]:
    return arrays[:1], ()


def _as_numpy_number(op: Op, raw: Array) -> Any:
    return np.array(as_number(op, raw))[()]


def mpi_reduction(
    local_ranks: LocalRanks, op: Op, dtype: np.dtype[Any], count: int
) -> tuple[int, int, int] | None:
    """The count and the handles of MPI's allreduce, if `fold` would come down to one call of it."""
    mpi_collectives = local_ranks.mpi_collectives
    native = mpi_collectives and mpi_collectives.native.get((op, dtype))
    if not native or not 0 < count * dtype.itemsize <= library.MAX_COUNT:
        return None
    return count, native[0].handle, native[1].handle


class Scan(Reduce):
    def count_results(self, parts: list[Part]) -> int:
        return len(parts)

    def combine(
        self, local_ranks: LocalRanks, arrays: list[Flat], rule: Rule, results: list[Flat]
    ) -> Steps[None]:
        yield from fold_prefixes(local_ranks, arrays, rule, results)

    def share_out(self, parts: list[Part], results: list[Array]) -> list[Any]:
        return results
