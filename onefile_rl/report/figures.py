"""The look and the layout that all figures share. Sizes are in inches, so that a figure prints unscaled."""

import math
import textwrap
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

PAGE = 6.75  # the width of its text
COLUMN = 3.25  # of a page that has two
LINE = 0.135  # of small print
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


def make_figure(width: float, heights: list[float]) -> tuple[Figure, Any]:
    """The figure, and its parts from top to bottom."""
    figure = Figure((width, sum(heights)), layout="constrained")
    return figure, figure.subfigures(len(heights), squeeze=False, height_ratios=heights, hspace=0)[:, 0]


def fit_legend(entries: list[str], width: float) -> tuple[int, float]:
    """How many of the wrapped entries fit abreast, and the height that they then take."""
    longest = max(len(line) for entry in entries for line in entry.split("\n"))
    abreast = max(1, min(len(entries), int(width / (0.6 + longest / 16))))
    return abreast, 0.1 + 0.16 * math.ceil(len(entries) / abreast) * max(map(count_lines, entries))


def format_progress(axes: Any, x_name: str, inches: float) -> None:
    """The horizontal axis of a curve, which starts at 0."""
    axes.set_xlim(0, 1.04 * axes.dataLim.x1 if axes.dataLim.x1 > 0 else 1)
    axes.xaxis.set_major_locator(MaxNLocator(4 if inches < 3 else 6, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if x_name == "steps" else "{x:g}")
    axes.set_xlabel(x_name.capitalize())
