"""What every task passes through, from its call to its end. docs/design.md gives the tour.

It is one module because its parts share the C runtime's state and call each other inline.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyObject_CheckBuffer
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE, PyList_New
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc, PyMem_Realloc
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject, traverseproc, visitproc
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_DECREF, Py_INCREF
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport INT32_MAX, INT64_MAX, int32_t, int64_t, uint8_t, uint64_t, uintptr_t
from libc.stdint cimport uint16_t, uint32_t
from libc.stdlib cimport free, getenv as c_getenv, llabs
from libc.string cimport memcpy, memset

from .externs cimport *

import logging
import os
import signal
import threading
import weakref
from asyncio import Future, InvalidStateError
from collections.abc import Iterable
from functools import partial
from itertools import islice
from types import TracebackType

import numpy as np

from .._errors import ClosedError, DependencyError, DeviceError, Error, TaskCancelled

cnp.import_array()

include "lock.pxi"
include "operation.pxi"
include "failure.pxi"
include "task.pxi"
include "graph.pxi"
include "progress.pxi"
include "arrays.pxi"
include "dlpack.pxi"
include "template.pxi"
include "captures.pxi"
include "binder.pxi"
include "executor.pxi"
include "cpu.pxi"
include "cuda.pxi"
include "cuda_loop.pxi"
include "cuda_context.pxi"
include "cuda_stream.pxi"
include "submit.pxi"
include "requests.pxi"
include "program.pxi"


def getenv(str name not None):
    """`os.environ.get` takes a microsecond, and opening a queue looks at a dozen variables."""
    cdef const char *value = c_getenv(name.encode())
    return None if value == NULL else os.fsdecode(value)


cdef start_runtime():
    aa_worker_reset()
    aa_pool_reset()
    aa_requests_reset()
    if not aa_wakeup_open():
        PyErr_SetFromErrno(OSError)


def reset_after_fork():
    """Forget the parent's threads and jobs, and fail its tasks."""
    global fork_generation, has_mpi, pending_programs
    fork_generation += 1
    has_mpi, pending_programs = False, 0
    to_yield.clear()
    start_runtime()
    reset_lock(PyThread_get_thread_ident())
    disown_tasks()
    pollers.clear()


start_runtime()
reset_lock(threading.main_thread().ident)
