"""What lowering a launch of an `@aa.kernel` involves on every backend: checks and compiling."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import prod
from operator import itemgetter
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from .._array import ArrayRef
from .._kernel import Kernel
from .._kernel.access import Access
from .._kernel.cuda_abi import MAX_BLOCK
from .._kernel.extents import LIMIT, Irregular
from .._kernel.ops import StandardOp
from .._kernel.signature import READ_ONLY, Array, parse, unsupported_dtype
from .._kernel.spec import KernelSpec, Ops, ReductionLayout, listed
from .._native import LaunchConfig, Template
from .._task import BackgroundInit
from .checks import checked_int

#: The word of a reduction without `out` that gets the address of its totals.
TOTALS_WORD = 1
_MAX_CUSTOM_OPS = 32


class Code(Protocol):
    reduction: ReductionLayout | None


C = TypeVar("C", bound=Code)


class Placed(NamedTuple):
    """The plan of an `Indices` or `Faces`, with its arrays where a device can read them."""

    words: bytes
    phases: tuple[int, ...]
    arrays: object


class Totals(NamedTuple):
    """The array that a reduction without `out` leaves its totals in, and how to read its result."""

    length: int
    dtype: np.dtype[Any]
    decode: Callable[[Any], object]


class _Variant(BackgroundInit[C]):
    """A kernel's code for one backend and one set of argument types."""

    def __init__(
        self,
        load: Callable[[KernelSpec, tuple[Any, ...]], C],
        spec: KernelSpec,
        hidden_params: tuple[Any, ...],
    ) -> None:
        self.access = Access(spec.body, spec.arguments, parse(hidden_params)[-1])
        super().__init__(partial(load, spec, hidden_params))


class KernelLowering(Generic[C]):
    """Checks a launch, and starts its compile and its extent's plan unless they are done.

    Templates keep it, so it keeps none of the call's arrays, nor its kernel or extent.
    """

    def __init__(
        self,
        config: LaunchConfig,
        backend: Hashable,
        load: Callable[[KernelSpec, tuple[Any, ...]], C],
        place: Callable[[Irregular], Placed],
    ) -> None:
        kernel, out = checked_kernel(config.kernel), config.out
        if config.shared_bytes:
            raise TypeError(
                f"shared_bytes={config.shared_bytes} is only for native CUDA kernels; "
                "an @aa.kernel takes its scratch memory from aa.local_array"
            )
        self.block = None if config.block is None else _checked_block(config.block)
        self.grain = None if config.grain is None else min(_positive(config.grain, "grain"), LIMIT)
        self.label, self.count, self.is_partial = kernel.name, config.count, config.is_partial
        self.extent_word, self.word_count = config.extent_word, config.word_count
        self.out_size = None if out is None else out.size
        if config.ops is not None:
            listed(config.ops)
            if out is not None:
                check_reduction_out(out, config.ops)

        key = (backend, config.hidden_params, config.signature, config.ops)
        variant = kernel.variants.get(key)
        if variant is None or variant.error is not None:  # The user may have mended a global.
            spec = KernelSpec(kernel.py_func, config.signature, config.ops)
            _forget_old_ops(kernel)
            variant = kernel.variants[key] = _Variant(load, spec, config.hidden_params)
        self._variant: _Variant[C] = variant

        self._plan: BackgroundInit[Placed] | None = None
        if isinstance(extent := config.extent, Irregular):
            plan_key = (backend, config.executor.threads)
            plan = extent.prepared.get(plan_key)
            if plan is None or plan.error is not None:
                plan = extent.prepared[plan_key] = BackgroundInit(partial(place, extent))
            self._plan = plan

    def template(self, build: Callable[[KernelLowering[C]], Template]) -> Template:
        """What `build` gives; or, while it would have to wait, a template that stands in for it."""
        needs: list[BackgroundInit[Any]] = [need for need in (self._variant, self._plan) if need]
        return template_after(needs, partial(build, self), self.label, self.written)

    def written(self) -> tuple[bool, ...]:
        return (True,) * (self.out_size is not None) + self._variant.access.written

    # The rest is for `build`.

    def code(self) -> C:
        code = self._variant.get()
        if code.reduction is not None and self.out_size is not None:
            code.reduction.check_out_size(self.out_size)
        return code

    def plan(self) -> Placed | None:
        return None if self._plan is None else self._plan.get()

    def constants(self) -> list[tuple[int, bytes]]:
        plan = self.plan()
        return [] if plan is None else [(self.extent_word, plan.words)]

    def totals(self, reduction: ReductionLayout) -> Totals:
        if self.is_partial:
            return Totals(1, reduction.record, lambda totals: (reduction, reduction.parts(totals)))
        if reduction.is_final and not reduction.is_tuple:  # the record starts with the result
            dtype = reduction.dtypes[0]
            return Totals(reduction.record.itemsize // dtype.itemsize, dtype, itemgetter(0))
        return Totals(1, reduction.record, reduction.values)


def _forget_old_ops(kernel: Kernel) -> None:
    """An `Op` of a closure may never come again, and its code must not pile up."""
    custom = [key for key in list(kernel.variants) if _has_custom_op(key)]
    if len(custom) >= _MAX_CUSTOM_OPS:
        for key in custom:
            kernel.variants.pop(key, None)
        kernel.templates.clear()


def _has_custom_op(key: Any) -> bool:
    ops = key[-1]
    return ops is not None and not all(isinstance(op, StandardOp) for op in listed(ops))


def template_after(
    needs: Sequence[BackgroundInit[Any]],
    build: Callable[[], Template],
    label: str,
    written: Sequence[bool] | Callable[[], Sequence[bool]],
    *,
    is_copy: bool = False,
    is_reusable: bool = True,
) -> Template:
    """What `build` gives once all it `needs` is there. Their failure is each task's own."""
    if all(need.value is not None for need in needs):
        return build()
    return Template(
        label,
        written=written,
        build=build,
        prerequisites=tuple(task for need in needs for task in need.prerequisites),
        is_copy=is_copy,
        is_reusable=is_reusable,
    )


def checked_kernel(kernel: object) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"{kernel!r} is not an @aa.kernel; decorate a Python function with that. "
            "Native CUDA kernels work only with `launch`, on a CUDA queue"
        )
    return kernel


def _checked_block(block: Any) -> int:
    """The threads of a block. An `@aa.kernel` has no use for their shape."""
    sides = [_positive(side, "block") for side in (block if isinstance(block, tuple) else (block,))]
    if prod(sides) > MAX_BLOCK:
        raise ValueError(f"block={block} is too large: a block has at most {MAX_BLOCK} threads")
    return prod(sides)


def _positive(value: object, name: str) -> int:
    number = checked_int(value, name)
    if number < 1:
        raise ValueError(f"{name} must be at least 1, not {number}; leave it out for the default")
    return number


def check_reduction_out(out: ArrayRef, ops: Ops) -> None:
    if out.dtype.names or unsupported_dtype(Array(out.dtype, 0, 0)) is not None:
        raise TypeError(f"out= cannot have dtype {out.dtype}; use that of the kernel's values")
    if not out.size or (isinstance(ops, tuple) and out.size != len(ops)):
        raise ValueError(
            f"out= has {out.size} elements, and op= has {len(listed(ops))}; "
            "pass a view with one element for each value that the kernel returns"
        )
    if out.flags & READ_ONLY:
        raise ValueError("out= is read-only; pass a writable array")
