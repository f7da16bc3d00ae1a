"""Code that the driver cannot compile, or that takes more of a GPU than most."""

import cupy
import numpy as np
import pytest
from numba import cuda
from support import run_script

import asyncaccel as aa
from asyncaccel._backend.cuda import launch

TABLE = np.arange(9000.0)  # more than the 64 KiB of constant memory


def test_without_the_drivers_compiler_a_kernel_is_linked_once(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_DISABLE_PTX_JIT", "1")
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")
    monkeypatch.setenv("ASYNCACCEL_CACHE_DIR", str(tmp_path))
    program = """
        from cuda.bindings import nvjitlink
        links, create = [], nvjitlink.create
        nvjitlink.create = lambda *options: links.append(options) or create(*options)
        with aa.Queue() as queue:
            x = queue.zeros(3)
            queue.launch(add, 3, x, 2.0)
            print(queue.to_host(x).wait().tolist(), len(links))
    """
    assert run_script(program, "cuda:0") == "[2.0, 2.0, 2.0] 1\n"
    assert run_script(program, "cuda:0") == "[2.0, 2.0, 2.0] 0\n"


def look_up(i, x):
    x[i] = TABLE[8999 - i]


def test_a_kernel_may_capture_more_than_constant_memory_holds(gpu):
    x = gpu.zeros(2)
    gpu.launch(aa.kernel(look_up), 2, x)
    assert gpu.to_host(x).wait().tolist() == [8999, 8998]


def test_a_numba_kernel_with_too_many_constants_is_explained(gpu):
    @cuda.jit
    def constant(x):
        x[0] = cuda.const.array_like(TABLE)[int(x[0])]

    with pytest.raises(aa.CompileError, match=r"too much global constant data"):
        gpu.launch(constant, 1, gpu.zeros(1)).wait()


def test_a_raw_kernel_with_too_many_constants_is_explained(gpu):
    source = '__constant__ double t[9000]; extern "C" __global__ void k(double *x) { *x = *t; }'
    with pytest.raises(aa.CompileError, match=r"too much global constant data"):
        gpu.launch(cupy.RawKernel(source, "k"), 1, gpu.zeros(1)).wait()


@aa.kernel
def deep(i, x):
    stack = aa.local_array(300, np.float64)
    stack[int(x[0])] = 1
    x[0] = stack[int(x[1])]


DEEP = """extern "C" __global__ void deep(double *x) {
    volatile double stack[300];
    stack[(int)x[0]] = 1;
    x[0] = stack[(int)x[1]];
}"""


@pytest.mark.parametrize("kernel", [deep, cupy.RawKernel(DEEP, "deep")], ids=["ours", "raw"])
def test_the_stack_grows_when_a_kernel_is_loaded_and_not_at_its_launch(gpu, kernel):
    runtime, x = cupy.cuda.runtime, gpu.zeros(2)
    runtime.deviceSetLimit(runtime.cudaLimitStackSize, 1024)
    gpu.compile(kernel, x).wait()
    assert runtime.deviceGetLimit(runtime.cudaLimitStackSize) >= 2400
    gpu.launch(kernel, 1, x, block=1)
    assert gpu.to_host(x).wait().tolist() == [1, 0]


@aa.function
def read_four(x):
    return aa.atomic_add(x, 0, 0), aa.atomic_add(x, 1, 0), aa.atomic_add(x, 2, 0), x[3]


@aa.function
def read_twelve(x):
    return read_four(x) + read_four(x) + read_four(x)


@aa.kernel
def hungry(i, x, total):
    """Holds more values at once than the 64 registers that a block of 1024 leaves a thread."""
    kept = read_twelve(x) + read_twelve(x) + read_twelve(x) + read_twelve(x) + read_twelve(x)
    aa.atomic_add(total, 0, kept[i % 60])


def test_a_block_shrinks_to_what_the_registers_allow(gpu, monkeypatch):
    limits, ask = [], launch.largest_block
    monkeypatch.setattr(launch, "largest_block", lambda *of: limits.append(ask(*of)) or limits[-1])
    x, total = gpu.full(4, 1, np.int64), gpu.zeros(1, np.int64)
    gpu.launch(hungry, 1024, x, total, block=1024)
    assert gpu.to_host(total).wait().tolist() == [1024]
    assert min(limits) < 1024
