"""Run a script for every combination of settings and seeds, several at a time.

    onefile-sweep --out runs/clip --seeds 1 2 3 --grid clip-coef=0.1,0.3 -- my_ppo.py --env-id Acrobot-v1

Each run gets a folder under --out, with its output in a .log file beside it. The same command, run again,
continues the runs that are unfinished. With --slurm it submits them as a job array, and shows each run's state.
"""

import argparse
import itertools
import json
import math
import shlex
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from onefile_rl.errors import UsageError, warn
from onefile_rl.launch import command, slurm
from onefile_rl.launch.command import MANY, MAX_RUNS
from onefile_rl.launch.flags import flag_name, flag_names, flag_words, parse_json, read_flags
from onefile_rl.launch.jobs import Job, folder_name, shell_line
from onefile_rl.launch.pool import Pool


def grid_axis(text: str) -> tuple[str, list[str]]:
    """`name=a,b` as its name and values. JSON values may hold commas."""
    name, _, listed = text.partition("=")
    values = [value.strip() for value in listed.split(",")]
    if listed.lstrip().startswith("{"):
        try:
            values = [json.dumps(value) for value in parse_json(f"[{listed}]")]
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{name} has bad JSON: {error}") from error
    if not flag_name(name) or not all(values):
        raise argparse.ArgumentTypeError(f"{text} should look like clip-coef=0.1,0.3")
    return flag_name(name), list(dict.fromkeys(values))


def read_arm(text: str) -> tuple[str, list[str]]:
    """`name=FLAGS` as its name and words."""
    name, has_flags, flags = text.partition("=")
    with suppress(ValueError):  # a quotation mark is not closed
        words = shlex.split(flags)
        if name.strip() and has_flags and (not words or words[0].startswith("--")):
            return name.strip(), words
    raise argparse.ArgumentTypeError(f"{text} should look like 'wide=--clip-coef 0.3', or like baseline= for no flags")


def parse_args() -> argparse.Namespace:
    parser = command.make_parser(__doc__)
    add = parser.add_argument
    add("--grid", type=grid_axis, **MANY, metavar="FLAG=A,B", help="values to try; true and false set a switch")
    add(
        "--arms", type=read_arm, **MANY, metavar="NAME=FLAGS", help="sets of flags, which the plot calls by their names"
    )
    add("--flags-from", type=Path, action="append", default=[], metavar="FILE", help="a best.json or a config.json")
    add("--dry-run", action="store_true", help="print the commands or the batch script; run nothing")
    slurm.add_options(parser)
    args = command.parse_args(parser)
    slurm.check_options(args)

    from_files = [word for path in args.flags_from for word in read_flags(path)]
    names = [name for name, _ in args.grid] + flag_names(from_files)
    command.refuse_repeats(args, names)
    varied = {"seed", "run-dir", "exp-name", *(name for name, _ in args.grid)}
    for arm, words in args.arms:  # its words come last, and so override the shared flags
        if clashes := varied & {*flag_names(words), *flag_names(args.flags)}:
            raise UsageError(f"the arm {arm} would get --{min(clashes)} twice, as the sweep sets it: leave it out")
    if len(dict(args.arms)) < len(args.arms):
        raise UsageError("two of the --arms have the same name: give each its own")
    args.arms = {name: [f"--exp-name={name}", *words] for name, words in args.arms}  # the plot labels by that
    args.flags += from_files
    args.grid = dict(args.grid)
    return args


def make_jobs(args: argparse.Namespace) -> list[Job]:
    axes = {"seed": [str(seed) for seed in args.seeds], **args.grid}  # each seed's runs in turn
    axes |= {"arm": list(args.arms)} if args.arms else {}
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise UsageError(f"the seeds and the grid make {count:,} runs, and the limit is {MAX_RUNS:,}: try the tuner")
    jobs = []
    for values in itertools.product(*axes.values()):
        settings = dict(zip(axes, values, strict=True))
        words = [word for name in sorted([*args.grid, "seed"]) for word in flag_words(name, settings[name])]
        words += args.arms.get(settings.get("arm"), [])
        jobs.append(Job(args.script, args.flags + words, args.out / folder_name(settings)))
    return jobs


def check_folder(job: Job) -> None:
    """Refuses a stored run whose result would wrongly pass for this job's."""
    copies = [path.read_bytes() for path in job.folder.glob("*.py")]
    if copies and job.script.read_bytes() not in copies:
        if (job.folder / "summary.json").exists():
            raise UsageError(f"another script finished {job.folder}: use a new --out, as onefile-plot takes several")
        print(f"Warning: another script, or an earlier edit, started {job.folder}", file=sys.stderr)
    if job.is_finished():
        return
    with suppress(OSError, ValueError, KeyError):  # the run has not started, or the script will explain
        last_command = parse_json((job.folder / "config.json").read_bytes())["command"]
        if dropped := set(flag_names(last_command)) - set(flag_names(job.command)):  # the script would keep them
            raise UsageError(f"{job.folder} ran with --{min(dropped)}: give it again, or use a new --out")


def name_edits(jobs: list[Job]) -> None:
    """Seeds of one setting differ in their environment only if that was edited between them."""
    versions = defaultdict(set)
    for job in jobs:
        with suppress(OSError, ValueError, KeyError):  # the run has not started, or is of an older release
            config = parse_json((job.folder / "config.json").read_bytes())
            versions[config["args"]["env_id"], str(config["args"]["env_kwargs"])].update(config["env_hashes"])
    for env_id in {env_id for (env_id, _), hashes in versions.items() if len(hashes) > 1}:
        warn(f"{env_id} changed during the sweep, so its runs plot apart: see environment/ in their folders")


def run_here(args: argparse.Namespace, jobs: list[Job]) -> int:
    for job, state in slurm.queue_states(args.out, jobs).items():
        raise UsageError(f"{job.folder} is {state}: add --slurm, or stop the sweep's jobs with scancel first")
    unfinished = [job for job in jobs if not job.is_finished()]
    failed = defaultdict(list)  # by their last lines, so that a cause which they share is shown once
    bar = tqdm(total=len(jobs), initial=len(jobs) - len(unfinished), unit="run", disable=None)
    with bar, Pool(min(len(jobs), command.count_slots(args)), args.gpus) as pool:
        if unfinished:
            command.check_flags(args, args.grid, pool)
        for job in pool.run(unfinished):
            if job.exit_code == 0 and (job.folder / "summary.json").exists():
                job.mark_finished()
                bar.write(f"finished: {job.folder}")
            else:
                failed[job.last_lines()].append(f"Failed: {job.log}")
                bar.write(f"failed: {job.folder}")
            bar.update()
            sys.stdout.flush()
    print(f"{sum(job.is_finished() for job in jobs)} of {len(jobs)} runs are finished.")
    name_edits(jobs)
    for last_lines, logs in failed.items():
        print(*logs, last_lines, sep="\n", file=sys.stderr)
    return 1 if failed else 0


def sweep() -> int:
    args = parse_args()
    jobs = make_jobs(args)
    if args.dry_run and args.slurm:
        print(slurm.batch_script(slurm.new_array(args, jobs), args, jobs), end="")
        return 0
    if args.dry_run:
        print(*(shell_line(job.command) for job in jobs), sep="\n")
        return 0
    for job in jobs:
        check_folder(job)
    with command.lock_folder(args.out):
        command.check_flag_files(args.out, [*args.flags, *itertools.chain(*args.arms.values())])
        return slurm.run_on_cluster(args, jobs) if args.slurm else run_here(args, jobs)


def main() -> int:
    return command.exit_code(sweep)
