# A Scheduler's unfinished tasks: their order, their executors, and forgetting them.


@cython.final
cdef class Schedule:
    """Gives a Scheduler's tasks their predecessors, and listens to its group.

    `marker` is the work of a task that stands for a crowd of others. Needs the graph's lock.
    """

    cdef object pool, marker, joins
    cdef bint has_several_executors
    cdef ByConflict order
    cdef Results results
    #: Settled tasks that still stop later work, by the failure that has not been seen.
    cdef dict stopped
    #: A failed or withdrawn task stays in the order after it has let go of its arrays. A new array
    #: may then get their addresses, and must not be stopped by that task. So for each such task:
    #: its regions, and weak references to the owners of that memory.
    cdef dict owners

    def __init__(self, pool, marker, bint infer):
        self.pool, self.marker, self.stopped, self.owners = pool, marker, {}, {}
        self.order, self.has_several_executors = ByConflict(infer, self.join), pool.has_several
        self.results = Results(self.order.conflicts)

    def place(self, task, tuple after):
        """Give a new task its executor and its place in the order, and give what it follows."""
        facts = info(task)
        operation = facts.operation
        cdef bint is_essential = facts.is_essential
        cdef bint matters = self.order.infer or is_essential or self.order.conflicts.uses
        cdef dict footprint = footprint_of(operation) if matters else {}
        if self.order.infer:
            self.results.await_arguments(task, operation)
        if self.owners:
            self.forget_freed_memory(footprint)
        cdef tuple earlier = self.order.earlier(operation, footprint)
        if self.has_several_executors:
            assign(task, self.pool.executor_for(task, earlier + after, facts.priority))
        if not facts.is_detached:
            self.order.add(task, operation, footprint, is_essential)
        return earlier

    def join(self, list earlier):
        if self.joins is None:
            self.joins = Group("no queue", internal=True)
            self.joins.listener = self
        task = new_task(self.marker, self.joins, None, "join")
        assign(task, self.pool.executor_for(task, earlier, 0))
        submit(task, tuple(earlier), ())
        return task

    def ended_early(self, task):
        reads, writes = info(task).operation.accesses()
        self.owners.setdefault(task, [(region_of(a), owner_of(a)) for a in (*reads, *writes)])

    def settled(self, task):
        if self.has_several_executors:
            self.pool.retire(task)
        facts = info(task)
        if self.order.infer and facts.operation is not None and facts.operation.holders():
            self.results.pass_on(task, facts.operation)
        failure = facts.blocking_failure
        if failure is None or failure.seen:
            self.forget(task)
        else:
            self.stopped.setdefault(failure, []).append(task)
            self.ended_early(task)

    def failure_seen(self, failure):
        for task in self.stopped.pop(failure, ()):
            self.forget(task)

    def close(self):
        self.pool.close()
        self.order, self.joins, self.results = ByConflict(), None, None
        self.stopped.clear()
        self.owners.clear()

    cdef forget(self, task):
        self.order.forget(task)
        if self.owners:
            self.owners.pop(task, None)

    cdef forget_freed_memory(self, dict footprint):
        for task in self.order.conflicts.earlier(footprint):
            freed = {region for region, owner in self.owners.get(task, ()) if owner() is None}
            if freed and not self.is_used_before(task, freed):
                self.order.conflicts.forget(task, freed)

    cdef bint is_used_before(self, task, regions) except -1:
        """Whether an earlier task still has that memory, though its owner seems to be gone.

        The owner of `tensor[0]` is only that view. If a task on it is withdrawn while an earlier
        one is writing the same row, that task is all that keeps later work behind the writer.
        """
        layouts = [Layout(region) for region in regions if 0 not in region[1]]
        stack, visited = [task], set()
        while stack:
            for earlier in info(stack.pop()).ordered_after:
                if earlier in visited:
                    continue
                visited.add(earlier)
                facts = info(earlier)
                if earlier in self.owners:
                    if any_overlap(layouts, [region for region, _ in self.owners[earlier]]):
                        stack.append(earlier)
                elif facts.group is self.joins:
                    stack.append(earlier)
                elif any_overlap(layouts, footprint_of(facts.operation)):
                    return True
        return False


cdef bint any_overlap(list layouts, regions) except -1:
    others = [Layout(region) for region in regions if 0 not in region[1]]
    return any([layout.overlaps(other) for layout in layouts for other in others])
