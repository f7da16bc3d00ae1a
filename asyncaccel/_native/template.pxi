# Device work: a template, which says how to do a kind of call, and the words of one such call.
#
# A call's *words* are its 64-bit arguments. The first is always the count: of a kernel's indices,
# of the elements to copy or fill, or of a graph's passes. binder.pxi says what follows it.


@cython.final
cdef class Scratch:
    """Memory that each run of a template needs to itself, and the word that gets its address.

    If there is a list of `spares`, arrays come from there and go back when their work is over.
    """

    cdef int word
    cdef object allocate
    cdef list spares

    def __init__(self, int word, allocate, list spares=None):
        self.word, self.allocate, self.spares = word, allocate, spares


cdef enum:
    MAX_SPARE_SCRATCH = 256

# A kernel that fails fills in a *failure record*; `_kernel/failures.py` has its fields.
cpdef enum:
    RECORD_WORDS = 16
    #: When several CPU threads fail at once, this word links the records of all but the first,
    #: for Python to free. In a CUDA graph, it says which node failed.
    RECORD_NODE = 2


@cython.final
cdef class Conversion:
    """Turns the packed scalar at word `source` into the `target` type that a CUDA C kernel has."""

    cdef int source, word
    cdef cnp.dtype given, target
    cdef object what

    def __init__(self, int source, cnp.dtype given, int word, cnp.dtype target, what):
        self.source, self.given, self.word, self.target = source, given, word, target
        self.what = what

    cdef apply(self, int64_t *words):
        value = scalar_at(words + self.source, self.given, NULL)
        if self.target.kind not in b"fc":
            value = int(value)  # NumPy checks the range only of Python's ints
        try:
            store_scalar(self.target, words + self.word, value)
        except OverflowError:
            raise ValueError(f"{self.what} is {self.target}, which cannot hold {value}") from None


@cython.final
cdef class Template:
    """What all calls with one signature have in common. A backend's `lower_` methods make it.

    Args:
        label: The default name of its tasks.
        commands: What a device runs, in order; on the CPU at most one.
        written: Says for each array of a call whether it may be written. It may be a function that
            gives this, if that is slow to find out and only a Scheduler needs it.
        constants: Words that are the same in every call, as (position, bytes).
        conversions, scratch: Fill in further words.
        decode: Takes the first scratch array after a run, and gives its result.
        reduction: The layout of the totals in its scratch, if other ranks are to add to them.
        explain: For GPU work that may fail: gives the exception for the words of a failure record.
            The record is then its last scratch array, and the word after that one's is the node's.
        max_count: A call with a larger count needs lowering again.
        build, prerequisites: For a template whose code is still being compiled, instead of all but
            the label and `written`. Once they have ended, `build` gives the real one or raises.
    """

    cdef readonly object label, reduction, explain
    cdef readonly tuple commands, prerequisites
    cdef tuple constants, conversions, scratch
    cdef object written, decode, build
    cdef Template built
    cdef int word_count, calls
    cdef int64_t max_count
    cdef bint is_copy, is_fence, is_cancellable, is_capturable, is_reusable

    def __init__(
        self,
        label,
        commands=(),
        written=(),
        *,
        constants=(),
        conversions=(),
        scratch=(),
        decode=None,
        reduction=None,
        explain=None,
        int64_t max_count=INT64_MAX,
        build=None,
        tuple prerequisites=(),
        bint is_copy=False,
        bint is_fence=False,
        bint is_cancellable=True,
        bint is_capturable=True,
        bint is_reusable=True,
    ):
        self.label, self.commands, self.written = label, tuple(commands), written
        self.reduction = reduction
        self.constants, self.conversions = tuple(constants), tuple(conversions)
        self.scratch, self.decode, self.explain = tuple(scratch), decode, explain
        self.build, self.prerequisites, self.max_count = build, prerequisites, max_count
        self.is_copy, self.is_fence, self.is_cancellable = is_copy, is_fence, is_cancellable
        self.is_capturable, self.is_reusable = is_capturable, is_reusable
        cdef int word_count = 0
        for position, words in self.constants:
            word_count = max(word_count, position + (len(words) + 7) // 8)
        for each in self.scratch:
            word_count = max(word_count, (<Scratch?>each).word + 1 + (explain is not None))
        for each in self.conversions:
            word_count = max(word_count, (<Conversion?>each).word + 2)
        for command in self.commands:
            self.calls += (<Command?>command).calls
        self.word_count = word_count

    cdef bint is_outdated(self) noexcept:
        """Whether it stands in for code that has been compiled since, or has failed to."""
        if self.build is None:
            return False
        for task in self.prerequisites:
            if not (<TaskState>task).resolved:
                return False
        return True


cdef class Command:
    """One thing for a device to do. cpu.pxi and cuda.pxi have the kinds."""

    #: How many driver calls it makes. A stream takes only so many before a launch blocks.
    cdef int calls

    cdef bint can_fail(self, const int64_t *words) noexcept:
        """Whether a run with these words may fill in a failure record."""
        return False


@cython.no_gc
cdef class Work(Operation):
    """A template, the words of one call, and the arrays that the words point into.

    A backlog may have millions, so the cycle collector does not track them. NumPy's own arrays
    cannot form a cycle with one; for other arrays there is `CollectableWork`.
    """

    cdef readonly Template template
    #: One block: references to the arrays, and then the words.
    cdef PyObject **arrays
    #: What its task gives, if that is one of the caller's objects.
    cdef object out
    cdef list scratch
    cdef int32_t word_count
    cdef short array_count
    cdef uint8_t is_prepared
    #: Whether an array is another library's or another device's, which submitting has to heed.
    cdef uint8_t has_foreign_arrays

    on_device = True

    def __init__(self, Template template not None, int64_t count=1, arrays=()):
        """For work whose only word is its count."""
        self.bind(template, list(arrays), &count, 1)

    cdef bind(self, Template template, list arrays, const int64_t *words, int word_count):
        self.template, self.word_count = template, max(word_count, template.word_count)
        self.arrays = <PyObject **>PyMem_Malloc(8 * (len(arrays) + self.word_count))
        if self.arrays == NULL:
            raise MemoryError
        for array in arrays:
            Py_INCREF(array)
            self.arrays[self.array_count] = <PyObject *>array
            self.array_count += 1
        memcpy(words_of(self), words, 8 * word_count)
        self.fill_in_words()

    cdef fill_in_words(self):
        cdef bytes constant
        for position, constant in self.template.constants:
            memcpy(words_of(self) + <int>position, <char *>constant, len(constant))
        for conversion in self.template.conversions:
            (<Conversion>conversion).apply(words_of(self))

    cdef prepare(self):
        """Do what had to wait for the compile, and allocate; after this it can be enqueued."""
        if self.is_prepared:
            return
        if self.template.build is not None:
            self.take_built_template()
        cdef Scratch each
        cdef list arrays
        if self.template.scratch:
            arrays = []
            for each in self.template.scratch:
                array = each.spares.pop() if each.spares else each.allocate()
                words_of(self)[each.word] = pointer_of(array)
                arrays.append(array)
            self.scratch = arrays
        self.is_prepared = True

    cdef take_built_template(self):
        cdef Template pending = self.template
        if pending.built is None:
            pending.built = pending.build()
        cdef int word_count = max(self.word_count, pending.built.word_count)
        cdef void *block = PyMem_Realloc(self.arrays, 8 * (self.array_count + word_count))
        if block == NULL:
            raise MemoryError
        self.arrays, self.word_count, self.template = <PyObject **>block, word_count, pending.built
        try:
            self.fill_in_words()
        except BaseException:
            self.template = pending  # a replay may try it again
            raise

    def __dealloc__(self):
        cdef int k
        cdef list spares
        if self.scratch is not None and self.template is not None:
            for k in range(len(self.template.scratch or ())):
                spares, array = (<Scratch>self.template.scratch[k]).spares, self.scratch[k]
                if spares is not None and len(spares) < MAX_SPARE_SCRATCH:
                    spares.append(array)
        for k in range(self.array_count):
            Py_DECREF(<object>self.arrays[k])
        PyMem_Free(self.arrays)

    cpdef result(self):
        """What its task gives, once it has run."""
        value = None if self.template.decode is None else self.template.decode(self.scratch[0])
        return value if self.out is None else self.out

    cdef exception(self, int64_t code):
        """What it means that its routine has failed with `code`."""
        return (<CpuCommand>self.template.commands[0]).routine.exception(self.label, code)

    cdef int64_t *failure_record(self) noexcept:
        """That of prepared GPU work, if it has one."""
        if self.template.explain is None:
            return NULL
        return <int64_t *>words_of(self)[(<Scratch>self.template.scratch[-1]).word]

    def can_fail(self):
        """Whether this call of a GPU's kernel can raise. It must be prepared."""
        for command in self.template.commands:
            if (<Command>command).can_fail(words_of(self)):
                return True
        return False

    def enqueue(self, uint64_t stream, uint64_t record=0, int64_t node=0):
        """Put it on a stream without a task or an event. Its GPU's context must be current.

        A node of a graph reports its failure to the graph's `record`.
        """
        self.prepare()
        cdef bytearray copy = bytearray((<char *>words_of(self))[:8 * self.word_count])
        cdef int64_t *words = <int64_t *><char *>copy
        if record and self.template.explain is not None:
            word = (<Scratch>self.template.scratch[-1]).word
            words[word], words[word + 1] = record, node
        enqueue_commands(self.template, words, <void *>stream)

    def as_work(self):
        self.prepare()
        return self if self.template.is_capturable else None

    def start(self, TaskState task not None):
        task.executor.issue(task, self, None, True)

    def accesses(self):
        cdef Template template = self.template
        cdef int k
        written = template.written
        if type(written) is not tuple:
            written = tuple(written())
            if template.build is None:  # during a compile the answer may be provisional
                template.written = written
        return split_operands([<object>self.arrays[k] for k in range(self.array_count)], written)

    def result_arrays(self):
        if isinstance(self.out, tuple):
            return self.out
        return () if self.out is None else (self.out,)

    def operands(self):
        cdef int k
        arrays = [<object>self.arrays[k] for k in range(self.array_count)]
        return [(<Declared>each).array if type(each) is Declared else each for each in arrays]

    @property
    def label(self):
        return self.template.label

    @property
    def count(self):
        return words_of(self)[0]

    @property
    def prerequisites(self):
        return self.template.prerequisites

    @property
    def calls(self):
        """How many driver calls it makes on its stream."""
        return self.template.calls

    @property
    def is_copy(self):
        return self.template.is_copy

    @property
    def cancellable(self):
        return self.template.is_cancellable

    @property
    def follows_all(self):
        return self.template.is_fence

    @property
    def precedes_all(self):
        return self.template.is_fence


@cython.final
@cython.no_gc_clear
cdef class CollectableWork(Work):
    """Work on arrays that may lead back to it, as a wrapper does that stores its own recording."""

    #: Cython gives a class the collector's header only if it has a field for an object.
    cdef object unused


cdef int visit_arrays(PyObject *work, visitproc visit, void *argument) noexcept:
    cdef int k, stop = 0
    if (<Work>work).out is not None:
        stop = visit(<PyObject *>(<Work>work).out, argument)
    for k in range((<Work>work).array_count):
        stop = stop or visit((<Work>work).arrays[k], argument)
    return stop


(<PyTypeObject *>CollectableWork).tp_traverse = <traverseproc>visit_arrays


cdef inline Work new_work(list arrays):
    for array in arrays:
        if PyObject_IS_GC(array):
            return CollectableWork.__new__(CollectableWork)
    return Work.__new__(Work)


cdef inline int64_t *words_of(Work work) noexcept:
    return <int64_t *>(work.arrays + work.array_count)
