"""Copies and other local work for the steps of a procedure, none of which may stall the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from .._array import Array, View, array_ref
from .._backend import Backend, device
from .._task import Executor, HostCall, Steps, process, step

T = TypeVar("T")

BYTE = np.dtype(np.uint8)
#: Host work on up to this many bytes takes less time than handing it to another thread.
INLINE_BYTES = 1 << 18

_side_executors: dict[Backend, Executor] = {}
process.after_fork.append(_side_executors.clear)


def side_executor(backend: Backend) -> Executor:
    """An urgent executor for packing and staging, so that these overtake a queue's long kernels.

    All communicators share it, which is safe because nothing on it ever waits for a peer.
    """
    executor = _side_executors.get(backend)
    return executor or _side_executors.setdefault(backend, backend.open_executor(-1))


def gpu_of(array: Array) -> Backend | None:
    """The GPU that holds `array`; None for a host array."""
    return None if isinstance(array, np.ndarray) else cast(Backend, array_ref(array).device)


def context_of(array: Array | None) -> Any:
    """What must be current on a thread that gives `array` to MPI; None for a host array."""
    gpu = None if array is None else gpu_of(array)
    return gpu and gpu.context


def buffer(
    gpu: Backend | None, shape: tuple[int, ...], dtype: np.dtype[Any], *, on_device: bool = False
) -> Array:
    """A pooled, contiguous array for data going to or coming from `gpu`: pinned, or `on_device`."""
    if gpu is None:
        return np.empty(shape, dtype)
    return gpu.scratch(shape, dtype) if on_device else gpu.pinned(shape, dtype)


def as_bytes(array: Array) -> Array:
    """The memory of a C-contiguous array, as a flat array of bytes."""
    if (gpu := gpu_of(array)) is not None:
        return gpu.view(array, (array.nbytes,), BYTE, (1,))
    return np.ndarray((array.nbytes,), BYTE, array) if array.size else np.empty(0, BYTE)


def may_overlap(first: Array, second: Array) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.may_share_memory(first, second)
    return View.of(first).may_overlap(View.of(second))


def copy(dst: Array, src: Array) -> Steps[None]:
    """Copy between arrays of one shape and dtype, wherever they are."""
    if not dst.size:
        return
    gpu = gpu_of(dst) or gpu_of(src)
    if gpu is None and dst.nbytes <= INLINE_BYTES:
        dst[...] = src
    else:
        backend = gpu or device("cpu")._backend
        yield step(backend.copy(dst, src), side_executor(backend))


def is_passable(array: Array, takes_device: bool) -> bool:
    """Whether an engine can be given the array itself."""
    return bool(array.flags.c_contiguous) and (takes_device or isinstance(array, np.ndarray))


def passable(array: Array, takes_device: bool, *, detach: bool = False) -> Steps[Array]:
    """The values of `array` in C order, where an engine can read them. `detach` always copies."""
    if not detach and is_passable(array, takes_device):
        return array
    staged = buffer(gpu_of(array), array.shape, array.dtype, on_device=takes_device)
    yield from copy(staged, array)
    return staged


def copy_prefix(dst: Array, src: Array, count: int) -> Steps[None]:
    """Copy only the first `count` elements, in C order."""
    for index in _prefix_boxes(dst.shape, count):
        yield from copy(dst[index], src[index])


def _prefix_boxes(shape: tuple[int, ...], count: int) -> Iterator[tuple[Any, ...]]:
    if count == prod(shape):
        yield (...,)
    elif count:
        rows, rest = divmod(count, prod(shape[1:]))
        yield (slice(rows),)
        yield from ((rows, *inner) for inner in _prefix_boxes(shape[1:], rest))


def compute(cost: float, function: Callable[..., T], *args: Any) -> Steps[T]:
    """Call `function`, which takes as long as copying `cost` bytes: on a thread if that is long."""
    if cost <= INLINE_BYTES:
        return function(*args)
    result: T = yield step(HostCall(function, args))
    return result


def concatenate(blocks: list[NDArray[Any]], out: NDArray[Any] | None = None) -> Steps[Array]:
    """Flat host arrays end to end, in `out` or else in an array that may be the only block."""
    if out is None and len(blocks) == 1:
        return blocks[0]
    size = sum(block.nbytes for block in blocks)
    return (yield from compute(size, np.concatenate, blocks, 0, out))
