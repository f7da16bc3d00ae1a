"""The unfinished tasks, and what each one waits for."""

from __future__ import annotations

from itertools import islice
from time import monotonic
from typing import Any

from .._task import Group, HostCall, Task, graph
from .._task.progress import progress

_MAX_LINES_OF_A_GROUP = 30
_MAX_BLOCKERS = 3
_AGE_RESOLUTION_SECONDS = 0.1


class Pending(list[Task[Any]]):
    """A list of unfinished tasks. Printed, it says what each waited for when the list was made."""

    def __init__(self, groups: list[Group]) -> None:
        super().__init__()
        lines: list[str] = []
        for group in groups:
            tasks = [task for task in group.unfinished if not task._resolved]
            if tasks:
                self.extend(tasks)
                rank = "" if group.rank is None else f"rank {group.rank}, "
                lines += [f"{rank}{group.description}:", *_lines(tasks)]
        heading = f"{len(self) or 'no'} unfinished task{'' if len(self) == 1 else 's'}"
        self._text = "\n".join([heading, *lines])

    def __repr__(self) -> str:
        return self._text


def pending() -> Pending:
    """The unfinished tasks of this process, as a list.

    Printed, it gives each one's queue, what it waits for, its age and where it was submitted.
    """
    progress()
    with graph.lock:
        return unfinished()


def unfinished() -> Pending:
    """`pending`, for callers that hold the graph's lock."""
    return Pending([group for group in graph.busy if not group.internal])


class AgeKeeper:
    """A check for the stand-in thread that dates tasks, so that submitting need not."""

    def __init__(self) -> None:
        self._due = 0.0

    def __call__(self) -> None:
        now = monotonic()
        if now < self._due:
            return
        self._due = now + _AGE_RESOLUTION_SECONDS
        for group in graph.busy:
            for task in reversed(group.unfinished):
                if hasattr(task, "_noticed"):
                    break
                task._noticed = now


def _lines(tasks: list[Task[Any]]) -> list[str]:
    """In a long backlog, the tasks that have started come first: they hold up the others."""
    shown = tasks
    if len(tasks) > _MAX_LINES_OF_A_GROUP:
        shown = sorted(tasks, key=lambda task: task._state in (graph.HELD, graph.ISSUED))
        shown = shown[:_MAX_LINES_OF_A_GROUP]
    now = monotonic()
    lines = [
        f"  {task.name}: {_reason(task)}, {now - getattr(task, '_noticed', now):.1f} s "
        f"(submitted at {task._origin()})"
        for task in shown
    ]
    if len(shown) < len(tasks):
        lines.append(f"  and {len(tasks) - len(shown)} more")
    return lines


def _reason(task: Task[Any]) -> str:
    operation = task._operation
    own = (operation.waits_for(task) or "").removeprefix(f"{task.name} ")
    blockers = (
        earlier
        for position, earlier in enumerate(task._predecessors)
        if earlier._state != graph.SETTLED and (position < task._ordered or not earlier._resolved)
    )
    if task._state in (graph.HELD, graph.ISSUED):
        named = [_blocker(task, earlier) for earlier in islice(blockers, _MAX_BLOCKERS + 1)]
        if named:
            listed = ", ".join(dict.fromkeys(named[:_MAX_BLOCKERS]))
            more = " and more" if len(named) > _MAX_BLOCKERS else ""
            return f"{f'{own}, not started: ' if own else ''}waits for {listed}{more}"
    if own:
        return own
    if task._job is not None:
        return f"running on {task._lane.device}"
    return "running on the host" if isinstance(operation, HostCall) else "in progress"


def _blocker(task: Task[Any], earlier: Task[Any]) -> str:
    if earlier._group is task._group:
        return repr(earlier.name)
    if not earlier._group.internal:
        return f"{earlier.name!r} on {earlier._group.description}"
    if earlier in task._operation.prerequisites:
        return "its code to be compiled"
    if earlier._lane is None:
        return "room on its stream"
    return f"earlier work on {earlier._lane.device}"
