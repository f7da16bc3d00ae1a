/* Waiting: for a moment, which would cost more in Python than what it waits for, or asleep. */
#include "binding.h"

#include <sched.h>

/* Until then, this thread's event loop can spare the time for awaits that do not suspend. */
static _Thread_local int64_t turn_ends;

static int64_t nanoseconds(PyObject *seconds) { return (int64_t)(PyFloat_AsDouble(seconds) * 1e9); }

/* ---- Ended: the iterator of an await that is over at once ---- */

#define ENDED_OBJECTS(X) X(value)

typedef struct {
    PyObject_HEAD
    ENDED_OBJECTS(AA_OBJECT)
} Ended;

static PySendResult ended_send(Ended *self, PyObject *Py_UNUSED(sent), PyObject **result) {
    *result = Py_NewRef(self->value);
    return PYGEN_RETURN;
}

static PyObject *ended_next(Ended *self) {
    /* Raised as an object, since a tuple or an exception would be taken for something else. */
    PyObject *stop = self->value == Py_None ? NULL : PyObject_CallFunctionObjArgs(PyExc_StopIteration, self->value, NULL);
    if (stop) PyErr_SetObject(PyExc_StopIteration, stop);
    Py_XDECREF(stop);
    return NULL;
}

AA_RECORD(aa_ended_spec, Ended, ENDED_OBJECTS, {Py_tp_iter, PyObject_SelfIter}, {Py_tp_iternext, ended_next},
          {Py_am_send, ended_send});

PyObject *aa_await_task(TaskFields *task) {
    if (!task->resolved || task->failure != Py_None || PyList_Size(aa_graph.observers) || aa_now() >= turn_ends)
        return PyObject_CallMethodObjArgs((PyObject *)task, aa_names._await, NULL);
    Ended *ended = aa_new_record(aa_ended_type, 1);
    if (ended) aa_set(&ended->value, task->value);
    return (PyObject *)ended;
}

/* ---- functions ---- */

static PyObject *end_turn_at(PyObject *Py_UNUSED(module), PyObject *seconds) {
    turn_ends = nanoseconds(seconds);
    return aa_none_if(!PyErr_Occurred());
}

static PyObject *spin(PyObject *Py_UNUSED(module), PyObject *awaited) {
    if (awaited != Py_None && !Py_IS_TYPE(awaited, aa_job_type)) return aa_wrong_arguments("spin");
    aa_job *job = awaited == Py_None ? NULL : &((Job *)awaited)->job;
    aa_expect_wait();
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

/* A yield that takes longer has lent the core, perhaps to a peer. That may stretch a limit by so many times itself. */
#define BARE_YIELD_NS 4000
#define LOANS 6

static AA_FUNCTION(retry) {
    if (count != 3) return aa_wrong_arguments("retry");
    int64_t began = aa_now(), limit = nanoseconds(args[2]);
    if (PyErr_Occurred()) return NULL;
    for (int64_t lent = 0;;) {
        PyObject *outcome = PyObject_CallFunctionObjArgs(args[0], args[1], NULL);
        if (outcome != Py_False) return outcome;
        int64_t before = aa_now();
        /* A yield would give a running kernel a whole time slice. */
        if (aa_busy_cores() ? before - began > AA_BUSY_NS : !aa_spin_again(began, limit + lent)) return outcome;
        int64_t paused = aa_now() - before;
        if (paused > BARE_YIELD_NS) lent = lent + paused < LOANS * limit ? lent + paused : LOANS * limit;
        Py_DECREF(outcome);
    }
}

static AA_WITHOUT_ARGUMENTS(give_way) {
    Py_BEGIN_ALLOW_THREADS
    sched_yield();
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static AA_FUNCTION(doze) {
    if (count != 2) return aa_wrong_arguments("doze");
    uint64_t rings = PyLong_AsUnsignedLongLong(args[0]);
    int64_t timeout = nanoseconds(args[1]);
    if (PyErr_Occurred()) return NULL;
    Py_BEGIN_ALLOW_THREADS
    aa_wait_for_notification(rings, timeout);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *halt(PyObject *Py_UNUSED(module), PyObject *seconds) {
    int64_t timeout = nanoseconds(seconds);
    if (PyErr_Occurred()) return NULL;
    bool quiet;
    Py_BEGIN_ALLOW_THREADS
    quiet = aa_halt(timeout);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(quiet);
}

PyMethodDef aa_awaiting_functions[] = {
    {"end_turn_at", end_turn_at, METH_O, NULL},
    {"spin", spin, METH_O, NULL},
    {"retry", FASTCALL(retry), NULL},
    {"give_way", give_way, METH_NOARGS, NULL},
    {"doze", FASTCALL(doze), NULL},
    {"halt", halt, METH_O, NULL},
    {0},
};
