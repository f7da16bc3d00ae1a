"""Prints the GPUs and the versions as JSON, or exits with the reason why there is no GPU."""

import ctypes
import json
import os
import platform
import subprocess
import sys
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t
from importlib.metadata import distributions
from pathlib import Path

PACKAGES = ("asyncaccel", "cuda-bindings", "cupy", "mpi4py", "numba", "numpy", "nvidia-cuda-nvrtc")
COMPUTE_MODE, MAJOR, MINOR = 20, 75, 76


def call(driver, name, *arguments):
    if status := driver[name](*arguments):
        driver.cuGetErrorName(status, byref(text := c_char_p()))
        sys.exit(f"{name} gave {(text.value or b'error').decode()} ({status})")


def describe_gpu(driver, index):
    def attribute(number):
        call(driver, "cuDeviceGetAttribute", byref(value := c_int()), number, index)
        return value.value

    call(driver, "cuDeviceGetName", name := ctypes.create_string_buffer(256), 256, index)
    call(driver, "cuDeviceTotalMem_v2", byref(size := c_size_t()), index)
    return {
        "name": name.value.decode(),
        "bytes": size.value,
        "capability": f"{attribute(MAJOR)}.{attribute(MINOR)}",
        "is_exclusive": attribute(COMPUTE_MODE) != 0,
    }


def first_line(*command):
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
        return " ".join(done.stdout.splitlines()[0].split())
    return "unknown"


def versions(driver, is_simulated):
    call(driver, "cuDriverGetVersion", byref(cuda := c_int()))
    query = "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
    release = "simulated" if is_simulated else first_line(*query)
    installed = {each.name.lower().replace("_", "-"): each.version for each in distributions()}
    return {
        "Driver": f"{release}, for CUDA {cuda.value // 1000}.{cuda.value % 1000 // 10}",
        "Host": f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores",
        "Python": platform.python_version(),
        "MPI": first_line(sys.executable, "-m", "mpi4py", "--mpi-lib-version"),
        # Some wheels are named after the CUDA that they need.
        **{name: installed[name] for name in sorted(installed) if name.startswith(PACKAGES)},
        "Commit": first_line("git", "-C", Path(__file__).parent, "describe", "--always", "--dirty"),
    }


def main():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"no NVIDIA driver was found ({error})")
    call(driver, "cuInit", 0)
    call(driver, "cuDeviceGetCount", byref(count := c_int()))
    if not count.value:
        sys.exit("the driver sees none; check CUDA_VISIBLE_DEVICES")
    is_simulated = hasattr(driver, "cudasim_counts")
    machine = {
        "is_simulated": is_simulated,
        "gpus": [describe_gpu(driver, index) for index in range(count.value)],
        "versions": versions(driver, is_simulated),
    }
    print(json.dumps(machine))


if __name__ == "__main__":
    main()
