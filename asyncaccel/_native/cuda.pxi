# A GPU's commands, and the executor that puts them on a stream.
#
# Only the driver calls that every task makes are here. Python gives their addresses, so building
# this needs no CUDA. Those that may block are made without the GIL.

ctypedef void *Handle

cdef struct Driver:
    int (*cuCtxGetCurrent)(Handle *) noexcept nogil
    int (*cuCtxSetCurrent)(Handle) noexcept nogil
    int (*cuCtxPushCurrent)(Handle) noexcept nogil
    int (*cuCtxPopCurrent)(Handle *) noexcept nogil
    int (*cuThreadExchangeStreamCaptureMode)(int *) noexcept nogil
    int (*cuStreamIsCapturing)(Handle, int *) noexcept nogil
    int (*cuStreamQuery)(Handle) noexcept nogil
    int (*cuStreamWaitEvent)(Handle, Handle, unsigned) noexcept nogil
    int (*cuEventCreate)(Handle *, unsigned) noexcept nogil
    int (*cuEventRecord)(Handle, Handle) noexcept nogil
    int (*cuEventQuery)(Handle) noexcept nogil
    int (*cuEventSynchronize)(Handle) noexcept nogil
    int (*cuEventElapsedTime)(float *, Handle, Handle) noexcept nogil
    int (*cuPointerGetAttributes)(unsigned, int *, void **, uint64_t) noexcept nogil
    int (*cuLaunchKernel)(
        Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle,
        void **, void **,
    ) noexcept nogil
    int (*cuMemcpyAsync)(uint64_t, uint64_t, size_t, Handle) noexcept nogil
    int (*cuMemcpyPeerAsync)(uint64_t, Handle, uint64_t, Handle, size_t, Handle) noexcept nogil
    int (*cuMemsetD8Async)(uint64_t, unsigned char, size_t, Handle) noexcept nogil
    int (*cuMemsetD16Async)(uint64_t, unsigned short, size_t, Handle) noexcept nogil
    int (*cuMemsetD32Async)(uint64_t, unsigned, size_t, Handle) noexcept nogil
    int (*cuGraphLaunch)(Handle, Handle) noexcept nogil

#: The fields of Driver, in their order.
cdef str DRIVER_CALLS = """
    cuCtxGetCurrent cuCtxSetCurrent cuCtxPushCurrent cuCtxPopCurrent
    cuThreadExchangeStreamCaptureMode cuStreamIsCapturing cuStreamQuery cuStreamWaitEvent
    cuEventCreate cuEventRecord cuEventQuery cuEventSynchronize cuEventElapsedTime
    cuPointerGetAttributes cuLaunchKernel cuMemcpyAsync cuMemcpyPeerAsync cuMemsetD8Async
    cuMemsetD16Async cuMemsetD32Async cuGraphLaunch
"""

# As in cuda.h.
cdef enum:
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_NOT_READY = 600
    CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES = 701
    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906
    CU_STREAM_CAPTURE_MODE_RELAXED = 2
    CU_STREAM_LEGACY = 1
    CU_EVENT_BLOCKING_SYNC = 1
    CU_EVENT_DISABLE_TIMING = 2
    CU_LAUNCH_PARAM_END = 0
    CU_LAUNCH_PARAM_BUFFER_POINTER = 1
    CU_LAUNCH_PARAM_BUFFER_SIZE = 2
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2
    CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11

cdef Driver driver
#: Takes a status and the name of its call, and gives an exception that says whether it `is_fatal`.
cdef object driver_error
#: Takes a GPU's number, and gives the calling thread's current CuPy stream there.
cdef object current_stream_on


def load_driver(address_of, error_for, current_stream):
    """Must come before any other use of a GPU."""
    global driver_error, current_stream_on
    cdef int k
    names = DRIVER_CALLS.split()
    assert len(names) * sizeof(uintptr_t) == sizeof(Driver)
    for k, name in enumerate(names):
        (<uintptr_t *>&driver)[k] = address_of(name)
    driver_error, current_stream_on = error_for, current_stream


cdef inline check(int status, str call):
    if status:
        raise driver_error(status, call)


# ---- arrays ----

@cython.final
cdef class CupyReader(ArrayReader):
    cdef list backends
    cdef type pooled_memory

    def __init__(self, list backends, type pooled_memory):
        self.backends, self.pooled_memory = backends, pooled_memory

    cdef ArrayRef read(self, array):
        cdef ArrayRef ref = ArrayRef.__new__(ArrayRef)
        data = array.data
        ref.owner, ref.pointer, ref.device = array, data.ptr, self.backends[data.device_id]
        ref.shape, ref.strides, ref.dtype = array.shape, array.strides, array.dtype
        ref.flags = C_CONTIGUOUS if array._c_contiguous else 0
        ref.flags |= F_CONTIGUOUS if array._f_contiguous else 0
        # Only a sufficient test: the backend has a closer look at what fails it.
        cdef uint64_t bits = ref.pointer
        for stride in ref.strides:
            bits |= <int64_t>stride
        if bits & (ref.dtype.itemsize - 1) or ref.dtype.type_num == cnp.NPY_VOID:
            ref.flags |= UNALIGNED
        memory = data.mem
        if type(memory) is not self.pooled_memory:
            # CuPy's arrays have neither of these, so `foreign.py` notes them on their memory.
            ref.flags |= UNPOOLED | (READ_ONLY if getattr(memory, "is_read_only", False) else 0)
            ref.stream = getattr(memory, "stream_of_writer", None)
        return ref


# ---- commands ----

cdef class StreamCommand(Command):
    cdef enqueue(self, const int64_t *words, Handle stream):
        raise NotImplementedError


cdef enqueue_commands(Work work, Handle stream):
    for command in work.template.commands:
        (<StreamCommand?>command).enqueue(words_of(work), stream)


cdef enum:
    MAX_PARAMETER_BYTES = 32764
    MAX_PARAMETER_WORDS = 4096

cpdef enum:
    #: In place of a move's size: add the word to the offset that the parameters have there.
    ADD_WORD = -1


@cython.final
cdef class KernelCommand(StreamCommand):
    """Launches `function`, which `owner` keeps loaded.

    Its parameters are `parameters`, with each of the `moves` (word, offset, bytes) copied in from
    the call's words. Unless `per_block` is 0, the first number of `blocks` is only a limit, and the
    grid has a block for so many of the call's count. `advice` is for a block that does not fit.
    """

    cdef Handle function
    cdef unsigned[3] blocks, threads
    cdef unsigned shared_bytes
    cdef int64_t per_block
    cdef bytes parameters
    cdef cnp.ndarray moves
    cdef object owner, advice

    def __init__(
        self,
        uintptr_t function,
        blocks,
        threads,
        bytes parameters not None,
        moves,
        *,
        int64_t per_block=0,
        unsigned shared_bytes=0,
        owner=None,
        advice=None,
    ):
        if len(parameters) > MAX_PARAMETER_BYTES:
            raise ValueError(f"a kernel's parameters may take {MAX_PARAMETER_BYTES} bytes at most")
        self.function, self.blocks, self.threads = <Handle>function, blocks, threads
        self.parameters, self.moves = parameters, np.array(moves, np.int64).reshape(-1, 3)
        self.per_block, self.shared_bytes = per_block, shared_bytes
        self.owner, self.advice, self.calls = owner, advice, 1

    cdef enqueue(self, const int64_t *words, Handle stream):
        cdef int64_t x = self.blocks[0]
        if self.per_block:
            x = min(x, words[0] // self.per_block + (words[0] % self.per_block != 0))
        if not (x and self.blocks[1] and self.blocks[2]):
            return
        cdef int64_t[MAX_PARAMETER_WORDS] buffer
        cdef size_t size = len(self.parameters)
        cdef const int64_t *move = <int64_t *>self.moves.data
        cdef Py_ssize_t k
        memcpy(buffer, <char *>self.parameters, size)
        for k in range(self.moves.shape[0]):
            if move[2] == ADD_WORD:
                buffer[move[1] // 8] += words[move[0]]
            else:
                memcpy(<char *>buffer + move[1], words + move[0], move[2])
            move += 3
        cdef Handle[5] extra = [
            <void *>CU_LAUNCH_PARAM_BUFFER_POINTER, <void *>buffer,
            <void *>CU_LAUNCH_PARAM_BUFFER_SIZE, <void *>&size, <void *>CU_LAUNCH_PARAM_END,
        ]
        with nogil:
            status = driver.cuLaunchKernel(
                self.function, x, self.blocks[1], self.blocks[2],
                self.threads[0], self.threads[1], self.threads[2],
                self.shared_bytes, stream, NULL, &extra[0] if size else NULL,
            )
        if status:
            error = driver_error(status, "cuLaunchKernel")
            if self.advice and status in (
                CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
            ):
                error.add_note(self.advice)
            raise error


@cython.final
cdef class CopyCommand(StreamCommand):
    """Copies the call's count of items between the addresses at two words.

    With `contexts`, those of the destination and the source, it goes from one GPU to another.
    """

    cdef int dst, src
    cdef int64_t item_bytes
    cdef uintptr_t dst_context, src_context

    def __init__(self, int dst_word, int src_word, int64_t item_bytes, contexts=(0, 0)):
        self.dst, self.src, self.item_bytes, self.calls = dst_word, src_word, item_bytes, 1
        self.dst_context, self.src_context = contexts

    cdef enqueue(self, const int64_t *words, Handle stream):
        cdef size_t size = words[0] * self.item_bytes
        if size and self.dst_context:
            with nogil:
                status = driver.cuMemcpyPeerAsync(
                    words[self.dst], <Handle>self.dst_context,
                    words[self.src], <Handle>self.src_context, size, stream,
                )
            check(status, "cuMemcpyPeerAsync")
        elif size:
            with nogil:
                status = driver.cuMemcpyAsync(words[self.dst], words[self.src], size, stream)
            check(status, "cuMemcpyAsync")


@cython.final
cdef class MemsetCommand(StreamCommand):
    """Fills a block with an item that repeats itself every `period` bytes."""

    cdef int period
    cdef int64_t per_item

    def __init__(self, int period, int64_t item_bytes):
        self.period, self.per_item, self.calls = period, item_bytes // period, 1

    cdef enqueue(self, const int64_t *words, Handle stream):
        cdef size_t count = words[0] * self.per_item
        cdef uint64_t dst = words[DST_WORD], item = words[ITEM_WORD]
        if not count:
            return
        with nogil:
            if self.period == 1:
                status = driver.cuMemsetD8Async(dst, <unsigned char>item, count, stream)
            elif self.period == 2:
                status = driver.cuMemsetD16Async(dst, <unsigned short>item, count, stream)
            else:
                status = driver.cuMemsetD32Async(dst, <unsigned>item, count, stream)
        check(status, "cuMemsetAsync")


@cython.final
cdef class GraphCommand(StreamCommand):
    """Launches an executable graph, which `owner` keeps, as many times as the call's count."""

    cdef Handle executable
    cdef object owner

    def __init__(self, uintptr_t executable, int calls, owner):
        self.executable, self.calls, self.owner = <Handle>executable, calls, owner

    cdef enqueue(self, const int64_t *words, Handle stream):
        cdef int64_t _
        for _ in range(words[0]):
            with nogil:
                status = driver.cuGraphLaunch(self.executable, stream)
            check(status, "cuGraphLaunch")


@cython.final
cdef class PythonCommand(StreamCommand):
    """Calls `function(stream)`, for work that only another library knows how to enqueue."""

    cdef object function

    def __init__(self, function):
        self.function, self.calls = function, 1

    cdef enqueue(self, const int64_t *words, Handle stream):
        self.function(<uintptr_t>stream)


# ---- a GPU ----

cpdef enum StreamState:
    IDLE
    BUSY
    CAPTURING


#: The time of events is measured from a recent one, since CUDA gives it in single precision.
cdef double CLOCK_RESET_SECONDS = 1.0
cdef aa_routine await_event = aa_routine(aa_await_handle, NULL, 0, -1)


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
        check(driver.cuCtxGetCurrent(&current), "cuCtxGetCurrent")
        if current == self.handle:
            return False
        check(driver.cuCtxPushCurrent(self.handle), "cuCtxPushCurrent")
        # CuPy binds a context only once for each thread, and takes ours for that. To CuPy, a thread
        # without one is on the first GPU anyway, so that GPU's can stay.
        return current != NULL or self.index != 0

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


# ---- a stream ----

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
    #: Driver calls: a launch blocks its caller once too many are pending.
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
                enqueue_commands(work, <Handle>self.pointer)
            except Exception as error:
                pending.error = error
            self.record(task, 0)
            self.watch(task, callback, None, followable and not work.template.fails_late)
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
            CUDA_ERROR_NOT_READY,
        )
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
        if status:
            self.gpu.declare_fault(str(driver_error(status, "a task")))
        if self.gpu.fault is not None:
            return None
        if pending.start_event:
            self.gpu.read_clock(task, pending.start_event, pending.event)
        else:
            self.gpu.spare_events.append(pending.event)
        return pending.error

    cdef Work work_of(self, TaskState task):
        return (<PendingEvent>task.issued).work
