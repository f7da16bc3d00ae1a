"""`check_races`: what it reports, and what it must not."""

import gc
import inspect
import random
import threading
import weakref

import numpy as np
import pytest
from programs import Program, assert_same, fetch
from support import Boom, add, boom, eventually, run_script, shift_in

import asyncaccel as aa
from asyncaccel._insight import race_history
from asyncaccel._task import graph
from asyncaccel.testing import held


@pytest.fixture
def other(device):
    with aa.Queue(device, name="other") as other:
        yield other


@pytest.fixture
def x(queue):
    x = queue.zeros(8)
    queue.drain().wait()
    with aa.check_races():
        yield x


def let_end(task):
    """Wait without telling the checker."""
    eventually(lambda: graph.is_settled(task))


def test_a_race_names_both_tasks_their_lines_the_array_and_the_cure(queue, other, x):
    line = inspect.currentframe().f_lineno
    bump = queue.launch(add, 4, x[2:6], 1.0)
    with pytest.raises(aa.RaceError) as caught:
        other.to_host(x)
    for fact in (
        "task 'to_host' races with task 'add'",
        "may write [2:6] of the float64 array of shape (8,)",
        "on queue 'other' reads the float64 array of shape (8,)",
        f"{__file__}:{line + 1}\n      bump = queue.launch(",
        f"{__file__}:{line + 3}\n      other.to_host(x)",
        "Pass after=bump",
    ):
        assert fact in str(caught.value)
    assert other.to_host(x, after=bump).wait().sum() == 4


def test_a_race_is_reported_even_if_the_first_task_happens_to_have_ended(queue, other, x):
    let_end(queue.launch(add, 8, x, 1.0))
    with pytest.raises(aa.RaceError):
        other.fill(x, 0)


def test_readers_and_disjoint_views_do_not_race(queue, other, x):
    tasks = [
        queue.fill(x[:4:2], 1),
        other.fill(x[1:4:2], 2),
        queue.to_host(x[4:]),
        other.to_host(x[4:]),
    ]
    aa.all_of(tasks).wait()
    assert other.to_host(x[:4]).wait().tolist() == [1, 2, 1, 2]


WAYS_TO_LEARN = {
    "wait": lambda queue, task: task.wait(),
    "done": lambda queue, task: task.done(),
    "result": lambda queue, task: task.result(),
    "all_of": lambda queue, task: aa.all_of([task]).wait(),
    "marker": lambda queue, task: queue.marker().wait(),
    "drain": lambda queue, task: queue.drain().wait(),
    "second drain": lambda queue, task: (queue.drain(), queue.drain().wait()),
    "idle": lambda queue, task: queue.idle,
    "close": lambda queue, task: queue.close(),
}


@pytest.mark.parametrize("kind", [aa.Queue, aa.Scheduler])
@pytest.mark.parametrize("learn", WAYS_TO_LEARN.values(), ids=WAYS_TO_LEARN)
def test_a_task_known_to_have_ended_precedes_all_later_ones(kind, other, x, learn):
    with kind(other.device) as queue:
        task = queue.launch(shift_in, 8, x, 1)
        let_end(task)
        learn(queue, task)
        other.launch(shift_in, 8, x, 2)
        assert other.to_host(x).wait()[0] == 12


async def test_awaiting_and_futures_count_too(queue, other, x):
    await queue.launch(shift_in, 8, x, 1)
    await other.launch(shift_in, 8, x, 2).as_future()
    with aa.Queue(queue.device, blocking=True) as blocking:
        blocking.launch(shift_in, 8, x, 3)
        assert (await queue.to_host(x))[0] == 123


@pytest.mark.parametrize("kind", [aa.Queue, aa.Scheduler])
def test_a_refused_task_leaves_its_queue_as_it_was(kind, other, x):
    other.fill(x[4:], 0)
    with kind(other.device) as queue, held(queue):
        first = queue.launch(shift_in, 4, x[:4], 1)
        before = queue.statistics()
        with pytest.raises(aa.RaceError):
            queue.launch(shift_in, 8, x, 9)
        assert queue.statistics() == before
        assert graph.info(queue.launch(shift_in, 4, x[:4], 2)).predecessors[0] is first
    assert other.to_host(x).wait().tolist() == [12] * 4 + [0] * 4


def test_a_skipped_task_vouches_for_nothing_that_is_still_running(queue, other, x):
    gate = threading.Event()
    slow = queue.host_task(lambda _: gate.wait(), x)
    try:
        with pytest.raises(aa.DependencyError):
            other.marker(after=(slow, other.host_task(boom, detached=True))).wait()
        with pytest.raises(aa.RaceError):
            other.fill(x, 1)
    finally:
        gate.set()


def test_failed_and_cancelled_tasks_race_with_nothing(queue, other, x):
    with pytest.raises(Boom):
        queue.host_task(lambda _: boom(), x).wait()
    with held(queue):
        assert queue.fill(x, 1).cancel()
        assert other.to_host(x).wait()[0] == 0


async def test_work_submitted_by_a_host_task_follows_that_task(queue, other, x):
    async def on_the_loop(x):
        await other.launch(shift_in, 8, x, 3)

    with held(queue):  # or a nested launch may be pending when the queue's next task is checked
        queue.launch(shift_in, 8, x, 1)
        queue.host_task(lambda x: other.launch(shift_in, 8, x, 2).wait(), x)
        queue.host_task(on_the_loop, x)
        download = queue.to_host(x)
    assert (await download)[0] == 123


def test_a_new_array_at_a_freed_address_is_no_race(queue, other, x):
    memory = bytearray(8)
    array = np.frombuffer(memory)
    freed = weakref.ref(array)
    queue.host_task(len, array)
    del array
    eventually(lambda: freed() is None)
    assert other.host_task(len, np.frombuffer(memory)).wait() == 1


def test_tasks_known_to_have_ended_are_forgotten(queue, other, x):
    def nodes():
        return sum(type(each) is race_history.Node for each in gc.get_objects())

    before = nodes()
    for _ in range(100):
        other.launch(add, 8, x, 1.0, after=queue.launch(add, 8, x, 1.0)).wait()
    assert nodes() < before + 10


def test_messages_without_a_queue_are_checked(device):
    async def main(comm):
        buffer = np.zeros(1)
        with aa.check_races():
            receiving = comm.recv(buffer, 0)
            with pytest.raises(aa.RaceError, match="after=receiving"):
                comm.send(buffer, 0)
            await aa.all_of([comm.send(np.ones(1), 0), receiving])
        return buffer.item()

    assert aa.run(main) == [1]


def test_checking_lasts_until_the_outermost_block_ends(queue, other, monkeypatch):
    monkeypatch.delenv("ASYNCACCEL_CHECK", raising=False)
    x = aa.Queue("cpu").zeros(1)
    with aa.check_races():
        queue.host_task(len, x)
        with aa.check_races():
            pass
        with pytest.raises(aa.RaceError):
            other.host_task(len, x)
    assert other.host_task(len, x).wait() == 1


def test_the_environment_variable_turns_it_on(monkeypatch):
    monkeypatch.setenv("ASYNCACCEL_CHECK", "1")
    output = run_script("""
        x = np.zeros(1)
        with aa.Queue() as first, aa.Queue() as second:
            first.fill(x, 1)
            try:
                second.fill(x, 2)
            except aa.RaceError as error:
                print(error)
    """)
    assert "task 'fill' races with task 'fill'" in output


class Oracle:
    """Keeps every task's full set of predecessors, and compares each new task with all others."""

    def __init__(self):
        self.tasks, self.known_done = [], set()

    def predecessors(self, step, queue, is_inferred, after):
        direct = {*after, *self.known_done}
        for number, (earlier, its_queue, detached, _) in enumerate(self.tasks):
            is_ordered = (
                isinstance(queue, aa.Queue)
                or "marker" in (step.kind, earlier.kind)
                or (is_inferred and conflict(step, earlier))
            )
            if its_queue is queue and not detached and is_ordered:
                direct.add(number)
        return direct.union(*(self.tasks[number][3] for number in direct))

    def races(self, step, predecessors):
        return any(
            number not in predecessors and conflict(step, earlier)
            for number, (earlier, *_) in enumerate(self.tasks)
        )


def conflict(step, other):
    return bool(step.writes & (other.reads | other.writes) or step.reads & other.writes)


@pytest.mark.parametrize("seed", range(10))
def test_the_checker_agrees_with_brute_force(device, seed, monkeypatch):
    if seed % 3 == 0:
        monkeypatch.setattr(race_history, "_MAX_SEARCHES", 0)
    program, choose, oracle = Program(seed, 70), random.Random(seed), Oracle()
    with (
        aa.Queue(device) as first,
        aa.Queue(device) as second,
        aa.Scheduler(device) as inferring,
        aa.Scheduler(device, infer=False) as explicit,
    ):
        arrays, tasks = program.allocate(first), []
        first.drain().wait()
        with aa.check_races():
            for step in program.steps:
                queue = choose.choice((first, second, inferring, inferring, explicit))
                recent = range(len(tasks))[-8:]
                after = choose.sample(recent, min(len(recent), choose.randint(0, 3)))
                options = {"after": [tasks[number] for number in after]}
                if detached := step.kind in ("host", "part") and choose.random() < 0.5:
                    options["detached"] = True
                before = oracle.predecessors(step, queue, queue is inferring, after)
                if oracle.races(step, before):
                    with pytest.raises(aa.RaceError):
                        step.submit(queue, arrays, **options)
                    continue
                tasks.append(step.submit(queue, arrays, **options))
                oracle.tasks.append((step, queue, detached, before))
                number = choose.randrange(len(tasks))
                if choose.random() < 0.1:
                    tasks[number].wait()
                    oracle.known_done.add(number)
                elif choose.random() < 0.2:
                    let_end(tasks[-1])
        aa.all_of(tasks).wait()
        assert 10 < len(tasks) < len(program.steps)
        # What it let through has no race, and so has the result of running in order.
        program.steps = [step for step, *_ in oracle.tasks]
        assert_same(fetch(first, arrays), program.expected())
