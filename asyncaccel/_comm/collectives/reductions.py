"""The collectives that combine the ranks' values."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._array import Array
from ..._kernel import EXACT_SUM, Op
from ..._task import Steps, Task
from .. import staging
from ..endpoint import Endpoint
from .base import ArrayCollective, Part
from .folding import Flat, Rule, fold, fold_prefixes, sum_exactly
from .local_ranks import CollectiveTicket, LocalRanks
from .lone import LoneCall, allreduce_alone


def reduced_dtype(op: Op, dtype: np.dtype[Any], out: Array | None) -> np.dtype[Any]:
    """Reductions keep their dtype, so that `out` may be `x`. Bools are counted if `out` allows."""
    if dtype.kind == "b" and (out is None or out.dtype.kind != "b"):
        return op.result_dtype(dtype)
    return dtype


class Reduce(ArrayCollective):
    """To `root`, or to all if that is `None`."""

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
        self.endpoint, self._label, self.root = endpoint, label, root
        self.x, self.scalar, self.out, self.op = x, scalar, out, op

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
    def start(self, task: Task[Any]) -> None:
        ticket = self._ticket(task)
        ticket.waiter = task
        if not allreduce_alone(ticket, self.x, self.out, self.op, self._result_scalar):
            ticket.waiter = None
            super().start(task)

    def adopt(self, task: Task[Any], request: Any, source: Array, result: Array) -> LoneCall:
        """Take over a request that was posted in its turn."""
        ticket = self._ticket(task)
        ticket.waiter = task
        return LoneCall(ticket, source, result, self._result_scalar)

    @property
    def _result_scalar(self) -> type | None:
        return self.scalar if self.out is None else None

    def _ticket(self, task: Task[Any]) -> CollectiveTicket:
        return self.endpoint.tickets[task][0]  # type: ignore[return-value]


class Scan(Reduce):
    def count_results(self, parts: list[Part]) -> int:
        return len(parts)

    def combine(
        self, local_ranks: LocalRanks, arrays: list[Flat], rule: Rule, results: list[Flat]
    ) -> Steps[None]:
        yield from fold_prefixes(local_ranks, arrays, rule, results)

    def share_out(self, parts: list[Part], results: list[Array]) -> list[Any]:
        return results
