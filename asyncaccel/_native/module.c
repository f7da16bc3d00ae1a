/* The Python face of the core, on the stable ABI. _core.pyi documents it. */
#include "binding.h"

#include <sched.h>
#include <string.h>
#include <structmember.h>

#include "program.h"

struct aa_names aa_names;
PyObject *aa_zero;
static PyTypeObject *task_fields_type, *function_type, *lock_type, *routine_type, *job_type, *worker_type;

void aa_free_object(void *object) {
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    PyObject_Free(object);
    Py_DECREF((PyObject *)type);
}

static PyObject *wrong_arguments(const char *function) { return PyErr_Format(PyExc_TypeError, "wrong arguments for %s", function); }

static int64_t nanoseconds(PyObject *seconds) { return (int64_t)(PyFloat_AsDouble(seconds) * 1e9); }

/* ---- Routine ---- */

typedef struct {
    PyObject_HEAD
    aa_routine routine;
    PyObject *keep;
} Routine;

static PyObject *new_routine(aa_chunk_fn chunk, aa_merge_fn merge, int64_t partial_bytes, PyObject *keep) {
    Routine *self = (Routine *)PyType_GenericAlloc(routine_type, 0);
    if (!self) return NULL;
    self->routine = (aa_routine){chunk, merge, partial_bytes, -1};
    self->keep = Py_XNewRef(keep);
    return (PyObject *)self;
}

static PyObject *routine_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    (void)type;
    static char *names[] = {"chunk_address", "merge_address", "partial_bytes", "keep", NULL};
    unsigned long long chunk, merge = 0;
    long long partial_bytes = 0;
    PyObject *keep = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "K|KLO", names, &chunk, &merge, &partial_bytes, &keep)) return NULL;
    return new_routine((aa_chunk_fn)(uintptr_t)chunk, (aa_merge_fn)(uintptr_t)merge, partial_bytes, keep);
}

static void routine_dealloc(Routine *self) {
    Py_XDECREF(self->keep);
    aa_free_object(self);
}

static PyType_Slot routine_slots[] = {{Py_tp_new, routine_new}, {Py_tp_dealloc, routine_dealloc}, {0}};
static PyType_Spec routine_spec = {"asyncaccel._native.Routine", sizeof(Routine), 0, Py_TPFLAGS_DEFAULT, routine_slots};

/* ---- Job ---- */

/* Until it is reaped a job holds a reference to itself, and its owner keeps alive what its work points to. */
typedef struct {
    PyObject_HEAD
    PyObject *owner;
    aa_job job;
    aa_edge edges[];
} Job;

static PyObject *job_want(Job *self, PyObject *unused) {
    (void)unused;
    if (!self->job.wanted) aa_want(&self->job);
    Py_RETURN_NONE;
}

static PyObject *job_withdraw(Job *self, PyObject *unused) {
    (void)unused;
    return PyBool_FromLong(aa_withdraw(&self->job));
}

static PyMethodDef job_methods[] = {
    {"want", (PyCFunction)job_want, METH_NOARGS, NULL},
    {"withdraw", (PyCFunction)job_withdraw, METH_NOARGS, NULL},
    {0},
};
static PyMemberDef job_members[] = {
    {"status", T_UBYTE, offsetof(Job, job.status), READONLY, NULL},
    {"error", T_LONGLONG, offsetof(Job, job.error), READONLY, NULL},
    {"started", T_LONGLONG, offsetof(Job, job.started), READONLY, NULL},
    {"ended", T_LONGLONG, offsetof(Job, job.ended), READONLY, NULL},
    {0},
};
static PyType_Slot job_slots[] = {{Py_tp_dealloc, aa_free_object}, {Py_tp_methods, job_methods}, {Py_tp_members, job_members}, {0}};
static PyType_Spec job_spec = {"asyncaccel._native.Job", sizeof(Job), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, job_slots};

/* ---- Worker ---- */

typedef struct {
    PyObject_HEAD
    aa_worker *worker;
} Worker;

static PyObject *worker_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"width", "threads", "prologue", NULL};
    int width = 1, threads = 1;
    PyObject *calls = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|iiO!", names, &width, &threads, &PyTuple_Type, &calls)) return NULL;
    aa_call prologue[AA_MAX_PROLOGUE];
    Py_ssize_t length = calls ? PyTuple_Size(calls) : 0;
    if (width < 1 || threads < 1 || length > AA_MAX_PROLOGUE) return wrong_arguments("Worker");
    for (Py_ssize_t k = 0; k < length; k++) {
        unsigned long long function, argument;
        int by_reference;
        if (!PyArg_ParseTuple(PyTuple_GetItem(calls, k), "KKp", &function, &argument, &by_reference)) return NULL;
        prologue[k] = (aa_call){(int (*)(void *))(uintptr_t)function, (void *)(uintptr_t)argument, by_reference};
    }
    Worker *self = (Worker *)PyType_GenericAlloc(type, 0);
    if (!self || (self->worker = aa_worker_new(width, threads, prologue, (int)length))) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void worker_dealloc(Worker *self) {
    if (self->worker) aa_worker_release(self->worker);
    aa_free_object(self);
}

static PyObject *worker_set_threads(Worker *self, PyObject *threads) {
    long count = PyLong_AsLong(threads);
    if (count < 1 || count > INT_MAX) return wrong_arguments("set_threads");
    aa_worker_set_threads(self->worker, (int)count);
    Py_RETURN_NONE;
}

bool aa_read_work(PyObject *const *args, aa_work *work) {
    PyObject *routine = args[0], *extent = args[2];
    if (routine == Py_None) return true;
    if (!Py_IS_TYPE(routine, routine_type)) return wrong_arguments("submit");
    work->routine = &((Routine *)routine)->routine;
    work->words = PyBytes_AsString(args[1]);
    work->grain = PyLong_AsLongLong(args[3]);
    if (PyLong_Check(extent)) {
        work->count = PyLong_AsLongLong(extent);
    } else {
        work->phases = (const int64_t *)PyBytes_AsString(extent);
        work->count = PyBytes_Size(extent) / 8 - 1;
    }
    if (PyErr_Occurred()) return false;
    return (work->count >= 0 && work->grain >= 0) || wrong_arguments("submit");
}

bool aa_is_live_worker(PyObject *worker) { return Py_IS_TYPE(worker, worker_type) && !aa_worker_is_inherited(((Worker *)worker)->worker); }

PyObject *aa_submit_job(PyObject *worker, PyObject *owner, PyObject *const *after, Py_ssize_t after_count, PyObject *priority,
                        bool essential, PyObject *const *work) {
    aa_job filled = {.priority = (int32_t)PyLong_AsLong(priority), .essential = essential};
    if (PyErr_Occurred() || !aa_read_work(work, &filled.work)) return NULL;
    bool well_typed = aa_is_live_worker(worker);
    for (Py_ssize_t k = 0; k < after_count; k++) well_typed &= Py_IS_TYPE(after[k], job_type);
    if (!well_typed) return wrong_arguments("submit");
    Job *job = PyObject_Malloc(sizeof(Job) + (size_t)after_count * sizeof(aa_edge));
    if (!job) return PyErr_NoMemory();
    PyObject_Init((PyObject *)job, job_type);
    for (Py_ssize_t k = 0; k < after_count; k++) job->edges[k].job = &((Job *)after[k])->job;
    job->owner = Py_NewRef(owner);
    job->job = filled;
    job->job.worker = ((Worker *)worker)->worker;
    aa_submit(&job->job, job->edges, after_count);
    return Py_NewRef((PyObject *)job);
}

static PyObject *worker_submit(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 8 || !PyList_Check(args[1])) return wrong_arguments("submit");
    Py_ssize_t after_count = PyList_Size(args[1]);
    PyObject **after = PyMem_Malloc((size_t)after_count * sizeof *after);
    if (!after) return PyErr_NoMemory();
    for (Py_ssize_t k = 0; k < after_count; k++) after[k] = PyList_GetItem(args[1], k);
    PyObject *job = aa_submit_job(self, args[0], after, after_count, args[2], args[3] == Py_True, args + 4);
    PyMem_Free(after);
    return job;
}

static PyMethodDef worker_methods[] = {
    {"submit", FASTCALL(worker_submit), NULL},
    {"set_threads", (PyCFunction)worker_set_threads, METH_O, NULL},
    {0},
};
static PyType_Slot worker_slots[] = {{Py_tp_new, worker_new}, {Py_tp_dealloc, worker_dealloc}, {Py_tp_methods, worker_methods}, {0}};
static PyType_Spec worker_spec = {"asyncaccel._native.Worker", sizeof(Worker), 0, Py_TPFLAGS_DEFAULT, worker_slots};

/* ---- functions ---- */

static PyObject *reap(PyObject *module, PyObject *owners) {
    (void)module;
    static aa_job *unlisted; /* left over if the list could not grow */
    if (!unlisted) unlisted = aa_reap();
    while (unlisted) {
        Job *job = (Job *)((char *)unlisted - offsetof(Job, job));
        aa_return_to_collector(job->owner);
        /* Tasks end in order, so none may pass one that is left to Python. */
        bool finished = !PyList_Size(owners) && job->job.status == AA_SUCCEEDED && aa_finish_express(job->owner);
        if (!finished && (PyErr_Occurred() || PyList_Append(owners, job->owner))) return NULL;
        unlisted = unlisted->right;
        Py_CLEAR(job->owner);
        Py_DECREF(job);
    }
    Py_RETURN_NONE;
}

static PyObject *spin(PyObject *module, PyObject *awaited) {
    (void)module;
    if (awaited != Py_None && !Py_IS_TYPE(awaited, job_type)) return wrong_arguments("spin");
    aa_job *job = awaited == Py_None ? NULL : &((Job *)awaited)->job;
    int64_t began = aa_now();
    /* A small job on a worker that is awake ends sooner than the GIL could change hands. */
    while (job && aa_now() - began < AA_BUSY_NS)
        if (aa_has_ended(job)) Py_RETURN_TRUE;
    bool again;
    Py_BEGIN_ALLOW_THREADS
    if (job) {
        /* A worker that slept may take longer than a spin to wake, and then we would have to be woken too. */
        int64_t limit = job->status == AA_WAITING ? 3 * AA_SPIN_NS : AA_SPIN_NS;
        do again = aa_spin_again(began, limit);
        while (again && !aa_has_ended(job));
    } else {
        again = aa_spin_again(began - AA_BUSY_NS, AA_SPIN_NS);
    }
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(again);
}

static PyObject *doze(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != 2) return wrong_arguments("doze");
    uint64_t rings = PyLong_AsUnsignedLongLong(args[0]);
    int64_t timeout = nanoseconds(args[1]);
    if (PyErr_Occurred()) return NULL;
    Py_BEGIN_ALLOW_THREADS
    aa_bell_doze(rings, timeout);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *halt(PyObject *module, PyObject *seconds) {
    (void)module;
    int64_t timeout = nanoseconds(seconds);
    if (PyErr_Occurred()) return NULL;
    bool quiet;
    Py_BEGIN_ALLOW_THREADS
    quiet = aa_halt(timeout);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(quiet);
}

#define WITHOUT_ARGUMENTS(name) static PyObject *name(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))

WITHOUT_ARGUMENTS(ring) { return aa_bell_ring(), Py_NewRef(Py_None); }
WITHOUT_ARGUMENTS(clear_bell) { return aa_bell_clear(), Py_NewRef(Py_None); }
WITHOUT_ARGUMENTS(busy_cores) { return PyLong_FromLong(aa_busy_cores()); }
WITHOUT_ARGUMENTS(rings) { return PyLong_FromUnsignedLongLong(aa_bell_rings()); }
WITHOUT_ARGUMENTS(bell_descriptor) { return PyLong_FromLong(aa_bell_descriptor()); }

WITHOUT_ARGUMENTS(give_way) {
    Py_BEGIN_ALLOW_THREADS
    sched_yield();
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

WITHOUT_ARGUMENTS(reset) {
    aa_worker_reset();
    aa_split_reset();
    return aa_bell_open() ? Py_NewRef(Py_None) : PyErr_SetFromErrno(PyExc_OSError);
}

static PyMethodDef functions[] = {
    {"pack", FASTCALL(aa_pack), NULL},
    {"finished", FASTCALL(aa_finished), NULL},
    {"launch", FASTCALL(aa_launch), NULL},
    {"connect", aa_connect, METH_VARARGS, NULL},
    {"address", aa_address, METH_O, NULL},
    {"reap", reap, METH_O, NULL},
    {"spin", spin, METH_O, NULL},
    {"give_way", give_way, METH_NOARGS, NULL},
    {"doze", FASTCALL(doze), NULL},
    {"halt", halt, METH_O, NULL},
    {"ring", ring, METH_NOARGS, NULL},
    {"clear_bell", clear_bell, METH_NOARGS, NULL},
    {"busy_cores", busy_cores, METH_NOARGS, NULL},
    {"rings", rings, METH_NOARGS, NULL},
    {"bell_descriptor", bell_descriptor, METH_NOARGS, NULL},
    {"reset", reset, METH_NOARGS, NULL},
    {0},
};

static bool add(PyObject *module, const char *name, PyObject *value) {
    bool added = PyModule_AddObjectRef(module, name, value) == 0;
    Py_XDECREF(value);
    return added;
}

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type) {
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type && PyModule_AddType(module, *type) == 0;
}

PyMODINIT_FUNC PyInit__core(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "asyncaccel._native._core", .m_size = -1, .m_methods = functions};
#define INTERN(name) \
    if (!(aa_names.name = PyUnicode_InternFromString(#name))) return NULL;
    AA_NAMES(INTERN)
    aa_zero = PyLong_FromLong(0);
    PyObject *module = aa_pack_init() < 0 ? NULL : PyModule_Create(&definition);
    if (module && add_type(module, &routine_spec, &routine_type) && add_type(module, &job_spec, &job_type) &&
        add_type(module, &aa_task_fields_spec, &task_fields_type) && add_type(module, &aa_function_spec, &function_type) &&
        add_type(module, &aa_lock_spec, &lock_type) &&
        add_type(module, &worker_spec, &worker_type) && add(module, "COPY", new_routine(aa_copy, NULL, 0, NULL)) &&
        add(module, "AWAIT_HANDLE", new_routine(aa_await_handle, NULL, 0, NULL)) &&
        add(module, "RUN_PASSES", new_routine(aa_run_passes, NULL, 0, NULL)) && aa_add_program_types(module) &&
        add(module, "WITHDRAWN", PyLong_FromLongLong(AA_WITHDRAWN)) &&
        add(module, "SUCCEEDED", PyLong_FromLong(AA_SUCCEEDED)) && add(module, "NO_THREAD", PyLong_FromLongLong(AA_NO_THREAD)) &&
        add(module, "NO_MEMORY", PyLong_FromLongLong(AA_NO_MEMORY)) && reset(module, NULL))
        return module;
    Py_XDECREF(module);
    return NULL;
}
