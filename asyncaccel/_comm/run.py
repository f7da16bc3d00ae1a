"""Running a coroutine on every rank."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import operator
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, Generic, TypeVar

from .._backend.placement import Placement, assigned
from .._errors import ClosedError
from .._native import mpi_lock
from .._task import graph
from .._task.failure import Report, add_note, watch_failures
from .._task.loops import attach_running_loop, running_loop
from .._task.protocols import current_rank
from . import library
from .collectives.local_ranks import LocalRanks
from .comm import Comm
from .ending import Ending
from .endpoint import Endpoint, RankState
from .ownership import this_coroutine
from .processes import MAX_RANKS_PER_PROCESS, Processes
from .rank_map import RankMap
from .unawaited import UnawaitedFailures

T = TypeVar("T")
LoopFactory = Callable[[], asyncio.AbstractEventLoop]

#: How long a cancelled rank may take to unwind before its communication is withdrawn.
_GRACE_SECONDS = 0.5
_INTERRUPTED = 130


def run(
    main: Callable[..., Awaitable[T]],
    *args: Any,
    ranks_per_process: int = 1,
    loop_factory: LoopFactory | None = None,
) -> list[T]:
    """Run `await main(comm, *args)` on every rank, and give the results of this process's ranks.

    It works with or without `mpiexec`. Several ranks in a process are threads, each with an asyncio
    loop from `loop_factory`, and `rank = process * ranks_per_process + thread`. Work still pending
    when `main` returns is finished, and a failure that nobody has seen counts as that of `main`.

    On a failure in a single process, the other ranks are cancelled and the exception is raised.
    With several processes, the traceback is printed and the job aborted.
    """
    if inspect.iscoroutine(main):
        main.close()
        raise TypeError("aa.run calls main itself, with each rank's Comm; write aa.run(main)")
    if not 1 <= operator.index(ranks_per_process) <= MAX_RANKS_PER_PROCESS:
        raise ValueError(
            f"ranks_per_process must be from 1 to {MAX_RANKS_PER_PROCESS}, not {ranks_per_process}"
        )
    with watch_failures() as failures:
        job: _Job[T] = _Job(ranks_per_process, failures)
        return job.run(lambda comm: main(comm, *args), loop_factory)


class _Job(Generic[T]):
    """This process's ranks."""

    def __init__(self, threads: int, failures: Report) -> None:
        processes, self._closing_comm, first, node_size = None, None, 0, 1
        if (world := _world_with_peers()) is not None:
            # These calls block, so they keep the pollers out only if MPI cannot take both at once.
            with ExitStack() as locks:
                for lock in () if library.is_ours_to_call() else (graph.lock, mpi_lock):
                    locks.enter_context(lock)
                _check_threads_agree(world, threads)
                node = world.Split_type(library.mpi().COMM_TYPE_SHARED, key=world.rank)
                first, node_size = node.rank * threads, node.size
                node.Free()
                # Copies, so that the application's own use of the world never matches ours.
                main, side, self._closing_comm = world.Dup(), world.Dup(), world.Dup()
            with graph.lock:
                processes = Processes(main, side)
        count, here = (processes.size, processes.here) if processes else (1, 0)
        rank_map = RankMap.regular(count, threads, here)
        with graph.lock:
            local_ranks = LocalRanks(rank_map, processes)
            self._endpoints = [
                Endpoint(
                    local_ranks,
                    rank,
                    RankState(
                        rank, Placement(first + slot, node_size * threads, threads, rank_map.size)
                    ),
                )
                for slot, rank in enumerate(rank_map.local)
            ]
        rank_states = [endpoint.rank_state for endpoint in self._endpoints]
        self._ending = Ending(rank_states, failures, self._closing_comm)
        #: A failure that is never awaited can leave peers waiting. A single rank has none.
        self._unawaited = UnawaitedFailures() if rank_map.size > 1 else None
        self._lock = threading.RLock()  # the collector may report a failed task at any point
        self._is_over = False
        self._results: dict[int, T] = {}
        self._error: BaseException | None = None
        self._clean_exit: SystemExit | None = None
        #: For each rank that is running: its loop, its asyncio task, and what lets it go.
        self._running: dict[int, tuple[Any, asyncio.Task[Any], asyncio.Event]] = {}

    def run(self, main: Callable[[Comm], Awaitable[T]], factory: LoopFactory | None) -> list[T]:
        def serve(endpoint: Endpoint) -> None:
            assigned.set(endpoint.rank_state.placement)
            current_rank.set(endpoint.rank)
            try:
                with asyncio.Runner(loop_factory=factory) as runner:
                    runner.run(self._live(endpoint, main))
            except BaseException as error:
                self._fail(endpoint.rank, error)

        with self._unawaited or nullcontext():
            if len(self._endpoints) == 1 and running_loop() is None:
                contextvars.copy_context().run(serve, self._endpoints[0])
            else:
                self._serve_on_threads(serve)
        self._is_over = True
        if self._error is not None:
            self._abandon()
            raise self._error
        if self._closing_comm is not None:
            with graph.lock, mpi_lock:
                self._closing_comm.Free()
        if self._clean_exit is not None:
            raise self._clean_exit
        return [self._results[endpoint.rank] for endpoint in self._endpoints]

    def _serve_on_threads(self, serve: Callable[[Endpoint], None]) -> None:
        # Not `Thread.join`: once Ctrl-C has interrupted that, a running thread may count as ended.
        ended = [threading.Event() for _ in self._endpoints]

        def serve_and_tell(endpoint: Endpoint, event: threading.Event) -> None:
            serve(endpoint)
            event.set()

        try:
            for endpoint, event in zip(self._endpoints, ended, strict=True):
                threading.Thread(
                    target=contextvars.copy_context().run,
                    args=(serve_and_tell, endpoint, event),
                    name=f"asyncaccel-rank-{endpoint.rank}",
                    daemon=True,
                ).start()
            self._wait_for(ended)
        except BaseException as interruption:
            self._fail(None, interruption)
            if isinstance(interruption, KeyboardInterrupt):
                self._wait_for(ended)

    def _wait_for(self, ended: list[threading.Event]) -> None:
        for event in ended:
            while not event.wait(_GRACE_SECONDS):
                # A rank that is blocked in `wait()` cannot hear of its cancellation.
                if self._error is not None and not event.wait(_GRACE_SECONDS):
                    self._abandon()

    def _abandon(self) -> None:
        self._ending.abandon(f"aa.run was left on {type(self._error).__name__}")

    async def _live(self, endpoint: Endpoint, main: Callable[[Comm], Awaitable[T]]) -> None:
        rank, loop, task = endpoint.rank, asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        released = asyncio.Event()
        with self._lock:
            if self._error is not None:
                return
            self._running[rank] = loop, task, released
        loop.set_exception_handler(partial(self._hear_of, rank, loop.get_exception_handler()))
        if self._unawaited is not None:
            self._unawaited.watch(rank, loop)
        attach_running_loop()
        if endpoint.member.guard is not None:
            endpoint.member.guard.lend_from(this_coroutine())
        try:
            result = await self._result_of(main(Comm._of(endpoint)))
            self._ending.note_return(endpoint.rank_state)
            with self._lock:
                self._results[rank] = result
                is_last = len(self._results) == len(self._endpoints)
            if is_last:
                await self._ending.finish()
                self._tell_all(lambda task, released: released.set())
            await self._ending.linger(endpoint.rank_state, released)
        except asyncio.CancelledError:
            raise  # the runner turns it into KeyboardInterrupt, if that is what it was
        except BaseException as error:
            self._fail(rank, error)  # now, as winding up the loop may wait for other coroutines

    async def _result_of(self, main: Awaitable[T]) -> Any:
        try:
            return await main
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                raise
            self._clean_exit = leaving  # no failure, so the other ranks get to finish
            return None

    def _hear_of(
        self, rank: int, handler: Any, loop: asyncio.AbstractEventLoop, context: dict[str, Any]
    ) -> None:
        """An asyncio task that failed unawaited may have left the peers waiting."""
        error = context.get("exception")
        is_news = self._error is None and not self._is_over
        is_late = rank in self._results and isinstance(error, ClosedError)
        # Since Python 3.14, `shield` also tells of a failure that the program may yet await.
        is_dropped = context.get("message", "").endswith("never retrieved")
        is_task = isinstance(context.get("future"), asyncio.Task)
        if is_news and error and not is_late and is_dropped and is_task:
            self._fail(rank, error)
        elif handler is not None:
            handler(loop, context)
        else:
            loop.default_exception_handler(context)

    def _tell_all(self, action: Callable[[asyncio.Task[Any], asyncio.Event], object]) -> None:
        for loop, task, released in list(self._running.values()):
            with suppress(RuntimeError):  # that rank has ended
                loop.call_soon_threadsafe(action, task, released)

    def _fail(self, rank: int | None, error: BaseException) -> None:
        with self._lock:
            if self._error is not None:
                return
            self._error = error
        size = self._endpoints[0].size
        if rank is not None and size > 1 and isinstance(error, Exception):
            add_note(error, f"on rank {rank} of {size}")
        if self._closing_comm is not None:
            library.abort(_report(error))
        self._tell_all(lambda task, released: task.cancel())


def _world_with_peers() -> Any:
    """`MPI.COMM_WORLD`; None if this process is alone."""
    if not library.is_in_job():
        return None
    library.mpi()  # starting MPI is slow, and needs no lock
    with graph.lock, mpi_lock:
        world = library.world()
        if world.size == 1:
            return None
        library.started_mpi()
        return world


def _check_threads_agree(world: Any, threads: int) -> None:
    counts = sorted(set(world.allgather(threads)))
    if len(counts) > 1:
        raise ValueError(f"ranks_per_process is one of {counts}, by process; give all the same")


def _report(error: BaseException) -> int:
    """Print what Python would if `error` ended the process, and give the exit status."""
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return error.code
        text = f"{error.code}\n"
    else:
        text = "".join(traceback.format_exception(error))
    sys.stderr.write(text)  # in one piece, as other ranks may be writing too
    return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
