"""The diagnostics that environment variables turn on for a whole program."""

from __future__ import annotations

import atexit
import os
import sys
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

from .._backend.placement import process_rank
from .._task import graph, process
from .._task.environment import switch
from .._task.failure import log
from .._task.progress_thread import progress_thread
from . import trace
from .nvtx_ranges import NvtxRanges
from .pending import note_ages
from .profile import MAX_EVENTS
from .recorder import Recorder
from .watchdog import Watchdog


def apply() -> None:
    """Called once, on import."""
    _keep_ages()
    process.after_fork.append(_keep_ages)
    if path := os.environ.get("ASYNCACCEL_PROFILE"):
        _profile_until_exit(os.path.abspath(os.path.expanduser(path)))
    if setting := os.environ.get("ASYNCACCEL_WATCHDOG"):
        _start_watchdog(setting)
    if _wants_nvtx():
        graph.observers.append(NvtxRanges())


def _keep_ages() -> None:
    progress_thread.checks[note_ages] = None


def _profile_until_exit(path: str) -> None:
    if not os.access(os.path.dirname(path), os.W_OK) or os.path.isdir(path):
        raise ValueError(
            f"ASYNCACCEL_PROFILE is {path!r}, which cannot be written; "
            "name a file in a directory that exists"
        )
    shared = trace.SharedTrace(path, process_rank(), _launcher())
    recorder = Recorder(MAX_EVENTS)

    @atexit.register
    def save() -> None:
        recorder.stop()
        try:
            shared.add(recorder.events())
        except OSError as error:
            log.error("cannot write the profile that ASYNCACCEL_PROFILE asks for: %s", error)

    # A forked child would write its parent's tasks a second time.
    process.after_fork.extend([recorder.detach, partial(atexit.unregister, save)])


def _launcher() -> str:
    return f"{os.uname().nodename}:{os.getppid()}"


def _start_watchdog(setting: str) -> None:
    try:
        seconds = float(setting)
    except ValueError:
        seconds = -1.0
    if not seconds >= 0:
        raise ValueError(f"ASYNCACCEL_WATCHDOG is {setting!r}; set it to seconds, or to 0 for off")
    if seconds:
        watchdog = Watchdog(seconds, lambda report: graph.after_unlock(partial(_print, report)))
        watchdog.start()
        process.after_fork.append(watchdog.start)


def _print(report: str) -> None:
    with suppress(OSError, ValueError):  # stderr may be closed
        # One write, so that the reports of several processes do not mingle.
        sys.stderr.write(f"asyncaccel, process {process_rank()}: {report}\n")
        sys.stderr.flush()


def _wants_nvtx() -> bool:
    if (is_on := switch("ASYNCACCEL_NVTX")) is not None:
        return is_on
    # Nsight's tools set this variable in the programs that they trace.
    return "NVTX_INJECTION64_PATH" in os.environ and find_spec("nvtx") is not None
