"""Out-of-order work on a GPU: choosing a stream for each task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..._task import HostCall, Operation, Task
from ..arrays import Array
from ..device import DeviceLane
from ..spread import Spread
from . import foreign
from .calls import StreamCall
from .lane import CudaOperation

if TYPE_CHECKING:
    from .backend import CudaBackend

#: A driver has this many hardware queues unless told otherwise; more streams would share them.
DEFAULT_WIDTH = 8


class _Allocation(CudaOperation):
    """Ends when the home stream reaches it: only then does a stream-ordered allocation exist."""

    label = "allocate"
    calls = 0

    def __init__(self, array: Array) -> None:
        self._array = array

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return (), (self._array,)

    def enqueue(self, stream: int) -> None:
        pass


class CudaSpread(Spread):
    """Keeps a chain on one stream, and gives independent work a stream with nothing before it.

    Nothing runs on the home stream. CuPy's pool hands out a block again as soon as it is freed, to
    the stream that allocated it, so a block from a stream that runs work may still be in use there.
    """

    def __init__(self, backend: CudaBackend, width: int) -> None:
        self._backend, self._width = backend, width
        self.home = backend.open_lane()
        #: For each stream priority, its lanes and their numbers of unsettled tasks.
        self._loads: dict[int, dict[DeviceLane, int]] = {}
        #: The latest task of each lane, until it settles.
        self._last: dict[DeviceLane, Task[Any]] = {}
        #: The unsettled tasks on those lanes, and whether a follower has taken each one's lane.
        self._continued: dict[Task[Any], bool] = {}
        #: The lanes that have nothing after the latest marker, which all new work follows anyway.
        self._fenced: set[DeviceLane] = set()

    def lane_for(self, task: Task[Any], earlier: Sequence[Task[Any]], priority: int) -> DeviceLane:
        operation = task._operation
        is_host_only = isinstance(operation, HostCall) and not isinstance(operation, StreamCall)
        if is_host_only or isinstance(operation, _Allocation):
            return self.home
        level = self._backend.stream_priority(priority)
        loads = self._loads.setdefault(level, {})
        chains = [e for e in earlier if e._lane in loads and self._continued.get(e) is False]
        chain = next((each for each in chains if self._last.get(each._lane) is each), None)
        lane = chain._lane if chain else self._free_lane(loads, level)
        if lane is None:
            chain = chains[-1] if chains else None
            lane = chain._lane if chain else min(loads, key=loads.__getitem__)
        if chain is not None:
            self._continued[chain] = True
        loads[lane] += 1
        self._last[lane], self._continued[task] = task, False
        if operation.follows_all and not task._group.internal:  # a join is a marker too
            self._fenced.update(self._last)
        self._fenced.discard(lane)
        return lane

    def _free_lane(self, loads: dict[DeviceLane, int], level: int) -> DeviceLane | None:
        for lane, load in loads.items():
            if not load or lane in self._fenced:
                return lane
        if len(loads) == self._width:
            return None
        # On a faulted GPU no stream can be made, and the task fails wherever it is put.
        lane = self.home if self._backend.gpu.fault else self._backend.open_lane(level)
        loads.setdefault(lane, 0)
        return lane

    def retire(self, task: Task[Any]) -> None:
        if self._continued.pop(task, None) is None:
            return
        lane = task._lane
        if lane is not self.home:
            self._loads[lane.priority][lane] -= 1
        if self._last.get(lane) is task:
            del self._last[lane]
        if not self._continued:
            self._continued.clear()  # gives back the table of a long backlog

    def allocation(self, array: Array) -> Operation | None:
        is_busy = foreign.is_busy(self._backend.gpu.context, self.home.native.ptr)
        return _Allocation(array) if is_busy else None

    def close(self) -> None:
        self.home.close()
        for loads in self._loads.values():
            for lane in loads:
                lane.close()
