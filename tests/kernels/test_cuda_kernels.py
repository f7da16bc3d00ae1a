"""What is particular to kernels on CUDA."""

import numpy as np
import pytest

import asyncaccel as aa
from asyncaccel import _native
from asyncaccel._kernel.cuda import kernel_ptx, native_ptx
from asyncaccel._kernel.spec import KernelSpec

pytestmark = pytest.mark.skipif(len(aa.devices()) < 2, reason="needs CUDA")


@pytest.fixture
def ptx():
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
    parameters = ptx.code.decode().partition(f".entry {ptx.entry}(")[2].partition(")")[0]
    assert [item.split()[1][2:] for item in parameters.split(",")] == ["64"] * (1 + 2 + 3 + 5)


def test_ptx_can_be_linked_for_a_driver_that_is_too_old_to_read_it(ptx):
    from asyncaccel._backend.cuda.modules import link_cubin

    cubin = link_cubin(ptx.code, (9, 0))
    assert cubin.startswith(b"\x7fELF")
    assert ptx.entry.encode() in cubin


def ptx_for(function, args, capability, ops=None):
    hidden_params = ((0, 1),) if ops is None else (0, (0, 1))
    spec = KernelSpec(function, _native.pack(args)[0], ops)
    return kernel_ptx(spec, _native.pack(hidden_params)[0], capability).code


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_the_real_assembler_accepts_reductions_and_atomics(capability):
    from asyncaccel._backend.cuda.modules import link_cubin

    def mixed(i, x):
        aa.atomic_add(aa.local_array(1, float) if i else x, 0, 1.0)
        return aa.atomic_max(x, i, 1.0), x[i]

    code = ptx_for(mixed, (np.empty(1),), capability, (aa.MIN, aa.EXACT_SUM))
    assert link_cubin(code, capability).startswith(b"\x7fELF")


def test_the_header_counts_towards_the_parameter_limit_of_an_old_gpu():
    with pytest.raises(aa.CompileError, match="4,104 bytes"):
        ptx_for(lambda i, values: None, ((0,) * 506,), (6, 1))


def test_a_numpy_function_that_cuda_lacks_points_to_math():
    with aa.Queue("cuda") as queue, pytest.raises(aa.CompileError, match="from `math`"):
        queue.launch_reduce(aa.kernel(lambda i: np.sqrt(i + 0.5)), 1).wait()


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


def test_a_global_array_beyond_constant_memory_is_refused():
    table = np.arange(8193.0)
    with aa.Queue("cuda") as queue, pytest.raises(aa.CompileError, match="65,544 bytes"):
        queue.launch_reduce(aa.kernel(lambda i: table[i]), 100).wait()
