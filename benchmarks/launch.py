"""Runs one process at a time for the benchmarks, and reports what it measured."""

import csv
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
CORES = len(os.sched_getaffinity(0))


def launch(*arguments: object) -> tuple[str, float]:
    """Run Python in an empty folder. Returns its output, and its peak resident memory in MiB."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "benchmarks")])
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        # A cache of its own, so that every compile time is a first one.
        environment = os.environ | {"PYTHONPATH": path, "TORCHINDUCTOR_CACHE_DIR": folder, "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=errors)
        output = process.stdout.read().decode() if process.stdout else ""
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
    return output, usage.ru_maxrss / 1024


def measure(*arguments: object) -> dict[str, Any]:
    """For a helper whose last line is JSON."""
    output, memory = launch(*arguments)
    return json.loads(output.splitlines()[-1]) | {"memory": memory}


def train(script: str, flags: Sequence[object], ranks: int = 0) -> dict[str, Any]:
    """One of our scripts, as a user runs it. Returns its summary, peak memory and episodes."""
    torchrun = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}".split()
    with tempfile.TemporaryDirectory() as folder:
        _, memory = launch(*torchrun * bool(ranks), ROOT / f"{script}.py", *flags, "--run-dir", folder)
        rows = csv.DictReader(Path(folder, "episodes.csv").read_text().splitlines())
        episodes = [{name: float(value) for name, value in row.items()} for row in rows]
        return json.loads(Path(folder, "summary.json").read_text()) | {"memory": memory, "episodes": episodes}


def print_machine() -> None:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "gymnasium", "stable-baselines3"))
    print(f"{model[1] if model else platform.machine()}, {CORES} cores; Python {platform.python_version()}, {packages}")


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(f"{x:,.0f}" if isinstance(x, float) else str(x) for x in cells) + " |", flush=True)
