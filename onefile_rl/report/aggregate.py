"""Compares methods across tasks, on normalised scores."""

import itertools
from dataclasses import dataclass

import numpy as np

from onefile_rl.errors import UsageError
from onefile_rl.report.estimates import Estimate, estimate, improvement, iqm, mean, optimality_gap
from onefile_rl.report.groups import Methods

STATISTICS = {"IQM": iqm, "Mean": mean, "Optimality gap": optimality_gap}
Ranges = dict[str, tuple[float, float]]  # the scores that count as 0 and 1, by task
Bands = dict[str, tuple[np.ndarray, Estimate]]  # by label: positions on an axis, and an estimate at each


@dataclass
class Comparison:
    """Its results are by the methods' labels."""

    methods: Methods
    ranges: Ranges
    scores: dict[str, list[np.ndarray]]
    statistics: dict[str, dict[str, Estimate]]
    chances: dict[tuple[str, str], Estimate]  # that the first, which has the higher IQM, beats the second


def choose_ranges(methods: Methods, given: Ranges, titles: dict[str, str]) -> tuple[Ranges, str]:
    """The ranges of the tasks that can be compared, and sentences for the caption that say so."""
    ranges = {}
    left_out = []
    for task, title in titles.items():
        if lacking := [label for label, groups in methods.items() if task not in groups or not groups[task].counted]:
            left_out.append(f"{title} (no score for {' or '.join(lacking)})")
            continue
        # Final scores alone would stretch the noise among runs that all do well from 0 to 1.
        finals = np.concatenate([groups[task].finals() for groups in methods.values()])
        firsts = np.array([run.first_score for groups in methods.values() for run in groups[task].counted])
        low, high = given.get(task, (min(firsts.min(), finals.min()), finals.max()))
        if np.isclose(low, high, rtol=1e-12, atol=0):
            left_out.append(f"{title} (every run scores {high:g}, and no range was given)")
            continue
        ranges[task] = low, high
    if not ranges:
        remedy = "name the folders of methods that share tasks, join a method's parts with --label, or give --normalize"
        raise UsageError(f"no task can be compared: {'; '.join(left_out)}. To mend this, {remedy}")

    def spell(tasks: list[str]) -> str:
        spelled = ", ".join(f"{titles[task]} {ranges[task][0]:.5g} to {ranges[task][1]:.5g}" for task in tasks)
        return spelled if len(tasks) <= 6 else f"{len(tasks)} tasks"

    remarks = {
        "Normalised by the ranges given": spell([task for task in ranges if task in given]),
        "Normalised from the lowest first or final score to the best final one": spell(sorted(ranges.keys() - given)),
        "Left out": "; ".join(left_out),
    }
    return ranges, " ".join(f"{kind}: {text}." for kind, text in remarks.items() if text)


def compare(methods: Methods, ranges: Ranges) -> Comparison:
    scores = {}
    statistics = {}
    for label, groups in methods.items():
        scores[label] = [(groups[task].finals() - low) / (high - low) for task, (low, high) in ranges.items()]
        statistics[label] = {name: estimate(statistic, scores[label]) for name, statistic in STATISTICS.items()}
    ranking = sorted(scores, key=lambda label: -statistics[label]["IQM"].value)
    chances = {(a, b): improvement(scores[a], scores[b]) for a, b in itertools.combinations(ranking, 2)}
    return Comparison(methods, ranges, scores, statistics, chances)


def follow_iqm(methods: Methods, ranges: Ranges, x_name: str) -> tuple[Bands, str]:
    """Each method's IQM during training, and the name of the axis. No bands if some method's runs share no stretch."""
    curves = {}
    for label, task in itertools.product(methods, ranges):
        curves[label, task] = [run.curve for run in methods[label][task].counted if run.curve]
    if not all(curves.values()):
        return {}, x_name
    units = {task: max(curve.xs[-1] for label in methods for curve in curves[label, task]) for task in ranges}
    if 0 < min(units.values()) < 0.9 * max(units.values()):  # or the longer tasks would lose their ends
        x_name = f"share of each task's {x_name}"
    else:
        units = dict.fromkeys(ranges, 1)

    bands = {}
    for label in methods:
        start = max(curve.xs[0] / units[task] for task in ranges for curve in curves[label, task])
        stop = min(curve.xs[-1] / units[task] for task in ranges for curve in curves[label, task])
        if start >= stop:
            return {}, x_name
        grid = np.linspace(start, stop, 60)
        scores = []
        for task, (low, high) in ranges.items():
            values = np.transpose([np.interp(grid * units[task], *curve) for curve in curves[label, task]])
            scores.append((values - low) / (high - low))
        bands[label] = grid, estimate(iqm, scores, 2000)
    return bands, x_name
