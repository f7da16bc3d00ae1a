# The CPU's commands, and the executor that gives them to a worker.


@cython.final
cdef class Routine:
    """Machine code for a worker; runtime.h gives the signatures of the two functions.

    `code` keeps them loaded. Its error words are the addresses of failure records on the heap.
    """

    cdef aa_routine routine
    cdef object code

    def __init__(self, uintptr_t chunk, uintptr_t merge=0, int64_t partial_bytes=0, code=None):
        self.routine.chunk, self.routine.merge = <aa_chunk_fn>chunk, <aa_merge_fn>merge
        self.routine.partial_bytes, self.routine.ns_per_index = partial_bytes, -1
        self.code, self.routine.gives_records = code, code is not None

    cdef exception(self, label, int64_t error):
        if self.code is None:
            return DeviceError(f"{label} failed with the code {error}")
        cdef int64_t *late = aa_take_late_records()
        while late != NULL:
            record = take_record(late)
            late = <int64_t *><int64_t>record[RECORD_NODE]
            self.code.release(record)
        return self.code.exception(take_record(<int64_t *>error))


cdef tuple words_in(const int64_t *record):
    return tuple([record[k] for k in range(RECORD_WORDS)])


cdef tuple take_record(int64_t *record):
    words = words_in(record)
    free(record)
    return words


COPY, ACCUMULATE = Routine(<uintptr_t>aa_copy), Routine(<uintptr_t>aa_accumulate)
cdef aa_routine run_graph = aa_routine(aa_run_graph, NULL, 0, -1, False)


@cython.final
cdef class CpuCommand(Command):
    """Runs a routine on a call's words: over its count, or else over `phases` one after another.

    `phases` are int64 boundaries. `keep` is whatever the template's constants point to.
    """

    cdef Routine routine
    cdef int64_t grain
    cdef bytes phases
    cdef object keep

    def __init__(self, Routine routine not None, int64_t grain=0, bytes phases=None, keep=None):
        self.routine, self.grain, self.phases, self.keep = routine, grain, phases, keep


cdef aa_work cpu_work(Work work) except *:
    cdef int64_t *words = words_of(work)
    cdef CpuCommand command
    if type(work) is CpuGraphLaunch:
        return aa_work(&run_graph, words, NULL, 1, 0)
    if not work.template.commands:
        return aa_work(NULL, NULL, NULL, 0, 0)
    command = <CpuCommand?>work.template.commands[0]
    if command.phases is None:
        return aa_work(&command.routine.routine, words + 1, NULL, words[0], command.grain)
    return aa_work(
        &command.routine.routine,
        words + 1,
        <const int64_t *><char *>command.phases,
        len(command.phases) // 8 - 1,
        command.grain,
    )


cdef runtime_error(int64_t error):
    """The exception for one of the runtime's own error words."""
    if error == AA_NO_MEMORY:
        return MemoryError("no memory for a reduction's partial results; use a larger grain")
    if error == AA_NO_THREAD:
        return DeviceError("cannot start a worker thread; use fewer queues, or raise `ulimit -u`")
    return None


#: Workers of closed executors. Their threads may still be there, which saves starting one.
cdef list spare_workers = []
cdef int spare_workers_generation
cdef enum:
    MAX_SPARE_WORKERS = 16


cdef class CpuExecutor(Executor):
    """Runs up to `width` tasks at once, the most urgent first, each on up to `threads` threads."""

    cdef readonly int width
    cdef int generation

    def __init__(self, backend, int priority, int threads, int width=1):
        global spare_workers_generation
        self.backend, self.device, self.kind = backend, backend.device, "cpu"
        self.priority, self.threads, self.width = priority, threads, width
        if spare_workers_generation != fork_generation:
            spare_workers.clear()
        self.generation = spare_workers_generation = fork_generation
        if width == 1 and spare_workers:
            self.worker = spare_workers.pop()
            aa_worker_set_threads(self.worker.worker, threads)
        else:
            self.worker = new_worker(width, threads, NULL, 0)

    @property
    def native(self):
        return None

    def close(self):
        """Call it only when its tasks have settled. May be repeated."""
        worker, self.worker = self.worker, None
        is_ours = self.generation == spare_workers_generation == fork_generation
        if worker is not None and is_ours and self.width == 1:
            if len(spare_workers) < MAX_SPARE_WORKERS:
                spare_workers.append(worker)

    def __del__(self):
        self.close()

    cpdef issue(self, TaskState task, Work work, callback=None, bint followable=True):
        if self.worker is None:
            raise ClosedError(f"the queue of {describe(task)} is closed")
        if self.is_at_limit():
            self.hold_until_room(task)
            return
        work.prepare()
        cdef int64_t priority = <int64_t>self.priority + task.priority
        priority = max(-INT32_MAX, min(priority, INT32_MAX))
        submit_job(self.worker, task, cpu_work(work), priority, task.flags & ESSENTIAL)
        task.issued, task.callback = work, callback
        if self.max_in_flight:
            self.in_flight[task] = None
        mark_issued(task)

    cdef collect(self, TaskState task):
        if self.max_in_flight:
            self.leave_flight(task)
        if task.job.error:
            return runtime_error(task.job.error) or (<Work>task.issued).exception(task.job.error)
        # If it was skipped instead, it was told why when the failure was found.
        if task.timing is not None and task.job.status == AA_SUCCEEDED:
            task.timing.started, task.timing.ended = task.job.started * 1e-9, task.job.ended * 1e-9
        return None

    cdef Work work_of(self, TaskState task):
        return task.issued


#: A work item of the runtime has 15 bits for its count of partitions.
cdef enum:
    MAX_TEAM = 16384


@cython.final
cdef class CpuGraph:
    """Prepared work that a team of threads runs as one job, each node on up to `threads`.

    A node is (work, the positions of the earlier nodes that it follows, priority).
    """

    cdef aa_cpu_graph *graph
    cdef list works

    def __init__(self, nodes, int threads, int team_size):
        cdef int32_t count = len(nodes), position
        if not 1 <= threads <= team_size <= MAX_TEAM:
            raise ValueError(f"a graph cannot have {threads} threads in a team of {team_size}")
        self.works = [<Work?>node[0] for node in nodes]
        cdef list edges = [np.array(node[1], np.int32) for node in nodes]
        cdef aa_graph_node *plans = <aa_graph_node *>PyMem_Calloc(count, sizeof(aa_graph_node))
        if plans == NULL:
            raise MemoryError
        try:
            for position, (work, earlier, priority) in enumerate(nodes):
                if earlier and not 0 <= min(earlier) <= max(earlier) < position:
                    raise ValueError(f"node {position} cannot follow {earlier}")
                plans[position].work, plans[position].priority = cpu_work(work), priority
                plans[position].earlier_count = len(earlier)
                plans[position].earlier = <int32_t *>(<cnp.ndarray>edges[position]).data
            self.graph = aa_cpu_graph_new(plans, count, threads, team_size)
        finally:
            PyMem_Free(plans)
        if self.graph == NULL:
            raise MemoryError

    def __dealloc__(self):
        if self.graph != NULL:
            aa_cpu_graph_free(self.graph)


cdef Template graph_launch_template = Template("graph launch")


@cython.final
@cython.no_gc
cdef class CpuGraphLaunch(Work):
    """`count` passes of a graph. The launches of one graph must not overlap."""

    cdef aa_graph_launch launch
    cdef CpuGraph graph

    def __init__(self, CpuGraph graph not None, int64_t count, int priority):
        cdef int64_t address = <uintptr_t>&self.launch
        self.graph, self.launch.graph, self.launch.priority = graph, graph.graph, priority
        self.launch.left, self.launch.not_begun, self.launch.failed_node = count, count, -1
        self.bind(graph_launch_template, [], &address, 1)

    def withdraw_rest(self):
        """Take back the passes that have not begun, and say whether there were any."""
        return aa_withdraw_graph_launch(&self.launch)

    def culprit(self):
        """After a failure, if known: the node's position, and how many passes did not begin."""
        if self.launch.failed_node >= 0:
            return self.launch.failed_node, self.launch.not_begun

    cdef exception(self, int64_t code):
        if code == AA_WITHDRAWN:
            return TaskCancelled("the remaining passes of the replay were withdrawn")
        return (<Work>self.graph.works[self.launch.failed_node]).exception(code)
