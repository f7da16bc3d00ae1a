import gc
import json
import threading
import weakref
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Boom, add, boom, busy, warm_up

import asyncaccel as aa
from asyncaccel._insight import totals
from asyncaccel._task import graph
from asyncaccel.testing import held

AWKWARD_NAMES = ["007", "1e3", "_$\\nosuch$", 'a "quoted" <b>', "ünï"]


def saved(profile, folder):
    profile.save(folder / "trace.json")
    return json.loads((folder / "trace.json").read_text())["traceEvents"]


def of_phase(entries, phase):
    return [entry for entry in entries if entry["ph"] == phase]


async def test_stats_count_and_time_tasks_by_name(queue):
    x = queue.zeros(100)
    await queue.launch(add, 100, x, 1.0)
    with aa.profile() as profile:
        launches = [queue.launch(add, 100, x, 1.0) for _ in range(3)]
        queue.launch(add, 100, x, 1.0, name="last")
        await aa.all_of(launches)
        await queue.drain()
    await queue.launch(add, 100, x, 1.0)

    assert {name: each.count for name, each in profile.stats.items()} == {"add": 3, "last": 1}
    stats, times = profile.stats["add"], [task.elapsed for task in launches]
    assert (stats.min, stats.max) == (min(times), max(times))
    assert (stats.total, stats.mean) == pytest.approx((sum(times), sum(times) / 3))
    assert stats.bandwidth is None


async def test_a_profile_and_the_race_check_work_together(device):
    async with aa.Queue(device) as one, aa.Queue(device) as two:
        x = one.zeros(4)
        await one.launch(add, 4, x, 1.0)
        with aa.profile() as profile, aa.check_races():
            one.launch(add, 4, x, 1.0)
            with pytest.raises(aa.RaceError):
                two.launch(add, 4, x, 1.0)
    assert profile.stats["add"].count == 1


async def test_an_event_says_where_and_when_its_task_ran(queue):
    x = queue.zeros(10)
    await queue.launch(add, 10, x, 1.0)
    with aa.profile() as profile:
        queue.launch(add, 10, x, 1.0)
        await queue.host_task(int)
    kernel, host = profile.events

    file, line = kernel.origin.rsplit(":", 1)
    with open(file) as source:
        assert source.readlines()[int(line) - 1].strip() == "queue.launch(add, 10, x, 1.0)"
    assert (kernel.queue, kernel.rank) == (f"queue {queue.name!r}", 0)
    assert (kernel.place, host.place) == (str(queue.device), "host")
    assert host.after == (kernel.number,) or kernel.ended <= host.submitted
    times = [0, kernel.submitted, kernel.started, kernel.ended, host.started, host.ended]
    assert all(a <= b + 2e-6 for a, b in pairwise([*times, profile.duration]))


async def test_copies_and_fills_report_their_bytes(queue):
    x, y = queue.empty(1000), queue.empty(1000)
    with aa.profile() as profile:
        queue.fill(x, 1.0)
        queue.memcpy(y[:500], x[::2])
        await queue.to_host(y)
    moved = {name: each.nbytes for name, each in profile.stats.items()}
    assert moved == {"fill": 8000, "memcpy": 4000, "to_host": 8000}
    row = next(line for line in profile.table().splitlines() if line.startswith("to_host"))
    assert float(row.split()[-1]) == pytest.approx(8e-6 / profile.stats["to_host"].total, rel=0.01)


async def test_a_task_that_ends_after_the_block_is_still_recorded(queue):
    observers = list(graph.observers)
    with held(queue), aa.profile() as profile:
        late = queue.marker(name="late")
    await late
    assert list(profile.stats) == ["late"]
    await queue.marker()
    assert graph.observers == observers


async def test_a_failed_task_is_recorded_and_those_that_never_ran_are_not(queue):
    with aa.profile() as profile:
        with held(queue):
            failed = queue.host_task(boom)
            queue.marker(name="skipped")
            queue.marker(name="withdrawn").cancel()
        with pytest.raises(Boom):
            await failed
        await queue.drain()
    assert [(e.name, e.error) for e in profile.events if e.name != "held"] == [("boom", "Boom")]


async def test_profiles_nest(queue):
    with aa.profile() as outer:
        await queue.marker(name="first")
        with aa.profile() as inner:
            await queue.marker(name="second")
    assert (set(outer.stats), set(inner.stats)) == ({"first", "second"}, {"second"})


async def test_the_timeline_is_bounded_and_the_totals_are_complete(queue):
    with aa.profile(max_events=5) as profile:
        for step in range(50):
            await queue.marker(name="early" if step < 45 else "late")
    assert [event.name for event in profile.events] == ["late"] * 5
    assert (profile.stats["early"].count, profile.stats["late"].count) == (45, 5)


async def test_endless_distinct_names_are_summed_together(queue, monkeypatch):
    monkeypatch.setattr(totals, "MAX_NAMES", 2)
    with aa.profile() as profile:
        for step in range(10):
            await queue.marker(name=f"step {step}")
    counts = {name: each.count for name, each in profile.stats.items()}
    assert counts == {"step 0": 1, "step 1": 1, "(other names)": 8}


async def test_a_profile_keeps_no_argument_or_result_alive(queue):
    with aa.profile() as profile:
        result = await queue.host_task(np.copy, argument := np.ones(3))
        references = [weakref.ref(argument), weakref.ref(result)]
        del argument, result
        gc.collect()
        assert [reference() for reference in references] == [None, None]
    assert profile.stats["copy"].count == 1


async def test_busy_time_counts_overlapping_tasks_once(queue, monkeypatch):
    monkeypatch.setattr(totals, "_MIN_SPANS", 4)
    async with aa.Queue(queue.device) as other:
        x, is_cpu = other.empty(1000), queue.device.kind == "cpu"
        warm_up(queue)
        with aa.profile() as profile:
            # Streams need not run at the same time, so only on the CPU may one wait for the other.
            with busy(queue):
                for _ in range(30 if is_cpu else 0):
                    await other.fill(x, 0.0)
                other.fill(x, 0.0)
            for _ in range(10):
                await aa.all_of([other.fill(x, 0.0), queue.marker()])
    spans = sorted((event.started, event.ended) for event in profile.events)
    union = reached = 0.0
    for start, end in spans:
        union += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    assert profile.busy[str(queue.device)] == pytest.approx(union)
    assert union < sum(end - start for start, end in spans) or not is_cpu
    assert f"{queue.device} was busy for" in profile.table()


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 8))))
def test_summing_old_spans_loses_no_busy_time(spans):
    busy_time = totals.BusyTime()
    for position, (start, length) in enumerate(spans):
        busy_time.compact(horizon=min(start for start, _ in spans[position:]))
        busy_time.spans.append((start, start + length))
    covered = {tick for start, length in spans for tick in range(start, start + length)}
    assert busy_time.seconds() == len(covered)


async def test_the_trace_has_a_track_for_each_queue_and_arrows_between_them(device, tmp_path):
    async with aa.Queue(device, name="one") as one, aa.Queue(device, name="two") as two:
        with aa.profile() as profile:
            with held(one):
                first = one.marker(name="first")
                two.marker(name="through a join", after=aa.all_of([first]))
            await two.drain()
            await two.marker(name="after the end", after=first)
    entries = saved(profile, tmp_path)

    tracks = {e["tid"]: e["args"]["name"] for e in entries if e["name"] == "thread_name"}
    slices = {entry["name"]: entry for entry in of_phase(entries, "X")}
    assert tracks[slices["first"]["tid"]] == "queue 'one'"
    assert tracks[slices["after the end"]["tid"]] == "queue 'two'"

    def slice_at(end):
        here = (s for s in slices.values() if (s["tid"], s["ts"]) == (end["tid"], end["ts"]))
        return next(here)["name"]

    starts = {entry["id"]: entry for entry in of_phase(entries, "s")}
    arrows = {(slice_at(starts[end["id"]]), slice_at(end)) for end in of_phase(entries, "f")}
    assert arrows == {("first", "through a join"), ("first", "after the end")}


async def test_tasks_that_overlap_on_one_queue_get_rows_of_their_own(queue, tmp_path):
    meeting = threading.Barrier(2)
    with aa.profile() as profile:
        await aa.all_of([queue.host_task(meeting.wait, 60, detached=True) for _ in range(2)])
    assert len({entry["tid"] for entry in of_phase(saved(profile, tmp_path), "X")}) == 2


def test_names_stay_text_in_the_table_the_trace_and_the_plot(tmp_path):
    with aa.Queue("cpu", name="$\\queue$") as queue, aa.profile() as profile:
        for name in AWKWARD_NAMES:
            queue.marker(name=name).wait()

    rows = profile.table().splitlines()[2 : 2 + len(AWKWARD_NAMES)]
    assert {row.split("  ")[0] for row in rows} == set(AWKWARD_NAMES)
    assert [entry["name"] for entry in of_phase(saved(profile, tmp_path), "X")] == AWKWARD_NAMES
    figure = profile.plot(tmp_path / "timeline.png")
    assert {text.get_text() for text in figure.legends[0].get_texts()} == set(AWKWARD_NAMES)
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")


def test_an_empty_profile_can_be_shown_in_every_way(tmp_path):
    with aa.profile() as profile:
        pass
    assert profile.stats == {}
    assert "count" in profile.table()
    assert saved(profile, tmp_path) == []
    assert profile._repr_png_().startswith(b"\x89PNG")
    assert repr(profile).startswith("<Profile: 0 tasks")


def test_a_negative_event_limit_is_refused():
    with pytest.raises(ValueError, match="max_events is -1"), aa.profile(max_events=-1):
        pass
