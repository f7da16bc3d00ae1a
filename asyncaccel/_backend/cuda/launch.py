"""The templates of `@aa.kernel`s and their reductions on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np
from numpy.typing import NDArray

from ... import _native
from ..._array import Array, array_ref
from ..._kernel.cuda import exception_for, kernel_ptx
from ..._kernel.cuda_abi import Header, Stage
from ..._kernel.extents import LIMIT, Irregular
from ..._kernel.frozen import rebuild_tuple
from ..._kernel.planning import plan_extent
from ..._kernel.spec import KernelSpec
from ..._native import KernelCommand, LaunchConfig, Scratch, Template
from ..grid import MAX_BLOCKS
from ..lowering import TOTALS_WORD, KernelLowering, Placed
from . import driver
from .gpu import Gpu
from .modules import largest_block, load_ptx

if TYPE_CHECKING:
    from .backend import CudaBackend

_BLOCK = 256
#: A reduction's threads take several indices each, to pay for combining their totals.
_REDUCTION_GRAIN = 4
#: Enough to fill a large GPU, and few enough for one block to merge their totals quickly.
_REDUCTION_BLOCKS = 1024

_WORD = np.dtype(np.int64)
_AT = {field: 8 * position for position, field in enumerate(Header._fields)}


class _Loaded:
    def __init__(self, gpu: Gpu, spec: KernelSpec, hidden_params: tuple[Any, ...]) -> None:
        ptx = kernel_ptx(spec, hidden_params, gpu.capability)
        self.function = load_ptx(gpu, ptx)
        self.largest_block = largest_block(gpu, self.function)
        self.reduction = ptx.reduction
        self.checked = spec.checked


def lower_launch(backend: CudaBackend, config: LaunchConfig) -> Template:
    gpu = backend.gpu
    lowering = KernelLowering(config, gpu, partial(_Loaded, gpu), partial(_place, backend))
    return lowering.template(lambda ready: _Builder(gpu, ready).template())


class _Builder:
    """One driver launch for each phase of the extent, and for a reduction one more.

    There each block leaves a total in scratch memory, and a last launch of one block merges them.
    """

    def __init__(self, gpu: Gpu, lowering: KernelLowering[_Loaded]) -> None:
        self._gpu, self._lowering, self._code = gpu, lowering, lowering.code()
        self._block = min(lowering.block or _BLOCK, self._code.largest_block)
        self._status_word, self._partials_word = lowering.word_count, lowering.word_count + 1
        self._scratch: list[Scratch] = []
        plan = self._plan = lowering.plan()
        #: None stands for all of a call's count, which only the call knows.
        self._phases: list[tuple[int, int] | None] = [None]
        if plan is not None:
            self._phases = [(begin, end) for begin, end in pairwise(plan.phases) if begin < end]

    def template(self) -> Template:
        lowering, reduction = self._lowering, self._code.reduction
        decode: Callable[..., object] | None = None
        if reduction is not None and lowering.out_size is None:
            # The GPU writes straight into page-locked memory, which saves a copy.
            length, dtype, read = lowering.totals(reduction)
            self._scratch.append(
                self._gpu.small_scratch(TOTALS_WORD, length, dtype, is_pinned=True)
            )
            decode = partial(_of_first, read)
        commands = self._sweeps() if reduction is None else self._reduce(reduction.record.itemsize)
        if self._code.checked:
            self._scratch.append(Scratch(self._status_word, partial(_new_status, self._gpu)))
            decode = partial(_check_status, lowering.label, decode)
        return Template(
            lowering.label,
            commands,
            lowering.written,
            constants=lowering.constants(),
            scratch=self._scratch,
            decode=decode,
            fails_late=self._code.checked,
        )

    def _sweeps(self) -> list[KernelCommand]:
        per_block = min(self._block * (self._lowering.grain or 1), LIMIT)
        return [
            self._command(None, MAX_BLOCKS, per_block=per_block)
            if phase is None
            else self._command(phase, min(-((phase[0] - phase[1]) // per_block), MAX_BLOCKS))
            for phase in self._phases
        ]

    def _reduce(self, total_bytes: int) -> list[KernelCommand]:
        per_block = self._block * (self._lowering.grain or _REDUCTION_GRAIN)
        # The template serves all counts up to this one. A block without indices gives the identity.
        most = 1 << (max(self._lowering.count, 1) - 1).bit_length()
        counts = [most if phase is None else phase[1] - phase[0] for phase in self._phases]
        grids = [min(-(-count // per_block), _REDUCTION_BLOCKS) for count in counts]
        if sum(grids) <= 1:
            return [self._command([*self._phases, (0, 0)][0], 1, Stage.SWEEP_TO_RESULT)]
        words = sum(grids) * total_bytes // _WORD.itemsize
        room = 1 << (words - 1).bit_length()  # few sizes, so that templates share their spares
        self._scratch.append(
            self._gpu.small_scratch(self._partials_word, room, _WORD, is_pinned=False)
        )
        commands, used = [], 0
        for blocks, phase in zip(grids, self._phases, strict=True):
            commands.append(self._command(phase, blocks, partials_at=used * total_bytes))
            used += blocks
        return [*commands, self._command((0, used), 1, Stage.MERGE_TO_RESULT, partials_at=0)]

    def _command(
        self,
        phase: tuple[int, int] | None,
        blocks: int,
        stage: Stage = Stage.SWEEP_TO_PARTIAL,
        *,
        per_block: int = 0,
        partials_at: int | None = None,
    ) -> KernelCommand:
        begin, end = phase or (0, 0)
        header = Header(begin, end, 0, stage, partials_at or 0).words()
        argument_bytes = 8 * (self._lowering.word_count - 1)
        moves = [(1, len(header), argument_bytes)]
        if phase is None:
            moves.append((0, _AT["end"], 8))
        if self._code.checked:
            moves.append((self._status_word, _AT["status"], 8))
        if partials_at is not None:
            moves.append((self._partials_word, _AT["partials"], _native.ADD_WORD))
        return KernelCommand(
            self._code.function,
            (blocks, 1, 1),
            (self._block, 1, 1),
            header + bytes(argument_bytes),
            moves,
            per_block=per_block,
            owner=self._plan,
        )


def _of_first(decode: Callable[[Any], object], totals: NDArray[Any], *others: Array) -> object:
    return decode(totals)


def _new_status(gpu: Gpu) -> NDArray[Any]:
    status = gpu.pinned((1,), _WORD)
    status[0] = 0
    return status


def _check_status(label: str, decode: Callable[..., object] | None, *scratch: Array) -> object:
    if status := int(scratch[-1][0]):
        scratch[-1][0] = 0  # a replay runs the same work again
        raise exception_for(status, label)
    return decode and decode(*scratch)


def _place(backend: CudaBackend, extent: Irregular) -> Placed:
    index_space, phases = plan_extent(extent, None)

    def upload(value: Any) -> Any:
        if isinstance(value, tuple):
            return rebuild_tuple(value, [upload(item) for item in value])
        array = backend.scratch(value.shape, value.dtype)
        if value.size:
            addresses = array.data.ptr, array_ref(value).pointer
            driver.call(driver.api.cuMemcpyAsync, *addresses, value.nbytes, stream.ptr)
        return array

    with backend.gpu.current():
        stream = cupy.cuda.Stream(non_blocking=True)
        on_device = upload(index_space)
        arrived = cupy.cuda.Event(block=True, disable_timing=True)
        arrived.record(stream)
        arrived.synchronize()
    return Placed(_native.pack((on_device,), backend)[1], phases, on_device)
