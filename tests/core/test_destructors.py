"""The cycle collector can run a user's destructor at any moment, even while the graph changes."""

import gc
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from support import add, boom, busy, eventually, run_script, warm_up

import asyncaccel as aa
from asyncaccel._task import graph


@aa.kernel
def refuse(i):
    raise ValueError("on purpose")


@contextmanager
def in_every_collection(destructor):
    """Collects as often as can be, and calls `destructor` if that interrupts the graph."""

    def call(phase, info):
        if phase == "stop":
            if graph.lock.is_held():
                destructor()
            litter.extend(set() for _ in range(3))  # makes the next collection due

    litter, thresholds = [], gc.get_threshold()
    gc.callbacks.append(call)
    gc.set_threshold(1, 10**9, 10**9)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(call)


def test_one_that_polls_does_not_make_a_skipped_launch_succeed():
    with aa.Queue("cpu") as queue:
        x = queue.zeros(1)
        with pytest.raises(ValueError, match="on purpose"):
            queue.launch(refuse, 1).wait()
        with busy(queue):
            tasks = [queue.launch(refuse, 1), *(queue.launch(add, 1, x, 1.0) for _ in range(3))]
            graph.lock.acquire()  # so that all are reaped together
        eventually(lambda: all(graph.info(task).noticed_end for task in tasks))
        with in_every_collection(lambda: queue.idle):
            graph.lock.__exit__()
            eventually(tasks[-1].done)
        kinds = [type(task.exception()) for task in tasks]
        assert kinds == [ValueError, *[aa.DependencyError] * 3]


def test_one_that_polls_does_not_start_what_a_failure_stops():
    with aa.Queue("cpu") as queue, aa.Queue("cpu") as other:
        x, go = other.zeros(1), threading.Event()
        warm_up(other)
        failing = queue.host_task(lambda: go.wait() and boom())
        others = [aa.Queue("cpu") for _ in range(3)]
        dependants = [each.launch(add, 1, x, 1.0, after=failing) for each in others]
        with in_every_collection(lambda: queue.idle):
            go.set()
            eventually(failing.done)
        assert all(isinstance(task.exception(), aa.DependencyError) for task in dependants)
        for each in others:
            each.close()
        assert x[0] == 0


def test_one_that_blocks_inside_a_submission_raises_instead_of_hanging(queue):
    refusals, inside = [], threading.get_ident()

    def close_a_queue():
        if threading.get_ident() == inside and not refusals:
            try:
                aa.Queue("cpu").close()
            except aa.Error as error:
                refusals.append(str(error))

    earlier = queue.host_task(int)
    with in_every_collection(close_a_queue), aa.profile():  # which allocates under the lock
        while not refusals:  # since Python 3.12, not every allocation can start a collection
            task = queue.host_task(int, after=earlier)
    assert task.wait() == 0
    assert "destructor" in refusals[0]


def test_that_of_an_unwanted_result_may_wait_for_a_task(queue):
    outcomes = []

    class Result:
        def __del__(self):
            with aa.Queue("cpu") as own:
                outcomes.append(own.host_task(np.ones, 1).wait(30)[0])

    with busy(queue):
        aa.all_of([queue.call(Result), queue.marker()])
    eventually(lambda: outcomes)
    assert outcomes == [1]


def test_one_at_exit_does_not_wait_for_a_daemon_thread_that_is_gone():
    program = """
        import atexit
        from asyncaccel._task import graph, process

        exiting, has_lock = threading.Lock(), threading.Event()
        exiting.acquire()
        # It is given no function of ours, whose globals it would keep alive.
        body = "exiting.acquire(); lock.acquire(); has_lock.set(); exiting.acquire()"
        names = {"exiting": exiting, "lock": graph.lock, "has_lock": has_lock}
        threading.Thread(target=exec, args=(body, names), daemon=True).start()

        class Owner:
            queue = aa.Queue()

            def __del__(self, write=os.write):
                try:
                    self.queue.cancel()
                except RuntimeError:
                    write(1, b"refused")

        owner = Owner()
        atexit.unregister(process._stop)
        atexit.register(lambda: (process._stop(), exiting.release(), has_lock.wait()))
    """
    assert run_script(program, timeout=30) == "refused"


def test_one_on_a_thread_that_is_starting_may_use_the_graph():
    program = """
        import gc
        queue, go, threads = aa.Queue(), threading.Event(), set()

        def destructor(phase, info):
            threads.add(threading.get_ident())
            queue.idle

        gc.callbacks.append(destructor)
        gc.set_threshold(1, 10**9, 10**9)
        tasks = [queue.host_task(go.wait, detached=True) for _ in range(20)]
        gc.callbacks.clear()
        go.set()
        print(all(aa.all_of(tasks).wait()), len(threads) > 1)
    """
    assert run_script(program, timeout=30) == "True True\n"
