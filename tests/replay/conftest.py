import pytest

import asyncaccel as aa


@pytest.fixture(params=[aa.Queue, aa.Scheduler])
def either(request, device):
    """A Queue, and then a Scheduler."""
    with request.param(device) as queue:
        yield queue
