# Failures, and the bookkeeping that keeps them from getting lost.

log = logging.getLogger("asyncaccel")

#: All failures that nobody has seen, for the exit to log, and the reports that collect every one.
unseen_failures = weakref.WeakSet()
watching_reports = []


def add_note(error, note):
    """Also for an exception that refuses new attributes, such as a frozen dataclass."""
    vars(error).setdefault("__notes__", [])
    error.add_note(note)


cdef class Report:
    """The failures that nobody has seen yet among some tasks, oldest first."""

    cdef readonly dict unseen
    cdef object __weakref__

    def __cinit__(self):
        self.unseen = {}

    cpdef add(self, Failure failure, error):
        """Note that `failure` made one of the tasks raise `error`."""
        if not failure.seen and failure not in self.unseen:
            self.unseen[failure] = error
            failure.reports.add(self)

    def remove(self, failure):
        self.unseen.pop(failure, None)

    def raise_first(self):
        for failure, error in list(self.unseen.items()):
            failure.see()
            raise error


@cython.final
@cython.no_gc_clear
cdef class Failure:
    """One task's exception, shared with every task that it stops."""

    cdef readonly object error, culprit
    cdef readonly bint seen
    cdef object traceback, reports
    #: How many tasks had been submitted when it was last passed on to dependants.
    cdef int64_t propagated_at
    cdef object __weakref__

    def __init__(self, error, culprit, *, bint seen=False):
        self.error, self.traceback, self.culprit = error, error.__traceback__, culprit
        self.seen, self.propagated_at, self.reports = seen, -1, weakref.WeakSet()
        if not seen:
            unseen_failures.add(self)
            for report in tuple(watching_reports):
                report.add(self, error)

    cpdef see(self):
        if not self.seen:
            self.seen = True
            for report in list(self.reports):
                report.remove(self)

    def log_if_unseen(self):
        if not self.seen:
            self.see()
            log.error("%s failed, and nothing awaited it", self.culprit, exc_info=self.error)

    def __del__(self):
        self.log_if_unseen()


def clear_own_frames(traceback):
    """Drop the locals of our finished functions in a task's traceback.

    They refer to the task, which has the exception, which has the traceback. That cycle would keep
    the task's arrays until the collector runs, and it does not hurry for a few large objects.
    """
    cdef PyObject *generator
    while traceback is not None:
        frame, traceback = traceback.tb_frame, traceback.tb_next
        generator = PyFrame_GetGenerator(<PyFrameObject *>frame)
        if generator != NULL:  # it has yet to finish, and clearing would close it
            Py_DECREF(<object>generator)
        elif is_our_code(frame.f_code):
            try:
                frame.clear()
            except RuntimeError:  # it is still running
                pass
