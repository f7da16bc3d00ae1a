"""The in-order queue."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any

from .._backend import Device
from .._backend import device as find_device
from .._backend.layout import share_elements
from .._backend.select import device_of_stream
from .._task import Operation, Task, graph
from .memory import MemoryMethods
from .orders import InSequence, Order
from .replay import ReplayMethods
from .work import WorkMethods

_MAX_THREADS = 1024


class Queue(MemoryMethods, WorkMethods, ReplayMethods):
    """Runs tasks on one device, in the order of their submission.

    It is a CUDA stream, or a CPU worker, and cheap enough to open one for each pipeline or request.
    Leaving its `with` or `async with` block waits for its work.

    Args:
        device: As for `asyncaccel.device`. By default, the device of `stream` if there is one.
        name: For errors and traces.
        priority: Lower runs first when queues compete for the device.
        blocking: Finish each task inside its call where possible, for debugging.
        stream: A CUDA stream to adopt: anything with `__cuda_stream__`.
        threads: How many threads a CPU kernel is split over; 1 makes kernels sequential.
    """

    def __init__(
        self,
        device: str | Device | None = None,
        *,
        name: str | None = None,
        priority: int = 0,
        blocking: bool = False,
        stream: Any = None,
        threads: int | None = None,
    ) -> None:
        if threads is not None and not 1 <= operator.index(threads) <= _MAX_THREADS:
            raise ValueError(f"threads must be from 1 to {_MAX_THREADS}, or None, not {threads}")
        if device is None and stream is not None:
            device = device_of_stream(stream)
        backend = find_device(device)._backend
        lane = backend.open_lane(operator.index(priority), threads=threads, stream=stream)
        super().__init__(lane, name, blocking)
        self._group.express = lane.kind == "cpu" and not self._blocking
        #: What the latest run of adjacent messages follows.
        self._before_messages: tuple[Task[Any], ...] = ()
        self._last_message: Callable[[], Task[Any] | None] = lambda: None

    @property
    def native(self) -> Any:
        """The CuPy stream; `None` on the CPU.

        Work put on it directly is in order only inside `call`, or while the queue is idle.
        """
        return self._lane.native

    @property
    def __cuda_stream__(self) -> Any:
        if self.native is None:
            raise AttributeError(f"{self!r} has no CUDA stream")
        return self.native.__cuda_stream__

    def _new_order(self) -> Order[Any]:
        return InSequence()

    def _place(
        self, task: Task[Any], detached: bool, after: tuple[Task[Any], ...]
    ) -> tuple[Task[Any], ...]:
        group = self._group
        tail = group.tail
        if task._operation.is_message:
            return self._place_message(task, detached)
        if not detached:
            group.tail = (task,)
        return tail

    def _place_message(self, task: Task[Any], detached: bool) -> tuple[Task[Any], ...]:
        """Adjacent messages start together, so that "send, then receive" cannot deadlock."""
        group = self._group
        if not (group.tail and group.tail[-1] is self._last_message()):
            before, messages = group.tail, []
        else:
            before = self._before_messages
            messages = [t for t in group.tail if t._state != graph.SETTLED or t._taint]
        if not detached:
            self._before_messages, group.tail = before, (*messages, task)
            self._last_message = weakref.ref(task)
        first = [t for t in messages if t._resolved or _conflict(t._operation, task._operation)]
        return (*before, *first)


def _conflict(first: Operation, second: Operation) -> bool:
    (reads, writes), (other_reads, other_writes) = first.accesses(), second.accesses()
    return any(
        share_elements(written, touched)
        for these, those in ((writes, (*other_reads, *other_writes)), (other_writes, reads))
        for written in these
        for touched in those
    )
