"""Seconds from launch to a given return, with each library's own settings for the task: `python benchmarks/solve.py`.

Each run has a core to itself, and two run at a time.
"""

import argparse
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from launch import CORES, ROOT, measure, print_header, print_machine, print_row
from targets import EPISODES, LIMIT_SECONDS, TARGETS

LIBRARIES = {
    "`ppo.py`, its preset": lambda task, seed: ["instrumented.py", "solve", "ppo", "--env-id", task, "--seed", seed],
    "Stable-Baselines3, the RL Zoo's settings": lambda task, seed: ["peers.py", "solve", 1, seed, task],
    "rl_games, its own settings": lambda task, seed: ["rl_games_peer.py", "solve", task, seed],
}


def time_run(file: str, *words: object) -> tuple[float, float]:
    """The seconds, which are infinite if it did not get there, and the last return."""
    start, result = time.perf_counter(), measure(ROOT / "benchmarks" / file, *words)
    return time.perf_counter() - start if result["is_solved"] else math.inf, result["return"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    args = parser.parse_args()
    print_machine()
    print_header(f"Mean return of {EPISODES} episodes", "Library", "Median seconds", "Each seed")
    cores = iter(sorted(os.sched_getaffinity(0)))
    # A process inherits the core of the thread that starts it.
    with ThreadPoolExecutor(min(2, CORES), initializer=lambda: os.sched_setaffinity(0, [next(cores)])) as pool:
        rows = {
            (task, library): [pool.submit(time_run, *command_for(task, seed)) for seed in args.seeds]
            for task in args.tasks
            for library, command_for in LIBRARIES.items()
        }
        for (task, library), runs in rows.items():
            results = [run.result() for run in runs]
            middle = median(seconds for seconds, _ in results)
            each = (f"{seconds:.1f}" if seconds < math.inf else f"only {last:,.0f}" for seconds, last in results)
            shown = f"{middle:.1f}" if middle < math.inf else f"over {LIMIT_SECONDS}"
            print_row(f"{task}: {TARGETS[task]:,}", library, shown, " / ".join(each))


if __name__ == "__main__":
    main()
