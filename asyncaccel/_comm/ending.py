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
from .._task import Signal, Task, graph
from .._task.failure import Report, log
from .._task.graph import progress
from .._task.threads import host_threads
from .endpoint import Endpoint, RankState
from .library import mpi
from .messages import Receive
from .requests import wrap_request, wrapped_requests

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05
_PATIENCE_SECONDS = 10.0
_BROKEN_SECONDS = 2.0


class Ending:
    """Runs once for the process, when all its ranks have returned."""

    def __init__(self, rank_states: list[RankState], failures: Report, comm: Any) -> None:
        self._rank_states, self._failures = rank_states, failures
        #: A communicator of the job's processes for our own use; None if there is only this one.
        self._comm = comm
        self._pending_count, self._last_movement = 0, 0.0
        with graph.lock:
            self._busy_before = set(graph.busy)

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

    def abandon(self, reason: str) -> None:
        for endpoint in self._endpoints():
            endpoint.abandon(reason)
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
        with graph.lock:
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
            self._failures.raise_first()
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
        # What waits for a broken rank waits for ever. In another process, we cannot be sure.
        is_stuck = self._comm is None or monotonic() > self._last_movement + _BROKEN_SECONDS
        if is_stuck and is_broken:
            log.warning("a Comm has broken, so aa.run gives up %s", _listed(pending))
            return True
        if self._comm is None:
            raise CommError(
                f"every rank has returned, and nothing matches {_listed(pending)}; each send needs "
                "its receive, and each collective its call on every rank"
            )
        return False

    def _may_yet_move(self) -> bool:
        operations = (graph.info(task).operation for task in self._unfinished())
        may_time_out = any(isinstance(op, Receive) and op.timeout is not None for op in operations)
        return may_time_out or bool(wrapped_requests.pending) or self._has_local_work()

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


async def linger(rank_state: RankState, released: asyncio.Event) -> None:
    """Keep the loop of a rank that has returned, for its pending `async def` host tasks."""
    complain_at = monotonic() + _PATIENCE_SECONDS
    while not released.is_set():
        with graph.lock:
            _raise_unseen(rank_state)
            stuck = [
                task for each in rank_state.open for task in each.local_ranks.waiting_for(each)
            ]
            if stuck and monotonic() > complain_at:
                log.warning(
                    "rank %d has returned without joining %s", rank_state.rank, _listed(stuck)
                )
                complain_at = float("inf")
        with suppress(TimeoutError):
            await asyncio.wait_for(released.wait(), _LONGEST_PAUSE)


def _raise_unseen(rank_state: RankState) -> None:
    """Raise a failure that is surely this rank's, while the other ranks may still see theirs."""
    for each in rank_state.open:
        each.group.raise_first()
        failure = each.culprit and graph.info(each.culprit).failure
        if failure and not failure.seen:
            failure.see()
            raise failure.error


def _is_running(task: Task[Any]) -> bool:
    operation = graph.info(task).operation
    if graph.info(task).state == graph.State.STARTED:
        return not operation.external and not isinstance(operation, Signal)
    return graph.info(task).state == graph.State.ISSUED


def _listed(tasks: list[Task[Any]]) -> str:
    task = tasks[0]
    reason = graph.info(task).operation.waits_for(task)
    others = f", and {len(tasks) - 1} more" if len(tasks) > 1 else ""
    return f"{graph.describe(task)}{f' [{reason}]' if reason else ''}{others}"
