"""What a profile holds, and how its events are laid out on tracks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from heapq import heappop, heappush
from typing import NamedTuple

COMMUNICATION = "communication"
#: A GPU's clock is this coarse, so consecutive tasks may seem to overlap by as much.
_RESOLUTION_SECONDS = 1e-6


class TaskEvent(NamedTuple):
    """One task that ran. Times are seconds since its profile began."""

    name: str
    #: The file and line that submitted it.
    origin: str
    #: Its queue or communicator, as in errors.
    queue: str
    rank: int
    #: `"cpu"` or `"cuda:N"`; `"host"` for a Python function, or `"communication"`.
    place: str
    submitted: float
    started: float
    ended: float
    nbytes: int
    #: The type of its exception, if it raised one.
    error: str | None
    #: Unique within its rank; `after` has the numbers of the tasks that it had to follow.
    number: int
    after: tuple[int, ...]


class TaskStats(NamedTuple):
    """The tasks of one name: how many ran, for how many seconds, and the bytes that they moved."""

    count: int  # type: ignore[assignment]
    total: float
    min: float
    max: float
    nbytes: int

    @property
    def mean(self) -> float:
        """Seconds for each task."""
        return self.total / self.count

    @property
    def bandwidth(self) -> float | None:
        """Bytes a second; `None` unless they are copies or messages."""
        return self.nbytes / self.total if self.nbytes and self.total else None


class Track(NamedTuple):
    """Events that do not overlap, in the order of their start."""

    rank: int
    name: str
    events: list[TaskEvent]


class _Rows:
    """Puts each event, in the order of their starts, on the first row that has room."""

    def __init__(self) -> None:
        self.rows: list[list[TaskEvent]] = []
        #: Heaps: the numbers of the rows that are free, and the others by their ends.
        self._free: list[int] = []
        self._busy: list[tuple[float, int]] = []

    def add(self, event: TaskEvent) -> None:
        free, busy = self._free, self._busy
        while busy and busy[0][0] <= event.started:
            heappush(free, heappop(busy)[1])
        just_ends = busy and busy[0][0] <= min(event.started + _RESOLUTION_SECONDS, event.ended)
        if just_ends and not (free and free[0] < busy[0][1]):
            ended, number = heappop(busy)
            event = event._replace(started=ended)
        elif free:
            number = heappop(free)
        else:
            number = len(self.rows)
            self.rows.append([])
        self.rows[number].append(event)
        heappush(busy, (event.ended, number))


def tracks(events: Iterable[TaskEvent]) -> list[Track]:
    """For each rank its queues, then its communication, each with more rows if tasks overlap."""
    rows: defaultdict[tuple[int, str], _Rows] = defaultdict(_Rows)
    for event in sorted(events, key=lambda event: (event.started, event.ended)):
        rows[event.rank, COMMUNICATION if event.place == COMMUNICATION else event.queue].add(event)
    return [
        Track(rank, f"{name} ({number})" if number > 1 else name, row)
        for rank, name in sorted(rows, key=lambda key: (key[0], key[1] == COMMUNICATION))
        for number, row in enumerate(rows[rank, name].rows, 1)
    ]
