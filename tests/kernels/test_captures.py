"""Globals, closure values and callees count as arguments."""

import gc
import types
import weakref
from typing import NamedTuple

import numpy as np
import pytest

import asyncaccel as aa
from asyncaccel._kernel import cache
from asyncaccel.testing import held


@pytest.fixture
def lookups(monkeypatch):
    """Gets an entry whenever code is asked of the cache or the compiler."""
    keys, key_for = [], cache.key_for
    monkeypatch.setattr(cache, "key_for", lambda *args: keys.append(key_for(*args)) or keys[-1])
    return keys


async def test_a_number_is_read_at_the_call_and_compiled_for_only_twice(queue, lookups):
    @aa.function
    def later():
        return time + settings.SHIFT + corner[1]

    @aa.kernel
    def stamp(_, out, place):
        out[place] = later()

    settings, out = types.ModuleType("settings"), queue.zeros(50)
    with held(queue):
        for step in range(50):
            time, settings.SHIFT, corner = 0.5 * step, 100 * step, (0, np.float32(step))
            queue.launch(stamp, 1, out, step)
    assert (await queue.to_host(out)).tolist() == [101.5 * step for step in range(50)]
    assert len(lookups) == 2


async def test_a_number_that_is_needed_as_a_constant_compiles_again(queue, lookups):
    @aa.kernel
    def measure(_):
        return aa.local_array(size, float).size + 1000 * step

    for _ in range(2):
        tasks = []
        for step in range(12):
            size = 2 + step % 3
            tasks.append(queue.launch_reduce(measure, 1))
        assert [await task for task in tasks] == [2 + k % 3 + 1000 * k for k in range(12)]
    lookups.clear()
    for step in range(12, 40):
        size = 2 + step % 3
        assert await queue.launch_reduce(measure, 1) == size + 1000 * step
    assert not lookups


async def test_an_int_that_has_changed_still_means_what_a_literal_does(queue):
    @aa.kernel
    def use(_, big):
        return big % modulus, 2**exponent

    big = 2**63 + 5
    for modulus, exponent in [(10, 1), (7, 2), (9, 3), (11, -1), (13, -2), (3, 4)]:
        got = await queue.launch_reduce(use, 1, np.uint64(big), op=aa.MAX)
        assert got == (big % modulus, 2**exponent)


async def test_a_power_has_the_same_bits_once_its_exponent_has_changed(queue):
    kernel, results = aa.kernel(lambda i, x: (x**up, x**down)), []
    for up, down in [(7, -13), (3, -2), (7, -13)]:  # noqa: B007
        results.append(await queue.launch_reduce(kernel, 1, np.float32(1.1), op=aa.MAX))
    assert results[0] == results[2]


async def test_an_array_that_no_kernel_can_take_is_named(queue):
    cells = {"aa": aa, "SWAPPED": np.ones(1, ">f8")}
    exec("kernel = aa.kernel(lambda i: SWAPPED[i])", cells)
    with pytest.raises(aa.CompileError, match="captures SWAPPED"):
        await queue.launch_reduce(cells["kernel"], 1)


async def test_a_value_may_change_its_type_or_become_a_function(queue):
    kernel = aa.kernel(lambda i: value)
    for value in (1, 2, 2.5, -0.0, 0.0, True, 1j, 2**63, np.float16(3), np.int8(-3), 7):
        got = await queue.launch_reduce(kernel, 1, op=aa.Op(lambda a, b: a + b, False))
        assert got == value
    kernel = aa.kernel(lambda i: value(i))
    for value in (aa.function(lambda i: i + 1), aa.function(lambda i: i + 100), abs):
        assert await queue.launch_reduce(kernel, range(3, 4)) == value(3)


async def test_a_function_that_is_reloaded_in_place_or_shadows_a_builtin_is_seen(queue):
    cells = {"aa": aa}
    exec("@aa.function\ndef f(v, by=1): return abs(v) + by\nk = aa.kernel(lambda i: f(i))", cells)
    results = [await queue.launch_reduce(cells["k"], range(-3, -2))]
    for edit in (
        "f.py_func.__defaults__ = (10,)",
        "abs = aa.function(lambda v: 2 * v)",
        "f.py_func.__code__ = (lambda v, by: by).__code__",
    ):
        exec(edit, cells)
        results.append(await queue.launch_reduce(cells["k"], range(-3, -2)))
    assert results == [4, 13, 4, 10]


async def test_what_an_op_captures_counts_too(queue):
    op = aa.Op(lambda a, b: (a + b) % modulus, 0)
    kernel = aa.kernel(lambda i: i)
    for modulus in (7, 11, 13):
        assert await queue.launch_reduce(kernel, 100, op=op) == 4950 % modulus


async def test_a_launch_that_waits_for_an_argument_has_read_its_numbers(queue):
    @aa.kernel
    def scale(i, x):
        return factor * x[i]

    with held(queue):
        factor, x = 2.0, queue.call(lambda: queue.device.xp.ones(3))
        task = queue.launch_reduce(scale, 3, x)
        factor = 100.0
    assert await task == 6


class Mesh(NamedTuple):
    cells: int
    volumes: np.ndarray


async def test_an_array_of_the_queue_is_read_and_written_when_the_task_runs(queue, lookups):
    @aa.kernel
    def advance(i):
        new[i] = old[i] + mesh.volumes[i] * mesh.cells

    old, new, mesh = queue.zeros(3), queue.zeros(3), Mesh(2, queue.zeros(3))
    with held(queue):
        queue.fill(mesh.volumes, 0.5)
        for _ in range(5):
            queue.launch(advance, 3)
            old, new = new, old
    assert (await queue.to_host(old)).tolist() == [5] * 3
    assert len(lookups) == 1
    with pytest.raises(IndexError, match=r"of old, which has shape \(3,\)"):
        await queue.launch(advance, 4)


async def test_a_host_array_of_any_size_has_its_present_values(queue):
    table = np.arange(200_000.0)[::2]
    kernel = aa.kernel(lambda i, default=table: table[i] + default[i])
    for _ in range(3):
        for _ in range(2):
            assert await queue.launch_reduce(kernel, table.size) == 2 * table.sum()
        table[-1] += 1


async def test_a_gpu_copies_a_host_array_at_the_call_and_refuses_to_write_it(queue):
    if queue.device.kind == "cpu":
        pytest.skip("its arrays are the host's")
    table = np.zeros(1)
    kernel = aa.kernel(lambda i: table[i])
    with held(queue):
        tasks = []
        for table[0] in (1, 2, 2, 3):
            tasks.append(queue.launch_reduce(kernel, 1))
    assert [await task for task in tasks] == [1, 2, 2, 3]
    with pytest.raises(aa.CompileError, match="writable"):
        await queue.launch(aa.kernel(lambda i: aa.atomic_add(table, i, 1)), 1)
    table = queue.zeros(1)
    with aa.Queue("cpu") as other, pytest.raises(TypeError, match="on the CPU") as caught:
        other.launch_reduce(kernel, 1)
    assert "a global or a closure value" in caught.value.__notes__[0]


@pytest.mark.parametrize("kind", [aa.Queue, aa.Scheduler])
async def test_a_captured_host_array_follows_the_work_that_writes_it(device, kind):
    table = np.zeros(4)
    kernel = aa.kernel(lambda i: table[i])
    async with kind(device) as queue:
        sources = [queue.full(4, value) for value in (1.0, 2.0)]
        tasks = []
        with held(queue):
            for source in sources:
                queue.memcpy(table, source)
                queue.compile(kernel)
                tasks.append(queue.launch_reduce(kernel, 4))
        assert await aa.all_of(tasks) == [4, 8]


async def test_a_recording_may_not_write_a_host_array_that_the_gpu_copied(queue):
    if queue.device.kind == "cpu":
        pytest.skip("its arrays are the host's")
    table, x = np.zeros(4), queue.zeros(4)

    @aa.kernel
    def step(i):
        x[i] = table[i] + 1

    def record():
        with queue.record():
            queue.launch(step, 4)
            queue.memcpy(table, x)

    with pytest.raises(aa.Error, match="copies that only once"):
        record()


async def test_a_captured_masked_array_is_refused(queue):
    table = np.ma.array([1.0, 2.0], mask=[True, False])
    with pytest.raises(TypeError, match="mask"):
        queue.launch_reduce(aa.kernel(lambda i: table[i]), 2)


async def test_a_recording_keeps_its_numbers_and_reads_its_arrays_in_each_pass(queue):
    @aa.kernel
    def accumulate(i):
        total[i] += step * source[i]

    total, source = queue.zeros(1), queue.full(1, 1.0)
    with queue.record() as graph:
        for step in (1.0, 10.0, 100.0):  # noqa: B007
            queue.launch(accumulate, 1)
    step = 0.0
    queue.replay(graph)
    queue.fill(source, 2.0)
    queue.replay(graph)
    assert (await queue.to_host(total)).tolist() == [333]


async def test_a_scheduler_and_the_race_checker_see_captured_arrays(device):
    @aa.kernel
    def produce(i):
        shared[i] = 3

    consume = aa.kernel(lambda i: shared[i])
    async with aa.Scheduler(device) as scheduler, aa.Queue(device) as gate:
        shared = scheduler.zeros(2)
        await scheduler.compile(consume)
        with held(gate):
            scheduler.launch(produce, 2, after=gate.marker())
            total = scheduler.launch_reduce(consume, 2)
        assert await total == 6
    async with aa.Queue(device) as one, aa.Queue(device) as other:
        with aa.check_races(), held(one):
            one.launch_reduce(consume, 2)
            other.launch_reduce(consume, 2)
            with pytest.raises(aa.RaceError):
                other.launch(produce, 2)


async def test_a_kernel_does_not_keep_an_array_that_it_no_longer_names(queue):
    table = np.ones(3) if queue.device.kind == "cpu" else queue.full(3, 1.0)
    kernel = aa.kernel(lambda i: table[i])
    assert await queue.launch_reduce(kernel, 3) == 3
    await queue.marker()
    alive, table = weakref.ref(table), None
    gc.collect()
    assert alive() is None
