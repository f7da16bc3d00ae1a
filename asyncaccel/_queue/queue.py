"""The in-order queue."""

from __future__ import annotations

import operator
import sys
from typing import Any

from .._backend import Device
from .._backend import device as find_device
from .._backend.checks import check_thread_count, checked_int
from .._backend.select import device_of_stream
from .._task import Task
from .adjacent import AdjacentMessages
from .memory import MemoryMethods
from .ordering import InSequence, Order
from .replay import ReplayMethods
from .work import WorkMethods


class Queue(MemoryMethods, WorkMethods, ReplayMethods):
    """Runs tasks on one device, in the order of their submission.

    It is a CUDA stream, or a CPU worker, and cheap enough to open one for each pipeline or request.
    Leaving its `with` or `async with` block waits for its work.

    Args:
        device: As for `asyncaccel.device`. By default, the device of `stream` if there is one.
        name: For errors and traces.
        priority: Lower runs first when queues compete for the device.
        blocking: Finish each task inside its call where possible, for debugging.
        stream: A CUDA stream to adopt: anything with `__cuda_stream__`, or its address.
        threads: How many threads a CPU kernel is split over; 1 makes kernels sequential.
        max_in_flight: How many of its tasks the device may have at a time. The rest stay on the
            host, where they can still be withdrawn.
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
        max_in_flight: int | None = None,
    ) -> None:
        check_thread_count(threads, "threads")
        if max_in_flight is not None and checked_int(max_in_flight, "max_in_flight") < 1:
            raise ValueError(f"max_in_flight must be at least 1, or None, not {max_in_flight}")
        if device is None and stream is not None:
            device = device_of_stream(stream)
        backend = find_device(device)._backend
        executor = backend.open_executor(operator.index(priority), threads=threads, stream=stream)
        executor.max_in_flight = min(max_in_flight or 0, sys.maxsize)
        super().__init__(executor, name, blocking)

    @property
    def native(self) -> Any:
        """The CuPy stream; `None` on the CPU.

        Work put on it directly is in order only inside `call`, or while the queue is idle.
        """
        return self._executor.native

    @property
    def __cuda_stream__(self) -> Any:
        if self.native is None:
            raise AttributeError(f"{self!r} has no CUDA stream")
        return self.native.__cuda_stream__

    def _new_order(self) -> Order[Any]:
        return InSequence()

    def _place_message(
        self, task: Task[Any], tail: AdjacentMessages | tuple[Task[Any], ...]
    ) -> tuple[AdjacentMessages, tuple[Task[Any], ...]]:
        """The queue's new tail, and what the message must follow."""
        messages = tail if isinstance(tail, AdjacentMessages) else AdjacentMessages(tail)
        return messages, messages.place(task)
