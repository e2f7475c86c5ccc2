"""Draws learning curves, and comparisons across tasks. No figure is wider than a page's text, so it prints unscaled."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from onefile_rl.report.aggregate import STATISTICS, Comparison
from onefile_rl.report.curves import Curve
from onefile_rl.report.estimates import Estimate, profile, summarise
from onefile_rl.report.groups import Group
from onefile_rl.report.measures import Metric
from onefile_rl.report.run_folders import Run

WIDTH, LINE = 6.75, 0.135  # in inches: the text of a page, and a line of small print
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"]  # colour-blind safe
DASHES = {"-": "o", "--": "s", "-.": "^"}  # once the colours run out; each with its marker for a lone point
STYLE: Any = {"font.size": 8, "axes.titlesize": 8.5, "legend.fontsize": 7.5, "legend.frameon": False}
STYLE |= {"pdf.fonttype": 42, "text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
STYLE |= {"axes.grid": True, "grid.alpha": 0.25, "axes.axisbelow": True, "savefig.dpi": 250}
STYLE |= {"figure.constrained_layout.h_pad": 0.07, "figure.constrained_layout.wspace": 0.05}


def look(index: int) -> dict[str, str]:
    dashes, colour = divmod(index, len(COLOURS))
    return dict(color=COLOURS[colour], linestyle=list(DASHES)[dashes % 3])


def wrap(text: str, inches: float) -> str:
    return textwrap.fill(text, int(inches * 16), break_on_hyphens=False)


def count_lines(*texts: str) -> int:
    return sum(text.count("\n") + 1 for text in texts)


def make_figure(width: float, heights: list[float], caption: str) -> tuple[Figure, Any]:
    """The figure, and its parts from top to bottom, above the caption."""
    caption = wrap(caption, width * 1.08)
    heights = [*heights, LINE * count_lines(caption) + 0.05]
    figure = Figure((width, sum(heights)), layout="constrained")
    *parts, foot = figure.subfigures(len(heights), squeeze=False, height_ratios=heights, hspace=0)[:, 0]
    foot.text(0.5, 0.5, caption, ha="center", va="center", fontsize=7, color="#444444")
    return figure, parts


# ---- Learning curves -------------------------------------------------------------------------------------------------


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


def draw_curves(
    groups: list[Group], titles: dict[str, str], metric: Metric, x_name: str, statistic: str, caption: str
) -> Figure:
    """A panel for each environment in `titles`."""
    labels = list(dict.fromkeys(group.label for group in groups))  # a label looks the same in every panel
    columns = min(len(titles), 2 if len(titles) == 4 else 3)
    rows, width = math.ceil(len(titles) / columns), WIDTH if columns > 1 else 4.5
    entries = ["; ".join([f"{group.label} (n={len(group.counted)})", *group.notes(metric.unit)]) for group in groups]
    is_shared = len(set(entries)) == len(labels)  # one legend serves, unless a label's notes differ between panels
    entries = [wrap(entry, width - 0.6 if is_shared else width / columns - 0.6) for entry in entries]
    panels = [[pair for pair in zip(groups, entries, strict=True) if pair[0].env_id == env_id] for env_id in titles]
    if is_shared:
        abreast = max(1, min(len(labels), int(width / (0.6 + max(map(len, entries)) / 16))))
        legend_lines = math.ceil(count_lines(*set(entries)) / abreast)
    else:
        legend_lines = max(count_lines(*(entry for _, entry in panel)) for panel in panels)
    if any(loose_curves(group) for group in groups):
        caption += " Dotted lines are single runs that are not counted."
    heights = [[2.8, 2.4, 2.0][columns - 1], 0.16 * legend_lines + 0.1]
    heights = [heights[0]] * rows + [heights[1]] if is_shared else heights * rows
    figure, parts = make_figure(width, heights, caption)

    shared: dict[str, Any] = {}
    for index, (title, panel) in enumerate(zip(titles.values(), panels, strict=True)):
        row, column = divmod(index, columns)
        if column == 0:
            cells = parts[row if is_shared else 2 * row].subplots(1, columns, squeeze=False)[0]
            for unused in cells[len(titles) - index :]:
                unused.set_axis_off()
            cells[0].set_ylabel(wrap(metric.title if metric.title == metric.tag else metric.title.capitalize(), 1.7))
        axes = cells[column]
        lines = {entry: draw_group(axes, group, look(labels.index(group.label)), statistic) for group, entry in panel}
        axes.set(title=wrap(title, 0.8 * width / columns), xlabel=x_name.capitalize())
        axes.set_xlim(0, 1.04 * axes.dataLim.x1 if axes.dataLim.x1 > 0 else 1)
        axes.xaxis.set_major_locator(MaxNLocator(4 if columns > 2 else 6, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if x_name == "steps" else "{x:g}")
        shared |= lines
        if not is_shared:
            place = dict(loc="upper left", bbox_to_anchor=(column / columns, 1), borderaxespad=0.1)
            parts[2 * row + 1].legend(lines.values(), lines.keys(), handlelength=1.5, **place)
    if is_shared:
        parts[-1].legend(shared.values(), shared.keys(), loc="center", ncols=abreast)
    return figure


# ---- Across tasks ----------------------------------------------------------------------------------------------------


def draw_intervals(axes: Any, rows: list[tuple[str, Estimate, str]]) -> None:
    """A row for each name, estimate and colour, from the top down."""
    for y, (_, (value, low, high), colour) in enumerate(rows):
        axes.plot([low, high], [y, y], color=colour, alpha=0.45, linewidth=7, solid_capstyle="butt")
        axes.plot(value, y, color=colour, marker="|", markersize=10, markeredgewidth=1.8, clip_on=False)
    axes.set_yticks(range(len(rows)), [name for name, _, _ in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.tick_params("y", length=0)
    axes.grid(False, axis="y")
    axes.spines["left"].set_visible(False)


def draw_profiles(axes: Any, comparison: Comparison) -> list[Any]:
    """Returns the lines for the legend."""
    pooled = np.concatenate([task for scores in comparison.scores.values() for task in scores])
    low, high = min(0, pooled.min()), max(1, pooled.max())
    thresholds, lines = np.linspace(low - 0.02 * (high - low), high + 0.02 * (high - low), 300), []
    for index, scores in enumerate(comparison.scores.values()):
        share = profile(scores, thresholds)
        lines += axes.plot(thresholds, share.value, linewidth=1.2, **look(index))
        axes.fill_between(thresholds, share.low, share.high, color=look(index)["color"], alpha=0.15, linewidth=0)
    axes.set(title="Performance profile", xlabel="Normalised score τ", ylabel="Share of runs above τ")
    axes.margins(x=0)
    return lines


def draw_comparison(comparison: Comparison) -> Figure:
    colours = {label: look(index)["color"] for index, label in enumerate(comparison.scores)}
    names = {label: wrap(label, 2) for label in colours}
    # Of many methods, only the best is set against the others. The table has every pair.
    chances = list(comparison.chances.items())[: len(colours) - 1 if len(colours) > 4 else None]
    pairs = [(f"{names[a]}\nover {wrap(b, 1.8)}", chance, colours[a]) for (a, b), chance in chances]
    notes = [f"{label}: {note}." for label, note in comparison.notes.items() if note]
    top = 0.8 + len(names) * (0.08 + LINE * max(map(count_lines, names.values())))
    bottom = max(2.3, 0.8 + len(pairs) * (0.08 + LINE * max((count_lines(x) for x, _, _ in pairs), default=0)))
    abreast = min(
        len(names), int(WIDTH / (0.6 + max(len(line) for x in names.values() for line in x.split("\n")) / 17))
    )
    legend = 0.1 + 0.16 * math.ceil(len(names) / abreast) * max(map(count_lines, names.values()))
    figure, parts = make_figure(WIDTH, [top, bottom, legend], " ".join([comparison.caption, *notes]))

    for axes, name in zip(parts[0].subplots(1, len(STATISTICS), sharey=True), STATISTICS, strict=True):
        draw_intervals(axes, [(names[x], values[name], colours[x]) for x, values in comparison.statistics.items()])
        axes.set(title=name, xlabel="Lower is better" if name == "Optimality gap" else "Normalised score")
    left, *right = parts[1].subplots(1, 1 + bool(pairs), squeeze=False)[0]
    parts[2].legend(draw_profiles(left, comparison), names.values(), loc="center", ncols=abreast)
    for axes in right:
        draw_intervals(axes, pairs)
        axes.axvline(0.5, color="#444444", linewidth=0.8, linestyle="--", zorder=1)
        axes.set(title="Probability of improvement", xlabel="Chance of the higher score", xlim=(0, 1))
    return figure
