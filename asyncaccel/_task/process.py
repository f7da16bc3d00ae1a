"""The end of the interpreter, and forks."""

from __future__ import annotations

import atexit
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .. import _native
from .._errors import ClosedError
from . import callers, graph, loops, waiting
from .failure import forget_unseen, log, log_unseen
from .progress_thread import progress_thread
from .protocols import Observer
from .task import Task
from .threads import host_threads

_POLL_SECONDS = 0.002
#: How long a kernel may still run once the user has stopped the wait for it.
_GRACE_SECONDS = 1.0

#: Called in a forked child, to drop what refers to the parent's threads.
after_fork: list[Callable[[], None]] = []
#: Set as each running call into a compiler or driver returns. Exiting under one would crash.
delicate_calls: set[threading.Event] = set()
#: The latest wait for running work that Ctrl-C has ended. The exit does not take it up again.
given_up: Task[Any] | None = None
#: Work that a test has reported as stuck. While any is unfinished, the exit waits for nothing.
stuck: list[Task[Any]] = []
_was_interrupted = False


def _is_ending_badly() -> bool:
    """Whether an exception has ended the main program, and not only a test or a prompt's line."""
    traceback = getattr(sys, "last_traceback", None)
    is_uncaught = traceback is not None and traceback.tb_frame.f_back is None
    return _was_interrupted or (is_uncaught and not hasattr(sys, "ps1"))


def _is_impatient() -> bool:
    was_given_up = given_up is not None and not given_up.done() and _is_ending_badly()
    return was_given_up or not all(task.done() for task in stuck)


def _has_local_work() -> bool:
    """Whether anything is running that will end without a peer's help or an event loop's."""
    waits = [task for thread, task in waiting.blocked.copy().items() if thread in callers.running]
    blocked = sum(not graph.info(task).is_resolved for task in waits)
    is_starting = host_threads.load > 0 and not host_threads.running
    return _native.has_pending_jobs() or host_threads.running > blocked or is_starting


def _wait_for_local_work(is_enough: Callable[[], bool] = bool) -> None:
    while True:
        notifications = _native.notifications()
        graph.progress()
        with graph.lock:
            if not _has_local_work() or is_enough():
                return
        waiting.rest(notifications, _POLL_SECONDS)


def _local_tasks() -> list[Task[Any]]:
    """Users' tasks without an outcome, apart from communication and those that only join others."""
    tasks = (task for group in graph.busy if not group.internal for task in group.unfinished)
    return [
        task
        for task in tasks
        if not (facts := graph.info(task)).is_resolved
        and not (facts.operation.is_communication or facts.operation.runs_after_failure)
    ]


def _withdraw_local_tasks() -> None:
    with graph.lock:
        graph.withdraw(_local_tasks(), "the interpreter is exiting", abandon=True)


class _WorkSoFar(Observer):
    """The tasks that exist now, and those that their host functions go on to submit."""

    def __init__(self) -> None:
        self._mark = graph.submissions()
        self._offspring: set[Task[Any]] = set()

    def submitted(self, task: Task[Any], *details: Any, **named: Any) -> None:
        parent = callers.calling_task()
        if parent and (graph.info(parent).serial < self._mark or parent in self._offspring):
            self._offspring.add(task)

    def settling(self, task: Task[Any]) -> None:
        self._offspring.discard(task)

    def has_ended(self) -> bool:
        oldest = (group.oldest for group in graph.busy if not group.internal)
        return not self._offspring and all(
            task is None or graph.info(task).serial >= self._mark for task in oldest
        )


def _main_thread_has_ended() -> None:
    """Finish the work so far while programs' exit handlers have yet to close files and folders.

    Other threads may go on for long, so nothing is refused or taken from them yet.
    """
    global _was_interrupted
    # A program that answers a signal with `sys.exit` leaves no other trace of it.
    _was_interrupted |= waiting.interrupted_at == graph.submissions()
    if _is_ending_badly() or _is_impatient():
        if all(
            each.daemon for each in threading.enumerate() if each is not threading.main_thread()
        ):
            _withdraw_local_tasks()
        return
    graph.observers.append(work := _WorkSoFar())
    try:
        _wait_for_local_work(work.has_ended)
    except BaseException:  # Ctrl-C, or another signal
        _was_interrupted = True
        _withdraw_local_tasks()
    finally:
        graph.observers.remove(work)
    if multiprocessing.parent_process() is not None:  # a forked one runs no exit handlers
        log_unseen()


class _RefuseOthers(Observer):
    """At the exit only host tasks may submit. A daemon thread's loop would keep us waiting."""

    def proposing(self, task: Task[Any], *details: Any, **named: Any) -> None:
        if not (host_threads.is_current() or graph.info(task).operation.runs_after_failure):
            raise ClosedError("the interpreter is exiting; submit work before that")


@atexit.register
def _stop() -> None:
    graph.observers.insert(0, _RefuseOthers())
    is_impatient = _is_impatient()
    try:
        if not (is_impatient or _is_ending_badly()):
            _wait_for_local_work()
            _warn_of_dropped_tasks()
    except BaseException:
        pass  # from here on it is as after an exception
    try:
        _withdraw_local_tasks()
        if not is_impatient:
            _wait_for_local_work()
    except BaseException:
        pass
    with graph.lock:
        is_cut_short = not stuck and bool(callers.running) and _has_local_work()
        _native.shut_down()
    progress_thread.stop()
    log_unseen()
    if is_cut_short:
        _end_as_interrupted()
    _native.halt(_GRACE_SECONDS)
    for returned in tuple(delicate_calls):
        returned.wait()


def _warn_of_dropped_tasks() -> None:
    with graph.lock:
        held = [
            task
            for task in _local_tasks()
            if (facts := graph.info(task)).state == graph.State.HELD
            or facts.may_wait_for_peer
            or (facts.operation.is_thread_bound and not facts.is_essential)
        ]
        first = held and graph.describe(held[0])
    if held:
        others = f" and {len(held) - 1} more" if len(held) > 1 else ""
        log.warning(
            "the program ends without %s%s, which waited for a peer or a loop", first, others
        )


def _end_as_interrupted() -> None:
    """Die by SIGINT, since a host function is still running and finalising could abort.

    Python ends a daemon thread by unwinding its stack, which aborts inside C++ code.
    """
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


def _start_afresh() -> None:
    global given_up
    _native.reset_after_fork()
    given_up = None
    stuck.clear()
    waiting.blocked.clear()
    waiting.blocked_for_ever.clear()
    waiting.interrupted_at = None
    callers.running.clear()
    loops.drivers.clear()
    progress_thread.reset()
    host_threads.reset()
    delicate_calls.clear()
    forget_unseen()
    for forget in after_fork:
        forget()


os.register_at_fork(after_in_child=_start_afresh)
with suppress(RuntimeError):  # we are being imported by an exit handler
    # These register the same way, which fails once the exit has begun. Imported now, they can still
    # be used by the work that we finish, and their pools are shut down only after that.
    import concurrent.futures.process
    import concurrent.futures.thread  # noqa: F401

    # Unlike atexit, this comes first, and also in the processes that multiprocessing forks.
    threading._register_atexit(_main_thread_has_ended)  # type: ignore[attr-defined]
