"""The collectives that combine the ranks' values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array
from ..._kernel import EXACT_SUM, SUM, Op, exact
from ..._task import Operation, Steps, Task, graph, step
from .. import staging
from ..endpoint import Endpoint
from ..poller import poller
from .base import ArrayCollective, Collective, Part, as_scalar
from .folding import Flat, Rule, fold, fold_prefixes, sum_exactly
from .team import Seat, Team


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
        self, team: Team, arrays: list[Flat], rule: Rule, results: list[Flat]
    ) -> Steps[None]:
        yield from fold(team, arrays, rule, results[0] if results else None, self.root)

    def share_out(self, parts: list[Part], results: list[Array]) -> list[Any]:
        return [results[0] if self.root in (None, part.rank) else None for part in parts]

    def meet(self, team: Team, parts: list[Part]) -> Steps[list[Any]]:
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
            yield from sum_exactly(arrays, flat, lambda *args: self.combine(team, *args))
        else:
            yield from self.combine(team, arrays, Rule.of(self.op), flat)
        return self.share_out(parts, results)

    def deliver(self, result: Array, gpu: Any, scalar: type | None) -> Steps[Any]:
        if self.out is not None and self.out.dtype != result.dtype:  # bools, into bools
            result = yield from staging.compute(result.nbytes, result.astype, self.out.dtype)
        return (yield from super().deliver(result, gpu, scalar))


class AllReduce(Reduce):
    def start(self, task: Task[Any]) -> None:
        """Skips the meeting if that would come down to one MPI call on the caller's arrays."""
        endpoint, posted = self.endpoint, None
        link, seat = endpoint.team.link, self._seat(task)
        if (
            link is not None
            and isinstance(self.x, np.ndarray)
            and endpoint.team.is_free_for(seat.number)
            and not (endpoint.culprit or poller.is_finalised())
        ):
            try:
                posted = link.post_allreduce(self.x, self.out, self.op)
            except Exception as error:
                seat.part, seat.waiter = (), task
                seat.completed(None, error)
                endpoint.team.pass_turn()
                return
        if posted is None:
            super().start(task)
        else:
            poller.watch(posted[0], self.adopt(task, *posted))

    def adopt(self, task: Task[Any], request: Any, source: Array, result: Array) -> _LoneCall:
        """Take over a request that was posted in its turn."""
        seat = self._seat(task)
        seat.part, seat.waiter = (source, result), task
        self.endpoint.team.pass_turn()
        return _LoneCall(seat, result, self.scalar if self.out is None else None)

    def _seat(self, task: Task[Any]) -> Seat:
        return self.endpoint.claims[task][0]  # type: ignore[return-value]


class _LoneCall:
    __slots__ = ("result", "scalar", "seat")

    is_receive = False

    def __init__(self, seat: Seat, result: Array, scalar: type | None) -> None:
        self.seat, self.result, self.scalar = seat, result, scalar

    def completed(self, status: Any, error: Exception | None) -> None:
        seat, result, scalar = self.seat, self.result, self.scalar
        seat.value = result if scalar is None else as_scalar(result, scalar)
        seat.completed(status, error)


class Scan(Reduce):
    def count_results(self, parts: list[Part]) -> int:
        return len(parts)

    def combine(
        self, team: Team, arrays: list[Flat], rule: Rule, results: list[Flat]
    ) -> Steps[None]:
        yield from fold_prefixes(team, arrays, rule, results)

    def share_out(self, parts: list[Part], results: list[Array]) -> list[Any]:
        return results


class MinMaxSum(NamedTuple):
    """The extremes and the sum over all ranks, and the lowest rank that has each extreme."""

    min: Any
    max: Any
    sum: Any
    min_rank: Any
    max_rank: Any


class FindMinMaxSum(ArrayCollective):
    def communicate(self, task: Task[Any], claims: Any) -> Steps[Any]:
        data = yield from staging.passable(self.x, False)
        records = yield from self.attend(claims[0], data)
        values = []
        for name in MinMaxSum._fields:
            field = yield from staging.passable(records[name], False, detach=True)
            values.append((yield from self.deliver(field, self.gpu, self.scalar)))
        return MinMaxSum(*values)

    def meet(self, team: Team, parts: list[Part]) -> Steps[list[Any]]:
        like = parts[0].data
        records: list[Flat] = yield from staging.compute(
            like.nbytes * 5, list, map(_as_records, parts)
        )
        result = np.empty(like.shape, records[0].dtype)
        yield from fold(team, records, Rule(_merge_records), result.reshape(-1))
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


class ReduceAcross(Collective):
    """Runs a kernel's reduction on the queue's lane, and combines its results across ranks."""

    def __init__(
        self, endpoint: Endpoint, local: Operation, ops: tuple[Op, ...], out: Any, target: Array
    ) -> None:
        super().__init__(endpoint, local.label)
        self._local, self._ops, self._out, self._target = local, ops, out, target
        self.on_lane = local.on_lane
        self.replayable = out is not None

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        reads, writes = self._local.accesses()
        return reads, writes if self._out is None else (*writes, self._target)

    def bytes_moved(self, task: Task[Any]) -> int:
        return 0  # its arrays are the kernel's, and stay here

    def recall(self, task: Task[Any]) -> bool:
        """Like any kernel, it can be withdrawn while it waits for its compile or its lane."""
        steps = [each for each in task._predecessors if each._operation is self._local]
        return graph.withdraw(steps, f"{task._describe()} was withdrawn") > 0

    def call_text(self) -> str:
        return f"launch_reduce(op={', '.join(op.name for op in self._ops)})"

    def form(self, data: Any) -> tuple[Any, ...] | None:
        return "a value count of", len(data), ", ".join(value.dtype.name for _, value in data)

    def communicate(self, task: Task[Any], claims: Any) -> Steps[Any]:
        parts = yield step(self._local, task._lane, tuple(graph.issued_predecessors(task)))
        target = self._target
        if target is not None and target.size != len(parts):
            raise ValueError(
                f"the kernel returns {len(parts)} value(s), but out= has {target.size} elements; "
                "pass a view with one element for each value"
            )
        ops = self._ops * len(parts) if len(self._ops) == 1 else self._ops
        values = yield from self.attend(claims[0], list(zip(ops, parts, strict=True)))
        if target is None:
            return tuple(values) if self._local.returns_tuple else values[0]  # type: ignore[attr-defined]
        staged = staging.buffer(staging.gpu_of(target), (target.size,), target.dtype)
        with np.errstate(all="ignore"):
            for place, value in enumerate(values):
                staged[place] = value.astype(target.dtype)
        yield from staging.copy(target, staged.reshape(target.shape))
        return self._out

    def meet(self, team: Team, parts: list[Part]) -> Steps[list[Any]]:
        # Values of one op and dtype travel together.
        batches: dict[tuple[Op, np.dtype[Any]], list[int]] = {}
        for place, (op, value) in enumerate(parts[0].data):
            batches.setdefault((op, value.dtype), []).append(place)
        values: dict[int, Any] = {}
        for (op, _), places in batches.items():
            arrays = [np.array([p.data[place][1] for place in places]).reshape(-1) for p in parts]
            result = np.empty_like(arrays[0])
            yield from fold(team, arrays, Rule.of(SUM if op is EXACT_SUM else op), result)
            if op is EXACT_SUM:
                result = exact.from_limbs(result.reshape(-1, exact.LIMBS), np.float64)
            values.update(zip(places, result, strict=True))
        return [[values[place] for place in sorted(values)]] * len(parts)
