"""The rows of the tables: of groups, of methods, and of tasks against methods."""

import math
from statistics import median

from onefile_rl.errors import UsageError
from onefile_rl.report.aggregate import Comparison
from onefile_rl.report.estimates import Estimate, summarise
from onefile_rl.report.groups import Group, Methods
from onefile_rl.report.measures import Metric
from onefile_rl.report.table_formats import EACH_SEED, Numbers, Table


def spell(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def count_cell(count: int) -> Numbers:
    return Numbers(str(count), {"": count})


def estimate_cell(estimate: Estimate, decimals: int = 3, is_best: bool = False) -> Numbers:
    value, low, high = (f"{number:z,.{decimals}f}" for number in estimate)
    text = value if math.isnan(estimate.low) else f"{value} [{low}, {high}]"
    return Numbers(text, dict(zip(["", " low", " high"], map(float, estimate), strict=True)), is_best)


def list_groups(groups: list[Group], titles: dict[str, str], metric: Metric, statistic: str) -> Table:
    interval = "Range" if max(len(group.counted) for group in groups) == 2 else "95% interval"
    table: Table = []
    for group in groups:
        finals = group.finals().tolist()
        value, low, high = map(float, summarise(group.finals(), statistic) if finals else [math.nan] * 3)
        seconds = [run.seconds for run in group.counted if run.seconds is not None]
        minutes = median(seconds) / 60 if seconds else math.nan
        each_seed = " / ".join(map(spell, finals)) if len(finals) <= 10 else ""
        row: dict[str, str | Numbers] = {
            "Environment": titles[group.env_id],
            "Settings": group.label,
            "Seeds": count_cell(len(finals)),
            f"Final {metric.title}": Numbers(spell(value), {"": value}),
            interval: Numbers(f"{spell(low)} to {spell(high)}" if finals[1:] else "", {" low": low, " high": high}),
            EACH_SEED: Numbers(each_seed, {f" ({index})": final for index, final in enumerate(finals, 1)}),
            "Minutes a run": Numbers(f"{minutes:.1f}" if seconds else "", {"": minutes}),
            "Notes": "; ".join(group.notes(metric.unit)),
        }
        table.append(row)
    return table


def list_methods(comparison: Comparison, notes: dict[str, str]) -> list[Table]:
    summary: Table = []
    for label, scores in comparison.scores.items():
        statistics = {name: estimate_cell(estimate) for name, estimate in comparison.statistics[label].items()}
        summary.append(
            {"Method": label, "Runs": count_cell(sum(map(len, scores))), **statistics, "Notes": notes[label]}
        )
    pairs: Table = [
        {"Method": first, "Against": second, "Probability of improvement": estimate_cell(chance)}
        for (first, second), chance in comparison.chances.items()
    ]
    return [summary, pairs] if pairs else [summary]


def pivot(methods: Methods, titles: dict[str, str], statistic: str) -> Table:
    """A row for each task in `titles`, and a column for each method."""
    if "Task" in methods:
        raise UsageError("--pivot calls its first column Task: give the method of that name another --label")
    table = []
    for task, title in titles.items():
        finals = {label: groups[task].finals() for label, groups in methods.items() if task in groups}
        estimates = {label: summarise(scores, statistic) for label, scores in finals.items() if len(scores)}
        table.append(pivot_row(title, estimates, list(methods)))
    return table


def pivot_row(title: str, estimates: dict[str, Estimate], labels: list[str]) -> dict[str, str | Numbers]:
    """The largest value has three digits or more. All that then read the same as the highest are the best."""
    largest = max((abs(estimate.value) for estimate in estimates.values()), default=0)
    decimals = max(0, 2 - math.floor(math.log10(largest or 1)))
    rounded = {label: round(float(estimate.value), decimals) for label, estimate in estimates.items()}
    row: dict[str, str | Numbers] = {"Task": title, **dict.fromkeys(labels, "")}
    for label, estimate in estimates.items():
        is_best = len(labels) > 1 and rounded[label] == max(rounded.values())
        row[label] = estimate_cell(estimate, decimals, is_best)
    return row
