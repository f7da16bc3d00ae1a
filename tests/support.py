"""What many tests share: small kernels, gates, and programs run in a process of their own."""

import asyncio
import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import asyncaccel as aa

ROOT = Path(__file__).parent.parent
IS_SIMULATED = "CUDASIM" in os.environ


@aa.kernel
def add(i, x, value):
    x[i] += value


@aa.kernel
def shift_in(i, x, digit):
    """Appends a decimal digit, so that the result spells the order of the launches."""
    x[i] = 10 * x[i] + digit


@aa.kernel
def spin_until_set(i, flag):
    aa.atomic_add(flag, 1, 1)
    while aa.atomic_add(flag, 0, 0) == 0:
        pass
    aa.atomic_add(flag, 1, 1)


class Boom(Exception):
    pass


def boom():
    raise Boom("on purpose")


def warm_up(queue):
    """Loads the kernels above. On a GPU, loading would wait for a `busy` block."""
    x = queue.zeros(1)
    aa.all_of([queue.launch(add, 1, x, 0.0), queue.launch(shift_in, 1, x, 0)]).wait()
    queue.fill(queue.empty(4)[::2], 1.5).wait()


@contextmanager
def busy(queue):
    """Unlike `held`, keeps the device itself busy, so later work is issued behind a kernel."""
    warm_up(queue)
    flag = queue.device.mapped(2, np.int32)
    flag[:] = 0
    task = queue.launch(spin_until_set, 1, flag)
    try:
        eventually(lambda: flag[1] or (task.done() and task.result()))
        yield task
    finally:
        release(flag, task)


def release(flag, task):
    """Ends `spin_until_set`. Over PCIe, its atomic may write the old zero back over our store."""
    flag[0] = 1
    while flag[1] == 1 and not task.done():
        flag[0] = 1
        time.sleep(0.0001)


def simulator():
    """The module that looks inside the simulated driver. Skips the test without that."""
    import pytest  # not at the top, since every test program imports this file

    if not IS_SIMULATED:
        pytest.skip("looks inside the simulated driver; run `make test-simulated`")
    import cudasim

    return cudasim


@contextmanager
def never_blocking():
    """This thread must not wait in the driver. Only the simulated one can tell, but a wait for a
    `busy` block of this thread's hangs on a GPU too."""
    blocked_seconds = simulator().blocked_seconds if IS_SIMULATED else float
    before = blocked_seconds()
    yield
    assert blocked_seconds() == before


def eventually(condition):
    """Waits for what no task stands for. The test's timeout bounds it."""
    while not condition():
        time.sleep(0.001)


async def turns(count=5):
    for _ in range(count):
        await asyncio.sleep(0)


def script(source, device="cpu"):
    prelude = f"""
        import asyncio, os, sys, threading, time
        os.environ["ASYNCACCEL_DEVICE"] = {str(device)!r}
        sys.path.insert(0, {str(ROOT / "tests")!r})
        import numpy as np
        import asyncaccel as aa
        from support import *
    """
    return [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(source)]


def run_script(source, device="cpu", timeout=100):
    """Runs a program that must succeed without a word on stderr, and gives its output."""
    done = subprocess.run(script(source, device), capture_output=True, text=True, timeout=timeout)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
