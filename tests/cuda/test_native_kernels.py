import cupy
import numpy as np
import pytest
from cupyx import jit
from numba import cuda

import asyncaccel as aa
from asyncaccel._backend.cuda import native_kernels
from asyncaccel.testing import held

SOURCE = """
#include <cupy/complex.cuh>
typedef float number;
#define COUNT unsigned
struct Pair { int a; float b; };
__constant__ float scale[2];

extern "C" __global__ void axpy(COUNT n, number a, const number *__restrict__ x, number *y) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
extern "C" __global__ void count(int *counter) { atomicAdd(counter, 1); }
extern "C" __global__ void mixed(bool b, double d, short s, complex<float> c, Pair p,
                                 void *none, double *out) {
    out[0] = b, out[1] = d, out[2] = s, out[3] = c.imag(), out[4] = p.a + p.b, out[5] = !none;
}
extern "C" __global__ void reverse(float *x) {
    extern __shared__ float tile[];
    tile[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = scale[1] * tile[blockDim.x - 1 - threadIdx.x];
}
template <typename T> __global__ void set(T *x, T value) { *x = value; }
"""
MODULE = cupy.RawModule(code=SOURCE, name_expressions=["set<float>"])
axpy, count, mixed = (cupy.RawKernel(SOURCE, name) for name in ("axpy", "count", "mixed"))


@jit.rawkernel()
def jit_axpy(n, a, x, y):
    i = jit.grid(1)
    if i < n:
        y[i] += a * x[i]


@cuda.jit
def numba_axpy(n, a, x, y):
    i = cuda.grid(1)
    if i < n:
        y[i] += a * x[i]


@pytest.mark.parametrize("kernel", [axpy, jit_axpy, numba_axpy], ids=["raw", "cupyx", "numba"])
async def test_each_kind_of_kernel_takes_python_scalars(gpu, kernel):
    x, y = gpu.full(300, 1, np.float32), gpu.zeros(300, np.float32)
    await gpu.compile(kernel, 300, 100.0, x, y)
    gpu.launch(kernel, 300, 300, 2.0, x, y)
    task = gpu.launch(kernel, aa.Grid(5, 64), 300, 0.5, x, y)
    assert ((await gpu.to_host(y)) == 2.5).all()
    assert "axpy" in task.name


async def test_every_kind_of_parameter_arrives(gpu):
    out, pair = gpu.zeros(6), np.array((3, 0.5), "i4,f4")[()]
    gpu.launch(mixed, 1, True, 2, np.int64(-3), 1 + 4j, pair, None, out, block=1)
    assert (await gpu.to_host(out)).tolist() == [1, 2, -3, 4, 3.5, 1]


async def test_a_template_of_a_module_converts_to_its_own_types(gpu):
    x = gpu.zeros(1, np.float32)
    gpu.launch(MODULE.get_function("set<float>"), 1, x, 2.0)
    assert (await gpu.to_host(x)).tolist() == [2]


async def test_shared_memory_and_symbols(gpu):
    gpu.memcpy(aa.symbol(MODULE, "scale", 2, np.float32), np.array([0, 10], np.float32))
    x = gpu.to_device(np.arange(4), np.float32)
    gpu.launch(MODULE.get_function("reverse"), aa.Grid(1, 4), x, shared_bytes=16)
    assert (await gpu.to_host(x)).tolist() == [30, 20, 10, 0]
    with pytest.raises(ValueError, match="8 bytes"):
        aa.symbol(MODULE, "scale", 3, np.float32)
    with pytest.raises(ValueError, match="no __device__"):
        aa.symbol(MODULE, "missing", 1, np.float32)


@pytest.mark.parametrize(
    ("extent", "block", "threads"),
    [
        (0, None, 0),
        (aa.Grid((2, 0), 8), None, 0),
        (33, 32, 64),
        (aa.Grid((2, 3), (2, 2)), None, 24),
    ],
)
async def test_an_extent_becomes_whole_blocks_or_none(gpu, extent, block, threads):
    counter = gpu.zeros(1, np.int32)
    gpu.launch(count, extent, counter, block=block)
    assert (await gpu.to_host(counter)).tolist() == [threads]


@pytest.mark.parametrize(("blocks", "threads"), [(-1, 1), (1, 0), ((1,) * 4, 1), (1, (64, 64))])
def test_impossible_grids_are_refused(blocks, threads):
    with pytest.raises(ValueError, match=r"block|threads"):
        aa.Grid(blocks, threads)


MISTAKES = [
    (lambda x: (4, 2.0, x), TypeError, "takes 4 argument"),
    (lambda x: (4.5, 2.0, x, x), TypeError, "parameter 1 .* is uint32, but got 4.5"),
    (lambda x: (-1, 2.0, x, x), ValueError, "cannot hold -1"),
    (lambda x: (4, x, x, x), TypeError, "parameter 2 .* got an array"),
    (lambda x: (4, 2.0, 7, x), TypeError, "is a pointer"),
    (lambda x: (4, 2.0, x.view(np.float64), x), TypeError, "points to float32"),
    (lambda x: (4, 2.0, x[::2], x), ValueError, "strides"),
    (lambda x: (4, 2.0, np.zeros(1, np.float32), x), TypeError, "host memory"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), MISTAKES)
async def test_arguments_that_do_not_fit_are_refused(gpu, arguments, error, message):
    x, fresh = gpu.zeros(4, np.float32), cupy.RawKernel(SOURCE, "axpy")
    with pytest.raises(error, match=message):  # before the compile, perhaps only by its task
        await gpu.launch(fresh, 4, *arguments(x))
    await gpu.compile(fresh, 4, 2.0, x, x)
    with pytest.raises(error, match=message):
        gpu.launch(fresh, 4, *arguments(x))


async def test_a_kernel_without_source_takes_only_exact_scalars(gpu, tmp_path):
    source = 'extern "C" __global__ void set(float *x, float value) { *x = value; }'
    (tmp_path / "set.ptx").write_bytes(_ptx(source))
    kernel = cupy.RawModule(path=str(tmp_path / "set.ptx")).get_function("set")
    x = gpu.zeros(1, np.float32)
    with pytest.raises(TypeError, match="NumPy scalar or record of 4 bytes"):
        await gpu.launch(kernel, 1, x, 2.0)
    gpu.launch(kernel, 1, x, np.float32(2))
    assert (await gpu.to_host(x)).tolist() == [2]


def _ptx(source):
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(source, "source.cu", (), ())
    nvrtc.compileProgram(program, [f"-arch=compute_{cupy.cuda.Device().compute_capability}"])
    return nvrtc.getPTX(program)


async def test_a_kernel_that_does_not_compile_fails_only_its_task(gpu):
    broken = cupy.RawKernel('extern "C" __global__ void broken() { nonsense; }', "broken")
    with pytest.raises(aa.CompileError, match="nonsense"):
        await gpu.launch(broken, 1)
    await gpu.marker()


def test_the_cpu_refuses_cuda_kernels_and_arrays(gpu):
    with aa.Queue("cpu") as cpu:
        with pytest.raises(TypeError):
            cpu.launch(count, 1, cpu.zeros(1, np.int32))
        with pytest.raises(TypeError, match="cuda:0"):
            cpu.fill(gpu.zeros(1), 1)


@pytest.mark.parametrize("kernel", [axpy, jit_axpy, numba_axpy], ids=["raw", "cupyx", "numba"])
async def test_each_kind_of_kernel_takes_mapped_memory(gpu, kernel):
    x, y = gpu.full(4, 1, np.float32), gpu.device.mapped(4, np.float32)
    y[:] = 1
    await gpu.launch(kernel, 4, 4, 2.0, x, y)
    assert (y == 3).all()


async def test_too_much_shared_memory_is_explained(gpu):
    with pytest.raises(aa.DeviceError, match="max_dynamic_shared_size_bytes"):
        await gpu.launch(count, 1, gpu.zeros(1, np.int32), shared_bytes=1 << 20)


def test_the_device_can_be_synchronised_while_a_cupyx_kernel_compiles(gpu, monkeypatch):
    @jit.rawkernel()
    def bump(x):
        x[0] += 1

    def transpile(*args, original=jit._compile.transpile):
        cupy.cuda.runtime.deviceSynchronize()
        return original(*args)

    monkeypatch.setattr(jit._compile, "transpile", transpile)
    x = gpu.zeros(1)
    gpu.launch(bump, aa.Grid(1, 1), x)
    assert gpu.to_host(x).wait().tolist() == [1]


def test_a_numba_kernel_keeps_its_launch_bounds(gpu, monkeypatch):
    """They are what keeps its registers few enough for a large block."""

    def bump(x):
        x[0] += 1

    loaded, load = [], native_kernels.load_ptx
    monkeypatch.setattr(
        native_kernels, "load_ptx", lambda gpu, ptx: loaded.append(ptx) or load(gpu, ptx)
    )
    x = gpu.zeros(1)
    for bounds in (None, 1024):
        gpu.launch(cuda.jit(launch_bounds=bounds)(bump), aa.Grid(1, 1), x).wait()
    assert [b".maxntid 1024" in code for code in loaded] == [False, True]


SCALARS = cupy.RawKernel(
    """
    #include <cupy/complex.cuh>
    extern "C" __global__ void scalars(bool b, short s, unsigned long long u, float f, double d,
                                       complex<double> c, void *none, double *out) {
        out[0] = b, out[1] = s, out[2] = u, out[3] = f, out[4] = d, out[5] = c.imag();
        out[6] = !none;
    }
    """,
    "scalars",
)


@pytest.mark.parametrize(
    "types",
    [
        (bool, int, int, float, float, complex),
        (np.bool_, np.int16, np.uint64, np.float32, np.float64, np.complex128),
        (bool, np.int64, np.int32, np.float64, np.float32, np.complex64),
        (bool, int, int, int, int, complex),
    ],
)
def test_repeated_launches_convert_scalars_as_the_first_did(gpu, types):
    out = gpu.zeros(7)
    for values in [(0, 1, 2, 3, 4, 5j), (1, -7, 2**30, -9, 11, 2j), (0, 32767, 0, 2**20, -1, 0j)]:
        args = [kind(value) for kind, value in zip(types, values, strict=True)]
        gpu.launch(SCALARS, 1, *args, None, out, block=1)
        assert gpu.to_host(out).wait().tolist() == [*values[:5], values[5].imag, 1]


@pytest.mark.parametrize(("short", "unsigned"), [(2**15, 0), (-(2**15) - 1, 0), (0, -1)])
def test_a_repeated_launch_refuses_an_int_that_does_not_fit(gpu, short, unsigned):
    rest = 0.0, 0.0, 0j, None, gpu.zeros(7)
    for _ in range(2):
        gpu.launch(SCALARS, 1, True, 0, 0, *rest).wait()
    with pytest.raises(ValueError, match="cannot hold"):
        gpu.launch(SCALARS, 1, True, short, unsigned, *rest)


def test_repeated_launches_keep_their_own_grids(gpu):
    counter = gpu.zeros(1, np.int32)
    extents = [1, 33, 0, aa.Grid((2, 3), (4, 2)), aa.Grid(0, 8), aa.Grid(3, 5)]
    for extent in extents * 3:
        gpu.launch(count, extent, counter, block=32 if isinstance(extent, int) else None).wait()
    assert gpu.to_host(counter).wait().tolist() == [3 * (32 + 64 + 48 + 15)]


def test_a_refused_launch_fails_its_task_each_time(gpu):
    counter = gpu.zeros(1, np.int32)
    for _ in range(3):
        with pytest.raises(aa.DeviceError) as raised:
            gpu.launch(count, 1, counter, block=1, shared_bytes=2**20).wait()
        assert "shared_bytes=1048576" in "".join(raised.value.__notes__)
    gpu.launch(count, 1, counter, block=1)
    assert gpu.to_host(counter).wait().tolist() == [1]


@pytest.mark.parametrize("shared_bytes", [-1, 2**32, 2**64])
def test_shared_bytes_that_the_driver_would_misread_are_refused(gpu, shared_bytes):
    kernel = cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing")
    gpu.launch(kernel, 1).wait()
    with pytest.raises(ValueError, match="shared_bytes"):
        gpu.launch(kernel, 1, shared_bytes=shared_bytes)


async def test_an_extent_is_any_one_int_and_nothing_else_however_warm_the_kernel(gpu):
    counter = gpu.zeros(1, np.int32)
    for extent in (2, 2, np.array(3)):
        await gpu.launch(count, extent, counter, block=np.array(1))
        await gpu.launch(count, 1, counter, block=1)
        with pytest.raises(TypeError, match="not extent None"):
            gpu.launch(count, None, counter, block=1)
    assert (await gpu.to_host(counter))[0] == 10


async def test_a_huge_int_fits_a_double_and_a_record_is_read_at_the_call(gpu):
    out, pairs = gpu.zeros(6), np.array([(3, 0.5)], "i4,f4")
    with held(gpu):
        gpu.launch(mixed, 1, True, 10**20, 0, 0, pairs[0], None, gpu.call(lambda: out), block=1)
        pairs[0] = 9, 9
    assert (await gpu.to_host(out)).tolist() == [1, 1e20, 0, 0, 3.5, 1]
