"""What all queues of one GPU share: its context, properties, streams and pooled memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from math import prod
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from ... import _native
from ..._array import Array
from ..._errors import DeviceError
from ..._task import BackgroundInit
from ..device import MemoryInfo
from . import driver, pinned
from .allocator import SharedCache, StreamAllocator
from .slabs import Slabs

#: Every GPU that the process sees, by its number.
gpus: list[Gpu] = []
_RECORDS_AT_A_TIME = 128
#: Larger scratch is not cut from slabs, which it would double for little gain.
_MAX_SLAB_BLOCK_BYTES = 1 << 21
#: A template keeps up to 256 spares of each size, so larger ones go back to their pool instead.
_MAX_SPARE_BYTES = 1 << 16


class _Current:
    __slots__ = ("_entered", "_gpu", "_mode", "_previous", "_stream")

    def __init__(self, gpu: Gpu, stream: Any) -> None:
        self._gpu, self._stream = gpu, stream
        self._mode: int | None = None
        self._previous: Any = None

    def __enter__(self) -> None:
        self._entered = self._gpu.enter()
        try:
            # Otherwise an allocation or a wait here would ruin another thread's graph capture.
            self._mode = self._gpu.exchange_capture_mode()
            if self._stream is not None:
                previous = cupy.cuda.get_current_stream()
                self._stream.__enter__()
                self._previous = previous
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            if self._previous is not None:
                self._stream.__exit__(None, None, None)
                self._previous.use()  # leaving a `with` forgets a stream that was set by `use`
            if self._mode is not None:
                self._gpu.exchange_capture_mode(self._mode)
        finally:
            if self._entered:
                self._gpu.leave()


class Gpu(_native.Context):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        #: Streams are never destroyed: a program may keep the handle that `queue.native` gave it,
        #: and CuPy's pool would strand what that program allocated on the stream.
        self.streams: list[Any] = []
        self.spare_streams: dict[int, list[tuple[StreamAllocator, _native.Worker]]] = {}
        self.cache = SharedCache(self)
        #: The kernel of `strided.cu`, once something has needed it.
        self.strided_kernel: BackgroundInit[Any] | None = None
        self._scratch_pool = cupy.cuda.MemoryPool()
        self._device_slabs = Slabs(_device_slab)
        self._pinned_slabs = Slabs(self._pinned_slab)
        #: Scratch of reductions that have ended, by whether it is pinned, its length and its dtype.
        self._spare_scratch: dict[tuple[bool, int, np.dtype[Any]], list[Array]] = {}
        self._spare_records: list[Array] = []

    def retain(self) -> int:
        return int(driver.call(driver.api.cuDevicePrimaryCtxRetain, self.index))

    def current(self, stream: Any = None) -> _Current:
        """Make this GPU and `stream` current for CuPy and the driver. Never across an await."""
        return _Current(self, stream)

    def fault_error(self) -> DeviceError:
        return DeviceError(
            f"cuda:{self.index} has faulted: {self.fault}. It cannot be used again by this "
            "process; compute-sanitizer finds bad addresses in kernels that do not check theirs"
        )

    @cached_property
    def properties(self) -> dict[str, Any]:
        return dict(cupy.cuda.runtime.getDeviceProperties(self.index))

    @property
    def capability(self) -> tuple[int, int]:
        return self.properties["major"], self.properties["minor"]

    @cached_property
    def import_stream(self) -> Any:
        """Other libraries make it wait for the arrays that they export. Nothing runs on it."""
        with self.current():
            return cupy.cuda.Stream(non_blocking=True)

    @cached_property
    def service_stream(self) -> Any:
        """Current while kernels are prepared, to keep that off the default stream."""
        with self.current():
            return cupy.cuda.Stream(non_blocking=True)

    @property
    def _device_pools(self) -> tuple[Any, ...]:
        return cupy.get_default_memory_pool(), self._scratch_pool, self._device_slabs.pool

    def memory_info(self) -> MemoryInfo:
        self.check_usable()
        spares = [each for key, each in list(self._spare_scratch.items()) if not key[0]]
        spare = sum(array.data.mem.size for arrays in spares for array in tuple(arrays))
        with self.current():
            self.cache.collect()
            spare += self.cache.held_bytes()
            free, total = cupy.cuda.runtime.memGetInfo()
            used = sum(pool.used_bytes() for pool in self._device_pools) - spare
            cached = sum(pool.free_bytes() for pool in self._device_pools) + spare
        return MemoryInfo(free, total, used, cached)

    def trim(self) -> None:
        for arrays in (*self._spare_scratch.values(), self._spare_records):
            arrays.clear()
        with self.current():
            self.cache.collect(wait=True)
            for pool in (*self._device_pools, self._pinned_slabs.pool):
                pool.free_all_blocks()
            pinned.trim()

    def pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        self.check_usable()
        with self.current():
            return pinned.empty(self, shape, dtype)

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        # Whatever uses this pool's blocks holds them until it has ended, so they need no stream.
        with self.current(cupy.cuda.Stream.null):
            return self.allocate(self._scratch_pool.malloc, shape, dtype)

    def small_scratch(
        self, word: int, length: int, dtype: np.dtype[Any], *, is_pinned: bool
    ) -> _native.Scratch:
        """Scratch that each run takes from spares, as a pool would cost more than a short run."""
        size = length * dtype.itemsize
        if not 0 < size <= _MAX_SLAB_BLOCK_BYTES:
            allocate = self.pinned if is_pinned else self.scratch
        else:
            allocate = self._from_pinned_slab if is_pinned else self._from_device_slab
        key = is_pinned, length, dtype
        spares = self._spare_scratch.setdefault(key, []) if size <= _MAX_SPARE_BYTES else None
        return _native.Scratch(word, partial(allocate, (length,), dtype), spares)

    def _from_device_slab(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        with self.current(cupy.cuda.Stream.null):
            return self.allocate(self._device_slabs.malloc, shape, dtype)

    def _from_pinned_slab(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        self.check_usable()
        with self.current(cupy.cuda.Stream.null):
            block = self._pinned_slabs.malloc(prod(shape) * dtype.itemsize)
        return pinned.over(block.mem, shape, dtype)

    def _pinned_slab(self, size: int) -> Any:
        slab = self.pinned((size,), np.dtype(np.uint8))
        memory = cupy.cuda.UnownedMemory(slab.ctypes.data, size, slab, self.index)
        return cupy.cuda.MemoryPointer(memory, 0)

    def failure_record(self, word: int) -> _native.Scratch:
        """Page-locked, so that a task's end is followed by a look at it and not by a copy."""
        return _native.Scratch(word, self._new_record, self._spare_records)

    def _new_record(self) -> NDArray[Any]:
        """Any launch may need one, so they are made many at a time."""
        shape = _RECORDS_AT_A_TIME, _native.RECORD_WORDS
        records = self._from_pinned_slab(shape, np.dtype(np.int64))
        records[...] = 0
        self._spare_records.extend(records[1:])
        return records[0, :]

    def allocate(
        self, malloc: Callable[[int], Any], shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Array:
        self.check_usable()
        size = prod(shape) * dtype.itemsize
        for last_try in (False, True):
            try:
                if size <= self.properties["totalGlobalMem"]:
                    return _array(shape, dtype, malloc(size))
            except (MemoryError, cupy.cuda.runtime.CUDARuntimeError) as error:
                # Only a pool turns the runtime's error into a MemoryError.
                if getattr(error, "status", driver.OUT_OF_MEMORY) != driver.OUT_OF_MEMORY:
                    raise
                if not last_try:
                    self.trim()  # each pool frees only its own cache
        free, total, used, _ = self.memory_info()
        with self.current():
            limit = cupy.get_default_memory_pool().get_limit()
        raise MemoryError(
            f"cannot allocate {size:,} bytes for shape {shape} of {dtype} on cuda:{self.index}: "
            f"{free:,} of {total:,} are free, and arrays of this process hold {used:,}"
            + (f"; CuPy's pool has a limit of {limit:,}, which set_limit raises" if limit else "")
        )


def _device_slab(size: int) -> Any:
    return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)


def _array(shape: tuple[int, ...], dtype: np.dtype[Any], memory: Any) -> Array:
    try:
        return cupy.ndarray(shape, dtype, memory)
    except ValueError as error:
        raise TypeError(f"CuPy cannot hold dtype {dtype}: {error}") from None
