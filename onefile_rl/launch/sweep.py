"""Run a script for every combination of settings and seeds, several at a time.

    python tools/sweep.py --out runs/clip --seeds 1 2 3 --grid clip-coef=0.1,0.3 -- my_ppo.py --env-id Acrobot-v1

Each run gets a folder under --out, with its output in a .log file beside it. The same command, run again,
continues the runs that are unfinished. With --slurm it submits them as a job array, and shows each run's state.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import filelock
from tqdm import tqdm

from onefile_rl.launch import slurm
from onefile_rl.launch.disk import check_disk, explain
from onefile_rl.launch.flag_check import check_flags
from onefile_rl.launch.jobs import (
    Job,
    UsageError,
    as_flags,
    count_cores,
    find_script,
    flag_names,
    folder_name,
    last_lines,
    read_flags,
    shell_command,
)
from onefile_rl.launch.processes import Orphans, catch_signals, start_run, stop_runs


def grid_axis(text: str) -> tuple[str, list[str]]:
    """`name=a,b` as its name and values. JSON values may hold commas."""
    name, _, listed = text.partition("=")
    name, values = name.lstrip("-").replace("_", "-"), [value.strip() for value in listed.split(",")]
    if listed.lstrip().startswith("{"):
        try:
            values = [json.dumps(value) for value in json.loads(f"[{listed}]")]
        except json.JSONDecodeError as error:
            raise argparse.ArgumentTypeError(f"{text} holds bad JSON: {error}") from error
    if not name or not all(values):
        raise argparse.ArgumentTypeError(f"{text} should look like clip-coef=0.1,0.3")
    return name, list(dict.fromkeys(values))


def sbatch_option(text: str) -> str:
    """`mem=8G` as `--mem=8G`."""
    if not (match := re.fullmatch(r"(?:--)?(([a-z][a-z-]+)(=.+)?)", text)):
        raise argparse.ArgumentTypeError(f"{text} should be a long option of sbatch, like mem=8G or exclusive")
    if match[2] in slurm.RESERVED:
        raise argparse.ArgumentTypeError(f"a sweep could not follow its runs with your {match[2]}: leave it out")
    return f"--{match[1]}"


def make_jobs(args: argparse.Namespace) -> list[Job]:
    axes = {"seed": [str(seed) for seed in dict.fromkeys(args.seeds)], **dict(args.grid)}  # each seed's runs in turn
    jobs = []
    for values in itertools.product(*axes.values()):
        settings = dict(zip(axes, values, strict=True))
        flags = [word for name in sorted(settings) for word in as_flags(name, settings[name])]
        folder = args.out / folder_name(settings)
        jobs.append(Job(folder, [sys.executable, *args.command, *flags, "--run-dir", str(folder)]))
    return jobs


def run_jobs(jobs: list[Job], slots: list[str | None]) -> int:
    """Run the unfinished jobs, one to a slot. Returns the exit code."""
    waiting, failed = [job for job in jobs if not job.is_finished()], []
    running: dict[int, tuple[Job, subprocess.Popen]] = {}
    signals = catch_signals()
    orphans = Orphans()
    forwarded = 0
    try:
        with tqdm(total=len(jobs), initial=len(jobs) - len(waiting), unit="run", disable=None) as bar:
            while running or (waiting and not signals):
                free = [slot for slot in range(len(slots)) if slot not in running]
                ready = (job for job in list(waiting) if not signals and not orphans.hold(job.folder))
                for slot, job in zip(free, ready, strict=False):
                    waiting.remove(job)
                    running[slot] = job, start_run(job.command, job.log, slots[slot], len(slots))
                if len(signals) > forwarded:
                    forwarded = len(signals)
                    for _, process in running.values():
                        process.terminate() if forwarded == 1 else process.kill()
                time.sleep(0.1)
                for slot, (job, process) in list(running.items()):
                    if process.poll() is None:
                        continue
                    del running[slot]
                    if process.returncode == 0 and (job.folder / "summary.json").exists():
                        job.receipt.write_text(job.flags())
                    elif not signals:
                        check_disk(job.log)
                        failed.append(job)
                    outcome = "finished" if job.is_finished() else "failed" if job in failed else "stopped"
                    bar.update()
                    bar.write(f"{outcome}: {job.folder}")
                    sys.stdout.flush()
    finally:
        stop_runs([process for _, process in running.values()], signals)  # any are left only after an error
    print(f"{sum(job.is_finished() for job in jobs)} of {len(jobs)} runs are finished.")
    report_failures(failed)
    if signals:
        print("Run the same command to continue.")
    return 128 + signals[0] if signals else int(bool(failed))


def report_failures(failed: list[Job]) -> None:
    """Name each log, and show an ending that several share only once."""
    by_ending: dict[tuple[str, ...], list[Job]] = {}
    for job in failed:
        by_ending.setdefault(tuple(last_lines(job.log)), []).append(job)
    for ending, jobs in by_ending.items():
        names = "".join(f"\nFailed: {job.log}" for job in jobs)
        print(names, *ending, sep="\n    ", file=sys.stderr)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the folder for all the runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="default: 1")
    parser.add_argument(
        "--grid",
        type=grid_axis,
        nargs="+",
        action="extend",
        default=[],
        metavar="FLAG=A,B",
        help="values to try for a flag; true and false turn a switch on and off",
    )
    parser.add_argument("--flags-from", type=Path, metavar="FILE", help="more flags for every run: a tuner's best.json")
    parser.add_argument(
        "--gpus",
        nargs="+",
        metavar="ID",
        help="one run on each; list one twice for two runs on it. With --slurm, how many a run gets: 1 or a100:1",
    )
    parser.add_argument("--jobs", type=int, help="runs at once; default: one a core or listed GPU, or all with --slurm")
    parser.add_argument("--dry-run", action="store_true", help="print the commands or the batch script; run nothing")
    parser.add_argument("--no-check", dest="check", action="store_false", help="start without checking the flags")
    parser.add_argument("command", nargs="+", help="after --: the script, and the flags that all runs share")
    cluster = parser.add_argument_group("on a cluster")
    cluster.add_argument("--slurm", action="store_true", help="submit what is neither finished nor queued, and return")
    cluster.add_argument("--partition", help="default: the cluster's")
    cluster.add_argument("--time", help="such as 4:00:00; a run that needs longer saves, and is queued again")
    cluster.add_argument(
        "--sbatch",
        type=sbatch_option,
        nargs="+",
        action="extend",
        default=[],
        metavar="OPTION=X",
        help="any other options for sbatch, without their dashes: mem=8G cpus-per-task=4",
    )
    args = parser.parse_args()

    args.command[0] = find_script(args.command[0])
    if not os.path.isfile(args.command[0]):
        parser.error(f"there is no script {args.command[0]}: give its path after --")
    if args.jobs is not None and args.jobs < 1:
        parser.error("--jobs must be 1 or more")
    taken = ["seed", "run-dir", *(name for name, _ in args.grid)]
    for name in taken:
        if taken.count(name) > 1 or name in flag_names(args.command):
            parser.error(f"--{name} is set twice: use --seeds for seeds, --out for folders, and each --grid flag once")
    flags = read_flags(args.flags_from) if args.flags_from else []
    if twice := flag_names(flags) & {*taken, *flag_names(args.command)}:
        parser.error(f"--{min(twice)} is set twice, by the sweep and in {args.flags_from}: remove it from one")
    args.command += flags
    if not args.slurm and (args.partition or args.time or args.sbatch):
        parser.error("--partition, --time and --sbatch are for a cluster: add --slurm, or leave them out")
    if args.slurm and args.gpus and not re.fullmatch(r"(\S+:)?[1-9]\d*", " ".join(args.gpus)):
        parser.error("with --slurm, --gpus is how many a run gets, as Slurm chooses which: use --gpus 1")
    return args


def sbatch_options(args: argparse.Namespace) -> list[str]:
    named = {"partition": args.partition, "time": args.time, "gpus": args.gpus and args.gpus[0]}
    return [*(f"--{name}={value}" for name, value in named.items() if value), *args.sbatch]


def check_folders(jobs: list[Job]) -> None:
    for job in filter(Job.is_from_another_script, jobs):
        if (job.folder / "summary.json").exists():  # its result would pass for this script's
            raise UsageError(f"another script finished {job.folder}: use a new --out, or the copy there")
        print(f"Warning: another script, or an earlier edit, started {job.folder}", file=sys.stderr)
    for job in jobs:
        if not job.is_finished() and (dropped := job.dropped_flags()):
            raise UsageError(f"{job.folder} ran with --{min(dropped)}: give it again, or use a new --out")


def check_grid(args: argparse.Namespace) -> None:
    if args.check:
        grid = [("seed", [str(min(args.seeds))]), *args.grid]
        axes = [[as_flags(name, value) for value in values] for name, values in grid]
        check_flags(args.command, axes, is_remote=args.slurm)


def sweep(args: argparse.Namespace) -> int:
    jobs = make_jobs(args)
    if args.dry_run and args.slurm:
        print(slurm.dry_run(args.out, jobs, sbatch_options(args), args.jobs), end="")
        return 0
    if args.dry_run:
        print(*(shell_command(job.command) for job in jobs), sep="\n")
        return 0
    if args.slurm:
        slurm.check_installed()
    check_folders(jobs)
    args.out.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(args.out / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        remedy = f"If none is alive, remove {lock.lock_file}"
        raise UsageError(f"cannot use --out {args.out}: another sweep is using it. {remedy}") from error
    try:
        if args.slurm:
            print(slurm.run_jobs(args.out, jobs, sbatch_options(args), args.jobs, partial(check_grid, args)))
            return 0
        return run_here(args, jobs)
    finally:
        lock.release()


def run_here(args: argparse.Namespace, jobs: list[Job]) -> int:
    for folder, state in slurm.queued(args.out, jobs).items():
        raise UsageError(f"{folder} is {state}: add --slurm, or stop the sweep's jobs with scancel first")
    if not all(job.is_finished() for job in jobs):
        check_grid(args)
    gpus = ",".join(args.gpus).split(",") if args.gpus else []
    count = min(len(jobs), args.jobs or len(gpus) or count_cores())
    return run_jobs(jobs, [gpus[i % len(gpus)] if gpus else None for i in range(count)])


def main() -> int:
    try:
        args = parse_args()
        return sweep(args)
    except KeyboardInterrupt:  # before any run has started
        return 130
    except BrokenPipeError:  # whatever read our output has gone, and --out is not at fault
        return 1
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
    except OSError as error:
        print(f"Error: {explain(error, args.out)}", file=sys.stderr)
    return 2
