"""Statistics with 95% percentile-bootstrap intervals: over seeds, and across tasks (Agarwal et al., 2021).

Across tasks, scores are an array for each task, with its runs on the last axis. Each task weighs the same, however
many runs it has.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

Scores = Sequence[np.ndarray]


class Estimate(NamedTuple):
    value: Any
    low: Any  # NaN where there is no interval
    high: Any


def estimate(statistic: Callable[[Scores], np.ndarray], scores: Scores, resamples: int = 10_000) -> Estimate:
    """Runs are drawn again within each task. A single run shows no spread, so it gives no interval."""
    value = statistic(scores)
    if min(task.shape[-1] for task in scores) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    options: Any = dict(n_resamples=resamples, batch=200, axis=-1, method="percentile", rng=0)
    result = stats.bootstrap(scores, lambda *drawn, axis: statistic(drawn), **options)
    return Estimate(value, *result.confidence_interval)


def summarise(values: np.ndarray, statistic: str) -> Estimate:
    """On one task, over seeds (axis 0)."""
    return estimate(iqm if statistic == "iqm" else mean, [values.T], 2000)


def describe_interval(seed_counts: list[int]) -> str:
    """What `summarise` gives. For two seeds, the bootstrap's interval is no more than their range."""
    counts = {count for count in seed_counts if count > 1}
    if counts == {2}:
        return "range of the two seeds"
    return "95% bootstrap interval, or the range where there are two seeds" if 2 in counts else "95% bootstrap interval"


def mean(scores: Scores) -> np.ndarray:
    return np.mean([task.mean(-1) for task in scores], 0)


def iqm(scores: Scores) -> np.ndarray:
    """The mean of all runs but the lowest and the highest quarter, each rounded down to whole runs."""
    pooled = np.concatenate(scores, -1)
    sizes = np.array([task.shape[-1] for task in scores])
    if sizes.min() == sizes.max():
        return stats.trim_mean(pooled, 0.25, axis=-1)
    # trim_mean takes no weights, and a task with fewer runs needs more for each.
    weights = np.repeat(sizes.mean() / sizes, sizes)
    order = pooled.argsort(-1)
    quarter = sizes.sum() // 4
    kept = np.diff(weights[order].cumsum(-1).clip(quarter, sizes.sum() - quarter), prepend=quarter)
    return np.average(np.take_along_axis(pooled, order, -1), -1, kept)


def optimality_gap(scores: Scores) -> np.ndarray:
    """How far runs fall short of 1."""
    return mean([np.maximum(1 - task, 0) for task in scores])


def profile(scores: Scores, thresholds: np.ndarray) -> Estimate:
    """The share of runs above each threshold."""
    return estimate(lambda drawn: mean([np.less.outer(thresholds, task) for task in drawn]), scores, 2000)


def improvement(first: Scores, second: Scores) -> Estimate:
    """The chance that a run of the first beats one of the second, on a task drawn at random. A tie counts half."""

    def chance(both: Scores) -> np.ndarray:
        pairs = zip(both[: len(first)], both[len(first) :], strict=True)
        return 0.5 + 0.5 * mean([np.sign(x[..., :, None] - y[..., None, :]).mean(-1) for x, y in pairs])

    return estimate(chance, [*first, *second], 2000)
