"""Smooths a run's curve, and keeps it on disk until it is drawn, so that memory holds one run at a time."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from onefile_rl.window import Window


@dataclass
class Curve:
    path: Path
    start: float  # its first position on the horizontal axis
    stop: float  # and its last

    def load(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions and the values."""
        with np.load(self.path) as arrays:
            return arrays["positions"], arrays["means"]


class TrailingSteps(pd.api.indexers.BaseIndexer):
    """Windows for pandas that reach `window_size` steps back. `index_array` holds each value's step."""

    def get_window_bounds(self, num_values: Any, min_periods: Any, center: Any, closed: Any, step: Any) -> Any:
        rows = np.arange(num_values)
        starts = np.searchsorted(self.index_array, self.index_array - self.window_size, "right")
        return np.minimum(starts, rows), rows + 1


def store_curve(points: pd.DataFrame, x: str, window: Window, first: int, path: Path) -> Curve:
    """At each position in column `x`, from row `first` on, the mean value of the window that ends there."""
    steps = points["global_step"].to_numpy()
    bounds = TrailingSteps(steps, window.share * steps[-1]) if window.share else window.size
    means = points["value"].rolling(bounds, min_periods=1).mean().to_numpy()[first:]
    positions = points[x].to_numpy()[first:]
    is_last = np.append(positions[1:] != positions[:-1], True)
    np.savez(path, positions=positions[is_last], means=means[is_last])
    return Curve(path, positions[0], positions[-1])


def first_fair_step(episodes: pd.DataFrame, num_envs: int) -> float:
    """The step by which each environment has ended an episode. Before it, only the short ones have.

    The file names no environment, but an episode that is as long as the run so far must have been a first one.
    Staggered first episodes are not in the file, so there the count of episodes has to serve.
    """
    steps = episodes["global_step"].to_numpy()
    first_episodes = np.flatnonzero(episodes["length"].to_numpy() * num_envs >= steps)
    row = first_episodes.max(initial=num_envs - 1)
    return steps[min(row, len(steps) - 1)]
