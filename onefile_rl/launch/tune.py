"""Search for the flags with which a script scores best, with Optuna.

    onefile-tune --out runs/tune --trials 40 --space learning-rate=1e-5:1e-2:log gamma=0.98,0.99 -- my_ppo.py

The best flags go to best.json under --out, and are run again on fresh seeds. The same command, run again, continues.
"""

import argparse
import json

from onefile_rl.errors import UsageError
from onefile_rl.launch import command
from onefile_rl.launch.command import MANY, MAX_RUNS
from onefile_rl.launch.pool import Pool
from onefile_rl.launch.space import Range, Task, read_task, space_axis
from onefile_rl.window import read_window


def parse_args() -> argparse.Namespace:
    parser = command.make_parser(__doc__)
    add = parser.add_argument
    add("--space", type=space_axis, **MANY, required=True, metavar="FLAG=VALUES", help="LOW:HIGH, LOW:HIGH:log or A,B")
    add("--trials", type=int, default=40, help="settings to try, counting those already in --out; default: 40")
    add("--envs", type=read_task, **MANY, metavar="ID=LOW:HIGH", help="tasks, with the returns that score 0 and 1")
    add("--score", choices=["train", "eval"], default="train", help="the last episodes, or the final evaluation")
    add("--window", type=read_window, help="the last episodes: a count like 100, or a share of steps; default: 5%%")
    add("--no-prune", dest="prune", action="store_false", help="let every trial finish")
    add("--reruns", type=int, default=3, help="fresh seeds for the best flags; default: 3")
    args = command.parse_args(parser)

    if args.trials < 1:
        raise UsageError("--trials must be 1 or more")
    if not 0 <= args.reruns <= MAX_RUNS:
        raise UsageError(f"--reruns must be from 0 to {MAX_RUNS:,}")
    if args.score == "eval" and args.window:
        raise UsageError("--window is for training episodes: leave out either it or --score eval")
    if len({task.env_id for task in args.envs}) < len(args.envs):
        raise UsageError("--envs names a task twice: give each once")
    command.refuse_repeats(args, [name for name, _ in args.space] + (["env-id"] if args.envs else []))
    args.space = dict(args.space)
    args.envs = args.envs or [Task()]
    return args


def values_to_check(args: argparse.Namespace) -> dict[str, list]:
    """Every choice, both ends of every range, and every task."""
    values: dict[str, list] = {}
    for name, axis in args.space.items():
        values[name] = [axis.low, axis.high] if isinstance(axis, Range) else [json.loads(choice) for choice in axis]
    if args.envs[0].env_id:
        values["env-id"] = [task.env_id for task in args.envs]
    return values


def tune() -> int:
    args = parse_args()
    try:
        from onefile_rl.launch.search import STORAGE_ERRORS, Search  # only now, so that --help needs no extra
    except ModuleNotFoundError as error:
        raise UsageError(f"tuning needs {error.name}: install the `tune` extra") from error

    with command.lock_folder(args.out), Pool(command.count_slots(args), args.gpus) as pool:
        command.check_flag_files(args.out, args.flags)
        command.check_flags(args, values_to_check(args), pool)
        try:
            search = Search(args, pool)
            best = search.run()
        except STORAGE_ERRORS as error:
            problem = f"cannot use {args.out}/search/study.db ({str(error.__cause__ or error).splitlines()[0]})"
            raise UsageError(f"{problem}: free some space if the disk is full, or else restore it") from error
        print(f"Trial {best.number} is the best, with {best.value:.5g}. Its flags are in {args.out / 'best.json'}")
        return search.rerun(best)


def main() -> int:
    return command.exit_code(tune)
