"""ASYNCACCEL_INTERPRET=1, and the errors that point to it."""

import sys

import numpy as np
import pytest
from support import run_script

import asyncaccel as aa
from asyncaccel.testing import held


@pytest.fixture
def interpreting(monkeypatch):
    monkeypatch.setenv("ASYNCACCEL_INTERPRET", "1")
    with aa.Queue("cpu") as queue:
        yield queue


@aa.function
def stop_at(i):
    breakpoint()


@aa.kernel
def debugged(i):
    stop_at(i)


async def test_a_breakpoint_stops_in_the_kernel(interpreting, monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(sys._getframe(1).f_locals["i"]))
    await interpreting.launch(debugged, (2, slice(1, 4, 2)))
    await interpreting.launch(debugged, aa.Indices([5, 3]))
    await interpreting.launch(debugged, aa.Faces([0, 1, 2], subset=[2]))
    assert seen == [(0, 1), (0, 3), (1, 1), (1, 3), 5, 3, 2]


async def test_compiling_a_breakpoint_names_the_setting(queue):
    with pytest.raises(aa.CompileError, match=r"(?s)breakpoint\(\)\n.*ASYNCACCEL_INTERPRET=1"):
        await queue.launch(debugged, 1)


def test_switching_numba_off_names_the_setting():
    program = """
        os.environ["NUMBA_DISABLE_JIT"] = "1"
        try:
            aa.Queue().launch(add, 1, np.zeros(1), 1.0).wait()
        except aa.CompileError as error:
            print(error)
    """
    assert "ASYNCACCEL_INTERPRET=1" in run_script(program)


@aa.kernel
def moments(i, x):
    x[i] += 1
    return x[i], i, x[i] / 3


@pytest.mark.parametrize("count", [0, 7])
async def test_reductions_give_what_compiled_code_gives(monkeypatch, count):
    results, ops = [], (aa.MAX, aa.Op(lambda a, b: a | b, 0), aa.EXACT_SUM)
    for setting in "01":
        monkeypatch.setenv("ASYNCACCEL_INTERPRET", setting)
        async with aa.Queue("cpu") as queue:
            x, out = np.arange(7.0), np.zeros(3)
            values = await queue.launch_reduce(moments, count, x, op=ops)
            with queue.record() as graph:
                queue.launch_reduce(moments, count, aa.write(x), out=out)
            await queue.replay(graph, times=2)
            results.append(repr((values, x, out.round(9))))
    assert results[0] == results[1]


async def test_captured_numbers_are_read_at_the_call_and_errors_are_pythons(interpreting):
    @aa.kernel
    def show(i, x):
        lines.append(f"{x[i] * scale:.1f}")

    lines = []
    with held(interpreting):
        for scale in (1, 2, 3):  # noqa: B007
            interpreting.launch(show, 1, np.ones(1))
    await interpreting.compile(debugged)
    with pytest.raises(IndexError):
        await interpreting.launch(show, range(1, 2), np.ones(1))
    assert lines == ["1.0", "2.0", "3.0"]


async def test_scans_and_reductions_along_an_axis_are_interpreted_too(interpreting):
    element, x = aa.kernel(lambda index, x: int(str(x[index]))), np.arange(24).reshape(2, 3, 4)
    out = np.empty(24, np.uint8)
    assert await interpreting.launch_scan(element, 24, x.ravel(), out=out, inclusive=False) is out
    np.testing.assert_array_equal(out, (np.cumsum(x) - x.ravel()).astype(np.uint8))
    for shape in [(2, 3, 4), (2, 0, 4), (0, 3, 4)]:
        part, out = x[: shape[0], : shape[1]], np.empty((shape[0], 4), int)
        await interpreting.launch_reduce(element, shape, x, axis=1, out=out)
        np.testing.assert_array_equal(out, part.sum(1))


def test_the_real_debugger_starts_in_a_kernel():
    program = """
        import io
        os.environ["ASYNCACCEL_INTERPRET"], sys.stdin = "1", io.StringIO("p x.sum() + 40\\nc\\n")

        @aa.kernel
        def stops(i, x):
            breakpoint()
            return x.sum()

        with aa.Queue() as queue:
            print(queue.launch_reduce(stops, 1, np.ones(2, int)).wait())
    """
    assert run_script(program).endswith("np.int64(42)\n(Pdb) 2\n")


async def test_random_bits_stay_integers(interpreting):
    largest = interpreting.launch_reduce(aa.kernel(lambda i: aa.random.bits(1, i)), 99, op=aa.MAX)
    assert (await largest).item() == max(aa.random.bits(1, i) for i in range(99))
