"""Draw learning curves and print a table of final returns.

    python tools/plot.py runs/clip --out clip.png

Runs that differ only in their seed form a group. Each environment gets a panel, and each group a curve.
"""

import argparse
import json
import math
import sys
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from run_folders import ReadError, Run, read_runs
from scipy import stats

# Flags that change how a run is carried out, and not what it learns.
INCIDENTAL = set(
    """seed run_dir checkpoint_interval log_interval eval_episodes eval_greedy eval_max_steps capture_video track
    wandb_project_name wandb_entity cuda torch_deterministic num_threads compile backend dist_timeout
    local_num_envs n_aux_grad_accum old_spaces log_info""".split()
)
# Flags that another script, or an earlier version, lacks. At these values a run is the same as one without them.
NEUTRAL = dict(sync_frac=1, mlp_layers=[], activation="tanh", critic_obs=[], adaptive_kl=None, mask_actions=False)
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"]  # colour-blind safe
STYLE: Any = {"font.size": 9, "pdf.fonttype": 42, "text.parse_math": False, "axes.spines.top": False}
STYLE |= {"axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25, "savefig.dpi": 200}


@dataclass
class Group:
    env_id: str
    label: str
    runs: list[Run]

    @property
    def counted(self) -> list[Run]:
        """The runs behind the mean: the finished ones or, while there are none, the rest."""
        started = [run for run in self.runs if len(run.episodes)]
        return [run for run in started if run.is_finished] or started

    def notes(self) -> list[str]:
        counted, empty = self.counted, sum(not len(run.episodes) for run in self.runs)
        left_out, seeds = len(self.runs) - len(counted) - empty, [run.settings.get("seed") for run in counted]
        versions = len({run.source for run in counted if run.source})
        notes = {
            "unfinished": bool(counted) and not counted[0].is_finished,
            "one seed, so no interval": len(counted) == 1,
            "a seed is repeated": len(set(seeds)) < len(seeds),
            f"mixes {versions} versions of the script": versions > 1,
            f"{left_out} unfinished, not counted": left_out > 0,
            f"{empty} with no episode": empty > 0,
        }
        return [note for note, applies in notes.items() if applies]

    def legend(self) -> str:
        return textwrap.fill("; ".join([f"{self.label} (n={len(self.counted)})", *self.notes()]), 55)


def group_runs(runs: list[Run]) -> list[Group]:
    """A label names only the settings that tell a group from others in its panel."""
    panels: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        settings = {name: value for name, value in run.settings.items() if name not in INCIDENTAL}
        settings = {name: x for name, x in settings.items() if (name, x) not in list(NEUTRAL.items())}
        panels[settings.pop("env_id")][json.dumps(settings, sort_keys=True)].append(run)
    groups = []
    for env_id, panel in sorted(panels.items()):
        every = [json.loads(key) for key in panel]
        for settings, members in zip(every, panel.values(), strict=True):
            # Between scripts the name says enough; within one, each difference is spelled out.
            name = settings.get("exp_name")
            siblings = [other for other in every if other.get("exp_name") == name]
            parts = [str(name)] if len(siblings) < len(every) or len(every) == 1 else []
            parts += [
                f"{key.replace('_', '-')}={value}"
                for key, value in settings.items()
                if any(other.get(key, ...) != value for other in siblings)
            ]
            groups.append(Group(env_id, ", ".join(parts) or str(name), members))
    return groups


def curve(run: Run, x: str, window: int) -> tuple[np.ndarray, np.ndarray]:
    """At each point where an episode ended, the mean return of the last `window` episodes."""
    positions, returns = run.episodes[x].to_numpy(), run.episodes["return"].rolling(window, min_periods=1).mean()
    is_last = np.append(np.diff(positions) != 0, True)
    return positions[is_last], returns.to_numpy()[is_last]


def summarise(values: np.ndarray, statistic: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Over seeds (axis 0): the statistic, and its 95% percentile-bootstrap interval, NaN for a single seed."""

    def compute(sample: np.ndarray, axis: int) -> np.ndarray:
        return stats.trim_mean(sample, 0.25, axis) if statistic == "iqm" else sample.mean(axis)

    centre = compute(values, 0)
    if len(values) < 2:
        return centre, centre * np.nan, centre * np.nan
    result = stats.bootstrap((values,), compute, n_resamples=2000, batch=200, method="percentile", rng=0)
    return centre, result.confidence_interval.low, result.confidence_interval.high


def draw_group(axes: Any, group: Group, look: dict[str, str], args: argparse.Namespace) -> None:
    x, counted = "global_step" if args.x == "steps" else "seconds", group.counted
    label = group.legend()
    curves = [curve(run, x, args.window) for run in counted]
    # Only where every seed has data, so that the curve does not jump when one ends.
    start, stop = max((xs[0] for xs, _ in curves), default=0), min((xs[-1] for xs, _ in curves), default=-1)
    if start <= stop:
        grid = np.linspace(start, stop, 200)
        centre, low, high = summarise(np.array([np.interp(grid, *each) for each in curves]), args.statistic)
        axes.plot(grid, centre, label=label, linewidth=1.4, marker="o" if start == stop else "", **look)
        axes.fill_between(grid, low, high, color=look["color"], alpha=0.18, linewidth=0)
    else:
        axes.plot([], [], label=label, **look)
    for run in group.runs:
        if len(run.episodes) and (start > stop or all(run is not other for other in counted)):
            xs, ys = curve(run, x, args.window)
            thin = slice(None, None, max(1, len(xs) // 500))
            axes.plot(xs[thin], ys[thin], color=look["color"], linewidth=0.8, linestyle=":")


def draw(groups: list[Group], args: argparse.Namespace) -> Figure:
    env_ids = list(dict.fromkeys(group.env_id for group in groups))
    labels = list(dict.fromkeys(group.label for group in groups))  # a label looks the same in every panel
    columns = min(len(env_ids), 2 if len(env_ids) == 4 else 3)
    rows = math.ceil(len(env_ids) / columns)
    legend_lines = max(sum(g.legend().count("\n") + 1 for g in groups if g.env_id == name) for name in env_ids)
    figure = Figure((max(5, 4 * columns), rows * (2.9 + 0.17 * legend_lines) + 0.3), layout="constrained")
    for index, env_id in enumerate(env_ids):
        axes = figure.add_subplot(rows, columns, index + 1)
        for group in (group for group in groups if group.env_id == env_id):
            dashes, colour = divmod(labels.index(group.label), len(COLOURS))
            draw_group(axes, group, dict(color=COLOURS[colour], linestyle=["-", "--", "-."][dashes % 3]), args)
        axes.set(title=env_id.rpartition(":")[2], xlabel=args.x.capitalize(), ylabel="Return")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if args.x == "steps" else "{x:g}")
        lines = [line for line in axes.lines if line.get_linestyle() != ":"]
        axes.legend(handles=lines, frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(0, -0.17))
    caption = f"{describe(args)}\nDotted lines are single runs that are not counted."
    has_dotted = any(line.get_linestyle() == ":" for axes in figure.axes for line in axes.lines)
    figure.supxlabel(caption if has_dotted else describe(args), fontsize=7, color="#555555")
    return figure


def describe(args: argparse.Namespace) -> str:
    statistic = "Interquartile mean" if args.statistic == "iqm" else "Mean"
    return f"{statistic} over seeds of the last {args.window} episodes' mean return; 95% bootstrap interval."


def table(groups: list[Group], args: argparse.Namespace) -> str:
    def number(x: float) -> str:
        return f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.4g}"

    titles = ["Environment", "Settings", "Seeds", "Final return", "95% interval", "Each seed", "Minutes a run", "Notes"]
    rows = [titles, ["---"] * len(titles)]
    for group in groups:
        runs = sorted(group.counted, key=lambda run: run.settings.get("seed", 0))
        finals = np.array([run.episodes["return"].tail(args.window).mean() for run in runs])
        centre, low, high = map(float, summarise(finals, args.statistic)) if runs else [math.nan] * 3
        result = [number(centre) if runs else "", f"{number(low)} to {number(high)}" if len(runs) > 1 else ""]
        each = " / ".join(map(number, finals)) if len(runs) <= 10 else ""
        minutes = f"{np.median([run.episodes['seconds'].iloc[-1] for run in runs]) / 60:.1f}" if runs else ""
        rows.append([group.env_id, group.label, str(len(runs)), *result, each, minutes, "; ".join(group.notes())])
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join([*lines, "", describe(args)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+", help="run folders, or folders that hold them")
    parser.add_argument("--out", type=Path, help="a .png, .pdf or .svg file; without it, only the table is printed")
    parser.add_argument("--x", choices=["steps", "seconds"], default="steps", help="default: steps")
    parser.add_argument("--statistic", choices=["mean", "iqm"], default="mean", help="over seeds; default: mean")
    parser.add_argument("--window", type=int, default=100, help="episodes to smooth over; default: 100")
    args = parser.parse_args()
    if args.out and args.out.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error("--out must end in .png, .pdf or .svg")
    if args.window < 1:
        parser.error("--window must be 1 or more")
    try:
        groups = group_runs(read_runs(args.folders))
        print(table(groups, args))
        if args.out:
            args.out.parent.mkdir(parents=True, exist_ok=True)
            with matplotlib.rc_context(STYLE):
                draw(groups, args).savefig(args.out, bbox_inches="tight")
    except (ReadError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
