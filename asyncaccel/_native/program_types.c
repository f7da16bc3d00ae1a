/* The Python face of cpu_graph.h. _core.pyi documents it. */
#include "binding.h"

#include "runtime/cpu_graph.h"

/* An offer has 15 bits for its count of shares. */
#define MAX_CREW 16384

/* ---- Program ---- */

typedef struct {
    PyObject_HEAD
    aa_cpu_graph *program;
    PyObject *nodes; /* keeps the routines and their words alive */
} Program;

static bool read_node(PyObject *item, int32_t position, aa_graph_node *plan) {
    PyObject *work[4], *earlier;
    if (!PyArg_ParseTuple(item, "OOOOiO!", work, work + 1, work + 2, work + 3, &plan->priority, &PyTuple_Type, &earlier) ||
        !aa_read_work(work, &plan->work))
        return false;
    plan->earlier_count = (int32_t)PyTuple_Size(earlier);
    int32_t *positions = PyMem_Calloc((size_t)plan->earlier_count, sizeof(int32_t));
    if (!(plan->earlier = positions)) return PyErr_NoMemory();
    for (int32_t k = 0; k < plan->earlier_count; k++) {
        long before = PyLong_AsLong(PyTuple_GetItem(earlier, k));
        if (before < 0 || before >= position)
            return PyErr_Format(PyExc_ValueError, "node %d cannot follow %R", position, earlier);
        positions[k] = (int32_t)before;
    }
    return true;
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *nodes;
    int threads, crew;
    if (!PyArg_ParseTuple(args, "O!ii", &PyTuple_Type, &nodes, &threads, &crew)) return NULL;
    Py_ssize_t count = PyTuple_Size(nodes);
    if (count < 1 || count > INT32_MAX / 2 || threads < 1 || crew < threads || crew > MAX_CREW)
        return PyErr_Format(PyExc_ValueError, "no Program has %zd nodes, %d threads and a crew of %d", count, threads, crew);
    aa_graph_node *plans = PyMem_Calloc((size_t)count, sizeof *plans);
    if (!plans) return PyErr_NoMemory();
    int32_t read = 0;
    while (read < count && read_node(PyTuple_GetItem(nodes, read), read, plans + read)) read++;
    Program *self = read == count ? (Program *)PyType_GenericAlloc(type, 0) : NULL;
    if (self) {
        self->nodes = Py_NewRef(nodes);
        self->program = aa_cpu_graph_new(plans, read, threads, crew);
    }
    for (Py_ssize_t k = 0; k < count; k++) PyMem_Free((void *)plans[k].earlier);
    PyMem_Free(plans);
    if (!self || self->program) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void program_dealloc(Program *self) {
    if (self->program) aa_cpu_graph_free(self->program);
    Py_XDECREF(self->nodes);
    aa_free_object(self);
}

static PyType_Slot program_slots[] = {{Py_tp_new, program_new}, {Py_tp_dealloc, program_dealloc}, {0}};
PyType_Spec aa_program_spec = {"asyncaccel._native.Program", sizeof(Program), 0, Py_TPFLAGS_DEFAULT, program_slots};

/* ---- Passes ---- */

typedef struct {
    PyObject_HEAD
    aa_graph_launch passes;
    PyObject *program, *words;
} Passes;

static PyObject *passes_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *program;
    long long count;
    int priority;
    if (!PyArg_ParseTuple(args, "O!Li", aa_program_type, &program, &count, &priority)) return NULL;
    Passes *self = (Passes *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    aa_graph_launch *passes = &self->passes;
    *passes = (aa_graph_launch){((Program *)program)->program, count, priority, -1, count};
    self->program = Py_NewRef(program);
    if (!(self->words = PyBytes_FromStringAndSize((const char *)&passes, sizeof passes))) Py_CLEAR(self);
    return (PyObject *)self;
}

static void passes_dealloc(Passes *self) {
    Py_XDECREF(self->program);
    Py_XDECREF(self->words);
    aa_free_object(self);
}

static PyObject *passes_withdraw(Passes *self, PyObject *Py_UNUSED(nothing)) {
    return PyBool_FromLong(aa_withdraw_graph_launch(&self->passes));
}

static PyMethodDef passes_methods[] = {{"withdraw", (PyCFunction)passes_withdraw, METH_NOARGS, NULL}, {0}};
static PyMemberDef passes_members[] = {
    {"words", T_OBJECT_EX, offsetof(Passes, words), READONLY, NULL},
    {"not_begun", T_LONGLONG, offsetof(Passes, passes.not_begun), READONLY, NULL},
    {"failed_node", T_INT, offsetof(Passes, passes.failed_node), READONLY, NULL},
    {0},
};
static PyType_Slot passes_slots[] = {
    {Py_tp_new, passes_new}, {Py_tp_dealloc, passes_dealloc}, {Py_tp_methods, passes_methods}, {Py_tp_members, passes_members},
    {0}};
PyType_Spec aa_passes_spec = {"asyncaccel._native.Passes", sizeof(Passes), 0, Py_TPFLAGS_DEFAULT, passes_slots};
