"""MPI's collectives among the processes of a communicator, as steps of a procedure."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._array import Array
from ..._kernel import MAX, MIN, PROD, SUM, Op
from ..._native import mpi_lock
from ..._task import Steps
from .. import library, staging
from ..library import memory_of, mpi, post_bytes
from ..poller import completion, poller
from ..processes import Processes

#: Each process's bytes in a buffer, as offsets and sizes.
Ranges = tuple[Sequence[int], Sequence[int]]

# Only what every MPI computes as NumPy does. Its minima ignore or keep a NaN by chance, and
# libraries have compared unsigned integers as signed and made narrow sums saturate.
_ARITHMETIC = ("i4", "i8", "u4", "u8", "f4", "f8", "c8", "c16")
_NATIVE = {SUM: _ARITHMETIC, PROD: _ARITHMETIC, MIN: ("i4", "i8"), MAX: ("i4", "i8")}
_TYPE_NAMES = {
    "i4": "INT32_T",
    "i8": "INT64_T",
    "u4": "UINT32_T",
    "u8": "UINT64_T",
    "f4": "FLOAT",
    "f8": "DOUBLE",
    "c8": "C_FLOAT_COMPLEX",
    "c16": "C_DOUBLE_COMPLEX",
}


def _packed(sizes: Sequence[int]) -> Ranges:
    return [0, *accumulate(sizes[:-1])], sizes


class MpiCollectives:
    """Buffers are flat arrays of bytes, and `sizes` has an entry for each process."""

    def __init__(self, processes: Processes) -> None:
        MPI = mpi()
        self.comm, self.here, self.size = processes.comm, processes.here, processes.size
        #: MPI's datatype and op for the reductions that it is trusted with.
        self.native: dict[tuple[Op, np.dtype[Any]], tuple[Any, Any]] = {
            (op, np.dtype(code)): (getattr(MPI, _TYPE_NAMES[code]), getattr(MPI, op.name))
            for op, codes in _NATIVE.items()
            for code in codes
        }

    def barrier(self) -> Steps[None]:
        yield from completion(self.comm.Ibarrier)

    def bcast(self, data: Array, root: int) -> Steps[None]:
        yield from completion(partial(post_bytes, self.comm.Ibcast, data, root), data)

    def allgather(self, own: Array, whole: Array, sizes: Sequence[int]) -> Steps[None]:
        if min(sizes) == max(sizes) and sum(sizes) <= library.MAX_COUNT:
            yield from completion(
                partial(self.comm.Iallgather, _bytes(own), _bytes(whole)), own, whole
            )
        else:
            # Not Iallgatherv, whose arrays of counts mpi4py frees while MPI may still read them.
            to_each = [0] * self.size, [own.nbytes] * self.size
            yield from self._exchange(own, to_each, whole, _packed(sizes), sum(sizes))

    def gather(
        self, own: Array, whole: Array | None, sizes: Sequence[int], root: int
    ) -> Steps[None]:
        if sum(sizes) > library.MAX_COUNT:
            to_root, from_each = self._ranges_at_root(sizes, root)
            yield from self._exchange(own, to_root, whole, from_each, inf)
        else:
            post = partial(self.comm.Igatherv, _bytes(own), _ranges(whole, _packed(sizes)), root)
            yield from completion(post, own, whole)

    def scatter(
        self, whole: Array | None, own: Array, sizes: Sequence[int], root: int
    ) -> Steps[None]:
        if sum(sizes) > library.MAX_COUNT:
            from_root, to_each = self._ranges_at_root(sizes, root)
            yield from self._exchange(whole, to_each, own, from_root, inf)
        else:
            post = partial(self.comm.Iscatterv, _ranges(whole, _packed(sizes)), _bytes(own), root)
            yield from completion(post, own, whole)

    def _ranges_at_root(self, sizes: Sequence[int], root: int) -> tuple[Ranges, Ranges]:
        """Of this process's own buffer, and of the whole, which only the root has."""
        own = [sizes[self.here] * (process == root) for process in range(self.size)]
        return _packed(own), _packed(sizes if self.here == root else [0] * self.size)

    def alltoall(
        self,
        send: Array,
        send_sizes: Sequence[int],
        receive: Array,
        receive_sizes: Sequence[int],
        bound: int,
        *,
        is_even: bool = False,
    ) -> Steps[None]:
        """No process's buffers exceed `bound`; all agree on that, and on `is_even`."""
        if is_even and bound <= library.MAX_COUNT:
            yield from completion(
                partial(self.comm.Ialltoall, _bytes(send), _bytes(receive)), send, receive
            )
        else:
            ranges = _packed(send_sizes), _packed(receive_sizes)
            yield from self._exchange(send, ranges[0], receive, ranges[1], bound)

    def _without_own(self, ranges: Ranges) -> Ranges:
        return ranges[0], [size * (process != self.here) for process, size in enumerate(ranges[1])]

    def _exchange(
        self, send: Array, sent: Ranges, receive: Array, received: Ranges, bound: float
    ) -> Steps[None]:
        size = sent[1][self.here]
        if size > staging.INLINE_BYTES:
            # MPICH sends a process's own share through its channels, at a third of a copy's speed.
            source, target = (ranges[0][self.here] for ranges in (sent, received))
            yield from staging.copy(receive[target : target + size], send[source : source + size])
            sent, received = self._without_own(sent), self._without_own(received)
        if bound <= library.MAX_COUNT:
            post = partial(self.comm.Ialltoallv, _ranges(send, sent), _ranges(receive, received))
            yield from completion(post, send, receive)
            return
        # Offsets and sizes that no int can hold go into one datatype for each peer.
        sides = []
        for array, (offsets, sizes) in ((send, sent), (receive, received)):
            with mpi_lock:
                types = list(map(library.byte_range_type, offsets, sizes))
            memory = memory_of(np.empty(1, staging.BYTE) if array is None else array)
            sides.append((memory, [min(size, 1) for size in sizes], [0] * self.size, types))
        try:
            yield from completion(partial(self.comm.Ialltoallw, *sides), send, receive)
        finally:
            with mpi_lock:
                for datatype in () if poller.is_finalised() else (*sides[0][3], *sides[1][3]):
                    datatype.Free()

    def reduce(
        self, call: str, own: NDArray[Any], result: NDArray[Any] | None, op: Op, *root: int
    ) -> Steps[None]:
        """One of MPI's reductions, on flat arrays that do not overlap and are `native` for `op`."""
        datatype, mpi_op = self.native[op, own.dtype]
        most = max(1, library.MAX_COUNT // own.itemsize)
        for start in range(0, own.size, most):
            part = slice(start, start + most)
            target = None if result is None else (result[part], datatype)
            post = partial(getattr(self.comm, call), (own[part], datatype), target, mpi_op, *root)
            yield from completion(post, own, result)


def _bytes(array: Array) -> tuple[Any, ...]:
    return memory_of(array), mpi().BYTE


def _ranges(array: Array | None, ranges: Ranges) -> tuple[Any, ...] | None:
    offsets, sizes = ranges
    return None if array is None else (memory_of(array), (sizes, offsets), mpi().BYTE)
