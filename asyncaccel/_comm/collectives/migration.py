"""Sending each row of some arrays to a rank of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._array import Array
from ..._backend import Backend, device
from ..._task import Steps, Task, step
from .. import staging
from ..endpoint import Endpoint
from ..ticket import dtype_text
from .base import Collective, Part
from .local_ranks import LocalRanks
from .moves import Shares

#: Sorting the destinations takes this many times as long as copying them.
_SORTING_COST = 8
#: Picking the rows of a smaller array takes less time than handing that to another thread.
_INLINE_BYTES = staging.INLINE_BYTES // 4


class _Outbox(NamedTuple):
    #: The rows for each rank, and each array's rows in that order.
    counts: list[int]
    blocks: list[Array]


class Migrate(Collective):
    """`read` gives the destinations and the arrays.

    Particles differ from rank to rank, so a mistake in them is mostly one rank's alone. If that
    rank raised at its call, the others would wait for it. So it joins the collective with its
    error in place of an `_Outbox`, and every rank raises that.
    """

    replayable = False
    is_always_compared = True

    def __init__(self, endpoint: Endpoint, read: Callable[[], tuple[Array, list[Array]]]) -> None:
        super().__init__(endpoint, "migrate")
        self._mistake: Exception | None = None
        self._destinations: Array = None
        self._arrays: list[Array] = []
        try:
            self._destinations, self._arrays = _checked(*read())
        except (TypeError, ValueError) as error:
            self._mistake = error.with_traceback(None)
        self._gpu = staging.gpu_of(self._arrays[0]) if self._arrays else None

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return () if self._mistake else (self._destinations, *self._arrays), ()

    def bytes_moved(self, task: Task[Any]) -> int:
        return sum(array.nbytes for array in self._arrays)

    def form(self, data: Any) -> str | None:
        rows = (f"{dtype_text(a.dtype)}{list(a.shape[1:]) or ''}" for a in self._arrays)
        return None if self._mistake else f"rows of {', '.join(rows)}"

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        outbox = self._mistake or (yield from self._pack())
        arrived = yield from self.join_rendezvous(tickets[0], outbox)
        if isinstance(arrived, Exception):
            raise arrived  # only now, with the ranks still in step, so the Comm stays whole
        if (gpu := self._gpu) is None:
            return tuple(arrived)
        results = tuple(gpu.empty(staging.side_executor(gpu), a.shape, a.dtype) for a in arrived)
        for result, rows in zip(results, arrived, strict=True):
            yield from staging.copy(result, rows)
        return results

    def _pack(self) -> Steps[_Outbox | Exception]:
        destinations = yield from staging.passable(self._destinations, False)
        cost = destinations.nbytes * _SORTING_COST
        routes = yield from staging.compute(cost, _sort, destinations, self.endpoint.size)
        if isinstance(routes, Exception):
            return routes
        order, counts = routes
        backend: Backend = self._gpu or device("cpu")._backend
        if self._gpu is not None:
            order, on_host = backend.scratch(order.shape, order.dtype), order
            yield from staging.copy(order, on_host)
        blocks = [self._buffer(len(order), array) for array in self._arrays]
        executor = staging.side_executor(backend)
        for block, array in zip(blocks, self._arrays, strict=True):
            if self._gpu is None and array.nbytes <= _INLINE_BYTES:
                block[...] = array[order]
            elif block.nbytes:
                yield step(backend.copy_rows(block, array, src_rows=order), executor)
        return _Outbox(counts, blocks)

    def _buffer(self, rows: int, like: Array) -> Array:
        on_device = self.endpoint.local_ranks.passes_device
        return staging.buffer(self._gpu, (rows, *like.shape[1:]), like.dtype, on_device=on_device)

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        # Negative counts tell of a mistake, at no cost to the calls that have none.
        refusal = [-1] * local_ranks.rank_map.size
        counts = [refusal if isinstance(p.data, Exception) else p.data.counts for p in parts]
        shares = yield from Shares.told(local_ranks, counts)
        if shares.received.min() < 0:
            notes = yield from local_ranks.gather_notes([_complaint(part) for part in parts])
            kind, message = next(filter(None, notes))
            return [kind(message) for _ in parts]
        arrived = [
            [part.operation._buffer(rows, block) for block in part.data.blocks]
            for part, rows in zip(parts, shares.totals, strict=True)
        ]
        for k in range(len(arrived[0])):
            yield from shares.move([p.data.blocks[k] for p in parts], [own[k] for own in arrived])
        return arrived


def _complaint(part: Part) -> tuple[type[Exception], str] | None:
    if not isinstance(part.data, Exception):
        return None
    kind = TypeError if isinstance(part.data, TypeError) else ValueError
    return kind, f"migrate on rank {part.rank}: {part.data}"


def _checked(destinations: Array, arrays: list[Array]) -> tuple[Array, list[Array]]:
    if not arrays:
        raise TypeError("there is nothing to send; pass the arrays after the destinations")
    if destinations.size and destinations.dtype.kind not in "iu":  # [] makes floats
        raise TypeError(
            f"destinations has dtype {destinations.dtype}; give each row's rank as an integer"
        )
    for array in arrays:
        if destinations.ndim != 1 or destinations.shape != array.shape[:1]:
            raise ValueError(
                f"destinations has shape {destinations.shape}, and an array has shape "
                f"{array.shape}; give one destination for each row of every array"
            )
    places = {str(gpu.device) if (gpu := staging.gpu_of(a)) else "the host" for a in arrays}
    if len(places) > 1:
        raise TypeError(
            f"the arrays are on {' and '.join(sorted(places))}; migrate once for each place"
        )
    return destinations, arrays


def _sort(destinations: NDArray[Any], ranks: int) -> tuple[Array, list[int]] | ValueError:
    """The rows that are not dropped, by destination, and how many each rank gets."""
    if destinations.size and (highest := int(destinations.max())) >= ranks:
        return ValueError(
            f"destinations[{destinations.argmax()}] is {highest}, and the ranks are 0 to "
            f"{ranks - 1}; a negative destination drops its row"
        )
    # NumPy sorts integers of up to 16 bits by radix, several times faster than wider ones.
    keys = np.empty(len(destinations), np.min_scalar_type(-ranks))
    dropped = -1 if destinations.dtype.kind == "i" else 0
    np.maximum(destinations, dropped, out=keys, casting="unsafe")
    order = np.argsort(keys, kind="stable")
    starts = np.searchsorted(keys, np.arange(ranks, dtype=keys.dtype), sorter=order)
    return order[starts[0] :], np.diff(starts, append=len(keys)).tolist()
