"""The unfinished tasks, and what each one waits for."""

from __future__ import annotations

from bisect import bisect_right
from itertools import chain, islice
from math import inf
from time import monotonic
from typing import Any

from .._task import Group, HostCall, Task, futures, graph
from .._task.graph import progress

_MAX_LINES_OF_A_GROUP = 30
_MAX_BLOCKERS = 3
_AGE_RESOLUTION_SECONDS = 0.1
_MAX_MARKS = 1024


class Pending(list[Task[Any]]):
    """A list of unfinished tasks. Printed, it says what each waited for when the list was made."""

    def __init__(self, groups: list[Group]) -> None:
        super().__init__()
        lines: list[str] = []
        for group in groups:
            tasks = [task for task in group.unfinished if not graph.info(task).is_resolved]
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


#: At some times, how many tasks had been submitted. That dates tasks at no cost to submitting.
_marks: list[tuple[int, float]] = []


def note_ages() -> None:
    """A check for the progress thread."""
    now, count = monotonic(), graph.submissions()
    if not _marks or (count > _marks[-1][0] and now > _marks[-1][1] + _AGE_RESOLUTION_SECONDS):
        _marks.append((count, now))
        if len(_marks) > _MAX_MARKS:
            del _marks[1 : _MAX_MARKS // 2 : 2]  # old tasks' ages get coarser


def _age(task: Task[Any]) -> float:
    later = bisect_right(_marks, (graph.info(task).serial, inf))
    return monotonic() - _marks[later][1] if later < len(_marks) else 0.0


def _has_not_begun(task: Task[Any]) -> bool:
    return graph.info(task).state in (graph.State.HELD, graph.State.ISSUED)


def _lines(tasks: list[Task[Any]]) -> list[str]:
    """In a long backlog, the tasks that have started come first: they hold up the others."""
    shown = tasks
    if len(tasks) > _MAX_LINES_OF_A_GROUP:
        shown = sorted(tasks, key=_has_not_begun)[:_MAX_LINES_OF_A_GROUP]
    lines = []
    for task in shown:
        origin = graph.info(task).origin
        where = origin and graph.source_line(*origin)
        lines.append(f"  {task.name}: {_reason(task)}, {_age(task):.1f} s (submitted at {where})")
    if len(shown) < len(tasks):
        lines.append(f"  and {len(tasks) - len(shown)} more")
    return lines


def _reason(task: Task[Any]) -> str:
    facts = graph.info(task)
    own = (facts.operation.waits_for(task) or "").removeprefix(f"{task.name} ")
    if facts.waits_for_room:
        return "waits for room on its device"
    blockers = chain(
        (earlier for earlier in facts.ordered_after if not graph.is_settled(earlier)),
        (earlier for earlier in facts.dependencies if not graph.info(earlier).is_resolved),
    )
    if _has_not_begun(task):
        named = [_blocker(task, earlier) for earlier in islice(blockers, _MAX_BLOCKERS + 1)]
        if named:
            listed = ", ".join(dict.fromkeys(named[:_MAX_BLOCKERS]))
            more = " and more" if len(named) > _MAX_BLOCKERS else ""
            return f"{f'{own}, not started: ' if own else ''}waits for {listed}{more}"
    if own:
        return own
    if facts.is_on_device and facts.executor:
        return f"running on {facts.executor.device}"
    return "running on the host" if isinstance(facts.operation, HostCall) else "in progress"


def _blocker(task: Task[Any], earlier: Task[Any]) -> str:
    facts, other = graph.info(task), graph.info(earlier)
    if other.group is facts.group:
        return repr(earlier.name)
    if other.group is futures.group:
        return "a future"
    if not other.group.internal:
        return f"{earlier.name!r} on {other.group.description}"
    if earlier in facts.operation.prerequisites:
        return "its code to be compiled"
    return f"earlier work on {other.executor.device}" if other.executor else "earlier work"
