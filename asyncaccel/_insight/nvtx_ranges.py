"""Tasks as NVTX ranges, which Nsight Systems shows."""

from __future__ import annotations

from typing import Any

from .._task import Observer, Task, graph


class NvtxRanges(Observer):
    """A range for each task, from its submission to its end, in the category of its queue."""

    def __init__(self) -> None:
        import nvtx

        self._domain = nvtx.get_domain("asyncaccel")
        self._ranges: dict[Task[Any], int] = {}

    def submitted(
        self, task: Task[Any], order: tuple[Task[Any], ...], after: tuple[Task[Any], ...]
    ) -> None:
        if not graph.info(task).group.internal:
            # Not push and pop: tasks overlap, and end on other threads than they began on.
            self._ranges[task] = self._domain.start_range(
                message=str(task.name), category=graph.info(task).group.description
            )

    def settling(self, task: Task[Any]) -> None:
        if task in self._ranges:
            self._domain.end_range(self._ranges.pop(task))
