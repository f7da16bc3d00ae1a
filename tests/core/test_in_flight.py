"""`max_in_flight` keeps a backlog on the host, where it can still be withdrawn."""

import pytest
from support import add, busy, shift_in

import asyncaccel as aa


@pytest.mark.parametrize("limit", [1, 2, 5])
def test_the_device_has_no_more_and_the_rest_can_be_withdrawn(device, limit):
    with aa.Queue(device, max_in_flight=limit) as queue:
        x = queue.zeros(1)
        with busy(queue):
            tasks = [queue.launch(add, 1, x, 1.0) for _ in range(20)]
            assert queue.statistics().held == 20 - (limit - 1)
            assert "waits for room" in repr(aa.pending())
            assert tasks[limit - 1].cancel()
        assert queue.to_host(x).wait().tolist() == [limit - 1]


@pytest.mark.parametrize("limit", [1, 3])
async def test_every_kind_of_task_keeps_its_order(device, limit):
    async with aa.Queue(device, max_in_flight=limit) as queue:
        x, y = queue.zeros(1), queue.zeros(1)
        with queue.record() as whole:
            queue.launch(shift_in, 1, x, 2)
        with queue.record() as in_steps:
            queue.launch(shift_in, 1, x, 3)
            queue.host_task(int)
            queue.memcpy(y, x)
        for _ in range(50):
            queue.fill(x, 1)
            queue.replay(whole, 2)
            queue.call(x.__imul__, 2)
            queue.marker()
            queue.replay(in_steps, 2)
        assert (await queue.to_host(y)).tolist() == [24433]


@pytest.mark.parametrize(("limit", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError)])
def test_a_limit_must_be_a_positive_int(limit, error):
    with pytest.raises(error, match="max_in_flight"):
        aa.Queue("cpu", max_in_flight=limit)
