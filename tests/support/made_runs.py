"""Run folders with known contents, and a way to call the plot tool on them."""

import json
from pathlib import Path

from in_process import call

from onefile_rl.report.plot import main


def make_run(name, returns, finished=True, source="", **settings):
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    settings = dict(env_id="A-v0", exp_name="ppo", seed=name, run_dir=name, clip_coef=0.2) | settings
    (folder / "config.json").write_text(json.dumps({"args": settings}))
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


def cells(markdown):
    """The rows of each table, with their titles."""
    return [[cell.strip() for cell in line[1:-1].split(" | ")] for line in markdown.splitlines() if line[:1] == "|"]
