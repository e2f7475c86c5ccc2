"""What --metric names, and where a run folder keeps it."""

import json
import logging
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from onefile_rl.report.run_folders import InputError, ReadError, Run, read_episodes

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
    window: int

    def describe(self) -> str:
        title = self.title.removeprefix("evaluation ")
        return (
            f"the last {self.window} {self.unit}s' mean {title}"
            if self.window > 1
            else f"the latest {self.unit}'s {title}"
        )


def choose_metric(name: str, window: int | None = None) -> Metric:
    title, tag = NAMES.get(name, (name, name))
    is_evaluation = name == "eval" or tag.startswith("eval/")
    unit, default = ("evaluation", 1) if is_evaluation else ("point", 10) if tag else ("episode", 100)
    return Metric(name, title, tag, is_evaluation, unit, window or default)


def measure(runs: list[Run], metric: Metric) -> list[Run]:
    """The runs, with the metric as their points."""
    if metric.name == "return":
        return runs
    found = [{"": read_evaluations(run)} if metric.name == "eval" else read_charts(run) for run in runs]
    if not any(charts.get(metric.tag) for charts in found):
        if metric.name == "eval":
            raise InputError("no run has been evaluated: train with --eval-interval, or run each with --eval-only")
        tags = sorted({tag for charts in found for tag in charts})
        raise InputError(f"no run has charted {metric.tag!r}: use --metric with {', '.join(['return', 'eval', *tags])}")
    return [with_points(run, charts.get(metric.tag, {})) for run, charts in zip(runs, found, strict=True)]


def with_points(run: Run, values: dict[int, float]) -> Run:
    points = pd.DataFrame(sorted(values.items()), columns=["global_step", "value"], dtype=float)
    # The episodes hold the training time. An event's own clock also runs while the run is stopped.
    clock = run.episodes["global_step"], run.episodes["seconds"]
    points["seconds"] = np.interp(points["global_step"], *clock) if len(run.episodes) else np.nan
    return replace(run, points=points[np.isfinite(points["value"])])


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


def read_charts(run: Run) -> dict[str, dict[int, float]]:
    """Each tag's values by step, without those that a continued run took back."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # slow to import

    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of every continued run
    events = EventAccumulator(str(run.folder), size_guidance={"scalars": 0}).Reload()  # 0 keeps them all
    return {tag: {point.step: point.value for point in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
