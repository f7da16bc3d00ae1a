"""Arrays and streams that a GPU cannot take as they are. None of them may fault it."""

import ctypes
import mmap
import weakref

import cupy
import numpy as np
import pytest
from cupyx import jit
from support import add, busy

import asyncaccel as aa


class Interface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = {**array.__cuda_array_interface__, **changes}


class ReadOnlyDLPack:
    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__(**options)
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
        ctypes.c_uint64.from_address(address(capsule, b"dltensor_versioned") + 24).value |= 1
        return capsule


class Unversioned:
    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def immutable(x):
    """As JAX has it: only the interface says so."""
    both = Unversioned(x)
    both.__cuda_array_interface__ = x.__cuda_array_interface__ | {"data": (x.data.ptr, True)}
    return both


@aa.kernel
def element(i, x):
    return x[i]


def view(queue, dtype, offset=0, stride=None, length=3):
    dtype = np.dtype(dtype)
    start = queue.zeros(256, np.uint8).data + offset
    return cupy.ndarray((length,), dtype, start, (stride or dtype.itemsize,))


MISALIGNED = {
    "start": lambda queue: view(queue, float, offset=4),
    "stride": lambda queue: view(queue, float, stride=12),
    "mapped": lambda queue: queue.device.mapped(32, np.uint8)[1:25].view(float),
    "foreign": lambda queue: Interface(view(queue, float, offset=1)),
}


@pytest.mark.parametrize("kind", MISALIGNED)
async def test_a_kernel_refuses_a_misaligned_array_at_the_call(gpu, kind):
    good, bad = gpu.zeros(3), MISALIGNED[kind](gpu)
    for aligned in (good, gpu.zeros(6)[::2]) * 3:  # repeated launches take a shorter way
        await gpu.launch(add, 3, aligned, 1.0)
    with pytest.raises(ValueError, match="multiple of 8 bytes"):
        gpu.launch(add, 3, bad, 1.0)
    with pytest.raises(ValueError, match="multiple of 8 bytes"):
        gpu.launch_reduce(element, 3, good, out=bad)


@pytest.mark.parametrize("kind", MISALIGNED)
async def test_copies_and_fills_take_a_misaligned_array(gpu, kind):
    x, y = MISALIGNED[kind](gpu), gpu.empty(3)
    gpu.fill(x, 0.1)
    gpu.memcpy(y, x)
    gpu.launch(add, 2, y, 1.0)
    gpu.memcpy(x, y)
    assert (await gpu.to_host(x)).tolist() == [1.1, 1.1, 0.1]


async def test_the_stride_of_a_single_element_need_not_be_aligned(gpu):
    assert await gpu.launch_reduce(element, 1, view(gpu, float, stride=3, length=1)) == 0


async def test_cupys_kernels_need_complex_numbers_aligned_as_a_whole(gpu):
    raw = cupy.RawKernel(
        """#include <cupy/complex.cuh>
        extern "C" __global__ void clear(complex<double> *x) { *x = 0; }""",
        "clear",
    )

    @jit.rawkernel()
    def twice(x):
        x[0] *= 2

    x = view(gpu, complex, offset=8)
    for kernel in (raw, twice):
        for _ in range(3):  # repeated launches take a shorter way
            await gpu.launch(kernel, 1, gpu.zeros(3, complex), block=1)
        with pytest.raises(ValueError, match="multiple of 16 bytes"):
            gpu.launch(kernel, 1, x, block=1)
    gpu.launch(add, 3, x, 1j)
    assert await gpu.launch_reduce(element, 3, x) == 3j


async def test_records_are_aligned_as_their_fields_need(gpu):
    @aa.kernel
    def first(i, x):
        return x[i].a

    @aa.kernel
    def set_first(i, x):
        x[i].a = 1

    natural = [("a", "f8"), ("b", "f8")]
    for dtype in (np.dtype(natural, align=True), natural):
        for _ in range(3):
            await gpu.launch(set_first, 3, view(gpu, dtype))
        with pytest.raises(ValueError, match="multiple of 8 bytes"):
            gpu.launch(set_first, 3, view(gpu, dtype, offset=4))
    with pytest.raises(ValueError, match="align=True"):
        gpu.launch_reduce(first, 3, view(gpu, [("a", "f8"), ("b", "f8", 2), ("c", "u1")]))
    assert await gpu.launch_reduce(first, 3, view(gpu, [("a", "f8"), ("b", "f4")])) == 0


@pytest.mark.parametrize(
    "wrap",
    [lambda x: Interface(x, data=(x.data.ptr, True)), ReadOnlyDLPack, immutable],
    ids=["CAI", "DLPack", "DLPack 0"],
)
async def test_an_array_that_is_exported_read_only_is_not_written(gpu, wrap):
    x = wrap(gpu.full(6, 2.0)[::2])
    for write in (lambda: gpu.fill(x, 0), lambda: gpu.memcpy(x, np.zeros(3))):
        with pytest.raises(ValueError, match="read-only"):
            write()
    with pytest.raises(aa.CompileError):
        await gpu.launch(add, 3, x, 1.0)
    assert await gpu.launch_reduce(element, 3, x) == (await gpu.to_host(x)).sum() == 6


async def test_an_export_from_before_dlpack_1_can_be_written(gpu):
    x = gpu.zeros(4)
    gpu.fill(Unversioned(x[::2]), 1)
    assert (await gpu.to_host(x)).tolist() == [1, 0, 1, 0]


def test_a_mask_or_the_gaps_of_a_view_are_refused_as_on_the_host(gpu):
    with pytest.raises(TypeError, match="mask"):
        gpu.to_host(Interface(gpu.zeros(3), mask=Interface(gpu.zeros(3, bool))))
    particles = gpu.zeros(3, [("x", "f8"), ("mass", "f8"), ("v", "f8")])
    with pytest.raises(TypeError, match="gaps"):
        gpu.memset(particles.view(particles.dtype[["x", "v"]]), 0)


async def test_an_array_that_dlpack_cannot_describe_goes_by_its_interface(gpu):
    class Both(Interface):
        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

        def __dlpack__(self, **options):
            raise BufferError

    assert await gpu.launch_reduce(element, 3, Both(gpu.full(3, 2.0))) == 6


def test_an_interface_to_plain_host_memory_is_refused(gpu):
    host = np.zeros(3)
    with pytest.raises(TypeError, match="not CUDA's memory"):
        gpu.launch(add, 3, Interface(gpu.empty(3), data=(host.ctypes.data, False)), 1.0)


async def test_an_empty_interface_suits_any_gpu(second_gpu):
    await second_gpu.launch(add, 0, Interface(second_gpu.empty(0)), 1.0)


async def test_memory_that_is_pinned_only_in_parts_counts_as_pageable(gpu):
    host = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE))
    ends = [host.ctypes.data, host.ctypes.data + 2 * mmap.PAGESIZE]
    for page in ends:
        cupy.cuda.runtime.hostRegister(page, mmap.PAGESIZE, 0)
    try:
        with pytest.raises(TypeError, match="cannot reach"):
            gpu.launch(add, host.size, host, 1.0)
        await gpu.memcpy(host[::-1], gpu.full(host.size, 2.0))
    finally:
        for page in ends:
            cupy.cuda.runtime.hostUnregister(page)
    assert (host == 2).all()


async def test_an_array_may_name_a_stream_of_another_gpu(gpu, second_gpu):
    x = second_gpu.zeros(1)
    await second_gpu.launch(add, 1, x, 1.0)
    with busy(gpu):
        task = second_gpu.launch(add, 1, Interface(x, stream=gpu.native.ptr), 1.0)
        assert not task.done()
    assert (await second_gpu.to_host(x)).tolist() == [2]


def test_a_current_stream_of_another_gpu_is_refused(gpu, second_gpu):
    stream = cupy.cuda.Stream.from_external(second_gpu)
    with busy(second_gpu), stream, pytest.raises(TypeError, match="belongs to cuda:1"):
        gpu.marker()
    gpu.marker().wait()


def test_a_stream_outside_the_primary_context_is_refused(gpu, monkeypatch):
    state = gpu.device._backend.gpu
    with monkeypatch.context() as patch:
        # Not every driver can make a second one.
        patch.setattr(type(state), "context", state.context + 8)
        for device in (None, gpu.device):
            with pytest.raises(TypeError, match="primary context"):
                aa.Queue(device, stream=gpu.native)


def test_a_negative_number_is_no_stream():
    with pytest.raises(TypeError, match="stream's address"):
        aa.Queue(stream=-1)


def test_a_recorded_copy_outlives_the_stream_that_it_had_to_follow(gpu, second_gpu):
    x, y = gpu.zeros(1), second_gpu.zeros(1)
    second_gpu.drain().wait()
    with cupy.cuda.Device(1), cupy.cuda.Stream() as stream, gpu.record() as graph:
        y.fill(7)
        gpu.memcpy(x, y)
    del stream
    gpu.replay(graph)
    assert gpu.to_host(x).wait().tolist() == [7]


def test_an_array_that_only_lends_its_shape_is_not_kept(gpu):
    lender = Interface(gpu.empty(3))
    alive = weakref.ref(lender)
    assert gpu.empty_like(lender).shape == (3,)
    del lender
    assert alive() is None


async def test_an_array_beside_a_task_follows_the_stream_that_it_named_at_the_call(gpu):
    async with aa.Queue(gpu.device) as producer:
        x, y = producer.zeros(1), gpu.call(cupy.zeros, 1)
        await aa.all_of([producer.marker(), y])
        with busy(producer):
            producer.fill(x, 7)
            foreign = Interface(x, stream=producer.native.ptr)
            gpu.memcpy(y, foreign)
            foreign.__cuda_array_interface__["stream"] = None
            assert not gpu.marker().done()
        assert (await gpu.to_host(y))[0] == 7
