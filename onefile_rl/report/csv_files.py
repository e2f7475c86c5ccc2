"""Reads episodes.csv and evals.csv, as they were written or as a spreadsheet saved them again."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
import webencodings

from onefile_rl.report.errors import ReadError

COLUMNS = ["global_step", "return", "length", "seconds"]
BLOCK_SIZE = 1_000_000  # characters to parse at once, as parsing takes many times the memory of the text


def read_episodes(path: Path, is_finished: bool = True, columns: list[str] = COLUMNS) -> pd.DataFrame:
    """The columns as floats, in the order of training."""
    pieces: dict[str, list[np.ndarray]] = {name: [np.empty(0)] for name in columns}
    last_step = -np.inf
    for numbers in read_blocks(path, is_finished, columns):
        steps = numbers["global_step"]
        if (back := steps[np.diff(steps, prepend=last_step) < 0]).size:
            remedy = "undo any sorting, and save without grouping"
            raise ReadError(f"{path}, line {back.index[0]}: global_step goes back; {remedy}")
        last_step = steps.to_numpy().max(initial=last_step)
        for name in columns:
            pieces[name].append(numbers[name].to_numpy(copy=True))
    # Each column's pieces are let go before the next is joined.
    return pd.DataFrame({name: np.concatenate(pieces.pop(name)) for name in columns}, copy=False)


def read_blocks(path: Path, is_finished: bool, columns: list[str]) -> Iterator[pd.DataFrame]:
    """The file's rows, some at a time, indexed by line number."""
    with path.open(encoding=find_encoding(path), errors="replace") as file:
        text = read_lines(file, is_finished, BLOCK_SIZE).removeprefix("\N{BYTE ORDER MARK}")
        if not text.strip():
            return
        skipped, separator, names = find_header(path, text, columns)
        if separator != ",":  # what a comma or a point means is judged from the whole column
            text += read_lines(file, is_finished)
        for _ in range(skipped + 1):
            text = text.partition("\n")[2]
        text = text or read_lines(file, is_finished, BLOCK_SIZE)
        line = skipped + 2
        while text:
            cells = split_cells(path, text, separator, len(names))
            cells.index += line
            line += len(cells)
            yield check_cells(path, cells, separator, names, columns)
            text = read_lines(file, is_finished, BLOCK_SIZE)


def find_encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith((b"PK", b"\xd0\xcf")):
        raise ReadError(f"{path} is a workbook: save it again as CSV")
    _, encoding = webencodings.decode(start, "utf-8")
    return encoding.codec_info.name


def read_lines(file: TextIO, is_finished: bool, size: int = -1) -> str:
    """Whole lines of about `size` characters in all, or else the rest of the file."""
    if file.closed:
        return ""
    text = file.read(size) + file.readline()
    if text.count('"') % 2:  # a quoted cell runs on over the line's end
        text += file.read()
    if not is_finished and not text.endswith("\n"):  # a live or killed run may have written half a row
        text = text[: text.rfind("\n") + 1]
        file.close()  # so that the other half is never read as a row
    return text


def split_cells(path: Path, text: str, separator: str, width: int) -> pd.DataFrame:
    """One more column than there are headings, to catch a cell too many."""
    try:
        return pd.read_csv(
            io.StringIO(text),
            sep=separator,
            names=[*range(width + 1)],
            skipinitialspace=True,
            skip_blank_lines=False,
            index_col=False,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
            dtype=None if separator == "," else str,
        )
    except ValueError as error:
        raise ReadError(f"cannot read {path}: {error}") from error


def check_cells(path: Path, table: pd.DataFrame, separator: str, names: list[str], columns: list[str]) -> pd.DataFrame:
    """The wanted columns as numbers, without blank rows."""
    if (extra := table[len(names)].dropna()).size:
        raise ReadError(f"{path}, line {extra.index[0]}: more cells than headings; quote numbers that hold commas")
    table = table[[names.index(name) for name in columns]].set_axis(columns, axis=1).dropna(how="all")
    numbers = pd.DataFrame({name: to_numbers(path, table[name], separator) for name in columns})
    for name in ["global_step", "length"] if columns == COLUMNS else ["global_step"]:  # an evaluation's is a mean
        if (odd := table[name][numbers[name] % 1 != 0]).size:
            raise ReadError(f"{path}, line {odd.index[0]}: {name} {odd.iloc[0]} is not whole; save without grouping")
    return numbers


def find_header(path: Path, text: str, columns: list[str]) -> tuple[int, str, list[str]]:
    """How many lines come before the headings, the separator, and the headings."""
    for number, line in enumerate(text[:10_000].split("\n")):
        for separator in ",;\t|":
            cells = next(csv.reader([line.replace("\0", "")], delimiter=separator, skipinitialspace=True), [])
            names = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
            if all(names.count(name) == 1 for name in columns):
                return number, separator, names
    raise ReadError(f"{path} has no row of headings with {', '.join(columns)} once each: restore it")


def to_numbers(path: Path, cells: pd.Series, separator: str) -> pd.Series:
    """Decimal commas are read where the comma is not the separator. Grouped digits are refused: 1,234 is ambiguous."""
    text = cells
    if not pd.api.types.is_numeric_dtype(cells):
        text = cells.astype(str).str.strip().str.replace("\N{MINUS SIGN}", "-")
        may_be_grouped = text.str.fullmatch(r"-?[1-9]\d{0,2}([.,]\d{3})?|-?0")  # true of every cell: no way to tell
        marked = text.str.contains("[.,]")
        if separator != "," and marked.any() and may_be_grouped.all() and cells.name != "seconds":
            first = text[marked].index[0]
            raise ReadError(f"{path}, line {first}: {text[first]} may hold grouped digits; save as comma-separated CSV")
        if separator != "," and not text.str.contains(".", regex=False).any():
            text = text.str.replace(",", ".")
    numbers = pd.to_numeric(text, errors="coerce").astype(float)
    if (bad := cells[~np.isfinite(numbers)]).size:
        found = "is empty" if pd.isna(bad.iloc[0]) else f"'{bad.iloc[0]}' is not a plain number"
        raise ReadError(f"{path}, line {bad.index[0]}: {cells.name} {found}; remove the row or its number format")
    return numbers
