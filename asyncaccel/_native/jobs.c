/* Routines, jobs and workers as Python objects. */
#include "binding.h"

/* ---- Routine ---- */

typedef struct {
    PyObject_HEAD
    aa_routine routine;
    PyObject *keep;
} Routine;

PyObject *aa_new_routine(aa_chunk_fn chunk, aa_merge_fn merge, int64_t partial_bytes, PyObject *keep) {
    Routine *self = (Routine *)PyType_GenericAlloc(aa_routine_type, 0);
    if (!self) return NULL;
    self->routine = (aa_routine){chunk, merge, partial_bytes, -1};
    self->keep = Py_XNewRef(keep);
    return (PyObject *)self;
}

static PyObject *routine_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *keywords) {
    static char *names[] = {"chunk_address", "merge_address", "partial_bytes", "keep", NULL};
    unsigned long long chunk, merge = 0;
    long long partial_bytes = 0;
    PyObject *keep = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "K|KLO", names, &chunk, &merge, &partial_bytes, &keep)) return NULL;
    return aa_new_routine((aa_chunk_fn)(uintptr_t)chunk, (aa_merge_fn)(uintptr_t)merge, partial_bytes, keep);
}

aa_routine *aa_routine_of(PyObject *routine) { return &((Routine *)routine)->routine; }

static void routine_dealloc(Routine *self) {
    Py_XDECREF(self->keep);
    aa_free_object(self);
}

static PyType_Slot routine_slots[] = {{Py_tp_new, routine_new}, {Py_tp_dealloc, routine_dealloc}, {0}};
PyType_Spec aa_routine_spec = {"asyncaccel._native.Routine", sizeof(Routine), 0, Py_TPFLAGS_DEFAULT, routine_slots};

/* ---- Job ---- */

void aa_want_job(PyObject *job) {
    if (Py_IS_TYPE(job, aa_job_type) && !((Job *)job)->job.notifies) aa_notify_on_completion(&((Job *)job)->job);
}

static PyObject *job_want(PyObject *self, PyObject *Py_UNUSED(nothing)) { return aa_want_job(self), Py_NewRef(Py_None); }

static PyObject *job_withdraw(Job *self, PyObject *Py_UNUSED(nothing)) { return PyBool_FromLong(aa_withdraw(&self->job)); }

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
static PyType_Slot job_slots[] = {
    {Py_tp_dealloc, aa_free_object}, {Py_tp_methods, job_methods}, {Py_tp_members, job_members}, {0}};
PyType_Spec aa_job_spec = {"asyncaccel._native.Job", sizeof(Job), 0,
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
    if (width < 1 || threads < 1 || length > AA_MAX_PROLOGUE) return aa_wrong_arguments("Worker");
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
    if (count < 1 || count > INT_MAX) return aa_wrong_arguments("set_threads");
    aa_worker_set_threads(self->worker, (int)count);
    Py_RETURN_NONE;
}

bool aa_read_work(PyObject *const *args, aa_work *work) {
    PyObject *routine = args[0], *extent = args[2];
    if (routine == Py_None) return true;
    if (!Py_IS_TYPE(routine, aa_routine_type)) return aa_wrong_arguments("submit");
    work->routine = aa_routine_of(routine);
    work->words = PyBytes_AsString(args[1]);
    work->grain = PyLong_AsLongLong(args[3]);
    if (PyLong_Check(extent)) {
        work->count = PyLong_AsLongLong(extent);
    } else {
        work->phases = (const int64_t *)PyBytes_AsString(extent);
        work->count = PyBytes_Size(extent) / 8 - 1;
    }
    if (PyErr_Occurred()) return false;
    return (work->count >= 0 && work->grain >= 0) || aa_wrong_arguments("submit");
}

bool aa_is_live_worker(PyObject *worker) {
    return Py_IS_TYPE(worker, aa_worker_type) && !aa_worker_is_inherited(((Worker *)worker)->worker);
}

PyObject *aa_submit_job(PyObject *worker, TaskFields *task, const aa_work *work, int32_t priority, bool essential) {
    if (PyErr_Occurred()) return NULL;
    if (!aa_is_live_worker(worker)) return aa_wrong_arguments("submit");
    Py_ssize_t predecessors = PyTuple_Size(task->predecessors), edges = 0;
    Job *job = PyObject_Malloc(sizeof(Job) + (size_t)predecessors * sizeof(aa_edge));
    if (!job) return PyErr_NoMemory();
    PyObject_Init((PyObject *)job, aa_job_type);
    for (Py_ssize_t k = 0; k < predecessors; k++) {
        PyObject *earlier = aa_task_at(task->predecessors, k)->job;
        if (Py_IS_TYPE(earlier, aa_job_type)) job->edges[edges++].job = &((Job *)earlier)->job;
    }
    job->task = (TaskFields *)Py_NewRef((PyObject *)task);
    job->job = (aa_job){.work = *work, .worker = ((Worker *)worker)->worker, .priority = priority, .essential = essential};
    PyObject_GC_UnTrack(task); /* its job keeps it alive, so the cycle collector would search a long backlog in vain */
    aa_submit(&job->job, job->edges, edges);
    return Py_NewRef((PyObject *)job);
}

static AA_FUNCTION(worker_submit) {
    if (count != 6 || !PyObject_TypeCheck(args[0], aa_task_type)) return aa_wrong_arguments("submit");
    TaskFields *task = (TaskFields *)args[0];
    aa_work work = {0};
    if (!aa_read_work(args + 2, &work)) return NULL;
    return aa_submit_job(self, task, &work, (int32_t)PyLong_AsLong(args[1]), task->essential);
}

static PyMethodDef worker_methods[] = {
    {"submit", FASTCALL(worker_submit), NULL},
    {"set_threads", (PyCFunction)worker_set_threads, METH_O, NULL},
    {0},
};
static PyType_Slot worker_slots[] = {
    {Py_tp_new, worker_new}, {Py_tp_dealloc, worker_dealloc}, {Py_tp_methods, worker_methods}, {0}};
PyType_Spec aa_worker_spec = {"asyncaccel._native.Worker", sizeof(Worker), 0, Py_TPFLAGS_DEFAULT, worker_slots};
