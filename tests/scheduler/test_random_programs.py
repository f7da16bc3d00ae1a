"""Whatever a Scheduler reorders, the result is that of running the steps one by one."""

from contextlib import nullcontext

import pytest
from programs import Program, assert_same, fetch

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
