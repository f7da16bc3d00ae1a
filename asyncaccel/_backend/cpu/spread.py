"""Out-of-order work on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ... import _native
from ..._task import Task
from ..device import Backend, DeviceLane
from ..spread import Spread
from .lane import CpuLane

_MAX_CACHED_LANES = 1024


class _SharedLane(CpuLane):
    """One priority on a worker that it shares with others."""

    __slots__ = ("width",)

    def __init__(
        self, backend: Backend, priority: int, threads: int, width: int, worker: _native.Worker
    ) -> None:
        DeviceLane.__init__(self, backend, priority)
        self.threads, self.width, self.worker = threads, width, worker

    def close(self) -> None:
        self.worker = None


class CpuSpread(Spread):
    """One worker with several threads. Whichever is free takes the most urgent ready job."""

    def __init__(self, backend: Backend, width: int, threads: int) -> None:
        self._worker: Any = _native.Worker(width, threads)
        self.home = self._home = _SharedLane(backend, 0, threads, width, self._worker)
        self._lanes = {0: self._home}

    def lane_for(self, task: Task[Any], earlier: Sequence[Task[Any]], priority: int) -> DeviceLane:
        lane = self._lanes.get(priority)
        if lane is None:
            if len(self._lanes) > _MAX_CACHED_LANES:
                self._lanes = {0: self._home}
            home = self._home
            lane = _SharedLane(home.backend, priority, home.threads, home.width, self._worker)
            self._lanes[priority] = lane
        return lane

    def close(self) -> None:
        self._worker = None
        for lane in self._lanes.values():
            lane.close()
