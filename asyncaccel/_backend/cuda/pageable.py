"""Copies between a GPU and pageable memory, which the driver would make the caller wait for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from ..._task import Task
from ..arrays import Array
from ..layout import View, copy_axes, is_one_block, pieces
from . import driver, staging
from .calls import StreamCall
from .gpu import Gpu
from .lane import CudaOperation
from .strided import plan_copy, strided_kernel


class PageableCopy(StreamCall):
    label = "memcpy"
    is_copy = True

    def __init__(self, gpu: Gpu, dst: Array, src: Array, fresh: bool, result: Any) -> None:
        self._dst, self._src, self._fresh, self._result = dst, src, fresh, result
        self._upload = isinstance(src, np.ndarray)
        host, device = (src, View.of(dst)) if self._upload else (dst, View.of(src))
        # In the order of the device's memory, so that the staged pieces are blocks there.
        axes = sorted(range(host.ndim), key=lambda axis: -abs(device.strides[axis]))
        self._host, self._device = host.transpose(axes), device.transposed(axes)
        super().__init__(_copy_in_chunks, (gpu, self._host, self._device, self._upload, result))
        # Earlier tasks may still be writing the source, and the host cannot wait on the stream.
        self.on_lane = fresh or not self._upload
        packed = self._device._replace(strides=_c_strides(self._device))
        if not is_one_block(copy_axes(self._device, packed), host.itemsize):
            self.prerequisites = strided_kernel(gpu).prerequisites

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return (self._src,), (self._dst,)

    def start(self, task: Task[Any]) -> None:
        lane = task._lane
        with lane.gpu.current():
            block = staging.small_block(self._host)
        if block is None:
            super().start(task)
            return
        small = _SmallCopy(lane.gpu, block, self._host, self._device, self._upload, self._result)
        lane.issue(task, small, followable=self._upload or self._fresh)


def _c_strides(view: View) -> tuple[int, ...]:
    strides, stride = [], view.itemsize
    for length in reversed(view.shape):
        strides.append(stride)
        stride *= length
    return tuple(reversed(strides))


def _enqueue(gpu: Gpu, staged: NDArray[Any], device: View, upload: bool, stream: int) -> None:
    dst, src = (device, View.of(staged)) if upload else (View.of(staged), device)
    for call in plan_copy(gpu, dst, src).calls:
        call(stream)


class _SmallCopy(CudaOperation):
    label = "memcpy"

    def __init__(
        self,
        gpu: Gpu,
        block: staging.SmallBlock,
        host: NDArray[Any],
        device: View,
        upload: bool,
        result: Any,
    ) -> None:
        self._gpu, self._block, self._host, self._device = gpu, block, host, device
        self._upload, self._result = upload, result

    def enqueue(self, stream: int) -> None:
        if self._upload:
            self._block.array[...] = self._host
        _enqueue(self._gpu, self._block.array, self._device, self._upload, stream)

    def result(self) -> Any:
        if not self._upload:
            self._host[...] = self._block.array
        return self._result


def _copy_in_chunks(gpu: Gpu, host: NDArray[Any], device: View, upload: bool, result: Any) -> Any:
    """While one chunk crosses the bus, this thread fills or empties the other."""
    stream = cupy.cuda.get_current_stream().ptr
    events = [gpu.take_event(False), gpu.take_event(False)]
    arriving: list[tuple[NDArray[Any], NDArray[Any]] | None] = [None, None]

    def free(slot: int) -> None:
        driver.wait_for_event(events[slot])
        if pair := arriving[slot]:
            pair[0][...] = pair[1]

    # Earlier work may take long, and other transfers should have the buffers meanwhile.
    driver.record_event(events[0], stream)
    driver.wait_for_event(events[0])
    with staging.chunk_pair(host.nbytes) as buffers:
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
                _enqueue(gpu, staged, device.part(index), upload, stream)
                driver.record_event(events[slot], stream)
            free(1 - slot)
            free(slot)
        except BaseException:
            gpu.stranded.append(buffers)
            raise
    gpu.spare_events[False] += events
    return result
