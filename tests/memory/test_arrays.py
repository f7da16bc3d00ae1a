import numpy as np
import pytest
from support import add

import asyncaccel as aa
from asyncaccel._array import View
from asyncaccel.testing import held


async def test_new_arrays_have_the_shape_dtype_and_values_asked_for(queue):
    like = np.ones((2, 3), np.int16).T
    for array, expected in [
        (queue.zeros((2, 3)), np.zeros((2, 3))),
        (queue.zeros(()), np.zeros(())),
        (queue.zeros((0, 3), bool), np.zeros((0, 3), bool)),
        (queue.full(3, 7), np.full(3, 7)),
        (queue.full([2], 1 + 2j, np.complex64), np.full(2, 1 + 2j, np.complex64)),
        (queue.full(40_000, 0.1), np.full(40_000, 0.1)),
        (queue.zeros_like(like), np.zeros((3, 2), np.int16)),
        (queue.to_device(like, np.float32), np.ones((3, 2), np.float32)),
        (queue.to_device([1, 2]), np.array([1, 2])),
        (queue.to_device(2.5), np.array(2.5)),
    ]:
        assert isinstance(array, queue.device.xp.ndarray)
        np.testing.assert_array_equal(await queue.to_host(array), expected, strict=True)
    empty = queue.empty_like(like, np.int8)
    assert (empty.shape, empty.dtype) == ((3, 2), np.int8)


async def test_negative_zero_keeps_its_sign(queue):
    x = queue.full(4, -0.0)
    queue.fill(x[:2], -0.0)
    assert np.signbit(await queue.to_host(x)).all()


@pytest.mark.parametrize("size", [4, 100_000])
async def test_to_device_has_read_its_source_on_return(queue, size):
    host = np.ones(size)
    with held(queue):
        x = queue.to_device(host)
        host[:] = 2
    assert ((await queue.to_host(x)) == 1).all()


@pytest.mark.parametrize("shape", [(1_300_000,), (2, 600_000), (1100, 1200)])
async def test_transfers_larger_than_the_staging_buffers_arrive_whole(queue, shape):
    host = np.arange(np.prod(shape), dtype=float).reshape(shape)
    x, back = queue.empty(shape), np.empty(shape, order="F")
    queue.memcpy(x, host[::-1])
    assert await queue.to_host(x, out=back) is back
    np.testing.assert_array_equal(back, host[::-1])


async def test_more_small_transfers_than_staging_blocks_all_arrive(queue):
    with held(queue):
        results = [queue.to_host(queue.to_device([k])) for k in range(150)]
    assert [each.item() for each in await aa.all_of(results)] == list(range(150))


@pytest.mark.parametrize("dtype", [np.float32, np.dtype("u1,u1,u1")])
async def test_pitched_rows_are_aligned(queue, dtype):
    x = queue.empty((2, 3, 5), dtype, pitched=True)
    assert x.shape == (2, 3, 5)
    assert View.of(x).pointer % 512 == x.strides[1] % 512 == 0
    host = np.arange(30).reshape(2, 3, 5).astype(dtype)
    queue.memcpy(x, host)
    np.testing.assert_array_equal(await queue.to_host(x), host)


async def test_a_kernel_writes_mapped_memory(queue):
    x = queue.device.mapped(4)
    x[:] = 1
    await queue.launch(add, 2, x[1::2], 2.0)
    assert x.tolist() == [1, 3, 1, 3]


async def test_running_out_of_memory_gives_the_size_and_leaves_the_queue_usable(queue):
    with pytest.raises(MemoryError, match=str(2**47)):
        queue.zeros(2**47)
    assert (await queue.to_host(queue.full(1, 5))).tolist() == [5]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


async def test_a_dlpack_array_is_used_in_place(queue):
    x = queue.zeros(4)
    queue.fill(OnlyDLPack(x[:2]), 1)
    queue.launch(add, 4, OnlyDLPack(x), 2.0)
    assert (await queue.to_host(OnlyDLPack(x))).tolist() == [3, 3, 2, 2]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda q, x: q.memcpy(x, np.zeros(3)), ValueError, r"\(3,\) into \(4,\)"),
        (lambda q, x: q.memcpy(x, np.zeros(4, "f4")), TypeError, "float32 into float64"),
        (lambda q, x: q.memcpy(x, [1.0] * 4), TypeError, "src must be an array, not list"),
        (lambda q, x: q.memcpy(np.broadcast_to(0.0, 4), x), ValueError, "read-only"),
        (lambda q, x: q.to_host(x, np.zeros(5)), ValueError, r"into \(5,\)"),
        (lambda q, x: q.memset(x, 256), ValueError, "not 256"),
        (lambda q, x: q.fill(x, [1, 2]), ValueError, r"shape \(2,\)"),
        (lambda q, x: q.full(1, 300, np.uint8), ValueError, "300"),
        (lambda q, x: q.empty((2, -1)), ValueError, "negative"),
        (lambda q, x: q.empty(2.5), TypeError, "2.5"),
        (lambda q, x: q.empty(2, object), TypeError, "dtype object"),
        (lambda q, x: q.to_device([None]), TypeError, "dtype object"),
    ],
)
def test_mistakes_raise_at_the_call(queue, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(queue, queue.zeros(4))
