"""Communication that the C runtime runs as one job: plans, and Python's part in their tasks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from .. import _native
from .._array import Array, array_ref
from .._backend import device
from .._errors import DependencyError
from .._native import CpuExecutor, Plan, RequestSpec, StepKind, Work, run_of
from .._task import Operation, Task, Withdrawal, graph
from .._task.progress_thread import progress_thread
from . import staging
from .engines.base import Status
from .operation import Ordered, withdraw_unwanted
from .ticket import Ticket

#: The number of a *base*, which is one of a call's arrays or a buffer, and an offset in bytes.
Address: TypeAlias = tuple[int, int]
#: Given a call's arrays: the views that it reads, and those that it writes.
Accesses: TypeAlias = Callable[[Sequence[Array]], tuple[Sequence[Any], Sequence[Any]]]

#: A copy of up to this many bytes takes less time than waking a worker for it.
_LIGHT_BYTES = 1 << 16


class Step(NamedTuple):
    kind: StepKind
    #: The number of its kernel or request, or the base of its buffer.
    number: int = 0
    subject: Any = None
    addresses: tuple[Address, ...] = ()
    is_heavy: bool = False


class PlanBuilder:
    """Collects steps for one call. They then serve any arrays with the same layouts."""

    def __init__(self, *arrays: Array | None) -> None:
        self._steps: list[Step] = []
        self._arrays = arrays
        #: For each base, an array that shows what the base's offsets count from.
        self._bases = list(arrays)
        self._requests = 0
        self._buffer_returns: list[Step] = []
        self._new_result: tuple[tuple[int, ...], np.dtype[Any]] | None = None

    def new_result(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
        """The base of an array that each call allocates. It must be the first new base."""
        self._new_result = shape, dtype
        self._bases.append(None)
        return len(self._bases) - 1

    def kernel(self) -> int:
        """Run the call's reduction, and give the base of its totals."""
        self._steps.append(Step(StepKind.KERNEL, is_heavy=True))
        self._bases.append(None)
        return len(self._bases) - 1

    def buffer(self, nbytes: int) -> tuple[int, Array]:
        """The base of memory that each run has to itself, and bytes that stand for it here."""
        take = Step(StepKind.TAKE_BUFFER, len(self._bases), _native.Buffers(nbytes))
        self._steps.append(take)
        self._buffer_returns.append(take._replace(kind=StepKind.RETURN_BUFFER))
        self._bases.append(np.empty(nbytes, staging.BYTE))
        return take.number, self._bases[-1]

    def address(self, base: int, view: Array) -> Address:
        return base, array_ref(view).pointer - array_ref(self._bases[base]).pointer

    def copy(self, work: Operation, dst_base: int, src_base: int) -> None:
        assert isinstance(work, Work)
        dst, src, *rows = work.operands()
        addresses = self.address(dst_base, dst), self.address(src_base, src)
        nbytes = dst[:1].nbytes * len(rows[0]) if rows else dst.nbytes
        step = Step(StepKind.COPY_STEP, 0, _native.Copy(work), addresses, nbytes > _LIGHT_BYTES)
        self._steps.append(step)

    def set_aside(self, base: int) -> Address:
        """Copy one of the call's arrays, which is contiguous, to where nothing overwrites it."""
        data = staging.as_bytes(self._bases[base])
        aside, memory = self.buffer(data.nbytes)
        self.copy(device("cpu")._backend.copy(memory, data), aside, base)
        return aside, 0

    def begin(self, spec: RequestSpec, *addresses: Address) -> int:
        self._steps.append(Step(StepKind.BEGIN, self._requests, spec, addresses))
        self._requests += 1
        return self._requests - 1

    def wait_for(self, *requests: int) -> None:
        self._steps += (Step(StepKind.AWAIT, number) for number in requests)

    def finish(
        self, like: Operation, accesses: Accesses, **options: Any
    ) -> tuple[Plan, tuple[Array | None, ...]]:
        """The plan that does what the operation `like` would, and this call's arrays."""
        plan = Plan(
            like.label,
            self._steps + self._buffer_returns,
            len(self._bases),
            accesses,
            _side_executor(),
            new_result=self._new_result,
            guard=like.guard,
            is_message=like.is_message,
            cancellable=like.cancellable,
            replayable=like.replayable,
            **options,
        )
        return plan, self._arrays


def _side_executor() -> CpuExecutor:
    return cast(CpuExecutor, staging.side_executor(device("cpu")._backend))


class Program(Ordered, _native.Program):
    """An operation for a plan and the arrays of one call."""

    __slots__ = ()

    @property
    def cancellable(self) -> bool:  # type: ignore[override]
        return self.plan.cancellable

    @property
    def replayable(self) -> bool:  # type: ignore[override]
        return self.plan.replayable

    @property
    def guard(self) -> Any:  # type: ignore[override]
        return self.plan.guard

    @property
    def timeout(self) -> float | None:  # type: ignore[override]
        return self.plan.timeout

    @property
    def endpoint(self) -> Any:  # type: ignore[override]
        return self.plan.endpoints[0]

    def tickets_of(self, task: Task[Any]) -> Sequence[Ticket]:
        return [ticket for each in self.plan.endpoints for ticket in each.tickets.get(task, ())]

    def as_program(self) -> Program | None:
        return self if self.timeout is None else None

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        reads, writes = map(list, self.plan.accesses(self.bases))
        for kernel in self.kernels:
            kernel_reads, kernel_writes = kernel.accesses()
            reads, writes = [*reads, *kernel_reads], [*writes, *kernel_writes]
        return reads, writes

    def bytes_moved(self, task: Task[Any]) -> int:
        if self.label == "recv":
            return int(graph.info(task).value.count * self.bases[0].itemsize)
        return self.plan.bytes_moved

    def watch_deadline(self, task: Task[Any]) -> None:
        assert self.timeout is not None
        watch_deadline(self.tickets_of(task)[0], self.timeout)

    def waits_for(self, task: Task[Any]) -> str | None:
        pending = [ticket for ticket in self.tickets_of(task) if not ticket.ended]
        return self.plan.explain(pending) if self.plan.explain else super().waits_for(task)

    def withdraw(self, task: Task[Any], reason: str, abandon: bool) -> Withdrawal:
        if (run := run_of(task)) is None:
            return Withdrawal.TOO_LATE
        if run.only_sends and not graph.info(task).is_resolved:
            return Withdrawal.PARTLY
        if abandon:
            is_withdrawn = run.stop()
        else:
            is_lone = self.cancellable and len(run.requests) == 1
            is_withdrawn = run.withdraw_job() or (is_lone and run.requests[0].try_withdraw())
        return Withdrawal.PARTLY if is_withdrawn else Withdrawal.TOO_LATE

    def lost_last_waiter(self, task: Task[Any]) -> None:
        """Withdraw a receive. The peer counts on the send of a `sendrecv`, so that goes on."""
        run = run_of(task)
        if run is None or not self.cancellable or not run.requests[0].is_receive:
            return
        if len(run.requests) > 1:
            if not run.requests[0].try_withdraw():
                return
            run.only_sends = True
            if graph.info(task).state == graph.State.HELD:
                self._leave_send_to_heir(task, run)
        withdraw_unwanted(task)

    def _leave_send_to_heir(self, task: Task[Any], run: _native.Run) -> None:
        """A withdrawn task never starts, so another takes its run."""
        facts = graph.info(task)
        heir = graph.new_task(_Heir(self, run), facts.group, facts.executor)
        graph.replace_with(task, heir)

    def failed(self, task: Task[Any], error: BaseException) -> None:
        for ticket in self.tickets_of(task):
            if ticket.peer_depends_on_it and not ticket.is_in_step:
                ticket.endpoint.member.break_off(task, "failed", error)

    def ended_early(self, task: Task[Any]) -> None:
        tickets, facts = self.tickets_of(task), graph.info(task)
        fate = "was skipped" if isinstance(facts.value, DependencyError) else "was withdrawn"
        for ticket in tickets:
            if ticket.peer_depends_on_it and not ticket.is_in_step:
                cause = facts.failure.error if facts.failure else None
                ticket.endpoint.member.break_off(task, fate, cause)
        for ticket in tickets:
            ticket.owner_ended()
        if tickets and (run := run_of(task)) is not None:
            run.retire(task)


class _Heir(Ordered, Operation):
    """Goes on with the run of a `sendrecv` whose receive was withdrawn before it started."""

    label = "send"
    on_device = external = is_communication = True

    def __init__(self, program: Program, run: _native.Run) -> None:
        self._program, self._run, self.endpoint = program, run, program.endpoint

    def submitted(self, task: Task[Any]) -> None:
        self._run.pass_to(task)

    def start(self, task: Task[Any]) -> None:
        self._program.start(task)

    def withdraw(self, task: Task[Any], reason: str, abandon: bool) -> Withdrawal:
        is_withdrawn = self._run.stop() if abandon else self._run.withdraw_job()
        return Withdrawal.PARTLY if is_withdrawn else Withdrawal.TOO_LATE

    def failed(self, task: Task[Any], error: BaseException) -> None:
        self._program.failed(task, error)

    def ended_early(self, task: Task[Any]) -> None:
        self._program.ended_early(task)


_native.configure_programs(Program, Ticket, Status)


def watch_deadline(ticket: Ticket, timeout: float) -> None:
    progress_thread.checks[_Deadline(ticket, timeout)] = None


class _Deadline:
    """A check for the progress thread. A closure would refer to itself, and so keep the buffer."""

    def __init__(self, ticket: Ticket, timeout: float) -> None:
        self._ticket, self._timeout = ticket, timeout

    def __call__(self) -> None:
        ticket = self._ticket
        if ticket.ended or graph.info(ticket.owner).is_resolved:
            del progress_thread.checks[self]
        elif ticket.has_begun and monotonic() >= ticket.begun_at + self._timeout:
            message = f"no message for {ticket.describe()} came within {self._timeout} s"
            ticket.withdraw_with_error(TimeoutError(message))


class Linked:
    """The kernels and programs of a recording as one plan, which runs any number of passes."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._steps: list[Step] = []
        self._bases: list[Array | None] = []
        self._kernels: list[Work] = []
        self._requests = 0
        #: For each step, the position of the recorded call that it is part of.
        self.positions: list[int] = []
        #: The steps from the first wait on, of each call that is under way.
        self._rest: dict[int, list[Step]] = {}
        self._collectives: dict[int, object] = {}
        self._plan: Plan

    @classmethod
    def of(
        cls, label: str, operations: Sequence[Operation], earlier: Sequence[Iterable[int]]
    ) -> Linked | None:
        """Join the calls; None if running them in order on one thread would add a wait.

        For example, kernel A follows a receive, and a later send does not. One thread would hold
        that send until the receive had ended, and the peer may be waiting for it first.
        """
        linked, ancestors, awaited = cls(label), [], 0
        for position, operation in enumerate(operations):
            ancestors.append(0)
            for other in earlier[position]:
                ancestors[position] |= ancestors[other] | 1 << other
            for other in [other for other in linked._rest if ancestors[position] >> other & 1]:
                linked._add(other, linked._rest.pop(other))
                awaited |= 1 << other
            if awaited & ~ancestors[position] or not linked._begin(position, operation):
                return None
        for position, steps in linked._rest.items():
            linked._add(position, steps)
        linked._plan = Plan(
            label, linked._steps, len(linked._bases), lambda _: ((), ()), _side_executor()
        )
        return linked

    def _add(self, position: int, steps: list[Step]) -> None:
        self._steps += steps
        self.positions += [position] * len(steps)

    def _begin(self, position: int, operation: Operation) -> bool:
        if isinstance(operation, Work):
            self._add(position, [Step(StepKind.KERNEL, len(self._kernels), is_heavy=True)])
            self._kernels.append(operation)
            return True
        assert isinstance(operation, Program)
        plan = operation.plan
        if plan.specs[0].kind == _native.RequestKind.COLLECTIVE:
            # The passes between the first and the last have no tickets to keep collectives apart.
            order = self._collectives[position] = plan.specs[0].order
            if any(self._collectives.get(other) is order for other in self._rest):
                return False
        steps = [self._shifted(step) for step in plan.steps]
        first_wait = [step.kind for step in steps].index(StepKind.AWAIT)
        self._add(position, steps[:first_wait])
        self._rest[position] = steps[first_wait:]
        self._bases += operation.bases + [None] * (plan.base_count - len(operation.bases))
        self._kernels += operation.kernels
        self._requests += len(plan.specs)
        return True

    def _shifted(self, step: Step) -> Step:
        bases = len(self._bases)
        if step.kind in (StepKind.BEGIN, StepKind.AWAIT):
            first = self._requests
        else:
            first = len(self._kernels) if step.kind == StepKind.KERNEL else bases
        addresses = tuple((base + bases, offset) for base, offset in step.addresses)
        return step._replace(number=step.number + first, addresses=addresses)

    def repeated(self, passes: int) -> Operation:
        return self._plan.repeat(self._bases, tuple(self._kernels), passes)

    def place_of(self, task: Task[Any]) -> tuple[int, int] | None:
        """The recorded call that a run is at, or has failed at; and how many passes came before."""
        if (run := run_of(task)) is None:
            return None
        return self.positions[run.position[1]], run.position[0]
