"""Copies and fills in host memory."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import chain
from math import prod
from typing import Any

from numpy.typing import NDArray

from ... import _native
from ..._task import HostCall, Operation
from ..layout import View, copy_axes
from .lane import CpuOperation

#: Chunks of this size are worth a thread of their own.
_CHUNK_BYTES = 1 << 18


class Marker(CpuOperation):
    __slots__ = ()

    label = "marker"
    follows_all = precedes_all = True

    def __init__(self) -> None:
        self.routine, self.words, self.extent, self.grain = None, b"", 0, 0


class Placeholder(Marker):
    __slots__ = ()

    follows_all = precedes_all = cancellable = False


class Copy(CpuOperation):
    """A copy between views that share no element. A 0-d source fills the destination."""

    __slots__ = ("_label", "_reads", "_result", "_writes")

    is_copy = True

    def __init__(
        self,
        label: str,
        dst: NDArray[Any],
        src: NDArray[Any],
        result: Any = None,
        dst_rows: NDArray[Any] | None = None,
        src_rows: NDArray[Any] | None = None,
    ) -> None:
        lists = [rows for rows in (dst_rows, src_rows) if rows is not None]
        self._label, self._result = label, result
        self._reads, self._writes = (src, *lists), (dst,)
        to, source = View.of(dst), View.of(src)
        if src.ndim == 0:
            source = source._replace(strides=(0,) * dst.ndim)
        axes = copy_axes(to, source, len(lists[0]) if lists else None)
        words = (
            to.pointer,
            source.pointer,
            *(0 if rows is None else _native.address(rows) for rows in (dst_rows, src_rows)),
            dst.itemsize,
            len(axes),
            *chain.from_iterable(axes),
        )
        self.routine = _native.COPY
        self.words = struct.pack(f"{len(words)}q", *words)
        self.extent = prod(axis.length for axis in axes)
        self.grain = max(1, _CHUNK_BYTES // dst.itemsize)

    @property
    def label(self) -> str:
        return self._label

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return self._reads, self._writes

    def result(self) -> Any:
        return self._result


class HostThreadCopy(HostCall):
    """A copy that NumPy makes, on a host thread. The views may overlap."""

    is_copy = True

    def __init__(
        self, dst: NDArray[Any], src: NDArray[Any], result: Any, label: str = "memcpy"
    ) -> None:
        super().__init__(_copy, (dst, src, result))
        self._label = label

    @property
    def label(self) -> str:
        return self._label

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return self.args[1:2], self.args[:1]


def _copy(dst: NDArray[Any], src: NDArray[Any], result: Any) -> Any:
    dst[...] = src.copy() if View.of(dst).may_overlap(View.of(src)) else src
    return result


def copy(dst: NDArray[Any], src: NDArray[Any], result: Any) -> Operation:
    if View.of(dst).may_overlap(View.of(src)):
        return HostThreadCopy(dst, src, result)
    return Copy("memcpy", dst, src, result)
