# The dependency graph of all unfinished tasks, and every change of a task's state.
#
# A task is HELD until each predecessor has settled, or is ISSUED on a device that its own executor
# can wait for. So a chain of device work never returns to Python, and no device waits for Python.
#
# A task is *resolved* when its outcome is known, and SETTLED when it and the work ordered before it
# are over. Usually both happen at once. A skipped or withdrawn task is resolved at once but keeps
# its place until it settles, so that later work still follows the work before it.
#
# Everything here needs the lock, unless it takes it. Changes work through lists and never by
# recursion, as chains may be millions of tasks long.

#: The groups that have unfinished tasks, and the unfinished tasks that are `is_thread_bound`.
cdef dict busy_groups = {}, bound_tasks = {}
cdef list observer_list = []
busy, thread_bound, observers = busy_groups, bound_tasks, observer_list

#: The tasks whose predecessors have changed, to be looked at before the lock is released.
cdef list ready = []
cdef int64_t submission_count
#: Counts forks. An object from another generation belongs to a parent process.
cdef int fork_generation
#: Wakes the progress thread, while that is parked.
cdef object on_busy
#: The interpreter is exiting, and no more tasks are taken.
cdef bint is_shut_down


def generation():
    return fork_generation


def submissions():
    return submission_count


def inherited(what):
    return Error(
        f"{what} belongs to the process that this one was forked from; create a new one here, "
        "or start processes with multiprocessing's 'spawn' method"
    )


def call_when_busy(call):
    """Have `call` called before each submission, until it is replaced by None."""
    global on_busy
    on_busy = call


def is_parked():
    """Whether the progress thread sleeps, in which case signals are not deferred."""
    return on_busy is not None


def shut_down():
    global is_shut_down
    is_shut_down = True


def is_closed():
    return is_shut_down


cdef inline set_state(TaskState task, State state):
    task.group.held += (state == HELD) - (task.state == HELD)
    task.state = state


# ---- submitting ----

cdef admit(TaskState task, queue, after):
    """All that may refuse a task. It comes first, so that a refused task leaves no trace."""
    if is_shut_down:
        raise ClosedError("the interpreter is exiting; submit work before that")
    if on_busy is not None:
        on_busy()
    if observer_list and not task.group.internal:
        for observer in tuple(observer_list):
            observer.proposing(task, queue, bool(task.flags & DETACHED), as_tuple(after))


cdef add_task(TaskState task, order, after):
    """A failure in `after` always skips the task, and one in `order` only while it is unseen."""
    global submission_count
    cdef Group group = task.group
    cdef Operation operation = task.operation
    task.serial = submission_count
    submission_count += 1
    if group.last is None:
        busy_groups[group] = None
        group.first = task
    else:
        group.last.next, task.previous = task, group.last
    group.last = task
    group.submitted += 1
    group.pending += 1
    group.held += 1

    task.predecessors, task.ordered = joined(order, after), count_of(order)
    cdef Failure failure = link_predecessors(task)
    ready.append(task)
    if observer_list:
        tell_observers("submitted", (task, as_tuple(order), as_tuple(after)))
    try:
        prerequisites = None
        if isinstance(operation, Work):
            prerequisites = (<Work>operation).template.prerequisites
        elif isinstance(operation, Program):
            (<Program>operation).take_tickets(task)
        else:
            operation.submitted(task)
            if operation.is_thread_bound:
                bound_tasks[task] = None
            prerequisites = operation.prerequisites
        if prerequisites:
            add_dependencies(task, checked_tasks(prerequisites))
    except BaseException as error:  # Ctrl-C or a MemoryError, with the task linked in already
        propagate_failure([task], Failure(interrupted(task, error), describe(task)), None)
        raise
    if failure is not None and not operation.runs_after_failure:
        skip(task, failure)


cdef Failure link_predecessors(TaskState task):
    """Also gives the first failure among them that stops the task."""
    cdef Failure failure = None, found
    cdef TaskState earlier
    cdef Py_ssize_t k
    for k in range(count_of(task.predecessors)):
        earlier = task_at(task.predecessors, k)
        found = earlier.blocking_failure if k < task.ordered else earlier.failure
        if failure is None and found is not None and not (k < task.ordered and found.seen):
            failure = found
        add_follower(earlier, task)
    return failure


cdef inline add_follower(TaskState earlier, TaskState later):
    if earlier.state == SETTLED:
        return
    if earlier.followers is None:
        earlier.followers = later
    elif type(earlier.followers) is list:
        (<list>earlier.followers).append(later)
    else:
        earlier.followers = [earlier.followers, later]


cdef add_dependencies(TaskState task, tuple tasks):
    task.predecessors = joined(task.predecessors, tasks)
    for earlier in tasks:
        add_follower(<TaskState>earlier, task)


cdef tell_observers(str hook, tuple arguments):
    """A profiler that raised here would leave a task half linked, and its queue hanging. So its
    exception is reported only once the lock is released."""
    for observer in tuple(observer_list):
        try:
            getattr(observer, hook)(*arguments)
        except BaseException as error:
            to_call.append(partial(report_observer, observer, error))


def report_observer(observer, error):
    if not isinstance(error, Exception):
        raise error
    log.error("%s failed, and misses a task", type(observer).__name__, exc_info=error)


cdef interrupted(TaskState task, error):
    failure = Error(f"{describe(task)} was interrupted by {type(error).__name__}")
    failure.__cause__ = error
    return failure


def submit(TaskState task not None, tuple order not None, tuple after not None):
    """Add a task that belongs to no queue."""
    admit(task, None, checked_tasks(order) + checked_tasks(after))
    add_task(task, order, after)


def submit_drain(TaskState task not None, Group group not None):
    """Add a task that follows all the unfinished tasks of `group`.

    It follows the previous such task and what came since, or n requests that each drain their
    common queue would take n * n edges.
    """
    cdef TaskState earlier = group.last
    cdef list order = []
    while earlier is not None and not earlier.flags & DRAINED:
        # Latest first: the drain asks to hear of the first that has not ended, and by the end of
        # the latest the others have mostly ended too.
        order.append(earlier)
        earlier = earlier.previous
    if earlier is not None:
        order.append(group.latest_drain)
    submit(task, tuple(order), ())
    if order:
        for earlier in order:
            if earlier.group is group:
                earlier.flags |= DRAINED
        group.latest_drain = task


def assign(TaskState task not None, Executor executor not None, priority=None):
    """Say where a task that has not started is to run."""
    task.executor = executor
    if priority is not None:
        task.priority = priority


cpdef measure(TaskState task):
    """Time a task that has not started."""
    task.timing = Timing.__new__(Timing)


def follow(TaskState task not None, tuple order not None):
    """Add to the order of a task that is held. None of `order` may have failed."""
    task.predecessors = joined(checked_tasks(order), task.predecessors)
    task.ordered, task.cursor = task.ordered + len(order), 0
    for earlier in order:
        add_follower(<TaskState>earlier, task)


def note_steps(TaskState task not None, tuple steps not None):
    """Say what a started task is waiting for, so that a blocking wait can tell what it needs."""
    if task.state == STARTED:
        known = as_tuple(task.predecessors)
        task.predecessors, task.ordered = checked_tasks(steps), 0
        for step in steps:
            if step not in known:
                add_follower(<TaskState>step, task)


def restart_as(TaskState task not None, Operation operation not None, tuple after not None, keep):
    """Give a starting task the operation that it turned out to stand for, and hold it again."""
    to_release.append(task.operation)
    task.name = name_of(task)
    task.operation, task.keep = operation, (task.keep, keep)
    put_back(task)
    add_dependencies(task, checked_tasks(after + operation.prerequisites))
    ready.append(task)


cdef put_back(TaskState task):
    """Hold a starting task again, as when its executor has no room. It must have done nothing."""
    set_state(task, HELD)
    task.has_started = False


def replace_with(TaskState task not None, TaskState heir not None):
    """Submit `heir` in the place of a held or suspended task, which is then held behind it."""
    if task.state == SUSPENDED:
        set_state(task, HELD)
        task.ordered = 1
    task.has_started = True  # or withdrawing it would release the arrays that the heir uses
    earlier = as_tuple(task.predecessors)
    submit(heir, earlier[:task.ordered], earlier[task.ordered:])
    follow(task, (heir,))


def suspend(TaskState task not None, TaskState until not None, resume):
    """Call `resume` for a started task once `until` is resolved, even by a failure."""
    set_state(task, SUSPENDED)
    task.predecessors, task.ordered, task.cursor, task.callback = until, 0, 0, resume
    add_follower(until, task)
    ready.append(task)


# ---- starting ----

cdef advance_ready():
    cdef Py_ssize_t done = 0
    interruption = None
    while done < PyList_GET_SIZE(ready) or has_request_news():
        try:
            if done == PyList_GET_SIZE(ready):
                deliver_request_news()
                continue
            done += 1
            advance(<TaskState>ready[done - 1])
        except BaseException as error:  # Ctrl-C; tasks left on the list would never start
            interruption = error
    if done:
        ready.clear()
    if interruption is not None:
        raise interruption


cdef advance(TaskState task):
    if task.state != HELD and task.state != SUSPENDED:
        return
    cdef TaskState earlier
    cdef Py_ssize_t k
    for k in range(task.cursor, count_of(task.predecessors)):
        earlier = task_at(task.predecessors, k)
        if earlier.state == SETTLED or (earlier.resolved and k >= task.ordered):
            continue
        if not can_wait_on_device(task, earlier):
            task.cursor = k
            notify_on_completion(earlier)
            return
    if task.resolved:
        settle(task)
        return
    try:
        start(task)
    except Exception as error:
        fail(task, error)
    except BaseException as error:
        fail(task, interrupted(task, error))
        raise


cdef inline bint can_wait_on_device(TaskState task, TaskState earlier) except -1:
    if earlier.state != ISSUED or earlier.blocking_failure is not None:
        return False
    if task.state != HELD or task.resolved:
        return False
    if not isinstance(task.operation, (Work, Program)) and not task.operation.on_device:
        return False
    return task.executor is not None and task.executor.kind is earlier.executor.kind


cdef start(TaskState task):
    cdef bint is_resuming = task.state == SUSPENDED
    set_state(task, STARTED)
    if is_resuming:
        resume, task.callback = task.callback, None
        to_release.append(resume)
        resume()
        return
    task.has_started = True
    if task.timing is not None:
        task.timing.started = task.timing.ended = now_seconds()
    if isinstance(task.operation, Work):
        task.executor.issue(task, <Work>task.operation, None, True)
    elif isinstance(task.operation, Program):
        (<Program>task.operation).issue(task)
    else:
        task.operation.start(task)


cpdef tuple issued_predecessors(TaskState task):
    """What the device must wait for before it runs a task that is starting."""
    cdef TaskState earlier
    return tuple([earlier for earlier in as_tuple(task.predecessors) if earlier.state == ISSUED])


cdef mark_issued(TaskState task):
    set_state(task, ISSUED)
    if task.waiters:
        notify_on_completion(task)
    look_again_at(task.followers)


cdef inline void notify_on_completion(TaskState task) noexcept:
    if task.has_job and not task.job.notifies:
        aa_notify_on_completion(&task.job)


cdef inline look_again_at(tasks):
    cdef TaskState task
    cdef Py_ssize_t k
    for k in range(count_of(tasks)):
        task = task_at(tasks, k)
        if task.state == HELD or task.state == SUSPENDED:
            ready.append(task)


# ---- ending ----

cpdef finish(TaskState task, value=None):
    """End a task that has started. If it was given an outcome before, that one stands."""
    if not task.resolved:
        task.value = value
        resolve(task)
    settle(task)


cdef resolve(TaskState task):
    task.resolved = True
    if task.waiters is not None:
        to_call.extend(task.waiters)
        task.waiters = None
    if task.failure is not None:
        look_again_at(task.followers)


cdef settle(TaskState task):
    if task.state == SETTLED:
        return
    if task.timing is not None and task.timing.started and not task.has_job:
        task.timing.ended = now_seconds()
    if observer_list:
        tell_observers("settling", (task,))
    set_state(task, SETTLED)
    if type(task.followers) is list and not task.has_job:
        # They all become ready now, and an idle worker starts the first that it gets, before it
        # can compare that one's priority with the others'.
        (<list>task.followers).sort(key=priority_of)
    look_again_at(task.followers)
    leave_group(task)
    # If the program has dropped the task, this is the last reference to its result, whose
    # destructor must not run under the lock.
    if task.value is not None:
        to_release.append(task)
    if task.predecessors is not None:
        to_release.append(task.predecessors)
    task.predecessors = task.followers = None
    if not task.has_job:
        release_issued(task)
    try:
        if task.group.listener is not None:
            task.group.listener.settled(task)
    finally:
        release_arguments(task)


def priority_of(TaskState task not None):
    return task.priority


cdef leave_group(TaskState task):
    cdef Group group = task.group
    if task.previous is None:
        group.first = task.next
    else:
        task.previous.next = task.next
    if task.next is None:
        group.last = task.previous
    else:
        task.next.previous = task.previous
    task.previous = task.next = None
    group.pending -= 1
    if group.first is None or group.tail is task:
        trim_tail(group)
    if group.first is None:
        del busy_groups[group]
        if group.latest_drain is not None:
            to_release.append(group.latest_drain)
            group.latest_drain = None
    if bound_tasks:
        bound_tasks.pop(task, None)


cpdef release_arguments(TaskState task):
    """Keep nothing but the task's name and outcome."""
    cdef Operation operation = task.operation
    if operation is no_operation:
        return
    if task.name is None:
        is_work = isinstance(operation, Work)
        task.name = (<Work>operation).template.label if is_work else operation.label
    to_release.append(operation)
    if task.keep is not None:
        to_release.append(task.keep)
    task.operation, task.keep = no_operation, None


cdef inline release_issued(TaskState task):
    if task.issued is not None:
        to_release.append(task.issued)
    if task.callback is not None:
        to_release.append(task.callback)
    task.issued = task.callback = None


# ---- failing ----

cpdef fail(TaskState task, error):
    """End a task that has started with `error`, and skip what depends on it."""
    if not task.resolved:
        detach_own_frames(error)
        if isinstance(error, StopIteration):  # cannot pass through a coroutine
            stop, error = error, RuntimeError(f"{describe(task)} raised StopIteration")
            error.__cause__ = stop
        if not task.group.internal:
            add_note(error, f"raised by {describe(task)}")
        task.group.failed += 1
        failure = Failure(error, describe(task), seen=isinstance(error, TaskCancelled))
        propagate_failure([task], failure, None)
    if task.state == STARTED and not task.has_job and issued_predecessors(task):
        # It never reached its device, so it keeps its place until the work before it has ended.
        set_state(task, HELD)
        task.cursor = 0
        ready.append(task)
    else:
        settle(task)


def fail_with(TaskState task not None, Failure failure not None, error):
    """End a started task with another's exception, so that seeing one is seeing both."""
    propagate_failure([task], failure, error)
    task.group.unseen.pop(failure, None)  # it is for the failed task's group to report
    settle(task)


def skip_started(TaskState task not None, Failure failure not None):
    """End a started task whose first step was skipped, as if the task itself had been."""
    end_early([], [task], failure, skipped_error(task, failure))


cdef propagate_failure(list tasks, Failure failure, error):
    """Give unresolved tasks `failure` as their outcome, and skip what depends on them."""
    cdef TaskState task, earlier
    for task in tasks:
        task.blocking_failure = failure
        resolve_badly(task, failure, failure.error if error is None else error)
    failure.propagated_at = submission_count
    cdef list stack = list(tasks)
    while stack:
        earlier = stack.pop()
        for task in as_tuple(earlier.followers):
            if is_stopped_by(failure, task, earlier):
                skip(task, failure)
                stack.append(task)


cdef bint is_stopped_by(Failure failure, TaskState task, TaskState earlier) except -1:
    if task.state == SUSPENDED or task.state == SETTLED or task.operation.runs_after_failure:
        return False
    cdef Failure blocking = task.blocking_failure
    if blocking is None:
        return True
    # Another failure has stopped the task already. If the program has seen that one, it may have
    # submitted new work behind the task, which this failure must still reach.
    if not blocking.seen or blocking is failure:
        return False
    if failure.seen and blocking.propagated_at == submission_count:
        return False
    return earlier in as_tuple(task.predecessors)


cdef skip(TaskState task, Failure failure):
    """Stop a task that has not started, because it depends on `failure`."""
    task.blocking_failure = failure
    if task.resolved or task.flags & ESSENTIAL:
        if not failure.seen:
            task.group.add(failure, skipped_error(task, failure))
    else:
        resolve_badly(task, failure, skipped_error(task, failure))


cdef skipped_error(TaskState task, Failure failure):
    fault = None if task.executor is None else task.executor.fault()
    if fault is not None:
        return fault
    error = DependencyError(
        f"{describe(task)} was skipped, because {failure.culprit} raised "
        f"{type(failure.error).__name__}; see the cause above"
    )
    error.__cause__ = failure.error
    return error


cdef resolve_badly(TaskState task, Failure failure, error):
    task.failure, task.value = failure, error
    task.group.add(failure, error)
    resolve(task)
    if task.state == HELD:
        # It keeps its place in the order, but no longer waits for its `after=`.
        task.predecessors, task.cursor = as_tuple(task.predecessors)[:task.ordered], 0
        ready.append(task)
        task.operation.ended_early(task)
    elif task.has_job and task.job.is_program and not (<Run>task.callback).only_sends:
        (<Run>task.callback).stop()
        task.operation.ended_early(task)
    # What is sure never to run lets go of its arrays now, as its turn may be far off.
    if not task.has_started or (isinstance(task.operation, Work) and withdraw_job(task)):
        if task.group.listener is not None:
            task.group.listener.ended_early(task)
        release_issued(task)
        release_arguments(task)
    if task.has_job and task.flags & BEHIND_PEER:
        stop_waiting_for_peers(task)


cdef stop_waiting_for_peers(TaskState task):
    """A job that was withdrawn stays in the workers' graph until the jobs before it end. If its
    `after=` is a receive whose message never comes, its queue could then never be closed."""
    cdef TaskState earlier
    for earlier in as_tuple(task.predecessors)[task.ordered:]:
        if earlier.has_job and earlier.flags & BEHIND_PEER:
            aa_stop_following(&task.job, &earlier.job)


cdef bint withdraw_job(TaskState task) noexcept:
    """A worker can skip a job that it has not begun. A stream cannot: its jobs are essential."""
    return task.state == ISSUED and aa_withdraw(&task.job)


def withdraw(tasks, reason, *, bint abandon=False):
    """Cancel those of `tasks` that have not started or can be taken back, and give their number.

    With `abandon`, also give up those that are waiting for a peer.
    """
    cdef list in_place = [], at_once = []
    cdef TaskState task
    # Latest first, or a worker would skip the later ones before they could be withdrawn.
    for task in reversed(checked_tasks(tuple(tasks))):
        outcome = PARTLY if task.state == HELD else task.operation.withdraw(task, reason, abandon)
        if task.resolved or task.flags & (ESSENTIAL | RECORDED):
            continue
        if outcome == WHOLLY:
            at_once.append(task)
        elif outcome == PARTLY or withdraw_job(task):
            in_place.append(task)
    if in_place or at_once:
        failure = Failure(TaskCancelled(reason), "an earlier task", seen=True)
        end_early(in_place, at_once, failure, None)
    return len(in_place) + len(at_once)


cdef end_early(list in_place, list at_once, Failure failure, error):
    """Resolve tasks with `failure`. Those `in_place` settle in their turn, the others now."""
    cdef TaskState task
    propagate_failure(in_place + at_once, failure, error)
    for task in at_once:
        task.operation.ended_early(task)
        if task.state == SUSPENDED and task_at(task.predecessors, 0).executor is not None:
            # Its step may be running on its arrays, so it keeps its place until that has settled.
            set_state(task, HELD)
            task.ordered, task.cursor = 1, 0
            ready.append(task)
        else:
            settle(task)


cdef disown_tasks():
    """Fail the parent's unfinished tasks without telling their operations, which stay with it."""
    global ended_jobs
    cdef Group group
    cdef TaskState task
    failure = Failure(inherited("the task"), "a task of the parent process", seen=True)
    for group in busy_groups:
        for task in group.unfinished:
            if not task.resolved and not group.internal:
                task.failure = task.blocking_failure = failure
                task.value = failure.error
            task.resolved, task.state, task.has_job = True, SETTLED, False
            task.previous = task.next = None
        group.first = group.last = group.latest_drain = None
        group.pending = group.held = 0
    busy_groups.clear()
    bound_tasks.clear()
    ready.clear()
    ended_jobs = NULL


# ---- waiters ----

def add_waiter(TaskState task not None, wake):
    """Have `wake` called, on any thread, when the task is resolved. False if it is already."""
    with lock:
        if task.resolved:
            return False
        if task.waiters is None:
            task.waiters = {}
        task.waiters[wake] = None
        notify_on_completion(task)
        return True


def remove_waiter(TaskState task not None, wake, *, bint cancelled):
    with lock:
        if task.waiters:
            del task.waiters[wake]
            if cancelled and not is_needed(task):
                task.operation.lost_last_waiter(task)


cpdef bint is_needed(TaskState task, apart_from=()) except -1:
    """Whether the task has a waiter or a dependant."""
    cdef TaskState later
    cdef Py_ssize_t k
    for k in range(count_of(task.followers)):
        later = task_at(task.followers, k)
        if not later.resolved and later not in apart_from:
            return True
    return bool(task.waiters)


cpdef bint is_done(TaskState task) except -1:
    """Whether the task is resolved, which observers take the program to know from now on."""
    if not task.resolved:
        check_real(task)
        progress()
    if task.resolved:
        finish_releasing()
    if observer_list and task.resolved:
        for observer in tuple(observer_list):
            observer.found_done(task)
    return task.resolved


cpdef exception_of(TaskState task):
    """The exception of a task that has ended, which is then seen."""
    if not is_done(task):
        raise InvalidStateError(f"{describe(task)} has not ended; await it first")
    if task.failure is None:
        return None
    with lock:
        task.failure.see()
    return task.value


def result_of(TaskState task not None):
    """Give the result of a task that has ended, or raise its exception."""
    error = exception_of(task)
    if error is None:
        return task.value
    # Each waiter's traceback starts from the task's, not from the previous waiter's.
    raise error.with_traceback(task.failure.traceback if error is task.failure.error else None)
