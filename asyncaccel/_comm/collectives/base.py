"""What a collective does on each rank, before and after the rendezvous of its process."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..._array import Array
from ..._backend import Backend
from ..._errors import CommError
from ..._native import RequestKind, RequestSpec
from ..._task import Steps, Task, graph, step
from .. import staging
from ..agreement import NUMBERS, Field, Terms, signature_of
from ..endpoint import Endpoint
from ..operation import Communication, Lowered
from ..program import PlanBuilder
from ..ticket import Mismatch, Ticket, dtype_text
from .local_ranks import CollectiveTicket, LocalRanks


class Part:
    """What one rank brings to a rendezvous."""

    __slots__ = ("data", "operation", "rank")

    def __init__(self, operation: Collective, data: Any) -> None:
        self.operation: Any = operation
        self.rank = operation.endpoint.rank
        self.data = data

    def terms(self) -> Terms:
        operation: Collective = self.operation
        return self.rank, operation.call_text(), operation.form(self.data)


class Collective(Communication):
    cancellable = False
    #: Its ranks are compared even on an unchecked Comm, as it sends more than data anyway.
    is_always_compared = False
    #: Its data is a single number, which takes the widest type that any rank has.
    mixes = False

    def __init__(self, endpoint: Endpoint, label: str, root: int | None = None) -> None:
        self.endpoint, self._label, self.root = endpoint, label, root
        if endpoint.local_ranks.needs_side:
            _open_side(endpoint)

    @property
    def label(self) -> str:
        return self._label

    @property
    def guard(self) -> Any:  # type: ignore[override]
        return self.endpoint.member.guard

    @property
    def is_compared(self) -> bool:
        local_ranks = self.endpoint.local_ranks
        is_asked = local_ranks.is_checked or self.is_always_compared or not local_ranks.is_one_each
        return is_asked and self.endpoint.size > 1

    def agrees_by_itself(self, data: Any) -> bool:
        """Whether its rendezvous compares the ranks, with its values in the same messages."""
        return False

    def call_text(self) -> str:
        """The call, as far as all ranks must agree on it."""
        return self._label if self.root is None else f"{self._label}(root={self.root})"

    def form(self, data: Any) -> str | None:
        """What all ranks' data must agree in, such as a shape. None if this rank brings none."""
        return None

    def spec(
        self,
        form: str | None,
        fields: Sequence[Field | None] = (),
        mpi_reduction: tuple[int, int, int] = (0, 0, 0),
        nbytes: int = 0,
    ) -> RequestSpec:
        """The request of a program, for a rank that has its process to itself."""
        endpoint, local_ranks = self.endpoint, self.endpoint.local_ranks
        terms = ((endpoint.rank, self.call_text(), form),)
        return RequestSpec(
            RequestKind.COLLECTIVE,
            local_ranks.native,
            nbytes=nbytes,
            order=endpoint.member.collectives,
            endpoint=endpoint,
            peer_depends_on_it=True,
            signature=signature_of(terms, tuple(fields), mpi_reduction),
            is_checked=local_ranks.is_checked or local_ranks.processes is None,
        )

    @abstractmethod
    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        """Run once for the process, on any rank's operation, and give each local rank's result.

        No result may share memory with the data of a part, which its rank is free to change next.
        """

    def take_tickets(self, task: Task[Any]) -> Sequence[CollectiveTicket]:
        return (CollectiveTicket(self.endpoint, task),)

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        return (yield from self.join_rendezvous(tickets[0], None))

    def join_rendezvous(self, ticket: CollectiveTicket, data: Any) -> Steps[Any]:
        ticket.bring(Part(self, data))
        return (yield from ticket.outcome())

    def root_part(self, parts: list[Part]) -> Part | None:
        return next((part for part in parts if part.rank == self.root), None)

    def waits_for(self, task: Task[Any]) -> str | None:
        position = super().waits_for(task)
        return position and f"{self.call_text()} {position}"

    def explanation(self) -> Callable[[Sequence[Ticket]], str | None]:
        """`waits_for` for a plan, which is cached and so must not keep the operation's arrays."""
        call = self.call_text()
        return lambda pending: f"{call} {pending[0].describe()}" if pending else None


class _OpenSide(Collective):
    """Makes the side communicator of a wrapped one. That takes all ranks, unlike wrapping."""

    is_compared = False

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        assert local_ranks.processes is not None
        try:
            yield from local_ranks.processes.open_side()
        except Mismatch as error:  # no later collective can do without it
            raise CommError(*error.args) from error.__cause__
        return [None]

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        with suppress(CommError):  # it breaks the Comm, whose operations then give the cause
            yield from super().communicate(task, tickets)


def _open_side(endpoint: Endpoint) -> None:
    with graph.lock:
        endpoint.check_usable()
        if endpoint.local_ranks.needs_side:
            endpoint.local_ranks.needs_side = False
            step(_OpenSide(endpoint, "first collective"))


class Barrier(Collective):
    def lower(self) -> Lowered | None:
        if not self.endpoint.local_ranks.is_one_each:
            return None
        plan = PlanBuilder()
        plan.wait_for(plan.begin(self.spec(None)))
        return plan.finish(self, lambda arrays: ((), ()), explain=self.explanation())

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        if local_ranks.mpi_collectives is not None and not local_ranks.is_checked:
            yield from local_ranks.mpi_collectives.barrier()
        return [None] * len(parts)


class ArrayCollective(Collective):
    """Takes an array `x`, if any, and gives one on the same side, or fills `out`.

    `scalar` is the type that `x` had before it became a 0-d array: `object` for one of Python's,
    `np.generic` for NumPy's, and `None` if it was an array all along.
    """

    #: MPI alone touches the data, in a call that CUDA-aware libraries accept device arrays for.
    only_moves = False
    #: A single number of each rank's may be of another type.
    takes_numbers = False

    def __init__(
        self,
        endpoint: Endpoint,
        label: str,
        x: Array | None,
        scalar: type | None,
        out: Array | None,
        root: int | None = None,
    ) -> None:
        super().__init__(endpoint, label, root)
        self.x, self.scalar, self.out = x, scalar, out
        self.mixes = self.takes_numbers and x is not None and not x.ndim and x.dtype in NUMBERS

    @property
    def replayable(self) -> bool:  # type: ignore[override]
        return self.out is not None or not self.has_result

    @property
    def has_result(self) -> bool:
        return True

    @property
    def gpu(self) -> Backend | None:
        """Where the result goes."""
        like = self.x if self.out is None else self.out
        return None if like is None else staging.gpu_of(like)

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return () if self.x is None else (self.x,), () if self.out is None else (self.out,)

    def form(self, data: Any) -> str | None:
        if self.x is None:
            return None
        dtype = dtype_text(self.x.dtype)
        return f"a number ({dtype})" if self.mixes else f"shape {self.x.shape} and dtype {dtype}"

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        data = self.x
        if data is not None:
            data = yield from staging.passable(data, self.passes_device)
        result = yield from self.join_rendezvous(tickets[0], data)
        if result is None:
            return None
        return (yield from self.deliver(result, self.gpu, self.scalar))

    @property
    def passes_device(self) -> bool:
        return self.only_moves and self.endpoint.local_ranks.passes_device

    def result_buffer(
        self, parts: list[Part], shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Array:
        """Where a rendezvous puts a result: a rank's `out` only if no other rank will read it."""
        out, data = self.out, parts[0].data
        if (
            len(parts) == 1
            and out is not None
            and (out.shape, out.dtype) == (shape, dtype)
            and staging.is_passable(out, self.passes_device)
            and (data is None or not staging.may_overlap(out, data))
        ):
            return out
        return staging.buffer(self.gpu, shape, dtype, on_device=self.passes_device)

    def deliver(self, result: Array, gpu: Backend | None, scalar: type | None) -> Steps[Any]:
        """Turn what the rendezvous gave into what the task gives."""
        out = self.out
        if result is out:
            return out
        if out is not None:
            if not result.ndim and out.size == 1:
                result = result.reshape(out.shape)
            check_out(out, result.shape, result.dtype)
        elif scalar is not None and not result.ndim:
            return as_scalar(result, scalar)
        elif gpu is not None:
            out = gpu.empty(staging.side_executor(gpu), result.shape, result.dtype)
        elif len(self.endpoint.local_ranks.rank_map.local) == 1:
            return result
        else:
            out = np.empty(result.shape, result.dtype)
        yield from staging.copy(out, result)
        return out


def as_scalar(array: Array, scalar: type) -> Any:
    return array.item() if scalar is object else array.copy()[()]


def check_out(out: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if out.shape != shape and (shape or out.size != 1):
        raise ValueError(
            f"out= has shape {out.shape}, and the result has shape {shape}; "
            "pass a view of that shape, or leave out= out"
        )
    if out.dtype != dtype:
        raise TypeError(
            f"out= has dtype {out.dtype}, and the result has dtype {dtype}; "
            "collectives do not convert, so give both one dtype"
        )
