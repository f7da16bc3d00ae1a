"""Plans the driver calls that copy or fill memory which one GPU can reach."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from itertools import chain
from math import gcd, prod
from typing import Any, NamedTuple, TypeAlias

import cupy

from ..._task import Preparation
from ..layout import Axis, View, copy_axes, is_one_block
from . import driver
from .gpu import Gpu

_MAX_AXES = 24
_PATTERN_BYTES = 256
_BLOCK = 256
_MAX_BLOCKS = 1 << 16
_PLAN = struct.Struct(f"7q{3 * _MAX_AXES}q{_PATTERN_BYTES}s")

#: Takes the stream.
DriverCall: TypeAlias = Callable[[int], object]


class Moves(NamedTuple):
    calls: list[DriverCall]
    #: The kernel that must be loaded first, if one is used.
    kernel: Preparation[Any] | None = None


_kernels: dict[Gpu, Preparation[Any]] = {}


def strided_kernel(gpu: Gpu) -> Preparation[Any]:
    def load() -> Any:
        source = files(__package__).joinpath("strided.cu").read_text()
        options = (f"-DMAX_AXES={_MAX_AXES}", f"-DPATTERN_BYTES={_PATTERN_BYTES}")
        with gpu.current():
            return cupy.RawKernel(source, "asyncaccel_strided", options).kernel

    if gpu not in _kernels or _kernels[gpu].error:  # memory may have been short: try again
        _kernels[gpu] = Preparation(load)
    return _kernels[gpu]


def plan_copy(
    gpu: Gpu, dst: View, src: View, rows: int | None = None, dst_rows: int = 0, src_rows: int = 0
) -> Moves:
    """`dst_rows` and `src_rows` are the addresses of `rows` indices, or 0."""
    axes = copy_axes(dst, src, rows)
    if any(axis.length == 0 for axis in axes):
        return Moves([])
    if rows is None and is_one_block(axes, dst.itemsize):
        return Moves(
            [partial(driver.copy, dst.pointer, src.pointer, axes[0].length * dst.itemsize)]
        )
    kernel = strided_kernel(gpu)
    pointers = (dst.pointer, src.pointer, dst_rows, src_rows)
    return Moves([_kernel_call(kernel, pointers, axes, dst.itemsize)], kernel)


def plan_fill(gpu: Gpu, dst: View, item: bytes) -> Moves:
    if 0 in dst.shape:
        return Moves([])
    axes = copy_axes(dst, dst._replace(strides=(0,) * len(dst.shape)))
    if len(axes) == 1 and axes[0].dst_stride == len(item):
        for size, memset in driver.memset.items():
            if item == item[:size] * (len(item) // size) and dst.pointer % size == 0:
                count = axes[0].length * len(item) // size
                return Moves(
                    [partial(memset, dst.pointer, int.from_bytes(item[:size], "little"), count)]
                )
    axes = [axis._replace(src_stride=0) for axis in axes]
    kernel = strided_kernel(gpu)
    parts = {at: item[at : at + _PATTERN_BYTES] for at in range(0, len(item), _PATTERN_BYTES)}
    calls = [
        _kernel_call(kernel, (dst.pointer + at, 0, 0, 0), axes, len(part), part)
        for at, part in parts.items()
    ]
    return Moves(calls, kernel)


def _kernel_call(
    kernel: Preparation[Any],
    pointers: tuple[int, int, int, int],
    axes: list[Axis],
    itemsize: int,
    pattern: bytes = b"",
) -> DriverCall:
    """Items move as the widest words that every address allows."""
    word = gcd(8, itemsize, *pointers[:2], *chain.from_iterable(axis[1:] for axis in axes))
    if word < itemsize:
        axes = [*axes, Axis(itemsize // word, word, word)]
    if len(axes) > _MAX_AXES:
        raise ValueError(f"a GPU copies at most {_MAX_AXES - 1} strided axes, not {len(axes) - 1}")
    count = prod(axis.length for axis in axes)
    unused = (0,) * 3 * (_MAX_AXES - len(axes))
    words = _PLAN.pack(*pointers, word, len(axes), count, *chain(*axes), *unused, pattern)
    grid = (min(-(-count // _BLOCK), _MAX_BLOCKS), 1, 1)
    return lambda stream: driver.launch(kernel.get().ptr, grid, (_BLOCK, 1, 1), 0, words, stream)
