"""ppo.py against rsl_rl on mjlab's Cartpole tasks, as a Markdown table. `make test-mjlab` sets up its Python.

    .venv-mjlab/bin/python benchmarks/robots.py

Two runs train at a time, one thread each. Each timed pair has the same task and seed, so that drift in the machine
cancels. The runs are kept under runs/robots/; run it again to continue.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median

import numpy as np
from launch import ROOT, print_header, print_row

NUM_ENVS = 256
OURS = "--preset robot --num-steps 32 --mlp-layers 64 64 --critic-obs critic --log-info log --eval-episodes 0"
UNSCALED = "--no-norm-obs --no-norm-reward"  # as in rsl_rl's settings for these tasks
TIMED = "ppo.py", "rsl_rl"
SCALED = "ppo.py, scaled"


def command(trainer: str, task: str, seed: int, steps: int) -> str:
    """It lacks only the folder."""
    if trainer == "rsl_rl":
        return f"benchmarks/rsl_rl_peer.py {task} {seed} {NUM_ENVS} {steps}"
    flags = OURS if trainer == SCALED else f"{OURS} {UNSCALED}"
    size = f"--num-envs {NUM_ENVS} --total-timesteps {steps} --num-threads 1 --no-cuda"
    return f"ppo.py --env-id examples.mjlab_tasks:{task} {flags} {size} --seed {seed} --run-dir"


def folder_of(trainer: str, task: str, seed: int, steps: int) -> Path:
    return ROOT / f"runs/robots/{task}/steps={steps},seed={seed}" / trainer


def train_together(runs: list[tuple[str, str, int, int]]) -> None:
    if all((folder_of(*run) / "summary.json").exists() for run in runs):
        return
    jobs = []
    for run in runs:
        folder = folder_of(*run)
        shutil.rmtree(folder, ignore_errors=True)  # half a pair has no speed to compare
        folder.parent.mkdir(parents=True, exist_ok=True)
        words = [sys.executable, *command(*run).split(), str(folder)]
        with open(f"{folder}.log", "w") as log:
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            jobs.append(subprocess.Popen(words, cwd=ROOT, env=environment, stdout=log, stderr=log))
    if any([job.wait() for job in jobs]):
        sys.exit(f"a run failed: see the logs in {ROOT / 'runs/robots'}")


def curve(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The seconds, and the mean return of the last episode of each environment."""
    _, returns, _, seconds = np.loadtxt(folder / "episodes.csv", delimiter=",", skiprows=1, unpack=True)
    return seconds[NUM_ENVS - 1 :], np.convolve(returns, np.full(NUM_ENVS, 1 / NUM_ENVS), "valid")


def report(task: str, seeds: list[int], steps: int) -> None:
    bar = 0.99 * median(curve(folder_of("rsl_rl", task, seed, steps))[1][-1] for seed in seeds)
    for trainer in *TIMED, SCALED:
        folders = [folder_of(trainer, task, seed, steps) for seed in seeds]
        curves = [curve(folder) for folder in folders]
        finals = [returns[-1] for _, returns in curves]
        times = [min(seconds[returns >= bar], default=math.inf) for seconds, returns in curves]
        speed = median(json.loads((folder / "summary.json").read_text())["sps"] for folder in folders)
        print_row(task, trainer, spell(finals, ".2f"), spell(times, ".0f"), f"{speed:,.0f}")


def spell(numbers: list[float], style: str) -> str:
    return f"{median(numbers):{style}} ({' / '.join(format(x, style) for x in numbers)})".replace("inf", "never")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", default=["Mjlab-Cartpole-Swingup", "Mjlab-Cartpole-Balance"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[91, 92, 93, 94, 95])
    parser.add_argument("--steps", type=int, default=1_024_000, help="default: 1,024,000, or four episodes each")
    args = parser.parse_args()
    for task in args.tasks:
        for seed in args.seeds:
            train_together([(trainer, task, seed, args.steps) for trainer in TIMED])
    for seed in args.seeds:
        train_together([(SCALED, task, seed, args.steps) for task in args.tasks])
    print_header("Task", "Trainer", "Final return", "Seconds to 99% of rsl_rl's median", "Steps/s")
    for task in args.tasks:
        report(task, args.seeds, args.steps)


if __name__ == "__main__":
    main()
