"""A picture of a profile. Only this module imports matplotlib."""

from __future__ import annotations

from collections import defaultdict

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .events import TaskEvent, tracks

#: One for each of the names that took longest; the rest are grey.
_COLOURS = [f"tab:{name}" for name in ("blue", "orange", "green", "red", "purple", "brown", "cyan")]
_REST = "tab:gray"
_MAX_HEIGHT_INCHES = 40


# Names are users' text, in which a dollar sign is not mathematics.
@matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})
def draw(events: list[TaskEvent]) -> Figure:
    rows = tracks(events)
    seconds: defaultdict[str, float] = defaultdict(float)
    for event in events:
        seconds[event.name] += event.ended - event.started
    longest = sorted(seconds, key=lambda name: -seconds[name])
    colours = dict(zip(longest, _COLOURS, strict=False))
    first = min((event.started for event in events), default=0.0)

    height = min(_MAX_HEIGHT_INCHES, 1.3 + 0.38 * len(rows))
    figure = Figure(figsize=(10, height), dpi=120, layout="constrained")
    axes = figure.subplots()
    for position, row in enumerate(rows):
        bars = [(1e3 * (e.started - first), 1e3 * (e.ended - e.started)) for e in row.events]
        paint = [colours.get(event.name, _REST) for event in row.events]
        # The outline keeps tasks in sight that are shorter than a pixel.
        axes.broken_barh(
            bars, (position - 0.35, 0.7), facecolors=paint, edgecolors=paint, linewidth=0.3
        )
    several_ranks = len({row.rank for row in rows}) > 1
    labels = [f"rank {row.rank}: {row.name}" if several_ranks else row.name for row in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.set_ylim(max(len(rows), 1) - 0.4, -0.6)
    axes.margins(x=0.01)
    axes.set_xlabel("milliseconds")
    axes.spines[["top", "right"]].set_visible(False)

    legend = [*colours.items(), *([("other tasks", _REST)] if len(longest) > len(colours) else [])]
    if legend:
        figure.legend(
            [Patch(color=colour) for _, colour in legend],
            [name for name, _ in legend],
            loc="outside upper center",
            ncols=min(len(legend), 4),
            frameon=False,
        )
    return figure
