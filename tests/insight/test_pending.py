import re
import threading

from support import add, busy, eventually

import asyncaccel as aa
from asyncaccel.testing import held


def line_of(name):
    return next(line for line in str(aa.pending()).splitlines() if line.startswith(f"  {name}:"))


async def test_nothing_is_pending_once_all_has_ended(queue):
    await queue.marker()
    assert aa.pending() == []
    assert str(aa.pending()) == "no unfinished tasks"


async def test_each_task_says_what_it_waits_for_and_where_it_was_submitted(device):
    async with aa.Queue(device, name="one") as one, aa.Queue(device, name="two") as two:
        with held(one):
            first = one.marker(name="first")
            second = two.marker(name="second", after=first)
            assert {first, second} < set(aa.pending())
            assert "queue 'two':\n  second: waits for 'first' on queue 'one', " in str(aa.pending())
            assert "waits for 'held'" in line_of("first")
            assert "the end of its `with held(...)` block" in line_of("held")
            assert all(f"(submitted at {__file__}:" in line_of(n) for n in ("held", "first"))


async def test_running_work_is_told_from_what_is_issued_behind_it(queue):
    x = queue.zeros(1)
    with busy(queue):
        queue.launch(add, 1, x, 1.0)
        assert f"running on {queue.device}" in line_of("spin_until_set")
        assert "waits for 'spin_until_set'" in line_of("add")


def test_a_task_shows_its_age(queue):
    release = threading.Event()
    queue.host_task(release.wait, name="slow")
    try:
        eventually(lambda: float(re.search(r"host, ([\d.]+) s", line_of("slow"))[1]) >= 0.2)
    finally:
        release.set()
    queue.drain().wait()
    assert aa.pending() == []


async def test_a_long_backlog_is_listed_in_full_and_printed_in_short(queue):
    with held(queue):
        for _ in range(200):
            queue.marker()
        unfinished = aa.pending()
    assert len(unfinished) == 201
    assert str(unfinished).endswith("\n  and 171 more")


async def test_reprs_say_what_and_where(device):
    async with aa.Queue(device, name="main") as queue:
        with held(queue):
            task = queue.marker(name="step")
            assert repr(task) == "<Task 'step' on queue 'main': waiting>"
            assert repr(queue) == f"<Queue 'main' on {device}: 2 pending>"
    assert repr(device) == f"<Device {device}: {device.name}>"
