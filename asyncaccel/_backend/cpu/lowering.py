"""The templates of kernels, reductions, copies and fills on the CPU."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import partial
from itertools import chain
from math import isqrt, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import _native
from ..._array import ArrayRef, View, is_array, undeclared
from ..._array.layout import Axis, copy_axes
from ..._kernel import Op
from ..._kernel.access import Access
from ..._kernel.cpu import CpuCode
from ..._kernel.cpu_abi import Split, tile_capacity
from ..._kernel.extents import Faces, Irregular
from ..._kernel.frozen import rebuild_tuple
from ..._kernel.interpreter import indices_of, interpret, interpret_along
from ..._kernel.ops import Along
from ..._kernel.planning import plan_extent
from ..._kernel.spec import KernelSpec
from ..._native import CpuCommand, LaunchConfig, Scratch, Template
from ..._task import HostCall, Operation
from ..lowering import TOTALS_WORD, KernelLowering, Placed, checked_options, spec_of
from ..numbers import codes_for

#: Chunks of this size are worth a thread of their own.
_CHUNK_BYTES = 1 << 18
#: Of work along an axis. Each block leaves partial results, which one thread goes through.
_MOST_BLOCKS, _ENOUGH_BLOCKS = 256, 32
_SHORTEST_SEGMENT = 128
#: A scan goes over each segment twice, and should still find it in the cache the second time.
_SCAN_SEGMENT_BYTES, _SCAN_BLOCKS_PER_THREAD = 1 << 22, 4
#: Threads that share a cache line of results would fight over it.
_NARROWEST_TILE = 16


class _Loaded:
    def __init__(self, spec: KernelSpec) -> None:
        self.code = code = CpuCode(spec)
        self.reduction = code.reduction
        partial_bytes = 0 if code.reduction is None else code.reduction.record.itemsize
        self.routine = _native.Routine(code.chunk, code.merge, partial_bytes, code)


def lower_launch(config: LaunchConfig) -> Template | Operation:
    if config.executor.interprets:
        return _Interpreted(config)
    place = partial(_place, config.executor.threads)
    lowering = KernelLowering(config, "cpu", _Loaded, place)
    if isinstance(config.extent, Faces):
        lowering.grain = 1  # Its positions are large groups of faces already.
    along = partial(_build_along, config.executor.threads)
    return lowering.template(_build if config.along is None else along)


def _place(threads: int, extent: Irregular) -> Placed:
    index_space, phases = plan_extent(extent, threads)
    return Placed(_native.pack((index_space,))[1], phases, index_space)


def _build(lowering: KernelLowering[_Loaded]) -> Template:
    code, plan = lowering.code(), lowering.plan()
    phases = None if plan is None else struct.pack(f"{len(plan.phases)}q", *plan.phases)
    scratch, decode = [], None
    if code.reduction is not None and not lowering.out_sizes:
        length, dtype, decode = lowering.totals(code.reduction)
        scratch = [Scratch(TOTALS_WORD, partial(np.empty, length, dtype), [])]
    return Template(
        lowering.label,
        [CpuCommand(code.routine, lowering.grain or 0, phases, plan)],
        lowering.written,
        constants=lowering.constants(),
        scratch=scratch,
        decode=decode,
        reduction=code.reduction if lowering.is_partial else None,
        is_reusable=lowering.is_reusable,
    )


def _build_along(threads: int, lowering: KernelLowering[_Loaded]) -> Template:
    code, along = lowering.code().code, lowering.along
    assert code.reduction is not None and along is not None
    sizes, record_size = [1 << bits for bits in lowering.size_bits], code.reduction.record.itemsize
    # The cost of an index is unknown. With the square root, a few slow indices still get several
    # threads, and many quick ones are not cut into more blocks than pays.
    wanted = prod(sizes) // lowering.grain if lowering.grain else isqrt(prod(sizes)) // 2
    blocks = max(1, min(wanted, _MOST_BLOCKS))
    if along.is_scan:
        # A scan long enough for segments has `_MOST_BLOCKS`, which these powers of two divide.
        most_segments = blocks >> (_SCAN_BLOCKS_PER_THREAD * threads - 1).bit_length()
        segments = max(1, min(sizes[0] * record_size // _SCAN_SEGMENT_BYTES, most_segments))
        split = Split(blocks // segments, segments)
        bounds = [phase * split.blocks for phase in range(2 * segments + 1)]
    else:
        split = _split_reduction(along, sizes, blocks, tile_capacity(record_size))
        bounds = [0, split.blocks]
    merge = code.merge if along.is_scan or split.segments > 1 else 0
    routine = _native.Routine(code.chunk, merge, split.width * record_size, code)
    return Template(
        lowering.label,
        [CpuCommand(routine, 1, struct.pack(f"{len(bounds)}q", *bounds))],
        lowering.written,
        constants=lowering.constants(split),
        is_reusable=lowering.is_reusable,
    )


def _split_reduction(along: Along, sizes: list[int], wanted: int, capacity: int) -> Split:
    """Into about `wanted` blocks, which each read memory in runs that are as long as can be."""
    *outer, columns = [size for axis, size in enumerate(sizes) if axis != along.axis] or [1]
    most_segments = max(1, sizes[along.axis] // _SHORTEST_SEGMENT)
    if along.axis == len(sizes) - 1:
        width = max(1, prod(outer) * columns // wanted)
    else:
        # A tile takes a piece out of every row, and each short piece sets the prefetcher back.
        enough = min(wanted, _ENOUGH_BLOCKS)
        width = max(_NARROWEST_TILE, prod(outer) * columns * most_segments // enough)
    width = min(width, columns, capacity)
    tiles = prod(outer) * -(-columns // width)
    segments = max(1, min(wanted // tiles, most_segments))
    return Split(min(tiles * segments, wanted), segments, width)


class _Interpreted(HostCall):
    """A kernel that runs as plain Python, on a host thread."""

    def __init__(self, config: LaunchConfig) -> None:
        checked_options(config)
        self._spec, self._arrays, self._is_partial = (
            spec_of(config),
            config.arrays,
            config.is_partial,
        )
        self._outs, self._result = [out.owner for out in config.outs], config.result
        adopted = iter(undeclared(config.arrays[len(self._outs) :]))

        def as_numpys(value: Any) -> Any:
            if isinstance(value, tuple):
                return rebuild_tuple(value, list(map(as_numpys, value)))
            return next(adopted) if is_array(undeclared(value)) else value

        args, captured = as_numpys(config.args), list(map(as_numpys, config.captured))
        super().__init__(partial(self._run, indices_of(config.extent), args, captured))

    @property
    def label(self) -> str:
        return self._spec.name

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        written = (True,) * len(self._outs) + Access(self._spec).written
        return _native.split_operands(self._arrays, written)

    def _run(self, *call: Any) -> object:
        if self._spec.along is not None:
            interpret_along(self._spec, self._outs, *call)
            return self._result
        if (result := interpret(self._spec, *call)) is None:
            return None
        reduction, totals = result
        if self._is_partial:
            return reduction, reduction.parts(totals)
        if not self._outs:
            return reduction.values(totals)
        (out,) = self._outs
        reduction.check_out_size(out.size)
        reduction.check_out_dtype(self.label, out.dtype)
        out.flat = reduction.values(totals)
        return self._result


def lower_copy(
    dst: ArrayRef, src: ArrayRef, rows: int | None, may_overlap: bool, result: object
) -> Template | Operation:
    _check_on_host(dst)
    _check_on_host(src)
    if may_overlap:
        return HostThreadCopy(dst.owner, src.owner, result)
    axes = copy_axes(View(*dst.region), View(*src.region), rows)
    return _copy_template("memcpy" if rows is None else "copy_rows", dst.dtype.itemsize, axes)


def lower_accumulate(dst: ArrayRef, src: ArrayRef, rows: int, op: Op) -> Template:
    axes = copy_axes(View(*dst.region), View(*src.region), rows)
    return _copy_template("accumulate", dst.dtype.itemsize, axes, codes_for(op, dst.dtype))


def lower_fill(dst: ArrayRef) -> Template:
    _check_on_host(dst)
    view = View(*dst.region)
    axes = [axis._replace(src_stride=0) for axis in copy_axes(view, view)]
    return _copy_template("fill", view.itemsize, axes)


def _copy_template(
    label: str, itemsize: int, axes: list[Axis], codes: tuple[int, int] | None = None
) -> Template:
    layout = np.array([itemsize, *(codes or (0, 0)), len(axes), *chain(*axes)], np.int64)
    routine = _native.ACCUMULATE if codes else _native.COPY
    return Template(
        label,
        [CpuCommand(routine, max(1, _CHUNK_BYTES // max(1, itemsize)), keep=layout)],
        (True, False, False, False),
        constants=[(_native.LAYOUT_WORD, struct.pack("Q", layout.ctypes.data))],
        is_copy=True,
    )


def _check_on_host(array: ArrayRef) -> None:
    if array.device is not None:
        raise TypeError(
            f"the array is on {array.device.device} and the queue on the CPU; "
            "use a queue of that GPU, which can copy in any direction"
        )


class HostThreadCopy(HostCall):
    """A copy that NumPy makes, on a host thread. The views may overlap."""

    is_copy = True

    def __init__(
        self, dst: NDArray[Any], src: NDArray[Any], result: object, label: str = "memcpy"
    ) -> None:
        super().__init__(_copy, (dst, src, result))
        self._label = label

    @property
    def label(self) -> str:
        return self._label

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return self.args[1:2], self.args[:1]


def _copy(dst: NDArray[Any], src: NDArray[Any], result: object) -> object:
    dst[...] = src.copy() if View.of(dst).may_overlap(View.of(src)) else src
    return result
