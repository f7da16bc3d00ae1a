# What a kernel reads from outside itself: globals, closure values, and the functions that it calls.
#
# Compiled code holds most of those as constants, so every launch must check that they are still the
# same. That costs a few comparisons of identity. `_kernel/frozen.py` finds out what to compare.

#: Stands for the value of a name that has none.
MISSING = object()
cdef object missing = MISSING
#: What is watched of a function.
cdef str CODE = "__code__", DEFAULTS = "__defaults__"


@cython.final
cdef class Slot:
    """A captured value that is not compiled in, but passed with each launch like an argument."""

    cdef readonly int number
    cdef readonly object kind
    #: The sign of a Python int is part of its meaning, as that of a literal is.
    cdef readonly bint is_negative

    def __init__(self, int number, value):
        self.number, self.kind = number, type(value)
        self.is_negative = type(value) is int and value < 0

    cdef bint takes(self, value) except -1:
        cdef int overflow = 0
        if type(value) is not self.kind:
            return False
        if type(value) is not int:
            return True
        cdef bint is_negative = PyLong_AsLongLongAndOverflow(value, &overflow) < 0
        return is_negative == self.is_negative and not overflow


@cython.final
cdef class Watch:
    """Where a captured value lives: under `key` in a dict or an object, or in a cell.

    `expected` is the value that it had, with a `Slot` for each part that may change.
    """

    cdef object holder, key, expected

    def __init__(self, holder, key, expected):
        self.holder, self.key, self.expected = holder, key, expected

    cdef inline present(self):
        cdef PyObject *content
        if isinstance(self.holder, dict):
            return (<dict>self.holder).get(self.key, missing)
        if PyCell_Check(self.holder):
            content = PyCell_GET(self.holder)
            return missing if content == NULL else <object>content
        if self.key is CODE and PyFunction_Check(self.holder):  # quicker than `getattr`
            return <object>PyFunction_GET_CODE(self.holder)
        if self.key is DEFAULTS and PyFunction_Check(self.holder):
            content = PyFunction_GET_DEFAULTS(self.holder)
            return None if content == NULL else <object>content
        return getattr(self.holder, self.key, missing)


cdef bint is_as_expected(value, expected, list values) except -1:
    """Also puts what is in the place of each `Slot` into `values`."""
    if value is expected:
        return True
    if type(expected) is Slot:
        values[(<Slot>expected).number] = value
        return (<Slot>expected).takes(value)
    if type(value) is not type(expected):
        return False
    if isinstance(value, tuple):
        if len(value) != len(expected):
            return False
        for item, other in zip(value, expected):
            if not is_as_expected(item, other, values):
                return False
        return True
    if type(value) is float:
        return value == expected and value != 0  # 0.0 == -0.0, but they compile differently
    return type(value) in (int, str) and value == expected


@cython.final
cdef class Captures:
    """All that one kernel captures. `source` is what was frozen, and is compiled."""

    cdef readonly object source
    cdef tuple watches
    cdef int slot_count
    cdef public bint is_outdated
    #: The devices' copies of host arrays, by backend and slot.
    cdef readonly dict copies

    def __init__(self, source, watches, int slot_count):
        self.source, self.watches, self.slot_count = source, tuple(watches), slot_count
        self.copies = {}

    cdef list present_values(self):
        """Those of its slots; or None if anything else has changed."""
        if self.is_outdated:
            return None
        cdef list values = [None] * self.slot_count if self.slot_count else no_values
        for watch in self.watches:
            if not is_as_expected((<Watch>watch).present(), (<Watch>watch).expected, values):
                return None
        return values


cdef list no_values = []


@cython.final
cdef class HostCopy:
    """A device's copy of a captured host array, which is there once `upload` has ended.

    Without an `upload`, it has to be made when the launch starts, and `array` is still the host's.
    """

    cdef readonly object original, array, upload

    def __init__(self, original, array, upload):
        self.original, self.array, self.upload = original, array, upload


cdef bint lacks_host_copy(list values) noexcept:
    for value in values:
        if type(value) is HostCopy and (<HostCopy>value).upload is None:
            return True
    return False
