"""Writes tables as Markdown, CSV or LaTeX. In each, a name stays text and a number stays a number."""

import csv
import re
from typing import NamedTuple

import pandas as pd

LATEX = {sign: "\\" + sign for sign in "&%$#_{}"} | {sign: "{" + sign + "}" for sign in "[]*`"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}"}
EACH_SEED = "Each seed"  # a column that is too wide for a page


class Numbers(NamedTuple):
    """A cell that is not a name."""

    text: str
    exact: dict[str, float]  # for CSV, by what each adds to the column's heading
    is_best: bool = False  # then its first number is bold


Table = list[dict[str, str | Numbers]]


def markdown_cell(cell: str | Numbers) -> str:
    if isinstance(cell, Numbers):
        return re.sub(r"^\S+", r"**\g<0>**", cell.text) if cell.is_best else cell.text
    # Only what would be read as markup is escaped, as the table is also read in a terminal.
    markup = r"[\\|*`<~]|\](?=\()|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])"
    if cell.count("$") > 1:
        markup += r"|\$"
    return re.sub(markup, r"\\\g<0>", " ".join(cell.splitlines()))


def as_markdown(tables: list[Table], caption: str) -> str:
    lines = []
    for table in tables:
        headings = list(table[0])
        for row in [headings, ["---"] * len(headings), *(row.values() for row in table)]:
            lines.append("| " + " | ".join(map(markdown_cell, row)) + " |")
        lines.append("")
    return "\n".join([*lines, markdown_cell(caption), ""])


def latex_cell(cell: str | Numbers) -> str:
    if isinstance(cell, Numbers):
        text = cell.text.replace("-", "$-$")
        return re.sub(r"^\S+", r"\\textbf{\g<0>}", text) if cell.is_best else text
    text = " ".join(cell.splitlines()).translate(str.maketrans(LATEX))
    return re.sub("-(?=-)", "-{}", text)


def as_latex(tables: list[Table], caption: str) -> str:
    parts = [r"% Needs \usepackage{booktabs}.", f"% {latex_cell(caption)}"]
    for table in tables:
        headings = [name for name in table[0] if name != EACH_SEED and any(row[name] for row in table)]
        alignment = "".join("l" if all(isinstance(row[name], str) for row in table) else "r" for name in headings)
        frame = pd.DataFrame(table)[headings].map(latex_cell).rename(columns=latex_cell)
        parts.append(frame.style.hide().to_latex(column_format=alignment, hrules=True))
    return "\n".join(parts)


def csv_cells(row: dict[str, str | Numbers]) -> dict[str, str | float]:
    cells: dict[str, str | float] = {}
    for heading, cell in row.items():
        if isinstance(cell, Numbers):
            cells |= {heading + suffix: value for suffix, value in cell.exact.items()}
        else:  # a spreadsheet would run some names as formulas
            cells[heading] = "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
    return cells


def as_csv(tables: list[Table], caption: str) -> str:
    """One rectangle, with each number unrounded in a cell of its own, and so without the caption."""
    rows = [csv_cells(row) for table in tables for row in table]
    headings = dict.fromkeys(heading for row in sorted(rows, key=len, reverse=True) for heading in row)
    frame = pd.DataFrame(rows, columns=list(headings), dtype=object)
    return frame.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


FORMATS = {".md": as_markdown, ".csv": as_csv, ".tex": as_latex}
