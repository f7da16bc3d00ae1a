"""The pytest plugin, seen from a user's suite."""

import textwrap

import pytest

import asyncaccel as aa

BACKENDS = len({device.kind for device in aa.devices()})

PRELUDE = """
import asyncio, threading
import numpy as np
import pytest
import asyncaccel as aa

def boom():
    raise ZeroDivisionError("on purpose")
"""

FIXTURES_IN_USE = """
@MARK
async def test_queue(queue, device):
    assert queue.device is device
    assert (await queue.to_host(queue.full(2, 7))).tolist() == [7, 7]

@MARK
@pytest.mark.ranks(3)
async def test_ranks(comm, queue, device, tmp_path):
    assert queue.device is device is comm.device
    everyone = await comm.gather_object((threading.get_ident(), queue.name, tmp_path))
    if comm.rank == 0:
        assert [len(set(column)) for column in zip(*everyone)] == [3, 3, 1]
"""


@pytest.fixture
def run(pytester):
    pytester.makeconftest(
        "from asyncaccel.testing import held\npytest_plugins = ['asyncaccel.testing']"
    )

    def run(source, *options, mode="auto"):
        scope = "asyncio_default_fixture_loop_scope = function" if mode else ""
        pytester.makeini(f"[pytest]\nfilterwarnings = error\n{scope}")
        pytester.makepyfile(PRELUDE + textwrap.dedent(source))
        asyncio = [f"--asyncio-mode={mode}"] if mode else ["-p", "no:asyncio"]
        return pytester.runpytest_subprocess("--strict-markers", *asyncio, *options, timeout=100)

    return run


@pytest.mark.parametrize(
    ("mode", "mark", "loops"),
    [
        ("strict", "pytest.mark.asyncio", 1),
        ("auto", "(lambda test: test)", 1),
        (None, "pytest.mark.anyio", 2),
    ],
    ids=["strict", "auto", "anyio"],
)
def test_fixtures_run_once_for_each_backend(run, mode, mark, loops):
    result = run(FIXTURES_IN_USE.replace("MARK", mark), mode=mode)
    result.assert_outcomes(passed=2 * BACKENDS * loops)


def test_a_failure_left_unseen_fails_its_own_test_only(run):
    result = run(
        """
        async def test_on_the_fixture(queue):
            queue.host_task(boom)

        async def test_on_a_queue_left_open():
            aa.Queue("cpu").host_task(boom)

        async def test_seen(queue):
            with pytest.raises(ZeroDivisionError):
                await queue.host_task(boom)

        @pytest.mark.allow_unseen_failures
        def test_allowed():
            aa.Queue("cpu").host_task(boom)
        """,
        *("-k", "not cuda"),
    )
    result.assert_outcomes(passed=4, errors=2)
    result.stdout.fnmatch_lines(
        [
            "*teardown of test_on_the_fixture*",
            "E *ZeroDivisionError: on purpose",
            "*teardown of test_on_a_queue_left_open*",
            "E *nothing in the test awaited this failure",
        ]
    )


def test_ranks_that_fail_or_are_stuck_fail_the_test_and_the_run_goes_on(run):
    result = run(
        """
        @pytest.mark.ranks(2)
        async def test_failing(comm, queue):
            assert comm.rank == 0
            await comm.recv(np.empty(1), 1, queue=queue)

        @pytest.mark.ranks(2)
        def test_failing_beside_a_blocked_rank(comm):
            comm.barrier().wait() if comm.rank else pytest.fail("by hand")

        @pytest.mark.ranks(2)
        async def test_deadlocked(comm):
            await comm.recv(np.empty(1), 1 - comm.rank, tag=7)

        @pytest.mark.ranks(2)
        async def test_unseen(comm, queue):
            queue.host_task(boom if comm.rank else int)

        def test_stuck_at_teardown(queue):
            queue.host_task(threading.Event().wait, name="never")

        @pytest.mark.ranks(2)
        async def test_skipping(comm):
            pytest.skip() if comm.rank else await comm.barrier()

        @pytest.mark.ranks(1, 4)
        async def test_afterwards(comm, asyncaccel_ranks):
            assert await comm.allreduce(1) == asyncaccel_ranks
        """,
        *("-k", "not cuda", "-o", "asyncaccel_timeout=1"),
    )
    result.assert_outcomes(failed=4, errors=1, skipped=1, passed=3)
    for expected in (
        "*on rank 1 of 2*",
        "*Failed: by hand*",
        "*the ranks are stuck*",
        "*rank 1, tag 7*",
        "*ZeroDivisionError: on purpose*",
        "*never: running on the host*",
    ):
        result.stdout.fnmatch_lines([expected])


def test_a_suite_may_choose_its_devices_and_is_told_of_misuse(run):
    result = run(
        """
        @pytest.mark.parametrize("device", ["cpu"], indirect=True)
        def test_chosen(queue):
            assert queue.device.kind == "cpu"

        class TestOverridden:
            @pytest.fixture(params=["cpu"])
            def device(self, request):
                return aa.device(request.param)

            def test_it(self, queue):
                assert queue.device.kind == "cpu"

        def test_unmarked(comm):
            pass

        class TestNoCount:
            @pytest.mark.ranks
            def test_it(self):
                pass
        """,
        "--continue-on-collection-errors",
    )
    result.assert_outcomes(passed=2, errors=2)
    result.stdout.fnmatch_lines_random(["*`comm` fixture needs a marker*", "*takes counts of 1*"])


def test_a_wider_fixture_takes_the_device_and_the_timeout_is_a_number(run, pytester):
    pytester.makepyprojecttoml("[tool.pytest]\nasyncaccel_timeout = 5")
    source = """
        @pytest.fixture(scope="module")
        def weights(device):
            return device

        def test_it(weights, queue, pytestconfig):
            assert weights is queue.device
            assert pytestconfig.getini("asyncaccel_timeout") == 5
    """
    run(source, "-c", "pyproject.toml", mode=None).assert_outcomes(passed=BACKENDS)
