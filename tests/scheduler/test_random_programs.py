"""Whatever a Scheduler reorders, the result is that of running the steps one by one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
from programs import KINDS, Program, assert_same, fetch
from support import Boom, boom

import asyncaccel as aa
from asyncaccel.testing import held


def test_the_reference_agrees_with_a_queue(queue):
    program = Program(0, 100)
    arrays = program.allocate(queue)
    program.submit(queue, arrays)
    assert_same(fetch(queue, arrays), program.expected())


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_gives_its_sequential_result(device, seed):
    program = Program(seed, 80)
    with aa.Scheduler(device, width=(None, 2, 5)[seed % 3]) as scheduler:
        arrays = program.allocate(scheduler)
        with held(scheduler) if seed % 2 else nullcontext():
            program.submit(scheduler, arrays)
        assert_same(fetch(scheduler, arrays), program.expected())


@pytest.mark.parametrize("seed", range(4))
def test_a_random_program_with_messages_gives_its_sequential_result(device, seed):
    program = Program(seed, 50, messages=True)

    async def main(comm):
        async with aa.Scheduler(device) as scheduler:
            arrays = program.allocate(scheduler, comm.rank)
            with held(scheduler) if comm.rank == seed else nullcontext():
                program.submit(scheduler, arrays, comm)
            return await aa.all_of([scheduler.to_host(array) for array in arrays])

    size = 1 + seed % 3
    for rank, found in enumerate(aa.run(main, ranks_per_process=size)):
        assert_same(found, program.expected(rank=rank, size=size))


@pytest.mark.parametrize("seed", range(6))
def test_a_failure_skips_exactly_the_steps_that_depend_on_it(scheduler, seed):
    program = Program(seed, 40, kinds=[kind for kind in KINDS if kind != "marker"])
    arrays, spoiled = program.allocate(scheduler), program.steps[0].dst
    scheduler.drain().wait()
    with held(scheduler) if seed % 2 else nullcontext():
        scheduler.host_task(lambda _: boom(), spoiled.of(arrays))
        tasks = [step.submit(scheduler, arrays) for step in program.steps]
    with pytest.raises(Boom):
        scheduler.drain().wait()

    reads, writes, ran = set(), spoiled.cells(), []
    for step, task in zip(program.steps, tasks, strict=True):
        is_skipped = bool(step.writes & (reads | writes) or step.reads & writes)
        assert isinstance(task.exception(), aa.DependencyError) == is_skipped
        if is_skipped:
            reads |= step.reads
            writes |= step.writes
        else:
            ran.append(step)
    program.steps = ran
    assert_same(fetch(scheduler, arrays), program.expected())


def test_threads_can_share_a_scheduler(scheduler):
    def run(seed):
        program = Program(seed, 40)
        arrays = program.allocate(scheduler)
        program.submit(scheduler, arrays)
        assert_same(fetch(scheduler, arrays), program.expected())

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(run, range(3)))
