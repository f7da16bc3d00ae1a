"""What `queue.launch_reduce(comm=)` submits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from ..._array import Array, array_ref, as_array
from ..._backend import Backend
from ..._backend.checks import writable
from ..._backend.lowering import check_reduction_out
from ..._kernel import EXACT_SUM, SUM, Op, exact
from ..._kernel.ops import listed
from ..._kernel.spec import ReductionLayout
from ..._native import Work
from ..._queue import BaseQueue
from ..._task import Operation, Steps, Task, Withdrawal, graph, step
from .. import staging
from ..agreement import Field, field, fit
from ..endpoint import Endpoint
from ..operation import Lowered
from ..program import PlanBuilder
from .base import Collective, Part
from .folding import Rule, fold
from .local_ranks import LocalRanks
from .reductions import mpi_reduction


class ReduceAcross(Collective):
    """Runs a kernel's reduction on the queue's executor, and combines its results across ranks."""

    def __init__(
        self,
        endpoint: Endpoint,
        queue: BaseQueue,
        local: Operation,
        op: Op | tuple[Op, ...],
        out: Any,
    ) -> None:
        super().__init__(endpoint, local.label)
        self._local, self._ops, self._out = local, listed(op), out
        self._target: Array = None if out is None else _checked_target(queue._backend, op, out)
        self.on_device, self.has_unknown_accesses = local.on_device, local.has_unknown_accesses
        self.follows_all, self.prerequisites = local.follows_all, local.prerequisites
        self.replayable = out is not None

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        reads, writes = self._local.accesses()
        return reads, writes if self._out is None else (*writes, self._target)

    def evident_writes(self) -> Sequence[Any]:
        return (*self._local.evident_writes(), *self.result_arrays())

    def result_arrays(self) -> Sequence[Any]:
        return () if self._out is None else (self._target,)

    def bytes_moved(self, task: Task[Any]) -> int:
        return 0  # its arrays are the kernel's, and stay here

    def operands(self) -> Sequence[Any]:
        return (*self._local.operands(), *(() if self._out is None else (self._target,)))

    def withdraw(self, task: Task[Any], reason: str, abandon: bool) -> Withdrawal:
        """Like any kernel, it can be withdrawn while it waits for its compile or its device."""
        steps = graph.info(task).predecessors
        local = [each for each in steps if graph.info(each).operation is self._local]
        if graph.withdraw(local, f"{graph.describe(task)} was withdrawn"):
            return Withdrawal.WHOLLY
        return super().withdraw(task, reason, abandon)

    def call_text(self) -> str:
        return f"launch_reduce(op={', '.join(op.name for op in self._ops)})"

    def form(self, data: Any) -> str | None:
        return f"values of {', '.join(value.dtype.name for _, value in data)}"

    def _fields(self, sources: np.dtype[Any], data: Any) -> list[Field | None] | None:
        """How to reduce its values in the packets that compare the ranks, if they can be."""
        local_ranks = self.endpoint.local_ranks
        if not (local_ranks.is_one_each and local_ranks.is_checked):
            return None
        starts = accumulate((value.dtype.itemsize for _, value in data), initial=0)
        fields = [
            field(op, sources[place], value.dtype, 1, _offset(sources, place), start)
            for (place, (op, value)), start in zip(enumerate(data), starts, strict=False)
        ]
        return fields if fit(fields) else None

    def agrees_by_itself(self, data: Any) -> bool:
        return self._fields(_record_of(data), data) is not None

    def lower(self) -> Lowered | None:
        local, target, local_ranks = self._local, self._target, self.endpoint.local_ranks
        if not isinstance(local, Work) or not local_ranks.is_one_each:
            return None
        if (reduction := local.template.reduction) is None:  # it is still being compiled
            return None
        data = [
            (op, np.empty((), t)) for op, t in zip(reduction.ops, reduction.dtypes, strict=True)
        ]
        if target is not None and not _holds_as_they_are(target, reduction):
            return None
        plan = PlanBuilder(target)
        result = plan.new_result((1,), _record_of(data)) if target is None else 0
        if fields := self._fields(reduction.record, data):
            spec = self.spec(self.form(data), fields)
        else:
            is_one_batch = reduction.is_final and len(set(reduction.ops)) == 1
            is_one_batch = is_one_batch and len(set(reduction.dtypes)) == 1
            call = mpi_reduction(local_ranks, reduction.ops[0], reduction.dtypes[0], len(data))
            if not (is_one_batch and call):
                return None
            spec = self.spec(self.form(data), (), call)
        plan.wait_for(plan.begin(spec, (plan.kernel(), 0), (result, 0)))
        return plan.finish(
            self,
            (lambda arrays: ((), ())) if target is None else (lambda arrays: ((), arrays[:1])),
            decode=partial(_values_of, reduction.is_tuple),
            explain=self.explanation(),
        )

    def as_program(self) -> Operation | None:
        if (kernel := self._local.as_work()) is None or (lowered := self.lower()) is None:
            return None
        return lowered[0].bind(lowered[1], self._out, kernel)

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        facts, target = graph.info(task), self._target
        after = graph.issued_predecessors(task)
        reduction: ReductionLayout
        reduction, parts = yield step(self._local, facts.executor, after, facts.priority)
        if target is not None:
            reduction.check_out_size(target.size)
            reduction.check_out_dtype(self._local.label, target.dtype)
        data = list(zip(reduction.ops, parts, strict=True))
        values = yield from self.join_rendezvous(tickets[0], data)
        if target is None:
            return tuple(values) if reduction.is_tuple else values[0]
        staged = staging.buffer(staging.gpu_of(target), (target.size,), target.dtype)
        with np.errstate(all="ignore"):
            for place, value in enumerate(values):
                staged[place] = value.astype(target.dtype)
        yield from staging.copy(target, staged.reshape(target.shape))
        return self._out

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        data = parts[0].data
        if fields := self._fields(record := _record_of(data), data):
            own, totals = np.array([tuple(value for _, value in data)], record), np.empty(1, record)
            yield from local_ranks.agree(parts, fields, own, totals)
            return [list(totals[0])]
        # Values of one op and dtype travel together.
        batches: dict[tuple[Op, np.dtype[Any]], list[int]] = {}
        for place, (op, value) in enumerate(parts[0].data):
            batches.setdefault((op, value.dtype), []).append(place)
        values: dict[int, Any] = {}
        for (op, _), places in batches.items():
            arrays = [np.array([p.data[place][1] for place in places]).reshape(-1) for p in parts]
            result = np.empty_like(arrays[0])
            yield from fold(local_ranks, arrays, Rule.of(SUM if op is EXACT_SUM else op), result)
            if op is EXACT_SUM:
                result = exact.from_limbs(result.reshape(-1, exact.LIMBS), np.float64)
            values.update(zip(places, result, strict=True))
        return [[values[place] for place in sorted(values)]] * len(parts)


def _record_of(data: Any) -> np.dtype[Any]:
    return np.dtype([("", value.dtype) for _, value in data])


def _offset(record: np.dtype[Any], place: int) -> int:
    assert record.fields is not None
    assert record.names is not None
    return int(record.fields[record.names[place]][1])


def _holds_as_they_are(target: Array, reduction: ReductionLayout) -> bool:
    is_alike = all(dtype == target.dtype for dtype in reduction.dtypes)
    return is_alike and target.size == len(reduction.dtypes) and staging.is_passable(target, False)


def _values_of(is_tuple: bool, totals: Array) -> Any:
    return tuple(totals[0]) if is_tuple else totals[0][0]


def _checked_target(backend: Backend, op: Op | tuple[Op, ...], out: Any) -> Array:
    target = writable(as_array(out, "out="))
    gpu = staging.gpu_of(target)
    if gpu is not None and gpu is not backend:
        raise TypeError(
            f"out= is on {gpu.device} and the queue on {backend.device}; allocate it on the queue"
        )
    if gpu is None:
        backend.for_kernel(array_ref(target), None)  # as on one rank, where the kernel writes it
    check_reduction_out(array_ref(target), op)
    return target
