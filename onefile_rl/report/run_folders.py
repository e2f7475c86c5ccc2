"""Finds run folders, and reads what describes each run."""

import json
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onefile_rl.report.curves import Curve
from onefile_rl.report.errors import ReadError


@dataclass
class Run:
    folder: Path
    settings: dict[str, Any]
    given: set[str] | None  # the names of the flags that the user gave; older runs did not record them
    command: list[str]  # of its latest start
    is_finished: bool
    source: str  # of the script that started it, if the folder still has that

    # What `measure` keeps of the run's data. Each is None if the run has nothing to take it from.
    score: float | None = None
    coverage: float | None = None  # the share of the run's steps that the score's window spans
    seconds: float | None = None  # of training
    curve: Curve | None = None


def read_runs(paths: Iterable[Path]) -> list[Run]:
    """Every run in or below the folders, once each."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = find_runs(path)
        if not found:
            raise ReadError(f"no run folder in {path}: a run folder holds config.json and episodes.csv")
        folders |= found
    return [read_run(folder) for folder in folders.values()]


def find_runs(path: Path) -> dict[Path, Path]:
    """The run folders in or below `path`, by their real paths. Symbolic links are followed."""
    found = {}
    visited = set()
    for name, children, files in os.walk(path, followlinks=True):
        folder = Path(name)
        real = folder.resolve()
        if real in visited or leads_upwards(folder, path):
            children.clear()
            continue
        visited.add(real)
        if {"config.json", "episodes.csv", "checkpoint.pt"} & set(files) and is_run(real):
            found[real] = folder
            children[:] = [child for child in children if child != "wandb"]
        children.sort()
    return found


def leads_upwards(folder: Path, top: Path) -> bool:
    """Whether this is a link to a folder above the way to it from `top`. That would bring in runs from outside."""
    if folder == top or not folder.is_symlink():
        return False
    real = folder.resolve()
    way = [parent for parent in folder.parents if parent.is_relative_to(top)]
    return any(parent.resolve().is_relative_to(real) for parent in way)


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
        given = read_given(config)
        command = [str(word) for word in config.get("command") or []]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ReadError(f"cannot read {folder / 'config.json'} ({error!r}): restore it, or move the run") from error
    is_finished = (folder / "summary.json").exists()
    return Run(folder, settings, given, command, is_finished, read_source(folder))


def read_given(config: dict[str, Any]) -> set[str] | None:
    names = config.get("given")
    if names is None:
        return None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise TypeError("given must be a list of the names of flags")
    return set(names)


def read_source(folder: Path) -> str:
    """A run that was continued in a newer format holds two scripts, and counts as a version of its own."""
    scripts = sorted(path for path in folder.glob("*.py") if path.is_file())
    source = "".join(path.read_text("utf-8-sig", errors="replace") for path in scripts)
    return sys.intern(source)  # hundreds of runs then share one copy
