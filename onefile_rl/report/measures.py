"""What --metric names, and how a run's values become its score and its curve."""

import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import pandas as pd

from onefile_rl.errors import UsageError
from onefile_rl.report.event_files import list_tags, read_chart
from onefile_rl.report.runs import Curve, RunFolder
from onefile_rl.run_folder import read_episodes, read_evals, read_json, read_progress
from onefile_rl.window import DEFAULT_WINDOW, Window

# Each short name's title and TensorBoard tag. Those without a tag are read from the run's own files.
NAMES = {
    "return": ("return", ""),
    "eval": ("evaluation return", ""),
    "success": ("success rate", "charts/success_rate"),
    "eval-success": ("evaluation success rate", "eval/success_rate"),
}
CURVE_POINTS = 2000  # only so many are kept, so that memory holds one whole run at a time


@dataclass
class Metric:
    name: str
    title: str
    tag: str
    unit: str  # what one value stands for
    window: Window

    def describe(self) -> str:
        title = self.title.removeprefix("evaluation ")
        share = f"the last {100 * self.window.share:g}% of the steps"
        if self.window.size == 1:
            return f"the latest {self.unit}'s {title}"
        if not self.window.size:
            return f"the mean {self.title} in {share}"
        text = f"the last {self.window.size} {self.unit}s' mean {title}"
        return f"{text} (at most {share})" if self.window.share else text


def choose_metric(name: str, window: Window | None) -> Metric:
    title, tag = NAMES.get(name, (name, name))
    if name == "eval" or tag.startswith("eval/"):
        return Metric(name, title, tag, "evaluation", window or Window(size=1))
    if tag:
        return Metric(name, title, tag, "point", window or DEFAULT_WINDOW._replace(size=10))
    return Metric(name, title, tag, "episode", window or DEFAULT_WINDOW)


def measure(runs: list[RunFolder], metric: Metric, x_name: str) -> None:
    """Give each run its scores, its time and its curve."""
    for run in runs:
        measure_run(run, metric, x_name)
    if metric.name == "return" or any(run.first_score is not None for run in runs):
        return
    if metric.name == "eval":
        raise UsageError("no run has been evaluated: train with --eval-interval, or run each with --eval-only")
    sample = runs[:: math.ceil(len(runs) / 10)]  # listing tags decodes every event, which is slow
    tags = sorted({tag for run in sample for tag in list_tags(run.path)} - {metric.tag})
    raise UsageError(f"no run has a value of {metric.tag!r}: use --metric with {', '.join(['return', 'eval', *tags])}")


def measure_run(run: RunFolder, metric: Metric, x_name: str) -> None:
    episodes = read_episodes(run.path)
    if len(episodes):
        run.seconds = float(episodes["seconds"].iloc[-1])
    steps, values = read_values(run, metric, episodes)
    if not len(steps):
        return

    # A run that was extended, and not evaluated again, no longer has the weights that were scored.
    is_outdated = metric.unit == "evaluation" and run.is_finished and steps[-1] < last_step(run)
    if not is_outdated:
        run.score = float(values[metric.window.start(steps) :].mean())

    run.first_score = 0.0 if metric.tag.endswith("success_rate") else float(values[0])
    first_row = 0
    if len(episodes):
        early = episodes.iloc[: count_early_episodes(episodes, run.config.args.get("num_envs") or 1)]
        if not metric.tag:
            run.first_score = float(early["return"].mean())
        if metric.name in ("return", "success"):
            first_row = min(int(np.searchsorted(steps, early["global_step"].iloc[-1])), len(steps) - 1)

    run.curve = smooth(steps, values, metric.window, first_row)
    if x_name == "seconds":
        run.curve = against_time(run.curve, episodes)


def read_values(run: RunFolder, metric: Metric, episodes: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The metric's steps, in order, and its finite values."""
    if metric.name == "return":
        return episodes["global_step"].to_numpy(), episodes["return"].to_numpy()
    by_step = read_evaluations(run) if metric.name == "eval" else read_chart(run.path, metric.tag)
    values = pd.Series(by_step, dtype=float).sort_index()
    values = values[np.isfinite(values)]
    if metric.unit == "evaluation":  # a killed run has lost the weights of those after its checkpoint
        values = values[values.index <= last_step(run)]
    return values.index.to_numpy(float), values.to_numpy()


def read_evaluations(run: RunFolder) -> dict[int, float]:
    """The mean return by step. Without --eval-interval, a run has only its latest evaluation."""
    returns = dict(read_evals(run.path).to_numpy().tolist())
    if (path := run.path / "evals.json").exists():
        run.evaluation = read_json(path, settings=dict)["settings"]
    path = run.path / "eval.json"
    if not path.exists() or (returns and not run.is_finished):
        return returns
    latest = read_json(path, global_step=int, returns=list, settings=dict | None)
    if latest["global_step"] <= max(returns, default=-1):
        return returns
    settings = latest.get("settings") or {}
    if any(settings.get(name, x) != x for name, x in run.evaluation.items() if name.startswith("eval_")):
        returns = {}  # that was another test
    run.evaluation = settings
    try:
        return returns | {latest["global_step"]: fmean(latest["returns"])}
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot read {path} ({error}): evaluate the run again with --eval-only") from error


def last_step(run: RunFolder) -> float:
    """The step of the weights that the run has. An older run records it only when it finishes."""
    if run.is_finished:
        return read_json(run.path / "summary.json", global_step=int)["global_step"]
    progress = read_progress(run.path)
    return progress.global_step if progress else math.inf


def count_early_episodes(episodes: pd.DataFrame, num_envs: int) -> int:
    """How many episodes there are when each environment has ended one. Until then, only the short ones have.

    The file names no environment, but an episode that is as long as the run so far must have been a first one.
    Staggered first episodes are not in the file, so there the count of environments has to serve.
    """
    first_episodes = np.flatnonzero(episodes["length"] * num_envs >= episodes["global_step"])
    return int(first_episodes.max(initial=num_envs - 1)) + 1


def smooth(steps: np.ndarray, values: np.ndarray, window: Window, first_row: int) -> Curve:
    """At steps from `first_row` on, the mean value of the window that ends there."""
    xs = steps[first_row:]
    if len(xs) > CURVE_POINTS:
        xs = np.linspace(xs[0], xs[-1], CURVE_POINTS)
    rows = np.unique(np.searchsorted(steps, xs, side="right") - 1)  # the last of those that share a step
    starts = window.starts(steps, rows)
    sums = values.cumsum()
    return Curve(steps[rows], (sums[rows] - sums[starts] + values[starts]) / (rows - starts + 1))


def against_time(curve: Curve, episodes: pd.DataFrame) -> Curve | None:
    """The episodes hold the training time. An event's own clock also runs while the run is stopped."""
    if not len(episodes):
        return None
    return Curve(np.interp(curve.xs, episodes["global_step"], episodes["seconds"]), curve.ys)
