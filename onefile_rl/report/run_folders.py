"""Finds run folders and reads them."""

import csv
import io
import json
import os
import pickle
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import webencodings

COLUMNS = ["global_step", "return", "length", "seconds"]


class InputError(Exception):
    """Runs or flags that no report can be made from. The message gives the cause and the remedy."""


class ReadError(InputError):
    """A file that cannot be read with certainty."""


@dataclass
class Run:
    folder: Path
    settings: dict[str, Any]
    episodes: pd.DataFrame
    is_finished: bool
    source: str  # of the script that started it, if the folder still has that
    points: pd.DataFrame  # global_step, seconds, and the value to report: the episodes' returns, unless measured anew


def read_runs(paths: Iterable[Path]) -> list[Run]:
    """Every run in or below the folders, once each."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = []
        for folder, children, files in os.walk(path):
            if {"config.json", "episodes.csv", "checkpoint.pt"} & set(files) and is_run(Path(folder)):
                found.append(Path(folder))
                children[:] = [child for child in children if child != "wandb"]
            children.sort()
        if not found:
            raise ReadError(f"no run folder in {path}: a run folder holds config.json and episodes.csv")
        folders |= {folder.resolve(): folder for folder in found}
    return [read_run(folder) for folder in folders.values()]


def is_run(folder: Path) -> bool:
    """A lone config.json may be some other program's, and a lone checkpoint in best/ is part of a run."""
    if (folder / "episodes.csv").exists():
        return True
    if (folder / "checkpoint.pt").exists():
        return folder.name != "best" or (folder / "config.json").exists()
    return b'"env_id"' in (folder / "config.json").read_bytes()


def read_run(folder: Path) -> Run:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        settings = dict(config["args"])
        if config.get("earlier_budgets"):  # its rate followed another schedule
            settings["earlier_budgets"] = "+".join(map(str, config["earlier_budgets"]))
        settings["env_id"] = str(settings["env_id"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ReadError(f"cannot read {folder / 'config.json'} ({error!r}): restore it, or move the run") from error
    is_finished = (folder / "summary.json").exists()
    path, count = folder / "episodes.csv", count_episodes(folder)  # first, as a live run adds rows before it saves
    episodes = read_episodes(path, is_finished) if path.exists() else pd.DataFrame(columns=COLUMNS, dtype=float)
    if len(episodes) < count:
        raise ReadError(f"{path} has {len(episodes):,} of the run's {count:,} episodes: restore it, or move the run")
    return Run(
        folder, settings, episodes, is_finished, read_source(folder), episodes.rename(columns={"return": "value"})
    )


def count_episodes(folder: Path) -> int:
    """As many as the checkpoint knows of. A folder that was copied without one cannot be checked."""
    if not (path := folder / "checkpoint.pt").exists():
        return 0
    try:
        return read_plain_values(path)["progress"]["episodes"]
    except Exception:  # damage shows up as almost any type of error, and is no reason to withhold the curve
        return 0


class Skipped:
    """Stands in for any object in a checkpoint that is not a plain value, such as a tensor."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class PlainUnpickler(pickle.Unpickler):
    """Imports and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> type:
        return Skipped

    def persistent_load(self, storage_id: Any) -> None:
        return None


def read_plain_values(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint without its tensors, which needs no torch. `torch.save` writes a zip archive with one pickle."""
    with zipfile.ZipFile(checkpoint) as archive:
        (name,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        with archive.open(name) as file:
            return PlainUnpickler(file).load()


def read_source(folder: Path) -> str:
    """A run that was continued in a newer format holds two scripts, and counts as a version of its own."""
    scripts = sorted(path for path in folder.glob("*.py") if path.is_file())
    return "".join(path.read_text("utf-8-sig", errors="replace") for path in scripts)


def read_episodes(path: Path, is_finished: bool = True, columns: list[str] = COLUMNS) -> pd.DataFrame:
    """episodes.csv or evals.csv as it was written, or as a spreadsheet saved it again, in the order of training."""
    data = path.read_bytes()
    if data.startswith((b"PK", b"\xd0\xcf")):
        raise ReadError(f"{path} is a workbook: save it again as CSV")
    text = io.StringIO(webencodings.decode(data, "utf-8")[0], newline=None).read()
    if not is_finished:  # a live or killed run may have written half a row
        text = text[: text.rfind("\n") + 1]
    if not text.strip():
        return pd.DataFrame(columns=columns, dtype=float)

    skipped, separator, names = find_header(path, text, columns)
    body = text.split("\n", skipped + 1)[-1] if text.count("\n") > skipped else ""
    try:
        table = pd.read_csv(
            io.StringIO(body or "\n"),
            sep=separator,
            names=[*range(len(names) + 1)],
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
    table.index += skipped + 2  # line numbers
    if (extra := table[len(names)].dropna()).size:
        raise ReadError(f"{path}, line {extra.index[0]}: more cells than headings; quote numbers that hold commas")
    table = table[[names.index(name) for name in columns]].set_axis(columns, axis=1).dropna(how="all")
    numbers = pd.DataFrame({name: to_numbers(path, table[name], separator) for name in columns})
    for name in ["global_step", "length"] if columns == COLUMNS else ["global_step"]:  # an evaluation's is a mean
        if (odd := table[name][numbers[name] % 1 != 0]).size:
            raise ReadError(f"{path}, line {odd.index[0]}: {name} {odd.iloc[0]} is not whole; save without grouping")
    if not numbers["global_step"].is_monotonic_increasing:
        line = numbers.index[numbers["global_step"].diff() < 0][0]
        raise ReadError(f"{path}, line {line}: global_step goes back; undo any sorting, and save without grouping")
    return numbers.reset_index(drop=True)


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
