# Reading a DLPack capsule. NumPy's and CuPy's own readers each drop a part of it: the flags, the
# right to write, or bfloat16.

cdef struct DLTensor:
    void *data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset


cdef struct DLManagedTensorVersioned:
    uint32_t major, minor
    void *manager
    void *deleter
    uint64_t flags
    DLTensor tensor


cdef enum:
    #: Writes to a copy would be lost.
    DLPACK_READ_ONLY_OR_COPIED = 1 | 2


@cython.final
cdef class DLPackTensor:
    """The capsule is not marked as consumed, so its own destructor releases the memory."""

    cdef object capsule
    cdef readonly uint64_t pointer
    #: The strides are in elements, and None for C order.
    cdef readonly tuple shape, strides
    cdef readonly int code, bits, lanes
    #: None if the capsule is from before DLPack 1.0, which cannot say.
    cdef readonly object is_read_only

    def __init__(self, capsule):
        cdef DLManagedTensorVersioned *managed
        cdef DLTensor *tensor
        if PyCapsule_IsValid(capsule, "dltensor_versioned"):
            managed = <DLManagedTensorVersioned *>PyCapsule_GetPointer(
                capsule, "dltensor_versioned"
            )
            if managed.major != 1:
                raise BufferError(f"it has version {managed.major} of DLPack, and we know 0 and 1")
            tensor = &managed.tensor
            self.is_read_only = managed.flags & DLPACK_READ_ONLY_OR_COPIED != 0
        elif PyCapsule_IsValid(capsule, "dltensor"):
            tensor = <DLTensor *>PyCapsule_GetPointer(capsule, "dltensor")
        else:
            raise BufferError(f"its __dlpack__ gave {capsule!r}, not an unused capsule")
        self.capsule, self.pointer = capsule, <uintptr_t>tensor.data + tensor.byte_offset
        self.shape = tuple_of(<cnp.npy_intp *>tensor.shape, tensor.ndim)
        if tensor.strides != NULL:
            self.strides = tuple_of(<cnp.npy_intp *>tensor.strides, tensor.ndim)
        self.code, self.bits, self.lanes = tensor.code, tensor.bits, tensor.lanes
        if tensor.data == NULL and 0 not in self.shape:
            raise BufferError("it has no memory of its own")
