"""The message of a `RaceError`."""

from __future__ import annotations

import ast
import linecache
from typing import Any

from .._array import region_of
from .._task import Task, graph
from .race_history import Node, Use


def explain(earlier: Node, theirs: Use, later: Task[Any], ours: Use) -> str:
    later_origin = graph.source_line(*at) if (at := graph.info(later).origin) else "an unknown line"
    variable = _variable_assigned_at(earlier.origin)
    cure = f"after={variable}" if variable else f"after=<the Task of {earlier.name!r}>"
    detached = ", detached," if earlier.is_detached else ""
    return "\n".join(
        [
            f"task {later.name!r} races with task {earlier.name!r}: they use the same elements, "
            "and nothing orders them",
            f"  task {earlier.name!r}{detached} on {earlier.group} {_describe(theirs)}",
            *_place(earlier.origin),
            f"  task {later.name!r} on {graph.info(later).group.description} {_describe(ours)}",
            *_place(later_origin),
            f"Pass {cure} to the second, or await the first before submitting it. If a task uses "
            "less of an array than this says, pass a slice, or declare it with aa.read or aa.write",
        ]
    )


def _place(origin: str) -> list[str]:
    text = _line_at(origin)
    return [f"    submitted at {origin}", *([f"      {text}"] if text else [])]


def _line_at(origin: str) -> str:
    filename, _, line = origin.rpartition(":")
    return linecache.getline(filename, int(line)).strip() if line.isdigit() else ""


def _variable_assigned_at(origin: str) -> str | None:
    """What a line such as `ghosts = halo.exchange(` assigns to."""
    target, equals, _ = _line_at(origin).partition(" = ")
    try:
        parsed = ast.parse(target, mode="eval").body
    except (SyntaxError, ValueError):
        return None
    return target if equals and isinstance(parsed, ast.Name | ast.Attribute) else None


def _describe(use: Use) -> str:
    verb = "may write" if use.writes else "reads"
    pointer, shape, _, _ = use.region
    whole = region_of(use.owner())
    if use.dtype is None:  # a bytearray or a memoryview, say
        return f"{verb} the buffer of shape {shape} at {pointer:#x}"
    if whole == use.region:
        return f"{verb} the {use.dtype} array of shape {shape} at {pointer:#x}"
    array = f"the {use.dtype} array of shape {whole[1]} at {whole[0]:#x}"
    if index := _index_within(use, whole[0], whole[1], whole[2]):
        return f"{verb} [{index}] of {array}"
    return f"{verb} a view of shape {shape}, at byte {pointer - whole[0]} of {array}"


def _index_within(
    use: Use, origin: int, lengths: tuple[int, ...], pitches: tuple[int, ...]
) -> str | None:
    """The slices that give the view, if it is a plain block of a C-ordered array."""
    pointer, shape, strides, _ = use.region
    if strides != pitches or min(pitches, default=0) <= 0:
        return None
    rest, slices = pointer - origin, []
    for length, whole_length, pitch in zip(shape, lengths, pitches, strict=True):
        start, rest = divmod(rest, pitch)
        if not 0 <= start <= whole_length - length:
            return None
        slices.append(f"{start}:{start + length}")
    return None if rest else ", ".join(slices)
