"""A pytest plugin, and helpers for testing programs that use asyncaccel.

Enable it with `pytest_plugins = ["asyncaccel.testing"]` in the top `conftest.py`.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from ._backend import Device, devices
from ._backend import device as find_device
from ._queue import BaseQueue, Queue
from ._task import Signal, Task, graph

__all__ = ["held"]


class _Gate(Signal):
    label = "held"
    external = True
    precedes_all = True

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.is_open = False

    def start(self, task: Task[Any]) -> None:
        if self.is_open:
            graph.finish(task)

    def needs_this_thread(self, task: Task[Any], forever: bool) -> str | None:
        if forever and not self.is_open and threading.get_ident() == self.thread:
            return "which ends when this thread leaves its `with held(...)` block"
        return None


@contextmanager
def held(queue: BaseQueue) -> Iterator[None]:
    """Keep the work that is submitted to `queue` inside the block from starting until it ends."""
    gate = _Gate()
    task = queue._submit(gate, essential=True)
    try:
        yield
    finally:
        with graph.transaction:
            gate.is_open = True
            if task._state == graph.STARTED:
                graph.finish(task)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks = metafunc.definition.iter_markers("parametrize")
    if "device" in metafunc.fixturenames and not any("device" in mark.args[0] for mark in marks):
        kinds = sorted({each.kind for each in devices()})
        metafunc.parametrize("device", kinds, indirect=True)


@pytest.fixture
def device(request: pytest.FixtureRequest) -> Device:
    """Each available backend in turn."""
    return find_device(request.param)


@pytest.fixture
def queue(device: Device) -> Iterator[Queue]:
    """A queue on `device`. Closing it fails the test if a failure was never seen."""
    with Queue(device) as queue:
        yield queue
