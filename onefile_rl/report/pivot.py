"""--pivot: the table of a paper, with a row for each task and a column for each method."""

import math
from typing import Any

from onefile_rl.report.aggregate import Methods
from onefile_rl.report.errors import InputError
from onefile_rl.report.estimates import Estimate, summarise
from onefile_rl.report.table_formats import Score, Table

HEADING = "Task"


def pivot(methods: Methods, titles: dict[str, str], statistic: str) -> Table:
    if HEADING in methods:
        raise InputError(f"--pivot calls its first column {HEADING}: give the method of that name another --label")
    table = []
    for task, title in titles.items():
        finals = {label: groups[task].finals() for label, groups in methods.items() if task in groups}
        estimates = {label: summarise(x, statistic) for label, x in finals.items() if len(x)}
        table.append(make_row(title, estimates, list(methods)))
    return table


def make_row(title: str, estimates: dict[str, Estimate], labels: list[str]) -> dict[str, Any]:
    """The largest value has three digits or more. All that then read the same as the highest are the best."""
    largest = max((abs(x.value) for x in estimates.values()), default=0)
    decimals = max(0, 2 - math.floor(math.log10(largest or 1)))
    rounded = {label: round(float(x.value), decimals) for label, x in estimates.items()}
    row: dict[str, Any] = {HEADING: title} | dict.fromkeys(labels, math.nan)
    for label, estimate in estimates.items():
        row[label] = Score(estimate, decimals, is_best=len(labels) > 1 and rounded[label] == max(rounded.values()))
    return row


def describe_seeds(methods: Methods, titles: dict[str, str], unit: str) -> str:
    """For the caption, as the table has no room for counts and notes."""
    groups = [(label, own[task]) for label, own in methods.items() for task in titles if task in own]
    counts = [len(group.counted) for _, group in groups]
    seeds = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else counts[0]
    notes = [f" {label} on {titles[x.env_id]}: {'; '.join(x.notes(unit))}." for label, x in groups if x.notes(unit)]
    return f" Seeds in a cell: {seeds}. The highest of each row is in bold." + "".join(notes)
