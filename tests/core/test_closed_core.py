"""Nothing outside the core can change a task, or keep the graph from going on."""

import ast
import re

import pytest
from support import ROOT, Boom, eventually, run_script

import asyncaccel as aa
from asyncaccel._task import Observer, graph

PACKAGE = ROOT / "asyncaccel"


def test_a_task_shows_python_no_state(queue):
    task = queue.marker()
    assert {name for name in dir(task) if re.match(r"_[^_]", name)} <= {"_await", "_is_protocol"}
    for owner in (task, graph.info(task)):
        for name in (*dir(owner), "_anything"):
            if not name.startswith("__"):
                with pytest.raises(AttributeError):
                    setattr(owner, name, None)
    with pytest.raises(TypeError, match="cannot be made directly"):
        aa.Task()


def test_the_compiled_core_imports_nothing_of_the_layers_above():
    """The import linter reads only Python."""
    sources = [path.read_text() for end in ("pyx", "pxi") for path in PACKAGE.glob(f"_n*/*.{end}")]
    assert set(re.findall(r"from \.\.(\w+)", "".join(sources))) == {"_errors"}


def test_the_stub_declares_only_what_the_core_has():
    from asyncaccel import _native

    body = ast.parse((PACKAGE / "_native/_core.pyi").read_text()).body
    classes = [node for node in body if isinstance(node, ast.ClassDef)]
    assert [n.name for n in body if hasattr(n, "name") and not hasattr(_native, n.name)] == []
    methods = [(c.name, n.name) for c in classes for n in c.body if hasattr(n, "name")]
    missing = [pair for pair in methods if not hasattr(getattr(_native, pair[0]), pair[1])]
    assert missing == [("Executor", "close")]  # each subclass has its own


@pytest.mark.parametrize("hook", ["proposing", "submitted", "settling"])
def test_an_observer_that_raises_leaves_the_queue_whole(queue, hook, caplog):
    def fail(*args):
        raise Boom

    x, observer = queue.zeros(1), Observer()
    queue.drain().wait()
    setattr(observer, hook, fail)
    graph.observers.append(observer)
    try:
        if hook == "proposing":
            with pytest.raises(Boom):
                queue.fill(x, 1)
        else:
            queue.fill(x, 1).wait()
    finally:
        graph.observers.remove(observer)
    assert queue.to_host(x).wait().tolist() == [hook != "proposing"]
    eventually(lambda: hook == "proposing" or "misses a task" in caplog.text)


def test_a_name_that_cannot_be_hashed_is_refused_at_the_call(queue):
    with aa.profile():
        for call in (queue.marker, queue.drain, lambda name: aa.all_of([], name=name)):
            with pytest.raises(TypeError, match="name= takes a str"):
                call(name=[0, 1])
        queue.drain().wait()


def test_a_queue_refuses_a_priority_for_one_call(queue):
    with pytest.raises(TypeError, match="needs a Scheduler"):
        queue.marker(priority=1)


def test_signal_handlers_are_pythons_own_again_once_all_is_idle():
    program = """
        import ctypes, signal

        def handler():
            action = (ctypes.c_void_p * 32)()
            ctypes.CDLL(None).sigaction(signal.SIGWINCH, None, action)
            return action[0]

        signal.signal(signal.SIGWINCH, print)
        pythons, go = handler(), threading.Event()
        aa.Queue().host_task(go.wait)
        print(handler() == pythons)
        go.set()
        eventually(lambda: handler() == pythons)
    """
    assert run_script(program) == "False\n"


def test_the_version_is_that_of_the_changelogs_first_entry():
    assert re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0] == aa.__version__
