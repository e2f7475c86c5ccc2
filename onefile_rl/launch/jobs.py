"""One run of a script, as a command and a folder, for the tools that start many."""

import functools
import hashlib
import importlib.util
import json
import math
import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parents[1]
CGROUP = Path("/sys/fs/cgroup")
SCRIPTS = "ppo", "ppg", "a2c_gae", "ppo_multigpu"


class UsageError(Exception):
    """Bad input. The message gives the cause and the remedy."""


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


def last_lines(log: Path, count: int = 8) -> list[str]:
    """Of the output of a run's latest start, which follows the line with its command."""
    text = log.read_text(errors="replace") if log.exists() else ""
    latest = re.split(r"\$ .*--run-dir .*\n", text)[-1]  # a full disk may have left the line before it unended
    return without_frames(latest)[-count:]


def without_frames(text: str) -> list[str]:
    """Its lines, without the frame that tyro draws round an error."""
    lines = [line.strip("│╭╮╰╯─ ") for line in text.splitlines()]
    return [line for line in lines if line]


def run_environment(script: str) -> dict[str, str]:
    environment = dict(os.environ)
    if needs_python_path(script):
        environment["PYTHONPATH"] = python_path()
    return environment


@functools.cache
def is_installed() -> bool:
    """Whether a new Python process imports this very package, from any folder. Only such a process can tell."""
    program = f"import os, sys, onefile_rl; sys.exit(not os.path.samefile(onefile_rl.__path__[0], {str(PACKAGE)!r}))"
    return subprocess.run([sys.executable, "-P", "-c", program], capture_output=True).returncode == 0


def needs_python_path(script: str) -> bool:
    """Whether a run of this script must be told where the package is, as when the tool is used from a bare clone."""
    is_beside_script = (Path(script).resolve().parent / PACKAGE.name).is_dir()
    return not is_beside_script and not is_installed()


def python_path() -> str:
    """PYTHONPATH, with the package's folder in front."""
    if given := os.environ.get("PYTHONPATH"):
        return f"{PACKAGE.parent}{os.pathsep}{given}"
    return str(PACKAGE.parent)


def shell_command(command: list[str]) -> str:
    """A run's command as a line that the user can paste."""
    if needs_python_path(command[1]):
        command = ["env", f"PYTHONPATH={python_path()}", *command]
    return shlex.join(command)


def find_script(name: str) -> str:
    """The installed file for `ppo`, `ppo.py` and the like, unless that is a file here. Other names stay as they are."""
    if os.path.isfile(name) or (module := name.removesuffix(".py")) not in SCRIPTS:
        return name
    if os.path.isfile(f"{module}.py"):  # it may be an edited copy, which the installed one must not hide
        return f"{module}.py"
    spec = importlib.util.find_spec(module)
    return spec.origin if spec and spec.origin else name


def flag_names(command: list[str]) -> set[str]:
    return {re.sub(r"^--(no-)?|=.*", "", word.replace("_", "-")) for word in command if word.startswith("--")}


def as_flags(name: str, value: str) -> list[str]:
    words = value.split() if name in ("mlp-layers", "critic-obs", "log-info") else [value]
    return {"true": [f"--{name}"], "false": [f"--no-{name}"]}.get(value.lower(), [f"--{name}", *words])


def flag_words(name: str, value: Any) -> list[str]:
    """The same for a value from JSON."""
    if isinstance(value, bool):
        return as_flags(name, str(value))
    values = value if isinstance(value, list) else [value]
    return [f"--{name}", *(json.dumps(x) if isinstance(x, dict) else str(x) for x in values)]


def read_flags(path: Path) -> list[str]:
    """The flags in a JSON file of names and values, such as the tuner's best.json."""
    remedy = 'give a file like {"learning-rate": 0.001, "norm-obs": true}'
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path} ({error}): {remedy}") from error
    if not isinstance(settings, dict) or not all(re.fullmatch(r"-*[A-Za-z][\w.-]*", name) for name in settings):
        raise UsageError(f"{path} does not map flags to values: {remedy}")
    flags = []
    for key, value in settings.items():
        name = key.lstrip("-").replace("_", "-")
        flags += as_flags(name, value) if isinstance(value, str) else flag_words(name, value)
    return flags


def folder_name(settings: dict[str, str]) -> str:
    """Readable where it can be, and different for different settings always."""
    text = ",".join(f"{name}={value}" for name, value in sorted(settings.items()))
    name = re.sub(r"[^A-Za-z0-9.,=+-]", "_", text)[:150]
    return name if name == text else f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:  # a container's limit
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in files).split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores
