"""Kernels that are wrong, or not exact, on a GPU must be so here too."""

import os
import subprocess
import sys

import cupy as cp
import cupyx
import numpy as np
import pytest

SOURCE = r"""
#define I (blockIdx.x * blockDim.x + threadIdx.x)
extern "C" {
__global__ void queue_up(int *next, int *places) { places[I] = atomicAdd(next, 1); }
__global__ void queue_up_twice(int *next, int *places) {
    places[2 * I] = atomicAdd(next, 1);
    __syncthreads();
    places[2 * I + 1] = atomicAdd(next, 1);
}
__global__ void count(int *total) { *total += 1; }
__global__ void count_after_a_barrier(int *total) { __syncthreads(); *total += 1; }
__global__ void poll(int *flags) { while (!((volatile int *)flags)[1]) atomicAdd(flags, 0); }
__global__ void tally(int *total) { for (int i = 0; i < 1000; i++) atomicAdd(total, 1); }
__global__ void residue(double *x) {
    asm("{ .reg .f64 p; mul.f64 p, %1, %1; sub.f64 %0, p, %2; }" : "=d"(x[2]) : "d"(x[0]), "d"(x[1]));
    asm("{ .reg .f64 p; mul.f64 p, %1, %1; sub.f64 %0, %2, p; }" : "=d"(x[3]) : "d"(x[0]), "d"(x[1]));
    x[4] = __dmul_rn(x[0], x[0]) - x[1];
}
}
"""  # noqa: E501
kernel = cp.RawModule(code=SOURCE).get_function
shuffled = pytest.mark.skipif(os.environ.get("CUDASIM_SEED") == "0", reason="runs in order")


def places(name, blocks, threads, each=1):
    found = cp.empty((blocks * threads, each), np.int32)
    kernel(name)((blocks,), (threads,), (cp.zeros(1, np.int32), found))
    assert sorted(found.get().ravel()) == list(range(found.size))
    return found.get().T


@shuffled
@pytest.mark.parametrize(("blocks", "threads"), [(60, 1), (1, 60)])
def test_each_launch_takes_blocks_and_threads_in_another_order(blocks, threads):
    assert len({places("queue_up", blocks, threads).tobytes() for _ in range(4)}) > 2


@shuffled
def test_the_order_changes_at_a_barrier():
    before, after = places("queue_up_twice", 1, 200, each=2)
    assert before.max() < after.min()
    assert (before != after - 200).any()


def test_the_seed_fixes_the_order():
    program = (
        f"import cupy as cp; k = cp.RawModule(code={SOURCE!r}).get_function('queue_up')\n"
        "x = cp.zeros(41, 'i4'); k((4,), (10,), (x, x[1:])); print(x.get()[1:].tolist())"
    )
    children = [
        subprocess.Popen(
            [sys.executable, "-c", program],
            env=os.environ | {"CUDASIM_SEED": seed},
            stdout=subprocess.PIPE,
            text=True,
        )
        for seed in "0778"
    ]
    in_order, seven, again, eight = (child.communicate()[0].strip() for child in children)
    assert in_order == str(list(range(40))) != seven == again != eight


@shuffled
@pytest.mark.parametrize("name", ["count", "count_after_a_barrier"])
def test_a_sum_without_an_atomic_loses_terms(name):
    total = cp.zeros(1, np.int32)
    kernel(name)((1,), (64,), (total,))
    assert 0 < total.get()[0] < 64


def test_a_product_is_fused_into_a_sum_unless_it_names_its_rounding():
    x = cp.array([1 + 2**-30, 1 + 2**-29, 7, 7, 7])
    kernel("residue")((1,), (1,), (x,))
    assert x.get()[2:].tolist() == [2**-60, -(2**-60), 0]


def test_an_atomic_on_mapped_memory_can_undo_a_store_of_the_host():
    flags, stream = cupyx.zeros_pinned(2, np.int32), cp.cuda.Stream(non_blocking=True)
    kernel("poll")((1,), (1,), (np.uint64(flags.ctypes.data),), stream=stream)
    try:
        value = 0
        while flags[0] == value:  # the test's timeout bounds it
            flags[0] = value = value % 1000 + 1
            os.sched_yield()
    finally:
        flags[1] = 1
        stream.synchronize()
    assert flags[0] != value


def test_atomics_on_mapped_memory_are_atomic_among_kernels():
    total, streams = cupyx.zeros_pinned(1, np.int32), [cp.cuda.Stream() for _ in range(3)]
    for stream in streams:
        kernel("tally")((2,), (8,), (np.uint64(total.ctypes.data),), stream=stream)
    cp.cuda.runtime.deviceSynchronize()
    assert total[0] == 3 * 16 * 1000
