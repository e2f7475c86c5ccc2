"""Compares methods across tasks, on normalised scores."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from onefile_rl.report.errors import InputError
from onefile_rl.report.estimates import Estimate, estimate, improvement, iqm, mean, optimality_gap
from onefile_rl.report.groups import Group
from onefile_rl.report.measures import Metric

STATISTICS = {"IQM": iqm, "Mean": mean, "Optimality gap": optimality_gap}
Methods = dict[str, dict[str, Group]]
Ranges = dict[str, tuple[float, float]]


@dataclass
class Comparison:
    """Its results are by the methods' labels."""

    scores: dict[str, list[np.ndarray]]
    statistics: dict[str, dict[str, Estimate]]
    chances: dict[tuple[str, str], Estimate]  # that the first, which has the higher IQM, beats the second
    notes: dict[str, str]
    ranges: Ranges  # of the tasks that are compared
    caption: str


def compare(methods: Methods, given: Ranges, metric: Metric, names: dict[str, str]) -> Comparison:
    """`methods` holds each label's groups by task, and `names` what to call tasks other than by their ids."""
    names = {task: names.get(task, task) for groups in methods.values() for task in groups}
    ranges, remarks = choose_ranges(methods, given, names)
    scores = {
        label: [(groups[task].finals() - low) / (high - low) for task, (low, high) in ranges.items()]
        for label, groups in methods.items()
    }
    statistics = {label: {name: estimate(f, x) for name, f in STATISTICS.items()} for label, x in scores.items()}
    ranking = sorted(scores, key=lambda label: -statistics[label]["IQM"].value)
    chances = {(a, b): improvement(scores[a], scores[b]) for a, b in itertools.combinations(ranking, 2)}
    notes = {label: list_notes([groups[task] for task in ranges], metric, names) for label, groups in methods.items()}
    tasks = f"{len(ranges)} task{'s' * (len(ranges) > 1)}"
    caption = f"Across {tasks}; a run's score is {metric.describe()}; 95% stratified bootstrap intervals."
    return Comparison(scores, statistics, chances, notes, ranges, " ".join([caption, *remarks]))


def choose_ranges(methods: Methods, given: Ranges, names: dict[str, str]) -> tuple[Ranges, list[str]]:
    """The scores that count as 0 and 1 on each task that can be compared, and sentences that say so."""
    ranges, left_out = {}, []
    for task in sorted(names):
        if lacking := [label for label, groups in methods.items() if task not in groups or not groups[task].counted]:
            left_out.append(f"{names[task]} (no score for {' or '.join(lacking)})")
            continue
        finals = np.concatenate([groups[task].finals() for groups in methods.values()])
        if task not in given and np.isclose(finals.min(), finals.max(), rtol=1e-12, atol=0):
            left_out.append(f"{names[task]} (every run scores {finals[0]:g}, and no range was given)")
            continue
        ranges[task] = given.get(task, (finals.min(), finals.max()))
    if not ranges:
        remedy = "name the folders of methods that share tasks, join a method's parts with --label, or give --normalize"
        raise InputError(f"no task can be compared: {'; '.join(left_out)}. To mend this, {remedy}")

    def spell(tasks: list[str]) -> str:
        spelled = ", ".join(f"{names[task]} {ranges[task][0]:.5g} to {ranges[task][1]:.5g}" for task in tasks)
        return spelled if len(tasks) <= 6 else f"{len(tasks)} tasks"

    kinds = {
        "Normalised by the ranges given": spell([task for task in ranges if task in given]),
        "Normalised by the range seen, from the worst run to the best": spell([x for x in ranges if x not in given]),
        "Left out": "; ".join(left_out),
    }
    return ranges, [f"{kind}: {text}." for kind, text in kinds.items() if text]


def list_notes(groups: list[Group], metric: Metric, names: dict[str, str]) -> str:
    tasks = defaultdict(list)
    for group in groups:
        for note in group.notes(metric.unit):
            tasks[note].append(names[group.env_id])
    notes = [note if len(some) == len(groups) else f"{note} ({', '.join(some)})" for note, some in tasks.items()]
    counts = [len(group.counted) for group in groups]
    return "; ".join([f"{min(counts)} to {max(counts)} seeds a task"] * (min(counts) < max(counts)) + notes)
