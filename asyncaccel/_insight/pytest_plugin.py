"""The fixtures and markers that `asyncaccel.testing` loads."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from time import monotonic
from typing import Any, NoReturn, cast

import pytest

from .._backend import Device, devices
from .._backend import device as find_device
from .._comm import Comm, run
from .._errors import DeviceError, Error
from .._queue import Queue
from .._task import Task, graph, process
from .._task.failure import Report, add_note, watch_failures
from .._task.graph import progress
from .._task.waiting import block_on
from .pending import pending
from .watchdog import Watchdog

#: How long a teardown waits for work whose outcome no longer decides anything by itself.
_GRACE_SECONDS = 1.0

_body = pytest.StashKey[Callable[..., Any]]()
_raised = pytest.StashKey[BaseException]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "asyncaccel_timeout",
        "seconds after which a queue's teardown, or a test's ranks, count as stuck",
        type="float",
        default=60.0,
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in (
        "ranks(*counts): run the test on that many threads, each with its `comm` and `queue`",
        "allow_unseen_failures: the test may leave a task's failure unseen, to be logged",
    ):
        config.addinivalue_line("markers", marker)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    test = metafunc.definition
    if "asyncaccel_backend" in metafunc.fixturenames and not _is_parametrized(test, "device"):
        kinds = sorted({each.kind for each in devices()})
        metafunc.parametrize("asyncaccel_backend", kinds, indirect=True)
    if mark := test.get_closest_marker("ranks"):
        if mark.kwargs or not mark.args or not all(type(n) is int and n > 0 for n in mark.args):
            pytest.fail(
                f"{test.nodeid}: the ranks marker takes counts of 1 or more, as in ranks(2) or "
                f"ranks(2, 3), not {mark.args or mark.kwargs}",
                pytrace=False,
            )
        if len(mark.args) > 1:
            metafunc.parametrize("asyncaccel_ranks", mark.args, indirect=True, ids="{}ranks".format)


def _is_parametrized(test: pytest.Item, name: str) -> bool:
    for mark in test.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        if name in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return True
    return False


@pytest.fixture(scope="session")
def asyncaccel_backend(request: pytest.FixtureRequest) -> str | None:
    """The kind of `device`. It is apart from that, so that a suite can override `device`."""
    return getattr(request, "param", None)


@pytest.fixture(autouse=True)
def asyncaccel_ranks(request: pytest.FixtureRequest) -> int | None:
    """How many ranks the test runs on; `None` without the `ranks` marker."""
    mark = request.node.get_closest_marker("ranks")
    return mark and getattr(request, "param", mark.args[0])  # type: ignore[no-any-return]


@pytest.fixture(scope="session")
def device(request: pytest.FixtureRequest, asyncaccel_backend: str | None) -> Device:
    """Each available backend in turn."""
    try:
        return find_device(getattr(request, "param", asyncaccel_backend))
    except DeviceError as error:  # the test has asked for CUDA by name
        pytest.skip(str(error))


@pytest.fixture
def queue(request: pytest.FixtureRequest, device: Device) -> Iterator[Queue]:
    """A queue on `device`. Closing it fails the test if a failure was never seen."""
    queue = Queue(device)
    yield queue
    try:
        if _raised not in request.node.stash:
            _close(queue, _timeout(request.config))
    finally:
        if not queue.idle or _raised in request.node.stash:
            with suppress(TimeoutError, Error):
                block_on(queue._unwind(Error()), _GRACE_SECONDS)
            process.stuck += queue._group.unfinished


def _close(queue: Queue, seconds: float) -> None:
    closing = queue.aclose()
    with suppress(TimeoutError):
        block_on(closing, seconds)
    if not closing.done():
        pytest.fail(f"{queue!r} did not finish within {seconds:g} s; {pending()}", pytrace=False)
    closing.result()


def _timeout(config: pytest.Config) -> float:
    return float(config.getini("asyncaccel_timeout"))


class _EachRanksComm:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a fixture cannot use comm.{name}: fixtures run once, and each rank gets its own "
            "`comm` only in the test's body; call a helper function from there"
        )


@pytest.fixture
def comm(asyncaccel_ranks: int | None) -> Any:
    """This rank's communicator, in a test marked `ranks`."""
    if asyncaccel_ranks is None:
        pytest.fail("the `comm` fixture needs a marker such as @pytest.mark.ranks(2)", False)
    return _EachRanksComm()


@pytest.fixture(autouse=True)
def _asyncaccel_unseen_failures(request: pytest.FixtureRequest) -> Iterator[None]:
    """Fails the test if a task of any queue failed during it, and nothing saw that."""
    is_allowed = request.node.get_closest_marker("allow_unseen_failures")
    earlier = set(pending())
    with nullcontext(Report()) if is_allowed else watch_failures() as report:
        yield
        _let_finish([task for task in pending() if task not in earlier])
    try:
        report.raise_first()
    except BaseException as error:
        add_note(error, "nothing in the test awaited this failure")
        raise
    finally:
        for failure in list(report.unseen):
            failure.log_if_unseen()


def _let_finish(tasks: list[Task[Any]]) -> None:
    """Work on queues that were left open may be about to fail, which belongs to this test."""
    deadline = monotonic() + _GRACE_SECONDS
    with suppress(TimeoutError):
        for task in tasks:
            with suppress(Error):  # it needs a loop that is not running
                block_on(task, max(0.0, deadline - monotonic()))
    progress()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    if isinstance(item, pytest.Function):
        item.stash[_body] = item.obj  # before pytest-asyncio binds it to a loop
    try:
        return (yield)
    except BaseException as error:
        item.stash[_raised] = error
        raise


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    if not pyfuncitem.funcargs.get("asyncaccel_ranks"):
        return (yield)
    # pytest-asyncio or anyio would run the `async def` once, on its own loop. So they are shown a
    # plain function, which they leave alone.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyfuncitem, "obj", partial(_run_ranks, pyfuncitem))
        if chosen := pyfuncitem.funcargs.get("device"):
            patch.setenv("ASYNCACCEL_DEVICE", getattr(chosen, "kind", str(chosen)))
        return (yield)


def _run_ranks(test: pytest.Function, /, **fixtures: Any) -> None:
    async def call(own: dict[str, Any]) -> None:
        arguments = {name: own.get(name, value) for name, value in fixtures.items()}
        if inspect.isawaitable(outcome := test.stash[_body](**arguments)):
            await outcome

    async def main(comm: Comm) -> None:
        own: dict[str, Any] = {"comm": comm}
        if "device" in test.funcargs:
            own["device"] = comm.device
        if "queue" not in fixtures:
            return await call(own)
        async with Queue(comm.device) as own["queue"]:
            return await call(own)

    def release(report: str) -> None:
        stalls.append(report)
        stuck = [task for group in graph.busy if not group.internal for task in group.unfinished]
        graph.withdraw([task for task in stuck if task not in earlier], report, abandon=True)

    stalls: list[str] = []
    earlier = set(pending())
    watchdog = Watchdog(_timeout(test.config), release)
    watchdog.start()
    try:
        run(main, ranks_per_process=cast(int, test.funcargs["asyncaccel_ranks"]))
    except Error:
        if not stalls:
            raise
    finally:
        watchdog.stop()
    if stalls:
        pytest.fail(f"the ranks are stuck: {stalls[0]}", pytrace=False)
