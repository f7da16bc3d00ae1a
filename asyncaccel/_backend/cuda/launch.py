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
from ..._array import Array, array_ref, is_array
from ..._kernel.cuda import CudaCode
from ..._kernel.cuda_abi import SCAN_BLOCK, SCAN_GRAIN, Header, Split, Stage
from ..._kernel.extents import Irregular
from ..._kernel.frozen import rebuild_tuple
from ..._kernel.ops import EXACT_SUM
from ..._kernel.planning import plan_extent
from ..._kernel.spec import KernelSpec, ReductionLayout
from ..._native import Captures, HostCopy, LaunchConfig, LoopCommand, Scratch, Template
from ..._task import BackgroundInit
from ..lowering import TOTALS_WORD, KernelLowering, Placed
from . import driver
from .gpu import Gpu
from .modules import largest_block, libdevice, load_ptx

if TYPE_CHECKING:
    from .backend import CudaBackend

_BLOCK = 256
#: A reduction's threads take several indices each, to pay for combining their totals.
_REDUCTION_GRAIN = 4
#: Enough to fill a large GPU, and few enough for one block to merge their totals quickly.
_REDUCTION_BLOCKS = 1024
#: More along an axis, where the threads combine their totals once for each result.
_AXIS_GRAIN = 16
_MOST_PARTIAL_BYTES = 1 << 20
#: As exponents of two: a warp's 32 threads, and the 8 whose float32s fill a 32-byte memory sector.
_WARP_BITS, _SECTOR_BITS = 5, 3
_MOST_BLOCK_BITS = 20

_WORD = np.dtype(np.int64)
_AT = {field: 8 * position for position, field in enumerate(Header._fields)}


class _Loaded:
    def __init__(self, gpu: Gpu, spec: KernelSpec) -> None:
        self.code = code = CudaCode(spec, gpu.capability, libdevice)
        self.reduction, self.entries = code.reduction, code.entries
        self.module = module = load_ptx(gpu, code.ptx)
        self.checked = module.function(self.entries.checked)
        self.proved = module.function(self.entries.proved) if self.entries.proved else 0
        functions = filter(None, (self.checked, self.proved))
        self.largest_block = min(largest_block(gpu, function) for function in functions)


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
        self._partials_word, self._record_word = lowering.word_count, lowering.word_count + 1
        self._scratch: list[Scratch] = []
        self._split: tuple[int, ...] = ()
        plan = self._plan = lowering.plan()
        #: None stands for all of a call's count, which only the call knows.
        self._phases: list[tuple[int, int] | None] = [None]
        if plan is not None:
            self._phases = [(begin, end) for begin, end in pairwise(plan.phases) if begin < end]

    def template(self) -> Template:
        lowering, reduction = self._lowering, self._code.reduction
        decode = None
        if reduction is not None and not lowering.out_sizes:
            # The GPU writes straight into page-locked memory, which saves a copy.
            length, dtype, decode = lowering.totals(reduction)
            self._scratch.append(
                self._gpu.small_scratch(TOTALS_WORD, length, dtype, is_pinned=True)
            )
        if reduction is None:
            commands = [self._command(phase) for phase in self._phases]
        elif lowering.along is None:
            commands = self._reduce(reduction.record.itemsize)
        elif lowering.along.is_scan:
            commands = self._scan(reduction.record.itemsize)
        else:
            commands = self._reduce_along(lowering.along.axis, reduction)
        can_fail = self._code.entries.checked_can_fail
        if can_fail:
            self._scratch.append(self._gpu.failure_record(self._record_word))
        return Template(
            lowering.label,
            commands,
            lowering.written,
            constants=lowering.constants(self._split),
            scratch=self._scratch,
            decode=decode,
            explain=self._code.code.exception if can_fail else None,
            is_reusable=lowering.is_reusable,
        )

    def _reduce(self, total_bytes: int) -> list[LoopCommand]:
        per_block = self._block * (self._lowering.grain or _REDUCTION_GRAIN)
        # The template serves all counts up to this one. A block without indices gives the identity.
        most = 1 << (max(self._lowering.count, 1) - 1).bit_length()
        counts = [most if phase is None else phase[1] - phase[0] for phase in self._phases]
        grids = [min(-(-count // per_block), _REDUCTION_BLOCKS) for count in counts]
        if sum(grids) <= 1:
            return [self._command([*self._phases, (0, 0)][0], 1, Stage.SWEEP_TO_RESULT)]
        self._reserve_partials(sum(grids) * total_bytes)
        commands, used = [], 0
        for blocks, phase in zip(grids, self._phases, strict=True):
            commands.append(self._command(phase, blocks, partials_at=used * total_bytes))
            used += blocks
        return [*commands, self._command((0, used), 1, Stage.MERGE_TO_RESULT, partials_at=0)]

    def _scan(self, total_bytes: int) -> list[LoopCommand]:
        self._block, (bits,) = SCAN_BLOCK, self._lowering.size_bits
        blocks = min(-(-(1 << bits) // (SCAN_BLOCK * SCAN_GRAIN)), _REDUCTION_BLOCKS)
        return self._two_stages(blocks, blocks, blocks * total_bytes if blocks > 1 else 0)

    def _reduce_along(self, axis: int, reduction: ReductionLayout) -> list[LoopCommand]:
        """All numbers here are exponents of two."""
        sizes, block = self._lowering.size_bits, _log2(self._block)
        self._block, length, results = 1 << block, sizes[axis], sum(sizes) - sizes[axis]
        # Exact totals are combined a limb at a time, which takes many more terms to pay for.
        default_grain = _AXIS_GRAIN**2 if EXACT_SUM in reduction.ops else _AXIS_GRAIN
        grain = _log2(self._lowering.grain or default_grain)
        near = min(sum(sizes[axis + 1 :]), _WARP_BITS, block)
        lanes = min(max(_SECTOR_BITS - near, length - grain, 0), length, block - near)
        tiles = max(0, results - (block - lanes))
        room = _log2(_MOST_PARTIAL_BYTES // reduction.record.itemsize) - results
        segments = max(0, min(_log2(_REDUCTION_BLOCKS) - tiles, length - lanes - grain, room))
        self._split = Split(near, lanes, segments)
        partial_bytes = reduction.record.itemsize << (results + segments) if segments else 0
        blocks = 1 << min(tiles + segments, _MOST_BLOCK_BITS)
        return self._two_stages(blocks, blocks >> segments, partial_bytes)

    def _two_stages(self, blocks: int, later_blocks: int, partial_bytes: int) -> list[LoopCommand]:
        """The second is needed only if the first leaves partial totals."""
        if not partial_bytes:
            return [self._command(None, blocks)]
        self._reserve_partials(partial_bytes)
        return [
            self._command(None, blocks, partials_at=0),
            self._command(None, later_blocks, Stage.MERGE_TO_RESULT, partials_at=0),
        ]

    def _reserve_partials(self, size: int) -> None:
        words = size // _WORD.itemsize
        room = 1 << (words - 1).bit_length()  # few sizes, so that templates share their spares
        self._scratch.append(
            self._gpu.small_scratch(self._partials_word, room, _WORD, is_pinned=False)
        )

    def _command(
        self,
        phase: tuple[int, int] | None,
        blocks: int = 0,
        stage: Stage = Stage.SWEEP_TO_PARTIAL,
        *,
        partials_at: int | None = None,
    ) -> LoopCommand:
        lowering, code, entries = self._lowering, self._code, self._code.entries
        begin, end = phase or (0, 0)
        header = Header(begin, end, stage=stage, partials=partials_at or 0).words()
        argument_bytes = 8 * (lowering.word_count - 1)
        moves = [(1, len(header), argument_bytes)]
        if phase is None:
            moves.append((0, _AT["end"], 8))
        if entries.checked_can_fail:
            moves.append((self._record_word, _AT["record"], 16))  # `record` and `node`
        if partials_at is not None:
            moves.append((self._partials_word, _AT["partials"], _native.ADD_WORD))
        return LoopCommand(
            code.checked,
            code.proved if stage == Stage.SWEEP_TO_PARTIAL else 0,
            entries.proof,
            entries.proved_can_fail,
            self._block,
            header + bytes(argument_bytes),
            moves,
            blocks=blocks,
            count=end - begin,
            size_words=[lowering.extent_word + word for word in entries.size_words],
            grain=lowering.grain or 1,
            owner=(code.module, self._plan),
        )


def _log2(number: int) -> int:
    """Rounded down."""
    return number.bit_length() - 1


def _place(backend: CudaBackend, extent: Irregular) -> Placed:
    index_space, phases = plan_extent(extent, None)

    def uploaded(value: Any) -> Any:
        if isinstance(value, tuple):
            return rebuild_tuple(value, [uploaded(item) for item in value])
        array = backend.scratch(value.shape, value.dtype)
        _upload(backend.gpu, array, value)
        return array

    on_device = uploaded(index_space)
    return Placed(_native.pack((on_device,), backend)[1], phases, on_device)


def with_host_copies(
    backend: CudaBackend,
    captures: Captures,
    values: list[Any],
    is_yet_to_write: Callable[[Array], bool] | None,
) -> list[Any]:
    """A captured host array is copied in the call; but to the GPU only if its bytes changed."""

    def reachable(slot: int, value: Any) -> Any:
        if type(value) is HostCopy and value.upload is None:
            value = value.array
        if not is_array(value):
            return value
        array = array_ref(value)
        if array.device is not None or backend.mapped_pointer(array):
            return array.owner
        if is_yet_to_write is not None and is_yet_to_write(array.owner):
            return HostCopy(None, array.owner, None)
        present = (array.shape, array.dtype, array.owner.tobytes())
        copy = captures.copies.get((backend, slot))
        if copy is None or copy.original != present or copy.upload.error is not None:
            target = backend.scratch(array.shape, array.dtype)
            data = np.frombuffer(present[-1], np.uint8)
            upload = BackgroundInit(partial(_upload, backend.gpu, target, data))
            copy = captures.copies[backend, slot] = HostCopy(present, target, upload)
        return copy

    return [reachable(slot, value) for slot, value in enumerate(values)]


def _upload(gpu: Gpu, target: Array, source: NDArray[Any]) -> bool:
    """Blocks until the contiguous `source` has arrived."""
    if source.size:
        with gpu.current():
            stream = cupy.cuda.Stream(non_blocking=True)
            addresses = target.data.ptr, array_ref(source).pointer
            driver.call(driver.api.cuMemcpyAsync, *addresses, source.nbytes, stream.ptr)
            arrived = cupy.cuda.Event(block=True, disable_timing=True)
            arrived.record(stream)
            arrived.synchronize()
            # Destroyed on a thread without a context, they would make one on GPU 0.
            del stream, arrived
    return True
