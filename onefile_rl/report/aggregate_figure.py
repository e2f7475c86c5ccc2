"""Draws a comparison across tasks: all of its panels, or one alone."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from onefile_rl.report.aggregate import STATISTICS, Comparison
from onefile_rl.report.errors import InputError
from onefile_rl.report.estimates import Estimate, profile
from onefile_rl.report.figures import (
    LINE,
    count_lines,
    fit_legend,
    format_progress,
    look,
    make_figure,
    wrap,
)
from onefile_rl.report.progress import Progress

STATISTIC_PANELS = {name.lower().replace(" ", "-"): name for name in STATISTICS}
PANELS = [*STATISTIC_PANELS, "curve", "profile", "improvement"]
CURVE_HEIGHT = 2.3

Rows = list[tuple[str, Estimate, str]]  # each has a name, an estimate and a colour


def colour_of(label: str, comparison: Comparison) -> str:
    return look(list(comparison.scores).index(label))["color"]


def height_of(rows: Rows) -> float:
    return 0.8 + len(rows) * (0.08 + LINE * max(count_lines(name) for name, _, _ in rows))


def draw_intervals(axes: Any, rows: Rows) -> None:
    """From the top down."""
    for y, (_, (value, low, high), colour) in enumerate(rows):
        axes.plot([low, high], [y, y], color=colour, alpha=0.45, linewidth=7, solid_capstyle="butt")
        axes.plot(value, y, color=colour, marker="|", markersize=10, markeredgewidth=1.8, clip_on=False)
    axes.set_yticks(range(len(rows)), [name for name, _, _ in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.tick_params("y", length=0)
    axes.grid(False, axis="y")
    axes.spines["left"].set_visible(False)


def statistic_rows(comparison: Comparison, name: str, room: float) -> Rows:
    return [(wrap(x, room), values[name], colour_of(x, comparison)) for x, values in comparison.statistics.items()]


def draw_statistic(axes: Any, rows: Rows, name: str) -> None:
    draw_intervals(axes, rows)
    axes.set(title=name, xlabel="Lower is better" if name == "Optimality gap" else "Normalised score")


def improvement_rows(comparison: Comparison, room: float) -> Rows:
    """Of many methods, only the best is set against the others. The table has every pair."""
    chances = list(comparison.chances.items())
    if len(comparison.scores) > 4:
        chances = chances[: len(comparison.scores) - 1]
    return [(f"{wrap(a, room)}\n{wrap(f'over {b}', room)}", x, colour_of(a, comparison)) for (a, b), x in chances]


def draw_improvement(axes: Any, rows: Rows) -> None:
    draw_intervals(axes, rows)
    axes.axvline(0.5, color="#444444", linewidth=0.8, linestyle="--", zorder=1)
    axes.set(title="Probability of improvement", xlabel="Chance of the higher score", xlim=(0, 1))


def draw_band(axes: Any, xs: np.ndarray, ys: Estimate, index: int) -> Any:
    """Returns the line for the legend."""
    axes.fill_between(xs, ys.low, ys.high, color=look(index)["color"], alpha=0.15, linewidth=0)
    return axes.plot(xs, ys.value, linewidth=1.2, **look(index))[0]


def draw_profiles(axes: Any, comparison: Comparison) -> list[Any]:
    pooled = np.concatenate([task for scores in comparison.scores.values() for task in scores])
    low = min(0, pooled.min())
    high = max(1, pooled.max())
    thresholds = np.linspace(low - 0.02 * (high - low), high + 0.02 * (high - low), 300)
    lines = [draw_band(axes, thresholds, profile(x, thresholds), i) for i, x in enumerate(comparison.scores.values())]
    axes.set(title="Performance profile", xlabel="Normalised score τ", ylabel="Share of runs above τ")
    axes.margins(x=0)
    return lines


def draw_progress(axes: Any, progress: Progress, inches: float) -> list[Any]:
    lines = [draw_band(axes, xs, ys, index) for index, (xs, ys) in enumerate(progress.curves.values())]
    axes.set(title="IQM during training", ylabel="Normalised score")
    format_progress(axes, progress.x_name, inches)
    return lines


def draw_comparison(comparison: Comparison, progress: Progress | None, width: float) -> Figure:
    room = 0.3 * width
    statistics = {name: statistic_rows(comparison, name, room) for name in STATISTICS}
    pairs = improvement_rows(comparison, room)
    names = [wrap(label, width - 0.6) for label in comparison.scores]
    abreast, legend_height = fit_legend(names, width)
    heights = [height_of(statistics["IQM"]), CURVE_HEIGHT, legend_height]
    figure, parts = make_figure(width, [*heights, height_of(pairs)] if pairs else heights)

    for axes, name in zip(parts[0].subplots(1, len(statistics), sharey=True), statistics, strict=True):
        draw_statistic(axes, statistics[name], name)
    cells = parts[1].subplots(1, 2 if progress else 1, squeeze=False)[0]
    if progress:
        draw_progress(cells[0], progress, width / 2)
    parts[2].legend(draw_profiles(cells[-1], comparison), names, loc="center", ncols=abreast)
    if pairs:
        draw_improvement(parts[3].subplots(), pairs)
    return figure


def draw_panel(panel: str, comparison: Comparison, progress: Progress | None, width: float) -> Figure:
    """One of PANELS."""
    if panel in STATISTIC_PANELS:
        rows = statistic_rows(comparison, STATISTIC_PANELS[panel], 0.4 * width)
        figure, parts = make_figure(width, [height_of(rows)])
        draw_statistic(parts[0].subplots(), rows, STATISTIC_PANELS[panel])
        return figure

    if panel == "improvement":
        if not (rows := improvement_rows(comparison, 0.35 * width)):
            raise InputError("--panel improvement compares methods, and there is only one: name more runs")
        figure, parts = make_figure(width, [height_of(rows)])
        draw_improvement(parts[0].subplots(), rows)
        return figure

    names = [wrap(label, width - 0.6) for label in comparison.scores]
    abreast, legend_height = fit_legend(names, width)
    figure, parts = make_figure(width, [CURVE_HEIGHT, legend_height])
    if panel == "profile":
        lines = draw_profiles(parts[0].subplots(), comparison)
    elif progress:
        lines = draw_progress(parts[0].subplots(), progress, width)
    else:
        remedy = "train for longer or, for evaluations, with --eval-interval"
        raise InputError(f"--panel curve needs a stretch of training in which all runs have values: {remedy}")
    parts[1].legend(lines, names, loc="center", ncols=abreast)
    return figure
