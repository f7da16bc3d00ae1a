"""The communicator."""

from __future__ import annotations

import importlib.util
from contextlib import suppress
from functools import cache
from types import TracebackType
from typing import Any, NoReturn, Self, Unpack

from .._backend import Device
from .._backend.placement import placement
from .._errors import Error
from .._kernel import Op
from .._native import mpi_lock
from .._task import Operation, Task, graph
from .._task.handle import Handle
from .._task.loops import attach_running_loop
from . import library
from .collectives.launch_reduce import ReduceAcross
from .collectives.local_ranks import LocalRanks
from .collectives.methods import Collectives
from .collectives.splitting import Duplicate, DuplicateForApplication, Split
from .endpoint import Endpoint, RankState, close_dropped
from .leaving import watcher
from .options import Options
from .ownership import this_coroutine
from .point_to_point import PointToPoint
from .processes import Processes
from .rank_map import RankMap


class Comm(PointToPoint, Collectives, Handle):
    """One rank's handle on a group of ranks. `asyncaccel.run` gives each rank one.

    Every operation returns a Task at once, and takes `queue=`, `detached=`, `after=`, `name=`,
    `timed=` and `keep=`. Collectives match by the order of their submission alone, so concurrent
    coroutines each need their own `dup()`; a second one that calls raises `CommError`.

    Args:
        mpi_comm: An mpi4py communicator of an existing application, by default the world. Wrapping
            involves no other rank and copies nothing: messages match the application's own, and it
            remains the application's to free. Use `dup()` for traffic of your own.
    """

    def __init__(self, mpi_comm: Any = None) -> None:
        has_mpi = mpi_comm is not None or library.is_in_job()
        if has_mpi or (importlib.util.find_spec("mpi4py") and not library.is_ranks_child()):
            library.mpi()  # starting MPI is slow, and needs no lock
            has_mpi = True
        close_dropped()
        with graph.lock:
            local_ranks = (
                _wrapped(mpi_comm) if has_mpi else LocalRanks(RankMap.regular(1, 1, 0), None)
            )
            rank = local_ranks.rank_map.here
            self._endpoint = Endpoint(local_ranks, rank, RankState(rank, placement()))
            self._endpoint.close_when_dropped(self)
            if (guard := self._endpoint.member.guard) is not None:
                guard.lend_from(this_coroutine())
        attach_running_loop()

    @classmethod
    def _of(cls, endpoint: Endpoint) -> Self:
        comm = cls.__new__(cls)
        comm._endpoint = endpoint
        return comm

    @classmethod
    def _derived(cls, endpoint: Endpoint) -> Self:
        comm = cls._of(endpoint)
        endpoint.close_when_dropped(comm)
        return comm

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._endpoint.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._endpoint.size

    @property
    def node_rank(self) -> int:
        """This rank's place among the job's ranks on its node. A `split` keeps it."""
        return self._endpoint.rank_state.placement.node_rank

    @property
    def device(self) -> Device:
        """The default device of this rank: the GPU for its `node_rank`, or the CPU."""
        return self._endpoint.rank_state.device()

    def dup(self, *, check: bool = True, **options: Unpack[Options]) -> Task[Self]:
        """A collective that gives a Comm of the same ranks, with traffic of its own.

        Without `check`, its messages and collectives are plain MPI's, and nothing is compared.
        """
        close_dropped()
        return self._endpoint.submit(Duplicate(self._endpoint, self._derived, bool(check)), options)

    def dup_mpi4py(self, **options: Unpack[Options]) -> Task[Any]:
        """A collective that gives an mpi4py communicator of the same ranks, for the caller to free.

        It is for libraries that take one, such as MPI-IO, h5py and PETSc. Every rank raises
        `CommError` if ranks share a process, or if MPI runs below `MPI_THREAD_MULTIPLE`.
        """
        close_dropped()
        return self._endpoint.submit(DuplicateForApplication(self._endpoint), options)

    def split(
        self, color: int | None, key: int = 0, **options: Unpack[Options]
    ) -> Task[Self | None]:
        """A collective that gives a Comm of the ranks with this `color`; `None` for `None`.

        They are numbered by `key`, and then by their rank here.
        """
        close_dropped()
        split = Split(self._endpoint, self._derived, color, key)
        return self._endpoint.submit(split, options)

    def adopt(self) -> None:
        """Let the calling coroutine submit the next collectives, and the exchanges of its halos.

        It is for a program that orders its coroutines itself, and alike on every rank.
        """
        member = self._endpoint.member
        for guard in filter(None, (member.guard, *member.halo_guards)):
            guard.adopt()

    def _begin_collective(self) -> bool:
        endpoint = self._endpoint
        endpoint.begin_call(endpoint.member.guard)
        return endpoint.size > 1

    def _reduce_across(
        self, queue: Any, local: Operation, op: Op | tuple[Op, ...], out: Any
    ) -> Operation:
        endpoint = self._endpoint
        return endpoint.plans.bind_reduction(ReduceAcross, endpoint, queue, local, op, out)

    def aclose(self) -> Task[None]:
        """Refuse new operations, and free the communicator once the pending ones have ended.

        The Task raises the first failure that nobody has seen. It may be repeated. A Comm that the
        program has dropped is closed when the next one is made.
        """
        return self._endpoint.close()

    def close(self) -> None:
        """Like `aclose`, but blocks."""
        self.aclose().wait()

    def abort(self, code: int = 1) -> NoReturn:
        """End every process of the job at once, with the exit status `code`."""
        library.abort(code)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close() if error is None else self._unwind(error)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            self._unwind(error)
            return
        try:
            await self.aclose()
        except BaseException as interruption:
            self._unwind(interruption)
            raise

    def _unwind(self, error: BaseException) -> None:
        """Close without waiting for peers and without raising: `error` is on its way."""
        with suppress(Error):
            self._endpoint.abandon(f"its Comm was left on {type(error).__name__}")
            self._endpoint.close(report=False)

    def __repr__(self) -> str:
        endpoint = self._endpoint
        state = "broken" if endpoint.is_broken else f"{len(endpoint.tickets)} pending"
        return f"<Comm rank {self.rank} of {self.size}: {state}>"


def _wrapped(mpi_comm: Any) -> LocalRanks:
    """The state that all Comms over `mpi_comm` share, since MPI matches their calls in one order.

    It is kept as an MPI attribute of the communicator, so we hear when the application frees that.
    """
    with mpi_lock:
        comm = library.checked_communicator(mpi_comm)
        local_ranks: LocalRanks | None = comm.Get_attr(_attribute_key())
        if local_ranks is None:
            processes = Processes(comm)
            local_ranks = LocalRanks(RankMap.regular(processes.size, 1, processes.here), processes)
            comm.Set_attr(_attribute_key(), local_ranks)
    return local_ranks


@cache
def _attribute_key() -> int:
    def freed(comm: Any, key: int, local_ranks: LocalRanks) -> None:
        watcher.freed.append(local_ranks.departures)

    return int(library.mpi().Comm.Create_keyval(delete_fn=freed))
