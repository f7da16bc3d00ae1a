"""Loading and launching: what the assembler refuses, what kernels take, cubins and libraries."""

import ctypes
import struct

import cudasim
import cupy as cp
import numpy as np
import pytest
from cuda.bindings import driver as api
from cupy.cuda import nvrtc, runtime

from asyncaccel._backend.cuda.modules import link_cubin

HEADER = ".version 9.0\n.target sm_90\n.address_size 64\n"
SOURCE = r"""
extern "C" __global__ void set(int *x, short value) { *x = value; }
extern "C" __global__ void slow(long long ns) {
    for (long long start = clock64(); clock64() - start < ns;) {}
}
extern "C" __global__ void deep(int *x) {
    volatile int stack[500];
    stack[*x % 500] = 1;
    *x = stack[0];
}
extern "C" __global__ void hungry(volatile double *x) {
    double held[48];
    #pragma unroll
    for (int i = 0; i < 48; i++) held[i] = x[i];
    #pragma unroll
    for (int i = 0; i < 48; i++) x[i] = held[47 - i];
}
"""
driver = ctypes.CDLL("libcuda.so.1")


@pytest.fixture(scope="module")
def module():
    return cp.RawModule(code=SOURCE)


@pytest.fixture
def x():
    return cp.zeros(1, np.int32)


def compiled(architecture, source=SOURCE):
    program = nvrtc.createProgram(source, "source.cu", (), ())
    nvrtc.compileProgram(program, [f"-arch={architecture}"])
    return (nvrtc.getCUBIN if architecture.startswith("sm") else nvrtc.getPTX)(program)


def load(image):
    runtime.free(0)  # binds the context
    return api.cuModuleLoadData(image + b"\0")


def launch_set(function, x, value, size=10):
    buffer = ctypes.create_string_buffer(struct.pack("Ph", x.data.ptr, value), 16)
    size = ctypes.c_size_t(size)
    extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 0)
    function = ctypes.c_void_p(int(function))
    return driver.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, None, None, extra)


@pytest.mark.parametrize(("size", "status"), [(10, 0), (16, 701), (8, 1)])
def test_a_parameter_buffer_ends_with_the_last_parameter(module, x, size, status):
    assert launch_set(module.get_function("set").kernel.ptr, x, 7, size) == status
    assert x.get()[0] == (0 if status else 7)


@pytest.mark.parametrize(("version", "most"), [("8.0", 4352), ("9.0", 32764)])
def test_parameters_are_limited(version, most):
    ptx = HEADER.replace("9.0", version) + ".visible .entry k(.param .b8 p[%d]) { ret; }"
    assert [load((ptx % size).encode())[0] for size in (most, most + 1)] == [0, 218]


def test_constants_are_limited(capfd):
    ptx = HEADER + ".visible .const .b8 table[%d];\n.visible .entry k() { ret; }"
    assert [load((ptx % size).encode())[0] for size in (65536, 65537)] == [0, 218]
    assert "too much global constant data" in capfd.readouterr().err


def test_registers_limit_the_block(module):
    hungry, y = module.get_function("hungry"), cp.zeros(48)
    assert module.get_function("set").num_regs < 32
    assert 96 < hungry.num_regs <= 128
    assert hungry.max_threads_per_block == 512
    hungry((1,), (512,), (y,))
    with pytest.raises(cp.cuda.driver.CUDADriverError, match="OUT_OF_RESOURCES"):
        hungry((1,), (513,), (y,))


def test_a_launch_waits_for_the_device_if_the_stack_must_grow(module, x):
    deep, slow = module.get_function("deep"), module.get_function("slow")
    assert deep.local_size_bytes == 2000
    runtime.deviceSetLimit(runtime.cudaLimitStackSize, 1024)
    other = cp.cuda.Stream(non_blocking=True)
    slow((1,), (1,), (np.int64(100_000_000),), stream=other)
    before = cudasim.counts()["device_syncs"]
    deep((1,), (1,), (x,))
    assert other.done
    assert runtime.deviceGetLimit(runtime.cudaLimitStackSize) == 2000
    deep((1,), (1,), (x,))
    assert cudasim.counts()["device_syncs"] == before + 1


def test_a_stack_that_was_set_in_time_does_not_grow(module, x):
    deep = module.get_function("deep")
    runtime.deviceSetLimit(runtime.cudaLimitStackSize, 2048)
    before = cudasim.counts()["device_syncs"]
    deep((1,), (1,), (x,))
    assert cudasim.counts()["device_syncs"] == before


@pytest.mark.parametrize(
    "make",
    [lambda: compiled("sm_90"), lambda: link_cubin(compiled("compute_90"), (9, 0))],
    ids=["NVRTC", "nvJitLink"],
)
def test_a_cubin_that_was_made_here_runs(make, x, monkeypatch, tmp_path):
    monkeypatch.setenv(
        "ASYNCACCEL_CACHE_DIR", str(tmp_path)
    )  # or it may have been linked elsewhere
    cubin = make()
    assert cubin.startswith(b"\x7fELF")
    status, handle = load(cubin)
    assert status == launch_set(api.cuModuleGetFunction(handle, b"set")[1], x, 7) == 0
    assert x.get()[0] == 7


def test_other_cubins_are_refused(capfd):
    assert load(compiled("sm_80"))[0] == 209
    assert load(compiled("sm_90").replace(b"hungry", b"edited"))[0] == 209
    assert "a cubin loads only if" in capfd.readouterr().err


def test_a_librarys_kernel_has_a_function_on_each_device_until_it_is_unloaded(x):
    _, library = api.cuLibraryLoadData(compiled("sm_90") + b"\0", [], [], 0, [], [], 0)
    _, kernel = api.cuLibraryGetKernel(library, b"set")
    assert api.cuKernelGetParamInfo(kernel, 1) == (0, 8, 2)
    assert api.cuKernelGetParamInfo(kernel, 2)[0] == 1
    _, first = api.cuKernelGetFunction(kernel)
    with cp.cuda.Device(1):
        _, second = api.cuKernelGetFunction(kernel)
    assert [launch_set(each, x, 7) for each in (kernel, first, second)] == [0, 0, 400]
    assert x.get()[0] == 7
    api.cuLibraryUnload(library)
    assert [launch_set(each, x, 7) for each in (kernel, first)] == [400, 400]
