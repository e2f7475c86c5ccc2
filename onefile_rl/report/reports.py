"""The plot tool's two reports: on each task, and across tasks."""

import math
from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from onefile_rl.report.aggregate import Comparison, Ranges, compare
from onefile_rl.report.aggregate_figure import draw_comparison, draw_panel
from onefile_rl.report.curve_figure import draw_curves, loose_curves
from onefile_rl.report.errors import InputError
from onefile_rl.report.estimates import summarise
from onefile_rl.report.figures import COLUMN, PAGE
from onefile_rl.report.groups import Group
from onefile_rl.report.labels import apply_labels, by_label, find_env
from onefile_rl.report.measures import Metric
from onefile_rl.report.methods import find_methods
from onefile_rl.report.naming import describe_unnamed
from onefile_rl.report.pivot import describe_seeds, make_row, pivot
from onefile_rl.report.progress import follow_iqm
from onefile_rl.report.table_formats import Minutes, Table


class Report(NamedTuple):
    tables: list[Table]
    table_caption: str
    draw: Callable[[], Figure]
    figure_caption: str


def title_of(env_id: str) -> str:
    """Without its module, unless that leaves only the name of a function, such as `make`."""
    name = env_id.rpartition(":")[2]
    return env_id if name.isidentifier() and name.islower() else name


def describe_statistic(statistic: str, metric: Metric) -> str:
    name = "Interquartile mean" if statistic == "iqm" else "Mean"
    return f"{name} over seeds of {metric.describe()}; 95% bootstrap interval."


def report_each_task(groups: list[Group], env_ids: list[str], metric: Metric, args: Namespace) -> Report:
    env_names = apply_labels(args.label, groups, env_ids)
    if args.label:
        by_label(groups)  # refuses one name for two curves in a panel
    titles = {env_id: env_names.get(env_id, title_of(env_id)) for env_id in env_ids}
    caption = describe_statistic(args.statistic, metric) + describe_unnamed(groups)
    figure_caption = caption
    if any(loose_curves(group) for group in groups):
        figure_caption += " Dotted lines are single runs that are not counted."

    if args.pivot:
        table = pivot(by_label(groups), titles, args.statistic)
        caption += describe_seeds(by_label(groups), titles, metric.unit)
    else:
        table = list_groups(groups, env_names, metric, args.statistic)

    def draw() -> Figure:
        return draw_curves(groups, titles, metric, args.x, args.statistic, args.width)

    return Report([table], caption, draw, figure_caption)


def list_groups(groups: list[Group], env_names: dict[str, str], metric: Metric, statistic: str) -> Table:
    table = []
    for group in groups:
        finals = group.finals()
        centre, low, high = summarise(finals, statistic) if len(finals) else [math.nan] * 3
        seconds = [run.seconds for run in group.counted if run.seconds is not None]
        row = {
            "Environment": env_names.get(group.env_id, group.env_id),
            "Settings": group.label,
            "Seeds": len(finals),
            f"Final {metric.title}": centre,
            "95% interval": (low, high),
            "Each seed": list(finals),
            "Minutes a run": Minutes(np.median(seconds) / 60 if seconds else math.nan),
            "Notes": "; ".join(group.notes(metric.unit)),
        }
        table.append(row)
    return table


def report_across_tasks(groups: list[Group], env_ids: list[str], metric: Metric, args: Namespace) -> Report:
    ranges: Ranges = {}
    for name, bounds in args.normalize:
        if not find_env(name, env_ids):
            raise InputError(f"--normalize names {name}, which no run used: give any of {', '.join(env_ids)}")
        ranges |= dict.fromkeys(find_env(name, env_ids), bounds)
    found = find_methods(groups)
    env_names = apply_labels(args.label, found, env_ids)
    methods = by_label(found)
    comparison = compare(methods, ranges, metric, env_names)
    caption = comparison.caption + describe_unnamed(groups)
    figure_caption = caption + "".join(f" {label}: {note}." for label, note in comparison.notes.items() if note)

    if args.pivot:
        titles = {task: env_names.get(task, title_of(task)) for task in comparison.ranges}
        iqms = {label: statistics["IQM"] for label, statistics in comparison.statistics.items()}
        tables = [[*pivot(methods, titles, args.statistic), make_row("Normalised IQM", iqms, list(methods))]]
        caption = f"{describe_statistic(args.statistic, metric)} Last row: {caption}"
        caption += describe_seeds(methods, titles, metric.unit)
    else:
        tables = list_methods(comparison)

    def draw() -> Figure:
        progress = follow_iqm(methods, comparison.ranges, args.x)
        if args.panel:
            return draw_panel(args.panel, comparison, progress, args.width or COLUMN)
        return draw_comparison(comparison, progress, args.width or PAGE)

    return Report(tables, caption, draw, figure_caption)


def list_methods(comparison: Comparison) -> list[Table]:
    summary = [
        {
            "Method": label,
            "Runs": sum(map(len, scores)),
            **comparison.statistics[label],
            "Notes": comparison.notes[label],
        }
        for label, scores in comparison.scores.items()
    ]
    pairs = [{"Method": a, "Against": b, "Probability of improvement": x} for (a, b), x in comparison.chances.items()]
    return [summary, pairs] if pairs else [summary]
