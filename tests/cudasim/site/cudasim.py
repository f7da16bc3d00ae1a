"""Look inside the simulated driver. Importable only under ``cudasim/run``."""

import ctypes
from collections import Counter

_driver = ctypes.CDLL("libcuda.so.1")
_driver.cudasim_counts.restype = ctypes.c_char_p
_driver.cudasim_blocked_seconds.restype = ctypes.c_double
_driver.cudasim_fail_next.restype = ctypes.c_bool


def counts() -> Counter[str]:
    """Calls so far by driver name (without _v2), and these:

    live_streams, live_events, live_graphs, live_modules, live_device_bytes, live_pinned_bytes;
    busy_wait_us: time in waits that spin on a GPU (all but those on a blocking-sync event);
    device_syncs: calls that may wait for a whole device, such as allocations, frees and loads.
    """
    lines = _driver.cudasim_counts().decode().splitlines()
    return Counter({name: int(count) for name, count in map(str.split, lines)})


def blocked_seconds() -> float:
    """How long the calling thread has waited inside CUDA calls."""
    return _driver.cudasim_blocked_seconds()


def fail_next(call: str, error: int) -> None:
    """Make the next driver `call`, on any thread, return the CUresult `error`; 0 undoes it."""
    if not _driver.cudasim_fail_next(call.encode(), error):
        raise ValueError(f"{call} is not a simulated driver call; see counts() for names")
