# A GPU's commands, and the driver calls and arrays that they are made of.
#
# Only the driver calls that every task makes are here. Python gives their addresses, so building
# this needs no CUDA. Those that may block are made without the GIL.

ctypedef void *Handle

cdef struct Driver:
    int (*cuCtxGetCurrent)(Handle *) noexcept nogil
    int (*cuCtxSetCurrent)(Handle) noexcept nogil
    int (*cuCtxPushCurrent)(Handle) noexcept nogil
    int (*cuCtxPopCurrent)(Handle *) noexcept nogil
    int (*cuThreadExchangeStreamCaptureMode)(int *) noexcept nogil
    int (*cuStreamIsCapturing)(Handle, int *) noexcept nogil
    int (*cuStreamQuery)(Handle) noexcept nogil
    int (*cuStreamWaitEvent)(Handle, Handle, unsigned) noexcept nogil
    int (*cuEventCreate)(Handle *, unsigned) noexcept nogil
    int (*cuEventRecord)(Handle, Handle) noexcept nogil
    int (*cuEventQuery)(Handle) noexcept nogil
    int (*cuEventSynchronize)(Handle) noexcept nogil
    int (*cuEventElapsedTime)(float *, Handle, Handle) noexcept nogil
    int (*cuPointerGetAttributes)(unsigned, int *, void **, uint64_t) noexcept nogil
    int (*cuLaunchKernel)(
        Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle,
        void **, void **,
    ) noexcept nogil
    int (*cuMemcpyAsync)(uint64_t, uint64_t, size_t, Handle) noexcept nogil
    int (*cuMemcpyPeerAsync)(uint64_t, Handle, uint64_t, Handle, size_t, Handle) noexcept nogil
    int (*cuMemsetD8Async)(uint64_t, unsigned char, size_t, Handle) noexcept nogil
    int (*cuMemsetD16Async)(uint64_t, unsigned short, size_t, Handle) noexcept nogil
    int (*cuMemsetD32Async)(uint64_t, unsigned, size_t, Handle) noexcept nogil
    int (*cuGraphLaunch)(Handle, Handle) noexcept nogil

#: The fields of Driver, in their order.
cdef str DRIVER_CALLS = """
    cuCtxGetCurrent cuCtxSetCurrent cuCtxPushCurrent cuCtxPopCurrent
    cuThreadExchangeStreamCaptureMode cuStreamIsCapturing cuStreamQuery cuStreamWaitEvent
    cuEventCreate cuEventRecord cuEventQuery cuEventSynchronize cuEventElapsedTime
    cuPointerGetAttributes cuLaunchKernel cuMemcpyAsync cuMemcpyPeerAsync cuMemsetD8Async
    cuMemsetD16Async cuMemsetD32Async cuGraphLaunch
"""

# As in cuda.h.
cdef enum:
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_NOT_READY = 600
    CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES = 701
    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906
    CU_STREAM_CAPTURE_MODE_RELAXED = 2
    CU_STREAM_LEGACY = 1
    CU_EVENT_BLOCKING_SYNC = 1
    CU_EVENT_DISABLE_TIMING = 2
    CU_LAUNCH_PARAM_END = 0
    CU_LAUNCH_PARAM_BUFFER_POINTER = 1
    CU_LAUNCH_PARAM_BUFFER_SIZE = 2
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2
    CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11

cdef Driver driver
#: Takes a status and the name of its call, and gives an exception that says whether it `is_fatal`.
cdef object driver_error
#: Takes a GPU's number, and gives the calling thread's current CuPy stream there.
cdef object current_stream_on


def load_driver(address_of, error_for, current_stream):
    """Must come before any other use of a GPU."""
    global driver_error, current_stream_on
    cdef int k
    names = DRIVER_CALLS.split()
    assert len(names) * sizeof(uintptr_t) == sizeof(Driver)
    for k, name in enumerate(names):
        (<uintptr_t *>&driver)[k] = address_of(name)
    driver_error, current_stream_on = error_for, current_stream


cdef inline check(int status, str call):
    if status:
        raise driver_error(status, call)


# ---- arrays ----

@cython.final
cdef class CupyReader(ArrayReader):
    cdef list backends
    cdef tuple pooled_memory

    def __init__(self, list backends, tuple pooled_memory):
        self.backends, self.pooled_memory = backends, pooled_memory

    cdef ArrayRef read(self, array):
        cdef ArrayRef ref = ArrayRef.__new__(ArrayRef)
        data = array.data
        ref.owner, ref.pointer, ref.device = array, data.ptr, self.backends[data.device_id]
        ref.shape, ref.strides, ref.dtype = array.shape, array.strides, array.dtype
        ref.flags = C_CONTIGUOUS if array._c_contiguous else 0
        ref.flags |= F_CONTIGUOUS if array._f_contiguous else 0
        # Only a sufficient test: the backend has a closer look at what fails it.
        cdef uint64_t bits = ref.pointer
        for stride in ref.strides:
            bits |= <int64_t>stride
        if bits & (ref.dtype.itemsize - 1) or ref.dtype.type_num == cnp.NPY_VOID:
            ref.flags |= UNALIGNED
        memory = data.mem
        if type(memory) not in self.pooled_memory:
            # CuPy's arrays have neither of these, so `foreign.py` notes them on their memory.
            ref.flags |= UNPOOLED | (READ_ONLY if getattr(memory, "is_read_only", False) else 0)
            ref.stream = getattr(memory, "stream_of_writer", None)
        return ref


# ---- commands ----

cdef class StreamCommand(Command):
    cdef enqueue(self, const int64_t *words, Handle stream):
        raise NotImplementedError


cdef enqueue_commands(Template template, const int64_t *words, Handle stream):
    for command in template.commands:
        (<StreamCommand?>command).enqueue(words, stream)


cdef enum:
    MAX_PARAMETER_BYTES = 32764
    MAX_PARAMETER_WORDS = 4096

cpdef enum:
    #: In place of a move's size: add the word to the offset that the parameters have there.
    ADD_WORD = -1


cdef class KernelCommand(StreamCommand):
    """Launches `function`, which `owner` keeps loaded.

    Its parameters are `parameters`, with each of the `moves` (word, offset, bytes) copied in from
    the call's words. Unless `per_block` is 0, the first number of `blocks` is only a limit, and the
    grid has a block for so many of the call's count. `advice` is for a block that does not fit.
    """

    cdef Handle function
    cdef unsigned[3] blocks, threads
    cdef unsigned shared_bytes
    cdef int64_t per_block
    cdef bytes parameters
    cdef cnp.ndarray moves
    cdef object owner, advice

    def __init__(
        self,
        uintptr_t function,
        blocks,
        threads,
        bytes parameters not None,
        moves,
        *,
        int64_t per_block=0,
        unsigned shared_bytes=0,
        owner=None,
        advice=None,
    ):
        if len(parameters) > MAX_PARAMETER_BYTES:
            raise ValueError(f"a kernel's parameters may take {MAX_PARAMETER_BYTES} bytes at most")
        self.function, self.blocks, self.threads = <Handle>function, blocks, threads
        self.parameters, self.moves = parameters, np.array(moves, np.int64).reshape(-1, 3)
        self.per_block, self.shared_bytes = per_block, shared_bytes
        self.owner, self.advice, self.calls = owner, advice, 1

    cdef enqueue(self, const int64_t *words, Handle stream):
        cdef int64_t x = self.blocks[0]
        if self.per_block:
            x = min(x, words[0] // self.per_block + (words[0] % self.per_block != 0))
        cdef unsigned[3] blocks = [x, self.blocks[1], self.blocks[2]]
        if x and blocks[1] and blocks[2]:
            self.launch(self.function, blocks, self.threads, words, stream)

    cdef launch(
        self, Handle function, unsigned *blocks, unsigned *threads, const int64_t *words,
        Handle stream,
    ):
        cdef int64_t[MAX_PARAMETER_WORDS] buffer
        cdef size_t size = len(self.parameters)
        cdef const int64_t *move = <int64_t *>self.moves.data
        cdef Py_ssize_t k
        memcpy(buffer, <char *>self.parameters, size)
        for k in range(self.moves.shape[0]):
            if move[2] == ADD_WORD:
                buffer[move[1] // 8] += words[move[0]]
            else:
                memcpy(<char *>buffer + move[1], words + move[0], move[2])
            move += 3
        cdef Handle[5] extra = [
            <void *>CU_LAUNCH_PARAM_BUFFER_POINTER, <void *>buffer,
            <void *>CU_LAUNCH_PARAM_BUFFER_SIZE, <void *>&size, <void *>CU_LAUNCH_PARAM_END,
        ]
        with nogil:
            status = driver.cuLaunchKernel(
                function, blocks[0], blocks[1], blocks[2], threads[0], threads[1], threads[2],
                self.shared_bytes, stream, NULL, &extra[0] if size else NULL,
            )
        if status:
            error = driver_error(status, "cuLaunchKernel")
            if self.advice and status in (
                CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
            ):
                error.add_note(self.advice)
            raise error


@cython.final
cdef class CopyCommand(StreamCommand):
    """Copies the call's count of items between the addresses at two words.

    With `contexts`, those of the destination and the source, it goes from one GPU to another.
    """

    cdef int dst, src
    cdef int64_t item_bytes
    cdef uintptr_t dst_context, src_context

    def __init__(self, int dst_word, int src_word, int64_t item_bytes, contexts=(0, 0)):
        self.dst, self.src, self.item_bytes, self.calls = dst_word, src_word, item_bytes, 1
        self.dst_context, self.src_context = contexts

    cdef enqueue(self, const int64_t *words, Handle stream):
        cdef size_t size = words[0] * self.item_bytes
        if size and self.dst_context:
            with nogil:
                status = driver.cuMemcpyPeerAsync(
                    words[self.dst], <Handle>self.dst_context,
                    words[self.src], <Handle>self.src_context, size, stream,
                )
            check(status, "cuMemcpyPeerAsync")
        elif size:
            with nogil:
                status = driver.cuMemcpyAsync(words[self.dst], words[self.src], size, stream)
            check(status, "cuMemcpyAsync")


@cython.final
cdef class MemsetCommand(StreamCommand):
    """Fills a block with an item that repeats itself every `period` bytes."""

    cdef int period
    cdef int64_t per_item

    def __init__(self, int period, int64_t item_bytes):
        self.period, self.per_item, self.calls = period, item_bytes // period, 1

    cdef enqueue(self, const int64_t *words, Handle stream):
        cdef size_t count = words[0] * self.per_item
        cdef uint64_t dst = words[DST_WORD], item = words[ITEM_WORD]
        if not count:
            return
        with nogil:
            if self.period == 1:
                status = driver.cuMemsetD8Async(dst, <unsigned char>item, count, stream)
            elif self.period == 2:
                status = driver.cuMemsetD16Async(dst, <unsigned short>item, count, stream)
            else:
                status = driver.cuMemsetD32Async(dst, <unsigned>item, count, stream)
        check(status, "cuMemsetAsync")


@cython.final
cdef class GraphCommand(StreamCommand):
    """Launches an executable graph, which `owner` keeps, as many times as the call's count.

    If its nodes can fail, they share one `record` on the device. The next replay may start before
    the host has read it, so each call copies it to one of its own, at word 1, and clears it.
    """

    cdef Handle executable
    cdef uint64_t record
    cdef object owner

    def __init__(self, uintptr_t executable, int calls, uint64_t record, owner):
        self.executable, self.calls, self.owner = <Handle>executable, calls, owner
        self.record = record

    cdef enqueue(self, const int64_t *words, Handle stream):
        cdef int64_t _
        for _ in range(words[0]):
            with nogil:
                status = driver.cuGraphLaunch(self.executable, stream)
            check(status, "cuGraphLaunch")
        if self.record:
            with nogil:
                status = driver.cuMemcpyAsync(words[1], self.record, 8 * RECORD_WORDS, stream)
            check(status, "cuMemcpyAsync")
            with nogil:
                status = driver.cuMemsetD32Async(self.record, 0, 2, stream)
            check(status, "cuMemsetAsync")


@cython.final
cdef class PythonCommand(StreamCommand):
    """Calls `function(stream)`, for work that only another library knows how to enqueue."""

    cdef object function

    def __init__(self, function):
        self.function, self.calls = function, 1

    cdef enqueue(self, const int64_t *words, Handle stream):
        self.function(<uintptr_t>stream)
