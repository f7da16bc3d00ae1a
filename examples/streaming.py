"""A double-buffered pass over a file that is larger than the buffers.

It clips a file of float32 samples to [-limit, limit], writes the result, and counts the samples
that it changed. While one chunk is on the device, the other is being read or written.

    python examples/streaming.py                    # makes up its own input
    python examples/streaming.py in.f32 out.f32 --limit 2
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

import numpy as np

import asyncaccel as aa

SAMPLE = np.dtype(np.float32)


@aa.kernel
def clip(i, x, limit):
    if abs(x[i]) > limit:
        x[i] = limit if x[i] > 0 else -limit
        return 1
    return 0


def read(path, start, chunk):
    with open(path, "rb") as file:
        file.seek(start * SAMPLE.itemsize)
        if file.readinto(chunk) != chunk.nbytes:
            raise EOFError(f"{path} became shorter while it was being read")


def write(path, start, chunk):
    with open(path, "r+b") as file:
        file.seek(start * SAMPLE.itemsize)
        file.write(chunk)


async def every_other_chunk(device, name, source, target, limit, chunks):
    """Takes chunks through one buffer. The queue's order keeps each step from overtaking."""
    clipped = 0
    async with aa.Queue(device, name=name) as queue:
        size = max(map(len, chunks), default=0)
        host, on_device = queue.device.pinned(size, SAMPLE), queue.empty(size, SAMPLE)
        for chunk in chunks:
            staged, x = host[: len(chunk)], on_device[: len(chunk)]
            queue.host_task(read, source, chunk.start, staged)
            queue.memcpy(x, staged, name="upload")
            count = queue.launch_reduce(clip, x.size, x, limit)
            queue.memcpy(staged, x, name="download")
            queue.host_task(write, target, chunk.start, staged)
            await queue.drain()  # keeps the backlog short, and raises the first failure as itself
            clipped += count.result()
    return clipped


async def clip_file(source, target, limit, *, chunk_size=1 << 20, device=None):
    """Gives the number of samples that were clipped."""
    size, extra = divmod(source.stat().st_size, SAMPLE.itemsize)
    if extra:
        raise ValueError(f"{source} ends with {extra} stray bytes; it must hold float32 samples")
    if target.exists() and target.samefile(source):
        raise ValueError(f"{target} is the input itself; give the output another name")
    target.write_bytes(b"")
    chunks = [range(at, min(at + chunk_size, size)) for at in range(0, size, chunk_size)]
    async with asyncio.TaskGroup() as group:
        halves = [
            group.create_task(
                every_other_chunk(device, f"buffer {k}", source, target, limit, chunks[k::2])
            )
            for k in range(2)
        ]
    return sum(half.result() for half in halves)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, nargs="?", help="by default, random samples")
    parser.add_argument("target", type=Path, nargs="?", help="by default, a temporary file")
    parser.add_argument("--limit", type=float, default=2.0)
    parser.add_argument("--chunk-size", type=int, default=1 << 20, help="samples in each buffer")
    options = parser.parse_args()
    if options.chunk_size < 1 or not options.limit >= 0:
        parser.error("--chunk-size must be at least 1, and --limit at least 0")
    with tempfile.TemporaryDirectory() as folder:
        source = options.source or Path(folder, "in.f32")
        target = options.target or Path(folder, "out.f32")
        if options.source is None:
            np.random.default_rng(0).standard_normal(5_000_000, SAMPLE).tofile(source)
        clipped = asyncio.run(
            clip_file(source, target, options.limit, chunk_size=options.chunk_size)
        )
        print(f"clipped {clipped:,} of {source.stat().st_size // SAMPLE.itemsize:,} samples")


if __name__ == "__main__":
    main()
