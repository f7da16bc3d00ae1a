"""A pytest plugin that writes down each test as it starts and ends, so that a crash loses nothing.

A line of the journal is the JSON of [test, outcome, detail], and a test's last line counts. Tests
that the journal shows to have started are not run again, nor are those for the CPU backend.
"""

import json
from pathlib import Path

import pytest

#: The outcomes of a test that has been collected, and of one that has begun.
WAITING, RUNNING = "waiting", "running"


def read(path):
    """Each test's outcome and detail. A process that was killed may have left half a line."""
    lines = [json.loads(line) for line in path.read_text().splitlines(True) if line.endswith("]\n")]
    return {test: (outcome, detail) for test, outcome, detail in lines}


def note(path, test, outcome, detail=""):
    with path.open("a") as file:
        file.write(json.dumps([test, outcome, detail]) + "\n")


def pytest_addoption(parser):
    parser.addoption("--journal", type=Path)


def pytest_configure(config):
    config.pluginmanager.register(Journal(config.getoption("journal")))


def _is_for_the_cpu(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return any(str(parameters.get(name)) == "cpu" for name in ("asyncaccel_backend", "device"))


class Journal:
    def __init__(self, path):
        self._path = path
        self._result = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        begun = {test for test, (outcome, _) in read(self._path).items() if outcome != WAITING}
        items[:] = [
            each for each in items if each.nodeid not in begun and not _is_for_the_cpu(each)
        ]
        for item in items:
            note(self._path, item.nodeid, WAITING)

    def pytest_collectreport(self, report):
        if not report.passed:
            note(self._path, report.nodeid, *_result_of(report))

    def pytest_runtest_logstart(self, nodeid):
        self._result = "passed", ""
        note(self._path, nodeid, RUNNING)

    def pytest_runtest_logreport(self, report):
        if not report.passed and self._result[0] != "failed":
            self._result = _result_of(report)
        if report.failed or report.when == "teardown":  # which may hang after a failure
            note(self._path, report.nodeid, *self._result)


def _result_of(report):
    if hasattr(report, "wasxfail"):
        return "differs", report.longrepr.reprcrash.message.splitlines()[0]
    if report.skipped:
        return "skipped", report.longrepr[2].removeprefix("Skipped: ")
    return "failed", "\n".join([report.capstdout, report.capstderr, report.longreprtext]).strip()
