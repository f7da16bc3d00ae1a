"""Loading and aborting MPI, and finding out what this MPI can do."""

from __future__ import annotations

import ctypes
import importlib.util
import multiprocessing
import os
import sys
import time
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

import numpy as np

from .._array import array_ref
from .._backend.placement import is_told_a_rank, launched_size
from .._errors import CommError
from .._native import mpi_lock
from .._task import graph
from .._task.environment import switch

#: The largest count that an MPI before version 4 takes.
MAX_COUNT = 2**31 - 1
#: Launchers forward output through pipes, and drop what is still in them when a job aborts.
_OUTPUT_SECONDS = 0.1

#: Holds the pid of the process that is the rank. Its children inherit the launcher's variables, and
#: would otherwise take themselves for that rank too.
_RANK_PROCESS_VARIABLE = "ASYNCACCEL_RANK_PROCESS"
_OPEN_MPI_CUDA_VARIABLE = "OMPI_MCA_opal_cuda_support"


def _is_started() -> bool:
    return "mpi4py.MPI" in sys.modules and mpi().Is_initialized() and not mpi().Is_finalized()


def is_ranks_child() -> bool:
    """Whether `multiprocessing` started this process from a rank, whose variables it inherited."""
    is_child = multiprocessing.parent_process() is not None
    return is_child and os.environ.get(_RANK_PROCESS_VARIABLE, str(os.getpid())) != str(os.getpid())


def is_in_job() -> bool:
    """Whether MPI must be asked if this process has peers. Answering starts no MPI."""
    if is_ranks_child():
        return False
    if _is_started():
        return True
    launched = launched_size()
    if launched is None and not is_told_a_rank():
        return False
    if multiprocessing.parent_process() is not None and launched != 1:
        raise CommError(
            "multiprocessing started this process under an MPI launcher, so it may be the rank or "
            "the rank's helper; import mpi4py.MPI here to make it the rank, or call aa.run or "
            "aa.Comm in the parent first"
        )
    return launched != 1 or importlib.util.find_spec("mpi4py") is not None


@cache
def mpi() -> Any:
    """The module `mpi4py.MPI`."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise CommError(
            f"MPI is needed here, and mpi4py cannot be loaded ({error}); install asyncaccel[mpi] "
            "and an MPI library, or use threads: aa.run(main, ranks_per_process=n) without mpiexec"
        ) from error
    return MPI


def running_mpi() -> Any:
    MPI = mpi()
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise CommError(
            "MPI is not running: it has been finalised, or mpi4py.rc.initialize is off; "
            "use a Comm only between MPI.Init_thread() and MPI.Finalize()"
        )
    os.environ[_RANK_PROCESS_VARIABLE] = str(os.getpid())
    return MPI


def started_mpi() -> Any:
    """`mpi()`, which must be running and able to take calls from our threads."""
    MPI = running_mpi()
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        level = "FUNNELED" if MPI.Query_thread() == MPI.THREAD_FUNNELED else "SINGLE"
        raise CommError(
            f"MPI runs at MPI_THREAD_{level}, and asyncaccel calls it from several threads; set "
            "mpi4py.rc.thread_level = 'multiple' before importing mpi4py.MPI, or ask "
            "MPI_Init_thread for at least MPI_THREAD_SERIALIZED"
        )
    return MPI


def is_ours_to_call() -> bool:
    """Whether we may call MPI while the application may be doing so too."""
    return not _is_started() or mpi().Query_thread() == mpi().THREAD_MULTIPLE


def world() -> Any:
    """`MPI.COMM_WORLD`, unless the launcher and the library turn out not to belong together."""
    comm = running_mpi().COMM_WORLD
    launched = launched_size() or 1
    if comm.size == 1 < launched:
        raise CommError(
            f"the launcher started {launched} processes, but MPI finds this one alone; "
            "use the mpiexec of the MPI that mpi4py loads, or the right `srun --mpi=`"
        )
    return comm


def tag_bound() -> int:
    with mpi_lock:
        return int(mpi().COMM_WORLD.Get_attr(mpi().TAG_UB))


def survives_truncation(comm: Any) -> bool:
    """Whether a plain receive may be posted before the length of its message is known."""
    MPI = mpi()
    if MPI.get_vendor()[0] == "Open MPI":  # 5.0 writes all of it, past the end of the buffer
        return False
    handlers = [each.Get_errhandler() for each in (comm, MPI.COMM_WORLD, MPI.COMM_SELF)]
    all_return = all(handler == MPI.ERRORS_RETURN for handler in handlers)
    for handler in handlers:
        handler.Free()
    return all_return


def checked_communicator(mpi_comm: Any) -> Any:
    """The communicator that an application has given, by default the world."""
    MPI = started_mpi()
    if mpi_comm is None:
        return world()
    if not isinstance(mpi_comm, MPI.Intracomm):
        raise TypeError(
            f"Comm wraps an mpi4py intracommunicator, not {type(mpi_comm).__name__}; "
            "Merge() makes one of an intercommunicator"
        )
    if not mpi_comm:
        raise ValueError("the communicator is null or has been freed; this rank is not part of it")
    return mpi_comm


def abort(code: int) -> NoReturn:
    """End every process of the job, or this one if it is alone."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    if _is_started() and not is_ranks_child():
        time.sleep(_OUTPUT_SECONDS)
        graph.lock.acquire(1)  # to be MPI's only caller, unless its holder is stuck
        mpi().COMM_WORLD.Abort(code)
    os._exit(code)


def entry_point(name: str) -> Any:
    """The C function that mpi4py's own calls of that name reach, or None.

    A preloaded layer, such as a profiler, comes first: it must see the runtime's calls too, or it
    would be asked to test requests that it never saw posted. Then comes the MPI that mpi4py's
    extension is linked to.
    """
    functions = (getattr(ctypes.CDLL(path), name, None) for path in (None, mpi().__file__))
    return next((function for function in functions if function is not None), None)


def is_cuda_aware() -> bool:
    """Whether MPI may be given device pointers. When in doubt, it may not."""
    is_on = switch("ASYNCACCEL_CUDA_AWARE_MPI")
    return _library_is_cuda_aware() if is_on is None else is_on


@cache
def _library_is_cuda_aware() -> bool:
    if "CRAY MPICH" in mpi().Get_library_version().upper():
        # Cray's needs this switch, and a transport library that is linked in separately.
        with open("/proc/self/maps") as loaded:
            has_transport = "libmpi_gtl_cuda" in loaded.read()
        return has_transport and os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"
    query = entry_point("MPIX_Query_cuda_support")
    if query is None or query() != 1:
        return False
    vendor, version = mpi().get_vendor()
    if vendor == "Open MPI" and version < (5,):
        # That answer only says how it was built. Some builds switch the support off in a file.
        return os.environ.get(_OPEN_MPI_CUDA_VARIABLE, "").lower() in ("1", "true")
    return True


def collectives_take_device() -> bool:
    """Whether CUDA support, if any, reaches the nonblocking collectives that only move data."""
    return bool(mpi().get_vendor()[0] != "Open MPI")  # whose manual lists them as not supported


def memory_of(array: Any) -> Any:
    """A C-contiguous array as mpi4py should get it, which then asks CuPy nothing about streams."""
    if isinstance(array, np.ndarray):
        return array
    return mpi().buffer.fromaddress(array_ref(array).pointer, array.nbytes)


def byte_range_type(offset: int, size: int) -> Any:
    """A new datatype of which one item covers `size` bytes at `offset`, however many they are."""
    MPI = mpi()
    unit = (MAX_COUNT + 1) // 2
    units, rest = divmod(size, unit)
    block = MPI.BYTE.Create_contiguous(unit)
    places = [offset, offset + units * unit]
    whole = MPI.Datatype.Create_struct([units, rest], places, [block, MPI.BYTE]).Commit()
    block.Free()
    return whole


def post_bytes(post: Any, array: Any, *args: Any) -> Any:
    """Call `post(buffer, *args)` on the bytes of a C-contiguous array of any size."""
    if array.nbytes <= MAX_COUNT:
        return post((array if type(array) is np.ndarray else memory_of(array), mpi().BYTE), *args)
    whole = byte_range_type(0, array.nbytes)
    try:
        return post((memory_of(array), 1, whole), *args)
    finally:
        whole.Free()  # MPI keeps it for as long as the request needs it
