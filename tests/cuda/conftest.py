import pytest
from support import simulator

import asyncaccel as aa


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
    return simulator()
