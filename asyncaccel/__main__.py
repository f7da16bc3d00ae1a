"""`python -m asyncaccel`: what this machine offers, whether it works, and what is missing."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from importlib.metadata import distributions

import numpy as np

from ._array import Array
from ._backend import Device, devices
from ._backend.select import cuda_backends
from ._errors import DeviceError
from ._insight.mpi_check import describe_mpi
from ._kernel import kernel
from ._queue import Queue

_PACKAGES = ("asyncaccel", "numpy", "numba", "anyio", "cupy", "numba-cuda", "mpi4py")
_CHECK_SIZE = 1000
_CHECK_SECONDS = 120


@kernel
def _double(i: int, x: Array) -> float:
    x[i] *= 2
    return x[i]  # type: ignore[no-any-return]


def _self_check(device: Device) -> None:
    """Upload, compile, launch, reduce and download."""
    values = np.arange(float(_CHECK_SIZE))
    queue = Queue(device, name="self-check")  # not closed, which could wait for ever
    x = queue.to_device(values)
    total = queue.launch_reduce(_double, x.size, x).wait(_CHECK_SECONDS)
    doubled = queue.to_host(x).wait(_CHECK_SECONDS)
    if total != 2 * values.sum() or not np.array_equal(doubled, 2 * values):
        raise DeviceError(f"a kernel gave wrong values: the sum {total}, not {2 * values.sum()}")


def _report_device(device: Device, check: bool) -> bool:
    try:
        memory = device.memory_info()
        print(f"  {device}: {device.name}, {memory.total / 2**30:.1f} GiB", flush=True)
        if check:
            _self_check(device)
            print("    self-check passed")
    except Exception as error:
        print(f"    self-check of {device} FAILED: {type(error).__name__}: {error}")
        return False
    return True


def _versions() -> list[str]:
    installed = {each.name.lower().replace("_", "-"): each.version for each in distributions()}
    # CuPy's wheels are named after the CUDA that they need.
    names = [name for name in installed if name.split("-cuda1")[0] in _PACKAGES]
    return [f"{name} {installed[name]}" for name in sorted(names)]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="asyncaccel",
        description="List the devices and the MPI library, and check that each device works.",
        epilog="The exit status is 1 if a self-check fails. A missing GPU or MPI is no failure.",
    )
    parser.add_argument("--no-check", action="store_true", help="skip the self-checks")
    options = parser.parse_args(arguments)

    print("Versions", f"Python {platform.python_version()}", *_versions(), sep="\n  ")
    if settings := sorted(name for name in os.environ if name.startswith("ASYNCACCEL_")):
        print("Settings", *(f"{name}={os.environ[name]}" for name in settings), sep="\n  ")
    print("Devices")
    works = [_report_device(device, not options.no_check) for device in devices()]
    try:
        cuda_backends()
    except DeviceError as error:
        print(f"  {error}")
    print("MPI", *describe_mpi(), sep="\n  ")
    return 0 if all(works) else 1


if __name__ == "__main__":
    sys.exit(main())
