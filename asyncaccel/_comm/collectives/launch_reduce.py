"""What `queue.launch_reduce(comm=)` submits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._array import Array, array_ref, as_array
from ..._backend import Backend
from ..._backend.checks import writable
from ..._backend.lowering import check_reduction_out
from ..._kernel import EXACT_SUM, SUM, Op, exact
from ..._kernel.spec import ReductionLayout, listed
from ..._task import Operation, Steps, Task, Withdrawal, graph, step
from .. import staging
from ..endpoint import Endpoint
from .base import Collective, Part
from .folding import Rule, fold
from .local_ranks import LocalRanks
from .lone import allreduce_alone


class ReduceAcross(Collective):
    """Runs a kernel's reduction on the queue's executor, and combines its results across ranks."""

    def __init__(
        self,
        endpoint: Endpoint,
        backend: Backend,
        local: Operation,
        op: Op | tuple[Op, ...],
        out: Any,
    ) -> None:
        super().__init__(endpoint, local.label)
        self._local, self._ops, self._out = local, listed(op), out
        self._target: Array = None if out is None else _checked_target(backend, op, out)
        self.on_device, self.has_unknown_accesses = local.on_device, local.has_unknown_accesses
        self.follows_all = local.follows_all
        self.replayable = out is not None

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        reads, writes = self._local.accesses()
        return reads, writes if self._out is None else (*writes, self._target)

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

    def form(self, data: Any) -> tuple[Any, ...] | None:
        return "a value count of", len(data), ", ".join(value.dtype.name for _, value in data)

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        facts, target = graph.info(task), self._target
        after = graph.issued_predecessors(task)
        reduction: ReductionLayout
        reduction, parts = yield step(self._local, facts.executor, after, facts.priority)
        if target is not None:
            reduction.check_out_size(target.size)
            reduction.check_out_dtype(self._local.label, target.dtype)
        ops = self._ops * len(parts) if len(self._ops) == 1 else self._ops
        ticket = tickets[0]
        is_one_batch = len(set(ops)) == len({part.dtype for part in parts}) == 1
        if is_one_batch and allreduce_alone(ticket, np.array(parts), None, ops[0]):
            values = yield from ticket.outcome()
            if type(target) is np.ndarray and target.dtype == values.dtype:
                target.flat[:] = values
                return self._out
        else:
            values = yield from self.join_rendezvous(ticket, list(zip(ops, parts, strict=True)))
        if target is None:
            return tuple(values) if reduction.is_tuple else values[0]
        staged = staging.buffer(staging.gpu_of(target), (target.size,), target.dtype)
        with np.errstate(all="ignore"):
            for place, value in enumerate(values):
                staged[place] = value.astype(target.dtype)
        yield from staging.copy(target, staged.reshape(target.shape))
        return self._out

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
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


def _checked_target(backend: Backend, op: Op | tuple[Op, ...], out: Any) -> Array:
    target = writable(as_array(out, "out="))
    gpu = staging.gpu_of(target)
    if gpu is not None and gpu is not backend:
        raise TypeError(
            f"out= is on {gpu.device} and the queue on {backend.device}; allocate it on the queue"
        )
    check_reduction_out(array_ref(target), op)
    return target
