"""The plot tool's two reports, with their captions: on each task, and across tasks."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

from onefile_rl.errors import UsageError
from onefile_rl.report.aggregate import Ranges, choose_ranges, compare
from onefile_rl.report.aggregate_figure import draw_comparison
from onefile_rl.report.curve_figure import draw_curves, loose_curves
from onefile_rl.report.estimates import describe_interval
from onefile_rl.report.groups import Group, Methods, count_seeds, describe_method
from onefile_rl.report.labels import apply_labels, find_tasks, join_methods, label_groups
from onefile_rl.report.measures import Metric
from onefile_rl.report.table_formats import Table
from onefile_rl.report.tables import list_groups, list_methods, pivot, pivot_row

BOLD = " The highest of each row is in bold."


class Report(NamedTuple):
    tables: list[Table]
    table_caption: str
    draw: Callable[[], Figure]
    figure_caption: str


def report_each_task(groups: list[Group], metric: Metric, args: Namespace) -> Report:
    also_set = label_groups(groups)
    titles = apply_labels(args.label, groups)
    methods = join_methods(groups)
    notes = collect_notes(methods, metric, titles)
    caption = describe_statistic(groups, metric, args.statistic) + also_set
    figure_caption = caption
    if any(loose_curves(group) for group in groups):
        figure_caption += " Dotted lines are single runs that are not counted."

    if args.pivot:
        table = pivot(methods, titles, args.statistic)
        caption += f" Seeds in a cell: {count_seeds(groups)}.{BOLD}{spell_notes(notes)}"
    else:
        table = list_groups(groups, titles, metric, args.statistic)
    draw = partial(draw_curves, methods, titles, notes, metric, args.x, args.statistic, args.width)
    return Report([table], caption, draw, figure_caption)


def report_across_tasks(groups: list[Group], metric: Metric, args: Namespace) -> Report:
    also_set = label_groups(groups)
    titles = apply_labels(args.label, groups)
    given: Ranges = {}
    for name, bounds in args.normalize:
        if not (tasks := find_tasks(name, list(titles))):
            raise UsageError(f"--normalize names {name}, which no run used: give any of {', '.join(titles)}")
        given |= dict.fromkeys(tasks, bounds)
    ranges, remarks = choose_ranges(join_methods(groups), given, titles)
    groups = [group for group in groups if group.env_id in ranges]
    methods = join_methods(groups)
    comparison = compare(methods, ranges)

    scope = f"Across {len(ranges)} tasks"
    interval = "95% stratified bootstrap intervals"
    if len(ranges) == 1:
        scope = "On 1 task"
        interval = describe_interval([len(group.counted) for group in groups])
    seeds = f"Seeds a task: {count_seeds(groups)}."
    caption = f"{scope}; a run's score is {metric.describe()}; {interval}. {seeds} {remarks}{also_set}"
    notes = collect_notes(methods, metric, titles)
    figure_caption = caption + spell_notes(notes)

    if args.pivot:
        table = pivot(methods, {task: titles[task] for task in ranges}, args.statistic)
        iqms = {label: statistics["IQM"] for label, statistics in comparison.statistics.items()}
        tables = [[*table, pivot_row("Normalised IQM", iqms, list(methods))]]
        caption = f"{describe_statistic(groups, metric, args.statistic)}{BOLD} Last row: {figure_caption}"
    else:
        tables = list_methods(comparison, notes)
    draw = partial(draw_comparison, comparison, args.panel, args.x, args.width)
    return Report(tables, caption, draw, figure_caption)


def describe_statistic(groups: list[Group], metric: Metric, statistic: str) -> str:
    name = "Interquartile mean" if statistic == "iqm" else "Mean"
    interval = describe_interval([len(group.counted) for group in groups])
    return f"{name} over seeds of {metric.describe()}; {interval}."


def collect_notes(methods: Methods, metric: Metric, titles: dict[str, str]) -> dict[str, str]:
    return {label: describe_method(list(groups.values()), metric.unit, titles) for label, groups in methods.items()}


def spell_notes(notes: dict[str, str]) -> str:
    return "".join(f" {label}: {note}." for label, note in notes.items() if note)
