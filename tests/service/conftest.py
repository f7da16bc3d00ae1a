import gc

import pytest

import asyncaccel as aa


@pytest.fixture
def two_devices():
    if len(aa.devices()) < 2:
        pytest.skip("needs a GPU")
    return aa.devices()[-2:]


@pytest.fixture
def no_collector():
    """What a cycle holds then stays alive, as it may for long in a real service."""
    gc.disable()
    yield
    gc.enable()
