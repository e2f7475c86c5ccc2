"""Draws learning curves, with a panel for each environment."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from onefile_rl.report.curves import Curve
from onefile_rl.report.estimates import summarise
from onefile_rl.report.figures import DASHES, PAGE, count_lines, fit_legend, format_progress, look, make_figure, wrap
from onefile_rl.report.groups import Group
from onefile_rl.report.measures import Metric
from onefile_rl.report.run_folders import Run


def curves_of(runs: list[Run]) -> list[Curve]:
    return [run.curve for run in runs if run.curve]


def common_span(group: Group) -> tuple[float, float]:
    """Where every seed has data, so that the curve does not jump when one ends."""
    curves = curves_of(group.counted)
    start = max((curve.start for curve in curves), default=0)
    stop = min((curve.stop for curve in curves), default=-1)
    return start, stop


def loose_curves(group: Group) -> list[Curve]:
    """Those that are drawn singly, as no curve over seeds includes them."""
    start, stop = common_span(group)
    included = curves_of(group.counted) if start <= stop else []
    return [curve for curve in curves_of(group.runs) if curve not in included]


def draw_group(axes: Any, group: Group, style: dict[str, str], statistic: str) -> Any:
    """Returns the line for the legend."""
    for curve in loose_curves(group):
        xs, ys = curve.load()
        thin, marker = slice(None, None, max(1, len(xs) // 500)), "." if len(xs) == 1 else ""
        axes.plot(xs[thin], ys[thin], color=style["color"], linewidth=0.8, linestyle=":", marker=marker)
    start, stop = common_span(group)
    if not start <= stop:
        return axes.plot([], [], **style)[0]
    grid = np.linspace(start, stop, 200)
    values = np.array([np.interp(grid, *curve.load()) for curve in curves_of(group.counted)])
    centre, low, high = summarise(values, statistic)
    axes.fill_between(grid, low, high, color=style["color"], alpha=0.18, linewidth=0)
    if start == stop:  # a single evaluation
        axes.vlines(start, low[0], high[0], color=style["color"], alpha=0.4, linewidth=3)
    marker = DASHES[style["linestyle"]] if start == stop else ""
    return axes.plot(grid, centre, linewidth=1.2, marker=marker, markersize=4, **style)[0]


def legend_entry(group: Group, metric: Metric) -> str:
    return "; ".join([f"{group.label} (n={len(group.counted)})", *group.notes(metric.unit)])


def draw_curves(
    groups: list[Group], titles: dict[str, str], metric: Metric, x_name: str, statistic: str, width: float | None
) -> Figure:
    """A panel for each environment in `titles`."""
    width = width or (PAGE if len(titles) > 1 else 4.5)
    columns = min(len(titles), 2 if len(titles) == 4 else 3, max(1, int(width / 2)))
    rows = math.ceil(len(titles) / columns)
    panel_width = width / columns
    panel_height = min(2.8, 1.2 + 0.36 * panel_width)
    panels = [[group for group in groups if group.env_id == env_id] for env_id in titles]

    labels = list(dict.fromkeys(group.label for group in groups))  # a label looks the same in every panel
    is_shared = len({legend_entry(group, metric) for group in groups}) == len(labels)  # so one legend serves them all
    room = (width if is_shared else panel_width) - 0.6
    entries = [[wrap(legend_entry(group, metric), room) for group in panel] for panel in panels]
    if is_shared:
        abreast, legend_height = fit_legend(list({entry for panel in entries for entry in panel}), width)
        heights = [panel_height] * rows + [legend_height]
    else:
        heights = [panel_height, 0.1 + 0.16 * max(count_lines(*panel) for panel in entries)] * rows
    figure, parts = make_figure(width, heights)

    shared: dict[str, Any] = {}
    for index, title in enumerate(titles.values()):
        row, column = divmod(index, columns)
        if column == 0:
            cells = parts[row if is_shared else 2 * row].subplots(1, columns, squeeze=False)[0]
            for unused in cells[len(titles) - index :]:
                unused.set_axis_off()
            cells[0].set_ylabel(wrap(metric.title if metric.title == metric.tag else metric.title.capitalize(), 1.7))
        axes = cells[column]
        lines = [draw_group(axes, group, look(labels.index(group.label)), statistic) for group in panels[index]]
        axes.set_title(wrap(title, 0.8 * panel_width))
        format_progress(axes, x_name, panel_width)
        shared.update(zip(entries[index], lines, strict=True))
        if not is_shared:
            place = dict(loc="upper left", bbox_to_anchor=(column / columns, 1), borderaxespad=0.1)
            parts[2 * row + 1].legend(lines, entries[index], handlelength=1.5, **place)
    if is_shared:
        parts[-1].legend(shared.values(), shared.keys(), loc="center", ncols=abreast)
    return figure
