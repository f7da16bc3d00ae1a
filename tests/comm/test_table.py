"""The table of functions through which the C runtime calls MPI."""

import ctypes
import os
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from layouts import PLAIN, on_layouts

import asyncaccel as aa
from asyncaccel import _native
from asyncaccel._comm import table


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


@contextmanager
def spying(note):
    """Calls `note(name, args)` before each call of the runtime's to MPI, on the calling thread."""

    def spy_on(name, function):
        def spy(*args):
            note(name, args)
            return function(*args)

        return type(function)(spy)

    def use(functions):
        with _native.mpi_lock:
            _native.set_mpi_table(list(map(address_of, functions)), *filling.call_args.args[1:])

    with _native.mpi_lock, mock.patch.object(_native, "set_mpi_table") as filling:
        table.install.__wrapped__()
    spies = list(map(spy_on, _native.MPI_FUNCTIONS, table.install()))
    use(spies)
    try:
        yield
    finally:
        use(table.install())


@on_layouts(only=["2x1"], backends=["cpu"])
@pytest.mark.parametrize("setting", [os.environ.get("ASYNCACCEL_MPI_CALLS", "")])
async def test_mpi_is_called_directly_unless_mpi4py_is_asked_for(comm, queue, setting):
    """The setting is pytest's own, so this also fails if the launcher has not passed it on."""
    from mpi4py import MPI

    is_direct = address_of(table.install()[0]) == address_of(ctypes.CDLL(MPI.__file__).MPI_Isend)
    assert is_direct == (setting != "mpi4py")

    peer, got = 1 - comm.rank, np.zeros(3)
    with mock.patch.object(MPI, "buffer", wraps=MPI.buffer) as buffer:
        await comm.sendrecv(np.ones(3), peer, got, peer)
    assert got.all()
    assert buffer.fromaddress.called != is_direct


def test_an_unknown_way_to_call_mpi_is_refused(monkeypatch):
    monkeypatch.setattr(table, "mpi", lambda: None)
    monkeypatch.setenv("ASYNCACCEL_MPI_CALLS", "python")
    with pytest.raises(ValueError, match="'python'; set it to mpi4py"):
        table.install.__wrapped__()


@on_layouts(only=["2x1", PLAIN], backends=["cuda"], env={"ASYNCACCEL_CUDA_AWARE_MPI": "1"})
@pytest.mark.parametrize("length", [4, 100_000])
async def test_mpi_gets_a_device_array_in_that_devices_context(comm, queue, length):
    """On the last GPU while CuPy is on the first. Any MPI can reach managed memory."""
    import cupy

    driver, calls = ctypes.CDLL("libcuda.so.1"), []

    def current_gpu():
        index = ctypes.c_int()
        return None if driver.cuCtxGetDevice(ctypes.byref(index)) else index.value

    last, peer = aa.devices()[-1], 1 - comm.rank
    with cupy.cuda.Device(last.index):
        x, y = (cupy.ndarray(length, float, cupy.cuda.malloc_managed(8 * length)) for _ in "xy")
    async with aa.Queue(last) as own:
        await own.fill(x, comm.rank)
        cupy.cuda.runtime.setDevice(0)
        assert current_gpu() == 0
        with spying(lambda name, args: calls.append((name, args[0], current_gpu()))):
            await comm.sendrecv(x, peer, y, peer, queue=own)
        assert current_gpu() == 0
        assert (await own.to_host(y) == peer).all()
    posts = {(name, gpu) for name, data, gpu in calls if data in (x.data.ptr, y.data.ptr)}
    assert posts == {("Isend", last.index), ("Irecv", last.index)}
