"""The collectives that move rows of arrays without looking at them."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._array import Array
from ..._backend import Backend
from ..._errors import CommError
from ..._task import Steps, Task, graph
from .. import staging
from ..endpoint import Endpoint
from ..staging import as_bytes
from ..ticket import dtype_text
from .base import ArrayCollective, Part
from .hierarchical import cut
from .local_ranks import LocalRanks

#: A broadcast of up to this size goes in the packet that tells the others its shape and dtype.
_INLINE_BCAST_BYTES = 256


def _row_bytes(array: Array) -> int:
    return int(prod(array.shape[1:]) * array.itemsize)


def _portable(dtype: np.dtype[Any]) -> Any:
    """What makes the dtype again. A string pickles many times faster than a dtype."""
    return dtype.str if dtype.isbuiltin == 1 else dtype


class _FromRoot(NamedTuple):
    """A result, and what the root passed, for ranks that passed nothing themselves."""

    array: Array
    was_on_device: bool
    scalar: type | None


class _Rooted(ArrayCollective):
    """A collective in which only the root needs to know what the data is like."""

    def agrees_by_itself(self, data: Any) -> bool:
        return True

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        data = None
        if self.endpoint.rank == self.root:
            data = yield from staging.passable(self.x, self.keeps_on_device(self.x))
        result, was_on_device, scalar = yield from self.join_rendezvous(tickets[0], data)
        self.check_result(result)
        gpu = self.gpu
        if was_on_device and self.x is None and self.out is None:
            gpu = self._gpu_for(task)
        return (yield from self.deliver(result, gpu, scalar))

    def keeps_on_device(self, x: Array) -> bool:
        return False

    def check_result(self, result: Array) -> None:
        """Raise if this rank expected something else."""

    def _gpu_for(self, task: Task[Any]) -> Backend | None:
        executor = graph.info(task).executor
        backend: Backend = (
            executor.backend if executor else self.endpoint.rank_state.device()._backend
        )
        return None if backend.is_host else backend

    def origin(self) -> tuple[bool, type | None]:
        return not isinstance(self.x, np.ndarray), self.scalar


class Broadcast(_Rooted):
    only_moves = True

    def form(self, data: Any) -> str | None:
        is_placeholder = self.scalar is not None and self.endpoint.rank != self.root
        return None if is_placeholder else super().form(data)

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        reads, writes = super().accesses()
        if self.endpoint.rank != self.root:
            return (), writes
        return reads, () if self.out is self.x else writes

    def keeps_on_device(self, x: Array) -> bool:
        return self.passes_device and x.nbytes > _INLINE_BCAST_BYTES

    def check_result(self, result: Array) -> None:
        out: Array = self.out
        is_in_place = out is self.x and self.x is not None
        if is_in_place and (out.shape != result.shape or out.dtype != result.dtype):
            raise CommError(
                f"rank {self.root} broadcast shape {result.shape} of {result.dtype}, but rank "
                f"{self.endpoint.rank} passed shape {out.shape} of {out.dtype}; "
                "pass a like array on every rank, or None to get a new one"
            )

    def deliver(self, result: Array, gpu: Backend | None, scalar: type | None) -> Steps[Any]:
        if self.endpoint.rank == self.root and self.out is self.x:
            return self.x
        return (yield from super().deliver(result, gpu, scalar))

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        assert self.root is not None
        source, note = self.root_part(parts), None
        if source is not None:
            data = source.data
            inline = data.tobytes() if data.nbytes <= _INLINE_BCAST_BYTES else None
            note = (data.shape, _portable(data.dtype), inline, *source.operation.origin())
        shape, dtype, inline, *origin = yield from local_ranks.announce_note(parts, note)
        dtype = np.dtype(dtype)
        if inline is not None:
            result = np.ndarray(shape, dtype, bytearray(inline))
        else:
            if source is None:
                result = self.result_buffer(parts, shape, dtype)
            elif len(parts) == 1:
                result = source.data  # only the root itself reads it
            else:
                result = yield from staging.passable(source.data, False, detach=True)
            if local_ranks.mpi_collectives is not None:
                yield from local_ranks.mpi_collectives.bcast(
                    as_bytes(result), local_ranks.rank_map.process_of[self.root]
                )
        return [_FromRoot(result, *origin)] * len(parts)


class Scatter(_Rooted):
    """`counts` are the root's rows for each rank."""

    def __init__(
        self,
        endpoint: Endpoint,
        label: str,
        x: Array | None,
        out: Array | None,
        root: int,
        counts: Sequence[int] | None,
    ) -> None:
        super().__init__(endpoint, label, x, None, out, root)
        self.counts = counts

    @property
    def replayable(self) -> bool:  # type: ignore[override]
        return self.label == "scatter" and self.out is not None

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        assert self.root is not None
        source, note, whole = self.root_part(parts), None, None
        if source is not None:
            data, operation = source.data, source.operation
            counts = operation.counts or len(data) // local_ranks.rank_map.size
            note = (counts, data.shape[1:], _portable(data.dtype), *operation.origin())
            whole = as_bytes(data)
        counts, row_shape, dtype, *origin = yield from local_ranks.announce_note(parts, note)
        counts = [counts] * local_ranks.rank_map.size if isinstance(counts, int) else counts
        local_counts = [counts[part.rank] for part in parts]
        own = self.result_buffer(parts, (sum(local_counts), *row_shape), np.dtype(dtype))
        sizes = [count * _row_bytes(own) for count in counts]
        yield from local_ranks.scatter(whole, sizes, as_bytes(own), self.root)
        shares = cut(own, local_counts) if len(parts) > 1 else [own]
        return [_FromRoot(share, *origin) for share in shares]


class Gather(ArrayCollective):
    """To `root`, or to all if that is `None`."""

    takes_numbers = True

    @property
    def only_moves(self) -> bool:  # type: ignore[override]
        return self.root is None and self.scalar is None

    @property
    def has_result(self) -> bool:
        return self.root in (None, self.endpoint.rank)

    def count_rows(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[int]]:
        yield from ()
        data = parts[0].data
        return [len(data) if data.ndim else 1] * local_ranks.rank_map.size

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        counts = yield from self.count_rows(local_ranks, parts)
        like, result = parts[0].data, None
        if self.root is None or self.root_part(parts):
            result = self.result_buffer(parts, (sum(counts), *like.shape[1:]), like.dtype)
        blocks = [as_bytes(part.data) for part in parts]
        sizes = [count * _row_bytes(like) for count in counts]
        yield from local_ranks.gather(
            blocks, sizes, None if result is None else as_bytes(result), self.root
        )
        return [result if self.root in (None, part.rank) else None for part in parts]


class _Uneven(ArrayCollective):
    """The ranks' numbers of rows may differ. They tell each other."""

    replayable = False
    is_always_compared = True
    takes_numbers = False

    def form(self, data: Any) -> str | None:
        return f"rows of shape {data.shape[1:]} and dtype {dtype_text(data.dtype)}"


class UnevenGather(_Uneven, Gather):
    def count_rows(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[int]]:
        own = [(len(part.data) if part.data.ndim else 1,) for part in parts]
        return list((yield from local_ranks.gather_numbers(own))[:, 0].tolist())


class AllToAll(ArrayCollective):
    only_moves = True

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        like = parts[0].data
        results = [self.result_buffer(parts, like.shape, like.dtype) for _ in parts]
        yield from local_ranks.alltoall_evenly([part.data for part in parts], results)
        return results


class UnevenAllToAll(_Uneven):
    only_moves = True

    def __init__(
        self, endpoint: Endpoint, x: Array, out: Array | None, counts: Sequence[int]
    ) -> None:
        super().__init__(endpoint, "alltoallv", x, None, out)
        self.counts = counts

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        like = parts[0].data
        shares = yield from Shares.told(local_ranks, [part.operation.counts for part in parts])
        shapes = [(rows, *like.shape[1:]) for rows in shares.totals]
        results = [self.result_buffer(parts, shape, like.dtype) for shape in shapes]
        yield from shares.move([part.data for part in parts], results)
        return results


class Shares(NamedTuple):
    """How many rows each local rank sends to each rank, and receives from each."""

    local_ranks: LocalRanks
    sent: NDArray[np.int64]
    received: NDArray[np.int64]
    #: No rank sends or receives more in all. Ranks agree on it, as it decides which MPI call fits.
    bound: int

    @classmethod
    def told(cls, local_ranks: LocalRanks, counts: Sequence[Sequence[int]]) -> Steps[Shares]:
        """Tell each rank what it will get."""
        notices = np.empty((len(counts), local_ranks.rank_map.size, 3), np.int64)
        for notice, own in zip(notices, counts, strict=True):
            notice[:, 0], notice[:, 1:] = own, (sum(own), max(own))
        tables = np.empty_like(notices)
        yield from local_ranks.alltoall_evenly(list(notices), list(tables))
        _, totals, largest = tables[0].T
        bound = int(max(totals.max(), largest.sum()))
        return cls(local_ranks, notices[..., 0], tables[..., 0], bound)

    @property
    def totals(self) -> list[int]:
        """The rows that each local rank receives."""
        return list(self.received.sum(axis=1).tolist())

    def move(self, arrays: list[Array], results: list[Array]) -> Steps[None]:
        row_bytes = _row_bytes(arrays[0])
        yield from self.local_ranks.alltoall(
            list(map(as_bytes, arrays)),
            (self.sent * row_bytes).tolist(),
            list(map(as_bytes, results)),
            (self.received * row_bytes).tolist(),
            self.bound * row_bytes,
        )
