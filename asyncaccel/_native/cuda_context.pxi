# A GPU's context: its events, its clock, and what a fault does to its tasks.

cpdef enum StreamState:
    IDLE
    BUSY
    CAPTURING


#: The time of events is measured from a recent one, since CUDA gives it in single precision.
cdef double CLOCK_RESET_SECONDS = 1.0
cdef aa_routine await_event = aa_routine(aa_await_handle, NULL, 0, -1, False)


cdef class Context:
    """What all streams of one GPU share: its context, events, clock and fault.

    The subclass has `retain`, which gives the context's handle, and `fault_error`.
    """

    cdef readonly int index
    #: Why the device is unusable, once it is.
    cdef readonly object fault
    #: What tasks held when the device faulted. It may be in use, so it is never freed.
    cdef readonly list stranded
    cdef Handle handle
    cdef list spare_events, spare_timing_events
    cdef uintptr_t clock_event
    cdef double clock_time

    def __init__(self, int index):
        self.index, self.stranded, self.spare_events, self.spare_timing_events = index, [], [], []

    @property
    def context(self):
        """Made on first use, so that a rank never touches its neighbours' GPUs."""
        if self.handle == NULL:
            self.handle = <Handle><uintptr_t>self.retain()
        return <uintptr_t>self.handle

    cpdef bint enter(self) except -1:
        """Make the context current, and say whether `leave` must undo that."""
        cdef Handle current
        if self.handle == NULL:
            self.context
        if self.index != 0:  # seldom current, so asking first would only add a call
            check(driver.cuCtxPushCurrent(self.handle), "cuCtxPushCurrent")
            return True
        check(driver.cuCtxGetCurrent(&current), "cuCtxGetCurrent")
        if current == self.handle:
            return False
        check(driver.cuCtxPushCurrent(self.handle), "cuCtxPushCurrent")
        # On a thread that had none, ours stays current. CuPy binds a context only once for each
        # thread, so after a pop it would be left with none. It takes such a thread to be on the
        # first GPU anyway.
        return current != NULL

    cpdef leave(self):
        cdef Handle popped
        check(driver.cuCtxPopCurrent(&popped), "cuCtxPopCurrent")

    def exchange_capture_mode(self, int mode=CU_STREAM_CAPTURE_MODE_RELAXED):
        """Set the calling thread's mode, and give the previous one."""
        check(driver.cuThreadExchangeStreamCaptureMode(&mode), "cuThreadExchangeStreamCaptureMode")
        return mode

    cpdef check_usable(self):
        if self.fault is not None:
            raise self.fault_error()

    def new_worker(self):
        """A callback thread for this GPU's events."""
        cdef aa_call[2] prologue
        prologue[0] = aa_call(driver.cuCtxSetCurrent, <Handle><uintptr_t>self.context, False)
        prologue[1] = aa_call(
            <int (*)(void *) noexcept nogil>driver.cuThreadExchangeStreamCaptureMode,
            <void *>CU_STREAM_CAPTURE_MODE_RELAXED,
            True,
        )
        return new_worker(1, 1, prologue, 2)

    cpdef uintptr_t take_event(self, bint timed=False) except 0:
        """An event from the pool. The context must be current."""
        cdef list spares = self.spare_timing_events if timed else self.spare_events
        cdef Handle event
        if spares:
            return spares.pop()
        flags = CU_EVENT_BLOCKING_SYNC | (0 if timed else CU_EVENT_DISABLE_TIMING)
        check(driver.cuEventCreate(&event, flags), "cuEventCreate")
        return <uintptr_t>event

    def return_event(self, uintptr_t event):
        self.spare_events.append(event)

    cpdef StreamState stream_state(self, uintptr_t stream) except *:
        """Look at a stream that is not ours, without disturbing anybody's graph capture."""
        cdef int is_capturing = 0, mode = CU_STREAM_CAPTURE_MODE_RELAXED
        cdef bint entered = self.enter()
        try:
            status = driver.cuStreamIsCapturing(<Handle>stream, &is_capturing)
            # Using the default stream would ruin the capture of a blocking one.
            if status == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT and stream <= CU_STREAM_LEGACY:
                return IDLE
            check(status, "cuStreamIsCapturing")
            if is_capturing:
                return CAPTURING
            # In the default mode, a query would ruin another thread's capture.
            status = driver.cuThreadExchangeStreamCaptureMode(&mode)
            check(status, "cuThreadExchangeStreamCaptureMode")
            with nogil:
                queried = driver.cuStreamQuery(<Handle>stream)
                status = driver.cuThreadExchangeStreamCaptureMode(&mode)
            check(status, "cuThreadExchangeStreamCaptureMode")
            return BUSY if queried == CUDA_ERROR_NOT_READY else IDLE
        finally:
            if entered:
                self.leave()

    def mapped_pointer(self, ArrayRef array not None):
        """Where kernels find a host array; 0 unless it lies within one page-locked allocation."""
        cdef uint64_t low, high, first, last, allocation, last_allocation
        bounds_of(array, &low, &high)
        if low == high:
            return array.pointer
        cdef bint entered = self.enter()  # the answer depends on the current context
        try:
            first = device_address(low, &allocation)
            last = first and device_address(high - 1, &last_allocation)
        finally:
            if entered:
                self.leave()
        if not first or last != first + high - 1 - low or allocation != last_allocation:
            return 0
        return first + array.pointer - low

    cdef read_clock(self, TaskState task, uintptr_t start, uintptr_t end):
        """Time a task by its two events, which go back to the pool.

        CUDA gives only differences. The first event that is timed is taken to have happened when
        the host heard of it.
        """
        cdef bint is_first = not self.clock_event, entered = self.enter()
        try:
            ended = task.job.ended * 1e-9 if is_first else (
                self.clock_time + seconds_between(self.clock_event, end)
            )
            task.timing.started, task.timing.ended = ended - seconds_between(start, end), ended
        finally:
            if entered:
                self.leave()
        self.spare_timing_events.append(start)
        if is_first or ended - self.clock_time > CLOCK_RESET_SECONDS:
            end, self.clock_event, self.clock_time = self.clock_event, end, ended
        if end:
            self.spare_timing_events.append(end)

    cdef declare_fault(self, cause):
        """Fail every pending task of this GPU."""
        cdef list in_place = [], at_once = []
        cdef TaskState task
        if self.fault is None:
            self.fault = cause
        for group in busy_groups:
            for task in group.unfinished:
                if isinstance(task.executor, StreamExecutor) and not task.resolved:
                    if (<StreamExecutor>task.executor).gpu is self:
                        self.stranded.append((task.operation, task.keep, task.issued))
                        waits_for_peer = task.operation.external and task.state != HELD
                        (at_once if waits_for_peer else in_place).append(task)
        if in_place or at_once:
            end_early(in_place, at_once, Failure(self.fault_error(), f"cuda:{self.index}"), None)


@cython.final
cdef class CurrentContext:
    """Makes a GPU current for a user's function, and then gives the thread back its own.

    The function may choose another GPU, as by `with cupy.cuda.Device(k)` around an await. It gets
    that one back when this is entered again.
    """

    cdef Handle handle

    def __init__(self, Context gpu not None):
        if gpu.index == 0 and gpu.enter():  # binds a thread that has none; `enter` says why
            gpu.leave()
        self.handle = <Handle><uintptr_t>gpu.context

    def __enter__(self):
        check(driver.cuCtxPushCurrent(self.handle), "cuCtxPushCurrent")

    def __exit__(self, kind, error, traceback):
        check(driver.cuCtxPopCurrent(&self.handle), "cuCtxPopCurrent")


cdef uint64_t device_address(uint64_t host_address, uint64_t *allocation) except? 0:
    cdef unsigned memory_type = 0
    cdef uint64_t address = 0
    cdef int[3] attributes = [
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
    ]
    cdef Handle[3] answers = [<void *>&memory_type, <void *>&address, <void *>allocation]
    with nogil:
        status = driver.cuPointerGetAttributes(3, attributes, answers, host_address)
    check(status, "cuPointerGetAttributes")
    return address if memory_type else 0


cdef double seconds_between(uintptr_t first, uintptr_t second) except? -1:
    cdef float milliseconds
    status = driver.cuEventElapsedTime(&milliseconds, <Handle>first, <Handle>second)
    check(status, "cuEventElapsedTime")
    return milliseconds / 1000.0


cdef record_event(uintptr_t event, Handle stream):
    with nogil:
        status = driver.cuEventRecord(<Handle>event, stream)
    check(status, "cuEventRecord")


cpdef capture_error(role):
    return Error(
        f"{role} is being captured into a graph, which a queue's work cannot join; "
        "end the capture first"
    )
