"""The MPI functions that the C runtime calls: the library's own, or else ones through mpi4py."""

from __future__ import annotations

import ctypes
import gc
import os
from collections.abc import Callable
from ctypes import c_int, c_size_t
from functools import cache
from typing import Any

from .. import _native
from .._task.failure import log
from .library import entry_point, mpi

#: runtime/requests.c has room for a status of this size.
_Status = c_int * 32
#: The parameters of `_native.MPI_FUNCTIONS`: each an int, or else a word for a handle or a pointer.
_PARAMETERS = ("wiwiiww", "wiwiiww", "wwiwwww", "ww", "iwwww", "w", "ww", "www")
_TYPES = [
    ctypes.CFUNCTYPE(c_int, *(c_int if each == "i" else c_size_t for each in parameters))
    for parameters in _PARAMETERS
]


@cache
def install() -> object:
    """Fill the runtime's table. The result keeps its functions alive."""
    MPI, setting = mpi(), os.environ.get("ASYNCACCEL_MPI_CALLS", "")
    if setting not in ("", "mpi4py"):
        raise ValueError(f"ASYNCACCEL_MPI_CALLS is {setting!r}; set it to mpi4py, or unset it")
    table = None if setting else _tested_entry_points()
    functions, *layout = table or _through_mpi4py()
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    _native.set_mpi_table(addresses, MPI.BYTE.handle, MPI.ANY_SOURCE, MPI.ANY_TAG, *layout)
    return functions


def _tested_entry_points() -> tuple[list[Any], int, int, int] | None:
    """The functions, the size of a handle, and where a status has its source and its tag."""
    MPI = mpi()
    status = MPI.Status()
    status.source, status.tag = 12345, 23456
    try:
        found = [entry_point(f"MPI_{name}") for name in _native.MPI_FUNCTIONS]
        if None in found:
            raise ValueError(f"it has no MPI_{_native.MPI_FUNCTIONS[found.index(None)]}")
        functions = [ctypes.cast(each, kind) for each, kind in zip(found, _TYPES, strict=True)]
        fields = list((c_int * (MPI._sizeof(status) // 4)).from_address(MPI._addressof(status)))
        source_at, tag_at = fields.index(status.source), fields.index(status.tag)
        if len(fields) > len(_Status()) or not _works(functions, source_at, tag_at):
            raise ValueError("a message to this process itself went wrong")
    except (AttributeError, OSError, ValueError) as error:
        log.info("MPI is called through mpi4py, as calling it directly has failed: %s", error)
        return None
    return functions, MPI._sizeof(MPI.Request), 4 * source_at, 4 * tag_at


def _works(functions: list[Any], source_at: int, tag_at: int) -> bool:
    MPI, at = mpi(), ctypes.addressof
    isend, irecv, _, _, testany, cancel, test_cancelled, get_count = functions
    comm, byte = MPI.COMM_SELF.Dup(), MPI.BYTE.handle
    sent, got, count, cancelled, index = c_int(77), c_int(), c_int(), c_int(), c_int()
    send, receive, status = c_size_t(), c_size_t(), _Status()

    def ends(request: c_size_t) -> bool:
        flag = c_int()
        test = (testany(1, at(request), at(index), at(flag), at(status)) for _ in range(10_000))
        return next((not code for code in test if code or flag.value), False)

    try:
        return (
            not irecv(at(got), 4, byte, MPI.ANY_SOURCE, MPI.ANY_TAG, comm.handle, at(receive))
            and not isend(at(sent), 4, byte, 0, 5, comm.handle, at(send))
            and ends(send)
            and ends(receive)
            and not get_count(at(status), byte, at(count))
            and (got.value, count.value, status[source_at], status[tag_at]) == (77, 4, 0, 5)
            and not irecv(at(got), 4, byte, 0, 6, comm.handle, at(receive))
            and not cancel(at(receive))
            and ends(receive)
            and not test_cancelled(at(status), at(cancelled))
            and bool(cancelled.value)
        )
    finally:
        comm.Free()


def _through_mpi4py() -> tuple[list[Any], int, int, int]:
    """A handle is then a word, and a status is four ints: source, tag, count and cancelled."""
    MPI, word, number = mpi(), c_size_t.from_address, c_int.from_address
    comm_of, request_of = MPI.Comm.fromhandle, MPI.Request.fromhandle

    def memory(address: int, count: int, handle: int) -> tuple[Any, int, Any]:
        datatype = MPI.Datatype.fromhandle(handle)
        return MPI.buffer.fromaddress(address, count * datatype.size), count, datatype

    def isend(data: int, count: int, kind: int, peer: int, tag: int, comm: int, out: int) -> None:
        word(out).value = comm_of(comm).Isend(memory(data, count, kind), peer, tag).handle

    def irecv(data: int, count: int, kind: int, peer: int, tag: int, comm: int, out: int) -> None:
        word(out).value = comm_of(comm).Irecv(memory(data, count, kind), peer, tag).handle

    def iallreduce(own: int, to: int, count: int, kind: int, op: int, comm: int, out: int) -> None:
        buffers = memory(own, count, kind), memory(to, count, kind)
        word(out).value = comm_of(comm).Iallreduce(*buffers, MPI.Op.fromhandle(op)).handle

    def ibarrier(comm: int, out: int) -> None:
        word(out).value = comm_of(comm).Ibarrier().handle

    def testany(count: int, handles: int, index: int, flag: int, out: int) -> None:
        status = MPI.Status()
        for place, handle in enumerate((c_size_t * count).from_address(handles)):
            number(index).value = place  # also if the test raises
            if request_of(handle).Test(status):
                fields = status.source, status.tag, status.count, status.Is_cancelled()
                _Status.from_address(out)[:4] = list(fields)
                return
        number(index).value = -1

    def cancel(request: int) -> None:
        request_of(word(request).value).Cancel()

    def test_cancelled(status: int, out: int) -> None:
        number(out).value = _Status.from_address(status)[3]

    def get_count(status: int, kind: int, out: int) -> None:
        number(out).value = _Status.from_address(status)[2]

    calls = isend, irecv, iallreduce, ibarrier, testany, cancel, test_cancelled, get_count
    functions = [kind(_giving_code(call)) for kind, call in zip(_TYPES, calls, strict=True)]
    return functions, ctypes.sizeof(c_size_t), 0, 4


def _giving_code(call: Any) -> Callable[..., int]:
    def give_code(*args: int) -> int:
        # A destructor might wait for the graph's lock, whose holder may be waiting for MPI's.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            call(*args)
        except Exception as error:
            return int(getattr(error, "error_code", mpi().ERR_OTHER))
        finally:
            if was_collecting:
                gc.enable()
        return 0

    return give_code
