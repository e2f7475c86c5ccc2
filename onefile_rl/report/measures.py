"""What --metric names, and where a run folder keeps it."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from onefile_rl.report.checkpoints import count_episodes
from onefile_rl.report.csv_files import COLUMNS, read_episodes
from onefile_rl.report.curves import first_fair_step, store_curve
from onefile_rl.report.errors import InputError, ReadError
from onefile_rl.report.event_files import list_tags, read_chart
from onefile_rl.report.run_folders import Run
from onefile_rl.window import Window

# Each short name's title and TensorBoard tag. Those without a tag are read from the run's own files.
NAMES = {
    "return": ("return", ""),
    "eval": ("evaluation return", ""),
    "success": ("success rate", "charts/success_rate"),
    "eval-success": ("evaluation success rate", "eval/success_rate"),
}


@dataclass
class Metric:
    name: str
    title: str
    tag: str
    is_evaluation: bool
    unit: str  # what one value stands for
    window: Window

    def describe(self) -> str:
        title = self.title.removeprefix("evaluation ")
        if self.window.share:
            return f"the mean {self.title} in the last {100 * self.window.share:g}% of the steps"
        if self.window.size > 1:
            return f"the last {self.window.size} {self.unit}s' mean {title}"
        return f"the latest {self.unit}'s {title}"


def choose_metric(name: str, window: Window | None = None) -> Metric:
    title, tag = NAMES.get(name, (name, name))
    is_evaluation = name == "eval" or tag.startswith("eval/")
    unit, default = ("evaluation", 1) if is_evaluation else ("point", 10) if tag else ("episode", 100)
    return Metric(name, title, tag, is_evaluation, unit, window or Window(default))


def measure(runs: list[Run], metric: Metric, x: str, curves: Path | None) -> None:
    """Give each run its score and its time. With a folder for `curves`, store its curve against column `x` there."""
    has_values = False
    for index, run in enumerate(runs):
        path = curves / f"{index}.npz" if curves else None
        has_values |= measure_run(run, metric, x, path)
    if has_values or metric.name == "return":
        return
    if metric.name == "eval":
        raise InputError("no run has been evaluated: train with --eval-interval, or run each with --eval-only")
    sample = runs[:: math.ceil(len(runs) / 10)]  # listing tags decodes every event, which is slow
    tags = sorted({tag for run in sample for tag in list_tags(run.folder)})
    raise InputError(f"no run has charted {metric.tag!r}: use --metric with {', '.join(['return', 'eval', *tags])}")


def measure_run(run: Run, metric: Metric, x: str, curve_path: Path | None) -> bool:
    """Returns whether the run has any value, finite or not. Its data is let go on return."""
    episodes = read_training(run)
    curve_start = 0.0
    if len(episodes):
        run.seconds = float(episodes["seconds"].iloc[-1])
    if len(episodes) and metric.name in ("return", "success"):
        curve_start = first_fair_step(episodes, run.settings.get("num_envs", 1))
    del episodes["length"]

    points = read_points(run, metric, episodes)
    has_values = len(points) > 0
    if not (is_finite := np.isfinite(points["value"])).all():
        points = points[is_finite]
    if not len(points):
        return has_values
    steps = points["global_step"].to_numpy()
    run.score = float(points["value"].iloc[metric.window.start(steps) :].mean())
    run.coverage = metric.window.coverage(steps)
    if curve_path:
        first = min(int(np.searchsorted(steps, curve_start)), len(steps) - 1)
        run.curve = store_curve(points, x, metric.window, first, curve_path)
    return True


def read_training(run: Run) -> pd.DataFrame:
    """The training episodes' global_step, length, seconds, and return as `value`."""
    path = run.folder / "episodes.csv"
    count = count_episodes(run.folder)  # first, as a live run adds rows before it saves
    episodes = read_episodes(path, run.is_finished) if path.exists() else pd.DataFrame(columns=COLUMNS, dtype=float)
    if len(episodes) < count:
        raise ReadError(f"{path} has {len(episodes):,} of the run's {count:,} episodes: restore it, or move the run")
    episodes.columns = pd.Index(["global_step", "value", "length", "seconds"])  # in pandas 2, `rename` copies the data
    return episodes


def read_points(run: Run, metric: Metric, episodes: pd.DataFrame) -> pd.DataFrame:
    """The metric's global_step, seconds and value."""
    if metric.name == "return":
        return episodes
    values = read_evaluations(run) if metric.name == "eval" else read_chart(run.folder, metric.tag)
    points = pd.DataFrame(sorted(values.items()), columns=["global_step", "value"], dtype=float)
    # The episodes hold the training time. An event's own clock also runs while the run is stopped.
    clock = episodes["global_step"], episodes["seconds"]
    points["seconds"] = np.interp(points["global_step"], *clock) if len(episodes) else np.nan
    return points


def read_evaluations(run: Run) -> dict[int, float]:
    """The mean return by step. Without --eval-interval, a run has only its latest evaluation."""
    returns = {}
    if (path := run.folder / "evals.csv").exists():
        table = read_episodes(path, run.is_finished, ["global_step", "return"])
        returns = dict(zip(table["global_step"], table["return"], strict=True))
    if not (path := run.folder / "eval.json").exists() or (returns and not run.is_finished):
        return returns
    try:
        latest = json.loads(path.read_bytes())
        return {int(latest["global_step"]): sum(latest["returns"]) / len(latest["returns"])} | returns
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise ReadError(f"cannot read {path} ({error!r}): evaluate the run again with --eval-only") from error
