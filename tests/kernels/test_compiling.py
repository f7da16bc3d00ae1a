"""Warming up, and the disk cache."""

import gc
import mmap
import os
import pickle
import re
import subprocess
import sys
import threading
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import pytest
from support import add, eventually, simulator

import asyncaccel as aa
from asyncaccel._kernel import cache, cpu
from asyncaccel._kernel.cpu_abi import Facts


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, and a process that has loaded nothing from any other."""
    monkeypatch.setenv("ASYNCACCEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cpu, "_loaded", WeakValueDictionary())
    return tmp_path / "cache"


def entries(folder):
    return {path.name: path.stat().st_ino for path in folder.iterdir()}


async def test_compile_runs_nothing_and_leaves_nothing_to_compile(queue, folder):
    @aa.kernel
    def line(i, u):
        u[0, i] += 1

    @aa.kernel
    def plane(index, u):
        u[index] += 1

    @aa.kernel
    def total(index, u):
        i, j = index
        return u[i * 2 + j]

    u, out = queue.zeros((2, 2)), queue.zeros(1)
    listed = aa.Indices([[0, 0]])
    await aa.all_of([queue.compile(line, u), queue.compile(plane, u)])
    await queue.compile(total, u.ravel())
    await queue.compile(total, u.ravel(), extent=listed, op=aa.MAX, out=out)
    assert not (await queue.to_host(u)).any()

    compiled = entries(folder)
    queue.launch(line, 2, u)
    queue.launch(plane, u.shape, u)
    queue.launch_reduce(total, listed, u.ravel(), op=aa.MAX, out=out)
    assert await queue.launch_reduce(total, u.shape, u.ravel()) == 6
    assert entries(folder) == compiled


async def test_compile_reports_the_mistake_rather_than_the_kind_of_index(queue):
    @aa.kernel
    def wrong(index, u):
        i, j = index
        u[i + j] = u.missing

    with pytest.raises(aa.CompileError, match="missing"):
        await queue.compile(wrong, queue.zeros(2))


def constant(value):
    @aa.function
    def get():
        return value[0]

    return aa.kernel(lambda _: get())


async def test_a_compile_holds_up_neither_its_caller_nor_other_queues(queue, monkeypatch):
    ready, slow = constant((1,)), constant((2,))
    await queue.compile(ready)
    release, fetch = threading.Event(), cache.fetch
    monkeypatch.setattr(cpu, "_loaded", WeakValueDictionary())
    monkeypatch.setattr(cache, "fetch", lambda *args: release.wait() and fetch(*args))
    async with aa.Queue(queue.device) as other:
        try:
            compiling = other.launch_reduce(slow, 1)
            assert await queue.launch_reduce(ready, 1) == 1
            assert not compiling.done()
        finally:
            release.set()
        assert await compiling == 2


async def test_closures_share_code_only_if_their_values_are_the_same(queue, folder):
    values = [(1,), (1.0,), (np.float32(1),), np.array([1.0]), np.array([2.0])]
    for _ in range(2):
        results = [await queue.launch_reduce(constant(value), 1) for value in values]
        assert [(r, r.dtype) for r in results] == [(v[0], np.asarray(v).dtype) for v in values]
        assert len(entries(folder)) == len(values) - 1  # An array is no part of the code.


MODULE = """
import asyncaccel as aa
SCALE = 2
@aa.function
def helper(i, shift=0):
    return SCALE * i + shift + settings.OFFSET
@aa.kernel
def kernel(i):
    return helper(i)
op = aa.Op(lambda a, b: a + b, 0)
"""


async def test_an_edit_anywhere_in_reach_is_never_served_stale_code(queue, folder):
    async def run(source, offset=0):
        namespace = {"settings": type(os)("settings")}
        namespace["settings"].OFFSET = offset
        exec(source, namespace)
        return await queue.launch_reduce(namespace["kernel"], range(2, 4), op=namespace["op"])

    assert await run(MODULE) == 10
    assert await run(MODULE.replace("SCALE = 2", "SCALE = 3")) == 15
    assert await run(MODULE.replace("SCALE * i", "SCALE - i")) == -1
    assert await run(MODULE.replace("shift=0", "shift=1")) == 12
    assert await run(MODULE.replace("a + b", "a | b")) == 6
    assert await run(MODULE, offset=10) == 30


async def test_a_global_that_is_only_named_like_an_attribute_does_not_count(queue, folder):
    for size in (1, object()):
        namespace = {"aa": aa, "size": size}
        exec("@aa.kernel\ndef length(_, x): return x.size", namespace)
        assert await queue.launch_reduce(namespace["length"], 1, queue.empty(3)) == 3
        assert len(entries(folder)) == 1


async def test_a_damaged_entry_is_compiled_again(queue, folder):
    await queue.compile(constant((3,)))
    (entry,) = folder.iterdir()
    size = entry.stat().st_size
    entry.write_bytes(entry.read_bytes()[: size // 2])
    cpu._loaded.clear()
    assert await queue.launch_reduce(constant((3,)), 1) == 3
    assert entry.stat().st_size > size // 2


def test_cached_code_that_calls_what_this_process_lacks_is_refused_before_loading():
    artefact = cache.Artefact(b"", Facts(["sin", "vendor_sin4"], {}, None, None))
    with pytest.raises(aa.CompileError, match="calls vendor_sin4, which"):
        cpu.Library(artefact)


async def test_the_cache_drops_what_was_used_longest_ago_and_only_its_own(
    queue, folder, monkeypatch
):
    async def use(value):
        cpu._loaded.clear()
        assert await queue.launch_reduce(constant((value,)), 1) == value

    await use(0)
    (favourite,) = folder.iterdir()
    (folder / "notes.txt").write_bytes(bytes(10**6))
    size = max(favourite.stat().st_size, 512 * favourite.stat().st_blocks)
    monkeypatch.setattr(cache, "MAX_BYTES", int(3.5 * size))
    written = favourite.stat().st_ino
    for value in range(1, 6):
        await use(value)
        await use(0)
        assert 2 <= len(entries(folder)) <= 4
    assert entries(folder)[favourite.name] == written and "notes.txt" in entries(folder)


async def test_another_release_has_entries_of_its_own(queue, folder, monkeypatch):
    await queue.compile(constant((5,)))
    read = Path.read_bytes
    monkeypatch.setattr(
        Path, "read_bytes", lambda path: read(path).replace(aa.__version__.encode(), b"0")
    )
    monkeypatch.setattr(cache, "_toolchain", cache._toolchain.__wrapped__)
    await queue.compile(constant((5,)))
    assert len(entries(folder)) == 2


async def test_what_uses_an_extension_of_numbas_is_not_cached(queue, folder):
    from numba import types
    from numba.extending import overload, overload_method

    overload(np.real_if_close)(lambda x: lambda x: 2 * x)
    overload_method(types.Array, "doubled_size")(lambda x: lambda x: 2 * x.size)
    assert await queue.launch_reduce(aa.kernel(lambda i: np.real_if_close(1.5)), 1) == 3
    kernel = aa.kernel(lambda i, x: x.doubled_size())
    assert await queue.launch_reduce(kernel, 1, queue.empty(2)) == 4
    assert not folder.exists()


async def test_a_batch_of_one_warms_up_for_any_batch(queue, folder):
    kernel = aa.kernel(lambda row, x: x[row, 0])
    for batch in (1, 2):
        assert await queue.launch_reduce(kernel, batch, queue.full((batch, 384), 1.0)) == batch
    assert len(entries(folder)) == 1


def test_a_kernel_that_is_dropped_gives_back_its_code(queue):
    def loaded():
        queue.marker().wait()
        if queue.device.kind == "cpu":
            maps = Path("/proc/self/maps").read_text()
            spans = re.findall(r"(\w+)-(\w+) r-xp 00000000 00:00 0 ", maps)
            return sum(int(end, 16) - int(start, 16) for start, end in spans) // mmap.PAGESIZE
        return simulator().counts()["live_modules"]

    kernels = [constant((value,)) for value in (101, 102, 103)]
    assert [queue.launch_reduce(kernel, 1).wait() for kernel in kernels] == [101, 102, 103]
    before = loaded()
    kernels.clear()
    gc.collect()
    eventually(lambda: loaded() <= before - 3)


def test_a_kernel_is_pickled_by_its_name_or_that_of_its_function():
    assert pickle.loads(pickle.dumps(add)) is add
    copy = pickle.loads(pickle.dumps(aa.kernel(entries, boundscheck=False)))
    assert (copy.py_func, copy.boundscheck) == (entries, False)


async def test_kernels_work_without_a_usable_cache_folder(queue, folder):
    folder.write_text("a file, where the folder should be")
    assert await queue.launch_reduce(constant((4,)), 1) == 4


PROGRAM = """
import math, sys
import asyncaccel as aa

class Refused(Exception):
    pass

@aa.kernel
def wave(i, last):
    if i > last:
        raise Refused("too far")
    x = i + 0.5
    nothing = math.erf(x) * math.lgamma(x) * math.atan2(x, 2) * x**i * x**x * math.sin(x) % x * 0
    return math.cos(i * math.pi) + nothing

with aa.Queue(sys.argv[1]) as queue, aa.Queue("cpu") as other:
    other.launch_reduce(wave, 5, 5)  # Both compilers start up at once.
    print(queue.launch_reduce(wave, 5, 5).wait(), "numba" in sys.modules)
with aa.Queue("cpu") as queue:
    try:
        queue.launch_reduce(wave, 5, 1).wait()
    except Refused as error:
        print(error)
"""


def test_processes_fill_one_cache_together_and_later_ones_skip_numba(device, folder, tmp_path):
    script = tmp_path / "program.py"
    script.write_text(PROGRAM)

    def run(count):
        command = [sys.executable, script, device.kind]
        started = [
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(count)
        ]
        return [process.communicate(timeout=100)[0] for process in started]

    outputs = run(2)
    assert {output.replace("False", "True") for output in outputs} == {"1.0 True\ntoo far\n"}
    written = entries(folder)
    assert len(written) == len({"cpu", device.kind})
    assert run(1) == ["1.0 False\ntoo far\n"]
    assert entries(folder) == written
