"""Copies between a GPU and pageable memory, which the driver would make the caller wait for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import cupy
import numpy as np
from numpy.typing import NDArray

from ..._array import Array
from ..._array.layout import pieces
from ..._native import Work
from ..._task import Task
from . import driver, staging
from .calls import StreamCall, executor_of
from .strided import strided_kernel

if TYPE_CHECKING:
    from .backend import CudaBackend


class PageableCopy(StreamCall):
    """Goes through page-locked memory: at once if it is small, and otherwise on a host thread."""

    label = "memcpy"
    is_copy = True

    def __init__(
        self, backend: CudaBackend, dst: Array, src: Array, fresh: bool, result: object
    ) -> None:
        self._dst, self._src, self._fresh = dst, src, fresh
        upload = isinstance(src, np.ndarray)
        host, device = (src, dst) if upload else (dst, src)
        if not device.flags.c_contiguous:
            # In the order of the device's memory, so that the staged pieces may be blocks there.
            axes = sorted(range(host.ndim), key=lambda axis: -abs(device.strides[axis]))
            host, device = host.transpose(axes), device.transpose(axes)
        super().__init__(_copy_in_chunks, (backend, host, device, upload, result))
        # Earlier tasks may still be writing the source, and the host cannot wait on the stream.
        self.on_device = fresh or not upload
        if not device.flags.c_contiguous:
            self.prerequisites = strided_kernel(backend.gpu).prerequisites

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return (self._src,), (self._dst,)

    def operands(self) -> Sequence[Any]:
        return self._src, self._dst

    def start(self, task: Task[Any]) -> None:
        backend, host, device, upload, result = self.args
        block = staging.small_block(backend.gpu, host)
        if block is None:
            super().start(task)
            return
        if upload:
            block.array[...] = host

        def unstage(error: BaseException | None) -> object:
            if error is not None:
                raise error
            if not upload:
                host[...] = block.array
            return result

        work = _staged_copy(backend, block.array, device, upload)
        executor_of(task).issue(task, work, unstage, upload or self._fresh)


def _staged_copy(backend: CudaBackend, staged: NDArray[Any], device: Array, upload: bool) -> Work:
    return cast(Work, backend.copy(device, staged) if upload else backend.copy(staged, device))


def _copy_in_chunks(
    backend: CudaBackend, host: NDArray[Any], device: Array, upload: bool, result: object
) -> object:
    """While one chunk crosses the bus, this thread fills or empties the other."""
    gpu, stream = backend.gpu, cupy.cuda.get_current_stream().ptr
    events = [gpu.take_event(), gpu.take_event()]
    arriving: list[tuple[NDArray[Any], NDArray[Any]] | None] = [None, None]

    def free(slot: int) -> None:
        driver.call(driver.api.cuEventSynchronize, events[slot])
        if pair := arriving[slot]:
            pair[0][...] = pair[1]

    # Earlier work may take long, and other transfers should have the buffers meanwhile.
    driver.call(driver.api.cuEventRecord, events[0], stream)
    free(0)
    with staging.chunk_pair(gpu, host.nbytes) as buffers:
        try:
            for number, index in enumerate(
                pieces(host.shape, staging.CHUNK_BYTES // host.itemsize)
            ):
                slot, part = number % 2, host[index] if index else host
                free(slot)
                staged = np.ndarray(part.shape, part.dtype, buffers[slot])
                if upload:
                    staged[...] = part
                else:
                    arriving[slot] = (part, staged)
                there = device[index] if index else device
                _staged_copy(backend, staged, there, upload).enqueue(stream)
                driver.call(driver.api.cuEventRecord, events[slot], stream)
            free(1 - slot)
            free(slot)
        except BaseException:
            gpu.stranded.append(buffers)
            raise
    for event in events:
        gpu.return_event(event)
    return result
