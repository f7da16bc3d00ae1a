/* What the files that face Python share. Unless it says otherwise, a function that gives false or NULL has raised. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stddef.h>
#include <structmember.h>

#include "runtime/runtime.h"

/* The headers of some later Pythons take these for immortal, which would crash their wheel on 3.11. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)

#define FASTCALL(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL
/* Declares a function or a method for FASTCALL. */
#define AA_FUNCTION(name) PyObject *name(PyObject *self __attribute__((unused)), PyObject *const *args, Py_ssize_t count)
#define AA_WITHOUT_ARGUMENTS(name) PyObject *name(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(nothing))

/* ---- objects.c: conveniences ---- */

#define AA_NAMES(X) \
    X(_await) X(_c_contiguous) X(_f_contiguous) X(admit) X(announce) X(backend) X(closed) X(co_filename) X(data) X(device_id) \
    X(dtype) X(express) X(f_back) X(f_lasti) X(fail) X(fault) X(in_order_of_priority) X(is_passive) X(kind) X(label) X(mem) \
    X(mishap) X(observe_end) X(on_busy) X(on_lane) X(prerequisites) X(priority) X(ptr) X(reap) X(retired) X(seen) X(shape) \
    X(skip) X(start) X(stream) X(strides) X(submitted) X(tolerant) X(trim_tail) X(worker)
#define AA_OBJECT(name) PyObject *name;

/* Interned attribute names. */
extern struct aa_names { AA_NAMES(AA_OBJECT) } aa_names;
extern PyObject *aa_empty_tuple;

bool aa_objects_init(void);
PyObject *aa_wrong_arguments(const char *function);
void aa_free_object(void *object);
/* Drops a call's result, and says whether there was one. */
bool aa_succeeded(PyObject *result);
#define aa_call_method(owner, name, ...) \
    aa_succeeded(PyObject_CallMethodObjArgs((PyObject *)(owner), aa_names.name, __VA_ARGS__, NULL))
/* An attribute that its owner keeps alive. */
PyObject *aa_borrow(void *owner, PyObject *name);
/* Whether an attribute is true; -1 with an exception. */
int aa_is_true(void *owner, PyObject *name);

static inline PyObject *aa_none_if(bool succeeded) { return succeeded ? Py_NewRef(Py_None) : NULL; }

static inline void aa_set(PyObject **field, PyObject *value) {
    PyObject *old = *field;
    *field = Py_NewRef(value);
    Py_XDECREF(old);
}

/* A record is a type whose first fields are objects, which start as None. A macro such as AA_TASK_OBJECTS lists them. */
void *aa_new_record(PyTypeObject *type, int objects);
int aa_traverse_record(PyObject *record, int objects, visitproc visit, void *arg);
int aa_clear_record(PyObject *record, int objects);
void aa_free_record(PyObject *record, int objects);

#define AA_ONE(name) +1
#define AA_COUNT(OBJECTS) (0 OBJECTS(AA_ONE))
/* Defines `spec`; the further arguments are slots. */
#define AA_RECORD(spec, Type, OBJECTS, ...) \
    static int traverse_##Type(PyObject *self, visitproc visit, void *arg) { \
        return aa_traverse_record(self, AA_COUNT(OBJECTS), visit, arg); \
    } \
    static int clear_##Type(PyObject *self) { return aa_clear_record(self, AA_COUNT(OBJECTS)); } \
    static void free_##Type(PyObject *self) { aa_free_record(self, AA_COUNT(OBJECTS)); } \
    static PyType_Slot slots_of_##Type[] = { \
        {Py_tp_traverse, traverse_##Type}, {Py_tp_clear, clear_##Type}, {Py_tp_dealloc, free_##Type}, __VA_ARGS__, {0}}; \
    PyType_Spec spec = {"asyncaccel._native." #Type, sizeof(Type), 0, \
                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots_of_##Type}
#define AA_MEMBER(Type, field, kind) {#field, kind, offsetof(Type, field), 0, NULL},

/* ---- module.c ---- */

/* Each has an `aa_<name>_spec` in its own file, from which module.c makes `aa_<name>_type`. */
#define AA_TYPES(X) \
    X(task) X(group) X(routine) X(job) X(worker) X(function) X(lock) X(express) X(stream) X(flight) X(ended) X(program) X(passes)
#define AA_TYPE(name) \
    extern PyTypeObject *aa_##name##_type; \
    extern PyType_Spec aa_##name##_spec;
AA_TYPES(AA_TYPE)

/* ---- fields.c: _core.pyi says what each means ---- */

enum aa_state { AA_HELD, AA_STARTED, AA_SUSPENDED, AA_ISSUED, AA_SETTLED };

#define AA_TASK_OBJECTS(X) \
    X(operation) X(group) X(lane) X(name) X(keep) X(value) X(failure) X(taint) X(predecessors) X(followers) X(waiters) X(job) \
    X(handle) X(times) X(code)

typedef struct {
    PyObject_HEAD
    AA_TASK_OBJECTS(AA_OBJECT)
    int ordered, cursor, offset;
    unsigned char state;
    char resolved, timed, essential;
} TaskFields;

#define AA_GROUP_OBJECTS(X) X(unfinished) X(tail)

typedef struct {
    PyObject_HEAD
    AA_GROUP_OBJECTS(AA_OBJECT)
    long long submitted;
    char internal, express;
} GroupFields;

extern PyObject *aa_package_directory;

TaskFields *aa_new_task(PyTypeObject *type, PyObject *operation, PyObject *group, PyObject *lane);
bool aa_note_origin(TaskFields *);

static inline TaskFields *aa_task_at(PyObject *tuple, Py_ssize_t k) { return (TaskFields *)PyTuple_GetItem(tuple, k); }

/* The one task that the group's next would follow; else NULL, without an exception. */
static inline TaskFields *aa_last_task(PyObject *group) {
    PyObject *tail = ((GroupFields *)group)->tail;
    return PyTuple_CheckExact(tail) && PyTuple_Size(tail) == 1 ? aa_task_at(tail, 0) : NULL;
}

/* ---- jobs.c ---- */

/* Until it is reaped a job holds a reference to itself, and its task keeps alive what its work points to. */
typedef struct {
    PyObject_HEAD
    TaskFields *task;
    aa_job job;
    aa_edge edges[];
} Job;

PyObject *aa_new_routine(aa_chunk_fn chunk, aa_merge_fn merge, int64_t partial_bytes, PyObject *keep);
aa_routine *aa_routine_of(PyObject *routine);
/* Reads (routine, words, extent, grain), which must outlive the work. */
bool aa_read_work(PyObject *const *args, aa_work *work);
/* False, without an exception, for one that a forked child inherited. */
bool aa_is_live_worker(PyObject *worker);
/* Gives `worker` a job for the task, behind the jobs of its predecessors. */
PyObject *aa_submit_job(PyObject *worker, TaskFields *, const aa_work *, int32_t priority, bool essential);
void aa_want_job(PyObject *job);

/* ---- signals.c ---- */

/* Gets in front of Python's handler, for the signals that have it now. */
bool aa_guard_signals(void);
/* For the main thread. They nest. */
void aa_hold_signals(void);
void aa_release_signals(void);
void aa_signals_reset(void);

/* ---- lock.c ---- */

/* 1 if it has the lock, 0 after `microseconds` (unless negative), -1 with an exception. */
int aa_lock_graph(long long microseconds);
/* Starts what has become ready first. Keeps an exception that is on its way, and gives false if there is one. */
bool aa_unlock_graph(void);
/* For its holder. */
bool aa_lock_is_nested(void);

/* ---- graph.c: all need the lock ---- */

extern struct aa_graph {
    /* _task/graph.py, and its globals. */
    PyObject *module, *globals;
    PyTypeObject *task_type, *plain_group_type;
    PyObject *over, *busy, *observers, *ready, *released, *wakeups;
} aa_graph;

/* With `quietly`, it is for the caller to tell the observers. */
bool aa_add_task(TaskFields *, PyObject *order, PyObject *after, bool quietly);
bool aa_issue(TaskFields *, PyObject *job);
/* These two do nothing while the lock is nested. */
bool aa_advance_ready(void);
bool aa_finish_ended_jobs(void);
void aa_graph_reset(void);
extern PyMethodDef aa_graph_functions[];

/* ---- awaiting.c ---- */

PyObject *aa_await_task(TaskFields *);
extern PyMethodDef aa_awaiting_functions[];

/* ---- pack.c ---- */

/* CUDA passes at most 4 KiB to a kernel; one limit keeps programs portable. */
#define AA_MAX_WORDS 512
#define AA_MAX_SIGNATURE 1024

typedef struct {
    PyObject *describe; /* may be NULL */
    long gpu;           /* negative for the CPU */
    int word_count, signature_length;
    int64_t words[AA_MAX_WORDS];
    PyObject *signature[AA_MAX_SIGNATURE];
} aa_packer;

bool aa_pack_init(void);
/* Fills in the words, and gives the signature, followed by the `extra` objects. */
PyObject *aa_pack_values(aa_packer *, PyObject *values, PyObject *const *extra, int extra_count);
AA_FUNCTION(aa_pack);
AA_FUNCTION(aa_plain_bytes);
PyObject *aa_address(PyObject *self, PyObject *array);

/* ---- express.c ---- */

#define AA_EXPRESS_OBJECTS(X) X(label) X(routine) X(shape) X(prefix) X(moves)

typedef struct {
    PyObject_HEAD
    AA_EXPRESS_OBJECTS(AA_OBJECT)
    long long count, grain, size;
    unsigned count_words;
} ExpressFields;

bool aa_is_express(TaskFields *);
bool aa_start_express(TaskFields *);
AA_FUNCTION(aa_launch);

/* ---- stream.c ---- */

/* From `connect_cuda`; all NULL until then. */
extern struct aa_cupy { PyObject *array_type, *pooled_type, *grid_type, *current_stream, *express_tables; } aa_cupy;

#define AA_STREAM_OBJECTS(X) X(gpu) X(index) X(worker) X(flights) X(spare_events)

typedef struct {
    PyObject_HEAD
    AA_STREAM_OBJECTS(AA_OBJECT)
    unsigned long long pointer, context;
    long long issued, pending_calls, capacity;
    char is_adopted;
} Stream;

typedef struct {
    uint64_t function;
    int64_t indices_per_block; /* if 0, the grid is fixed */
    int64_t blocks[3], threads[3], shared_bytes;
} aa_launch_shape;

/* 1 if the calling thread's CuPy stream has no work for `stream` to wait for, 0 if it may have, -1 with an exception. */
int aa_caller_is_idle(Stream *);
/* 1 if the task was taken, 0 if it needs what only Python does, -1 with an exception. */
int aa_launch_on_stream(Stream *, TaskFields *, const aa_launch_shape *, int64_t count, const void *parameters, size_t size);
/* Likewise for a task whose job has succeeded. */
int aa_land(Stream *, TaskFields *);
extern PyMethodDef aa_stream_functions[];
