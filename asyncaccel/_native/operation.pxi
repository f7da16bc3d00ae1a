# What a task does.

cpdef enum Withdrawal:
    #: The work goes on to its end.
    TOO_LATE
    #: What had not started is taken back. The task keeps its place until the rest has ended.
    PARTLY
    #: Nothing is left of the work, so the task ends now.
    WHOLLY


cdef class Operation:
    """A description of some work, which a recording may submit again and again.

    Device work is a `Work`. Host functions and communication are subclasses in Python, whose
    methods are called with the graph's lock held, on any thread, and must not block.
    """

    #: Its executor orders it after issued work, so it can start before that work has ended.
    on_device = False
    #: It starts once its predecessors have ended, whether or not they failed.
    runs_after_failure = False
    #: It may wait for ever on something outside this process's devices, such as a peer.
    external = False
    #: `Task.cancel` may withdraw it. (`Queue.cancel` withdraws the others too.)
    cancellable = True
    #: It starts together with adjacent messages on its queue, unless their buffers conflict.
    is_message = False
    #: Other ranks take part in it. Profiles give such tasks a track of their own.
    is_communication = False
    #: It copies into, or fills, the first array that it writes.
    is_copy = False
    #: It may be submitted again for each pass of a recorded graph.
    replayable = True
    #: On a Scheduler it follows all earlier work, or precedes all later work, whatever they touch.
    follows_all = False
    precedes_all = False
    #: Its `accesses` are not known before it starts, so it may conflict with anything.
    has_unknown_accesses = False
    #: It ends only if a certain thread goes on running; `needs_this_thread` says which.
    is_thread_bound = False
    #: Internal tasks that must end first, such as a compile. They never fail.
    prerequisites = ()
    #: The order of a communicator in which its tasks take a place as they are submitted.
    outside_order = None
    #: Tells whether the calling coroutine may submit it: `claim` raises if it may not.
    guard = None

    @property
    def label(self):
        """The default name of its tasks."""
        return "task"

    def start(self, task):
        """Begin, and see to it that `Executor.issue`, `finish` or `fail` follows.

        An exception fails the task.
        """
        raise Error("a task cannot start twice")

    def withdraw(self, task, reason, abandon):
        """Stop a task that has started, as far as that is possible, and say how far it was.

        `abandon` says that the task's queue is being left on an exception, and waits for no peer.
        """
        return WHOLLY if abandon and self.external else TOO_LATE

    def accesses(self):
        """The views that it reads, and those that it may write."""
        return (), ()

    def indirect_arrays(self):
        """Those of its `accesses` that a function merely could reach, as through a closure."""
        return ()

    def holders(self):
        """Those of its writes that stand for objects in which it may replace an array."""
        return ()

    def new_arrays(self):
        """Once it has ended, the arrays that have come into its `holders`."""
        return ()

    def evident_writes(self):
        """What it may write, without the attributes that no code of its function names."""
        return self.accesses()[1]

    def task_arguments(self):
        """The tasks whose results its function is given."""
        return ()

    def result_arrays(self):
        """The existing arrays that its task may give as its result."""
        return self.accesses()[1] if self.is_copy or self.is_communication else ()

    def operands(self):
        """The arrays that the caller gave it, as `as_array` made them."""
        reads, writes = self.accesses()
        return (*reads, *writes)

    def as_work(self):
        """The same as device work that is ready to be part of a device's graph, if it can be."""
        return None

    def as_program(self):
        """The same as a program of the C runtime, if it is communication that can be."""
        return None

    def joins(self):
        """The tasks, or whole groups, that it stands for, even those that have ended."""
        return ()

    def bytes_moved(self, task):
        """How much a task that has just ended copied, sent or received."""
        return self.accesses()[1][0].nbytes if self.is_copy else 0

    def waits_for(self, task):
        """What, apart from other tasks, an unfinished task needs: a peer's message, say."""
        return None

    def needs_this_thread(self, task, forever):
        """Why the task cannot end while the calling thread blocks, if that is so."""
        return None

    def submitted(self, task):
        """Hear of a new task for it, before that can start or be skipped."""

    def ended_early(self, task):
        """Hear that the task was skipped or withdrawn."""

    def failed(self, task, error):
        """Hear that the task's program has failed, before the task does."""

    def lost_last_waiter(self, task):
        """Hear that the task's only await was cancelled, and that nothing depends on it."""


#: Takes the place of an operation that is over, so that its arguments can go.
cdef Operation no_operation = Operation()
