import runpy
import tracemalloc

import numpy as np
import pytest
from support import ROOT

import asyncaccel as aa

clip_file = runpy.run_path(str(ROOT / "examples" / "streaming.py"))["clip_file"]


@pytest.fixture(autouse=True)
def default_device(device, monkeypatch):
    monkeypatch.setenv("ASYNCACCEL_DEVICE", device.kind)


@pytest.mark.parametrize(
    ("shape", "dtype", "order"),
    [((0,), "f4", "C"), ((), "f8", "C"), ((16543,), "f4", "C"), ((70, 31, 3), "f8", "F")],
)
async def test_any_array_passes_through_all_devices_in_chunks(
    tmp_path, capsys, shape, dtype, order
):
    samples = np.asarray(np.random.default_rng(0).standard_normal(shape), dtype, order=order)
    np.save(source := tmp_path / "in.npy", samples)
    (target := tmp_path / "out.npy").write_bytes(bytes(400_000))
    with aa.profile() as profile:
        clipped = await clip_file(source, target, 1.1, memory=32_000)
    np.testing.assert_array_equal(np.load(target), samples.clip(-1.1, 1.1), strict=True)
    assert clipped == np.count_nonzero(abs(samples) > 1.1)
    assert set(tmp_path.iterdir()) == {source, target}
    kernels = [event for event in profile.events if event.name == "clip"]
    assert len(kernels) == -(-samples.nbytes // 4000)
    if len(kernels) > 1:
        assert {event.place for event in kernels} == set(map(str, aa.default_devices()))
        assert "100%" in capsys.readouterr().err


async def test_memory_stays_within_the_budget(device, tmp_path):
    np.save(path := tmp_path / "in.npy", np.full(1 << 19, 3.0))
    budget = 1 << 19
    await clip_file(path, path, 2.0, budget)  # compiles
    for each in aa.default_devices():
        each.trim()
    before = sum(device.memory_info()[2:])
    tracemalloc.start()
    await clip_file(path, path, 1.0, budget)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, sum(device.memory_info()[2:]) - before) <= budget
    assert (np.load(path) == 1).all()


async def test_a_bad_input_is_refused_and_an_older_result_kept(tmp_path):
    source, target = tmp_path / "in.npy", tmp_path / "out.npy"
    target.write_text("older")
    np.save(source, np.arange(4))
    with pytest.raises(ValueError, match="holds int64; save it as float32"):
        await clip_file(source, target, 1.0, 1000)
    np.save(source, np.ones(4))
    with pytest.raises(ValueError, match="can never fit"):
        await clip_file(source, target, 1.0, 1)
    with pytest.raises(ValueError, match="not a regular file"):
        await clip_file(source, tmp_path, 1.0, 1000)
    for content in (source.read_bytes()[:-1], b"1.0, 2.0\n", b""):
        source.write_bytes(content)
        with pytest.raises(ValueError, match=r"not a whole \.npy file"):
            await clip_file(source, target, 1.0, 1000)
    assert target.read_text() == "older" and set(tmp_path.iterdir()) == {source, target}
