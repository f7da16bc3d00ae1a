"""Work that is put on a stream from a host thread, because doing so may block."""

from __future__ import annotations

from collections.abc import Callable
from time import thread_time
from typing import Any, cast

from ..._errors import Error
from ..._task import HostCall, Task, graph
from .executor import MAX_PENDING_CALLS, CudaExecutor

#: No driver call is quicker, so a function's CPU time bounds how many it can have made.
_SECONDS_PER_CALL = 1e-6


def executor_of(task: Task[Any]) -> CudaExecutor:
    return cast(CudaExecutor, graph.info(task).executor)


def giving(result: Callable[[], object]) -> Callable[[BaseException | None], object]:
    """The callback for an executor, of a task that gives `result()` unless it has failed."""

    def callback(error: BaseException | None) -> object:
        if error is not None:
            raise error
        return result()

    return callback


class StreamCall(HostCall):
    """Calls a function with the queue's stream current, and ends when its device work has."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...] = ()) -> None:
        super().__init__(function, args)
        # A Task among the arguments has no result until it has ended.
        self.on_device = not any(isinstance(arg, Task) for arg in args)

    def start(self, task: Task[Any]) -> None:
        if executor_of(task).begin(task):
            super().start(task)

    def call(self, task: Task[Any]) -> Any:
        executor = executor_of(task)
        with executor.backend.gpu.current(executor.native):
            began = thread_time()
            try:
                return super().call(task)
            finally:
                calls = int((thread_time() - began) / _SECONDS_PER_CALL)
                executor.record(task, min(calls, MAX_PENDING_CALLS))

    def refused(self, task: Task[Any], error: Error) -> None:
        executor = executor_of(task)
        with executor.backend.gpu.current():
            executor.record(task, 0)
        self.returned(task, None, error)

    def returned(self, task: Task[Any], value: Any, error: BaseException | None) -> None:
        executor_of(task).watch(task, giving(lambda: value), error)
