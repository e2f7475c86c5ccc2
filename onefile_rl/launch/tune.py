"""Search for the flags with which a script scores best, with Optuna.

    python tools/tune.py --out runs/tune --trials 40 --space learning-rate=1e-5:1e-2:log gamma=0.98,0.99 -- my_ppo.py

The best flags go to best.json under --out, and are run again on fresh seeds. The same command, run again, continues.
"""

import argparse
import importlib.util
import json
import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import filelock

from onefile_rl.launch.disk import explain
from onefile_rl.launch.flag_check import check_flags
from onefile_rl.launch.jobs import (
    UsageError,
    count_cores,
    find_script,
    flag_names,
    flag_words,
    last_lines,
    shell_command,
)
from onefile_rl.launch.trials import SUMMARY_WINDOW, Pool, Run, Stopped, Task
from onefile_rl.window import read_window


class Range(NamedTuple):
    low: float  # both are whole numbers, or neither is
    high: float
    log: bool


def read_value(word: str) -> Any:
    for kind in int, float:
        with suppress(ValueError):
            return kind(word) if math.isfinite(float(word)) else word
    return {"true": True, "false": False}.get(word.lower(), word)


def read_range(text: str) -> Range:
    low, high, *scale = map(read_value, text.split(":") if ":" in text else [text, ""])
    if not ({type(low), type(high)} <= {int, float} and scale in ([], ["log"])):
        raise ValueError("a range is two numbers, as LOW:HIGH")
    if low >= high or (scale and low <= 0):
        raise ValueError("LOW must be below HIGH" if low >= high else "a log range must be above 0")
    return Range(low, high, bool(scale)) if type(low) is type(high) else Range(float(low), float(high), bool(scale))


def read_choices(text: str) -> list[str]:
    """Each as JSON text."""
    if text.startswith(("{", "[", '"')):
        values = json.loads(f"[{text}]")
    else:
        values = [[read_value(word) for word in choice.split()] for choice in text.split(",")]
        if not all(values):
            raise ValueError("a value is missing")
        values = values if max(map(len, values)) > 1 else [value for (value,) in values]
    return list(dict.fromkeys(map(json.dumps, values)))


def space_axis(text: str) -> tuple[str, Range | list[str]]:
    name, _, values = text.partition("=")
    is_range = re.match(r"[-+.\d][^,]*:|[^,{\[\"]*:[^,]*$", values)  # ids and JSON have colons too
    try:
        if not (name := name.lstrip("-").replace("_", "-")):
            raise ValueError("the flag is missing")
        return name, read_range(values) if is_range else read_choices(values.strip())
    except ValueError as error:
        examples = "learning-rate=1e-5:1e-2:log, num-steps=16:256 or gamma=0.98,0.99"
        raise argparse.ArgumentTypeError(f"{text}: {error}. It should look like {examples}") from error


def read_task(text: str) -> Task:
    env_id, _, scores = text.rpartition("=")
    with suppress(ValueError):
        low, high, log = read_range(scores)
        if env_id and not log:
            return Task(env_id, low, high)
    raise argparse.ArgumentTypeError(f"{text} should be ID=LOW:HIGH with LOW below HIGH, like Pendulum-v1=-1200:-150")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, many = parser.add_argument, dict[str, Any](nargs="+", action="extend")
    add("--out", type=Path, required=True, help="the folder for the search")
    add("--space", type=space_axis, **many, required=True, metavar="FLAG=VALUES", help="LOW:HIGH, LOW:HIGH:log or A,B")
    add("--trials", type=int, default=40, help="settings to try, counting those already in --out; default: 40")
    add("--seeds", type=int, nargs="+", default=[1], help="every trial runs on each; default: 1")
    add("--envs", type=read_task, **many, metavar="ID=LOW:HIGH", help="tasks, with the returns that score 0 and 1")
    add("--score", choices=["train", "eval"], default="train", help="the last episodes, or the final evaluation")
    add("--window", type=read_window, default=SUMMARY_WINDOW, help="episodes, or 5%% of the steps; default: 100")
    add("--no-prune", dest="prune", action="store_false", help="let every trial finish")
    add("--reruns", type=int, default=3, help="fresh seeds for the best flags; default: 3")
    add("--gpus", nargs="+", metavar="ID", help="one run on each; list one twice for two runs on it")
    add("--jobs", type=int, help="runs at once; default: one for each core, or for each listed GPU")
    add("--no-check", dest="check", action="store_false", help="start without checking the flags")
    add("command", nargs="+", help="after --: the script, and the flags that all runs share")
    args = parser.parse_args()
    args.command[0] = find_script(args.command[0])

    if not (os.path.isfile(args.command[0]) and os.access(args.command[0], os.R_OK)):
        parser.error(f"there is no script {args.command[0]}: give its path after --")
    for name, least in {"trials": 1, "jobs": 1, "reruns": 0}.items():
        if vars(args)[name] is not None and vars(args)[name] < least:
            parser.error(f"--{name} must be {least} or more")
    if args.score == "eval" and args.window != SUMMARY_WINDOW:
        parser.error("--window is for training episodes: leave out either it or --score eval")
    taken = ["seed", "run-dir", *["env-id"] * bool(args.envs), *(name for name, _ in args.space)]
    for name in taken:
        if taken.count(name) > 1 or name in flag_names(args.command):
            parser.error(
                f"--{name} is set twice: give each flag once, and leave to --seeds, --envs and --out their own"
            )
    args.seeds, args.envs = list(dict.fromkeys(args.seeds)), args.envs or [Task()]
    if len({task.env_id for task in args.envs}) < len(args.envs):
        parser.error("--envs names a task twice: give each once")
    return args


def rerun(args: argparse.Namespace, pool: Pool, folder: Path, flags: dict[str, Any]) -> int:
    """The best of many noisy scores is too high, so the honest one comes from seeds that the search never saw."""
    first = max(args.seeds) + 1
    seeds = range(first, first + args.reruns)
    runs = [Run(args, folder, flags, task, seed) for seed in seeds for task in args.envs]
    if runs:
        print(f"Running them on fresh seeds, {' '.join(map(str, seeds))}, in {folder}", flush=True)
    while not all(run.is_over for run in runs):
        pool.fill(runs)
        pool.wait()
    for task in args.envs if runs else []:
        scores = ["failed" if run.score is None else f"{run.score:.5g}" for run in runs if run.task == task]
        print(f"    {task.env_id or 'each seed'}: {', '.join(scores)}")
    failed = [run for run in runs if run.failure]
    if runs and not failed:
        print(f"Score on fresh seeds: {fmean(run.score for run in runs if run.score is not None):.5g}")
    print("To train with them:")
    for task in args.envs:
        print(f"    {shell_command(Run(args, folder, flags, task, first).command)}", flush=True)
    for run in failed:
        print(f"Failed: {run.log} ({run.failure})", *last_lines(run.log), sep="\n    ", file=sys.stderr)
    return int(bool(failed))


def check_space(args: argparse.Namespace) -> None:
    """Every choice, both ends of every range, and every task."""
    values: dict[str, list] = {"seed": [min(args.seeds)]}
    for name, axis in args.space:
        values[name] = [axis.low, axis.high] if isinstance(axis, Range) else [json.loads(x) for x in axis]
    if args.envs[0].env_id:
        values["env-id"] = [task.env_id for task in args.envs]
    check_flags(args.command, [[flag_words(name, x) for x in values[name]] for name in values])


def tune(args: argparse.Namespace, pool: Pool) -> int:
    if not importlib.util.find_spec("optuna"):
        raise UsageError("tuning needs Optuna: install the `tune` extra, or `pip install optuna`")
    from onefile_rl.launch.search import Search, storage_errors  # only now, so that --help needs no Optuna

    lock = filelock.FileLock(args.out / ".lock", timeout=0)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise UsageError(f"another tuner is using {args.out}: stop it, or use another --out") from error
    try:
        if args.check:
            check_space(args)
        with storage_errors(args.out):
            search = Search(args, pool)
            best = search.run()
        print(f"Trial {best.number} is the best, with {best.value:.5g}. Its flags are in {args.out / 'best.json'}")
        return rerun(args, pool, args.out / f"rerun-{best.number}", search.flags(best))
    finally:
        pool.stop(pool.running.values())
        lock.release()


def main() -> int:
    args = parse_args()
    gpus = ",".join(args.gpus).split(",") if args.gpus else []
    slots = [gpus[i % len(gpus)] if gpus else None for i in range(args.jobs or len(gpus) or count_cores())]
    try:
        return tune(args, Pool(slots, Path(args.command[0])))
    except Stopped as signal:
        print("Stopped. Run the same command to continue.")
        return 128 + signal.args[0]
    except BrokenPipeError:  # whatever read our output has gone, and --out is not at fault
        return 1
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
    except OSError as error:
        print(f"Error: {explain(error, args.out)}", file=sys.stderr)
    return 2
