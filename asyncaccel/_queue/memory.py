"""A queue's methods for allocating, copying and filling."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._array import Array, array_ref, host_values
from .._backend.checks import Shape, checked_shape
from .._backend.device import PITCH_BYTES
from .._native import checked_dtype, fill_item
from .._task import After, Operation, Task, graph, step
from .._task.internal import checkpoint
from .base import BaseQueue
from .pending_writes import LateSnapshot

_NUMBERS = (float, int, complex, np.number)


class MemoryMethods(BaseQueue):
    def empty(self, shape: Shape, dtype: DTypeLike = float, *, pitched: bool = False) -> Array:
        """A new, uninitialised array on the device, given at once.

        Like the other new arrays, it is valid for later work on this queue, and elsewhere
        `after=queue.marker()`. `pitched` starts each row at a multiple of 512 bytes.
        """
        self._check_can_allocate()
        shape, dtype = checked_shape(shape), checked_dtype(dtype)
        if not pitched or len(shape) < 2 or 0 in shape:
            return self._backend.empty(self._executor, shape, dtype)
        step = int(np.lcm(PITCH_BYTES, dtype.itemsize)) // dtype.itemsize
        padded = (*shape[:-1], -(-shape[-1] // step) * step)
        return self._backend.empty_aligned(self._executor, padded, dtype)[..., : shape[-1]]

    def zeros(self, shape: Shape, dtype: DTypeLike = float) -> Array:
        """A new array of zeros."""
        return self._full(shape, np.zeros((), checked_dtype(dtype)))

    def full(self, shape: Shape, value: Any, dtype: DTypeLike | None = None) -> Array:
        """A new array filled with `value`, by default of that value's dtype."""
        self._check_fill_value(value)
        return self._full(shape, fill_item(value, dtype))

    def empty_like(self, array: Array, dtype: DTypeLike | None = None) -> Array:
        """`empty`, in C order, with the shape and dtype of an array from any device."""
        like = array_ref(array)
        return self.empty(like.shape, like.dtype if dtype is None else dtype)

    def zeros_like(self, array: Array, dtype: DTypeLike | None = None) -> Array:
        """`zeros`, in C order, with the shape and dtype of an array from any device."""
        like = array_ref(array)
        return self.zeros(like.shape, like.dtype if dtype is None else dtype)

    def _full(self, shape: Shape, item: NDArray[Any]) -> Array:
        self._check_can_allocate()
        return self._initialised(*self._backend.full(self._executor, checked_shape(shape), item))

    def _check_fill_value(self, value: object) -> None:
        if not isinstance(value, _NUMBERS):
            self._check_not_pending(value, "a fill reads its value", "fill in a kernel")

    def _check_can_allocate(self) -> None:
        self._check_usable()
        if self._recording is not None:
            raise self._recording.refuse(
                "a graph cannot allocate", "make the array before the `with` block"
            )

    def _initialised(self, array: Array, filling: Operation | None) -> Array:
        if filling is None:
            return array
        if self._is_called_by_own_task():
            # In the queue's order the fill would come after the caller, and wipe what that writes.
            step(filling, self._executor).wait()
        else:
            self._submit(filling, essential=True)
        return array

    def to_device(self, host: ArrayLike, dtype: DTypeLike | None = None) -> Array:
        """A new array with the values that `host` has now. Always a copy, in C order.

        If earlier work of this queue is still to write `host`, they are those that it leaves.
        For an upload in queue order and without the extra copy, use `empty` and `memcpy`.
        """
        self._check_can_allocate()
        if isinstance(host, Task):
            raise TypeError(
                "to_device reads its array at the call, and a Task has none yet; await it first, "
                "or allocate the array and use queue.memcpy(array, task)"
            )
        values = host_values(host, "the argument of to_device")
        if not isinstance(values, np.ndarray):
            self._check_not_pending(values, "to_device reads a list", "upload each array by itself")
            snapshot = np.array(values, dtype, order="C")
        else:
            dtype = _in_native_order(values.dtype) if dtype is None else dtype
            if writers := self._writers_of((values,)):
                snapshot = self._snapshot_after(writers, values, dtype)
            else:
                snapshot = np.array(values, dtype, order="C")
        checked_dtype(snapshot.dtype)
        return self._initialised(*self._backend.upload(self._executor, snapshot))

    def _snapshot_after(
        self, writers: tuple[Task[Any], ...], source: NDArray[Any], dtype: DTypeLike
    ) -> NDArray[Any]:
        converted = np.array(np.empty(0, source.dtype), dtype)  # raises if it is impossible
        snapshot = np.empty(source.shape, checked_dtype(converted.dtype))
        taking = LateSnapshot(source, snapshot)
        # It is taken as soon as the writers end. The queue's own task holds later work until then,
        # and reports a failure.
        with graph.lock:
            taken = checkpoint(writers, taking.take)
        self._submit(taking, taken, essential=True)
        return snapshot

    def to_host(
        self,
        array: Array,
        out: NDArray[Any] | None = None,
        *,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
        priority: int = 0,
    ) -> Task[NDArray[Any]]:
        """A Task for a NumPy copy of `array`: a new one, or `out`."""
        if out is None and self._recording is not None:
            raise self._recording.refuse(
                "a replay gives no results", "pass to_host a host array as out="
            )
        if isinstance(array, Task) or isinstance(out, Task):
            copy, after = self._deferred("to_host", after, self._download, array, out)
        else:
            copy = self._download(array, out)
        return self._submit(copy, after, name or "to_host", timed, keep, priority)

    def _download(self, array: Array, out: Array | None) -> Operation:
        source = array_ref(array)
        if out is None:
            target = np.empty(source.shape, source.dtype)
            return self._backend.copy(target, source.owner, fresh=True, result=target)
        if (given := array_ref(out, "out")).device is not None:
            raise TypeError("to_host needs a host array as `out`; use memcpy between device arrays")
        result = out if isinstance(out, np.ndarray) else given.owner
        return self._backend.memcpy(given.owner, source.owner, result=result)

    def memcpy(
        self,
        dst: Array,
        src: Array,
        *,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
        priority: int = 0,
    ) -> Task[None]:
        """Copy `src` into `dst`, which have one shape and dtype, in any direction.

        `src` is read when the task runs. Views may have any strides, and may overlap.
        """
        if isinstance(dst, Task) or isinstance(src, Task):
            copy, after = self._deferred("memcpy", after, self._backend.memcpy, dst, src)
        else:
            copy = self._backend.memcpy(dst, src)
        return self._submit(copy, after, name, timed, keep, priority)

    def fill(
        self,
        array: Array,
        value: Any,
        *,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
        priority: int = 0,
    ) -> Task[None]:
        """Set every element to the scalar `value`, converted as NumPy would."""
        self._check_fill_value(value)
        if isinstance(array, Task):
            now = value.copy() if isinstance(value, np.ndarray | np.void) else value
            fill, after = self._deferred("fill", after, self._backend.fill, array, now)
        else:
            fill = self._backend.fill(array, value)
        return self._submit(fill, after, name, timed, keep, priority)

    def memset(
        self,
        array: Array,
        byte: int,
        *,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
        priority: int = 0,
    ) -> Task[None]:
        """Set every byte of every element to `byte`. The gaps of a strided view are left alone."""
        if not 0 <= operator.index(byte) <= 255:
            raise ValueError(f"memset takes a byte from 0 to 255, not {byte}; use fill for values")
        if isinstance(array, Task):
            fill, after = self._deferred("memset", after, self._set_bytes, array, byte)
        else:
            fill = self._set_bytes(array, byte)
        return self._submit(fill, after, name or "memset", timed, keep, priority)

    def _set_bytes(self, array: Array, byte: int) -> Operation:
        target = array_ref(array)
        item = bytes([byte]) * target.dtype.itemsize
        return self._backend.fill(target.owner, item, is_raw=True)


def _in_native_order(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """No kernel takes the other byte order, and no GPU holds it."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")
