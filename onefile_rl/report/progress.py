"""Each method's IQM across tasks, as training goes on."""

from dataclasses import dataclass

import numpy as np

from onefile_rl.report.aggregate import Methods, Ranges
from onefile_rl.report.estimates import Estimate, estimate, iqm


@dataclass
class Progress:
    curves: dict[str, tuple[np.ndarray, Estimate]]  # by label: the positions, and the IQM at each
    x_name: str


def follow_iqm(methods: Methods, ranges: Ranges, x_name: str) -> Progress | None:
    """None if some method has no stretch that all of its runs cover."""
    curves = {
        label: {task: [run.curve for run in groups[task].counted if run.curve] for task in ranges}
        for label, groups in methods.items()
    }
    units = {task: max(curve.stop for own in curves.values() for curve in own[task]) for task in ranges}
    if 0 < min(units.values()) < 0.9 * max(units.values()):  # or the longer tasks would lose their ends
        x_name = f"share of each task's {x_name}"
    else:
        units = dict.fromkeys(ranges, 1)

    followed = {}
    for label, own in curves.items():
        start = max(curve.start / units[task] for task in ranges for curve in own[task])
        stop = min(curve.stop / units[task] for task in ranges for curve in own[task])
        if not start < stop:
            return None
        grid = np.linspace(start, stop, 60)
        scores = []
        for task, (low, high) in ranges.items():
            values = np.transpose([np.interp(grid * units[task], *curve.load()) for curve in own[task]])
            scores.append((values - low) / (high - low))
        followed[label] = grid, estimate(iqm, scores, 2000)
    return Progress(followed, x_name)
