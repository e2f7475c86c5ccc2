"""Starts the benchmarks' processes, and reports what they measured."""

import csv
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parent.parent
CORES = len(os.sched_getaffinity(0))


class Process:
    """Python, running in an empty folder. It reports in lines of JSON."""

    def __init__(self, stack: ExitStack, *arguments: object) -> None:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self.errors, self.command = Path(folder, "errors.txt"), [sys.executable, *map(str, arguments)]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        folders = str(ROOT), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        pipes: Any = dict(
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stack.enter_context(self.errors.open("w"))
        )
        self.child: Any = stack.enter_context(subprocess.Popen(self.command, cwd=folder, env=environment, **pipes))

    def fail(self) -> NoReturn:
        sys.exit(f"{' '.join(self.command)} failed:\n{self.errors.read_text()}")

    def read(self) -> dict[str, Any]:
        return next((json.loads(line) for line in self.child.stdout if line.startswith(b"{")), None) or self.fail()

    def nudge(self) -> None:
        self.child.stdin.write(b"\n")
        self.child.stdin.flush()

    def finish(self) -> float:
        """Wait for the end. Returns the peak resident memory in MiB."""
        self.child.stdin.close()
        self.child.stdout.read()
        _, self.child.returncode, usage = os.wait4(self.child.pid, 0)
        return self.fail() if self.child.returncode else usage.ru_maxrss / 1024


def measure(*arguments: object) -> dict[str, Any]:
    """For a helper that reports once."""
    with ExitStack() as stack:
        process = Process(stack, *arguments)
        return process.read() | {"memory": process.finish()}


def train(script: str, flags: Sequence[object], ranks: int = 0) -> dict[str, Any]:
    """One of our scripts, as a user runs it. Returns its summary, peak memory and episodes."""
    torchrun = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}".split()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        memory = Process(stack, *torchrun * bool(ranks), ROOT / f"{script}.py", *flags, "--run-dir", folder).finish()
        rows = csv.DictReader(Path(folder, "episodes.csv").read_text().splitlines())
        episodes = [{name: float(value) for name, value in row.items()} for row in rows]
        return json.loads(Path(folder, "summary.json").read_text()) | {"memory": memory, "episodes": episodes}


def print_machine() -> None:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {each.name.replace("_", "-"): each.version for each in distributions()}
    names = "torch", "gymnasium", "stable-baselines3"
    packages = ", ".join(f"{name} {installed[name]}" for name in names if name in installed)
    print(f"{model[1] if model else platform.machine()}, {CORES} cores; Python {platform.python_version()}, {packages}")
    if shutil.which("nvidia-smi"):  # not through torch: a child's peak memory starts at this process's
        subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"])


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(f"{x:,.0f}" if isinstance(x, float) else str(x) for x in cells) + " |", flush=True)
