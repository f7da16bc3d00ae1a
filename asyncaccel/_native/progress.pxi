# The one function that moves tasks on, and the short waits that would cost more in Python than what
# they wait for.

#: Pollers are called without pause for this long after their last news, and then at intervals.
#: Event loops cannot time less than a millisecond.
cdef double EAGER_SECONDS = 0.02, POLL_INTERVAL = 0.001
#: While kernels need every core, polling pauses for so long, and stays eager only briefly.
cdef double NAP_SECONDS = 50e-6, CROWDED_EAGER_SECONDS = 0.0005
#: When two ranks share a core, a waiter's yield runs the peer whose message it waits for. Such a
#: yield takes longer than a bare one, and counting it as spinning would send the waiter to sleep
#: just before the reply. So it is left out, up to a limit.
cdef int64_t BARE_YIELD_NS = 4_000, MOST_UNCOUNTED_NS = 175_000

#: Functions for work whose end notifies nobody, such as MPI's. They run with the lock held, and say
#: whether anything moved.
cdef dict pollers = {}
cdef double eager_until
#: This process's share of the cores, once the CPU backend has worked it out.
cdef int own_cores = 1


cdef inline double now_seconds() noexcept:
    return aa_now() * 1e-9


cpdef progress():
    """End the tasks whose jobs have ended, poll, and start what that makes ready."""
    global eager_until
    lock_graph()
    try:
        if lock_depth == 1:  # or else a change may be half made
            reap()
            if pollers:
                for poll in tuple(pollers):
                    if poll():
                        eager_until = now_seconds() + EAGER_SECONDS
    finally:
        unlock_graph()


def start_polling(poll):
    """Call `poll` in every `progress`, eagerly at first. Call this again for each new request."""
    global eager_until
    cdef double now = now_seconds()
    cdef bint must_tell = not pollers or now > eager_until
    pollers[poll] = None
    eager_until = now + EAGER_SECONDS
    if must_tell:
        aa_notify()


def stop_polling(poll):
    pollers.pop(poll, None)


def poll_delay():
    """How soon `progress` must be called again even without a notification, if at all."""
    if not pollers:
        return None
    cdef double left = eager_until - now_seconds()
    if aa_busy_cores() >= own_cores:
        left -= EAGER_SECONDS - CROWDED_EAGER_SECONDS
    return 0.0 if left > 0 else POLL_INTERVAL


def pause_between_polls():
    """Leave the core to a peer or a kernel. A kernel gets little of it unless we really sleep."""
    if aa_busy_cores() >= own_cores:
        wait_for_notification(aa_notifications(), NAP_SECONDS)
    else:
        with nogil:
            sched_yield()


def set_own_cores(int cores):
    global own_cores
    own_cores = cores


def busy_cores():
    """How many cores the jobs that are running would use."""
    return aa_busy_cores()


# ---- notifications: a job that somebody waits for has ended, or there is something to poll ----

def notify():
    aa_notify()


def notifications():
    return aa_notifications()


def wakeup_descriptor():
    """Is readable from a notification until `clear_wakeup`."""
    return aa_wakeup_descriptor()


def clear_wakeup():
    aa_wakeup_clear()


cpdef wait_for_notification(uint64_t seen, double seconds):
    """Sleep until there have been more than `seen` notifications, or the time is up."""
    with nogil:
        aa_wait_for_notification(seen, <int64_t>(seconds * 1e9))


# ---- spinning ----

cdef inline int64_t uncounted_after(int64_t uncounted, int64_t pause_began) noexcept:
    cdef int64_t paused = aa_now() - pause_began
    return min(uncounted + paused, MOST_UNCOUNTED_NS) if paused > BARE_YIELD_NS else uncounted


cpdef bint spin_on(TaskState task) except -1:
    """Make progress for a moment, and say whether the task is resolved; if not, better sleep."""
    cdef int64_t began = aa_now(), uncounted = 0, before
    cdef bint again = True
    while not task.resolved and again and aa_now() - began < AA_SPIN_NS + uncounted:
        if pollers:
            progress()
            if not task.resolved:
                before = aa_now()
                with nogil:
                    sched_yield()
                uncounted = uncounted_after(uncounted, before)
        else:
            again = spin_on_job(&task.job if task.has_job else NULL)
            progress()
    return task.resolved


cdef bint spin_on_job(aa_job *job) noexcept:
    aa_expect_wait()
    cdef int64_t began = aa_now(), limit
    cdef bint again
    # A small job on a worker that is awake ends sooner than the GIL could change hands.
    while job != NULL and aa_now() - began < AA_BUSY_NS:
        if aa_has_ended(job):
            return True
    with nogil:
        if job == NULL:
            return aa_spin_again(began - AA_BUSY_NS, AA_SPIN_NS)
        # A worker that slept may take longer than a spin to wake, and then we would sleep too.
        limit = 3 * AA_SPIN_NS if job.status == AA_WAITING else AA_SPIN_NS
        again = aa_spin_again(began, limit)
        while again and not aa_has_ended(job):
            again = aa_spin_again(began, limit)
    return again


def retry(test, argument, double seconds):
    """Call `test(argument)` until it is true: for `seconds` of our own, or less beside a kernel."""
    cdef int64_t began = aa_now(), limit = <int64_t>(seconds * 1e9), uncounted = 0, before
    while not test(argument):
        before = aa_now()
        if aa_busy_cores():  # a yield would give the kernel a whole time slice
            if before - began > AA_BUSY_NS:
                return False
        elif not aa_spin_again(began, limit + min(uncounted, 6 * limit)):
            return False
        uncounted = uncounted_after(uncounted, before)
    return True


# ---- awaiting ----

#: Until then, the event loop of this thread can spare the time for awaits that do not suspend.
cdef int64_t turn_ends
cdef unsigned long turn_thread
cdef bint turn_may_spin


def end_turn_at(double monotonic, bint may_spin=False):
    global turn_ends, turn_thread, turn_may_spin
    turn_ends, turn_thread = <int64_t>(monotonic * 1e9), PyThread_get_thread_ident()
    turn_may_spin = may_spin


@cython.final
@cython.freelist(4)
cdef class Ended:
    """The iterator of an await that is over at once."""

    cdef object value

    def __iter__(self):
        return self

    def __next__(self):
        if self.value is None:
            raise StopIteration
        raise StopIteration(self.value)


cdef await_task(TaskState task):
    """Ends a short await here. Every other goes to `Task._await` in _task/task.py."""
    cdef Ended ended
    cdef bint spun_in_vain = False
    check_real(task)
    if turn_thread == PyThread_get_thread_ident() and aa_now() < turn_ends:
        if turn_may_spin and not task.resolved:
            spun_in_vain = not spin_on(task)
        if task.resolved and task.failure is None and not observer_list:
            finish_releasing()
            ended = Ended.__new__(Ended)
            ended.value = task.value
            return ended
    return task._await(spun_in_vain)
