# The one lock of the task graph.
#
# It is re-entrant, because the cycle collector can run a user's destructor in the middle of any
# change, and that destructor may submit work. So that it never acts on half a change, only the
# outermost holder finishes jobs and starts tasks, as it lets go.

cdef PyThread_type_lock mutex
# These are guarded by the GIL.
cdef unsigned long lock_owner, main_thread
cdef int lock_depth

#: What waits for the lock's release: objects to drop, since their destructors may block, and then
#: functions to call. So a task's arguments are gone before its waiters wake.
cdef list to_release = [], to_call = []


cdef reset_lock(unsigned long main):
    global mutex, main_thread, lock_depth
    main_thread, lock_depth = main, 0
    aa_signals_reset()
    to_call.clear()
    mutex = PyThread_allocate_lock()  # after a fork, the old one's holder may be gone
    if mutex == NULL:
        raise MemoryError


cdef inline bint holds_lock() noexcept:
    return lock_depth and lock_owner == PyThread_get_thread_ident()


cdef int lock_graph(long long microseconds=-1) except -1:
    global lock_owner, lock_depth
    cdef unsigned long thread = PyThread_get_thread_ident()
    cdef bint acquired = False
    if lock_depth and lock_owner == thread:
        lock_depth += 1
        return True
    if thread == main_thread:
        aa_hold_signals()
    try:
        if thread == main_thread:
            PyErr_CheckSignals()  # a Ctrl-C from just before would raise in mid-change
        acquired = PyThread_acquire_lock_timed(mutex, 0, 0)
        if not acquired:
            if not Py_IsInitialized():  # daemon threads never run again, so none will let go
                raise RuntimeError("the interpreter is exiting; close queues before that")
            with nogil:
                acquired = PyThread_acquire_lock_timed(mutex, microseconds, 0)
    finally:
        if acquired:
            lock_owner, lock_depth = thread, 1
        elif thread == main_thread:
            release_signals()
    return acquired


cdef int unlock_graph() except -1:
    global lock_depth
    if lock_depth > 1:
        lock_depth -= 1
        return 0
    cdef bint is_main = lock_owner == main_thread
    try:
        advance_ready()
    finally:
        lock_depth = 0
        PyThread_release_lock(mutex)
        try:
            if to_release:
                drop_released()
            if to_call:
                call_deferred()
        finally:
            if is_main:
                release_signals()
    return 0


cdef inline finish_releasing():
    """For a thread that has seen, without the lock, that a task is resolved.

    The thread that resolved it may not have let go of the task's arguments yet.
    """
    if (lock_depth or to_release) and not holds_lock() and Py_IsInitialized():
        lock_graph()
        unlock_graph()


cdef drop_released():
    # One by one, since a destructor may come here again.
    while to_release:
        to_release.pop()


cdef call_deferred():
    # Not `list(to_call)`: allocating may run the collector, whose destructors may let other threads
    # in. What they added between the copy and the deletion would never be called.
    cdef list calls = []
    calls.extend(to_call)
    del to_call[:]
    first_error = None
    for call in calls:
        try:
            call()
        except BaseException as error:  # the other waiters must still wake
            if first_error is None:
                first_error = error
    if first_error is not None:
        raise first_error


cdef inline void release_signals() noexcept:
    cdef uint64_t deferred = aa_release_signals()
    cdef int number = 1
    while deferred:
        if deferred & 1:
            PyErr_SetInterruptEx(number)
        deferred >>= 1
        number += 1


@cython.final
cdef class GraphLock:
    def acquire(self, double seconds=-1):
        return bool(lock_graph(-1 if seconds < 0 else <long long>(seconds * 1e6)))

    def __enter__(self):
        lock_graph()

    def __exit__(self, kind=None, error=None, traceback=None):
        if not holds_lock():
            raise RuntimeError("this thread does not hold the lock")
        unlock_graph()

    def is_held(self):
        """Whether the calling thread has it."""
        return holds_lock()


lock = GraphLock()


def release(held):
    """Keep `held` until the lock is released, so that no destructor runs under it."""
    to_release.append(held)


def after_unlock(call):
    """Have `call` called once the lock is released."""
    to_call.append(call)


def defer_signals():
    """Have the signals that Python handles now wait for the lock; runtime/signals.c says why."""
    cdef int number
    for number in range(1, 65):
        if not aa_knows_pythons_handler():
            if aa_has_plain_handler(number) and callable(signal.getsignal(number)):
                aa_learn_pythons_handler(number)
        aa_defer_signal(number)


def restore_signals():
    aa_restore_signals()


def interrupts():
    """How many times Ctrl-C was pressed while signals were deferred."""
    return aa_interrupts()
