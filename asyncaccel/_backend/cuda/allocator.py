"""One cache of device memory for all the queues of a GPU.

CuPy's pool keeps a freed block for the stream that allocated it, as that stream may still be using
it. With a queue for each request, 32 requests that took turns with one array would leave 32 blocks.

But a task holds its arrays until it has ended, so most blocks are idle when they are freed. All are
therefore allocated in the name of one stream, on which nothing runs, and any queue can have them.
The exceptions are work whose arrays no task holds:

- A `call` may use any array that it can reach, and the program may put work on `queue.native`. A
  block that is freed beside such work stays with the stream that made it, until the work has ended.
- A bare `x + 1` runs on the default stream, and `x` may be dropped before it has. Holding such
  blocks would hide them from CuPy when it is short of memory, so their next user waits instead.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from math import inf
from sys import is_finalizing
from typing import Any, NamedTuple

import cupy

from ..._errors import DeviceError
from ..._native import Context, CurrentContext, StreamState
from ..._task import graph
from . import driver

_pool = cupy.get_default_memory_pool()
_SMALL_BYTES = 1 << 12


class _Calling(threading.local):
    #: That of the `call` whose function this thread is running.
    allocator: StreamAllocator | None = None


_calling = _Calling()
#: Orders allocations, frees and calls.
_now = count(1).__next__
#: The streams, of any GPU, that have calls whose device work may not have ended.
_with_calls: dict[StreamAllocator, None] = {}
#: Those that hold freed blocks.
_holders: dict[StreamAllocator, None] = {}
#: The threads that are running the function of a call. While any is, CuPy's allocator is ours.
_in_calls: set[int] = set()
_choosing_allocator = threading.Lock()


class Block(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """A block of CuPy's pool, which tells when its last array has gone."""

    _is_finalizing = staticmethod(is_finalizing)

    def __init__(self, pointer: Any, allocator: StreamAllocator) -> None:
        self._pointer, self._allocator, self._born = pointer, allocator, _now()
        super().__init__(pointer.ptr, pointer.mem.size, None, pointer.device_id)

    def __del__(self) -> None:
        if not self._is_finalizing():
            self._allocator.free(self._pointer, self._born)


class _Freed(NamedTuple):
    pointer: Any
    when: int
    #: The streams whose calls may be using it, if they began before that.
    users: list[StreamAllocator]


class SharedCache:
    """Its methods need the GPU's context current."""

    def __init__(self, gpu: Context) -> None:
        self.gpu = gpu
        #: When a block was last freed while the default stream had work.
        self.freed_beside_default = 0
        #: The largest size that has been asked for, of each bit length.
        self._largest: dict[int, int] = {}
        self._generation = graph.generation()
        #: The idle stream that blocks are allocated on, made on first use. If two threads each make
        #: one, both use the first.
        self._streams: list[Any] = []

    def malloc(self, size: int) -> Any:
        self.collect()
        if not self._streams:
            self._streams.append(cupy.cuda.Stream(non_blocking=True))
        current = cupy.cuda.get_current_stream()
        self._streams[0].use()
        try:
            return _pool.malloc(self._with_room(size))
        except MemoryError:
            self.collect(wait=True)
            return _pool.malloc(size)
        finally:
            current.use()

    def _with_room(self, size: int) -> int:
        """Up to a quarter more, for a size that is on the rise while much is cached.

        An array that grew to 32 MiB in steps of 256 KiB would otherwise leave 2 GB of blocks.
        """
        if size <= self._largest.get(bits := size.bit_length(), 0):
            return size
        self._largest[bits] = size
        if size < _SMALL_BYTES or _pool.free_bytes() + self.held_bytes() < 2 * size:
            return size
        step = 1 << (bits - 3)
        return -(-size // step) * step

    def collect(self, *, wait: bool = False) -> None:
        """Take back the blocks that streams have done with; or wait for those, and take all."""
        if wait:  # the cache is about to be emptied
            self._largest.clear()
        for holder in list(_holders):
            holder.release(wait=wait and holder.cache is self)

    def held_bytes(self) -> int:
        return sum(holder.held_bytes() for holder in list(_holders) if holder.cache is self)

    def state_of(self, stream: int, *, wait: bool = False) -> StreamState | None:
        # Neither an exiting interpreter nor a forked child may call the driver.
        if not graph.is_closed() and self._generation == graph.generation():
            with suppress(DeviceError):
                state = self.gpu.stream_state(stream)
                if wait and state == StreamState.BUSY:
                    with CurrentContext(self.gpu):
                        driver.call(driver.api.cuStreamSynchronize, stream)
                    return StreamState.IDLE
                return state
        return None


class StreamAllocator:
    """Allocates for one stream, and holds those of its freed blocks that may still be in use.

    Blocks are freed on any thread, by the cycle collector too, so they have no lock. A block
    belongs to whoever has popped it from its deque.
    """

    def __init__(self, cache: SharedCache, stream: Any, *, is_adopted: bool) -> None:
        self.cache, self.stream, self._is_adopted = cache, stream, is_adopted
        #: The program has the stream, so only the driver knows whether that has work.
        self.is_exposed = False
        #: The calls whose device work may not have ended, and when each began.
        self._calls: dict[int, int] = {}
        #: When the first of those began, and when the function of the last began or returned.
        self._oldest_call, self._latest_call = inf, 0
        #: By the bit length of their size; at 0, those that not even this stream may reuse.
        self._freed: defaultdict[int, deque[_Freed]] = defaultdict(deque)
        self._followed_default = 0

    def malloc(self, size: int, *, follows_default: bool) -> Any:
        """The stream must be current. `follows_default`: the block's users wait for that anyway."""
        if not _is_default_allocator():
            return cupy.cuda.alloc(size)
        return self.from_pool(size, follows_default=follows_default)

    def from_pool(self, size: int, *, follows_default: bool = False) -> Any:
        if self._is_adopted or not size:  # its owner may destroy it before the block is freed
            return _pool.malloc(size)
        pointer = self._reuse(size)
        if pointer is None:
            pointer = self.cache.malloc(size)
        block = Block(pointer, self)
        if not follows_default and self._followed_default < self.cache.freed_beside_default:
            now = _now()
            if self.cache.state_of(0) == StreamState.BUSY:
                self.stream.wait_event(cupy.cuda.Stream.null.record())
            self._followed_default = now
        return cupy.cuda.MemoryPointer(block, 0)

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

    def begin_call(self, call: int) -> None:
        """The graph's lock must be held. `end_call` follows the call's device work."""
        self._latest_call = self._calls[call] = _now()
        self._oldest_call = min(self._oldest_call, self._latest_call)
        _with_calls[self] = None

    def run_call(self, function: Callable[[], Any]) -> Any:
        """Give `function()`, with CuPy allocating here."""
        # Not by `using_allocator`, inside which CuPy would refuse a function's `set_allocator`.
        with _choosing_allocator:
            _in_calls.add(threading.get_ident())
            if cupy.cuda.get_allocator() == _pool.malloc:
                cupy.cuda.set_allocator(_malloc_in_call)
        _calling.allocator = self
        try:
            return function()
        finally:
            _calling.allocator, self._latest_call = None, _now()
            with _choosing_allocator:
                _in_calls.discard(threading.get_ident())
                if not _in_calls and cupy.cuda.get_allocator() is _malloc_in_call:
                    cupy.cuda.set_allocator(_pool.malloc)

    def end_call(self, call: int) -> None:
        """The graph's lock must be held."""
        self._calls.pop(call, None)
        self._oldest_call = next(iter(self._calls.values()), inf)
        if not self._calls:
            _with_calls.pop(self, None)
        self.cache.collect()

    def free(self, pointer: Any, born: int) -> None:
        caller = _calling.allocator
        if caller is None and self.cache.state_of(0) == StreamState.BUSY:
            self.cache.freed_beside_default = _now()
        users = [each for each in list(_with_calls) if each is caller or each._latest_call > born]
        if not users and not (self.is_exposed and not self._is_idle()):
            return
        # Even its own stream must wait for it if a call on another may well be using it: the call
        # that dropped it (`state.x = state.x + 1`), or any if it is older than they are, like a
        # model's weights that are replaced while requests are pending. If every temporary had to
        # wait too, one would pile up for each pending call.
        is_shared = any(
            each is caller or each._oldest_call > born for each in users if each is not self
        )
        self._freed[0 if is_shared else pointer.mem.size.bit_length()].append(
            _Freed(pointer, _now(), users)
        )
        _holders[self] = None

    def release(self, *, wait: bool = False) -> None:
        """Give back the blocks that all streams have done with."""
        _holders.pop(self, None)
        now = _now()  # the streams may get more work, and free more, after they were looked at
        is_idle = not self.is_exposed or self._is_idle(wait=wait)
        for bits in list(self._freed) if is_idle else (0,):
            blocks = self._freed[bits]
            for freed in _popped(blocks):
                if freed.when < now and not any(each._may_use(freed, wait) for each in freed.users):
                    if not is_idle:  # it may never be, so at least this stream can have the block
                        self._freed[freed.pointer.mem.size.bit_length()].append(freed)
                elif wait:
                    blocks.append(freed)
                else:
                    blocks.appendleft(freed)
                    break  # those behind it were mostly freed later, and may be thousands
        if any(list(self._freed.values())):
            _holders[self] = None

    def _may_use(self, freed: _Freed, wait: bool) -> bool:
        return self._oldest_call < freed.when and not (wait and self._is_idle(wait=True))

    def pass_to_new_queue(self) -> None:
        self.is_exposed = self.is_exposed and not self._is_idle()

    def _is_idle(self, *, wait: bool = False) -> bool:
        return self.cache.state_of(self.stream.ptr, wait=wait) == StreamState.IDLE

    def held_bytes(self) -> int:
        held = [each for blocks in list(self._freed.values()) for each in tuple(blocks)]
        return sum(each.pointer.mem.size for each in held)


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
