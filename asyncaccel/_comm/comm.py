"""The communicator."""

from __future__ import annotations

import importlib.util
import operator
import os
import sys
import time
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn, Self, Unpack

from .._backend import Device, as_array
from .._backend.checks import writable
from .._backend.placement import placement
from .._kernel import Op
from .._kernel.recipe import listed
from .._task import Operation, Task, graph
from .._task.errors import Error
from .._task.loops import attach_running_loop
from . import library
from .channel import Channel
from .collectives.link import Link
from .collectives.methods import Collectives
from .collectives.reductions import ReduceAcross
from .collectives.splitting import Duplicate, OpenChannel, Split
from .collectives.team import Team
from .endpoint import Endpoint, Family, Options
from .point_to_point import PointToPoint
from .roster import Roster
from .shortcut import Shortcut
from .staging import gpu_of

#: Launchers forward output through pipes, and drop what is still in them when a job aborts.
_OUTPUT_SECONDS = 0.1


class Comm(PointToPoint, Collectives):
    """One rank's handle on a group of ranks. `asyncaccel.run` gives each rank one.

    Every operation returns a Task at once, and takes `queue=`, `detached=`, `after=`, `name=`,
    `timed=` and `keep=`. Collectives match by the order of their submission alone, so **concurrent
    coroutines each need their own** `dup()`.

    Args:
        mpi_comm: An mpi4py communicator of an existing application, by default the world. Wrapping
            involves no other rank and copies nothing: messages match the application's own, and it
            remains the application's to free. Use `dup()` for traffic of your own.
    """

    def __init__(self, mpi_comm: Any = None) -> None:
        link = None
        if mpi_comm is not None or library.is_in_job() or importlib.util.find_spec("mpi4py"):
            library.mpi()  # starting MPI is slow, and needs no lock
            with graph.lock:
                link = Link(_checked_communicator(mpi_comm), is_ours=False)
        with graph.lock:
            roster = Roster.regular(link.size, 1, link.here) if link else Roster.regular(1, 1, 0)
            self._endpoint = Endpoint(
                Team(roster, link), roster.here, Family(roster.here, placement())
            )
        self._shortcut = Shortcut.of(self._endpoint)
        attach_running_loop()

    @classmethod
    def _of(cls, endpoint: Endpoint) -> Self:
        comm = cls.__new__(cls)
        comm._endpoint, comm._shortcut = endpoint, Shortcut.of(endpoint)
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
        return self._endpoint.family.placement.node_rank

    @property
    def device(self) -> Device:
        """The default device of this rank: the GPU for its `node_rank`, or the CPU."""
        return self._endpoint.family.device()

    def dup(self, **options: Unpack[Options]) -> Task[Self]:
        """A collective that gives a Comm of the same ranks, with traffic of its own."""
        return self._endpoint.submit(Duplicate(self._endpoint, "dup", self._of), (), options)

    def split(
        self, color: int | None, key: int = 0, **options: Unpack[Options]
    ) -> Task[Self | None]:
        """A collective that gives a Comm of the ranks with this `color`; `None` for `None`.

        They are numbered by `key`, and then by their rank here.
        """
        color = None if color is None else _int64(color, "color")
        split = Split(self._endpoint, self._of, color, _int64(key, "key"))
        return self._endpoint.submit(split, (), options)

    def _open_channel(self, **options: Unpack[Options]) -> Task[Channel]:
        """A collective that gives a new private channel among these ranks."""
        return self._endpoint.submit(OpenChannel(self._endpoint, "open channel"), (), options)

    def _check_usable(self) -> None:
        self._endpoint.check_usable()

    def _reduce_across(
        self, queue: Any, local: Operation, op: Op | tuple[Op, ...], out: Any
    ) -> Operation:
        target = None if out is None else _reduction_target(queue, op, out)
        return ReduceAcross(self._endpoint, local, listed(op), out, target)

    def aclose(self) -> Task[None]:
        """Refuse new operations, and free the communicator once the pending ones have ended.

        The Task raises the first failure that nobody has seen. It may be repeated. MPI has only a
        few thousand communicators, so close those from `dup` and `split`.
        """
        return self._endpoint.close()

    def close(self) -> None:
        """Like `aclose`, but blocks."""
        self.aclose().wait()

    def abort(self, code: int = 1) -> NoReturn:
        """End every process of the job at once, with the exit status `code`."""
        abort(code)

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
        state = "broken" if endpoint.culprit else f"{len(endpoint.claims)} pending"
        return f"<Comm rank {self.rank} of {self.size}: {state}>"


def abort(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    if library.is_in_job() and not library.mpi().Is_finalized():
        time.sleep(_OUTPUT_SECONDS)
        graph.lock.acquire(1)  # to be MPI's only caller, unless its holder is stuck
        library.mpi().COMM_WORLD.Abort(code)
    os._exit(code)


def _checked_communicator(mpi_comm: Any) -> Any:
    MPI = library.started_mpi()
    if mpi_comm is None:
        return library.world()
    if not isinstance(mpi_comm, MPI.Intracomm):
        raise TypeError(
            f"Comm wraps an mpi4py intracommunicator, not {type(mpi_comm).__name__}; "
            "Merge() makes one of an intercommunicator"
        )
    if not mpi_comm:
        raise ValueError("the communicator is null or has been freed; this rank is not part of it")
    return mpi_comm


def _int64(value: Any, role: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{role} must be an int, not {value!r}") from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{role}={number} does not fit in 64 bits; use a smaller number")
    return number


def _reduction_target(queue: Any, op: Op | tuple[Op, ...], out: Any) -> Any:
    target = writable(as_array(out, "out="))
    gpu = gpu_of(target)
    if gpu is not None and gpu is not queue._backend:
        raise TypeError(
            f"out= is on {gpu.device} and the queue on {queue.device}; allocate it on the queue"
        )
    if target.dtype.kind not in "biufc":
        raise TypeError(f"out= cannot have dtype {target.dtype}; use that of the kernel's values")
    if not target.size or (isinstance(op, tuple) and target.size != len(op)):
        raise ValueError(
            f"out= has {target.size} elements, and op= has {len(listed(op))}; "
            "pass a view with one element for each value that the kernel returns"
        )
    return target
