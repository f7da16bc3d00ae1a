"""MPI's collectives among the processes of a communicator, as steps of a procedure."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._array import Array
from ..._kernel import MAX, MIN, PROD, SUM, Op
from ..._native import plain_bytes
from ..._task import Steps
from .. import library, staging
from ..library import memory_of, mpi, post_bytes
from ..poller import completion, poller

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

    def __init__(self, comm: Any, *, is_ours: bool = True) -> None:
        MPI = mpi()
        poller.guard_finalisation()
        self.comm = comm
        self.here: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        self._is_ours = is_ours
        #: MPI's datatype and op for the reductions that it is trusted with.
        self.native: dict[tuple[Op, np.dtype[Any]], tuple[Any, Any]] = {
            (op, np.dtype(code)): (getattr(MPI, _TYPE_NAMES[code]), getattr(MPI, op.name))
            for op, codes in _NATIVE.items()
            for code in codes
        }

    def free(self) -> None:
        if self._is_ours and not poller.is_finalised():
            self.comm.Free()

    def barrier(self) -> Steps[None]:
        yield from completion(self.comm.Ibarrier())

    def bcast(self, data: Array, root: int) -> Steps[None]:
        yield from completion(post_bytes(self.comm.Ibcast, data, root), data)

    def allgather(self, own: Array, whole: Array, sizes: Sequence[int]) -> Steps[None]:
        if min(sizes) == max(sizes) and sum(sizes) <= library.MAX_COUNT:
            yield from completion(self.comm.Iallgather(_bytes(own), _bytes(whole)), own, whole)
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
            request = self.comm.Igatherv(_bytes(own), _ranges(whole, _packed(sizes)), root)
            yield from completion(request, own, whole)

    def scatter(
        self, whole: Array | None, own: Array, sizes: Sequence[int], root: int
    ) -> Steps[None]:
        if sum(sizes) > library.MAX_COUNT:
            from_root, to_each = self._ranges_at_root(sizes, root)
            yield from self._exchange(whole, to_each, own, from_root, inf)
        else:
            request = self.comm.Iscatterv(_ranges(whole, _packed(sizes)), _bytes(own), root)
            yield from completion(request, own, whole)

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
            yield from completion(self.comm.Ialltoall(_bytes(send), _bytes(receive)), send, receive)
        else:
            ranges = _packed(send_sizes), _packed(receive_sizes)
            yield from self._exchange(send, ranges[0], receive, ranges[1], bound)

    def _exchange(
        self, send: Array, sent: Ranges, receive: Array, received: Ranges, bound: float
    ) -> Steps[None]:
        if bound <= library.MAX_COUNT:
            request = self.comm.Ialltoallv(_ranges(send, sent), _ranges(receive, received))
            yield from completion(request, send, receive)
            return
        # Offsets and sizes that no int can hold go into one datatype for each peer.
        sides = []
        for array, (offsets, sizes) in ((send, sent), (receive, received)):
            types = list(map(library.byte_range_type, offsets, sizes))
            memory = memory_of(np.empty(1, staging.BYTE) if array is None else array)
            sides.append((memory, [min(size, 1) for size in sizes], [0] * self.size, types))
        try:
            yield from completion(self.comm.Ialltoallw(*sides), send, receive)
        finally:
            if not poller.is_finalised():
                for datatype in (*sides[0][3], *sides[1][3]):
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
            request = getattr(self.comm, call)((own[part], datatype), target, mpi_op, *root)
            yield from completion(request, own, result)

    def post_allreduce(
        self, x: NDArray[Any], out: Array | None, op: Op
    ) -> tuple[Any, NDArray[Any], NDArray[Any]] | None:
        """The request and its two buffers; None unless one call on these arrays will do."""
        native = self.native.get((op, x.dtype))
        if not (native and 0 < plain_bytes(x) <= library.MAX_COUNT):
            return None
        if out is None:
            out = np.empty(x.shape, x.dtype)
        elif not plain_bytes(x, out):
            if not plain_bytes(out):
                return None
            if np.may_share_memory(x, out):
                # Not MPI_IN_PLACE, which every rank would have to choose.
                if x.nbytes > staging.INLINE_BYTES:
                    return None
                x = x.copy()
        datatype, mpi_op = native
        return self.comm.Iallreduce((x, datatype), (out, datatype), mpi_op), x, out

    def duplicate(self) -> Steps[Any]:
        comm, request = self.comm.Idup()
        yield from completion(request, comm)
        return comm

    def split(self, color: int | None, key: int) -> Steps[Any]:
        """MPI's split blocks, so all processes must be known to be on their way here."""
        MPI = mpi()
        cost = inf if MPI.Query_thread() == MPI.THREAD_MULTIPLE else 0
        color = MPI.UNDEFINED if color is None else color
        return (yield from staging.compute(cost, self.comm.Split, color, key))


def _bytes(array: Array) -> tuple[Any, ...]:
    return memory_of(array), mpi().BYTE


def _ranges(array: Array | None, ranges: Ranges) -> tuple[Any, ...] | None:
    offsets, sizes = ranges
    return None if array is None else (memory_of(array), (sizes, offsets), mpi().BYTE)
