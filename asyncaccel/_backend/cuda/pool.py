"""Out-of-order work on a GPU: choosing a stream for each task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..._array import Array
from ..._native import Template, Work
from ..._task import Executor, HostCall, Operation, Task, graph
from ..device import ExecutorPool
from . import foreign
from .calls import StreamCall

if TYPE_CHECKING:
    from .backend import CudaBackend

#: A driver has this many hardware queues unless told otherwise; more streams would share them.
DEFAULT_WIDTH = 8
#: Ends when the allocating stream reaches it: only then does a stream-ordered allocation exist.
_ALLOCATION = Template("allocate", written=(True,))


class StreamPool(ExecutorPool):
    """Keeps a chain on one stream, and gives independent work a stream with nothing before it.

    Nothing runs on the stream that allocates. A stream gets its own freed blocks back at once, even
    while its earlier work uses them, which is safe only if the new array stays on that stream.
    """

    has_several = True

    def __init__(self, backend: CudaBackend, width: int) -> None:
        self._backend, self._width = backend, width
        super().__init__(executor := backend.open_executor())
        self._allocation_stream = executor.pointer
        #: For each stream priority, its streams and their numbers of unsettled tasks.
        self._loads: dict[int, dict[Executor, int]] = {}
        #: The latest task of each stream, until it settles.
        self._last: dict[Executor, Task[Any]] = {}
        #: The unsettled tasks on those streams, and whether a follower has taken each one's stream.
        self._continued: dict[Task[Any], bool] = {}
        #: The streams that have nothing after the latest marker, which all new work follows anyway.
        self._fenced: set[Executor] = set()

    def executor_for(
        self, task: Task[Any], earlier: Sequence[Task[Any]], priority: int
    ) -> Executor:
        facts = graph.info(task)
        operation = facts.operation
        is_host_only = isinstance(operation, HostCall) and not isinstance(operation, StreamCall)
        if is_host_only or (isinstance(operation, Work) and operation.template is _ALLOCATION):
            return self.allocation_executor
        level = self._backend.stream_priority(priority)
        loads = self._loads.setdefault(level, {})
        chains = [e for e in earlier if self._continued.get(e) is False and _on(e) in loads]
        chain = next((each for each in chains if self._last.get(_on(each)) is each), None)
        stream = _on(chain) if chain else self._free_stream(loads, level)
        if stream is None:
            chain = chains[-1] if chains else None
            stream = _on(chain) if chain else min(loads, key=loads.__getitem__)
        if chain is not None:
            self._continued[chain] = True
        loads[stream] += 1
        self._last[stream], self._continued[task] = task, False
        if operation.follows_all and not facts.group.internal:  # a join is a marker too
            self._fenced.update(self._last)
        self._fenced.discard(stream)
        return stream

    def _free_stream(self, loads: dict[Executor, int], level: int) -> Executor | None:
        for stream, load in loads.items():
            if not load or stream in self._fenced:
                return stream
        if len(loads) == self._width:
            return None
        # On a faulted GPU no stream can be made, and the task fails wherever it is put.
        stream = (
            self.allocation_executor
            if self._backend.gpu.fault
            else self._backend.open_executor(level)
        )
        loads.setdefault(stream, 0)
        return stream

    def retire(self, task: Task[Any]) -> None:
        if self._continued.pop(task, None) is None:
            return
        stream = _on(task)
        if stream is not self.allocation_executor:
            self._loads[stream.priority][stream] -= 1
        if self._last.get(stream) is task:
            del self._last[stream]
        if not self._continued:
            self._continued.clear()  # gives back the table of a long backlog

    def allocation(self, array: Array) -> Operation | None:
        is_busy = foreign.is_busy(self._backend.index, self._allocation_stream)
        return Work(_ALLOCATION, arrays=[array]) if is_busy else None

    def close(self) -> None:
        super().close()
        for loads in self._loads.values():
            for stream in loads:
                stream.close()


def _on(task: Task[Any]) -> Executor:
    executor = graph.info(task).executor
    assert executor is not None
    return executor
