"""The runs of a tuner's trials: each is a process of the user's script, and is judged by its run folder."""

import csv
import itertools
import json
import math
import signal
import subprocess
import sys
import time
from argparse import Namespace
from array import array
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from onefile_rl.launch.disk import check_disk
from onefile_rl.launch.jobs import UsageError, flag_words, folder_name
from onefile_rl.launch.processes import Orphans, catch_signals, start_run, stop_runs
from onefile_rl.window import Window

SUMMARY_WINDOW = Window(100)  # that of `train_return` in summary.json
QUARTERS = 4  # a run is looked at after each of these parts of its budget


class Stopped(Exception):
    """A signal has come, whose number is the argument."""


class Task(NamedTuple):
    env_id: str | None = None  # None: as the script's flags say
    low: float = 0
    high: float = 1

    def normalize(self, score: float) -> float:
        return (score - self.low) / (self.high - self.low)


class Run:
    """One setting on one task and seed. Once it is over, it has a `score` or a `failure`."""

    def __init__(self, args: Namespace, parent: Path, flags: dict[str, Any], task: Task, seed: int) -> None:
        own = ({"env-id": task.env_id} if task.env_id else {}) | {"seed": str(seed)}
        words = [word for name, value in (flags | own).items() for word in flag_words(name, value)]
        self.task, self.seed, self.command = task, seed, [sys.executable, *args.command, *words]
        self.folder = parent / folder_name(own)
        self.log = parent / f"{self.folder.name}.log"
        self.result = self.folder / ("eval.json" if args.score == "eval" else "summary.json")
        self.window: Window = args.window
        self.process: subprocess.Popen | None = None
        self.score: float | None = None
        self.failure: str | None = None
        if self.result.exists():
            self.read_result()

    @property
    def is_over(self) -> bool:
        return self.score is not None or self.failure is not None

    @property
    def is_waiting(self) -> bool:
        return not (self.process or self.is_over)

    def read_result(self) -> None:
        try:
            result = json.loads(self.result.read_text())
            score = fmean(result["returns"]) if self.result.name == "eval.json" else result["train_return"]
            if score is not None and self.window != SUMMARY_WINDOW:
                score = self.recent_return()
        except (OSError, ValueError, KeyError):
            self.failure = f"it left no score in {self.result.name}"
            return
        if score is None:
            self.failure = "no episode ended: raise --total-timesteps, or set max_episode_steps in --env-kwargs"
        elif not math.isfinite(score):
            self.failure = f"its return is {score}"
        else:
            self.score = self.task.normalize(score)

    def score_after(self, quarter: int) -> float | None:
        """The score as it stood then, whenever we ask. None if that is yet to come, and NaN if no episode had ended."""
        if quarter == QUARTERS:
            return self.score
        with suppress(OSError, ValueError, LookupError):  # the run has yet to write its files, or any episode
            budget = json.loads((self.folder / "config.json").read_text())["args"]["total_timesteps"]
            step, path = budget * quarter / QUARTERS, self.folder / "episodes.csv"
            if self.score is not None or last_step(path) > step:
                return self.task.normalize(self.recent_return(until=step))
        return None if self.score is None else math.nan

    def recent_return(self, until: float = math.inf) -> float:
        steps, returns = self.episodes(until)
        return fmean(returns[self.window.start(steps) :]) if steps else math.nan

    def episodes(self, until: float = math.inf) -> tuple[array, array]:
        """Their steps and their returns. A live run's last line may be half written, and is never reached."""
        steps = array("q")
        returns = array("d")
        with (self.folder / "episodes.csv").open() as file:
            for row in itertools.takewhile(lambda row: int(row["global_step"]) <= until, csv.DictReader(file)):
                steps.append(int(row["global_step"]))
                returns.append(float(row["return"]))
        return steps, returns

    def coverage(self) -> float:
        """The share of a finished run that its score spans."""
        with suppress(OSError, ValueError, LookupError):  # a script of the user's own may log no episodes
            return self.window.coverage(self.episodes()[0])
        return 0


def last_step(episodes: Path) -> int:
    """That of the last whole row. Only the end is read, as this is asked often and the file may be huge."""
    with episodes.open("rb") as file:
        file.seek(max(0, episodes.stat().st_size - 1000))
        return int(file.read().split(b"\n")[-2].split(b",")[0])


class Pool:
    """The runs in progress, one to a slot. A slot names its GPU, or is None."""

    def __init__(self, slots: list[str | None], script: Path) -> None:
        self.slots, self.script, self.source = slots, script, script.read_bytes()
        self.running: dict[int, Run] = {}
        self.signals = catch_signals()
        self.orphans = Orphans()

    def fill(self, runs: Iterable[Run]) -> None:
        """Start as many of them as are waiting and have room."""
        free = [slot for slot in range(len(self.slots)) if slot not in self.running]
        ready = (run for run in runs if run.is_waiting and not self.orphans.hold(run.folder))
        for slot, run in zip(free, ready, strict=False):
            if not self.script.exists() or self.script.read_bytes() != self.source:
                raise UsageError(f"{self.script} changed during the search: restore it from a run's folder to go on")
            command = [*run.command, "--run-dir", str(run.folder)]
            run.log.parent.mkdir(parents=True, exist_ok=True)
            run.process = start_run(command, run.log, self.slots[slot], len(self.slots))
            self.running[slot] = run

    def wait(self) -> None:
        """Let a moment pass, and free the slots of the runs that have ended."""
        time.sleep(0.05)
        for slot, run in list(self.running.items()):
            code = run.process.poll() if run.process else None
            if code in (-signal.SIGTERM, 128 + signal.SIGTERM) and not self.signals:
                self.signals.append(signal.SIGTERM)  # a shutdown may reach a run before us, and is not its fault
            if code is None or self.signals:
                continue
            del self.running[slot]
            if code == 0:
                run.read_result()
            else:
                run.failure = f"exit code {code}"
            if run.failure:
                check_disk(run.log)  # it raises before the trial is judged, so the same command tries it again
        if self.signals:
            raise Stopped(self.signals[0])

    def stop(self, runs: Iterable[Run]) -> None:
        processes = [run.process for run in runs if run.process]
        stop_runs(processes, self.signals)
        self.running = {slot: run for slot, run in self.running.items() if run.process not in processes}
