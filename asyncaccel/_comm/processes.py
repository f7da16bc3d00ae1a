"""The processes of a communicator, and the two MPI communicators that they share."""

from __future__ import annotations

from math import inf
from typing import Any

from .._errors import CommError
from .._native import Communicator, mpi_lock
from .._task import Steps
from . import library, staging, table
from .library import mpi
from .poller import completion, poller
from .ticket import Mismatch

MAX_RANKS_PER_PROCESS = 1024
# The tags on the side communicator. Agreements have 0, and bodies those after the channels'.
#: One for each of a process's ranks, which a peer uses to ask whether that rank has left.
QUESTION_TAGS = range(1, 1 + MAX_RANKS_PER_PROCESS)
THREADS_CHANNEL_TAG = QUESTION_TAGS.stop


class Processes:
    """`comm` carries the program's messages and MPI's collectives.

    `side` carries what no receive of the program's may match, not even with wildcards: agreements,
    halos, the bodies of long messages, and questions to ranks that may have left. A communicator
    that is not ours gets it at its first collective.
    """

    def __init__(self, comm: Any, side: Any = None) -> None:
        MPI = mpi()
        with mpi_lock:
            table.install()
            poller.guard_finalisation()
            self.here: int = comm.Get_rank()
            self.size: int = comm.Get_size()
            self.comm, self.is_ours, bound = comm, side is not None, library.tag_bound()
            if self.is_ours:
                comm.Set_errhandler(MPI.ERRORS_RETURN)
            #: A plain message that is too long for its receive does no more than fail that.
            self.survives_truncation = library.survives_truncation(comm)
        self.channel_tags = range(THREADS_CHANNEL_TAG + 1, bound // 8)
        self.native = Communicator(comm.handle, self.here, self.size, bound // 8, bound)
        self.side: Any = None
        if side is not None:
            self._take_side(side)

    def _take_side(self, side: Any) -> None:
        self.side = side
        self.native.set_side(side.handle)
        with mpi_lock:
            side.Set_errhandler(mpi().ERRORS_RETURN)

    def open_side(self) -> Steps[None]:
        self._take_side((yield from _duplicate(self.comm)))

    def free(self) -> None:
        with mpi_lock:
            for comm in () if poller.is_finalised() else (self.is_ours and self.comm, self.side):
                if comm:
                    comm.Free()

    def duplicate(self) -> Steps[Processes]:
        return (yield from _with_side((yield from _duplicate(self.comm))))

    def duplicate_for_application(self) -> Steps[Any]:
        return (yield from _duplicate(self.comm))

    def split(self, color: int | None, key: int) -> Steps[Processes | None]:
        """MPI's split blocks, so all processes must be known to be on their way here."""
        MPI = mpi()
        number = MPI.UNDEFINED if color is None else color
        try:
            if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
                comm = yield from staging.compute(inf, self.comm.Split, number, key)
            else:
                with mpi_lock:
                    comm = self.comm.Split(number, key)
        except MPI.Exception as error:
            raise _out_of_communicators(error) from error
        return None if color is None else (yield from _with_side(comm))


def _with_side(comm: Any) -> Steps[Processes]:
    try:
        return Processes(comm, (yield from _duplicate(comm)))
    except Mismatch:
        with mpi_lock:
            comm.Free()
        raise


def _duplicate(comm: Any) -> Steps[Any]:
    made: list[Any] = []

    def post() -> Any:
        made.extend(comm.Idup())
        return made[1]

    try:
        yield from completion(post, keep=made)
    except CommError as error:
        if poller.is_finalised():
            raise
        raise _out_of_communicators(error.__cause__ or error) from error.__cause__
    return made[0]


def _out_of_communicators(error: BaseException) -> Mismatch:
    return Mismatch(
        "MPI could not make another communicator, most likely as too many are open: a Comm takes "
        "two, and some MPIs have only 2,048; close those from dup() and split(), on every rank "
        f"(MPI says: {str(error).splitlines()[0]})"
    )
