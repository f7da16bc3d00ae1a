"""Gathering listed rows of an array into a buffer, and scattering them back."""

from __future__ import annotations

from math import gcd, prod
from typing import Any

import numpy as np

from ..._array import Array
from ..._backend import Backend
from ..._kernel import Op
from ..._task import Operation, Task, step
from .. import staging
from .plan import Rows, as_run


class Selection:
    """Some rows of any array with the shape and strides of `like`.

    The first `axes` axes count as one, in C order. Row `k` goes with the buffer's row `places[k]`,
    or without `places` with its row `k`.
    """

    def __init__(
        self, backend: Backend, like: Array, axes: int, rows: Rows, places: Rows | None = None
    ) -> None:
        self._backend = backend
        self._shape: tuple[int, ...] | None = None
        self._strides: tuple[int, ...] | None = None
        self._flips: tuple[slice, ...] = ()
        if axes > 1:
            self._shape = (prod(like.shape[:axes]), *like.shape[axes:])
            if not like.flags.c_contiguous:
                rows = self._flatten_by_strides(like, axes, rows)
        #: As rows of `flat(array)`.
        self.rows = rows
        self._run = as_run(rows) if places is None else None
        self._index = self._run or rows
        self._places = slice(None) if places is None else places
        #: Tasks that put the index lists on the GPU.
        self.uploads: tuple[Task[Any], ...] = ()
        self._device_rows = None if self._run else self._upload(rows)
        self._device_places = None if places is None else self._upload(places)

    def _flatten_by_strides(self, like: Array, axes: int, rows: Rows) -> Rows:
        """A view that steps by the common divisor of the strides reaches every cell."""
        lengths, strides = like.shape[:axes], like.strides[:axes]
        unit = gcd(*strides) or 1
        flat, last = np.zeros_like(rows), 0
        for at, length, stride in zip(
            np.unravel_index(rows, lengths), lengths, strides, strict=True
        ):
            flat += (length - 1 - at if stride < 0 else at) * (abs(stride) // unit)
            last += (length - 1) * (abs(stride) // unit)
        self._flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)
        self._shape, self._strides = (last + 1, *like.shape[axes:]), (unit, *like.strides[axes:])
        return flat

    def _upload(self, rows: Rows) -> Array:
        backend = self._backend
        if backend.is_host:
            return rows
        on_device = backend.scratch(rows.shape, rows.dtype)
        self.uploads += (
            step(backend.copy(on_device, rows, fresh=True), staging.side_executor(backend)),
        )
        return on_device

    def flat(self, array: Array) -> Array:
        """A view of `array` that has the rows along its first axis."""
        if self._shape is None:
            return array
        if self._strides is None:
            return array.reshape(self._shape)
        as_strided = self._backend.xp.lib.stride_tricks.as_strided
        return as_strided(array[self._flips], self._shape, self._strides)

    def gather_now(self, array: Array, buffer: Array) -> None:
        buffer[...] = self.flat(array)[self._index]

    def scatter_now(self, array: Array, buffer: Array) -> None:
        self.flat(array)[self._index] = buffer[self._places]

    def gather(self, array: Array, buffer: Array) -> Operation:
        return self._backend.copy_rows(buffer, self._span(array), src_rows=self._device_rows)

    def scatter(self, array: Array, buffer: Array, op: Op | None = None) -> Operation:
        """With `op`, which needs `places`, the buffer's rows are combined into the array's."""
        rows, places = self._device_rows, self._device_places
        return self._backend.copy_rows(
            self._span(array), buffer, dst_rows=rows, src_rows=places, op=op
        )

    def _span(self, array: Array) -> Array:
        """Adjacent rows need no list, and so on a GPU often no kernel."""
        return self.flat(array)[self._run] if self._run else self.flat(array)
