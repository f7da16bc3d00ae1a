"""A queue's methods for running code."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol, SupportsIndex, TypeAlias, TypeVar, overload

from .._array import Array
from .._backend import MARKER, Grid
from .._backend.checks import checked_int
from .._backend.warm_up import WarmUp, returns_a_value
from .._kernel import EXACT_SUM, SUM, Extent, Kernel, Op
from .._kernel.ops import Along
from .._native import TaskArgument
from .._task import After, Operation, Task, dependencies, host_call
from .._task.host import is_async
from .base import BaseQueue

T = TypeVar("T")


class Ranks(Protocol):
    """What `launch_reduce` needs of a `Comm`."""

    def _begin_collective(self) -> bool:
        """Raise unless the caller may submit one now, and say whether there are other ranks."""

    def _reduce_across(
        self, queue: Any, local: Operation, op: Op | tuple[Op, ...], out: Any
    ) -> Operation:
        """The collective that runs the partial reduction `local` and combines its results."""


class _RawKernel(Protocol):
    def __call__(self, grid: Any, block: Any, args: Any, /) -> object: ...

    @property
    def attributes(self) -> object: ...


class _JitKernel(Protocol):
    def __call__(self, *args: Any, **options: Any) -> object: ...

    def __getitem__(self, grid_and_block: Any, /) -> object: ...


class _CoreKernel(Protocol):
    @property
    def arguments_info(self) -> object: ...


#: Other libraries' kernels, by what tells them from a function that lacks its `@aa.kernel`.
NativeKernel: TypeAlias = _RawKernel | _JitKernel | _CoreKernel


class WorkMethods(BaseQueue):
    def launch(
        self,
        kernel: Kernel | NativeKernel,
        extent: Extent | Grid,
        *args: Any,
        block: int | tuple[int, ...] | None = None,
        grain: int | None = None,
        shared_bytes: int = 0,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
        priority: int = 0,
    ) -> Task[None]:
        """Run `kernel` once for each index of `extent`.

        Scalars are read now, arrays when the task runs; all are kept alive until it ends. A Task
        among `args` is waited for and replaced by its result. A first launch compiles in the
        background. `block` is the threads of a GPU block, and `grain` the indices of a GPU thread
        or a CPU chunk. On CUDA, `kernel` may also be a `cupy.RawKernel`, a `cuda.core.Kernel`, or
        a `cupyx.jit` or `numba.cuda.jit` kernel; only those take a `Grid` and `shared_bytes`.
        """
        executor = self._executor
        try:
            work = self._backend.launch(executor, kernel, extent, args, block, grain, shared_bytes)
        except TaskArgument:
            call = (executor, kernel, extent, args, block, grain, shared_bytes)
            work, after = self._deferred(_name_of(kernel), after, self._later(kernel), *call)
        return self._submit(work, after, name, timed, keep, priority)

    def launch_reduce(
        self,
        kernel: Kernel,
        extent: Extent,
        *args: Any,
        op: Op | tuple[Op, ...] = SUM,
        axis: int | None = None,
        out: Array | None = None,
        comm: Ranks | None = None,
        block: int | None = None,
        grain: int | None = None,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
        priority: int = 0,
    ) -> Task[Any]:
        """Run `kernel` once for each index, and combine what it returns with `op`.

        For a kernel that returns k values, `op` is one operator or k. The Task gives the value or
        the tuple; with `out`, k elements on the device, the values go there and it gives `out`.
        `comm` also combines across ranks, which makes the call a collective.

        With `axis`, it combines along that axis of a tuple extent only. `out` then has the shape
        of the other axes, and for a kernel that returns a tuple it is a tuple of such arrays.
        """
        if op is None:
            raise TypeError("op must be an operator such as aa.SUM, not None; or use `launch`")
        along = None if axis is None else _along_axis(axis, extent, out, comm)
        if out is None and self._recording is not None:
            raise self._recording.refuse(
                "a replay gives no results", "pass out=, an array for the values of the reduction"
            )
        if comm is not None:
            if not hasattr(comm, "_reduce_across"):
                raise TypeError(
                    f"comm= takes an asyncaccel Comm, not {type(comm).__name__}; "
                    "wrap an mpi4py communicator with aa.Comm(...)"
                )
            if isinstance(out, Task):
                raise TypeError("with comm=, out= cannot be a Task; await it, and pass its result")
        across = comm if comm is not None and comm._begin_collective() else None
        local_out, is_partial = (None, True) if across else (out, False)
        options = (block, grain, 0, op, local_out, is_partial, along)
        call = (self._executor, kernel, extent, args, *options)
        try:
            work = self._backend.launch(*call)
        except TaskArgument:
            work, after = self._deferred(_name_of(kernel), after, self._later(kernel, op), *call)
        if across is not None:
            work = across._reduce_across(self, work, op, out)
        return self._submit(work, after, name, timed, keep, priority)

    def launch_scan(
        self,
        kernel: Kernel,
        n: SupportsIndex,
        *args: Any,
        out: Array,
        op: Op = SUM,
        inclusive: bool = True,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
        priority: int = 0,
    ) -> Task[Any]:
        """Set `out[i]` to the combination of what `kernel` returns for 0 to `i`, and give `out`.

        If not `inclusive`, that is for 0 to `i - 1`, so `out[0]` is the identity of `op`. Each
        value is converted to the dtype of `out`, whose shape is `(n,)`. The kernel runs once for
        each index, and may read `out` only at its own.
        """
        along = _scan(n, op, out, inclusive)
        call = (self._executor, kernel, n, args, None, None, 0, op, out, False, along)
        try:
            work = self._backend.launch(*call)
        except TaskArgument:
            work, after = self._deferred(_name_of(kernel), after, self._later(kernel, op), *call)
        return self._submit(work, after, name, timed, keep, priority)

    def _later(self, kernel: object, ops: object = None) -> Callable[..., Operation]:
        """Binds a launch that has to wait, with the values that the kernel captures now."""
        captured = None
        if isinstance(kernel, Kernel):
            captured = self._backend.capture(self._executor, kernel, ops)
        return partial(self._backend.launch, captured=captured)

    def compile(
        self,
        kernel: Kernel | NativeKernel,
        *args: Any,
        extent: Extent | None = None,
        op: Op | tuple[Op, ...] | None = None,
        out: Array | None = None,
        axis: int | None = None,
        inclusive: bool | None = None,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
        priority: int = 0,
    ) -> Task[None]:
        """Compile `kernel` for arguments of these types and layouts, without running it.

        The code of an `@aa.kernel` also depends on the kind of `extent`, and on a reduction's `op`
        and `out`. Without them it is compiled for a plain extent with as many axes as its index
        needs, and for `SUM` if it returns a value. For a reduction along an axis give `axis`, and
        for a scan `inclusive`, each with the `extent` and `out` of a launch.
        """
        warm_up: Operation
        if isinstance(kernel, Kernel):
            if op is None and (out is not None or returns_a_value(kernel)):
                op = SUM
            if extent is None and (axis, inclusive) != (None, None):
                raise TypeError("with axis= or inclusive=, compile needs the launch's extent= too")
            along = None if axis is None else _along_axis(axis, extent, out, None)
            if inclusive is not None:
                along = _scan(extent, op, out, inclusive)
            later = self._later(kernel, op)
            bind = partial(later, self._executor, kernel, ops=op, out=out, along=along)
            warm_up = WarmUp(bind, kernel.name, args, extent)
        else:
            warm_up = self._backend.launch(self._executor, kernel, Grid(0, 1), args)
        return self._submit(warm_up, after, name, timed, keep, priority)

    def call(
        self,
        fn: Callable[..., T],
        *args: Any,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
        priority: int = 0,
    ) -> Task[T]:
        """Run array-library code off the loop, with this queue's stream current.

        The Task gives the result of `fn` once the device work that it started has ended. A Task
        among `args` is waited for and replaced by its result.
        """
        _check_function(fn)
        call = self._backend.call(fn, args)
        if is_async(fn):
            raise TypeError(f"call cannot await {call.label}; give an `async def` to host_task")
        return self._submit(call, _with_tasks(after, args), name, timed, keep, priority)

    @overload
    def host_task(
        self,
        fn: Callable[..., Coroutine[Any, Any, T]],
        *args: Any,
        detached: bool = False,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
        priority: int = 0,
    ) -> Task[T]: ...

    @overload
    def host_task(
        self,
        fn: Callable[..., T],
        *args: Any,
        detached: bool = False,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
        priority: int = 0,
    ) -> Task[T]: ...

    def host_task(
        self,
        fn: Callable[..., Any],
        *args: Any,
        detached: bool = False,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
        priority: int = 0,
    ) -> Task[Any]:
        """Run `fn` once earlier work has ended: on a thread, or if `async` on the caller's loop.

        Later work waits for it unless it is `detached`. A Task among `args` is waited for and
        replaced by its result.
        """
        _check_function(fn)
        return self._submit(
            host_call(fn, args), _with_tasks(after, args), name, timed, keep, priority, detached
        )

    def marker(
        self,
        *,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
        priority: int = 0,
    ) -> Task[None]:
        """A Task that ends when earlier work has, and that later work follows, with its `after`."""
        return self._submit(MARKER, after, name, timed, keep, priority)


def _along_axis(axis: object, extent: object, out: object, comm: object) -> Along:
    number = checked_int(axis, "axis")
    if not isinstance(extent, tuple):
        raise TypeError(
            f"axis={axis} needs a tuple extent, such as an array's shape, not {extent!r}"
        )
    if not -len(extent) <= number < len(extent):
        raise ValueError(f"axis={axis} is out of range for an extent of {len(extent)} axes")
    if out is None:
        raise TypeError(f"axis={axis} needs out=, an array with the shape of the other axes")
    if comm is not None:
        raise TypeError("axis= cannot go with comm=; reduce into out=, and pass that to allreduce")
    return Along(number % len(extent))


def _scan(n: object, op: object, out: object, inclusive: object) -> Along:
    checked_int(n, "the length of a scan")
    if not isinstance(op, Op):
        raise TypeError(f"a scan takes one operator, such as aa.SUM, not {op!r}")
    if op is EXACT_SUM:
        raise ValueError("a scan cannot use EXACT_SUM; SUM gives the same bits on every run")
    if out is None:
        raise TypeError(f"a scan needs out=, an array of shape ({n},)")
    return Along(0, True, bool(inclusive))


def _name_of(kernel: object) -> str:
    return str(getattr(kernel, "name", None) or getattr(kernel, "__name__", "kernel"))


def _with_tasks(after: After, args: tuple[Any, ...]) -> tuple[Task[Any], ...]:
    return (*dependencies(after, recorded=True), *(arg for arg in args if isinstance(arg, Task)))


def _check_function(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(
            f"expected a function, not {type(fn).__name__}; pass it uncalled, then its arguments"
        )
    if getattr(fn, "targetoptions", {}).get("nopython") and not fn.targetoptions.get("nogil"):
        warnings.warn(
            f"{fn.__name__} was compiled by Numba without nogil=True, so it stalls the event loop",
            RuntimeWarning,
            stacklevel=3,
        )
