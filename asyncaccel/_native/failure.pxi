# Failures, and the bookkeeping that keeps them from getting lost.

log = logging.getLogger("asyncaccel")

#: All failures that nobody has seen, for the exit to log, and the reports that collect every one.
unseen_failures = weakref.WeakSet()
watching_reports = []


def add_note(error, note):
    """Also for an exception that refuses new attributes, such as a frozen dataclass."""
    if isinstance(vars(error).setdefault("__notes__", []), list):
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


cdef detach_own_frames(error):
    """Keep the traceback of a task's exception from referring to the task.

    A frame keeps its locals, and the frames that called it. Ours have the task among those, which
    has the exception. That cycle would keep the task's arrays until the collector runs, and it does
    not hurry for a few large objects. So our frames are replaced by ones that have only their line.
    """
    cdef list entries, chain = [error]
    for each in chain:
        entries, traceback = [], each.__traceback__
        while traceback is not None:
            entries.append(traceback)
            traceback = traceback.tb_next
        for entry in reversed(entries):
            frame, offset, line = entry.tb_frame, entry.tb_lasti, entry.tb_lineno
            if is_our_code(frame.f_code):
                to_call.append(partial(clear_frame, frame))  # a user's frame may still point to it
                frame, offset = empty_frame(frame.f_code, line or 0), -1
            traceback = TracebackType(traceback, frame, offset, line or 0)
        PyException_SetTraceback(each, traceback)
        for earlier in (each.__cause__, each.__context__):
            if earlier is not None and not any([earlier is known for known in chain]):
                chain.append(earlier)


cdef empty_frame(code, int line):
    stub = PyCode_NewEmpty(code.co_filename.encode(errors="replace"), code.co_name.encode(), line)
    return PyFrame_New(PyThreadState_Get(), <PyCodeObject *>stub, {}, NULL)


def clear_frame(frame):
    cdef PyObject *generator = PyFrame_GetGenerator(<PyFrameObject *>frame)
    if generator != NULL:
        is_unfinished = <object>generator is not None  # Python 3.15 gives None for no generator
        Py_DECREF(<object>generator)
        if is_unfinished:  # clearing would close it
            return
    try:
        frame.clear()
    except RuntimeError:  # it is still running
        pass
