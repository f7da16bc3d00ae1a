"""Dropping memory that goes back to the driver, which waits for the whole device to take it."""

from __future__ import annotations

from contextlib import suppress
from sys import is_finalizing

from ..._errors import DeviceError
from ..._native import Context, CurrentContext
from ..._task import graph
from ..._task.progress_thread import progress_thread


class FreedOffLoop:
    """Holds `objects` for as long as it lives, and then has a host thread drop them."""

    def __init__(self, gpu: Context, objects: object) -> None:
        self._held, self._discard = _Held(gpu, objects), progress_thread.deferred_frees.append

    def __del__(self) -> None:
        self._discard(vars(self).pop("_held"))


class _Held:
    """CuPy frees by `cudaFree`, which on a thread without a context would make one on GPU 0."""

    def __init__(self, gpu: Context, objects: object) -> None:
        self._gpu, self._objects, self._generation = gpu, objects, graph.generation()

    def __del__(self) -> None:
        # Neither an exiting interpreter nor a forked child may call the driver.
        if not is_finalizing() and not graph.is_closed() and self._generation == graph.generation():
            with suppress(DeviceError), CurrentContext(self._gpu):
                del self._objects
