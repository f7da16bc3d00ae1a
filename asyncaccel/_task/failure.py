"""Helpers for the failures of _native/failure.pxi."""

from __future__ import annotations

import copy
from collections.abc import Generator

from .._native import Failure, Report, add_note, log, unseen_failures, watching_reports
from .blocks import with_block

__all__ = ["Failure", "Report", "add_note", "log", "own_copy", "watch_failures"]


def own_copy(error: BaseException) -> BaseException:
    """An exception for one of several tasks, each of which adds its own note."""
    try:
        own = copy.copy(error)
    except Exception:
        return error
    object.__setattr__(own, "__cause__", error.__cause__)
    vars(own)["__notes__"] = list(getattr(error, "__notes__", ()))
    return own.with_traceback(error.__traceback__)


@with_block
def watch_failures() -> Generator[Report, None, None]:
    """Collect the unseen failures of all tasks in this process that fail during the block."""
    report = Report()
    watching_reports.append(report)
    try:
        yield report
    finally:
        watching_reports.remove(report)


def log_unseen() -> None:
    for failure in list(unseen_failures):
        failure.log_if_unseen()


def forget_unseen() -> None:
    for failure in list(unseen_failures):
        failure.see()
