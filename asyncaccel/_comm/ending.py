"""Finishing the work that the ranks of `run` have left behind."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from .._errors import CommError
from .._native import has_pending_jobs, mpi_lock
from .._task import HostCall, Signal, Task, graph
from .._task.failure import Report, log
from .._task.graph import progress
from .._task.threads import host_threads
from .collectives.local_ranks import LocalRanks
from .endpoint import Endpoint, RankState
from .leaving import watcher
from .library import mpi
from .requests import wrap_request, wrapped_requests

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05
#: After this long, a warning names the tasks that `run` is still waiting for.
_PATIENCE_SECONDS = 10.0
#: Sends count as stuck once none has ended for this long.
_BROKEN_SECONDS = 2.0
#: How long the asyncio tasks that `main` has left running may go on communicating.
_STRAGGLER_SECONDS = 2.0


class Ending:
    """Runs once for the process, when all its ranks have returned."""

    def __init__(self, rank_states: list[RankState], failures: Report, comm: Any) -> None:
        self._rank_states, self._failures = rank_states, failures
        #: A communicator of the job's processes for our own use; None if there is only this one.
        self._comm = comm
        self._pending_count, self._last_movement = 0, 0.0
        self._closed: list[LocalRanks] = []
        #: For each rank that has returned: the asyncio tasks that it left, and their deadline.
        self._returned: dict[RankState, tuple[set[asyncio.Task[Any]], float]] = {}
        with graph.lock:
            self._busy_before = set(graph.busy)

    def note_return(self, rank_state: RankState) -> None:
        stragglers = asyncio.all_tasks() - {asyncio.current_task()}
        with graph.lock:
            self._returned[rank_state] = stragglers, monotonic() + _STRAGGLER_SECONDS

    async def linger(self, rank_state: RankState, released: asyncio.Event) -> None:
        """Keep the loop of a rank that has returned, for its pending `async def` host tasks."""
        while not released.is_set():
            with graph.lock:
                _raise_unseen(rank_state)
                self._leave_if_quiet(rank_state)
            with suppress(TimeoutError):
                await asyncio.wait_for(released.wait(), _LONGEST_PAUSE)

    def _leave_if_quiet(self, rank_state: RankState) -> None:
        """Tell the peers that the rank has returned, once none of its code can run any more."""
        stragglers, deadline = self._returned[rank_state]
        if all(endpoint.is_closed for endpoint in rank_state.open):
            return
        if monotonic() < deadline and not all(task.done() for task in stragglers):
            return
        groups = (group for group in graph.busy if group.rank == rank_state.rank)
        if not any(_may_submit(task) for group in groups for task in group.unfinished):
            for endpoint in rank_state.open:
                endpoint.leave()

    async def finish(self) -> None:
        """Raise the first failure that nobody has seen, or else see all work to its end."""
        is_broken = await self._anywhere(
            any(rank_state.has_broken for rank_state in self._rank_states)
        )
        await self._until(partial(self._is_done_sending, is_broken), self._pending_sends)
        await self._anywhere(False)
        await self._until(lambda: not self._has_local_work(), self._unfinished)
        # Nobody is left to send to the receives that remain.
        self.abandon("aa.run has ended")
        await self._until(lambda: not self._unfinished(), self._unfinished)
        # The next run should find its communicators free, but a broken one may never be.
        deadline = monotonic() + _BROKEN_SECONDS * (not is_broken)
        await self._until(lambda: self._are_freed() or monotonic() > deadline, list)

    def _are_freed(self) -> bool:
        return all(local_ranks.departures.is_freed for local_ranks in self._closed)

    def abandon(self, reason: str) -> None:
        for endpoint in self._endpoints():
            self._closed.append(endpoint.local_ranks)
            endpoint.abandon(reason)
        # Only now: the first rank to close would fail the collectives that the others have pending.
        for endpoint in self._endpoints():
            endpoint.close(report=False)

    def _endpoints(self) -> list[Endpoint]:
        with graph.lock:
            return [endpoint for rank_state in self._rank_states for endpoint in rank_state.open]

    async def _anywhere(self, flag: bool) -> bool:
        """Wait for the other processes, and say whether any has `flag`."""
        self._failures.raise_first()
        if self._comm is None:
            return flag
        own, total = np.array([flag], np.int32), np.zeros(1, np.int32)
        with graph.lock, mpi_lock:
            request = self._comm.Iallreduce(own, total, mpi().MAX)
        allreduce = wrap_request(request, keep=(own, total))
        await self._until(allreduce.done, list)
        allreduce.result()
        return bool(total[0])

    async def _until(
        self, is_over: Callable[[], bool], awaited: Callable[[], list[Task[Any]]]
    ) -> None:
        pause, complain_at = _SHORTEST_PAUSE, monotonic() + _PATIENCE_SECONDS
        while True:
            progress()
            with graph.lock:
                self._failures.raise_first()
                for rank_state in self._rank_states:
                    self._leave_if_quiet(rank_state)
                watcher.move_on()
            with graph.lock:
                if is_over():
                    break
                if monotonic() > complain_at and (tasks := awaited()):
                    log.warning("main has returned, and aa.run waits for %s", _listed(tasks))
                    complain_at = float("inf")
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        self._failures.raise_first()

    def _pending_sends(self) -> list[Task[Any]]:
        """The unfinished tasks that a peer depends on: sends, and also collectives and halos."""
        return [
            task
            for endpoint in self._endpoints()
            for task, tickets in endpoint.tickets.items()
            if any(ticket.peer_depends_on_it for ticket in tickets)
        ]

    def _is_done_sending(self, is_broken: bool) -> bool:
        pending = self._pending_sends()
        if len(pending) != self._pending_count or self._may_yet_move():
            self._pending_count, self._last_movement = len(pending), monotonic()
            return not pending
        if not pending:
            return True
        # A send to a rank whose Comm has broken is never received. But a send to another process
        # may only be slow, so those get some time.
        is_stuck = self._comm is None or monotonic() > self._last_movement + _BROKEN_SECONDS
        if is_stuck and is_broken:
            log.warning("a Comm has broken, so aa.run gives up %s", _listed(pending))
            return True
        if self._comm is None and monotonic() > self._last_movement + _BROKEN_SECONDS:
            raise CommError(
                f"every rank has returned, and nothing matches {_listed(pending)}; each send needs "
                "its receive, and each collective its call on every rank"
            )
        return False

    def _may_yet_move(self) -> bool:
        operations = (graph.info(task).operation for task in self._unfinished())
        may_time_out = any(getattr(each, "timeout", None) is not None for each in operations)
        may_leave = any(
            monotonic() < deadline and tasks for tasks, deadline in self._returned.values()
        )
        return may_time_out or may_leave or bool(wrapped_requests.pending) or self._has_local_work()

    def _tasks(self) -> Iterator[Task[Any]]:
        for group in graph.busy:
            if group.internal or (group.rank is not None and group not in self._busy_before):
                yield from group.unfinished

    def _unfinished(self) -> list[Task[Any]]:
        return [task for task in self._tasks() if not graph.info(task).group.internal]

    def _has_local_work(self) -> bool:
        if not self._unfinished():
            return False
        return host_threads.load > 0 or any(map(_is_running, self._tasks()))


def _raise_unseen(rank_state: RankState) -> None:
    """Raise a failure that is surely this rank's, while the other ranks may still see theirs."""
    for each in rank_state.open:
        each.group.raise_first()
        failure = each.member.culprit and graph.info(each.member.culprit).failure
        if failure and not failure.seen:
            failure.see()
            raise failure.error


def _is_running(task: Task[Any]) -> bool:
    operation = graph.info(task).operation
    if graph.info(task).state == graph.State.STARTED:
        return not operation.external and not isinstance(operation, Signal)
    if graph.info(task).may_wait_for_peer:
        return has_pending_jobs()
    return graph.info(task).state == graph.State.ISSUED


def _may_submit(task: Task[Any]) -> bool:
    facts = graph.info(task)
    operation = facts.operation
    is_code = isinstance(operation, HostCall) or bool(getattr(operation, "calls_functions", False))
    return is_code and not facts.is_resolved


def _listed(tasks: list[Task[Any]]) -> str:
    task = tasks[0]
    reason = graph.info(task).operation.waits_for(task)
    others = f", and {len(tasks) - 1} more" if len(tasks) > 1 else ""
    return f"{graph.describe(task)}{f' [{reason}]' if reason else ''}{others}"
