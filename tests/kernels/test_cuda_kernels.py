"""What is particular to kernels on CUDA."""

import numpy as np
import pytest

import asyncaccel as aa
from asyncaccel import _native
from asyncaccel._kernel.cuda import native_ptx

pytestmark = pytest.mark.skipif(len(aa.devices()) < 2, reason="needs CUDA")


@pytest.fixture
def ptx():
    pytest.importorskip("numba_cuda")
    from numba import cuda

    @cuda.jit(device=True)
    def twice(value):
        return 2 * value

    def scale(flag, factor, pair):
        x, y = pair
        if flag:
            y[cuda.grid(1), 0] = twice(x[cuda.grid(1)]) * factor.real

    arguments = True, 1j, (np.empty(2), np.empty((2, 2)))
    return native_ptx(scale, _native.pack(arguments)[0], (9, 0))


def test_the_parameters_of_an_entry_are_the_packed_words(ptx):
    code, entry = ptx
    parameters = code.decode().partition(f".entry {entry}(")[2].partition(")")[0]
    assert [item.split()[1][2:] for item in parameters.split(",")] == ["64"] * (1 + 2 + 3 + 5)


def test_ptx_can_be_linked_for_a_driver_that_is_too_old_to_read_it(ptx):
    from asyncaccel._backend.cuda.modules import link_cubin

    code, entry = ptx
    cubin = link_cubin(code, (9, 0))
    assert cubin.startswith(b"\x7fELF")
    assert entry.encode() in cubin


@aa.function
def allocates(i):
    size = i + 1
    return np.ones(size).sum()


def prints(i):
    i += 1
    print(i)


@pytest.mark.parametrize(
    ("function", "line"), [(lambda i: allocates(i), "np.ones(size)"), (prints, "print(i)")]
)
def test_what_needs_the_host_is_refused_with_its_line(function, line):
    with aa.Queue("cuda") as queue, pytest.raises(aa.CompileError, match="only the CPU") as caught:
        queue.launch(aa.kernel(function), 1).wait()
    assert line in str(caught.value)


def test_a_reduction_can_be_captured_in_a_graph_and_repeated():
    @aa.kernel
    def advance(i, x):
        x[i] += 1
        return x[i]

    with aa.Queue("cuda") as queue:
        x, out, stream = queue.zeros(5000), queue.empty(1), queue.native
        work = queue._backend.launch(queue._executor, advance, x.size, (x,), ops=aa.SUM, out=out)
        queue._submit(work).wait()
        stream.begin_capture()
        work.enqueue(stream.ptr)
        graph = stream.end_capture()
        queue.call(lambda: [graph.launch(stream) for _ in range(2)])
        assert queue.to_host(out).wait().tolist() == [3 * 5000]
