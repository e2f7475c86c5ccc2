"""Run folders with known contents, and a way to call the plot tool on them."""

import json
from pathlib import Path
from unittest import mock

from in_process import call
from matplotlib.figure import Figure

from onefile_rl.report.plot import main

FREE = ["total_timesteps", "num_threads", "eval_interval", "eval_greedy", "eval_env_kwargs", "my_logging"]


def make_run(name, returns=(1,), finished=True, script="stock", defaults=None, is_older=False, **flags):
    """An episode takes 10 steps and 30 seconds. An older run has a stored script in place of today's records."""
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    args = dict(env_id="A-v0", exp_name="ppo", seed=len(list(Path("runs").rglob("config.json"))), clip_coef=0.2)
    config = {"args": args | (defaults or {}) | flags}
    if is_older:
        (folder / "ppo.py").write_text(script)
    else:
        config |= dict(given=list(flags), free=FREE, script_hashes=script.split())
    (folder / "config.json").write_text(json.dumps(config))
    rows = "".join(f"{10 * (i + 1)},{x},10,{30 * i}\n" for i, x in enumerate(returns))
    half_a_row = "" if finished else "99"
    (folder / "episodes.csv").write_text("global_step,return,length,seconds\n" + rows + half_a_row)
    if finished:
        (folder / "summary.json").write_text(json.dumps({"global_step": 10 * len(returns)}))
    return folder


def make_study(**finals):
    """For each method, each task's final scores. Every run starts at 0."""
    for name, tasks in finals.items():
        for index, (task, scores) in enumerate(tasks.items()):
            for seed, score in enumerate(scores):
                make_run(f"{name}/{index}/{seed}", [0, score], env_id=task, exp_name=name)


def plot(flags="", code=0):
    return "".join(call(main, f"runs {flags}", code=code))


def rows(flags=""):
    """The cells of the printed tables, without the first one's headings."""
    lines = plot(flags).splitlines()[2:]
    return [[cell.strip() for cell in line[1:-1].split(" | ")] for line in lines if line.startswith("|")]


def counts(flags=""):
    """Each row's label and its number of seeds."""
    return [(row[1], int(row[2])) for row in rows(flags)]


def draw(flags=""):
    """The figure, which is not rendered."""
    with mock.patch.object(Figure, "savefig", autospec=True) as save:
        plot(f"{flags} --out x.png")
    return save.call_args.args[0]
