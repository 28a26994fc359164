"""The report's charts, as SVG that takes its text colour from the page."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Sequence

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.transforms import Bbox

from memfit.profiling.curve import Point
from memfit.profiling.timeline import TimelineEntry, peak_of
from memfit.utils.units import format_bytes

COLOURS = {
    "parameters": "#8a94a6",
    "buffers": "#b5a58d",
    "inputs": "#6fb7c9",
    "optimizer_state": "#9a7bd0",
    "gradients": "#3aa885",
    "activations": "#4c8fe0",
    "activation_gradients": "#eba23a",
    "workspace": "#e0627a",
    "optimizer_temporaries": "#cf8fc9",
}
"""In the order of stacking. Each reads on a light and on a dark page."""
LEFT, RIGHT = 0.13, 0.98
"""Where the axes lie in a chart's width."""
_FORWARD, _BACKWARD, _GREY = 200, 300, "#888888"


def columns_of(timeline: Sequence[TimelineEntry]) -> list[TimelineEntry]:
    """A fixed number of columns for each pass, so that two charts line up."""
    middle = _backward_start(timeline)
    return _columns(timeline[:middle], _FORWARD) + _columns(timeline[middle:], _BACKWARD)


def _backward_start(entries: Sequence[TimelineEntry]) -> int:
    later = (i for i, entry in enumerate(entries) if entry.phase not in ("forward", "loss"))
    return next(later, len(entries))


def _columns(entries: Sequence[TimelineEntry], count: int) -> list[TimelineEntry]:
    """Each column is the highest of the entries that it covers, so that the peak stays."""
    bounds = [len(entries) * column // count for column in range(count + 1) if entries]
    return [peak_of(entries[a : max(b, a + 1)]) for a, b in itertools.pairwise(bounds)]


def timeline_chart(entries: Sequence[TimelineEntry], top: int) -> str:
    figure, axes = _chart()
    unit, suffix = _unit(top)
    kinds = [kind for kind in COLOURS if kind in peak_of(entries).breakdown]
    # The last column is given twice, for its right edge.
    layers = [[e.breakdown[kind] / unit for e in (*entries, *entries[-1:])] for kind in kinds]
    colours = [COLOURS[kind] for kind in kinds]
    axes.stackplot(range(len(layers[0])), layers, colors=colours, step="post", linewidth=0)
    axes.set(xlim=(0, max(len(entries), 1)), ylim=(0, 1.05 * max(top, 1) / unit))
    if entries:
        peak = peak_of(entries)
        place = entries.index(peak) + 0.5, (peak.bytes + 0.025 * top) / unit
        axes.plot(*place, marker="v", markersize=5, color=_GREY, clip_on=False)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size:g} {suffix}"))
    middle = _backward_start(entries)
    axes.set_xticks([middle / 2], ["forward"])
    if middle < len(entries):
        axes.axvline(middle, color=_GREY, linewidth=0.8, linestyle=":")
        axes.set_xticks([middle / 2, (middle + len(entries)) / 2], ["forward", "backward"])
    return _svg(figure)


def frontier_chart(points: Sequence[Point]) -> str:
    figure, axes = _chart()
    unit, suffix = _unit(points[-1].bytes)
    sizes, slowdowns = [point.bytes / unit for point in points], [p.slowdown for p in points]
    axes.plot(sizes, slowdowns, "o-", color=COLOURS["activations"], clip_on=False)
    axes.set(xlim=(0, 1.06 * sizes[-1] or 1), ylim=(1, 1.15 * max(*slowdowns, 1.05) - 0.15))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size:g} {suffix}"))
    axes.yaxis.set_major_formatter("{x:.2f}x")
    _number(axes, [*zip(sizes, slowdowns, strict=True)])
    return _svg(figure)


def _number(axes: Axes, places: Sequence[tuple[float, float]]) -> None:
    """Each number goes where it covers no point and no other number. In a crowd some have none."""
    in_points = 72 / axes.figure.dpi
    centres, (left, bottom) = axes.transData.transform(places) * in_points, axes.bbox.p0 * in_points
    taken = [Bbox.from_bounds(x - 3, y - 3, 6, 6) for x, y in centres]
    for index, (x, y) in enumerate(centres):
        label = str(index + 1)
        width, height = 7 * len(label), 12
        for right, up in (4, 3), (-4 - width, -3 - height), (6, -6), (-6 - width, -6), (-3, 5):
            box = Bbox.from_bounds(x + right, y + up, width, height)
            if box.x0 >= left and box.y0 >= bottom and not box.count_overlaps(taken):
                taken.append(box)
                offset = right, up + 3  # to the baseline
                axes.annotate(label, places[index], offset, textcoords="offset points", fontsize=9)
                break


def _unit(top: int) -> tuple[int, str]:
    suffix = format_bytes(top // 2).split()[1]
    return 1024 ** "BKMGT".index(suffix[0]), suffix


def _chart() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6, 2.9))
    axes = figure.add_axes((LEFT, 0.11, RIGHT - LEFT, 0.86))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, pad=6, labelsize=9)
    axes.tick_params(axis="x", pad=10)  # clear of the lowest label beside it
    axes.grid(axis="y", color=_GREY, alpha=0.3, linewidth=0.6)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.set_axisbelow(True)
    return figure, axes


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "memfit"}):
        figure.savefig(text, format="svg", transparent=True, metadata=nothing)
    # Inside HTML it needs no prologue and no namespaces, and its style rule would reach the page.
    svg = text.getvalue()
    return re.sub(r' xmlns(:\w+)?="[^"]*"|<style.*?</style>', "", svg[svg.index("<svg") :])
