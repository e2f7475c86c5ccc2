"""Reads a run folder's records, for the plot tool, the tuner and the checker. The run may be live."""

import csv
import json
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
import webencodings

from onefile_rl.errors import UsageError

EPISODE_COLUMNS = ["global_step", "return", "length", "seconds"]


@dataclass
class Config:
    """config.json. An older run lacks some of the records, which are then None."""

    args: dict[str, Any]
    given: list[str] | None  # the flags that the user gave
    free: list[str] | None  # the flags that may change when the run continues
    script_hashes: list[str] | None  # of each text that has trained the run
    env_hashes: list[str] | None  # of each version of the environment that it has trained on
    earlier_budgets: list[int] | None


@dataclass
class Progress:
    """progress.json: where the run stood at its last checkpoint."""

    global_step: int
    episodes: int


def read_json(path: Path, **types: Any) -> dict[str, Any]:
    """A JSON object. Each keyword names an entry and the type that it must have."""
    try:
        record = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"cannot read {path} ({error}): restore it, or move the run") from error
    check_types(path, record, **types)
    return record


def check_types(path: Path, record: dict[str, Any], **types: Any) -> None:
    for name, expected in types.items():
        if not isinstance(record.get(name), expected):
            found = json.dumps(record[name]) if name in record else "missing"
            raise UsageError(f"{path}: {name} is {found}, which is not what a run writes there: restore the file")


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    lists = {"given": str, "free": str, "script_hashes": str, "env_hashes": str, "earlier_budgets": int}
    config = read_json(path, args=dict, **dict.fromkeys(lists, list | None))
    check_types(path, config["args"], env_id=str, seed=int | None, num_envs=int | None, total_timesteps=int | None)
    for name, item_type in lists.items():
        for item in config.get(name) or []:
            check_types(path, {name: item}, **{name: item_type})
    return Config(config["args"], **{name: config.get(name) for name in lists})


def read_progress(folder: Path) -> Progress | None:
    """None before the first checkpoint, and for an older run."""
    path = folder / "progress.json"
    if not path.exists():
        return None
    progress = read_json(path, global_step=int, episodes=int)
    return Progress(progress["global_step"], progress["episodes"])


def is_finished(folder: Path) -> bool:
    return (folder / "summary.json").exists()


def read_episodes(folder: Path) -> pd.DataFrame:
    """The training episodes' global_step, return, length and seconds, as floats. Empty if there are none yet."""
    path = folder / "episodes.csv"
    progress = read_progress(folder)  # first, as a live run adds rows before it counts them
    episodes = read_table(path, EPISODE_COLUMNS)
    if progress and len(episodes) < progress.episodes:
        problem = f"{path} has {len(episodes):,} of the run's {progress.episodes:,} episodes"
        raise UsageError(f"{problem}: restore it, or move the run")
    return episodes


def read_evals(folder: Path) -> pd.DataFrame:
    """The global_step and mean return of each evaluation of --eval-interval."""
    return read_table(folder / "evals.csv", ["global_step", "return"])


def read_table(path: Path, columns: list[str]) -> pd.DataFrame:
    """The columns of a CSV file, as the run wrote it or as a spreadsheet saved it again."""
    if not path.exists() or path.stat().st_size < len(",".join(columns)):  # the run has only just started
        return pd.DataFrame(columns=columns, dtype=float)
    cells, separator = read_cells(path, columns)
    numbers = {name: to_numbers(path, cells.pop(name), separator) for name in columns}
    steps = numbers["global_step"]
    refuse(path, steps[steps % 1 != 0], "is not whole: save without thousands separators")
    refuse(path, steps[steps.diff() < 0], "goes back: undo any sorting, and save without thousands separators")
    return pd.DataFrame({name: column.to_numpy() for name, column in numbers.items()}, copy=False)


def read_cells(path: Path, columns: list[str]) -> tuple[pd.DataFrame, str]:
    """The rows that are not blank, indexed by line number, and the separator."""
    with path.open("rb") as binary:
        _, encoding = webencodings.decode(binary.read(4), "utf-8")
    with path.open(encoding=encoding.codec_info.name, errors="replace") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # `to_numbers` names the cell
        header_line, separator, names = find_header(path, file, columns)
        first_row = file.tell()
        whole_rows = None
        if not is_finished(path.parent):  # a live or killed run may have written half a row
            whole_rows = sum(block.count("\n") for block in iter(lambda: file.read(2**20), ""))
        file.seek(first_row)
        try:
            cells = pd.read_csv(
                file,
                sep=separator,
                names=range(len(names) + 1),  # one more, to catch a cell too many
                nrows=whole_rows,
                dtype=None if separator == "," else str,
                index_col=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=[""],
            )
        except ValueError as error:
            raise UsageError(f"cannot read {path} ({error}): restore it, or move the run") from error
    cells.index += header_line + 1
    extra = cells.pop(len(names)).dropna().rename("the cell")
    refuse(path, extra, "has no heading: save without thousands separators")
    cells.columns = pd.Index(names)
    is_blank = np.all([cells[name].isna() for name in columns], axis=0)
    return cells[~is_blank] if is_blank.any() else cells, separator


def find_header(path: Path, file: TextIO, columns: list[str]) -> tuple[int, str, list[str]]:
    """Reads up to the headings, which a title may precede. Returns their line number, the separator and the names."""
    for number in range(1, 21):
        line = re.sub("[\0\N{BYTE ORDER MARK}]", "", file.readline(10_000))
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
            if all(names.count(name) == 1 for name in columns):
                return number, separator, names
    raise UsageError(f"{path} has no row of headings with {', '.join(columns)}: restore it, or save it as CSV")


def to_numbers(path: Path, cells: pd.Series, separator: str) -> pd.Series:
    """Decimal commas are read where the comma is not the separator."""
    text = cells
    if not pd.api.types.is_numeric_dtype(cells):
        text = cells.astype(str).str.strip().str.replace("\N{MINUS SIGN}", "-")
    if separator != ",":
        # A column of nothing but 12 and 1,234 could be read in two ways. A run writes seconds with three decimals.
        if cells.name != "seconds" and text.str.fullmatch(r"-?[1-9]\d{0,2}([.,]\d{3})?|-?0").all():
            refuse(path, text[text.str.contains("[.,]")], "may have a thousands separator: save as comma-separated CSV")
        if not text.str.contains(".", regex=False).any():
            text = text.str.replace(",", ".")
    numbers = pd.to_numeric(text, errors="coerce").astype(float)
    refuse(path, cells[cells.isna()].astype(object).fillna(""), "is empty: restore it")
    refuse(path, cells[~np.isfinite(numbers)], "is not a plain number: restore it, or remove its number format")
    return numbers


def refuse(path: Path, bad_cells: pd.Series, problem: str) -> None:
    """Names the first of the cells, if there are any."""
    if len(bad_cells):
        raise UsageError(f"{path}, line {bad_cells.index[0]}: {bad_cells.name} '{bad_cells.iloc[0]}' {problem}")
