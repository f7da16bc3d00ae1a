"""Work that is put on a stream from a host thread, because doing so may block."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import thread_time
from typing import Any, cast

import numpy as np

from ..._array import reach_of
from ..._errors import Error
from ..._task import HostCall, Task, graph
from .executor import MAX_PENDING_CALLS, CudaExecutor

#: No driver call is quicker, so a function's CPU time bounds how many it can have made.
_SECONDS_PER_CALL = 1e-6


def executor_of(task: Task[Any]) -> CudaExecutor:
    return cast(CudaExecutor, graph.info(task).executor)


class StreamCall(HostCall):
    """Calls a function with the queue's stream current, and ends when its device work has."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...] = ()) -> None:
        super().__init__(function, args)
        self.on_device = not self.is_copy and not self._needs_results_on_host()

    def _needs_results_on_host(self) -> bool:
        """The stream orders only device work. A Task among the arguments has no result until it
        has ended, and an earlier copy may still be using a host array."""
        if self.task_arguments():
            return True
        reads, writes, _, is_complete, _ = reach_of(self.function, self.args, named_only=True)
        return not is_complete or any(isinstance(each, np.ndarray) for each in reads + writes)

    def start(self, task: Task[Any]) -> None:
        if executor_of(task).begin(task):
            super().start(task)

    def call(self, task: Task[Any]) -> Any:
        executor = executor_of(task)
        if not self.is_copy:
            with graph.lock:
                executor.allocator.begin_call(id(task))
        with executor.backend.gpu.current(executor.allocator.stream):
            began = thread_time()
            try:
                if self.is_copy:
                    return super().call(task)
                return executor.allocator.run_call(partial(super().call, task))
            finally:
                calls = int((thread_time() - began) / _SECONDS_PER_CALL)
                executor.record(task, min(calls, MAX_PENDING_CALLS))

    def refused(self, task: Task[Any], error: Error) -> None:
        executor = executor_of(task)
        with executor.backend.gpu.current():
            executor.record(task, 0)
        self.returned(task, None, error)

    def returned(self, task: Task[Any], value: Any, error: BaseException | None) -> None:
        executor, key = executor_of(task), id(task)

        def ended(error: BaseException | None) -> object:
            executor.allocator.end_call(key)
            if error is not None:
                raise error
            return value

        executor.watch(task, ended, error)
