"""Kernels from `cuda.core`."""

import gc

import cupy
import numpy as np
import pytest
from cuda.bindings import driver
from cuda.core import Program, ProgramOptions
from support import run_script

import asyncaccel as aa
from asyncaccel.testing import held

SOURCE = """
template <typename T> __global__ void axpy(int n, T a, const T *x, T *y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
extern "C" __global__ void reverse(float *x, short scale) {
    extern __shared__ float tile[];
    tile[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = scale * tile[blockDim.x - 1 - threadIdx.x];
}
"""
FOUR, TWO = np.int32(4), np.float32(2)


def kernel_of(name, target="cubin"):
    options = ProgramOptions(arch=f"sm_{cupy.cuda.Device(0).compute_capability}")
    code = Program(SOURCE, "c++", options).compile(target, name_expressions=["axpy<float>"])
    return code.get_kernel(name)


@pytest.fixture(scope="module")
def axpy():
    return kernel_of("axpy<float>")


def arrays(queue):
    return queue.full(4, 1, np.float32), queue.zeros(4, np.float32)


@pytest.mark.parametrize("target", ["cubin", "ptx"])
def test_a_kernel_runs_though_the_program_has_dropped_it(gpu, target):
    x, y = arrays(gpu)
    with held(gpu):
        task = gpu.launch(kernel_of("axpy<float>", target), 4, FOUR, TWO, x, y)
        gc.collect()
    assert gpu.to_host(y).wait().tolist() == [2] * 4
    assert "axpy" in task.name


def test_one_kernel_runs_on_each_gpu(gpu, second_gpu, axpy):
    for queue in (second_gpu, gpu, second_gpu):
        x, y = arrays(queue)
        queue.launch(axpy, 4, FOUR, TWO, x, y)
        assert queue.to_host(y).wait().tolist() == [2] * 4


@pytest.mark.parametrize("kind", [aa.Queue, aa.Scheduler])
def test_launches_are_ordered_and_replayed(kind, axpy):
    with kind("cuda:0") as queue:
        x, y = arrays(queue)
        queue.compile(axpy, FOUR, TWO, x, y).wait()
        queue.launch(axpy, 4, FOUR, TWO, x, y)
        with queue.record() as graph:
            queue.launch(axpy, 4, FOUR, TWO, y, x)
            queue.launch(axpy, aa.Grid(2, 2), FOUR, TWO, x, y)
        queue.replay(graph, times=2)
        assert queue.to_host(y).wait().tolist() == [70] * 4


def test_shared_memory_beyond_48_kib_takes_the_kernels_attribute(gpu):
    reverse, x = kernel_of("reverse"), gpu.to_device(np.arange(4), np.float32)
    with pytest.raises(aa.DeviceError, match="max_dynamic_shared_size_bytes"):
        gpu.launch(reverse, aa.Grid(1, 4), x, np.int16(10), shared_bytes=50_000).wait()
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    assert driver.cuKernelSetAttribute(attribute, 50_000, reverse.handle, 0) == (0,)
    gpu.launch(reverse, aa.Grid(1, 4), x, np.int16(10), shared_bytes=50_000)
    assert gpu.to_host(x).wait().tolist() == [30, 20, 10, 0]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda x: (FOUR, TWO, x), TypeError, "takes 4 argument"),
        (lambda x: (4, TWO, x, x), TypeError, "parameter 1 .* NumPy scalar or record of 4 bytes"),
        (lambda x: (FOUR, np.float64(2), x, x), TypeError, "parameter 2 .* of 4 bytes"),
        (lambda x: (FOUR, x, x, x), TypeError, "parameter 2 .* got an array"),
        (lambda x: (FOUR, TWO, x[::2], x), ValueError, "strides"),
        (lambda x: (FOUR, TWO, np.zeros(4, np.float32), x), TypeError, "host memory"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(gpu, axpy, arguments, error, message):
    with pytest.raises(error, match=message):
        gpu.launch(axpy, 4, *arguments(gpu.zeros(4, np.float32))).wait()


def test_the_cpu_refuses_it(axpy):
    with aa.Queue("cpu") as cpu, pytest.raises(TypeError, match="kernel"):
        cpu.launch(axpy, 4, FOUR, TWO, *arrays(cpu))


def test_other_kernels_need_no_cuda_core():
    run_script(
        """
        sys.modules["cuda.core"] = None
        with aa.Queue() as queue:
            queue.launch(add, 1, queue.zeros(1), 1.0).wait()
            try:
                queue.launch(len, 1)
            except TypeError as error:
                assert "cuda.core.Kernel" in str(error)
            else:
                raise AssertionError("a function was launched")
        """,
        "cuda:0",
    )
