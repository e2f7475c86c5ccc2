"""Run a script for every combination of settings and seeds, several at a time.

    python tools/sweep.py --out runs/clip --seeds 1 2 3 --grid clip-coef=0.1,0.3 -- my_ppo.py --env-id Acrobot-v1

Each run gets a folder under --out, with its output in a .log file beside it. The same command, run again,
continues the runs that are unfinished.
"""

import argparse
import hashlib
import itertools
import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
from tqdm import tqdm

CGROUP = Path("/sys/fs/cgroup")


@dataclass
class Job:
    folder: Path
    command: list[str]

    @property
    def log(self) -> Path:
        return self.folder.with_name(self.folder.name + ".log")

    @property
    def receipt(self) -> Path:
        """Holds the flags with which the run last succeeded. With any others, the script decides what to do."""
        return self.folder / "sweep.json"

    def flags(self) -> str:
        return json.dumps(self.command[2:-2])  # without Python, the script and the folder, which may all move

    def is_finished(self) -> bool:
        has_files = self.receipt.exists() and (self.folder / "summary.json").exists()
        return has_files and self.receipt.read_text() == self.flags()

    def is_from_another_script(self) -> bool:
        stored = [path.read_bytes() for path in self.folder.glob("*.py")]
        return bool(stored) and Path(self.command[1]).read_bytes() not in stored

    def dropped_flags(self) -> set[str]:
        """Those of the run's last command that this one lacks. The script would silently keep their values."""
        try:
            return flag_names(json.loads((self.folder / "config.json").read_text())["command"]) - flag_names(
                self.command
            )
        except (OSError, ValueError, KeyError):
            return set()

    def start(self, gpu: str | None, at_once: int) -> subprocess.Popen:
        environment = os.environ | {"LOCAL_WORLD_SIZE": str(at_once)}  # scripts divide the cores by this
        environment |= {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        with self.log.open("a") as log:
            print(f"$ {shlex.join(self.command)}", file=log, flush=True)
            # In a session of its own, a run gets each signal once: from us, and not from the terminal too.
            return subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
            )


def flag_names(command: list[str]) -> set[str]:
    return {re.sub(r"^--(no-)?|=.*", "", word.replace("_", "-")) for word in command if word.startswith("--")}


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


def as_flags(name: str, value: str) -> list[str]:
    words = value.split() if name in ("mlp-layers", "critic-obs", "log-info") else [value]
    return {"true": [f"--{name}"], "false": [f"--no-{name}"]}.get(value.lower(), [f"--{name}", *words])


def folder_name(settings: dict[str, str]) -> str:
    """Readable where it can be, and different for different settings always."""
    text = ",".join(f"{name}={value}" for name, value in sorted(settings.items()))
    name = re.sub(r"[^A-Za-z0-9.,=+-]", "_", text)[:150]
    return name if name == text else f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def make_jobs(args: argparse.Namespace) -> list[Job]:
    axes = {"seed": [str(seed) for seed in dict.fromkeys(args.seeds)], **dict(args.grid)}  # each seed's runs in turn
    jobs = []
    for values in itertools.product(*axes.values()):
        settings = dict(zip(axes, values, strict=True))
        flags = [word for name in sorted(settings) for word in as_flags(name, settings[name])]
        folder = args.out / folder_name(settings)
        jobs.append(Job(folder, [sys.executable, *args.command, *flags, "--run-dir", str(folder)]))
    return jobs


def count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:  # a container's limit
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in files).split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def run_jobs(jobs: list[Job], slots: list[str | None]) -> int:
    """Run the unfinished jobs, one to a slot. Returns the exit code."""
    waiting, failed = [job for job in jobs if not job.is_finished()], []
    running: dict[int, tuple[Job, subprocess.Popen]] = {}
    signals: list[int] = []
    for name in "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1":
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, frame: signals.append(number))
    forwarded = 0
    try:
        with tqdm(total=len(jobs), initial=len(jobs) - len(waiting), unit="run", disable=None) as bar:
            while running or (waiting and not signals):
                for slot, gpu in enumerate(slots):
                    if slot not in running and waiting and not signals:
                        job = waiting.pop(0)
                        running[slot] = job, job.start(gpu, len(slots))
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
                        failed.append(job)
                    outcome = "finished" if job.is_finished() else "failed" if job in failed else "stopped"
                    bar.update()
                    bar.write(f"{outcome}: {job.folder}")
                    sys.stdout.flush()
    finally:
        for _, process in running.values():  # only if we failed ourselves
            process.terminate()
    print(f"{sum(job.is_finished() for job in jobs)} of {len(jobs)} runs are finished.")
    for job in failed:
        last_lines = job.log.read_text(errors="replace").strip().splitlines()[-3:]
        print(f"\nFailed: {job.log}", *last_lines, sep="\n    ", file=sys.stderr)
    if signals:
        print("Run the same command to continue.")
    return 128 + signals[0] if signals else int(bool(failed))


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
    parser.add_argument("--gpus", nargs="+", metavar="ID", help="one run on each; list one twice for two runs on it")
    parser.add_argument("--jobs", type=int, help="runs at once; default: one for each core, or for each listed GPU")
    parser.add_argument("--dry-run", action="store_true", help="print the commands, one a line, and run nothing")
    parser.add_argument("command", nargs="+", help="after --: the script, and the flags that all runs share")
    args = parser.parse_args()

    if not os.path.isfile(args.command[0]):
        parser.error(f"there is no script {args.command[0]}: give its path after --")
    if args.jobs is not None and args.jobs < 1:
        parser.error("--jobs must be 1 or more")
    taken = ["seed", "run-dir", *(name for name, _ in args.grid)]
    for name in taken:
        if taken.count(name) > 1 or name in flag_names(args.command):
            parser.error(f"--{name} is set twice: use --seeds for seeds, --out for folders, and each --grid flag once")
    return args


def main() -> int:
    args = parse_args()
    jobs = make_jobs(args)
    if args.dry_run:
        print(*(shlex.join(job.command) for job in jobs), sep="\n")
        return 0
    for job in filter(Job.is_from_another_script, jobs):
        if (job.folder / "summary.json").exists():  # its result would pass for this script's
            print(f"Error: another script finished {job.folder}: use a new --out, or the copy there", file=sys.stderr)
            return 2
        print(f"Warning: another script, or an earlier edit, started {job.folder}", file=sys.stderr)
    for job in jobs:
        if not job.is_finished() and (dropped := job.dropped_flags()):
            print(f"Error: {job.folder} ran with --{min(dropped)}: give it again, or use a new --out", file=sys.stderr)
            return 2
    gpus = ",".join(args.gpus).split(",") if args.gpus else []
    count = min(len(jobs), args.jobs or len(gpus) or count_cores())
    lock = filelock.FileLock(args.out / ".lock", timeout=0)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        busy = f"another sweep is using it. If none is alive, remove {lock.lock_file}"
        cause = busy if isinstance(error, filelock.Timeout) else error
        print(f"Error: cannot use --out {args.out}: {cause}", file=sys.stderr)
        return 2
    return run_jobs(jobs, [gpus[i % len(gpus)] if gpus else None for i in range(count)])


if __name__ == "__main__":
    sys.exit(main())
