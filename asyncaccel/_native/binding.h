/* What the files that face Python share. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stddef.h>

#include "core.h"

#define FASTCALL(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

/* ---- module.c ---- */

#define AA_NAMES(X) \
    X(closed) X(co_filename) X(express) X(f_back) X(f_lasti) X(internal) X(is_passive) X(label) X(on_busy) X(priority) X(submitted) X(tail) \
    X(unfinished) X(worker)
#define AA_OBJECT(name) PyObject *name;

/* Interned attribute names. */
extern struct aa_names { AA_NAMES(AA_OBJECT) } aa_names;
extern PyObject *aa_zero;

void aa_free_object(void *object);

/* Reads (routine, words, extent, grain), which must outlive the work. */
bool aa_read_work(PyObject *const *args, aa_work *work);
/* False for one that a forked child inherited. */
bool aa_is_live_worker(PyObject *worker);
/* `Worker.submit`; `work` is its last four arguments. */
PyObject *aa_submit_job(PyObject *worker, PyObject *owner, PyObject *const *after, Py_ssize_t after_count, PyObject *priority,
                        bool essential, PyObject *const *work);

/* ---- function.c ---- */

extern PyType_Spec aa_function_spec;

/* ---- lock.c ---- */

extern PyType_Spec aa_lock_spec;

int aa_lock_graph(long long microseconds);
void aa_unlock_graph(void);

/* ---- pack.c ---- */

int aa_pack_init(void);
bool aa_pack_after(const int64_t *leading, int leading_count, PyObject *values, PyObject *describe, PyObject **signature,
                   PyObject **words);
PyObject *aa_pack(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *aa_address(PyObject *module, PyObject *array);

/* ---- program_types.c ---- */

bool aa_add_program_types(PyObject *module);

/* ---- task_fields.c ---- */

#define AA_TASK_OBJECTS(X) \
    X(operation) X(group) X(lane) X(name) X(keep) X(state) X(value) X(failure) X(taint) X(predecessors) \
    X(followers) X(waiters) X(job) X(handle) X(times) X(code)

typedef struct {
    PyObject_HEAD
    AA_TASK_OBJECTS(AA_OBJECT)
    int ordered, cursor, offset;
    char resolved, timed, essential, is_express;
} TaskFields;

extern PyType_Spec aa_task_fields_spec;

void aa_set(PyObject **field, PyObject *value);
void aa_task_fields_connect(PyObject *directory, PyObject *held);
TaskFields *aa_new_task(PyTypeObject *type, PyObject *operation, PyObject *group, PyObject *lane);
bool aa_note_origin(TaskFields *);

/* ---- express.c ---- */

PyObject *aa_connect(PyObject *module, PyObject *args);
PyObject *aa_finished(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *aa_launch(PyObject *module, PyObject *const *args, Py_ssize_t count);
void aa_return_to_collector(PyObject *owner);
bool aa_finish_express(PyObject *owner);
