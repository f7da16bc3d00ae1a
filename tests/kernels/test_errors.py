"""Mistakes at the call, in compiling, and at run time."""

import gc
import inspect

import numpy as np
import pytest
from support import add, busy

import asyncaccel as aa


@aa.kernel
def scale(i, factor, x):
    x[i] *= factor


def place_of(text, function):
    """How a traceback would name the line of `function` that contains `text`."""
    lines, first = inspect.getsourcelines(function.py_func)
    (line,) = (first + offset for offset, source in enumerate(lines) if text in source)
    return f'"{__file__}", line {line}'


def unmarked(value):
    return value


@aa.function
def misspelt(x):
    size = len(x)
    return size + x.lenght


@aa.function
def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


@aa.kernel
def calls_unmarked(i, x):
    x[i] = 0
    x[i] = unmarked(i)


@aa.kernel
def calls_misspelt(i, x):
    x[i] = misspelt(x)


@aa.kernel
def too_many_axes(i, x):
    x[i] = 0
    x[i] = x[i, i]


@aa.kernel
def undefined_name(i, x):
    x[i] = 0
    x[i] = nowhere  # noqa: F821


@aa.kernel
def imports(i, x):
    x[i] = 0
    import os  # noqa: F401


@aa.kernel
def recurses(i, x):
    x[i] = factorial(i)


@aa.kernel
def sized_at_run_time(i, x):
    x[i] = 0
    x[i] = aa.local_array(len(x), np.float64)[0]


@aa.kernel
def atomic_on_an_element(i, x):
    x[i] = 0
    aa.atomic_add(x[i], 0, 1)


@pytest.mark.parametrize(
    ("kernel", "function", "line", "reason"),
    [
        (calls_unmarked, calls_unmarked, "= unmarked(i)", "@aa.function"),
        (calls_misspelt, misspelt, "x.lenght", "Unknown attribute 'lenght'"),
        (too_many_axes, too_many_axes, "x[i, i]", "getitem"),
        (undefined_name, undefined_name, "nowhere", "'nowhere' is not defined"),
        (imports, imports, "import os", "IMPORT_NAME"),
        (recurses, factorial, "return 1", "recursion"),
        (sized_at_run_time, sized_at_run_time, "local_array", "known when compiling"),
        (
            atomic_on_an_element,
            atomic_on_an_element,
            "atomic_add",
            "needs a writable, aligned array",
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
async def test_a_compile_error_points_at_the_line(queue, kernel, function, line, reason):
    task = queue.launch(kernel, 1, queue.zeros(1))
    with pytest.raises(aa.CompileError) as caught:
        await task
    message = str(caught.value)
    assert place_of(line, function) in message
    assert reason in message
    assert len(message.splitlines()) < 8


async def test_a_compile_error_skips_what_follows_and_can_be_mended(queue):
    value = "text"

    @aa.kernel
    def assign(i, x):
        x[i] = value

    x = queue.zeros(1)
    queue.launch(assign, 1, x)
    with pytest.raises(aa.DependencyError) as caught:
        await queue.fill(x, 5.0)
    assert isinstance(caught.value.__cause__, aa.CompileError)
    value = 2.0
    queue.launch(assign, 1, x)
    assert (await queue.to_host(x)).tolist() == [2]


async def test_an_atomic_refuses_a_misaligned_array():
    field = np.zeros(2, "i1, f8")["f1"]
    async with aa.Queue("cpu") as queue:
        with pytest.raises(aa.CompileError, match="aligned array"):
            await queue.launch(aa.kernel(lambda i, x: aa.atomic_add(x, i, 1)), 2, field)


async def test_a_read_only_array_cannot_be_written():
    x = np.ones(1)
    x.flags.writeable = False
    async with aa.Queue("cpu") as queue:
        with pytest.raises(aa.CompileError, match="read-only"):
            await queue.launch(scale, 1, 2.0, x)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (lambda x: (x,), {}, TypeError, r"takes 2 argument.*\(factor, x\).*got 1"),
        (lambda x: ([2.0], x), {}, TypeError, "not list"),
        (lambda x: ("2", x), {}, TypeError, "not str"),
        (lambda x: (2.0, np.longdouble(2)), {}, TypeError, "'x'.*dtype float"),
        (lambda x: (2.0, x), {"grain": 0}, ValueError, "grain must be at least 1"),
        (lambda x: (2.0, x), {"grain": 1.5}, TypeError, "grain must be an int"),
        (lambda x: (2.0, x), {"block": -1}, ValueError, "block must be at least 1"),
        (lambda x: (2.0, x), {"block": (64, 32)}, ValueError, "at most 1024"),
        (lambda x: (2.0, x), {"shared_bytes": 8}, TypeError, "local_array"),
    ],
)
def test_bad_arguments_raise_at_the_call(queue, arguments, options, error, message):
    with pytest.raises(error, match=message):
        queue.launch(scale, 1, *arguments(queue.zeros(1)), **options)


def test_an_array_must_be_on_the_queues_device():
    queues = [aa.Queue(device) for device in aa.devices()]
    if len(queues) < 2:
        pytest.skip("needs a second device")
    for queue, other in zip(queues, queues[1:] + queues[:1], strict=True):
        with queue, aa.Queue(other.device) as owner, pytest.raises(TypeError, match=r"cuda|GPU"):
            queue.launch(scale, 1, 2.0, owner.empty(1))


def test_only_kernels_are_launched_and_kernels_are_only_launched(queue):
    with pytest.raises(TypeError, match=r"@aa.kernel"):
        queue.launch(unmarked, 1)
    with pytest.raises(TypeError, match=r"queue.launch\(scale"):
        scale(0, 2.0, np.ones(1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: 0, "index"),
        (lambda i, *rest: 0, "args"),
        (lambda i: (yield), "generator"),
        (len, "plain"),
    ],
)
def test_the_decorator_refuses_what_cannot_be_a_kernel(function, message):
    with pytest.raises(TypeError, match=message):
        aa.kernel(function)


class NegativeDensity(ArithmeticError):
    pass


@aa.function
def check(i, bad):
    if i == bad:
        raise NegativeDensity("the density is negative")


@aa.kernel
def guarded(i, bad):
    check(i, bad)
    return i


@pytest.mark.parametrize("bad", [0, 10, 99_999])
@pytest.mark.parametrize("method", ["launch", "launch_reduce"])
async def test_an_exception_on_any_thread_fails_the_task(device, method, bad):
    async with aa.Queue(device, threads=3) as queue:
        with pytest.raises(NegativeDensity, match="the density is negative") as caught:
            await getattr(queue, method)(guarded, 100_000, bad)
        assert any(place_of("raise", check) in note for note in caught.value.__notes__)
        assert await queue.launch_reduce(guarded, 4, -1) == 6


@aa.kernel
def complains(i, x):
    if x[i] < 0:
        raise ValueError("negative at", (i, i > 0), x[i])


async def failure_of(task):
    try:
        await task
    except Exception as error:
        return error
    return None


async def test_an_exception_carries_run_time_values(queue):
    @aa.kernel
    def formats(i, z):
        raise KeyError(f"cell {i + 7} has {z} and {np.float32(0.5)}")

    error = await failure_of(queue.launch(complains, 3, queue.to_device([1.0, -2.5, 1.0])))
    assert (type(error), error.args) == (ValueError, ("negative at", (1, True), -2.5))
    error = await failure_of(queue.launch(formats, 1, 1 - 2j))
    assert (type(error), error.args) == (KeyError, ("cell 7 has (1-2j) and 0.5",))


async def test_an_assert_works_in_a_module_that_pytest_has_rewritten(queue):
    limit = 3

    @aa.kernel
    def insists(i):
        assert i < limit, "too far"

    await queue.launch(insists, 3)
    with pytest.raises(AssertionError, match="too far"):
        await queue.launch(insists, 4)


async def test_an_exception_of_numbas_own_gets_the_users_line(queue):
    @aa.kernel
    def only(i, x):
        return x[:i].item()

    assert await queue.launch_reduce(only, range(1, 2), queue.full(2, 5.0)) == 5
    with pytest.raises(ValueError, match="size 1") as caught:
        await queue.launch_reduce(only, 2, queue.zeros(2))
    assert place_of("item(", only) in caught.value.__notes__[0]


async def test_an_op_that_raises_fails_its_reduction(queue):
    def add_small(a, b):
        if a + b > 1000:
            raise OverflowError("too much")
        return a + b

    with pytest.raises(OverflowError, match="too much"):
        await queue.launch_reduce(guarded, 100, -1, op=aa.Op(add_small, 0))


async def test_nothing_that_follows_a_failed_kernel_succeeds_and_no_host_task_starts(queue):
    x, started = queue.full(1, -1.0), []
    await queue.compile(complains, x)
    async with aa.Queue(queue.device) as other:
        with busy(queue):
            failed = queue.launch(complains, 1, x)
            later = [queue.fill(x, 1.0), other.fill(x, 2.0, after=failed), queue.to_host(x)]
            later += [queue.host_task(started.append, 1), other.host_task(started.append, 2)]
        assert isinstance(await failure_of(failed), ValueError)
        for task in later:
            assert isinstance(await failure_of(task), aa.DependencyError)
    assert not started
    queue.fill(x, 1.0)
    for _ in range(300):  # One of them gets the failure record that was used.
        queue.launch(complains, 1, x)
    await queue.marker()


async def test_a_replay_fails_only_if_one_of_its_own_passes_does(queue):
    x, y = queue.full(1, 4.5), queue.zeros(1)
    with queue.record() as graph:
        queue.launch(complains, 1, y, name="innocent")
        queue.launch(add, 1, x, -1.0)
        queue.launch(complains, 1, x, name="guilty")
    await queue.replay(graph)
    with busy(queue):
        fine, failed = queue.replay(graph, times=2), queue.replay(graph, times=3)
    error = await failure_of(failed)
    assert await fine is None
    assert error.args[-1] == -0.5 and any("'guilty'" in note for note in error.__notes__)
    queue.fill(x, 9.0)
    await queue.replay(graph, times=2)


async def test_the_cpu_can_catch_an_exception(queue):
    @aa.kernel
    def careful(i, x):
        try:
            check(i, 0)
            total = x[i]
        except Exception:
            total = 100
        check(i, 5)
        return total

    x = queue.full(2, 1.0)
    if queue.device.kind != "cpu":
        with pytest.raises(aa.CompileError, match="only the CPU can catch"):
            await queue.launch_reduce(careful, 3, x)
        return
    assert await queue.launch_reduce(careful, 3, x) == 201
    with pytest.raises(NegativeDensity):
        await queue.launch_reduce(careful, 6, x)


async def test_a_kernel_that_raises_leaves_no_memory_behind():
    from numba.core.runtime import _nrt_python, rtsys

    @aa.kernel
    def wasteful(i, how, x):
        scratch = np.ones(10_000) * x[0]
        if how == 0:
            words = "an object" * (i + 1)
            raise ValueError(words)
        check(how, 1)
        return scratch[10_000 * how]

    def unfreed():
        counts = rtsys.get_allocation_stats()
        return counts.alloc - counts.free

    async with aa.Queue("cpu", threads=4) as queue:
        await queue.compile(wasteful, 0, np.ones(1))
        _nrt_python.memsys_enable_stats()
        try:
            before = unfreed()
            for how, kind in 20 * [(0, ValueError), (1, NegativeDensity), (2, IndexError)]:
                task = queue.launch_reduce(wasteful, 64, how, np.ones(1))
                assert type(await failure_of(task)) is kind
            del task
            gc.collect()
            assert unfreed() == before
        finally:
            _nrt_python.memsys_disable_stats()
