"""Loading and aborting MPI, and finding out what this MPI can do."""

from __future__ import annotations

import ctypes
import os
import sys
import time
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

import numpy as np

from .._array import array_ref
from .._errors import CommError
from .._task import graph

#: The largest count that an MPI before version 4 takes.
MAX_COUNT = 2**31 - 1
#: Launchers forward output through pipes, and drop what is still in them when a job aborts.
_OUTPUT_SECONDS = 0.1

#: The job's size as told by Hydra and Slurm's PMI-2, Open MPI, MVAPICH and `srun`.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_SLURM_SIZE_VARIABLE = "SLURM_STEP_NUM_TASKS"
#: Launchers that tell only the rank.
_RANK_VARIABLES = ("PMIX_RANK", "PALS_RANKID", "PMI_RANK")


def _launched_size() -> int | None:
    for name in (*_SIZE_VARIABLES, _SLURM_SIZE_VARIABLE):
        if os.environ.get(name, "").isdigit():
            return int(os.environ[name])
    return None


def is_in_job() -> bool:
    """Whether this process may have MPI peers. Answering starts no MPI."""
    if "mpi4py.MPI" in sys.modules and mpi().Is_initialized() and not mpi().Is_finalized():
        return True
    size = _launched_size()
    return any(name in os.environ for name in _RANK_VARIABLES) if size is None else size > 1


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


def started_mpi() -> Any:
    """`mpi()`, which must be running and able to take calls from our threads."""
    MPI = mpi()
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise CommError(
            "MPI is not running: it has been finalised, or mpi4py.rc.initialize is off; "
            "use a Comm only between MPI.Init_thread() and MPI.Finalize()"
        )
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        level = "FUNNELED" if MPI.Query_thread() == MPI.THREAD_FUNNELED else "SINGLE"
        raise CommError(
            f"MPI runs at MPI_THREAD_{level}, and asyncaccel calls it from several threads; set "
            "mpi4py.rc.thread_level = 'multiple' before importing mpi4py.MPI, or ask "
            "MPI_Init_thread for at least MPI_THREAD_SERIALIZED"
        )
    return MPI


def world() -> Any:
    """`MPI.COMM_WORLD`, unless the launcher and the library turn out not to belong together."""
    comm = started_mpi().COMM_WORLD
    launched = _launched_size() or 1
    if comm.size == 1 < launched:
        raise CommError(
            f"the launcher started {launched} processes, but MPI finds this one alone; "
            "use the mpiexec of the MPI that mpi4py loads, or the right `srun --mpi=`"
        )
    return comm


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
    if is_in_job() and not mpi().Is_finalized():
        time.sleep(_OUTPUT_SECONDS)
        graph.lock.acquire(1)  # to be MPI's only caller, unless its holder is stuck
        mpi().COMM_WORLD.Abort(code)
    os._exit(code)


def is_cuda_aware() -> bool:
    """Whether MPI may be given device pointers. When in doubt, it may not."""
    setting = os.environ.get("ASYNCACCEL_CUDA_AWARE_MPI", "")
    if setting not in ("", "0", "1"):
        raise ValueError(
            f"ASYNCACCEL_CUDA_AWARE_MPI is {setting!r}; set it to 0 or 1, or unset it to ask MPI"
        )
    return setting == "1" if setting else _library_is_cuda_aware()


@cache
def _library_is_cuda_aware() -> bool:
    if "CRAY MPICH" in mpi().Get_library_version().upper():
        # Cray's needs this switch, and a transport library that is linked in separately.
        with open("/proc/self/maps") as loaded:
            has_transport = "libmpi_gtl_cuda" in loaded.read()
        return has_transport and os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"
    # A look-up through mpi4py's extension also searches the MPI that it is linked to.
    query = getattr(ctypes.CDLL(mpi().__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1


def collectives_take_device() -> bool:
    """Whether CUDA support, if any, reaches the nonblocking collectives that only move data."""
    vendor, version = mpi().get_vendor()
    return bool(vendor != "Open MPI" or version >= (5,))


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
