# The one description of an array, which everything after the API's edge works from.

cpdef enum:
    # The first four are part of a kernel's signature, and so of its cache key.
    C_CONTIGUOUS = 1
    F_CONTIGUOUS = 2
    READ_ONLY = 4
    UNALIGNED = 8
    #: Its memory is not from its platform's pool, so freeing it may wait for the whole device.
    UNPOOLED = 16


cdef enum:
    SIGNATURE_FLAGS = C_CONTIGUOUS | F_CONTIGUOUS | READ_ONLY | UNALIGNED


@cython.final
@cython.freelist(8)
cdef class ArrayRef:
    #: The NumPy array, or the array of a device's own library, that keeps the memory alive.
    cdef readonly object owner
    #: The backend whose memory it is in; None for the host.
    cdef readonly object device
    cdef readonly uint64_t pointer
    cdef readonly tuple shape, strides
    cdef readonly cnp.dtype dtype
    cdef readonly int flags
    #: The backend and the stream on which another library may still be writing it, if any.
    cdef readonly object stream

    @property
    def size(self):
        return size_of(self)

    @property
    def region(self):
        """The fields of a `View`."""
        return self.pointer, self.shape, self.strides, self.dtype.itemsize

    def at(self, uint64_t pointer):
        """The same array, at the address that a device knows it by."""
        cdef ArrayRef moved = ArrayRef.__new__(ArrayRef)
        moved.owner, moved.device, moved.stream = self.owner, self.device, self.stream
        moved.shape, moved.strides, moved.dtype = self.shape, self.strides, self.dtype
        moved.pointer, moved.flags = pointer, self.flags
        return moved


cdef int64_t size_of(ArrayRef array) except -1:
    cdef int64_t size = 1
    for length in array.shape:
        size *= <int64_t>length
    return size


cdef bounds_of(ArrayRef array, uint64_t *low, uint64_t *high):
    """The first byte that it touches, and the one past the last."""
    cdef int64_t reach
    cdef Py_ssize_t axis
    low[0] = high[0] = array.pointer
    if size_of(array):
        high[0] += array.dtype.itemsize
        for axis in range(len(array.shape)):
            reach = (<int64_t>array.shape[axis] - 1) * <int64_t>array.strides[axis]
            (low if reach < 0 else high)[0] += reach


cdef class ArrayReader:
    """Describes the arrays of one device library."""

    cdef ArrayRef read(self, array):
        raise NotImplementedError


cdef list readers = []
#: The slow paths, from `_array/platforms.py`. `adopt_array` makes an array that has a reader, or
#: one of NumPy's, of any library's.
cdef object adopt_array, is_foreign_array, check_gaps, host_values


def register_reader(kind, ArrayReader reader not None):
    readers.append((kind, reader))


def set_array_hooks(*hooks):
    global adopt_array, is_foreign_array, check_gaps, host_values
    adopt_array, is_foreign_array, check_gaps, host_values = hooks


def has_buffer(value):
    return PyObject_CheckBuffer(value)


cdef ArrayReader reader_of(value):
    for kind, reader in readers:
        if isinstance(value, kind):
            return reader
    return None


def is_device_array(value):
    return reader_of(value) is not None


cdef inline int flags_of(cnp.ndarray array) noexcept:
    cdef int flags = cnp.PyArray_FLAGS(array)
    return (
        (C_CONTIGUOUS if flags & cnp.NPY_ARRAY_C_CONTIGUOUS else 0)
        | (F_CONTIGUOUS if flags & cnp.NPY_ARRAY_F_CONTIGUOUS else 0)
        | (0 if flags & cnp.NPY_ARRAY_WRITEABLE else READ_ONLY)
        | (0 if flags & cnp.NPY_ARRAY_ALIGNED else UNALIGNED)
    )


cdef tuple tuple_of(cnp.npy_intp *numbers, int count):
    cdef int k
    return (numbers[0],) if count == 1 else tuple([numbers[k] for k in range(count)])


cpdef ArrayRef array_ref(value, role="the argument"):
    """Describe an array of any library, without a copy."""
    cdef ArrayReader reader
    if not cnp.PyArray_Check(value):
        if type(value) is Declared:  # as in `fill(aa.write(x), 0)`, which knows its access anyway
            return array_ref((<Declared>value).array, role)
        reader = reader_of(value)
        return array_ref(adopt_array(value, role), role) if reader is None else reader.read(value)
    cdef cnp.ndarray array = value if cnp.PyArray_CheckExact(value) else adopt_array(value, role)
    cdef ArrayRef ref = ArrayRef.__new__(ArrayRef)
    ref.owner, ref.pointer, ref.dtype = array, <uintptr_t>array.data, array.descr
    if cnp.PyDataType_FLAGS(ref.dtype) & NPY_ITEM_REFCOUNT:
        raise TypeError(f"{role} has dtype {ref.dtype}, which holds Python objects")
    ref.shape, ref.strides = tuple_of(array.shape, array.ndim), tuple_of(array.strides, array.ndim)
    ref.flags = flags_of(array)
    return ref


cdef uint64_t pointer_of(array) except? 0:
    if cnp.PyArray_Check(array):
        return <uintptr_t>(<cnp.ndarray>array).data
    return array_ref(array).pointer


def region_of(value):
    """The memory that a task's argument stands for, as the fields of a `View`."""
    cdef cnp.ndarray array
    if cnp.PyArray_Check(value):  # even one of objects, which only a host function can be given
        array = <cnp.ndarray>value
        shape, strides = tuple_of(array.shape, array.ndim), tuple_of(array.strides, array.ndim)
        return <uintptr_t>array.data, shape, strides, cnp.PyArray_ITEMSIZE(array)
    try:
        if isinstance(value, np.void):  # a view of one record
            return np.frombuffer(value, np.uint8).ctypes.data, (), (), value.itemsize
        ref = array_ref(value)
        # An image, say, exports a new `bytes` each time, whose address tells nothing.
        if type(ref.owner.base) is not bytes:
            return ref.region
    except Exception:
        pass
    return id(value), (), (), 1  # its library will not show its memory, so it conflicts with itself


cpdef check_writable(ArrayRef array, bint is_fill=False):
    """For a user's array whose elements are to be overwritten whole."""
    if array.flags & READ_ONLY:
        raise ValueError(f"the destination, of shape {array.shape}, is read-only; pass a copy")
    if array.dtype.type_num == cnp.NPY_VOID:
        check_gaps(array.owner)
    if not (is_fill or array.flags & C_CONTIGUOUS) and 0 in array.strides and size_of(array):
        for axis, stride in enumerate(array.strides):
            if not stride and array.shape[axis] > 1:
                raise ValueError(
                    f"the destination, of shape {array.shape}, is broadcast along axis {axis}, so "
                    "its elements share their memory; pass a copy"
                )


@cython.final
cdef class Declared:
    """What `read` and `write` give: `array` is passed on, and only the views `parts` are used."""

    cdef readonly object array, parts
    cdef readonly bint writes

    def __init__(self, array, parts, bint writes):
        self.array, self.parts, self.writes = array, parts, writes

    def __repr__(self):
        shapes = ", ".join([str(part.shape) for part in self.parts])
        return f"<{'write' if self.writes else 'read'} of {shapes or 'nothing'}>"


cpdef tuple split_operands(operands, written):
    """What is read and what may be written. A declaration overrides its entry in `written`."""
    cdef list reads = [], writes = []
    cdef Py_ssize_t k
    for k, operand in enumerate(operands):
        if type(operand) is Declared:
            (writes if (<Declared>operand).writes else reads).extend((<Declared>operand).parts)
        else:
            (writes if written[k] else reads).append(operand)
    return reads, writes


cpdef cnp.ndarray fill_item(value, dtype):
    """`value` as a 0-d array of its own, converted as NumPy would."""
    cdef cnp.ndarray converted, item
    if not cnp.PyArray_IsAnyScalar(value):
        value = host_values(value, "the fill value")
    try:
        converted = np.array(value, dtype)
    except OverflowError as error:
        raise ValueError(f"cannot fill with {value!r}: {error}") from None
    except TypeError as error:
        names = np.dtype(dtype).names or ("",)  # see `_array/dlpack.py`
        advice = "; install ml_dtypes" if names[0].startswith(("bfloat16", "float8_")) else ""
        raise TypeError(f"cannot fill {dtype} with {value!r}: {error}{advice}") from None
    if converted.ndim:
        raise ValueError(
            f"the fill value has shape {(<object>converted).shape}; give a scalar, or use memcpy"
        )
    cdef int kind = converted.descr.type_num
    if cnp.PyTypeNum_ISNUMBER(kind) and kind not in (cnp.NPY_LONGDOUBLE, cnp.NPY_CLONGDOUBLE):
        return converted
    item = np.zeros((), checked_dtype(converted.descr))  # so that padding is the same every time
    item[...] = converted
    return item


cdef enum:
    MAX_ITEM_BYTES = 1 << 16


cpdef cnp.dtype checked_dtype(dtype):
    checked = np.dtype(dtype)
    if checked.hasobject or checked.subdtype or not 0 < checked.itemsize <= MAX_ITEM_BYTES:
        raise TypeError(
            f"a device cannot hold dtype {checked}; use a numeric, bool or structured dtype "
            f"of 1 to {MAX_ITEM_BYTES} bytes, without Python objects"
        )
    return checked
