/* The Python face of the core, on the stable ABI. _core.pyi documents it. */
#include "binding.h"

#include "runtime/cpu_graph.h"

#define DEFINE_TYPE(name) PyTypeObject *aa_##name##_type;
AA_TYPES(DEFINE_TYPE)

static AA_WITHOUT_ARGUMENTS(ring) { return aa_notify(), Py_NewRef(Py_None); }
static AA_WITHOUT_ARGUMENTS(clear_bell) { return aa_wakeup_clear(), Py_NewRef(Py_None); }
static AA_WITHOUT_ARGUMENTS(busy_cores) { return PyLong_FromLong(aa_busy_cores()); }
static AA_WITHOUT_ARGUMENTS(rings) { return PyLong_FromUnsignedLongLong(aa_notifications()); }
static AA_WITHOUT_ARGUMENTS(bell_descriptor) { return PyLong_FromLong(aa_wakeup_descriptor()); }

static AA_WITHOUT_ARGUMENTS(reset) {
    aa_graph_reset();
    aa_worker_reset();
    aa_pool_reset();
    return aa_wakeup_open() ? Py_NewRef(Py_None) : PyErr_SetFromErrno(PyExc_OSError);
}

static PyMethodDef functions[] = {
    {"pack", FASTCALL(aa_pack), NULL},
    {"plain_bytes", FASTCALL(aa_plain_bytes), NULL},
    {"launch", FASTCALL(aa_launch), NULL},
    {"address", aa_address, METH_O, NULL},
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

static bool add_types(PyObject *module) {
#define ADD_TYPE(name) \
    if (!add_type(module, &aa_##name##_spec, &aa_##name##_type)) return false;
    AA_TYPES(ADD_TYPE)
    return true;
}

static bool add_functions(PyObject *module) {
    return PyModule_AddFunctions(module, aa_graph_functions) == 0 && PyModule_AddFunctions(module, aa_awaiting_functions) == 0 &&
           PyModule_AddFunctions(module, aa_stream_functions) == 0;
}

static bool add_constants(PyObject *module) {
#define ADD_WORD(name) add(module, #name, PyLong_FromLongLong(AA_##name))
    return add(module, "COPY", aa_new_routine(aa_copy, NULL, 0, NULL)) &&
           add(module, "RUN_PASSES", aa_new_routine(aa_run_graph, NULL, 0, NULL)) &&
           ADD_WORD(SUCCEEDED) && ADD_WORD(WITHDRAWN) && ADD_WORD(NO_THREAD) && ADD_WORD(NO_MEMORY);
}

PyMODINIT_FUNC PyInit__core(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "asyncaccel._native._core", .m_size = -1, .m_methods = functions};
    PyObject *module = aa_objects_init() && aa_pack_init() ? PyModule_Create(&definition) : NULL;
    if (module && !(add_types(module) && add_functions(module) && add_constants(module) && aa_succeeded(reset(module, NULL))))
        Py_CLEAR(module);
    return module;
}
