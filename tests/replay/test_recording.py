"""What a recording takes, keeps and refuses."""

import asyncio
import gc
import re
import weakref

import numpy as np
import pytest
from support import Boom, add, boom, busy, run_script, shift_in

import asyncaccel as aa
from asyncaccel.testing import held


@aa.kernel
def value_at(i, x):
    return x[i]


def values(queue, array):
    return queue.to_host(array).wait().tolist()


def test_recorded_work_runs_only_when_replayed(either):
    x, calls = either.zeros(2), []
    either.launch(add, 2, x, 1.0).wait()  # so that the next launch could take the short cut
    with either.record() as graph:
        either.launch(add, 2, x, 1.0)
        either.host_task(calls.append, None)
    assert (values(either, x), calls) == ([1, 1], [])
    assert either.replay(graph, times=3).wait() is None
    assert (values(either, x), len(calls)) == ([4, 4], 3)


def test_scalars_are_read_at_the_recording_and_arrays_at_the_replay(queue):
    x, y, digit = queue.zeros(1), queue.zeros(1), np.array(1.0)
    with queue.record() as graph:
        queue.fill(y, digit)
        queue.launch(shift_in, 1, x, int(digit))
    digit[...] = 2
    queue.fill(x, 7)
    queue.replay(graph, times=2)
    assert (values(queue, x), values(queue, y)) == ([711], [1])


def test_other_queues_run_during_a_recording(queue):
    x = queue.zeros(1)
    ready = queue.marker()
    with queue.record(), aa.Queue(queue.device) as other:
        other.launch(add, 1, x, 1.0, after=ready)
        assert values(other, x) == [1]


@pytest.mark.parametrize(
    "call",
    [
        lambda queue, x: queue.empty(1),
        lambda queue, x: queue.zeros(1),
        lambda queue, x: queue.full(1, 2.0),
        lambda queue, x: queue.zeros_like(x),
        lambda queue, x: queue.to_device([1.0]),
        lambda queue, x: queue.to_host(x),
        lambda queue, x: queue.launch_reduce(value_at, 1, x),
        lambda queue, x: queue.record().__enter__(),
        lambda queue, x: held(queue).__enter__(),
    ],
)
def test_what_cannot_be_replayed_is_refused_and_leaves_the_recording_usable(either, call):
    x = either.zeros(1)
    with either.record() as graph:
        with pytest.raises(aa.Error, match="is recording"):
            call(either, x)
        either.launch(add, 1, x, 1.0)
    either.replay(graph)
    assert values(either, x) == [1]


async def test_a_recorded_task_cannot_be_waited_for(queue):
    with queue.record():
        task = queue.marker()
        with pytest.raises(aa.Error, match="was recorded"):
            await task
    for use in (
        task.wait,
        task.done,
        task.result,
        task.as_future,
        lambda: aa.all_of([task]),
        lambda: queue.marker(after=task),
        lambda: queue.marker(after=[task]),
        lambda: queue.host_task(print, task),
    ):
        with pytest.raises(aa.Error, match=r"test_recording\.py.*was recorded"):
            use()
    with queue.record(), pytest.raises(aa.Error, match="same recording"):
        queue.marker(after=task)
    assert not task.cancel()


def test_an_exception_in_the_block_discards_the_graph(queue):
    x = queue.zeros(1)
    with pytest.raises(Boom), queue.record() as graph:  # noqa: PT012
        queue.launch(add, 1, x, 1.0)
        boom()
    with pytest.raises(aa.ClosedError):
        queue.replay(graph)
    queue.launch(add, 1, x, 2.0)
    assert values(queue, x) == [2]


def test_mistakes_in_a_replay_raise_at_the_call(queue):
    with queue.record() as graph, pytest.raises(aa.Error, match="still being recorded"):
        queue.replay(graph)
    with pytest.raises(ValueError, match="not -1"):
        queue.replay(graph, times=-1)
    with pytest.raises(TypeError, match=r"not 1\.5"):
        queue.replay(graph, times=1.5)
    with pytest.raises(TypeError, match="record"):
        queue.replay("graph")
    for other in set(aa.devices()) - {queue.device}:
        with aa.Queue(other) as elsewhere, pytest.raises(TypeError, match="recorded on"):
            elsewhere.replay(graph)
    graph.close()
    graph.close()
    with pytest.raises(aa.ClosedError):
        queue.replay(graph)


def test_a_task_from_outside_the_recording_holds_back_the_replays(queue):
    seen = []
    with aa.Queue(queue.device) as other:
        with held(other):
            outside = other.host_task(lambda: 7)
            with queue.record() as graph:
                queue.host_task(seen.append, outside)
            replay = queue.replay(graph, times=2)
            assert not replay.done()
        replay.wait()
    assert seen == [7, 7]


@pytest.mark.parametrize("with_host_task", [False, True])
@pytest.mark.parametrize("let_go", ["close", "drop"])
def test_a_graph_keeps_its_arrays_until_it_is_closed_and_its_replays_have_ended(
    either, with_host_task, let_go
):
    x, kept = either.zeros(1), Boom()
    references = [weakref.ref(x), weakref.ref(kept)]
    with either.record() as graph:
        recorded = either.launch(add, 1, x, 1.0, keep=kept)
        if with_host_task:
            either.host_task(id, x)
    del x, kept
    either.replay(graph).wait()
    gc.disable()
    try:
        with held(either):
            replay = either.replay(graph, times=3)
            if let_go == "close":
                graph.close()
            else:
                del graph
            assert all(reference() is not None for reference in references)
        replay.wait()
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert recorded.name == "add"


def test_a_graph_outlives_its_queue_and_its_event_loop(device):
    loops = []

    async def note_loop():
        loops.append(asyncio.get_running_loop())

    async def record():
        async with aa.Queue(device) as queue:
            x = queue.zeros(1)
            with queue.record() as graph:
                queue.launch(add, 1, x, 1.0)
                queue.host_task(note_loop)
        return graph, x

    async def replay(graph, x):
        async with aa.Scheduler(device) as scheduler:
            await scheduler.replay(graph, times=2)
            assert loops == [asyncio.get_running_loop()] * 2
            assert await scheduler.to_host(x) == 2

    asyncio.run(replay(*asyncio.run(record())))


def test_a_replay_can_be_recorded(either):
    x = either.zeros(1)
    with either.record() as inner:
        either.launch(shift_in, 1, x, 2)
        either.launch(shift_in, 1, x, 3)
    with either.record() as outer:
        either.launch(shift_in, 1, x, 1)
        either.replay(inner, times=2)
        either.launch(shift_in, 1, x, 4)
        with pytest.raises(ValueError, match="2,000,000 tasks"):
            either.replay(inner, times=10**6)
    inner.close()
    either.replay(outer, times=2)
    assert values(either, x) == [123234123234]


@pytest.mark.parametrize("times", [0, 3])
def test_a_replay_of_nothing_still_keeps_its_place(queue, times):
    with queue.record() as graph:
        if not times:
            queue.host_task(boom)
    queue.replay(graph, times).wait()
    with busy(queue):
        replay = queue.replay(graph, times)
        assert not replay.done()
    replay.wait()


def test_dot_shows_the_tasks_and_their_dependencies(device):
    with aa.Scheduler(device) as scheduler:
        x, y = scheduler.zeros(1), scheduler.zeros(1)
        with scheduler.record(name="step") as graph:
            scheduler.launch(add, 1, x, 1.0)
            scheduler.fill(y, 1, name="reset")
            scheduler.memcpy(x, y)
    dot = graph.to_dot()
    assert dot.startswith("digraph")
    assert re.findall(r'label="(\w+)"', dot) == ["step", "add", "reset", "memcpy"]
    assert re.findall(r"n\d -> n\d", dot) == ["n0 -> n2", "n1 -> n2"]


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ('a"]; evil -> n0; b[label="', r"a\"]; evil -> n0; b[label=\""),
        ("ends in \\", r"ends in \\"),
        (r"\N and &lt;b>", r"\\N and &amp;lt;b>"),
        ("two\nlines\0", r"two\nlines\\x00"),
    ],
)
def test_names_stay_text_in_dot(queue, name, label):
    with queue.record(name=name) as graph:
        queue.marker(name=name)
    dot, quoted = graph.to_dot(), r'"((?:[^"\\]|\\.)*)"'
    assert re.findall(quoted, dot) == [label, label]
    assert re.sub(quoted, "", dot) == "digraph {\n  label=;\n  n0 [label=, shape=box];\n}\n"


def test_the_race_checker_looks_inside_a_recording_and_at_its_replays(queue):
    x = queue.device.mapped(1)
    with aa.check_races(), aa.Queue(queue.device) as other:
        with queue.record() as graph:
            detached = queue.host_task(x.fill, 0, keep=x, detached=True)
            writer = queue.host_task(id, x, detached=True, after=detached)
            with pytest.raises(aa.RaceError):
                queue.launch(add, 1, x, 1.0)
            queue.launch(add, 1, x, 1.0, after=writer)
            queue.host_task(lambda: other.launch(add, 1, x, 1.0).wait())
        replay = queue.replay(graph, times=3)
        with aa.Queue(queue.device) as third, pytest.raises(aa.RaceError):
            third.fill(x, 5)
        replay.wait()
    assert x[0] == 2


def test_a_forked_child_is_refused_its_parents_graph():
    source = """
        import warnings
        warnings.simplefilter("ignore")
        with aa.Queue() as queue, queue.record() as graph:
            queue.marker()
        if os.fork() == 0:
            try:
                aa.Queue().replay(graph)
            except aa.Error as error:
                print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_script(source) == "True\n"


def test_a_recorded_coroutine_runs_on_trio(queue):
    trio = pytest.importorskip("trio")
    passes = []

    async def note():
        await trio.lowlevel.checkpoint()
        passes.append(None)

    async def main():
        with queue.record() as graph:
            queue.host_task(note)
        await queue.replay(graph, times=3)

    trio.run(main)
    assert len(passes) == 3


def test_a_profile_lists_a_replay_and_its_functions(queue):
    x = queue.zeros(1)
    with queue.record(name="step") as graph:
        queue.launch(add, 1, x, 1.0)
        queue.host_task(int)
    queue.drain().wait()
    with aa.profile() as profile:
        queue.replay(graph, times=3).wait()
    counts = {name: each.count for name, each in profile.stats.items()}
    assert counts == {"step": 1, "int": 3, "replayed add": 3}
