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
cdef int64_t MOST_UNCOUNTED_NS = 175_000

#: While a worker polls, or nothing is posted yet, Python only looks in this often.
cdef double DRIVEN_INTERVAL = 0.004

#: Functions that look for what is no request of the runtime's, such as a message to probe for. They
#: run with the lock held, and say whether anything moved.
cdef dict pollers = {}
cdef double eager_until
#: Withdraws each `recv_object` whose Task was dropped, before it can take a message and lose it.
#: Called with the lock held, also before each call that communicates.
cdef object before_polling
#: What `poll_delay` last said. A loop that was told not to poll, or only at intervals, is asleep
#: and must be notified when another thread posts a request.
cdef bint was_told_to_stop = True, was_told_to_pause = True


cdef inline double now_seconds() noexcept:
    return aa_now() * 1e-9


cpdef progress():
    """End the tasks whose jobs have ended, poll, and start what that makes ready."""
    lock_graph()
    try:
        if lock_depth == 1:  # or else a destructor is calling, in the middle of a change
            reap()
            if before_polling is not None:
                before_polling()
            if pollers:
                for poll in tuple(pollers):
                    if poll():
                        note_news()
            if aa_has_requests():
                with nogil:
                    aa_poll_requests(False)
                reap()
    finally:
        unlock_graph()


cdef inline void note_news() noexcept:
    global eager_until
    eager_until = now_seconds() + EAGER_SECONDS


cdef inline bint is_in_turn() noexcept:
    """Whether this thread's event loop is going to ask `poll_delay` at the end of its turn."""
    return turn_ends != 0 and turn_thread == PyThread_get_thread_ident()


cdef void poll_eagerly() noexcept:
    global was_told_to_stop, was_told_to_pause
    note_news()
    if was_told_to_pause and not is_in_turn():
        was_told_to_stop = was_told_to_pause = False
        aa_notify()


cdef inline void start_timers() noexcept:
    global was_told_to_stop
    if was_told_to_stop and not is_in_turn():
        was_told_to_stop = False
        aa_notify()


def start_polling(poll):
    """Call `poll` in every `progress`, eagerly at first. Call this again for each new request."""
    pollers[poll] = None
    poll_eagerly()


def call_before_polling(call):
    global before_polling
    before_polling = call


def stop_polling(poll):
    pollers.pop(poll, None)


def poll_delay():
    """How soon `progress` must be called again even without a notification, if at all."""
    global was_told_to_stop, was_told_to_pause
    cdef bint has_requests = aa_has_requests()
    was_told_to_stop, was_told_to_pause = not (pollers or has_requests or pending_programs), True
    if was_told_to_stop:
        return None
    if not pollers and (aa_is_driven() or not has_requests):
        return DRIVEN_INTERVAL
    cdef double left = eager_until - now_seconds()
    if aa_are_cores_busy():
        left -= EAGER_SECONDS - CROWDED_EAGER_SECONDS
    elif has_requests and aa_is_eager():
        left = EAGER_SECONDS
    was_told_to_pause = left <= 0
    return POLL_INTERVAL if was_told_to_pause else 0.0


def pause_between_polls():
    """Leave the core to a peer or a kernel. A kernel gets little of it unless we really sleep."""
    if aa_are_cores_busy():
        wait_for_notification(aa_notifications(), NAP_SECONDS)
    else:
        with nogil:
            sched_yield()


def set_own_cores(int cores):
    """Say what this process's share of the cores is."""
    aa_set_own_cores(cores)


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

cpdef bint spin_on(TaskState task) except -1:
    """Make progress for a moment, and say whether the task is resolved; if not, better sleep."""
    cdef int64_t began = aa_now(), uncounted = 0
    cdef aa_job *job
    cdef bint again = True, is_once
    while not task.resolved and again and aa_now() - began < AA_SPIN_NS + uncounted:
        job = &task.job if task.has_job else NULL
        if job != NULL and aa_has_ended(job):
            pass
        elif pollers or aa_has_requests():
            is_once = bool(pollers)
            with nogil:
                again = poll_briefly(job, began, &uncounted, is_once)
        else:
            again = spin_on_job(job)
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
        # A worker that slept may take longer than a spin to wake. If we slept meanwhile, each await
        # of a loop would pay for two wake-ups, so a job that has not begun gets longer.
        limit = 3 * AA_SPIN_NS if job.status == AA_WAITING else AA_SPIN_NS
        again = aa_spin_again(began, limit)
        while again and not aa_has_ended(job):
            again = aa_spin_again(began, limit)
    return again


cdef bint poll_briefly(aa_job *job, int64_t began, int64_t *uncounted, bint is_once) noexcept nogil:
    """Poll until there is something for Python to do. False if it is time to sleep instead."""
    aa_expect_wait()
    while True:
        aa_poll_requests(False)
        if aa_has_reports() or (aa_has_ended_jobs() if job == NULL else aa_has_ended(job)):
            return True
        # Beside a kernel, a yield would give away a whole time slice.
        if aa_now() - began > (AA_BUSY_NS if aa_are_cores_busy() else AA_SPIN_NS + uncounted[0]):
            return False
        uncounted[0] = min(uncounted[0] + aa_share_core(began), MOST_UNCOUNTED_NS)
        if is_once or not aa_has_requests():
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
