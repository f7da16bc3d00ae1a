/* The graph's lock: re-entrant, and it keeps Ctrl-C waiting until it is released.
 *
 * Python raises KeyboardInterrupt between any two statements, which would leave the graph half changed. A handler
 * set from Python cannot prevent that, as asyncio and trio handle Ctrl-C only while they find the default one. So
 * ours goes in front of Python's at the level of C, where nobody sees it.
 */
#include "binding.h"

#include <signal.h>
#include <stdatomic.h>

static PyThread_type_lock mutex;
/* Both are guarded by the GIL. */
static unsigned long owner;
static int depth;

static unsigned long main_thread;
static atomic_bool main_thread_is_inside, interrupt_is_waiting;
static void (*pythons_handler)(int);

static void on_interrupt(int number) {
    bool is_second = atomic_exchange(&interrupt_is_waiting, true); /* which is not kept waiting */
    if ((is_second || !main_thread_is_inside) && atomic_exchange(&interrupt_is_waiting, false)) pythons_handler(number);
}

static void leave_main_thread(void) {
    main_thread_is_inside = false;
    if (interrupt_is_waiting && atomic_exchange(&interrupt_is_waiting, false)) PyErr_SetInterrupt();
}

/* 1 if it has the lock, 0 after `microseconds` (unless negative), -1 with an exception. */
int aa_lock_graph(long long microseconds) {
    unsigned long self = PyThread_get_thread_ident();
    if (depth && owner == self) return depth++, 1;
    bool is_main = self == main_thread;
    int acquired = 1;
    if (is_main) {
        main_thread_is_inside = true;
        if (PyErr_CheckSignals()) acquired = -1; /* one that came just before */
        if (!main_thread_is_inside) main_thread_is_inside = true; /* its handler used the lock */
    }
    if (acquired > 0 && !PyThread_acquire_lock(mutex, NOWAIT_LOCK)) {
        Py_BEGIN_ALLOW_THREADS
        acquired = PyThread_acquire_lock_timed(mutex, microseconds, 0) == PY_LOCK_ACQUIRED;
        Py_END_ALLOW_THREADS
    }
    if (acquired > 0) owner = self, depth = 1;
    else if (is_main) leave_main_thread();
    return acquired;
}

void aa_unlock_graph(void) {
    if (--depth) return;
    PyThread_release_lock(mutex);
    if (owner == main_thread) leave_main_thread();
}

static PyObject *lock_acquire(PyObject *Py_UNUSED(self), PyObject *const *args, Py_ssize_t count) {
    double seconds = count ? PyFloat_AsDouble(args[0]) : -1;
    int acquired = count && PyErr_Occurred() ? -1 : aa_lock_graph(seconds < 0 ? -1 : (long long)(seconds * 1e6));
    return acquired < 0 ? NULL : PyBool_FromLong(acquired);
}

static PyObject *lock_release(PyObject *Py_UNUSED(self), PyObject *const *Py_UNUSED(args), Py_ssize_t Py_UNUSED(count)) {
    if (!depth || owner != PyThread_get_thread_ident()) return PyErr_Format(PyExc_RuntimeError, "this thread does not hold the lock");
    aa_unlock_graph();
    Py_RETURN_NONE;
}

static PyObject *lock_reset(PyObject *Py_UNUSED(self), PyObject *thread) {
    main_thread = PyLong_AsUnsignedLong(thread);
    if (PyErr_Occurred()) return NULL;
    depth = 0;
    main_thread_is_inside = interrupt_is_waiting = false;
    mutex = PyThread_allocate_lock(); /* after a fork the old one may be held by a thread that is gone */
    return mutex ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *lock_guard_interrupts(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(nothing)) {
    struct sigaction action;
    sigaction(SIGINT, NULL, &action);
    bool is_function = !(action.sa_flags & SA_SIGINFO) && action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
    if (!pythons_handler && is_function) pythons_handler = action.sa_handler;
    /* Any later handler but that one may itself call ours. */
    if (is_function && action.sa_handler == pythons_handler) {
        action.sa_handler = on_interrupt;
        sigaction(SIGINT, &action, NULL);
    }
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"acquire", FASTCALL(lock_acquire), NULL},
    {"__enter__", FASTCALL(lock_acquire), NULL},
    {"release", FASTCALL(lock_release), NULL},
    {"__exit__", FASTCALL(lock_release), NULL},
    {"reset", lock_reset, METH_O, NULL},
    {"guard_interrupts", lock_guard_interrupts, METH_NOARGS, NULL},
    {0},
};
static PyType_Slot slots[] = {{Py_tp_methods, methods}, {0}};
PyType_Spec aa_lock_spec = {"asyncaccel._native.GraphLock", sizeof(PyObject), 0, Py_TPFLAGS_DEFAULT, slots};
