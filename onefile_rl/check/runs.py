"""Starts a script as a user would, and reads its run folder."""

import functools
import json
import multiprocessing
import os
import re
import runpy
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

# Forking from a process that has already imported torch saves seconds on every launch.
FORK = multiprocessing.get_context("forkserver")
PRELOADED = [__name__, "torch._dynamo", "torch.utils.tensorboard", "tyro", "gymnasium"]
FORK.set_forkserver_preload(PRELOADED)


class Failed(Exception):
    """The script stopped, or gave a wrong answer."""


class Refused(Failed):
    """The script would not start with those flags, or on that task."""


def words(flags: Iterable[object]) -> list[str]:
    """Strings are split as by a shell; dicts are --env-kwargs; anything else is one word."""
    result = []
    for flag in flags:
        if isinstance(flag, dict):
            result += ["--env-kwargs", json.dumps(flag)]
        else:
            result += shlex.split(flag) if isinstance(flag, str) else [str(flag)]
    return result


def run_as_main(path: str, argv: list[str], cwd: str, log: str, prepare: Callable[[], Any] | None) -> None:
    os.chdir(cwd)
    for descriptor in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    if prepare:
        prepare()
    sys.argv = [path, *argv]
    sys.path.insert(0, os.path.dirname(path))
    runpy.run_path(path, run_name="__main__")


class Launch:
    """A script running in another process, which calls `prepare` first."""

    def __init__(self, path: Path, flags: Iterable[object], prepare: Callable[[], Any] | None = None) -> None:
        self.log = tempfile.NamedTemporaryFile()  # noqa: SIM115  (it lives as long as this)
        arguments = str(path), words(flags), os.getcwd(), self.log.name, prepare
        self.process = FORK.Process(target=run_as_main, args=arguments)
        self.process.start()

    @property
    def output(self) -> str:
        return Path(self.log.name).read_text()


class Folder:
    """A run folder."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path)

    def json(self, name: str) -> Any:
        return json.loads((self.path / f"{name}.json").read_text())

    def checkpoint(self) -> dict[str, Any]:
        return torch.load(self.path / "checkpoint.pt", map_location="cpu", weights_only=True)

    def episodes(self) -> np.ndarray:
        """Columns: global_step, return, length, seconds."""
        rows = (self.path / "episodes.csv").read_text().splitlines()[1:]
        return np.array([row.split(",") for row in rows], float).reshape(-1, 4)

    def events(self) -> EventAccumulator:
        return EventAccumulator(str(self.path), size_guidance={"scalars": 0, "histograms": 0}).Reload()

    def chart(self, tag: str) -> np.ndarray:
        """Columns: step, value."""
        return np.array([(event.step, event.value) for event in self.events().Scalars(tag)])


def same_weights(first: Folder, second: Folder) -> bool:
    ours, theirs = first.checkpoint()["agent"], second.checkpoint()["agent"]
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


class Copy:
    """A script under test. Its new runs go in `workplace`, and get `given` before any other flags."""

    def __init__(self, path: str | os.PathLike, workplace: str | os.PathLike = ".", given: str = "") -> None:
        self.path = Path(path).resolve()
        self.workplace = workplace
        self.given = given

    @functools.cached_property
    def flags(self) -> set[str]:
        return set(re.findall(r"--[a-z0-9-]+", self.run("--help").output))

    def optional(self, **flags: object) -> str:
        """Those of the flags that this script has."""
        named = {"--" + name.replace("_", "-"): value for name, value in flags.items()}
        return " ".join(f"{name} {value}" for name, value in named.items() if name in self.flags)

    def known(self, *flags: object) -> list[str]:
        """Without those that this script lacks, and their values."""
        kept = []
        is_known = True
        for word in words(flags):
            is_known = word in self.flags if word.startswith("--") else is_known
            kept += [shlex.quote(word)] if is_known else []
        return kept

    def run(self, *flags: object) -> Launch:
        launch = Launch(self.path, flags)
        launch.process.join()
        if launch.process.exitcode:
            kind = Refused if launch.process.exitcode == 2 else Failed
            raise kind(f"{self.path.name} exited with {launch.process.exitcode}:\n{launch.output}")
        return launch

    def train(self, *flags: object) -> Folder:
        folder = Folder(tempfile.mkdtemp(prefix="run-", dir=self.workplace))
        self.run(self.given, *flags, "--run-dir", folder.path)
        return folder
