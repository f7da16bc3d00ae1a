"""A pass over a .npy file that is larger than the memory budget, on every GPU.

It clips the samples to [-limit, limit], writes the result, and counts those that it changed. Each
chunk has a queue, so while one is being read, others are being copied, computed on or written.

    pip install tqdm
    python examples/streaming.py                    # makes up its own input
    python examples/streaming.py in.npy out.npy --limit 2 --memory 256
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap
from tqdm import tqdm

import asyncaccel as aa

QUEUES = 4


@aa.kernel
def clip(i, x, limit):
    if abs(x[i]) > limit:
        x[i] = limit if x[i] > 0 else -limit
        return 1
    return 0


class NpyFile:
    """Reads and writes by position. What passes through a memory map would stay in our memory."""

    def __init__(self, path: Path):
        try:
            array = open_memmap(path, "r")
        except ValueError as error:
            raise ValueError(f"{path} is not a whole .npy file of numbers: {error}") from None
        self.path, self.offset, self.size = path, array.offset, array.size
        self.layout = array.dtype, array.shape, np.isfortran(array)
        self.dtype = array.dtype

    def read(self, start: int, chunk: np.ndarray) -> None:
        with open(self.path, "rb") as file:
            file.seek(self.offset + start * chunk.itemsize)
            if file.readinto(chunk.data) != chunk.nbytes:
                raise EOFError(f"{self.path} became shorter while it was being read")

    def write(self, start: int, chunk: np.ndarray) -> None:
        with open(self.path, "r+b") as file:
            file.seek(self.offset + start * chunk.itemsize)
            file.write(chunk.data)


async def clip_array(source: NpyFile, target: NpyFile, limit: float, memory: int) -> int:
    """Gives the number of samples that were clipped, using `memory` bytes for each device."""
    dtype, sample_bytes = source.dtype, 2 * source.dtype.itemsize  # on the host and on the device
    size = max(1, min(source.size, memory // QUEUES // sample_bytes))
    spares: list[np.ndarray] = []  # the system would have to clear each new buffer's pages

    async def process(queue: aa.Queue, start: int) -> tuple[int, int]:
        buffer = spares.pop() if spares else queue.device.pinned(size, dtype)
        host = buffer[: source.size - start]
        # The CPU computes where the samples are.
        x = host if queue.device.kind == "cpu" else queue.empty_like(host)
        queue.host_task(source.read, start, host)
        if x is not host:
            queue.memcpy(x, host, name="upload")
        count = queue.launch_reduce(clip, x.size, x, dtype.type(limit))
        if x is not host:
            queue.memcpy(host, x, name="download")
        queue.host_task(target.write, start, host)
        await queue.drain()  # raises the first failure as itself
        spares.append(buffer)
        return host.nbytes, count.result()

    clipped, starts = 0, range(0, source.size, size)
    with tqdm(total=source.size * dtype.itemsize, unit="B", unit_scale=True) as bar:
        async with (
            aa.Pool(queues=QUEUES, memory=memory) as pool,
            pool.map(process, starts, ordered=False, reserve=size * sample_bytes) as results,
        ):
            async for nbytes, count in results:
                clipped += count
                bar.update(nbytes)
    return clipped


async def clip_file(source: Path, target: Path, limit: float, memory: int) -> int:
    samples = NpyFile(source)
    if samples.dtype not in (np.float32, np.float64):
        raise ValueError(f"{source} holds {samples.dtype}; save it as float32 or float64")
    if (target := target.resolve()).exists() and not target.is_file():
        raise ValueError(f"{target} is not a regular file; give the result another name")
    # The result gets its name only when it is whole, so a failure loses no older file.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        open_memmap(draft, "w+", *samples.layout)
        clipped = await clip_array(samples, NpyFile(draft), limit, memory)
        draft.replace(target)
    return clipped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, nargs="?", help="by default, random samples")
    parser.add_argument("target", type=Path, nargs="?", help="by default, a temporary file")
    parser.add_argument("--limit", type=float, default=2.0)
    parser.add_argument("--memory", type=int, default=16, help="MiB of buffers for each device")
    options = parser.parse_args()
    if options.memory < 1 or not options.limit >= 0:
        parser.error("--memory must be at least 1, and --limit at least 0")
    with tempfile.TemporaryDirectory() as folder:
        source = options.source or Path(folder, "in.npy")
        target = options.target or Path(folder, "out.npy")
        if options.source is None:
            np.save(source, np.random.default_rng(0).standard_normal(5_000_000, np.float32))
        try:
            clipped = asyncio.run(clip_file(source, target, options.limit, options.memory << 20))
        except (OSError, ValueError) as error:
            parser.exit(1, f"{error}\n")
    print(f"clipped {clipped:,} samples")


if __name__ == "__main__":
    main()
