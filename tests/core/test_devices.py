import os
import time
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
from support import add, busy, run_script

import asyncaccel as aa
from asyncaccel._backend import placement


def test_devices_describe_themselves(device):
    assert device in aa.devices()
    assert aa.device(str(device)) is aa.device(device) is device
    assert device.xp.__name__ == {"cpu": "numpy", "cuda": "cupy"}[device.kind]
    assert device.warp_size == {"cpu": 1, "cuda": 32}[device.kind]
    assert device.name in repr(device)
    assert 0 < device.memory_info().free <= device.memory_info().total


def test_the_environment_chooses_the_default_device(monkeypatch):
    monkeypatch.delenv("ASYNCACCEL_DEVICE", raising=False)
    assert aa.device().kind == aa.devices()[-1].kind
    monkeypatch.setenv("ASYNCACCEL_DEVICE", "cpu")
    assert aa.Queue().device.kind == "cpu"
    monkeypatch.setenv("ASYNCACCEL_DEVICE", "gpu")
    with pytest.raises(ValueError, match=r"'gpu' \(from ASYNCACCEL_DEVICE\)"):
        aa.device()


def test_asking_for_cuda_where_it_cannot_work_says_why(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    program = """
        print(aa.device().kind)
        try:
            aa.device("cuda")
        except aa.DeviceError as error:
            print(error)
    """
    default, reason = run_script(program, "").splitlines()
    assert default == "cpu"
    causes = ("no NVIDIA driver", "NO_DEVICE") if find_spec("cupy") else ("missing",)
    assert any(cause in reason for cause in causes)


@pytest.mark.parametrize(("ranks", "divisor"), [("1", 1), ("2", 2), ("999", 999)])
def test_ranks_on_a_node_share_its_cores(monkeypatch, ranks, divisor):
    monkeypatch.delenv("ASYNCACCEL_THREADS", raising=False)
    monkeypatch.setenv("MPI_LOCALRANKID", "0")
    monkeypatch.setenv("MPI_LOCALNRANKS", ranks)
    cores = min(len(os.sched_getaffinity(0)), placement.cpu_quota())
    assert aa.Queue("cpu")._executor.threads == max(1, cores // divisor)


@pytest.mark.parametrize("setting", ["0", "two", "1025", "99999999999"])
def test_an_impossible_thread_count_names_its_variable(monkeypatch, setting):
    monkeypatch.setenv("ASYNCACCEL_THREADS", setting)
    with pytest.raises(ValueError, match=r"ASYNCACCEL_THREADS is .* 1 to 1024"):
        aa.Queue("cpu")


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/", {"cpu.max": "150000 100000"}),
        ("0::/pod/box", {"pod/cpu.max": "200000 100000", "pod/box/cpu.max": "max 100000"}),
        (
            "4:cpu,cpuacct:/docker/box",
            {"cpu,cpuacct/cpu.cfs_quota_us": "20000", "cpu,cpuacct/cpu.cfs_period_us": "10000"},
        ),
    ],
)
def test_a_containers_quota_limits_the_threads(tmp_path, monkeypatch, group, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": group, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.delenv("ASYNCACCEL_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)))
    monkeypatch.setattr(placement, "cpu_quota", partial(placement.cpu_quota, tmp_path))
    assert placement.default_threads(placement.Placement(0, 1)) == 2


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"threads": 0}, ValueError), ({"priority": 0.5}, TypeError), ({"stream": 1}, TypeError)],
)
def test_bad_queue_settings_are_refused(arguments, error):
    with pytest.raises(error):
        aa.Queue("cpu", **arguments)


@pytest.mark.parametrize("priority", [-(10**12), -1, 1])
async def test_a_queue_of_any_priority_runs(device, priority):
    async with aa.Queue(device, priority=priority, name="mine") as queue:
        assert (await queue.to_host(queue.full(2, 3))).tolist() == [3, 3]
    assert repr(queue) == f"<Queue 'mine' on {device}: closed>"


async def test_timed_tasks_tell_their_duration(queue):
    x = queue.zeros(100)
    await queue.compile(add, x, 1.0)
    began = time.monotonic()
    start = queue.marker(timed=True)
    tasks = [
        queue.launch(add, 100, x, 1.0, timed=True),
        queue.host_task(time.sleep, 0.02, timed=True),
        queue.memcpy(np.empty(100), x, timed=True),
        queue.call(x.fill, 0, timed=True),
    ]
    await (end := queue.marker(timed=True))
    assert all(task.elapsed > 0 for task in tasks)
    assert 0.02 <= tasks[1].elapsed <= aa.elapsed(start, end) <= time.monotonic() - began


async def test_only_finished_and_timed_tasks_have_a_duration(queue):
    with busy(queue):
        timed, plain = queue.marker(timed=True), queue.marker()
        with pytest.raises(Exception, match="has not ended"):
            _ = timed.elapsed
    await plain
    with pytest.raises(aa.Error, match="timed=True"):
        aa.elapsed(timed, plain)


async def test_tasks_are_named_for_their_work(queue):
    x = queue.zeros(1)
    tasks = [queue.launch(add, 1, x, 1.0), queue.fill(x, 0, name="reset"), queue.host_task(int)]
    await aa.all_of(tasks)
    assert [task.name for task in tasks] == ["add", "reset", "int"]
    assert repr(tasks[1]) == f"<Task 'reset' on queue {queue.name!r}: done>"


def test_parallel_kernels_of_two_queues_need_no_thread_safe_numba_layer():
    program = """
        os.environ["NUMBA_THREADING_LAYER"] = "workqueue"
        queues = [aa.Queue(threads=2) for _ in range(2)]
        arrays = [queue.zeros(100_000) for queue in queues]
        for _ in range(100):
            for queue, x in zip(queues, arrays):
                queue.launch(add, x.size, x, 1.0)
        for queue, x in zip(queues, arrays):
            print((queue.to_host(x).wait() == 100).all())
    """
    assert run_script(program).split() == ["True", "True"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURM_LOCALID=5 SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE=2,6", (5, 6)),
        ("SLURM_LOCALID=1 SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE=4(x2),3", (1, 4)),
        ("SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),3", (1, 3)),
        ("MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 SLURM_NODEID=3", (1, 2)),
        ("FLUX_TASK_LOCAL_ID=2 FLUX_JOB_SIZE=8 FLUX_JOB_NNODES=2", (2, 4)),
    ],
)
def test_a_rank_finds_its_place_on_its_own_node(monkeypatch, variables, expected):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert placement.placement()[:2] == expected
