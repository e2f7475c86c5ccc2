"""Draws a comparison across tasks: all of its panels, or one alone."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from onefile_rl.errors import UsageError
from onefile_rl.report.aggregate import STATISTICS, Bands, Comparison, follow_iqm
from onefile_rl.report.estimates import Estimate, profile
from onefile_rl.report.figures import COLUMN, PAGE, add_legend, draw_band, format_progress, look, wrap

STATISTIC_PANELS = {name.lower().replace(" ", "-"): name for name in STATISTICS}
LAYOUT = [list(STATISTIC_PANELS), ["improvement"], ["curve", "profile"]]
PANELS = [panel for row in LAYOUT for panel in row]

Intervals = list[tuple[str, Estimate, int]]  # each has a name, an estimate and the index of its method


def list_intervals(panel: str, comparison: Comparison, room: float) -> Intervals:
    labels = list(comparison.methods)
    if panel in STATISTIC_PANELS:
        estimates = [comparison.statistics[label][STATISTIC_PANELS[panel]] for label in labels]
        return [(wrap(label, room), estimates[index], index) for index, label in enumerate(labels)]
    chances = list(comparison.chances.items())
    if len(labels) > 4:  # only the best is set against the others; the table has every pair
        chances = chances[: len(labels) - 1]
    return [(f"{wrap(a, room)}\n{wrap(f'over {b}', room)}", chance, labels.index(a)) for (a, b), chance in chances]


def height_of(panel: str, comparison: Comparison, room: float) -> float:
    if panel in ("curve", "profile"):
        return 2.3
    lines = [name.count("\n") + 1 for name, _, _ in list_intervals(panel, comparison, room)]
    return 0.8 + len(lines) * (0.08 + 0.135 * max(lines))


def draw_intervals(axes: Any, panel: str, intervals: Intervals) -> None:
    for y, (_, (value, low, high), index) in enumerate(intervals):
        colour = look(index)["color"]
        axes.plot([low, high], [y, y], color=colour, alpha=0.45, linewidth=7, solid_capstyle="butt")
        axes.plot(value, y, color=colour, marker="|", markersize=10, markeredgewidth=1.8, clip_on=False)
    axes.set_yticks(range(len(intervals)), [name for name, _, _ in intervals])
    axes.set_ylim(len(intervals) - 0.4, -0.6)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.tick_params("y", length=0)
    axes.grid(False, axis="y")
    axes.spines["left"].set_visible(False)
    if panel == "improvement":
        axes.axvline(0.5, color="#444444", linewidth=0.8, linestyle="--", zorder=1)
        axes.set(title="Probability of improvement", xlabel="Chance of the higher score", xlim=(0, 1))
    else:
        axes.set_title(STATISTIC_PANELS[panel])
        axes.set_xlabel("Lower is better" if panel == "optimality-gap" else "Normalised score")


def draw_profiles(axes: Any, comparison: Comparison) -> None:
    pooled = np.concatenate([task for scores in comparison.scores.values() for task in scores])
    low = min(0, pooled.min())
    high = max(1, pooled.max())
    thresholds = np.linspace(low - 0.02 * (high - low), high + 0.02 * (high - low), 300)
    for index, scores in enumerate(comparison.scores.values()):
        draw_band(axes, thresholds, profile(scores, thresholds), index)
    axes.set(title="Performance profile", xlabel="Normalised score τ", ylabel="Share of runs above τ")
    axes.margins(x=0)


def draw_progress(axes: Any, bands: Bands, x_name: str, inches: float) -> None:
    for index, (xs, ys) in enumerate(bands.values()):
        draw_band(axes, xs, ys, index)
    axes.set(title="IQM during training", ylabel="Normalised score")
    format_progress(axes, x_name, inches)


def draw_comparison(comparison: Comparison, only: str | None, x_name: str, width: float | None) -> Figure:
    """All the panels that have something to show, or `only` one."""
    bands, x_name = follow_iqm(comparison.methods, comparison.ranges, x_name)
    empty = {}
    if not bands:
        empty["curve"] = "a stretch in which all runs have values: train for longer, or with --eval-interval"
    if not comparison.chances:
        empty["improvement"] = "two methods, and there is only one: name more runs"
    if only in empty:
        raise UsageError(f"--panel {only} needs {empty[only]}")
    layout = [[only]] if only else [[panel for panel in row if panel not in empty] for row in LAYOUT]
    layout = [row for row in layout if row]

    width = width or (COLUMN if only else PAGE)
    room = (0.35 if only else 0.3) * width  # for the names beside the intervals
    heights = [height_of(row[0], comparison, room) for row in layout]
    figure = Figure((width, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(layout), squeeze=False, height_ratios=heights, hspace=0)[:, 0]
    for part, row in zip(parts, layout, strict=True):
        cells = part.subplots(1, len(row), sharey=row[0] in STATISTIC_PANELS, squeeze=False)[0]
        for axes, panel in zip(cells, row, strict=True):
            if panel == "curve":
                draw_progress(axes, bands, x_name, width / len(row))
            elif panel == "profile":
                draw_profiles(axes, comparison)
            else:
                draw_intervals(axes, panel, list_intervals(panel, comparison, room))
    if layout[-1][-1] in ("curve", "profile"):
        add_legend(figure, list(comparison.methods))
    return figure
