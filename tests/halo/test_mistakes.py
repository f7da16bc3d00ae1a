"""Plans and arguments that cannot work."""

import numpy as np
import pytest
from layouts import on_layouts

import asyncaccel as aa


@on_layouts
async def test_one_ranks_bad_plan_raises_on_every_rank_and_leaves_the_comm_whole(comm, queue):
    last = comm.size - 1

    def on_last(wrong, right):
        return wrong if comm.rank == last else right

    def ghosts(n_owned=2, ids=(), **numbering):
        return aa.Halo.from_ghosts(comm, n_owned, ids, **numbering)

    own = [10 * comm.rank, 10 * comm.rank + 1]
    lists, grid = aa.Halo.from_lists, aa.Halo.grid
    cuts = [0] * comm.size + [9]
    mistakes = [
        (ghosts(ids=on_last([0, 99], [])), "nobody owns the ghost id 99"),
        (ghosts(ids=on_last([-1], [0])), "nobody owns the ghost id -1"),
        (ghosts(ids=on_last([0, 5], []), owned_ids=own), "nobody owns the ghost id 5"),
        (ghosts(owned_ids=on_last([0, 0], own)), "the id 0 is owned twice"),
        (ghosts(owned_ids=on_last([7], own)), "n_owned is 2, but owned_ids has 1"),
        (ghosts(on_last(-2, 2)), "n_owned is -2"),
        (ghosts(on_last(2**70, 0)), f"own {2**70} rows, and their ids must fit in an int64"),
        (ghosts(2**70), f"own {comm.size * 2**70} rows"),
        (ghosts(ids=on_last([[0]], [])), r"shape \(n,\), not \(1, 1\)"),
        (lists(comm, on_last({0: [1, 2]}, {}), {}), rf"send\[0\] on rank {last} has 2 rows"),
        (lists(comm, {}, on_last({0: [1]}, {})), rf"recv\[0\] on rank {last} has 1"),
        (lists(comm, on_last({9: [1]}, {}), {}), "send has the key 9"),
        (lists(comm, {}, on_last({0: [-1]}, {})), "the index -1"),
        (
            grid(comm, 3 * comm.size - 1, width=3),
            "2 cells thick along axis 0, thinner than width=3",
        ),
        (grid(comm, (70, 70), dims=(7, 0)), f"cannot make {comm.size} blocks"),
        (grid(comm, (9, 9), width=on_last((1, 1, 1), 1)), "does not fit a grid of 2 axes"),
        (grid(comm, (9, -9)), "must not be negative"),
        (grid(comm, ()), "at least one axis"),
        (grid(comm, on_last(8, 9), cuts=[cuts]), "must ascend from 0 to the axis's length, 8"),
        (grid(comm, 9, cuts=on_last([[0, 5, 4, 9]], [cuts])), "must ascend"),
        (grid(comm, 9, cuts=[[1, *cuts[1:]]]), "must ascend from 0"),
        (grid(comm, 0, cuts=[[0]]), "must ascend"),
        (grid(comm, 9, cuts=[[0, *cuts]]), f"not one for each of the {comm.size} ranks"),
        (grid(comm, (9, 9), cuts=[cuts]), "does not fit a grid of 2 axes"),
        (grid(comm, 9, dims=7, cuts=[cuts]), r"and not dims=\(7,\)"),
    ]
    if last:
        mistakes += [
            (grid(comm, (9, on_last(8, 9))), "must describe the same grid"),
            (grid(comm, 9, cuts=[on_last([0] + [9] * comm.size, cuts)]), "cuts is .* on rank 0"),
            (on_last(lambda: grid(comm, 9), ghosts)(), f"rank {last} called Halo.grid"),
        ]
    for building, message in mistakes:
        with pytest.raises(ValueError, match=message):
            await building
    for building, message in (
        (ghosts(ids=on_last([0.5], [])), f"on rank {last}: ghost_ids .* integers"),
        (lists(comm, on_last([[0]], {}), {}), "must be a dict"),
        (grid(comm, on_last(9.5, 9)), "global_shape must be an int"),
        (grid(comm, 9, cuts=on_last(cuts, [cuts])), "a sequence of ints for each axis"),
        (grid(comm, 9, cuts=[np.array(cuts, float)]), "a sequence of ints for each axis"),
    ):
        with pytest.raises(TypeError, match=message):
            await building
    assert await comm.allreduce(1) == comm.size


@on_layouts(only=("1x1",))
async def test_arguments_that_do_not_fit_raise_at_the_call(comm, queue):
    halo = await aa.Halo.from_ghosts(comm, 3, [0, 2])
    listed = await aa.Halo.from_lists(comm, {0: [1]}, {0: [7]})
    grid = await aa.Halo.grid(comm, (3, 4))
    x = queue.zeros(5)
    value_errors = {
        "3 owned rows followed by 2 ghosts": lambda: halo.exchange(x, x[:4], queue=queue),
        r"shape \(\) does not fit": lambda: halo.accumulate(queue.zeros(()), queue=queue),
        "its lists name row 7": lambda: listed.exchange(x, queue=queue),
        r"halo.local_shape, \(5, 6\)": lambda: grid.send_upper(x, queue=queue),
        r"out= of shape \(4,\)": lambda: halo.exchange(x, out=x[:4], queue=queue),
        "1 arrays for 2": lambda: halo.exchange(x, x, out=x, queue=queue),
        "or none": lambda: halo.exchange(x, x, out=(x[3:], x), queue=queue),
        "rows must have one shape": lambda: halo.exchange(x, out=x[:, None], queue=queue),
        "read-only": lambda: halo.exchange(np.broadcast_to(1.0, 5)),
    }
    type_errors = {
        "at least one array": halo.exchange,
        "must be an array, not list": lambda: halo.exchange([x], queue=queue),
        "does not convert": lambda: halo.exchange(x, out=queue.zeros(2, int), queue=queue),
        "op must be": lambda: halo.accumulate(x, op=max, queue=queue),
        "cannot reduce complex": lambda: halo.accumulate(np.zeros(5, complex), op=aa.MIN),
        "cannot accumulate dtype": lambda: halo.accumulate(np.zeros(5, "f8,f8")),
        "built on an asyncaccel Comm": lambda: aa.Halo.grid(None, 4),
        "to get a Halo": lambda: aa.Halo(comm, 4),
    }
    if queue.device.kind == "cuda":
        value_errors["nothing says when it is ready"] = lambda: halo.exchange(x)
        type_errors["and the host"] = lambda: halo.exchange(x, np.zeros(5), queue=queue)
    for kind, mistakes in ((ValueError, value_errors), (TypeError, type_errors)):
        for message, mistake in mistakes.items():
            with pytest.raises(kind, match=message):
                mistake()
    with pytest.raises(AttributeError, match=r"only a Halo from Halo\.grid"):
        halo.interior  # noqa: B018

    queue.fill(x[:3], 1)
    await halo.exchange(x, after=queue.marker())
    assert (await queue.to_host(x)).tolist() == [1] * 5


@on_layouts(only=("1x4", "2x1"))
async def test_neighbours_that_disagree_about_the_dtype_raise(comm, queue):
    pair = await comm.split(comm.rank // 2)
    halo = await aa.Halo.from_ghosts(pair, 1, [1 - pair.rank])
    x = queue.zeros(2, ("f8", "f4")[pair.rank])
    with pytest.raises(aa.CommError, match="with the same dtypes and block shapes"):
        await halo.exchange(x, queue=queue)
    await comm.barrier()
