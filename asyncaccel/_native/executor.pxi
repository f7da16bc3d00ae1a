# Executors run device work without Python. Each issued task has a *job* in the C runtime: on the
# CPU the work itself, and on a GPU the wait for the event that follows the work.

#: Jobs that were taken from the workers, and whose tasks have yet to be finished.
cdef aa_job *ended_jobs


@cython.final
cdef class Worker:
    """Native threads that run up to `width` jobs at once. They start on demand."""

    cdef aa_worker *worker

    def __dealloc__(self):
        if self.worker != NULL:
            aa_worker_release(self.worker)


cdef Worker new_worker(int width, int threads, const aa_call *prologue, int prologue_length):
    cdef Worker worker = Worker.__new__(Worker)
    worker.worker = aa_worker_new(width, threads, prologue, prologue_length)
    if worker.worker == NULL:
        raise MemoryError
    return worker


cdef class Executor:
    """A queue's share of a device: a CPU worker, or a CUDA stream."""

    cdef readonly object backend, device
    #: Executors of one kind can wait for each other's work without Python.
    cdef readonly str kind
    cdef readonly int priority
    #: How many threads a kernel is split over on the CPU; 0 elsewhere.
    cdef readonly int threads
    #: It runs kernels as plain Python.
    cdef public bint interprets
    #: That of its queue. An executor without one may serve any rank.
    cdef public object rank
    #: Says of a host array whether earlier work of its queue has yet to write it.
    cdef public object is_yet_to_write
    #: How many tasks the device may have at a time; 0 for any number.
    cdef public Py_ssize_t max_in_flight
    cdef Worker worker
    #: The tasks that the device has, if there is a limit; and those that found no room.
    cdef dict in_flight, waiting
    #: When this one ends, those that are waiting try again.
    cdef TaskState makes_room

    def __cinit__(self):
        self.in_flight, self.waiting = {}, {}

    @property
    def is_idle(self):
        """Whether the device has none of its tasks. Known only if it limits them."""
        return not self.in_flight

    cpdef issue(self, TaskState task, Work work, callback=None, bint followable=True):
        """Give the device a starting task's work, or hold the task until there is room for that.

        Once the work has ended, `callback` is called with its exception or None, and gives the
        task's result or raises. Unless `followable`, later tasks wait for that on the host.
        """
        raise NotImplementedError

    cdef collect(self, TaskState task):
        """Give the exception of a task whose job has ended, or None."""
        raise NotImplementedError

    cdef Work work_of(self, TaskState task):
        raise NotImplementedError

    cpdef fault(self):
        """A new exception for a task that cannot run because the device has faulted, if it has."""
        return None

    def caller_work(self, operation, keep, in_call=True):
        """What a task must wait for apart from other tasks, and what it must keep alive.

        That includes the calling thread's own device work, if this is `in_call` of the task.
        """
        return (), keep

    cdef bint may_have_caller_work(self, Operation operation, keep) except -1:
        return False

    cdef inline bint is_at_limit(self) noexcept:
        return self.max_in_flight and len(self.in_flight) >= self.max_in_flight

    cdef hold_until_room(self, TaskState task):
        """Hold the task until half of those in flight have ended. With small kernels, waking the
        loop as each one ends would cost more than the kernel."""
        put_back(task)
        self.waiting[task] = None
        if self.makes_room is None:
            self.makes_room = next(islice(self.in_flight, (len(self.in_flight) - 1) // 2, None))
            notify_on_completion(self.makes_room)

    cdef leave_flight(self, TaskState task):
        self.in_flight.pop(task, None)
        if task is self.makes_room:
            self.makes_room = None
            look_again_at(list(self.waiting))
            self.waiting.clear()


cdef submit_job(Worker worker, TaskState task, aa_work work, int priority, bint essential):
    """Give `worker` the task's job, behind the jobs of its predecessors."""
    cdef Py_ssize_t count = count_of(task.predecessors), used = 0, k
    cdef aa_edge *edges = &task.edge
    cdef TaskState earlier
    if count > 1:
        edges = task.edge.next = <aa_edge *>PyMem_Malloc(count * sizeof(aa_edge))
        if edges == NULL:
            raise MemoryError
        task.flags |= HAS_EDGE_ARRAY
    for k in range(count):
        earlier = task_at(task.predecessors, k)
        if earlier.has_job:
            edges[used].job = &earlier.job
            used += 1
            task.flags |= earlier.flags & BEHIND_PEER
    task.job.work, task.job.worker = work, worker.worker
    task.job.priority, task.job.essential = priority, essential
    task.has_job = True
    # The job keeps the task alive, so the cycle collector would search a long backlog in vain.
    Py_INCREF(task)
    PyObject_GC_UnTrack(<void *>task)
    aa_submit(&task.job, edges, used)


cdef TaskState sample_task = TaskState.__new__(TaskState)
cdef Py_ssize_t JOB_OFFSET = <char *>&sample_task.job - <char *><PyObject *>sample_task


cdef reap():
    """End the tasks whose jobs have ended, each after those that it depended on."""
    global ended_jobs
    cdef TaskState task
    if ended_jobs == NULL:
        ended_jobs = aa_reap()
    while ended_jobs != NULL:
        task = <TaskState><PyObject *>(<char *>ended_jobs - JOB_OFFSET)
        ended_jobs = ended_jobs.right
        PyObject_GC_Track(<void *>task)
        Py_DECREF(task)
        if task.flags & HAS_EDGE_ARRAY:
            PyMem_Free(task.edge.next)
        try:
            finish_program(task) if task.job.is_program else finish_job(task)
        finally:
            task.has_job = False
            release_issued(task)


cdef finish_job(TaskState task):
    cdef Work work
    value = None
    try:
        error = task.executor.collect(task)
        if task.callback is not None and (error is not None or not task.resolved):
            value, error = task.callback(error), None
        elif error is None and not task.resolved:
            value = task.executor.work_of(task).result()
    except BaseException as raised:  # a user's function may raise anything
        error = raised
    if task.state == SETTLED:
        return
    if error is None:
        finish(task, value)
    else:
        fail(task, error)


def has_pending_jobs():
    """Whether any device has work of ours that waits for no peer."""
    return aa_has_runnable_jobs() or aa_has_ended_jobs() or ended_jobs != NULL


def halt(double seconds):
    """Start no more jobs, and wait so long for the running ones."""
    with nogil:
        aa_halt(<int64_t>(seconds * 1e9))
    if has_mpi:  # mpi4py finalises it after the interpreter has gone
        leave_mpi(True)
