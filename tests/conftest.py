import os
from pathlib import Path

import pytest

import asyncaccel as aa

pytest_plugins = ["asyncaccel.testing", "pytester"]

TESTS = Path(__file__).parent

# Streams that share one of a GPU's work queues may wait for each other, and some tests keep one
# stream busy until several others have finished. So ask for as many queues as there can be.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


class NeedsDriver(pytest.Module):
    """Skipped without being imported, as it may import CuPy."""

    def collect(self):
        pytest.skip("needs a GPU or the simulated driver; run `make test-simulated`")


def pytest_pycollect_makemodule(module_path, parent):
    lacks_gpu = module_path.is_relative_to(TESTS / "cuda") and len(aa.devices()) == 1
    lacks_simulator = module_path.is_relative_to(TESTS / "cudasim") and "CUDASIM" not in os.environ
    if lacks_gpu or lacks_simulator:
        return NeedsDriver.from_parent(parent, path=module_path)
    return None
