# Which earlier work new work conflicts with.

#: Up to this many regions are kept while nothing uses them, since loops come back to them.
SPARE_RECORDS = 1 << 14
#: Above this, items are joined and unused neighbours are dropped.
CROWD = 32


cpdef dict footprint_of(operation):
    reads, writes = operation.accesses()
    return footprint(reads, writes)


cpdef dict footprint(reads, writes):
    cdef dict regions = {}
    add_regions(regions, reads, False)
    add_regions(regions, writes, True)
    return regions


cdef add_regions(dict regions, arrays, bint is_written):
    cdef tuple region
    for array in arrays:
        region = region_of(array)
        if 0 not in region[1]:
            regions[region] = is_written


@cython.final
cdef class Record:
    """The latest uses of exactly one region."""

    cdef object region, layout, writer
    cdef Py_ssize_t written_at
    cdef bint is_dropped
    #: Those since the writer, each with its time, oldest first.
    cdef dict readers
    #: The records that overlap this one, and whether it covers each.
    cdef dict neighbours
    #: The neighbours that were written after this one.
    cdef dict newer

    def __init__(self, region, layout):
        self.region, self.layout = region, layout
        self.readers, self.neighbours, self.newer = {}, {}, {}


@cython.final
cdef class Conflicts:
    """Remembers the last writer and the later readers of each region.

    It relies on each added item following all that `earlier` gave for it, and so leaves out most
    conflicts that are implied by others. Overlaps are worked out once, when a region is new.

    If there is a `join`, it is given crowds of items that later work is likely to need again, and
    gives a new item that follows them all. So n readers of a matrix and m writers of its tiles take
    n + m dependencies and not n * m. The new item must be forgotten in its time, like any other.
    """

    cdef object join, index
    #: The record of each region, and the records that each item is in.
    cdef readonly dict records, uses
    cdef Py_ssize_t time, sweep_at
    #: The footprint of the latest `earlier` and its records, which `add` mostly gets next.
    cdef dict asked
    cdef list asked_records

    def __init__(self, join=None):
        self.join, self.index, self.sweep_at = join, RegionIndex(), SPARE_RECORDS
        self.records, self.uses = {}, {}

    def __len__(self):
        return len(self.uses)

    cpdef dict earlier(self, dict footprint):
        """The items that work with this footprint must follow."""
        cdef dict found = {}
        cdef Record record, neighbour
        cdef list records = []
        for region, writes in footprint.items():
            record = self.record_of(region)
            records.append(record)
            if record.writer is not None:
                found[record.writer] = None
            if record.newer:
                self.find_writers(record, found, not writes)
            if writes:
                for reader in record.readers:
                    found[reader] = None
                for neighbour, is_covered in record.neighbours.items():
                    if neighbour.readers:
                        self.find_readers(neighbour, record.written_at, found, not is_covered)
        self.asked, self.asked_records = footprint, records
        return found

    cpdef add(self, item, dict footprint):
        cdef Record record
        cdef list uses = self.uses.setdefault(item, [])
        cdef Py_ssize_t known = len(uses)
        self.time += 1
        for region, writes in footprint.items():
            record = self.asked_records[len(uses) - known] if footprint is self.asked else None
            if record is None or record.is_dropped:
                record = self.record_of(region)
            uses.append(record)
            if not writes:
                record.readers[item] = self.time
                continue
            record.writer, record.written_at = item, self.time
            record.readers.clear()
            if record.neighbours:
                self.tell_neighbours(record)
        if len(self.records) > self.sweep_at:
            self.drop_unused(list(self.records.values()))
            self.sweep_at = 2 * len(self.records) + SPARE_RECORDS

    cpdef forget(self, item, only=None):
        """Let later work ignore an item that has ended, or `only` its use of some regions."""
        cdef Record record
        for record in self.uses.pop(item, ()) if only is None else self.uses.get(item, ()):
            if only is None or record.region in only:
                if record.writer == item:
                    record.writer = None
                if record.readers.pop(item, None) and not record.readers:
                    record.readers.clear()  # gives back the table of a long backlog
        if not self.uses:
            self.uses.clear()

    cdef find_writers(self, Record record, dict found, bint may_join):
        cdef Record each, joined
        writers = {each: each.writer for each in record.newer if each.writer is not None}
        if len(writers) > CROWD and may_join and self.join:
            joined = Record(record.region, record.layout)
            joined.writer = item = self.join(list(dict.fromkeys(writers.values())))
            self.uses[item], writers = [joined], {joined: item}
        if len(writers) < len(record.newer):
            record.newer = dict.fromkeys(writers)
        for writer in writers.values():
            found[writer] = None

    cdef find_readers(self, Record record, Py_ssize_t since, dict found, bint may_join):
        readers = []
        for reader, time in reversed(record.readers.items()):
            if time <= since:
                break
            readers.append(reader)
        if len(readers) > CROWD and may_join and self.join:
            item, time = self.join(readers[::-1]), record.readers[readers[0]]
            for reader in readers:
                del record.readers[reader]
            self.uses[item], record.readers[item], readers = [record], time, [item]
        for reader in reversed(readers):
            found[reader] = None

    cdef tell_neighbours(self, Record record):
        cdef Record neighbour
        record.newer.clear()
        for neighbour, is_covered in record.neighbours.items():
            neighbour.newer[record] = None
            if is_covered:
                neighbour.writer = None
                neighbour.readers.clear()
        if len(record.neighbours) > CROWD:
            self.drop_unused(list(record.neighbours))

    cdef inline Record record_of(self, region):
        record = self.records.get(region)
        return self.new_record(region) if record is None else <Record>record

    cdef Record new_record(self, region):
        layout = Layout(region)
        cdef Record record = Record(region, layout), other
        near = self.index.near(layout)
        overlapping = [other for other in near if layout.overlaps(other.layout)]
        if len(overlapping) > CROWD or len(near) > 8 * CROWD:
            self.drop_unused(near)
        for other in overlapping:
            if other.region in self.records:
                record.neighbours[other] = layout.covers(other.layout)
                other.neighbours[record] = other.layout.covers(layout)
                if other.writer is not None:
                    record.newer[other] = None
        self.records[region] = record
        self.index.add(record, layout)
        return record

    cdef drop_unused(self, list records):
        cdef Record record, neighbour
        for record in records:
            if record.writer is None and not record.readers:
                del self.records[record.region]
                record.is_dropped = True
                self.index.remove(record, record.layout)
                for neighbour in record.neighbours:
                    del neighbour.neighbours[record]
                    neighbour.newer.pop(record, None)
                record.neighbours.clear()
                record.newer.clear()
