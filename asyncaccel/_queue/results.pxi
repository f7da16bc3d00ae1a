# Ordering the functions that get arrays as the results of other tasks, or from earlier functions.


@cython.final
cdef class Results:
    """Two functions that are given one unfinished Task may both write the array that it will make.

    The search at their submission cannot find that array. So it counts from the moment it is there,
    which is before either function can start.
    """

    cdef Conflicts conflicts
    #: For each unfinished task: what ends just after it, and the tasks that take its result.
    cdef dict awaited

    def __init__(self, Conflicts conflicts):
        self.conflicts, self.awaited = conflicts, {}

    cdef await_arguments(self, task, operation):
        for source in operation.task_arguments():
            if not info(source).is_resolved:
                if source not in self.awaited:
                    self.awaited[source] = checkpoint((source,), partial(self.arrive, source)), []
                arrival, takers = self.awaited[source]
                takers.append(task)
                operation.prerequisites += (arrival,)

    def arrive(self, source):
        takers = self.awaited.pop(source)[1]
        cdef dict regions = footprint_of_result(source)
        for task in takers if regions else ():
            facts = info(task)
            if facts.is_resolved:
                continue
            rivals = [each for each in self.conflicts.earlier(regions) if each is not task]
            # If a later task uses that memory, the function gave back an array that the program
            # had already. That task may be running, so it is too late to put this one before it.
            if all([info(each).serial < facts.serial for each in rivals]):
                follow(task, tuple([each for each in rivals if not info(each).blocking_failure]))
                if not facts.is_detached:
                    self.conflicts.add(task, regions)

    cdef pass_on(self, task, operation):
        """After `self.u = new`, the pending functions of that object will use the new array."""
        pending = self.conflicts.earlier(footprint((), operation.holders()))
        heirs = [each for each in pending if each is not task and not info(each).is_resolved]
        for array in operation.new_arrays() if heirs else ():
            regions = footprint((), (array,))
            if not self.conflicts.earlier(regions):  # as after a swap, where tasks use it already
                for heir in heirs:
                    self.conflicts.add(heir, regions)


cdef dict footprint_of_result(task):
    facts = info(task)
    if facts.failure is not None:
        return {}
    reach = reach_of(None, (facts.value,))
    return footprint(reach.reads, reach.writes)
