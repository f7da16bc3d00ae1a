/* The storage of a Task. It is here so that express.c can reach it; _core.pyi says what each field means. */
#include "binding.h"

#include <structmember.h>

static PyObject *package_directory, *HELD;

#define OBJECT_FIELD(field) {"_" #field, T_OBJECT_EX, offsetof(TaskFields, field), 0, NULL},
#define PLAIN_FIELD(field, type) {"_" #field, type, offsetof(TaskFields, field), 0, NULL},

static PyMemberDef members[] = {
    AA_TASK_OBJECTS(OBJECT_FIELD)
    PLAIN_FIELD(ordered, T_INT) PLAIN_FIELD(cursor, T_INT) PLAIN_FIELD(offset, T_INT)
    PLAIN_FIELD(resolved, T_BOOL) PLAIN_FIELD(timed, T_BOOL) PLAIN_FIELD(essential, T_BOOL) {0},
};

void aa_set(PyObject **field, PyObject *value) {
    PyObject *old = *field;
    *field = Py_NewRef(value);
    Py_XDECREF(old);
}

static bool is_ours(PyObject *code) {
    static PyObject *last_ours, *last_theirs; /* a loop submits from the same places again and again */
    if (code == last_ours || code == last_theirs) return code == last_ours;
    PyObject *file = PyObject_GetAttr(code, aa_names.co_filename);
    bool ours = file && package_directory && PyUnicode_Tailmatch(file, package_directory, 0, PY_SSIZE_T_MAX, -1) == 1;
    Py_XDECREF(file);
    aa_set(ours ? &last_ours : &last_theirs, code);
    return ours;
}

/* Notes the innermost call from outside the package. Its line is worked out only if it is ever shown. */
bool aa_note_origin(TaskFields *task) {
    PyObject *frame = Py_XNewRef((PyObject *)PyEval_GetFrame());
    while (frame && frame != Py_None) {
        PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        bool ours = is_ours(code);
        PyObject *found = PyErr_Occurred() ? NULL : PyObject_GetAttr(frame, ours ? aa_names.f_back : aa_names.f_lasti);
        if (found && !ours) {
            aa_set(&task->code, code);
            task->offset = (int)PyLong_AsLong(found);
            Py_CLEAR(found);
        }
        Py_DECREF(code);
        Py_DECREF(frame);
        frame = found;
    }
    Py_XDECREF(frame);
    return !PyErr_Occurred();
}

TaskFields *aa_new_task(PyTypeObject *type, PyObject *operation, PyObject *group, PyObject *lane) {
    TaskFields *task = (TaskFields *)PyType_GenericAlloc(type, 0);
    if (!task) return NULL;
    task->operation = Py_NewRef(operation);
    task->group = Py_NewRef(group);
    task->lane = Py_NewRef(lane);
    task->state = Py_NewRef(HELD);
    task->predecessors = PyTuple_New(0);
#define NONE_BY_DEFAULT(field) \
    if (!task->field) task->field = Py_NewRef(Py_None);
    AA_TASK_OBJECTS(NONE_BY_DEFAULT)
    return task;
}

static PyObject *task_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"operation", "group", "lane", "name", "timed", "keep", "essential", NULL};
    PyObject *operation, *group, *lane = Py_None, *name = Py_None, *keep = Py_None;
    int timed = 0, essential = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OO|OOpOp", names, &operation, &group, &lane, &name, &timed, &keep, &essential))
        return NULL;
    PyObject *internal = PyObject_GetAttr(group, aa_names.internal);
    TaskFields *task = internal ? aa_new_task(type, operation, group, lane) : NULL;
    if (task) {
        aa_set(&task->name, name);
        PyObject *kept = PyList_Check(keep) ? PyList_AsTuple(keep) : Py_NewRef(keep); /* the caller may reuse a list */
        if (kept) aa_set(&task->keep, kept);
        Py_XDECREF(kept);
        task->timed = (char)timed, task->essential = (char)essential;
        if (!kept || (internal != Py_True && !aa_note_origin(task))) Py_CLEAR(task);
    }
    Py_XDECREF(internal);
    return (PyObject *)task;
}

static int task_traverse(TaskFields *task, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)task));
#define VISIT(field) Py_VISIT(task->field);
    AA_TASK_OBJECTS(VISIT)
    return 0;
}

static int task_clear(TaskFields *task) {
#define CLEAR(field) Py_CLEAR(task->field);
    AA_TASK_OBJECTS(CLEAR)
    return 0;
}

static void task_dealloc(TaskFields *task) {
    PyTypeObject *type = Py_TYPE((PyObject *)task);
    PyObject_GC_UnTrack(task);
    task_clear(task);
    PyObject_GC_Del(task);
    Py_DECREF((PyObject *)type);
}

static PyType_Slot slots[] = {
    {Py_tp_new, task_new},     {Py_tp_dealloc, task_dealloc}, {Py_tp_traverse, task_traverse},
    {Py_tp_clear, task_clear}, {Py_tp_members, members},      {0},
};
PyType_Spec aa_task_fields_spec = {"asyncaccel._native.TaskFields", sizeof(TaskFields), 0,
                                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};

void aa_task_fields_connect(PyObject *directory, PyObject *held) {
    aa_set(&package_directory, directory);
    aa_set(&HELD, held);
}
