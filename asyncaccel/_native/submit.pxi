# The one way from a queue's call into the graph.

#: A long run of submissions finishes the ended tasks this often, while they are still in the cache.
cdef enum:
    REAP_INTERVAL = 64


#: Gives the task that stands for a future, and refuses anything else.
cdef object convert_dependency


def convert_dependencies_with(convert):
    global convert_dependency
    convert_dependency = convert


cpdef tuple dependencies(after, bint recorded=False):
    """The tasks in an `after=` argument. Those of a recording are refused unless `recorded`."""
    if after is None:
        return ()
    # An asyncio future is iterable, for `yield from`.
    is_one = isinstance(after, (TaskState, Future)) or not isinstance(after, Iterable)
    cdef tuple tasks = (as_task(after),) if is_one else tuple(
        [as_task(each) for each in after if each is not None]
    )
    if not recorded:
        for task in tasks:
            check_real(task)
    return tasks


cdef inline TaskState as_task(dependency):
    return dependency if isinstance(dependency, TaskState) else convert_dependency(dependency)


cpdef list tasks_in(tuple values):
    """The Tasks among a call's arguments, in tuples too."""
    cdef list tasks = []
    for value in values:
        if isinstance(value, TaskState):
            tasks.append(value)
        elif isinstance(value, tuple):
            tasks += tasks_in(tuple(value))
    return tasks


cpdef with_results(value):
    """`value` with each of those Tasks replaced by its result."""
    if isinstance(value, TaskState):
        return (<TaskState>value).value
    if not isinstance(value, tuple):
        return value
    items = [with_results(item) for item in value]
    return new_tuple(type(value), items) if hasattr(value, "_fields") else tuple(items)


cdef object new_tuple = getattr(tuple, "__new__")  # a named tuple's own takes separate items


cdef class Submitter:
    """The base of every kind of queue. They differ only in what gives a task its predecessors.

    A Scheduler has a `_schedule` for that, and any queue may be `_recording`. Otherwise a task
    follows the one before it. The subclasses in _queue/ supply the private methods called here.
    """

    cdef readonly Group _group
    cdef readonly Executor _executor
    cdef public object _schedule, _recording
    cdef public bint _closed, _blocking
    cdef int generation

    def __init__(self, Group group not None, Executor executor not None):
        self._group, self._executor, self.generation = group, executor, fork_generation

    @property
    def _is_inherited(self):
        return self.generation != fork_generation

    def _check_usable(self):
        self.check_usable()

    cdef inline check_usable(self):
        if self.generation != fork_generation:
            raise inherited(self._group.description)
        if self._closed:
            raise ClosedError(f"{self._group.description} is closed; submit to a new one")

    def _close_if_idle(self):
        """Refuse new work. True if there is then nothing to wait for, to report or to observe."""
        with lock:
            self._closed = True
            if self._group.pending or self._group.unseen or observer_list:
                return False
            self._close_executors()
        return True

    def _submit(
        self,
        Operation operation not None,
        after=None,
        name=None,
        bint timed=False,
        keep=None,
        priority=0,
        bint detached=False,
        bint essential=False,
    ):
        self.check_usable()
        cdef int32_t level = self.level_of(priority)
        cdef tuple earlier = dependencies(after, self._recording is not None)
        if self._executor.may_have_caller_work(operation, keep):
            outside_tasks, keep = self._executor.caller_work(operation, keep)
            earlier += outside_tasks
        if self._recording is not None:
            return self._recording.add(operation, earlier, name, keep, level, detached, essential)

        cdef Group group = self._group
        cdef TaskState task = make_submitted_task(
            operation, group, self._executor, name, timed, keep
        )
        task.priority = level
        task.flags = (DETACHED if detached else 0) | (ESSENTIAL if essential else 0)
        lock_graph()
        try:
            if group.submitted % REAP_INTERVAL == 0 and lock_depth == 1:
                reap()
            self.check_usable()
            admit(task, self, earlier)
            if self._schedule is not None:
                order = checked_tasks(self._schedule.place(task, earlier))
            else:
                order = self.place_in_sequence(task)
            add_task(task, order, earlier)
        finally:
            unlock_graph()  # issues the task, unless a predecessor holds it back
        if self._blocking:
            self._finish_if_possible(task)
        return task

    cdef place_in_sequence(self, TaskState task):
        cdef Group group = self._group
        tail = group.tail
        if not isinstance(task.operation, Work) and task.operation.is_message:
            if tail is None:  # the commonest case needs no record of conflicts yet
                if not task.flags & DETACHED:
                    group.tail, task.flags = task, task.flags | LONE_MESSAGE
                return None
            if isinstance(tail, TaskState) and (<TaskState>tail).flags & LONE_MESSAGE:
                tail = group.tail = self._place_message(tail, ())[0]
            before = as_tuple(tail) if isinstance(tail, TaskState) else tail
            tail, order = self._place_message(task, before)
            if not task.flags & DETACHED:
                group.tail = tail
            return checked_tasks(order)
        if not task.flags & DETACHED:
            group.tail = task
        return tail if tail is None or isinstance(tail, TaskState) else tuple(tail)

    cdef int32_t level_of(self, priority) except? -1:
        """The nearest priority that a job can hold."""
        if type(priority) is int and not priority:
            return 0
        if not PyIndex_Check(priority):
            raise TypeError(f"priority must be an int, not {priority!r}; lower runs first")
        priority = PyNumber_Index(priority)
        if priority and self._schedule is None:
            raise TypeError(
                f"priority={priority!r} needs a Scheduler; a Queue has one priority for all its "
                "work, which is given when it is opened"
            )
        return max(-INT32_MAX, min(priority, INT32_MAX))
