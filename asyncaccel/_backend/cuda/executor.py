"""A queue's stream, and making it wait for the work of its caller and of other libraries."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import cupy

from ... import _native
from ..._array import array_ref, arrays_in
from ..._task import Operation, Task, step
from ..device import MARKER
from . import foreign
from .allocator import StreamAllocator
from .freeing import FreedOffLoop

if TYPE_CHECKING:
    from .backend import CudaBackend

#: A launch blocks its caller once about 1,000 calls are pending on its stream.
MAX_PENDING_CALLS = 800


class CudaExecutor(_native.StreamExecutor):
    """Its stream goes back to a pool when it is closed or collected."""

    backend: CudaBackend
    allocator: StreamAllocator
    _is_open = False

    def __init__(
        self,
        backend: CudaBackend,
        priority: int,
        adopted: Any = None,
        capacity: int = MAX_PENDING_CALLS,
    ) -> None:
        gpu, is_adopted = backend.gpu, adopted is not None
        self._spares = [] if is_adopted else gpu.spare_streams.setdefault(priority, [])
        try:
            allocator, worker = self._spares.pop()
            allocator.pass_to_new_queue()
        except IndexError:
            stream, worker = adopted, gpu.new_worker()
            if stream is None:
                with gpu.current():
                    stream = cupy.cuda.Stream(non_blocking=True, priority=priority)
                gpu.streams.append(stream)
            allocator = StreamAllocator(gpu.cache, stream, is_adopted=is_adopted)
        super().__init__(backend, gpu, priority, allocator.stream.ptr, worker, capacity, is_adopted)
        self.allocator, self._worker, self._is_open = allocator, worker, True

    @property
    def native(self) -> Any:
        """The stream, noted as exposed to the program. Our own code uses `allocator.stream`."""
        if not self._is_open:
            return None
        self.allocator.is_exposed = not self.is_adopted
        return self.allocator.stream

    def close(self) -> None:
        was_open, self._is_open = self._is_open, False
        if was_open:
            self._spares.append((self.allocator, self._worker))

    __del__ = close

    def caller_work(
        self, operation: Operation, keep: object, in_call: bool = True
    ) -> tuple[tuple[Task[Any], ...], object]:
        backends, streams = {self.backend}, set()
        slow_to_free = [array for array in arrays_in((keep,)) if foreign.is_unpooled(array)]
        for array in map(array_ref, operation.operands()):
            if array.device is not None:
                backends.add(array.device)
            if array.flags & _native.UNPOOLED:
                slow_to_free.append(array.owner)
            if array.stream is not None:
                streams.add(array.stream)
                array.owner.data.mem.stream_of_writer = None  # it may be gone by a later call
        for backend in backends if in_call else ():
            streams.add((backend.index, cupy.cuda.get_current_stream(backend.index).ptr))
        own = (self.backend.index, self.pointer)
        busy = [each for each in streams if foreign.is_busy(*each) and each != own]
        tasks = tuple(_mark(self.backend.siblings[index], stream) for index, stream in busy)
        return tasks, (FreedOffLoop(self.backend.gpu, slow_to_free), keep) if slow_to_free else keep


def _mark(backend: CudaBackend, stream: int) -> Task[Any]:
    """A task for the work that somebody else has put on `stream` so far."""
    if (watcher := backend.watchers.get(stream)) is None:
        # No limit on pending calls: a held marker would come late, when the stream may be gone.
        watcher = CudaExecutor(backend, 0, foreign.Borrowed(stream), capacity=sys.maxsize)
        others = {key: each for key, each in backend.watchers.items() if not each.is_idle}
        backend.watchers = {**others, stream: watcher}
    return step(MARKER, watcher)
