# The C runtime, whose headers say what each call means, and what Cython's own declarations lack.

cimport numpy as cnp
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint64_t, uintptr_t


cdef extern from "runtime/runtime.h" nogil:
    const int64_t AA_SPIN_NS, AA_BUSY_NS, AA_NO_THREAD, AA_NO_MEMORY, AA_WITHDRAWN
    const int64_t AA_KERNEL_FAILED

    int64_t aa_now()
    bint aa_spin_again(int64_t began, int64_t limit)
    int aa_busy_cores()
    bint aa_are_cores_busy()
    void aa_set_own_cores(int)

    bint aa_wakeup_open()
    int aa_wakeup_descriptor()
    void aa_wakeup_clear()
    void aa_notify()
    uint64_t aa_notifications()
    void aa_wait_for_notification(uint64_t notifications, int64_t timeout)

    void aa_defer_signal(int number)
    bint aa_knows_pythons_handler()
    bint aa_has_plain_handler(int number)
    void aa_learn_pythons_handler(int number)
    void aa_restore_signals()
    void aa_hold_signals()
    uint64_t aa_release_signals()
    void aa_signals_reset()
    uint64_t aa_interrupts()

    ctypedef int64_t (*aa_chunk_fn)(const void *, int64_t, int64_t, void *) noexcept nogil
    ctypedef int64_t (*aa_merge_fn)(const void *, int64_t, int64_t, void *) noexcept nogil

    ctypedef struct aa_routine:
        aa_chunk_fn chunk
        aa_merge_fn merge
        int64_t partial_bytes
        float ns_per_index
        bint gives_records

    ctypedef struct aa_work:
        aa_routine *routine
        const void *words
        const int64_t *phases
        int64_t count, grain

    void aa_pool_reset()
    int64_t *aa_take_late_records()

    enum:
        AA_WAITING, AA_SUCCEEDED

    ctypedef struct aa_worker

    ctypedef struct aa_job:
        aa_work work
        aa_worker *worker
        aa_job *right
        int64_t error, started, ended
        int32_t priority
        int status
        bint essential, notifies, is_program

    ctypedef struct aa_edge:
        aa_job *job
        aa_edge *next

    ctypedef struct aa_call:
        int (*function)(void *) noexcept nogil
        void *argument
        bint by_reference

    aa_worker *aa_worker_new(int width, int threads, const aa_call *prologue, int length)
    void aa_worker_set_threads(aa_worker *, int threads)
    void aa_worker_release(aa_worker *)
    void aa_worker_reset()
    void aa_submit(aa_job *, aa_edge *edges, int64_t edge_count)
    void aa_notify_on_completion(aa_job *)
    void aa_expect_wait()
    bint aa_withdraw(aa_job *)
    void aa_stop_following(aa_job *, aa_job *earlier)
    aa_job *aa_reap()
    bint aa_halt(int64_t timeout)
    bint aa_has_ended(aa_job *)
    bint aa_has_ended_jobs()
    bint aa_has_runnable_jobs()
    bint aa_has_light_jobs()
    void aa_run_light_jobs()
    bint aa_is_driven()

    int64_t aa_copy(const void *, int64_t, int64_t, void *)
    int64_t aa_accumulate(const void *, int64_t, int64_t, void *)

    ctypedef struct aa_await_words:
        int (*query)(void *) noexcept nogil
        int (*wait)(void *) noexcept nogil
        void *handle
        int64_t not_ready
        int64_t *failure

    int64_t aa_await_handle(const void *, int64_t, int64_t, void *)


cdef extern from "runtime/cpu_graph.h" nogil:
    ctypedef struct aa_cpu_graph

    ctypedef struct aa_graph_node:
        aa_work work
        int32_t priority, earlier_count
        const int32_t *earlier

    ctypedef struct aa_graph_launch:
        aa_cpu_graph *graph
        int64_t left, not_begun
        int32_t priority, failed_node

    aa_cpu_graph *aa_cpu_graph_new(const aa_graph_node *, int32_t count, int threads, int team)
    void aa_cpu_graph_free(aa_cpu_graph *)
    int64_t aa_run_graph(const void *, int64_t, int64_t, void *)
    bint aa_withdraw_graph_launch(aa_graph_launch *)


cdef extern from "runtime/requests.h" nogil:
    enum:
        AA_ANY, AA_LABEL_BYTES, AA_TEXT_BYTES, AA_MAX_CELLS, AA_RANK_BITS, AA_MAX_SPARES
        AA_COPY_WORDS, AA_TURN, AA_SEND, AA_RECEIVE, AA_COLLECTIVE, AA_FOREIGN
        AA_NOT_BEGUN, AA_READY, AA_POSTED, AA_ENDED
        AA_MPI_ERROR, AA_CANCELLED, AA_BROKEN, AA_MISFIT, AA_DISAGREEMENT, AA_OUT_OF_MEMORY
        AA_UNMATCHED, AA_FINALISED
        AA_KERNEL, AA_COPY, AA_BEGIN, AA_AWAIT, AA_TAKE_BUFFER, AA_RETURN_BUFFER
    const int64_t AA_REQUEST_FAILED

    ctypedef uintptr_t aa_handle
    ctypedef bint aa_flag

    ctypedef struct aa_mpi_table:
        aa_handle byte
        int any_source, any_tag, handle_bytes, source_offset, tag_offset, max_count
        int (*push_context)(void *) noexcept nogil
        int (*pop_context)(void **) noexcept nogil

    aa_mpi_table aa_mpi

    ctypedef struct aa_header:
        int64_t bytes
        int32_t source, dest, tag, body_tag
        char *label

    ctypedef struct aa_field:
        int32_t op
        int32_t from_ "from"
        int32_t to, count
        int64_t offset, result_offset

    ctypedef struct aa_signature:
        uint64_t *keys
        const char **texts
        const aa_field *fields
        int32_t field_count
        int64_t count
        aa_handle type, op

    ctypedef struct aa_comm:
        aa_handle main, side
        int32_t rank, size, first_body_tag, body_tags
        int64_t balance

    ctypedef struct aa_request_spec:
        int32_t kind, peer, tag
        aa_comm *comm
        aa_header header
        int64_t item_bytes
        const aa_signature *signature
        void *context
        bint on_side, is_checked, is_body, header_only, must_fill, in_background

    ctypedef struct aa_link:
        pass

    ctypedef struct aa_request:
        const aa_request_spec *spec
        char *data
        char *result
        char *packet
        const aa_flag *is_broken
        bint has_passed, is_over, is_abandoned, reports, is_reported
        int state, error, mpi_error
        aa_handle *handles
        aa_header received
        int64_t begun_at
        aa_request *next_report

    bint aa_is_unmatched(const aa_request *)
    void aa_lock_mpi()
    bint aa_try_lock_mpi()
    void aa_unlock_mpi(bint notifies)
    void aa_unlock_mpi_unchanged()
    void aa_use_context(void *)
    void aa_follow(aa_request *, aa_link *, aa_request *earlier)
    void aa_begin(aa_request *)
    bint aa_cancel(aa_request *)
    void aa_yield_turn(aa_request *)
    void aa_end_request(aa_request *, int error)
    aa_request *aa_take_reports()
    bint aa_owes_peers()
    void aa_leave_mpi(bint for_good)
    bint aa_has_reports()
    bint aa_has_requests()
    void aa_poll_requests(bint notifies)
    bint aa_is_eager()
    int64_t aa_share_core(int64_t waiting_since)
    void aa_requests_reset()

    ctypedef struct aa_buffers:
        int64_t bytes
        char **spares

    ctypedef struct aa_address:
        int32_t base
        int64_t offset

    ctypedef struct aa_step:
        int32_t kind, index
        bint is_heavy
        aa_address *addresses
        aa_work copy
        int64_t *words
        aa_buffers *buffers

    ctypedef struct aa_program:
        const aa_step *steps
        int32_t step_count, at
        int64_t passes
        int64_t pass_ "pass"
        char **bases
        const aa_work *kernels
        aa_request **last_requests
        aa_request **earlier_requests
        aa_job *job
        aa_worker *spare_worker

    bint aa_stop_program(aa_program *)


cdef extern from "<sched.h>" nogil:
    int sched_yield()


cdef extern from "Python.h":
    bint PyFunction_Check(object)
    PyObject *PyFunction_GET_CODE(object)
    PyObject *PyFunction_GET_DEFAULTS(object)
    bint PyCell_Check(object)
    PyObject *PyCell_GET(object)
    ctypedef void *PyThread_type_lock
    PyThread_type_lock PyThread_allocate_lock()
    bint PyThread_acquire_lock_timed(PyThread_type_lock, long long microseconds, int) nogil
    void PyThread_release_lock(PyThread_type_lock)
    unsigned long PyThread_get_thread_ident()
    bint Py_IsInitialized()
    int PyErr_SetInterruptEx(int number)

    Py_ssize_t Py_REFCNT(PyObject *)
    void Py_SET_SIZE(object, Py_ssize_t)
    bint PyObject_IS_GC(object)
    void PyObject_GC_Track(void *)
    void PyObject_GC_UnTrack(void *)

    ctypedef struct PyFrameObject
    PyFrameObject *PyEval_GetFrame()
    PyFrameObject *PyFrame_GetBack(PyFrameObject *)
    PyObject *PyFrame_GetGenerator(PyFrameObject *)
    int PyFrame_GetLasti(PyFrameObject *)
    object frame_code "(PyObject *)PyFrame_GetCode"(PyFrameObject *)

    ctypedef struct PyCodeObject
    ctypedef struct PyThreadState
    PyThreadState *PyThreadState_Get()
    object PyCode_NewEmpty "(PyObject *)PyCode_NewEmpty"(const char *file, const char *name, int)
    int PyException_SetTraceback(object error, object traceback) except -1


cdef extern from "frameobject.h":
    object PyFrame_New "(PyObject *)PyFrame_New"(PyThreadState *, PyCodeObject *, dict, PyObject *)


cdef extern from "numpy/arrayobject.h":
    object scalar_at "PyArray_Scalar"(void *data, cnp.dtype, PyObject *base)
    int store_scalar "PyArray_Pack"(cnp.dtype, void *item, object value) except -1
    void load_scalar "PyArray_ScalarAsCtype"(object scalar, void *item)
    const uint64_t NPY_ITEM_REFCOUNT
