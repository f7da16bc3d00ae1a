"""A communicator's collective methods, and the checks of their arguments."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, Unpack

import numpy as np

from ..._array import Array, Declared, as_array, host_values, is_array
from ..._array.meaning import check_gaps
from ..._backend.checks import writable
from ..._kernel import EXACT_SUM, MAX, MIN, SUM, Op
from ..._task import Task
from ..endpoint import Endpoint
from ..messages import pickled
from ..options import Options, check_ready
from ..point_to_point import checked_rank
from .base import ArrayCollective, Barrier, check_out
from .migration import Migrate
from .min_max_sum import FindMinMaxSum, MinMaxSum
from .moves import AllToAll, Broadcast, Gather, Scatter, UnevenAllToAll, UnevenGather
from .objects import BroadcastObject, GatherObjects, ScatterObjects
from .reductions import AllReduce, Reduce, Scan, reduced_dtype

_PYTHON_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


class Collectives:
    """`x` is a scalar or an array, and the result is on the same side. `out` may be `x`."""

    _endpoint: Endpoint

    def barrier(self, **options: Unpack[Options]) -> Task[None]:
        """Ends once it has started on every rank."""
        endpoint = self._endpoint
        barrier = endpoint.plans.bind(Barrier, endpoint, (), ("barrier",), options)
        return endpoint.submit(barrier, options)

    def bcast(
        self, x: Any, root: int = 0, *, out: Array | None = None, **options: Unpack[Options]
    ) -> Task[Any]:
        """Give every rank the `x` of `root`. An array is filled in place, unless there is `out`.

        The other ranks may pass `None`, and get a scalar or a new array.
        """
        root = self._root(root)
        is_root = root == self._endpoint.rank
        array, scalar = (None, None) if x is None and not is_root else _operand(x, options)
        if out is not None:
            out = _out(out)
            if is_root:
                check_out(out, array.shape, array.dtype)  # type: ignore[union-attr]
        elif scalar is None and array is not None:
            check_gaps(array)  # on the root too, so that all ranks refuse alike
            out = array if is_root else writable(array)
        return self._submit(Broadcast(self._endpoint, "bcast", array, scalar, out, root), options)

    def allreduce(
        self, x: Any, op: Op = SUM, *, out: Array | None = None, **options: Unpack[Options]
    ) -> Task[Any]:
        """Combine all ranks' `x` element by element, and give every rank the result."""
        endpoint, scalar = self._endpoint, None
        if type(x) is not np.ndarray:
            x, scalar = _operand(x, options)
        reduction = endpoint.plans.bind(_allreduce, endpoint, (x, out), (op, scalar), options, out)
        return endpoint.submit(reduction, options)

    def reduce(
        self,
        x: Any,
        op: Op = SUM,
        *,
        root: int = 0,
        out: Array | None = None,
        **options: Unpack[Options],
    ) -> Task[Any]:
        """As `allreduce`, for `root` alone. The others get `None`, and their `out` is ignored."""
        root = self._root(root)
        own_out = out if root == self._endpoint.rank else None
        arguments = _reduction_arguments(x, op, own_out, options)
        return self._submit(Reduce(self._endpoint, "reduce", *arguments, op, root), options)

    def scan(
        self, x: Any, op: Op = SUM, *, out: Array | None = None, **options: Unpack[Options]
    ) -> Task[Any]:
        """Give each rank the combination of the `x` of ranks 0 to itself, inclusive."""
        arguments = _reduction_arguments(x, op, out, options)
        return self._submit(Scan(self._endpoint, "scan", *arguments, op), options)

    def min_max_sum(self, x: Any, **options: Unpack[Options]) -> Task[MinMaxSum]:
        """The `min`, `max` and `sum` of `x` over the ranks, with `min_rank` and `max_rank`.

        All are element-wise for an array. A tie goes to the lowest rank.
        """
        arguments = _reduction_arguments(x, MIN, None, options)
        return self._submit(FindMinMaxSum(self._endpoint, "min_max_sum", *arguments), options)

    def gather(
        self, x: Any, root: int = 0, *, out: Array | None = None, **options: Unpack[Options]
    ) -> Task[Any]:
        """Give `root` all ranks' `x`, of one shape, joined along axis 0. The others get `None`."""
        return self._gather(Gather, "gather", x, self._root(root), out, options)

    def allgather(
        self, x: Any, *, out: Array | None = None, **options: Unpack[Options]
    ) -> Task[Any]:
        """As `gather`, for every rank."""
        return self._gather(Gather, "allgather", x, None, out, options)

    def gatherv(
        self, x: Any, root: int = 0, *, out: Array | None = None, **options: Unpack[Options]
    ) -> Task[Any]:
        """As `gather`, where each rank has any number of rows."""
        return self._gather(UnevenGather, "gatherv", x, self._root(root), out, options)

    def allgatherv(
        self, x: Any, *, out: Array | None = None, **options: Unpack[Options]
    ) -> Task[Any]:
        """As `allgather`, where each rank has any number of rows."""
        return self._gather(UnevenGather, "allgatherv", x, None, out, options)

    def scatter(
        self, x: Any, root: int = 0, *, out: Array | None = None, **options: Unpack[Options]
    ) -> Task[Any]:
        """Give each rank its even share of the rows of the root's `x`. The others pass `None`."""
        endpoint, root = self._endpoint, self._root(root)
        rows, out = _rows(x, options) if root == endpoint.rank else None, _out(out)
        if rows is not None:
            share = self._even_share(rows, "scatter")
            if out is not None:
                check_out(out, (share, *rows.shape[1:]), rows.dtype)
        return self._submit(Scatter(endpoint, "scatter", rows, out, root, None), options)

    def scatterv(
        self,
        x: Any,
        counts: Iterable[int] | None,
        root: int = 0,
        *,
        out: Array | None = None,
        **options: Unpack[Options],
    ) -> Task[Any]:
        """As `scatter`, with `counts[rank]` rows for each. The others pass `None` for both."""
        endpoint, root = self._endpoint, self._root(root)
        rows = _rows(x, options) if root == endpoint.rank else None
        shares = None if rows is None else self._counts(counts, rows)
        return self._submit(Scatter(endpoint, "scatterv", rows, _out(out), root, shares), options)

    def alltoall(
        self, x: Any, *, out: Array | None = None, **options: Unpack[Options]
    ) -> Task[Any]:
        """Send each rank its even share of the rows of `x`, and give what comes, in rank order."""
        rows, out = _rows(x, options), _out(out)
        self._even_share(rows, "alltoall")
        if out is not None:
            check_out(out, rows.shape, rows.dtype)
        return self._submit(AllToAll(self._endpoint, "alltoall", rows, None, out), options)

    def alltoallv(
        self,
        x: Any,
        counts: Iterable[int],
        *,
        out: Array | None = None,
        **options: Unpack[Options],
    ) -> Task[Any]:
        """As `alltoall`, sending `counts[rank]` rows to each rank."""
        rows = _rows(x, options)
        shares = self._counts(counts, rows)
        return self._submit(UnevenAllToAll(self._endpoint, rows, _out(out), shares), options)

    def migrate(
        self, destinations: Array | Sequence[int], *arrays: Array, **options: Unpack[Options]
    ) -> Task[tuple[Array, ...]]:
        """Send row `i` of each array to rank `destinations[i]`, or drop it if that is negative.

        Gives a new array for each, on the same side, with the rows that came here: by their source
        rank, and then in their order there. If one rank's arguments are wrong, as a destination
        past the last rank is, every rank raises the same `ValueError` or `TypeError`.
        """

        def read() -> tuple[Array, list[Array]]:
            is_listed = isinstance(destinations, list | tuple | range)
            ranks = _rows(destinations, options) if is_listed else destinations
            role = "each argument of migrate"
            return as_array(ranks, "destinations"), [as_array(each, role) for each in arrays]

        return self._endpoint.submit(Migrate(self._endpoint, read), options)

    def bcast_object(self, obj: Any = None, root: int = 0, **options: Unpack[Options]) -> Task[Any]:
        """Give every rank a copy of the `obj` of `root`, which is pickled now."""
        endpoint, root = self._endpoint, self._root(root)
        pickles = [_pickled(obj, options)] if root == endpoint.rank else []
        return endpoint.submit(BroadcastObject(endpoint, "bcast_object", pickles, root), options)

    def gather_object(self, obj: Any, root: int = 0, **options: Unpack[Options]) -> Task[Any]:
        """Give `root` the list of all ranks' `obj`, pickled now. The others get `None`."""
        gather = GatherObjects(
            self._endpoint, "gather_object", [_pickled(obj, options)], self._root(root)
        )
        return self._endpoint.submit(gather, options)

    def allgather_object(self, obj: Any, **options: Unpack[Options]) -> Task[list[Any]]:
        """As `gather_object`, for every rank."""
        gather = GatherObjects(self._endpoint, "allgather_object", [_pickled(obj, options)], None)
        return self._endpoint.submit(gather, options)

    def scatter_object(
        self, objects: Iterable[Any] | None = None, root: int = 0, **options: Unpack[Options]
    ) -> Task[Any]:
        """Give each rank its item of the root's `objects`, pickled now. The others pass `None`."""
        endpoint, root = self._endpoint, self._root(root)
        pickles = []
        if root == endpoint.rank:
            pickles = [] if objects is None else [_pickled(obj, options) for obj in objects]
            if len(pickles) != endpoint.size:
                raise ValueError(
                    f"the root has {len(pickles)} objects to scatter; "
                    f"give it one for each of the {endpoint.size} ranks"
                )
        scatter = ScatterObjects(endpoint, "scatter_object", pickles, root)
        return endpoint.submit(scatter, options)

    def _submit(self, collective: ArrayCollective, options: Options) -> Task[Any]:
        return self._endpoint.submit(collective, options)

    def _root(self, root: int) -> int:
        return checked_rank(self._endpoint, root, "root")

    def _gather(
        self,
        kind: type[Gather],
        label: str,
        x: Any,
        root: int | None,
        out: Array | None,
        options: Options,
    ) -> Task[Any]:
        endpoint = self._endpoint
        array, scalar = _operand(x, options)
        out = _out(out) if root in (None, endpoint.rank) else None
        if out is not None:
            rows = endpoint.size * (len(array) if array.ndim else 1)
            is_unknown = kind is UnevenGather and out.ndim
            check_out(out, (len(out) if is_unknown else rows, *array.shape[1:]), array.dtype)
        return self._submit(kind(endpoint, label, array, scalar, out, root), options)

    def _even_share(self, rows: Array, label: str) -> int:
        share, rest = divmod(len(rows), self._endpoint.size)
        if rest:
            raise ValueError(
                f"{label} cannot split the {len(rows)} rows of shape {rows.shape} evenly over "
                f"{self._endpoint.size} ranks; use {label}v, which takes counts"
            )
        return share

    def _counts(self, counts: Any, rows: Array) -> Sequence[int]:
        size = self._endpoint.size
        try:
            shares = [operator.index(count) for count in islice(counts, size + 1)]
        except TypeError:
            raise TypeError(f"counts must be ints, on the host, not {counts!r}") from None
        if len(shares) != size or min(shares) < 0 or sum(shares) != len(rows):
            raise ValueError(
                f"counts={shares} does not split {len(rows)} rows over {size} ranks; "
                "give one count of 0 or more for each rank, adding up to the rows"
            )
        return shares


def _allreduce(endpoint: Endpoint, x: Any, out: Any, op: Op, scalar: type | None) -> AllReduce:
    x, _, out = _reduction_arguments(x, op, out, {})
    return AllReduce(endpoint, "allreduce", x, scalar, out, op)


def _pickled(obj: object, options: Options) -> Array:
    check_ready(obj, options)
    return pickled(obj)


def _operand(x: Any, options: Options) -> tuple[Array, type | None]:
    """`x` as an array, and the kind of scalar that it was. Scalars and lists are read now."""
    if type(x) is np.ndarray and not x.dtype.hasobject:
        return x, None
    if dtype := _PYTHON_DTYPES.get(type(x)):
        try:
            return np.array(x, dtype), object
        except OverflowError:
            raise ValueError(f"{x} does not fit in an int64; use the calls for objects") from None
    if isinstance(x, np.generic):
        return as_array(np.array(x), "x"), np.generic
    if is_array(x) or type(x) is Declared:
        return as_array(x, "x"), None
    if isinstance(x, list | tuple | range | int | float):
        check_ready(x, options)
        array = np.array(host_values(x, "x"))
        if array.dtype.kind in "biufc":
            return array, None if array.ndim else object
    raise TypeError(
        f"x must be a number or an array, not {type(x).__name__}; "
        "bcast_object, gather_object and scatter_object take anything"
    )


def _rows(x: Any, options: Options) -> Array:
    array, _ = _operand(x, options)
    if not array.ndim:
        raise ValueError("a scalar has no rows to share out; pass an array with one axis or more")
    return array


def _out(out: Any) -> Array | None:
    return None if out is None else writable(as_array(out, "out="))


def _reduction_arguments(
    x: Any, op: Op, out: Any, options: Options
) -> tuple[Array, type | None, Array | None]:
    array, scalar = _operand(x, options)
    dtype = array.dtype
    if not isinstance(op, Op):
        raise TypeError(
            f"op must be aa.SUM, PROD, MIN, MAX, EXACT_SUM or aa.Op(combine, identity), not {op!r}"
        )
    if dtype.kind not in "biufc" or not dtype.isnative:
        raise TypeError(
            f"cannot reduce dtype {dtype}; use numbers or bools in the machine's byte order, "
            "and reduce the fields of a structured array one by one"
        )
    if op is MIN or op is MAX:
        op.result_dtype(dtype)  # raises for complex numbers
    elif op is EXACT_SUM and dtype.char in "gG":
        raise TypeError(f"EXACT_SUM adds numbers of up to 64 bits, not {dtype}; use SUM")
    if out is not None:
        out = _out(out)
        check_out(out, array.shape, reduced_dtype(op, dtype, out))
    return array, scalar, out
