import pytest

import asyncaccel as aa


@pytest.fixture
def scheduler(device):
    with aa.Scheduler(device) as scheduler:
        yield scheduler
