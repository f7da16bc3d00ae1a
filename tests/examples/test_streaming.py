import runpy

import numpy as np
import pytest
from support import ROOT

import asyncaccel as aa

clip_file = runpy.run_path(str(ROOT / "examples" / "streaming.py"))["clip_file"]


@pytest.mark.parametrize("size", [0, 5, 2000, 6543])
async def test_a_file_of_any_size_passes_through_two_small_buffers(device, tmp_path, size):
    samples = np.random.default_rng(size).standard_normal(size, np.float32)
    samples.tofile(tmp_path / "in")
    (tmp_path / "out").write_bytes(bytes(40_000))
    with aa.profile() as profile:
        clipped = await clip_file(
            tmp_path / "in", tmp_path / "out", 1.5, chunk_size=1000, device=device
        )
    assert (tmp_path / "out").read_bytes() == samples.clip(-1.5, 1.5).tobytes()
    assert clipped == np.count_nonzero(abs(samples) > 1.5)
    uploads = [event for event in profile.events if event.name == "upload"]
    assert all(event.nbytes <= 4000 for event in uploads)
    assert len({event.queue for event in uploads}) == min(2, len(uploads))


async def test_a_torn_file_and_overwriting_the_input_are_refused(tmp_path):
    source = tmp_path / "in"
    source.write_bytes(bytes(9))
    with pytest.raises(ValueError, match="1 stray bytes"):
        await clip_file(source, tmp_path / "out", 1.0)
    source.write_bytes(bytes(8))
    with pytest.raises(ValueError, match="the input itself"):
        await clip_file(source, source, 1.0)
    assert source.read_bytes() == bytes(8)
