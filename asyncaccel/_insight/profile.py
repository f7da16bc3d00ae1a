"""Profiles, as users see them."""

from __future__ import annotations

import io
import operator
import os
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, NamedTuple

from .._task.blocks import with_block
from . import trace
from .clocks import clock_offset
from .events import TaskEvent, TaskStats
from .recorder import Recorder, Summary
from .totals import NameTotals

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .._comm import Comm

MAX_EVENTS = 100_000


class _Merged(NamedTuple):
    all_ranks: Summary
    all_events: list[TaskEvent]

    def summary(self) -> Summary:
        return self.all_ranks

    def events(self) -> list[TaskEvent]:
        return list(self.all_events)


class Profile:
    """The tasks that ran under `asyncaccel.profile`. It may be read at any time.

    In Jupyter it shows as its timeline.
    """

    def __init__(self, source: Recorder | _Merged) -> None:
        self._source = source

    @property
    def stats(self) -> dict[str, TaskStats]:
        """For each task name its `count`, `total`, `min` and `max`, the longest total first."""
        return self._source.summary().stats

    @property
    def busy(self) -> dict[str, float]:
        """For each device, the seconds in which at least one task was running on it."""
        return self._source.summary().busy

    @property
    def duration(self) -> float:
        """The seconds from its beginning to the end of its block, or of its last task."""
        return self._source.summary().duration

    @property
    def events(self) -> list[TaskEvent]:
        """The latest `max_events` tasks, in the order in which they were found to have ended."""
        return self._source.events()

    def table(self) -> str:
        """Counts, times and bandwidth by name, and each device's busy time."""
        from tabulate import tabulate

        _, duration, stats, busy = self._source.summary()
        rows = [
            (
                str(name),
                each.count,
                *(f"{1e3 * time:.3f}" for time in (each.total, each.mean, each.min, each.max)),
                f"{each.bandwidth / 1e9:.3g}" if each.bandwidth else "",
            )
            for name, each in stats.items()
        ]
        headers = ("task", "count", "total ms", "mean ms", "min ms", "max ms", "GB/s")
        alignment = ("left", *["right"] * 6) if rows else None
        lines = [tabulate(rows, headers, disable_numparse=True, colalign=alignment), ""]
        for device, seconds in busy.items():
            lines.append(
                f"{device} was busy for {1e3 * seconds:.3f} of {1e3 * duration:.3f} ms "
                f"({seconds / duration:.0%})"
            )
        return "\n".join(lines).rstrip()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the events as a Trace Event file, which Perfetto opens."""
        trace.write(path, self.events)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the timeline, and save it to `path` if that is given. Needs matplotlib."""
        from .timeline import draw

        figure = draw(self.events)
        if path is not None:
            figure.savefig(path)
        return figure

    async def gather(self, comm: Comm, root: int = 0) -> Profile | None:
        """Merge each rank's own profile into one, on the clock of `root`; others get `None`.

        It is a collective of `comm`. Call it after the profile's block, or it is recorded too.
        """
        summary, events = self._source.summary(), self.events
        async with await comm.dup() as private:
            offset = await clock_offset(private, root)
            summary = summary._replace(began=summary.began + offset)
            parts = await private.gather_object((summary, events), root)
        return None if parts is None else Profile(_merge(parts))

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.plot().savefig(picture, format="png")
        return picture.getvalue()

    def __repr__(self) -> str:
        count = sum(each.count for each in self.stats.values())
        return f"<Profile: {count} tasks in {self.duration:.3f} s>"


def _merge(parts: list[tuple[Summary, list[TaskEvent]]]) -> _Merged:
    began = min(summary.began for summary, _ in parts)
    ended = max(summary.began + summary.duration for summary, _ in parts)
    totals, busy, merged = NameTotals(), {}, []
    for rank, (summary, events) in enumerate(parts):
        for name, stats in summary.stats.items():
            totals.add(name, *stats)
        busy.update({f"{device} of rank {rank}": time for device, time in summary.busy.items()})
        shift = summary.began - began
        for event in events:
            merged.append(
                event._replace(
                    rank=rank,
                    submitted=event.submitted + shift,
                    started=event.started + shift,
                    ended=event.ended + shift,
                )
            )
    return _Merged(Summary(began, ended - began, totals.stats(), busy), merged)


@with_block
def profile(*, max_events: int = MAX_EVENTS) -> Generator[Profile, None, None]:
    """Record the tasks that are submitted during the block, by any thread, once they have run.

    Entered inside a rank of `run`, it records that rank alone. The timeline keeps the latest
    `max_events` tasks, so memory is bounded; counts and times cover all of them.
    """
    if not 0 <= operator.index(max_events) <= sys.maxsize:
        raise ValueError(
            f"max_events is {max_events}; give a count up to sys.maxsize, or 0 to keep only counts "
            "and times"
        )
    recorder = Recorder(max_events)
    try:
        yield Profile(recorder)
    finally:
        recorder.stop()
