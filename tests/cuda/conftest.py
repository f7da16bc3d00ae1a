import pytest

import asyncaccel as aa

# These test what only the CUDA backend has.
collect_ignore_glob = [] if len(aa.devices()) > 1 else ["test_*.py"]


@pytest.fixture
def gpu():
    """A queue on the first GPU."""
    with aa.Queue("cuda:0") as queue:
        yield queue


@pytest.fixture
def second_gpu():
    if len(aa.devices()) < 3:
        pytest.skip("needs two GPUs")
    with aa.Queue("cuda:1") as queue:
        yield queue


@pytest.fixture
def cudasim():
    return pytest.importorskip("cudasim", reason="looks inside the simulated driver")
