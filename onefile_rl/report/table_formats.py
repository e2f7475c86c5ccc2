"""Writes tables as Markdown, CSV or LaTeX. In each, a name stays text and a number stays a number."""

import csv
import io
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from onefile_rl.report.estimates import Estimate

# A cell is text, a number, an Estimate, a Score, an interval as a tuple, or a list of numbers. NaN leaves it empty.
Table = list[dict[str, Any]]
LATEX = {sign: "\\" + sign for sign in "&%$#_{}"} | {sign: "{" + sign + "}" for sign in "[]*`"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}"}


class Minutes(float):
    """Shown to one decimal."""


class Score(NamedTuple):
    """An estimate that is compared with the others in its row."""

    estimate: Estimate
    decimals: int
    is_best: bool


def number(x: float) -> str:
    return f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.4g}"


def spell(cell: Any, escape: Callable[[str], str], digits: Callable[[str], str] = str, bold: str = "**{}**") -> str:
    match cell:
        case Score(estimate, decimals, is_best):
            value, low, high = (digits(f"{x:z,.{decimals}f}") for x in estimate)
            shown = bold.format(value) if is_best else value
            return shown if math.isnan(estimate.low) else f"{shown} [{low}, {high}]"
        case str():
            return escape(" ".join(cell.splitlines()))
        case Minutes():
            return "" if math.isnan(cell) else f"{cell:.1f}"
        case Estimate(value, low, high):  # normalised, so three decimals suit them all
            return digits(f"{value:.3f}" + ("" if math.isnan(low) else f" ({low:.3f} to {high:.3f})"))
        case tuple():
            low, high = cell
            return "" if math.isnan(low) else digits(f"{number(low)} to {number(high)}")
        case list():
            return " / ".join(map(number, cell)) if len(cell) <= 10 else ""
    return "" if math.isnan(cell) else digits(number(cell))


def as_markdown(tables: list[Table], caption: str) -> str:
    def escape(text: str) -> str:
        """Only what would be read as markup, as the table is also read in a terminal."""
        markup = r"[\\|*`<~]|\](?=\()|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])" + r"|\$" * (text.count("$") > 1)
        return re.sub(markup, r"\\\g<0>", text)

    lines = []
    for table in tables:
        rows = [list(table[0]), ["---"] * len(table[0]), *(row.values() for row in table)]
        lines += ["| " + " | ".join(spell(cell, escape) for cell in row) + " |" for row in rows] + [""]
    return "\n".join([*lines, escape(caption), ""])


def as_latex(tables: list[Table], caption: str) -> str:
    def escape(text: str) -> str:
        return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(LATEX)))

    def digits(text: str) -> str:
        return text.replace("-", "$-$")

    def line(cells: list[Any]) -> str:
        return " & ".join(spell(cell, escape, digits, r"\textbf{{{}}}") for cell in cells) + r" \\"

    lines = [r"% Needs \usepackage{booktabs}.", f"% {spell(caption, escape)}"]
    for table in tables:
        # To fit a page: no column for each seed's score, and none that is empty.
        titles = [
            x for x, cell in table[0].items() if not isinstance(cell, list) and any(row[x] != "" for row in table)
        ]
        columns = "".join("l" if all(isinstance(row[title], str) for row in table) else "r" for title in titles)
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(titles), r"\midrule"]
        lines += [*(line([row[title] for title in titles]) for row in table), r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join(lines)


def as_csv(tables: list[Table], caption: str) -> str:
    """One rectangle, with each number unrounded in a cell of its own, and so without the caption."""

    def split(title: str, cell: Any) -> dict[str, Any]:
        match cell:
            case Score():
                return split(title, cell.estimate)
            case Estimate():
                return dict(zip([title, f"{title} low", f"{title} high"], cell, strict=True))
            case tuple((low, high)):
                return {f"{title} low": low, f"{title} high": high}
            case list():
                return {f"{title} ({index})": x for index, x in enumerate(cell, 1)}
        return {title: cell}

    def plain(cell: Any) -> Any:
        if isinstance(cell, str):  # a spreadsheet would run it as a formula
            return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
        return cell if isinstance(cell, int) else "" if math.isnan(cell) else float(cell)

    rows = [
        {name: plain(x) for title, cell in row.items() for name, x in split(title, cell).items()}
        for table in tables
        for row in table
    ]
    titles = list(dict.fromkeys(title for row in sorted(rows, key=len, reverse=True) for title in row))
    writer = csv.DictWriter(text := io.StringIO(), titles, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


FORMATS = {".md": as_markdown, ".csv": as_csv, ".tex": as_latex}
