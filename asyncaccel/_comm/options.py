"""The keyword arguments that all communication takes, and submitting as they say."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from .._array import Array, array_ref
from .._queue import BaseQueue
from .._task import After, Group, Operation, Task, dependencies, graph
from .staging import gpu_of, side_executor


class Options(TypedDict, total=False):
    """The keyword arguments of every operation."""

    #: Start after this queue's earlier work, and be drained and withdrawn with it.
    queue: BaseQueue | None
    #: Let the queue's later work run without waiting for this.
    detached: bool
    #: As for a `Scheduler`'s own calls, if `queue` is one.
    priority: int
    after: After
    name: str | None
    timed: bool
    keep: object


def submit(
    group: Group,
    operation: Operation,
    arrays: Sequence[Array],
    *,
    queue: BaseQueue | None = None,
    detached: bool = False,
    priority: int = 0,
    after: After = None,
    name: str | None = None,
    timed: bool = False,
    keep: object = None,
) -> Task[Any]:
    """Submit to `queue`, or else to `group`. `arrays` may hold `None`s."""
    gpu = None
    for array in arrays:
        if array is not None and not isinstance(array, np.ndarray):
            gpu = gpu_of(array)
            _check_device_array(array, queue, after)
    if queue is not None:
        if not isinstance(queue, BaseQueue):
            raise TypeError(f"queue= takes an asyncaccel queue, not {type(queue).__name__}")
        return queue._submit(operation, after, name, timed, keep, priority, detached)
    if priority != 0:
        raise TypeError(f"priority={priority!r} needs a Scheduler as queue=")
    earlier, executor = dependencies(after), None
    if gpu is not None:
        executor = side_executor(gpu)
        outside_tasks, keep = executor.caller_work(operation, keep)
        earlier += outside_tasks
    task: Task[Any] = graph.new_task(operation, group, executor, name, timed, keep)
    with graph.lock:
        graph.submit(task, (), earlier)
    return task


def _check_device_array(array: Array, queue: object, after: After) -> None:
    where = f"an array of shape {array.shape} is on {array_ref(array).device.device}"
    if queue is None and after is None:
        raise ValueError(
            f"{where}, and nothing says when it is ready; pass the queue= that works on it, "
            "after= the task that writes it, or after=() if it is ready now"
        )
    if isinstance(queue, BaseQueue) and queue._backend is not gpu_of(array):
        raise TypeError(f"{where} and the queue on {queue.device}; pass a queue of that GPU")
