"""Which earlier work new work conflicts with. The work is any hashable item, such as a Task."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from .._task import Operation
from .region_index import RegionIndex
from .regions import Layout, Region, region_of

T = TypeVar("T", bound=Hashable)

#: The regions that some work touches, and whether it may write each.
Footprint: TypeAlias = dict[Region, bool]

#: Up to this many regions are kept while nothing uses them, since loops come back to them.
_SPARE_RECORDS = 1 << 14
#: Above this, items are joined and unused neighbours are dropped.
_CROWD = 32


def footprint_of(operation: Operation) -> Footprint:
    return footprint(*operation.accesses())


def footprint(reads: Sequence[Any], writes: Sequence[Any]) -> Footprint:
    regions = {}
    for is_written, arrays in ((False, reads), (True, writes)):
        for array in arrays:
            region = region_of(array)
            if 0 not in region[1]:
                regions[region] = is_written
    return regions


class _Record(Generic[T]):
    """The latest uses of exactly one region."""

    __slots__ = ("layout", "neighbours", "newer", "readers", "region", "writer", "written_at")

    def __init__(self, region: Region, layout: Layout) -> None:
        self.region, self.layout = region, layout
        self.writer: T | None = None
        self.written_at = 0
        #: Those since the writer, each with its time, oldest first.
        self.readers: dict[T, int] = {}
        #: The records that overlap this one, and whether it covers each.
        self.neighbours: dict[_Record[T], bool] = {}
        #: The neighbours that were written after this one.
        self.newer: dict[_Record[T], None] = {}


class Conflicts(Generic[T]):
    """Remembers the last writer and the later readers of each region.

    It relies on each added item following all that `earlier` gave for it, and so leaves out most
    conflicts that are implied by others. Overlaps are worked out once, when a region is new.

    If there is a `join`, it is given crowds of items that later work is likely to need again, and
    gives a new item that follows them all. So n readers of a matrix and m writers of its tiles take
    n + m dependencies and not n * m. The new item must be forgotten in its time, like any other.
    """

    def __init__(self, join: Callable[[list[T]], T] | None = None) -> None:
        self._join = join
        self._records: dict[Region, _Record[T]] = {}
        self._index: RegionIndex[_Record[T]] = RegionIndex()
        self._uses: dict[T, list[_Record[T]]] = {}
        self._time = 0
        self._sweep_at = _SPARE_RECORDS

    def __len__(self) -> int:
        return len(self._uses)

    def earlier(self, footprint: Footprint) -> dict[T, None]:
        """The items that work with this footprint must follow."""
        found: dict[T, None] = {}
        for region, writes in footprint.items():
            record = self._records.get(region) or self._new_record(region)
            if record.writer is not None:
                found[record.writer] = None
            if record.newer:
                self._find_writers(record, found, may_join=not writes)
            if writes:
                for reader in record.readers:
                    found[reader] = None
                for neighbour, is_covered in record.neighbours.items():
                    if neighbour.readers:
                        self._find_readers(neighbour, record.written_at, found, not is_covered)
        return found

    def add(self, item: T, footprint: Footprint) -> None:
        self._time = time = self._time + 1
        uses = self._uses[item] = []
        for region, writes in footprint.items():
            record = self._records.get(region) or self._new_record(region)
            uses.append(record)
            if not writes:
                record.readers[item] = time
                continue
            record.writer, record.written_at = item, time
            record.readers.clear()
            if record.neighbours:
                self._tell_neighbours(record)
        if len(self._records) > self._sweep_at:
            self._drop_unused(list(self._records.values()))
            self._sweep_at = 2 * len(self._records) + _SPARE_RECORDS

    def forget(self, item: T, only: Container[Region] | None = None) -> None:
        """Let later work ignore an item that has ended, or `only` its use of some regions."""
        for record in self._uses.pop(item, ()) if only is None else self._uses.get(item, ()):
            if only is None or record.region in only:
                if record.writer == item:
                    record.writer = None
                if record.readers.pop(item, None) and not record.readers:
                    record.readers.clear()  # gives back the table of a long backlog
        if not self._uses:
            self._uses.clear()

    def _find_writers(self, record: _Record[T], found: dict[T, None], *, may_join: bool) -> None:
        writers = {each: each.writer for each in record.newer if each.writer is not None}
        if len(writers) > _CROWD and may_join and self._join:
            joined: _Record[T] = _Record(record.region, record.layout)
            joined.writer = item = self._join(list(dict.fromkeys(writers.values())))
            self._uses[item], writers = [joined], {joined: item}
        if len(writers) < len(record.newer):
            record.newer = dict.fromkeys(writers)
        for writer in writers.values():
            found[writer] = None

    def _find_readers(
        self, record: _Record[T], since: int, found: dict[T, None], may_join: bool
    ) -> None:
        readers = []
        for reader, time in reversed(record.readers.items()):
            if time <= since:
                break
            readers.append(reader)
        if len(readers) > _CROWD and may_join and self._join:
            item, time = self._join(readers[::-1]), record.readers[readers[0]]
            for reader in readers:
                del record.readers[reader]
            self._uses[item], record.readers[item], readers = [record], time, [item]
        for reader in reversed(readers):
            found[reader] = None

    def _tell_neighbours(self, record: _Record[T]) -> None:
        record.newer.clear()
        for neighbour, is_covered in record.neighbours.items():
            neighbour.newer[record] = None
            if is_covered:
                neighbour.writer = None
                neighbour.readers.clear()
        if len(record.neighbours) > _CROWD:
            self._drop_unused(list(record.neighbours))

    def _new_record(self, region: Region) -> _Record[T]:
        layout = Layout(region)
        record: _Record[T] = _Record(region, layout)
        near = self._index.near(layout)
        overlapping = [other for other in near if layout.overlaps(other.layout)]
        if len(overlapping) > _CROWD or len(near) > 8 * _CROWD:
            self._drop_unused(near)
        for other in overlapping:
            if other.region in self._records:
                record.neighbours[other] = layout.covers(other.layout)
                other.neighbours[record] = other.layout.covers(layout)
                if other.writer is not None:
                    record.newer[other] = None
        self._records[region] = record
        self._index.add(record, layout)
        return record

    def _drop_unused(self, records: list[_Record[T]]) -> None:
        for record in records:
            if record.writer is None and not record.readers:
                del self._records[record.region]
                self._index.remove(record, record.layout)
                for neighbour in record.neighbours:
                    del neighbour.neighbours[record]
                    neighbour.newer.pop(record, None)
                record.neighbours.clear()
                record.newer.clear()
