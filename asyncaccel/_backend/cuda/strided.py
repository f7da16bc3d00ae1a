"""The templates that copy or fill memory which one GPU can reach."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import partial
from importlib.resources import files
from itertools import chain
from math import gcd
from typing import Any, TypeAlias

import cupy
import numpy as np

from ..._array import ArrayRef, View
from ..._array.layout import Axis, copy_axes, is_one_block, packed
from ..._kernel import Op
from ..._native import (
    DST_WORD,
    ITEM_WORD,
    SRC_WORD,
    Command,
    CopyCommand,
    KernelCommand,
    MemsetCommand,
    Scratch,
    Template,
)
from ..._task import BackgroundInit
from ..lowering import template_after
from ..numbers import codes_for
from .gpu import Gpu

_MAX_AXES = 24
_PATTERN_BYTES = 256
_BLOCK = 256
_MAX_BLOCKS = 1 << 16
#: The `Plan` of strided.cu, whose pointers, count and pattern come from a call's words.
_PLAN = struct.Struct(f"40x6q{3 * _MAX_AXES}q{_PATTERN_BYTES}x")
_DST_AT, _SRC_AT, _ROWS_AT, _COUNT_AT = 0, 8, 16, 32
_PATTERN_AT = _PLAN.size - _PATTERN_BYTES
_WRITTEN = (True, False, False, False)

#: A command, or what makes one of the strided kernel once that is loaded.
_Step: TypeAlias = Command | Callable[[Any], Command]


def strided_kernel(gpu: Gpu) -> BackgroundInit[Any]:
    def load() -> Any:
        source = files(__package__).joinpath("strided.cu").read_text()
        options = (f"-DMAX_AXES={_MAX_AXES}", f"-DPATTERN_BYTES={_PATTERN_BYTES}")
        with gpu.current():
            return cupy.RawKernel(source, "asyncaccel_strided", options).kernel

    if gpu.strided_kernel is None or gpu.strided_kernel.error:  # memory may have been short
        gpu.strided_kernel = BackgroundInit(load)
    return gpu.strided_kernel


def copy_template(
    gpu: Gpu, dst: ArrayRef, src: ArrayRef, rows: int | None, may_overlap: bool
) -> Template:
    to, source = View(*dst.region), View(*src.region)
    label, alignment = "memcpy" if rows is None else "copy_rows", gcd(8, dst.pointer, src.pointer)
    if not may_overlap:
        return _template(gpu, label, [_copy(to, DST_WORD, source, SRC_WORD, alignment, rows)])
    aside = packed(source)
    steps = [
        _copy(aside, ITEM_WORD, source, SRC_WORD, alignment),
        _copy(to, DST_WORD, aside, ITEM_WORD, alignment),
    ]
    allocate = partial(gpu.scratch, (src.size * source.itemsize,), np.dtype(np.uint8))
    return _template(gpu, label, steps, [Scratch(ITEM_WORD, allocate)])


def _copy(
    dst: View, dst_word: int, src: View, src_word: int, alignment: int, rows: int | None = None
) -> _Step:
    axes = copy_axes(dst, src, rows)
    if rows is None and is_one_block(axes, dst.itemsize):
        return CopyCommand(dst_word, src_word, dst.itemsize)
    moves = [(dst_word, _DST_AT, 8), (src_word, _SRC_AT, 8), (SRC_WORD + 1, _ROWS_AT, 16)]
    return _strided(axes, dst.itemsize, alignment, moves)


def accumulate_template(gpu: Gpu, dst: ArrayRef, src: ArrayRef, rows: int, op: Op) -> Template:
    """The arrays must be aligned, so that a word is one real number."""
    axes, codes = copy_axes(View(*dst.region), View(*src.region), rows), codes_for(op, dst.dtype)
    assert codes is not None
    moves = [(DST_WORD, _DST_AT, 8), (SRC_WORD, _SRC_AT, 8), (SRC_WORD + 1, _ROWS_AT, 16)]
    word = np.empty(0, dst.dtype).real.itemsize
    return _template(gpu, "accumulate", [_strided(axes, dst.dtype.itemsize, word, moves, 0, codes)])


def fill_template(gpu: Gpu, dst: ArrayRef, period: int) -> Template:
    """The item repeats itself every `period` bytes, unless that is 0."""
    view = View(*dst.region)
    axes, size = copy_axes(view, view), view.itemsize
    if period and is_one_block(axes, size):
        return _template(gpu, "fill", [MemsetCommand(period, size)])
    axes = [axis._replace(src_stride=0) for axis in axes]
    steps = []
    for at in range(0, size, _PATTERN_BYTES):
        part = min(size - at, _PATTERN_BYTES)
        moves = [(DST_WORD, _DST_AT, 8), (ITEM_WORD + at // 8, _PATTERN_AT, part)]
        steps.append(_strided(axes, part, gcd(8, dst.pointer), moves, at))
    return _template(gpu, "fill", steps)


def _strided(
    axes: list[Axis],
    itemsize: int,
    alignment: int,
    moves: list[tuple[int, int, int]],
    dst_offset: int = 0,
    codes: tuple[int, int] = (-1, 0),
) -> _Step:
    """Items move as the widest words that every address allows."""
    word = gcd(alignment, itemsize, *chain.from_iterable(axis[1:] for axis in axes))
    per_item = itemsize // word
    if per_item > 1:
        axes = [*axes, Axis(per_item, word, word)]
    if len(axes) > _MAX_AXES:
        raise ValueError(f"a GPU copies at most {_MAX_AXES - 1} strided axes, not {len(axes) - 1}")
    unused = (0,) * 3 * (_MAX_AXES - len(axes))
    plan = _PLAN.pack(per_item, word, dst_offset, *codes, len(axes), *chain(*axes), *unused)
    return lambda kernel: KernelCommand(
        kernel.ptr,
        (_MAX_BLOCKS, 1, 1),
        (_BLOCK, 1, 1),
        plan,
        [*moves, (0, _COUNT_AT, 8)],
        per_block=max(1, _BLOCK // per_item),
        owner=kernel,
    )


def _template(
    gpu: Gpu, label: str, steps: Sequence[_Step], scratch: Sequence[Scratch] = ()
) -> Template:
    needs = [] if all(isinstance(step, Command) for step in steps) else [strided_kernel(gpu)]

    def build() -> Template:
        commands = [step if isinstance(step, Command) else step(needs[0].get()) for step in steps]
        return Template(label, commands, _WRITTEN, scratch=scratch, is_copy=True)

    return template_after(needs, build, label, _WRITTEN, is_copy=True)
