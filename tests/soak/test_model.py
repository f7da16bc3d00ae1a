"""Random use of queues, a scheduler, threads and ranks, against a sequential model.

The model says which tasks must have been skipped, given which failed and when that was seen. The
arrays must then hold what the other tasks give when they are run one by one.

A pool has a model of its own, which says who must have which device after each step.
"""

import asyncio
import gc
import itertools
import math
import os
import threading
import weakref
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import Boom, eventually, turns

import asyncaccel as aa
from asyncaccel.testing import held

OWNERS, ARRAYS, MODULUS = 3, 2, 1_000_003
owners, arrays = st.integers(0, OWNERS - 1), st.integers(0, ARRAYS - 1)
recent = st.integers(1, 6)
has_tasks = precondition(lambda self: self.entries)


@aa.kernel
def mix(i, x, salt):
    x[i] = (31 * x[i] + salt) % MODULUS


@aa.kernel
def mix_or_fail(i, x, salt):
    if salt:
        raise Boom("in a kernel")
    x[i] = 0


def mix_arrays(x, salt):
    x[...] = (31 * x + salt) % MODULUS


def fail(x):
    raise Boom("on the host")


class Token:
    pass


@dataclass
class Entry:
    """One submitted task. It mixes each of `salts` into its array, or else fails."""

    task: aa.Task
    owner: "Owner"
    array: int
    salts: list | None
    after: list
    detached: bool
    submitted_at: int

    def may_follow(self, earlier):
        in_order = isinstance(self.owner.queue, aa.Queue) or self.array == earlier.array
        return self.owner is earlier.owner and in_order and not earlier.detached


class Owner:
    def __init__(self, queue):
        self.queue, self.gates = queue, ExitStack()
        self.arrays = [queue.zeros(2, np.int64) for _ in range(ARRAYS)]
        queue.marker().wait()


def root_of(error):
    return error.__cause__ if isinstance(error, aa.DependencyError) else error


class Machine(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        self.device, self.clock = device, itertools.count(1)
        self.open = [Owner(kind(device)) for kind in (aa.Queue, aa.Queue, aa.Scheduler)]
        self.owners, self.entries, self.tokens = list(self.open), [], []
        self.seen_at = {}

    def see(self, error):
        self.seen_at.setdefault(root_of(error), next(self.clock))

    def see_cancellations(self):
        for entry in self.entries:
            if entry.task.cancelled():
                self.see(entry.task.exception())

    def pick(self, back):
        return self.entries[-min(back, len(self.entries))]

    @rule(
        owner=owners,
        array=arrays,
        how=st.sampled_from(["launch"] * 4 + ["call", "replay", "fail", "detached", "bad kernel"]),
        after=st.lists(recent, max_size=2) | st.just([]),
        plain=st.booleans(),
        from_thread=st.booleans(),
    )
    def submit(self, owner, array, how, after, plain, from_thread):
        owner, salt = self.open[owner], next(self.clock)
        queue, x = owner.queue, owner.arrays[array]
        after = [self.pick(back) for back in after if self.entries]
        options = {"after": [entry.task for entry in after]} if after else {}
        if not plain:
            options["keep"] = Token()
            self.tokens.append(weakref.ref(options["keep"]))

        def replay():
            with queue.record() as graph:
                queue.launch(mix, 2, x, salt)
                queue.call(mix_arrays, x, 1) if plain else queue.launch(mix, 2, x, 1)
            return queue.replay(graph, 2, **options)

        if how == "bad kernel" and self.device.kind != "cpu":
            how = "fail"
        start, salts = {
            "launch": (lambda: queue.launch(mix, 2, x, salt, **options), [salt]),
            "call": (lambda: queue.call(mix_arrays, x, salt, **options), [salt]),
            "replay": (replay, [salt, 1] * 2),
            "fail": (lambda: queue.host_task(fail, x, **options), None),
            "detached": (lambda: queue.host_task(fail, aa.read(x), detached=True, **options), None),
            "bad kernel": (lambda: queue.launch(mix_or_fail, 2, x, salt, **options), None),
        }[how]
        tasks = []
        if from_thread:
            thread = threading.Thread(target=lambda: tasks.append(start()))
            thread.start()
            thread.join()
        task = tasks[0] if from_thread else start()
        self.entries.append(Entry(task, owner, array, salts, after, how == "detached", salt))

    @rule(owner=owners, hold=st.booleans())
    def gate(self, owner, hold):
        owner = self.open[owner]
        owner.gates.enter_context(held(owner.queue)) if hold else owner.gates.close()

    @has_tasks
    @rule(back=recent, on_a_loop=st.booleans())
    def wait(self, back, on_a_loop):
        async def briefly():
            async with asyncio.timeout(0.002):
                await task

        task = self.pick(back).task
        try:
            asyncio.run(briefly()) if on_a_loop else task.wait(0.002)
        except TimeoutError:
            pass
        except (Boom, aa.DependencyError, aa.TaskCancelled) as error:
            self.see(error)

    @has_tasks
    @rule(back=recent)
    def cancel_task(self, back):
        task = self.pick(back).task
        was_cancelled = task.cancelled()
        assert task.cancel() == (task.cancelled() and not was_cancelled)
        self.see_cancellations()

    @rule(owner=owners)
    def cancel_queue(self, owner):
        self.open[owner].queue.cancel()
        self.see_cancellations()

    @rule(place=owners)
    def reopen(self, place):
        self.close(self.open[place])
        self.open[place] = Owner(type(self.open[place].queue)(self.device))
        self.owners.append(self.open[place])

    def close(self, owner):
        for each in self.open:
            each.gates.close()
        while True:
            try:
                return owner.queue.close()
            except (Boom, aa.DependencyError) as error:
                reported = error
            assert root_of(reported) not in self.seen_at
            self.see(reported)

    @rule(ranks=st.integers(2, 3), failing=st.sampled_from([None, None, 0, 1]))
    def run_ranks(self, ranks, failing):
        async def main(comm):
            async with aa.Queue(self.device) as queue:
                x = queue.full(2, comm.rank + 1)
                queue.host_task(fail if comm.rank == failing else id, x)
                comm.allreduce(x, out=x, queue=queue)
                return (await queue.to_host(x))[0]

        for owner in self.open:  # `run` would raise their unseen failures, as it should
            owner.gates.close()
        eventually(lambda: all(owner.queue.idle for owner in self.open))
        if failing is None:
            assert aa.run(main, ranks_per_process=ranks) == [sum(range(ranks + 1))] * ranks
        else:
            with pytest.raises((Boom, aa.DependencyError)):
                aa.run(main, ranks_per_process=ranks)

    def teardown(self):
        for owner in self.open:
            self.close(owner)
        assert all(entry.task.done() for entry in self.entries)
        errors = {id(entry): entry.task.exception() for entry in self.entries}
        possible = defaultdict(lambda: {0})
        for number, entry in enumerate(self.entries):
            error = errors[id(entry)]
            assert error is None or root_of(error) in self.seen_at, "a failure went unreported"
            must_skip = any(errors[id(each)] for each in entry.after) or any(
                entry.may_follow(earlier)
                and errors[id(earlier)]
                and self.seen_at.get(root_of(errors[id(earlier)]), math.inf) > entry.submitted_at
                for earlier in self.entries[:number]
            )
            if not isinstance(error, aa.TaskCancelled):
                wanted = aa.DependencyError if must_skip else type(None) if entry.salts else Boom
                assert type(error) is wanted, (number, error)
            # `Queue.cancel` may stop a replay between any two of its steps.
            salts, key = entry.salts or [], (id(entry.owner), entry.array)
            partly = range(len(salts)) if isinstance(error, aa.TaskCancelled) else [0]
            possible[key] = {
                reduce(lambda x, salt: (31 * x + salt) % MODULUS, salts[:count], value)
                for value in possible[key]
                for count in ((partly or [0]) if error else [len(salts)])
            }
        for owner in self.owners:
            for k, array in enumerate(owner.arrays):
                first, second = array.tolist()
                assert first == second and first in possible[id(owner), k]
        assert not aa.pending()
        eventually(lambda: not any(token() for token in self.tokens) or gc.collect() < 0)


@dataclass(eq=False)
class Request:
    """What was asked of a pool, where the model has put it, and where the pool has."""

    options: dict
    ending: asyncio.Future
    task: asyncio.Task = None
    expected: aa.Device = None
    got: aa.Device = None


class PoolMachine(RuleBasedStateMachine):
    QUEUES, MEMORY, MAX_WAITING = 2, 10, 4

    def __init__(self, device):
        super().__init__()
        self.devices = [each for each in aa.devices() if each.kind == device.kind]
        self.pool = aa.Pool(
            self.devices, queues=self.QUEUES, memory=self.MEMORY, max_waiting=self.MAX_WAITING
        )
        self.loop, self.requests = asyncio.new_event_loop(), []
        self.run = self.loop.run_until_complete
        self.run(self.pool.__aenter__())

    def lend_in_the_model(self):
        open_to_later_ones = list(self.devices)
        for request in sorted(self.requests, key=lambda each: each.options["priority"]):
            if request.expected is None:
                usable = [d for d in open_to_later_ones if request.options["device"] in (None, d)]
                loans = {d: [r for r in self.requests if r.expected is d] for d in usable}
                fitting = [
                    device
                    for device, others in loans.items()
                    if len(others) < self.QUEUES
                    and sum(each.options["reserve"] for each in [*others, request]) <= self.MEMORY
                ]
                request.expected = min(fitting, key=lambda d: len(loans[d]), default=None)
                if not fitting:
                    open_to_later_ones = [d for d in open_to_later_ones if d not in usable]

    async def serve(self, request):
        async with self.pool.queue(**request.options) as queue:
            request.got, x = queue.device, queue.zeros(2, np.int64)
            for salt in range(10):
                queue.launch(mix, 2, x, salt)
            if await request.ending == "fail":
                queue.host_task(fail, x)
        return x.tolist()

    @rule(
        device=st.sampled_from([None, None, 0, -1]),
        reserve=st.sampled_from([0, 0, 3, 5, 8, 10]),
        priority=st.integers(-1, 1),
        abandon=st.booleans(),
    )
    def ask(self, device, reserve, priority, abandon):
        options = {"reserve": reserve, "priority": priority, "abandon_on_cancel": abandon}
        options["device"] = None if device is None else self.devices[device]
        self.requests.append(request := Request(options, self.loop.create_future()))
        request.task = self.loop.create_task(self.serve(request))
        self.lend_in_the_model()
        if sum(each.expected is None for each in self.requests) > self.MAX_WAITING:
            self.requests.remove(request)
            with pytest.raises(aa.Overloaded):
                self.run(request.task)

    @precondition(lambda self: self.requests)
    @rule(number=st.integers(0, 7), how=st.sampled_from(["return", "fail", "cancel"]))
    def end(self, number, how):
        request = self.requests.pop(number % len(self.requests))
        if how == "cancel" or request.expected is None:
            request.task.cancel()
            with pytest.raises(asyncio.CancelledError):
                self.run(request.task)
            while aa.pending():  # an abandoned loan's work
                self.run(asyncio.sleep(0.001))
        elif how == "fail":
            request.ending.set_result(how)
            with pytest.raises(Boom):
                self.run(request.task)
        else:
            request.ending.set_result(how)
            wanted = reduce(lambda x, salt: (31 * x + salt) % MODULUS, range(10), 0)
            assert self.run(request.task) == [wanted] * 2
        self.lend_in_the_model()

    @invariant()
    def agrees(self):
        self.run(turns())
        assert [each.got for each in self.requests] == [each.expected for each in self.requests]
        lent = [each.options["reserve"] for each in self.requests if each.expected]
        assert self.pool.statistics() == (len(lent), len(self.requests) - len(lent), sum(lent))

    def teardown(self):
        for request in self.requests:
            request.task.cancel()
        self.run(self.pool.__aexit__(None, None, None))
        self.run(turns())
        self.loop.close()
        assert self.pool.statistics() == (0, 0, 0) and not aa.pending()


@pytest.mark.parametrize(("machine", "examples"), [(Machine, 40), (PoolMachine, 20)])
def test_random_use_agrees_with_a_sequential_model(device, machine, examples):
    soak = bool(os.environ.get("ASYNCACCEL_SOAK"))
    options = settings(
        max_examples=2000 if soak else examples,
        stateful_step_count=40,
        derandomize=not soak,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: machine(device), settings=options)
