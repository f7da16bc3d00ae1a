"""Every call that takes an array, with every kind of array: NumPy's result, or a refusal."""

import array as array_module
import copy
import ctypes
import dataclasses
import mmap
import pickle
import sys
import tempfile
from collections import deque
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from support import busy

import asyncaccel as aa
from asyncaccel._array import dlpack
from asyncaccel._kernel import cache
from asyncaccel._task import graph
from asyncaccel.testing import held

PARTICLE = np.dtype([("x", "f8"), ("mass", "f8"), ("v", "f8")])
PADDED = np.dtype([("tag", "u1"), ("x", "f8")], align=True)
SNUG = np.dtype([("tag", "u1"), ("in_padding", "u1"), ("x", "f8")], align=True)


def numbers(dtype="f8", shape=4):
    return np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)


class Case(NamedTuple):
    """`given` goes to the call. NumPy sees it as `view`, which is a part of `whole`."""

    given: object
    view: object = None
    whole: object = None
    #: What the error says, if any call must refuse it, or any that writes.
    refusal: str | None = None
    write_refusal: str | None = None


def view_of(whole, take=lambda x: x, **facts):
    view = take(whole)
    return Case(view, view, whole, **facts)


def wrapped(wrap, view=None, **facts):
    view = numbers() if view is None else view
    return Case(wrap(view), view, **facts)


def read_only(x):
    x.flags.writeable = False
    return x


def exporter(x):
    return Case(x, np.asarray(memoryview(x)))


def memory_map(mode):
    with tempfile.NamedTemporaryFile() as file:
        numbers().tofile(file.name)
        x = np.memmap(file.name, "f8", mode)
    return Case(x, np.asarray(x), write_refusal="read-only" if mode == "r" else None)


def anonymous_map():
    memory = mmap.mmap(-1, 4)
    memory[:] = b"\1\2\3\4"
    return exporter(memory)


class Labelled(np.ndarray):
    label = "only a name"


class Metres(np.ndarray):
    def __array_ufunc__(self, *arguments, **options):
        return NotImplemented


class Scaled(np.ndarray):
    def __getitem__(self, index):
        return 10 * np.asarray(self)[index]


class Proxy:
    def __init__(self, x):
        self.x = x

    def __getattr__(self, name):
        return getattr(self.x, name)


class Quantity(Proxy):
    __array_ufunc__ = None


class Interface:
    def __init__(self, x, **changes):
        self.x, self.__array_interface__ = x, x.__array_interface__ | changes


class Versioned:
    """`patch` has (offset, type, value) for fields of the DLManagedTensorVersioned."""

    def __init__(self, x, patch=()):
        self.x, self.patch = x, patch

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **options):
        capsule = self.x.__dlpack__(**options)
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        start = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(
            capsule, b"dltensor_versioned"
        )
        for offset, kind, value in self.patch:
            kind.from_address(start + offset).value = value
        return capsule


MAJOR, FLAGS = (0, ctypes.c_uint32), (24, ctypes.c_uint64)
CODE, LANES = (52, ctypes.c_uint8), (54, ctypes.c_uint16)


def patched(field, value, view=None, **facts):
    return wrapped(partial(Versioned, patch=[(*field, value)]), view, **facts)


def as_bfloat16(x):
    return Versioned(x.view("u2"), [(*CODE, 4)])


class Unversioned(Versioned):
    def __dlpack__(self, stream=None):
        return self.x.__dlpack__()


class Immutable(Unversioned):
    def __array__(self, dtype=None, copy=None):
        return read_only(self.x[...])


class Unexportable(Versioned):
    def __dlpack__(self, **options):
        raise RuntimeError("use tensor.detach()")


class Elsewhere(Versioned):
    def __dlpack_device__(self):
        return 8, 0


def tensor(take=lambda t: t, dtype="float64", view=None, **facts):
    torch = pytest.importorskip("torch")
    x = take(torch.arange(1, 9).to(getattr(torch, dtype)))
    return Case(x, None if "refusal" in facts else view(x) if view else x.numpy(), **facts)


def bits_of_tensor(x):
    return x.view(sys.modules["torch"].uint16).numpy().view(ml_dtypes.bfloat16)


def jax_array(dtype):
    x = pytest.importorskip("jax.numpy").arange(1, 5, dtype=dtype)
    return Case(x, np.asarray(x), write_refusal="read-only")


KINDS = {
    **{
        dtype: lambda dtype=dtype: view_of(numbers(dtype))
        for dtype in ("f8", "f2", "?", "i1", "u8", "c8")
    },
    "bfloat16": lambda: view_of(numbers(ml_dtypes.bfloat16)),
    "fortran": lambda: view_of(numbers(shape=(3, 4)), np.transpose),
    "strided": lambda: view_of(numbers(shape=8), lambda x: x[1::2]),
    "reversed": lambda: view_of(numbers(), np.flip),
    "empty": lambda: view_of(numbers(), lambda x: x[:0]),
    "unaligned": lambda: view_of(np.ones(33, "u1"), lambda x: x[1:].view("i8")),
    "read-only": lambda: view_of(read_only(numbers()), write_refusal="read-only"),
    "broadcast": lambda: view_of(
        numbers(), lambda x: np.broadcast_to(x, (2, 4)), write_refusal="read-only"
    ),
    "objects": lambda: Case(numbers(object), refusal="object"),
    "records": lambda: view_of(numbers(PARTICLE)),
    "padded records": lambda: view_of(numbers(PADDED, 8), lambda x: x[::2]),
    "padded member": lambda: view_of(numbers([("a", PADDED), ("b", "f8")]), lambda x: x["a"]),
    "one field": lambda: view_of(numbers(PARTICLE), lambda x: x["mass"]),
    "two fields": lambda: view_of(numbers(PARTICLE), lambda x: x[["x", "v"]], write_refusal="gaps"),
    "field in the padding": lambda: view_of(
        numbers(SNUG), lambda x: x[["tag", "x"]], write_refusal="gaps"
    ),
    "two fields of raw bytes": lambda: view_of(
        numbers(PARTICLE).view("u1").copy(),
        lambda x: x.view(PARTICLE)[["x", "v"]],
        write_refusal="gaps",
    ),
    "subclass": lambda: wrapped(lambda x: x.view(Labelled)),
    "matrix": lambda: wrapped(lambda x: x.view(np.matrix), numbers(shape=(2, 2))),
    "recarray": lambda: wrapped(lambda x: x.view(np.recarray), numbers(PARTICLE)),
    "masked": lambda: Case(np.ma.masked_equal(numbers(), 2), refusal="mask"),
    "with a unit": lambda: Case(numbers().view(Metres), refusal="numpy.asarray"),
    "scaled": lambda: Case(numbers().view(Scaled), refusal="numpy.asarray"),
    "proxy": lambda: wrapped(Proxy),
    "proxy with a unit": lambda: Case(Quantity(numbers()), refusal="array that it wraps"),
    "memmap": partial(memory_map, "r+"),
    "read-only memmap": partial(memory_map, "r"),
    "mmap": anonymous_map,
    "bytearray": lambda: exporter(bytearray(b"\1\2\3\4")),
    "array.array": lambda: exporter(array_module.array("d", [1, 2, 3, 4])),
    "ctypes": lambda: exporter((ctypes.c_double * 4)(1, 2, 3, 4)),
    "memoryview": lambda: wrapped(memoryview, numbers(shape=8)[::2]),
    "read-only memoryview": lambda: wrapped(
        lambda x: memoryview(x).toreadonly(), write_refusal="read-only"
    ),
    "interface": lambda: wrapped(Interface),
    "masked interface": lambda: Case(Interface(numbers(), mask=np.ones(4, "?")), refusal="mask"),
    "DLPack": lambda: wrapped(Versioned, numbers(shape=(3, 4)).T[::-1]),
    "DLPack, empty": lambda: wrapped(Versioned, np.zeros(0)),
    "DLPack, bfloat16": lambda: wrapped(as_bfloat16, numbers(ml_dtypes.bfloat16)),
    "DLPack, read-only": lambda: patched(FLAGS, 1, write_refusal="read-only"),
    "DLPack, copied": lambda: patched(FLAGS, 2, write_refusal="read-only"),
    "DLPack, vectors": lambda: patched(LANES, 2, refusal="2 x 64 bits"),
    "DLPack 2": lambda: patched(MAJOR, 2, refusal="version 2"),
    "DLPack 0": lambda: wrapped(Unversioned),
    "DLPack 0, immutable": lambda: wrapped(Immutable, write_refusal="read-only"),
    "DLPack, refused": lambda: wrapped(Unexportable, refusal="detach"),
    "DLPack, other device": lambda: wrapped(Elsewhere, refusal="no backend"),
}
#: `make test-torch` installs these.
LIBRARY_KINDS = {
    "torch": tensor,
    "torch, transposed": partial(tensor, lambda t: t.reshape(2, 4)[:, 1:].T),
    "torch, bool": partial(tensor, dtype="bool"),
    "torch, empty": partial(tensor, lambda t: t.new_empty(0)),
    "torch, bfloat16": partial(tensor, dtype="bfloat16", view=bits_of_tensor),
    "torch, with a gradient": partial(tensor, lambda t: t.requires_grad_(), refusal="detach"),
    "torch, conjugate": partial(tensor, lambda t: t.conj(), "complex64", refusal="conj"),
    "torch, negative": partial(tensor, lambda t: t.conj().imag, "complex64", refusal="resolve_neg"),
    "torch, sparse": partial(tensor, lambda t: t.to_sparse(), refusal="strided"),
    "jax": partial(jax_array, "float32"),
    "jax, bfloat16": partial(jax_array, "bfloat16"),
}


@aa.kernel
def copy_items(i, source, target):
    target[i] = source[i]


async def copied_in(comm, queue, x, like):
    target = queue.empty_like(x)
    queue.memcpy(target, x)
    return await queue.to_host(target)


async def sent(comm, queue, x, like):
    target = np.zeros_like(like)
    await aa.all_of([comm.send(x, 0), comm.recv(target, 0)])
    return target


async def exchanged_from(comm, queue, x, like):
    with await aa.Halo.from_ghosts(comm, len(like), range(len(like))) as halo:
        return await halo.exchange(x, out=np.zeros_like(like))


async def migrated(comm, queue, x, like):
    return (await comm.migrate([0] * len(like), x))[0]


async def read_by_kernel(comm, queue, x, like):
    target = np.zeros_like(like)
    await queue.launch(copy_items, len(like), x, target)
    return target


async def receive(comm, queue, x, new):
    await aa.all_of([comm.recv(x, 0), comm.send(new, 0)])


async def exchange_into(comm, queue, x, new):
    with await aa.Halo.from_ghosts(comm, len(new), range(len(new))) as halo:
        await halo.exchange(new, out=x)


READS = {
    "to_device": lambda comm, queue, x, like: queue.to_host(queue.to_device(x)),
    "to_device of a list": lambda comm, queue, x, like: queue.to_host(queue.to_device([x])[0]),
    "to_host": lambda comm, queue, x, like: queue.to_host(x),
    "declared": lambda comm, queue, x, like: queue.to_host(aa.read(x)),
    "memcpy": copied_in,
    "send": sent,
    "allgather": lambda comm, queue, x, like: comm.allgather(x),
    "gatherv": lambda comm, queue, x, like: comm.gatherv(x),
    "scatter": lambda comm, queue, x, like: comm.scatter(x),
    "alltoall": lambda comm, queue, x, like: comm.alltoall(x),
    "migrate": migrated,
    "allreduce": lambda comm, queue, x, like: comm.allreduce(x),
    "scan": lambda comm, queue, x, like: comm.scan(x),
    "exchange": exchanged_from,
    "launch": read_by_kernel,
}
WRITES = {
    "memcpy": lambda comm, queue, x, new: queue.memcpy(x, queue.to_device(new)),
    "to_host": lambda comm, queue, x, new: queue.to_host(queue.to_device(new), out=x),
    "fill": lambda comm, queue, x, new: queue.fill(x, np.zeros((), new.dtype)),
    "memset": lambda comm, queue, x, new: queue.memset(x, 0),
    "recv": receive,
    "sendrecv": lambda comm, queue, x, new: comm.sendrecv(new, 0, x, 0),
    "bcast": lambda comm, queue, x, new: comm.bcast(new, out=x),
    "allgather": lambda comm, queue, x, new: comm.allgather(new, out=x),
    "scatter": lambda comm, queue, x, new: comm.scatter(new, out=x),
    "alltoallv": lambda comm, queue, x, new: comm.alltoallv(new, [len(new)], out=x),
    "allreduce": lambda comm, queue, x, new: comm.allreduce(new, out=x),
    "exchange": exchange_into,
    "launch": lambda comm, queue, x, new: queue.launch(copy_items, len(new), new, x),
}


def applies(call, queue, case, like):
    if call in ("allreduce", "scan"):
        return like.dtype.kind in "iufc"
    if call == "exchange":
        return like.size
    if call == "launch":  # a GPU cannot reach pageable memory, and each signature is a compile
        is_plain = like.ndim == 1 and like.dtype in ("f8", "u1") and not case.write_refusal
        return queue.device.kind == "cpu" and is_plain
    return True


@pytest.mark.parametrize(
    "kind", [*KINDS, *(pytest.param(each, marks=pytest.mark.torch) for each in LIBRARY_KINDS)]
)
@pytest.mark.ranks(1)
async def test_every_call_keeps_an_arrays_meaning_or_refuses_it(comm, queue, kind):
    for calls in READS, WRITES:
        for name, call in calls.items():
            case = (KINDS | LIBRARY_KINDS)[kind]()
            view = numbers() if case.view is None else case.view
            like = np.zeros(view.shape, view.dtype)
            if not applies(name, queue, case, like):
                continue
            try:
                await check(partial(call, comm, queue, case.given, like), case, calls is WRITES)
            except BaseException as error:
                error.add_note(f"in {name}, which {'writes' if calls is WRITES else 'reads'}")
                raise


async def check(call, case, writes):
    whole = case.view if case.whole is None else case.whole
    before = None if whole is None else whole.copy()
    if refusal := case.refusal or (writes and case.write_refusal):
        with pytest.raises((TypeError, ValueError), match=refusal):
            await call()
        assert whole is None or np.array_equal(whole, before)
    elif writes:
        old = case.view.copy()
        await call()
        assert np.array_equal(case.view, np.zeros_like(old))
        case.view[...] = old
        assert np.array_equal(whole, before)
    else:
        result = await call()
        assert (result.shape, result.dtype.names) == (case.view.shape, case.view.dtype.names)
        assert result.dtype.names or result.dtype == case.view.dtype
        assert result.tolist() == case.view.tolist()


def test_a_masked_value_is_no_fill_value_and_no_row_number(queue):
    x, rows = queue.zeros(2), np.ma.masked_equal([0, 1], 1)
    for call in (
        lambda: queue.fill(x, np.ma.masked),
        lambda: queue.full(2, rows[1]),
        lambda: aa.read(x, rows),
    ):
        with pytest.raises(TypeError, match="mask"):
            call()


async def test_to_device_gives_the_machines_byte_order(queue):
    x = await queue.to_host(queue.to_device(numbers(">f8")))
    np.testing.assert_array_equal(x, numbers(), strict=True)


def test_a_copy_into_elements_that_share_their_memory_is_refused(queue):
    x = np.lib.stride_tricks.as_strided(np.zeros(1), (4,), (0,))
    with pytest.raises(ValueError, match="broadcast along axis 0"):
        queue.memcpy(x, numbers())


@pytest.mark.parametrize("dtype", [PADDED, PARTICLE[["x", "v"]]])
async def test_new_arrays_of_a_dtype_with_gaps_can_be_written(queue, dtype):
    for x in (
        queue.empty((2, 2), dtype),
        queue.empty((2, 2), dtype, pitched=True),
        queue.device.pinned((2, 2), dtype),
    ):
        queue.memcpy(x, numbers(dtype, (2, 2)))
        assert (await queue.to_host(x)).tolist() == numbers(dtype, (2, 2)).tolist()


async def test_bfloat16_is_copied_without_ml_dtypes(queue, monkeypatch):
    source, target = numbers(ml_dtypes.bfloat16), np.zeros(4, ml_dtypes.bfloat16)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    monkeypatch.setattr(dlpack, "_dtype", dlpack._dtype.__wrapped__)
    await queue.memcpy(as_bfloat16(target), queue.to_device(as_bfloat16(source)))
    assert target.tolist() == [1, 2, 3, 4]
    with pytest.raises(TypeError, match="install ml_dtypes"):
        queue.fill(as_bfloat16(target), 1.0)


async def test_a_numpy_scalar_with_dlpack_stays_a_scalar(queue):
    class Scalar(np.float32):
        __dlpack__ = __dlpack_device__ = lambda self: pytest.fail("taken for an array")

    x = queue.full(2, Scalar(1))
    queue.fill(x[1:], Scalar(2))
    assert (await queue.to_host(x)).tolist() == [1, 2]


@pytest.mark.ranks(1)
async def test_deep_copies_of_settings_share_what_exists_only_once(comm, queue):
    x = queue.zeros(1)
    with queue.record() as recording:
        queue.fill(x, 1)
    halo = await aa.Halo.from_ghosts(comm, 1, [])
    handles = [queue.device, queue, comm, halo, recording, queue.marker()]
    settings = dataclasses.make_dataclass("Settings", ["handles"])(handles)
    assert dataclasses.asdict(settings)["handles"] == list(map(copy.copy, handles)) == handles
    assert pickle.loads(pickle.dumps(queue.device)) is queue.device


def test_a_range_for_a_shape_is_refused_at_once(queue):
    with pytest.raises(ValueError, match="at most 64 axes"):
        queue.empty(range(10**10))


class State:
    def __init__(self):
        self.u, self.buffer = np.zeros(2), np.zeros(2)

    def advance(self):
        self.u += 1


@pytest.fixture(params=[aa.Queue, aa.Scheduler, partial(aa.Scheduler, infer=False)])
def any_queue(request, device):
    with request.param(device) as queue:
        yield queue


@pytest.mark.parametrize(
    "write",
    [
        lambda queue, state: queue.fill(state.u, 1),
        lambda queue, state: queue.to_host(queue.full(2, 1.0), out=state.u),
        lambda queue, state: queue.host_task(np.copyto, state.u, 1),
        lambda queue, state: queue.host_task(state.advance),
        lambda queue, state: queue.memcpy(state.u, queue.host_task(np.ones, 2)),
    ],
)
def test_to_device_gives_what_earlier_work_leaves(any_queue, write):
    queue, state = any_queue, State()
    with held(queue):
        writer = write(queue, state)
        x, untouched = queue.to_device(state.u[::-1], "f4"), queue.to_device(state.buffer)
        state.buffer[:] = 5
    writer.wait()
    state.u[:] = 5
    assert queue.to_host(x).wait().tolist() == [1, 1]
    assert queue.to_host(untouched).wait().tolist() == [0, 0]


def test_to_device_in_a_task_does_not_wait_for_later_ones(queue):
    u = np.zeros(2)
    with held(queue):
        upload = queue.call(queue.to_device, u)
        queue.fill(u, 1)
    assert queue.to_host(upload).wait().tolist() == [0, 0]


@pytest.mark.ranks(1)
async def test_other_calls_refuse_to_read_ahead_of_the_queue(comm, queue):
    u, x = np.zeros(()), queue.zeros(2)
    with held(queue):
        queue.fill(u, 1)
        for call in (
            lambda: queue.fill(x, u),
            lambda: queue.full(2, u),
            lambda: queue.to_device([u, u]),
            lambda: comm.allreduce([u], queue=queue),
            lambda: comm.send_object({"u": u}, 0, queue=queue),
            lambda: comm.bcast_object(u, queue=queue),
        ):
            with pytest.raises(aa.Error, match=r"at the call, and task '\w+'.* has yet to end"):
                call()


@aa.kernel
def one(i):
    return 1.0


@pytest.mark.ranks(2)
async def test_a_host_out_fares_the_same_with_and_without_comm(comm, queue):
    for ranks in None, comm:
        out = queue.device.mapped(1)
        await queue.launch_reduce(one, 3, out=out, comm=ranks)
        assert out[0] == (6 if ranks else 3)
        if queue.device.kind == "cuda":
            with pytest.raises(TypeError, match="cannot reach"):
                queue.launch_reduce(one, 3, out=np.zeros(1), comm=ranks)


def test_a_call_sees_the_host_array_that_an_earlier_copy_fills(queue):
    x, host = queue.full(2, 1.0), queue.device.pinned(2)
    host[:] = 0
    with busy(queue):
        queue.memcpy(host, x)
        total = queue.call(lambda: host.sum())
        assert graph.info(total).state == graph.State.HELD
    assert total.wait() == 2


async def test_a_kernel_that_stores_whole_records_leaves_the_gaps_of_a_view(queue):
    source, target = (queue.device.mapped(4, PARTICLE) for _ in range(2))
    source[:], target[:] = 1, 7
    await queue.launch(copy_items, 4, source[["x", "v"]], target[["x", "v"]])
    assert target.tolist() == [(1, 7, 1)] * 4


@pytest.mark.parametrize("extent", [aa.Indices, aa.Faces])
def test_an_extent_refuses_numbers_that_it_would_misread(extent):
    with pytest.raises(TypeError, match="mask"):
        extent(np.ma.masked_equal([0, 1], 1))
    with pytest.raises(ValueError, match="fit in an int64"):
        extent(np.array([2**63 + 1], np.uint64))


def test_the_cache_folder_may_start_at_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ASYNCACCEL_CACHE_DIR", "~/kernels")
    assert cache._folder() == tmp_path / "kernels"


def test_a_deque_of_masked_arrays_is_refused_as_a_list_is(queue):
    with pytest.raises(TypeError, match="mask"):
        queue.to_device(deque([np.ma.masked_equal([0, 1], 1)]))
