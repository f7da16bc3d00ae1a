"""What NVIDIA's assembler makes of our kernels, beside the same ones in CUDA C."""

import cmath
import math

import numpy as np
import pytest
from assembler import assemble, our_code, ptx_of_c
from llvmlite import ir
from numba import extending, types

import asyncaccel as aa
from asyncaccel._kernel.ops import Along

ROW, PLANE, CUBE = (np.zeros((2,) * axes) for axes in (1, 2, 3))
IDS = np.empty(2, np.int32)


def axpy(i, a, x, y):
    y[i] += a * x[i]


def stencil2(index, u, v):
    i, j = index
    v[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


def stencil3(index, u, v):
    i, j, k = index
    around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
    v[i, j, k] = (around + u[i, j, k - 1] + u[i, j, k + 1]) * (1 / 6)


PEERS = """
#define ALONG(axis) (blockIdx.axis * blockDim.axis + threadIdx.axis)
typedef const double *__restrict__ In;
typedef double *__restrict__ Out;

extern "C" __global__ void axpy(long long n, double a, In x, Out y) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
extern "C" __global__ void stencil2(int n, In u, Out v) {
    int i = ALONG(y) + 1, j = ALONG(x) + 1;
    if (i >= n - 1 || j >= n - 1) return;
    long long c = (long long)i * n + j;
    v[c] = 0.25 * (u[c - n] + u[c + n] + u[c - 1] + u[c + 1]);
}
extern "C" __global__ void stencil3(int rows, int n, In u, Out v) {
    int i = blockIdx.z + 1, j = ALONG(y) + 1, k = ALONG(x) + 1;
    if (j >= rows - 1 || k >= n - 1) return;
    long long plane = (long long)rows * n, c = i * plane + (long long)j * n + k;
    v[c] = (u[c - plane] + u[c + plane] + u[c - n] + u[c + n] + u[c - 1] + u[c + 1]) * (1. / 6);
}
"""


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    return assemble(ptx_of_c(PEERS), tmp_path_factory.mktemp("peers"))


def entries_of(code, folder):
    entries = assemble(code.ptx, folder)
    return entries[code.entries.proved], entries[code.entries.checked]


@pytest.mark.parametrize(
    ("function", "axes", "args", "ratio"),
    [
        (axpy, 1, (2.0, ROW, ROW), 1.25),
        (stencil2, 2, (PLANE, PLANE), 1.5),
        (stencil3, 3, (CUBE, CUBE), 1.55),
    ],
    ids=["axpy", "stencil2", "stencil3"],
)
def test_a_thread_executes_little_more_than_in_cuda_c(peers, tmp_path, function, axes, args, ratio):
    proved, checked = entries_of(our_code(function, axes, args), tmp_path)
    peer = peers[function.__name__]
    print(f"{proved.path()} instructions, and {peer.path()} in CUDA C; {checked.path()} with tests")
    assert proved.path() <= ratio * peer.path()
    assert proved.registers <= 32 and proved.count("DFMA") == peer.count("DFMA")
    for entry in (proved, checked):
        assert (entry.stack, entry.spills, entry.count(r"(LD|ST)[. ]")) == (0, 0, 0)


def test_a_sparse_product_needs_no_stack_and_few_registers(tmp_path):
    def spmv(i, starts, columns, values, x, y):
        total = 0.0
        for k in range(starts[i], starts[i + 1]):
            total += values[k] * x[columns[k]]
        y[i] = total

    for entry in entries_of(our_code(spmv, 1, (IDS, IDS, ROW, ROW, ROW)), tmp_path):
        assert (entry.stack, entry.spills) == (0, 0) and entry.registers <= 32
        assert entry.count("DFMA")


def test_an_exact_sum_moves_words_and_adds_within_warps(tmp_path):
    code = our_code(lambda i, x: x[i], 1, (ROW,), aa.EXACT_SUM)
    for entry in entries_of(code, tmp_path):
        assert entry.count("SHFL") and not entry.count(r"ST[GL]\S*\.U8") and not entry.spills


def test_an_atomic_whose_result_is_unused_does_not_wait_for_it(tmp_path):
    def tally(i, x):
        aa.atomic_add(x, i, 1)

    proved, _ = entries_of(our_code(tally, 1, (ROW.astype(np.float32),)), tmp_path)
    assert proved.count(r"RED\S*\.GPU") == 1 and not proved.count("ATOM")


@pytest.mark.parametrize(
    ("along", "x"),
    [(Along(0, True, True), ROW), (Along(0), PLANE), (Along(1), PLANE)],
    ids=["scan", "columns", "rows"],
)
def test_work_along_an_axis_needs_no_stack_and_few_registers(tmp_path, along, x):
    code = our_code(lambda index, x: x[index], x.ndim, (x,), aa.SUM, along=along, out=ROW)
    proved, checked = entries_of(code, tmp_path)
    assert proved.registers <= 32 and checked.registers <= 64 and proved.count(r"LDG\.E\.64")
    for entry in (proved, checked):
        assert (entry.stack, entry.spills, entry.count(r"(LD|ST)[. ]")) == (0, 0, 0)


@extending.intrinsic
def thread_number(context):
    def emit(context, builder, signature, args):
        kind, name = ir.FunctionType(ir.IntType(32), []), "llvm.nvvm.read.ptx.sreg.{}.x"
        block, thread = (
            builder.call(builder.module.declare_intrinsic(name.format(register), fnty=kind), [])
            for register in ("ctaid", "tid")
        )
        return builder.add(builder.mul(block, block.type(1024)), thread)

    return types.int32(), emit


@aa.kernel
def note_thread(index, threads):
    threads[index] = thread_number()
    return 1


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((4096,), None),
        ((64, 256), 0),
        ((64, 256), 1),
        ((2048, 4), 0),
        ((2048, 4), 1),
        ((9, 64, 2), 1),
    ],
)
def test_the_loads_of_work_along_an_axis_coalesce(shape, axis):
    """The eight floats in a sector of memory go to eight threads of one warp."""
    with aa.Queue("cuda") as queue:
        threads = queue.empty(shape, np.int32)
        if axis is None:
            queue.launch_scan(note_thread, *shape, threads, out=queue.empty(shape))
        else:
            out = queue.empty(np.delete(shape, axis).tolist())
            queue.launch_reduce(note_thread, shape, threads, axis=axis, out=out)
        sectors = queue.to_host(threads).wait().reshape(-1, 8)
    assert (np.diff(sectors) == 1).all() and (sectors[:, 0] // 32 == sectors[:, -1] // 32).all()


def test_a_normal_number_needs_no_stack_and_few_registers(tmp_path):
    def draw(i, x):
        x[i] = aa.random.normal(1, i)

    proved, _ = entries_of(our_code(draw, 1, (ROW,)), tmp_path)
    assert (proved.stack, proved.spills) == (0, 0) and proved.registers <= 32


def everything(i, x, halves):
    row = aa.local_array(40, float)
    aa.atomic_add(row if i else x, i, math.sin(x[i]) % 3)
    halves[i] = cmath.exp(1j * row[i]).real
    if x[i] < 0:
        raise ValueError(f"negative at {i}")
    return aa.atomic_max(x, 1, x[i]), x[i]


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_the_code_assembles_for_every_gpu(tmp_path, architecture):
    args, ops = (ROW, ROW.astype(np.float16)), (aa.MIN, aa.EXACT_SUM)
    code = our_code(everything, 1, args, ops, divmod(architecture, 10))
    entries = assemble(code.ptx, tmp_path, architecture, disassemble=False)
    assert len(entries) == 2 and not any(entry.spills for entry in entries.values())


def test_the_header_counts_towards_the_parameter_limit_of_an_old_gpu():
    with pytest.raises(aa.CompileError, match="4,104 bytes"):
        our_code(lambda i, values: None, 1, ((0,) * 505,), capability=(6, 1))
