"""What lowering a launch of an `@aa.kernel` involves on every backend: checks and compiling."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import prod
from operator import itemgetter
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from .._array import ArrayRef
from .._errors import CompileError
from .._kernel import Kernel
from .._kernel.access import Access
from .._kernel.cuda_abi import MAX_BLOCK
from .._kernel.extents import LIMIT, Irregular
from .._kernel.ops import Along, Ops, listed
from .._kernel.signature import READ_ONLY, Array, unsupported_dtype
from .._kernel.spec import KernelSpec, ReductionLayout
from .._native import Captures, LaunchConfig, Template
from .._task import BackgroundInit
from .checks import checked_int

#: The word of a reduction without `out` that gets the address of its totals. Work along an axis
#: has its `Split` there instead.
TOTALS_WORD = 1


class Code(Protocol):
    reduction: ReductionLayout | None


C = TypeVar("C", bound=Code)
#: Captured numbers, by their slots.
_Numbers = dict[int, Any]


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


class _Variant(Generic[C]):
    """A source's code for one backend and one set of argument types.

    Captured numbers that have changed are passed with each launch. But one of them may be needed as
    a constant, say for the shape of a `local_array`, and only compiling shows that. So launches
    `join` while the compiler runs. If it comes to that, each gets code for its own values, and the
    kernel is frozen with those as constants from then on.
    """

    def __init__(self, load: Callable[[KernelSpec], C], config: LaunchConfig) -> None:
        self._spec = spec = spec_of(config)
        self.access = Access(spec)
        #: The code that serves every launch, once there is such.
        self.code: C | None = None
        self._lock = threading.Lock()
        self._joined: list[_Numbers] | None = [_numbers_in(config)]
        self._with_constants: dict[str, C | CompileError] = {}
        self._needed: list[int] = []
        found_needed = partial(_freeze_again, config.kernel.needed_as_constants, config.captures)
        self.compiling = BackgroundInit(partial(self._compile, load, found_needed))

    def join(self, numbers: _Numbers) -> bool:
        """Say whether it will have code for a launch with these captured numbers."""
        if self.compiling.error is not None:
            return False
        with self._lock:
            if self._joined is not None and numbers:
                self._joined.append(numbers)
            return self._joined is not None or self.code is not None

    def code_for(self, numbers: _Numbers) -> C:
        self.compiling.get()
        code = self.code or self._with_constants[repr(self._constants_among(numbers))]
        if isinstance(code, CompileError):
            raise CompileError(*code.args) from code.__cause__
        return code

    def _compile(
        self, load: Callable[[KernelSpec], C], found_needed: Callable[[list[int]], None]
    ) -> bool:
        try:
            self.code = load(self._spec)
        except CompileError:
            if not self._spec.source.number_slots:
                raise
            self._compile_with_constants(load, found_needed)
        finally:
            with self._lock:
                self._joined = None
        return True

    def _compile_with_constants(
        self, load: Callable[[KernelSpec], C], found_needed: Callable[[list[int]], None]
    ) -> None:
        def attempt(constants: _Numbers) -> C | CompileError:
            try:
                return load(self._spec.with_constants(constants))
            except CompileError as error:
                return error

        assert self._joined is not None
        needed = self._joined[0]
        load(self._spec.with_constants(needed))  # If this fails too, the fault lies elsewhere.
        for slot in list(needed):
            others = {other: value for other, value in needed.items() if other != slot}
            if others and not isinstance(attempt(others), CompileError):
                needed = others
        self._needed = list(needed)
        found_needed(self._needed)
        while True:
            with self._lock:
                if not self._joined:
                    self._joined = None
                    return
                constants = self._constants_among(self._joined.pop())
            if repr(constants) not in self._with_constants:
                self._with_constants[repr(constants)] = attempt(constants)

    def _constants_among(self, numbers: _Numbers) -> _Numbers:
        return {slot: numbers[slot] for slot in self._needed}


def _numbers_in(config: LaunchConfig) -> _Numbers:
    return {slot: config.captured[slot] for slot in config.captures.source.number_slots}


def _freeze_again(needed_as_constants: set[Hashable], captures: Captures, slots: list[int]) -> None:
    needed_as_constants.update(captures.source.places[slot] for slot in slots)
    captures.is_outdated = True


def spec_of(config: LaunchConfig) -> KernelSpec:
    types = config.hidden_params, config.signature, config.captured_signature
    return KernelSpec(config.captures.source, *types, config.along)


def checked_options(config: LaunchConfig) -> tuple[int | None, int | None]:
    """Check all of a launch but its arguments, and give its block and its grain."""
    checked_kernel(config.kernel)
    if config.shared_bytes:
        raise TypeError(
            f"shared_bytes={config.shared_bytes} is only for native CUDA kernels; "
            "an @aa.kernel takes its scratch memory from aa.local_array"
        )
    block = None if config.block is None else _checked_block(config.block)
    grain = None if config.grain is None else min(_positive(config.grain, "grain"), LIMIT)
    if config.along is not None and config.along.is_scan and len(config.outs) != 1:
        raise TypeError(f"out= of a scan is one array, not a tuple of {len(config.outs)}")
    for out in config.outs:
        if config.along is None:
            check_reduction_out(out, config.ops)
        else:
            _check_out_dtype(out)
    return block, grain


class KernelLowering(Generic[C]):
    """Checks a launch, and starts its compile and its extent's plan unless they are done.

    Templates keep it, so it keeps none of the call's arrays, nor its kernel or extent.
    """

    def __init__(
        self,
        config: LaunchConfig,
        backend: Hashable,
        load: Callable[[KernelSpec], C],
        place: Callable[[Irregular], Placed],
    ) -> None:
        self.block, self.grain = checked_options(config)
        self.label, self.count = config.kernel.name, config.count
        self.extent_word, self.word_count = config.extent_word, config.word_count
        self.is_partial, self.out_sizes = config.is_partial, [out.size for out in config.outs]
        self.along: Along | None = config.along
        self.size_bits = config.size_bits
        self._numbers, self._uploads = _numbers_in(config), config.uploads

        variants = config.captures.source.variants
        types = config.hidden_params, config.signature, config.captured_signature
        key = (backend, self.along, *types)
        variant = variants.get(key)
        # A failed compile is tried again, since its cause may have been mended meanwhile.
        if variant is None or not variant.join(self._numbers):
            variant = variants[key] = _Variant(load, config)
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
        needs = [self._variant.compiling, *self._uploads, *filter(None, [self._plan])]
        return template_after(
            needs, partial(build, self), self.label, self.written, is_reusable=self.is_reusable
        )

    @property
    def is_reusable(self) -> bool:
        """Whether its code is sure to serve other values of the captured numbers."""
        return not self._numbers or self._variant.code is not None

    def written(self) -> tuple[bool, ...]:
        return (True,) * len(self.out_sizes) + self._variant.access.written

    # The rest is for `build`.

    def code(self) -> C:
        for upload in self._uploads:
            upload.get()
        code = self._variant.code_for(self._numbers)
        if code.reduction is not None and self.out_sizes and self.along is None:
            code.reduction.check_out_size(*self.out_sizes)
        return code

    def plan(self) -> Placed | None:
        return None if self._plan is None else self._plan.get()

    def constants(self, split: tuple[int, ...] = ()) -> list[tuple[int, bytes]]:
        if split:
            return [(TOTALS_WORD, struct.pack(f"{len(split)}q", *split))]
        plan = self.plan()
        return [] if plan is None else [(self.extent_word, plan.words)]

    def totals(self, reduction: ReductionLayout) -> Totals:
        if self.is_partial:
            return Totals(1, reduction.record, lambda totals: (reduction, reduction.parts(totals)))
        if reduction.is_final and not reduction.is_tuple:  # the record starts with the result
            dtype = reduction.dtypes[0]
            return Totals(reduction.record.itemsize // dtype.itemsize, dtype, itemgetter(0))
        return Totals(1, reduction.record, reduction.values)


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


def _check_out_dtype(out: ArrayRef) -> None:
    if out.dtype.names or unsupported_dtype(Array(out.dtype, 0, 0)) is not None:
        raise TypeError(f"out= cannot have dtype {out.dtype}; use that of the kernel's values")


def check_reduction_out(out: ArrayRef, ops: Ops) -> None:
    _check_out_dtype(out)
    if not out.size or (isinstance(ops, tuple) and out.size != len(ops)):
        raise ValueError(
            f"out= has {out.size} elements, and op= has {len(listed(ops))}; "
            "pass a view with one element for each value that the kernel returns"
        )
    if out.flags & READ_ONLY:
        raise ValueError("out= is read-only; pass a writable array")
