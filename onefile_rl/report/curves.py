"""Smooths a run's curve, and keeps it on disk until it is drawn, so that memory holds one run at a time."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd


@dataclass
class Curve:
    path: Path
    start: float  # its first position on the horizontal axis
    stop: float  # and its last

    def load(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions and the values."""
        with np.load(self.path) as arrays:
            return arrays["positions"], arrays["means"]


def store_curve(positions: np.ndarray, values: pd.Series, window: int, path: Path) -> Curve:
    """At each position that has a value, the mean of the last `window` values."""
    means = values.rolling(window, min_periods=1).mean().to_numpy()
    is_last = np.append(positions[1:] != positions[:-1], True)
    np.savez(path, positions=positions[is_last], means=means[is_last])
    return Curve(path, positions[0], positions[-1])
