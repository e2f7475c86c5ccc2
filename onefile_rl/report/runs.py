"""Finds run folders, and reads what describes each run."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onefile_rl.errors import UsageError
from onefile_rl.run_folder import Config, is_finished, read_config

Flags = dict[str, Any]


class Curve(NamedTuple):
    xs: np.ndarray
    ys: np.ndarray


@dataclass
class RunFolder:
    path: Path
    config: Config
    script_hash: str
    is_finished: bool

    # What `measure` keeps of the run's data. Each is None if the run has nothing to take it from.
    first_score: float | None = None  # at the start of training
    score: float | None = None
    seconds: float | None = None  # of training
    curve: Curve | None = None
    evaluation: Flags = field(default_factory=dict)  # the settings that the scored evaluations record


def read_runs(paths: list[Path]) -> list[RunFolder]:
    """Every run in or below the folders, once each."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = find_runs(path)
        if not found:
            raise UsageError(f"no run folder in {path}: a run folder holds config.json and episodes.csv")
        folders |= found
    runs = []
    for folder in folders.values():
        config = read_config(folder)
        runs.append(RunFolder(folder, config, hash_script(folder, config), is_finished(folder)))
    refuse_numbers_as_text(runs)
    return runs


def find_runs(top: Path) -> dict[Path, Path]:
    """The run folders in or below `top`, by their real paths. Symbolic links are followed."""
    found = {}
    visited = set(top.resolve().parents)  # a link upwards would bring in runs from outside
    for name, children, files in os.walk(top, followlinks=True):
        folder = Path(name).resolve()
        if folder in visited:
            children.clear()
            continue
        visited.add(folder)
        # A lone config.json may be some other program's.
        if "episodes.csv" in files or ("config.json" in files and b'"env_id"' in (folder / "config.json").read_bytes()):
            found[folder] = Path(name)
        children[:] = sorted(child for child in children if child != "wandb" or folder not in found)
    return found


def hash_script(folder: Path, config: Config) -> str:
    """A short name for the texts that trained the run. An older run has no record of them but its stored script."""
    hashes = config.script_hashes
    if not hashes:
        hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(folder.glob("*.py"))]
    return "+".join(digest[:7] for digest in hashes) or "unknown"


def refuse_numbers_as_text(runs: list[RunFolder]) -> None:
    """A run with "0.2" would be parted from its seeds with 0.2, and their labels would read the same."""
    numeric = {name for run in runs for name, value in run.config.args.items() if isinstance(value, int | float)}
    for run in runs:
        for name, value in run.config.args.items():
            if name in numeric and isinstance(value, str) and re.fullmatch(r"[-+.,e\d]+", value):
                raise UsageError(f'{run.path / "config.json"}: {name} is the text "{value}": remove the quotes')
