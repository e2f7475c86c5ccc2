"""--window: how many of a run's latest values make its score. The plot tool and the tuner share it."""

import argparse
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np


class Window(NamedTuple):
    """The latest values: at most `size` of them, and only those in a `share` of the run's steps. 0 sets no limit."""

    size: int = 0
    share: float = 0.0

    def starts(self, steps: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """For the window that ends at each of the rows, the row at which it starts. `steps` never falls."""
        starts = np.zeros_like(rows)
        if self.share:
            starts = np.searchsorted(steps, steps[rows] - self.share * steps[-1], side="right")
        if self.size:
            starts = np.maximum(starts, rows + 1 - min(self.size, len(steps)))
        return np.minimum(starts, rows)

    def start(self, steps: Any) -> int:
        """The row at which a run's last window starts."""
        return int(self.starts(np.asarray(steps), np.array([len(steps) - 1]))[0])


# On a short run, 100 episodes would reach so far back that the score lags behind the agent.
DEFAULT_WINDOW = Window(size=100, share=0.1)


def read_window(text: str) -> Window:
    with suppress(ValueError):
        if text.endswith("%") and 0 < float(text[:-1]) <= 100:
            return Window(share=float(text[:-1]) / 100)
        if int(text) >= 1:
            return Window(size=int(text))
    raise argparse.ArgumentTypeError(f"{text} should be a count of 1 or more, like 100, or a share of steps, like 5%")
