"""Runs commands and test files so that none can hang the check, or spoil another's result."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from . import journal

ROOT = Path(__file__).resolve().parents[2]
#: After this long pytest fails a test. One that is stuck in the driver ignores that, and is killed.
TEST_SECONDS = 60
FAILURES = ("failed", "crashed", "hung")
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 1


class Result(NamedTuple):
    #: One of FAILURES, "passed", "skipped", "differs" (see rules.py) or "cut" (by the budget).
    outcome: str
    detail: str = ""


@dataclass
class Part:
    name: str
    results: dict[str, Result] = field(default_factory=dict)
    #: The benchmarks' own.
    rows: list[list[str]] = field(default_factory=list)
    seconds: float | None = None

    def having(self, *outcomes):
        return {name: each for name, each in self.results.items() if each.outcome in outcomes}

    @property
    def has_failed(self):
        """Also if it checked nothing."""
        return bool(self.having(*FAILURES)) or not self.having("passed")


class Job:
    """A command in a process group of its own. Its output goes to a file: a pipe would stay open
    for as long as any stray child lives."""

    def __init__(self, command, variables=None):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ
            | {"HF_HUB_OFFLINE": "1", "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
            | (variables or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def has_ended(self):
        """It is not reaped yet, so that no other group can take its number before `close`."""
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return os.waitid(os.P_PID, self._process.pid, flags) is not None

    def wait(self, deadline):
        while not self.has_ended() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def close(self):
        """Ends all that is left of the group. Gives the status, or None if it had not ended by
        itself, and the output."""
        had_ended = self.has_ended()
        # An MPI launcher passes the first on to its ranks, which have groups of their own.
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
            self.wait(time.monotonic() + _GRACE_SECONDS)  # a driver can make a process unkillable
        status = self._process.poll()
        with self._log:
            self._log.seek(0)
            return status if had_ended else None, self._log.read().decode(errors="replace")


def _result_of(status, output):
    if status is None:
        return Result("hung", f"{output}\nIt was killed at its deadline.")
    if status < 0:
        return Result("crashed", f"{output}\nIt died of a signal: {signal.strsignal(-status)}.")
    return Result("failed" if status else "passed", output)


def run_command(command, deadline, variables=None):
    if time.monotonic() >= deadline:
        return Result("cut")
    job = Job(command, variables)
    try:
        job.wait(deadline)
    finally:
        ending = job.close()
    return _result_of(*ending)


class _TestFile:
    """Its tests run in one process until one fails. As a fault leaves a CUDA context unusable, and
    a stuck kernel blocks what follows, the rest then get a new process."""

    def __init__(self, name, path, patience):
        self.name, self._path, self._patience = name, path, patience
        self._has_finished = False
        path.touch()

    def start(self):
        self._size, self._last_news = self._path.stat().st_size, time.monotonic()
        self._before, self._has_begun = journal.read(self._path), False
        options = [
            *("-p", journal.__name__, f"--journal={self._path}", "-p", "no:cacheprovider"),
            *("--exitfirst", "--quiet", "--tb=short", f"--basetemp={self._path}-tmp"),
            *(f"--timeout={self._patience}", "-o", f"faulthandler_timeout={self._patience * 1.1}"),
        ]
        self._job = Job([sys.executable, "-m", "pytest", *options, self.name])

    def is_over(self):
        if (size := self._path.stat().st_size) != self._size:
            self._size, self._last_news, self._has_begun = size, time.monotonic(), True
        # Importing everything from a cold disk has its own allowance.
        patience = self._patience if self._has_begun else TEST_SECONDS
        return self._job.has_ended() or time.monotonic() > self._last_news + 1.25 * patience

    def finish(self):
        """Blames the test that was running for a crash or a hang. Says whether to go on."""
        status, output = self._job.close()
        self._has_finished = True
        after = journal.read(self._path)
        news = {test: each[0] for test, each in after.items() if each != self._before.get(test)}
        culprit = next((test for test in news if news[test] == journal.RUNNING), None)
        if culprit:
            ending = _result_of(status, output)
            journal.note(self._path, culprit, *(ending if status != 0 else ("crashed", output)))
        elif status not in (0, 5) and "failed" not in news.values():  # 5: nothing was selected
            journal.note(self._path, self.name, *_result_of(status, output))
        has_moved = any(news[test] != journal.WAITING for test in news if test != self.name)
        return has_moved and any(outcome == journal.WAITING for outcome, _ in after.values())

    def abandon(self):
        self._job.close()

    def results(self):
        found = journal.read(self._path)
        if not found and not self._has_finished:
            return {self.name: Result("cut")}
        cut = {journal.WAITING: Result("cut"), journal.RUNNING: Result("cut", "was running")}
        return {test: cut.get(each[0], Result(*each)) for test, each in found.items()}


def run_tests(part, names, deadline, workers=1, patience=TEST_SECONDS):
    """Adds the results of the test files `names` to `part`, also if it is interrupted."""
    with tempfile.TemporaryDirectory(prefix="gpu_check", ignore_cleanup_errors=True) as folder:
        files = [_TestFile(name, Path(folder, str(k)), patience) for k, name in enumerate(names)]
        waiting, running = deque(files), []
        try:
            while (waiting or running) and time.monotonic() < deadline:
                while waiting and len(running) < workers:
                    waiting[0].start()
                    running.append(waiting.popleft())
                time.sleep(_POLL_SECONDS)
                for file in [file for file in running if file.is_over()]:
                    running.remove(file)
                    if file.finish():
                        waiting.append(file)  # last, so that one file's failures starve no other
        finally:
            for file in running:
                file.abandon()
            for file in files:
                part.results |= file.results()
