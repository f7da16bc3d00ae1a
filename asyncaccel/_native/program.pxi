# Communication on the one route. A `Plan` is to a message, an exchange or a collective on host
# arrays what a template is to a launch, and a `Program` what a Work is. Its task is a job of the
# C runtime, so CPU kernels before and after it never wait for Python.

cpdef enum StepKind:
    KERNEL = AA_KERNEL
    COPY_STEP = AA_COPY
    BEGIN = AA_BEGIN
    AWAIT = AA_AWAIT
    TAKE_BUFFER = AA_TAKE_BUFFER
    RETURN_BUFFER = AA_RETURN_BUFFER

#: The programs that have a job. Their requests may be posted at any time, by any thread.
cdef int64_t pending_programs
#: The subclasses in _comm/program.py, and the `Status` that a receive gives.
cdef type program_type, ticket_type, status_type


def configure_programs(type program, type ticket, type status):
    global program_type, ticket_type, status_type
    program_type, ticket_type, status_type = program, ticket, status


@cython.final
cdef class Buffers:
    cdef aa_buffers buffers

    def __init__(self, int64_t nbytes):
        self.buffers.bytes = max(1, nbytes)

    def __dealloc__(self):
        cdef int k
        for k in range(AA_MAX_SPARES):
            free(self.buffers.spares[k])


@cython.final
cdef class Copy:
    """A CPU copy without its two arrays, whose addresses a step supplies."""

    cdef aa_work work
    cdef int64_t[AA_COPY_WORDS] words
    cdef object keep

    def __init__(self, Work work not None):
        self.work, self.keep = cpu_work(work), (work.template, work.operands()[2:])
        memcpy(self.words, words_of(work) + 1, sizeof(self.words))


@cython.final
cdef class Plan:
    """Steps, as _comm/program.py describes them, and what their tasks have in common.

    A program's *bases* are its call's arrays; its `new_result`, an array of that shape and dtype;
    its kernel's totals; and its buffers. The task gives the call's `out`, or else what `decode`
    makes of the new result, or else the status of request number `status_of`, or the `constant`.
    """

    cdef aa_step *c_steps
    cdef readonly tuple steps, specs, endpoints
    cdef readonly int base_count
    cdef readonly object label, accesses, timeout, guard, bytes_moved, explain
    cdef readonly bint is_message, cancellable, replayable
    cdef object new_result, decode, constant
    cdef int status_of
    cdef bint takes_buffers
    #: It has a plain receive, which is right only while no receive of its engine's is probing.
    cdef bint may_expire
    #: Runs a heavy step after a wait, if the queue's own worker is busy.
    cdef CpuExecutor side

    def __init__(
        self,
        label,
        steps,
        int base_count,
        accesses,
        CpuExecutor side not None,
        *,
        new_result=None,
        decode=None,
        int status_of=-1,
        timeout=None,
        guard=None,
        bytes_moved=0,
        explain=None,
        constant=None,
        bint is_message=False,
        bint cancellable=False,
        bint replayable=True,
    ):
        cdef aa_step *step
        cdef aa_request_spec *spec
        cdef int k, side_of
        self.label, self.steps, self.base_count = label, tuple(steps), base_count
        self.accesses, self.side, self.timeout, self.guard = accesses, side, timeout, guard
        self.new_result, self.decode, self.status_of = new_result, decode, status_of
        self.is_message, self.cancellable, self.replayable = is_message, cancellable, replayable
        self.bytes_moved, self.explain, self.constant = bytes_moved, explain, constant
        self.c_steps = <aa_step *>PyMem_Calloc(len(self.steps), sizeof(aa_step))
        if self.c_steps == NULL:
            raise MemoryError
        specs = []
        for k, (kind, index, subject, addresses, is_heavy) in enumerate(self.steps):
            step = self.c_steps + k
            step.kind, step.index, step.is_heavy = kind, index, is_heavy
            step.addresses[0].base = step.addresses[1].base = -1
            for side_of, (base, offset) in enumerate(addresses):
                step.addresses[side_of] = aa_address(base, offset)
            if step.kind == AA_BEGIN:
                assert index == len(specs)
                specs.append(<RequestSpec?>subject)
                spec = &(<RequestSpec>subject).spec
                self.may_expire |= spec.kind == AA_RECEIVE and not (spec.is_checked or spec.on_side)
            elif step.kind == AA_COPY:
                step.copy = (<Copy?>subject).work
                memcpy(step.words, (<Copy>subject).words, 8 * AA_COPY_WORDS)
            elif step.kind == AA_TAKE_BUFFER or step.kind == AA_RETURN_BUFFER:
                step.buffers, self.takes_buffers = &(<Buffers?>subject).buffers, True
        self.specs = tuple(specs)
        self.endpoints = tuple({<EndpointState?>each.endpoint: None for each in specs})

    def __dealloc__(self):
        PyMem_Free(self.c_steps)

    cpdef bind(self, arrays, out=None, Work kernel=None):
        """The program of one call."""
        cdef list bases = list(arrays)
        if self.new_result is not None:
            bases.append(np.empty(*self.new_result))
        if kernel is None:
            return new_program(self, bases, (), out, 1)
        kernel.prepare()
        return new_program(self, bases + kernel.scratch, (kernel,), out, 1)

    def repeat(self, list bases, tuple kernels, int64_t passes):
        return new_program(self, bases, kernels, None, passes)


cdef Program new_program(Plan plan, list bases, tuple kernels, out, int64_t passes):
    cdef Program program = (<PyTypeObject *>program_type).tp_new(
        program_type, <PyObject *>no_arguments, NULL
    )
    program.plan, program.bases, program.kernels = plan, bases, kernels
    program.out, program.passes = out, passes
    return program


cdef class Program(Operation):
    cdef readonly Plan plan
    #: The arrays among the bases, and None for the others.
    cdef readonly list bases
    cdef readonly tuple kernels
    cdef readonly int64_t passes
    cdef object out

    on_device = external = is_communication = True

    @property
    def label(self):
        return self.plan.label

    @property
    def is_message(self):
        return self.plan.is_message

    def submitted(self, TaskState task not None):
        self.take_tickets(task)

    def start(self, TaskState task not None):
        self.issue(task)

    cdef take_tickets(self, TaskState task):
        cdef Run run = Run.__new__(Run)
        run.set_up(self, task)
        task.callback = run
        if self.plan.timeout is not None:
            self.watch_deadline(task)

    cdef issue(self, TaskState task):
        global pending_programs
        cdef Run run = <Run?>task.callback
        cdef Executor executor = task.executor
        if executor is None:
            executor = task.executor = self.plan.side
        if executor.worker is None:
            raise ClosedError(f"the queue of {describe(task)} is closed")
        cdef int64_t priority = <int64_t>executor.priority + task.priority
        priority = max(-INT32_MAX, min(priority, INT32_MAX))
        run.program.job, task.job.is_program = &task.job, True
        task.flags |= BEHIND_PEER
        submit_job(executor.worker, task, aa_work(NULL, &run.program, NULL, 0, 0), priority, False)
        pending_programs += 1
        mark_issued(task)
        start_timers()


@cython.final
cdef class Run:
    """The state of one task of a program."""

    cdef aa_program program
    cdef readonly Program operation
    cdef readonly list requests
    #: The await of a `sendrecv` was cancelled, which withdrew its receive. The send goes on, since
    #: the peer is waiting for it.
    cdef public bint only_sends
    cdef Plan plan
    #: The bases, then the requests, then the kernels.
    cdef void **block

    cdef set_up(self, Program operation, TaskState task):
        cdef Plan plan = operation.plan
        cdef Py_ssize_t count = len(plan.specs), sets = 2 if operation.passes > 1 else 1, k
        cdef Py_ssize_t words = plan.base_count + sets * count
        cdef Request request
        self.block = <void **>PyMem_Calloc(1, 8 * words + len(operation.kernels) * sizeof(aa_work))
        if self.block == NULL:
            raise MemoryError
        self.operation, self.plan, self.requests = operation, plan, []
        cdef aa_program *program = &self.program
        cdef aa_request **requests = <aa_request **>(self.block + plan.base_count)
        cdef aa_work *kernels = <aa_work *>(self.block + words)
        program.steps, program.step_count = plan.c_steps, len(plan.steps)
        program.passes, program.bases = operation.passes, <char **>self.block
        program.kernels, program.earlier_requests = kernels, requests
        program.last_requests = requests + (sets - 1) * count
        if not operation.kernels:
            program.spare_worker = plan.side.worker.worker
        for k, array in enumerate(operation.bases):
            if array is not None:
                program.bases[k] = (<cnp.ndarray?>array).data
        for k, kernel in enumerate(operation.kernels):
            kernels[k] = cpu_work(<Work?>kernel)
        for k in range(sets * count):
            request = (<PyTypeObject *>ticket_type).tp_new(
                ticket_type, <PyObject *>no_arguments, NULL
            )
            request.set_up(<RequestSpec>plan.specs[k % count], task)
            request.keep, requests[k] = self, &request.request
            self.requests.append(request)
        for endpoint in plan.endpoints:
            own = self.requests
            if len(plan.endpoints) > 1:
                own = [request for request in own if request.spec.endpoint is endpoint]
            (<EndpointState>endpoint).tickets[task] = own

    def __dealloc__(self):
        """A run that has ended early keeps its buffers, for the requests that go on."""
        cdef int k
        if self.block != NULL and self.plan is not None and self.plan.takes_buffers:
            for k in range(self.program.step_count):
                if self.plan.c_steps[k].kind == AA_TAKE_BUFFER:
                    free(self.program.bases[self.plan.c_steps[k].index])
        PyMem_Free(self.block)

    def withdraw_job(self):
        """Take it back if it has not begun, and say whether that worked."""
        return self.program.job != NULL and aa_withdraw(self.program.job)

    def stop(self):
        """Have it end without its remaining steps or its peers. False if it has ended."""
        cdef bint is_stopped
        if self.program.job == NULL or self.withdraw_job():
            return True
        lock_mpi()
        is_stopped = aa_stop_program(&self.program)
        unlock_mpi()
        return is_stopped

    @property
    def position(self):
        """The pass and the step that it is at, or has failed at."""
        return self.program.pass_, self.program.at

    def pass_to(self, TaskState heir not None):
        """Serve another task, in the stead of one that has not started."""
        cdef Request request
        cdef TaskState task = (<Request>self.requests[0]).owner
        heir.callback, task.callback = self, None
        for request in self.requests:
            request.owner = heir
        for endpoint in self.plan.endpoints:
            (<EndpointState>endpoint).tickets[heir] = (<EndpointState>endpoint).tickets.pop(task)

    cpdef retire(self, task):
        for endpoint in self.plan.endpoints:
            (<EndpointState>endpoint).tickets.pop(task, None)
        for request in self.requests:
            (<Request>request).release()

    cdef result(self):
        cdef Plan plan = self.plan
        cdef Request request
        if self.operation.out is not None:
            return self.operation.out
        if plan.new_result is not None:
            array = self.operation.bases[-1 - len(self.operation.kernels)]
            return array if plan.decode is None else plan.decode(array)
        if plan.status_of < 0:
            return plan.constant
        request = self.requests[plan.status_of]
        cdef aa_header *header = &request.request.received
        status = header.source, header.tag, header.bytes // request.spec.spec.item_bytes
        return new_tuple(status_type, status)

    cdef exception(self, int64_t code):
        cdef const aa_step *step = self.program.steps + self.program.at
        cdef Py_ssize_t first = len(self.requests) - len(self.plan.specs)
        if code == AA_WITHDRAWN:
            return TaskCancelled(f"the rest of {self.plan.label!r} was withdrawn")
        if code == AA_REQUEST_FAILED:
            # The last pass has requests of its own, which come after those of the other passes.
            is_last_pass = self.program.pass_ + 1 == self.program.passes
            return self.requests[(first if is_last_pass else 0) + step.index].exception()
        if step.kind == AA_TAKE_BUFFER:
            return MemoryError(f"no memory for the buffers of {self.plan.label!r}")
        return runtime_error(code) or (<Work>self.operation.kernels[step.index]).exception(code)


def run_of(TaskState task not None):
    """The run of a task that a program has taken, until that task has ended."""
    return task.callback if type(task.callback) is Run else None


cdef finish_program(TaskState task):
    global pending_programs
    cdef Run run = <Run>task.callback
    pending_programs -= 1
    value = error = None
    try:
        if task.job.status == AA_SUCCEEDED:
            if task.timing is not None:
                task.timing.started = task.job.started * 1e-9
                task.timing.ended = task.job.ended * 1e-9
            run.retire(task)
            value = run.result()
        elif run.only_sends and task.job.error == AA_REQUEST_FAILED and run.requests[1].is_in_step:
            run.retire(task)
        elif task.job.error:
            error = run.exception(task.job.error)
            task.operation.failed(task, error)
    except BaseException as raised:
        error = raised
    if task.resolved and task.job.status != AA_SUCCEEDED:
        task.operation.ended_early(task)
    finish(task, value) if error is None else fail(task, error)


cdef run_light_jobs():
    if not has_mpi:
        aa_run_light_jobs()
        return
    with nogil:
        aa_run_light_jobs()
    if aa_has_requests():
        poll_eagerly()


@cython.final
cdef class Plans:
    """From a call to an operation. `describe(owner, *arrays, *params)` checks the call and gives
    the operation in Python, which has a `plan` if a program can do the same.

    Whatever those depend on must be in the key, since a later call with it is not checked again.
    """

    cdef dict plans

    def __cinit__(self):
        self.plans = {}

    def clear(self):
        self.plans.clear()

    def bind(self, describe, owner, tuple arrays, tuple params, dict options, out=None):
        queue = options.get("queue") if options else None
        if isinstance(queue, Submitter) and (<Submitter>queue)._executor.kind != "cpu":
            return describe(owner, *arrays, *params)
        key = key_of(describe, arrays, params)
        plan = self.find(key)
        if plan is None:
            operation = describe(owner, *arrays, *params)
            if (lowered := operation.lower()) is None:
                return operation
            plan, arrays = lowered
            self.remember(key, plan)
            if (<Plan>plan).may_expire and is_recording(queue):
                return operation
        elif (<Plan>plan).may_expire and is_recording(queue):
            return describe(owner, *arrays, *params)
        return (<Plan>plan).bind(arrays, out)

    def bind_reduction(self, describe, owner, queue, Operation local not None, op, out):
        """Likewise for a kernel's partial reduction, and the collective that combines it."""
        if not isinstance(local, Work) or (<Submitter?>queue)._executor.kind != "cpu":
            return describe(owner, queue, local, op, out)
        arrays = (out,)
        key = key_of((<Work>local).template, arrays, ())
        plan = self.find(key)
        if plan is None:
            operation = describe(owner, queue, local, op, out)
            if (lowered := operation.lower()) is None:
                return operation
            plan, arrays = lowered
            self.remember(key, plan)
        return (<Plan>plan).bind(arrays, out, <Work>local)

    cdef find(self, key):
        try:
            return None if key is None else self.plans.get(key)
        except TypeError:  # it cannot be hashed, and so is a mistake that `describe` will name
            return None

    cdef remember(self, key, plan):
        if len(self.plans) >= MAX_TEMPLATES:
            self.plans.clear()
        try:
            if key is not None:
                self.plans[key] = plan
        except TypeError:  # a rank that is a 0-d array, say
            pass


cdef inline bint is_recording(queue) noexcept:
    return isinstance(queue, Submitter) and (<Submitter>queue)._recording is not None


cdef key_of(kind, tuple arrays, tuple params):
    """None unless the arrays are NumPy's own."""
    cdef list key = PyList_New(24)
    cdef cnp.ndarray array
    cdef int axis, flags
    cdef char *low = NULL
    cdef char *high = NULL
    Py_SET_SIZE(key, 0)
    key.append(kind)
    for param in params:
        key.append(param)
        key.append(type(param))
    for each in arrays:
        if each is None:
            key.append(None)
            continue
        if not cnp.PyArray_CheckExact(each):
            return None
        array, flags = <cnp.ndarray>each, flags_of(<cnp.ndarray>each)
        key.append(array.descr)
        for axis in range(array.ndim):
            key.append(array.shape[axis])
            if not flags & C_CONTIGUOUS:
                key.append(array.strides[axis])
        # For contiguous arrays, whether it overlaps the one before.
        key.append(2 * flags + (low != NULL and array.data < high and low < end_of(array)))
        low, high = array.data, end_of(array)
    return tuple(key)


cdef inline char *end_of(cnp.ndarray array) noexcept:
    return array.data + cnp.PyArray_NBYTES(array)


cdef class EndpointState:
    """The part of a rank's side of a communicator that every call goes through."""

    cdef readonly Group group
    #: The tickets of each task that has not ended, on whichever queue.
    cdef readonly dict tickets
    cdef readonly Plans plans
    cdef public bint is_closed, is_broken
    cdef readonly int generation

    def __init__(self, Group group not None):
        self.group, self.tickets, self.plans = group, {}, Plans()
        self.generation = fork_generation

    cpdef begin_call(self, GuardState guard):
        if self.is_closed or self.is_broken or self.generation != fork_generation:
            self.check_usable()
        if before_polling is not None:
            with lock:
                if before_polling is not None and lock_depth == 1:
                    before_polling()
        if guard is not None:
            guard.claim()

    def submit(self, Operation operation not None, dict options not None):
        cdef bint is_program = isinstance(operation, Program)
        self.begin_call((<Program>operation).plan.guard if is_program else operation.guard)
        executor = None if is_program else self.executor_for(operation, options)
        return submit_as(self.group, operation, executor, options)


cpdef submit_as(Group group, Operation operation, Executor executor, dict options):
    """Submit with the keyword arguments of all communication: to their queue, or to `group`."""
    queue = after = name = keep = None
    detached, timed, priority = False, False, 0
    for option, value in options.items():
        if option == "queue":
            queue = value
        elif option == "detached":
            detached = value
        elif option == "after":
            after = value
        elif option == "name":
            name = value
        elif option == "timed":
            timed = value
        elif option == "keep":
            keep = value
        elif option == "priority":
            priority = value
        else:
            raise TypeError(
                f"{operation.label} got an unexpected keyword argument {option!r}; communication "
                "takes queue, detached, after, name, timed, keep and priority"
            )
    if queue is not None:
        if not isinstance(queue, Submitter):
            raise TypeError(f"queue= takes an asyncaccel queue, not {type(queue).__name__}")
        return queue._submit(operation, after, name, timed, keep, priority, detached)
    if priority != 0:
        raise TypeError(f"priority={priority!r} needs a Scheduler as queue=")
    cdef tuple earlier = dependencies(after)
    if isinstance(operation, Program):
        executor = (<Program>operation).plan.side
    elif executor is not None:
        outside_tasks, keep = executor.caller_work(operation, keep)
        earlier += outside_tasks
    cdef TaskState task = make_submitted_task(operation, group, executor, name, timed, keep)
    lock_graph()
    try:
        if group.submitted % REAP_INTERVAL == 0 and lock_depth == 1:
            reap()
        admit(task, None, earlier)
        add_task(task, None, earlier)
    finally:
        unlock_graph()
    return task


cdef object latest_call, call_numbers


def configure_guards(latest_call_variable, numbers):
    global latest_call, call_numbers
    latest_call, call_numbers = latest_call_variable, numbers


def calling_line():
    cdef int32_t offset = 0
    code = calling_code(&offset)
    return code and source_line(code, offset)


cdef class GuardState:
    """What _comm/ownership.py does at every call: little, if the caller made the last one too."""

    #: A weak reference to the coroutine that made the latest call, and that call's number.
    cdef public object holder, latest_call, first_call_of_turn
    #: For a holder that is an asyncio task, one to its coroutine object; and the holder's thread.
    cdef public object running
    cdef public unsigned long thread
    #: The loop has yet to note which coroutines were alive at that call.
    cdef public bint awaits_census
    cdef object code
    cdef int32_t offset

    def __cinit__(self):
        self.latest_call = self.first_call_of_turn = 0

    cpdef claim(self):
        number = next(call_numbers)
        is_holder = self.thread == PyThread_get_thread_ident() and self.running is not None
        if not (is_holder and getattr(self.running(), "cr_running", False)):
            if not self.change_hands():
                return
            self.first_call_of_turn = number
        elif not self.awaits_census:
            self.awaits_census, self.first_call_of_turn = True, number
            self.await_census()
        self.latest_call = number
        latest_call.set(self.latest_call)
        self.code = calling_code(&self.offset)

    @property
    def place(self):
        return self.code and source_line(self.code, self.offset)
