"""Draws learning curves, with a panel for each task."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from onefile_rl.report.estimates import summarise
from onefile_rl.report.figures import PAGE, add_legend, draw_band, format_progress, look, wrap
from onefile_rl.report.groups import Group, Methods, count_seeds
from onefile_rl.report.measures import Metric
from onefile_rl.report.runs import Curve


def averaged_curves(group: Group) -> list[Curve]:
    """The counted runs' curves, if there is a stretch that they all cover."""
    curves = [run.curve for run in group.counted if run.curve]
    return curves if all(first.xs[0] <= second.xs[-1] for first in curves for second in curves) else []


def loose_curves(group: Group) -> list[Curve]:
    """Those that are drawn singly, as no curve over seeds includes them."""
    averaged = averaged_curves(group)
    return [run.curve for run in group.runs if run.curve and not any(run.curve is curve for curve in averaged)]


def draw_group(axes: Any, group: Group, index: int, statistic: str) -> None:
    for xs, ys in loose_curves(group):
        axes.plot(xs, ys, color=look(index)["color"], linewidth=0.8, linestyle=":", marker="." if len(xs) == 1 else "")
    if curves := averaged_curves(group):
        # Only where every seed has data, so that the curve does not jump when one ends.
        grid = np.linspace(max(curve.xs[0] for curve in curves), min(curve.xs[-1] for curve in curves), 200)
        values = np.array([np.interp(grid, *curve) for curve in curves])
        draw_band(axes, grid, summarise(values, statistic), index)


def draw_curves(
    methods: Methods,
    titles: dict[str, str],
    notes: dict[str, str],
    metric: Metric,
    x_name: str,
    statistic: str,
    width: float | None,
) -> Figure:
    width = width or (PAGE if len(titles) > 1 else 4.5)
    columns = min(len(titles), 2 if len(titles) == 4 else 3, int(width / 2))
    rows = math.ceil(len(titles) / columns)
    panel_width = width / columns
    panel_height = min(2.8, 1.2 + 0.36 * panel_width)
    figure = Figure((width, rows * panel_height), layout="constrained")

    for place, (task, title) in enumerate(titles.items()):
        axes = figure.add_subplot(rows, columns, place + 1, title=wrap(title, 0.8 * panel_width))
        for index, groups in enumerate(methods.values()):
            if task in groups:
                draw_group(axes, groups[task], index, statistic)
        format_progress(axes, x_name, panel_width)
        if place % columns == 0:
            axes.set_ylabel(wrap(metric.title if metric.title == metric.tag else metric.title.capitalize(), 1.7))

    entries = []
    for label, groups in methods.items():
        entry = f"{label} (n={count_seeds(list(groups.values()))})"
        entries.append(f"{entry}; {notes[label]}" if notes[label] else entry)
    add_legend(figure, entries)
    return figure
