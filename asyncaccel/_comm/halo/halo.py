"""The public face of a halo."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from types import TracebackType
from typing import Any, Self, Unpack

from numpy.typing import ArrayLike

from ..._array import Array
from ..._backend import PLACEHOLDER
from ..._backend.checks import writable
from ..._errors import ClosedError
from ..._kernel import SUM, Indices, Op
from ..._kernel.ops import StandardOp
from ..._native import Plans
from ..._queue import BaseQueue
from ..._task import Operation, Task
from ..._task.handle import Handle
from ..channel import Channel
from ..comm import Comm
from ..endpoint import Endpoint
from ..options import Options
from ..ownership import Guard
from ..staging import gpu_of
from . import checks, planning
from .blocks import GridBlock
from .building import Build
from .operations import Exchange
from .packing import Packing, is_aligned
from .plan import NO_SIDE, HaloPlan, RowMapping

#: How many combinations of shapes and dtypes keep their buffers.
_MAX_PACKINGS = 64


class Halo(Handle):
    """Keeps *ghosts*, a rank's copies of rows that other ranks own, up to date.

    Build one with `from_ghosts`, `from_lists` or `grid`, which are collectives. Its operations
    involve only neighbours, and match in the order of their submission, for each Halo and
    neighbour. All take `queue=`, `detached=`, `after=`, `name=`, `timed=` and `keep=`, and keep
    their arrays alive until they end. None can be cancelled, because neighbours count on it.
    """

    def __init__(self, channel: Channel, plan: HaloPlan, block: GridBlock | None = None) -> None:
        if not isinstance(channel, Channel):
            raise TypeError("await Halo.from_ghosts, Halo.from_lists or Halo.grid to get a Halo")
        self._channel, self._plan, self._grid_block = channel, plan, block
        self._comm = channel.endpoint.comm()
        self._mappings = {
            "exchange": RowMapping("exchange", plan.shared, plan.ghosts, plan),
            "accumulate": RowMapping("accumulate", plan.ghosts, plan.shared, plan, combines=True),
        }
        self._plans, self._guard = Plans(), None
        if (comms_guard := channel.endpoint.member.guard) is not None:
            self._guard = Guard("a Halo", "build one for each")
            self._guard.lend_from(comms_guard.holder)
            channel.endpoint.member.halo_guards.add(self._guard)
        self._packings: dict[tuple[Any, ...], Packing] = {}
        self._is_closed = False

    @classmethod
    def from_ghosts(
        cls,
        comm: Comm,
        n_owned: int,
        ghost_ids: ArrayLike,
        *,
        owned_ids: ArrayLike | None = None,
        **options: Unpack[Options],
    ) -> Task[Self]:
        """A halo for local arrays that hold the `n_owned` rows, then the ghosts in the given order.

        The ranks own consecutive global ids from 0, in rank order, unless `owned_ids` gives the id
        of each owned row. If an id has no owner, or two, every rank raises `ValueError`.
        """
        endpoint = _endpoint_of(comm)
        talk = planning.from_ghosts(comm.rank, n_owned, ghost_ids, owned_ids)
        return endpoint.submit(Build(endpoint, "Halo.from_ghosts", talk, cls), options)

    @classmethod
    def from_lists(
        cls,
        comm: Comm,
        send: Mapping[int, ArrayLike],
        recv: Mapping[int, ArrayLike],
        **options: Unpack[Options],
    ) -> Task[Self]:
        """A halo that sends the local rows `send[rank]` to each rank, and gets `recv[rank]`.

        If two ranks' lists for each other differ in length, every rank raises `ValueError`.
        """
        endpoint = _endpoint_of(comm)
        talk = planning.from_lists(comm.rank, comm.size, send, recv)
        return endpoint.submit(Build(endpoint, "Halo.from_lists", talk, cls), options)

    @classmethod
    def grid(
        cls,
        comm: Comm,
        global_shape: int | Sequence[int],
        width: int | Sequence[int] = 1,
        periodic: bool | Sequence[bool] = False,
        *,
        dims: Sequence[int] | None = None,
        corners: bool = False,
        cuts: Iterable[Iterable[int]] | None = None,
        **options: Unpack[Options],
    ) -> Task[Self]:
        """A halo for an N-D grid, split into near-square blocks with `width` ghosts on each side.

        `dims` is the number of blocks along each axis, where 0 leaves the choice open. `corners`
        also fills the ghosts that lie diagonally from a block. Ghosts beyond an edge that is not
        `periodic` are left alone. If a block is thinner than `width`, every rank raises
        `ValueError`.

        `cuts` places the blocks: it has their ascending boundaries for each axis, from 0 to its
        length. A block may then be thin or empty, and gets its ghosts from whoever owns them.
        """
        endpoint = _endpoint_of(comm)
        arguments = global_shape, width, periodic, dims, corners, cuts
        talk = planning.grid(comm.rank, comm.size, *arguments)
        build = Build(endpoint, "Halo.grid", talk, lambda channel, parts: cls(channel, *parts))
        return endpoint.submit(build, options)

    def exchange(
        self, *arrays: Array, out: Array | Sequence[Array] | None = None, **options: Unpack[Options]
    ) -> Task[Any]:
        """Copy owned rows into the neighbours' ghosts, in one message for each neighbour.

        Trailing axes are the block size, and the arrays may differ in it and in dtype. With `out`,
        an array for each of `arrays`, the ghosts go there instead, and the Task gives `out`. It is
        shaped like a local array; after `from_ghosts` it may also hold just the ghosts.
        """
        if out is None:
            return self._submit("exchange", arrays, len(arrays), None, options)
        outs = tuple(out) if isinstance(out, tuple | list) else (out,)
        return self._submit("exchange", arrays + outs, len(arrays), None, options, out)

    def accumulate(self, *arrays: Array, op: Op = SUM, **options: Unpack[Options]) -> Task[None]:
        """Combine the ghosts into the rows that they are copies of, and leave the ghosts alone.

        An owner's value comes first, and then the ghosts in rank order, so the bits are the same
        in every run and on every device.
        """
        if not isinstance(op, Op):
            raise TypeError(f"op must be aa.SUM, another built-in or an aa.Op, not {op!r}")
        return self._submit("accumulate", arrays, len(arrays), op, options)

    def recv_lower(self, *arrays: Array, **options: Unpack[Options]) -> Task[None]:
        """Fill the ghosts that lower ranks own, from their `send_upper`."""
        return self._submit("recv_lower", arrays, len(arrays), None, options)

    def send_upper(self, *arrays: Array, **options: Unpack[Options]) -> Task[None]:
        """Send owned rows to the `recv_lower` of higher ranks."""
        return self._submit("send_upper", arrays, len(arrays), None, options)

    def recv_upper(self, *arrays: Array, **options: Unpack[Options]) -> Task[None]:
        """Fill the ghosts that higher ranks own, from their `send_lower`."""
        return self._submit("recv_upper", arrays, len(arrays), None, options)

    def send_lower(self, *arrays: Array, **options: Unpack[Options]) -> Task[None]:
        """Send owned rows to the `recv_upper` of lower ranks."""
        return self._submit("send_lower", arrays, len(arrays), None, options)

    def _submit(
        self,
        label: str,
        arrays: tuple[Any, ...],
        count: int,
        op: Op | None,
        options: Options,
        out: Any = None,
    ) -> Task[Any]:
        """`count` of the arrays are sent, and the others are those of `out`."""
        if self._is_closed:
            raise ClosedError(f"cannot {label}: the Halo is closed; build a new one")
        params = label, count, op, out is not None
        operation = self._plans.bind(Halo._describe, (self, out), arrays, params, options, out)
        if not self.neighbours and out is None and _only_keeps_its_place(operation, options):
            self._channel.endpoint.executor_for(operation, options)
            options = {**options, "name": options.get("name") or label}
            operation = PLACEHOLDER
        return self._channel.endpoint.submit(operation, options)

    @staticmethod
    def _describe(owner: tuple[Halo, Any], *arguments: Any) -> Exchange:
        (self, out), (*arrays, label, count, op, has_out) = owner, arguments
        sources = targets = checks.as_arrays(arrays[:count], label)
        mapping = self._mapping(label)
        if has_out:
            targets = checks.as_outs(arrays[count:], count)
            if self._plan.n_owned and targets[0].shape[:1] == (len(mapping.target),):
                mapping = self._exchange_to_compact
        if op is not None:
            checks.check_op(op, sources)
        packing = self._packing(mapping, sources, targets, op)
        guard = None if mapping.is_half else self._guard
        return Exchange(self._channel, packing, sources, targets, op, guard, out)

    def _mapping(self, label: str) -> RowMapping:
        if label not in self._mappings:
            plan, endpoint = self._plan, self._channel.endpoint
            here = endpoint.rank
            wanted = range(here) if label.endswith("lower") else range(here + 1, endpoint.size)
            if label.startswith("send"):
                sides = plan.shared.only(wanted), NO_SIDE
            else:
                sides = NO_SIDE, plan.ghosts.only(wanted)
            self._mappings[label] = RowMapping(label, *sides, plan, is_half=True)
        return self._mappings[label]

    @cached_property
    def _exchange_to_compact(self) -> RowMapping:
        plan = self._plan
        ghosts = plan.ghosts.shifted(-(plan.n_owned or 0))
        return RowMapping("exchange", plan.shared, ghosts, plan, is_apart=True)

    def _packing(
        self, mapping: RowMapping, sources: list[Array], targets: list[Array], op: Op | None
    ) -> Packing:
        if len(mapping.target):
            for target in targets:
                writable(target)
        arrays = sources if targets is sources else sources + targets
        built_in = op if isinstance(op, StandardOp) else None
        key = (mapping, len(sources), built_in, *map(_layout_key, arrays))
        packing = self._packings.get(key)
        if packing is None:
            checks.check_fit(mapping, sources, targets)
            if len(self._packings) >= _MAX_PACKINGS:
                self._packings = {}
                self._plans.clear()
            packing = Packing(mapping, sources, targets, self._channel.engine.takes_device, op)
            self._packings[key] = packing
        return packing

    def close(self) -> None:
        """Refuse new operations, and free the buffers as the pending ones end. May be repeated.

        It neither waits nor involves other ranks.
        """
        self._is_closed, self._packings, self._comm = True, {}, None
        self._plans.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    @cached_property
    def neighbours(self) -> tuple[int, ...]:
        """The ranks that this one sends to or receives from, which may include itself."""
        return tuple(sorted({*self._plan.shared.spans, *self._plan.ghosts.spans}))

    @property
    def _block(self) -> GridBlock:
        if self._grid_block is None:
            raise AttributeError("only a Halo from Halo.grid has a block with a shape and a place")
        return self._grid_block

    @property
    def dims(self) -> tuple[int, ...]:
        """A grid's number of blocks along each axis."""
        return self._block.split.dims

    @property
    def cuts(self) -> tuple[tuple[int, ...], ...]:
        """For each axis, the `dims[axis] + 1` ascending boundaries of the blocks."""
        return self._block.split.cuts

    @property
    def coords(self) -> tuple[int, ...]:
        """The place of this rank's block among them. Ranks count through the places in C order."""
        return self._block.coords

    @property
    def local_shape(self) -> tuple[int, ...]:
        """The shape of this rank's block with its ghosts."""
        return self._block.local_shape

    @property
    def owned(self) -> tuple[slice, ...]:
        """The block without its ghosts, as slices of a local array."""
        return self._block.owned

    @property
    def global_slices(self) -> tuple[slice, ...]:
        """The same cells, as slices of the whole grid."""
        return self._block.global_slices

    @property
    def interior(self) -> tuple[slice, ...] | slice:
        """The extent of the owned cells that have no ghost within `width`.

        Like `boundary`, it gives a kernel local indices: tuples, or ints if the grid has one axis.
        """
        inner = self._block.inner
        return inner if len(inner) > 1 else inner[0]

    @property
    def boundary(self) -> Indices:
        """The extent of the other owned cells."""
        return self._block.boundary

    def __repr__(self) -> str:
        rank, count = self._channel.endpoint.rank, len(self._plan.ghosts)
        state = "closed" if self._is_closed else f"{count} ghosts, neighbours {self.neighbours}"
        return f"<Halo on rank {rank}: {state}>"


def _only_keeps_its_place(operation: Operation, options: Options) -> bool:
    """With nobody to wait for, the queue's work need not return to Python for an exchange."""
    is_on_queue = options.get("after") is None and isinstance(options.get("queue"), BaseQueue)
    return is_on_queue and not operation.is_message


def _layout_key(array: Array) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype, gpu_of(array), is_aligned(array)


def _endpoint_of(comm: Comm) -> Endpoint:
    if not isinstance(comm, Comm):
        raise TypeError(
            f"a Halo is built on an asyncaccel Comm, not {type(comm).__name__}; "
            "wrap an mpi4py communicator with aa.Comm(...)"
        )
    return comm._endpoint
