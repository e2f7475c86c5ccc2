"""What the sweep and the tuner share: options, the check of the script's flags, and how they end."""

import argparse
import importlib.util
import json
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from onefile_rl.errors import UsageError
from onefile_rl.launch.flags import flag_names, flag_words, read_settings
from onefile_rl.launch.jobs import Job
from onefile_rl.launch.pool import Pool, Stopped
from onefile_rl.system import SCRIPTS, count_cores, write_atomically

MAX_RUNS = 100_000
REFUSED = 2  # a script's exit code for bad flags
MANY: dict[str, Any] = dict(nargs="+", action="extend", default=[])  # an option of several values, which may repeat


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the folder for all the runs")
    add("--seeds", type=int, **MANY, help="every setting runs on each; default: 1")
    add("--gpus", **MANY, metavar="ID", help="one run on each; list one twice for two runs on it")
    add("--jobs", type=int, help="runs at once; default: one for each core, or for each listed GPU")
    add("--no-check", dest="check", action="store_false", help="start without checking the flags")
    add("command", nargs="+", help="after --: the script, and the flags that all runs share")
    return parser


def parse_args(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args = parser.parse_args()
    args.script = find_script(args.command[0])
    args.flags = args.command[1:]
    args.seeds = list(dict.fromkeys(args.seeds or [1]))
    args.gpus = [gpu for listed in args.gpus for gpu in listed.split(",")]
    if args.jobs is not None and not 1 <= args.jobs <= MAX_RUNS:
        raise UsageError(f"--jobs must be from 1 to {MAX_RUNS:,}")
    return args


def find_script(name: str) -> Path:
    """A path, or an installed script such as `ppo`. A ppo.py here comes first, as it may be an edited copy."""
    module = name.removesuffix(".py")
    places = [name]
    if module in SCRIPTS:
        places.append(f"{module}.py")
        if (spec := importlib.util.find_spec(module)) and spec.origin:
            places.append(spec.origin)
    for path in map(Path, places):
        if path.is_file():
            return path
    raise UsageError(f"there is no script {name}: give its path after --")


def refuse_repeats(args: argparse.Namespace, names: list[str]) -> None:
    """`names` are the flags that the tool's own options set."""
    names = ["seed", "run-dir", *names, *set(flag_names(args.flags))]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"--{name} is set twice: give each flag once, seeds as --seeds, and the folder as --out")


def count_slots(args: argparse.Namespace) -> int:
    return args.jobs or len(args.gpus) or count_cores()


def lock_folder(out: Path) -> filelock.AcquireReturnProxy:
    out.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(out / ".lock", timeout=0).acquire()
    except filelock.Timeout as error:
        raise UsageError(f"another sweep or tuner is using {out}: stop it, or use another --out") from error


def check_flag_files(out: Path, words: list[str]) -> None:
    """The script reads a --flags-from itself, so an edit to that file would mix two experiments in one folder."""
    paths = re.findall(r"(?m)^--flags[-_]from[=\n](.*)", "\n".join(words))
    if not paths:
        return
    record = out / "flag-files.json"
    earlier = read_settings(record) if record.exists() and any(out.rglob("config.json")) else {}
    for path in paths:
        settings = read_settings(Path(path))
        flags = settings.get("args", settings)
        if earlier.setdefault(path, flags) != flags:
            raise UsageError(f"{path} has changed since these runs began: restore it from {record}, or use a new --out")
    write_atomically(record, json.dumps(earlier, indent=2).encode())


def check_flags(args: argparse.Namespace, axes: dict[str, list], pool: Pool) -> None:
    """Gives the script's --check-flags each value once, and not each combination. Runs report any crash themselves."""
    if not args.check:
        return
    axes = {"seed": [min(args.seeds)], **axes}
    arms = list(getattr(args, "arms", {}).values()) or [[]]
    with tempfile.TemporaryDirectory() as scratch:
        jobs = []
        for turn in range(max(map(len, [arms, *axes.values()]))):
            words = [word for name, values in axes.items() for word in flag_words(name, values[turn % len(values)])]
            words += arms[turn % len(arms)]
            jobs.append(Job(args.script, [*args.flags, *words, "--check-flags"], Path(scratch, str(turn))))
        refused = next((job for job in pool.run(jobs) if job.exit_code == REFUSED), None)
        if not refused:
            return
        pool.stop(jobs)
        (bare,) = pool.run([Job(args.script, ["--check-flags"], Path(scratch, "bare"))])
        if bare.exit_code != REFUSED:  # or else it is --check-flags itself that the script lacks
            problem = f"{args.script} refuses a flag or a value, so no run was started (--no-check starts them anyway)"
            raise UsageError(f"{problem}:\n{refused.last_lines()}")


def exit_code(tool: Callable[[], int]) -> int:
    """Calls the tool, and turns its errors into one message each."""
    try:
        return tool()
    except Stopped as stop:
        print("Stopped. Run the same command to continue.")
        return 128 + stop.args[0]
    except KeyboardInterrupt:  # while no job was running
        return 130
    except BrokenPipeError:  # whatever read our output has gone
        return 1
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
    except OSError as error:
        print(f"Error: {error}. Make sure that --out is writable and has room, and run this again", file=sys.stderr)
    return 2
