# From a call to a `Work`: pack its arguments into words and a signature, and find the template for
# that signature. On a miss the backend checks the call and lowers it, in Python. Whatever such a
# check depends on must be in the key, since a later call with that key is not checked again.
#
# The words of a launch: the count; for a reduction, where its result goes; the extent; the
# arguments; and what the kernel captures. A scalar takes its bytes, padded to whole words, and an
# array its pointer, shape and strides. Those of a copy or a fill: the count; the pointers dst, src,
# dst_rows and src_rows; one word for the template's use; and the item to fill with.

cdef enum:
    #: CUDA passes at most 4 KiB to a kernel, and one limit keeps programs portable.
    MAX_ARGUMENT_WORDS = 512
    MAX_WORDS = 2 * MAX_ARGUMENT_WORDS
    #: A table of templates starts again at this size, as shapes and options may never repeat.
    MAX_TEMPLATES = 1024

cpdef enum:
    DST_WORD = 1
    SRC_WORD = 2
    LAYOUT_WORD = 5
    ITEM_WORD = 6

#: Leaves the generated loops room to step past the end without overflow.
cdef int64_t EXTENT_LIMIT = (<int64_t>1) << 62
INDEX_LIMIT = EXTENT_LIMIT


class TaskArgument(TypeError):
    """An argument is a Task, so the call can be bound only once that has its result."""


cdef str TASK_ARGUMENT = "this call cannot take a Task for an array; await it, and pass its result"
cdef str UNWRITTEN_ARRAY = "the kernel captures a host array that a task has yet to write; await it"


cdef struct Words:
    int count, limit
    int64_t at[MAX_WORDS]


cdef inline add_bytes(Words *words, const void *data, Py_ssize_t size):
    cdef Py_ssize_t count = (size + 7) // 8
    if words.count + count > words.limit:
        raise ValueError(
            f"a kernel's arguments may take {8 * MAX_ARGUMENT_WORDS} bytes at most; "
            "put scalars into an array"
        )
    if count:
        words.at[words.count + count - 1] = 0
        memcpy(words.at + words.count, data, size)
        words.count += count


cdef inline add_word(Words *words, int64_t word):
    add_bytes(words, &word, 8)


@cython.final
@cython.freelist(4)
cdef class Packer:
    """A scalar adds its type to the signature, a tuple its type, length and items, and an array
    its dtype, ndim and flags. `_kernel/signature.py` reads that back."""

    cdef Words *words
    cdef list signature, arrays
    #: The device that is to read the arrays; None for the host.
    cdef Binder device
    #: A kernel that is not ours, which takes records and all of uint64 too.
    cdef object native_kernel
    cdef bint has_foreign_arrays
    #: If set, it gets the size of each axis of the extent.
    cdef list sizes

    cdef add(self, value):
        cdef double[2] parts
        if cnp.PyArray_CheckExact(value) and self.device is None:
            self.add_host_array(<cnp.ndarray>value)
        elif type(value) is float:
            parts[0] = value
            self.signature.append(float)
            add_bytes(self.words, parts, 8)
        elif isinstance(value, int):
            self.add_int(value)
        elif isinstance(value, tuple):
            self.signature.append(type(value))
            self.signature.append(PyTuple_GET_SIZE(value))
            for item in tuple.__iter__(value):
                self.add(item)
        elif value is None:
            self.signature.append(type(None))
        elif isinstance(value, cnp.generic):
            self.add_numpy_scalar(value)
        elif isinstance(value, float):
            self.add(float(value))
        elif isinstance(value, complex):
            parts[0], parts[1] = value.real, value.imag
            self.signature.append(complex)
            add_bytes(self.words, parts, 16)
        elif type(value) is Declared:
            declared = <Declared>value
            self.add(declared.array)
            self.arrays[-1] = Declared(self.arrays[-1], declared.parts, declared.writes)
        else:
            self.add_array(value)

    cdef inline add_int64(self, int64_t word):
        self.signature.append(int)
        add_word(self.words, word)

    cdef add_int(self, value):
        cdef int overflow
        cdef int64_t word = PyLong_AsLongLongAndOverflow(value, &overflow)
        if not overflow:
            self.signature.append(bool if type(value) is bool else int)
            add_word(self.words, word)
        elif self.native_kernel is not None and 0 < value < 2**64:
            self.add(np.uint64(value))
        elif self.native_kernel is not None and not hasattr(self.native_kernel, "py_func"):
            self.add(float(value))  # CUDA C says what each parameter is, so only a float takes it
        else:
            raise ValueError(
                f"the argument {value!r} does not fit in an int64; pass a float or a numpy.uint64"
            )

    cdef add_numpy_scalar(self, value):
        cdef long double[2] item
        cdef bytes record
        cdef cnp.dtype dtype = value.dtype
        if dtype.kind in b"biufc":
            load_scalar(value, item)
            self.signature.append(type(value))
            add_bytes(self.words, item, dtype.itemsize)
        elif self.native_kernel is not None:
            record = value.tobytes()
            self.signature += np.void, dtype
            add_bytes(self.words, <char *>record, len(record))
        else:
            refuse_argument(value)

    cdef inline add_host_array(self, cnp.ndarray array):
        self.signature.append(array.descr)
        self.signature.append(array.ndim)
        self.signature.append(one_layout(flags_of(array)))
        add_word(self.words, <uintptr_t>array.data)
        add_bytes(self.words, array.shape, 8 * array.ndim)
        add_bytes(self.words, array.strides, 8 * array.ndim)
        self.arrays.append(array)

    cdef add_array(self, value):
        if reader_of(value) is None and not cnp.PyArray_Check(value):
            if not is_foreign_array(value):
                refuse_argument(value)
        cdef ArrayRef array = array_ref(value)
        if self.device is None and array.device is not None:
            raise TypeError(
                f"an array of shape {array.shape} is on {array.device.device} and the queue on "
                "the CPU; use a queue of that GPU, or fetch the array with to_host"
            )
        if self.device is not None and (array.device is not self.device or array.flags & UNALIGNED):
            array = self.device.for_kernel(array, self.native_kernel)
        self.has_foreign_arrays |= array.flags & UNPOOLED != 0
        self.signature.append(array.dtype)
        self.signature.append(len(array.shape))
        # A GPU's misaligned array was refused, or else only its unused strides are odd.
        flags = SIGNATURE_FLAGS if array.device is None else SIGNATURE_FLAGS & ~UNALIGNED
        self.signature.append(one_layout(array.flags & flags))
        add_word(self.words, array.pointer)
        for number in array.shape:
            add_word(self.words, number)
        for number in array.strides:
            add_word(self.words, number)
        self.arrays.append(array.owner)

    cdef list add_captured(self, kernel, list values):
        """Gives the uploads that have yet to end, if there are any."""
        cdef list uploads = None
        cdef HostCopy copy
        self.words.limit = MAX_WORDS
        try:
            for value in values:
                if type(value) is not HostCopy:
                    self.add(value)
                    continue
                copy = value
                self.add_array(copy.array)
                self.signature[-1] |= READ_ONLY  # what it wrote would be lost
                if copy.upload.value is None:
                    uploads = [*(uploads or ()), copy.upload]
        except (TypeError, ValueError) as error:
            error.add_note(f"That is a global or a closure value of kernel {kernel.name!r}.")
            raise
        return uploads

    cdef int64_t add_extent(self, extent) except -1:
        """An axis is packed as `(start, size)` or `(start, size, step)`. Gives the count."""
        if not isinstance(extent, tuple):
            return self.add_axis(extent)
        if not extent:
            raise ValueError(
                "an extent needs at least one axis, not (); use 1 to run a kernel once"
            )
        self.signature.append(tuple)
        self.signature.append(len(extent))
        count = 1
        for axis in extent:
            count *= self.add_axis(axis)
        if count >= INDEX_LIMIT:
            raise ValueError(f"the extent {extent} has {count} indices; the limit is 2**62")
        return count

    cdef int64_t add_axis(self, axis) except -1:
        cdef int64_t start = 0, stop, step = 1, size
        if type(axis) is slice:
            if axis.start is None or axis.stop is None or axis.start < 0 or axis.stop < 0:
                raise ValueError(
                    f"the extent {axis} needs both bounds, and neither negative, because there is "
                    "no length to count from; write slice(1, n - 1), or use a range"
                )
        if type(axis) is slice or type(axis) is range:
            start, stop = bounded_index(axis.start), bounded_index(axis.stop)
            step = 1 if axis.step is None else bounded_index(axis.step)
        else:
            stop = size_of_axis(axis)
        if not step:
            raise ValueError(f"the extent {axis} has a step of 0")
        if max(llabs(start), llabs(stop) - 1, llabs(step)) >= EXTENT_LIMIT:
            raise ValueError(f"the extent {axis} is too large; indices must stay below 2**62")
        size = max(0, (stop - start - (1 if step > 0 else -1)) // step + 1)
        if size >= EXTENT_LIMIT:
            raise ValueError(f"the extent {axis} is too large; its size must stay below 2**62")
        self.signature.append(tuple)
        self.signature.append(2 if step == 1 else 3)
        self.add_int64(start)
        self.add_int64(size)
        if step != 1:
            self.add_int64(step)
        if self.sizes is not None:
            self.sizes.append(size)
        return size

    cdef list add_outs(self, out):
        """The arrays of work along an axis, after room for the backend's `Split`."""
        cdef list outs = []
        for each in out if isinstance(out, tuple) else (out,):
            if isinstance(each, TaskState):
                raise TaskArgument(TASK_ARGUMENT)
            outs.append(array_ref(each, "out="))
        self.add(((0, 0, 0), tuple([(<ArrayRef>each).owner for each in outs])))
        self.sizes = []
        return outs

    cdef add_option(self, option):
        """With its type, since `block=32.0` equals `block=32` and is a mistake."""
        if type(option) is tuple:
            self.signature.append(len(option))
            for item in <tuple>option:
                self.add_option(item)
        else:
            self.signature.append(option)
            if option is not None:
                self.signature.append(type(option))


cdef inline int one_layout(int flags) noexcept:
    """Shape (1, n) is contiguous in both orders, and is to share its code with shape (2, n)."""
    return flags & ~F_CONTIGUOUS if flags & C_CONTIGUOUS else flags


cdef inline Packer new_packer(Words *words, Binder device):
    cdef Packer packer = Packer.__new__(Packer)
    words.count, words.limit = 0, MAX_ARGUMENT_WORDS
    packer.words, packer.device, packer.arrays = words, device, []
    packer.signature = PyList_New(32)  # room for most: growing it costs a tenth of a call
    Py_SET_SIZE(packer.signature, 0)
    return packer


cdef refuse_argument(value):
    if isinstance(value, TaskState):
        raise TaskArgument(TASK_ARGUMENT)
    raise TypeError(
        f"a kernel takes numbers, arrays and tuples of those, not {type(value).__name__}; "
        "make a list into a tuple or an array"
    )


cdef int64_t bounded_index(number) except? -1:
    """What is far past the limit becomes just past it, which the caller refuses."""
    cdef int overflow
    cdef int64_t index = PyLong_AsLongLongAndOverflow(number, &overflow)
    return EXTENT_LIMIT + 1 if overflow else max(-EXTENT_LIMIT - 1, min(index, EXTENT_LIMIT + 1))


cdef int64_t size_of_axis(axis) except -1:
    try:
        size = PyNumber_Index(axis)
    except TypeError:
        hint = (
            "for an array, pass its size or shape, or aa.Indices(ids) to run over its values"
            if hasattr(axis, "__len__")
            else "the extent comes right after the kernel"
        )
        raise TypeError(
            "an extent is an int, a range, a slice, a tuple of those, aa.Indices or aa.Faces, "
            f"not {type(axis).__name__}; {hint}"
        ) from None
    if size < 0:
        raise ValueError(f"an extent cannot be negative, but got {size}; 0 runs nothing")
    return bounded_index(size)


def pack(tuple values not None, Binder device=None):
    """The signature and the words of some arguments, for a kernel on `device` or on the host."""
    cdef Words words
    cdef Packer packer = new_packer(&words, device)
    for value in values:
        packer.add(value)
    return tuple(packer.signature), (<char *>words.at)[:8 * words.count]


@cython.final
cdef class LaunchConfig:
    """A launch or a reduction, as `lower_launch` gets it. A template must not keep it."""

    cdef readonly object kernel, extent, block, grain, shared_bytes
    #: The arguments as given, and the arrays among them as they were adopted.
    cdef readonly object args, arrays
    #: The signature of the arguments, and that of the destination and the extent before them.
    cdef readonly tuple signature, hidden_params
    #: For our own kernels: what they capture, and its slots' values with their signature.
    cdef readonly Captures captures
    cdef readonly list captured
    cdef readonly tuple captured_signature
    #: Those of captured host arrays that the launch must wait for.
    cdef readonly list uploads
    #: For a reduction: its ops, the ArrayRefs in its `out`, and whether other ranks add to it.
    cdef readonly object ops, outs
    #: `out` as it was given.
    cdef readonly object result
    cdef readonly bint is_partial
    #: For work `along` an axis: the template serves all sizes up to 2 to the power of these.
    cdef readonly object along, size_bits
    cdef readonly int64_t count
    #: Where the extent's words start, and how many the call has.
    cdef readonly int extent_word, word_count
    cdef readonly Executor executor


cdef class Binder:
    """The part of a backend that every call goes through.

    Its methods give an operation: a `Work`, or whatever else the backend lowers the call to.
    A subclass supplies the `lower_` methods, which make a template where there is none yet.
    """

    cdef object kernel_type, listed_extent_type
    cdef Binder packs_for
    #: Those of copies, fills and kernels that are not ours. Our kernels and listed extents have
    #: tables of their own, which go away with them.
    cdef readonly dict templates

    def __init__(self, kernel_type, listed_extent_type, bint is_host):
        self.kernel_type, self.listed_extent_type = kernel_type, listed_extent_type
        self.packs_for, self.templates = None if is_host else self, {}

    def capture(self, Executor executor not None, kernel, ops):
        """What one of our kernels captures now, for a `launch` that has to come later."""
        cdef Captures captures = self.captures_of(kernel, ops)
        cdef list values = None if captures is None else captures.present_values()
        if values is None:
            captures, values = self.survey(kernel, ops)
        if values and self.packs_for is not None:
            values = self.with_host_copies(captures, values, executor.is_yet_to_write)
        return captures, values

    cdef inline Captures captures_of(self, kernel, ops):
        try:
            return (<dict>kernel.captures).get(ops)
        except TypeError:  # ops that cannot be hashed, which `survey` refuses
            return None

    def launch(
        self,
        Executor executor not None,
        kernel,
        extent,
        tuple args not None,
        block=None,
        grain=None,
        shared_bytes=0,
        ops=None,
        out=None,
        bint is_partial=False,
        along=None,
        tuple captured=None,
    ):
        """Run `kernel` over `extent`; with `ops`, combine what it returns.

        The task then gives `out`, or else the values. With `is_partial` it gives their layout and a
        host array for each, to be combined across ranks: 0-d, or the limbs of an exact sum.
        With `along`, the results fill `out`, which may then be a tuple of arrays.
        """
        cdef Words words
        cdef Packer packer = new_packer(&words, self.packs_for)
        cdef list key = packer.signature
        cdef ArrayRef destination = None
        cdef list outs = None, size_bits = None
        cdef int64_t count = 0
        add_word(&words, 0)  # the count, once it is known
        if isinstance(out, TaskState):
            raise TaskArgument(TASK_ARGUMENT)
        if along is not None:
            outs = packer.add_outs(out)
        elif out is not None:
            destination = array_ref(out, "out=")
            packer.add_array(destination.owner)
        elif ops is not None:
            packer.add_int64(0)
        cdef int extent_word = words.count

        cdef dict table
        cdef bint is_ours = PyObject_TypeCheck(kernel, <PyTypeObject *>self.kernel_type)
        cdef bint is_listed = PyObject_TypeCheck(extent, <PyTypeObject *>self.listed_extent_type)
        cdef bint is_counted = False
        if not is_ours:
            table, packer.native_kernel = self.templates, kernel
            try:
                if PyIndex_Check(extent):
                    count, is_counted = max(-1, min(PyNumber_Index(extent), INT64_MAX)), True
            except TypeError:  # an array that is not one int, which lowering refuses
                pass
        elif is_listed:
            # An extent that lists its indices, such as `Indices`. They may not be on the device
            # yet, so it packs blanks, which the template's constants replace.
            table, count = extent.templates, len(extent)
            blank_signature, blank_words = extent.packed_blank
            for entry in <tuple>blank_signature:
                key.append(entry)
            add_bytes(&words, <char *>blank_words, len(blank_words))
        else:
            table, count = kernel.templates, packer.add_extent(extent)
        words.at[0] = count

        cdef Py_ssize_t hidden_length = len(key)
        words.limit = words.count + MAX_ARGUMENT_WORDS
        for value in args:
            packer.add(value)
        cdef Py_ssize_t signature_end = len(key)

        cdef Captures captures = None
        cdef list values = None, uploads = None
        if is_ours:
            if captured is None:
                captures = self.captures_of(kernel, ops)
                values = None if captures is None else captures.present_values()
            if values is None or (values and self.packs_for is not None):
                captures, values = captured or self.capture(executor, kernel, ops)
                if self.packs_for is not None and lacks_host_copy(values):
                    if captured is None:
                        raise TaskArgument(UNWRITTEN_ARRAY)
                    values = self.with_host_copies(captures, values, None)
            if values:
                uploads = packer.add_captured(kernel, values)
        cdef Py_ssize_t captured_end = len(key)

        key.append(self)
        key.append(None if captures is None else captures.source)
        if not is_ours:
            key.append(kernel)
            packer.add_option(() if is_counted else (extent,))
        elif is_listed:
            # The table is the extent's, and a mesh must not keep every kernel ever run on it.
            key.append(PyWeakref_NewRef(kernel, None))
            key.append(executor.threads)
        if block is not None or grain is not None or type(shared_bytes) is not int or shared_bytes:
            packer.add_option((block, grain, shared_bytes))
        if along is not None and is_ours:
            check_outs(outs, packer.sizes, along)
            size_bits = [ceil_log2(size) for size in packer.sizes]
            key += along, *size_bits
        if ops is not None:
            # The count decides how many partial results there are, and so which commands.
            key.append(ceil_log2(count))
            key.append(is_partial if destination is None else size_of(destination))
            packer.add_option(ops)

        cdef tuple frozen = tuple(key)
        try:
            lowered = table.get(frozen)
        except TypeError:  # an option that cannot be hashed, and so is most likely a mistake
            lowered = table = None
        if uploads or executor.interprets:
            lowered = table = None
        cdef LaunchConfig config
        if not is_usable(lowered, count):
            config = LaunchConfig.__new__(LaunchConfig)
            config.kernel, config.extent, config.args = kernel, extent, args
            config.block, config.grain, config.shared_bytes = block, grain, shared_bytes
            config.ops, config.result, config.is_partial = ops, out, is_partial
            config.outs = outs or ([] if destination is None else [destination])
            config.along, config.size_bits = along, size_bits
            config.hidden_params = frozen[:hidden_length]
            config.signature, config.arrays = frozen[hidden_length:signature_end], packer.arrays
            config.count, config.extent_word, config.word_count = count, extent_word, words.count
            config.captures, config.captured, config.uploads = captures, values, uploads or []
            config.captured_signature = frozen[signature_end:captured_end]
            config.executor = executor
            lowered = remember(table, frozen, self.lower_launch(config))
        is_foreign = packer.has_foreign_arrays
        return make_work(lowered, packer.arrays, words.at, words.count, out, is_foreign)

    def memcpy(self, dst, src, *, result=None):
        """Copy as NumPy would, in any direction, into a user's array, and give `result`."""
        cdef ArrayRef to = array_ref(dst, "dst")
        check_writable(to)
        return self.bind_whole_copy(to, array_ref(src, "src"), False, result)

    def copy(self, dst, src, *, bint fresh=False, result=None):
        """Likewise, into an array that is ours or has been checked.

        `fresh` says that no other task can touch the host array.
        """
        return self.bind_whole_copy(array_ref(dst), array_ref(src, "src"), fresh, result)

    cdef bind_whole_copy(self, ArrayRef to, ArrayRef source, bint fresh, result):
        if to.shape != source.shape:
            raise ValueError(
                f"cannot copy shape {source.shape} into {to.shape}; slice or reshape one side"
            )
        if to.dtype is not source.dtype and to.dtype != source.dtype:
            raise TypeError(
                f"cannot copy {source.dtype} into {to.dtype}, as copies do not convert; "
                "convert in a kernel, or with to_device(host, dtype)"
            )
        return self.bind_copy(to, source, [], size_of(to), fresh, result)

    def copy_rows(self, dst, src, *, dst_rows=None, src_rows=None, op=None):
        """`dst[dst_rows] = src[src_rows]` in one kernel; no rows means all of them, in order.

        The rows are contiguous int64 arrays. All four are on the device or `pinned`, and the two
        sides do not share elements. With `op` and rows, it combines instead. Nothing is checked.
        """
        cdef ArrayRef to = array_ref(dst)
        cdef int64_t count = size_of(to)
        rows = src_rows if dst_rows is None else dst_rows
        if rows is None:
            return self.bind_copy(to, array_ref(src), [], count, False, None)
        count = count // to.shape[0] * len(rows) if count else 0
        return self.bind_copy(to, array_ref(src), [dst_rows, src_rows], count, False, None, op)

    cdef bind_copy(
        self, ArrayRef dst, ArrayRef src, list rows, int64_t count, bint fresh, result, op=None
    ):
        cdef int64_t[ITEM_WORD] words
        cdef uint64_t low, high, other_low, other_high
        cdef list arrays = [dst.owner, src.owner]
        memset(words, 0, sizeof(words))
        row_count = None
        for side, listed in enumerate(rows):
            if listed is not None:
                words[SRC_WORD + 1 + side], row_count = array_ref(listed).pointer, len(listed)
                arrays.append(listed)
        bounds_of(dst, &low, &high)
        bounds_of(src, &other_low, &other_high)
        cdef bint may_overlap = not rows and max(low, other_low) < min(high, other_high)
        words[0], words[DST_WORD], words[SRC_WORD] = count, self.reach(dst), self.reach(src)
        cdef bint is_reachable = (words[DST_WORD] and words[SRC_WORD]) or not count
        key = (dst.dtype.itemsize, dst.device, src.device, is_reachable, may_overlap)
        # Two blocks are copied alike whatever their shape, so sizes that never repeat still hit.
        if rows or may_overlap or not dst.flags & src.flags & C_CONTIGUOUS:
            alignment = (words[DST_WORD] | words[SRC_WORD]) & 7
            key += dst.shape, dst.strides, src.strides, alignment, row_count
        if op is not None:
            key += op, dst.dtype
        lowered = self.templates.get(key)
        if not is_usable(lowered, count):
            to, source = dst.at(words[DST_WORD]), src.at(words[SRC_WORD])
            if op is None:
                lowered = self.lower_copy(to, source, row_count, may_overlap, fresh, result)
            else:
                lowered = self.lower_accumulate(to, source, row_count, op)
            remember(self.templates, key, lowered)
        is_foreign = self.is_foreign(dst) or self.is_foreign(src)
        return make_work(lowered, arrays, words, ITEM_WORD, result, is_foreign)

    def fill(self, array, value, *, bint is_raw=False):
        """Set every element to `value`, which if `is_raw` is the bytes of one."""
        cdef ArrayRef dst = array_ref(array)
        check_writable(dst, True)
        cdef Py_ssize_t size = dst.dtype.itemsize
        if size > MAX_ITEM_BYTES:
            checked_dtype(dst.dtype)
        cdef cnp.ndarray item = (
            np.ndarray((), dst.dtype, value) if is_raw else fill_item(value, dst.dtype)
        )
        cdef int word_count = ITEM_WORD + (size + 7) // 8
        cdef bytearray room = bytearray(8 * word_count)
        cdef int64_t *words = <int64_t *><char *>room
        memcpy(words + ITEM_WORD, item.data, size)
        words[0], words[DST_WORD] = size_of(dst), dst.pointer
        cdef int period = period_of(item.data, size, dst.pointer)
        key = (size, dst.device, period, dst.pointer & 7)
        if not dst.flags & C_CONTIGUOUS:
            key += dst.shape, dst.strides
        lowered = self.templates.get(key)
        if not is_usable(lowered, words[0]):
            lowered = remember(self.templates, key, self.lower_fill(dst, item, period))
        return make_work(lowered, [dst.owner], words, word_count, None, self.is_foreign(dst))

    cdef uint64_t reach(self, ArrayRef array) except? 0:
        """The array's address for a copy on this device; 0 if the device cannot get at it."""
        if array.device is not None or self.packs_for is None:
            return array.pointer
        return self.mapped_pointer(array)

    cdef bint is_foreign(self, ArrayRef array) noexcept:
        return array.device is not None and (array.device is not self or array.flags & UNPOOLED)


cdef check_outs(list outs, list sizes, along):
    cdef ArrayRef out
    cdef list shape = sizes.copy()
    if not along.is_scan:
        del shape[along.axis]
    for out in outs:
        check_writable(out)
        if out.shape != tuple(shape):
            work = "a scan" if along.is_scan else f"a reduction along axis {along.axis}"
            raise ValueError(
                f"out= has shape {out.shape}, but {work} of an extent of shape {tuple(sizes)} "
                f"gives {tuple(shape)}; pass an array or a view of that shape"
            )


cdef int ceil_log2(int64_t count) noexcept:
    """How many times 1 must be doubled to reach `count`."""
    cdef int bits = 0
    while (<int64_t>1) << bits < count and bits < 62:
        bits += 1
    return bits


cdef int period_of(const char *item, Py_ssize_t size, uint64_t pointer) noexcept:
    """The width of a memset that can fill with `item` at `pointer`; 0 if none can."""
    cdef int period
    cdef Py_ssize_t k
    for period in (1, 2, 4):
        if size % period == 0 and pointer % period == 0:
            for k in range(period, size):
                if item[k] != item[k - period]:
                    break
            else:
                return period
    return 0


cdef inline bint is_usable(template, int64_t count) noexcept:
    if template is None or (<Template>template).is_outdated():
        return False
    return 0 <= count <= (<Template>template).max_count


cdef remember(dict table, tuple key, lowered):
    if table is not None and type(lowered) is Template and (<Template>lowered).is_reusable:
        if len(table) >= MAX_TEMPLATES:
            table.clear()
        table[key] = lowered
    return lowered


cdef make_work(lowered, list arrays, const int64_t *words, int word_count, out, bint is_foreign):
    if type(lowered) is not Template:
        return lowered
    cdef Work work = new_work(arrays)
    work.out, work.has_foreign_arrays = out, is_foreign
    work.bind(<Template>lowered, arrays, words, word_count)
    return work
