"""However a function gets at an array, a Scheduler orders it as if that were an argument."""

import asyncio
import collections
import ctypes
import dataclasses
import functools
import logging
import queue
import threading
import types
import weakref

import numpy as np
import pytest
from support import add, eventually

import asyncaccel as aa
from asyncaccel._array.search import SEARCH_LIMIT
from asyncaccel._task import graph
from asyncaccel.testing import held

#: Tests put their array here.
shared = None


@dataclasses.dataclass
class State:
    u: object

    def total(self):
        return self.u.sum()

    __call__ = total

    def total_of_global(self):
        return self.helper

    @property
    def helper(self):
        return total_of_global()


@dataclasses.dataclass(slots=True)
class Slots:
    u: object


class Config(dict):
    __getattr__ = dict.__getitem__


class Indexed:
    def __getitem__(self, index):
        return shared.sum()


def with_attribute(u):
    array = np.zeros(1).view(type("Labelled", (np.ndarray,), {}))
    array.u = u
    return array


def giving(u):
    with aa.Queue("cpu") as other:
        return other.host_task(lambda: u)


def total_of_global():
    return shared.sum()


def in_objects(u):
    objects = np.empty(1, object)
    objects[0] = u
    return objects


def nested(u):
    return functools.reduce(lambda inner, _: [inner], range(20), u)


ROUTES = {
    "closure": lambda u: (lambda: u.sum(),),
    "default": lambda u: (lambda x=u: x.sum(),),
    "keyword default": lambda u: (lambda *, x=u: x.sum(),),
    "dict": lambda u: (lambda fields: fields["u"].sum(), {"u": u}),
    "attribute dict": lambda u: (lambda config: config.u.sum(), Config(u=u)),
    "attribute": lambda u: (State.total, State(u)),
    "slot": lambda u: (State.total, Slots(u)),
    "namespace": lambda u: (State.total, types.SimpleNamespace(u=u)),
    "method": lambda u: (State(u).total,),
    "method of the array": lambda u: (u.sum,),
    "callable": lambda u: (State(u),),
    "partial": lambda u: (functools.partial(np.sum, a=u),),
    "deque": lambda u: (lambda d: d[0].sum(), collections.deque([u])),
    "iterator": lambda u: (lambda items: next(items).sum(), iter([u])),
    "generator": lambda u: (lambda items: next(items).sum(), (x for x in [u])),
    "weak reference": lambda u: (lambda r: r().sum(), weakref.ref(u)),
    "array of objects": lambda u: (lambda objects: objects[0].sum(), in_objects(u)),
    "deep list": lambda u: (np.sum, nested(u)),
    "memoryview": lambda u: (sum, memoryview(u)),
    "global": lambda u: (total_of_global,),
    "global of a helper": lambda u: (lambda: total_of_global(),),
    "global of a cached helper": lambda u: (functools.cache(total_of_global),),
    "global of a property": lambda u: (State(None).total_of_global,),
    "global of a special method": lambda u: (lambda each: each[0], Indexed()),
    "attribute of a subclass": lambda u: (State.total, with_attribute(u)),
    "flat iterator": lambda u: (sum, u.flat),
    "pointer": lambda u: (lambda p: sum(p[:4]), u.ctypes.data_as(ctypes.POINTER(ctypes.c_double))),
    "task in a list": lambda u: (lambda tasks: tasks[0].result().sum(), [giving(u)]),
    "past the limit": lambda u: (lambda d: d[0].sum(), dict.fromkeys(range(SEARCH_LIMIT + 1), u)),
}


def follows(task, earlier):
    with graph.lock:
        return earlier in graph.ancestors(task)


@pytest.mark.parametrize("route", ROUTES)
def test_a_function_keeps_its_place_however_it_reaches_an_array(scheduler, route, monkeypatch):
    u = np.zeros(4)
    monkeypatch.setitem(globals(), "shared", u)
    with held(scheduler):
        before = scheduler.fill(u, 1)
        function = scheduler.host_task(*ROUTES[route](u))
        after = scheduler.fill(u[1:2], 2)
        assert follows(function, before)
        assert follows(after, function)
    assert function.wait() == 4


def test_library_calls_and_replays_reach_device_arrays(scheduler):
    x = scheduler.zeros(4)
    with scheduler.record() as doubling:
        scheduler.call(lambda: x.__imul__(2))
    with held(scheduler):
        first = scheduler.launch(add, 4, x, 1.0)
        replay = scheduler.replay(doubling, times=2)
        last = scheduler.call(State(x).total)
        assert follows(replay, first)
        assert follows(last, replay)
    assert last.wait() == 16


def test_independent_functions_run_side_by_side(scheduler):
    matrix, table = np.zeros((2, 4)), np.ones(4)
    table.flags.writeable = False
    mailbox, barrier = queue.Queue(), threading.Barrier(2, timeout=60)
    mailbox.put(matrix)
    holder = type("Holder", (), {"matrix": matrix})
    common = [table, mailbox, asyncio.Queue(), holder, np, logging.getLogger(), scheduler, add]
    count = scheduler.host_task(int, "2")

    def worker(row):
        return lambda count: (barrier.wait(), row.fill(count), len(common))

    for row in matrix:
        scheduler.host_task(worker(row), count)
    scheduler.drain().wait()
    assert (matrix == 2).all()


def test_an_attribute_is_not_taken_for_the_global_of_its_name(scheduler, monkeypatch):
    monkeypatch.setitem(globals(), "shared", np.zeros(1))
    with held(scheduler):
        writer = scheduler.fill(shared, 1)
        task = scheduler.host_task(lambda each: each.shared, types.SimpleNamespace(shared=1))
        assert not follows(task, writer)


def test_a_declaration_overrides_what_a_function_could_reach(scheduler):
    u = np.zeros(4)
    with held(scheduler):
        first, second = (scheduler.host_task(lambda _: u.sum(), aa.read(u)) for _ in range(2))
        assert not follows(second, first)


def test_without_inference_a_search_past_its_limit_orders_nothing(device):
    with aa.Scheduler(device, infer=False) as scheduler, held(scheduler):
        first = scheduler.host_task(int)
        second = scheduler.host_task(len, dict.fromkeys(range(SEARCH_LIMIT + 1)))
        assert not follows(second, first)
        assert not follows(scheduler.host_task(int), second)


@pytest.mark.parametrize("is_there", [False, True])
def test_an_array_that_is_a_tasks_result_orders_its_users(scheduler, is_there):
    gate = threading.Event()
    with aa.Queue("cpu") as other:
        made = other.host_task(lambda: (gate.wait(), np.zeros(2))[1])
        if is_there:
            gate.set()
            made.wait()
        with held(scheduler):
            writer = scheduler.host_task(lambda u: u.fill(1), made)
            reader = scheduler.host_task(np.sum, made)
            gate.set()
            last = scheduler.fill(made.wait(), 5)
            assert follows(reader, writer)
            assert follows(last, reader)
    assert reader.wait() == 2


def test_a_buffer_that_a_task_gives_back_is_not_reused_early(scheduler):
    x, buffer = scheduler.zeros(2), np.zeros(2)
    with held(scheduler):
        reader = scheduler.host_task(np.sum, scheduler.to_host(x, out=buffer))
        assert follows(scheduler.fill(buffer, 1), reader)
    assert reader.wait() == 0


def test_the_race_checker_needs_one_task_to_be_given_the_array():
    state = State(np.zeros(4))
    with aa.Queue("cpu") as a, aa.Queue("cpu") as b, aa.check_races():
        a.host_task(state.total)
        b.host_task(*ROUTES["past the limit"](state.u))
        b.host_task(state.total)
        with aa.Queue("cpu") as c, pytest.raises(aa.RaceError, match="'total'"):
            c.fill(state.u, 1)


def rebinding(kind):
    """A function that replaces an array, its arguments, and what gives the present array."""
    u = np.zeros(2)
    state, fields, items = State(u), {"u": u}, [u]

    def attribute():
        state.u = state.u + 1

    def item(holder, key):
        holder[key] = holder[key] + 1

    def cell():
        nonlocal u
        u = u + 1

    def in_module():
        global shared
        shared = shared + 1

    return {
        "attribute": ((attribute,), lambda: state.u),
        "dict": ((item, fields, "u"), lambda: fields["u"]),
        "list": ((item, items, 0), lambda: items[0]),
        "inner list": ((lambda pair: item(*pair), (items, 0)), lambda: items[0]),
        "cell": ((cell,), lambda: u),
        "global": ((in_module,), lambda: shared),
    }[kind]


@pytest.mark.parametrize("kind", ["attribute", "dict", "list", "inner list", "cell", "global"])
def test_functions_keep_their_order_when_they_replace_an_array(scheduler, kind, monkeypatch):
    monkeypatch.setitem(globals(), "shared", np.zeros(2))
    call, present = rebinding(kind)
    gate = threading.Event()
    with aa.Queue("cpu") as other:
        try:
            with held(scheduler):
                first = scheduler.host_task(*call)
                second = scheduler.host_task(*call, after=other.host_task(gate.wait))
            first.wait()
            assert follows(scheduler.fill(present(), 5), second)
            third = scheduler.host_task(*call)
            assert follows(third, second)
        finally:
            gate.set()
    third.wait()
    assert present().tolist() == [3, 3]


class Loader:
    def __init__(self):
        self.buffer, self.files = np.zeros(2), ["name"] * 2 * SEARCH_LIMIT

    def read(self):
        self.buffer[:] = 7 if self.files else 0

    def read_field(self, name):
        getattr(self, name)[:] = 7

    def __setitem__(self, index, value):
        self.buffer[index] = value


def set_all(target):
    target[:] = 7


@pytest.mark.parametrize("kind", [aa.Queue, aa.Scheduler])
def test_to_device_waits_for_a_function_however_that_writes_its_array(device, kind):
    a, b, c, d = loaders = [Loader() for _ in range(4)]
    calls = [(a.read,), (b.read_field, "buffer"), (set_all, c), (set_all, giving(d.buffer))]
    with kind(device) as work:
        for loader, call in zip(loaders, calls, strict=True):
            with held(work):
                work.host_task(*call)
                x = work.to_device(loader.buffer)
            assert work.to_host(x).wait().tolist() == [7, 7]


class ForeignView:
    """Like a slice of a tensor, it does not say whose memory it has."""

    def __init__(self, buffer):
        self.__array_interface__ = np.frombuffer(buffer).__array_interface__


@pytest.mark.parametrize("withdrawn", [1, 3])
@pytest.mark.parametrize("view", [lambda b: b, memoryview, np.frombuffer, ForeignView])
def test_withdrawn_tasks_on_a_passing_view_let_nothing_overtake(scheduler, view, withdrawn):
    buffer, gate = bytearray(8), threading.Event()
    try:
        running = scheduler.host_task(lambda _: gate.wait(), view(buffer))
        for task in [scheduler.host_task(id, view(buffer)) for _ in range(withdrawn)][::-1]:
            assert task.cancel()
        assert follows(scheduler.host_task(id, view(buffer)), running)
    finally:
        gate.set()


@pytest.mark.parametrize("view", [lambda b: b, memoryview])
def test_a_failure_on_a_buffer_stops_its_later_users(scheduler, view):
    buffer = bytearray(8)
    failed = scheduler.host_task(divmod, view(buffer))
    eventually(failed.done)
    later = scheduler.host_task(len, view(buffer))
    with pytest.raises(aa.DependencyError):
        later.wait()
    assert isinstance(failed.exception(), TypeError)


@pytest.mark.parametrize("view", [lambda b: b, memoryview])
def test_the_race_checker_sees_plain_buffers(view):
    buffer = bytearray(8)
    with aa.Queue("cpu") as a, aa.Queue("cpu") as b, aa.check_races():
        a.host_task(len, view(buffer))
        with pytest.raises(aa.RaceError, match=r"may write the buffer of shape \(8,\)"):
            b.host_task(len, view(buffer))
