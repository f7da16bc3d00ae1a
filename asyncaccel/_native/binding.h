/* What the files that face Python share. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define FASTCALL(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

int aa_pack_init(void);
PyObject *aa_pack(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *aa_address(PyObject *module, PyObject *array);
