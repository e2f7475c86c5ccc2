"""Run folders with known contents, and a way to call the plot tool on them."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
from in_process import call
from matplotlib.figure import Figure

from onefile_rl.report.plot import main


def make_run(name, returns, finished=True, source="", given=None, **settings):
    """Without `given`, the run is an older one, which did not record its flags."""
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    settings = dict(env_id="A-v0", exp_name="ppo", seed=name, run_dir=name, clip_coef=0.2) | settings
    config = {"args": settings}
    if given is not None:
        config["given"] = sorted(given)
    (folder / "config.json").write_text(json.dumps(config))
    rows = "".join(f"{10 * (i + 1)},{x},10,{30 * i}\n" for i, x in enumerate(returns))
    half_a_row = "" if finished else "99"
    (folder / "episodes.csv").write_text("global_step,return,length,seconds\n" + rows + half_a_row)
    if finished:
        (folder / "summary.json").write_text("{}")
    if source:
        (folder / "ppo.py").write_text(source)
    return folder


def plot(*flags, code=0):
    return "".join(call(main, *flags, code=code))


def counts(flags=""):
    """Each label of the table for one task, with its number of seeds."""
    rows = cells(plot("runs", flags))[2:]
    return [(row[1].replace("\\", ""), int(row[2])) for row in rows]


def curves(flags=""):
    """Each run's stored curve, as a list of [position, value], by the name of its folder."""
    stored = {}

    def keep(groups, *others):
        for run in (run for group in groups for run in group.runs if run.curve):
            stored[run.folder.name] = np.transpose(run.curve.load()).tolist()
        return Figure((1, 1))

    with mock.patch("onefile_rl.report.reports.draw_curves", keep):
        plot("runs --out curves.png", flags)
    return stored


def cells(markdown):
    """The rows of each table, with their titles."""
    return [[cell.strip() for cell in line[1:-1].split(" | ")] for line in markdown.splitlines() if line[:1] == "|"]
