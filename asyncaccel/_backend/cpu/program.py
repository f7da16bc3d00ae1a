"""A stretch on the CPU: one native job runs all its passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ... import _native
from ..._task import Operation
from ..._task.errors import TaskCancelled
from ..stretch import Member, Passes, Stretch
from .lane import CpuOperation


def make_ready(operation: Operation) -> bool:
    if not isinstance(operation, CpuOperation):
        return False
    operation.make_ready()
    return True


def stretch(members: Sequence[Member], lane: Any) -> Stretch:
    if lane.width == 1:  # one at a time, even where the graph allows more
        members = [each._replace(earlier=(k - 1,) if k else ()) for k, each in enumerate(members)]
    return _CpuStretch(members, lane.threads, lane.width)


class _CpuStretch(Stretch):
    most_passes = 2**63 - 1

    def __init__(self, members: Sequence[Member], threads: int, width: int) -> None:
        self.operations: list[CpuOperation] = [member.operation for member in members]
        nodes = tuple(
            (work.routine, work.words, work.extent, work.grain, priority, earlier)
            for work, earlier, priority in members
        )
        self.program = _native.Program(nodes, threads, max(threads, width))

    def passes(self, count: int, priority: int) -> Passes:
        return _CpuPasses(self, count, priority)


class _CpuPasses(CpuOperation, Passes):
    __slots__ = ("_passes", "_stretch")

    routine, extent, grain = _native.RUN_PASSES, 1, 0

    def __init__(self, stretch: _CpuStretch, count: int, priority: int) -> None:
        self._stretch = stretch
        self._passes = passes = _native.Passes(stretch.program, count, priority)
        self.words = passes.words

    def withdraw_rest(self) -> bool:
        return self._passes.withdraw()

    def culprit(self) -> tuple[int, int] | None:
        passes = self._passes
        return None if passes.failed_node < 0 else (passes.failed_node, passes.not_begun)

    def exception(self, error: int) -> BaseException:
        if error == _native.WITHDRAWN:
            return TaskCancelled("the remaining passes of the replay were withdrawn")
        return self._stretch.operations[self._passes.failed_node].exception(error)
