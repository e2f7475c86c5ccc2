"""Draw learning curves and print a table of final scores, or compare methods across tasks.

    python tools/plot.py runs/clip --out clip.png
    python tools/plot.py runs/study --aggregate --out study.pdf --table study.tex

Runs that differ only in their seed form a group. Each environment gets a panel, and each group a curve.
"""

import argparse
import io
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from onefile_rl.report.aggregate import Ranges, compare
from onefile_rl.report.errors import InputError
from onefile_rl.report.estimates import summarise
from onefile_rl.report.figures import STYLE, draw_comparison, draw_curves
from onefile_rl.report.groups import Group, group_runs
from onefile_rl.report.labels import apply_labels, by_label, find_env
from onefile_rl.report.measures import Metric, choose_metric, measure
from onefile_rl.report.methods import find_methods
from onefile_rl.report.naming import describe_unnamed, name_groups
from onefile_rl.report.run_folders import read_runs
from onefile_rl.report.table_formats import FORMATS, Minutes, Table, as_markdown

Report = tuple[list[Table], str, Callable[[], Figure]]  # the tables, their caption, and how to draw the figure


def report_each_task(groups: list[Group], env_ids: list[str], metric: Metric, args: argparse.Namespace) -> Report:
    env_names = apply_labels(args.label, groups, env_ids)
    if args.label:
        by_label(groups)  # refuses one name for two curves in a panel
    table = []
    for group in groups:
        finals = group.finals()
        centre, low, high = summarise(finals, args.statistic) if len(finals) else [math.nan] * 3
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
    statistic = "Interquartile mean" if args.statistic == "iqm" else "Mean"
    caption = f"{statistic} over seeds of {metric.describe()}; 95% bootstrap interval."
    caption += describe_unnamed(groups)
    titles = {env_id: env_names.get(env_id, env_id.rpartition(":")[2]) for env_id in env_ids}
    return [table], caption, lambda: draw_curves(groups, titles, metric, args.x, args.statistic, caption)


def report_across_tasks(groups: list[Group], env_ids: list[str], metric: Metric, args: argparse.Namespace) -> Report:
    ranges: Ranges = {}
    for name, bounds in args.normalize:
        if not find_env(name, env_ids):
            raise InputError(f"--normalize names {name}, which no run used: give any of {', '.join(env_ids)}")
        ranges |= dict.fromkeys(find_env(name, env_ids), bounds)
    methods = find_methods(groups)
    env_names = apply_labels(args.label, methods, env_ids)
    comparison = compare(by_label(methods), ranges, metric, env_names)
    comparison.caption += describe_unnamed(groups)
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
    return [summary, pairs] if pairs else [summary], comparison.caption, lambda: draw_comparison(comparison)


def score_range(text: str) -> tuple[str, tuple[float, float]]:
    name, _, bounds = text.rpartition("=")
    try:
        low, high = map(float, bounds.split(":"))
    except ValueError:
        low = high = math.nan
    if not name or not -math.inf < low < high < math.inf:
        raise argparse.ArgumentTypeError(f"{text} should look like Pendulum-v1=-1200:-150, with the lower score first")
    return name, (low, high)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folders", type=Path, nargs="+", help="run folders, or folders that hold them")
    add("--out", type=Path, help="a .png, .pdf or .svg file; without it, only the table is printed")
    add("--table", type=Path, metavar="FILE", help="write the table to a .md, .csv or .tex file too")
    add("--metric", default="return", help="return (the default), eval, success, eval-success, or a TensorBoard tag")
    add("--x", choices=["steps", "seconds"], default="steps", help="default: steps")
    add("--statistic", choices=["mean", "iqm"], default="mean", help="over seeds; default: mean")
    add("--window", type=int, help="values to smooth over; default: 100 episodes, 1 evaluation or 10 charted points")
    add("--label", nargs="+", action="extend", default=[], metavar="OLD=NEW", help="OLD is a label, folder or env id")
    add("--aggregate", action="store_true", help="compare methods across tasks: IQM, profiles and more")
    add(
        "--normalize",
        type=score_range,
        nargs="+",
        action="extend",
        default=[],
        metavar="ID=LOW:HIGH",
        help="the scores that --aggregate counts as 0 and 1; default: those of a task's worst run and its best",
    )
    args = parser.parse_args()
    if args.out and args.out.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error("--out must end in .png, .pdf or .svg")
    if args.table and args.table.suffix.lower() not in FORMATS:
        parser.error("--table must end in .md, .csv or .tex")
    if args.table and args.table.resolve().name.lower() in ("episodes.csv", "evals.csv"):
        parser.error(f"--table {args.table} has the name of a run's own record: choose another")
    if args.window is not None and args.window < 1:
        parser.error("--window must be 1 or more")
    if not args.metric:
        parser.error("--metric is empty: give return, eval, success, eval-success or a tag")
    if args.normalize and not args.aggregate:
        parser.error("--normalize is for --aggregate: add that")
    return args


def write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {path} ({error}): choose another place") from error


def make_report(args: argparse.Namespace, scratch: Path) -> None:
    metric = choose_metric(args.metric, args.window)
    runs = read_runs(args.folders)
    x = "global_step" if args.x == "steps" else "seconds"
    needs_curves = args.out and not args.aggregate
    measure(runs, metric, x, scratch if needs_curves else None)
    groups = group_runs(runs, metric.is_evaluation)
    name_groups(groups)
    report = report_across_tasks if args.aggregate else report_each_task
    tables, caption, draw = report(groups, sorted({group.env_id for group in groups}), metric, args)
    print(as_markdown(tables, caption), end="")
    if args.table:
        write(args.table, FORMATS[args.table.suffix.lower()](tables, caption).encode())
    if args.out:
        picture = io.BytesIO()
        with matplotlib.rc_context(STYLE):
            draw().savefig(picture, format=args.out.suffix[1:].lower())
        write(args.out, picture.getvalue())


def main() -> int:
    args = parse_args()
    try:
        with tempfile.TemporaryDirectory(prefix="onefile-plot-") as scratch:
            make_report(args, Path(scratch))
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    return 0
