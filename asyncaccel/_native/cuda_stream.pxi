# The executor that puts a task's commands on a stream.


@cython.final
cdef class PendingEvent:
    """What a task has on a stream."""

    cdef Work work
    #: The event after its work is 0 if it could not be recorded.
    cdef uintptr_t event, start_event
    #: How many driver calls it made on the stream, and how many tasks the stream had before it.
    cdef int64_t calls, position
    #: A host thread recorded its event, perhaps before those of tasks with a lower `position`.
    cdef bint was_overtaken
    #: The other executors that wait for its event already.
    cdef tuple awaited_by
    #: Raised once what the task did enqueue has ended.
    cdef object error
    cdef aa_await_words wait


cdef class StreamExecutor(Executor):
    """Follows each task's work with an event, for which its callback thread waits.

    `CudaExecutor` in _backend/cuda/executor.py gives it a stream, and supplies `caller_work`.
    """

    cdef readonly Context gpu
    cdef readonly uintptr_t pointer
    #: Somebody else made the stream, and may be capturing it.
    cdef readonly bint is_adopted
    #: The driver calls pending on the stream, and their limit: past the driver's own, a launch
    #: blocks.
    cdef int64_t pending_calls, capacity
    cdef int64_t issue_count

    def __init__(
        self,
        backend,
        Context gpu not None,
        int priority,
        uintptr_t pointer,
        Worker worker not None,
        int64_t capacity,
        bint is_adopted,
    ):
        self.backend, self.device, self.kind, self.gpu = backend, backend.device, "cuda", gpu
        self.priority, self.pointer, self.worker = priority, pointer, worker
        self.capacity, self.is_adopted = capacity, is_adopted

    cpdef fault(self):
        return None if self.gpu.fault is None else self.gpu.fault_error()

    cdef bint may_have_caller_work(self, Operation operation, keep) except -1:
        if keep is not None or not isinstance(operation, Work):
            return True
        if (<Work>operation).has_foreign_arrays:
            return True
        cdef uintptr_t current = current_stream_on(self.gpu.index).ptr
        cdef StreamState state = self.gpu.stream_state(current)
        return state == CAPTURING or (state == BUSY and current != self.pointer)

    cpdef issue(self, TaskState task, Work work, callback=None, bint followable=True):
        work.prepare()
        cdef int64_t calls = work.template.calls
        if calls and type(work.template.commands[0]) is GraphCommand:
            calls *= words_of(work)[0]
        if not self.has_room(task, calls):
            return
        cdef PendingEvent pending
        cdef bint entered = self.gpu.enter()
        try:
            pending = self.open_event(task)
            pending.work = work
            pending.calls += calls
            try:
                enqueue_commands(work.template, words_of(work), <Handle>self.pointer)
            except Exception as error:
                pending.error = error
            self.record(task, 0)
            self.watch(task, callback, None, followable)
        finally:
            if entered:
                self.gpu.leave()

    def begin(self, TaskState task not None):
        """For work that a host thread enqueues: `record` and `watch` must follow if this is true.

        Makes the stream wait for the task's predecessors, or holds the task until there is room.
        """
        if not self.has_room(task, 0):
            return False
        cdef bint entered = self.gpu.enter()
        try:
            self.open_event(task)
        finally:
            if entered:
                self.gpu.leave()
        return True

    cdef bint has_room(self, TaskState task, int64_t calls) except -1:
        if self.in_flight and (self.is_at_limit() or self.pending_calls + calls >= self.capacity):
            self.hold_until_room(task)
            return False
        return True

    cdef PendingEvent open_event(self, TaskState task):
        self.gpu.check_usable()
        cdef PendingEvent pending = PendingEvent.__new__(PendingEvent)
        cdef int is_capturing = 0
        pending.calls, pending.position, pending.awaited_by = 1, self.issue_count, ()
        try:
            if self.is_adopted:
                status = driver.cuStreamIsCapturing(<Handle>self.pointer, &is_capturing)
                check(status, "cuStreamIsCapturing")
                if is_capturing:
                    raise capture_error("the queue's adopted stream")
            pending.event = self.gpu.take_event(task.timing is not None)
            pending.calls += self.wait_for_other_streams(task)
            if task.timing is not None:
                pending.start_event = self.gpu.take_event(True)
                record_event(pending.start_event, <Handle>self.pointer)
                pending.calls += 1
        except DeviceError as error:
            if getattr(error, "is_fatal", False):
                self.gpu.declare_fault(str(error))
            raise
        task.issued = pending
        return pending

    cdef int wait_for_other_streams(self, TaskState task) except -1:
        """Wait for the latest predecessor on each, and give the number of those waits."""
        cdef dict latest = None
        cdef TaskState earlier
        cdef PendingEvent other
        cdef Py_ssize_t k
        cdef int waits = 0
        for k in range(count_of(task.predecessors)):
            earlier = task_at(task.predecessors, k)
            if earlier.has_job and earlier.state == ISSUED and earlier.executor is not self:
                other = earlier.issued
                key = other if other.was_overtaken else earlier.executor
                latest = latest or {}
                if other.position >= (<PendingEvent>latest.get(key, other)).position:
                    latest[key] = other
        if latest is None:
            return 0
        for other in latest.values():
            if self not in other.awaited_by:
                with nogil:
                    status = driver.cuStreamWaitEvent(<Handle>self.pointer, <Handle>other.event, 0)
                check(status, "cuStreamWaitEvent")
                other.awaited_by += (self,)
                waits += 1
        return waits

    cpdef record(self, TaskState task, int64_t calls):
        """Mark the end of the task's work, which took so many further calls.

        Needs the context current, but not the lock.
        """
        cdef PendingEvent pending = task.issued
        pending.calls += calls
        try:
            record_event(pending.event, <Handle>self.pointer)
        except Exception as error:
            pending.event, pending.error = 0, error

    cpdef watch(self, TaskState task, callback, error=None, bint followable=True):
        """Hand the task's event to the callback thread. `callback` is as for `issue`."""
        cdef PendingEvent pending = task.issued
        if pending.error is None:
            pending.error = error
        if not pending.event or getattr(pending.error, "is_fatal", False):
            # Without an event there is no telling when the task's memory is free again.
            cause = str(pending.error)
            if isinstance(pending.error, MemoryError):  # its advice comes too late
                cause = "the driver had no memory to record an event"
            self.gpu.declare_fault(cause)
            finish(task)
            return
        pending.was_overtaken = pending.position != self.issue_count
        self.issue_count += 1
        pending.position = self.issue_count
        pending.wait = aa_await_words(
            driver.cuEventQuery, driver.cuEventSynchronize, <Handle>pending.event,
            CUDA_ERROR_NOT_READY, NULL,
        )
        if pending.work is not None:
            pending.wait.failure = pending.work.failure_record()
        submit_job(self.worker, task, aa_work(&await_event, &pending.wait, NULL, 1, 0), 0, True)
        task.callback, self.in_flight[task] = callback, None
        self.pending_calls += pending.calls
        if followable and pending.error is None:
            mark_issued(task)
        else:
            notify_on_completion(task)

    cdef collect(self, TaskState task):
        cdef PendingEvent pending = task.issued
        cdef int64_t status = task.job.error
        self.pending_calls -= pending.calls
        self.leave_flight(task)
        if status == AA_NO_THREAD:  # the work goes on without a callback thread, so we must wait
            with nogil:
                status = driver.cuEventSynchronize(<Handle>pending.event)
        if status and status != AA_KERNEL_FAILED:
            self.gpu.declare_fault(str(driver_error(status, "a task")))
        if self.gpu.fault is not None:
            return None
        if pending.start_event:
            self.gpu.read_clock(task, pending.start_event, pending.event)
        else:
            self.gpu.spare_events.append(pending.event)
        cdef int64_t *record = pending.wait.failure
        if record == NULL or not record[0]:
            return pending.error
        words = words_in(record)
        record[0] = 0  # for the next task that gets it
        return pending.work.template.explain(words)

    cdef Work work_of(self, TaskState task):
        return (<PendingEvent>task.issued).work
