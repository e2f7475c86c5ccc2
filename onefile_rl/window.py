"""--window: how many of a run's latest values make its score. The plot tool and the tuner share it."""

import argparse
from bisect import bisect_right
from contextlib import suppress
from typing import Any, NamedTuple

WIDEST = 0.1  # the score of a window that covers more of a run lags behind the agent
REMEDY = "give a share of the steps, such as --window 5%"


class Window(NamedTuple):
    """Either a number of values, or all the values in a share of the run's steps."""

    size: int = 0
    share: float = 0.0

    def start(self, steps: Any) -> int:
        """The index of the first value in a run's last window. `steps` is a list or an array, and never falls."""
        if self.share:
            return min(bisect_right(steps, steps[-1] - self.share * steps[-1]), len(steps) - 1)
        return max(len(steps) - self.size, 0)

    def coverage(self, steps: Any) -> float:
        """The share of the run's steps that its last window spans."""
        return float(1 - steps[self.start(steps)] / steps[-1]) if steps[-1] else 0.0


def read_window(text: str) -> Window:
    with suppress(ValueError):
        if text.endswith("%") and 0 < float(text[:-1]) <= 100:
            return Window(share=float(text[:-1]) / 100)
        if int(text) >= 1:
            return Window(size=int(text))
    raise argparse.ArgumentTypeError(f"{text} should be a count of 1 or more, like 100, or a share of steps, like 5%")
