"""Kernels and reductions on the CPU."""

from __future__ import annotations

import struct
from functools import partial as bind
from typing import Any

import numpy as np

from ... import _native
from ..._kernel import Kernel
from ..._kernel.cpu import CpuCode
from ..._kernel.extents import Faces, Irregular
from ..._kernel.planning import plan_extent
from ..._kernel.spec import KernelSpec, Ops
from ..._task import Operation, Task
from ..express import Express, MaybeExpress
from ..kernel_work import (
    COUNT_WORD,
    KernelWork,
    Placed,
    Target,
    checked_block,
    checked_grain,
    pack_address,
    refuse_shared_bytes,
)
from ..warm_up import WarmUp
from .lane import CpuOperation


class _Loaded(CpuCode):
    def __init__(self, spec: KernelSpec, hidden_params: tuple[Any, ...]) -> None:
        super().__init__(spec, hidden_params)
        partial_bytes = 0 if self.reduction is None else self.reduction.record.itemsize
        self.routine = _native.Routine(self.chunk, self.merge, partial_bytes, self.library)


class _Express(Express):
    def __init__(self, label: str, code: _Loaded) -> None:
        self.label, self.routine, self.exception = label, code.routine, code.exception

    def start(self, task: Task[Any]) -> None:
        raise AssertionError("express.c starts every task that has a routine")


_CPU = Target(None, None, _Loaded)


class Launch(KernelWork, CpuOperation):
    """A kernel over an extent. `routine` is None until the code and the plan are at hand."""

    __slots__ = (*KernelWork.SLOTS, "_packed")

    def __init__(
        self,
        kernel: Kernel,
        extent: Any,
        args: tuple[Any, ...],
        block: Any,
        grain: int | None,
        lane: Any,
        ops: Ops | None = None,
        out: Any = None,
    ) -> None:
        if block is not None:
            checked_block(block)  # Unused here, but a mistake should show on every backend.
        self.grain = 0 if grain is None else checked_grain(grain)
        self._packed = packed = self.prepare(_CPU, kernel, extent, args, ops, out)
        _, extent_words, words, self.extent = packed
        if ops is None and extent_words and (code := self._code.value):
            self.routine, self.words = code.routine, extent_words + words
            return
        self.routine = None
        if not extent_words:
            self.prepare_plan(extent, lane.threads, bind(_place, extent, lane.threads))
            if isinstance(extent, Faces):
                self.grain = 1  # Its positions are large groups of faces already.

    def start(self, task: Task[Any]) -> None:
        if self.routine is None:
            self._resolve()
        CpuOperation.start(self, task)

    def express(self, counts_itself: bool) -> MaybeExpress:
        if self.routine is None:
            return None
        express = _Express(self.label, self._code.get())
        _, express.prefix, _, express.count = self._packed
        express.size, express.grain = len(self.words), self.grain
        express.count_words = counts_itself << COUNT_WORD
        return express

    def make_ready(self) -> None:
        if self.routine is None:
            self._resolve()

    def _resolve(self) -> None:
        code = self.ready_code()
        out_words, extent_words, words, _ = self._packed
        if self._plan is not None:
            extent_words, phases, _ = self._plan.get()
            self.extent = struct.pack(f"{len(phases)}q", *phases)
        self.words = (out_words or self._destination()) + extent_words + words
        self.routine = code.routine

    def _destination(self) -> bytes:
        """The words that say where the result goes, when there is no `out`."""
        return b""

    def exception(self, error: int) -> BaseException:
        exception: BaseException = self._code.get().exception(error)
        return exception


class Reduction(Launch):
    __slots__ = ("_totals", "partial")

    partial: bool

    def _destination(self) -> bytes:
        self._totals = np.empty(1, self.reduction.record)
        return pack_address(_native.address(self._totals))

    def result(self) -> Any:
        return self.reduced(None if self._out else self._totals, self.partial)


def _place(extent: Irregular, threads: int) -> Placed:
    index_space, phases = plan_extent(extent, threads)
    return Placed(_native.pack((index_space,))[1], phases, index_space)


def launch(
    kernel: Any,
    extent: Any,
    args: tuple[Any, ...],
    block: Any,
    grain: int | None,
    shared_bytes: int,
    lane: Any,
) -> Operation:
    if shared_bytes:
        refuse_shared_bytes(shared_bytes)
    return Launch(kernel, extent, args, block, grain, lane)


def reduce(
    kernel: Kernel,
    extent: Any,
    args: tuple[Any, ...],
    op: Ops,
    out: Any,
    block: Any,
    grain: int | None,
    lane: Any,
    partial: bool = False,
) -> Operation:
    reduction = Reduction(kernel, extent, args, block, grain, lane, op, out)
    reduction.partial = partial
    return reduction


def compile(
    kernel: Any, args: tuple[Any, ...], lane: Any, extent: Any, op: Any, out: Any
) -> Operation:
    def make(extent: Any, op: Ops | None, out: Any) -> KernelWork:
        return Launch(kernel, extent, args, None, None, lane, op, out)

    return WarmUp(make, kernel, args, extent, op, out)
