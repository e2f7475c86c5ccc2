"""The look and the layout that all figures share. Sizes are in inches, so that a figure prints unscaled."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from onefile_rl.report.estimates import Estimate

PAGE = 6.75  # the width of its text
COLUMN = 3.25  # of a page that has two
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"]  # colour-blind safe
DASHES = {"-": "o", "--": "s", "-.": "^"}  # once the colours run out; each with its marker for a lone point
STYLE: Any = {"font.size": 8, "axes.titlesize": 8.5, "legend.fontsize": 7.5, "legend.frameon": False}
STYLE |= {"pdf.fonttype": 42, "text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
STYLE |= {"axes.grid": True, "grid.alpha": 0.25, "axes.axisbelow": True, "savefig.dpi": 250}
STYLE |= {"figure.constrained_layout.h_pad": 0.07, "figure.constrained_layout.wspace": 0.05}


def look(index: int) -> dict[str, Any]:
    dashes, colour = divmod(index, len(COLOURS))
    return dict(color=COLOURS[colour], linestyle=list(DASHES)[dashes % 3])


def wrap(text: str, inches: float) -> str:
    return textwrap.fill(text, int(inches * 16), break_on_hyphens=False)


def add_legend(figure: Figure, entries: list[str]) -> None:
    """Below the panels, with the entries in the order of `look`. The figure grows to hold it."""
    width, height = figure.get_size_inches()
    entries = [wrap(entry, width - 0.6) for entry in entries]
    longest = max(len(line) for entry in entries for line in entry.split("\n"))
    columns = max(1, min(len(entries), int(width / (0.6 + longest / 16))))
    lines = [Line2D([], [], linewidth=1.2, **look(index)) for index in range(len(entries))]
    legend = figure.legend(lines, entries, loc="outside lower center", ncols=columns)
    figure.set_figheight(height + legend.get_window_extent().height / figure.dpi)


def draw_band(axes: Any, xs: np.ndarray, ys: Estimate, index: int) -> None:
    style = look(index)
    axes.fill_between(xs, ys.low, ys.high, color=style["color"], alpha=0.18, linewidth=0)
    axes.plot(xs, ys.value, linewidth=1.2, **style)
    if xs[0] == xs[-1]:  # a single evaluation
        axes.vlines(xs[0], ys.low[0], ys.high[0], color=style["color"], alpha=0.4, linewidth=3)
        axes.plot(xs[0], ys.value[0], marker=DASHES[style["linestyle"]], markersize=4, **style)


def format_progress(axes: Any, x_name: str, inches: float) -> None:
    """The horizontal axis of a curve, which starts at 0."""
    axes.set_xlim(0, 1.04 * axes.dataLim.x1 if axes.dataLim.x1 > 0 else 1)
    axes.xaxis.set_major_locator(MaxNLocator(4 if inches < 3 else 6, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if x_name == "steps" else "{x:g}")
    axes.set_xlabel(x_name.capitalize())
