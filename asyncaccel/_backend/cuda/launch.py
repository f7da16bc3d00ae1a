"""`@aa.kernel`s and their reductions on a GPU."""

from __future__ import annotations

import functools
from functools import partial as bind
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np

from ... import _native
from ..._kernel import Kernel
from ..._kernel.cuda import exception_for, kernel_ptx
from ..._kernel.cuda_abi import Header, Stage
from ..._kernel.extents import LIMIT, Irregular
from ..._kernel.frozen import rebuild_tuple
from ..._kernel.planning import plan_extent
from ..._kernel.spec import KernelSpec, Ops
from ..._task import Operation, Task
from ..express import MaybeExpress
from ..grid import Grid
from ..kernel_work import (
    COUNT_WORD,
    KernelWork,
    Placed,
    Target,
    checked_block,
    checked_grain,
    pack_address,
    refuse_shared_bytes,
)
from ..warm_up import WarmUp
from . import driver
from .express import CudaExpress
from .lane import CudaOperation
from .modules import capability, largest_block, load_ptx

if TYPE_CHECKING:
    from .backend import CudaBackend

_BLOCK = 256
_MAX_BLOCKS = 2**31 - 1
#: A reduction's threads take several indices each, to pay for combining their totals.
_REDUCTION_GRAIN = 4
#: Enough to fill a large GPU, and few enough for one block to merge their totals quickly.
_REDUCTION_BLOCKS = 1024

_WORD = np.dtype(np.int64)


class _Loaded:
    def __init__(
        self, backend: CudaBackend, spec: KernelSpec, hidden_params: tuple[Any, ...]
    ) -> None:
        ptx = kernel_ptx(spec, hidden_params, capability(backend))
        self.function = load_ptx(backend, ptx)
        self.largest_block = largest_block(backend, self.function)
        self.reduction = ptx.reduction
        self.checked = spec.checked


@functools.cache
def _target(backend: CudaBackend) -> Target:
    return Target(backend.index, backend.describe, bind(_Loaded, backend))


class Launch(KernelWork, CudaOperation):
    """A kernel over an extent: one driver launch for each phase."""

    __slots__ = (
        *KernelWork.SLOTS,
        "_backend",
        "_block",
        "_grain",
        "_launches",
        "_packed",
        "_status",
        "calls",
    )

    def __init__(
        self,
        backend: CudaBackend,
        kernel: Kernel,
        extent: Any,
        args: tuple[Any, ...],
        block: Any,
        grain: int | None,
        ops: Ops | None = None,
        out: Any = None,
    ) -> None:
        self._backend = backend
        self._block = _BLOCK if block is None else checked_block(block)
        self._grain = None if grain is None else checked_grain(grain)
        self._packed = self.prepare(_target(backend), kernel, extent, args, ops, out)
        #: The blocks and the words of each driver launch, once known.
        self._launches: list[tuple[int, bytes]] | None = None
        self._status: Any = None
        self.calls = 1
        if not self._packed[1]:  # Only an irregular extent has no words yet.
            self.prepare_plan(extent, backend, bind(_place, backend, extent))

    def start(self, task: Task[Any]) -> None:
        if self._launches is None:
            self._resolve()
        # A failed bounds check shows only at the end, and must stop what follows.
        task._lane.issue(task, self, followable=self._status is None)

    def make_capturable(self) -> bool:
        if self._launches is None:
            self._resolve()
        return self._status is None

    def express(self, counts_itself: bool) -> MaybeExpress:
        code = self._code.value
        if code is None:
            return None
        if code.checked:  # each launch needs a status word of its own
            return False
        block = min(self._block, code.largest_block)
        per_block = min(block * (self._grain or 1), LIMIT)
        express = CudaExpress(self.label, code, code.function, Grid(1, block), per_block)
        _, extent_words, words, express.count = self._packed
        express.prefix = Header(0, express.count, 0).words() + extent_words
        express.size = len(express.prefix) + len(words)
        if counts_itself:
            fields = Header._fields
            express.count_words = (1 << fields.index("end")) | (1 << (len(fields) + COUNT_WORD))
        return express

    def _resolve(self) -> None:
        """Do all that may allocate, so that `enqueue` only launches."""
        code = self.ready_code()
        if self._block > code.largest_block:
            self._block = code.largest_block
        out_words, extent_words, words, count = self._packed
        phases = [(0, count)] if count else []
        if self._plan is not None:
            extent_words, bounds, _ = self._plan.get()
            phases = [(begin, end) for begin, end in pairwise(bounds) if begin < end]
        status = 0
        if code.checked:
            self._status = self._backend.pinned((1,), _WORD)
            self._status[0], status = 0, _native.address(self._status)
        words = (out_words or self._destination()) + extent_words + words
        self._launches = [
            (blocks, header.words() + words) for blocks, header in self._schedule(phases, status)
        ]
        self.calls = len(self._launches)

    def _destination(self) -> bytes:
        """The words that say where the result goes, when there is no `out`."""
        return b""

    def _schedule(self, phases: list[tuple[int, int]], status: int) -> list[tuple[int, Header]]:
        per_block = self._block * (self._grain or 1)
        return [
            (min(-((begin - end) // per_block), _MAX_BLOCKS), Header(begin, end, status))
            for begin, end in phases
        ]

    def enqueue(self, stream: int) -> None:
        function, block = self._code.get().function, (self._block, 1, 1)
        for blocks, words in self._launches or ():
            driver.launch(function, (blocks, 1, 1), block, 0, words, stream)

    def result(self) -> Any:
        if self._status is not None and (status := int(self._status[0])):
            self._status[0] = 0
            raise exception_for(status, self.label)
        return None


class Reduction(Launch):
    """Each block leaves a total in scratch memory, and a last launch of one block merges them."""

    __slots__ = ("_partials", "_totals", "partial")

    partial: bool

    def _destination(self) -> bytes:
        # The GPU writes straight into page-locked memory, which saves a copy.
        self._totals = self._backend.pinned((1,), self.reduction.record)
        return pack_address(_native.address(self._totals))

    def _schedule(self, phases: list[tuple[int, int]], status: int) -> list[tuple[int, Header]]:
        per_block = self._block * (self._grain or _REDUCTION_GRAIN)
        grids = [min(-((begin - end) // per_block), _REDUCTION_BLOCKS) for begin, end in phases]
        if sum(grids) <= 1:
            begin, end = phases[0] if phases else (0, 0)
            return [(1, Header(begin, end, status, Stage.SWEEP_TO_RESULT))]
        size = self.reduction.record.itemsize
        self._partials = self._backend.scratch((sum(grids) * size // _WORD.itemsize,), _WORD)
        start = address = self._partials.data.ptr
        launches = []
        for blocks, (begin, end) in zip(grids, phases, strict=True):
            launches.append((blocks, Header(begin, end, status, Stage.SWEEP_TO_PARTIAL, address)))
            address += blocks * size
        return [*launches, (1, Header(0, sum(grids), status, Stage.MERGE_TO_RESULT, start))]

    def result(self) -> Any:
        super().result()
        return self.reduced(None if self._out else self._totals, self.partial)


def _place(backend: CudaBackend, extent: Irregular) -> Placed:
    index_space, phases = plan_extent(extent, None)

    def upload(value: Any) -> Any:
        if isinstance(value, tuple):
            return rebuild_tuple(value, [upload(item) for item in value])
        array = backend.scratch(value.shape, value.dtype)
        if value.size:
            driver.copy(array.data.ptr, _native.address(value), value.nbytes, stream.ptr)
        return array

    with backend.gpu.current():
        stream = cupy.cuda.Stream(non_blocking=True)
        on_device = upload(index_space)
        arrived = cupy.cuda.Event(block=True, disable_timing=True)
        arrived.record(stream)
        arrived.synchronize()
    return Placed(_native.pack((on_device,), backend.describe)[1], phases, on_device)


def launch(
    backend: CudaBackend,
    kernel: Kernel,
    extent: Any,
    args: tuple[Any, ...],
    block: Any,
    grain: int | None,
    shared_bytes: int,
) -> Operation:
    if shared_bytes:
        refuse_shared_bytes(shared_bytes)
    return Launch(backend, kernel, extent, args, block, grain)


def reduce(
    backend: CudaBackend,
    kernel: Kernel,
    extent: Any,
    args: tuple[Any, ...],
    op: Ops,
    out: Any,
    block: Any,
    grain: int | None,
    partial: bool = False,
) -> Operation:
    reduction = Reduction(backend, kernel, extent, args, block, grain, op, out)
    reduction.partial = partial
    return reduction


def compile(
    backend: CudaBackend,
    kernel: Kernel,
    args: tuple[Any, ...],
    extent: Any,
    op: Any,
    out: Any,
) -> Operation:
    def make(extent: Any, op: Ops | None, out: Any) -> KernelWork:
        return Launch(backend, kernel, extent, args, None, None, op, out)

    return WarmUp(make, kernel, args, extent, op, out)
