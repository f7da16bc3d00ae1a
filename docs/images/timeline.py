"""Makes timeline.png: the profile of a few stencil steps, each hiding its halo exchange.

mpiexec -n 2 python docs/images/timeline.py
"""

from pathlib import Path

import asyncaccel as aa

SHAPE = (1536, 32768)
STEPS = 4


@aa.kernel
def relax(cell, u, new):
    i, j = cell
    new[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4


async def main(comm):
    with await aa.Halo.grid(comm, SHAPE, width=(4, 1), dims=(0, 1), periodic=True) as halo:
        async with aa.Queue(name="compute") as queue:
            u, new = queue.full(halo.local_shape, 1.0), queue.full(halo.local_shape, 1.0)
            for _ in range(2):  # the first round compiles
                await comm.barrier()
                with aa.profile() as profile:
                    for _ in range(STEPS):
                        ghosts = halo.exchange(u, queue=queue, detached=True, name="halo exchange")
                        queue.launch(relax, halo.interior, u, new, name="interior")
                        queue.launch(relax, halo.boundary, u, new, after=ghosts, name="boundary")
                        u, new = new, u
                    await queue.drain()
    if merged := await profile.gather(comm):
        print(merged.table())
        merged.plot(Path(__file__).with_suffix(".png"))


if __name__ == "__main__":
    aa.run(main)
