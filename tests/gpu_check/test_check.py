"""The GPU check outlives whatever it runs, and says what became of each test."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from support import ROOT, eventually

sys.path.append(str(ROOT))
from tests.gpu_check import __main__ as check
from tests.gpu_check import report
from tests.gpu_check.running import Part, Result, run_command, run_tests

#: Nothing but SIGKILL ends this, as with a process that is stuck in the driver.
HANG = "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); time.sleep(600)"
MACHINE = {
    "is_simulated": False,
    "gpus": [{"name": "A card", "bytes": 2**34, "capability": "9.0", "is_exclusive": False}],
    "versions": {"Python": "3.11"},
}


@pytest.fixture
def run_files(tmp_path, monkeypatch):
    """Runs a test file of each source, and gives the results by the name of the test or file."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # they take a second to import
    monkeypatch.setenv("PYTEST_ADDOPTS", f"-p pytest_timeout --rootdir={tmp_path}")

    def run(*sources, seconds=100, **options):
        names, part = [str(tmp_path / f"test_{k}.py") for k in range(len(sources))], Part("Tests")
        for name, source in zip(names, sources, strict=True):
            Path(name).write_text("import os, pytest, signal, time\n" + textwrap.dedent(source))
        run_tests(part, names, time.monotonic() + seconds, **options)
        return {Path(name).name.split("::")[-1]: each for name, each in part.results.items()}

    return run


def outcomes(results):
    return {name: result.outcome for name, result in results.items()}


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_a_fault_a_crash_or_a_hang_hides_no_other_result(run_files):
    source = f"""
        def test_fault(): os.environ["IS_SPOILT"] = "1"; assert 2 + 2 == 5
        def test_after_the_fault(): assert "IS_SPOILT" not in os.environ
        def test_crash(): os.abort()
        def test_exit(): os._exit(0)
        def test_hang(): {HANG}
        def test_skip(): pytest.skip("needs two GPUs")
        @pytest.mark.xfail
        def test_kinder(): assert 600 == 201
        @pytest.mark.parametrize("device", ["cpu", "cuda"])
        def test_last(device): assert device == "cuda"
    """
    results = run_files(source, "import no_such_module", "os.abort()", workers=2, patience=3)
    assert outcomes(results) == {
        "test_fault": "failed",
        "test_after_the_fault": "passed",
        "test_crash": "crashed",
        "test_exit": "crashed",
        "test_hang": "hung",
        "test_skip": "skipped",
        "test_kinder": "differs",
        "test_last[cuda]": "passed",
        "test_1.py": "failed",
        "test_2.py": "crashed",
    }
    assert "in test_hang" in results["test_hang"].detail
    assert "600 == 201" in results["test_kinder"].detail


def test_a_crash_at_exit_is_a_failure_of_the_file(run_files):
    results = run_files("import atexit; atexit.register(os.abort)\ndef test_it(): assert os.sep")
    assert outcomes(results) == {"test_it": "passed", "test_0.py": "crashed"}


def test_files_that_the_budget_leaves_out_are_named(run_files):
    assert outcomes(run_files("", "", seconds=0)) == {"test_0.py": "cut", "test_1.py": "cut"}


def test_a_command_that_hangs_is_killed_with_its_children():
    source = f"import os, signal, time; os.fork(); os.write(1, b'%d ' % os.getpid()); {HANG}"
    result = run_command([sys.executable, "-S", "-c", source], time.monotonic() + 2)
    pids = result.detail.splitlines()[0].split()
    assert (result.outcome, len(pids)) == ("hung", 2)
    eventually(lambda: all(map(is_gone, pids)))


def test_the_report_is_written_and_the_status_set_when_parts_fail(tmp_path, monkeypatch):
    """The machine and the parts are made up; the deadlines and the report are the check's own."""
    scripts = {
        "tests.gpu_check.machine": f"import json; print(json.dumps({MACHINE}))",
        "asyncaccel": f"import signal, time; {HANG}",
        "examples/cg.py": "import os; os.abort()",
    }
    benchmark = "import os; print('CUDA: axpy | C | 3 µs | 2 µs | 1.5x | '); os.abort()"

    def run_instead(command, deadline, variables=None):
        script = scripts.get(command[-1], benchmark)
        limit = time.monotonic() + 0.2 if command[-1] == "asyncaccel" else deadline
        return run_command([sys.executable, "-S", "-c", script], limit)

    def run_some(part, names, *_):
        part.results |= {"a.py::test_a": Result("passed"), "a.py::test_b": Result("cut", "running")}

    monkeypatch.setattr(check, "run_command", run_instead)
    monkeypatch.setattr(check, "run_tests", run_some)
    monkeypatch.setattr(check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["check", f"--report={tmp_path / 'report.md'}"])
    assert check.main() == 1
    text = " ".join((tmp_path / "report.md").read_text().split())
    for expected in (
        "| Smoke test | FAILED | 1 hung, 1 crashed |",
        "| CUDA tests | passed as far as it ran | 1 passed, 1 cut |",
        "| CUDA: axpy | C | 3 µs |",
        "| test_b |",
        "A card, 16 GiB",
    ):
        assert expected in text

    simulated = MACHINE | {"is_simulated": True}
    scripts["tests.gpu_check.machine"] = f"import json; print(json.dumps({simulated}))"
    assert check.main() == 1
    text = (tmp_path / "report.md").read_text()
    assert "simulated driver, not on a GPU" in text and "CUDA: axpy" in text and "µs" not in text


def test_a_part_that_checked_nothing_has_failed():
    part = Part("Tests", {"a": Result("skipped"), "b": Result("cut")}, seconds=1)
    assert report.verdict(part) == "FAILED to check anything"


def test_without_a_gpu_it_says_so(tmp_path):
    command = [sys.executable, "-m", "tests.gpu_check", "--report", tmp_path / "report.md"]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 2
    assert "There is no GPU" in done.stderr
    assert "There is no GPU" in (tmp_path / "report.md").read_text()
