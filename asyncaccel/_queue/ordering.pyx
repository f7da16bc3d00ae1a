"""The rules by which queues order their work, for any hashable items that stand for that work.

An order is asked for what is `earlier`, and then given the new item unless its work is detached.
A footprint is a dict of the regions that some work touches, and whether it may write each.
"""

cimport cython

from functools import partial
from types import GenericAlias

from .._array import reach_of
from .._array.region_index import RegionIndex
from .._array.regions import Layout, owner_of
from .._native import Group, assign, follow, info, new_task, region_of, submit
from .._task.internal import checkpoint

include "conflicts.pxi"


cdef class Order:
    __class_getitem__ = classmethod(GenericAlias)


cdef class InSequence(Order):
    """The order of a `Queue`: one after another, except that adjacent messages start together.

    Otherwise "send, then receive" on both sides would deadlock. Recordings and the race checker use
    this for every task; a running Queue only for messages, as `place_in_sequence` does the rest.
    """

    cdef readonly tuple before_messages
    cdef readonly dict messages
    cdef Conflicts conflicts

    def __init__(self, tuple before=()):
        self.before_messages, self.messages, self.conflicts = before, {}, Conflicts()

    def earlier(self, operation, dict footprint):
        if operation.is_message:
            return (*self.before_messages, *self.conflicts.earlier(footprint))
        return tuple(self.messages) or self.before_messages

    def add(self, item, operation, dict footprint, bint essential):
        if operation.is_message:
            self.messages[item] = None
            self.conflicts.add(item, footprint)
            return
        self.before_messages = (item,)
        while self.messages:
            self.conflicts.forget(self.messages.popitem()[0])

    def forget(self, item):
        self.messages.pop(item, None)
        self.conflicts.forget(item)
        if item in self.before_messages:
            self.before_messages = ()


@cython.final
cdef class ByConflict(Order):
    """The order of a `Scheduler`: work follows what it conflicts with, and the latest fence.

    Without `infer`, the only conflicts that count are those with the filling of new arrays.
    """

    cdef bint infer
    cdef Conflicts conflicts
    cdef object fence
    cdef Py_ssize_t fences
    #: What the next marker must follow, each with the number of fences before it.
    cdef dict unmarked

    def __init__(self, bint infer=True, join=None):
        self.infer, self.conflicts, self.unmarked = infer, Conflicts(join), {}

    cpdef tuple earlier(self, operation, dict footprint):
        cdef dict found
        if operation.follows_all or (self.infer and operation.has_unknown_accesses):
            found = dict.fromkeys(reversed(self.unmarked))
        else:
            found = self.conflicts.earlier(footprint)
        if self.fence is None:
            return tuple(found)
        for item in found:
            if self.unmarked.get(item) == self.fences:  # it follows the fence already
                return tuple(found)
        found.pop(self.fence, None)
        return (self.fence, *found)

    cpdef add(self, item, operation, dict footprint, bint essential):
        cdef bint may_touch_anything = self.infer and operation.has_unknown_accesses
        if may_touch_anything or operation.follows_all:
            self.unmarked.clear()
        if may_touch_anything or operation.precedes_all:
            self.fence = item
            self.fences += 1
        else:
            self.unmarked[item] = self.fences
        if footprint and (self.infer or essential):
            self.conflicts.add(item, footprint)

    cpdef forget(self, item):
        self.conflicts.forget(item)
        self.unmarked.pop(item, None)
        if not self.unmarked:
            self.unmarked.clear()  # gives back the table of a long backlog
        if item == self.fence:
            self.fence = None


include "results.pxi"
include "schedule.pxi"
