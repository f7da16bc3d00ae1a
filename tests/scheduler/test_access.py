"""What a task is taken to read and write: inferred from a kernel's code, or declared."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import asyncaccel as aa
from asyncaccel import _native
from asyncaccel._kernel.access import Access
from asyncaccel._kernel.access_source import const_pointers
from asyncaccel._kernel.frozen import Snapshot
from asyncaccel._kernel.source import Source
from asyncaccel._kernel.spec import KernelSpec
from asyncaccel._task import graph
from asyncaccel.testing import held

RECORD = np.dtype([("size", float), ("place", float, 3)])


class Pair(NamedTuple):
    source: object
    target: object


@aa.function
def peek(a, i):
    return a[i]


@aa.function
def poke(a, i, value=1.0):
    a[i] = value


@aa.function
def forward(source, target, i):
    poke(value=peek(source, i), a=target, i=i)


@aa.function
def second(first, other):
    return other


@aa.function
def countdown(a, b, n):
    if n:
        countdown(b, a, n - 1)
    else:
        a[0] = 1


def mystery(a):
    pass


# Each body has x and y, of shape (4,); m and n, of shape (4, 4); the records r; and t = (u, v).
BODIES = {
    "y[i] += 2 * x[i]": "y",
    "return x[i] * y[i]": "",
    "y[int(x[i])] = math.sqrt(abs(x[i])) + len(m) + n.shape[1] + r.ndim": "y",
    "total = x[i]\ntotal += m[i, 0]\ntotal *= n[i][0]\ny[i] = total": "y",
    "value = m[i, :][0]\nvalue += 1": "",
    "k = int(y[0])\nvalue = x[k + 1]\nvalue -= 1": "",
    "row = m[i]\nrow += 1": "m",
    "row = m[i, :]\nrow *= n[i, :]": "m",
    "window = slice(0, 2)\npart = x[window]\npart += 1": "x",
    "row = m[None, i, 0]\nrow += 1": "m",
    "x[1:][::2][i] = y[i]": "x",
    "m[i, :] = n[i, :]": "m",
    "m.T[i, 0] = n.T[0, i]": "m",
    "m.reshape(16)[i] = n.ravel()[i]": "m",
    "x.fill(y.sum())": "x",
    "m[i].sort()": "m",
    "alias = x\nalias[i] = y[i]": "x",
    "alias = x\nvalue = alias[i]\nalias = y\nalias[i] = value": "y",
    "alias = x if i % 2 else y\nalias[i] = m[0, 0]": "xy",
    "a, b = x, y\nfor _ in range(3):\n    a[i] = 1\n    a, b = b, a": "xy",
    "a = x\nwhile a[0] < 3:\n    a[0] += 1\n    a = y": "xy",
    "for row in m:\n    row[0] = x[0]": "m",
    "for k, (a, b) in enumerate(zip(m, n)):\n    b[k] = a[k]": "n",
    "for value in x:\n    value += 1": "",
    "t[1][i] = t[0][i]": "v",
    "t[-2][i] = 0": "u",
    "t.target[i] = t.source[i]": "v",
    "a, b = t\na[i] = b[i]": "u",
    "t[i][0] = 1": "uv",
    "for a in t:\n    a[i] = 0": "uv",
    "both = (x, (y, m))\nboth[1][0][i] = both[0][i]": "y",
    "Pair(x, y).target[i] = 1": "y",
    "((x,) + (y,))[i][0] = 1": "xy",
    "aa.atomic_add(x, 0, y[i])\naa.atomic_max(m[0], 0, n[0, 0])": "xm",
    "forward(x, y, i)": "y",
    "poke(m[i], 0, peek(n, (0, 0)))": "m",
    "second(x, y)[i] = 1": "y",
    "countdown(x, y, 3)": "xy",
    "scratch = aa.local_array(4, np.float64)\nscratch[:] = m[i, :]\nscratch[0] += x[0]": "",
    "r[i].size = x[i]": "r",
    "one = r[i]\none['place'][0] = 1": "r",
    "value = r[i].size\nvalue += r[i]['place'][1]": "",
    "place = r[i].place\nplace += 1": "r",
    "np.add(x, x, y)": "xy",
    "np.sqrt(x, out=y)": "xy",
    "y[i] = np.dot(x, m[i]) + np.sqrt(n[0, 0])": "y",
    "mystery(m[i])\nmystery(x[i])": "m",
    "[x][0][i] = y[i]": "x",
    "def inner():\n    x[i] = 1\ninner()": "x",
    "assert x[i] > 0, 'positive'": "",
    "if not 0 < y[i] < 1 or i is None:\n    raise ValueError('no')": "",
    "nest = x\nfor _ in range(9):\n    nest = (nest, nest)\n    mystery(nest)": "xymnruv",
    "try:\n    pass\nexcept Exception:\n    pass\nwith x:\n    pass": "xymnruv",
}


def written(function, args, extent=4):
    axes = tuple((0, size) for size in extent) if isinstance(extent, tuple) else (0, extent)
    hidden_params = _native.pack((axes,))[0]
    spec = KernelSpec(Source(function, Snapshot()), hidden_params, _native.pack(args)[0])
    return Access(spec).written


@pytest.mark.parametrize(("body", "expected"), BODIES.items())
def test_the_writes_of_a_kernel_are_found_without_its_source(body, expected):
    namespace = {**globals(), "math": math}
    exec("def kernel(i, x, y, m, n, r, t):\n    " + body.replace("\n", "\n    "), namespace)
    x, m = np.zeros(4), np.zeros((4, 4))
    flags = written(namespace["kernel"], (x, x, m, m, np.zeros(4, RECORD), Pair(x, x)))
    assert "".join(name for name, flag in zip("xymnruv", flags, strict=True) if flag) == expected


def test_an_index_takes_as_many_axes_as_the_extent_has():
    def double(index, u):
        value = u[index]
        value *= 2

    assert written(double, (np.zeros((4, 4)),), (4, 4)) == (False,)
    assert written(double, (np.zeros((4, 4, 4)),), (4, 4)) == (True,)


def accesses_of(submit, queue):
    """The shapes that the task reads and writes."""
    with held(queue):
        task = submit()
        found = [
            [array.shape for array in arrays] for arrays in graph.info(task).operation.accesses()
        ]
    task.wait()
    return found


def test_a_launch_goes_by_the_function_that_it_will_call(queue):
    helper = peek

    @aa.kernel
    def use(i, x):
        helper(x, i)

    x = queue.zeros(3)
    queue.launch(use, 3, x).wait()
    helper = poke
    # With `keep` it gets an operation of its own, as on a Scheduler.
    assert accesses_of(lambda: queue.launch(use, 3, x, keep=()), queue) == [[], [(3,)]]


@aa.kernel
def gather(i, pair, scale):
    pair.target[i] = scale[0] * pair.source[i + 1]
    return pair.source.size


def test_a_declaration_narrows_the_access_and_still_passes_the_whole_array(queue):
    x, y, scale = queue.to_device(np.arange(9.0)), queue.zeros(8), queue.full(1, 2.0)
    size = queue.zeros((1, 1), int)
    pair = Pair(aa.read(x, slice(1, 4)), aa.write(y, range(3)))
    found = accesses_of(
        lambda: queue.launch_reduce(gather, 3, pair, scale, op=aa.MAX, out=size), queue
    )
    assert found == [[(3,), (1,)], [(1, 1), (3,)]]
    assert queue.to_host(y).wait().tolist() == [2, 4, 6, 0, 0, 0, 0, 0]
    assert queue.to_host(size).wait() == 9


def test_a_function_gets_the_very_arrays_and_lists_that_were_declared(queue):
    x, y, log = np.zeros(2), np.zeros(3), [np.zeros(4)]
    got = queue.host_task(lambda *args: args, aa.read([x, 7]), Pair(aa.write(y), 1), log).wait()
    assert got[0][0] is x
    assert got[0][1] == 7
    assert got[1].source is y
    assert got[2] is log


def test_a_function_may_write_whatever_is_neither_declared_nor_read_only(queue):
    frozen, circular = np.broadcast_to(1.0, 5), []
    circular.append(circular)
    args = aa.read(np.zeros(1)), (np.zeros(2), (np.zeros(3),)), frozen, np.ndarray, circular
    found = accesses_of(lambda: queue.host_task(lambda *_: None, *args), queue)
    assert found == [[(1,), (5,)], [(2,), (3,)]]


@pytest.mark.parametrize(
    ("part", "rows"),
    [
        (3, [3]),
        (range(8, 1, -3), [2, 5, 8]),
        (range(0), []),
        ((slice(-2, None), ...), [8, 9]),
        ([7, 1, 2, -1], [1, 2, 7, 9]),
        (np.arange(0, 10, 2), [0, 2, 4, 6, 8]),
        (aa.Indices([4, 5, 9]), [4, 5, 9]),
        ([], []),
    ],
)
def test_a_part_is_an_index_or_a_list_of_rows(part, rows):
    x = np.zeros((10, 2))
    for view in aa.write(x, part).parts:
        view[...] = 1
    assert np.flatnonzero(x[:, 0]).tolist() == rows


def test_many_scattered_rows_are_covered_by_a_few_views():
    x = np.zeros(10_000)
    rows = np.random.default_rng(0).integers(len(x), size=500)
    parts = aa.read(x, rows).parts
    for view in parts:
        view[...] = 1
    assert x[rows].all()
    assert len(parts) <= 64


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((3.0,), TypeError, "must be an array, not float"),
        ((np.zeros(3), 3), ValueError, r"part=3 does not fit shape \(3,\)"),
        ((np.zeros(3), [0, 5]), ValueError, "rows go from 0 to 5"),
        ((np.zeros(3), np.ones(3, bool)), TypeError, "flatnonzero"),
        ((np.zeros(3), 1.5), TypeError, "not float"),
        ((aa.write(np.zeros(3)),), TypeError, "declared already"),
    ],
)
def test_a_bad_declaration_is_refused(args, error, message):
    with pytest.raises(error, match=message):
        aa.read(*args)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("void k(const float* a, float* b, const int n)", "100"),
        ("void k(float const * __restrict__ a, float* const b, const float c[])", "101"),
        ("void k(/* const */ float* a, // const\n float* b, const P<int, 2>* c)", "001"),
        ("template <class T> __global__ void __launch_bounds__(8) k(const T* a, T* b, T c)", "100"),
        ("typedef const int* in; using out = int*; void k(in a, const out b, out c)", "100"),
        ("#define IN const float*\nvoid k(IN a, float* b, IN c)", "101"),
        ("#define const\nvoid k(const float* a, float* b, int c)", "000"),
        ("#if A\nvoid k(const T* a, T* b, int)\n#else\nvoid k(T* a, T* b, int)\n#endif", "000"),
        ("void k(const float** a, const float* b, float* c); void kk(int* a)", "010"),
        ("void k(const float* a, PAIR(b, c))", "000"),
    ],
)
def test_pointers_to_const_are_found_in_cuda_source(source, expected):
    assert const_pointers(source, "k", 3) == tuple(flag == "1" for flag in expected)


def test_a_raw_kernel_reads_its_const_pointers_from_the_first_launch_on(queue):
    if queue.device.kind != "cuda":
        pytest.skip("needs CUDA")
    source = """extern "C" __global__ void shift(const double* x, double* y, double* z) {
        y[0] = x[0] + z[1];
    }"""
    kernel = queue.device.xp.RawKernel(source, "shift")
    x, y, z = queue.full(1, 3.0), queue.zeros(2), queue.full(3, 4.0)
    for _ in range(2):
        found = accesses_of(lambda: queue.launch(kernel, 1, x, y, aa.read(z, 1)), queue)
        assert found == [[(1,), ()], [(2,)]]
    assert queue.to_host(y).wait()[0] == 7
