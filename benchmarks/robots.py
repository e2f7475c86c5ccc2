"""ppo.py against rsl_rl on mjlab's Cartpole tasks, as a Markdown table. `make test-mjlab` sets up its Python.

    .venv-mjlab/bin/python benchmarks/robots.py

The two train at the same time, one thread each, so that drift in the machine cancels. The runs are kept under
runs/robots/; run it again to continue.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
from launch import ROOT, print_header, print_row

NUM_ENVS, SEEDS = 256, (1, 2, 3)
OURS = "--preset robot --num-steps 32 --mlp-layers 64 64 --critic-obs critic --log-info log --eval-episodes 0"
OURS += " --no-norm-obs --no-norm-reward"  # as in rsl_rl's settings for these tasks
HORIZON = "--gamma 0.97 --gae-lambda 0.9"  # rsl_rl has the preset's 0.99 and 0.95
TRAINERS = "ppo.py", "rsl_rl"


def train_both(task: str, seed: int, steps: int, folder: Path) -> None:
    if all((folder / name / "summary.json").exists() for name in TRAINERS):
        return
    shutil.rmtree(folder, ignore_errors=True)  # half a pair has no speed to compare
    folder.mkdir(parents=True)
    ours = f"ppo.py --env-id examples.mjlab_tasks:{task} {OURS} {HORIZON} --num-threads 1 --no-cuda --seed {seed}"
    ours += f" --num-envs {NUM_ENVS} --total-timesteps {steps} --run-dir"
    jobs = []
    for name, command in zip(
        TRAINERS, [ours, f"benchmarks/rsl_rl_peer.py {task} {seed} {NUM_ENVS} {steps}"], strict=True
    ):
        with (folder / f"{name}.log").open("w") as log:
            words, environment = [sys.executable, *command.split(), str(folder / name)], {"OMP_NUM_THREADS": "1"}
            jobs.append(subprocess.Popen(words, cwd=ROOT, env=os.environ | environment, stdout=log, stderr=log))
    if any([job.wait() for job in jobs]):
        sys.exit(f"a run failed: see the logs in {folder}")


def curve(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The seconds, and the mean return of the last episode of each environment."""
    _, returns, _, seconds = np.loadtxt(folder / "episodes.csv", delimiter=",", skiprows=1, unpack=True)
    return seconds[NUM_ENVS - 1 :], np.convolve(returns, np.full(NUM_ENVS, 1 / NUM_ENVS), "valid")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", default=["Mjlab-Cartpole-Balance", "Mjlab-Cartpole-Swingup"])
    parser.add_argument("--steps", type=int, default=1_024_000, help="default: 1,024,000, or four episodes each")
    args = parser.parse_args()
    print_header("Task", "Trainer", "Final return", "Steps/s", "Seconds to 99% of rsl_rl's final return")
    for task in args.tasks:
        pairs = [ROOT / f"runs/robots/{task}/steps={args.steps},seed={seed}" for seed in SEEDS]
        for seed, folder in zip(SEEDS, pairs, strict=True):
            train_both(task, seed, args.steps, folder)
        bar = 0.99 * fmean(curve(folder / "rsl_rl")[1][-1] for folder in pairs)
        for name in TRAINERS:
            curves = [curve(folder / name) for folder in pairs]
            finals = [f"{returns[-1]:.2f}" for _, returns in curves]
            speeds = [f"{json.loads((x / name / 'summary.json').read_text())['sps']:,.0f}" for x in pairs]
            times = [f"{min(seconds[returns >= bar], default=math.inf):.0f}" for seconds, returns in curves]
            print_row(task, name, *map(" / ".join, (finals, speeds, times)))


if __name__ == "__main__":
    main()
