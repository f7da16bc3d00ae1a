"""The Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator
from itertools import count
from typing import Any

from .events import TaskEvent, tracks


def write(path: str | os.PathLike[str], events: list[TaskEvent]) -> None:
    with open(path, "w") as file:
        json.dump({"traceEvents": list(_entries(events))}, file)


def add_to(path: str, events: list[TaskEvent], began: float, now: float) -> None:
    """Write `events` beside those of the processes that have written to `path` since `began`.

    Both times are on the wall clock. The processes of a job cannot meet as they exit, because one
    may have died; so they take turns at the file, and what an earlier job left is dropped.
    """
    with open(path, "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        try:
            present = json.load(file)
            theirs, written = present["otherData"]["began"], present["otherData"]["written"]
        except (ValueError, KeyError, TypeError):
            theirs = written = 0.0
        entries = present["traceEvents"] if written > began else []
        origin = min(began, theirs) if entries else began
        _delay(entries, theirs - origin)
        entries += _delay(list(_entries(events, first_id=len(entries) + 1)), began - origin)
        file.truncate(0)
        json.dump({"traceEvents": entries, "otherData": {"began": origin, "written": now}}, file)


def _delay(entries: list[dict[str, Any]], seconds: float) -> list[dict[str, Any]]:
    shift = _microseconds(seconds)
    for entry in entries:
        if "ts" in entry:
            entry["ts"] = round(entry["ts"] + shift, 3)
    return entries


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)


def _entries(events: list[TaskEvent], first_id: int = 1) -> Iterator[dict[str, Any]]:
    ids = count(first_id)
    placed: dict[tuple[int, int], tuple[TaskEvent, dict[str, int]]] = {}
    for rank in sorted({event.rank for event in events}):
        yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
    for track in tracks(events):
        where = {"pid": track.rank, "tid": next(ids)}
        yield {"ph": "M", "name": "thread_name", **where, "args": {"name": track.name}}
        for event in track.events:
            placed[event.rank, event.number] = event, where
            yield _slice(event) | where

    for event, where in placed.values():
        for number in event.after:
            earlier, source = placed.get((event.rank, number), (event, where))
            if source is not where:  # on one track, the order is plain to see
                arrow = {"name": "after", "cat": "dependency", "id": next(ids)}
                # An arrow belongs to the slice that encloses its time.
                yield {"ph": "s", "ts": _microseconds(earlier.started), **arrow, **source}
                yield {"ph": "f", "bp": "e", "ts": _microseconds(event.started), **arrow, **where}


def _slice(event: TaskEvent) -> dict[str, Any]:
    started, ended = _microseconds(event.started), _microseconds(event.ended)
    details = {
        "source": event.origin,
        "queue": event.queue,
        "rank": event.rank,
        "waited_us": _microseconds(event.started - event.submitted),
        "bytes": event.nbytes or None,
        "error": event.error,
    }
    return {
        "ph": "X",
        "name": event.name,
        "cat": event.place,
        "ts": started,
        "dur": round(ended - started, 3),
        "args": {key: value for key, value in details.items() if value is not None},
    }
