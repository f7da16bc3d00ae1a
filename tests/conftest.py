import os
from pathlib import Path

import pytest

import asyncaccel as aa

pytest_plugins = ["asyncaccel.testing", "pytester"]

TESTS = Path(__file__).parent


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
