"""Scores the tuner's runs from their folders."""

import math
import signal
import sys
import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from onefile_rl.errors import UsageError
from onefile_rl.launch.flags import flag_words
from onefile_rl.launch.jobs import Job, folder_name
from onefile_rl.launch.pool import Stopped
from onefile_rl.launch.space import Task
from onefile_rl.run_folder import read_config, read_episodes, read_json


class ScoredJob(Job):
    """One setting on one task and seed. Once it is over, it has a `score` or a `failure`."""

    def __init__(self, args: Namespace, parent: Path, setting: dict[str, Any], task: Task, seed: int) -> None:
        own = {"env-id": task.env_id, "seed": str(seed)} if task.env_id else {"seed": str(seed)}
        words = [word for name, value in (setting | own).items() for word in flag_words(name, value)]
        super().__init__(args.script, args.flags + words, parent / folder_name(own))
        self.task = task
        self.window = args.window
        self.uses_eval = args.score == "eval"
        self.result = self.folder / ("eval.json" if self.uses_eval else "summary.json")
        self.score: float | None = None
        self.failure: str | None = None
        self.next_read = 0.0
        if self.result.exists():
            self.read_score()

    @property
    def is_over(self) -> bool:
        return self.score is not None or self.failure is not None

    def finish(self) -> None:
        """Called when its process has ended."""
        if self.exit_code in (-signal.SIGTERM, 128 + signal.SIGTERM):
            raise Stopped(signal.SIGTERM)  # a shutdown may reach a run before us, and is not the setting's fault
        if self.exit_code:
            self.failure = f"exit code {self.exit_code}"
        else:
            self.read_score()

    def read_score(self) -> None:
        try:
            result = read_json(self.result)
            if self.uses_eval:
                score = result.get("rating", fmean(result["returns"]))
            else:
                score = self.recent_return(read_episodes(self.folder))
        except UsageError as error:
            self.failure = str(error)
            return
        if math.isfinite(score):
            self.score = self.task.normalize(score)
        else:
            self.failure = "no episode ended: raise --total-timesteps, or set max_episode_steps in --env-kwargs"

    def score_at(self, share: float) -> float | None:
        """The score after that share of the budget. None if that is yet to come, and NaN if no episode had ended."""
        if share == 1:
            return self.score
        started = time.monotonic()
        if not self.is_over and started < self.next_read:
            return None
        with suppress(UsageError):  # the run has yet to write its files
            step = share * read_config(self.folder).args["total_timesteps"]
            episodes = read_episodes(self.folder)  # and not progress.json, which is as old as the last checkpoint
            earlier = episodes[episodes["global_step"] <= step]
            if self.is_over or len(earlier) < len(episodes):
                return self.task.normalize(self.recent_return(earlier))
        self.next_read = started + 30 * (time.monotonic() - started)  # so that watching takes little of a core
        return math.nan if self.is_over else None

    def recent_return(self, episodes: pd.DataFrame) -> float:
        if episodes.empty:
            return math.nan
        start = self.window.start(episodes["global_step"].to_numpy())
        return fmean(episodes["return"].iloc[start:])


def print_scores(jobs: list[ScoredJob]) -> None:
    """Those of the runs on fresh seeds: for each task, and their mean if none has failed."""
    for task in dict.fromkeys(job.task for job in jobs):
        shown = ["failed" if job.failure else f"{job.score:.5g}" for job in jobs if job.task == task]
        print(f"    {task.env_id or 'each seed'}: {', '.join(shown)}", flush=True)
    scores = [job.score for job in jobs if job.score is not None]
    if len(scores) == len(jobs):
        print(f"Score on fresh seeds: {fmean(scores):.5g}")
    for job in jobs:
        if job.failure:
            print(f"Failed: {job.log} ({job.failure})\n{job.last_lines()}", file=sys.stderr)
