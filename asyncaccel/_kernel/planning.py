"""The order in which a device runs the indices of an `Indices` or `Faces`."""

from __future__ import annotations

from typing import NamedTuple

from .colouring import plan_faces
from .extents import Faces, Grouped, Indices, Irregular, Listed, as_listed


class ExtentPlan(NamedTuple):
    """The indices at each position. Positions between two `phases` may run at once."""

    index_space: Listed | Grouped
    phases: tuple[int, ...]


def plan_extent(extent: Irregular, threads: int | None) -> ExtentPlan:
    """A plan in host arrays for so many CPU threads, or for a GPU if None. May be slow."""
    if isinstance(extent, Indices):
        return ExtentPlan(as_listed(extent.ids), (0, len(extent)))
    assert isinstance(extent, Faces)
    order, spans, phases = plan_faces(extent._cells, threads)
    if extent._subset is not None:
        order = extent._subset if order is None else extent._subset[order]
    no_ids = extent.blank[-1]
    ids = no_ids if order is None else order.astype(no_ids.dtype, copy=False)
    return ExtentPlan(Grouped(spans.astype(ids.dtype, copy=False), ids), phases)
