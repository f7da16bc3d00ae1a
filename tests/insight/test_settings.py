"""What the environment turns on for an unchanged program."""

import json
import os
import subprocess
import sys
import time
from functools import partial

import pytest
from layouts import mpiexec
from support import script

import asyncaccel as aa
from asyncaccel._insight.trace import SharedTrace


def run(source, device="cpu", **settings):
    environment = os.environ | {f"ASYNCACCEL_{k.upper()}": str(v) for k, v in settings.items()}
    command = script(source, device)
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)


def slices(path):
    return [entry for entry in json.loads(path.read_text())["traceEvents"] if entry["ph"] == "X"]


def test_a_whole_program_is_profiled_even_if_it_ends_on_an_exception(device, tmp_path):
    program = """
        queue = aa.Queue()
        queue.marker(name="first")
        queue.host_task(int, name="second").wait()
        boom()
    """
    assert "Boom" in run(program, device, profile=tmp_path / "trace.json").stderr
    assert [entry["name"] for entry in slices(tmp_path / "trace.json")] == ["first", "second"]


def test_processes_share_a_trace_whatever_their_clocks_say(tmp_path, monkeypatch):
    def begin(rank, launcher, clock):
        monkeypatch.setattr(time, "time", lambda: clock)
        event = aa.TaskEvent(launcher, "", "queue", rank, "cpu", 0, 0, 1, 0, None, 0, ())
        return partial(SharedTrace(str(path), rank, launcher).add, [event])

    path = tmp_path / "trace.json"
    begin(0, "earlier job", 5000)()
    SharedTrace(str(path), 9, "idle").add([])
    for save in [begin(0, "node", 1000), begin(1, "ahead", 9000), begin(2, "behind", 0)]:
        save()
    begin(3, "node", 1001)()  # starts only after the others have ended
    assert [entry["pid"] for entry in slices(path)] == [0, 1, 2, 3]
    assert min(entry["ts"] for entry in slices(path)) >= 0
    assert len({entry["tid"] for entry in slices(path)}) == 4


@pytest.mark.parametrize(("word", "is_on"), [("off", False), ("False", False), ("yes", True)])
def test_a_switch_means_what_it_says(monkeypatch, word, is_on):
    monkeypatch.setenv("ASYNCACCEL_BLOCKING", word)
    assert aa.Queue("cpu")._blocking is is_on
    monkeypatch.setenv("ASYNCACCEL_BLOCKING", "perhaps")
    with pytest.raises(ValueError, match="'perhaps'; set it to 0 or 1"):
        aa.Queue("cpu")


def test_a_second_run_replaces_the_trace_of_the_first(tmp_path):
    path = tmp_path / "trace.json"
    path.write_text("not a trace")
    for name in ("old", "new"):
        assert run(f"aa.Queue().marker(name={name!r}).wait()", profile=path).stderr == ""
    assert [entry["name"] for entry in slices(path)] == ["new"]


def test_the_processes_of_a_job_share_one_trace_and_one_clock(tmp_path):
    program = """
        async def main(comm):
            if comm.rank > 0:
                await comm.recv_object(comm.rank - 1)
            await aa.Queue().marker(name="turn")
            await comm.send_object(None, comm.rank + 1 if comm.rank < 3 else None)

        aa.run(main, ranks_per_process=2)
    """
    settings = {"ASYNCACCEL_PROFILE": str(tmp_path / "trace.json")}
    assert mpiexec(2, *script(program)[1:], env=settings).returncode == 0
    turns = [entry for entry in slices(tmp_path / "trace.json") if entry["name"] == "turn"]
    assert [entry["pid"] for entry in sorted(turns, key=lambda entry: entry["ts"])] == [0, 1, 2, 3]
    assert len({entry["tid"] for entry in turns}) == 4


def test_the_watchdog_reports_a_stall_once_and_idleness_never():
    program = """
        import io
        sys.stderr = io.StringIO()
        queue, release = aa.Queue(name="main"), threading.Event()
        queue.host_task(release.wait, name="stuck")
        eventually(sys.stderr.getvalue)
        time.sleep(0.3)
        release.set()
        queue.close()
        time.sleep(0.3)
        print(sys.stderr.getvalue())
    """
    report = run(program, watchdog=0.1).stdout
    assert report.count("nothing has finished for 0.1 s") == 1
    assert "queue 'main':\n  stuck: running on the host" in report


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ({"watchdog": "soon"}, "ASYNCACCEL_WATCHDOG is 'soon'"),
        ({"profile": "no/such/folder/trace.json"}, "trace.json', which cannot be written"),
    ],
)
def test_a_bad_setting_is_refused_before_the_program_runs(setting, complaint):
    assert complaint in run("", **setting).stderr


def test_each_task_is_an_nvtx_range_from_its_submission_to_its_end():
    program = """
import nvtx, threading

class Domain:
    def start_range(self, message, category):
        print("start", message, "in", category)
        return real.start_range(message=message, category=category) + 7

    def end_range(self, number):
        print("end", number)

real, nvtx.get_domain = nvtx.get_domain("asyncaccel"), lambda name: Domain()
import asyncaccel as aa
go = threading.Event()
task = aa.Queue("cpu", name="main").host_task(go.wait, name="work")
print("submitted")
go.set()
task.wait()
"""
    environment = os.environ | {"ASYNCACCEL_NVTX": "1"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.splitlines() == ["start work in queue 'main'", "submitted", "end 7"]


def test_importing_loads_no_library_of_the_diagnostics():
    program = """
        import asyncaccel.testing
        print({"matplotlib", "tabulate", "nvtx", "pytest"} & set(sys.modules))
    """
    assert run(program).stdout == "set()\n"
