"""Choosing how to make a copy that involves a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..._array import Array, ArrayRef, View
from ..._array.layout import copy_axes, is_one_block
from ..._native import DST_WORD, SRC_WORD, CopyCommand, Template
from ..._task import Operation, Procedure, Steps, Task, step
from ..cpu.lowering import HostThreadCopy
from .pageable import PageableCopy
from .strided import copy_template

if TYPE_CHECKING:
    from .backend import CudaBackend


class _Relay(Procedure):
    """Operations that run one after another, each on a GPU of its own."""

    label = "memcpy"
    is_copy = True

    def __init__(
        self, legs: list[tuple[CudaBackend, Operation]], dst: Array, src: Array, result: object
    ) -> None:
        self._legs, self._dst, self._src, self._result = legs, dst, src, result

    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return (self._src,), (self._dst,)

    def steps(self, task: Task[Any]) -> Steps[object]:
        for backend, operation in self._legs:
            yield step(operation, backend.open_executor())
        return self._result


def lower_copy(
    here: CudaBackend,
    dst: ArrayRef,
    src: ArrayRef,
    rows: int | None,
    may_overlap: bool,
    fresh: bool,
    result: object,
) -> Template | Operation:
    owner = dst.device or src.device
    if owner is None:
        return HostThreadCopy(dst.owner, src.owner, result)
    if dst.device and src.device and dst.device is not src.device:
        return _between_devices(dst, src, result)
    if owner is not here:
        leg = owner.copy(dst.owner, src.owner, fresh=fresh)
        return _Relay([(owner, leg)], dst.owner, src.owner, result)
    if dst.size and not (dst.pointer and src.pointer):
        return PageableCopy(here, dst.owner, src.owner, fresh, result)
    return copy_template(here.gpu, dst, src, rows, may_overlap)


def _between_devices(dst: ArrayRef, src: ArrayRef, result: object) -> Template | Operation:
    """Only whole blocks cross, because kernels cannot reach every other GPU's memory."""
    target, source, itemsize = dst.device, src.device, dst.dtype.itemsize
    if is_one_block(copy_axes(View(*dst.region), View(*src.region)), itemsize):
        across = CopyCommand(DST_WORD, SRC_WORD, itemsize, (target.gpu.context, source.gpu.context))
        # Not every driver can capture a copy between two GPUs.
        return Template("memcpy", [across], (True, False), is_copy=True, is_capturable=False)
    packed, arrived = source.scratch(src.shape, src.dtype), target.scratch(src.shape, src.dtype)
    legs = [
        (source, source.copy(packed, src.owner)),
        (target, target.copy(arrived, packed)),
        (target, target.copy(dst.owner, arrived)),
    ]
    return _Relay(legs, dst.owner, src.owner, result)
