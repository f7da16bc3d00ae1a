# What a task and a group of tasks consist of. Python can write none of it: `info` reads a task, and
# the verbs of graph.pxi change it.

cpdef enum State:
    HELD
    #: Running on the host.
    STARTED
    #: Started, and waiting for a step of its own.
    SUSPENDED
    #: Its device has it.
    ISSUED
    SETTLED


@cython.final
cdef class Timing:
    #: On the monotonic clock; 0 before the task has started.
    cdef double started, ended


cdef class TaskState:
    cdef Operation operation
    cdef Group group
    cdef Executor executor
    cdef object name, keep
    #: The result; or the exception, if there is a `failure`.
    cdef object value
    cdef Failure failure
    #: Stops the tasks that are ordered after this one, until it has been seen.
    cdef Failure blocking_failure
    #: None, one task or several; see `count_of`.
    cdef object predecessors, followers
    cdef dict waiters
    #: Resumes a suspended task, or gives the result of an issued one. For a program, its `Run`.
    cdef object callback
    #: What its executor has: a Work on the CPU, and a PendingEvent on a stream.
    cdef object issued
    #: Its neighbours among the unfinished tasks of its group.
    cdef TaskState previous, next
    #: With `offset`, where it was submitted. The line is worked out only if it is ever shown.
    cdef object code
    cdef object __weakref__
    cdef aa_job job
    #: Room for the job's one dependency. If it has several, `edge.next` is an array of them.
    cdef aa_edge edge
    cdef int64_t serial
    cdef Timing timing
    cdef int32_t offset, priority
    #: So many predecessors come from a queue's order, and the rest from `after=`.
    cdef int32_t ordered
    #: The predecessors before this one no longer hold the task back.
    cdef int32_t cursor
    cdef uint8_t state, flags
    cdef uint8_t resolved, has_started, has_job

    def __init__(self):
        raise TypeError("a Task comes from a call such as queue.launch; it cannot be made directly")

    def __await__(self):
        return await_task(self)


cdef enum:
    #: It fills a new array or the like, and is never skipped or withdrawn.
    ESSENTIAL = 1
    DETACHED = 2
    #: It stands for a call in a recording, and never runs.
    RECORDED = 4
    #: A pending drain of its group follows it.
    DRAINED = 8
    HAS_EDGE_ARRAY = 16
    #: Its job is a program, or was issued behind one, and so may wait for ever.
    BEHIND_PEER = 32
    #: A message that came to an idle queue, and is its tail by itself until another follows.
    LONE_MESSAGE = 64


cdef class Group(Report):
    """The unfinished tasks and the unseen failures of one queue or communicator."""

    cdef public object description, rank
    #: Its tasks are steps of other tasks, which users never see.
    cdef readonly bint internal
    #: The task whose steps these are, if the group is one replay's.
    cdef public object acts_for
    cdef readonly int64_t submitted, pending, held, failed
    #: Hears of each task that leaves the graph, if set.
    cdef public object listener
    cdef TaskState first, last
    #: What the next task follows, if the group is an in-order queue's.
    cdef object tail
    #: Ends when the tasks that are marked as drained have.
    cdef TaskState latest_drain

    def __init__(self, description, *, bint internal=False):
        self.description, self.internal, self.rank = description, internal, current_rank.get()

    @property
    def unfinished(self):
        """A new list of its tasks that have not settled, oldest first."""
        cdef list tasks = []
        cdef TaskState task = self.first
        while task is not None:
            tasks.append(task)
            task = task.next
        return tasks

    def unfinished_since(self, int64_t serial):
        """Those of them that came after `submissions()` was `serial`."""
        cdef list tasks = []
        cdef TaskState task = self.last
        while task is not None and task.serial >= serial:
            tasks.append(task)
            task = task.previous
        return tasks[::-1]

    @property
    def oldest(self):
        return self.first

    def remove(self, failure):
        """Forget a failure that has been seen. An idle queue has kept the failed task, to stop the
        next one; now it would only keep the arrays that are in the traceback."""
        with lock:
            self.unseen.pop(failure, None)
            if all([(<TaskState>task).state == SETTLED for task in as_tuple(self.tail)]):
                trim_tail(self)
            if self.listener is not None:
                self.listener.failure_seen(failure)


cdef trim_tail(Group group):
    """Drop a tail that has settled, or an idle queue would keep its last result alive. Only tasks
    with a failure stay, since the next task must still be skipped."""
    cdef TaskState task
    if group.tail is not None:
        to_release.append(group.tail)
        tail, group.tail = group.tail, None
        if group.unseen:
            group.tail = tuple([
                task for task in as_tuple(tail) if task.blocking_failure is not None
            ])


# Most tasks have one predecessor and one follower, and a container for each would add a fifth to
# their memory. So a field for tasks holds None, one task, or a tuple or list of them.

cdef inline Py_ssize_t count_of(tasks) noexcept:
    if type(tasks) is tuple:
        return PyTuple_GET_SIZE(tasks)
    return PyList_GET_SIZE(tasks) if type(tasks) is list else tasks is not None


cdef inline TaskState task_at(tasks, Py_ssize_t k):
    if type(tasks) is tuple:
        return <TaskState>PyTuple_GET_ITEM(tasks, k)
    return <TaskState>PyList_GET_ITEM(tasks, k) if type(tasks) is list else <TaskState>tasks


cdef inline tuple as_tuple(tasks):
    return () if tasks is None else (tasks,) if isinstance(tasks, TaskState) else tuple(tasks)


cdef inline joined(first, second):
    if not count_of(second):
        return first
    return as_tuple(first) + as_tuple(second) if count_of(first) else second


cdef tuple checked_tasks(tuple tasks):
    for task in tasks:
        <TaskState?>task
        if task is None:
            raise TypeError("expected a task, not None")
    return tasks


# ---- making one ----

cdef type task_type
cdef tuple no_arguments = ()
cdef str package_directory
cdef object current_rank


def configure(type public_task_type, str directory, rank_variable):
    """Give the core what only the layer above knows. Must come before the first task."""
    global task_type, package_directory, current_rank
    task_type, package_directory, current_rank = public_task_type, directory, rank_variable


cdef TaskState make_task(type kind, Operation operation, Group group, Executor executor, name):
    cdef TaskState task = (<PyTypeObject *>kind).tp_new(kind, <PyObject *>no_arguments, NULL)
    task.operation, task.group, task.executor, task.name = operation, group, executor, name
    if name is not None and type(name) is not str:
        try:
            hash(name)
        except TypeError:
            raise TypeError(f"name= takes a str, not {name!r}; format it first") from None
    return task


cdef TaskState make_submitted_task(
    Operation operation, Group group, Executor executor, name, bint timed, keep
):
    cdef TaskState task = make_task(task_type, operation, group, executor, name)
    if timed:
        measure(task)
    task.keep = tuple(keep) if isinstance(keep, list) else keep  # the caller may reuse a list
    if not group.internal:
        note_origin(task)
    return task


def new_task(
    Operation operation not None,
    Group group not None,
    Executor executor=None,
    name=None,
    bint timed=False,
    keep=None,
    *,
    origin=None,
    int32_t priority=0,
    bint essential=False,
):
    """A task that has yet to be submitted. `origin` says where, if not at the caller's line."""
    cdef TaskState task = make_submitted_task(operation, group, executor, name, timed, keep)
    task.priority, task.flags = priority, ESSENTIAL if essential else 0
    if origin is not None:
        task.code, task.offset = origin
    return task


def recorded_task(type kind, Operation operation not None, Group group not None, name):
    """Stands for a call of a recording, in later calls of that recording."""
    cdef TaskState task = make_task(kind, operation, group, None, name)
    task.flags = RECORDED
    note_origin(task)
    return task


# The last answers of `is_our_code`. A loop submits from the same places again and again, so these
# spare most submissions a comparison of file names.
cdef object latest_own_code, latest_other_code


cdef bint is_our_code(code) except -1:
    global latest_own_code, latest_other_code
    if code is not latest_own_code and code is not latest_other_code:
        if code.co_filename.startswith(package_directory):
            latest_own_code = code
        else:
            latest_other_code = code
    return code is latest_own_code


cdef inline note_origin(TaskState task):
    task.code = calling_code(&task.offset)


cdef calling_code(int32_t *offset):
    """Find the innermost call from outside the package."""
    cdef PyFrameObject *frame = PyEval_GetFrame()
    while frame != NULL:
        code = frame_code(frame)
        if not is_our_code(code):
            offset[0] = PyFrame_GetLasti(frame)
            return code
        frame = PyFrame_GetBack(frame)
        if frame != NULL:
            Py_DECREF(<object>frame)  # the running call keeps it alive


# ---- reading one ----

def source_line(code, offset):
    for _, end, line in code.co_lines():
        if offset < end:
            return f"{code.co_filename}:{line}"
    return code.co_filename


cpdef name_of(TaskState task):
    return task.operation.label if task.name is None else task.name


cpdef str describe(TaskState task):
    """The task, as errors name it."""
    if task.code is None:
        return f"task {name_of(task)!r}"
    origin = source_line(task.code, task.offset)
    return f"task {name_of(task)!r} on {task.group.description} (submitted at {origin})"


cpdef check_real(TaskState task):
    if task.flags & RECORDED:
        raise Error(
            f"{describe(task)} was recorded, not run, so it can only be given to later calls of "
            "the same recording; wait for the Task of queue.replay(graph) instead"
        )


@cython.final
@cython.freelist(8)
cdef class TaskInfo:
    """A read-only view of a task's present state."""

    cdef TaskState task

    @property
    def operation(self):
        return self.task.operation

    @property
    def group(self):
        return self.task.group

    @property
    def executor(self):
        return self.task.executor

    @property
    def state(self):
        return self.task.state

    @property
    def is_resolved(self):
        return bool(self.task.resolved)

    @property
    def is_essential(self):
        return bool(self.task.flags & ESSENTIAL)

    @property
    def is_detached(self):
        return bool(self.task.flags & DETACHED)

    @property
    def is_on_device(self):
        """Whether its executor has work of it, or is being given some by `queue.call`."""
        is_program = self.task.job.is_program
        return not is_program and (bool(self.task.has_job) or self.task.issued is not None)

    @property
    def may_wait_for_peer(self):
        """Whether it is issued, and is communication or was issued behind some."""
        return self.task.state == ISSUED and bool(self.task.flags & BEHIND_PEER)

    @property
    def waits_for_room(self):
        return self.task.executor is not None and self.task in self.task.executor.waiting

    @property
    def value(self):
        """Its result, or its exception if it has a `failure`. Reading it does not see that."""
        return self.task.value

    @property
    def failure(self):
        return self.task.failure

    @property
    def blocking_failure(self):
        return self.task.blocking_failure

    @property
    def ordered_after(self):
        """The predecessors that come from its queue's order."""
        return as_tuple(self.task.predecessors)[:self.task.ordered]

    @property
    def dependencies(self):
        """The other predecessors: its `after=`, and its operation's prerequisites."""
        return as_tuple(self.task.predecessors)[self.task.ordered:]

    @property
    def predecessors(self):
        return as_tuple(self.task.predecessors)

    @property
    def followers(self):
        return as_tuple(self.task.followers)

    @property
    def waiters(self):
        return tuple(self.task.waiters or ())

    @property
    def priority(self):
        return self.task.priority

    @property
    def serial(self):
        """How many tasks the process had submitted before it."""
        return self.task.serial

    @property
    def origin(self):
        """The code and the offset for `source_line`, unless no line submitted it."""
        return None if self.task.code is None else (self.task.code, self.task.offset)

    @property
    def is_timed(self):
        return self.task.timing is not None

    @property
    def times(self):
        """Its start and end, if it is timed and has started. Until its job is reaped, both are the
        time at which it was issued."""
        cdef Timing timing = self.task.timing
        return (timing.started, timing.ended) if timing is not None and timing.started else None

    @property
    def noticed_end(self):
        """When the host heard that its job had ended."""
        return self.task.job.ended * 1e-9


def unresolved(tuple tasks not None):
    cdef TaskState task
    return [task for task in checked_tasks(tasks) if not task.resolved]


def first_failed(tuple tasks not None):
    cdef TaskState task
    for task in checked_tasks(tasks):
        if task.failure is not None:
            return task


def info(TaskState task not None):
    cdef TaskInfo view = TaskInfo.__new__(TaskInfo)
    view.task = task
    return view
