"""Draw learning curves and print a table of final scores, or compare methods across tasks.

    onefile-plot runs/clip --out clip.png
    onefile-plot runs/study --aggregate --out study.pdf --table study.tex

Runs that differ only in their seed form a group. Each environment gets a panel, and each group a curve.
"""

import argparse
import io
import math
import sys
from pathlib import Path
from typing import Any

import matplotlib

from onefile_rl.errors import UsageError
from onefile_rl.report.aggregate_figure import PANELS
from onefile_rl.report.figures import STYLE
from onefile_rl.report.groups import group_runs
from onefile_rl.report.measures import choose_metric, measure
from onefile_rl.report.reports import report_across_tasks, report_each_task
from onefile_rl.report.runs import read_runs
from onefile_rl.report.table_formats import FORMATS, as_markdown
from onefile_rl.window import read_window

MANY: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
WINDOW_HELP = """values to average, or 5%% of the steps; default: 100 episodes, 1 evaluation or 10 charted points,
    but at most the last 10%% of the steps"""
NORMALIZE_HELP = "the scores that --aggregate counts as 0 and 1; default: the lowest first or final, and the best final"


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
    add("--out", type=Path, help="a .png, .pdf or .svg file; its caption goes to NAME.caption.txt")
    add("--width", type=float, metavar="INCHES", help="of the figure; a column of a paper is about 3.25")
    add("--table", type=Path, metavar="FILE", help="write the table to a .md, .csv or .tex file too")
    add("--pivot", action="store_true", help="a table with tasks as rows, methods as columns, and the best in bold")
    add("--metric", default="return", help="return (the default), eval, success, eval-success, or a TensorBoard tag")
    add("--x", choices=["steps", "seconds"], default="steps", help="default: steps")
    add("--statistic", choices=["mean", "iqm"], default="mean", help="over seeds; default: mean")
    add("--window", type=read_window, metavar="N", help=WINDOW_HELP)
    add("--label", metavar="OLD=NEW", help="OLD is a label, folder or env id", **MANY)
    add("--aggregate", action="store_true", help="compare methods across tasks: IQM, profiles and more")
    add("--panel", choices=PANELS, help="draw only this panel of --aggregate; curve is the IQM during training")
    add("--normalize", type=score_range, metavar="ID=LOW:HIGH", help=NORMALIZE_HELP, **MANY)
    args = parser.parse_args()
    if args.out and args.out.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error("--out must end in .png, .pdf or .svg")
    if args.table and args.table.suffix.lower() not in FORMATS:
        parser.error("--table must end in .md, .csv or .tex")
    if args.table and args.table.resolve().name.lower() in ("episodes.csv", "evals.csv"):
        parser.error(f"--table {args.table} has the name of a run's own record: choose another")
    if args.width is not None and not 2.5 <= args.width <= 30:
        parser.error("--width must be from 2.5 to 30 inches")
    if args.aggregate and not args.panel and args.width and args.width < 5:
        parser.error("all the panels of --aggregate need a --width of 5 or more: choose one with --panel")
    if args.panel and not (args.aggregate and args.out):
        parser.error("--panel is for the figure of --aggregate: give that and --out")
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
        raise UsageError(f"cannot write {path} ({error}): choose another place") from error


def make_report(args: argparse.Namespace) -> None:
    metric = choose_metric(args.metric, args.window)
    runs = read_runs(args.folders)
    measure(runs, metric, args.x)
    make = report_across_tasks if args.aggregate else report_each_task
    report = make(group_runs(runs, metric), metric, args)

    print(as_markdown(report.tables, report.table_caption), end="")
    if args.table:
        write(args.table, FORMATS[args.table.suffix.lower()](report.tables, report.table_caption).encode())
    if args.out:
        picture = io.BytesIO()
        with matplotlib.rc_context(STYLE):
            report.draw().savefig(picture, format=args.out.suffix[1:].lower())
        write(args.out, picture.getvalue())
        write(args.out.with_suffix(".caption.txt"), f"{report.figure_caption}\n".encode())


def main() -> int:
    try:
        make_report(parse_args())
    except (UsageError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    return 0
