"""One cache of device memory for all the queues of a GPU.

CuPy's pool keeps a freed block for the stream that allocated it, as that stream may still be using
it. With a queue for each request, 32 requests that took turns with one array would leave 32 blocks.

But a task holds its arrays until it has ended, so most blocks are idle when they are freed. All are
therefore allocated in the name of one stream, on which nothing runs, and any queue can have them.
The exception is work whose arrays no task holds: the temporaries of a `call`, and whatever is put
on `queue.native` directly. A block that is freed beside such work stays with that stream, which
alone may reuse it, until the work has ended.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from math import inf
from sys import is_finalizing
from typing import Any, NamedTuple

import cupy

from ..._errors import DeviceError
from ..._native import Context, StreamState
from ..._task import graph
from . import driver

_pool = cupy.get_default_memory_pool()


class _Calling(threading.local):
    #: That of the `call` whose function this thread is running.
    allocator: StreamAllocator | None = None


_calling = _Calling()


class Block(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """A block of CuPy's pool, which tells when its last array has gone."""

    _is_finalizing = staticmethod(is_finalizing)

    def __init__(self, pointer: Any, allocator: StreamAllocator) -> None:
        self._pointer, self._allocator = pointer, allocator
        super().__init__(pointer.ptr, pointer.mem.size, None, pointer.device_id)

    def __del__(self) -> None:
        if not self._is_finalizing():
            self._allocator.free(self._pointer)


class _Freed(NamedTuple):
    pointer: Any
    #: Of the stream that holds it: the number of the last call that had begun.
    last_call: int
    owner: StreamAllocator


class SharedCache:
    """Its methods need the GPU's context current."""

    def __init__(self, gpu: Context) -> None:
        self.gpu = gpu
        #: The streams that have freed blocks.
        self.holders: dict[StreamAllocator, None] = {}
        #: The first is the one. It is made on first use, perhaps by two threads at once.
        self._streams: list[Any] = []

    def malloc(self, size: int) -> Any:
        self.collect()
        if not self._streams:
            self._streams.append(cupy.cuda.Stream(non_blocking=True))
        current = cupy.cuda.get_current_stream()
        self._streams[0].use()
        try:
            return _pool.malloc(size)
        except MemoryError:
            if not self.holders:
                raise
            self.collect(wait=True)
            return _pool.malloc(size)
        finally:
            current.use()

    def collect(self, *, wait: bool = False) -> None:
        """Take back the blocks that streams have done with; or wait for those, and take all."""
        for holder in list(self.holders):
            if wait or not holder.calls:  # the end of a call sees to the others
                holder.release(wait=wait)

    def held_bytes(self) -> int:
        return sum(holder.held_bytes() for holder in list(self.holders))


class StreamAllocator:
    """Allocates for one stream, and holds the freed blocks that it may still be using.

    Blocks are freed on any thread, by the cycle collector too, so there is no lock. A block belongs
    to whoever has popped it from its deque.
    """

    def __init__(self, cache: SharedCache, stream: Any, *, is_adopted: bool) -> None:
        self._cache, self.stream, self._is_adopted = cache, stream, is_adopted
        #: The program has the stream, so only the driver knows whether that has work.
        self.is_exposed = False
        #: The calls whose device work may not have ended, and their numbers.
        self.calls: dict[int, int] = {}
        self._last_call = 0
        #: By the bit length of their size; at 0, those of other streams, which this cannot reuse.
        self._freed: defaultdict[int, deque[_Freed]] = defaultdict(deque)
        self._generation = graph.generation()

    def malloc(self, size: int) -> Any:
        """The stream must be current."""
        return self.from_pool(size) if _is_default_allocator() else cupy.cuda.alloc(size)

    def from_pool(self, size: int) -> Any:
        if self._is_adopted or not size:  # its owner may destroy it before the block is freed
            return _pool.malloc(size)
        pointer = self._reuse(size)
        if pointer is None:
            pointer = self._cache.malloc(size)
        return cupy.cuda.MemoryPointer(Block(pointer, self), 0)

    def _reuse(self, size: int) -> Any:
        size = max(size, 512)  # the pool's unit
        for bits in (size.bit_length(), size.bit_length() + 1):
            if not (blocks := self._freed.get(bits)):
                continue
            for freed in _popped(blocks):
                if size <= freed.pointer.mem.size <= 2 * size:
                    return freed.pointer
                blocks.append(freed)
        return None

    def run_call(self, call: int, function: Callable[[], Any]) -> Any:
        """Give `function()`, with CuPy allocating here. `end_call` follows its device work."""
        self._last_call = self.calls[call] = self._last_call + 1
        is_default = _is_default_allocator()
        _calling.allocator = self
        try:
            with cupy.cuda.using_allocator(_malloc_in_call) if is_default else nullcontext():
                return function()
        finally:
            _calling.allocator = None

    def end_call(self, call: int) -> None:
        self.calls.pop(call, None)
        self.release()

    def free(self, pointer: Any) -> None:
        caller = _calling.allocator
        if caller is None or caller is self:
            self._take_back(pointer)
        else:  # as in `state.x = state.x + 1`, where another queue made the old array
            caller._hold(0, _Freed(pointer, caller._last_call, self))

    def _take_back(self, pointer: Any) -> None:
        if self.calls or (self.is_exposed and not self._is_idle()):
            self._hold(pointer.mem.size.bit_length(), _Freed(pointer, self._last_call, self))

    def _hold(self, bits: int, freed: _Freed) -> None:
        self._freed[bits].append(freed)
        self._cache.holders[self] = None

    def release(self, *, wait: bool = False) -> None:
        """Give back the blocks that the stream has done with."""
        self._cache.holders.pop(self, None)
        # Taken before the stream is looked at, as it may get more work and free more meanwhile.
        taken = [(bits, each) for bits, held in list(self._freed.items()) for each in _popped(held)]
        is_idle = bool(taken) and (wait or self.is_exposed) and self._is_idle(wait=wait)
        oldest_call = min(self.calls.values(), default=inf)
        for bits, freed in taken:
            is_own = freed.owner is self
            if not is_idle and (freed.last_call >= oldest_call or (is_own and self.is_exposed)):
                self._hold(bits, freed)
            elif not is_own and not (wait and freed.owner._is_idle(wait=True)):
                freed.owner._take_back(freed.pointer)

    def pass_to_new_queue(self) -> None:
        self.is_exposed = self.is_exposed and not self._is_idle()

    def _is_idle(self, *, wait: bool = False) -> bool:
        # Neither an exiting interpreter nor a forked child may call the driver.
        if not graph.is_closed() and self._generation == graph.generation():
            with suppress(DeviceError):
                state = self._cache.gpu.stream_state(self.stream.ptr)
                if wait and state == StreamState.BUSY:
                    driver.call(driver.api.cuStreamSynchronize, self.stream.ptr)
                    return True
                return state == StreamState.IDLE
        return False

    def held_bytes(self) -> int:
        held = [each for blocks in list(self._freed.values()) for each in tuple(blocks)]
        return sum(each.pointer.mem.size for each in held if each.owner._cache is self._cache)


def _popped(blocks: deque[_Freed]) -> Iterator[_Freed]:
    """Each once, even if the caller puts it back."""
    for _ in range(len(blocks)):
        try:
            freed = blocks.popleft()
        except IndexError:  # another thread took it
            return
        yield freed


def _is_default_allocator() -> bool:
    """An allocator that the program has chosen, such as RMM's, is left to its own rules."""
    return cupy.cuda.get_allocator() in (_pool.malloc, _malloc_in_call)


def _malloc_in_call(size: int) -> Any:
    allocator = _calling.allocator
    if allocator is not None and allocator.stream.ptr == cupy.cuda.get_current_stream().ptr:
        return allocator.from_pool(size)
    return _pool.malloc(size)  # the function has chosen another stream or GPU
