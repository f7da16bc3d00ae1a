"""The Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from mmap import ACCESS_READ, mmap
from typing import Any, BinaryIO, NamedTuple
from uuid import uuid4

from .events import TaskEvent, tracks

_LAST_LINE = b'\n], "otherData": '
#: Timestamps cannot be negative, and others may have begun before the first process to write.
_LEAD_SECONDS = 100.0


def write(path: str | os.PathLike[str], events: list[TaskEvent]) -> None:
    with open(path, "w") as file:
        json.dump({"traceEvents": list(_entries(events))}, file)


class _Ending(NamedTuple):
    """The last line of a shared trace."""

    #: Is new each time that the file is started afresh.
    job: str
    #: The wall clock at the timestamp 0.
    origin: float
    next_id: int
    #: Those that have written, each as its launcher and its rank.
    processes: list[list[Any]]


class SharedTrace:
    """A file to which each process of a job appends its events.

    The processes cannot meet as they exit, because one may have died; so they take turns at the
    file. Their clocks may differ, so what an earlier job left is known by having been there when
    this process began, and is dropped.
    """

    def __init__(self, path: str, rank: int, launcher: str) -> None:
        self._path, self._process, self._began = path, [launcher, rank], time.time()
        self._earlier_job = None
        with suppress(OSError), open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            if ending := _ending_of(file)[0]:
                # Another rank of this very job may have exited and written already. The file is
                # then ours too: it has our launcher, and does not have our rank yet.
                siblings = [each[1] for each in ending.processes if each[0] == launcher]
                self._earlier_job = None if siblings and rank not in siblings else ending.job

    def add(self, events: list[TaskEvent]) -> None:
        with open(self._path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            ending, end = _ending_of(file)
            if ending is None or ending.job == self._earlier_job:
                ending, end = _Ending(uuid4().hex, self._began - _LEAD_SECONDS, 1, []), 0
            entries = list(_entries(events, ending.next_id))
            shift = _microseconds(max(0.0, self._began - ending.origin))
            for entry in entries:
                if "ts" in entry:
                    entry["ts"] = round(entry["ts"] + shift, 3)
            comma = "," if entries and ending.next_id > 1 else ""
            opening = comma if end else '{"traceEvents": ['
            ending = ending._replace(
                next_id=ending.next_id + len(entries), processes=[*ending.processes, self._process]
            )
            file.truncate(end)
            file.write(f"{opening}{json.dumps(entries)[1:-1]}".encode())
            file.write(_LAST_LINE + json.dumps(ending._asdict()).encode() + b"}")


def _ending_of(file: BinaryIO) -> tuple[_Ending | None, int]:
    """Also where it starts. None for a file that is empty, cut short or somebody else's."""
    with suppress(ValueError, TypeError), mmap(file.fileno(), 0, access=ACCESS_READ) as text:
        if (start := text.rfind(_LAST_LINE)) > 0:
            return _Ending(**json.loads(text[start + len(_LAST_LINE) : -1])), start
    return None, 0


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
