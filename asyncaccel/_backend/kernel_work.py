"""What launching an `@aa.kernel` involves on every backend: checks, packing and preparation."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from .. import _native
from .._kernel import Kernel
from .._kernel.access import Access
from .._kernel.cuda_abi import MAX_BLOCK
from .._kernel.extents import LIMIT, Irregular, regular
from .._kernel.frozen import rebuild_tuple
from .._kernel.signature import READ_ONLY, parse, unsupported_dtype
from .._kernel.spec import KernelSpec, Ops, ReductionLayout, listed
from .._task import Operation, Preparation
from .._task.declared import Declared, operands_in, split_operands
from .arrays import as_array, is_array
from .checks import checked_int

pack_address = struct.Struct("Q").pack
_pack_line = struct.Struct("2q").pack
#: Which word of an int extent is that int.
COUNT_WORD = 1
_LINE = _native.pack(((0, 0),))[0]
_RECORD_ADDRESS = _native.pack((0,))[0]


class Target(NamedTuple):
    """How one device takes arrays and makes code."""

    #: These two are for `_native.pack`. The CPU has neither.
    gpu: int | None
    describe: Callable[[Any], tuple[Any, ...]] | None
    #: Takes the spec and the signature of the words before the arguments. Runs off the loop.
    build: Callable[[KernelSpec, tuple[Any, ...]], Any]


class Placed(NamedTuple):
    """The plan of an `Indices` or `Faces`, with its arrays where a device can read them."""

    words: bytes
    phases: tuple[int, ...]
    arrays: object


class _Variant(Preparation[Any]):
    """A kernel's code for one target and one set of argument types."""

    def __init__(self, target: Target, spec: KernelSpec, hidden_params: tuple[Any, ...]) -> None:
        self.access = Access(spec.body, spec.arguments, hidden_params)
        super().__init__(partial(target.build, spec, hidden_params))


class KernelWork(Operation):
    """A launch or a reduction. Its code, and its extent's plan, may still be in the making."""

    __slots__ = ()
    #: For the subclasses to declare, as they have another base with slots.
    SLOTS = ("_args", "_code", "_declared", "_kernel", "_out", "_plan", "prerequisites")

    _kernel: Kernel
    _args: tuple[Any, ...]
    #: The arguments as given; set only if some had to be converted, as `read` and `write` are.
    _declared: tuple[Any, ...]
    _code: _Variant
    _plan: Preparation[Placed] | None
    #: The user's `out`, and the same as an array.
    _out: tuple[Any, Any] | None

    def prepare(
        self: Any,
        target: Target,
        kernel: Kernel,
        extent: Any,
        args: tuple[Any, ...],
        ops: Ops | None = None,
        out: Any = None,
    ) -> tuple[bytes, bytes, bytes, int]:
        """Check the call, and start compiling unless that is done.

        Gives the words of `out`, the extent and the arguments, and the number of indices.
        An irregular extent has no words yet: the subclass must call `prepare_plan`.
        """
        if type(extent) is int and 0 <= extent < LIMIT:
            hidden_params, extent_words, count = _LINE, _pack_line(0, extent), extent
        else:
            hidden_params, extent_words, count = _pack_extent(extent)
        try:
            signature, words = _native.pack(args, target.describe, target.gpu)
        except LookupError:
            self._declared = args
            args, signature, words = _pack_foreign(args, target)

        self._out, out_words = None, b""
        if out is not None:
            array = as_array(out, "out=")
            _, destination, out_words = _pack_foreign((array,), target)
            self._out, hidden_params = (out, array), destination + hidden_params
        elif ops is not None:
            hidden_params = _RECORD_ADDRESS + hidden_params

        key = (target.gpu, hidden_params, signature, ops)
        try:
            code = kernel.variants[key]
        except (AttributeError, KeyError, TypeError):
            code = None
        if code is None or code.error is not None:  # The user may have mended a global.
            code = _start_compiling(target, kernel, key, self._out and self._out[1])
        if self._out is not None and code.value is not None:
            code.value.reduction.check_out_size(self._out[1].size)
        self._kernel, self._args, self._code, self._plan = kernel, args, code, None
        self.prerequisites = code.prerequisites
        return out_words, extent_words, words, count

    def prepare_plan(
        self: Any, extent: Irregular, key: Hashable, place: Callable[[], Placed]
    ) -> None:
        plan = extent.prepared.get(key)
        if plan is None or plan.error is not None:
            plan = extent.prepared[key] = Preparation(place)
        self._plan = plan
        self.prerequisites += plan.prerequisites

    def ready_code(self) -> Any:
        """The compiled code, once the prerequisites have ended; or else its failure."""
        code = self._code.get()
        if self._out is not None:
            code.reduction.check_out_size(self._out[1].size)
        return code

    @property
    def label(self) -> str:
        return self._kernel.name

    @property
    def reduction(self) -> ReductionLayout:
        """The ops and dtypes of a reduction that has started."""
        reduction: ReductionLayout = self._code.get().reduction
        return reduction

    def reduced(self, totals: Any, partial: bool) -> Any:
        """The result of a reduction that has ended, and has filled either `out` or `totals`."""
        if self._out is not None:
            return self._out[0]
        return self.reduction.parts(totals) if partial else self.reduction.values(totals)

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        args, access, declared = self._args, self._code.access, getattr(self, "_declared", None)
        if declared is None and (positions := access.positions):
            reads, writes = [args[k] for k in positions[0]], [args[k] for k in positions[1]]
        else:
            operands = operands_in(args)
            if declared is not None:
                pairs = zip(operands_in(declared), operands, strict=True)
                operands = [given if type(given) is Declared else array for given, array in pairs]
            reads, writes = split_operands(operands, access.written)
        return reads, writes if self._out is None else [*writes, self._out[1]]


def checked_block(block: Any) -> int:
    """The threads of a block. An `@aa.kernel` has no use for their shape."""
    sides = [_positive(side, "block") for side in (block if isinstance(block, tuple) else (block,))]
    if prod(sides) > MAX_BLOCK:
        raise ValueError(f"block={block} is too large: a block has at most {MAX_BLOCK} threads")
    return prod(sides)


def checked_grain(grain: Any) -> int:
    return min(_positive(grain, "grain"), LIMIT)


def refuse_shared_bytes(shared_bytes: int) -> None:
    raise TypeError(
        f"shared_bytes={shared_bytes} is only for native CUDA kernels; "
        "an @aa.kernel takes its scratch memory from aa.local_array"
    )


def _positive(value: Any, name: str) -> int:
    number = checked_int(value, name)
    if number < 1:
        raise ValueError(f"{name} must be at least 1, not {number}; leave it out for the default")
    return number


def _pack_extent(extent: Any) -> tuple[tuple[Any, ...], bytes, int]:
    if isinstance(extent, Irregular):
        return _native.pack((extent.blank,))[0], b"", len(extent)
    index_space, count = regular(extent)
    return *_native.pack((index_space,)), count


def _pack_foreign(
    args: tuple[Any, ...], target: Target
) -> tuple[tuple[Any, ...], tuple[Any, ...], bytes]:
    """Pack values of which some may be other libraries' arrays, and give them as converted."""
    try:
        return args, *_native.pack(args, target.describe, target.gpu)
    except LookupError:
        args = _converted(args)
    try:
        return args, *_native.pack(args, target.describe, target.gpu)
    except LookupError:
        raise TypeError(
            "an array is on a GPU and the queue on the CPU; "
            "use a queue of that GPU, or fetch the array with to_host"
        ) from None


def _converted(value: Any) -> Any:
    if type(value) is Declared:
        value = value.array
    if isinstance(value, tuple):
        return rebuild_tuple(value, [_converted(item) for item in value])
    try:
        _native.pack((value,))
    except LookupError:
        if not is_array(value):
            raise TypeError(
                f"a kernel takes numbers, arrays and tuples of those, not {type(value).__name__}; "
                "make a list into a tuple or an array, and await a Task for its result"
            ) from None
        return as_array(value)
    return value


def check_kernel(kernel: object) -> None:
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"{kernel!r} is not an @aa.kernel; decorate a Python function with that. "
            "Native CUDA kernels work only with `launch`, on a CUDA queue"
        )


def _start_compiling(target: Target, kernel: Kernel, key: Any, out: Any) -> Preparation[Any]:
    check_kernel(kernel)
    _, hidden_params, signature, ops = key
    spec = KernelSpec(kernel.py_func, signature, ops)
    if out is not None:
        packed: Any = parse(hidden_params)[0]
        check_reduction_out(packed, out.size, ops)
        if packed.flags & READ_ONLY:
            raise ValueError("out= is read-only; pass a writable array")
    code = kernel.variants[key] = _Variant(target, spec, hidden_params)
    return code


def check_reduction_out(out: Any, size: int, ops: Ops) -> None:
    if out.dtype.names or unsupported_dtype(out) is not None:
        raise TypeError(f"out= cannot have dtype {out.dtype}; use that of the kernel's values")
    if not size or (isinstance(ops, tuple) and size != len(ops)):
        raise ValueError(
            f"out= has {size} elements, and op= has {len(listed(ops))}; "
            "pass a view with one element for each value that the kernel returns"
        )
